"""The coord check: what it records, and its verdict on sound and broken parametrisations."""

import json
from functools import partial

import pytest
import torch
from dragon_support import SHORT, train, weights
from torch import nn

import train_dragon as dragon
from common import coord_verdict
from common.console import UserError
from common.coord_check import CoordCheck, CoordCheckFlags
from common.metrics import read_rows
from common.world import World


@pytest.fixture
def sweep(tmp_path, text_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(coord_verdict, "_draw", lambda *args: None)

    def run(flags):
        for width in (64, 128, 256):
            experts = f"--moe_routed_intermediate_size {width} --moe_shared_intermediate_size {width}"
            size = f"--d_model {width} --expand_factor 1 --mlp_expand 2 --head_dim 16 --batch_size 4 {experts}"
            check = "--coord_check --coord_check_steps 1,2,4 --coord_check_sweep_dir sweep"
            train(f"--preset cpu --sequence_length 32 --data {text_file} --warmup_iters 0 {size} {check} {flags}")
        return json.loads((tmp_path / "sweep/coord_check.json").read_text())

    return run


@pytest.mark.parametrize("optim", ["adamw", "muon"])
@pytest.mark.parametrize("parametrisation", ["--use_uscaling", "--use_completed_p", ""])
def test_mup_passes_and_the_standard_parametrisation_fails(sweep, parametrisation, optim):
    verdict = sweep(f"--layers_config wg --layers_mlp_config dm --optim {optim} {parametrisation}")
    slopes = {kind: c["slope"] for kind, c in verdict["setups"][0]["classes"].items()}
    assert verdict["pass"] is bool(parametrisation), slopes
    hidden = 0 if parametrisation else 0.5 if optim == "muon" else 1
    expected = dict(embed=0, hidden=hidden, expert=hidden, head=0 if parametrisation else 1)
    assert {kind: slopes[kind] for kind in expected} == pytest.approx(expected, abs=0.2)


def test_a_stray_factor_of_the_width_in_one_rate_is_named(sweep, monkeypatch, capsys):
    def planted(model, sound=dragon.rules_of):
        rules, name = sound(model), "blocks.1.mlp.up.weight"
        return rules | {name: rules[name]._replace(rate=rules[name].rate * model.cfg.d_model / 256)}

    monkeypatch.setattr(dragon, "rules_of", planted)
    assert sweep("--layers_config ww --use_completed_p")["setups"][0]["far_off"] == ["blocks.1.mlp.up.weight"]
    assert "far off: blocks.1.mlp.up.weight" in capsys.readouterr().out


def test_rows_hold_the_norms_of_the_very_updates_of_a_run(tmp_path, text_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = f"{SHORT} --data {text_file} --layers_config w --moe --use_uscaling --weight_decay 0.01 --steps 20"
    flags += " --second_order_optim snoo --second_order_interval 3"
    run = train(f"{flags} --coord_check --coord_check_steps 3,1 --out_dir check")
    real = train(f"{flags} --stop_at 3 --save_every 1 --out_dir real")
    (path,) = (tmp_path / "runs/coord_check").glob("delta_w_*.jsonl")
    found = {(row["step"], row["param"]): row for row in read_rows(path)}
    assert {step for step, _ in found} == {-1, 1, 3}
    for name, scale in ("embedding", 1 / 4), ("lm_head", (16 / 384) ** 0.5 / 16), ("blocks.0.mlp.up", 1 / 4):
        delta, row = weights(real, 3)[name] - weights(real, 2)[name], found[3, name]
        spectral, fro = (torch.linalg.matrix_norm(delta, order).mean().item() for order in (2, "fro"))
        expected = spectral, fro, delta.square().mean().sqrt().item(), spectral * scale
        assert [row[f"delta_{key}"] for key in ("spectral", "fro", "rms", "scaled")] == pytest.approx(
            expected, rel=1e-4
        )
    first = found[-1, "embedding"]
    assert first["delta_spectral"] == pytest.approx(384**0.5 + 4, rel=0.05) and first["delta_fro"] == 0
    assert not (run / "checkpoints").exists() and not any("val_loss" in row for row in read_rows(run / "metrics.jsonl"))
    assert (path.parent / "coord_check.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((path.parent / "coord_check.json").read_text())["pass"] is False  # one width proves nothing
    with pytest.raises(UserError, match="holds another run"):
        train(f"{flags} --coord_check --out_dir real")


def record(folder, width, rate, label="mlp", **more):
    """A model that knows nothing of Dragon. Its one update is `rate` in every entry."""
    model, x = nn.Sequential(nn.Linear(width, width, bias=False)), torch.ones(width)
    nn.init.eye_(model[0].weight)
    flags = CoordCheckFlags(coord_check_sweep_dir=str(folder), coord_check_steps="1")
    run = dict(d_model=width, n_layers=1, parametrization="own", optim="sgd", model=label) | more
    check = CoordCheck(flags, World(), model, {"0.weight": ("hidden", 1.0)}, {"0": model[0]}, lambda: model(x), run)
    with check.update(1):
        model[0].weight.data += rate
    return json.loads((folder / "coord_check.json").read_text())


def test_set_ups_are_judged_apart_reruns_replace_and_torn_lines_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(coord_verdict, "_draw", lambda *args: None)
    record(tmp_path, 8, 1 / 8), record(tmp_path, 32, 5.0)
    (tmp_path / "delta_w_torn.jsonl").write_text('{"step": 1}\n{"step": 1, "d_mo')
    assert record(tmp_path, 32, 1 / 32)["pass"] is True
    record(tmp_path, 8, 1.0, "broken")
    verdict = record(tmp_path, 32, 1.0, "broken")
    broken, sound = sorted(verdict["setups"], key=lambda setup: setup["model"])
    assert (verdict["pass"], broken["pass"], sound["pass"]) == (False, False, True)
    assert [broken["classes"][kind]["slope"] for kind in ("hidden", "block change")] == pytest.approx([1, 1])


def test_runs_that_differ_in_more_than_the_width_are_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(coord_verdict, "_draw", lambda *args: None)
    record(tmp_path, 8, 1.0, lr=0.1), record(tmp_path, 16, 1.0, lr=0.1), record(tmp_path, 8, 1.0, "other", lr=0.3)
    assert capsys.readouterr().err == ""
    record(tmp_path, 32, 1.0, lr=0.2)
    assert "differ in lr (0.1, 0.2)" in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "slope"), [("--use_completed_p --base_depth 2", 0), ("", 1)])
def test_over_depths_completed_p_passes_and_the_standard_parametrisation_fails(
    tmp_path, text_file, monkeypatch, flags, slope
):
    monkeypatch.chdir(tmp_path)
    for depth in (2, 4, 8):
        check = "--coord_check --coord_check_steps 1,2,4 --coord_check_sweep_dir . --no_coord_check_verdict"
        size = f"--d_model 32 --head_dim 16 --batch_size 4 --sequence_length 32 --layers_config {'w' * depth}"
        train(f"--preset cpu --data {text_file} --warmup_iters 0 {size} {check} {flags}")
    assert not (tmp_path / "coord_check.json").exists()
    assert coord_verdict.report(tmp_path) is bool(flags)
    (setup,) = json.loads((tmp_path / "coord_check.json").read_text())["setups"]
    assert setup["depths"] == [2, 4, 8] and setup["classes"]["hidden"]["slope"] == pytest.approx(slope, abs=0.2)
    assert setup["classes"]["block change"]["pass"] is bool(flags)


def test_a_model_that_never_moves_does_not_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(coord_verdict, "_draw", lambda *args: None)
    record(tmp_path, 8, 0.0)
    verdict = record(tmp_path, 16, 0.0)
    assert verdict["pass"] is False and verdict["setups"][0]["unmoved"] == ["0.weight"]


def test_one_token_that_jumps_as_by_switching_experts_does_not_fail_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr(coord_verdict, "_draw", lambda *args: None)
    flags = CoordCheckFlags(coord_check_sweep_dir=str(tmp_path), coord_check_steps="1")
    for width, jump in (8, 0), (16, 100):
        model, x = nn.Linear(width, width, bias=False), torch.ones(5, width)
        run = dict(d_model=width, n_layers=1, parametrization="own", optim="sgd", model="mlp")
        check = CoordCheck(flags, World(), model, {"weight": ("hidden", 1.0)}, {"0": model}, partial(model, x), run)
        with check.update(1):
            model.weight.data += 1 / width
            x[2] += jump
    change = json.loads((tmp_path / "coord_check.json").read_text())["setups"][0]["classes"]["block change"]
    assert change["slope"] == pytest.approx(0, abs=1e-4)


def test_a_large_update_has_its_full_frobenius_norm(tmp_path):
    model, flags = nn.Linear(64, 100_003, bias=False), CoordCheckFlags(coord_check_sweep_dir=str(tmp_path), steps=10)
    nn.init.zeros_(model.weight)
    run = dict(d_model=64, n_layers=1, parametrization="standard", optim="adamw", model="linear")
    check = CoordCheck(flags, World(), model, {"weight": ("head", 1.0)}, {}, lambda: model(torch.ones(1, 64)), run)
    with check.update(1):
        nn.init.constant_(model.weight, 0.1)
    assert check.rows["delta_w"][-1]["delta_fro"] == pytest.approx(0.1 * (64 * 100_003) ** 0.5, rel=1e-5)
