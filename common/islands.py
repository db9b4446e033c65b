"""A run as one of several islands that average their weights now and then. The outer step is the script's.

with Island(config, machine, __file__, identity) as run:
    run.resume(state)
    run.start(weights)
    for step in run.steps():
        ...
        mean = run.mean(weights)  # on the island's first rank
        ...
        run.spread(weights)

An island's first rank speaks for it: status goes over a `Board`, and weights over a gloo group of those ranks. Every
launch resumes from the newest step that all islands have, so that step is never pruned, and they stop on one step.
"""

import shutil
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from common import checkpoints, folder
from common.board import Board, Lost
from common.checkpoints import Checkpoints
from common.console import Diverged, Interrupted, Stop, UserError, reason, redact, say, warn
from common.devices import Machine
from common.files import digest, file_digest, read_json
from common.nodes import NodeFlags
from common.run import Run
from common.weights import weights_digest

PIECE = 1 << 23  # numbers sent at a time; between pieces an island shows that it is alive
# Flags in which islands may differ: where things are, and how a machine does its work. Data is compared by content.
OWN = {"node_rank", "master_ip", "gloo_port", "island_timeout", "join_timeout", "remote", "s3_bucket", "run_name"}
OWN |= {"data", "val_data", "data_format", "tokenizer", "text_column", "encoding", "token_dtype", "max_data_tokens"}
OWN |= {"init_from", "device", "precision", "compile", "deterministic", "device_batch", "grad_checkpoint", "num_gpus"}
OWN |= {"plain_text", "gla_chunk", "instance_price", "sample_tokens"}
OWN |= folder.CASUAL - {"stop_at", "save_every", "val_every"}
T = TypeVar("T")


