"""Corpora that `--data` knows by name. They are fetched from their publishers on first use."""

from dataclasses import dataclass

HUB = "hf://datasets/"


@dataclass(frozen=True)
class Named:
    url: str  # its files' own names say which are for validation
    tokenizer: str | None = None  # of ready-made ids
    text_column: str | None = None
    held_out_member: str | None = None  # of a tar archive


CORPORA = {
    "tinyshakespeare": Named(
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
    ),
    "fineweb10b": Named(HUB + "kjj0/fineweb10B-gpt2/fineweb_*.bin", tokenizer="gpt2"),
    "finewebedu10b": Named(HUB + "kjj0/finewebedu10B-gpt2/finewebedu_*.bin", tokenizer="gpt2"),
    "fineweb10btext": Named(HUB + "HuggingFaceFW/fineweb/sample/10BT"),
    "finewebedu10btext": Named(HUB + "HuggingFaceFW/fineweb-edu/sample/10BT"),
    "openwebtext": Named(HUB + "Skylion007/openwebtext/**/*.parquet"),
    "wikitext103": Named(HUB + "Salesforce/wikitext/wikitext-103-raw-v1"),
    "tinystories": Named(
        HUB + "roneneldan/TinyStories/TinyStories_all_data.tar.gz", text_column="story", held_out_member="data00.json"
    ),
}


def lookup(name: str) -> Named | None:
    """Letter case, `-` and `_` do not matter: `FineWeb-Edu-10B` is `finewebedu10b`."""
    return CORPORA.get(name.lower().replace("-", "").replace("_", ""))
