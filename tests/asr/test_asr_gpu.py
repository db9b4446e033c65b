import pytest
from asr_support import QUICK, save_model

from support import curve, launch

pytestmark = pytest.mark.gpu


def run(folder, model, corpus, **flags):
    flags = QUICK | {name: paths[0] for name, paths in corpus.items()} | dict(model=model, out_dir=folder) | flags
    launch("train_asr_finetune.py", *(f"--{name}={value}" for name, value in flags.items()))


@pytest.mark.parametrize("family", ["wav2vec2", "wav2vec2-bert"])
def test_a_run_follows_the_cpu(tmp_path, corpus, family):
    model = save_model(tmp_path / "model", family)
    for device, precision in [("cpu", "fp32"), ("cuda", "bf16")]:
        run(tmp_path / device, model, corpus, device=device, precision=precision, dropout=0, layerdrop=0)
    for key, tolerance in [("loss", 0.02), ("val_loss", 0.02), ("grad_norm", 0.1)]:
        assert curve(tmp_path / "cuda", key) == pytest.approx(curve(tmp_path / "cpu", key), rel=tolerance)


@pytest.mark.slow
def test_a_deterministic_resume_is_exact(tmp_path, corpus):
    model = save_model(tmp_path / "model", "wav2vec2")
    for name, more in [("whole", {}), ("parts", dict(stop_at=3)), ("parts", {})]:
        run(tmp_path / name, model, corpus, device="cuda", precision="bf16", deterministic=True, **more)
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole")
