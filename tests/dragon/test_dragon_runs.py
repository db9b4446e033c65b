"""Whole runs: what they write, and how they resume, branch and start from one another."""

import json
import math
import shutil
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dragon_support import SHORT, config, train, weights
from safetensors.torch import save_file

import train_dragon as dragon
from common import checkpoints
from common.console import Diverged, UserError
from common.metrics import read_rows
from common.shards import llmc_header
from common.state import load_weights
from common.world import World
from data.corpus import load
from support import curve, launch, refusal, rows


@pytest.fixture
def go(text_file, tmp_path, monkeypatch):
    """Trains a tiny model for eight steps, in a folder of the given name."""
    monkeypatch.chdir(tmp_path)

    def run(name, flags=""):
        out = f"--out_dir {name}" if name else ""
        return train(f"{SHORT} --data {text_file} --steps 8 --layers_config w {out} {flags}")

    return run


def flags_of(run):
    return json.loads((run / "config.json").read_text())["flags"]


def model_of(run):
    model = dragon.build_model(dragon.Config(**flags_of(run)))
    load_weights(model, checkpoints.find(run))
    return model


def test_the_command_trains_resumes_and_plots(tmp_path, text_file):
    arguments = "train_dragon.py", "--preset", "smoke", "--steps", 4, "--input_bin", text_file, "--out_dir", tmp_path
    first = launch(*arguments, "--stop_at", 2)
    assert first.stderr == "" and "blocks.*.mlp.up.weight" in first.stdout
    assert "resumed from" in launch(*arguments).stdout
    assert [row["step"] for row in rows(tmp_path, "val_bpb")] == [0, 4]
    assert (tmp_path / "loss.png").exists()


def test_a_dry_run_prints_the_full_size_run(tmp_path):
    printed = launch("train_dragon.py", "--dry_run", "--preset", "reference", cwd=tmp_path).stdout
    assert "531,954,368 parameters" in printed and "1,000 steps of 524,288 tokens" in printed
    assert "32 x 16 on each rank" in printed and "8.51 GB" in printed
    assert list(tmp_path.iterdir()) == []


