"""Transcripts in one form, and the rows of a CTC head: characters, SentencePiece pieces, or a model's own."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.console import UserError, reason
from common.files import digest, read_json

BLANK, UNKNOWN, DELIMITER = "<pad>", "<unk>", "|"
MODEL_FILE = "sentencepiece.model"  # transformers would read a tokenizer.model in place of vocab.json, and fail
RESERVED = str.maketrans("|▁\0\ufeff", "    ")  # the first two stand for a space in the vocabularies
LOOSE_APOSTROPHE = re.compile(r"(?<![^\s'])'|'(?![^\s'])")


class _Punctuation(dict[int, str]):
    """A table for `str.translate`, filled as characters turn up."""

    def __missing__(self, code: int) -> str:
        char = chr(code)
        self[code] = "'" if char in "'’ʼ`" else " " if unicodedata.category(char)[0] == "P" else char
        return self[code]


PUNCTUATION = _Punctuation()


@dataclass(frozen=True)
class Normaliser:
    """For targets, references and hypotheses alike."""

    keep_case: bool = False
    keep_punctuation: bool = False

    def __call__(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text if self.keep_case else text.lower()).translate(RESERVED)
        if not self.keep_punctuation:
            text = LOOSE_APOSTROPHE.sub(" ", text.translate(PUNCTUATION))
        return " ".join(text.split())


class Vocabulary:
    """`pieces` are spelled as transformers' CTC tokenizer has them: `delimiter` is a space, and a piece that starts a
    word starts with one. With a SentencePiece `model` that cuts the text, else each character is a piece.
    """

    def __init__(
        self, pieces: Sequence[str], blank: int, unknown: int, delimiter: str = DELIMITER, model: bytes | None = None
    ) -> None:
        self.pieces, self.blank, self.unknown = list(pieces), blank, unknown
        self.delimiter, self.model = delimiter, model
        self.spellings = [" " if piece == delimiter else piece for piece in pieces]
        self.spellings[blank] = ""
        self._ids = {spelling: i for i, spelling in enumerate(self.spellings) if len(spelling) == 1}
        letters = "".join(self._ids)
        self.case = str.upper if letters.isupper() else str.lower if letters.islower() else str
        self._cutter = _sentencepiece(model) if model else None
        self.identity = digest([self.pieces, blank, unknown, delimiter, (model or b"").hex()])[:16]

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, text: str) -> list[int]:
        """Never the blank."""
        if self._cutter:
            return self._cutter.encode(self.case(text))
        return [self._ids.get(char, self.unknown) for char in self.case(text)]

    def spell(self, ids: Iterable[int]) -> str:
        return "".join(self.spellings[i] for i in ids).strip()

    @staticmethod
    def of_characters(letters: str) -> "Vocabulary":
        return Vocabulary([BLANK, UNKNOWN, DELIMITER, *letters], 0, 1)

    @staticmethod
    def of_sentencepiece(model: bytes, name: str = "the SentencePiece model") -> "Vocabulary":
        try:
            cutter = _sentencepiece(model)
        except (RuntimeError, OSError) as error:
            raise UserError(f"{name} is no SentencePiece model; name a .model file or a vocab.json") from error
        pieces = [cutter.id_to_piece(i) for i in range(cutter.get_piece_size())]
        if DELIMITER in pieces or any(map(cutter.is_byte, range(len(pieces)))):
            raise UserError(f"{name} has byte pieces or `|`, which a CTC export cannot spell; train one without them")
        pieces = [DELIMITER if piece == "▁" else piece.replace("▁", " ") for piece in pieces]
        if (blank := cutter.pad_id()) < 0:
            blank, pieces = len(pieces), [*pieces, BLANK]
        return Vocabulary(pieces, blank, cutter.unk_id(), model=model)

    @staticmethod
    def load(path: Path, size: int | None = None, blank: int | None = None) -> "Vocabulary":
        """A SentencePiece model, a vocab.json, or a folder with either. `size` and `blank` are those of a head."""
        if path.is_dir():
            names = (MODEL_FILE, "vocab.json", "tokenizer.model")
            path = next((path / name for name in names if (path / name).exists()), path / "vocab.json")
        if not path.is_file():
            raise UserError(f"{path} does not exist; name a vocabulary, or make one with --tokenizer char")
        if path.suffix != ".json":
            return Vocabulary.of_sentencepiece(path.read_bytes(), str(path))

        def beside(name: str) -> dict[str, Any]:
            return read_json(path.with_name(name)) if path.with_name(name).exists() else {}

        ids, settings = read_json(path) | beside("added_tokens.json"), beside("tokenizer_config.json")
        if not all(type(i) is int for i in ids.values()) or sorted(ids.values()) != list(range(len(ids))):
            raise UserError(f"{path} does not number its pieces 0, 1, 2, ...; make a vocabulary with --tokenizer char")
        pieces = sorted(ids, key=ids.__getitem__)[:size]
        pieces += [f"<unused{i}>" for i in range(len(pieces), size or 0)]

        def special(role: str, *usual: str) -> str:
            named = settings.get(role)
            names = [named.get("content") if isinstance(named, dict) else named, *usual]
            if not (found := [name for name in names if name in pieces]):
                raise UserError(f"{path} has no {role} such as {usual[0]}; add one, or use --tokenizer char")
            return str(found[0])

        blank = pieces.index(special("pad_token", BLANK, "[PAD]")) if blank is None else blank
        unknown = pieces.index(special("unk_token", UNKNOWN, "[UNK]"))
        if unknown == blank or blank >= len(pieces):
            raise UserError(f"{path} has no blank of its own; make a vocabulary with --tokenizer char")
        return Vocabulary(pieces, blank, unknown, special("word_delimiter_token", DELIMITER, " "))


def characters(texts: Iterable[str]) -> str:
    """Each once, sorted, without the space."""
    found: set[str] = set()
    for text in texts:
        found.update(text)
    return "".join(sorted(found - {" "}))


def _sentencepiece(model: bytes) -> Any:
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=model)


def train_sentencepiece(texts: Iterable[str], size: int) -> bytes:
    """A unigram model of at most `size` pieces that leaves the text as it is."""
    import sentencepiece

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=model, model_type="unigram", vocab_size=size,
            hard_vocab_limit=False, character_coverage=1.0, normalization_rule_name="identity", pad_id=0, unk_id=1,
            bos_id=-1, eos_id=-1, max_sentence_length=1 << 20, minloglevel=2, num_threads=8,
        )  # fmt: skip
    except RuntimeError as error:
        cause = reason(error).rpartition("] ")[2].partition(". Increase")[0]
        raise UserError(f"SentencePiece cannot make --vocab_size {size} pieces ({cause}); raise it") from error
    return model.getvalue()
