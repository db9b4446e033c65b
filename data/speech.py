"""From indexed clips to a training and a validation set: the hold-out, the filters, and the audit of both."""

import collections
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from common.console import UserError, say, warn
from common.files import replacing
from data.audio import MAX_CLIP_SECONDS, RATE, BadClip, read
from data.clips import Clips
from data.vocabulary import Vocabulary

FORMAT = 1
MAX_FAILED = 0.2
MANY_SPEAKERS = 10
NAMED = 5  # clips of each kind on the console; skipped.jsonl has them all
UNALIGNABLE = "transcript too long for its frames"
ADVICE = {
    "missing": "relative paths start at the listing's folder",
    "overlong": "cut the recordings into sentences, or raise --max_seconds",
    "too short": "durations are in seconds; --probe_durations reads them from the files",
    "no transcript": "check --text_column",
    UNALIGNABLE: "try --no_adapter or --tokenizer sentencepiece",
}


@dataclass
class Split:
    name: str
    clips: Clips
    listed: np.ndarray
    dropped: dict[str, np.ndarray] = field(default_factory=dict)  # by reason

    def __post_init__(self) -> None:
        self.kept = self.listed
        faulty = self.listed[self.clips.is_faulty[self.listed]]
        kinds = np.array([self.clips.fault(number).partition(":")[0] for number in faulty.tolist()])
        for kind in sorted(set(kinds.tolist())):
            self.drop(kind, np.isin(self.kept, faulty[kinds == kind]))
        self.drop("overlong", self.seconds > MAX_CLIP_SECONDS)

    @property
    def seconds(self) -> np.ndarray:
        return self.clips.seconds[self.kept]

    def drop(self, why: str, which: np.ndarray) -> None:
        """`which` has an entry for each clip kept so far."""
        if which.any():
            self.dropped[why] = np.concatenate([self.dropped.get(why, self.kept[:0]), self.kept[which]])
            self.kept = self.kept[~which]

    def failed(self, chosen: Iterable[str] = ()) -> dict[str, int]:
        """How many were dropped for each reason, but for the filters that the user has `chosen`."""
        return {why: len(numbers) for why, numbers in self.dropped.items() if why not in chosen}

    def check(self, chosen: Iterable[str] = ()) -> None:
        failed = self.failed(chosen) if len(self.kept) else self.failed()
        if sum(failed.values()) > MAX_FAILED * len(self.listed):
            commonest = max(failed, key=failed.__getitem__)
            example = self.clips[self.dropped[commonest][0]]
            raise too_many_failed(self.name, failed, len(self.listed), f"{example.name} ({example.fault or commonest})")

    def try_each_source(self) -> None:
        """Refuse a source of which nothing decodes. As a rule its first clip settles that."""
        for source, name in enumerate(self.clips.sources):
            numbers, faults = self.kept[self.clips.source[self.kept] == source], []
            for clip in map(self.clips.__getitem__, numbers[:: len(numbers) // 20 + 1]):
                try:
                    read(clip.sound)
                    break
                except BadClip as error:
                    faults.append(f"{clip.name} ({error})")
            else:
                if len(faults) >= 10:
                    raise UserError(f"none of {len(faults)} clips tried in {name} can be used, such as {faults[0]}")

    def check_still_there(self) -> None:
        """Refuse to go on if the recordings have gone since they were indexed, as with an unmounted disk."""
        numbers, gone = self.kept[:: len(self.kept) // 1000 + 1], []
        for clip in map(self.clips.__getitem__, numbers):
            try:
                with clip.sound.open():
                    pass
            except BadClip as error:
                gone.append(f"{clip.name} ({error})")
        if len(gone) > MAX_FAILED * len(numbers):
            raise UserError(
                f"{len(gone):,} of {len(numbers):,} {self.name} clips tried have gone, which is over a fifth, such as "
                f"{gone[0]}; bring them back, and run the same command again"
            )


def too_many_failed(split: str, counts: dict[str, int], total: int, example: str) -> UserError:
    advice = ADVICE.get(max(counts, key=counts.__getitem__), "mend or remove them")
    return UserError(
        f"{sum(counts.values()):,} of {total:,} {split} clips cannot be used, which is over a fifth: "
        f"{', '.join(f'{count:,} {why}' for why, count in counts.items())}, such as {example}; {advice}"
    )


def _chance(hashes: np.ndarray, seed: int) -> np.ndarray:
    """A number in [0, 1) for each, which no other clip changes."""
    mixed = hashes ^ np.random.default_rng(seed).integers(2**64, dtype=np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(factor)
    return (mixed >> np.uint64(11)) / 2.0**53


def hold_out(clips: Clips, fraction: float, seed: int) -> tuple[Split, Split]:
    """Whole speakers where there are enough of them, else clips. Copies of a recording stay together."""
    usable = ~clips.is_faulty & (clips.seconds <= MAX_CLIP_SECONDS)
    if len(set(clips.audio_hash[usable][:100_000].tolist())) < 2:
        Split("training", clips, np.arange(len(clips))).check()
        raise UserError(f"{clips.sources[0]} has one recording, so none can be held out; add more, or pass --val_data")
    chance, unit = _chance(clips.audio_hash, seed), "clips"
    if _distinct(clips.speaker_hash) >= MANY_SPEAKERS:
        by_speaker = np.where(clips.speaker_hash != 0, _chance(clips.speaker_hash, seed), chance)
        if fraction / 3 <= np.mean(by_speaker[usable] < fraction) <= min(3 * fraction, (1 + fraction) / 2):
            chance, unit = by_speaker, "speakers"
    lowest, highest = chance[usable].min(), chance[usable].max()
    held = usable & ((chance < fraction) | (chance == lowest)) & (chance < highest)
    say(f"data: holding out {held.sum():,} clips, chosen by {unit[:-1]} (--val_data names a validation set)")
    return Split("training", clips, np.flatnonzero(~held)), Split("validation", clips, np.flatnonzero(held))


def drop_unalignable(train: Split, vocabulary: Vocabulary, frames: Callable[[np.ndarray], np.ndarray]) -> None:
    """`frames` gives the model's outputs for so many samples."""
    needed = train.clips.count_tokens(vocabulary)[1][train.kept]
    train.drop(UNALIGNABLE, frames(np.round(train.seconds * RATE).astype(np.int64)) < needed)


def unknown_characters(split: Split, vocabulary: Vocabulary) -> tuple[dict[str, int], float]:
    """What the vocabulary lacks, commonest first, and the share of unknown tokens."""
    tokens, _, unknown = split.clips.count_tokens(vocabulary)[:, split.kept]
    counts = collections.Counter("".join(split.clips.texts(split.kept[unknown > 0])))
    lacking = {char: n for char, n in counts.most_common() if vocabulary.unknown in vocabulary.encode(char)}
    return lacking, float(unknown.sum() / max(1, tokens.sum()))


def _unique(hashes: np.ndarray) -> np.ndarray:
    """Sorted, without the 0 that stands for none."""
    ordered = np.sort(hashes[hashes != 0])
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]


def _distinct(hashes: np.ndarray) -> int:
    return len(_unique(hashes))


def _shared(known: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    ordered = np.append(np.uint64(0), _unique(known))
    return (ordered[np.searchsorted(ordered, hashes, "right") - 1] == hashes) & (hashes != 0)


def _describe(split: Split, source: int | None) -> dict[str, Any]:
    def mine(numbers: np.ndarray) -> np.ndarray:
        return numbers if source is None else numbers[split.clips.source[numbers] == source]

    kept = mine(split.kept)
    seconds, speakers = split.clips.seconds[kept], split.clips.speaker_hash[kept]
    quantiles = np.quantile(seconds, [0, 0.05, 0.5, 0.95, 1]).round(3).tolist() if len(kept) else [None] * 5
    return {
        "clips": len(kept),
        "hours": float(seconds.sum() / 3600),
        "seconds": dict(zip(("min", "p5", "median", "p95", "max"), quantiles, strict=True)),
        "speakers": _distinct(speakers) or "unknown",
        "clips_with_speaker": int(np.count_nonzero(speakers)),
        "dropped": {why: count for why, numbers in split.dropped.items() if (count := len(mine(numbers)))},
    }


def audit(train: Split, val: Split, vocabulary: Vocabulary) -> dict[str, Any]:
    report: dict[str, Any] = {"format": FORMAT}
    for split in (train, val):
        sources = {name: _describe(split, number) for number, name in enumerate(split.clips.sources)}
        lacking, share = unknown_characters(split, vocabulary)
        report[split.name] = _describe(split, None) | {"sources": sources}
        report[split.name] |= {"unknown_characters": lacking, "unknown_token_share": share}
    shared = {
        name: _shared(getattr(train.clips, f"{name}_hash")[train.kept], getattr(val.clips, f"{name}_hash")[val.kept])
        for name in ("speaker", "audio", "text")
    }
    has_speakers = all(report[split.name]["clips_with_speaker"] for split in (train, val))
    report["shared"] = {
        "speakers": _distinct(val.clips.speaker_hash[val.kept][shared["speaker"]]) if has_speakers else "unknown",
        "audio": int(shared["audio"].sum()),
        "texts": int(shared["text"].sum()),
        "audio_examples": [val.clips[number].name for number in val.kept[shared["audio"]][:NAMED]],
    }
    return report


def quote_characters(counts: dict[str, int]) -> str:
    return ", ".join(f"{char!r} x{count:,}" for char, count in list(counts.items())[:12]) + ", ..." * (len(counts) > 12)


def show(report: dict[str, Any], train: Split, val: Split) -> None:
    for split in (train, val):
        for name, part in report[split.name]["sources"].items():
            length = f"{part['hours']:,.2f} h" if part["hours"] >= 1 else f"{part['hours'] * 60:.1f} min"
            spread = " ({min:g} to {max:g} s, median {median:g})".format(**part["seconds"]) if part["clips"] else ""
            drops = "".join(f", dropped {count:,} {why}" for why, count in part["dropped"].items())
            say(f"{split.name}: {name}: {part['clips']:,} clips, {length}{spread}, speakers {part['speakers']}{drops}")
        for why, numbers in split.dropped.items():
            for clip in map(split.clips.__getitem__, numbers[:NAMED]):
                say(f"  skipping {clip.name} ({clip.fault or why})")
            if len(numbers) > NAMED:
                say(f"  and {len(numbers) - NAMED:,} more, which the run's skipped.jsonl names")
            if len(numbers) > (0.05 if why == UNALIGNABLE else 0.01) * len(split.listed):
                share = len(numbers) / len(split.listed)
                warn(f"{share:.1%} of the {split.name} clips are dropped ({why}); {ADVICE.get(why, 'check them')}")
        if lacking := report[split.name]["unknown_characters"]:
            warn(f"the vocabulary lacks characters of the {split.name} text: {quote_characters(lacking)}")
    shared = report["shared"]
    say(f"in both splits: speakers {shared['speakers']}, recordings {shared['audio']:,}, texts {shared['texts']:,}")
    if shared["audio"]:
        warn(
            f"{shared['audio']:,} VALIDATION CLIPS ARE ALSO TRAINED ON, such as {shared['audio_examples'][0]}; "
            "the WER will look better than it is"
        )


def json_line(row: dict[str, Any]) -> bytes:
    """Readable in any script. A file name that is not UTF-8 comes out as JSON escapes."""
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with replacing(path) as file:
        file.writelines(map(json_line, rows))


def dropped_rows(*splits: Split) -> Iterable[dict[str, Any]]:
    for split in splits:
        for why, numbers in split.dropped.items():
            for clip in map(split.clips.__getitem__, numbers.tolist()):
                yield {"split": split.name, "path": clip.name, "reason": clip.fault or why}
