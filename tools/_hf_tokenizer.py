"""Each kind of tokenizer as the tokenizer.json that transformers reads. It adds no marker to a text."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from common.console import UserError
from common.files import write_json
from data.tokenizer import PROBE, Tokenizer
from tools._card import last_part

PROBES = (
    PROBE,
    "Ґанок, їжа й м’ята: «Ще не вмерла» — 1991 р.",
    "👩‍👩‍👧 🇺🇦 ❤️ e\u0301",
    " two  spaces,   three\n\n\tand a tab ",
    "<|endoftext|> <s> </s> <unk> <bos> <eos> <0x41> ▁",
)


def from_bytes(ours: Tokenizer) -> tokenizers.Tokenizer:
    """ByteLevel spells a printable byte as itself, and the others as the characters from U+0100 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spare = iter(character for character in alphabet if ord(character) > 255)
    pieces = ours.pieces[:-256] + [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]
    theirs = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    theirs.decoder = decoders.ByteLevel()
    theirs.add_special_tokens(pieces[:-256])
    return theirs


def from_alphabet(ours: Tokenizer) -> tokenizers.Tokenizer:
    """ASCII is spelled as itself: the decoder blanks a whole run of fallback bytes if one of them is out of place."""
    pieces = [*ours.pieces[:5], *map(chr, range(128)), *ours.pieces[5 + 128 :]]
    theirs = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    theirs.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    theirs.add_special_tokens(pieces[:5])
    return theirs


def from_characters(ours: Tokenizer) -> tokenizers.Tokenizer:
    """There is no id for the unknown token, so a character that the model lacks is an error and is not dropped."""
    theirs = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(ours.pieces)}, [], unk_token="<unk>"))
    theirs.decoder = decoders.Fuse()
    return theirs


def from_sentencepiece(ours: Any) -> tokenizers.Tokenizer:
    try:
        from sentencepiece import sentencepiece_model_pb2
    except ImportError:
        raise UserError("converting a SentencePiece model needs protobuf; run: pip install protobuf") from None

    proto = sentencepiece_model_pb2.ModelProto.FromString(ours.file[1])  # type: ignore[attr-defined]
    trainer, rules, pieces = proto.trainer_spec, proto.normalizer_spec, list(proto.pieces)
    special = [p.piece for p in pieces if p.type in (p.CONTROL, p.UNKNOWN)]
    whole = sorted((p.piece for p in pieces if p.type == p.USER_DEFINED), key=len, reverse=True)
    # Text must not turn into a special or a byte token by being spelled like one, so it is parted after its first
    # character. Parting would make two unknown tokens of one, so an unknown first character is swapped for another.
    parted = [r"<(?=0x[0-9A-F]{2}>)"] * trainer.byte_fallback
    swapped: list[str] = []
    for piece in special:
        is_known = trainer.byte_fallback or piece[0] in ours.pieces
        (parted if is_known else swapped).append(f"{re.escape(piece[0])}(?={re.escape(piece[1:])})")
    splits = [pre_tokenizers.Split(Regex("|".join(map(re.escape, whole))), "isolated")] if whole else []
    if trainer.model_type == trainer.UNIGRAM:
        scores = [(p.piece, p.score) for p in pieces]
        model: Any = models.Unigram(scores, ours.model.unk_id(), trainer.byte_fallback)
    else:  # SentencePiece joins the two neighbours that make the piece of the highest score
        scored = {p.piece: p.score for p in pieces if p.type == p.NORMAL}
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(scored, key=lambda piece: -scored[piece])
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in scored and piece[cut:] in scored
        ]
        model = models.BPE(
            {p.piece: i for i, p in enumerate(pieces)}, merges, unk_token=ours.pieces[ours.model.unk_id()],
            fuse_unk=True, byte_fallback=trainer.byte_fallback, ignore_merges=bool(whole),
        )  # fmt: skip
    if parted and (trainer.model_type == trainer.UNIGRAM or whole):
        splits.append(pre_tokenizers.Split(Regex("|".join(parted)), "merged_with_previous"))
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if swapped and not whole:
        steps.append(normalizers.Replace(Regex("|".join(swapped)), "\U0010ffff"))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +|[ ▁]+\z|(?<= ) +"), ""))
    steps += [normalizers.Prepend("▁")] * rules.add_dummy_prefix + [normalizers.Replace(" ", "▁")]
    theirs = tokenizers.Tokenizer(model)
    theirs.normalizer = normalizers.Sequence(steps)
    if splits:
        theirs.pre_tokenizer = pre_tokenizers.Sequence(splits)
    back: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    theirs.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1, 0)] * rules.add_dummy_prefix)
    theirs.add_special_tokens([AddedToken(piece, normalized=False) for piece in special])
    return theirs


def from_hugging_face(ours: Any) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(ours.model.to_str()) | {"post_processor": None}))


def marker_ids(ours: Tokenizer) -> dict[str, int | None]:
    """With one marker alone, it both ends a document and starts the next."""
    end = ours.separator if ours.after is None else ours.after
    return {"bos": ours.separator, "eos": end, "pad": 0 if ours.kind in ("bytes", "alphabet") else end}


def write(ours: Tokenizer, folder: Path, context: int) -> None:
    """The run's own files go along, so that the folder also serves as --tokenizer."""
    shared = copy.copy(ours)
    shared.name = last_part(ours.name)
    shared.save(folder)
    makers: dict[str, Any] = dict(
        bytes=from_bytes, alphabet=from_alphabet, characters=from_characters, sentencepiece=from_sentencepiece
    )
    theirs = makers.get(ours.kind, from_hugging_face)(ours)
    (folder / "tokenizer.json").write_text(theirs.to_str(), encoding="utf-8")
    settings = dict(
        tokenizer_class="PreTrainedTokenizerFast", model_max_length=context, padding_side="left",
        split_special_tokens=True, clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )  # fmt: skip
    markers = {f"{name}_token": ours.pieces[i] for name, i in marker_ids(ours).items() if i is not None}
    write_json(folder / "tokenizer_config.json", settings | markers)


def disagreement(ours: Tokenizer, theirs: Any) -> str | None:
    """A text for which transformers' tokenizer gives other ids: of some awkward ones, and the vocabulary's own."""
    known = [i for i in range(ours.vocab_size) if ours.token_bytes[i]]
    known = known[:: max(1, len(known) // 4000)]
    texts = [*PROBES, *(ours.decode(known[at : at + 16]) for at in range(0, len(known), 16))]
    if ours.kind == "characters":
        texts = ["".join(character for character in text if character in ours.pieces) for text in texts]
    return next((text for text in texts if theirs(text)["input_ids"] != ours.encode(text)), None)
