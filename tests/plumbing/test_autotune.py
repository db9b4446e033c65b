import threading

import pytest
import torch

from common import autotune
from common.devices import Machine
from common.flags import RunFlags

triton = pytest.importorskip("triton")


def test_a_kernel_is_tuned_both_ways_at_the_training_size_before_its_trial():
    seen = []

    def square(x):
        seen.append(("forward", *x.shape))
        x.register_hook(lambda grad: seen.append(("backward", *grad.shape)))
        return x * x

    machine, x = Machine(RunFlags(device="cpu")), torch.randn(2, 5, 3)
    assert machine.fast_path_agrees("kernel", square, torch.square, [x], tune_at=(7, 4))
    assert seen == [("forward", 7, 4, 3), ("backward", 7, 4, 3), ("forward", 2, 5, 3), ("backward", 2, 5, 3)]


def test_settings_are_compiled_side_by_side_and_one_that_fails_is_left_to_the_tuner(monkeypatch):
    both, compiled = threading.Barrier(2, timeout=60), []

    def kernel(x, BLOCK):
        pass

    def run(x, *, BLOCK, warmup, **options):  # as Triton's own, under an AsyncCompileMode
        def compile():
            both.wait()
            return x / BLOCK

        assert warmup
        triton.runtime._async_compile.active_mode.get().submit(BLOCK, compile, compiled.append)

    monkeypatch.setattr(autotune.os, "cpu_count", lambda: 2)
    settings, listed = [triton.Config({"BLOCK": n}) for n in (0, 4)], triton.runtime.Autotuner.prune_configs
    tuner = triton.autotune(settings, key=[])(triton.jit(kernel))
    tuner.fn.run, tuner.nargs = run, {"x": 12}
    with autotune.settings_compiled_together():
        assert tuner.prune_configs({"warmup": False}) == settings
    assert compiled == [3] and triton.runtime.Autotuner.prune_configs is listed
