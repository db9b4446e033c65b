"""What users of other trainers have run into, tried on each script where its own tests do not cover it."""

import ast
import importlib
import io
import json
import re
import runpy
import shlex
import shutil
import weakref
from contextlib import redirect_stdout
from unittest.mock import patch

import numpy as np
import pytest
import soundfile
import torch

from common.console import UserError, say
from common.flags import parse
from common.run import Run
from common.shards import llmc_header
from data import prepare
from support import ROOT, curve, launch, prose, rows

runpy.run_path(str(ROOT / "tests/tpu_jax/conftest.py"))  # the same devices, whichever tests are chosen

GPT2, DRAGON, JAX, LORA, ASR = "train_gpt2_muon", "train_dragon", "train_tpu_jax", "train_lora", "train_asr_finetune"
TINY = {  # a step is 16 sequences of 16 tokens, or 16 examples or clips, in more than one micro-batch
    GPT2: "--n_layer 1 --seq_len 16 --total_batch 256 --device_batch 6 --sample_tokens 8",
    DRAGON: "--d_model 16 --head_dim 8 --layers_config w --sequence_length 16 --batch_size 16 --device_batch_size 6",
    JAX: "--hidden_size 32 --intermediate_size 48 --num_reasoning_layers 0 --max_seq_length 16 --global_batch_size 16 "
    "--gradient_accumulation_steps 2",
    LORA: "--batch_size 16 --micro_tokens 300 --lora_dropout 0.1 --samples 1 --sample_tokens 4",
    ASR: "--batch_size 8 --batches_per_step 2 --dropout 0.1 --workers 0 --audio_previews 0",
}
SHORT = "--preset smoke --device cpu --precision fp32 --steps 8 --log_every 1 --save_every 5 --val_every 0"
PRETRAINING, TORCH = [GPT2, DRAGON, JAX], [GPT2, DRAGON, LORA, ASR]
SHARD_SIZES = (700, 3, 299, 1)  # 62 windows and 10 tokens: a pass ends within step 4, and a second within step 8


def words(script, data, out_dir, more=""):
    usual = f"{SHORT} {TINY[script]}" + " --val_tokens 40" * (script != ASR)
    return [*usual.split(), "--data", str(data), "--out_dir", str(out_dir), *shlex.split(more)]


def train(script, data, out_dir, more=""):
    """In this process, with a terminal that takes only ASCII."""
    module = importlib.import_module(script)
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")):
        return module.main(parse(module.Config, argv=words(script, data, out_dir, more)))


def write_shard(path, ids):
    path.write_bytes(llmc_header("<u2", len(ids)) + np.asarray(ids, "<u2").tobytes())
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each script's --data."""
    root = tmp_path_factory.mktemp("pitfalls")
    (shards := root / "мої дані").mkdir()
    ids = np.frombuffer(prose(2000).encode(), np.uint8).astype(int) + 5
    *parts, rest = np.split(ids, np.cumsum(SHARD_SIZES))
    for number, part in enumerate(parts):
        write_shard(shards / f"їжак_train_{number}.bin", part)
    write_shard(shards / "їжак_val_0.bin", rest)
    (records := root / "мої записи").mkdir()
    for name, count in (("їжак_train", 62), ("їжак_val", 1)):
        lines = [json.dumps({"instruction": f"Їжак {i}?", "output": prose(9, i)}) + "\n" for i in range(count)]
        (records / f"{name}.jsonl").write_text("".join(lines))
    (clips := root / "мої голоси").mkdir()
    for i in range(62):  # of which six are held out, which leaves seven batches
        soundfile.write(clips / f"{i}.wav", np.sin(np.arange(6000) * (i + 5) / 100) / 2, 16000)
    listing = "file_name,text\n" + "".join(f"{i}.wav,{'їжак'[i % 4]}\n" for i in range(62))
    (clips / "їжак_train.csv").write_text(listing, "utf-8")
    return dict.fromkeys(PRETRAINING, shards) | {LORA: records, ASR: clips / "їжак_train.csv"}


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    """Each script's unbroken run, made when it is first asked for."""
    root = tmp_path_factory.mktemp("whole")
    return lambda script: root / script if (root / script).exists() else go(script, data, root / script)


def go(script, data, out_dir, more=""):
    return train(script, data[script], out_dir, "--tokenizer bytes " * (script != ASR) + more)


def cut_back(run, folder):
    """A copy as a kill after step 5 would have left it."""
    return shutil.copytree(run, folder / "run", ignore=shutil.ignore_patterns("step_00000008", "export"))


