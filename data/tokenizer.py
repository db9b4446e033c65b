"""Tokenizers behind one interface: bytes, an alphabet, nanoGPT's characters, SentencePiece and Hugging Face's."""

import functools
import io
import json
import pickle
import pickletools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from common.console import UserError, reason
from common.files import digest, read_json, replacing, write_json

FORMAT = 1
INFO = "tokenizer_info.json"  # beside prepared shards, and in a run's tokenizer/
GPT2 = "openai-community/gpt2"
PROBE = "It's  12345 naïve ﬁsh,\n\tЇжак 日本 🙂."
MAX_META_BYTES = 32 << 20
MAX_VOCABULARY = 1 << 24


class Tokenizer:
    """A document is `before`, the ids of its text, then `after`; either marker may be None."""

    kind: str
    name: str
    before: int | None = None
    after: int | None = None
    pieces: list[str]  # each id's spelling
    token_bytes: np.ndarray  # how many bytes of text each id stands for; 0 for special tokens
    file: tuple[str, bytes] | None = None  # name and content of what `save` must keep
    characters: list[str] | str | None = None  # what `save` must keep of one without a file

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """No markers are added, and a special token's spelling is ordinary text."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def separator(self) -> int | None:
        """An id that stands between any two documents."""
        return self.before if self.before is not None else self.after

    @functools.cached_property
    def identity(self) -> str:
        """Equal for tokenizers that give the same ids, whatever their names."""
        return digest([self.pieces, self.before, self.after, self.encode(PROBE)])[:16]

    @functools.cached_property
    def adds_space(self) -> bool:
        """SentencePiece and its kin may put a space in front of the text."""
        return int(self.token_bytes[self.encode("a")].sum()) == 2

    @property
    def lossless(self) -> bool:
        """Do the tokens of an awkward text stand for exactly its bytes?"""
        return int(self.token_bytes[self.encode(PROBE)].sum()) - self.adds_space == len(PROBE.encode())

    def byte_counts(self, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The bytes of text that each target stands for: -1 for special tokens and for filler, which is negative."""
        counts, before = (  # ids that a larger --vocab_size adds are special too
            np.where((ids >= 0) & (ids < self.vocab_size), self.token_bytes.take(ids, mode="clip"), 0)
            for ids in (targets, inputs)
        )
        return np.where(counts == 0, -1, counts - (self.adds_space & (before == 0)))

    def save(self, folder: Path) -> None:
        """`load(folder)` gives it back, with no network."""
        folder.mkdir(exist_ok=True)
        if self.file:
            with replacing(folder / self.file[0]) as file:
                file.write(self.file[1])
        info = {"format": FORMAT, "kind": self.kind, "name": self.name, "before": self.before, "after": self.after}
        write_json(folder / INFO, info | ({} if self.characters is None else {"characters": self.characters}))


class Bytes(Tokenizer):
    kind = name = "bytes"
    before, after = 1, 2
    pieces = ["<pad>", "<bos>", "<eos>", "<mask>", "<sep>", *(f"<0x{byte:02X}>" for byte in range(256))]  # noqa: RUF012
    token_bytes = np.array([0] * 5 + [1] * 256)

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) + 5 for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i - 5 for i in ids if i >= 5).decode(errors="replace")


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class Alphabet(Bytes):
    """The ids of `Bytes`, and after them one for each of these characters, which take two bytes or more."""

    kind = name = "alphabet"

    def __init__(self, characters: str) -> None:
        self.characters, self.pieces = characters, [*Bytes.pieces, *characters]
        self.spellings = [b""] * 5 + [bytes([byte]) for byte in range(256)] + [c.encode() for c in characters]
        self.token_bytes = np.array([len(spelling) for spelling in self.spellings])
        self.ids = np.zeros(sys.maxunicode + 1, np.int32)  # by code point; 0 for a character without one
        self.ids[code_points(characters)] = np.arange(len(Bytes.pieces), self.vocab_size)

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        encoded = []
        for text, byte_ids in zip(texts, super().encode_batch(texts), strict=True):
            starts = (byte_ids - 5) >> 6 != 0b10  # UTF-8 marks the bytes that continue a character so
            own = self.ids[code_points(text)][starts.cumsum() - 1]  # at each byte, its character's id
            encoded.append(np.where(own > 0, own, byte_ids)[starts | (own == 0)])
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.spellings[i] for i in ids).decode(errors="replace")


