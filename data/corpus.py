"""`load` turns the data flags into checked streams of training and validation tokens, and their tokenizer."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.batches import IGNORE
from common.console import UserError, say
from common.files import cache_dir, digest, file_digest, read_json, write_json
from common.shards import Shard, Tokens, has_shard_header, open_shard
from data import alphabet, builtin, documents, sources, writer
from data import tokenizer as tokenizers
from data.files import MARKS, File, compression, is_url, suffix
from data.flags import SourceFlags, TextFlags
from data.records import PARQUET_MAGIC
from data.tokenizer import Tokenizer
from data.writer import Input

BUILTIN_PASSES = 4
MAX_HELD_OUT = 10_485_760
GPT2_VOCABULARY, LLAMA3_VOCABULARY = 50257, 128256
SMALL_VOCABULARY = 512
ALPHABET_IF_LARGE = "alphabet if large"  # a default tokenizer: bytes, unless the text's alphabet has more ids than that


@dataclass
class Corpus:
    train: Tokens
    val: Tokens
    tokenizer: Tokenizer | None  # shards may name none
    vocab_size: int
    exact_bytes: bool  # the tokenizer tells how many bytes of text each token stands for, so there is a val_bpb
    identity: dict[str, Any]  # what a resume must find unchanged
    kinds: set[str]  # text, token parquet, or a shard's kind
    is_builtin: bool

    def score(self, inputs: np.ndarray, targets: np.ndarray, nats: np.ndarray) -> np.ndarray:
        """A validation batch's sums, in fp64, to be added up over batches and ranks for `validation_row`."""
        real, nats = targets != IGNORE, nats.astype(np.float64)
        sizes = self.tokenizer.byte_counts(inputs, targets) if self.tokenizer else np.full(targets.shape, -1)
        return np.array([nats[real].sum(), real.sum(), nats[sizes >= 0].sum(), sizes[sizes >= 0].sum()])

    def validation_row(self, sums: np.ndarray) -> dict[str, float]:
        """The mean loss over all targets, and bits per byte over those that are text rather than special tokens."""
        nats, targets, text_nats, text_bytes = map(float, sums)
        bpb = {"val_bpb": text_nats / (math.log(2) * text_bytes)} if self.exact_bytes and text_bytes else {}
        return {"val_loss": nats / targets} | bpb

    def shrunk(self, rows: int, seq_len: int) -> int:
        """Rows a step for the built-in corpus: halved, down to 8, until a few passes make at least 200 steps."""
        while rows % 16 == 0 and rows * seq_len * 200 > BUILTIN_PASSES * len(self.train):
            rows //= 2
        return rows

    def few_passes(self, step_tokens: int) -> int:
        """As many steps as the built-in corpus is good for."""
        return max(1, BUILTIN_PASSES * len(self.train) // step_tokens)


def _kind(file: File, column: str | None, dtype: str | None) -> tuple[str, str]:
    """How a file is read, told from its content, and which column if it has any."""
    head = file.head()
    if head.startswith(PARQUET_MAGIC):
        tokens = documents.token_column(file, column)
        return ("token parquet", tokens) if tokens else ("text", column or "text")
    binary = re.search(rb"[\x00-\x08\x0e-\x1a]", head) is not None
    if suffix(file.name) in sources.SHARD_SUFFIXES:
        if compression(head) and Path(file.name).suffix not in sources.SHARD_SUFFIXES:
            raise UserError(f"{file.url} is a compressed shard, which cannot be mapped; decompress it")
        indexed = not is_url(file.url) and Path(file.url).with_suffix(".idx").exists()
        is_shard = bool(binary or dtype or indexed) or len(head) < 64 or "\ufffd" in head.decode(errors="replace")[:-1]
    else:
        wrapped = compression(head) or head.startswith(tuple(MARKS)) or suffix(file.name) in sources.TEXT_SUFFIXES
        is_shard = has_shard_header(head) or bool(dtype and binary and not wrapped)
    return ("shard" if is_shard else "text"), column or "text"


def _remembered_kind(file: File, column: str | None, dtype: str | None) -> tuple[str, str]:
    """A remote file is looked into once, so that data which is cached needs no network."""
    if not is_url(file.url):
        return _kind(file, column, dtype)
    memo = cache_dir("listings") / f"{digest([file.key, column, dtype])}.json"
    if not memo.exists():
        write_json(memo, {"kind": _kind(file, column, dtype)})
    return tuple(read_json(memo)["kind"])


def find_inputs(flags: SourceFlags) -> tuple[list[Input], list[Input], dict[str, str]]:
    """The training and the validation files, and the tokenizers that named corpora were made with."""
    train: list[Input] = []
    val: list[Input] = []
    made_with: dict[str, str] = {}
    flags.require("max_data_tokens", lambda n: n >= 2, "2 or more")
    if flags.plain_text and flags.text_column:
        raise UserError("--plain_text reads whole files, and --text_column one field of their records; keep one")

    def inputs(source: sources.Source, files: list[File]) -> list[Input]:
        column = flags.text_column or (source.corpus and source.corpus.text_column) or None
        if source.corpus and source.corpus.tokenizer:
            made_with[source.corpus.url] = source.corpus.tokenizer
        kinds: dict[str, tuple[str, str]] = {}
        found = []
        for file in files:
            alike = suffix(file.name) if is_url(file.url) else file.url  # one look serves a remote folder
            if alike not in kinds:
                kinds[alike] = _remembered_kind(file, column, flags.token_dtype)
            kind, part = kinds[alike]
            part = documents.WHOLE_FILE if flags.plain_text and kind == "text" else part
            found.append(Input(file, kind, part, flags.encoding, flags.token_dtype))
        return found

    if not flags.data:
        train, val = ([Input(File.at(path), "text")] for path in builtin.docstring_files())
        path = Path(train[0].file.url)
        say(
            f"data: no --data, so the docstrings of Python's standard library ({path.stat().st_size / 1e6:.2f} MB, "
            f"sha256 {file_digest(path)[:12]}); untyped batch and steps shrink to fit"
        )
    for source in sources.find_all(flags.data):
        train += inputs(source, source.train)
        val += [] if flags.val_data else inputs(source, source.val)
    if flags.val_data:
        found = sources.find_all(flags.val_data)
        val = [entry for source in found for entry in inputs(source, source.val or source.train)]
        held_out = {str(entry.file.key) for entry in val}
        apart = [entry for entry in train if str(entry.file.key) not in held_out]
        if len(apart) < len(train):
            say("data: --val_data is among the training files" + (", and is left out of them" if apart else ""))
        train = apart or train
    if not any(entry.kind == "text" for entry in train + val) or not (flags.data or flags.val_data):
        flags.idle("encoding plain_text", "on this data")
        flags.idle("" if any(entry.kind == "token parquet" for entry in train) else "text_column", "on this data")
    return train, val, made_with


def settle_tokenizer(
    typed: str | None, default: str, inputs: Sequence[Input], made_with: dict[str, str],
    train: Sequence[Input] = (), limit: int | None = None,
) -> tuple[Tokenizer | None, int | None]:  # fmt: skip
    """The one tokenizer of all the data; or None, with the vocabulary's size if a meta.pkl gives it.

    An alphabet comes from `train`, the inputs to train on, of which at most `limit` tokens will be read.
    """
    claims = {owner: tokenizers.load(name) for owner, name in made_with.items()}
    find_alphabet = partial(alphabet.find, train or inputs, limit, holds_out=len(train) == len(inputs))
    size = None
    shards = {entry.file.url.rpartition("/")[0]: entry.file for entry in reversed(inputs) if entry.kind == "shard"}
    for folder in (sources.local_shard(file).parent for file in shards.values()):
        if (folder / tokenizers.INFO).exists():
            claims[str(folder)] = tokenizers.load(str(folder))
        elif (folder / "meta.pkl").exists():
            meta = tokenizers.from_meta(folder / "meta.pkl")
            size, claims = (meta, claims) if isinstance(meta, int) else (size, claims | {str(folder): meta})
    if typed == "alphabet":
        if not any(claim.kind == "alphabet" for claim in claims.values()):  # else the shards' or the model's is meant
            claims["--tokenizer"] = find_alphabet()
    elif typed:
        claims["--tokenizer"] = tokenizers.load(typed)
    for (a, first), (b, second) in itertools.pairwise(claims.items()):
        if first.identity != second.identity:
            raise UserError(
                f"{a} has the tokenizer {first.name} ({first.identity}) but {b} has {second.name} ({second.identity}); "
                "use one tokenizer, or prepare the data again"
            )
    if claims:
        return next(iter(claims.values())), None
    if all(entry.kind == "text" for entry in inputs):
        if default != ALPHABET_IF_LARGE:
            return tokenizers.load(default), None
        found = find_alphabet()
        return (found if found.vocab_size > SMALL_VOCABULARY else tokenizers.Bytes()), None
    if text := next((entry for entry in inputs if entry.kind == "text"), None):
        raise UserError(f"{text.file.url} is text, among ids whose tokenizer is unknown; name that with --tokenizer")
    return None, size


def to_shards(
    inputs: Sequence[Input], tokenizer: Tokenizer | None, limit: int | None, workers: int | None = None
) -> tuple[list[Shard], bool]:
    """Map what can be mapped, and send the rest through the cache. Also: are the bytes of text known exactly?"""
    shards: list[Shard] = []
    exact, count = tokenizer is not None, 0
    runs = itertools.groupby(inputs, lambda entry: entry if entry.kind == "shard" else entry.kind)
    for group in (list(group) for _, group in runs):
        if limit is not None and count >= limit:
            break
        if group[0].kind == "shard":
            found = [entry.shard() for entry in group]
            if (folder := found[0].path.parent).joinpath(sources.MANIFEST).exists():
                exact &= writer.check_prepared(folder, whole=False)
            else:
                exact &= tokenizer is not None and tokenizer.lossless
        else:
            left = None if limit is None else limit - count
            readers = [writer.READERS] if group[0].kind == "text" else []
            folder = cache_dir("tokens", writer.recipe({"tokens": group}, tokenizer, left, *readers))
            state = writer.write_shards(folder, {"tokens": group}, tokenizer, left, workers=workers)["splits"]["tokens"]
            origin = sources.mention([entry.file for entry in group])
            found = [replace(open_shard(folder / name), kind=group[0].kind, origin=origin) for name in state["shards"]]
            exact &= state["exact_bytes"]
        shards, count = shards + found, count + sum(shard.count for shard in found)
    return shards, exact


def _describe(inputs: Sequence[Input], shards: Sequence[Shard]) -> str:
    kinds = dict.fromkeys(shard.kind if shard.origin else f"{shard.kind}, {shard.dtype.name}" for shard in shards)
    return f"{sources.mention([entry.file for entry in inputs])} ({'; '.join(kinds)})"


def load(
    flags: TextFlags, default_tokenizer: str, model_tokenizer: str | None = None, workers: int | None = None
) -> Corpus:
    """Every rank calls this, best before joining the others: tokenizing may outlast a collective's patience.

    `model_tokenizer` is that of the weights which the run starts from, if any; the data must agree with it.
    """
    flags.require("vocab_size", lambda n: 2 <= n <= 1 << 24, "from 2 to 16,777,216")
    flags.require("val_tokens", lambda n: n >= 1, "1 or more")
    train_inputs, val_inputs, made_with = find_inputs(flags)
    for name in flags.data:
        if os.path.exists((folder := Path(os.path.expanduser(name))) / sources.MANIFEST):
            writer.check_prepared(folder, whole=True)
    default_tokenizer = default_tokenizer if flags.data else "bytes"
    made_with |= {"the starting model": model_tokenizer} if model_tokenizer else {}
    tokenizer, size = settle_tokenizer(
        flags.tokenizer, default_tokenizer, train_inputs + val_inputs, made_with, train_inputs, flags.max_data_tokens
    )
    shards, exact = to_shards(train_inputs, tokenizer, flags.max_data_tokens, workers)
    train = Tokens(shards)[: flags.max_data_tokens]
    if val_inputs:
        val_shards, exact = to_shards(val_inputs, tokenizer, flags.val_tokens + 2, workers)
        val = Tokens(val_shards)
        origin = _describe(val_inputs, val_shards)
    else:
        cut = len(train) - min(len(train) // 10, MAX_HELD_OUT)
        train, val, origin = train[:cut], train[cut:], "the end of the data (--val_data names others)"
    if len(val) > flags.val_tokens + 1:
        val, origin = val[: flags.val_tokens + 1], f"{origin}, cut at --val_tokens"
    kinds = {shard.kind for shard in shards}
    if not any(shard.kind == "headerless" for shard in train.shards + val.shards):
        flags.idle("token_dtype", "on files that state their own")

    if tokenizer:
        vocab_size, about = tokenizer.vocab_size, tokenizer.name
        if (flags.vocab_size or vocab_size) < vocab_size:
            raise UserError(f"--vocab_size {flags.vocab_size} is below the {vocab_size} ids of {about}; leave it out")
        vocab_size = flags.vocab_size or vocab_size
        about += "" if exact else "; no val_bpb, as its tokens do not keep the text's exact bytes"
    else:
        # llm.c writes v7 for Llama 3; our own shards are v7 whenever their source was wide.
        llama = any(s.kind == "llm.c v7" and not s.path.with_name(sources.MANIFEST).exists() for s in shards)
        vocab_size = flags.vocab_size or size or (LLAMA3_VOCABULARY if llama else GPT2_VOCABULARY)
        about = "unknown, so no val_bpb and no samples (--tokenizer names it)"
    advice = "pass the --tokenizer that made it, or its --vocab_size or --token_dtype"
    identity = {
        "training data (content hash)": train.check(vocab_size, advice),
        "validation data (content hash)": val.check(vocab_size, advice),
        "tokenizer (hash)": tokenizer and tokenizer.identity,
    }
    say(f"data: {len(train):,} training tokens from {_describe(train_inputs, shards)}")
    say(f"data: {len(val):,} validation tokens from {origin}")
    say(f"tokenizer: {about}; {vocab_size:,} ids")
    if len(val) < 2:
        raise UserError(
            f"the data is too short: {len(train):,} tokens to train on (a window needs the sequence length + 1) and "
            f"{len(val)} to validate on (2 are needed); give --data or --val_data more"
        )
    return Corpus(train, val, tokenizer, vocab_size, exact, identity, kinds, not flags.data)
