"""Writing token shards: tokenized in parallel, in pieces, and picked up at the last whole shard after a kill."""

import itertools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.console import UserError, is_speaker, say
from common.files import digest, lock, read_json, replacing, write_json, writing
from common.shards import Shard, llmc_header, open_shard
from data import documents
from data.documents import Blanks, Piece
from data.files import File
from data.sources import MANIFEST, local_shard
from data.tokenizer import Tokenizer, from_meta

FORMAT = 1
READERS = 2  # raise it when the same file comes to be read as other text, so that its cached tokens are made anew
SHARD_TOKENS = 100_000_000
BATCH_SIZE = 1 << 18  # characters or ids handed to a thread at a time

Item = Piece | np.ndarray
Place = tuple[int, int]  # a file's number, and an item's number in it


@dataclass(frozen=True)
class Input:
    """A file, and how it is read."""

    file: File
    kind: str  # text, token parquet or shard
    column: str = "text"  # or documents.WHOLE_FILE
    encoding: str | None = None
    dtype: str | None = None

    @property
    def key(self) -> list[Any]:
        # The first readers took every file to be in --encoding, so nothing that they made under that flag is reused.
        readers = [READERS] if self.kind == "text" and self.encoding else []
        return [self.file.key, self.kind, self.column, self.encoding, self.dtype, *readers]

    def shard(self) -> Shard:
        path = local_shard(self.file)
        meta = from_meta(path.with_name("meta.pkl")) if path.with_name("meta.pkl").exists() else None
        return open_shard(path, self.dtype, meta.vocab_size if isinstance(meta, Tokenizer) else meta)

    def pieces(self, blanks: Blanks) -> Iterator[Piece]:
        """The whole of a text file."""
        return documents.pieces(self.file, self.column, self.encoding, blanks)

    def items(self, blanks: Blanks) -> Iterator[Item]:
        if self.kind == "text":
            return self.pieces(blanks)
        if self.kind == "token parquet":
            return documents.token_rows(self.file, self.column)
        shard = self.shard()
        return (shard.read(start, start + BATCH_SIZE) for start in range(0, shard.count, BATCH_SIZE))


def _batches(inputs: Sequence[Input], start: Place, blanks: Blanks) -> Iterator[tuple[Place, list[Item]]]:
    batch: list[Item] = []
    size = 0
    for i in range(start[0], len(inputs)):
        for j, item in itertools.islice(enumerate(inputs[i].items(blanks)), start[1] if i == start[0] else 0, None):
            if not batch:
                place = i, j
            batch.append(item)
            size += len(item.text if isinstance(item, Piece) else item)
            if size >= BATCH_SIZE:
                yield place, batch
                batch, size = [], 0
        if batch and inputs[i].kind != "text":  # ready-made ids may be wrong, and the error must name their file
            yield place, batch
            batch, size = [], 0
    if batch:
        yield place, batch


def encode(batch: list[Item], tokenizer: Tokenizer | None) -> tuple[np.ndarray, bool]:
    """A batch's ids, and whether they stand for exactly the bytes of its text."""
    pieces = [item for item in batch if isinstance(item, Piece)]
    if not pieces or tokenizer is None:
        return np.concatenate(batch, dtype=np.int64, casting="unsafe"), tokenizer is not None and tokenizer.lossless
    spaced = tokenizer.adds_space  # it then puts back the space at which a document was cut
    encoded = tokenizer.encode_batch([p.text.removeprefix(" ") if spaced and not p.opens else p.text for p in pieces])
    counted = sum(int(tokenizer.token_bytes[ids].sum()) for ids in encoded) - spaced * sum(p.opens for p in pieces)
    before, after = (np.array([] if i is None else [i], np.int64) for i in (tokenizer.before, tokenizer.after))
    parts, texts = [], iter(encoded)
    for item in batch:
        parts += [before[: item.opens], next(texts), after[: item.closes]] if isinstance(item, Piece) else [item]
    return np.concatenate(parts, dtype=np.int64, casting="unsafe"), counted == sum(len(p.text.encode()) for p in pieces)