def log(run):
    return (run / "log.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("script", TINY)
def test_a_run_longer_than_its_data_wraps_round_and_says_so(whole, script):
    run, per_step = whole(script), 2 / 7 if script == ASR else 16 / 62
    assert curve(run, "epoch") == pytest.approx([step * per_step for step in range(1, 9)])
    assert 0 < log(run).index(f"are {8 * per_step:.3g} passes over") < log(run).index("step 1/8")


@pytest.mark.parametrize("script", PRETRAINING)
def test_batches_are_full_across_ragged_shards_and_the_tail_is_counted(whole, script):
    assert curve(whole(script), "tokens") == [256 * step for step in range(1, 9)]
    assert "62 windows (the last 10 tokens fill none and are left out)" in log(whole(script))


@pytest.mark.parametrize("script", TINY)
def test_a_resume_in_the_second_pass_with_accumulation_repeats_no_batch_rate_or_draw(whole, data, tmp_path, script):
    run = go(script, data, cut_back(whole(script), tmp_path))
    assert "after step 5" in log(run)
    for key in ("loss", "grad_norm", "lr", "epoch", "tokens"):
        assert curve(run, key) == curve(whole(script), key)


def test_a_jax_run_of_eight_devices_resumes_on_one(whole, data, tmp_path, monkeypatch):
    import jax

    run, devices = cut_back(whole(JAX), tmp_path), jax.devices()
    monkeypatch.setattr(jax, "devices", lambda: devices[:1])
    assert curve(go(JAX, data, run)) == pytest.approx(curve(whole(JAX)), abs=1e-4)
    assert re.findall(r"device: (\d) x", log(run)) == ["8", "1"] and "after step 5" in log(run)


@pytest.mark.parametrize("script", TORCH)
def test_compiled_and_plain_runs_resume_each_other(whole, data, tmp_path, script):
    """With torch.compile's wrappers, which are what changes the names, but without the time that tracing takes."""
    with torch.compiler.set_stance("force_eager"), patch("common.devices.missing_compiler", return_value=None):
        run = go(script, data, cut_back(whole(script), tmp_path), "--compile --stop_at 6")
    assert "compile: on" in log(run) and "after step 6" in log(go(script, data, run))
    assert curve(run) == pytest.approx(curve(whole(script)), abs=1e-5)


@pytest.mark.parametrize("script", TINY)
def test_the_device_and_precision_are_printed_and_an_absent_device_is_refused(whole, data, tmp_path, script):
    assert re.search(r"device: \d x cpu.*, fp32", log(whole(script)))
    with pytest.raises(UserError, match="--device cuda:63"):
        go(script, data, tmp_path / "run", "--device cuda:63")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("script", "more"), [(GPT2, "--optimizer muon"), (DRAGON, "--optim muon"), (LORA, ""), (ASR, "")]
)
def test_an_fp16_run_makes_no_bf16_tensor_even_in_the_optimizer(data, tmp_path, script, more):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    dtypes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            dtypes.add(getattr(result := operation(*arguments, **options or {}), "dtype", None))
            return result

    with Watch():
        run = go(script, data, tmp_path, f"--precision fp16 --stop_at 3 {more}")
    assert torch.float16 in dtypes and torch.bfloat16 not in dtypes
    assert ", fp16" in log(run) and rows(run)[-1]["skipped_steps"] < 3


@pytest.mark.parametrize("script", PRETRAINING)
def test_a_few_words_are_refused_with_the_tokens_found_and_needed(tmp_path, script):
    (tmp_path / "a.txt").write_text("Only a few words, no more.")
    with pytest.raises(UserError, match="it has 12 tokens and one takes 17; give --data more"):
        train(script, tmp_path / "a.txt", tmp_path / "run", f"--val_data {tmp_path}/a.txt --max_data_tokens 12")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("script", PRETRAINING)
def test_data_of_another_tokenizer_is_refused(tmp_path, text_file, script):
    shards = prepare.main(prepare.Config(data=text_file, out_dir=str(tmp_path / "shards"), train_sentencepiece=330))
    with pytest.raises(UserError, match=r"shards has the tokenizer sentencepiece-330 .* but --tokenizer has bytes"):
        train(script, shards, tmp_path / "run", "--tokenizer bytes")
    with pytest.raises(UserError, match=r"bare\.bin .* has the token id 999, outside the vocabulary of 261"):
        train(script, write_shard(tmp_path / "bare.bin", range(1000)), tmp_path / "run", "--tokenizer bytes")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("script", TINY)
def test_a_code_page_is_reported_with_file_and_offset_and_read_once_it_is_named(tmp_path, script):
    record = json.dumps(
        {"instruction": "Їжак", "output": "так", "text": prose(40).replace("é", "e")}, ensure_ascii=False
    )
    (path := tmp_path / "a.jsonl").write_text(f"{record}\n" * 40, "cp1251")
    with pytest.raises(UserError, match=r"a\.jsonl is not utf-8 text: the byte at offset 17 .*--encoding"):
        train(script, path, tmp_path / "run")
    if script not in (JAX, ASR):  # the one's dry run compiles, and the other needs recordings
        assert train(script, path, tmp_path / "run", "--encoding cp1251 --dry_run") is None
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("script", TINY)
def test_text_that_the_terminal_cannot_show_ends_no_run_and_is_whole_in_the_log(whole, script):
    assert "їжак_train" in log(whole(script)) and log(whole(script)).splitlines()[-1].startswith("done: step 8/8")


