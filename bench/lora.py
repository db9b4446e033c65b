"""Answer tokens per second and peak memory of train_lora.py, beside transformers' Trainer with PEFT.

    python bench/lora.py --data train.jsonl --steps 16

It takes train_lora.py's flags. Each contender is a process of its own on one device, and trains the same initial
adapters on the same batches, with the precision, recomputation and compilation that train_lora.py settled on. The
first step is not timed. Needs peft and accelerate. --peers chooses among the Trainer's set-ups (default: all):

    accumulating   one example at a time, with gradient accumulation
    padded         the whole batch at once, padded: its default
    padding-free   the whole batch at once, end to end
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from common.console import UserError, launch
from common.metrics import read_rows

PEERS = ("accumulating", "padded", "padding-free")
QUIET = ["--log_every=1", "--val_every=0", "--val_tokens=1", "--save_every=0", "--samples=0"]


def train_peer(peer: str, argv: list[str]) -> None:
    """Leave a metrics.jsonl like ours in --out_dir."""
    import peft
    import transformers

    import train_lora
    from common import flags
    from common.devices import Machine
    from data import examples

    c = train_lora.resolve(flags.parse(train_lora.Config, argv=argv))
    if "qkv_proj" in c.lora_targets:
        raise UserError("PEFT has no fused adapter over separate projections; pass other --lora_targets")
    machine, (base, shape) = Machine(c), train_lora.find_base(c)
    data = train_lora.load_data(c, examples.find(c.data, c.val_data), train_lora.load_chat(c, base), shape)
    batches = [[data.train[i] for i in train_lora.chosen_for(s, data.train, c)] for s in range(1, c.steps + 1)]
    records = [{"input_ids": e.ids.tolist(), "labels": e.labels.tolist()} for batch in batches for e in batch]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base.folder, dtype=machine.dtype, use_cache=False, use_kernels=False
    )
    settings: dict[str, Any] = dict(
        r=c.lora_rank, lora_alpha=c.lora_alpha, lora_dropout=c.lora_dropout, target_modules=list(c.lora_targets),
        task_type="CAUSAL_LM",
    )  # fmt: skip
    tokenizer = data.chat.tokenizer if data.chat else train_lora.byte_tokenizer()  # it only pads
    tokenizer.pad_token = tokenizer.eos_token
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            machine.synchronize()
            times.append(time.perf_counter())

    at_once = 1 if peer == "accumulating" else c.batch_size
    arguments = transformers.TrainingArguments(
        c.out_dir, max_steps=c.steps, per_device_train_batch_size=at_once, train_sampling_strategy="sequential",
        gradient_accumulation_steps=c.batch_size // at_once, torch_compile=bool(c.compile),
        learning_rate=c.lr, lr_scheduler_type="cosine", warmup_steps=c.warmup_ratio, weight_decay=c.weight_decay,
        max_grad_norm=c.grad_clip, bf16=machine.precision == "bf16", fp16=machine.precision == "fp16",
        gradient_checkpointing=bool(c.activation_checkpointing), use_cpu=machine.device.type == "cpu",
        logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    if arguments.train_batch_size != at_once:
        raise UserError("the Trainer would spread over several GPUs; name one in CUDA_VISIBLE_DEVICES")
    padded = transformers.DataCollatorForSeq2Seq(tokenizer)
    collate = transformers.DataCollatorWithFlattening() if peer == "padding-free" else padded
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for name, p in model.named_parameters():
        if found := re.search(r"(layers\..*)\.lora_A", name):
            p.data.copy_(train_lora.draw_adapter(found[1], p.size(1), c)[0])
    trainer = transformers.Trainer(model, arguments, collate, records, callbacks=[Clock])
    with machine:  # which sets the processor up as it does for train_lora.py
        trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    with Path(str(c.out_dir), "metrics.jsonl").open("w") as file:
        for step, (loss, moment, batch) in enumerate(zip(losses, times, batches, strict=True), 1):
            row = dict(step=step, loss=loss, train_time_s=moment, targets=train_lora.count_targets(batch))
            print(json.dumps(row | {"peak_memory_bytes": machine.peak_memory_bytes()}), file=file)


def one_device(device: str) -> tuple[str, dict[str, str]]:
    """--device and the environment for all contenders. The Trainer multiplies its batch by the GPUs that it sees."""
    kind, _, number = device.partition(":")
    if kind not in ("auto", "cuda") or not re.fullmatch(r"\d*", number):
        return device, {}
    gpu, visible = str(int(number or 0)), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        gpu = dict(enumerate(visible.split(","))).get(int(gpu), "")
    return kind, {"CUDA_VISIBLE_DEVICES": gpu}


def settled_flags(output: str) -> list[str]:
    """What train_lora.py made of the flags that it settles by itself."""
    recomputes, compiles = "activation_checkpointing=True" in output, "compile: on" in output
    return [f"--activation_checkpointing={recomputes}".lower(), f"--compile={compiles}".lower()]


def measure(name: str, command: list[str], env: dict[str, str]) -> tuple[dict[str, float], str]:
    """A contender's figures, and what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *command, *QUIET, f"--out_dir={folder}"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
        if done.returncode:
            last = done.stderr.strip().rpartition("\n")[2] or "it left no message, so memory may have run out"
            raise UserError(f"{name} failed with status {done.returncode}: {last}")
        rows = [row for row in read_rows(Path(folder, "metrics.jsonl")) if "loss" in row]
    if len(rows) < 2:
        raise UserError("the first step is not timed; pass --steps 2 or more")
    rate = sum(row["targets"] for row in rows[1:]) / (rows[-1]["train_time_s"] - rows[0]["train_time_s"])
    peak = rows[-1].get("peak_memory_bytes") or float("nan")  # unknown on MPS
    figures = dict(rate=rate, peak=peak, first=rows[0]["loss"], last=rows[-1]["loss"], steps=len(rows))
    if "mfu" in rows[-1]:
        figures["mfu"] = statistics.harmonic_mean([row["mfu"] for row in rows[1:]])
    return figures, done.stdout


