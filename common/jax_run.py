"""A `Run` on the hosts of a pod, which may share no disk: Orbax checkpoints, a folder in a bucket, and traces."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
from etils import epath

from common import checkpoints, folder
from common.console import UserError, reason, warn
from common.files import cache_dir, digest
from common.flags import RunFlags
from common.jax_checkpoints import Damaged, JaxState, OrbaxCheckpoints, load_newest, named_by
from common.jax_feed import Batch
from common.mirror import Mirror, TakenOver
from common.remote import Store, Unreachable
from common.run import BRIEF_WAIT_S, Run
from common.world import World

TRACES_KEPT = 3


def bucket_url(out_dir: str | None) -> str | None:
    """`out_dir`, if it is a URL. file:// takes a bucket's way to a mount that lacks locks or appends."""
    if not out_dir or "://" not in out_dir:
        return None
    if not out_dir.startswith(("gs://", "file:///")):
        raise UserError(f"--out_dir {out_dir}: checkpoints go to a folder, gs:// or file:///; use one of those")
    return out_dir.rstrip("/")


class PodRun(Run):
    """With `saving_optional`, hosts that share no folder go on without checkpoints, in place of refusing."""

    checkpoints: Any

    def __init__(
        self, flags: RunFlags, world: World, script: str, identity: dict[str, Any], saving_optional: bool = False
    ) -> None:
        super().__init__(flags, world, script, identity)
        self.url, self.saving, self.saving_optional = bucket_url(flags.out_dir), True, saving_optional
        self.bucket: Mirror | None = None  # on rank 0. It carries the record alone: Orbax writes the checkpoints
        self._last_save = time.monotonic()

    @property
    def place(self) -> str:
        return self.url or str(self.dir)

    def _claim(self) -> Path:
        if not self.url:
            return super()._claim()
        url, local = self.url, cache_dir("runs", digest(self.url)[:12], self.url.rpartition("/")[2])
        self._cleanup.enter_context(folder.hold(local))
        check = partial(folder.check_identity, script=self.script, identity=self.identity, place=url, flag="--out_dir")
        self.bucket = Mirror(Store(url, flag="--out_dir"), local, check)
        self._cleanup.callback(self.bucket.close)
        self.bucket.connect(sealed=False)
        self.bucket.store.patience_s = BRIEF_WAIT_S
        for stale in local.glob("[!.]*"):
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
        self.bucket.fetch_record()
        return local

    def _find_checkpoint(self) -> None:
        """Bring the mirror's newest, if it is later than the folder's. Loading them tells which are sound."""

        def choose() -> None:
            chosen = self._choose(own := max(self._local_steps(), default=-1))
            if self.mirror and chosen == own:
                with suppress(Unreachable):
                    self.mirror.mend(own)

        if self.flags.remote:
            self.world.first(choose)

    def _local_steps(self) -> list[int]:
        return [step for step, _ in checkpoints.listed(self.dir / "checkpoints")]

    def _load_newest(self, state: JaxState) -> tuple[Any, dict[str, Any]] | None:
        """If nothing in the folder loads, bring the mirror's earlier steps, one at a time."""

        def fetch_earlier() -> bool:
            if not (mirror := self.mirror):
                return False
            return any(map(mirror.fetch, sorted((s for s in mirror.steps if s < self._local_steps()[0]), reverse=True)))

        while True:
            try:
                return self.checkpoints.load_newest(state)
            except Damaged:
                if not self.world.first(fetch_earlier):
                    raise
                self.checkpoints.manager.reload()

    def _send(self) -> None:
        """Logs that cannot be sent now go with the next save. They are no reason to do without a checkpoint."""
        try:
            if self.bucket:
                self.bucket.send_record()
        except TakenOver:
            raise
        except UserError as error:
            warn(f"the latest logs are in {self.dir} only: {error}")

    def _open_checkpoints(self) -> None:
        self.world.first(lambda: self.bucket.send_record() if self.bucket else None)
        root = epath.Path(self.url.removeprefix("file://") if self.url else self.dir.resolve())

        def sees_the_run() -> bool:
            try:
                return self.record["run_id"] in (root / "config.json").read_text()
            except Exception:  # absent, or any store's refusal
                return False

        if not all(seen := self.world.each(sees_the_run)):
            problem = f"process {seen.index(False)} cannot see {self.place}"
            way_out = "pass --out_dir gs://BUCKET/NAME, or a folder on a mount that all hosts share"
            if not self.saving_optional:
                raise UserError(f"{problem}, and every host writes its part of a checkpoint; {way_out}")
            warn(f"{problem}, so this run saves no checkpoints; {way_out}")
            self.saving = False
        place = root / "checkpoints"
        self.checkpoints = OrbaxCheckpoints(place, self.world, self.flags.keep_last, self.flags.keep_every, self.saving)
        self.checkpoint = None

    def load(self, state: JaxState, other: str | None) -> None:
        """`resume`, from this folder's newest sound checkpoint or else from that of the `other` run."""
        found = self._load_newest(state) if self.saving else None
        self.checkpoint = found[0] if found else None
        if other and found:
            warn(f"--resume_from_checkpoint has no effect, as {self.place} has checkpoints of its own")
        elif other:
            names = self.world.first(lambda: [str(folder) for folder in named_by(other)])
            found = load_newest([epath.Path(name) for name in names], state)
            self._check_foreign(*found, state)
        self._notes = found[1] if found else {}
        self.resume(state if self.saving else None, found[0] if found else None)  # type: ignore[arg-type]
        self._last_save = time.monotonic()

    def _load(self, state: object, source: Path) -> dict[str, Any]:
        return self._notes

    def _check_foreign(self, source: epath.Path, notes: dict[str, Any], state: JaxState) -> None:
        """Another run's weights may go on with other data or a longer context, but not with other token ids."""
        different = [name for name, value in state.identity.items() if notes["identity"].get(name, value) != value]
        if any(name.startswith("tokenizer") for name in different):
            raise UserError(f"{source} was trained with another tokenizer; pass that run's tokenizer/ as --tokenizer")
        if notes["step"] >= self.flags.steps:
            raise UserError(f"{source} is at step {notes['step']}, and --steps counts from that run's start; raise it")
        if different:
            warn(f"{source} was trained with another {', '.join(different)}")
        if state.feed.positions and any(word in name for name in different for word in ("stream", "batch", "seed")):
            warn("the stream starts over, as the saved positions are places in another order")
            state.feed.positions = {}

    def batches(self, state: JaxState, save_minutes: float) -> Iterator[tuple[int, Batch]]:
        """`steps`, each with its batch. Also saves every so many minutes, and before stopping at bad data."""
        coming = state.feed.after(self.step)
        for step in self.steps():
            try:
                with self.clock():
                    batch = next(coming)
            except UserError as error:
                self.step -= 1
                if not (self.step and self.state):
                    raise
                self.save()
                raise UserError(
                    f"{error} (step {self.step} is saved; if you change the data, go on in a new --out_dir with "
                    f"--resume_from_checkpoint {self.place})"
                ) from error
            yield step, batch
            if save_minutes and self.world.first(lambda: time.monotonic() - self._last_save > 60 * save_minutes):
                self.save()

    def _before_saving(self) -> None:
        self._record_launch()  # Orbax has no later moment before it publishes
        super()._before_saving()
        self._send()

    def save(self) -> None:
        super().save()
        self._last_save = time.monotonic()

    @contextmanager
    def traced(self, every: int) -> Iterator[None]:
        """On process 0, profile what happens inside at each `every`th step. A failure of that never stops a run."""
        if self.world.rank or not every or self.step % every:
            yield
            return
        try:
            jax.profiler.start_trace(self.dir / "profile" / f"step_{self.step:08d}")
        except Exception as error:
            warn(f"cannot profile step {self.step}: {reason(error)}")
            yield
            return
        try:
            yield
        finally:
            try:
                jax.profiler.stop_trace()
                for old in sorted(self.dir.glob("profile/step_*"))[:-TRACES_KEPT]:
                    shutil.rmtree(old)
                self._send()  # now, so that a save on preemption has no trace to wait for
            except Exception as error:
                warn(f"cannot write the profile of step {self.step}: {reason(error)}")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with ExitStack() as last:  # runs once the outcome is in the log, and while the folder is still locked
            last.push(self._cleanup.pop_all())
            last.callback(self._send)
            super().__exit__(kind, error, traceback)
