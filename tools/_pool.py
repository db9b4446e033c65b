"""Running commands side by side, each on its own share of this machine's devices."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from common.console import Interrupted, UserError
from common.files import writing

Slot = dict[str, str]  # the environment that confines one run


def gpus() -> list[str]:
    """Those that a run may use, as CUDA_VISIBLE_DEVICES names them."""
    if not shutil.which("nvidia-smi"):
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [
            name for name in os.environ["CUDA_VISIBLE_DEVICES"].replace(" ", "").split(",") if name not in ("", "-1")
        ]
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return [str(i) for i in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def slots(jobs: int | None, ranks: int, runs: int, device: str) -> list[Slot]:
    """By default one run for every `ranks` GPUs, or else cores. A TPU or an Apple GPU takes one run at a time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cards = gpus() if device in ("auto", "cuda") else []
    if cards and len(cards) < ranks:
        raise UserError(f"--ranks {ranks} needs {ranks} GPUs, and there are {len(cards)}; lower it")
    tpu = any(Path("/dev").glob("accel[0-9]*")) or "TPU_ACCELERATOR_TYPE" in os.environ
    single = device not in ("auto", "cpu", "cuda") or (device == "auto" and (tpu or sys.platform == "darwin"))
    jobs = max(1, min(runs, jobs or (len(cards) // ranks if cards else 1 if single else cores // ranks)))
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // (jobs * ranks)))}
    shares = [cards[i : i + ranks] for i in range(0, len(cards) - ranks + 1, ranks)]
    return [
        threads | ({"CUDA_VISIBLE_DEVICES": ",".join(shares[i % len(shares)])} if cards else {}) for i in range(jobs)
    ]


def run_all(
    commands: Mapping[str, list[str]],
    free: list[Slot],
    logs: Path,
    lock: IO[bytes],
    may_start: Callable[[], bool],
) -> Iterator[tuple[str, int, str]]:
    """Yield each command's name, exit status and output as it ends. A signal is passed on, so that the runs save.

    The runs inherit `lock`, so it holds for as long as any of them outlives this process. Once `may_start` is
    false, no more are started.
    """
    waiting, free = list(commands), list(free)
    live: dict[str, tuple[subprocess.Popen, Slot]] = {}
    signals: list[int] = []

    def on_signal(signum: int, frame: object) -> None:
        signals.append(signum)

    before = {signum: signal.signal(signum, on_signal) for signum in (signal.SIGINT, signal.SIGTERM)}
    try:
        while (waiting or live) and not signals:
            if waiting and free and not may_start():
                waiting.clear()
            while waiting and free:
                name, slot = waiting.pop(0), free.pop(0)
                with writing(logs):
                    logs.mkdir(exist_ok=True)
                    with (logs / f"{name}.txt").open("wb") as log:
                        process = subprocess.Popen(
                            commands[name], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | slot,
                            pass_fds=[lock.fileno()],
                        )  # fmt: skip
                live[name] = process, slot
            time.sleep(0.05)
            for name, (process, slot) in list(live.items()):
                if process.poll() is not None and not signals:
                    del live[name]
                    free.append(slot)
                    yield name, process.returncode, (logs / f"{name}.txt").read_text("utf-8", "replace")
    finally:
        for process, _ in live.values():
            process.terminate()
        for process, _ in live.values():
            process.wait()
        for signum, handler in before.items():
            signal.signal(signum, handler)
    if signals:
        raise Interrupted("the runs have saved; the same command goes on with the sweep", signals[0])
