"""Each flag acts, is named in a warning, or is refused. These runs share one process."""

import json
import math
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from gpt2_support import SCRIPT, train
from torch.distributed.run import get_args_parser

import train_gpt2_muon as script
from common import flags
from common.console import Diverged, UserError
from common.state import model_tensors
from common.weights import Weights
from support import curve, hub_model, prose, rows


def test_a_launch_line_of_the_reference_trainer():
    line = """--config gpt2-1b --tokens 2e9 --total-batch 131072 --device-batch 4 --matrix-lr 0.01 --emb-lr 0.02
    --weight-decay 0.1 --seed 42 --seq-len 512 --n-embd 256 --n-layer 2 --gla-chunk 32 --lr-min-ratio 0.1
    --checkpoint-every 7 --data-dir ~/data --ckpt-dir out --num-gpus 1 --grad-checkpoint --precision bf16 --no-compile
    --data-format parquet --val-shard val.parquet --val-every 500 --instance-price 12.0"""
    c = script.resolve(flags.parse(script.Config, argv=line.split()))
    assert (c.preset, c.steps, c.save_every, c.compile, c.out_dir) == ("gpt2-1b", 15258, 7, False, "out")
    assert (c.data, c.val_data) == (("~/data",), ("val.parquet",))


def test_torchrun_passes_every_flag_on():
    for name in [*script.Config().values(), *script.Config.ALIASES]:
        for flag in (f"--{name}", f"--{name.replace('_', '-')}"):
            assert get_args_parser().parse_args([SCRIPT, flag, "1"]).training_script_args == [flag, "1"]


def test_every_flag_has_help():
    documented = flags._documentation(script.Config)
    assert all(documented[field.name][1] for field in fields(script.Config) if field.compare)


CHANGES = {
    "speedrun": dict(
        seed=1, total_batch=1024, n_embd=32, n_layer=3, n_head=4, mlp_width=96, seq_len=128, value_embeds=False,
        ngram_order=3, ngram_rows=99, windows=False, softcap=0.0, optimizer="adamw", matrix_lr=0.01, emb_lr=0.1,
        head_lr=0.02, weight_decay=0.0, lr_min_ratio=1.0, normuon=False, cautious_decay=False, grad_clip=0.01,
        precision="bf16", vocab_size=300, max_data_tokens=9000, val_tokens=99, arch="gpt2", attention=False,
        common_ids=110, copy_order=2,
    ),
    "fela": dict(fno_taps=4, weight_decay=0.0, emb_lr=0.1, lr_min_ratio=1.0, normuon=True, precision="bf16"),
    "gpt2": dict(n_positions=300, weight_decay=0.0, emb_lr=0.1, precision="bf16"),
}  # fmt: skip


@pytest.mark.parametrize("arch", CHANGES)
def test_each_flag_changes_the_result(tmp_path, text_file, arch):
    base = dict(arch=arch, seq_len=256, total_batch=256, n_layer=2, steps=3)
    expected = curve(train(tmp_path / "base", text_file, **base), "val_loss")
    for name, value in CHANGES[arch].items():
        assert curve(train(tmp_path / name, text_file, **base | {name: value}), "val_loss") != expected, name


@pytest.mark.parametrize(
    ("typed", "idle"),
    [
        (dict(gla_chunk=8, fno_taps=8, n_positions=64), ["gla_chunk", "fno_taps", "n_positions"]),
        (dict(arch="fela", softcap=3.0, head_lr=0.1, ngram_order=3), ["softcap", "head_lr", "ngram_order"]),
        (dict(optimizer="adamw", normuon=True, windows=False), ["normuon", "windows"]),
        (dict(token_dtype="int32", wandb_name="x", stop_at=99), ["token_dtype", "wandb_name", "stop_at"]),
        (dict(attention=False, n_head=2, value_embeds=True, windows=True), ["n_head", "value_embeds", "windows"]),
        (dict(arch="gpt2", attention=False), ["attention"]),
        (dict(common_ids=261), ["common_ids"]),
        (dict(arch="fela", gla_chunk=8), []),
    ],
)
def test_a_flag_that_cannot_act_is_named(tmp_path, text_file, capsys, typed, idle):
    train(tmp_path / "run", text_file, dry_run=True, **typed)
    assert sorted(line.split()[1][2:] for line in capsys.readouterr().err.splitlines()) == sorted(idle)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (dict(tokens=4096), "--steps and --tokens"),
        (dict(tokens=5, steps=None), "less than one step"),
        (dict(num_gpus=4), "torchrun --nproc_per_node=4"),
        (dict(n_head=3), "does not split into 3 heads"),
        (dict(seq_len=0), "--seq_len must be 1 or more"),
        (dict(matrix_lr=-1.0), "--matrix_lr must be 0 or more"),
        (dict(data_format="parquet"), "but the data is text"),
        (dict(data_format="bytes", tokenizer="gpt2"), "means --tokenizer bytes"),
        (dict(vocab_size=100), "below the 261 ids"),
        (dict(init_from="./absent.pt"), "does not exist"),
        (dict(n_embd=65536, n_layer=20), "the model needs"),
    ],
)
def test_contradictions_are_refused_before_a_folder_is_made(tmp_path, text_file, typed, cause):
    with pytest.raises(UserError, match=cause):
        train(tmp_path / "run", text_file, **typed)
    assert not (tmp_path / "run").exists()


