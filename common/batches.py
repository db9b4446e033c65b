"""Which tokens each step trains on. The order is computed, never stored, so any step's batch is found at once."""

import functools
import hashlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from common.console import UserError
from common.shards import Tokens
from common.world import World

IGNORE = -100  # the target of filler positions, as in torch's cross-entropy
RESIDENT_TOKENS = 1 << 24  # a corpus up to this size is in the page cache after a few steps
BLOCK = 4096  # positions shuffled at a time


def shuffled(positions: np.ndarray, n: int, seed: int, epoch: int) -> np.ndarray:
    """Entries of a permutation of range(n), without building it.

    A Feistel network permutes all numbers of 2h bits; one that lands past n goes through again until it is inside.
    """
    half = np.uint64(max(2, ((n - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.frombuffer(hashlib.sha512(f"{seed} {epoch}".encode()).digest(), "<u8")
    out, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        left, right = out[pending] >> half, out[pending] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        out[pending] = (left << half) | right
        pending = pending[out[pending] >= n]
    return out.astype(np.int64)


@functools.lru_cache(maxsize=8)
def _block(n: int, seed: int, epoch: int, block: int) -> list[int]:
    return shuffled(np.arange(block * BLOCK, min(n, (block + 1) * BLOCK)), n, seed, epoch).tolist()


def order(n: int, seed: int, start: int, count: int, shift: int = 0) -> list[int]:
    """Items `start` to `start + count` of an endless order in which each epoch visits range(n) once.

    With `shift`, each epoch begins that far in and wraps round.
    """
    places = ((position // n, (position + shift) % n) for position in range(start, start + count))
    return [_block(n, seed, epoch, place // BLOCK)[place % BLOCK] for epoch, place in places]


def check_divides(flag: str, value: int, unit: int, arithmetic: str) -> None:
    """Refuse a global batch that the ranks cannot share evenly, naming the nearest that they can."""
    if value < unit or value % unit:
        nearest = " or ".join(str(n) for n in (value // unit * unit, (value // unit + 1) * unit) if n > 0)
        raise UserError(f"{flag} {value} is not a multiple of {unit} ({arithmetic}); try {nearest}")


class Batches:
    """`batches[step]` is this rank's rows of that step's global batch, each of `seq_len + overlap` tokens.

    Window k starts at token k * seq_len, so every token but the first is a target once an epoch.

    Of several `nodes` that each train on `rows` rows a step, `node` takes its slice of their joint batch.
    With `whole` it takes every window instead, but begins each epoch at a place of its own: that suits a node with its
    own data, and nodes with the same data still share no window until together they have seen all.
    """

    def __init__(
        self, tokens: Tokens, seq_len: int, rows: int, seed: int, world: World, overlap: int = 1,
        prefetch: bool = False, node: int = 0, nodes: int = 1, whole: bool = False,
    ) -> None:  # fmt: skip
        check_divides("the global batch of", rows, world.size, "it counts sequences, and each rank takes as many")
        self.tokens, self.seq_len, self.rows, self.seed, self.world = tokens, seq_len, rows, seed, world
        self.width = seq_len + overlap
        self.windows = (len(tokens) - overlap) // seq_len
        if self.windows < 1:
            raise UserError(
                f"the training data is shorter than one window: it has {len(tokens):,} tokens and one takes "
                f"{self.width:,}; give --data more, or lower the sequence length"
            )
        self._slice, self._slices, self._shift = (0, 1, node * self.windows // nodes) if whole else (node, nodes, 0)
        self._announced = -1
        self._pool = ThreadPoolExecutor(1) if prefetch else None
        self._ahead: dict[int, Future[np.ndarray]] = {}

    def _starts(self, step: int) -> list[int]:
        share = self.rows // self.world.size
        first = (step * self._slices + self._slice) * self.rows + self.world.rank * share
        return [k * self.seq_len for k in order(self.windows, self.seed, first, share, self._shift)]

    def _read(self, step: int) -> np.ndarray:
        if len(self.tokens) > RESIDENT_TOKENS:  # the disk works on the next batch while this one trains
            for ahead in [step + 1] if self._announced == step else [step, step + 1]:
                for start in self._starts(ahead):
                    self.tokens.announce(start, self.width)
            self._announced = step + 1
        return np.array([self.tokens.read(start, self.width) for start in self._starts(step)])

    def __getitem__(self, step: int) -> np.ndarray:
        ready = self._ahead.get(step)
        if self._pool:
            self._ahead = {step + 1: self._pool.submit(self._read, step + 1)}
        return ready.result() if ready else self._read(step)

    def epochs(self, steps: int) -> float:
        return steps * self._slices * self.rows / self.windows

    def describe(self, steps: int) -> str:
        tail = len(self.tokens) - (self.windows - 1) * self.seq_len - self.width
        batch = f"{self._slices} x " * (self._slices > 1) + f"{self.rows * self.seq_len:,}"
        return (
            f"plan: {steps:,} steps of {batch} tokens are {self.epochs(steps):.3g} passes over "
            f"{self.windows:,} windows" + (f" (the last {tail:,} tokens fill none and are left out)" if tail else "")
        )


def validation_batches(
    tokens: Tokens, seq_len: int, rows: int, world: World
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """This rank's (inputs, targets) of consecutive windows: over all ranks, every target once.

    Every rank gets equally many batches of at most `rows` rows, as sharded models need. Filler has the target IGNORE.
    """
    windows = -(-(len(tokens) - 1) // seq_len)
    for first in range(0, windows, rows * world.size):
        share = min(rows, -(-(windows - first) // world.size))
        ids = tokens.read((first + world.rank * share) * seq_len, share * seq_len + 1)
        inputs, targets = np.zeros(share * seq_len, np.int64), np.full(share * seq_len, IGNORE)
        inputs[: len(ids[:-1])], targets[: len(ids[1:])] = ids[:-1], ids[1:]
        yield inputs.reshape(share, seq_len), targets.reshape(share, seq_len)
