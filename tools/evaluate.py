"""Measure a run's model: loss and bits per byte on any text, and accuracy on multiple-choice questions.

    python tools/evaluate.py runs/my_run --data other_texts/
    python tools/evaluate.py runs/my_run --choices hellaswag_val.jsonl --json scores.json
    python tools/evaluate.py gpt2 --data other_texts/

Texts and questions are scored as lm-eval scores them. With neither, the run's own validation is repeated.

It runs the code in the run's source/, so use it on runs that you trust. An export, or a Hugging Face model's folder or
name, may stand for the run. docs/models.md is the manual.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

from common.console import UserError, launch, say, warn
from tools._model_flags import ModelFlags, parse


@dataclass(kw_only=True)
class Config(ModelFlags):
    # -- What to measure
    data: tuple[str, ...] = ()
    """Text or token shards, as the training scripts take them. Each document is scored on its own."""
    choices: tuple[str, ...] = ()
    """Files of questions in HellaSwag's layout: ctx, endings and label. Each file gets a score."""
    max_tokens: int | None = None
    """Score only this many tokens from the start of --data."""
    max_questions: int | None = None
    """Score only this many questions from the start of each file."""
    seq_len: int | None = None
    """Tokens of context. Default: the model's own, at most 8,192."""
    json: str | None = None
    """Also write the figures to this file, unrounded."""
    # -- Reading
    text_column: str | None = None
    """The field of JSON, CSV and parquet records that holds the text. Default: text."""
    plain_text: bool = False
    """Take each text file whole, as it is written, also one that holds JSON or a table."""
    encoding: str | None = None
    """Of files without a byte-order mark, such as cp1251. Default: UTF-8."""
    token_dtype: Literal["uint16", "int32", "uint32", "int64", "uint8"] | None = None
    """The width of the ids in token files without a header. Default: told from the content."""


if __name__ == "__main__":
    typed_config = parse(Config, __doc__)  # answers --help and a mistyped flag before the slow imports

import numpy as np
from tqdm import tqdm

from common.batches import IGNORE, validation_batches
from common.files import read_json, write_json
from common.folder import public
from common.shards import Tokens
from common.world import World
from data import corpus, documents, sources, writer
from data.flags import SourceFlags, TextFlags
from data.tokenizer import Tokenizer
from data.writer import Input
from tools._choices import Question, questions
from tools._load import load
from tools._trained import Trained

FORMAT = 1
USUAL_CONTEXT = 8192  # plain attention over more may not fit
TOKENS_AT_ONCE, LOGITS_AT_ONCE = 4096, 1 << 26
WINDOWS_SORTED = 256


class Window(NamedTuple):
    """Each id but the first is predicted from those before it, and the last `scored` of them count."""

    ids: np.ndarray
    scored: int


