"""Average the branches of a Branch-Train-Merge run into a new run folder.

    python tools/merge.py --runs runs/novels runs/code --out_dir runs/merged
    python tools/merge.py --s3_bucket my-bucket --run_name my-run --weights 3 1 --out_dir runs/merged

The result can be sampled, evaluated and exported as any run, and trained on with --init_from. Ordinary runs merge too,
if all started from the same --init_from. docs/islands.md is the manual.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import json
import re
import shutil
import tempfile
import time
import uuid
from dataclasses import dataclass
from typing import Any

from common import flags


@dataclass(kw_only=True)
class Config(flags.Flags):
    runs: tuple[str, ...] = ()
    """The branches' run folders or checkpoints; or the --remote (any fsspec URL) that they were given."""
    s3_bucket: str | None = None
    """Short for --runs s3://BUCKET/RUN_NAME."""
    run_name: str = "gpu_gpt2"
    """The run's folder in --s3_bucket."""
    weights: tuple[float, ...] = ()
    """Each branch's share, in the order of --runs (in a store, of --node_rank), scaled to sum to 1. Default: equal."""
    allow_missing: bool = False
    """Merge the branches that are there, though their --num_nodes says that there are more."""
    out_dir: str | None = None
    """The new run folder. Required."""


if __name__ == "__main__":
    typed_config = flags.parse(Config, __doc__)  # answers --help and a mistyped flag before the slow imports

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from common import branches, checkpoints, folder
from common.console import UserError, launch, say, warn
from common.files import file_digest, read_json, write_json, writing
from common.nodes import bucket_url
from common.remote import Store
from common.state import Saved, check_shapes
from common.weights import Weights
from common.world import World

COPIED = ("source", "tokenizer")
# What branches may differ in. Their starting weights are compared by content.
OWN = {"--node_rank", "--init_from", "--seed", "training data (content hash)", "validation data (content hash)"}


@dataclass
class Branch:
    name: str
    about: dict[str, Any]  # as `branches.describe` gives it
    files: Store  # its run folder
    checkpoint: Path | None = None  # or else its weights are the store's latest.pt

    def read(self, scratch: Path) -> dict[str, Tensor]:
        if self.checkpoint:
            saved = Saved(self.checkpoint, "model/")
            weights = {name: torch.empty(shape) for name, shape in saved.shapes.items()}
            for name, tensor in weights.items():
                saved.copy_into(name, tensor)
            return weights
        path = scratch / "latest.pt"
        if not self.files.download(path.name, path) or file_digest(path) != self.about["sha256"]:
            raise UserError(f"{self.name}/latest.pt is missing or damaged; launch that node again, which publishes it")
        return Weights(str(path), "--runs").read(path)


def local_branch(path: Path) -> Branch:
    checkpoint = checkpoints.find(path)
    run, manifest = checkpoint.resolve().parents[1], read_json(checkpoint / checkpoints.MANIFEST)
    config = read_json(run / "config.json", folder.FORMAT)
    if checkpoint != path and manifest["step"] < (steps := config["flags"]["steps"]):
        raise UserError(
            f"{path} is at step {manifest['step']} of {steps}; finish it, or name {checkpoint} to merge it as it is"
        )
    return Branch(
        str(path), branches.describe(config, manifest["step"], manifest["notes"]), Store(str(run)), checkpoint
    )


def published_branches(url: str, scratch: Path) -> list[Branch]:
    """Those below a run's root, or the one whose own folder this is."""
    root, found = Store(url, patience_s=10, flag="--runs"), []
    nodes = [f"{root.url}/{name}" for name in root.list(deep=False) if re.fullmatch(r"node_\d{4}", name)]
    for node in nodes or [root.url]:
        files, path = Store(node, patience_s=10), scratch / "latest.json"
        if files.download(path.name, path):
            try:
                about = read_json(path, branches.FORMAT)
                _ = about["sha256"], about["step"], about["tokens"], about["config"]["identity"]
            except (UserError, KeyError, TypeError) as error:
                raise UserError(f"{node}/latest.json is damaged, or from a later release of Trainsheet") from error
            found.append(Branch(node, about, files))
    if not found:
        raise UserError(f"{url} holds no finished branch (node_0000/latest.json); a --btm run publishes one at its end")
    return found


def find_branches(names: tuple[str, ...], scratch: Path) -> list[Branch]:
    found = []
    for name in names:
        path = Path(name).expanduser()
        if "://" in name or any(path.glob("node_*/latest.json")):
            found += published_branches(name, scratch)
        elif not path.is_dir():
            raise UserError(f"--runs {name} is not a folder; name a run folder, a checkpoint or a URL")
        else:
            found.append(local_branch(path))
    return found


