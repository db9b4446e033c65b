"""A run in progress: its folder, clock, logs, checkpoints and signals. The loop stays in the script:

with Run(config, world, __file__, identity) as run:
    run.resume(state)
    for step in run.steps():  # 1, 2, ...: the step about to be taken
        with run.clock():
            ...
            run.watch(loss, grad_norm)  # or wait for the device here
        run.log(tokens=..., loss=..., lr=..., grad_norm=...)
        if run.validation_due():
            run.log_validation(val_loss=...)
"""

import math
import os
import signal
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from common import checkpoints, console, folder
from common.checkpoints import Checkpoints, State
from common.console import Diverged, Interrupted, Stop, UserError, reason, say, warn
from common.disks import Disks
from common.files import read_code, read_json
from common.flags import RunFlags
from common.metrics import Metrics, describe, duration
from common.mirror import Mirror
from common.remote import Store, Unreachable
from common.world import World

SAVE_FAILED = 1000  # above every signal's number
MOST_UNREAD = 1000  # steps that a run which logs seldom takes before it looks at their losses
BRIEF_WAIT_S = 10  # for a store out of reach, where a run can do without it or must be gone soon


def show_flags(flags: RunFlags) -> None:
    text = " ".join(
        f"{name}={value}" for name, value in folder.public(flags.values()).items() if value not in (None, [])
    )
    say(
        textwrap.fill(
            text, 120, initial_indent="flags: ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    )


class Run:
    """`identity` is what must never change within a run folder: the model's shape, the data and the tokenizer."""

    def __init__(self, flags: RunFlags, world: World, script: str, identity: dict[str, Any]) -> None:
        self.flags, self.world, self.script, self.identity = flags, world, Path(script).resolve(), identity
        self.mirror: Mirror | None = None  # on rank 0, with --remote
        self.step = 0  # steps done, or inside the loop the step being taken
        self.train_time_s = 0.0
        self.flops_per_token: float | None = None  # set it for `mfu`
        self.usd_per_hour: float | None = None  # set it for `usd_per_million_tokens`
        self.notes: dict[str, Any] = {}  # JSON that is saved with each checkpoint and comes back on a resume
        self.metrics: Metrics | None = None  # on rank 0
        self._signal = 0
        self._unread: list[tuple[int, Any, Any]] = []  # step, loss and gradient norm
        self._counted_to = 0.0  # the moment up to which `train_time_s` is right
        self._saved_step: int | None = None
        self._code = read_code(self.script)
        self._owed: list[Callable[[], object]] = []  # on rank 0: the writes that record this launch
        self._cleanup = ExitStack()

    def __enter__(self) -> "Run":
        def register() -> dict[str, Any]:
            record, write = folder.register(
                self.dir, self.flags, self.script, self._code, self.identity, self.world.size
            )
            if record["resumes"]:
                self._owed.append(lambda: write(self.record))
            else:
                write(record)
            console.log_to(self.dir / "log.txt")
            self._cleanup.callback(console.log_to, None)
            return record

        try:
            with self.world.patiently():
                self.dir = Path(self.world.first(lambda: str(self._claim())))
                self._find_checkpoint()
                self.record = self.world.first(register)
                self._open_checkpoints()
        except BaseException:
            self._cleanup.close()
            raise
        say(f"run folder: {self.place}" + ("" if self.flags.out_dir else " (to resume it, pass it as --out_dir)"))
        if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and not (self.flags.out_dir or self.flags.remote):
            warn("without --out_dir, each of torchrun's --max-restarts begins a new run from step 0")
        return self

    @property
    def place(self) -> str:
        """What a user passes as --out_dir to resume."""
        return str(self.dir)

    def _claim(self) -> Path:
        path, lock = folder.claim(self.flags, self.script)
        self._cleanup.enter_context(lock)
        folder.check_same_run(path, self.script, self.identity)
        return path

    def _find_checkpoint(self) -> None:
        """Settle on the newest sound step that any machine's disk or the mirror has, and bring it to rank 0."""
        world, flags = self.world, self.flags
        self.dir = Path(flags.out_dir or self.dir).expanduser()
        disks = self.disks = Disks(world, self.dir)
        saved = self.checkpoints = Checkpoints(
            self.dir / "checkpoints", world, flags.keep_last, flags.keep_every, disks
        )
        saved.before_publishing = self._record_launch

        def survey() -> tuple[int, str | None]:
            if not disks.keeper:
                return -1, None
            if world.rank:
                self._cleanup.enter_context(folder.hold(self.dir))
            run_id = self._owner()
            saved.sweep()
            return saved.newest_step(), run_id

        steps, run_ids = zip(*world.each(survey), strict=True)
        if len(set(filter(None, run_ids))) > 1:
            ranks = " and ".join(str(run_ids.index(run_id)) for run_id in dict.fromkeys(filter(None, run_ids)))
            raise UserError(f"the machines of ranks {ranks} hold different runs in {self.dir}; move all but one away")
        if (best := max(steps)) > steps[0]:
            say(f"copying step {best} from the machine of rank {steps.index(best)}")
            saved.share(best, steps.index(best), has_it=steps[world.rank] == best)
        self._found = best if best > steps[0] else steps[world.rank]  # what this disk is known to have
        self._chosen = world.first(lambda: self._choose(best))

    def _owner(self) -> str | None:
        """The id of the run in this disk's folder, if it has a checkpoint to lose."""
        config = folder.check_same_run(self.dir, self.script, self.identity)
        return config["run_id"] if config and checkpoints.listed(self.dir / "checkpoints") else None

    def choose_step(self, steps: list[int], fetch: Callable[[int], bool]) -> int | None:
        """On rank 0: which of the disk's and the mirror's steps to resume from. Later ones are then set aside.

        `fetch` downloads a step if need be, and says whether it is sound. Runs that must agree override this.
        """
        return next((step for step in reversed(steps) if fetch(step)), None)

    def _choose(self, own: int) -> int:
        """On rank 0, whose disk's newest sound step is `own`. -1 is none."""
        root = self.dir / "checkpoints"

        def check(theirs: dict[str, Any]) -> None:
            folder.check_identity(theirs, self.script, self.identity, self.flags.remote, "--remote")
            ours = self.record["run_id"] if hasattr(self, "record") else self._owner()
            if ours not in (None, theirs["run_id"]):
                raise UserError(f"{self.flags.remote} mirrors another run than {self.dir}; choose another --remote")

        def ask(mirror: Mirror, request: Callable[[], Any]) -> Any:
            try:
                return request()
            except Unreachable as error:
                if own < 0:
                    raise UserError(
                        f"{error}; it may hold this run, so nothing is started afresh. Check the address and your "
                        "access, or raise --remote_wait"
                    ) from error
                warn(f"going on without knowing what the mirror has: {error}")
                mirror.connected = False

        def fetch(step: int) -> bool:
            if step == own or checkpoints.sound(root / checkpoints.name_of(step), set_aside=True):
                return True
            return bool(mirror and mirror.connected and ask(mirror, partial(mirror.fetch, step)))

        steps, mirror = {step for step, _ in checkpoints.listed(root)}, None
        if self.flags.remote:
            store = Store(self.flags.remote, min(self.flags.remote_wait, BRIEF_WAIT_S if steps else math.inf))
            mirror = self.mirror = Mirror(store, self.dir, check)
            self._cleanup.callback(mirror.close)
            ask(mirror, mirror.connect)
            store.patience_s = self.flags.remote_wait
            steps |= mirror.steps
        chosen = self.choose_step(sorted(steps), fetch)
        if mirror and own < 0 and mirror.all_damaged():
            raise UserError(
                f"no checkpoint in {mirror.url} is sound; nothing was changed: mend them, or choose another --remote "
                "to start from step 0"
            )
        if mirror and (manifest := root / checkpoints.name_of(chosen or 0) / checkpoints.MANIFEST).exists():
            for step in checkpoints.wanted_by(read_json(manifest)):
                fetch(step)
        if mirror and not checkpoints.listed(root):
            ask(mirror, mirror.fetch_record)  # so that the run keeps its id
        return -1 if chosen is None else chosen

    def _open_checkpoints(self) -> None:
        """Leave every disk with the chosen step as its newest, and with rank 0's record."""
        saved, step = self.checkpoints, self._chosen

        def has_it() -> bool:
            saved.set_aside_after(step)
            return self.world.rank == 0 or step == self._found or step == saved.newest_step()

        saved.share(step, 0, self.world.each(has_it if saved.keeper else bool)[self.world.rank])
        if not self.disks.shared:
            say(f"the machines do not share {self.dir}, so each of {len(self.disks.keepers)} disks keeps a whole copy")
        self.checkpoint = saved.path(step) if step >= 0 else None  # the one that `resume` will load

    def _load(self, state: State, source: Path) -> dict[str, Any]:
        state.restore(source)
        return read_json(source / checkpoints.MANIFEST, checkpoints.FORMAT)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            try:
                if error is None or isinstance(error, Stop) or self.world.size == 1:  # else a peer may be gone
                    self.checkpoints.wait()
            except Stop as failure:
                error = failure
                raise
            finally:
                if self.metrics:
                    self.metrics.close()
                if self.mirror and not isinstance(error, KeyboardInterrupt):
                    self.mirror.finish(min(self.flags.remote_wait, BRIEF_WAIT_S if error else math.inf))
                if error is None:
                    self._say_outcome()
                else:
                    console.record(f"{error.label}: {error}" if isinstance(error, Stop) else f"crashed: {error!r}")

    def _say_outcome(self) -> None:
        if self._owed:
            say("this launch is not recorded: config.json has the flags and code of the one before")
        parts = [f"{'stopped' if self.step < self.flags.steps else 'done'}: step {self.step}/{self.flags.steps}"]
        if self.metrics and self.metrics.last_validation.get("step") == self.step:
            parts += describe(self.metrics.last_validation)
        parts.append(f"trained for {duration(self.train_time_s)}")
        paths = {"plot": self.dir / "loss.png", "checkpoint": self.checkpoints.path(self.step)}
        say(" | ".join(parts + [f"{name} {path}" for name, path in paths.items() if path.exists()]))

    def resume(self, state: State | None, start: Path | None = None) -> int:
        """Load the folder's newest sound checkpoint, or else `start`, another run's. Returns the steps done.

        Without a `state`, nothing is saved.
        """
        self.state = state
        if state and (source := self.checkpoint or start):
            manifest = checkpoints.progress(self._load(state, source), source)
            self.step, self.train_time_s, self.notes = manifest["step"], manifest["train_time_s"], manifest["notes"]
            self._saved_step = self.step if self.checkpoint else None
            say(f"resumed from {source}, after step {self.step}")
            if self.step > min(self.flags.steps, self.step if self.flags.stop_at is None else self.flags.stop_at):
                warn(f"the run is at step {self.step}, already past --steps or --stop_at; there is nothing to train")
        elif self.record["resumes"]:
            say("the folder has no sound checkpoint, so the run starts from step 0")

        if self.record["resumes"]:
            self.record["resumes"][-1]["step"] = self.step

        def take_over_folder() -> None:
            departs = self.checkpoint and self._owed and folder.departs(self.record["resumes"][-1])
            if departs and folder.changed_since(self.record, self.step):
                folder.mark(self.dir, folder.UNRECORDED, self.step)  # until it saves
            else:
                self._write_record()
            self.metrics = Metrics(self.flags, self.dir, self.record, self.step, resumed=bool(self.checkpoint))

        self.world.first(take_over_folder)
        if 0 < self.flags.save_every < self.last_step - self.step and (reserve := getattr(state, "reserve", None)):
            reserve()
        if self.mirror:
            resumed = self.step if self.checkpoint else -1
            self.mirror.start(resumed, self.record["run_id"], self.flags.keep_last, self.flags.keep_every)
        self._interval = (self.step, self.train_time_s, 0)  # the last logged step, its time, and tokens since
        return self.step

    def with_record(self, write: Callable[[], object]) -> None:
        """Call on every rank. Rank 0 does `write` when config.json and source/ are written.

        The tools need those to describe the newest checkpoint. So a launch with other code or flags records them only
        as it first saves.
        """
        self.world.first(lambda: self._owed.append(write) if self._owed else write())

    def may_export(self, step: int, place: Path) -> bool:
        """On rank 0. An edited script does not export again the weights that it did not train."""
        if self.script.name not in folder.changed_since(self.record, step):
            return True
        is_there = place.exists() and folder.marked(self.dir, folder.EXPORTED) == step
        outcome = f"so {place} stays; remove it to export it" if is_there else "yet it is exported"
        warn(f"step {step} was trained before the script was edited, {outcome} with the new code")
        return not is_there

    def note_export(self, step: int) -> None:
        """On rank 0, once export/ holds this step."""
        folder.mark(self.dir, folder.EXPORTED, step)

    def _write_record(self) -> None:
        while self._owed:
            self._owed[0]()
            del self._owed[0]
        folder.mark(self.dir, folder.UNRECORDED, None)

    def _on_signal(self, signum: int, frame: object) -> None:
        if self._signal == signum == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = signum

    @property
    def signalled(self) -> bool:
        """Has this rank been asked to stop? Long work within a step, such as a validation, may then end early."""
        return bool(self._signal)

    def steps(self) -> Iterator[int]:
        """Yield each remaining step's number. After the loop's body, save if that is due or a signal has come."""
        if threading.current_thread() is threading.main_thread():
            for signum in (signal.SIGINT, signal.SIGTERM):
                self._cleanup.callback(signal.signal, signum, signal.signal(signum, self._on_signal) or signal.SIG_DFL)
        console.repeat_lost_interrupt()
        while self.step < self.last_step:
            if self.metrics:
                self.metrics.advance(self.step)
            self.step += 1
            yield self.step
            stop = self.world.highest(SAVE_FAILED if self.checkpoints.failed() else self._signal)
            if stop or self.due(self.flags.save_every):
                self.save()  # raises a failed save's error first
            if stop and self.step < self.last_step:
                saved = (
                    f"saved step {self.step}; resume with --out_dir {self.place}" if self.state else "nothing is saved"
                )
                raise Interrupted(f"{signal.Signals(stop).name}: {saved}", stop)
        self.save()
        self.checkpoints.wait()
        if self.metrics:
            self.metrics.end_bar()

    @property
    def last_step(self) -> int:
        return self.flags.steps if self.flags.stop_at is None else min(self.flags.steps, self.flags.stop_at)

    def _with_metrics(self, write: Callable[[Metrics], None]) -> None:
        """Call on every rank. Rank 0 writes, and if its disk is full, all end together."""
        self.world.first(lambda: write(self.metrics) if self.metrics else None)

    def _record_launch(self) -> None:
        try:
            if self._owed:
                self._write_record()
        except Exception as error:  # a full disk, or a fault in a script's own write, is no reason to lose the steps
            warn(f"this launch's code and flags are not recorded yet: {reason(error)}")

    def _before_saving(self) -> None:
        """On rank 0. A checkpoint's rows reach the disk before it does."""
        if self.metrics:
            self.metrics.sync()

    def save(self) -> None:
        self.catch_up()
        if self.state and self._saved_step != self.step:
            self.world.first(self._before_saving)
            self.checkpoints.save(self.step, self.state, {"train_time_s": self.train_time_s, "notes": dict(self.notes)})
            self._saved_step = self.step
            if self.mirror:
                self.checkpoints.then(self.mirror.wake)

    @contextmanager
    def clock(self) -> Iterator[None]:
        """Count what happens inside as training time. After `watch`, the clock runs on until the device is done."""
        if not self._unread:
            self._counted_to = time.perf_counter()
        yield
        self._count_time()

    def _count_time(self) -> None:
        then, self._counted_to = self._counted_to, time.perf_counter()
        self.train_time_s += self._counted_to - then

    def watch(self, loss: Any, grad_norm: Any) -> None:
        """Note this step's figures, the same on all ranks, which the device may not have worked out yet."""
        self._unread.append((self.step, loss, grad_norm))

    def catch_up(self) -> None:
        """Wait for the watched steps, and end the run if one was not finite. Logs, validations and saves do this."""
        if self._unread:
            self.world.synchronize()
            for step, loss, grad_norm in self._unread:
                if not (math.isfinite(loss) and math.isfinite(grad_norm)):
                    raise Diverged.at(step, float(loss), float(grad_norm))
            self._unread.clear()
            self._count_time()

    def due(self, every: int) -> bool:
        """Is this step a multiple of `every`, or the schedule's last?"""
        return self.step == self.flags.steps or (every > 0 and self.step % every == 0)

    def validation_due(self) -> bool:
        """Ask after each step, and once before the loop for step 0."""
        if due := self.due(self.flags.val_every) and self.step != self._saved_step:
            self.catch_up()
        return due

    def log(self, tokens: int, **values: Any) -> None:
        """Call on every rank at every step, with its tokens over all ranks. It reads the values when a row is due."""
        self.notes["tokens"] = self.notes.get("tokens", 0) + tokens
        since, then, counted = self._interval
        self._interval = since, then, counted + tokens
        due = self.due(self.flags.log_every) or self.step == self.last_step
        if due or len(self._unread) >= MOST_UNREAD:
            self.catch_up()
        if due:
            self._with_metrics(partial(self._add_row, values))
            self._interval = self.step, self.train_time_s, 0

    def _add_row(self, values: dict[str, Any], metrics: Metrics) -> None:
        since, then, tokens = self._interval
        values = {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}
        seconds = max(self.train_time_s - then, 1e-9)
        rate = tokens / seconds
        row = {"step": self.step, **values, "tokens": self.notes["tokens"], "tokens_per_s": rate}
        row["train_time_s"] = self.train_time_s
        if self.flops_per_token and self.world.peak_flops:
            row["mfu"] = rate * self.flops_per_token / self.world.peak_flops
        if self.usd_per_hour is not None and rate:
            row["usd_per_million_tokens"] = self.usd_per_hour * 1e6 / (3600 * rate)
        if peak := self.world.peak_memory_bytes():
            row["peak_memory_bytes"] = peak
        step_s = seconds / (self.step - since)
        metrics.add(row, f"{step_s * 1e3:,.0f} ms | eta {duration(step_s * (self.flags.steps - self.step))}")

    def log_validation(self, val_loss: float, **values: Any) -> None:
        """Call on every rank with the same values. Weights that give no finite loss are never saved."""
        if not math.isfinite(val_loss):
            raise Diverged(f"the validation loss after step {self.step} is {val_loss}; lower the learning rate")
        row = {"step": self.step, "val_loss": val_loss, **values, "train_time_s": self.train_time_s}
        self._with_metrics(lambda metrics: metrics.add(row, f"trained for {duration(self.train_time_s)}"))
