"""One recording, in any codec, rate and channel count that libsndfile reads, as mono float32 at 16 kHz."""

import hashlib
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np
import soundfile
import soxr

from common.console import reason

RATE = 16_000
MAX_CLIP_SECONDS = 300  # of a clip with a transcript, as CTC's memory grows with the square. `stream` has no limit
RATES = range(1_000, 768_001)
SILENCE = 1e-4  # a clip whose samples span no more is silent: three steps of 16-bit audio
NO_SAMPLES = "empty: it has no samples"
BLOCK_SAMPLES = 1 << 23
SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf", ".sph", ".m4a", ".webm")


class BadClip(Exception):
    """A clip that cannot be used. `kind` is what it is counted under."""

    def __init__(self, kind: str, detail: str = "") -> None:
        super().__init__(f"{kind}: {detail}" if detail else kind)
        self.kind = kind


class Sound(NamedTuple):
    """Where a clip's encoded audio is."""

    file: str | bytes  # a path, or the content itself
    span: tuple[int, int] | None = None  # the first byte and the size, if the file holds many
    offset: float | None = None  # with `seconds`, a segment of the recording
    seconds: float | None = None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if isinstance(self.file, bytes):
            yield io.BytesIO(self.file)
            return
        try:
            if not stat.S_ISREG(os.stat(self.file).st_mode):
                raise BadClip("missing", "it is not a file")
            with open(self.file, "rb") as file:
                if self.span:
                    file.seek(self.span[0])
                yield io.BytesIO(file.read(self.span[1])) if self.span else file
        except (OSError, ValueError) as error:
            raise BadClip("missing", reason(error)) from None


@contextmanager
def _decoder(sound: Sound) -> Iterator[tuple[soundfile.SoundFile, int]]:
    """Positioned at the clip's start, with its length in frames by the header. The content decides the codec."""
    with sound.open() as raw:
        head = raw.read(32)
        raw.seek(0)
        if not head:
            raise BadClip("empty", "it has no bytes")
        if head[4:8] == b"ftyp" or head.startswith(b"\x1a\x45\xdf\xa3"):
            raise BadClip("corrupt", "M4A and WebM are not read; convert it to FLAC with ffmpeg")
        if head.startswith(b"version https://git-lfs"):
            raise BadClip("missing", "it is a Git LFS pointer; run `git lfs pull`")
        try:
            with soundfile.SoundFile(raw if isinstance(raw, io.BytesIO) else _Nameless(raw)) as file:
                if file.samplerate not in RATES:
                    raise BadClip("corrupt", f"its header gives {file.samplerate} Hz")
                first = min(round((sound.offset or 0) * file.samplerate), file.frames)
                frames = file.frames - first
                if sound.seconds is not None:
                    frames = min(frames, round(sound.seconds * file.samplerate))
                if frames <= 0:
                    raise BadClip("empty", "its offset is past the end" if first else "it has no samples")
                if first:
                    file.seek(first)
                yield file, frames
        except soundfile.SoundFileError as error:
            raise BadClip("corrupt", getattr(error, "error_string", None) or reason(error)) from None


class _Nameless:
    """soundfile would take a name that ends in .raw for headerless audio."""

    def __init__(self, file: IO[bytes]) -> None:
        self.seek, self.tell, self.read = file.seek, file.tell, file.read


def header_seconds(sound: Sound) -> float:
    with _decoder(sound) as (file, frames):
        return frames / file.samplerate


def fingerprint(sound: Sound) -> int:
    """64 bits that are equal for copies, wherever they are: of the size, the segment and three stretches of content.

    Silence looks alike in every file, so a clip with a stretch of it is read whole.
    """
    with sound.open() as raw:
        if not (size := raw.seek(0, io.SEEK_END)):
            raise BadClip("empty", "it has no bytes")
        checksum = hashlib.blake2b(repr((size, sound.offset or 0)).encode(), digest_size=8)
        for quarter in (1, 2, 3):
            raw.seek(max(0, size * quarter // 4 - 2048))
            checksum.update(stretch := raw.read(4096))
            if len(set(stretch[::17])) < 16 and sound.offset is None:
                raw.seek(0)
                while block := raw.read(1 << 20):
                    checksum.update(block)
                break
    return int.from_bytes(checksum.digest())


def stream(sound: Sound) -> Iterator[np.ndarray]:
    """The samples in blocks of a minute or more, so a recording of any length fits in memory."""
    with _decoder(sound) as (file, left):
        resampler = soxr.ResampleStream(file.samplerate, RATE, 1) if file.samplerate != RATE else None
        while left:
            wanted = min(left, BLOCK_SAMPLES // file.channels, 600 * file.samplerate)
            block = file.read(wanted, "float32", always_2d=True)
            if not (np.abs(block) < 1e10).all():
                raise BadClip("corrupt", "it has samples that are not finite")
            left = left - wanted if len(block) == wanted else 0
            mono = block.mean(axis=1)
            yield resampler.resample_chunk(mono, last=not left) if resampler else mono


def read(sound: Sound, max_seconds: float = MAX_CLIP_SECONDS) -> np.ndarray:
    """A whole clip that has something to hear."""
    blocks = []
    for block in stream(sound):
        blocks.append(block)
        if sum(map(len, blocks)) > max_seconds * RATE + 1:
            raise BadClip("overlong", f"it lasts over {max_seconds:g} s")
    samples = np.concatenate(blocks)
    if not len(samples):
        raise BadClip("empty", "it has no samples")
    middle = samples[len(samples) // 8 : len(samples) - len(samples) // 8]  # resampling rings at a constant's ends
    if np.ptp(samples) <= SILENCE or (np.ptp(middle) <= SILENCE < abs(middle[0])):
        raise BadClip("silent")
    return samples


def change_speed(samples: np.ndarray, speed: float) -> np.ndarray:
    """As a tape would: the pitch moves too."""
    return samples if speed == 1 else soxr.resample(samples, RATE * speed, RATE)


def wav_bytes(samples: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    soundfile.write(buffer, np.clip(samples, -1, 1), RATE, "PCM_16", format="WAV")
    return buffer.getvalue()