def test_help_and_a_mistyped_flag_answer_without_torch():
    done = launch("train_dragon.py", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--mamba3_derf" in done.stdout and " torch\n" not in done.stderr
    assert "did you mean --layers_config" in refusal("train_dragon.py", "--layer_config", "w")


@pytest.mark.parametrize(
    "flags",
    [
        "--layers_config lrd --moe --prores --slw_warmup_iters 1 --slw_increment 1 --geo_loss_coeff 1",
        "--optim ademamixh --second_order_optim snoo --second_order_interval 2 --patch_level_training",
        "--optim muon_modded --use_uscaling --precision fp16",
        "--optim stable-spam",
        "--optim splus",
    ],
)
def test_a_resumed_run_is_bit_identical(go, flags):
    whole = go("whole", flags)
    go("broken", f"{flags} --stop_at 3")
    broken = go("broken", flags)
    assert curve(broken) == curve(whole) and curve(broken, "val_loss") == curve(whole, "val_loss")
    assert all(torch.equal(x, weights(whole)[name]) for name, x in weights(broken).items())


def test_the_loop_is_clipped_adamw_on_the_mean_loss(go):
    run = go("run", "--device_batch_size 3 --grad_norm_clip 0.5 --warmup_iters 2 --warmdown_iters 4")
    cfg = dragon.Config(**flags_of(run))
    model, batches = (
        dragon.build_model(cfg),
        dragon.Batches(load(cfg, "bytes").train, 16, 8, cfg.seed, dragon.Machine(cfg)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    for step, (row, factor) in enumerate(zip(rows(run), (0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25), strict=True)):
        ids, optimizer.param_groups[0]["lr"] = torch.from_numpy(batches[step]), factor * cfg.learning_rate
        loss = F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad()
        expected = loss.item(), norm.item(), factor * cfg.learning_rate, 128 * (step + 1)
        assert (row["loss"], row["grad_norm"], row["lr"], row["tokens"]) == pytest.approx(expected, rel=1e-4)


def test_validation_scores_tokens_and_patches_from_the_start_of_its_data(go, tmp_path):
    (tmp_path / "val.txt").write_text("All that glisters is not gold; often have you heard that told. " * 3)
    more = "--patch_level_training --patch_level_training_size 3 --batch_size 2 --device_batch_size 1"
    run = go("run", f"{more} --input_val_bin val.txt --val_iterations 2 --val_loss_every 3 --save_every 5")
    ids, model = torch.tensor([1, *(byte + 5 for byte in (tmp_path / "val.txt").read_bytes()[:64])]), model_of(run)
    last = rows(run, "val_loss")[-1]
    by_token = F.cross_entropy(model(ids[:-1].view(4, 16)).mT, ids[1:].view(4, 16)).item()
    by_patch = torch.cat([model(ids[None, a : b - 3], ids[None, a + 3 : b], 3)[0] for a, b in ((0, 51), (48, 63))], 1)
    assert (last["val_loss"], last["val_bpb"]) == pytest.approx((by_token, by_token / math.log(2)))
    assert last["val_patch_loss"] == pytest.approx(by_patch.mean().item())
    assert [row["step"] for row in rows(run, "val_loss")] == [0, 3, 6, 8]
    assert [step for step, _ in checkpoints.listed(run / "checkpoints")] == [5, 8]
    assert rows(run)[0]["tokens"] == 2 * 16 * 3


@pytest.mark.parametrize(
    ("flag", "target", "calls"),
    [
        ("--device_batch_size 2", "cross_entropy", 4),
        ("--fused_loss_computation", "checkpoint", 1),
        ("--activation_checkpointing", "checkpoint", 1),
        ("--kernels fast", "F.grouped_mm", 2),
    ],
)
def test_a_flag_for_memory_or_speed_acts_and_keeps_the_losses(go, monkeypatch, flag, target, calls):
    owner, name = (F, target[2:]) if "." in target else (dragon, target)
    monkeypatch.setattr(owner, name, spy := MagicMock(wraps=getattr(owner, name)))
    plain = go("plain", "--moe --swa_window_size 99")
    before = spy.call_count
    assert curve(go("other", f"--moe --swa_window_size 99 {flag}")) == pytest.approx(curve(plain), abs=1e-5)
    assert spy.call_count - before >= 8 * calls > before


@pytest.mark.parametrize("dynamic", [False, True])
def test_blocks_trace_and_keep_the_losses(go, monkeypatch, dynamic):
    graphs = []

    def backend(graph, inputs, options):
        graphs.append(any(isinstance(x, torch.SymInt) for x in inputs))
        return graph

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda f, real=torch.compile, **options: real(f, backend=backend, **options))
    monkeypatch.setattr(dragon.Machine, "_insist_on_determinism", lambda self: None)
    flags = "--layers_config lr --layers_mlp_config dm --intra_doc_masking --bos_id 37 --activation_checkpointing"
    flags = "--swa_window_size 99" if dynamic else flags
    compiled = go("compiled", f"{flags} --val_every 0 --compile --compile_dynamic {dynamic}")
    assert curve(compiled) == pytest.approx(curve(go("plain", flags)), abs=1e-5)
    assert graphs and any(graphs) == dynamic


def test_rows_report_the_window_the_geo_loss_and_the_experts_load(go):
    run = go(
        "run", "--layers_config ww --layers_mlp_config dm --geo_loss_coeff 1 --slw_warmup_iters 0.5 --slw_increment 4"
    )
    assert curve(run, "slw_window") == [8, 12, 12, 16, 16, 16, 16, 16]
    assert all(0.5 < x < 1.5 for x in curve(run, "geo_loss")) and all(0 <= x <= 1 for x in curve(run, "moe_entropy_1"))
    assert rows(run)[0]["loss"] == rows(go("plain", "--layers_config ww --layers_mlp_config dm"))[0]["loss"]


def test_inspection_has_unclipped_norms_and_no_step_twice(go):
    run = go("run", "--inspect_every 2 --grad_norm_clip 0.01 --save_every 3 --stop_at 5")
    shutil.rmtree(run / "checkpoints/step_00000005")
    found = read_rows(go("run", "--inspect_every 2 --grad_norm_clip 0.01 --save_every 3") / "inspect.jsonl")
    assert [row["step"] for row in found if row["param"] == "embedding"] == [2, 4, 6, 8]
    fourth, head = {row["param"]: row for row in found if row["step"] == 4}, weights(run, 3)["lm_head"]
    assert math.hypot(*(row["grad_norm"] for row in fourth.values())) == pytest.approx(rows(run)[3]["grad_norm"])
    measured = [fourth["lm_head"][f"param_{key}"] for key in ("norm", "min", "max", "avg")]
    assert measured == pytest.approx([x.item() for x in (head.norm(), head.min(), head.max(), head.mean())])


def test_inspection_gives_a_large_tensor_its_full_norm(tmp_path):
    model = torch.nn.Linear(1025, 4099, bias=False)
    model.weight.grad = torch.nn.init.constant_(model.weight, 0.1).detach() * 2
    dragon.inspect(model, SimpleNamespace(step=1, dir=tmp_path, world=World()), loss_scale=1.0)
    (row,), norm = read_rows(tmp_path / "inspect.jsonl"), 0.1 * math.sqrt(1025 * 4099)
    assert [row["param_norm"], row["grad_norm"]] == pytest.approx([norm, 2 * norm], rel=1e-5)


def test_a_diverged_step_is_neither_applied_nor_saved(go, tmp_path):
    with pytest.raises(Diverged):
        go("run", "--learning_rate 1e30 --save_every 1 --no_final_norm")
    assert all(x.isfinite().all() for x in weights(tmp_path / "run").values())


def test_the_run_folder_and_the_tracker_take_their_names_from_the_flags(go, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := SimpleNamespace(init=MagicMock(), Settings=dict))
    assert str(go("", "--log_dir all --run_name one --log_wandb")) == "all/one"
    assert str(go("", "--run_name two --log_wandb --wandb_project p --wandb_name n")) == "logs/two"
    assert str(go("", "--log_dir all")).startswith("all/dragon-20")
    named = [(call.kwargs["project"], call.kwargs["name"]) for call in wandb.init.call_args_list]
    assert named == [("dragon_v1.5", "one"), ("p", "n")]


def test_both_shard_types_give_the_same_run(go, tmp_path):
    ids = np.random.default_rng(0).integers(0, 50, 4000)
    (tmp_path / "llmc.bin").write_bytes(llmc_header("<u2", len(ids)) + ids.astype("<u2").tobytes())
    (tmp_path / "bare.bin").write_bytes(ids.astype("<u4").tobytes())
    flags = f"{SHORT} --steps 3 --layers_config w --vocab_size 50"
    llmc, bare = (
        train(f"{flags} --input_bin {x}.bin --dataset_type {kind}") for x, kind in (("llmc", "hf"), ("bare", "mg"))
    )
    assert curve(llmc) == curve(bare)
    with pytest.raises(UserError, match=r"--dataset_type hf means llm\.c shards"):
        train(f"{flags} --input_bin bare.bin --dataset_type hf")
    with pytest.raises(UserError, match="needs --bos_id"):
        train(f"{flags} --input_bin llmc.bin --intra_doc_masking")


def test_resume_from_continues_in_place_with_the_runs_own_flags(go, capsys):
    whole, run = go("whole", "--optim muon --moe"), go("run", "--optim muon --moe --stop_at 3")
    capsys.readouterr()
    assert train("--resume_from run --load_arg_from_config --precision fp32") == run.resolve()
    assert curve(run) == curve(whole)
    assert "no effect" not in capsys.readouterr().err


def test_a_branch_tries_another_warm_down_and_leaves_its_source_alone(go):
    trunk = go("trunk", "--save_every 4 --warmdown_iters 0")
    before = (trunk / "metrics.jsonl").read_bytes()
    branch = train(
        "--resume_from trunk/checkpoints/step_00000004 --load_arg_from_config --warmdown_iters 4 --out_dir branch "
        "--device cpu --precision fp32"
    )
    assert curve(branch) == curve(go("direct", "--warmdown_iters 4"))[4:] != curve(trunk)[4:]
    assert (trunk / "metrics.jsonl").read_bytes() == before
    with pytest.raises(UserError, match="--rope_theta is 10000"):
        go("odd", "--resume_from trunk --rope_theta 5")
    with pytest.raises(UserError, match="holds another run"):
        go("trunk", "--rope_theta 5")


@pytest.mark.parametrize("place", ["", "--out_dir branch"])
def test_a_fresh_optimizer_and_schedule_are_made_once(go, place):
    go("run"), go("twin")
    anew = "--load_arg_from_config --no_load_optim --no_load_sched --optim muon --steps 18"
    whole = train(f"--resume_from twin {anew}")
    assert [lr / flags_of(whole)["learning_rate"] for lr in curve(whole, "lr")[8:]] == [0.5, *[1] * 8, 0.5]
    train(f"--resume_from run {anew} {place} --stop_at 11")
    assert curve(train(f"--resume_from run {anew} {place}"))[-10:] == curve(whole)[8:]


def test_another_reset_acts_and_a_respelt_one_does_not(go):
    run, again = go("run"), "--load_arg_from_config --no_load_sched --no_load_optim"
    train(f"--resume_from run {again} --steps 18 --optim muon")
    train(f"--resume_from run {again} --steps 28 --optim normuon --stop_at 21")
    train(f"--resume_from ./run/ {again} --steps 28 --optim normuon")
    assert [lr / flags_of(run)["learning_rate"] for lr in curve(run, "lr")[8:]] == 2 * [0.5, *[1] * 8, 0.5]


def test_a_refused_resume_writes_nothing(go, tmp_path):
    run = go("run", "--stop_at 4")
    before = (run / "config.json").read_bytes()
    for wrong, reason in (
        ("--optim muon", "state of --optim adamw.*--no_load_optim"),
        ("--resume_from run --second_order_optim snoo", "--no_load_optim"),
        ("--resume_from run --optim muon --out_dir new", "--no_load_optim"),
        ("--resume_from run --no_load_sched --warmup_iters 6", "exceed the 4 steps"),
        ("--resume_from run --no_load_sched --steps 4", "no step left"),
        ("--start_from_dir run --mlp_expand 1 --out_dir new", "does not fit"),
    ):
        with pytest.raises(UserError, match=reason):
            go("run", wrong)
    assert (run / "config.json").read_bytes() == before and not (tmp_path / "new").exists()


def test_derived_rates_follow_a_retyped_rate_or_optimizer(go, capsys):
    def rates(flags):
        found = flags_of(train(f"--resume_from run --load_arg_from_config {flags}"))
        return [found[f"learning_rate{kind}"] for kind in ("", "_scalar", "_embed", "_head", "_expert")]

    go("run", "--learning_rate_embed 0.5 --stop_at 2")
    assert rates("--stop_at 3") == [8e-3, 8e-3, 0.5, 8e-3, 8e-3]
    assert rates("--optim splus --no_load_optim --out_dir branch --stop_at 4") == [0.2, 8e-3, 0.5, 8e-3, 0.2]
    assert rates("--learning_rate 1e-5 --stop_at 4") == [1e-5, 1e-5, 0.5, 1e-5, 1e-5]
    assert "--learning_rate_embed stays at 0.5" in capsys.readouterr().err


def test_load_optim_false_forgets_the_moments_but_not_the_weights(go):
    go("run", "--stop_at 4")
    kept, fresh = (curve(go(str(keep), f"--resume_from run --load_optim {keep}")) for keep in (True, False))
    assert kept[0] == fresh[0] and kept[1] != fresh[1]


def test_start_from_dir_keeps_the_weights_and_the_model_flags(go, text_file, tmp_path):
    source = go("source", "--layers_config g3 --moe --prores --patch_level_training")
    flags = f"--preset smoke --data {text_file} --sequence_length 16 --val_iterations 1 --log_every 1 --steps 4"
    flags += " --device cpu --precision fp32"
    flags += " --start_from_dir source --second_order_optim snoo --second_order_interval 2 --second_order_lr 0"
    run = train(f"{flags} --out_dir run --stop_at 1")
    assert curve(run, "val_loss") == curve(source, "val_loss")[-1:]
    assert (flags_of(run)["layers_config"], flags_of(run)["patch_level_training"]) == ("g3", False)
    for wrong, reason in (
        ("--out_dir other --mlp_expand 1 --no_moe", "does not fit"),
        ("--out_dir source", "another --out_dir"),
    ):
        with pytest.raises(UserError, match=reason):
            train(f"{flags} {wrong}")
    start = weights(source)
    shutil.rmtree(source)  # its own checkpoint wins
    assert [row["step"] for row in rows(train(f"{flags} --out_dir run"))] == [1, 2, 3, 4]
    assert torch.equal(weights(run)["lm_head"], start["lm_head"])  # at an outer rate of 0, SNOO goes back to its start


def test_start_from_dir_takes_an_export(go):
    source = go("source")
    (source / "export").mkdir()
    (source / "export/config.json").write_text("{}")
    save_file(model_of(source).state_dict(), source / "export/model.safetensors")
    assert curve(go("run", "--start_from_dir source/export"), "val_loss")[0] == curve(source, "val_loss")[-1]


def test_main_leaves_its_config_as_it_was(text_file):
    cfg = config(f"--preset smoke --data {text_file} --dry_run")
    assert dragon.main(cfg) is None
    assert cfg.n_heads is None