def _encoded(
    batches: Iterator[tuple[Place, list[Item]]], tokenizer: Tokenizer | None, workers: int
) -> Iterator[tuple[Place, np.ndarray, bool]]:
    """In order, with a bounded number of batches in flight. The tokenizers release Python's lock."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the threads are ours
    flying: deque[tuple[Place, Future[tuple[np.ndarray, bool]]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for entry in itertools.chain(batches, [None]):
            if entry:
                flying.append((entry[0], pool.submit(encode, entry[1], tokenizer)))
            while len(flying) > (2 * workers if entry else 0):
                place, result = flying.popleft()
                yield place, *result.result()


class _Progress:
    """A counter on a terminal; elsewhere, a line now and then."""

    def __init__(self, split: str, files: int, tokens: int) -> None:
        from tqdm import tqdm

        self.split, self.files, self.tokens, self.said = split, files, tokens, time.monotonic()
        hidden = not (sys.stdout.isatty() and is_speaker())
        self.bar = tqdm(initial=tokens, unit=" tokens", unit_scale=True, leave=False, file=sys.stdout, disable=hidden)

    def add(self, tokens: int, file: int) -> None:
        self.tokens += tokens
        self.bar.set_description(f"{self.split}: file {file + 1} of {self.files}", refresh=False)
        self.bar.update(tokens)
        if self.bar.disable and time.monotonic() - self.said > 10:
            say(f"{self.split}: file {file + 1} of {self.files}, {self.tokens:,} tokens")
            self.said = time.monotonic()


def _write_split(
    folder: Path, split: str, inputs: Sequence[Input], tokenizer: Tokenizer | None, state: dict[str, Any],
    save: Callable[[], None], shard_tokens: int, limit: int | None, workers: int,
) -> None:  # fmt: skip
    """`state["next"]` is where the next shard starts: a batch's place, and how many of its ids are written."""
    narrow = not tokenizer and all(entry.kind == "shard" and entry.shard().dtype.itemsize <= 2 for entry in inputs)
    vocab_size = tokenizer.vocab_size if tokenizer else 1 << (16 if narrow else 32)
    dtype = "<u2" if vocab_size <= 1 << 16 else "<u4"
    blanks = Blanks()
    file, item, used = state["next"]
    stream = _encoded(_batches(inputs, (file, item), blanks), tokenizer, workers)
    progress = _Progress(split, len(inputs), sum(state["shards"].values()))

    def fetch() -> tuple[Place, np.ndarray] | None:
        for place, ids, exact in stream:
            if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
                raise UserError(
                    f"{inputs[place[0]].file.url} has the token id {min(ids.min(), 0) or ids.max()}, outside the "
                    f"vocabulary of {vocab_size}; pass the --tokenizer that made it"
                )
            if len(ids):
                state["exact_bytes"] &= exact
                return place, ids
        return None

    with progress.bar:
        current = fetch()
        while current and (room := min(shard_tokens, shard_tokens if limit is None else limit - progress.tokens)):
            name, count = f"{split}_{len(state['shards']):06d}.bin", 0
            with replacing(folder / name) as out:
                out.write(llmc_header(dtype, 0))
                while current and count < room:
                    ids = current[1][used : used + room - count]
                    out.write(ids.astype(dtype).tobytes())
                    count, used = count + len(ids), used + len(ids)
                    progress.add(len(ids), current[0][0])
                    if used == len(current[1]):
                        current, used = fetch(), 0
                out.seek(0)
                out.write(llmc_header(dtype, count))
            state["shards"][name] = count
            state["next"] = [*current[0], used] if current else [len(inputs), 0, 0]
            save()
    if blanks.count:
        say(f"data: passed over {blanks.count:,} record(s) or file(s) without text, the first at {blanks.first}")


def recipe(splits: Mapping[str, Sequence[Input]], tokenizer: Tokenizer | None, *options: object) -> str:
    """A hash of all that the shards depend on."""
    files = {split: [entry.key for entry in inputs] for split, inputs in splits.items()}
    return digest([FORMAT, files, tokenizer and tokenizer.identity, options])[:24]


