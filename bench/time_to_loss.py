"""Time to a loss, side by side with nanoGPT's recipe (`baseline.py`), each run in a process of its own.

    python bench/time_to_loss.py --data tinyshakespeare novels/ --seeds 3
    python bench/time_to_loss.py --data novels/ --baseline large --runs "train_gpt2_muon.py --preset distance"
    python bench/time_to_loss.py --baseline none --runs "train_gpt2_muon.py" "train_gpt2_muon.py --no_normuon"

All hold out the last 10% of the text. A run's time is that of its whole schedule, and it counts only if the run ends
at or below the baseline's bits per byte. A run keeps its preset's tokenizer. Run it on an idle machine.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import json
import shlex
import statistics
import tempfile
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bench import harness
from common import flags
from common.console import UserError, launch, reason, say
from common.metrics import read_rows
from data import sources

LARGE = dict(layers=6, heads=6, width=192, context=128, batch=16, steps=4000)


@dataclass(kw_only=True)
class Config(flags.Flags):
    data: tuple[str, ...] = ("tinyshakespeare",)
    """UTF-8 texts, each a file, a folder, a URL or a corpus name. Each is a comparison of its own."""
    baseline: Literal["small", "large", "none"] = "small"
    """small: nanoGPT's CPU recipe. large: 6 layers of width 192 for 4,000 steps, once at each of --rates, of which
    the best counts. none: the runs alone, as for an ablation."""
    rates: tuple[float, ...] = (1e-3, 3e-3)
    """Learning rates of the large baseline."""
    runs: tuple[str, ...] = ("train_gpt2_muon.py --preset sprint",)
    """Scripts with their flags, each in quotes."""
    seeds: int = 1
    """Repeat the runs and the small baseline with so many seeds, and report medians."""


class Result(NamedTuple):
    bpb: float
    training_s: float
    process_s: float


def split(name: str, folder: Path) -> tuple[Path, Path]:
    """The source's files joined, and cut into a file to train on and one to validate on."""
    source = sources.find(name)
    try:
        text = "".join(file.local().read_text(encoding="utf-8-sig") for file in source.train + source.val)
    except UnicodeDecodeError as error:
        raise UserError(f"--data {name} is not plain UTF-8 text: {reason(error)}") from None
    train, val, cut = folder / "train.txt", folder / "val.txt", int(0.9 * len(text))
    train.write_text(text[:cut], encoding="utf-8")
    val.write_text(text[cut:], encoding="utf-8")
    return train, val


def run_baseline(train: Path, val: Path, **changes: float) -> Result:
    output, seconds = harness.call("bench/baseline.py", train, val, json.dumps(changes))
    row = json.loads(output)
    return Result(row["val_bpb"], row["train_time_s"], seconds)


def run_ours(run: str, train: Path, val: Path, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        same = ["--device", "cpu", "--plain_text", "--val_every", 0, "--val_tokens", val.stat().st_size + 2]
        _, seconds = harness.call(
            *shlex.split(run), "--data", train, "--val_data", val, "--seed", seed, "--out_dir", folder, *same
        )
        row = read_rows(Path(folder, "metrics.jsonl"))[-1]
    return Result(row["val_bpb"], row["train_time_s"], seconds)


def compare(config: Config, train: Path, val: Path) -> None:
    width, seeds = max(map(len, ["baseline, rate 0.001", *config.runs])), range(1, config.seeds + 1)
    say(f"{'':{width}}  val_bpb  training  whole process  baseline's training time over each")

    def show(name: str, results: list[Result], base: Result | None = None) -> Result:
        bpb, training, process = median = Result(*map(statistics.median, zip(*results, strict=True)))
        ratios = base and f"{base.training_s / training:.1f}x, {base.training_s / process:.1f}x"
        ratios = "loss not reached" if base and bpb > base.bpb else ratios
        say(f"{name:{width}}  {bpb:7.3f}  {training:6.2f} s  {process:11.1f} s  {ratios or ''}")
        return median

    base = None
    if config.baseline == "small":
        base = show("baseline", [run_baseline(train, val, seed=seed) for seed in seeds])
    elif config.baseline == "large":
        base = min(show(f"baseline, rate {lr}", [run_baseline(train, val, **LARGE, lr=lr)]) for lr in config.rates)
    for run in config.runs:
        show(run, [run_ours(run, train, val, seed) for seed in seeds], base)


def main(config: Config) -> None:
    config.require("seeds", lambda n: n > 0, "1 or more")
    config.require("rates", lambda rates: rates and min(rates) > 0, "one or more, each above 0")
    say(harness.processor())
    for name in config.data:
        with tempfile.TemporaryDirectory() as folder:
            train, val = split(name, Path(folder))
            say(f"\n{name}: {train.stat().st_size:,} bytes to train on")
            compare(config, train, val)


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__)))
