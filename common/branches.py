"""What a branch of Branch-Train-Merge publishes for tools/merge.py: plain state dicts, each with a JSON description.

ROOT/init.pt, ROOT/init.json                             node 0's starting weights
ROOT/node_0000/latest.pt, ROOT/node_0000/latest.json     each node's final weights, beside its mirrored run
"""

import json
from collections.abc import Mapping
from pathlib import Path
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


def describe(config: dict[str, Any], step: int, notes: Mapping[str, Any]) -> dict[str, Any]:
    """From a run's config.json, and a checkpoint's step and notes."""
    return {"format": FORMAT, "step": step, "tokens": notes.get("tokens", 0), START: notes.get(START), "config": config}


def _write(run: Run, name: str, weights: Mapping[str, Tensor]) -> None:
    with replacing(path := run.dir / f"{name}.pt") as file:
        try:
            torch.save({key: tensor.detach().cpu() for key, tensor in weights.items()}, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise OSError(str(error)) from error
    write_json(path.with_suffix(".json"), describe(run.record, run.step, run.notes) | {"sha256": file_digest(path)})


def _upload(run: Run, remote: str, name: str, patience_s: float) -> None:
    """Move a pair that `_write` left, if there is one. The description goes last, and has the other's checksum."""
    paths: list[Path] = [run.dir / f"{name}.pt", run.dir / f"{name}.json"]
    if not paths[1].exists():
        return
    root, _, node = remote.rpartition("/")
    store, place = Store(root, patience_s), "" if name == "init" else f"{node}/"
    owner = store.read(f"{node}/config.json")
    if owner and json.loads(owner)["run_id"] != read_json(paths[1])["config"]["run_id"]:
        raise UserError(f"{remote} holds another run, so {paths[0]} is not published; choose another --remote")
    for path in paths:
        store.upload(path, place + path.name)
    for path in reversed(paths):
        path.unlink()
    say(f"published {root}/{place}{paths[0].name}")


def begin(run: Run, flags: NodeFlags, weights: Mapping[str, Tensor]) -> None:
    """Call after `resume`. Notes which weights a new run starts from, and node 0 of a --btm run publishes them."""

    def publish() -> None:
        _write(run, "init", weights)
        try:
            _upload(run, str(flags.remote), "init", min(2, flags.remote_wait))
        except Unreachable as error:
            warn(f"init.pt is published at the end of the run instead: {error}")

    if run.checkpoint:
        return
    run.notes[START] = run.world.first(lambda: weights_digest(weights))
    if flags.btm and flags.remote and flags.node_rank == 0:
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