@pytest.mark.parametrize("script", TINY)
def test_a_log_has_no_line_of_an_earlier_call_in_the_process(whole, data, tmp_path, script):
    """As in a notebook, where a dry run, a refused run or a tool comes first."""
    run = cut_back(whole(script), tmp_path)
    say("done: something else")
    text = log(go(script, data, run))
    assert "something else" not in text and text.count("\nflags: ") == 2


def test_a_run_after_its_dry_run_says_again_how_a_file_is_read(data, tmp_path, monkeypatch):
    clips = shutil.copytree(data[ASR].parent, tmp_path / "clips")
    (listing := clips / data[ASR].name).write_text(data[ASR].read_text("utf-8"), "utf-16-le")
    train(ASR, listing, tmp_path / "run", "--dry_run")
    monkeypatch.setenv("TRAINSHEET_CACHE", str(tmp_path / "cache"))  # so that the file is read again
    assert log(train(ASR, listing, tmp_path / "run", "--stop_at 1")).count("it has no byte-order mark") == 1


def test_no_model_is_loaded_so_that_it_would_fetch_kernels_from_the_hub():
    """transformers does that by default once the model is on a GPU, which a CPU cannot show."""
    loaders = {}
    for path in (path for pattern in ("*.py", "tools/*.py", "bench/*.py") for path in ROOT.glob(pattern)):
        for function in (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef)):
            if re.search(r"AutoModel\w*\.from_pretrained\((?!path)", code := ast.unparse(function)):
                loaders[path.name, function.name] = re.search(r"use_kernels('\] = |=)False", code)
    assert len(loaders) >= 5 and all(loaders.values()), loaders


def test_the_tokens_do_not_depend_on_the_locale(tmp_path):
    (texts := tmp_path / "мої дані").mkdir()
    for name, content in {"é.txt": "Їжак 🙂", "ї.csv": "text\nnaïve", "z.jsonl": '{"text": "日本"}'}.items():
        (texts / name).write_text(content, "utf-8")
    ascii_only = dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    launch("data/prepare.py", "--data", texts, "--tokenizer", "bytes", "--out_dir", tmp_path / "out", env=ascii_only)
    expected = [i for text in ("日本", "Їжак 🙂", "naïve") for i in (1, *(byte + 5 for byte in text.encode()), 2)]
    assert np.fromfile(tmp_path / "out/train_000000.bin", "<u2", offset=1024).tolist() == expected


def test_two_machines_of_one_rank_each_share_the_global_batch(whole, data, tmp_path):
    """Accumulation follows from all ranks, not from those on a machine. A batch that they cannot share is refused."""
    lines = [
        [script, *words(script, data[script], tmp_path / script, "--tokenizer bytes")] for script in (GPT2, DRAGON)
    ]
    lines += [[*lines[0], "--total_batch", "272"], [*lines[1], "--batch_size", "17"]]
    said = launch("tests/machines_worker.py", *map(shlex.join, lines), ranks=2).stdout
    for script in (GPT2, DRAGON):
        assert curve(tmp_path / script, "tokens") == curve(whole(script), "tokens")
        assert curve(tmp_path / script) == pytest.approx(curve(whole(script)), abs=1e-4)
    assert re.search(r"refused: --total_batch 272 is not a multiple of 32 .*try 256 or 288", said)
    assert re.search(r"refused: .* 17 is not a multiple of 2 .*try 16 or 18", said)


@pytest.mark.parametrize("script", TORCH)
def test_a_steps_gradients_are_freed_before_a_save_and_the_next_step(script, data, tmp_path, monkeypatch):
    gradients, steps, backward = [], Run.steps, torch.Tensor.backward

    def held():
        return {step for step, storage in gradients if storage() is not None}

    def watched(run):
        def noted(loss):
            assert held() <= {run.step}
            backward(loss)
            filled = (p.grad for p in run.state.model.parameters() if p.grad is not None)
            gradients.extend((run.step, weakref.ref(grad.untyped_storage())) for grad in filled)

        monkeypatch.setattr(torch.Tensor, "backward", noted)
        for step in steps(run):
            yield step
            assert not held() or script == LORA  # whose adapters are small

    monkeypatch.setattr(Run, "steps", watched)
    go(script, data, tmp_path, "--steps 3")
    assert {step for step, _ in gradients} == {1, 2, 3}