class Characters(Tokenizer):
    kind = name = "characters"
    adds_space, lossless = False, True

    def __init__(self, characters: list[str]) -> None:
        self.pieces = self.characters = characters
        self.ids = {character: i for i, character in enumerate(characters)}
        self.token_bytes = np.array([len(character.encode(errors="replace")) for character in characters])
        self.identity = digest(characters)[:16]

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        try:
            return [np.array([self.ids[character] for character in text], np.int32) for text in texts]
        except KeyError as error:
            raise UserError(f"the text has {error}, which meta.pkl's characters lack; use --tokenizer bytes") from error

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.pieces[i] for i in ids)


def _spaced_bytes(piece: str) -> int:
    """Bytes of text in a piece that is spelled as SentencePiece does."""
    return 1 if re.fullmatch(r"<0x[0-9A-F]{2}>", piece) else len(piece.replace("▁", " ").encode())


class SentencePiece(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, name: str, model: bytes) -> None:
        import sentencepiece

        self.name, self.file = name, ("tokenizer.model", model)
        self.model = sp = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.pieces = [sp.id_to_piece(i) for i in range(sp.get_piece_size())]
        special = [sp.is_control(i) or sp.is_unknown(i) for i in range(len(self.pieces))]
        self.token_bytes = np.where(special, 0, [_spaced_bytes(piece) for piece in self.pieces])
        if sp.eos_id() >= 0:
            self.after = sp.eos_id()
        elif sp.bos_id() >= 0:
            self.before = sp.bos_id()

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self.model.encode(texts, num_threads=1)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode(list(ids))


class HuggingFace(Tokenizer):
    kind = "huggingface"

    def __init__(self, name: str, definition: bytes, settings: dict[str, Any]) -> None:
        import tokenizers

        text = definition.decode(json.detect_encoding(definition))
        self.name, self.file = name, ("tokenizer.json", text.encode())
        self.model = model = tokenizers.Tokenizer.from_str(text)
        model.no_truncation()
        model.no_padding()
        model.encode_special_tokens = True
        vocabulary = model.get_vocab()
        if not 0 < (size := max(vocabulary.values(), default=-1) + 1) <= MAX_VOCABULARY:
            raise ValueError(f"it has {size:,} ids, and a vocabulary has from 1 to {MAX_VOCABULARY:,}")
        self.pieces = [model.id_to_token(i) or "" for i in range(size)]
        parsed = json.loads(text)
        byte_level = '"ByteLevel"' in json.dumps([parsed.get("decoder"), parsed.get("pre_tokenizer")])
        self.token_bytes = np.array([len(piece) if byte_level else _spaced_bytes(piece) for piece in self.pieces])
        for i, added in model.get_added_tokens_decoder().items():
            self.token_bytes[i] = 0 if added.special else len(added.content.encode())

        def marker(key: str, *usual: str) -> int | None:
            named = settings.get(key)
            named = named.get("content") if isinstance(named, dict) else named
            return next((vocabulary[piece] for piece in (named, *usual) if piece in vocabulary), None)

        self.before = marker("bos_token", "<|begin_of_text|>", "<s>", "<bos>", "<|endoftext|>", "[CLS]")
        self.after = marker("eos_token", "</s>", "<eos>", "[SEP]") if self.before is None else None

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [
            np.array(found.ids, np.int32) for found in self.model.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode(list(ids))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for the code {module}.{name}")


def from_meta(path: Path) -> Tokenizer | int:
    """nanoGPT's meta.pkl, read without running it: its characters, or else its vocabulary's size."""
    try:
        if path.stat().st_size > MAX_META_BYTES:
            raise ValueError(f"it is over {MAX_META_BYTES >> 20} MB")
        content = path.read_bytes()
        slots = (slot for code, slot, _ in pickletools.genops(content) if code.name.endswith("PUT"))
        if any(slot > len(content) for slot in slots):  # type: ignore[operator]
            raise ValueError("it is damaged")  # pickle would allocate a table that large
        meta = _PlainUnpickler(io.BytesIO(content)).load()
        size = meta["vocab_size"]
        if not isinstance(size, int) or not 0 < size <= MAX_VOCABULARY:
            raise ValueError("its vocab_size is not a vocabulary's size")
        if "itos" not in meta:
            return size
        characters = [meta["itos"][i] for i in range(size)]
        return Characters(characters) if all(isinstance(c, str) and len(c) == 1 for c in characters) else size
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"{path} is not nanoGPT's plain dict: {reason(error)}; remove it and pass --vocab_size"
        ) from error


