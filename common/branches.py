"""What a branch of Branch-Train-Merge publishes for tools/merge.py: plain state dicts, each with a JSON description.

ROOT/init.pt, ROOT/init.json                             node 0's starting weights
ROOT/node_0000/latest.pt, ROOT/node_0000/latest.json     each node's final weights, beside its mirrored run
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from common.console import UserError, say, warn
from common.files import file_digest, read_json, replacing, write_json
from common.nodes import NodeFlags
from common.remote import Store, Unreachable
from common.run import Run
from common.weights import weights_digest

FORMAT = 1
START = "initial_weights_sha256"  # in a checkpoint's notes and in a description
STAGE = ".publish"  # in the run folder, apart from a user's own files: what is still to be uploaded


def describe(config: dict[str, Any], step: int, notes: Mapping[str, Any]) -> dict[str, Any]:
    """From a run's config.json, and a checkpoint's step and notes."""
    return {"format": FORMAT, "step": step, "tokens": notes.get("tokens", 0), START: notes.get(START), "config": config}


def _write(run: Run, name: str, weights: Mapping[str, Tensor]) -> None:
    with replacing(path := run.dir / STAGE / f"{name}.pt", parents=True) as file:
        try:
            torch.save({key: tensor.detach().cpu() for key, tensor in weights.items()}, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise OSError(str(error)) from error
    record = read_json(run.dir / "config.json")  # of the launch that trained them, which may not be this one
    write_json(path.with_suffix(".json"), describe(record, run.step, run.notes) | {"sha256": file_digest(path)})


def _claim(run: Run, remote: str, name: str, patience_s: float) -> tuple[Store, str]:
    """The store and the folder for a file, once it is marked as this run's. Another's is never replaced."""
    root, _, node = remote.rpartition("/")
    store, place = Store(root, patience_s), "" if name == "init" else f"{node}/"
    mark, ours = f"{place}.{name}.owner", (run.notes[START] if name == "init" else run.record["run_id"]).encode()
    owner = store.read(f"{node}/config.json")
    if owner and json.loads(owner)["run_id"] != run.record["run_id"]:
        raise UserError(f"{remote} holds another run; choose another --remote or --run_name")
    if store.read(mark) != ours:
        if taken := {f"{place}{name}.pt", f"{place}{name}.json"} & set(store.list(place.rstrip("/"), deep=False)):
            raise UserError(f"{root}/{max(taken)} is not this run's; move it, or choose another --remote or --run_name")
        store.write(mark, ours)
    return store, place


def _upload(run: Run, remote: str, name: str, patience_s: float) -> None:
    """Move a pair that `_write` left, if there is one. The description goes last, and has the other's checksum."""
    paths = [run.dir / STAGE / f"{name}.{suffix}" for suffix in ("pt", "json")]
    if not paths[1].exists():
        return
    store, place = _claim(run, remote, name, patience_s)
    for path in paths:
        store.upload(path, place + path.name)
    for path in reversed(paths):
        path.unlink()
    say(f"published {store.url}/{place}{paths[0].name}")


def begin(run: Run, flags: NodeFlags, weights: Mapping[str, Tensor]) -> None:
    """Call after `resume`. Notes which weights a new run starts from, and node 0 of a --btm run publishes them."""

    def publish() -> None:
        remote, patience_s = str(flags.remote), min(2, flags.remote_wait)
        with suppress(Unreachable):  # a refusal is better now than after the training, when it is checked again
            _claim(run, remote, "latest", patience_s)
        if flags.node_rank:
            return
        _write(run, "init", weights)
        try:
            _upload(run, remote, "init", patience_s)
        except Unreachable as error:
            warn(f"init.pt is published at the end of the run instead: {error}")

    if run.checkpoint:
        return
    run.notes[START] = run.world.first(lambda: weights_digest(weights))
    if flags.btm and flags.remote:
        with run.world.patiently():
            run.world.first(publish)


def finish(run: Run, flags: NodeFlags, weights: Mapping[str, Tensor]) -> None:
    """Call on rank 0 after the last step."""
    if not flags.remote:
        say(f"branch {flags.node_rank} is done; pass its folder and the others' to tools/merge.py --runs")
        return
    _write(run, "latest", weights)
    try:
        for name in ("init", "latest"):
            _upload(run, flags.remote, name, flags.remote_wait)
    except Unreachable as error:
        raise UserError(f"{error}; the branch is trained and saved, and the same command again publishes it") from error
