"""The layouts in which instruction data comes, told from a record's keys: each becomes turns, two texts or ids."""

import ast
import json
import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from common.console import UserError
from data.records import PlainText, field, find_column, fold

INSTRUCTION = ("instruction", "question", "prompt")
OUTPUT = ("output", "response", "answer", "completion")
TURNS = ("messages", "conversations")
TEXTS = (*INSTRUCTION, *OUTPUT, *TURNS, "input", "context", "system", "history", "tools")
COLUMNS = (*TEXTS, "input_ids", "labels", "attention_mask")
LAYOUTS = "instruction and output, prompt and completion, messages, conversations, or input_ids and labels"
ROLES = dict(system="system", developer="system", user="user", human="user", assistant="assistant", gpt="assistant")
ROLES |= dict(model="assistant", bot="assistant", ai="assistant")
MAX_TURNS = 2000  # the template is rendered twice for each answer
NO_ANSWER, NO_PROMPT = "with no answer", "with no prompt"


class Turn(NamedTuple):
    role: str
    content: str
    is_answer: bool


class Completion(NamedTuple):
    prompt: str
    completion: str


class Ids(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray


def _is_absent(value: Any) -> bool:
    """Null, an empty cell and NaN, which pandas writes for one, are the same as no key."""
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))


def _first(record: dict[str, Any], *names: str) -> Any:
    return next((value for name in names if not _is_absent(value := field(record, name))), None)


def _text(place: str, name: str, value: Any) -> str:
    parts = value if isinstance(value, list) and all(isinstance(part, dict) for part in value) else None
    if parts is not None and all(
        part.get("type") == "text" and not isinstance(part.get("text"), list) for part in parts
    ):
        value = "".join(_text(place, name, part.get("text")) for part in parts)
    if isinstance(value, bytes):  # parquet's binary type
        with suppress(UnicodeError):
            value = value.decode()
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{place}: the {name} is a {type(value).__name__}, not text; make it one string")
    text = "" if _is_absent(value) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{place}: the {name} has half a character, {text[error.start]!a}; remove it") from None
    return text


