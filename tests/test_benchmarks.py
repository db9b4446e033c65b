"""The speed benchmarks run. What they measure is never asserted."""

import re

import pytest

from bench import gpu, harness, limit
from support import launch, refusal


def test_the_gpu_benchmark_says_when_there_is_no_card():
    assert "--rehearse" in refusal("bench/gpu.py", env={"CUDA_VISIBLE_DEVICES": ""})


def test_a_part_that_fails_or_overruns_is_named(tmp_path):
    assert gpu.finishes(["-c", "import tempfile; tempfile.mkdtemp()"], 600, str(tmp_path)) is None
    assert len(list(tmp_path.iterdir())) == 1  # so what a stopped part leaves is removed
    assert gpu.finishes(["-c", "raise SystemExit(3)"], 600, str(tmp_path)) == "failed with status 3"
    assert gpu.finishes(["-c", "import time; time.sleep(600)"], 0.1, str(tmp_path)).startswith("was stopped")


def test_a_contender_is_stopped_once_it_has_logged_enough():
    run = harness.train("train_gpt2_muon.py --preset smoke --device cpu --steps 1000000", enough=3)
    assert [row["step"] for row in run.rows[:3]] == [1, 2, 3]


def test_a_share_of_the_matmul_rate_follows_a_machine_whose_speed_moves():
    speeds = [1, 3, 1, 1, 5, 5]  # before each step, and after the last
    steps = [60 * speed for speed in (2, 2, 1, 3, 5)]
    steps[2] /= 10  # a stall
    rates = [[rate * speed for rate in (40, 50, 80, 75)] for speed in speeds]
    assert limit.shares(steps, rates) == pytest.approx((120, 100, 60 / 50, 160, 60 / 80))


@pytest.mark.slow
@pytest.mark.parametrize("script", ["train_gpt2_muon.py", "train_tpu_jax.py"])
def test_products_are_timed_around_each_step_and_leave_the_training_as_it_was(script, monkeypatch):
    runs, train = [], harness.train
    monkeypatch.setattr(harness, "train", lambda *words: runs.append(train(*words)) or runs[-1])
    steps, rates = limit.train(line := f"{script} --preset smoke --steps 3", "fp32")
    alone = train(f"{line} {harness.QUIET} --device cpu --precision fp32")
    assert (len(steps), len(rates)) == (3, 4) and {len(row) for row in rates} in ({2}, {4})
    assert [row["loss"] for row in runs[0].rows] == [row["loss"] for row in alone.rows]


@pytest.mark.slow
def test_a_rehearsal_compares_every_script_with_its_peer():
    said = launch("bench/gpu.py", "--rehearse", "--minutes", 60).stdout
    assert re.findall(r"^(\w+): [\d.]+x the tokens a second", said, re.MULTILINE) == ["gpt2", "speedrun", "dragon"]
    assert "against Trainer + PEFT" in said and "audio s/s" in said


@pytest.mark.slow
def test_a_second_compiled_run_builds_nothing():
    first, second = re.findall(r"(\d+) libraries built", launch("bench/overheads.py", "--parts", "cache").stdout)
    assert int(first) > 0 == int(second)
