"""What the data costs a run: peak memory on a large shard beside a small one, and the loader's share of a step.

    python bench/loader.py

It writes shards of random ids to a temporary folder. Memory is the process's private pages, read from Linux's /proc;
pages of the mapped shard, which the kernel drops at will, are left out.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import os
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass

import numpy as np

from common import flags
from common.batches import Batches
from common.console import UserError, launch, say
from common.files import read_json
from common.metrics import read_rows
from common.shards import Tokens, llmc_header, open_shard
from common.world import World


@dataclass(kw_only=True)
class Config(flags.Flags):
    megabytes: tuple[int, ...] = (20, 2000)
    """The shards' sizes."""
    presets: tuple[str, ...] = ("cpu", "sprint")
    """Of train_gpt2_muon.py. sprint has the shortest steps, so it is the hardest on the loader."""


def write_shard(path: Path, megabytes: int) -> None:
    draw = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(llmc_header("<u2", megabytes * 500_000))
        for _ in range(megabytes):
            file.write(draw.integers(5, 261, 500_000, np.uint16).tobytes())


def peak_private_bytes(command: list[object], cache: Path) -> int:
    """Run the command, looking at its memory every 10 ms."""
    peak, env = 0, os.environ | {"TRAINSHEET_CACHE": str(cache)}
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, env=env) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, 1024 * int(found[1]) if found else 0)
            time.sleep(0.01)
    if process.returncode:
        raise UserError(f"training ended with status {process.returncode}")
    return peak


def measure(megabytes: int, preset: str, steps: int = 60) -> tuple[int, float, float]:
    """Peak private bytes, and the seconds of a whole step and of its batch alone."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_shard(shard := folder / "tokens.bin", megabytes)
        options = [
            "--preset",
            preset,
            "--data",
            shard,
            "--tokenizer",
            "bytes",
            "--val_tokens",
            16384,
            "--device",
            "cpu",
        ]
        peak = peak_private_bytes(
            [ROOT / "train_gpt2_muon.py", *options, "--steps", steps, "--out_dir", folder / "run"], folder
        )
        used, last = read_json(folder / "run/config.json")["flags"], read_rows(folder / "run/metrics.jsonl")[-1]
        batches = Batches(
            Tokens([open_shard(shard)]), used["seq_len"], used["total_batch"] // used["seq_len"], 0, World()
        )
        loading_s, step_s = 0.0, last["train_time_s"] / steps
        for step in range(steps):  # another seed than the run's, so pages that it has not touched
            start = time.perf_counter()
            batches[step]
            loading_s += time.perf_counter() - start
            time.sleep(step_s)
        return peak, step_s, loading_s / steps


def main(config: Config) -> None:
    config.require("megabytes", lambda sizes: all(0 < size < 4295 for size in sizes), "from 1 to 4294")
    for preset in config.presets:
        results = [measure(megabytes, preset) for megabytes in config.megabytes]
        for megabytes, (peak, step_s, batch_s) in zip(config.megabytes, results, strict=True):
            say(
                f"{preset}, {megabytes} MB shard: peak {peak / 1e6:.0f} MB, {peak / results[0][0]:.3f} of the first; "
                f"the loader takes {batch_s * 1e3:.2f} ms, {batch_s / step_s:.2%} of a step"
            )


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__)))
