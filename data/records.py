"""Records from JSON lines, JSON arrays, CSV and parquet, and plain text, in bounded memory, with their places.

`read(file, columns)` yields `(place, record)`, the place being like `train.jsonl, line 7`. A record is a dict; a plain
text file is one `PlainText`. `field` finds a column whatever its letter case.
"""

import csv
import fnmatch
import functools
import io
import itertools
import json
import re
import tarfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

from common.console import UserError
from data.files import CHUNK, File, decode, decompressed, reading, remark, suffix

MAX_RECORD_CHARS = 1 << 28
MAX_TITLE_ROWS = 20
TSV_SAMPLE_CHARS = 1 << 18  # these say whether a TSV quotes its cells
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
PROSE_SUFFIXES = (".txt", ".md", ".text", ".markdown", ".rst", ".raw")
PARQUET_MAGIC = b"PAR1"
UNREAD = {b"PK\x03\x04": "a zip archive or Office file", b"\xd0\xcf\x11\xe0": "an Office file", b"%PDF-": "a PDF"}
UNREAD |= {b"7z\xbc\xaf": "a 7z archive", b"Rar!\x1a": "a RAR archive", b"{\\rtf1": "rich text"}
DELIMITERS = ",;\t|"
NO_DELIMITER = "\uffff"  # for a table of one column
FENCE = "```"  # around text that was copied from a chat or a README
QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])')
# A JSON string, which may be cut off, or else what JSON forbids and people type: a comment, a fence, a last comma.
STRING_OR_SLIP = re.compile(
    r'"(?:[^"\\]++|\\.?)*+"?|((?:(?<!\S)//|^#|^```)[^\n]*+(?=\n)|,(?=\s*+[}\]]))', re.DOTALL | re.MULTILINE
)
SWALLOWED_ROWS = re.compile(r"[^\n]*(\n[^\t\n]+\t[^\n]*)+")  # a TSV cell whose further lines all look like rows
SPACE = re.compile(r"[\s\ufeff]*")  # files joined by `cat` keep their byte-order marks

Records = Iterator[tuple[str, Any]]


class InvalidJSON(UserError):
    """A file that starts like JSON, or is named so, does not parse."""


@dataclass
class PlainText:
    chunks: Iterator[str]


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """`File Name`, `file_name` and `fileName` are one name."""
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().casefold()
    return re.sub(r"(?<=[^\W_])[ _-](?=[^\W_])", "", name)


