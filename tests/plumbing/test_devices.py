import importlib
import math

import pytest
import torch
from torch._functorch import config as functorch_config

from common.console import Diverged, UserError
from common.devices import LossScale, Machine, pick_device, pick_precision
from common.flags import RunFlags


@pytest.mark.parametrize("name", ["cuda:63", "tpu", "cuda:x"])
def test_an_absent_device_is_refused(name):
    with pytest.raises(UserError, match=f"--device {name}"):
        pick_device(name)


@pytest.mark.parametrize(("major", "expected"), [(9, "bf16"), (8, "bf16"), (7, "fp16"), (6, "fp32")])
def test_precision_follows_the_card(monkeypatch, major, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Old card")
    assert pick_precision("auto", torch.device("cuda")) == expected
    if major < 8:
        with pytest.raises(UserError, match="Old card has no bf16"):
            pick_precision("bf16", torch.device("cuda"))


@pytest.mark.parametrize(("units", "expected"), [({"avx2": True}, "fp32"), ({"amx_bf16": True}, "bf16")])
def test_a_cpu_gets_bf16_only_with_the_units(monkeypatch, units, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: units)
    assert pick_precision("auto", torch.device("cpu")) == expected


@pytest.mark.parametrize(
    ("fast", "verdict"),
    [
        (lambda x: x * x, "fast path: kernel"),
        (lambda x: x * x.detach(), "away from its plain twin"),  # right forward, wrong backward
        (lambda x: x * x * math.nan, "away from its plain twin"),
        (lambda x: x.no_such_method(), "it failed"),
    ],
)
def test_a_fast_path_is_compared_both_ways_and_never_dropped_in_silence(capsys, fast, verdict):
    agrees = Machine(RunFlags(device="cpu")).fast_path_agrees("kernel", fast, torch.square, [torch.randn(50)])
    assert verdict in "".join(capsys.readouterr()) and agrees == verdict.startswith("fast")


def test_fp16_skips_and_counts_overflows_and_recovers():
    scale = LossScale("fp16")
    assert not scale.accepts(1, 2.0, math.inf) and scale.metrics == {"loss_scale": 2**15, "skipped_steps": 1}
    assert all(scale.accepts(step, 2.0, 1.0) for step in range(1000)) and scale.factor == 2**16
    with pytest.raises(Diverged):
        for step in range(20):
            scale.accepts(step, 2.0, math.nan)


@pytest.mark.parametrize(("loss", "norm"), [(math.nan, 1.0), (1.0, math.inf)])
def test_without_loss_scaling_a_bad_step_ends_the_run(loss, norm):
    with pytest.raises(Diverged, match="step 7"):
        LossScale("bf16").accepts(7, loss, norm)


def test_running_out_of_memory_is_one_line():
    with pytest.raises(UserError, match="lower the micro-batch"), Machine(RunFlags(device="cpu")):
        raise torch.OutOfMemoryError


def test_fp32_products_are_not_rounded_whichever_library_does_them():
    a, b = torch.randn(2, 3, 200, 200)
    with Machine(RunFlags(device="cpu")):
        products = a @ b.mT, a[0].T @ b[0]
    expected = a.double() @ b.double().mT, a[0].double().T @ b[0].double()
    torch.testing.assert_close(products, expected, rtol=0, atol=1e-3, check_dtype=False)
    assert torch.get_float32_matmul_precision() == "highest"


@functorch_config.patch(backward_pass_autocast="same_as_forward")  # monkeypatch would end by deleting the setting
def test_what_a_compiled_forward_pass_keeps_in_fp32_stays_so_in_the_backward_pass(monkeypatch):
    def exact_product(a, b):
        with torch.autocast("cpu", enabled=False):
            return a @ b

    monkeypatch.setattr("common.devices.missing_compiler", lambda _: None)
    monkeypatch.setattr(Machine, "_insist_on_determinism", lambda _: None)
    assert Machine(RunFlags(device="cpu", compile=True)).should_compile(0)
    a, b = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        total = torch.compile(exact_product, backend="aot_eager")(a, b).sum()
    torch.testing.assert_close(torch.autograd.grad(total, a)[0], b.sum(1).expand(8, 8))


@pytest.mark.parametrize("script", ["train_lora", "train_asr_finetune"])
def test_a_tiny_smoke_model_takes_fp32_on_a_cpu_unless_told_otherwise(script):
    def precision(**flags):
        return module.resolve(module.Config(preset="smoke", device="cpu", **flags)).precision

    module = importlib.import_module(script)
    assert [precision(), precision(precision="bf16"), precision(model="large")] == ["fp32", "bf16", "auto"]


@pytest.mark.parametrize(("precision", "width", "kept"), [("fp32", 8, False), ("fp32", 512, True), ("bf16", 8, True)])
def test_onednn_is_dropped_for_a_small_fp32_model_until_the_run_ends(precision, width, kept):
    with Machine(RunFlags(device="cpu", precision=precision)) as machine:
        machine.expect_varied_lengths(torch.nn.Linear(width, width))
        assert torch.backends.mkldnn.enabled == kept
    assert torch.backends.mkldnn.enabled


def test_varied_lengths_go_without_cudnns_attention_until_the_context_ends():
    with Machine(RunFlags(device="cpu")) as machine:
        machine.expect_varied_lengths(torch.nn.Linear(1, 1))
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
