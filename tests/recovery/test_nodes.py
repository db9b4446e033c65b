"""A torchrun for each of two machines, which are two working folders on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from recovery_support import until

from common import checkpoints
from support import ROOT, curve, free_port, launch

FLAGS = "--preset smoke --n_layer 2 --n_embd 32 --n_head 1 --seq_len 32 --total_batch 128 --val_tokens 256"
FLAGS += " --sample_tokens 0 --steps 60 --save_every 2"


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


def test_a_killed_rank_is_restarted_on_separate_disks_and_the_run_ends_on_a_shared_one(tmp_path):
    homes, port = [tmp_path / "a", tmp_path / "b"], free_port()

    def elastic(number):
        place = f"--rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:{port} --local_addr=127.0.0.1 --rdzv_id=job"
        return f"{place} --rdzv_conf=is_host={int(number == 0)},read_timeout=600 --max-restarts=3"

    with machines(homes, elastic, "--out_dir", "run", "--stop_at", "50") as agents:
        until(lambda: checkpoints.listed(homes[1] / "run/checkpoints") or agents[1].poll() is not None, 900)
        workers = Path(f"/proc/{agents[1].pid}/task/{agents[1].pid}/children").read_text().split()
        os.kill(int(workers[0]), signal.SIGKILL)
    said = (homes[0] / "output").read_text()
    assert "each of 2 disks keeps a whole copy" in said and "resumed from" in said

    shared, port = homes[1] / "run", free_port()
    with machines(
        homes, lambda n: f"--node_rank={n} --master_addr=127.0.0.1 --master_port={port}", "--out_dir", shared
    ):
        pass
    said = (homes[0] / "output").read_text()
    assert "after step 50" in said and "whole copy" not in said

    launch("train_gpt2_muon.py", *FLAGS.split(), "--out_dir", whole := tmp_path / "whole", ranks=2)
    assert curve(shared) == curve(whole) and curve(shared, "val_loss") == curve(whole, "val_loss")
    ours, theirs = (checkpoints.find(run) / "model-00000.safetensors" for run in (shared, whole))
    assert ours.read_bytes() == theirs.read_bytes()
