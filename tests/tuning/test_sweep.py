"""tools/sweep.py: its grid, its share of the devices, restarts, and what it reports."""

import csv
import json
import random
import re
import shlex
import signal
import subprocess
import time

import pytest

from common.console import UserError
from support import ROOT, command, curve, launch, refusal
from tools import _grid as grid
from tools import _pool as pool
from tools import sweep

SWEEP, BOWL = "tools/sweep.py", ROOT / "tests/tuning/bowl.py"


def table(folder):
    with (folder / "sweep.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def launches(folder):
    return {path.parent.name: 1 + len(json.loads(path.read_text())["resumes"]) for path in folder.glob("*/config.json")}


def test_a_sweep_finds_each_widths_best_passes_over_divergence_and_grows(tmp_path):
    start = [BOWL, "--out_dir", tmp_path, "--jobs", 2, "--deterministic", "--seed", 0, "--grid", "d_model=1,4"]
    done = launch(SWEEP, *start, "lr=0.5..2x2")
    assert "d_model=4 is lowest at an end of the grid" in done.stdout
    assert done.stderr.count("--deterministic has no effect") == 1
    said = launch(SWEEP, *start, "lr=2^-3..2^1").stdout
    assert "4 run(s) to do" in said and set(launches(tmp_path).values()) == {1}
    assert re.search(r"^0\.25 +5\.0000 +1\.0000 \*$", said, re.MULTILINE)
    assert re.search(r"^1 +1\.0000 \* +5\.0000$", said, re.MULTILINE)
    assert re.search(r"^2 +2\.0000 +diverged$", said, re.MULTILINE)
    assert "moves by 2 grid point(s)" in said and "end of the grid" not in said
    rows = {(row["d_model"], row["lr"]): (row["status"], row["val_loss"]) for row in table(tmp_path)}
    assert len(rows) == 10 and rows["4", "2"] == ("diverged", "") and rows["1", "0.5"] == ("done", "2.0")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert '--steps was absent and is ["9"]' in refusal(SWEEP, *start, "lr=1", "--steps", 9)
    assert "--stop_at was absent" in refusal(SWEEP, *start, "lr=1", "--stop_at", 2)


def test_no_run_starts_once_the_script_has_been_edited(tmp_path):
    code = BOWL.read_text().replace("Path(__file__)", f"Path({str(BOWL)!r})")
    (script := tmp_path / "bowl.py").write_text(f"{code}\nopen(__file__, 'a').write('#')\n")
    words = script, "--out_dir", tmp_path / "sweep", "--jobs", 1, "--grid", "lr=1", "seed=1..3"
    assert "so 2 run(s) were not started" in refusal(SWEEP, *words)
    assert launches(tmp_path / "sweep") == {"lr=1,seed=1": 1}


def test_runs_go_side_by_side_and_an_interrupted_sweep_resumes_them(tmp_path):
    out, gate = tmp_path / "sweep", tmp_path / "gate"
    gate.mkdir()
    (script := tmp_path / "bowl.py").write_text(BOWL.read_text().replace("Path(__file__)", f"Path({str(BOWL)!r})"))
    words = [script, "--out_dir", out, "--jobs", 2, "--grid", "lr=1", "seed=1..3", "--gate", gate]
    with subprocess.Popen(command(SWEEP, *words), stdout=subprocess.DEVNULL) as process:
        while len(list(gate.iterdir())) < 2:
            assert process.poll() is None
            time.sleep(0.02)
        assert "in use by another sweep" in refusal(SWEEP, *words)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 143 and len(list(out.glob("*/checkpoints/step_00000002"))) == 2
    (gate / "open").touch()
    script.write_text(script.read_text() + "# edited\n")
    done = launch(SWEEP, *words)
    assert "1.0200 ± 0.0100" in done.stdout and "2 run(s) here were made or begun by earlier code" in done.stderr
    assert launches(out) == {"lr=1,seed=1": 2, "lr=1,seed=2": 2, "lr=1,seed=3": 1}
    assert curve(out / "lr=1,seed=1") == pytest.approx([4.01, 2.01, 4 / 3 + 0.01, 1.01])


def test_a_failed_run_is_named_and_odd_values_stay_text(tmp_path):
    notes = r'note="=1+1,$\frac{ ../ї $(x)"'
    done = launch(SWEEP, BOWL, "--out_dir", tmp_path / "s", "--grid", notes, "lr=-1,1", status=1)
    assert "failed, --lr must be above 0" in done.stdout and "1 run(s) failed" in done.stderr
    assert {row["note"] for row in table(tmp_path / "s")} == {r"'=1+1,$\frac{ ../ї $(x)"}
    (config,) = (tmp_path / "s").glob("*/config.json")
    assert json.loads(config.read_text())["flags"]["note"] == r"=1+1,$\frac{ ../ї $(x)"
    assert (tmp_path / "s/sweep.png").exists()


def test_a_mistyped_flag_ends_the_sweep_and_leaves_its_folder_usable(tmp_path):
    assert "did you mean --d_model" in refusal(SWEEP, BOWL, "--out_dir", tmp_path, "--grid", "d_modl=1..50")
    assert len(list((tmp_path / "logs").iterdir())) < 50
    assert sweep.open_record(tmp_path, BOWL, {}, ["d_model"])["runs"] == {}


def test_one_command_does_a_coord_check_of_the_gpt2_script_under_ddp(tmp_path, text_file):
    flags = "--preset smoke --n_layer 1 --coord_check --coord_check_steps 2,3 --ranks 2 --jobs 1 --grid n_embd=64,128"
    done = launch(SWEEP, "train_gpt2_muon", *flags.split(), "--data", text_file, "--out_dir", tmp_path, status=1)
    verdict = json.loads((tmp_path / "coord_check.json").read_text())
    slopes = {kind: c["slope"] for kind, c in verdict["setups"][0]["classes"].items()}
    # Muon's update has the same spectral norm at any width. Adam's rates go as 1 / sqrt(width), half of muP's rule.
    assert [slopes[kind] for kind in ("hidden", "embed", "head")] == pytest.approx([0, -0.5, 0.5], abs=0.25)
    assert verdict["pass"] is False and "verdict: FAIL" in done.stdout and (tmp_path / "coord_check.png").exists()
    assert json.loads((tmp_path / "n_embd=64/config.json").read_text())["ranks"] == 2
    assert not list(tmp_path.glob("*/checkpoints/step_*"))


def test_dry_run_prints_commands_that_a_shell_reads_back(tmp_path, capsys):
    words = [str(BOWL), "--note", "a b; c", "--grid", "lr+d-model=1:8,2", "--dry_run", "--", "--x", "1"]
    ours, theirs = sweep.split_words(
        [*words[:3], "--out-dir", str(tmp_path / "s"), *words[3:]], {"grid", "out_dir", "dry_run"}
    )
    sweep.main(sweep.flags.parse(sweep.Config, argv=ours), theirs)
    first, second = (shlex.split(line)[2:-1] for line in capsys.readouterr().out.splitlines())
    assert first == ["--note", "a b; c", "--x", "1", "--lr=1", "--d_model=8"] and second[-2:] == [
        "--lr=2",
        "--d_model=2",
    ]
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("listing", "values"),
    [
        ("1e-3..8e-3x2", ["0.001", "0.002", "0.004", "0.008"]),
        ("64..600x2", ["64", "128", "256", "512"]),
        ("2^-2..2^0,2^3", ["0.25", "0.5", "1", "8"]),
        ("1e-3,0.001,1.0,1,0101", ["0.001", "1", "0101"]),
        ("1..3, 2,", ["1", "2", "3"]),
        ('"1,2",../data', ["1,2", "../data"]),
    ],
)
def test_values_of_a_grid(listing, values):
    assert grid.parse_grid([f"x={listing}"])[0].values == values


