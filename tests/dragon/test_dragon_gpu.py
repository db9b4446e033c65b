import pytest
import torch
from dragon_support import config, gap, tiny, tokens

import train_dragon as dragon
from common.devices import Machine
from support import curve, launch

pytestmark = pytest.mark.gpu
SIZES = "--d_model 128 --head_dim 128 --swa_window_size 100 --sequence_length 320 --batch_size 2 --device_batch_size 2"


def gradients(flags, hardware):
    machine = Machine(config(hardware))
    model = tiny(f"{SIZES} {flags} {hardware}", torch.float32).to(machine.device)
    model.fast = dragon.choose_kernels(model, machine)
    if machine.should_compile(0):
        dragon.compile_blocks(model)
    rows = tokens(2, 321).numpy()
    rows[0, [7, 200]] = model.cfg.bos_id
    dragon.accumulate(model, model, rows, machine, 0.0, 1.0)
    return model.fast, {name: p.grad.cpu() for name, p in model.named_parameters()}


@pytest.mark.parametrize("flags", ["--layers_config lr", "--layers_config d", "--layers_config l --intra_doc_masking"])
def test_the_compiled_model_has_the_gradients_of_the_plain_one_on_a_cpu(flags, few_settings):
    _, wanted = gradients(flags, "--device cpu --precision fp32 --no_compile")
    fast, found = gradients(flags, "--device cuda --precision bf16 --compile")
    assert {"gdn", "conv"} <= fast
    gaps = {name: gap(found[name], wanted[name]) for name in wanted}
    assert not {name: x for name, x in gaps.items() if not x <= (0.1 if wanted[name].numel() > 16 else 0.3)}


@pytest.mark.slow
def test_a_deterministic_resume_is_exact(tmp_path, text_file):
    flags = ["--preset", "smoke", *SIZES.split(), "--layers_config", "l", "--data", text_file, "--steps", 8]
    for name, more in [("whole", []), ("parts", ["--stop_at", 4]), ("parts", [])]:
        launch("train_dragon.py", *flags, "--deterministic", "--log_every", 1, "--out_dir", tmp_path / name, *more)
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole")
