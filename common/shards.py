"""Token files as other trainers write them, told apart by content and memory-mapped as one stream."""

import bisect
import functools
import hashlib
import itertools
import mmap
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.console import UserError, reason
from common.files import cache_dir, digest, read_json, write_json

LLMC = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic -> version, dtype
LLMC_OTHER = {20240522: "an eval file", 20240326: "weights", 20240327: "a debug state", 20240328: "a tokenizer"}
LLMC_OTHER |= {20240527: "a training state", 20240803: "weights"}
LLMC_HEADER_BYTES = 1024
NPY_MAGIC = b"\x93NUMPY"
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
SCAN_TOKENS = 1 << 20


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick
class Shard:
    path: Path
    kind: str
    dtype: np.dtype
    offset: int  # of the first token, in bytes
    count: int
    mtime_ns: int
    fortran_rows: int = 0  # of a 2-D .npy that is stored column by column
    origin: str = ""  # the user's files, where this is a cached conversion of them

    def read(self, start: int, stop: int) -> np.ndarray:
        array = _mapped(self)[1]
        return array.reshape(-1, self.fortran_rows).T.flat[start:stop] if self.fortran_rows else array[start:stop]

    def announce(self, start: int, stop: int) -> None:
        """Have the kernel fetch just these pages, in the background. Unannounced, each fault waits for far more."""
        first, end = (self.offset + min(n, self.count) * self.dtype.itemsize for n in (start, stop))
        first -= first % mmap.PAGESIZE
        _mapped(self)[0].madvise(mmap.MADV_WILLNEED, first, end - first)


@functools.lru_cache(maxsize=128)  # each map holds a file descriptor
def _mapped(shard: Shard) -> tuple[mmap.mmap, np.ndarray]:
    with shard.path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pages, np.frombuffer(pages, shard.dtype, shard.count, shard.offset)


def has_shard_header(head: bytes) -> bool:
    return head.startswith(NPY_MAGIC) or int.from_bytes(head[:4], "little") in LLMC.keys() | LLMC_OTHER.keys()


def llmc_header(dtype: str, count: int) -> bytes:
    magic, version = next((magic, version) for magic, (version, stored) in LLMC.items() if stored == dtype)
    return struct.pack("<3i", magic, version, count).ljust(LLMC_HEADER_BYTES, b"\0")


def _megatron_layout(index: Path) -> tuple[str, int]:
    with index.open("rb") as file:
        head = file.read(34)
    if len(head) < 34 or not head.startswith(MEGATRON_MAGIC):
        raise UserError(f"{index} is truncated or is no Megatron index; restore it, or remove it to read bare tokens")
    version, code, sequences, documents = struct.unpack("<QBQQ", head[9:])
    if version != 1 or code not in MEGATRON_DTYPES:
        raise UserError(f"{index} has version {version} and dtype code {code}; only version 1 with integers is tokens")
    if index.stat().st_size < 34 + 12 * sequences + 8 * documents:
        raise UserError(f"{index} is truncated: it is too short for its {sequences:,} sequences; copy it again")
    count = np.memmap(index, "<i4", "r", 34, (sequences,)).sum(dtype=np.int64) if sequences else 0
    return MEGATRON_DTYPES[code], int(count)