@pytest.mark.parametrize(
    "words",
    ["lr", "lr=", "lr=,", "=1", "lr=1e-3..1e-2", "lr=0..1x2", "lr=1..2x1", "a=1 a=2", "a+b=1:2:3", "a=1..999 b=1..999"],
)
def test_a_bad_grid_is_refused(words):
    with pytest.raises(UserError, match="--grid"):
        grid.parse_grid(words.split())


def test_no_two_points_share_a_folder():
    draw = random.Random(0)
    values = {"".join(draw.choices("tT/._ ї", k=draw.choice([1, 2, 3, 300]))) for _ in range(500)}
    names = {grid.folder_name({"x": value}).lower() for value in values}
    assert len(names) == len(values) and all("/" not in name and len(name) < 200 for name in names)


def test_runs_get_cards_of_their_own(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nfor i in 0 1 2 3 4; do echo GPU $i: a card; done\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def cards(jobs, ranks, device="auto"):
        return [slot.get("CUDA_VISIBLE_DEVICES") for slot in pool.slots(jobs, ranks, 100, device)]

    assert cards(None, 2) == ["0,1", "2,3"] and cards(2, 1, "cpu") == [None, None]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,2")
    assert cards(None, 1) == ["4", "2"] and cards(3, 1) == ["4", "2", "4"]
    with pytest.raises(UserError, match="needs 4 GPUs"):
        cards(None, 4)


@pytest.mark.parametrize(
    ("script", "words", "cause"),
    [
        ("train_tpu_jax", "--output_dir mine", "gives each run its folder"),
        ("train_tpu_jax", "--max_steps 9", "--steps cannot be in the grid"),
        ("train_gpt2_muon", "--s3-bucket b", "would share one mirror"),
    ],
)
def test_flags_that_would_defeat_the_sweep_are_refused_under_any_name(script, words, cause):
    with pytest.raises(UserError, match=cause):
        sweep.main(sweep.Config(script=script, grid=["steps=1,2"], dry_run=True), words.split())


def test_checks_that_share_a_folder_are_all_kept_and_a_missing_width_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("common.coord_verdict._draw", lambda *_: None)

    def report(name, size, missing=()):
        runs = {str(width): {"point": {"d_model": str(width)}, "status": "done"} for width in (8, 16)}
        for width in (8, 16):
            row = dict(parametrization=name, optim="o", model="m", n_layers=1, d_model=width, step=1, param="w")
            row |= {"class": "hidden", "shape": [width, width], "delta_scaled": size(width), "delta_spectral": 1}
            (place := tmp_path / name / str(width) / "coord_check").mkdir(parents=True, exist_ok=True)
            (place / "delta_w_x.jsonl").write_text(json.dumps(row))
        sweep.report_coord_check(tmp_path / name, {"setup": {"--x": name}, "runs": runs}, tmp_path, missing)
        return json.loads((tmp_path / "coord_check.json").read_text())

    assert report("flat", lambda _: 1)["pass"] and not report("flat", lambda _: 1, ["d_model=32"])["pass"]
    assert [setup["pass"] for setup in report("steep", float)["setups"]].count(False) == 1
    assert len(report("flat", lambda _: 1)["setups"]) == 2
