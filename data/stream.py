"""Text that is tokenized while it is read, for corpora too large to copy first.

Row r of every global batch is fed by lane r, so the batches do not depend on the number of hosts. Each epoch deals the
files to the lanes anew, in shares where there are too few. A lane shuffles its documents block by block and starts its
next epoch alone. Its position is five numbers, from which it is opened again.
"""

import bisect
import glob
import itertools
import os
import random
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from common.batches import order
from common.console import UserError, say
from common.files import digest
from common.shards import Tokens
from data import corpus, documents, records, sources, writer
from data.corpus import Corpus
from data.documents import Blanks, Piece
from data.files import File, is_url, reading, remark, suffix
from data.flags import TextFlags
from data.tokenizer import Tokenizer
from data.writer import Input

MAX_PIECES = 64  # a longer document (4M characters) goes on as a new one, so that memory is bounded
BLOCK_CHARS = 1 << 23
HELD_OUT = range(9, 100_000, 10)  # the last file's documents that validate when the source has no such split

Document = list[Piece]


def _passing_over(file: File) -> None:
    """A stream has no end at which to give a count."""
    remark(f"passing over the records without text in {file.url}")


def _documents(pieces: Iterator[Piece]) -> Iterator[Document]:
    held: Document = []
    for piece in pieces:
        held.append(Piece(piece.text, opens=not held, closes=piece.closes or len(held) + 1 == MAX_PIECES))
        if held[-1].closes:
            yield held
            held = []


def _row_group(entry: Input, table: Any, group: int, column: str) -> Iterator[Piece]:
    for batch in table.iter_batches(256, row_groups=[group], columns=[column], use_threads=False):
        for record in batch.to_pylist():
            for text in documents.texts(f"{entry.file.url}, row group {group}", record, column):
                if not (text and text.strip()):
                    _passing_over(entry.file)
                yield from documents.cut([text or ""])


def read(
    entry: Input, part: int = 0, parts: int = 1, start: int = 0, skip: range = range(0)
) -> Iterator[tuple[int, int, Document]]:
    """One share of a file from the row group `start` on: each document with its row group and its number.

    Shares take turns at the row groups of a parquet file that has enough, and so read nothing else. Otherwise they
    take turns at the documents. Those whose numbers are in `skip` are no share's.
    """

    def ours(number: int, parts: int) -> bool:
        return number not in skip and (number - bisect.bisect(skip, number)) % parts == part % parts

    if entry.column == documents.WHOLE_FILE or not entry.file.head().startswith(records.PARQUET_MAGIC):
        blanks = Blanks(notify=lambda: _passing_over(entry.file))
        found = enumerate(_documents(entry.pieces(blanks)))
        yield from ((0, number, document) for number, document in found if ours(number, parts))
        return
    import pyarrow.parquet

    with reading(entry.file.url), entry.file.open() as raw:
        table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        if not (column := records.find_column(table.schema_arrow.names, [entry.column])):
            raise records.missing_column(entry.file.url, [entry.column], table.schema_arrow.names, "--text_column")
        groups = range(table.num_row_groups)
        firsts = [0, *itertools.accumulate(table.metadata.row_group(group).num_rows for group in groups)]
        by_group = len(groups) >= parts
        for group in (group for group in groups[start:] if not by_group or group % parts == part):
            found = enumerate(_documents(_row_group(entry, table, group, column)), firsts[group])
            yield from (
                (group, number, document) for number, document in found if ours(number, 1 if by_group else parts)
            )


class HeldOut(Input):
    """A file's documents that the lanes pass over."""

    @property
    def key(self) -> list[Any]:
        return [*super().key, repr(HELD_OUT)]

    def items(self, blanks: Blanks) -> Iterator[Piece]:
        early = itertools.takewhile(lambda found: found[1] < HELD_OUT.stop, read(self))
        return (piece for _, number, document in early if number in HELD_OUT for piece in document)


