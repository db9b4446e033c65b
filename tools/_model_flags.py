"""The flags that name a trained model. Quick to import, as `--help` needs it."""

import sys
from dataclasses import dataclass
from typing import TypeVar

from common import flags


@dataclass(kw_only=True)
class ModelFlags(flags.Flags):
    # -- Model
    run: str = ""
    """A run folder or one of its checkpoints. As the first word, it needs no --run."""
    tokenizer: str | None = None
    """For a run on token shards that named none: bytes, gpt2, a SentencePiece model, or a Hugging Face tokenizer's
    file or name. Default: the run's."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps. A JAX run takes the CPU, or one chip with tpu."""


F = TypeVar("F", bound=flags.Flags)


def parse(cls: type[F], description: str | None) -> F:
    words = sys.argv[1:]
    if words and not words[0].startswith("-"):
        words[0] = f"--run={words[0]}"
    return flags.parse(cls, description, words)
