"""Checkpoint folders: written in the background, checksummed, published by one rename, verified before use."""

import json
import os
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from common.console import UserError, reason, say, warn
from common.disks import Disks
from common.files import digest, file_digest, read_json, sync, write_json, writing
from common.folder import record_files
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


def name_of(step: int) -> str:
    return f"step_{step:08d}"


def files_in(folder: Path) -> list[str]:
    return sorted(
        Path(root, name).relative_to(folder).as_posix() for root, _, names in os.walk(folder) for name in names
    )


def progress(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The manifest, once its step, time and notes are seen to be such as a resume can use."""
    step, seconds, notes = (manifest.get(key) for key in ("step", "train_time_s", "notes"))
    tokens = notes.get("tokens", 0) if isinstance(notes, dict) else None
    if not (
        type(step) is type(tokens) is int and step >= 0 and isinstance(seconds, int | float) and 0 <= seconds < 1e18
    ):
        raise UserError(f"{folder / MANIFEST} has no usable step, time or notes; move that checkpoint away")
    return manifest


def wanted_by(manifest: dict[str, Any]) -> list[int]:
    """The earlier steps that a run wants kept, such as its best: `run.notes["keep_steps"]`."""
    return manifest.get("notes", {}).get("keep_steps", [])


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
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return f"{name} is garbled"
    except OSError as error:
        raise UserError(f"cannot read {folder / name}: {reason(error)}") from error
    return None


def _rename(folder: Path, suffix: str) -> Path:
    kept = folder
    while kept.exists():
        kept = kept.with_name(kept.name + suffix)
    with writing(kept):
        return folder.rename(kept)


def pass_over(folder: Path, fault: str, *, set_aside: bool) -> None:
    kept = _rename(folder, ".damaged") if set_aside else folder
    warn(f"passing over the damaged checkpoint {folder}: {fault}; it is kept as {kept.name}")


def sound(folder: Path, *, set_aside: bool = False) -> bool:
    """Names a damaged checkpoint. With `set_aside` it is also renamed, so that its step can be saved again."""
    if not folder.exists():
        return False
    if fault := damage(folder):
        pass_over(folder, fault, set_aside=set_aside)
    return not fault


def newest(root: Path, *, set_aside: bool = False) -> Path | None:
    """The newest sound checkpoint."""
    return next((folder for _, folder in reversed(listed(root)) if sound(folder, set_aside=set_aside)), None)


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
    def __init__(self, root: Path, world: World, keep_last: int, keep_every: int, disks: Disks | None = None) -> None:
        self.root, self.world, self.keep_last, self.keep_every = root, world, keep_last, keep_every
        self.disks = disks
        self.keep_from: int | None = None  # set it on rank 0, at any time, to spare this step and all later ones
        self.before_publishing: Callable[[], object] = lambda: None  # on rank 0, once every rank has written its part
        self.keeper = disks.keeper if disks else world.rank == 0  # one rank on each disk publishes and prunes
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def path(self, step: int) -> Path:
        return self.root / name_of(step)

    def newest_step(self) -> int:
        """Of this disk's sound checkpoints; -1 if there is none."""
        found = newest(self.root, set_aside=True)
        return int(found.name[5:]) if found else -1

    def set_aside_after(self, step: int) -> None:
        """They are kept until the run has come as far again."""
        for folder in reversed([folder for later, folder in listed(self.root) if later > step]):
            say(f"setting {folder} aside as {_rename(folder, '.ahead').name}: the run goes on from an earlier step")

    def share(self, step: int, source: int, has_it: bool) -> None:
        """Call on every rank. Copies the run's record, and this step if any disk lacks it, from one disk to all."""
        if not (disks := self.disks) or disks.shared:
            return
        final, take = self.path(step), self.keeper and step >= 0 and not has_it
        draft = final if self.world.rank == source else final.with_name(f".{final.name}.partial")
        self.world.each(lambda: disks.spread(source, disks.folder, record_files(disks.folder)))
        if any(self.world.gather(take)):
            self.world.each(lambda: disks.spread(source, draft, files_in(draft), take))
            self.world.each(lambda: self._publish(draft, final) if take else None)

    def _publish(self, draft: Path, final: Path) -> None:
        with writing(final):
            sync(draft)
            draft.rename(final)
            sync(self.root)

    def save(self, step: int, state: State, notes: dict[str, Any]) -> None:
        """Call on every rank. Returns once the state is copied."""
        self.wait()
        self._saving = self._thread.submit(self._write, step, state.snapshot(), notes)

    def then(self, action: Callable[[object], object]) -> None:
        """Call `action` once the save in flight has ended."""
        if self._saving:
            self._saving.add_done_callback(action)

    def failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        """Finish the save in flight and raise its error, which all ranks share."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def sweep(self) -> None:
        """Remove what an unfinished save or deletion left."""
        self._remove(".step_*")

    def _remove(self, pattern: str) -> None:
        for leftover in self.root.glob(pattern):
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

        def prepare() -> int | None:
            self.before_publishing()
            return self.keep_from

        def publish() -> None:
            manifest = {"format": FORMAT, "step": step, **notes, "files": {k: v for p in parts for k, v in p.items()}}
            with writing(final, advice):
                if self.keep_every and step % self.keep_every == 0:
                    (draft / KEEP).touch()  # it then outlasts a resume that forgets the flag
                write_json(draft / MANIFEST, manifest | {"sha256": digest(manifest)})
                self._publish(draft, final)
                for old, folder in listed(self.root)[: -self.keep_last]:
                    if floor is not None and old >= floor:
                        break
                    regular = self.keep_every and old % self.keep_every == 0
                    if not (regular or (folder / KEEP).exists() or old in wanted_by(notes)):
                        folder.rename(folder.with_name(f".{folder.name}.pruned"))  # never half a checkpoint in view
                for folder in self.root.glob("step_*.ahead"):
                    if int(folder.name[5:].partition(".")[0]) <= step:
                        folder.rename(folder.with_name(f".{folder.name}.pruned"))

        def exchange(disks: Disks) -> None:
            self.world.each(lambda: disks.spread(0, disks.folder, record_files(disks.folder)), background=True)
            for keeper in disks.keepers:
                names = [name for home, part in zip(disks.homes, parts, strict=True) if home == keeper for name in part]
                self.world.each(partial(disks.spread, keeper, draft, names), background=True)

        try:
            parts = self.world.each(write_part, background=True)
            floor = self.world.first(prepare, background=True)
            if self.disks and not self.disks.shared:
                exchange(self.disks)
            self.world.each(publish if self.keeper else lambda: None, background=True)
        finally:
            if self.keeper:  # not every draft: a faster rank may have begun the next
                self._remove(draft.name)
                self._remove(".step_*.pruned")
