"""Orbax checkpoints, on a disk or in a bucket: each host writes its shards in the background, and any mesh reads them.

A step's folder has `arrays/` and `notes/checkpoint.json`. The notes hold the wrapping sum of each array's bits: a
checksum that no mesh changes, and that all chips work out together.
"""

import json
import logging
import re
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from common.checkpoints import FORMAT, KEEP, MANIFEST, Checkpoints
from common.console import UserError, reason, say, warn
from common.files import digest
from common.jax_devices import compiling
from common.jax_feed import Feed
from common.remote import ADVICE, storing
from common.world import World

SAVE_TIMEOUT_S = 3600
PRUNED = ".pruned"


class Damaged(UserError):
    pass


def by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _bit_sum(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}")).sum(dtype=jnp.uint32)


def _innermost(error: BaseException) -> BaseException:
    """Orbax wraps a failed read in a bare `Exception` that omits the reason."""
    return _innermost(error.__cause__) if type(error) is Exception and error.__cause__ else error


class JaxState:
    """All that a step changes: a tree of `arrays`, and the feed's positions.

    `like` is that tree as shapes with shardings. `arrays` is None until a checkpoint or the script fills it.
    """

    def __init__(
        self, like: Any, feed: Feed, identity: dict[str, Any], world: World, xla_options: dict[str, Any] | None = None
    ) -> None:
        self.like, self.feed, self.identity, self.world = like, feed, identity, world
        self.arrays: Any = None
        self.shapes = {name: f"{x.dtype}{list(x.shape)}" for name, x in by_name(like).items()}
        everywhere = jax.NamedSharding(feed.like.sharding.mesh, jax.P())
        # On a CPU, that pass makes XLA copy each array before it adds it up, which takes twenty times as long.
        on_cpu = everywhere.mesh.devices.flat[0].platform == "cpu"
        options = {"xla_disable_hlo_passes": "tree_reduction_rewriter"} if on_cpu else None
        summed = jax.jit(lambda tree: jax.tree.map(_bit_sum, tree), out_shardings=everywhere, compiler_options=options)
        self._bit_sums = compiling(summed.lower(like), xla_options).result()

    def sums(self, arrays: Any) -> dict[str, int]:
        return {name: int(total) for name, total in by_name(jax.device_get(self._bit_sums(arrays))).items()}

    def notes(self) -> dict[str, Any]:
        described = {"identity": self.identity, "shapes": self.shapes, "positions": self.feed.positions}
        return described | {"sums": self.sums(self.arrays)}

    def load(self, folder: epath.Path) -> dict[str, Any]:
        """Call on every host. Takes a checkpoint's arrays and positions, verified, and returns its notes."""

        def together(work: Callable[[], Any]) -> Any:
            result = fault = None
            try:
                result = work()
            except Exception as error:  # Orbax, TensorStore and each store have their own kinds
                fault = reason(_innermost(error))
            if fault := next(filter(None, self.world.gather(fault)), None):
                raise Damaged(fault)
            return result

        def read_notes() -> dict[str, Any]:
            notes = json.loads((folder / "notes" / MANIFEST).read_bytes())
            if notes.pop("sha256") != digest(notes):
                raise ValueError(f"{MANIFEST} fails its checksum")
            return notes

        notes = together(read_notes)
        if notes["format"] > FORMAT:
            raise UserError(f"{folder} has format {notes['format']}, and this code reads up to {FORMAT}; upgrade it")
        saved, live = notes["shapes"], self.shapes
        if odd := sorted(name for name in {*saved, *live} if saved.get(name) != live.get(name)):
            raise UserError(
                f"{folder} does not fit this model: {odd[0]} is {saved.get(odd[0], 'absent')} there and "
                f"{live.get(odd[0], 'absent')} here ({len(odd)} arrays differ); use the flags and code that wrote it"
            )
        # The handler alone has no barrier, so a host that meets a bad shard leaves no other waiting.
        handler, wanted = ocp.StandardCheckpointHandler(), ocp.args.StandardRestore(self.like)
        arrays = together(lambda: handler.restore(folder / "arrays", args=wanted))
        if wrong := [name for name, total in self.sums(arrays).items() if total != notes["sums"][name]]:
            raise Damaged(f"{wrong[0]} fails its checksum")
        self.arrays, self.feed.positions = arrays, notes["positions"]
        return notes


def _set_aside(folders: list[epath.Path]) -> None:
    for folder in folders:
        with storing(folder):
            store, path = fsspec.url_to_fs(str(folder), use_listings_cache=False)
            kept = f"{path}.damaged"
            while store.exists(kept):
                kept += ".damaged"
            store.mv(path, kept, recursive=True)


def load_newest(
    folders: list[epath.Path], state: JaxState, *, set_aside: bool = False
) -> tuple[epath.Path, dict[str, Any]]:
    """The last of `folders` that is sound, and its notes. With `set_aside`, later ones are renamed.

    A store that is out of reach looks like damage, so nothing is renamed, or started afresh, unless one loads.
    """
    for _ in range(2):  # a read that failed once is no verdict
        faults: dict[epath.Path, str] = {}
        state.arrays = None
        for folder in reversed(folders):
            try:
                notes = state.load(folder)
                break
            except Damaged as fault:
                faults[folder] = str(fault)
        if not faults:
            return folder, notes
    if state.arrays is None:
        which = f"{folders[-1]}" + " or any checkpoint before it" * (len(folders) > 1)
        raise Damaged(
            f"cannot load {which}: {faults[folders[-1]]}; nothing was changed: mend the storage, or move the "
            "checkpoints away to start from step 0"
        )
    for damaged, why in faults.items():
        warn(f"passing over the damaged checkpoint {damaged}: {why}; it is kept" + " as *.damaged" * set_aside)
    if set_aside:
        state.world.first(lambda: _set_aside(list(faults)))
        for store in list(fsspec.get_filesystem_class("gs")._cache.values()) if "://" in str(folder) else []:
            store.invalidate_cache()  # Orbax's client would go on listing what was moved
    return folder, notes


