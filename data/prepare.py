"""Turn text, other token files or a named corpus into token shards that every script reads.

    python data/prepare.py --data my_texts/ --tokenizer gpt2 --out_dir shards/mine
    python data/prepare.py --data my_texts/ --train_sentencepiece 8000 --out_dir shards/mine
    python data/prepare.py --data fineweb10B --out_dir shards/fineweb

Then train with `--data shards/mine`. After an interruption, the same command goes on from the last whole shard.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import io
import random
from collections.abc import Sequence
from dataclasses import dataclass

from common import flags
from common.console import UserError, launch, reason, say
from common.files import cache_dir, replacing
from data import corpus, documents, writer
from data.flags import SourceFlags
from data.sources import MANIFEST
from data.tokenizer import INFO

SAMPLE_PASSAGES = 50_000  # SentencePiece trains on these, drawn evenly...
SAMPLE_FROM_CHARS = 2_000_000_000  # ...from at most so much text
PASSAGE_CHARS = 1000


@dataclass(kw_only=True)
class Config(SourceFlags):
    # -- Output
    out_dir: str | None = None
    """The folder for the shards. Required."""
    train_sentencepiece: int | None = None
    """Train a lossless SentencePiece BPE model of this many pieces on the training text, and use it. Without this or
    --tokenizer, text is tokenized with gpt2."""
    shard_tokens: int = writer.SHARD_TOKENS
    """Tokens in a shard."""
    workers: int | None = None
    """Tokenizer threads. Default: one for each core."""


def train_sentencepiece(inputs: Sequence[writer.Input], pieces: int, limit: int | None) -> Path:
    """Returns the model's file. It is cached, so that a restart tokenizes with the same one."""
    import sentencepiece

    path = cache_dir("sentencepiece", writer.recipe({"train": inputs}, None, pieces, limit)) / "tokenizer.model"
    if path.exists():
        return path
    if other := next((entry for entry in inputs if entry.kind != "text"), None):
        raise UserError(f"--train_sentencepiece needs text, and {other.file.url} holds token ids")
    say(f"training a SentencePiece model of {pieces:,} pieces")
    sample: list[str] = []
    draw, seen, chars = random.Random(0), 0, 0
    for piece in (p for entry in inputs for p in entry.pieces(documents.Blanks())):
        for start in range(0, len(piece.text), PASSAGE_CHARS):  # a reservoir
            seen += 1
            if (slot := len(sample) if seen <= SAMPLE_PASSAGES else draw.randrange(seen)) < SAMPLE_PASSAGES:
                sample[slot : slot + 1] = [piece.text[start : start + PASSAGE_CHARS]]
        if (chars := chars + len(piece.text)) > min(SAMPLE_FROM_CHARS, 4 * (limit or SAMPLE_FROM_CHARS)):
            break
    model = io.BytesIO()
    try:  # no normalisation and a fallback to bytes: every text comes back as it went in
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample), model_writer=model, model_type="bpe", vocab_size=pieces, byte_fallback=True,
            normalization_rule_name="identity", remove_extra_whitespaces=False, add_dummy_prefix=False,
            allow_whitespace_only_pieces=True, split_digits=True, minloglevel=2,
        )  # fmt: skip
    except (RuntimeError, ValueError) as error:
        cause = reason(RuntimeError(str(error).rpartition("] ")[2]))
        raise UserError(f"--train_sentencepiece {pieces} does not suit this text: {cause}") from error
    with replacing(path) as file:
        file.write(model.getvalue())
    return path


def main(config: Config) -> Path:
    if not config.out_dir:
        raise UserError("--out_dir is required: the folder for the shards")
    if config.train_sentencepiece and config.tokenizer:
        raise UserError("--train_sentencepiece and --tokenizer contradict each other; keep one")
    config.require("shard_tokens", lambda n: 0 < n < 1 << 31, "from 1 to 2^31 - 1")
    config.require("workers train_sentencepiece", lambda n: n > 0, "1 or more")
    folder = Path(config.out_dir).expanduser()
    theirs = [path for pattern in ("*.bin", "*.npy", "tokenizer.*", INFO) for path in folder.glob(pattern)]
    if theirs and not (folder / MANIFEST).exists():
        raise UserError(f"{folder} already holds {theirs[0].name}; choose another --out_dir")
    train, val, made_with = corpus.find_inputs(config)
    name = config.tokenizer
    if config.train_sentencepiece:
        name = str(train_sentencepiece(train, config.train_sentencepiece, config.max_data_tokens))
    tokenizer, _ = corpus.settle_tokenizer(name, "gpt2", train + val, made_with, train, config.max_data_tokens)
    if tokenizer and config.train_sentencepiece:
        tokenizer.name = f"sentencepiece-{tokenizer.vocab_size}"
    splits = {"val": val, "train": train} if val else {"train": train}
    manifest = writer.write_shards(
        folder, splits, tokenizer, config.max_data_tokens, config.shard_tokens, config.workers
    )
    for split, state in manifest["splits"].items():
        say(f"{split}: {sum(state['shards'].values()):,} tokens in {len(state['shards'])} shard(s)")
    if not val:
        say("val: none of its own, so training holds out the end of the tokens")
    say(f"done: train with --data {folder}" + (f" (tokenizer {tokenizer.name})" if tokenizer else ""))
    return folder


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__)))
