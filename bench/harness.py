"""What the speed benchmarks share: a contender in a process of its own, and its rate."""

import itertools
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.console import UserError
from common.metrics import Row, read_rows

ROOT = Path(__file__).resolve().parent.parent
QUIET = "--log_every 1 --val_every 0 --save_every 0"


class Trained(NamedTuple):
    rows: list[Row]  # of training
    said: str
    process_s: float

    def median(self, key: str) -> float:
        """Over the logged steps but the first, which allocates the memory."""
        return statistics.median(row[key] for row in itertools.islice(self.rows, 1, None))


def call(
    *words: object, env: dict[str, str] | None = None, until: Callable[[], bool] | None = None
) -> tuple[str, float]:
    """Run Python with these arguments. Returns what it printed, and its seconds from launch to exit.

    Once `until` holds, it is killed and what it printed is dropped.
    """
    command, start, pipe = [sys.executable, *map(str, words)], time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(
        command, stdout=pipe, stderr=pipe, text=True, cwd=ROOT, env=os.environ | (env or {})
    ) as child:
        said = errors = ""
        while child.returncode is None and not (until and until()):
            with suppress(subprocess.TimeoutExpired):
                said, errors = child.communicate(timeout=0.5 if until else None)  # a timeout blurs the exit's time
        status = child.returncode
        child.kill()
    if status:
        last = errors.strip().rpartition("\n")[2] or "it left no message, so memory may have run out"
        raise UserError(f"{shlex.join(command[1:])} failed with status {status}: {last}")
    return said, time.perf_counter() - start


def train(line: str, *more: object, ranks: int = 1, env: dict[str, str] | None = None, enough: int = 0) -> Trained:
    """`line` is a script with its flags. Its run folder is not kept. After `enough` rows, it does not get to save."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    with tempfile.TemporaryDirectory() as folder:

        def rows() -> list[Row]:
            return [row for row in read_rows(Path(folder, "metrics.jsonl")) if "loss" in row]

        words = *torchrun * (ranks > 1), *shlex.split(line), *more, "--out_dir", folder
        said, seconds = call(*words, env=env, until=(lambda: len(rows()) >= enough) if enough else None)
        return Trained(rows(), said, seconds)


def random_tokens(folder: str, vocab_size: int, count: int, held_out: int) -> list[object]:
    """The flags for shards of random ids. A step's time does not depend on what they say."""
    for name, size in (("train", count), ("val", held_out)):
        np.random.default_rng(size).integers(vocab_size, size=size + 1, dtype=np.uint16).tofile(f"{folder}/{name}.bin")
    return ["--data", folder, "--vocab_size", vocab_size, "--token_dtype", "uint16"]


def processor() -> str:
    import torch

    cpu = torch.cpu.get_capabilities()
    units = "with" if has_bf16() else "without"
    return f"{cpu.get('cpu_name')} {units} bf16 units, {torch.get_num_threads()} thread(s), torch {torch.__version__}"


def has_bf16() -> bool:
    import torch

    from common.devices import pick_precision

    return pick_precision("auto", torch.device("cpu")) == "bf16"