def find_column(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The first of `wanted` that is among `names`: spelled the same, or else but for case and spacing."""
    names = list(names)
    for column in wanted:
        for matches in ([column] * (column in names), [name for name in names if fold(name) == fold(column)]):
            if matches:
                return matches[0]
    return None


def field(record: dict[str, Any], *wanted: str) -> Any:
    """None where the record lacks it."""
    return record.get(find_column(record, wanted))  # type: ignore[arg-type]


def missing_column(place: str, wanted: Sequence[str], found: Iterable[str], flag: str) -> UserError:
    names = ", ".join(repr(name[:40]) for name in itertools.islice(found, 12)) or "none"
    advice = f"name the right one with {flag}" if flag else "rename the columns"
    return UserError(f"{place} has no column {' or '.join(map(repr, wanted))} (it has {names}); {advice}")


def _too_long(place: str) -> UserError:
    return UserError(f"{place} starts a record of over {MAX_RECORD_CHARS:,} characters; close its quote or split it")


def _without_slips(text: str) -> str:
    """JSON text from the start of a value on, with spaces where it has comments, fences and last commas."""
    return STRING_OR_SLIP.sub(lambda found: " " * len(found[0]) if found[1] else found[0], text)


def _rows(place: str, value: Any) -> Records:
    """The value itself, unless it is a table as pandas writes it by default: {"text": {"0": ..., "1": ...}, ...}."""
    first: Any = next(iter(value.values()), None) if isinstance(value, dict) else None
    is_numbered = isinstance(first, dict) and first and all(map(str.isdigit, first))
    if is_numbered and all(isinstance(cells, dict) and cells.keys() == first.keys() for cells in value.values()):
        yield from ((f"{place}, row {row}", {name: cells[row] for name, cells in value.items()}) for row in first)
    else:
        yield place, value


def _json(chunks: Iterator[str], name: str) -> Records:
    """Values one after another, on one line each or not; a top-level array gives its items."""
    decoder, text, at, line, ended = json.JSONDecoder(strict=False), "", 0, 1, False
    in_array = False

    def refill() -> None:  # doubles what is held, so that a long record is parsed a few times only
        nonlocal text, at, ended
        more = list(itertools.islice(chunks, 1 + (len(text) - at) // CHUNK))
        text, at, ended = text[at:] + ("".join(more) or "\n"), 0, not more

    def advance(to: int) -> None:
        nonlocal at, line
        line, at = line + text.count("\n", at, to), to

    while True:
        advance(SPACE.match(text, at).end())  # type: ignore[union-attr]
        if at == len(text):
            if ended:
                break
            refill()
        elif text[at] in (",]" if in_array else ",["):
            in_array = {"[": True, "]": False}.get(text[at], in_array)
            at += 1
        else:
            try:
                value, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                is_comment = text.startswith(("//", "#", FENCE), error.pos) and text.find("\n", error.pos) < 0
                cut_short = error.msg.startswith("Unterminated") or len(text) - error.pos < 16 or is_comment
                if cut_short and not ended:
                    if len(text) - at > MAX_RECORD_CHARS:
                        raise _too_long(f"{name}, line {line}") from None
                    refill()
                    continue
                if (mended := _without_slips(text[at:])) == text[at:]:
                    below = text.count("\n", at, error.pos)
                    raise InvalidJSON(
                        f"{name}, line {line} starts invalid or cut-off JSON: {error.msg.removesuffix(' at')}"
                        f"{f' (on line {line + below})' * bool(below)}; mend it"
                    ) from None
                remark(f"passing over the comments, code fences or trailing commas in {name}")
                text, at = mended, 0
                continue
            except (RecursionError, ValueError):
                raise UserError(f"{name}, line {line} nests too deeply or has too long a number; mend it") from None
            yield from _rows(f"{name}, line {line}", value)
            advance(end)
    if in_array:
        raise InvalidJSON(f"{name} is truncated: its JSON array never closes; write or copy it again")


def lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    """Cut at `\\n` alone, which each keeps."""
    held: list[str] = []
    size = 0
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        for line in whole:
            yield "".join(held) + line + "\n"
            held, size = [], 0
        held.append(rest)
        if (size := size + len(rest)) > MAX_RECORD_CHARS:
            raise _too_long(name)
    if any(held):
        yield "".join(held)


def _cells(line: str, delimiter: str) -> list[str]:
    """Those that are not blank."""
    if len(line) >= 1 << 16 or line.startswith(("sep=", FENCE)):
        return []
    return [cell for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) if cell.strip()]


def _is_header(line: str, above: list[str], delimiter: str, columns: Sequence[str]) -> bool:
    """A data row may hold a column's name too. It has figures, or goes on a table as wide as itself."""
    header = _cells(line, delimiter)
    if not any(map(str.strip, above)) or len({fold(column) for column in columns} & set(map(fold, header))) > 1:
        return True
    if f"{delimiter} " not in line:  # then `My texts, 2024` is a sentence, and not two cells
        above = [other.replace(f"{delimiter} ", " ") for other in above]
    widths = (0 if other.startswith("#") else len(_cells(other, delimiter)) for other in reversed(above))
    return max(itertools.takewhile(bool, widths), default=0) < len(header) and not any(map(str.isdigit, header))


def _csv_header(top: list[str], name: str, columns: Sequence[str], flag: str) -> tuple[int, str]:
    """The first line that names a wanted column, and its delimiter. Lines above it are a title."""
    is_tsv = suffix(name) == ".tsv"
    first = next((line for line in top if _cells(line, ",") and not line.startswith("#")), "")
    error = missing_column(name, columns, re.split(f"[{DELIMITERS}]", first.strip()[:4096]), flag)

    def delimiter_of(line: str) -> str | None:
        present = [delimiter for delimiter in "\t" * is_tsv + DELIMITERS if delimiter in line]
        tried = present or ["\t" if is_tsv else NO_DELIMITER]
        return next((delimiter for delimiter in tried if find_column(_cells(line, delimiter), columns)), None)

    for number, line in enumerate(top):
        if not (delimiter := delimiter_of(line)):
            continue
        below = next(filter(str.strip, top[number + 1 :]), "")
        if delimiter not in line and (other := delimiter_of(below)) and other in below and f"{other} " not in below:
            continue  # a title that is the column's name
        if _is_header(line, top[:number], delimiter, columns):
            return number, delimiter
        raise UserError(f"{error}, or if line {number + 1} is the header, remove the lines above it")
    raise error


def _has_plain_quotes(top: list[str], goes_on: bool) -> bool:
    """Of a TSV's first lines. A program that quotes its cells leaves no " outside a quoted one."""
    text = "".join(top)
    if any('""' in cell[1:-1] for cell in QUOTED_CELL.findall(text)):
        return False
    rest = QUOTED_CELL.sub("", text)
    if goes_on:  # and so may the last cell
        rest = re.sub(r'(?<![^\t\n])"(?:[^"]++|"")*+\Z', "", rest)
    return '"' in rest


def _csv(chunks: Iterator[str], name: str, columns: Sequence[str], flag: str, quoting: bool) -> Records:
    csv.field_size_limit(MAX_RECORD_CHARS)
    rest = lines(chunks, name)
    top = list(itertools.islice(rest, MAX_TITLE_ROWS + 1))
    skipped, delimiter = _csv_header(top, name, columns, flag)
    if any(line.strip() for line in top[:skipped]):
        remark(f"the header of {name} is on line {skipped + 1}; passing over what stands above it")
    fenced, top = any(line.startswith(FENCE) for line in top[:skipped]), top[skipped:]
    spaced = f"{delimiter} " in top[0]  # typed as `a, b`; in other files a cell's first space is its own
    if delimiter != "\t" or top[0].startswith('"'):
        quoting = True
    elif quoting and not spaced:
        size = 0
        while size < TSV_SAMPLE_CHARS and (more := next(rest, None)):
            top.append(more)
            size += len(more)
        if _has_plain_quotes(top, size >= TSV_SAMPLE_CHARS):
            remark(f'{name} does not quote its cells, so each " in it is read as text')
            quoting = False
    rows = csv.reader(
        itertools.chain(top, rest), delimiter=delimiter, strict=True, skipinitialspace=spaced,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
    )  # fmt: skip
    line = skipped + 1
    try:
        header = [cell.strip() for cell in next(rows)]
        for column in columns:
            if (header.count(column) or [*map(fold, header)].count(fold(column))) > 1:
                raise UserError(f"{name} has two columns named {column!r}; rename one")
        width = max(i for i, cell in enumerate(header) if cell) + 1
        line = skipped + rows.line_num + 1
        for row in rows:
            if any(cell.strip() for cell in row[width:]):
                raise UserError(
                    f"{name}, line {line} has {len(row)} cells and the header has {width}; put quotes around cells "
                    f"that hold {delimiter!r}"
                )
            if delimiter == "\t" and any(map(SWALLOWED_ROWS.fullmatch, row)):
                raise UserError(
                    f'{name}, line {line} has a " that either opens a cell of several lines or is plain text; save '
                    "the table as CSV or JSON lines, which leave no doubt"
                )
            if [cell.strip('\ufeff" \t') for cell in row] == header:  # files joined by `cat`
                remark(f"passing over the repeats of the header in {name}")
            elif any(cell.strip() for cell in row) and not (fenced and row == [FENCE]):
                yield f"{name}, line {line}", dict(itertools.zip_longest(header[:width], row[:width]))
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise _too_long(f"{name}, line {line}") from None
        cause = str(error).replace(f"'{NO_DELIMITER}'", "a line end")
        raise UserError(
            f'{name}, line {line} is not valid CSV: {cause}; quote the cell and double each " in it'
        ) from None


def parquet_batches(raw: IO[bytes], columns: Sequence[str] | None) -> Iterator[Any]:
    """Arrow batches of a few megabytes."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    for i in range(table.num_row_groups):
        group = table.metadata.row_group(i)
        rows = min(1024, max(1, group.num_rows * (4 << 20) // max(1, group.total_byte_size)))
        yield from table.iter_batches(rows, row_groups=[i], columns=columns, use_threads=False)


def parquet_schema(file: File) -> Any:
    import pyarrow.parquet

    with reading(file.url), file.open() as raw:
        raw.seek(-4, io.SEEK_END)
        if raw.read(4) != PARQUET_MAGIC:
            raise UserError(f"{file.url} is a truncated parquet file; write or copy it again")
        return pyarrow.parquet.read_schema(raw)


def _parquet(file: File, columns: Sequence[str], flag: str) -> Records:
    names = parquet_schema(file).names
    if not (present := [*dict.fromkeys(name for column in columns if (name := find_column(names, [column])))]):
        raise missing_column(file.url, columns, names, flag)
    with file.open() as raw:
        records = (record for batch in parquet_batches(raw, present) for record in batch.to_pylist())
        yield from ((f"{file.url}, row {number}", record) for number, record in enumerate(records, 1))


def layout(start: str, name: str, columns: Sequence[str]) -> str:
    """json, csv or text, from a file's first characters, with its suffix to settle what they leave open."""
    if suffix(name) in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:', start):
        return "json"
    if suffix(name) in CSV_SUFFIXES:
        return "csv"
    first, _, below = start[:4096].partition("\n")
    gap = f"[{DELIMITERS}]" + " ?" * (suffix(name) not in PROSE_SUFFIXES)
    if len(names := _cells(first, "\t")) < 2:  # else a spreadsheet's "text" export, whose names may hold spaces
        is_header = re.fullmatch(rf'"?\w*"?({gap}"?\w+"?)+', first)
        names = re.findall(r"\w+", first) if is_header and (first[0] != "\t" or re.match(r"\d+\t", below)) else []
    return "csv" if find_column(names, columns) else "text"


def _stream(
    stream: IO[bytes], name: str, head: bytes, columns: Sequence[str] | None, encoding: str | None, flag: str,
    quoting: bool,
) -> Records:  # fmt: skip
    if kind := next((kind for magic, kind in UNREAD.items() if head.startswith(magic)), None):
        raise UserError(f"{name} is {kind}, which is not read; unpack it, or save it as text, CSV or JSON lines")
    chunks = decode(stream, name, encoding, head)
    start = next(chunks, "")
    if not start:
        return
    chunks = itertools.chain([start], chunks)
    if columns is None or (kind := layout(start, name, columns)) == "text":
        yield name, PlainText(chunks)
    else:
        yield from _json(chunks, name) if kind == "json" else _csv(chunks, name, columns, flag, quoting)


class _Rejoined(io.RawIOBase):
    """A stream with the bytes that were already taken from it put back."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self.head, self.rest = io.BytesIO(head), rest

    def read(self, size: int = -1) -> bytes:
        return self.head.read(size) or self.rest.read(size)


def read(
    file: File, columns: Sequence[str] | None, encoding: str | None = None, flag: str = "", quoting: bool = True
) -> Records:
    """`columns` are those of interest, of which a table must have one; `flag` is how the user names another.

    Without `quoting`, a " in a tab-separated table is plain text, unless the header itself is in quotes.
    With None for `columns`, JSON and tables are plain text too.
    """
    with reading(file.url):
        if file.head().startswith(PARQUET_MAGIC):
            if columns is None:
                raise UserError(f"{file.url} is parquet, which is no plain text; leave out --plain_text")
            yield from _parquet(file, columns, flag)
            return
        with file.open() as raw:
            stream = decompressed(raw)
            head = stream.read(512)
            if head[257:263] not in (b"ustar\0", b"ustar ") or b"\0" not in head[:257]:
                name = file.url if suffix(file.url) == suffix(file.name) else file.url.partition("?")[0]
                yield from _stream(stream, name, head, columns, encoding, flag, quoting)
                return
            with tarfile.open(fileobj=_Rejoined(head, stream), mode="r|") as archive:
                for member in archive:
                    base = PurePosixPath(member.name).name
                    chosen = fnmatch.fnmatch(base, file.only) and not fnmatch.fnmatch(base, file.without)
                    if member.isfile() and chosen and base[0] != "." and (inner := archive.extractfile(member)):
                        yield from _stream(
                            inner, f"{file.url}/{member.name}", inner.read(512), columns, encoding, flag, quoting
                        )
            while stream.read(CHUNK):  # the decompressor checks its sum at the end
                pass
