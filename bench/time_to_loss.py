"""Time to a loss, side by side with nanoGPT's CPU recipe (`baseline.py`), each run in a process of its own.

    python bench/time_to_loss.py --data input.txt
    python bench/time_to_loss.py --data input.txt --runs "train_gpt2_muon.py --preset sprint" --seeds 3

All hold out the last 10% of the file. A run's time is that of its whole schedule, and it counts only if the run ends
at or below the baseline's bits per byte. Run it on an idle machine.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import json
import shlex
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass

from common import flags
from common.console import UserError, launch, say
from common.metrics import read_rows
from data import sources


@dataclass(kw_only=True)
class Config(flags.Flags):
    data: str = "tinyshakespeare"
    """One UTF-8 text file, by path, URL or corpus name."""
    runs: tuple[str, ...] = ("train_gpt2_muon.py --preset sprint", "train_gpt2_muon.py --preset cpu")
    """Scripts with their flags, each in quotes."""
    seeds: int = 1
    """Repeat everything with so many seeds, and report medians."""


def timed(*command: object) -> tuple[str, float]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise UserError(f"{command[0]} failed: {done.stderr.strip().splitlines()[-1:]}")
    return done.stdout, time.perf_counter() - start


def measure(run: str, path: Path, seed: int) -> dict[str, float]:
    if run == "baseline":
        output, seconds = timed("bench/baseline.py", path, seed)
        return json.loads(output) | {"process_s": seconds}
    with tempfile.TemporaryDirectory() as folder:
        same = ["--tokenizer", "bytes", "--device", "cpu", "--val_every", 0, "--val_tokens", path.stat().st_size]
        _, seconds = timed(*shlex.split(run), "--data", path, "--seed", seed, "--out_dir", folder, *same)
        return read_rows(Path(folder, "metrics.jsonl"))[-1] | {"process_s": seconds}


def main(config: Config) -> None:
    import torch

    config.require("seeds", lambda n: n > 0, "1 or more")
    source = sources.find(config.data)
    if len(source.train + source.val) != 1:
        raise UserError(f"--data {config.data} is several files; join them into one")
    path, cpu = source.train[0].local().resolve(), torch.cpu.get_capabilities()
    units = "with" if cpu.get("avx512_bf16") or cpu.get("amx_bf16") or cpu.get("bf16") else "without"
    say(f"{cpu.get('cpu_name')} {units} bf16 units, {torch.get_num_threads()} threads, torch {torch.__version__}")
    results: dict[str, list[dict[str, float]]] = {run: [] for run in ("baseline", *config.runs)}
    for seed in range(1, config.seeds + 1):
        for run, found in results.items():
            found.append(measure(run, path, seed))
    keys = ("val_bpb", "train_time_s", "process_s")
    medians = {run: [statistics.median(row[key] for row in found) for key in keys] for run, found in results.items()}
    target, base_training, base_process = medians["baseline"]
    width = max(map(len, results))
    say(f"{'':{width}}  val_bpb  training  whole process  speed-up of training, of the process")
    for run, (bpb, training, process) in medians.items():
        ratios = (
            f"{base_training / training:.1f}x, {base_process / process:.1f}x" if bpb <= target else "loss not reached"
        )
        say(f"{run:{width}}  {bpb:7.3f}  {training:6.1f} s  {process:11.1f} s  {ratios}")


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__)))
