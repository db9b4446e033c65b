"""Answer tokens per second and peak memory of train_lora.py, beside transformers' Trainer with PEFT.

    python bench/lora.py --data train.jsonl --steps 16

It takes train_lora.py's flags. Each contender is a process of its own, and trains the same adapters on the same
batches at the same precision. The Trainer runs twice: with padded batches, its default, and with its padding-free
collator. The first step is not timed. Needs peft and accelerate.
"""

import json
import os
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

PEERS = {"padded": "Trainer + PEFT", "padding-free": "Trainer + PEFT, padding-free"}
QUIET = ["--log_every=1", "--val_every=0", "--val_tokens=1", "--save_every=0", "--samples=0"]


def train_peer(collator: str, argv: list[str]) -> None:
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
    model = transformers.AutoModelForCausalLM.from_pretrained(base.folder, dtype=machine.dtype, use_cache=False)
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

    arguments = transformers.TrainingArguments(
        c.out_dir, max_steps=c.steps, per_device_train_batch_size=c.batch_size, train_sampling_strategy="sequential",
        learning_rate=c.lr, lr_scheduler_type="cosine", warmup_steps=c.warmup_ratio, weight_decay=c.weight_decay,
        max_grad_norm=c.grad_clip, bf16=machine.precision == "bf16", fp16=machine.precision == "fp16",
        gradient_checkpointing=bool(c.activation_checkpointing), use_cpu=machine.device.type == "cpu",
        logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    padded = transformers.DataCollatorForSeq2Seq(tokenizer)
    collate = padded if collator == "padded" else transformers.DataCollatorWithFlattening()
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    trainer = transformers.Trainer(model, arguments, collate, records, callbacks=[Clock])
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    with Path(str(c.out_dir), "metrics.jsonl").open("w") as file:
        for step, (loss, moment, batch) in enumerate(zip(losses, times, batches, strict=True), 1):
            row = dict(step=step, loss=loss, train_time_s=moment, targets=train_lora.count_targets(batch))
            print(json.dumps(row | {"peak_memory_bytes": machine.peak_memory_bytes()}), file=file)


def measure(command: list[str]) -> tuple[dict[str, float], str]:
    """A contender's figures, and what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([sys.executable, *command, f"--out_dir={folder}"], capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"{Path(command[0]).name} failed: {done.stderr.strip().splitlines()[-1]}")
        rows = [row for row in read_rows(Path(folder, "metrics.jsonl")) if "loss" in row]
    if len(rows) < 2:
        raise UserError("the first step is not timed; pass --steps 2 or more")
    rate = sum(row["targets"] for row in rows[1:]) / (rows[-1]["train_time_s"] - rows[0]["train_time_s"])
    peak = rows[-1].get("peak_memory_bytes") or float("nan")  # unknown on MPS
    return dict(rate=rate, peak=peak, first=rows[0]["loss"], last=rows[-1]["loss"], steps=len(rows)), done.stdout


def main(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        return print(__doc__)
    if collator := os.environ.get("LORA_BENCH_PEER"):
        return train_peer(collator, argv)
    ours, output = measure([str(ROOT / "train_lora.py"), *argv, *QUIET])
    print(*(line for line in output.splitlines() if line.startswith(("device:", "model:", "data: training"))), sep="\n")
    print(f"{ours['steps'] - 1} timed steps\n\n{'':30} answer tokens/s   peak GB   first loss   last loss")

    def show(name: str, m: dict[str, float]) -> None:
        print(f"{name:30} {m['rate']:15,.1f} {m['peak'] / 1e9:9.2f} {m['first']:12.4f} {m['last']:11.4f}", flush=True)

    show("train_lora.py", ours)
    ratios = []
    for collator, name in PEERS.items():
        os.environ["LORA_BENCH_PEER"] = collator
        show(name, theirs := measure([__file__, *argv, *QUIET])[0])
        speed, memory = ours["rate"] / theirs["rate"], ours["peak"] / theirs["peak"]
        ratios.append(f"against {name}: {speed:.2f}x the speed in {memory:.2f}x the memory")
    print("", *ratios, sep="\n")


if __name__ == "__main__":
    launch(lambda: main(sys.argv[1:]))
