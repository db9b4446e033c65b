"""Finding the characters of a text that earn an id of their own, for `--tokenizer alphabet`."""

from collections.abc import Sequence

import numpy as np

from common.console import UserError
from common.files import cache_dir
from data import documents, writer
from data import tokenizer as tokenizers

SAMPLE_CHARS = 1_000_000  # from the start of the text
MIN_COUNT = 4  # rarer characters stay bytes, so the model also learns to spell those that it has not seen
MAX_CHARACTERS = 8192


def find(inputs: Sequence[writer.Input], limit: int | None, holds_out: bool) -> tokenizers.Tokenizer:
    """Of at most `limit` characters of the inputs, commonest first. Cached, so that cached tokens need no network.

    With `holds_out`, their end will be validated on, and has no say.
    """
    if other := next((entry for entry in inputs if entry.kind != "text"), None):
        raise UserError(f"--tokenizer alphabet needs text, and {other.file.url} holds token ids; name their tokenizer")
    share = 0.85 if holds_out else 1  # the last tenth of the tokens may be more than a tenth of the characters
    left = min(most := round(SAMPLE_CHARS / share), limit or most)
    recipe = writer.recipe({"train": inputs}, None, writer.READERS, left, share, MIN_COUNT, MAX_CHARACTERS, "by count")
    if not ((folder := cache_dir("alphabets", recipe)) / tokenizers.INFO).exists():
        sample = []
        for piece in (p for entry in inputs for p in entry.pieces(documents.Blanks())):
            sample.append(piece.text[:left])
            if (left := left - len(piece.text)) <= 0:
                break
        codes = tokenizers.code_points("".join(sample))
        codes = codes[: round(share * len(codes))]
        codes, counts = np.unique(codes[codes > 127], return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[: min(MAX_CHARACTERS, (counts >= MIN_COUNT).sum())]
        tokenizers.Alphabet("".join(map(chr, codes[commonest]))).save(folder)
    return tokenizers.load(str(folder))