def _guess_dtype(path: Path, size: int, vocab_size: int | None) -> str:
    """Wide ids read as narrower ones pass any range check, with zeros in between: so try the widest first."""
    if size < 64 and (size % 4 or 0 < (vocab_size or 0) <= 1 << 16):
        return "<u2"
    starts = np.unique(np.linspace(0, max(0, size - 4096), 16).astype(np.int64) // 8 * 8)
    sample = np.concatenate([np.fromfile(path, "<i4", 1024, offset=int(start)) for start in starts])
    if np.mean((sample >= 0) & (sample < (vocab_size or 1 << 20))) < 0.9:  # a few bad ids must not change the reading
        return "<u2"
    if size < 64 or not sample.any():
        raise UserError(f"{path} is too small or too empty to tell the width of its ids; pass --token_dtype")
    return "<i4" if sample[1::2].any() else "<i8"


def open_shard(path: Path, dtype: str | None = None, vocab_size: int | None = None) -> Shard:
    """Read a token file's header and check its size. `dtype`, or the hint `vocab_size`, is for those without one."""
    try:
        status, offset, rows = path.stat(), 0, 0
        size = status.st_size
        with path.open("rb") as file:
            head = file.read(12).ljust(12, b"\0")
        magic, version, count = struct.unpack("<3i", head)
        if size == 0:
            raise UserError(f"{path} is empty; write or copy it again")
        if path.with_suffix(".idx").exists():
            kind, (stored, count) = "Megatron", _megatron_layout(path.with_suffix(".idx"))
        elif magic in LLMC:
            kind, stored, offset = f"llm.c v{LLMC[magic][0]}", LLMC[magic][1], LLMC_HEADER_BYTES
            if size >= offset and version != LLMC[magic][0]:
                raise UserError(f"{path} has llm.c's magic number but the unknown version {version}; write it again")
        elif magic in LLMC_OTHER:
            raise UserError(f"{path} is {LLMC_OTHER[magic]} of llm.c, not tokens; name the token shards alone")
        elif head.startswith(NPY_MAGIC):
            try:
                array = np.load(path, mmap_mode="r", allow_pickle=False)
            except Exception as error:  # numpy's header parser raises many kinds
                raise UserError(f"{path} is a truncated, damaged or pickled .npy: {reason(error)}") from error
            if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
                raise UserError(f"{path} holds {array.dtype} of shape {array.shape}; tokens are 1-D or 2-D integers")
            kind, stored, offset, count = "npy", array.dtype.str, array.offset, array.size
            rows = 0 if array.flags.c_contiguous else len(array)
        else:
            kind, stored = (
                "headerless",
                np.dtype(dtype).newbyteorder("<").str if dtype else _guess_dtype(path, size, vocab_size),
            )
            count = -(-size // np.dtype(stored).itemsize)
    except OSError as error:
        raise UserError(f"cannot read {path}: {reason(error)}") from error
    if count < 0:
        raise UserError(f"{path} has a damaged {kind} header, which counts {count:,} tokens; write or copy it again")
    if size != (expected := offset + count * np.dtype(stored).itemsize):
        raise UserError(
            f"{path} is {'truncated' if size < expected else 'too long'}: {count:,} tokens ({kind}, "
            f"{np.dtype(stored).name}) take {expected:,} bytes, and it has {size:,}; write or copy it again"
            + (", or pass the right --token_dtype" if kind == "headerless" else "")
        )
    return Shard(path, kind, np.dtype(stored), offset, count, status.st_mtime_ns, rows)


def survey(shard: Shard) -> dict:
    """A shard's lowest and highest id and its sha256. One pass in small pieces; a large file's is remembered."""
    identity = [str(shard.path.resolve()), shard.path.stat().st_ctime_ns, shard.mtime_ns, shard.count, shard.dtype.str]
    memo = cache_dir("surveys") / f"{digest(identity)}.json" if shard.count > 4 * SCAN_TOKENS else None
    if memo and memo.exists():
        return read_json(memo)
    low, high, checksum = 0, 0, hashlib.sha256()
    with shard.path.open("rb") as file:
        file.seek(shard.offset)
        while piece := file.read(SCAN_TOKENS * shard.dtype.itemsize):
            ids = np.frombuffer(piece, shard.dtype)
            low, high = min(low, int(ids.min())), max(high, int(ids.max()))
            checksum.update(piece)
    result = {"low": low, "high": high, "sha256": checksum.hexdigest()}
    if memo:
        write_json(memo, result)
    return result


class Tokens:
    """Shards, joined end to end; or the part of them from `start` to `stop`."""

    def __init__(self, shards: Sequence[Shard], start: int = 0, stop: int | None = None) -> None:
        self.shards = [shard for shard in shards if shard.count]
        self.edges = [0, *itertools.accumulate(shard.count for shard in self.shards)]
        self.start, self.stop = start, self.edges[-1] if stop is None else stop

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> "Tokens":
        start, stop, _ = part.indices(len(self))
        return Tokens(self.shards, self.start + start, self.start + max(start, stop))

    def _spans(self, start: int, count: int) -> Iterator[tuple[Shard, int, int]]:
        at, stop = self.start + start, min(self.start + start + count, self.stop)
        while at < stop:
            i = bisect.bisect_right(self.edges, at) - 1
            yield self.shards[i], at - self.edges[i], stop - self.edges[i]
            at = self.edges[i + 1]

    def read(self, start: int, count: int) -> np.ndarray:
        """Up to `count` ids as int64, across shard edges."""
        parts = [shard.read(first, stop).astype(np.int64) for shard, first, stop in self._spans(start, count)]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts])

    def announce(self, start: int, count: int) -> None:
        """Say that these ids will be read soon."""
        for shard, first, stop in self._spans(start, count):
            shard.announce(first, stop)

    def check(self, vocab_size: int, advice: str) -> str:
        """Refuse ids outside the vocabulary. Returns a fingerprint of the content, which moving the files keeps."""
        with ThreadPoolExecutor(4) as pool:
            surveys = list(pool.map(survey, self.shards))
        for shard, found in zip(self.shards, surveys, strict=True):
            if found["low"] < 0 or found["high"] >= vocab_size:
                name = shard.origin or f"{shard.path} ({shard.kind}, {shard.dtype.name})"
                raise UserError(
                    f"{name} has the token id {found['low'] or found['high']}, outside the vocabulary of {vocab_size}; "
                    + advice
                )
        return digest([[found["sha256"] for found in surveys], self.start, self.stop])[:16]
