"""Audio seconds per second of train_asr_finetune.py, beside transformers' Trainer with its usual CTC recipe.

    python bench/asr.py --data train.jsonl --val_data validation.jsonl --clips 240

It takes train_asr_finetune.py's flags. Each contender is a process of its own on one device, and trains the same
model, with the same dropout and frozen parts, for one pass over the same --clips clips, in batches of the same mean
size. The first step is not timed, nor is the Trainer's decoding and feature extraction, which its recipe does
beforehand. Needs accelerate. --peers chooses among the Trainer's set-ups (default: all):

    usual     that of transformers' speech-recognition example: length-grouped batches and gradient checkpointing
    tuned     the same without gradient checkpointing
    plain     the Trainer's defaults: shuffled batches, no checkpointing

--clock cpu counts processor time, that of our data workers included, which is steadier on a busy machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from common import flags
from common.console import UserError, launch

PEERS = ("usual", "tuned", "plain")
QUIET = ["--log_every=1", "--val_every=0", "--save_every=0", "--audio_previews=0", "--speed_perturb=0"]


def prepare(argv: list[str]) -> tuple[Any, Any, Any]:
    import train_asr_finetune as asr

    c = asr.resolve(flags.parse(asr.Config, argv=argv))
    base = asr.find_base(c.model)
    return c, base, asr.load_data(c, base, asr.Ears(base.folder, asr.read_shape(base, c)), None)


def choose_clips(argv: list[str], count: int, folder: Path) -> list[str]:
    """Flags for one pass over an even sample of the usable training clips."""
    from data import audio, speech

    data, rows = prepare(argv)[2], []
    for number in data.train.kept[:: max(1, len(data.train.kept) // (count + 1))][: count + 1]:
        clip = data.train.clips[number]
        (folder / f"{number}.wav").write_bytes(audio.wav_bytes(audio.read(clip.sound)))
        rows.append({"audio_filepath": f"{number}.wav", "text": clip.text})
    speech.write_lines(folder / "train.jsonl", rows[1:])
    speech.write_lines(folder / "val.jsonl", rows[:1])
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--data", nargs="+")
    parser.add_argument("--val_data", "--val-data", nargs="+")
    argv = [*parser.parse_known_args(argv)[1], f"--data={folder}/train.jsonl", f"--val_data={folder}/val.jsonl"]
    c, _, data = prepare([*argv, f"--cache_dir={folder}"])
    return [*argv, f"--cache_dir={folder}", f"--steps={data.plan.survey()[0] // c.batches_per_step}"]


def train_ours(argv: list[str], clock: Any) -> list[tuple[float, float]]:
    """Each step's end, and its seconds of audio."""
    import train_asr_finetune as asr
    from common.run import Run

    steps, log = [], Run.log

    def timed(run: Run, tokens: int, **row: Any) -> None:
        steps.append((clock(), row["audio_s"]))
        log(run, tokens, **row)

    Run.log = timed  # type: ignore[method-assign, assignment]
    asr.main(flags.parse(asr.Config, argv=argv + ["--workers=0"] * (clock is time.process_time)))
    return steps


def train_peer(peer: str, argv: list[str], clock: Any) -> list[tuple[float, float]]:
    import torch
    import transformers

    from common.devices import Machine
    from data import audio

    c, base, data = prepare(argv)
    machine, extractor, shape = Machine(c), data.ears.extractor, data.ears.shape
    key, records = extractor.model_input_names[0], []
    for clip in map(data.train.clips.__getitem__, data.train.kept):
        values = extractor(audio.read(clip.sound), sampling_rate=audio.RATE)[key][0]
        records.append({key: values, "labels": data.vocabulary.encode(clip.text), "seconds": clip.seconds})
    shape.update(dict(vocab_size=len(data.vocabulary), pad_token_id=data.vocabulary.blank, ctc_loss_reduction="mean"))
    model = transformers.AutoModelForCTC.from_pretrained(
        base.folder, config=shape, ignore_mismatched_sizes=True, use_kernels=False
    )
    if c.freeze_layers:
        raise UserError("the Trainer's recipe has no --freeze_layers; pass --freeze_layers 0")
    if c.freeze_front_end and not data.ears.is_mel:
        model.freeze_feature_encoder()
    ends, heard = list[float](), list[float]()

    def collate(batch: list[dict[str, Any]]) -> Any:
        heard.append(sum(record["seconds"] for record in batch))
        padded = extractor.pad([{key: record[key]} for record in batch], return_tensors="pt")
        labels = [torch.tensor(record["labels"]) for record in batch]
        return {**padded, "labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100)}

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            machine.synchronize()
            ends.append(clock())

    size = max(1, round(len(records) / data.plan.survey()[0]))
    arguments = transformers.TrainingArguments(
        c.out_dir, per_device_train_batch_size=size, gradient_accumulation_steps=c.batches_per_step, num_train_epochs=1,
        learning_rate=c.lr, gradient_checkpointing=peer == "usual" or c.grad_checkpoint, remove_unused_columns=False,
        train_sampling_strategy="random" if peer == "plain" else "group_by_length", save_strategy="no", report_to=[],
        bf16=machine.precision == "bf16", fp16=machine.precision == "fp16", use_cpu=machine.device.type == "cpu",
        disable_tqdm=True, seed=c.seed,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, collate, records, processing_class=extractor, callbacks=[Clock()])
    with machine:  # the processor is set up as for ours
        trainer.train()
    n = c.batches_per_step
    return [(end, sum(heard[i * n : (i + 1) * n])) for i, end in enumerate(ends)]


def usage(argv: list[str], rate: float) -> str:
    """This process's peak memory and, where the peak rate is known, the MFU of the encoder layers' matrices."""
    import torch
    import transformers

    from common.devices import Machine

    c, _, data = prepare(argv)
    machine = Machine(c)
    used = f"peak {(machine.peak_memory_bytes() or float('nan')) / 1e9:.2f} GB"  # unknown on MPS
    if not machine.peak_flops:
        return used
    with torch.device("meta"):
        weights = sum(
            p.numel() for p in transformers.AutoModel.from_config(data.ears.shape).encoder.layers.parameters()
        )
    return f"{used}, MFU {6 * weights * 50 * rate / machine.peak_flops:.1%}"  # every family has 50 frames a second


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--clips", type=int, default=240)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    own, argv = parser.parse_known_args()
    clock = time.process_time if own.clock == "cpu" else time.perf_counter
    if own.contender:
        steps = train_ours(argv, clock) if own.contender == "ours" else train_peer(own.contender, argv, clock)
        if len(steps) < 2:
            raise UserError("the clips fill under two steps; raise --clips")
        rate = sum(seconds for _, seconds in steps[1:]) / (steps[-1][0] - steps[0][0])
        print(json.dumps([rate, usage(argv, rate)]))
        return
    rates = {}
    with tempfile.TemporaryDirectory() as folder:
        argv = choose_clips(argv + QUIET, own.clips, Path(folder))
        for name in ("ours", *own.peers):
            extra = [f"--contender={name}", f"--clock={own.clock}", f"--out_dir={folder}/{name}"]
            done = subprocess.run([sys.executable, __file__, *argv, *extra], capture_output=True, text=True)
            if done.returncode:
                raise UserError(f"{name} failed: {done.stderr[-2000:]}")
            rates[name], used = json.loads(done.stdout.splitlines()[-1])
            ratio = f"   ours is {rates['ours'] / rates[name]:.2f}x" * (name != "ours")
            print(f"{name:6} {rates[name]:9.2f} audio s/s, {used}{ratio}", flush=True)


if __name__ == "__main__":
    launch(main)
