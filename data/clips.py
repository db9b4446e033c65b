"""The index of a set of recordings: a row a clip, built once into the cache and mapped from there. It holds no audio.

Audio that is embedded in parquet, or remote, is copied once into a flat file beside the index, since reading one
parquet row costs its whole row group.
"""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from common.console import UserError, reason, redact, say
from common.files import digest, lock, replacing
from data import audio, listings
from data.audio import BadClip, Sound
from data.files import File, is_url, suffix
from data.listings import Columns, Row
from data.vocabulary import Normaliser, Vocabulary

FORMAT = 2
SMALL = 2_000  # so few clips are all decoded, unless the user says otherwise
THREADS = 8
SCHEMA = pa.schema(
    dict(
        path=pa.large_binary(), raw=pa.large_string(), text=pa.large_string(), fault=pa.large_string(),
        seconds=pa.float64(), offset=pa.float64(), first_byte=pa.int64(), bytes=pa.int64(),
        audio_hash=pa.uint64(), text_hash=pa.uint64(), speaker_hash=pa.uint64(), stamp=pa.int64(),
    )
)  # fmt: skip
NUMBERS = ("seconds", "audio_hash", "text_hash", "speaker_hash")


@dataclass(frozen=True)
class Reading:
    """The flags that shape an index."""

    columns: Columns = Columns()  # noqa: RUF009 (frozen)
    normalise: Normaliser = Normaliser()  # noqa: RUF009
    probe_durations: bool = False
    prevalidate: bool | None = None


class Clip(NamedTuple):
    source: str
    path: str
    raw: str
    text: str
    fault: str  # why it cannot be used, if the index knows
    seconds: float
    sound: Sound
    audio_hash: int

    @property
    def name(self) -> str:
        return self.path + (f" at {self.sound.offset:g} s" if self.sound.offset else "")


