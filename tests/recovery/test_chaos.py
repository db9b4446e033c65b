"""A short campaign, and the judge that it relies on."""

import json
import sys

import pytest
import torch

from bench import chaos
from common.checkpoints import Checkpoints
from common.devices import Machine
from common.flags import RunFlags
from common.state import TorchState
from support import launch


@pytest.mark.skipif(sys.platform != "linux", reason="forks with libraries loaded")
def test_a_run_of_two_ranks_outlives_kills_and_mishaps_bit_for_bit():
    """Timing decides what a campaign meets, so others may follow. Each of them must end as it should."""
    words, met = "--script=train_gpt2_muon.py --ranks=2 --kills=12 --mishaps=0.7 --patience=300", set()
    for seed in range(4):
        counts = json.loads(launch("bench/chaos.py", *words.split(), f"--seed={seed}").stdout.splitlines()[-1])
        assert counts["kills"] == 12 and counts["runs"] == counts["bit-identical"] >= 1
        met |= counts.keys()
        blows = met >= {"SIGKILL", "SIGTERM", "one rank", "all ranks", "second launch"}
        harms = met & set(chaos.HARMS) and met & {"lost disk", "damaged mirror"}
        if blows and harms and len(met & chaos.AIMS.keys()) >= 3:
            return
    pytest.fail(f"four campaigns met only {sorted(met)}")


HANGING = """
import ctypes, os, signal

def hold_the_interpreter():
    ctypes.PyDLL(None).sleep(600)

def stand_still():
    signal.raise_signal(signal.SIGSTOP)

print("last words", flush=True)
[hold_the_interpreter, stand_still, int][int(os.environ["RANK"])]()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks with libraries loaded")
def test_a_hang_is_reported_with_the_place_of_each_rank(tmp_path):
    (script := tmp_path / "hanging.py").write_text(HANGING)
    words = "--script", script, "--ranks=3", "--patience=3"
    done = launch("bench/chaos.py", *words, status=1, env={"TMPDIR": str(tmp_path)})
    last, holding, stopped, ended = done.stdout.split("\nrank ")
    assert "last words" in last and "the run hangs" in done.stderr
    assert "(sleeping)" in holding and "in hold_the_interpreter" in holding
    assert "(stopped)" in stopped and "in stand_still" in stopped
    assert ended.startswith("2 has ended with status 0")


def finished(run, weight=1.0, rows=((1, 2.0), (2, 1.0))):
    model = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.constant_(model.weight, weight)
    saved = Checkpoints(run / "checkpoints", machine := Machine(RunFlags(device="cpu")), 1, 0)
    saved.save(2, TorchState(machine, model), {})
    saved.wait()
    (run / "metrics.jsonl").write_text("".join(json.dumps({"step": step, "loss": x}) + "\n" for step, x in rows))
    return run


def test_the_comparison_sees_one_bit_and_one_row(tmp_path):
    whole = finished(tmp_path / "whole")
    assert chaos.differences(finished(tmp_path / "same"), whole, 2) == {"same": True, "loss": 0, "weight": 0}
    assert not chaos.differences(finished(tmp_path / "weight", weight=1 + 2**-23), whole, 2)["same"]
    assert not chaos.differences(finished(tmp_path / "loss", rows=((1, 2.0), (2, 1 + 2**-52))), whole, 2)["same"]
    with pytest.raises(chaos.Broken):
        chaos.differences(finished(tmp_path / "twice", rows=((1, 2.0), (1, 2.0), (2, 1.0))), whole, 2)
