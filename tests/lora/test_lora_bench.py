"""The benchmark compares like with like."""

import io
import runpy
import subprocess
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest

from common.console import UserError
from support import ROOT

BENCH = runpy.run_path(str(ROOT / "bench/lora.py"))


def run_here(command, env, **options):
    """Stands in for `subprocess.run`: starting a contender takes far longer than its four steps."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.setattr("sys.argv", command[1:])
        for name, value in env.items():
            patch.setenv(name, value)
        runpy.run_path(command[1], run_name="__main__")
    return subprocess.CompletedProcess(command, 0, printed.getvalue(), "")


def test_the_accumulating_trainer_does_the_same_work(llama, records, monkeypatch, capsys):
    flags = "--preset smoke --device cpu --precision fp32 --steps 4 --activation_checkpointing --peers accumulating"
    monkeypatch.setitem(BENCH["main"].__globals__, "subprocess", SimpleNamespace(run=run_here))
    BENCH["main"]([*flags.split(), "--model", llama, "--data", records])
    said = capsys.readouterr().out
    lines = [line for line in said.splitlines() if line.startswith(("train_lora.py", "Trainer"))]
    ours, theirs = ([float(loss) for loss in line.split()[-2:]] for line in lines)
    assert ours == pytest.approx(theirs, abs=2e-4) and abs(ours[0] - ours[1]) > 0.01
    assert "--activation_checkpointing=true --compile=false" in said and "x the speed in" in said


def test_the_trainer_is_compiled_if_we_were():
    said = "compile: on; the first pass takes a while\nflags: activation_checkpointing=False"
    assert BENCH["settled_flags"](said) == ["--activation_checkpointing=false", "--compile=true"]


@pytest.mark.parametrize(
    "device, visible, expected",
    [("auto", None, "0"), ("cuda:2", None, "2"), ("cuda", "3,5", "3"), ("cuda:1", "3,5", "5"), ("auto", "", "")],
)
def test_all_contenders_see_one_gpu(device, visible, expected, monkeypatch):
    monkeypatch.setattr("os.environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert BENCH["one_device"](device) == (device[:4], {"CUDA_VISIBLE_DEVICES": expected})


def test_a_contender_that_dies_without_a_word_is_named():
    with pytest.raises(UserError, match="the peer failed with status -9: it left no message"):
        BENCH["measure"]("the peer", ["-c", "import os; os.kill(os.getpid(), 9)"], {})
