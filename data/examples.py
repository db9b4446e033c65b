"""From the data flags to training and validation examples: tokenized once, in pieces, into a cache that is mapped."""

import copy
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from common.batches import IGNORE
from common.console import UserError, redact, say, warn
from common.files import cache_dir, digest, file_digest, lock, read_json, replacing, write_json, writing
from common.folder import public
from data import layouts, pairs, records, sources
from data.chat import PROMPT, Chat, Marked
from data.files import File, suffix
from data.layouts import Ids

PIECE = 256  # records tokenized at a time, on all cores
MAX_EXAMPLE_CHARS = 10_000_000  # an example is tokenized whole, which takes some 200 bytes a character
NAMED = 5  # of the records that are left out for one cause, so many are named on the console
CUT_OFF = "with the answer cut off entirely"
UNUSED = "the key {} is left out, as the record's layout has no place for it; move its text to a key that is read"
ALTERED = "the chat template drops or rewrites {} text; to train on it as it is, pass --chat_template FILE or plain"
SPELLED = "{} in a turn is read as plain text; to have the special token, write the record as a prompt and a completion"
SPECIAL = "{} in a prompt or completion is read as the special token; to have plain text, write the record as messages"


class NoTokenizer(UserError):
    """The records are text, and nothing can turn them into ids."""


def find(data: Sequence[str], val_data: Sequence[str]) -> tuple[list[File], list[File]]:
    """The training and the validation files. A parquet file's columns are checked, but no record is read."""
    prefer = sources.RECORD_SUFFIXES
    found, held_out = (
        sources.find_all([str(names)] if isinstance(names, str | PathLike) else list(map(str, names)), prefer)
        for names in (data, val_data)
    )
    if not found:
        path, val_path = pairs.files()
        found = [sources.Source([File.at(path)], [File.at(val_path)])]
        say(
            "data: no --data, so signatures and summaries from Python's standard library "
            f"({path.stat().st_size / 1e6:.2f} MB, sha256 {file_digest(path)[:12]})"
        )
    train = [file for source in found for file in source.train]
    val = [file for source in held_out for file in source.val or source.train]
    val = val or [file for source in found for file in source.val]
    apart = [file for file in train if file.key not in [other.key for other in val]]
    if len(apart) < len(train):
        say("data: --val_data is among the training files" + (", and is left out of them" if apart else ""))
    for file in train + val:
        head = file.head()
        if suffix(file.name) in sources.SHARD_SUFFIXES or head.startswith(b"\x93NUMPY"):
            raise UserError(
                f"{file.url} is a NumPy, pickled or token-shard file, which is not read here; name the parquet or JSON "
                "files with input_ids and labels that it was made from"
            )
        if head.startswith(records.PARQUET_MAGIC):
            names = records.parquet_schema(file).names
            if not records.find_column(names, (*layouts.OUTPUT, *layouts.TURNS, "labels")):
                raise UserError(f"{file.url} has the columns {', '.join(names[:12])}; it needs {layouts.LAYOUTS}")
    return apart or train, val


def _records(files: Sequence[File], encoding: str | None) -> Iterator[tuple[str, Any]]:
    for file in files:
        for place, record in records.read(file, layouts.COLUMNS, encoding):
            lists = [value for value in record.values() if isinstance(value, list)] if isinstance(record, dict) else []
            if len(lists) == 1 and not records.find_column(record, layouts.COLUMNS):  # {"data": [...]}
                items = [item for item in lists[0] if isinstance(item, dict)]
                if any(records.find_column(item, layouts.COLUMNS) for item in items):
                    yield from ((f"{place}, item {number}", item) for number, item in enumerate(lists[0], 1))
                    continue
            yield place, record