@dataclass(frozen=True)
class Text:
    inputs: Sequence[Input]
    tokenizer: Tokenizer
    holds_out: bool

    def read(self, file: int, part: int = 0, parts: int = 1, start: int = 0) -> Iterator[tuple[int, int, Document]]:
        passed_over = HELD_OUT if self.holds_out and file == len(self.inputs) - 1 else range(0)
        return read(self.inputs[file], part, parts, start, passed_over)


class Lanes:
    """`rows` lanes of windows, of `seq_len` + 1 tokens at a stride of `seq_len`."""

    def __init__(self, text: Text, seq_len: int, rows: int, seed: int, buffer: int, workers: int) -> None:
        self.text, self.seq_len, self.rows, self.seed, self.workers = text, seq_len, rows, seed, workers
        self.block_documents, self.parts = max(1, buffer // rows), -(-rows // len(text.inputs))
        every = itertools.chain.from_iterable(map(text.read, range(len(text.inputs))))
        if (count := sum(1 for _ in itertools.islice(every, rows))) < rows:
            raise UserError(
                f"a stream needs a document for each of the batch's {rows} sequences, and the data has {count}; "
                "use --no_use_streaming"
            )

    def _epoch(self, row: int, epoch: int, start: list[int]) -> Iterator[tuple[list[int], Document]]:
        """A lane's documents from `start` on, each with its place: the share's turn, its row group and its number."""
        shares = len(self.text.inputs) * self.parts
        for turn in range(row, shares, self.rows):
            if turn >= start[0]:
                file, part = divmod(order(shares, self.seed, epoch * shares + turn, 1)[0], self.parts)
                for group, number, document in self.text.read(file, part, self.parts, start[1] * (turn == start[0])):
                    if [turn, group, number] >= start:
                        yield [turn, group, number], document

    def blocks(self, row: int, epoch: int = 0, *start: int) -> Iterator[tuple[list[int], np.ndarray]]:
        """A lane's shuffled blocks without end: where each starts, and its tokens."""
        while True:
            found = self._epoch(row, epoch, list(start or (0, 0, 0)))
            for place, document in found:
                block, size = [document], sum(len(piece.text) for piece in document)
                while len(block) < self.block_documents and size < BLOCK_CHARS and (more := next(found, None)):
                    block.append(more[1])
                    size += sum(len(piece.text) for piece in more[1])
                draw = random.Random(f"{self.seed} {row} {epoch} {place}")  # only `random()` is alike in every Python
                block = [block[i] for i in np.argsort([draw.random() for _ in block])]
                yield [epoch, *place], writer.encode(list(itertools.chain(*block)), self.text.tokenizer)[0]
            epoch, start = epoch + 1, ()

    def _windows(self, row: int, position: list[int]) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Each window with the position of its last token, which is the first of the next."""
        held: list[np.ndarray] = []
        at, count = position[-1], 0
        for place, ids in self.blocks(row, *position[:-1]):
            at = min(at, len(ids))  # a mended file may have a shorter block here
            while (end := at + self.seq_len + 1 - count) <= len(ids):
                yield np.concatenate([*held, ids[at:end]]), [*place, end - 1]
                at, held, count = end - 1, [], 0
            at, held, count = 0, [*held, ids[at:]], count + len(ids) - at

    def read(
        self, step: int, rows: Sequence[int], positions: dict[str, list[int]]
    ) -> Iterator[tuple[np.ndarray, dict[str, list[int]]]]:
        """These rows of each batch from `positions` on, and the positions after it."""
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the threads are ours
        lanes = [self._windows(row, positions.get(str(row), [0] * 5)) for row in rows]
        with ThreadPoolExecutor(self.workers) as pool:
            while True:
                windows, after = zip(*pool.map(next, lanes), strict=True)
                yield np.stack(windows), dict(zip(map(str, rows), after, strict=True))

    def passes(self, step: int, positions: dict[str, list[int]]) -> float:
        """The epochs that the lanes have finished, on average."""
        return sum(position[0] for position in positions.values()) / self.rows

    def describe(self, steps: int) -> str:
        size = sum(entry.file.size or 0 for entry in self.text.inputs)
        return (
            f"plan: {steps:,} steps of {self.rows * self.seq_len:,} tokens are {steps * self.rows * self.seq_len:,} "
            f"tokens, streamed from {size / 1e6:,.1f} MB of files, which start over when they end"
        )


def _pinned(inputs: list[Input]) -> list[Input]:
    """Hugging Face files at their data set's present commit, so that an upload cannot change them under a run."""
    commits: dict[str, str] = {}

    def pin(entry: Input) -> Input:
        if not (found := re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(/.*)", entry.file.url)):
            return entry
        from huggingface_hub import HfApi

        if (name := found[1]) not in commits:
            with reading(entry.file.url):
                commits[name] = str(HfApi().dataset_info(name, expand=["sha"]).sha)
            say(f"data: pinned to hf://datasets/{name}@{commits[name]}")
        return replace(entry, file=replace(entry.file, url=f"hf://datasets/{name}@{commits[name]}{found[2]}"))

    return [pin(entry) for entry in inputs]


def _fingerprint(entry: Input) -> list[Any]:
    """What can be known of the content without reading it all. Copying the file keeps it."""
    file = entry.file
    content = file.version if is_url(file.url) else file.head().hex()
    return [file.name, file.size, content, file.only, file.without, entry.column, entry.encoding]


def load(flags: TextFlags, default_tokenizer: str, wanted: bool | None, workers: int) -> tuple[Corpus, Text] | None:
    """A corpus whose training text is a stream; or None, where that is not `wanted` (None: for remote records)."""
    on_disk = all(glob.glob(os.path.expanduser(name), recursive=True) for name in flags.data)
    if not flags.data or wanted is False or (wanted is None and (on_disk or flags.max_data_tokens)):
        return None
    if flags.max_data_tokens:
        raise UserError("--max_data_tokens reads into the token cache, which contradicts --use_streaming; keep one")
    train, val, made_with = corpus.find_inputs(flags)
    remote_records = all(is_url(e.file.url) and suffix(e.file.name) in sources.RECORD_SUFFIXES for e in train)
    if any(entry.kind != "text" for entry in train) or not (wanted or remote_records):
        return None
    flags.require("val_tokens", lambda n: n >= 1, "1 or more")
    flags.idle("token_dtype", "on a stream of text")
    tokenizer = corpus.settle_tokenizer(flags.tokenizer, default_tokenizer, train + val, made_with, train)[0]
    assert tokenizer, "text always has one"
    if (vocab_size := flags.vocab_size or tokenizer.vocab_size) < tokenizer.vocab_size:
        raise UserError(f"--vocab_size {vocab_size} is below the {tokenizer.vocab_size} ids of the tokenizer")
    pinned = _pinned(train + val)
    train, val = pinned[: len(train)], pinned[len(train) :]
    text = Text(train, tokenizer, holds_out=not val)
    origin = sources.mention([entry.file for entry in val])
    if not val:
        val, origin = [HeldOut(**vars(train[-1]))], f"every tenth document at the start of {train[-1].file.name}"
        if next(iter(val[0].items(Blanks())), None) is None:
            raise UserError(
                f"{train[-1].file.url} has too few documents for a stream to hold out each tenth; name --val_data, or "
                "use --no_use_streaming"
            )
    shards, exact = corpus.to_shards(val, tokenizer, flags.val_tokens + 2, workers)
    tokens = Tokens(shards)[: flags.val_tokens + 1]
    identity = {
        "training data (content hash)": "stream " + digest([_fingerprint(entry) for entry in train])[:16],
        "stream (file names, hold-out)": digest([[entry.file.name for entry in train], text.holds_out])[:16],
        "validation data (content hash)": tokens.check(vocab_size, "pass the --tokenizer that made it"),
        "tokenizer (hash)": tokenizer.identity,
    }
    say(f"data: streaming {sources.mention([entry.file for entry in train])} (--no_use_streaming caches the tokens)")
    say(f"data: {len(tokens):,} validation tokens from {origin}")
    say(f"tokenizer: {tokenizer.name}; {vocab_size:,} ids")
    return Corpus(Tokens([]), tokens, tokenizer, vocab_size, exact, identity, {"text"}, is_builtin=False), text
