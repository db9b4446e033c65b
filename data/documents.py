"""What a file holds for a language model: documents in pieces of bounded size, or rows of token ids."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from common.console import UserError
from data import records
from data.files import File, reading

PIECE_CHARS = 1 << 16
MAX_WITHOUT_COLUMN = 1000  # records at the start of a JSON file, before the column is taken to be misnamed
WHOLE_FILE = ""  # in place of a column: the file is plain text, whatever it looks like
OR_PLAIN = "or read the JSON itself as text with --plain_text"
TOKEN_COLUMNS = ("tokens", "input_ids")
# Where a long document may be cut without changing its tokens, best first: tokenizers split before the one space
# between two words, and after the one line end between two lines. Greedy, so each finds the last such place.
CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))


class Piece(NamedTuple):
    text: str
    opens: bool  # a document
    closes: bool


def cut(chunks: Iterable[str]) -> Iterator[Piece]:
    """One document as pieces. The cuts depend on its text alone, not on how it arrived. A blank one gives none."""
    held, opens = "", True
    for chunk in chunks:
        held, at = held + chunk, 0
        while len(held) - at > PIECE_CHARS:
            found = next(filter(None, (place.match(held, at, at + PIECE_CHARS) for place in CUTS)), None)
            end = found.end() if found else at + PIECE_CHARS
            yield Piece(held[at:end], opens, False)
            at, opens = end, False
        held = held[at:]
    if held.strip() or not opens:
        yield Piece(held, opens, True)


class NoColumn(UserError):
    """A JSON record lacks the key."""


def texts(place: str, record: Any, column: str) -> Iterator[str | None]:
    """A record's text, or None where it is null."""
    if isinstance(record, dict):
        if not (key := records.find_column(record, [column])):

            def has_text(item: Any) -> bool:
                return isinstance(item, dict) and bool(records.find_column(item, [column]))

            inner = [value for value in record.values() if isinstance(value, list) and any(map(has_text, value))]
            if len(inner) != 1:
                raise NoColumn(records.missing_column(place, [column], record, "--text_column"))
            for item in inner[0]:  # {"data": [{"text": ...}, ...]}
                yield from texts(place, item, column) if has_text(item) or not isinstance(item, dict) else [None]
            return
        record = record[key]
    if isinstance(record, float) and math.isnan(record):  # pandas' null
        record = None
    if isinstance(record, bytes):  # parquet's binary type
        with reading(place):
            record = record.decode()
    if record is not None and not isinstance(record, str):
        raise UserError(f"{place}: {column!r} is {type(record).__name__}, not text; name the text with --text_column")
    if record and not record.isascii() and re.search("[\ud800-\udfff]", record):
        raise UserError(f"{place} has half of a surrogate pair, which is no character; mend that \\u escape")
    yield record


@dataclass
class Blanks:
    """A count of the records and files that hold no text."""

    count: int = 0
    first: str = ""
    notify: Callable[[], None] | None = None  # called at the first

    def add(self, place: str) -> None:
        self.count, self.first = self.count + 1, self.first or place
        if self.notify and self.count == 1:
            self.notify()


def _records(file: File, column: str, encoding: str | None) -> records.Records:
    try:
        yield from records.read(file, None if column == WHOLE_FILE else [column], encoding, "--text_column")
    except records.InvalidJSON as error:
        raise UserError(f"{error}, {OR_PLAIN}") from None


def pieces(file: File, column: str, encoding: str | None, blanks: Blanks) -> Iterator[Piece]:
    """Each record, or a plain file as a whole, is a document. Among records with the column, one without is null."""
    place, lacking, has_column = None, None, False
    for number, (place, record) in enumerate(_records(file, column, encoding), 1):
        try:
            plain = isinstance(record, records.PlainText)
            found = [record.chunks] if plain else [[text or ""] for text in texts(place, record, column)]
            has_column = True
        except NoColumn as error:
            found, lacking = [[]], lacking or error
            if not has_column and number >= MAX_WITHOUT_COLUMN:
                break
        for chunks in found:
            piece = None
            with reading(place):
                for piece in cut(chunks):
                    yield piece
            if piece is None:
                blanks.add(place)
    if lacking and not has_column:
        raise NoColumn(f"{lacking}, {OR_PLAIN}")
    if place is None:
        blanks.add(file.url)


def token_column(file: File, text_column: str | None) -> str | None:
    """The column of a parquet file that holds lists of ids, unless the user named a column of text."""
    import pyarrow

    schema = records.parquet_schema(file)
    for wanted in [text_column] if text_column else TOKEN_COLUMNS:
        name = records.find_column(schema.names, [wanted])
        if name and pyarrow.types.is_integer(getattr(schema.field(name).type, "value_type", pyarrow.null())):
            return name
    return None


def token_rows(file: File, column: str) -> Iterator[np.ndarray]:
    """All rows' ids in order, a batch at a time, without the padding that an `attention_mask` marks."""
    import pyarrow.compute

    mask = records.find_column(records.parquet_schema(file).names, ["attention_mask"])
    with reading(file.url), file.open() as raw:
        for batch in records.parquet_batches(raw, [column, mask] if mask else [column]):
            ids = batch[column].flatten()
            if mask:
                lengths = [pyarrow.compute.list_value_length(batch[name]).to_pylist() for name in (column, mask)]
                if lengths[0] != lengths[1] or batch[mask].flatten().null_count:
                    raise UserError(f"{file.url} has an {mask} that does not match its {column}; write it again")
                ids = ids.filter(batch[mask].flatten().cast("bool"))
            if ids.null_count:
                raise UserError(f"{file.url} has a null among the ids in {column!r}; write it again without")
            found = ids.to_numpy()
            if len(found) and not 0 <= found.min() <= found.max() < 1 << 32:
                bad = found.min() if found.min() < 0 else found.max()
                raise UserError(f"{file.url} has the token id {bad}, which is outside any vocabulary; write it again")
            yield found