def _from_file(name: str, path: Path) -> Tokenizer:
    content, settings = path.read_bytes(), path.with_name("tokenizer_config.json")
    if re.match(rb"[\xef\xbb\xbf\xfe\xff\0\s]*\{[\0\s]*[\"}]", content):  # JSON in any of its encodings
        return HuggingFace(name, content, read_json(settings) if settings.exists() else {})
    if not content:
        raise ValueError("the file is empty")
    if content.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, and its data was never downloaded; run `git lfs pull`")
    return SentencePiece(name, content)


def _from_model_files(name: str, folder: Path, *files: str) -> Tokenizer:
    if not (path := next((folder / file for file in files if (folder / file).exists()), None)):
        raise ValueError(f"it has no {' or '.join(files)}")
    return _from_file(name, path)


def _from_folder(name: str, folder: Path) -> Tokenizer:
    if not (folder / INFO).exists():
        return _from_model_files(name, folder, "tokenizer.json", "tokenizer.model", "spiece.model")
    match read_json(folder / INFO, FORMAT):
        case {"kind": "bytes"}:
            return Bytes()
        case {"kind": "alphabet", "characters": str(letters)}:
            if len(set(letters)) == len(letters) and not re.search(r"[\0-\x7f\ud800-\udfff]", letters):
                return Alphabet(letters)
        case {"kind": "characters", "characters": [_, *_] as characters}:
            if all(isinstance(character, str) and len(character) == 1 for character in characters):
                return Characters(list(characters))
        case {"kind": "huggingface" | "sentencepiece" as kind, "name": str(name), "before": before, "after": after}:
            found = _from_model_files(name, folder, "tokenizer.json" if kind == "huggingface" else "tokenizer.model")
            if all(i is None or (type(i) is int and 0 <= i < found.vocab_size) for i in (before, after)):
                found.before, found.after = before, after
                return found
    raise UserError(f"{folder / INFO} is damaged; copy it again, or prepare the data again")


def _from_hub(name: str) -> Tokenizer:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    repository = GPT2 if name == "gpt2" else name
    for file in ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "spiece.model"):
        try:  # a copy that is here already asks no server, and cannot change under a run
            path = try_to_load_from_cache(repository, file) or hf_hub_download(repository, file)
        except RemoteEntryNotFoundError:
            continue
        if isinstance(path, str) and file != "tokenizer_config.json":
            return _from_file(name, Path(path))
    raise ValueError("that Hugging Face model has no tokenizer.json or tokenizer.model")


def load(name: str) -> Tokenizer:
    """`bytes`, `gpt2`, a file, a folder (a run's or prepared shards' too) or a Hugging Face name."""
    try:
        path = Path(name).expanduser()
        if name == "bytes":
            return Bytes()
        if name == "alphabet":
            raise UserError("--tokenizer alphabet is made from a run's text; name that run's or its shards' folder")
        if name != "gpt2" and path.is_dir():
            return _from_folder(name, path / "tokenizer" if (path / "tokenizer" / INFO).exists() else path)
        if name != "gpt2" and path.exists():
            return _from_file(name, path)
        if path.suffix in (".json", ".model") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise ValueError("there is no such file")
        return _from_hub(name)
    except UserError:
        raise
    except Exception as error:  # tokenizers raises bare Exception
        raise UserError(
            f"cannot load --tokenizer {name}: {reason(error)}; use bytes, gpt2, a SentencePiece model, or a Hugging "
            "Face tokenizer's file or name"
        ) from error