def main(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        return print(__doc__)
    if peer := os.environ.get("LORA_BENCH_PEER"):
        return train_peer(peer, argv)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--device", default="auto")
    own, argv = parser.parse_known_args(argv)
    device, env = one_device(own.device)
    argv.append(f"--device={device}")
    ours, output = measure("train_lora.py", [str(ROOT / "train_lora.py"), *argv], env)
    settled = settled_flags(output)
    print(*(line for line in output.splitlines() if line.startswith(("device:", "model:", "data: training"))), sep="\n")
    print(f"{ours['steps'] - 1} timed steps, all with", *settled)
    print(f"\n{'':30} answer tokens/s   peak GB   first loss   last loss")

    def show(name: str, m: dict[str, float]) -> None:
        print(f"{name:30} {m['rate']:15,.1f} {m['peak'] / 1e9:9.2f} {m['first']:12.4f} {m['last']:11.4f}", flush=True)

    show("train_lora.py", ours)
    ratios = []
    for peer in own.peers:
        name = f"Trainer + PEFT, {peer}"
        show(name, theirs := measure(name, [__file__, *argv, *settled], env | {"LORA_BENCH_PEER": peer})[0])
        speed, memory = ours["rate"] / theirs["rate"], ours["peak"] / theirs["peak"]
        ratios.append(f"against {name}: {speed:.2f}x the speed in {memory:.2f}x the memory")
        if "mfu" in ours:  # both do the same model FLOPs
            ratios[-1] += f", at an MFU of {ours['mfu']:.0%} to its {ours['mfu'] / speed:.0%}"
    print("", *ratios, sep="\n")


if __name__ == "__main__":
    launch(lambda: main(sys.argv[1:]))
