"""The speed benchmarks run. What they measure is never asserted."""

import re

import pytest

from bench import gpu
from support import launch, refusal


def test_the_gpu_benchmark_says_when_there_is_no_card():
    assert "--rehearse" in refusal("bench/gpu.py", env={"CUDA_VISIBLE_DEVICES": ""})


def test_a_part_that_fails_or_overruns_is_named(tmp_path):
    assert gpu.finishes(["-c", "import tempfile; tempfile.mkdtemp()"], 600, str(tmp_path)) is None
    assert len(list(tmp_path.iterdir())) == 1  # so what a stopped part leaves is removed
    assert gpu.finishes(["-c", "raise SystemExit(3)"], 600, str(tmp_path)) == "failed with status 3"
    assert gpu.finishes(["-c", "import time; time.sleep(600)"], 0.1, str(tmp_path)).startswith("was stopped")


@pytest.mark.slow
def test_a_rehearsal_compares_every_script_with_its_peer():
    said = launch("bench/gpu.py", "--rehearse", "--minutes", 60).stdout
    assert re.findall(r"^(\w+): [\d.]+x the tokens a second", said, re.MULTILINE) == ["gpt2", "speedrun", "dragon"]
    assert "against Trainer + PEFT" in said and "audio s/s" in said


@pytest.mark.slow
def test_a_second_compiled_run_builds_nothing():
    first, second = re.findall(r"(\d+) libraries built", launch("bench/overheads.py", "--parts", "cache").stdout)
    assert int(first) > 0 == int(second)