def _hash(text: str) -> int:
    """0 stands for no text."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) if text else 0


def _stamp(path: str | bytes) -> int:
    """Changes when a file is mended, or appears."""
    try:
        return os.stat(path).st_ctime_ns
    except (OSError, ValueError):
        return 0


def sound_of(row: Row) -> Sound:
    """Fetches remote audio."""
    content = row.content
    if content is None and not row.path:
        raise BadClip("missing", "its row names no audio")
    if content is None and is_url(row.path):
        try:
            with File(row.path).open() as file:
                content = file.read()
        except Exception as error:  # each store has its own kinds
            raise BadClip("missing", redact(reason(error)).partition("?")[0]) from None  # a query may be a key
    return Sound(
        row.path if content is None else content, None, row.offset, None if row.offset is None else row.seconds
    )


def _examine(row: Row, reading: Reading) -> tuple[dict[str, Any], bytes | None]:
    """A row of the index, and the audio to keep beside it."""
    is_local = row.content is None and bool(row.path) and not is_url(row.path)
    text, content = reading.normalise(row.text), None
    path = os.path.abspath(row.path) if is_local else redact(row.path or row.place)
    entry = dict(path=os.fsencode(path), raw=row.text, text=text, fault=None, seconds=row.seconds or 0.0)
    entry |= dict(offset=row.offset, audio_hash=0, text_hash=_hash(text), speaker_hash=_hash(row.speaker.casefold()))
    try:
        sound = sound_of(row)
        content = sound.file if isinstance(sound.file, bytes) else None
        entry["audio_hash"] = audio.fingerprint(sound)
        if not row.seconds or reading.probe_durations or reading.prevalidate:
            entry["seconds"] = audio.header_seconds(sound)
        if reading.prevalidate:
            entry["seconds"] = len(audio.read(sound)) / audio.RATE
        if not text:
            raise BadClip("no transcript")
    except BadClip as error:
        entry |= dict(fault=str(error), stamp=_stamp(path) if row.content is None else None)
    return entry, content


def _build(files: Sequence[File], reading: Reading, flat: IO[bytes]) -> pa.Table:
    rows: Iterator[Row] = (row for file in files for row in listings.rows(file, reading.columns))
    parts, kept = [], dict[str, int]()

    def examine(some: list[Row]) -> list[tuple[dict[str, Any], bytes | None]]:
        return [_examine(row, reading) for row in some]

    with ThreadPoolExecutor(THREADS) as pool:
        while chunk := list(itertools.islice(rows, 32 * THREADS)):
            entries = []
            examined = pool.map(examine, (chunk[i : i + 32] for i in range(0, len(chunk), 32)))
            for row, (entry, content) in zip(chunk, itertools.chain.from_iterable(examined), strict=True):
                if content:
                    if row.path not in kept:  # segments of a remote recording share it
                        kept[row.path] = flat.tell()
                        flat.write(content)
                    entry |= dict(first_byte=kept[row.path], bytes=len(content))
                entries.append(entry)
            parts.append(pa.RecordBatch.from_pylist(entries, SCHEMA))
    return pa.Table.from_batches(parts, SCHEMA).combine_chunks()


def _answers(name: str) -> bool:
    """Can this remote clip be fetched now? One whose address held a secret cannot: the index does not keep that."""
    with contextlib.suppress(BadClip):
        return is_url(name) and "***" not in name and bool(sound_of(Row(name, name)))
    return False


def _load(path: Path) -> pa.Table | None:
    """None if it is absent or damaged, or if a clip that had failed may be whole now."""
    try:
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        if path.with_suffix(".audio").stat().st_size != int(table.schema.metadata[b"audio_bytes"]):
            return None
    except (OSError, pa.ArrowException, KeyError, TypeError):
        return None
    for i in np.flatnonzero(_is_set(table["stamp"])).tolist():
        name, fault = os.fsdecode(table["path"][i].as_py()), table["fault"][i].as_py()
        if _stamp(name) != table["stamp"][i].as_py() or (fault.startswith("missing") and _answers(name)):
            return None
    return table


# Arrow's own conversions import pandas, which takes longer than all the rest.
def _is_set(column: pa.ChunkedArray) -> np.ndarray:
    if column.null_count in (0, len(column)):
        return np.full(len(column), not column.null_count)
    bits = np.frombuffer(column.chunk(0).buffers()[0], np.uint8)
    return np.unpackbits(bits, count=len(column), bitorder="little").astype(bool)


def _numbers(table: pa.Table, name: str) -> np.ndarray:
    return np.frombuffer(table[name].chunk(0).buffers()[1], "f8" if name == "seconds" else "u8", len(table))


def _index(files: Sequence[File], reading: Reading, cache: Path) -> tuple[pa.Table, Path]:
    inputs = [file.key for file in (*files, listings.durations_file(files[0])) if file]
    home = "" if is_url(files[0].url) else os.path.abspath(files[0].url)  # a link's audio is beside the link
    path = cache / f"{digest([FORMAT, inputs, home, asdict(reading)])[:24]}.arrow"
    with lock(path.with_suffix(".lock"), wait=True):  # type: ignore[union-attr]
        if (table := _load(path)) is None:
            say(f"data: indexing {files[0].url}" + f" and {len(files) - 1:,} more" * (len(files) > 1) + ", once")
            for stale in (*cache.glob(f"{path.stem}.*.npy"), *cache.glob(f".{path.stem}.*.tmp")):
                stale.unlink()
            with replacing(path.with_suffix(".audio")) as flat:
                table = _build(files, reading, flat)
                table = table.replace_schema_metadata({"audio_bytes": str(flat.tell())})
            with replacing(path) as file, pa.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table)
            table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    return table, path


def _is_small(files: Sequence[File], columns: Columns, cache: Path) -> bool:
    """Remembered, as counting the rows of a remote parquet file means fetching them."""
    path = cache / f"{digest([[file.key for file in files], asdict(columns)])[:24]}.small"
    with contextlib.suppress(OSError):
        return bool(path.read_bytes())
    rows = (row for file in files for row in listings.rows(file, columns))
    small = sum(1 for _ in itertools.islice(rows, SMALL + 1)) <= SMALL
    with replacing(path) as file:
        file.write(b"1" * small)
    return small


class Clips:
    """The clips of several sources, numbered end to end. Each array has an entry a clip."""

    def __init__(self, names: Sequence[str], reading: Reading, cache: Path) -> None:
        names = list(dict.fromkeys(names))
        self.sources = [redact(name) for name in names]
        self._parts: list[tuple[pa.Table, Path]] = []
        owners, seen = list[int](), set[str]()
        for number, name in enumerate(names):
            if not (files := listings.find(name, reading.columns)):
                raise UserError(
                    f"{name} holds no list of recordings; it needs parquet files, a .jsonl manifest, a Common Voice "
                    ".tsv, LibriSpeech's .trans.txt files or a metadata.csv"
                )
            if suffix(files[0].name) in audio.SUFFIXES:
                raise UserError(f"{name} is a recording; name a manifest that lists recordings and their transcripts")
            if again := next((file for file in files if str(file.key) in seen), None):
                raise UserError(f"{again.url} is named twice, the second time by {name}; name each listing once")
            seen.update(str(file.key) for file in files)
            how = reading
            if reading.prevalidate is None:
                how = replace(reading, prevalidate=_is_small(files, reading.columns, cache))
            chapters = [file for file in files if listings.is_chapter(file)]  # thousands, so they share an index
            groups = [[file] for file in files if not listings.is_chapter(file)] + [chapters] * bool(chapters)
            if not (parts := [part for group in groups if len((part := _index(group, how, cache))[0])]):
                raise UserError(f"{name} lists no recordings; check that it is the right file, and whole")
            self._parts += parts
            owners += [number] * len(parts)
        tables = [table for table, _ in self._parts]
        self._starts = np.cumsum([0, *map(len, tables)])
        self.source = np.repeat(owners, list(map(len, tables)))
        self.is_faulty = np.concatenate([_is_set(table["fault"]) for table in tables])
        self.seconds, self.audio_hash, self.text_hash, self.speaker_hash = (
            np.concatenate([_numbers(table, name) for table in tables]) for name in NUMBERS
        )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _find(self, number: int) -> tuple[pa.Table, Path, int]:
        part = int(np.searchsorted(self._starts, number, "right")) - 1
        return *self._parts[part], int(number - self._starts[part])

    def fault(self, number: int) -> str:
        table, _, at = self._find(number)
        return table["fault"][at].as_py() or ""

    def __getitem__(self, number: int) -> Clip:
        table, index, at = self._find(number)
        row = {name: table[name][at].as_py() for name in SCHEMA.names}
        path, segment = os.fsdecode(row["path"]), (row["offset"], None if row["offset"] is None else row["seconds"])
        sound = Sound(path, None, *segment)
        if row["bytes"]:
            sound = Sound(str(index.with_suffix(".audio")), (row["first_byte"], row["bytes"]), *segment)
        source, fault = self.sources[self.source[number]], row["fault"] or ""
        return Clip(source, path, row["raw"], row["text"], fault, row["seconds"], sound, row["audio_hash"])

    def texts(self, numbers: np.ndarray) -> Iterator[str]:
        """The normalised transcripts of these clips, in the index's order."""
        wanted = np.zeros(len(self), bool)
        wanted[numbers] = True
        for (table, _), start in zip(self._parts, self._starts, strict=False):
            for at in range(0, len(table), 4096):
                if (chosen := wanted[start + at : start + min(at + 4096, len(table))]).any():
                    yield from itertools.compress(table["text"].slice(at, 4096).to_pylist(), chosen)

    def identity(self, numbers: np.ndarray) -> str:
        """Of these clips' content and order, wherever they are kept."""
        checksum = hashlib.sha256()
        for column in (self.audio_hash, self.text_hash, self.seconds):
            checksum.update(column[numbers].tobytes())
        return checksum.hexdigest()[:16]

    def count_tokens(self, vocabulary: Vocabulary) -> np.ndarray:
        """For each clip: its tokens, the frames that CTC needs for them, and the unknown ones."""

        def count(text: str) -> tuple[int, int, int]:
            ids = vocabulary.encode(text)
            return len(ids), frames_needed(ids), ids.count(vocabulary.unknown)

        counts = []
        for (_, index), (start, end) in zip(self._parts, itertools.pairwise(self._starts), strict=True):

            def write(file: IO[bytes], numbers: np.ndarray = np.arange(start, end)) -> None:  # noqa: B008
                np.save(file, np.fromiter(map(count, self.texts(numbers)), (np.int32, 3), len(numbers)))

            counts.append(np.load(cached(index.with_suffix(f".{vocabulary.identity}.npy"), write)))
        return np.concatenate(counts).T


def frames_needed(ids: Sequence[int]) -> int:
    """A frame for each token, and a blank between equal neighbours."""
    return len(ids) + sum(a == b for a, b in itertools.pairwise(ids))


def cached(path: Path, write: Callable[[IO[bytes]], object]) -> Path:
    """`path`, written by the first process that needs it."""
    if not path.exists():
        with lock(path.with_name(f"{path.name}.lock"), wait=True):  # type: ignore[union-attr]
            if not path.exists():
                with replacing(path) as file:
                    write(file)
    return path