def rows_at_once(model: Trained, length: int) -> int:
    return max(1, min(TOKENS_AT_ONCE, LOGITS_AT_ONCE // model.vocab_size) // length)


def losses(model: Trained, windows: Iterable[Window]) -> Iterator[tuple[Window, np.ndarray]]:
    """Each window in turn, with the nats of its scored tokens. Windows of like length share a batch."""
    coming = iter(windows)
    with tqdm(unit=" tokens", disable=None, leave=False, unit_scale=True) as bar:
        while some := list(itertools.islice(coming, WINDOWS_SORTED)):
            waiting, found = sorted(range(len(some)), key=lambda i: -len(some[i].ids)), {}
            while waiting:
                width = len(some[waiting[0]].ids)
                batch, waiting = (waiting[: (rows := rows_at_once(model, width - 1))], waiting[rows:])
                ids = np.stack([np.pad(some[i].ids, (0, width - len(some[i].ids))) for i in batch])
                for i, nats in zip(batch, model.nats(ids[:, :-1], ids[:, 1:]), strict=True):
                    found[i] = nats[: len(some[i].ids) - 1][-some[i].scored :].astype(np.float64)
                    if not np.isfinite(found[i]).all():
                        raise UserError("the model gives a loss that is not finite; try an earlier checkpoint")
                    bar.update(some[i].scored)
            yield from ((window, found[i]) for i, window in enumerate(some))


# ---- Text ----


def rolling(parts: Iterable[np.ndarray], context: int) -> Iterator[Window]:
    """Windows that score each token of one document once. The last reaches back for a full context."""
    held, start = np.zeros(0, np.int64), 0  # held[start] is the last token that needs no score
    for part in parts:
        held = np.concatenate([held, part])
        while len(held) - start > context:
            yield Window(held[start : start + context + 1], context)
            held, start = held[start:], context
    if (left := len(held) - start - 1) > 0:
        yield Window(held[-context - 1 :], left)


class Reader:
    """Turns the inputs into windows, and notes what it met on the way."""

    def __init__(self, model: Trained, context: int) -> None:
        self.model, self.context = model, context
        self.documents, self.exact_bytes, self.blanks = 0, model.tokenizer is not None, documents.Blanks()

    def windows(self, inputs: list[Input], limit: int | None) -> Iterator[Window]:
        left = limit or math.inf
        for parts in self._documents(inputs, limit and limit + self.context):
            self.documents += 1
            for ids, scored in rolling(parts, self.context):
                extra = int(max(0, scored - left))
                yield Window(ids[: len(ids) - extra], scored - extra)
                if (left := left - scored) <= 0:
                    return

    def _documents(self, inputs: list[Input], limit: int | None) -> Iterator[Iterator[np.ndarray]]:
        """Token files do not always mark their documents, so those that follow one another count as one."""
        for is_text, group in itertools.groupby(inputs, lambda entry: entry.kind == "text"):
            if not is_text:
                yield self._shards(list(group), limit)
                continue
            tokenizer = self.model.text_tokenizer()
            for entry in group:
                pieces = entry.pieces(self.blanks)
                for first in pieces:
                    yield self._text(itertools.chain([first], pieces), tokenizer)

    def _text(self, pieces: Iterator[documents.Piece], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        if tokenizer.before is None and tokenizer.after is not None:
            yield np.array([tokenizer.after])  # in training, the end of the document before stood here
        for piece in pieces:
            ids, exact = writer.encode([piece._replace(closes=False)], tokenizer)
            self.exact_bytes &= exact
            yield ids
            if piece.closes:
                return

    def _shards(self, inputs: list[Input], limit: int | None) -> Iterator[np.ndarray]:
        shards, exact = corpus.to_shards(inputs, self.model.tokenizer, limit and limit + 1)
        self.exact_bytes &= exact
        tokens = Tokens(shards)[: limit and limit + 1]
        tokens.check(self.model.vocab_size, "prepare the data with the model's tokenizer")
        for start in range(0, len(tokens), 1 << 20):
            yield tokens.read(start, 1 << 20)


def check_tokenizer(model: Trained, inputs: list[Input], made_with: dict[str, str]) -> None:
    if shards := [entry for entry in inputs if entry.kind != "text"]:
        theirs, _ = corpus.settle_tokenizer(None, "bytes", shards, made_with)
        ours = model.tokenizer
        if theirs and ours and (theirs.pieces != ours.pieces):
            raise UserError(
                f"--data was tokenized with {theirs.name}, and the model uses {ours.name}; give it the text instead"
            )


def score_text(model: Trained, inputs: list[Input], context: int, limit: int | None) -> dict[str, Any]:
    reader, sums = Reader(model, context), np.zeros(4)  # nats, tokens, nats of text, bytes of text
    for (ids, scored), nats in losses(model, reader.windows(inputs, limit)):
        sizes = np.full(scored, -1)
        if model.tokenizer:
            sizes = model.tokenizer.byte_counts(ids[-scored - 1 : -1], ids[-scored:])
        sums += nats.sum(), scored, nats[sizes >= 0].sum(), sizes[sizes >= 0].sum()
    if not sums[1]:
        raise UserError("--data holds no token to predict; name files with text in them")
    if reader.blanks.count:
        warn(f"passed over {reader.blanks.count:,} record(s) or file(s) without text, first {reader.blanks.first}")
    row = {"documents": reader.documents, "tokens": int(sums[1]), "loss": sums[0] / sums[1]}
    if reader.exact_bytes and sums[3]:
        return row | {"bytes": int(sums[3]), "bits_per_byte": sums[2] / math.log(2) / sums[3]}
    warn("there are no bits per byte, as the tokens are not known to stand for exactly the text's bytes")
    return row


def repeat_validation(model: Trained, context: int, tokenizer: str | None) -> dict[str, Any]:
    """The run's validation tokens, packed into windows as they were in training."""
    run = model.run
    if not run or run.flags.get("use_streaming") or not {"data", "vocab_size"} <= run.flags.keys():
        raise UserError("there is nothing to measure; name text with --data, or questions with --choices")
    values = {f.name: run.flags[f.name] for f in fields(TextFlags) if f.compare and f.name in run.flags}
    flags, own = TextFlags(), run.path.resolve() / "tokenizer"
    flags.choose(**values | {"tokenizer": str(own) if own.exists() else tokenizer})
    try:
        data = corpus.load(flags, "bytes")
    except UserError as error:
        raise UserError(f"{error} (that is the run's own data; --data names other text)") from error
    key = "validation data (content hash)"
    if run.record["identity"].get(key, data.identity[key]) != data.identity[key]:
        raise UserError("the run's validation data has changed since training; name the text to score with --data")
    tokens = data.val
    if batches := run.flags.get("val_iterations"):
        tokens = tokens[: batches * run.flags["batch_size"] * run.context + 1]
    sums = np.zeros(4)
    windows = validation_batches(tokens, context, rows_at_once(model, context), World())
    for inputs, targets in tqdm(windows, unit=" batches", disable=None, leave=False):
        sums += data.score(inputs, targets, np.where(targets == IGNORE, 0, model.nats(inputs, targets)))
    row = data.validation_row(sums)
    bpb = {"bytes": int(sums[3]), "bits_per_byte": row["val_bpb"]} if "val_bpb" in row else {}
    return {"tokens": int(sums[1]), "loss": row["val_loss"]} | bpb


# ---- Multiple choice ----


def ending_windows(question: Question, model: Trained, context: int) -> Iterator[Window]:
    """An ending is tokenized with its context, a space between them. Its tokens are those past the context's own."""
    tokenizer = model.text_tokenizer()
    start = tokenizer.encode(question.context.rstrip())
    if not start and tokenizer.separator is None:
        raise UserError(f"{question.place} has an empty context, and the model has no token to start from; give it one")
    for ending in question.endings:
        own = tokenizer.encode(f"{question.context} {ending}")[len(start) :]
        if not 0 < len(own) <= context:
            raise UserError(
                f"{question.place} has an ending of {len(own):,} tokens, and 1 to {context:,} fit the context; shorten "
                "it or raise --seq_len"
            )
        before = [*model.opening, *start] or [tokenizer.separator or 0]
        yield Window(np.array([*before, *own])[-context - 1 :], len(own))


def score_choices(model: Trained, asked: list[Question], context: int) -> dict[str, Any]:
    """acc takes the likeliest ending, and acc_norm the likeliest for each of its characters."""
    windows = [window for question in asked for window in ending_windows(question, model, context)]
    nats = iter([nats.sum() for _, nats in losses(model, windows)])
    right = np.zeros(2)
    for question in asked:
        totals = np.array([next(nats) for _ in question.endings])
        sizes = [max(1, len(ending)) for ending in question.endings]
        right += totals.argmin() == question.label, (totals / sizes).argmin() == question.label
    row: dict[str, Any] = {"questions": len(asked)}
    for name, share in zip(("acc", "acc_norm"), right / len(asked), strict=True):
        row |= {name: share, f"{name}_stderr": math.sqrt(share * (1 - share) / max(1, len(asked) - 1))}
    return row | {"chance": float(np.mean([1 / len(question.endings) for question in asked]))}


# ---- The command ----


def read_questions(config: Config) -> dict[str, list[Question]]:
    found = {}
    for source in map(sources.find, config.choices):
        for file in source.train + source.val:
            found[file.url] = list(itertools.islice(questions(file, config.encoding), config.max_questions))
            if not found[file.url]:
                raise UserError(f"{file.url} holds no question; name a file with records of ctx, endings and label")
    return found


def check_replaceable(path: Path) -> None:
    """--json is easily taken for the name of an input."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(UserError):
        if path.is_file() and path.stat().st_size < 1 << 24 and {"format", "run", "seq_len"} <= read_json(path).keys():
            return
    raise UserError(f"--json is the file to write, and {path} is there and holds no earlier scores; choose another")


def describe_text(name: str, row: dict[str, Any]) -> str:
    parts = [f"loss {row['loss']:.4f}", f"perplexity {math.exp(min(row['loss'], 700)):,.2f}"]
    parts += [f"bits per byte {row['bits_per_byte']:.4f}"] if "bits_per_byte" in row else []
    counts = [f"{row[unit]:,} {unit}" for unit in ("tokens", "bytes") if unit in row]
    counts += [f"{row['documents']:,} document(s)"] if "documents" in row else []
    return f"{name}: {' | '.join(parts)} | {', '.join(counts)}"


def main(config: Config) -> dict[str, Any]:
    config.require("max_tokens max_questions seq_len", lambda n: n >= 1, "1 or more")
    config.require("json", lambda name: Path(name).expanduser().parent.is_dir(), "a file in a folder that exists")
    if config.json:
        check_replaceable(Path(config.json).expanduser())
    config.idle("" if config.data else "max_tokens text_column plain_text token_dtype", "without --data")
    config.idle("" if config.choices else "max_questions", "without --choices")
    config.idle("" if config.data or config.choices else "encoding", "without --data or --choices")
    asked, inputs = read_questions(config), []
    made_with: dict[str, str] = {}
    if config.data:
        reading = {name: getattr(config, name) for name in ("text_column", "plain_text", "encoding", "token_dtype")}
        train, val, made_with = corpus.find_inputs(
            SourceFlags(data=config.data, **{name: value for name, value in reading.items() if value})
        )
        inputs = train + val
        config.idle("" if any(entry.kind == "shard" for entry in inputs) else "token_dtype", "without token shards")
    model = load(config)
    check_tokenizer(model, inputs, made_with)
    context = config.seq_len or min(model.context, USUAL_CONTEXT)
    if context > model.context:
        model.check_length(context)
        warn(f"--seq_len {context} is past the {model.context:,} tokens that the model was trained on")
    step = {"step": model.notes["step"]} if model.run else {}
    say(f"model: {model.checkpoint if model.run else config.run}, with a context of {context:,} tokens")
    result: dict[str, Any] = {"format": FORMAT, "run": config.run, **step, "seq_len": context}
    with model.at_full_speed():
        if inputs:
            result["text"] = {"data": config.data} | score_text(model, inputs, context, config.max_tokens)
            say(describe_text(sources.mention([entry.file for entry in inputs]), result["text"]))
        elif not asked:
            result["validation"] = repeat_validation(model, context, config.tokenizer)
            say(describe_text("validation", result["validation"]))
        for name, some in asked.items():
            result.setdefault("choices", []).append({"file": name} | (row := score_choices(model, some, context)))
            scores = [f"{key} {row[key]:.4f} +- {row[f'{key}_stderr']:.4f}" for key in ("acc", "acc_norm")]
            say(f"{name}: {' | '.join(scores)} | chance {row['chance']:.4f} | {row['questions']:,} questions")
    if config.json:
        write_json(Path(config.json).expanduser(), public(result))
    return result


if __name__ == "__main__":
    launch(lambda: main(typed_config))