def check_branches(found: list[Branch], allow_missing: bool) -> None:
    first, identity = found[0], found[0].about["config"]["identity"]
    seen: dict[tuple[str, int], str] = {}
    for branch in found:
        config, start = branch.about["config"], branch.about.get(branches.START)
        if not start:
            raise UserError(f"{branch.name} is no branch: it has no record of its start, as --btm and --init_from keep")
        if (key := (config["run_id"], branch.about["step"])) in seen:
            raise UserError(f"{seen[key]} and {branch.name} are the same branch; name it once, and use --weights")
        seen[key] = branch.name
        for name in sorted((identity.keys() | config["identity"].keys()) - OWN):
            if (ours := identity.get(name)) != (theirs := config["identity"].get(name)):
                raise UserError(
                    f"{name} is {json.dumps(ours)} in {first.name} but {json.dumps(theirs)} in {branch.name}; "
                    "only branches of one model can be merged"
                )
        if start != first.about[branches.START]:
            raise UserError(
                f"{first.name} and {branch.name} started from different weights, so their mean is no model; "
                "give all branches the same --init_from"
            )
        if config["source"][config["script"]] != first.about["config"]["source"][first.about["config"]["script"]]:
            warn(f"{branch.name} ran another version of the script; the merge gets that of {first.name}")
    ranks = {branch.about["config"]["identity"].get("--node_rank", 0) for branch in found}
    if missing := sorted(set(range(identity.get("--num_nodes", 1))) - ranks):
        message = f"node {', '.join(map(str, missing))} of {identity['--num_nodes']} is missing or has not finished"
        if not allow_missing:
            raise UserError(f"{message}; add it, or pass --allow_missing")
        warn(message)
    elif len(found) < 2:
        raise UserError(f"{first.name} is the only branch; give --runs two or more")


@dataclass
class Average:
    """The weighted sum in fp32, as a checkpoint's state."""

    weights: dict[str, Tensor]

    def add(self, name: str, weights: dict[str, Tensor], share: float) -> None:
        self.weights = self.weights or {key: torch.zeros(tensor.shape) for key, tensor in weights.items()}
        check_shapes(name, *({key: list(t.shape) for key, t in side.items()} for side in (weights, self.weights)))
        for key, tensor in weights.items():
            self.weights[key].add_(tensor.float(), alpha=share)

    def snapshot(self) -> checkpoints.Writer:
        def write(place: Path) -> list[Path]:
            try:
                save_file({f"model/{key}": t for key, t in self.weights.items()}, place / "model-00000.safetensors")
            except SafetensorError as error:
                raise OSError(str(error)) from error
            return [place / "model-00000.safetensors"]

        return write

    def restore(self, folder: Path) -> None:
        raise UserError("a merge has no optimizer state to resume from; pass it as --init_from")


def merged_config(found: list[Branch], shares: list[float], out_dir: str) -> dict[str, Any]:
    """The first branch's, as a run on one node. Its identity is one that no launch can have, so none resumes it."""
    config = found[0].about["config"]
    alone = dict(out_dir=out_dir, num_nodes=1, node_rank=0, btm=False, remote=None, s3_bucket=None, stop_at=None)
    sources = [
        {"name": branch.name, "share": share, "run_id": branch.about["config"]["run_id"]}
        | {key: branch.about[key] for key in ("step", "tokens", branches.START)}
        for branch, share in zip(found, shares, strict=True)
    ]
    return config | {
        "run_id": uuid.uuid4().hex[:16],
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": folder.public(sys.argv),
        "flags": config["flags"] | {name: value for name, value in alone.items() if name in config["flags"]},
        "typed": [name for name in config["typed"] if name not in alone],
        "identity": config["identity"] | {"the method": "a merge, to train on with --init_from"},
        "resumes": [],
        "merged": folder.public(sources),
    }


def main(config: Config) -> Path:
    if bool(config.runs) == bool(config.s3_bucket):
        raise UserError("name the branches with either --runs or --s3_bucket")
    if not config.out_dir:
        raise UserError("--out_dir is required: the folder for the merged run")
    if not config.s3_bucket:
        config.idle("run_name", "without --s3_bucket")
    config.require("weights", lambda w: not w or (min(w) >= 0 and 0 < sum(w) < 1e300), "0 or more, and not all 0")
    out = Path(config.out_dir).expanduser().resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{config.out_dir} is not empty; choose another --out_dir")
    with writing(out, "choose another --out_dir"):
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.", dir=out.parent))
    try:
        found = find_branches(config.runs or (bucket_url(str(config.s3_bucket), config.run_name),), scratch)
        check_branches(found, config.allow_missing)
        if len(given := config.weights or [1.0] * len(found)) != len(found):
            raise UserError(f"--weights has {len(given)} number(s) for {len(found)} branches; give one for each")
        shares, average, draft = [weight / sum(given) for weight in given], Average({}), scratch / "run"
        for branch, share in zip(found, shares, strict=True):
            say(f"{share:.3f} x {branch.name} (step {branch.about['step']:,}, {branch.about['tokens']:,} tokens)")
            average.add(branch.name, branch.read(scratch), share)
        for name in (name for part in COPIED for name in found[0].files.list(part) if "__pycache__" not in name):
            found[0].files.download(name, draft / name)
        if not (draft / "source" / found[0].about["config"]["script"]).exists():
            raise UserError(f"{found[0].name} has lost its source/; launch that node again, which restores it")
        write_json(draft / "config.json", merged_config(found, shares, config.out_dir))
        saves = checkpoints.Checkpoints(draft / "checkpoints", World(), keep_last=1, keep_every=0)
        notes = {"tokens": sum(branch.about["tokens"] for branch in found)}
        saves.save(max(branch.about["step"] for branch in found), average, {"train_time_s": 0.0, "notes": notes})
        saves.wait()
        with writing(out):
            draft.rename(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    say(f"done: {config.out_dir}; sample, evaluate or export it, or train on with --init_from")
    return out


if __name__ == "__main__":
    launch(lambda: main(typed_config))