def _encoded(
    files: Sequence[File], chat: Chat | None, encoding: str | None, report: dict[str, Any]
) -> Iterator[tuple[str, Ids | str]]:
    """Each record's place, and its tokens or why it has none."""
    stream = _records(files, encoding)

    def note(loss: str, place: str) -> None:
        count, first = report["lost"].get(loss, (0, redact(place)))
        report["lost"][loss] = count + 1, first

    while raw := list(itertools.islice(stream, PIECE)):
        piece = [(place, layouts.parse(place, record)) for place, record in raw]
        texts: dict[int, Marked] = {}
        for i, (place, parsed) in enumerate(piece):
            if not isinstance(parsed, Ids | str):
                if chat is None:
                    raise NoTokenizer(f"{place} is text, and the model has no tokenizer; name one with --tokenizer")
                parts = parsed if isinstance(parsed, layouts.Completion) else [turn.content for turn in parsed]
                if sum(map(len, parts)) > MAX_EXAMPLE_CHARS:
                    raise UserError(f"{place} has over {MAX_EXAMPLE_CHARS:,} characters; split or remove it")
                texts[i] = chat.mark(place, parsed)
                for token in dict.fromkeys(texts[i].spelled.values()):
                    note((SPELLED if texts[i].is_templated else SPECIAL).format(token), place)
                report["text"] += 1
                report["templated"] += texts[i].is_templated
                report["endless"] += not (end := texts[i].end_token)
                report["end_tokens"] += [end] * (end not in (None, *report["end_tokens"]))
                for key in layouts.unused_keys(raw[i][1], parsed):
                    note(UNUSED.format(key), place)
                for role in texts[i].altered:
                    note(ALTERED.format(role), place)
        encoded = dict(zip(texts, chat.encode(list(texts.values())) if chat else [], strict=True))
        for i, (place, parsed) in enumerate(piece):
            if isinstance(parsed, Ids) and (odd := parsed.labels[(parsed.labels < 0) & (parsed.labels != IGNORE)]).size:
                raise UserError(f"{place} has the label {odd[0]}; the label for no loss is {IGNORE}")
            yield place, encoded.get(i, parsed)  # type: ignore[arg-type]


def _write(
    folder: Path, files: Sequence[File], chat: Chat | None, seq_len: int, vocab_size: int, encoding: str | None
) -> None:
    """tokens.bin has (id, label) pairs, and index.bin each example's (start, length, answer tokens)."""
    report: dict[str, Any] = dict(records=0, text=0, templated=0, endless=0, truncated=0)
    report |= dict(left_out={}, lost={}, end_tokens=[])
    checksum, start = hashlib.sha256(), 0
    with (
        replacing(folder / "tokens.bin") as tokens,
        replacing(folder / "index.bin") as index,
        replacing(folder / "left_out.txt") as left_out,
    ):
        for place, example in _encoded(files, chat, encoding, report):
            report["records"] += 1
            if not isinstance(example, str):
                ids, labels = example
                if (odd := np.r_[ids[(ids < 0) | (ids >= vocab_size)], labels[labels >= vocab_size]]).size:
                    raise UserError(
                        f"{place} has the token id {odd[0]}, and the model has {vocab_size:,} ids; use its tokenizer"
                    )
                answer = 1 + np.flatnonzero(labels[1:] >= 0)  # nothing predicts the first token
                if (kept := answer[answer < seq_len]).size:
                    length = int(kept[-1]) + 1  # what follows the last target changes no loss
                    rows = np.stack([ids[:length], labels[:length]], axis=1).astype("<i4").tobytes()
                    tokens.write(rows)
                    index.write(np.array([start, length, len(kept)], "<i8").tobytes())
                    checksum.update(length.to_bytes(8) + rows)
                    start += length
                    report["truncated"] += len(kept) < len(answer)
                    continue
                example = CUT_OFF if answer.size else layouts.NO_ANSWER
            count, places = report["left_out"].get(example, (0, []))
            report["left_out"][example] = count + 1, [*places, place][:NAMED]
            left_out.write(f"{redact(place)}: {example}\n".encode(errors="backslashreplace"))
    report["left_out"] = public(report["left_out"])
    sizes = {name: (folder / name).stat().st_size for name in ("tokens.bin", "index.bin")}
    write_json(folder / "report.json", report | {"sha256": checksum.hexdigest(), "sizes": sizes})


