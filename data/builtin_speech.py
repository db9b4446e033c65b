"""Speech for a run with no --data: Asterisk's telephone prompts where they are installed, or generated tones."""

import gzip
import re
import zlib
from pathlib import Path

import numpy as np

from common.console import UserError, say
from common.files import cache_dir, digest, file_digest, lock, replacing
from data import audio
from data.speech import write_lines

SOUNDS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
WORDS = ("bad", "cab", "bed", "face", "dead", "fed", "ace", "cafe")


def tones(text: str, draw: np.random.Generator) -> np.ndarray:
    """A pitch for each letter, and a pause for a space."""
    parts = [np.zeros(800)]
    for letter in text:
        time = np.arange(draw.integers(1600, 2400)) / audio.RATE
        pitch = 300 * 1.5 ** ((ord(letter) - ord("a")) % 8)
        parts.append(np.sin(2 * np.pi * pitch * time) * np.hanning(len(time)) * 0.3 * (letter != " "))
    samples = np.concatenate([*parts, parts[0]])
    return (samples + draw.normal(0, 0.003, len(samples))).astype(np.float32)


def tone_manifests() -> tuple[str, str]:
    folder, draw = cache_dir("builtin", "tones-1"), np.random.default_rng(0)
    with lock(folder / ".lock", wait=True):  # type: ignore[union-attr]
        for split, count in () if (folder / "val.jsonl").exists() else (("train", 96), ("val", 8)):
            texts = [" ".join(draw.choice(WORDS, draw.integers(1, 4))) for _ in range(count)]
            rows = [{"audio_filepath": f"{split}-{i}.wav", "text": text} for i, text in enumerate(texts)]
            for row in rows:
                with replacing(folder / row["audio_filepath"]) as file:
                    file.write(audio.wav_bytes(tones(row["text"], draw)))
            write_lines(folder / f"{split}.jsonl", rows)
    say("data: generated tones, one for each letter (--data names your recordings)")
    return str(folder / "train.jsonl"), str(folder / "val.jsonl")


def check_prompts() -> None:
    if not (SOUNDS.is_dir() and TRANSCRIPTS.is_file()):
        raise UserError(
            "there are no recordings to train on; pass --data with a manifest of lines like "
            '{"audio_filepath": "a.wav", "text": "hello"} {"audio_filepath": "b.wav", "text": "good morning"}, or '
            "install sample speech: apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-wav"
        )


def prompt_manifests() -> tuple[str, str]:
    """The prompts of at most ten seconds that are plain words. Some texts recur, so they are split by text."""
    check_prompts()
    checksum = file_digest(TRANSCRIPTS)
    folder = cache_dir("builtin", f"prompts-{digest([str(SOUNDS), checksum])[:16]}")
    with lock(folder / ".lock", wait=True):  # type: ignore[union-attr]
        if not (folder / "val.jsonl").exists():
            rows: dict[str, list[dict[str, str]]] = {"train": [], "val": []}
            lines = gzip.decompress(TRANSCRIPTS.read_bytes()).decode(errors="replace")
            for name, text in re.findall(r"^([\w/-]+): *([A-Za-z][A-Za-z ,.'!?-]*?)\s*$", lines, re.MULTILINE):
                path = SOUNDS / f"{name}.wav"
                if path.is_file() and audio.header_seconds(audio.Sound(str(path))) <= 10:
                    is_val = zlib.crc32(re.sub("[^a-z]", "", text.lower()).encode()) % 10 == 0
                    rows["val" if is_val else "train"].append({"audio_filepath": str(path), "text": text})
            for split, chosen in rows.items():
                write_lines(folder / f"{split}.jsonl", chosen)
    say(f"data: Asterisk's prompts in {SOUNDS}, sha256 {checksum[:12]} (--data names your recordings)")
    return str(folder / "train.jsonl"), str(folder / "val.jsonl")
