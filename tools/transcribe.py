"""Transcribe recordings of any length with a run of train_asr_finetune.py.

    python tools/transcribe.py runs/mine talk.mp3 interviews/ > transcripts.jsonl
    python tools/transcribe.py runs/mine test.jsonl --lm big.arpa --out transcripts.jsonl

It writes a JSON line for each recording, with `path` and `text`. One that cannot be read gets an `error` in place of
the text, and the exit status is then 2. Where a listing has transcripts, WER and CER are printed at the end.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, Literal

from common import flags
from common.console import UserError, launch, redact, say, warn


@dataclass(kw_only=True)
class Config(flags.Flags):
    # -- Input and output
    run: str = ""
    """A run folder (its export), one of its checkpoints, or a CTC model's folder or name. The first word."""
    data: tuple[str, ...] = ()
    """Recordings, folders of them, or anything that training's --data takes. The words after the first."""
    out: str | None = None
    """The file to write, once all is done. Default: standard output, line by line."""
    audio_column: str | None = None
    """Of listings. Default: as in training."""
    text_column: str | None = None
    """Of listings. Default: as in training."""
    encoding: str | None = None
    """Of listings without a byte-order mark, such as cp1251. Default: UTF-8."""
    normalise: bool = True
    """Put the text in the form that training scores. Off, it is as the vocabulary spells it, like the pipeline's."""
    # -- Decoding
    beam: int | None = None
    """Prefixes that the search keeps; 1 is greedy, with no language model. Default: the run's, or 16 with --lm."""
    lm: str | None = None
    """An ARPA file or a KenLM binary. Default: the run's."""
    lm_weight: float | None = None
    """Of the language model's log-probability. Default: the run's."""
    word_bonus: float | None = None
    """Added for each word. Default: the run's."""
    # -- Hardware
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the matmuls."""


if __name__ == "__main__":
    named = list(itertools.takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    words = [f"--{'data' if i else 'run'}={word}" for i, word in enumerate(named)] + sys.argv[1 + len(named) :]
    typed_config = flags.parse(Config, __doc__, words)

import numpy as np

import train_asr_finetune as asr
from common import checkpoints, folder
from common.devices import Machine
from common.files import read_json, replacing
from common.state import load_weights
from data import audio, listings, sources
from data.audio import BadClip
from data.clips import sound_of
from data.files import File, is_url, suffix
from data.listings import Columns, Row
from data.speech import json_line
from data.vocabulary import Normaliser, Vocabulary


def is_output(file: File, columns: Columns) -> bool:
    first = next(listings.rows(file, columns), None)
    return first is None or bool(re.match(rb'\{"path": "(\\.|[^"\\])*", "(offset|text|error)": ', file.head()))


def recordings(name: str, columns: Columns) -> Iterator[Row]:
    """A folder's listings if it has any, else its audio files. A wrong name is refused before the first row."""
    path = os.path.expanduser(name)
    if is_url(name):
        if suffix(name.partition("?")[0]) in audio.SUFFIXES and "*" not in name:
            return iter([Row(name, name)])
    elif os.path.isfile(path) and not listings.may_list(Path(path).name):
        return iter([Row(name, path)])
    files = listings.find(name, columns)
    if os.path.isdir(path):  # where our own output may lie, empty or from an earlier time
        files = [file for file in files if not is_output(file, columns)]
    if files:
        say(f"transcribing what {sources.mention(files)} lists")
        return (row for file in files for row in listings.rows(file, columns))
    found = sources.listing(name)
    paths = sorted(f.url for f in ([found] if isinstance(found, File) else found) if suffix(f.name) in audio.SUFFIXES)
    if not paths:
        raise UserError(f"{name} holds no recordings; they end in {', '.join(audio.SUFFIXES[:6])}")
    return (Row(path, path) for path in paths)