def _listed(value: Any) -> Any:
    """A table's cell holds a list as JSON, or as pandas writes it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(_speaker(message) for message in value)


def _speaker(message: Any) -> Any:
    return _first(message, "role", "from") if isinstance(message, dict) else None


def _turns(place: str, messages: Any, answers: bool = True) -> list[Turn]:
    if not _is_chat(messages):
        raise UserError(f'{place}: the turns must be a list like [{{"role": "user", "content": "Hi"}}, ...]; mend it')
    if len(messages) > MAX_TURNS:
        raise UserError(f"{place} has {len(messages):,} turns, and the limit is {MAX_TURNS:,}; split it")
    turns = []
    for message in messages:
        role = ROLES.get(fold(str(_speaker(message))))
        if not role or _first(message, "tool_calls", "function_call"):
            what = "a tool call" if role else f"the role {_speaker(message)!r}"
            raise UserError(f"{place} has {what}; only text from system, user (human) and assistant (gpt) is read")
        if not find_column(message, ("content", "value")):
            raise UserError(f"{place}: a turn has no content or value (it has {', '.join(message)}); rename the key")
        content = _text(place, "content", _first(message, "content", "value"))
        wanted = answers and role == "assistant" and field(message, "weight") not in (0, "0", "0.0")
        turns.append(Turn(role, content, wanted and bool(content.strip())))
    return turns


def _ids(place: str, record: dict[str, Any]) -> Ids:
    with suppress(ValueError):  # a ragged list
        ids, labels = (np.asarray(_listed(field(record, name))) for name in ("input_ids", "labels"))
        if ids.ndim == 1 and ids.shape == labels.shape and ids.dtype.kind == labels.dtype.kind == "i":
            return _unpadded(place, Ids(ids, labels), _listed(_first(record, "attention_mask")))
    raise UserError(f"{place}: input_ids and labels must be lists of whole numbers, equally long (-100 for no loss)")


def _unpadded(place: str, example: Ids, mask: Any) -> Ids:
    """Padding is neither a target nor attended to."""
    if mask is None:
        return example
    if not isinstance(mask, list) or len(mask) != len(example.ids) or any(bit not in (0, 1) for bit in mask):
        raise UserError(f"{place}: attention_mask must be a list of 0 and 1, as long as input_ids; mend or remove it")
    kept = np.flatnonzero(mask)
    return Ids(example.ids[kept], example.labels[kept])


def unused_keys(record: dict[str, Any], parsed: list[Turn] | Completion | Ids) -> list[str]:
    """The keys that are read in some layout, but whose text is not in what this record became."""
    if isinstance(parsed, Ids):  # any text beside the ids is what they were made from
        return []
    texts = list(parsed) if isinstance(parsed, Completion) else [turn.content for turn in parsed]

    def is_used(value: Any) -> bool:
        with suppress(UserError):  # it is no text, or else it has been read
            if _is_chat(listed := _listed(value)):  # the turns after its last answer teach nothing, and may go
                turns = _turns("", listed)
                end = max((i + 1 for i, turn in enumerate(turns) if turn.is_answer), default=None)
                return all(turn.content in texts for turn in turns[:end])
            return listed == [] or any(_text("", "", value).strip() in text for text in texts)
        return False

    return [name for name in TEXTS if (value := _first(record, name)) is not None and not is_used(value)]


def parse(place: str, record: Any) -> list[Turn] | Completion | Ids | str:
    """A string says why the record is of no use. Turns end with an answer."""
    if isinstance(record, PlainText):
        raise UserError(f"{place} is plain text; give JSON, CSV or parquet records with {LAYOUTS}")
    if record is None:
        return NO_ANSWER
    if not isinstance(record, dict) or (record and not find_column(record, COLUMNS)):
        found = f"the keys {', '.join(list(record)[:12])}" if isinstance(record, dict) else "no keys"
        raise UserError(f"{place} has {found}; a record needs {LAYOUTS}")
    if _first(record, "input_ids") is not None:
        return _ids(place, record)
    prompt, completion = _first(record, "prompt"), _first(record, "completion")
    if (messages := _listed(_first(record, *TURNS))) not in (None, []):
        turns = _turns(place, messages)
        last = _first(record, *OUTPUT) if turns[-1].role == "user" else None
        if _is_chat(_listed(last)):
            turns += _turns(place, _listed(last))
        elif (answer := _text(place, "answer", last)).strip() and Turn("assistant", answer, True) not in turns:
            turns.append(Turn("assistant", answer, True))
    elif _is_chat(_listed(prompt)):
        reply = _listed(completion)
        reply = reply if _is_chat(reply) else [{"role": "assistant", "content": _first(record, *OUTPUT)}]
        turns = _turns(place, _listed(prompt), answers=False) + _turns(place, reply)
    elif completion is not None and find_column(record, ["prompt"]) and _first(record, *INSTRUCTION[:2]) is None:
        pair = Completion(_text(place, "prompt", prompt), _text(place, "completion", completion))
        return pair if pair.completion.strip() else NO_ANSWER
    else:
        answer = _text(place, "answer", _first(record, *OUTPUT))
        asked = [_first(record, name) for name in INSTRUCTION[:2]]
        asked = [prompt] if asked == [None, None] else asked  # beside them, a prompt is mostly a rendering of them
        asked.append(_first(record, "input"))
        asked += [_first(record, "context")] * any(part is not None for part in asked)
        parts = dict.fromkeys(_text(place, "prompt", part) for part in asked)
        question = "\n\n".join(part for part in parts if part.strip())
        turns = [Turn("user", question, False)] * bool(question) + [Turn("assistant", answer, bool(answer.strip()))]
    if not any(turn.is_answer for turn in turns):
        return NO_ANSWER
    turns[0] = turns[0]._replace(is_answer=False)  # a greeting answers nothing
    while turns and not turns[-1].is_answer:
        turns.pop()
    if turns and turns[0].role != "system" and (system := _text(place, "system", field(record, "system"))).strip():
        turns.insert(0, Turn("system", system, False))
    return turns or NO_PROMPT
