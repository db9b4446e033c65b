"""Multiple-choice questions from a file in HellaSwag's layout."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from common.console import UserError
from data import records
from data.files import File

CONTEXT = ("ctx", "context", "query", "question")
ENDINGS = ("endings", "choices")
LABEL = ("label", "gold", "answer")
LAYOUT = 'each record needs a text "ctx", a list "endings" and a "label" that counts from 0'


class Question(NamedTuple):
    place: str
    context: str
    endings: list[str]
    label: int


def without_markup(text: str) -> str:
    """HellaSwag's WikiHow half has tags such as [step]. Published scores are measured without them."""
    return re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _endings(place: str, record: dict[str, Any]) -> list[str]:
    """A list, a JSON list in a table's cell, or the columns ending0, ending1, ..."""
    found = records.field(record, *ENDINGS)
    if found is None:
        found = []
        while records.find_column(record, [name := f"ending{len(found)}"]):
            found.append(records.field(record, name))
        while found and found[-1] in (None, ""):  # a table is as wide as its longest question
            found.pop()
    elif isinstance(found, str):
        try:
            found = json.loads(found)
        except (ValueError, RecursionError):
            raise UserError(f'{place} has endings that are no JSON list; write them as ["one", "two"]') from None
    if not isinstance(found, list) or len(found) < 2:
        raise UserError(f"{place} has no list of two or more endings; {LAYOUT}")
    found = [str(ending) if type(ending) is int else ending for ending in found]
    if not all(isinstance(ending, str) and ending.strip() for ending in found):
        raise UserError(f"{place} has an ending that is empty or no text; mend it")
    return found


def _question(place: str, record: Any) -> Question:
    if not isinstance(record, dict):
        raise UserError(f"{place} is not a record of JSON, CSV or parquet; {LAYOUT}")
    context, endings = records.field(record, *CONTEXT), _endings(place, record)
    topic, first, second = (records.field(record, name) for name in ("activity_label", "ctx_a", "ctx_b"))
    if isinstance(topic, str) and isinstance(first, str) and isinstance(second or "", str):  # HellaSwag itself
        context = without_markup(f"{topic}: {first} {(second or '').capitalize()}")
        endings = [without_markup(ending) for ending in endings]
    elif isinstance(context, str):
        for name in CONTEXT:
            if isinstance(other := records.field(record, name), str) and other.strip() not in context:
                raise UserError(f'{place} has a {name} besides its context; join the two as "ctx"')
    if not isinstance(context, str):
        raise UserError(f"{place} has no context; {LAYOUT}")
    if re.search("[\ud800-\udfff]", context + "".join(endings)):
        raise UserError(f"{place} has half of a surrogate pair, which is no character; mend that \\u escape")
    label = records.field(record, *LABEL)
    number = re.fullmatch(r"\s*([0-9]{1,6})([.,]0+)?([eE]\+?0+)?\s*", str(label))
    if not number or int(number[1]) >= len(endings):
        found = "no label" if label in (None, "") else f"the label {str(label)[:40]!r}"
        raise UserError(f"{place} has {found}; it must be the right ending's number, from 0 to {len(endings) - 1}")
    return Question(place, context, endings, int(number[1]))


def questions(file: File, encoding: str | None) -> Iterator[Question]:
    columns = [*CONTEXT, *ENDINGS, *LABEL, "activity_label", "ctx_a", "ctx_b", *(f"ending{i}" for i in range(26))]
    for place, record in records.read(file, columns, encoding):
        yield _question(place, record)