class Rendezvous(dist.Store):
    """Lets gloo swap its addresses over the board."""

    def __init__(self, board: Board) -> None:
        super().__init__()
        self.board = board

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self.board.post(**{f"gloo {key}": value.hex()})

    def get(self, key: str) -> bytes:
        name, entries = f"gloo {key}", self.board.entries
        return bytes.fromhex(self.board.until(lambda: next((entry[name] for entry in entries if name in entry), None)))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class Island(Run):
    flags: NodeFlags
    world: Machine

    def __enter__(self) -> "Island":
        self.board: Board = None  # type: ignore[assignment]  # on rank 0
        self._group: Any = None
        self._asked_to_stop = 0
        try:
            self._join()  # first, so that an island which is refused leaves no folder with the wrong flags
            super().__enter__()
        except BaseException as error:
            self._leave(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error)
        super().__exit__(kind, error, traceback)

    def _leave(self, error: BaseException | None) -> None:
        if self.board:
            if error and "done" not in self.board.mine:
                cause = str(error) if isinstance(error, Stop) else repr(error)
                self._blame(cause if isinstance(error, Lost) else f"island {self.board.rank} failed: {cause}")
            self.board.close()
        self._group = None

    def _blame(self, cause: str) -> None:
        if self.board:
            self.board.post(fault=self.board.mine.get("fault", redact(cause)))

    def _lead(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and give all ranks its result or its loss of an island."""

        def attempt() -> tuple[Any, str | None]:
            try:
                return work(), None
            except Lost as error:
                return None, str(error)

        result, fault = self.world.first(attempt)
        if fault:
            raise Lost(fault)
        return result

    def _until(self, probe: Callable[[], T | None]) -> T:
        """Wait for something on the board, a moment at a time, so that a slow island times out no idle rank."""

        def look() -> T | None:
            if signum:
                self.board.post(signal=signum)
            if "offer" not in self.board.mine and self._signalled():
                self.board.post(offer=self.step)  # the earliest step at which this island can stop
            return self.board.wait(probe, 0.25)

        while True:
            signum = self.world.highest(self._asked_to_stop)
            if (result := self._lead(look)) is not None:
                return result

    def _exchange(self, name: str, value: Any) -> list[Any]:
        if self.board:
            self.board.post(**{name: value})
        return self._until(lambda: self.board.everyones(name))

    # ---- Starting ----

    def _join(self) -> None:
        f = self.flags

        def open_board() -> None:
            self.board = Board(
                str(f.master_ip), f.gloo_port, f.node_rank, f.num_nodes, f.island_timeout, f.join_timeout
            )

        say(f"DiLoCo: island {f.node_rank} of {f.num_nodes}; waiting for all at {f.master_ip} port {f.gloo_port}")
        self._lead(open_board)
        setup = {f"--{name}": value for name, value in f.values().items()} | self.identity
        setup = {name: value for name, value in setup.items() if name.removeprefix("--") not in OWN}
        setup = {name: value for name, value in setup.items() if not (f.own_data and "data (content" in name)}
        setup |= {"the use of --remote": bool(f.remote), "the use of --init_from": bool(getattr(f, "init_from", None))}
        first, *others = self._exchange("setup", folder.public(setup))
        for k, other in enumerate(others, 1):
            if names := [name for name in first | other if first.get(name) != other.get(name)]:
                listing = (
                    f"{name} is {first.get(name)} on island 0 but {other.get(name)} on island {k}" for name in names
                )
                hint = " (--own_data allows other data)" if any("data (content" in name for name in names) else ""
                raise UserError(f"the islands differ: {', '.join(listing)}; launch all alike{hint}")
        scripts = self._exchange("script", file_digest(self.script))
        if odd := [k for k, checksum in enumerate(scripts) if checksum != scripts[0]]:
            warn(f"island {odd[0]} runs another version of {self.script.name} than island 0")
        if f.num_nodes > 1:
            self._lead(self._connect)

    def _connect(self) -> None:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = timedelta(seconds=self.flags.island_timeout)
        self._store = Rendezvous(self.board)
        try:
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=self.board.address)]
            self._group = dist.ProcessGroupGloo(self._store, self.board.rank, self.board.size, options)
        except RuntimeError as error:
            self.board.wait(lambda: None, 1)
            raise Lost(
                f"gloo cannot connect the islands: {reason(error)}; each must reach the others on every TCP port"
            ) from error

    def choose_step(self, steps: list[int], fetch: Callable[[int], bool]) -> int | None:
        """The newest step of which every island has a sound checkpoint."""
        self.checkpoints.keep_from = 0
        if self.mirror:
            self.mirror.keep_from = 0
        held = self.board.exchange("found", sorted(steps))
        for step in sorted(set.intersection(*map(set, held)), reverse=True):
            notes = read_json(self.checkpoints.path(step) / checkpoints.MANIFEST)["notes"] if fetch(step) else {}
            runs = self.board.exchange(f"run at {step}", notes.get("islands"))
            if all(runs) and len(set(runs)) > 1:
                k = next(k for k, run in enumerate(runs) if run != runs[0])
                raise UserError(f"islands 0 and {k} hold checkpoints of different runs; check --out_dir and --remote")
            if all(runs):
                if ahead := [later for later in sorted(steps) if later > step]:
                    say(f"DiLoCo: not all islands have step {', '.join(map(str, ahead))}, so all go on from {step}")
                return step
        if any(step for steps in held for step in steps):  # none passes step 0 before all have saved it
            listing = "; ".join(f"island {k} has {', '.join(map(str, s)) or 'none'}" for k, s in enumerate(held))
            raise UserError(
                f"the islands have no sound checkpoint in common ({listing}); give each the --out_dir or --remote "
                "that it had, or start a new run with --init_from one island's folder"
            )
        return None

    def start(self, weights: Mapping[str, Tensor], shared: Mapping[str, Tensor]) -> bool:
        """Call after `resume`. In a new run, gives `weights` island 0's values, and returns True.

        `shared` is what, on rank 0, a resume must find the same on all islands.
        """
        if self.world.rank == 0:
            shutil.rmtree(self.dir / "unsynced", ignore_errors=True)
        layouts = self._exchange("layout", digest([(name, list(tensor.shape)) for name, tensor in weights.items()]))
        if odd := [k for k, layout in enumerate(layouts) if layout != layouts[0]]:
            raise UserError(
                f"island {odd[0]}'s parameters differ from island 0's in name, shape or order; use one script"
            )
        if self.checkpoint:
            checksums = self._exchange("shared", self.board and weights_digest(shared))
            if odd := [k for k, checksum in enumerate(checksums) if checksum != checksums[0]]:
                raise UserError(
                    f"islands 0 and {odd[0]} reached step {self.step} by different syncs, so one checkpoint is stale; "
                    "move it away, on the disk and in the mirror"
                )
            return False
        starts = self._exchange("start", self.board and (self.record["run_id"], weights_digest(weights)))
        self.notes |= {"islands": starts[0][0], "round": 0}
        if odd := [k for k, (_, checksum) in enumerate(starts) if checksum != starts[0][1]]:
            warn(f"island {odd[0]} starts with other weights than island 0, so all take island 0's")
            for name, tensor in self._transfer(weights, lambda piece: self._group.broadcast(piece, 0)).items():
                weights[name].detach().copy_(tensor)
            self.spread(weights)
        return True

    # ---- Syncing ----

    def _transfer(self, tensors: Mapping[str, Tensor], collective: Callable[[Tensor], Any]) -> dict[str, Tensor]:
        """Apply a collective to a copy of the tensors in fp32 on the CPU. Ranks other than 0 get nothing."""
        sizes = [tensor.numel() for tensor in tensors.values()]
        flat = torch.empty(sum(sizes) if self.board else 0)
        copies = {}
        if self.board:
            for (name, tensor), part in zip(tensors.items(), flat.split(sizes), strict=True):
                copies[name] = part.view(tensor.shape).copy_(tensor.detach())

        def send() -> None:
            try:
                collective(flat[at : at + PIECE]).wait()
            except RuntimeError as error:
                self.board.wait(lambda: None, 2)  # the board knows who is at fault, or soon will
                raise Lost(f"the transfer of weights failed on island {self.board.rank}: {reason(error)}") from error
            self.board.pulse()

        for at in range(0, sum(sizes) if self.flags.num_nodes > 1 else 0, PIECE):  # noqa: B007
            self._lead(send)
        return copies

    def mean(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Call on every rank. Rank 0 gets the mean over the islands, on the CPU; the other ranks get an empty dict."""
        began = time.perf_counter()
        try:
            if self.board:
                self.board.post(syncing=self.step)
            self._until(lambda: all(entry.get("syncing", 0) >= self.step for entry in self.board.entries) or None)
            met = time.perf_counter()
            sums = self._transfer(weights, lambda piece: self._group.allreduce([piece]))
        except Lost as error:
            # These weights lack the step's outer update, so they must never pass for the step's checkpoint.
            aside = Checkpoints(self.dir / "unsynced", self.world, keep_last=1, keep_every=0)
            self._blame(str(error))
            self.checkpoints.wait()  # a snapshot reuses the memory of the one before
            if self.state:
                aside.save(self.step, self.state, {"train_time_s": self.train_time_s, "notes": dict(self.notes)})
                aside.wait()
            raise self._parting(error, f"saved step {self.step}, without its sync, in {aside.root}") from error
        if not self.world.first(lambda: all(bool(total.isfinite().all()) for total in sums.values())):
            raise Diverged(f"an island's weights are not finite at step {self.step}; lower the learning rate")
        self.notes["round"] += 1
        megabytes = sum(4 * total.numel() for total in sums.values()) / 1e6
        say(
            f"sync {self.notes['round']} at step {self.step}: waited {met - began:.1f} s, "
            f"averaged {megabytes:,.1f} MB in {time.perf_counter() - met:.1f} s"
        )
        return {name: total.div_(self.flags.num_nodes) for name, total in sums.items()}

    def spread(self, weights: Mapping[str, Tensor]) -> None:
        """Give this island's other ranks the values that rank 0 has."""
        for tensor in weights.values() if self.world.size > 1 else ():
            dist.broadcast(tensor.detach(), 0)

    # ---- Stepping and stopping ----

    def _on_signal(self, signum: int, frame: object) -> None:
        if self._asked_to_stop == signum == signal.SIGINT:
            raise KeyboardInterrupt
        self._asked_to_stop = signum

    def _signalled(self) -> tuple[int, int] | None:
        return next(((k, entry["signal"]) for k, entry in enumerate(self.board.entries) if "signal" in entry), None)

    def _stopping_step(self) -> int | None:
        """After a signal to any island, all stop at the step of the one that is furthest on."""
        self._release_checkpoints()
        self.board.check()
        if not self._signalled():
            return self.last_step
        offers = self.board.everyones("offer")
        return max(offers) if offers else None

    def _release_checkpoints(self) -> None:
        """Let go of those before the newest --keep_last that all islands have; on the disks and in the mirrors."""
        places: dict[str, tuple[Any, list[int]]] = {
            "saved": (self.checkpoints, [step for step, _ in checkpoints.listed(self.checkpoints.root)])
        }
        if self.mirror:
            places["mirrored"] = self.mirror, [step for step in sorted(self.mirror.steps.copy()) if step <= self.step]
        for name, (place, steps) in places.items():
            self.board.post(**{name: steps})
            common = sorted(set.intersection(*map(set, self.board.everyones(name) or [[]])))
            if len(common) >= self.flags.keep_last:
                place.keep_from = max(place.keep_from, common[-self.flags.keep_last])

    def _parting(self, error: Lost, saved: str) -> Lost:
        return Lost(f"{error}; {saved}; launch all islands again, and they go on from the newest step that all have")

    def _save_together(self, name: str) -> None:
        self.save()
        self.checkpoints.wait()
        self._exchange(name, self.step)

    def steps(self) -> Iterator[int]:
        """As `Run.steps`. It ends only once every island has saved the last step."""
        try:
            self._save_together("ready")
            if self.board:
                self.board.pulse()
                self.board.post(started=True)
            for step in super().steps():
                yield step
                if step < self.last_step and step == self._until(self._stopping_step):
                    break
            if self.board:
                self.board.post(offer=self.board.mine.get("offer", self.step))
            self._save_together("done")
        except Lost as error:
            self._blame(str(error))
            self.save()
            self.checkpoints.wait()
            raise self._parting(error, f"saved step {self.step}") from error
        if self.step < self.last_step:
            k, signum = self._lead(self._signalled) or (self.flags.node_rank, signal.SIGTERM)
            cause = f"{signal.Signals(signum).name} on island {k}"
            raise Interrupted(f"{cause}: all islands saved step {self.step}; launch them again to go on", signum)