def load(c: Config, machine: Machine) -> tuple[asr.Recogniser, asr.Decoder]:
    path = Path(c.run).expanduser()
    near = [path, *path.resolve().parents[:2]] if path.is_dir() else []
    run = next((place for place in near if (place / "source").is_dir() and (place / "config.json").exists()), None)
    trained = read_json(run / "config.json", folder.FORMAT)["flags"] if run else {}
    if run and "batch_seconds" not in trained:
        raise UserError(f"{run} is no run of train_asr_finetune.py; tools/sample.py takes language models")
    source = path / "export" if path == run and (path / "export").is_dir() else path
    checkpoint = None
    if run and (source == run or not (source / "config.json").exists()):  # not exported yet, or one step is meant
        checkpoint, source = checkpoints.find(path), run / "tokenizer"
    base = asr.find_base(str(source) if run else c.run)
    if not (checkpoint or any(name.endswith("ForCTC") for name in base.config.get("architectures") or ())):
        raise UserError(f"{c.run} has no CTC head; fine-tune it with train_asr_finetune.py, and name that run")
    settings = asr.Config(model=c.run, device=c.device, adapter=trained.get("adapter"))
    ears = asr.Ears(base.folder, asr.read_shape(base, settings))
    vocabulary = Vocabulary.load(base.folder, ears.shape.vocab_size, ears.shape.pad_token_id)
    if checkpoint:
        model = asr.Recogniser(asr.transformers.AutoModelForCTC.from_config(ears.shape), ears)
        load_weights(model.net, checkpoint)
    else:
        base.fetch_for_transformers()
        model = asr.assemble(settings, base, ears, vocabulary)

    def chosen(name: str) -> Any:
        return trained.get(name, getattr(settings, name)) if getattr(c, name) is None else getattr(c, name)

    normalise = Normaliser(trained.get("keep_case", False), trained.get("keep_punctuation", False))
    beam, lm = 16 if c.lm and c.beam is None and chosen("beam") == 1 else chosen("beam"), chosen("lm")
    decoder = asr.Decoder(vocabulary, normalise, beam, None, chosen("lm_weight"), chosen("word_bonus"))
    if lm and beam > 1:
        decoder.lm = asr.load_lm(str(run / "lm.arpa") if run and lm == "train" else lm, c.encoding)
    else:
        c.idle("lm_weight word_bonus", "without a language model")
    return model.to(machine.device).eval(), decoder


def hear(row: Row, model: asr.Recogniser, machine: Machine) -> np.ndarray:
    """The recording's log-probabilities. Only one window of its audio is held at a time."""
    parts = asr.windows(audio.stream(sound_of(row)), model.ears)
    return np.concatenate([asr.listen(model, [features], machine)[0][kept] for features, kept in parts])


def main(c: Config) -> None:
    if not (c.run and c.data):
        raise UserError("name a run and some recordings, as in: tools/transcribe.py runs/mine talk.mp3")
    c.require("beam", lambda n: n >= 1, "1 or more")
    c.require("lm_weight", lambda x: x >= 0, "0 or more")
    if c.lm and c.beam == 1:
        raise UserError("--lm needs a search, and --beam 1 is greedy; drop one of them")
    out = Path(c.out).expanduser() if c.out else None
    if out and out.resolve() in [Path(name).expanduser().resolve() for name in c.data]:
        raise UserError(f"--out {out} is also an input, and would be overwritten; choose another")
    counts, lines = collections.Counter[str](), sys.stdout.buffer
    with contextlib.redirect_stdout(sys.stderr):  # all else that is said
        columns = Columns(c.audio_column, c.text_column, None, c.encoding, needs_text=bool(c.text_column))
        rows = itertools.chain(*[recordings(name, columns) for name in c.data])
        machine = Machine(flags.RunFlags(device=c.device, precision=c.precision))
        model, decoder = load(c, machine)
        if machine.device.type == "cuda":
            asr.use_matmul_convs(model.net)  # a model from a checkpoint does not have them yet
            asr.check_matmul_convs(model.net, machine)
            machine.expect_varied_lengths(model)
        sink: contextlib.AbstractContextManager[IO[bytes]] = replacing(out) if out else contextlib.nullcontext(lines)
        with sink as file:
            for row in rows:
                line: dict[str, Any] = {"path": redact(row.path or row.place)}
                line |= {} if row.offset is None else {"offset": row.offset}
                try:
                    spelt = decoder(hear(row, model, machine))
                except BadClip as error:
                    spelt = ""
                    if str(error) != audio.NO_SAMPLES:
                        warn(f"cannot transcribe {line['path']} ({error})")
                        line["error"] = str(error)
                if "error" not in line:
                    line["text"] = decoder.normalise(spelt) if c.normalise else spelt
                    if reference := decoder.normalise(row.text):
                        line["reference"] = reference
                        counts.update(asr.count_errors(reference, decoder.normalise(spelt)))
                counts.update(clips=1, failed=int("error" in line))
                file.write(json_line(line))
                file.flush()
        if not counts["clips"]:
            raise UserError(f"{c.data[0]} lists no recordings; check that it is the right file")
        if counts["words"]:
            wer, cer = counts["word_errors"] / counts["words"], counts["char_errors"] / counts["chars"]
            say(f"WER {wer:.4f} | CER {cer:.4f} | {counts['words']:,} words")
    if counts["failed"]:
        raise UserError(f"{counts['failed']:,} of {counts['clips']:,} recordings could not be read; the rest are done")


if __name__ == "__main__":
    try:
        launch(lambda: main(typed_config))
    except BrokenPipeError:  # under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
