"""Which clips each step trains on, and worker processes that prepare them ahead, in order."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from common.console import UserError, warn

POOL = 10_000  # clips that are sorted together
MAX_PADDING = 0.09  # of any batch
PATIENCE_S = 10
GRACE_S = 5  # for workers to leave


class Batch(NamedTuple):
    clips: list[int]
    speeds: list[float]
    epoch: int = 0
    position: int = 0  # in the epoch...
    of: int = 1  # ...of so many batches

    @property
    def next(self) -> tuple[int, int]:
        """The cursor after this batch."""
        return (self.epoch, self.position + 1) if self.position + 1 < self.of else (self.epoch + 1, 0)


@dataclass
class Plan:
    """Each epoch visits every clip once, in batches of like duration that depend only on the seed and the epoch."""

    clips: np.ndarray
    seconds: np.ndarray  # of each of `clips`
    seed: int
    batch_seconds: float
    batch_size: int | None = None
    speed_perturb: float = 0.0

    def __post_init__(self) -> None:
        self._last: tuple[int, Any] = (-1, None)

    def epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An order of range(len(clips)), each clip's speed, and each batch's start and end in that order."""
        if self._last[0] == epoch:
            return self._last[1]
        draw, n = np.random.default_rng([self.seed, epoch]), len(self.clips)
        order, speeds = draw.permutation(n), 1 + self.speed_perturb * draw.uniform(-1, 1, n)
        heard, ends = self.seconds / speeds, [0]  # sorted as they will be heard, or the speeds would undo the sorting
        for first in range(0, n, POOL):
            pool = order[first : first + POOL]
            pool[:] = pool[np.argsort(-heard[pool], kind="stable")]
            lengths, sums, at = heard[pool].tolist(), [0.0, *np.cumsum(heard[pool]).tolist()], 0
            while at < len(pool):
                size = max(1, int(min(self.batch_seconds / lengths[at], self.batch_size or n, len(pool) - at)))
                while sums[at + size] - sums[at] < (1 - MAX_PADDING) * size * lengths[at] and size > 1:
                    size -= 1
                at += size
                ends.append(first + at)
        bounds = np.stack([ends[:-1], ends[1:]], axis=1)
        self._last = epoch, (order, speeds, bounds[draw.permutation(len(bounds))])
        return self._last[1]

    def batches(self, epoch: int = 0, position: int = 0) -> Iterator[Batch]:
        """Without end, from a cursor."""
        while True:
            order, speeds, bounds = self.epoch(epoch)
            for at in range(position, len(bounds)):
                members = order[slice(*bounds[at])]
                yield Batch(self.clips[members].tolist(), speeds[members].tolist(), epoch, at, len(bounds))
            epoch, position = epoch + 1, 0

    def steps(self, batches_per_step: int, epoch: int = 0, position: int = 0) -> Iterator[list[Batch]]:
        batches = self.batches(epoch, position)
        while True:
            yield list(itertools.islice(batches, batches_per_step))

    def survey(self) -> tuple[int, float, float]:
        """Of the first epoch: its batches, its padding, and the share of batches in which no second clip fits."""
        order, speeds, bounds = self.epoch(0)
        heard = self.seconds / speeds
        longest, sizes = heard[order[bounds[:, 0]]], bounds[:, 1] - bounds[:, 0]
        alone = float(np.mean(2 * longest > self.batch_seconds))
        return len(bounds), max(0.0, float(1 - heard.sum() / (longest * sizes).sum())), alone


_work: Callable[..., Any]  # in a worker


def _start_worker(work: Callable[..., Any], lifeline: tuple[int, int]) -> None:
    def leave_with_parent() -> None:
        os.read(lifeline[0], 1)
        os._exit(0)

    global _work
    _work = work
    for signum in (signal.SIGINT, signal.SIGTERM):  # the parent finishes its step, and needs its data for that
        signal.signal(signum, signal.SIG_IGN)
    threadpool_limits(1)
    os.close(lifeline[1])
    threading.Thread(target=leave_with_parent, daemon=True).start()


def _do(job: Any) -> Any:
    return _work(job)


class Workers:
    """Processes that call `work`. Enter it before the model is loaded or a lock is taken, as they are forks."""

    def __init__(
        self, work: Callable[[Any], Any], count: int, timeout_s: float, describe: Callable[[Any], str]
    ) -> None:
        self.work, self.count, self.timeout_s, self.describe = work, count, timeout_s, describe
        self.waited_s = 0.0

    def __enter__(self) -> "Workers":
        if self.count:
            self._lifeline = os.pipe()
            fork = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(self.count, fork, _start_worker, (self.work, self._lifeline))
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._pool.submit(int).result()  # forks them all now
        return self

    def __exit__(self, *_: object) -> None:
        """Jobs under way may finish, since the pool waits for ever for the rest of a result that was cut short. And
        the pool must be gone before Python exits, whose own clean-up races with it. A stalled worker holds up neither.
        """
        if self.count:
            closing = threading.Thread(target=self._pool.shutdown, kwargs={"cancel_futures": True}, daemon=True)
            closing.start()
            closing.join(GRACE_S)
            for end in self._lifeline:
                os.close(end)
            closing.join(GRACE_S)

    def _await(self, job: Any, future: Future[Any]) -> Any:
        for limit in [PATIENCE_S, self.timeout_s - PATIENCE_S] if self.timeout_s > PATIENCE_S else [self.timeout_s]:
            with contextlib.suppress(TimeoutError):
                return future.result(limit)
            if limit == PATIENCE_S < self.timeout_s:
                warn(f"waiting for {self.describe(job)}; the disk is slow, or there are too few --workers")
        raise UserError(
            f"{self.describe(job)} did not arrive in {self.timeout_s:g} s; check the disk, or raise --data_timeout"
        )

    def map(self, jobs: Iterable[Any], ahead: int = 0) -> Iterator[Any]:
        """The results in the jobs' order. Each worker is kept two jobs ahead, and all together at least `ahead`."""
        jobs, pending = iter(jobs), collections.deque[tuple[Any, Future[Any]]]()
        while True:
            start = time.perf_counter()
            if not self.count:
                if (job := next(jobs, None)) is None:
                    return
                result = self.work(job)
            else:
                try:
                    room = max(2 * self.count, ahead) + 1 - len(pending)
                    pending.extend((job, self._pool.submit(_do, job)) for job in itertools.islice(jobs, room))
                    if not pending:
                        return
                    result = self._await(*pending.popleft())
                except BrokenExecutor:
                    raise UserError("a data worker died, probably for lack of memory; use fewer --workers") from None
            self.waited_s += time.perf_counter() - start
            yield result
