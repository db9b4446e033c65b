"""The CUDA paths, on a device that computes nothing. All but the refusals need torch's CUDA build, and no card."""

import re

import pytest
import torch
import transformers

from bench import harness
from support import ROOT, launch, refusal

TOOL = "bench/null_gpu.py"
HAS_BUILD = (torch.version.cuda or "").startswith("13")
GPT2 = "train_gpt2_muon.py --preset smoke --sample_tokens 2"
DRAGON = "train_dragon.py --preset smoke --d_model 64 --head_dim 64"


def on_the_null_gpu(test):
    return pytest.mark.slow(pytest.mark.skipif(not HAS_BUILD, reason="needs torch's build for CUDA 13")(test))


def rehearse(line, *more, **options):
    """What it said, and its figures."""
    said = launch(TOOL, *line.split(), *more, cwd=ROOT, env={"HF_HUB_OFFLINE": "1"}, **options).stdout
    assert "using the plain path" not in said and "x Null GPU" in said
    patterns = dict(waits=r"(\d+) waits", loads=r"timed steps: (\d+)", traffic=r"attention: ([\d.]+) GB")
    return said, {name: float(re.search(pattern, said)[1]) for name, pattern in patterns.items()}


def test_what_is_no_script_is_refused():
    assert "name a training script" in refusal(TOOL, "--preset", "smoke")


@pytest.mark.skipif(HAS_BUILD, reason="needs torch's CPU build")
def test_the_cpu_build_of_torch_is_refused():
    assert "install torch from PyPI" in refusal(TOOL, ROOT / "train_lora.py")


@on_the_null_gpu
def test_a_run_folder_is_refused(tmp_path):
    assert "a run of zeros" in refusal(TOOL, ROOT / "train_lora.py", "--out_dir", tmp_path)


@on_the_null_gpu
def test_a_tensor_on_the_wrong_device_is_found(tmp_path):
    source = (ROOT / "train_gpt2_muon.py").read_text()
    (copy := tmp_path / "train_mine.py").write_text(source.replace("ids.size(1), device=x.device,", "ids.size(1),"))
    assert "same device" in launch(TOOL, copy, "--preset", "smoke", "--no_compile", status=1).stderr


@on_the_null_gpu
@pytest.mark.parametrize(
    ("line", "kernel", "ranks"),
    [
        (GPT2, "fused attention", 1),
        (f"{GPT2} --arch fela", "fla-core's GLA", 1),
        (f"{DRAGON} --layers_config g --moe", "fla-core's chunk_gated_delta_rule", 1),
        (f"{DRAGON} --layers_config g --parallel fsdp", "fla-core's chunk_gated_delta_rule", 2),
        ("train_lora.py --preset smoke", "variable-length FlashAttention", 1),
    ],
)
def test_a_step_takes_its_kernels_and_neither_waits_nor_compiles(line, kernel, ranks):
    said, figures = rehearse(line, "--no_compile", ranks=ranks)
    assert f"fast path: {kernel}" in said and figures["waits"] == figures["loads"] == 0


@on_the_null_gpu
@pytest.mark.parametrize("script", ["train_asr_finetune.py", "train_lora.py"])
def test_batches_of_new_lengths_are_not_compiled_again(script):
    said, figures = rehearse(f"{script} --preset smoke --compile")
    assert "compile: on" in said and figures["loads"] == 0


@on_the_null_gpu
def test_a_pretrained_speech_model_needs_no_network(tmp_path):
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, conv_dim=[8] * 7)
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    assert "done: step 4/4" in rehearse("train_asr_finetune.py --preset smoke --model", tmp_path)[0]


@on_the_null_gpu
@pytest.mark.parametrize(
    "line",
    [
        f"{GPT2} --n_layer 1 --seq_len 1024 --total_batch 8192",
        f"{DRAGON} --layers_config w --sequence_length 1024 --batch_size 8 --swa_window_size 128",
    ],
)
def test_the_compiled_loss_keeps_the_logits_and_their_gradient_in_bf16(line, tmp_path):
    _, figures = rehearse(line, *harness.random_tokens(tmp_path, 50257, 1 << 16, 1024), "--compile")
    logits_gb = 8192 * 50257 * 2 / 1e9
    assert 3 * logits_gb < figures["traffic"] < 6.5 * logits_gb  # a gradient in fp32 would add twice their size or more


@on_the_null_gpu
@pytest.mark.parametrize(
    ("flags", "vocab_size"),
    [
        ("--compile --n_layer 1 --n_embd 256 --n_head 2", 50257),
        ("--compile --n_layer 2", 261),
        ("--no_compile --n_layer 1", 261),
        ("--no_compile --grad_checkpoint", 261),
    ],
)
def test_the_estimate_that_sizes_a_micro_batch_is_near_the_peak_of_a_first_run(
    flags, vocab_size, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRAINSHEET_CACHE", str(tmp_path / "cache"))  # tuning takes memory of its own
    line = f"train_gpt2_muon.py --preset speedrun-124m --total_batch 32768 --sample_tokens 1 {flags}"
    said, _ = rehearse(line, *harness.random_tokens(tmp_path, vocab_size, 1 << 18, 1024))
    estimate = sum(map(float, re.search(r"([\d.]+) GB of state, and roughly ([\d.]+)", said).groups()))
    assert 0.65 < float(re.search(r"peak memory: ([\d.]+)", said)[1]) / estimate < 1.2


@on_the_null_gpu
def test_a_compiled_dragon_block_passes_its_mixers_gradients_on_in_bf16():
    sizes = "--d_model 512 --head_dim 128 --sequence_length 1024 --batch_size 32"
    _, figures = rehearse(f"train_dragon.py --preset smoke --layers_config d {sizes} --compile")
    assert 8 < figures["traffic"] < 11.5  # 13.1 if the compiler chooses what to store, around convolutions and RoPE