def named_by(place: str) -> list[epath.Path]:
    """The checkpoints that a user means by a run folder, its checkpoints/ or one step's folder, oldest first."""
    local = place.removeprefix("file://")
    try:
        path = epath.Path(place if "://" in local else Path(local).expanduser().resolve())
        if (path / "notes" / MANIFEST).exists():
            return [path]
        for root in (root for root in (path / "checkpoints", path) if root.is_dir()):
            if found := sorted(folder for folder in root.iterdir() if re.fullmatch(r"step_\d{8}", folder.name)):
                return found
    except Exception as error:  # each store has its own kinds
        raise UserError(f"cannot read {place}: {reason(error)}; check the address and your login") from error
    raise UserError(f"{place} holds no checkpoint; name a run folder or one of its checkpoints/step_* folders")


def _hush_late_writes(hook: Callable[[Any], Any], report: Any) -> None:
    """Once a save has failed, TensorStore prints a traceback for each write that ends after Orbax's loop has."""
    if str(report.exc_value) != "Event loop is closed":
        hook(report)


class OrbaxCheckpoints(Checkpoints):
    """Orbax publishes a step whole, and only then prunes. Without `enabled`, `root` is never touched."""

    def __init__(self, root: Any, world: World, keep_last: int, keep_every: int, enabled: bool = True) -> None:
        super().__init__(root, world, keep_last, keep_every)
        logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs, with a traceback, what it also raises
        sys.unraisablehook = partial(_hush_late_writes, sys.unraisablehook)
        if not enabled:
            return

        def marked() -> list[int]:
            with storing(root):
                names = [path.parent.name for path in root.glob(f"step_*/{KEEP}")] if root.exists() else []
            return [int(name[5:]) for name in names if name[5:].isdigit()]

        policies = ocp.checkpoint_managers
        kept: list[Any] = [policies.LatestN(keep_last), policies.CustomSteps(world.first(marked))]
        kept += [policies.EveryNSteps(keep_every)] if keep_every else []
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(kept), step_prefix="step", step_format_fixed_length=8,
            async_options=ocp.AsyncOptions(timeout_secs=SAVE_TIMEOUT_S), lightweight_initialize=True,
            save_root_metadata=False,
            todelete_subdir=None if "://" in str(root) else PRUNED,  # by a rename: never half a checkpoint in view
        )  # fmt: skip
        handlers = {"arrays": ocp.StandardCheckpointHandler(), "notes": ocp.JsonCheckpointHandler(MANIFEST)}
        with storing(root):
            self.manager = ocp.CheckpointManager(root, options=options, item_handlers=handlers)
        world.first(self.sweep)

    def _empty_bin(self) -> None:
        if self.world.rank == 0 and "://" not in str(self.root):
            shutil.rmtree(self.root / PRUNED, ignore_errors=True)

    def sweep(self) -> None:
        """Remove what an unfinished save left. Orbax's own clean-up would take any folder in a bucket for that."""
        self._empty_bin()
        newest = max(self.manager.all_steps(), default=-1)
        with storing(self.root):
            for folder in list(epath.Path(self.root).iterdir()):
                ours = re.fullmatch(r"step_(\d{8})(\.orbax-checkpoint-tmp.*)?", folder.name)
                if ours and (ours[2] or (int(ours[1]) > newest and not ocp.utils.is_checkpoint_finalized(folder))):
                    say(f"removing the unfinished checkpoint {folder}")
                    folder.rmtree()

    def load_newest(self, state: JaxState) -> tuple[Any, dict[str, Any]] | None:
        if not (steps := self.world.first(lambda: sorted(self.manager.all_steps()))):
            return None
        found = load_newest([epath.Path(self.path(step)) for step in steps], state, set_aside=True)
        self.manager.reload()
        return found

    def save(self, step: int, state: Any, notes: dict[str, Any]) -> None:
        """Call on every host. Returns once the arrays are copied off the devices."""
        self.wait()
        notes = {"format": FORMAT, "step": step, **notes, **state.notes()}
        parts = ocp.args.Composite(
            arrays=ocp.args.StandardSave(state.arrays), notes=ocp.args.JsonSave(notes | {"sha256": digest(notes)})
        )

        def finish() -> None:
            with storing(self.path(step), f"earlier checkpoints are whole: {ADVICE}"):
                self.manager.wait_until_finished()
                self._empty_bin()
                if self.world.rank == 0 and self.keep_every and step % self.keep_every == 0:
                    (self.path(step) / KEEP).write_bytes(b"")  # it then outlasts a resume that forgets the flag

        with storing(self.path(step), f"earlier checkpoints are whole: {ADVICE}"):
            self.manager.save(step, args=parts, force=True)
        self._saving = self._thread.submit(self.world.each, finish, background=True)  # type: ignore[arg-type]
