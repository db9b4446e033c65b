"""Checkpoint folders: written in the background, checksummed, published by one rename, verified before use."""

import json
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from common.console import UserError, reason, warn
from common.files import digest, file_digest, read_json, sync, write_json, writing
from common.world import World

FORMAT = 1
MANIFEST = "checkpoint.json"
KEEP = "KEEP"  # a checkpoint that holds this file is never pruned
Writer = Callable[[Path], list[Path]]  # writes this rank's part into a folder and returns the files


class State(Protocol):
    """All that a step changes. `state.TorchState` is one."""

    def snapshot(self) -> Writer:
        """Copy the state now. The result is called in the background, on every rank."""

    def restore(self, folder: Path) -> None: ...


def listed(root: Path) -> list[tuple[int, Path]]:
    """The published checkpoints, oldest first."""
    return sorted((int(path.name[5:]), path) for path in root.glob("step_*") if re.fullmatch(r"step_\d+", path.name))


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. A read that merely fails is an error, not a verdict."""
    name = MANIFEST
    try:
        manifest = json.loads((folder / name).read_bytes())
        if manifest.pop("sha256") != digest(manifest):
            return f"{name} fails its checksum"
        read_json(folder / name, FORMAT)
        for name, checksum in manifest["files"].items():
            if file_digest(folder / name) != checksum:
                return f"{name} fails its checksum"
    except FileNotFoundError:
        return f"{name} is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{name} is garbled"
    except OSError as error:
        raise UserError(f"cannot read {folder / name}: {reason(error)}") from error
    return None


def newest(root: Path, *, set_aside: bool = False) -> Path | None:
    """The newest sound checkpoint. With `set_aside`, damaged ones are renamed, so their step can be saved again."""
    for _, folder in reversed(listed(root)):
        if not (fault := damage(folder)):
            return folder
        kept = folder
        while set_aside and kept.exists():
            kept = kept.with_name(kept.name + ".damaged")
        if set_aside:
            folder.rename(kept)
        warn(f"passing over the damaged checkpoint {folder}: {fault}; it is kept as {kept.name}")
    return None


def find(path: Path) -> Path:
    """The verified checkpoint that a user means by a run folder, its checkpoints/ or one step's folder."""
    if (path / MANIFEST).exists():
        if fault := damage(path):
            raise UserError(f"the checkpoint {path} is damaged: {fault}; name an earlier one, or the run folder")
        return path
    if folder := newest(path / "checkpoints") or newest(path):
        return folder
    raise UserError(f"{path} holds no sound checkpoint; name a run folder or one of its checkpoints/step_* folders")


class Checkpoints:
    def __init__(self, root: Path, world: World, keep_last: int, keep_every: int) -> None:
        self.root, self.world, self.keep_last, self.keep_every = root, world, keep_last, keep_every
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def path(self, step: int) -> Path:
        return self.root / f"step_{step:08d}"

    def save(self, step: int, state: State, notes: dict[str, Any]) -> None:
        """Call on every rank. Returns once the state is copied."""
        self.wait()
        self._saving = self._thread.submit(self._write, step, state.snapshot(), notes)

    def failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        """Finish the save in flight and raise its error, which all ranks share."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def sweep(self) -> None:
        """Remove what an unfinished save or deletion left."""
        for leftover in self.root.glob(".step_*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _write(self, step: int, write: Writer, notes: dict[str, Any]) -> None:
        final = self.path(step)
        draft = final.with_name(f".{final.name}.partial")
        advice = "earlier checkpoints are whole: free some space, then run the same command again"

        def write_part() -> dict[str, str]:
            with writing(final, advice):
                draft.mkdir(parents=True, exist_ok=True)
                files = write(draft)
                for file in files:
                    sync(file)
                return {file.relative_to(draft).as_posix(): file_digest(file) for file in files}

        def publish() -> None:
            manifest = {"format": FORMAT, "step": step, **notes, "files": {k: v for p in parts for k, v in p.items()}}
            with writing(final, advice):
                if self.keep_every and step % self.keep_every == 0:
                    (draft / KEEP).touch()  # it then outlasts a resume that forgets the flag
                write_json(draft / MANIFEST, manifest | {"sha256": digest(manifest)})
                sync(draft)
                draft.rename(final)
                sync(self.root)
                for old, folder in listed(self.root)[: -self.keep_last]:
                    if not ((folder / KEEP).exists() or (self.keep_every and old % self.keep_every == 0)):
                        folder.rename(folder.with_name(f".{folder.name}.pruned"))  # never half a checkpoint in view

        try:
            parts = self.world.each(write_part, background=True)
            self.world.first(publish, background=True)
        finally:
            if self.world.rank == 0:
                self.sweep()
