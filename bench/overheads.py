"""What a run costs besides its steps, on a CPU: starting, a second rank, compiling, and data, logs and saves.

    python bench/overheads.py --seeds 3

Run it on an idle machine with two cores or more.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import json
import re
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from bench import harness
from common import flags
from common.console import launch, say

SMOKE = ("train_gpt2_muon.py", "train_dragon.py", "train_lora.py", "train_asr_finetune.py", "train_tpu_jax.py")
WIDE = "--preset gpt2-124m --arch speedrun --n_embd 512 --n_layer 4 --seq_len 512 --device_batch 4 --no_compile"


@dataclass(kw_only=True)
class Config(flags.Flags):
    parts: tuple[Literal["smoke", "ranks", "cache", "plumbing"], ...] = ("smoke", "ranks", "cache", "plumbing")
    """smoke: each script's smoke preset, from launch to exit. ranks: two ranks of one thread beside one, at width 512
    and 16,384 tokens a step. cache: a compiled smoke run, twice. plumbing: data, logs and saves in the cpu preset."""
    seeds: int = 1
    """Repeat all but cache with so many seeds, and report medians."""


def smoke(seeds: range) -> None:
    for script in SMOKE:
        times = [harness.train(f"{script} --preset smoke --device cpu --seed {seed}").process_s for seed in seeds]
        say(f"smoke, {script}: {statistics.median(times):.1f} s")


def ranks(seeds: range) -> None:
    with tempfile.TemporaryDirectory() as folder:
        line = f"train_gpt2_muon.py {WIDE} {harness.QUIET} --total_batch 16384 --steps 3 --device cpu"
        data, one_thread = harness.random_tokens(folder, 256, 1 << 20, 1024), {"OMP_NUM_THREADS": "1"}
        rates = [
            [harness.train(line, *data, "--seed", seed, ranks=n, env=one_thread).median("tokens_per_s") for n in (1, 2)]
            for seed in seeds
        ]
    one, two = map(statistics.median, zip(*rates, strict=True))
    say(f"ranks: {one:,.0f} tokens/s on one and {two:,.0f} on two, {two / one:.2f}x")


def cache(seeds: range) -> None:
    with tempfile.TemporaryDirectory() as folder:
        line, env = "train_gpt2_muon.py --preset smoke --device cpu --compile", {"TORCHINDUCTOR_CACHE_DIR": folder}
        for name in ("first", "second"):
            known = len(list(Path(folder).rglob("*.so")))
            seconds = harness.train(line, env=env).process_s
            say(f"cache, {name} run: {seconds:.1f} s, {len(list(Path(folder).rglob('*.so'))) - known} libraries built")


def time_the_plumbing(argv: list[str]) -> None:
    """Train, and print the seconds that the loop spends in each part of it, and in all."""
    import train_gpt2_muon as script
    from common.batches import Batches
    from common.checkpoints import Checkpoints
    from common.run import Run

    spent: Counter[str] = Counter()

    def clocked(owner: Any, name: str, part: str) -> None:
        inner = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            start, others = time.perf_counter(), spent.total()
            result = inner(*args, **kwargs)
            spent[part] += time.perf_counter() - start - (spent.total() - others)  # type: ignore[assignment]
            return result

        setattr(owner, name, call)

    clocked(Batches, "__getitem__", "data")
    clocked(Run, "log", "logs")
    clocked(Run, "log_validation", "plots")
    clocked(Run, "save", "saves")
    clocked(Checkpoints, "wait", "saves")
    clocked(script, "train", "steps and validation")
    script.main(flags.parse(script.Config, argv=argv))
    print("spent", json.dumps(spent))


def plumbing(seeds: range) -> None:
    lines = (f"bench/overheads.py timed --preset cpu --device cpu --steps 480 --seed {seed}" for seed in seeds)
    found = [json.loads(re.findall("^spent (.*)", harness.train(line).said, re.MULTILINE)[0]) for line in lines]
    for part in found[0]:
        seconds, share = (
            statistics.median(x) for x in zip(*((f[part], f[part] / sum(f.values())) for f in found), strict=True)
        )
        say(f"plumbing, {part}: {seconds:.2f} s, {share:.1%}")


def main(config: Config) -> None:
    config.require("seeds", lambda n: n > 0, "1 or more")
    say(harness.processor())
    for part in config.parts:
        {"smoke": smoke, "ranks": ranks, "cache": cache, "plumbing": plumbing}[part](range(config.seeds))


if __name__ == "__main__":
    launch(
        lambda: time_the_plumbing(sys.argv[2:]) if sys.argv[1:2] == ["timed"] else main(flags.parse(Config, __doc__))
    )
