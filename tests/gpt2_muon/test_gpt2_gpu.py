import pytest
import torch
from gpt2_support import ARCHS, SCRIPT, random_ids, random_model

from common.devices import Machine
from common.flags import RunFlags
from support import curve, launch

pytestmark = pytest.mark.gpu
FAST_PATH = {"speedrun": "FlexAttention", "fela": "fla-core's GLA", "gpt2": "fused attention"}
SIZE = ["--preset", "smoke", "--n_embd", 256, "--seq_len", 512, "--total_batch", 4096, "--steps", 10]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("precision", ["auto", pytest.param("fp16", marks=pytest.mark.slow)])
def test_the_fast_paths_are_taken_and_follow_the_cpu(tmp_path, text_file, arch, precision):
    flags = [*SIZE, "--data", text_file, "--arch", arch]
    launch(SCRIPT, *flags, "--out_dir", tmp_path / "cpu", "--device", "cpu", "--precision", "fp32")
    output = launch(SCRIPT, *flags, "--out_dir", tmp_path / "gpu", "--precision", precision).stdout
    assert f"fast path: {FAST_PATH[arch]}" in output and "compile: on" in output
    assert curve(tmp_path / "gpu")[0] == pytest.approx(curve(tmp_path / "cpu")[0], abs=0.01)
    assert curve(tmp_path / "gpu", "val_loss")[-1] == pytest.approx(curve(tmp_path / "cpu", "val_loss")[-1], rel=0.15)


@pytest.mark.parametrize("arch", ["gpt2", *(pytest.param(arch, marks=pytest.mark.slow) for arch in ARCHS[:2])])
def test_a_deterministic_resume_is_exact(tmp_path, text_file, arch):
    flags = [*SIZE, "--data", text_file, "--arch", arch, "--deterministic"]
    for name, more in [("whole", []), ("parts", ["--stop_at", 5]), ("parts", [])]:
        launch(SCRIPT, *flags, "--out_dir", tmp_path / name, *more)
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole")


@pytest.mark.parametrize("arch", ["speedrun", "gpt2"])
def test_the_compiled_model_has_the_gradients_of_the_plain_one_on_a_cpu(arch):
    model = random_model(arch, torch.float32, n_embd=64, n_layer=2, seq_len=256)
    ids, found = random_ids(257, 4), []
    for device in ("cpu", "cuda"):
        machine = Machine(RunFlags(device=device, precision="bf16" if device == "cuda" else "fp32"))
        forward = torch.compile(model.to(device)) if machine.should_compile(0) else model
        with machine.autocast():
            loss = forward(ids[:, :-1].to(device), ids[:, 1:].to(device)).mean()
        found.append([x.detach().cpu() for x in (loss, *torch.autograd.grad(loss, list(model.parameters())))])
    names = ["loss", *dict(model.named_parameters())]
    gaps = {name: float((b - a).norm() / a.norm()) for name, a, b in zip(names, *found, strict=True)}
    assert not {name: x for name, x in gaps.items() if not (x <= 0.1 or name.endswith("k.bias"))}  # that one's is 0