def _is_whole(folder: Path) -> bool:
    try:
        sizes = read_json(folder / "report.json")["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (UserError, OSError):
        return False


def _folder(files: Sequence[File], chat: Chat | None, seq_len: int, vocab_size: int, encoding: str | None) -> Path:
    code = [file_digest(path) for path in sorted(Path(__file__).parent.glob("*.py"))]  # a copy may be edited
    recipe = [[file.key for file in files], chat and chat.identity, seq_len, vocab_size, encoding, code]
    return cache_dir("examples", digest(recipe)[:24])


def forget(files: Sequence[File], chat: Chat | None, seq_len: int, vocab_size: int, encoding: str | None) -> None:
    """Make the next `Examples` with these arguments read the records anew."""
    folder = _folder(files, chat, seq_len, vocab_size, encoding)
    with lock(folder / ".lock", wait=True), writing(folder):  # type: ignore[union-attr]
        (folder / "report.json").unlink(missing_ok=True)


class Examples:
    """`examples[i]` is (ids, labels), unshifted, with IGNORE where there is no loss. Each ends with a target."""

    def __init__(
        self, files: Sequence[File], chat: Chat | None, seq_len: int, vocab_size: int, encoding: str | None = None
    ) -> None:
        self.folder, self.name = _folder(files, chat, seq_len, vocab_size, encoding), sources.mention(list(files))
        with lock(self.folder / ".lock", wait=True):  # type: ignore[union-attr]
            if not _is_whole(self.folder):
                if (size := sum(file.size or 0 for file in files)) > 2e7:
                    say(f"tokenizing {self.name} ({size / 1e6:,.0f} MB), once")
                for draft in self.folder.glob(".*.tmp"):  # of a process that was killed
                    draft.unlink()
                _write(self.folder, files, chat, seq_len, vocab_size, encoding)
            self.report = report = read_json(self.folder / "report.json")
        causes = []
        for cause, (count, places) in report["left_out"].items():
            more = f"; and {count - NAMED:,} more, listed in {self.folder / 'left_out.txt'}" * (count > NAMED)
            causes.append(
                f"{count:,} {cause}{f' by --seq_len {seq_len}' * (cause == CUT_OFF)} ({'; '.join(places)}{more})"
            )
        if not report["sizes"]["index.bin"]:
            advice = "raise --seq_len" if CUT_OFF in report["left_out"] else f"records need {layouts.LAYOUTS}"
            raise UserError(f"{self.name} has nothing to learn from: {', '.join(causes) or 'no records'}; {advice}")
        for cause in causes:
            warn(f"of {report['records']:,} records, leaving out {cause}")
        for loss, (count, first) in report["lost"].items():
            warn(f"in {count:,} of {report['records']:,} records (first: {first}), {loss}")
        if report["truncated"]:
            say(f"data: in {self.name}, --seq_len {seq_len} cuts the end off {report['truncated']:,} answer(s)")
        if report["endless"]:
            warn("the chat template ends an answer with no special token, so the model will not learn to stop")
        self.is_whole_source = True  # and not a part of it
        self.tokens = np.memmap(self.folder / "tokens.bin", "<i4", "r").reshape(-1, 2)
        self.index = np.memmap(self.folder / "index.bin", "<i8", "r").reshape(-1, 3)
        self.with_prompts = False  # make the prompts of text records targets too

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> Ids:
        start, length, _ = self.index[i]
        ids, labels = np.array(self.tokens[start : start + length].T, np.int64)
        return Ids(ids, np.where(labels == PROMPT, ids if self.with_prompts else IGNORE, labels))

    def part(self, rows: slice) -> "Examples":
        part = copy.copy(self)
        part.index = self.index[rows]
        part.is_whole_source = self.is_whole_source and len(part) == len(self)
        return part

    @property
    def lengths(self) -> np.ndarray:
        return self.index[:, 1]

    @property
    def answer_tokens(self) -> int:
        return int(self.index[:, 2].sum())

    @property
    def identity(self) -> str:
        return digest([self.report["sha256"], int(self.index[0, 0]), len(self)])[:16]

    def describe(self) -> str:
        return f"{len(self):,} examples of {self.lengths.sum():,} tokens, {self.answer_tokens:,} in answers"


def split(train: Examples, val: Examples | None, val_tokens: int) -> tuple[Examples, Examples]:
    """At most `val_tokens` to validate on, but one example at least: from `val`, or else the last tenth of `train`."""

    def fitting(lengths: np.ndarray, tokens: float) -> int:
        return max(1, int(np.searchsorted(np.cumsum(lengths), tokens, side="right")))

    if val is None:
        if len(train) < 2:
            raise UserError(f"{train.name} has one example, and validation needs another; add some, or --val_data")
        count = fitting(train.lengths[::-1], min(val_tokens, math.floor(train.lengths.sum() / 10)))
        train, val = train.part(slice(-count)), train.part(slice(-count, None))
        origin = "the end of the data (--val_data names others)"
    else:
        count = fitting(val.lengths, val_tokens)
        val, origin = val.part(slice(count)), val.name + f", cut at --val_tokens {val_tokens}" * (count < len(val))
    say(f"data: training on {train.describe()}, from {train.name}")
    say(f"data: validating on {val.describe()}, from {origin}")
    return train, val