def test_tokens_set_the_steps_and_cost_and_mfu_follow_the_rate(tmp_path, text_file):
    last = rows(train(tmp_path, text_file, steps=None, tokens=1600, instance_price=12.0, peak_tflops=0.5))[-1]
    assert (last["step"], last["tokens"]) == (3, 1536)
    assert last["usd_per_million_tokens"] * last["tokens_per_s"] / 100_000 == pytest.approx(0.0333, abs=1e-4)
    flops = 6 * (4 * 12 * 64 * 64 + 2 * 24 + 261 * 64) + 6 * 4 * 64 * 64
    assert last["mfu"] == pytest.approx(last["tokens_per_s"] * flops / 0.5e12)


def test_data_format_bin_is_int32(tmp_path):
    np.zeros(2000, "<i4").tofile(tmp_path / "a.bin")  # nothing in it tells the width
    run = train(tmp_path / "run", tmp_path / "a.bin", data_format="bin", vocab_size=64)
    assert curve(run, "epoch")[-1] == 32 / 28 and not curve(run, "val_bpb")


def test_the_builtin_corpus_shrinks_only_what_was_not_typed():
    config, data = script.load_data(script.resolve(script.Config(preset="gpt2-small")), None)
    assert config.vocab_size == 261 and config.total_batch < 131072 and 3 < config.tokens / len(data.train) <= 4
    config, _ = script.load_data(
        script.resolve(script.Config(preset="gpt2-small", total_batch=131072, steps=900)), None
    )
    assert (config.total_batch, config.steps) == (131072, 900)


def test_fp16_follows_fp32_and_skips_overflows(tmp_path, text_file):
    exact, half = (
        train(tmp_path / p, text_file, precision=p, arch="fela", n_layer=1, total_batch=64, steps=6)
        for p in ("fp32", "fp16")
    )
    skipped = curve(half, "skipped_steps")
    assert curve(half, "grad_norm").count(None) == skipped[-1] < 6
    assert curve(half)[0] == pytest.approx(curve(exact)[0], abs=1e-2) and curve(half)[-1] < curve(half)[0]
    if not skipped[0]:
        assert curve(half, "grad_norm")[0] == pytest.approx(curve(exact, "grad_norm")[0], rel=1e-2)


def test_init_from_a_run_or_a_file_starts_where_that_ended(tmp_path, text_file):
    first = train(tmp_path / "first", text_file, arch="fela", n_embd=32, n_layer=2)
    model = script.build_model(script.Config(**json.loads((first / "config.json").read_text())["flags"]))
    Weights(str(first)).load_into(model)
    torch.save({f"module._orig_mod.{name}": p for name, p in model_tensors(model).items()}, tmp_path / "weights.pt")
    from_run = train(tmp_path / "a", text_file, init_from=str(first), steps=0)
    from_file = train(
        tmp_path / "b", text_file, init_from=str(tmp_path / "weights.pt"), steps=0, arch="fela", n_embd=32, n_layer=2
    )
    assert curve(from_run, "val_loss") == curve(from_file, "val_loss") == curve(first, "val_loss")
    with pytest.raises(UserError, match="--n_layer is 3, but 2"):
        train(tmp_path / "c", text_file, init_from=str(first), n_layer=3)
    with pytest.raises(UserError, match="does not fit this model"):
        train(tmp_path / "c", text_file, init_from=str(tmp_path / "weights.pt"))
    (first / "config.json").write_text('{"format": 1}')
    with pytest.raises(UserError, match=r"config\.json is damaged"):
        train(tmp_path / "c", text_file, init_from=str(first))


