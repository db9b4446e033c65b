import pytest
from lora_support import arguments, save_model

from support import curve, launch

pytestmark = pytest.mark.gpu


def run(folder, model, records, **flags):
    flags = dict(model=model, data=records, out_dir=folder, steps=8, lora_dropout=0.1, lr=3e-3) | flags
    return launch("train_lora.py", *arguments(**flags)).stdout


def test_a_compiled_run_follows_the_cpu(tmp_path, records):
    model = save_model(tmp_path / "model", head_dim=64)
    run(tmp_path / "cpu", model, records)
    said = run(tmp_path / "gpu", model, records, device="cuda", precision="bf16")
    assert "fast path: variable-length FlashAttention" in said and "compile: on" in said
    for key, tolerance in [("loss", 0.01), ("val_loss", 0.01), ("grad_norm", 0.1)]:
        assert curve(tmp_path / "gpu", key) == pytest.approx(curve(tmp_path / "cpu", key), rel=tolerance)


@pytest.mark.slow
def test_a_deterministic_resume_is_exact(tmp_path, records):
    model = save_model(tmp_path / "model", head_dim=64)
    for name, more in [("whole", {}), ("parts", dict(stop_at=4)), ("parts", {})]:
        run(tmp_path / name, model, records, device="cuda", precision="bf16", deterministic=True, **more)
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole")