def write_shards(
    folder: Path, splits: Mapping[str, Sequence[Input]], tokenizer: Tokenizer | None,
    limit: int | None = None, shard_tokens: int = SHARD_TOKENS, workers: int | None = None,
) -> dict[str, Any]:  # fmt: skip
    """Make `folder` hold the splits' tokens, doing only what is left to do. Returns its manifest.

    `limit` caps each split. Several processes may call this at once: one works and the others wait.
    """
    path, wanted = folder / MANIFEST, recipe(splits, tokenizer, limit, shard_tokens)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with lock(folder / ".lock", wait=True):  # type: ignore[union-attr]
        states = {split: {"shards": {}, "next": [0, 0, 0], "exact_bytes": True} for split in splits}
        fresh = {"format": FORMAT, "recipe": wanted, "complete": False, "splits": states}
        manifest: dict[str, Any] = _read_manifest(folder) if path.exists() else fresh
        done = {name: count for state in manifest["splits"].values() for name, count in state["shards"].items()}
        if manifest["recipe"] != wanted and done:
            raise UserError(
                f"{folder} holds shards of other files or settings, or of an earlier release; remove it or choose "
                "another --out_dir"
            )
        is_whole = all(_is_whole(folder / name, count) for name, count in done.items())
        if manifest["recipe"] != wanted or manifest["splits"].keys() != splits.keys() or not is_whole:
            manifest, done = fresh, {}
        if manifest["complete"]:
            return manifest
        if done:
            say(f"continuing after {len(done)} finished shard(s)")
        for draft in folder.glob(".*.tmp"):
            draft.unlink()
        write_json(path, manifest)
        if tokenizer:
            tokenizer.save(folder)
        for split, inputs in splits.items():
            state, threads = manifest["splits"][split], workers or min(32, os.cpu_count() or 1)
            _write_split(
                folder,
                split,
                inputs,
                tokenizer,
                state,
                lambda: write_json(path, manifest),
                shard_tokens,
                limit,
                threads,
            )
            if not state["shards"]:
                raise UserError(f"{inputs[0].file.url} is empty: it holds no text or tokens; name other data")
        manifest["complete"] = True
        write_json(path, manifest)
        return manifest


def _is_whole(path: Path, count: int) -> bool:
    try:
        return open_shard(path).count == count
    except UserError:
        return False


def _read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST, FORMAT)

    def is_sound(split: str, state: Any) -> bool:
        match state:
            case {"shards": dict(shards), "next": [int(), int(), int()] as place, "exact_bytes": bool()}:
                in_order = list(shards) == [f"{split}_{i:06d}.bin" for i in range(len(shards))]
                counts = all(isinstance(n, int) and 0 <= n < 1 << 62 for n in (*shards.values(), *place))
                return split.isalpha() and in_order and counts and bool(shards or not manifest["complete"])
        return False

    match manifest:
        case {"recipe": str(), "complete": bool(), "splits": dict(splits)} if splits:
            if all(itertools.starmap(is_sound, splits.items())):
                return manifest
    raise UserError(f"{folder / MANIFEST} is damaged; remove its folder and prepare the shards again")


def check_prepared(folder: Path, whole: bool) -> bool:
    """Refuse a prepared folder that is unfinished or, if it is used `whole`, lacks a shard. Are its bytes exact?"""
    manifest = _read_manifest(folder)
    complete, states = manifest["complete"], manifest["splits"].values()
    counts = {name: count for state in states for name, count in state["shards"].items() if whole}
    absent = [name for name in counts if not os.path.exists(folder / name)]
    if not complete or absent:
        state = f"lacks {absent[0]}" if absent else "is only partly prepared"
        raise UserError(f"{folder} {state}; run the same data/prepare.py command again")
    for name, count in counts.items():
        if (found := open_shard(folder / name).count) != count:
            raise UserError(f"{folder / name} has {found:,} tokens, and {MANIFEST} says {count:,}; prepare it again")
    return all(state["exact_bytes"] for state in states)