def test_validation_of_the_published_gpt2_equals_a_direct_count(tmp_path):
    folder, text = hub_model("openai-community/gpt2"), prose(400) + "Їжак 🙂"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    run = train(
        tmp_path / "run",
        tmp_path / "a.txt",
        val_data=tmp_path / "a.txt",
        init_from=str(folder),
        steps=0,
        device_batch=2,
    )
    ids = torch.tensor([50256, *transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids])
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).requires_grad_(False)
    windows = [ids[None, start : start + 65] for start in range(0, len(ids) - 1, 64)]
    nats = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    (row,) = rows(run, "val_loss")
    assert row["val_loss"] == pytest.approx(nats / (len(ids) - 1), rel=1e-5)
    assert row["val_bpb"] == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-5)


def test_special_tokens_count_in_the_loss_but_not_in_bits_per_byte(tmp_path, text_file):
    (tmp_path / "val.jsonl").write_text('{"text": "é"}\n' * 50, encoding="utf-8")
    (row,) = rows(
        train(tmp_path / "run", text_file, val_data=tmp_path / "val.jsonl", steps=0, softcap=1e-6), "val_loss"
    )
    assert (row["val_loss"], row["val_bpb"]) == pytest.approx((math.log(261), math.log2(261)), rel=1e-5)


def test_a_resume_outlives_its_starting_weights_and_cannot_gain_any(tmp_path, text_file):
    first = train(tmp_path / "first", text_file, arch="gpt2", n_layer=1)
    whole = train(tmp_path / "whole", text_file, init_from=str(first))
    train(tmp_path / "parts", text_file, init_from=str(first), stop_at=2)
    first = first.rename(tmp_path / "moved")
    assert curve(train(tmp_path / "parts", text_file, init_from=str(tmp_path / "first"))) == curve(whole)
    with pytest.raises(UserError, match="--init_from was null"):
        train(first, text_file, init_from=str(whole))


def test_starting_weights_without_a_tokenizer_are_not_fed_bytes(tmp_path, text_file):
    shape = transformers.GPT2Config(vocab_size=300, n_embd=16, n_layer=1, n_head=1, n_positions=64)
    transformers.GPT2LMHeadModel(shape).save_pretrained(tmp_path / "theirs")
    with pytest.raises(UserError, match="pass its --tokenizer"):
        train(tmp_path / "run", text_file, init_from=str(tmp_path / "theirs"))


def test_ids_past_the_tokenizer_count_as_special(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3000) % 320)
    run = train(tmp_path / "run", tmp_path / "a.npy", tokenizer="bytes", vocab_size=320, steps=0, sample_tokens=3)
    assert curve(run, "val_bpb") == [pytest.approx(math.log2(320), abs=0.02)]


def test_an_update_that_overflows_the_weights_is_not_saved(tmp_path, text_file):
    with pytest.raises(Diverged):
        train(tmp_path, text_file, emb_lr=1e39, save_every=1)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_bad_flags_are_refused_before_the_data_is_read(tmp_path):
    with pytest.raises(UserError, match="--total_batch 1000"):
        train(tmp_path, tmp_path / "absent.txt", total_batch=1000)


def card(gigabytes, ranks=1):
    return SimpleNamespace(
        device=torch.device("cuda"), precision="bf16", dtype=torch.bfloat16, size=ranks, highest=int,
        memory_bytes=lambda: gigabytes * 1e9,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("flags", "machine", "rows"),
    [
        ({}, card(85), 64),
        ({}, card(141), 64),
        ({}, card(85, ranks=16), 32),
        ({}, card(24), 20),
        ({}, card(2), 1),
        (dict(total_batch=70 * 1024), card(85), 35),
        (dict(compile=False), card(85), 37),
        (dict(arch="fela"), card(85), 64),
        (dict(arch="fela", gla_chunk=1024), card(85), 40),
        (dict(device_batch=3), card(85), 3),
    ],
)
def test_an_untyped_micro_batch_fills_the_card(flags, machine, rows, monkeypatch):
    monkeypatch.setattr(script, "missing_compiler", lambda device: None)
    config = script.resolve(script.Config(preset="gpt2-124m", device="cpu", **flags))
    script.fit_micro_batch(config, machine)
    assert script.resolve(config).device_batch == rows


@pytest.mark.parametrize(
    ("flags", "fuses"), [({}, True), (dict(common_ids=100), False), (dict(common_ids=100, arch="gpt2"), True)]
)
def test_the_fused_loss_is_tried_where_it_is_used(flags, fuses):
    model = script.build_model(script.Config(preset="smoke", device="cpu", **flags))
    assert script.can_fuse_loss(model, card(85)) == fuses
