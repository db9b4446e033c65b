"""A torchrun for each of two machines, which are two working folders on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from common import checkpoints
from support import ROOT, curve, free_port, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds a worker through /proc")
FLAGS = "--preset smoke --n_layer 2 --n_embd 32 --n_head 1 --seq_len 32 --total_batch 128 --val_tokens 256"
FLAGS += " --sample_tokens 0 --steps 60 --save_every 4"


@contextmanager
def machines(homes, meeting, *flags):
    agents = []
    try:
        for number, home in enumerate(homes):
            home.mkdir(exist_ok=True)
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=1"]
            words = [*torchrun, *meeting(number).split(), ROOT / "train_gpt2_muon.py", *FLAGS.split(), *flags]
            with (home / "output").open("w") as output:
                agents.append(subprocess.Popen(words, cwd=home, stdout=output, stderr=output))
        yield agents
        statuses = [agent.wait(900) for agent in agents]
        assert statuses == [0, 0], "\n".join((home / "output").read_text()[-3000:] for home in homes)
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()


def test_separate_disks_and_a_killed_rank_give_the_unbroken_run_on_a_shared_disk(tmp_path):
    homes, whole = [tmp_path / "a", tmp_path / "b"], tmp_path / "shared"

    def static(number):
        return f"--node_rank={number} --master_addr=127.0.0.1 --master_port={port}"

    def elastic(number):
        place = f"--rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:{port} --local_addr=127.0.0.1 --rdzv_id=job"
        return f"{place} --rdzv_conf=is_host={int(number == 0)},read_timeout=600 --max-restarts=3"

    port = free_port()
    with machines(homes, static, "--out_dir", whole):
        pass
    assert "whole copy" not in (whole / "log.txt").read_text()

    port = free_port()
    with machines(homes, elastic, "--out_dir", "run") as agents:
        until(lambda: checkpoints.listed(homes[1] / "run/checkpoints") or agents[1].poll() is not None, 900)
        workers = Path(f"/proc/{agents[1].pid}/task/{agents[1].pid}/children").read_text().split()
        os.kill(int(workers[0]), signal.SIGKILL)
    for home in homes:
        said, run = (home / "output").read_text(), home / "run"
        assert "each of 2 disks keeps a whole copy" in said and "resumed from" in said
        assert curve(run) == curve(whole) and curve(run, "val_loss") == curve(whole, "val_loss")
        ours, theirs = (checkpoints.find(path) / "model-00000.safetensors" for path in (run, whole))
        assert ours.read_bytes() == theirs.read_bytes()
