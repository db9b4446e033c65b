"""The flags that say where text and tokens come from. Quick to import, as `--help` needs it."""

from dataclasses import dataclass
from os import PathLike
from typing import Literal

from common.flags import Flags


@dataclass(kw_only=True)
class SourceFlags(Flags):
    # -- Data
    data: tuple[str, ...] = ()
    """Files, folders, globs, URLs, a Hugging Face data set or a corpus name (tinyshakespeare, fineweb10B, ...).
    Default: the docstrings of Python's standard library."""
    val_data: tuple[str, ...] = ()
    """The same for validation. Default: the source's own split, else the last 10% of the tokens."""
    tokenizer: str | None = None
    """bytes, alphabet (bytes, and an id for each longer character of the text), gpt2, a SentencePiece model, or a
    Hugging Face tokenizer's file or name. Default: that of prepared shards, else the preset's."""
    text_column: str | None = None
    """The field of JSON, CSV and parquet records that holds the text. Default: text."""
    plain_text: bool = False
    """Take each text file whole, as it is written, also one that holds JSON or a table."""
    encoding: str | None = None
    """Of text files without a byte-order mark, such as cp1251. Default: UTF-8."""
    token_dtype: Literal["uint16", "int32", "uint32", "int64", "uint8"] | None = None
    """The width of the ids in token files without a header. Default: told from the content."""
    max_data_tokens: int | None = None
    """Read only this many tokens from the start of the data, to try a corpus that is too large to fetch whole."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("data", "val_data"):  # in Python, one path or a list of them will do
            paths = getattr(self, name) or ()
            setattr(self, name, tuple(map(str, [paths] if isinstance(paths, str | PathLike) else paths)))


@dataclass(kw_only=True)
class TextFlags(SourceFlags):
    # -- Data
    vocab_size: int | None = None
    """The vocabulary of shards whose tokenizer is unknown. Default: the tokenizer's, else GPT-2's 50257."""
    val_tokens: int = 10_485_760
    """Validate on at most this many targets."""
