"""Batches for a device mesh. Each host reads the rows that its devices hold, two steps ahead, in a thread."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import NamedSharding

from common.batches import Batches, order
from common.world import World

AHEAD = 2
Positions = dict[str, list[int]]  # by row: where a source that cannot seek stands, its epoch first


class Batch(NamedTuple):
    """Arrays, or their shapes and shardings while a step is compiled."""

    inputs: Any
    targets: Any
    segments: Any  # equal within a document


class Source(Protocol):
    """`Windows` is one, and `data.stream.Lanes` another."""

    def read(self, step: int, rows: Sequence[int], positions: Positions) -> Iterator[tuple[np.ndarray, Positions]]:
        """These rows of each global batch after `step` steps, and the positions from which the next one follows."""

    def passes(self, step: int, positions: Positions) -> float: ...

    def describe(self, steps: int) -> str: ...


class Windows(Batches):
    """Mapped tokens, in the order that every script uses. It needs no positions."""

    def read(self, step: int, rows: Sequence[int], positions: Positions) -> Iterator[tuple[np.ndarray, Positions]]:
        while True:
            windows = order(self.windows, self.seed, step * self.rows, self.rows)
            for row in rows:
                self.tokens.announce(windows[row] * self.seq_len, self.width)
            yield np.stack([self.tokens.read(windows[row] * self.seq_len, self.width) for row in rows]), {}
            step += 1

    def passes(self, step: int, positions: Positions) -> float:
        return self.epochs(step)


class Markers(NamedTuple):
    """The ids that open and close a document, where there are any."""

    before: int | None = None
    after: int | None = None

    def segments(self, inputs: np.ndarray) -> np.ndarray:
        """Along the last axis, a number that rises where a document starts."""
        starts = inputs == self.before
        starts[..., 1:] |= inputs[..., :-1] == self.after
        return starts.cumsum(-1)

    def batch(self, inputs: np.ndarray, targets: np.ndarray, sharding: NamedSharding) -> Batch:
        """Only the parts that this host's devices hold are used."""
        arrays = [x.astype(np.int32) for x in (inputs, targets, self.segments(inputs))]
        return Batch(*(jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in arrays))


class Feed:
    """Training batches of the shape (micro-steps, sequences, time). `positions` are those after the last one taken."""

    def __init__(self, source: Source, markers: Markers, like: jax.ShapeDtypeStruct, world: World) -> None:
        self.source, self.markers, self.like, self.world = source, markers, like, world
        self.positions: Positions = {}
        # A row may span hosts and a host may hold rows that are far apart, so ask the sharding.
        numbers = np.arange(like.shape[0] * like.shape[1]).reshape(like.shape[:2])
        held = like.sharding.addressable_devices_indices_map(like.shape).values()
        self.rows = sorted({int(row) for index in held for row in numbers[index[:2]].flat})

    def after(self, step: int) -> Iterator[Batch]:
        """The batches that follow `step` steps. One host's bad data is raised on all."""
        windows, (micro_steps, sequences, length) = self.source.read(step, self.rows, self.positions), self.like.shape

        def read() -> tuple[Batch, Positions]:
            ids = np.zeros((micro_steps * sequences, length + 1), np.int32)
            ids[self.rows], positions = next(windows)
            stacked = ids.reshape(micro_steps, sequences, -1)
            return self.markers.batch(stacked[..., :-1], stacked[..., 1:], self.like.sharding), positions

        with ThreadPoolExecutor(1) as pool:
            coming = deque(pool.submit(read) for _ in range(AHEAD))
            while True:
                parts = self.world.each(lambda: coming[0].result()[1])
                self.positions = {row: position for part in parts for row, position in part.items()}
                coming.append(pool.submit(read))
                yield coming.popleft().result()[0]
