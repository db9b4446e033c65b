"""tools/compare.py, on run folders whose figures are known."""

import csv
import json
import random
import statistics

import pytest
from scipy import stats

from common.console import UserError
from support import launch
from tools import compare
from tools._noise import p_value


def make_run(path, final, steps_done=20, code="a", tokenizer="t", **flags):
    path.mkdir(parents=True)
    flags = dict(seed=0, steps=20, width=8, out_dir=str(path)) | flags
    record = dict(format=1, script="train.py", flags=flags, typed=list(flags), source={"train.py": code})
    (path / "config.json").write_text(json.dumps(record | {"identity": {"tokenizer (hash)": tokenizer}}))
    rows = []
    for step in range(0, steps_done + 1, 10):
        loss = final + (20 - step) / 10
        rows += [dict(step=step, loss=loss, tokens=100 * step, train_time_s=step / 2)] * (step > 0)
        rows.append(dict(step=step, val_loss=loss, val_bpb=10 - final, train_time_s=step / 2))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 3')


def table(folder):
    with (folder / "compare.csv").open(encoding="utf-8", newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


@pytest.fixture
def compared(tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "draw", lambda *_: None)

    def run(**flags):
        compare.main(compare.Config(runs=[str(tmp_path)], out_dir=str(tmp_path), **flags))
        return table(tmp_path)

    return run


def test_the_table_has_what_differs_the_seeds_spread_and_a_verdict(tmp_path):
    finals = {"_$x^$": [2.0, 2.1, 2.2], "=close": [2.05, 2.1, 2.25], "far": [3.0, 3.1, 3.3]}
    for i, (idea, figures) in enumerate(finals.items()):
        for seed, final in enumerate(figures):
            make_run(tmp_path / f"мої runs/{i}-{seed}", final, idea=idea, seed=seed, log_every=seed == 1)
    make_run(tmp_path / "blown", 0.0, steps_done=10, idea="wild", seed=3, log_every=False)
    (tmp_path / "blown/log.txt").write_text("step 10\ndiverged: step 11 has loss nan\n")
    said = launch("tools/compare.py", "мої runs", "--target", 3.05, "blown", "blown/", cwd=tmp_path).stdout
    rows = table(tmp_path)
    best, close, far = (rows[f"мої runs/{i}-0"] for i in range(3))
    assert list(best)[:5] == ["run", "seed", "idea", "log_every", "status"] and len(rows) == 10
    assert [row["verdict"] for row in (best, close, far)] == ["best", "within the seeds' noise", "worse"]
    assert (far["seeds"], rows["blown"]["status"], close["idea"]) == ("3", "diverged", "'=close")
    wanted = statistics.mean(finals["far"]), statistics.stdev(finals["far"]), 2000, 3.0
    assert [float(far[key]) for key in ("mean", "std", "tokens", "val_loss")] == pytest.approx(wanted)
    assert [rows[f"мої runs/{run}"]["time_to_target_s"] for run in ("0-0", "0-1", "2-1")] == ["5.0", "10.0", ""]
    assert "idea==close" in said and "within the seeds' noise" in said and "width" not in said
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_an_edited_script_is_a_difference_and_one_seed_proves_nothing(tmp_path, compared):
    make_run(tmp_path / "old", 2.0), make_run(tmp_path / "new", 1.0, code="b"), make_run(tmp_path / "rerun", 2.0)
    rows = compared()
    assert rows["old"]["code"] != rows["new"]["code"]
    assert (rows["new"]["verdict"], rows["old"]["verdict"], rows["old"]["seeds"]) == ("best", "noise unknown", "1")


def test_runs_with_other_tokenizers_are_judged_in_bits_per_byte(tmp_path, compared, capsys):
    make_run(tmp_path / "bytes", 2.0, vocab=256), make_run(tmp_path / "words", 5.0, tokenizer="u", vocab=9999)
    assert compared()["words"]["verdict"] == "best"
    assert compared(metric="val_loss")["bytes"]["verdict"] == "best" and "same unit" in capsys.readouterr().err
    with pytest.raises(UserError, match="--metric can be loss, val_bpb, val_loss"):
        compared(metric="accuracy")


@pytest.mark.parametrize(("first", "second"), [([], []), (["a.txt"], []), (["a.txt"], ["a.txt"])])
def test_other_tokenizers_hold_out_other_text_unless_it_is_named(tmp_path, compared, capsys, first, second):
    make_run(tmp_path / "a", 2.0, val_data=first), make_run(tmp_path / "b", 5.0, tokenizer="u", val_data=second)
    compared()
    assert ("the text that each held out" in capsys.readouterr().err) == (not second)


def test_a_folder_without_runs_is_refused(compared):
    with pytest.raises(UserError, match="holds no run"):
        compared()


def test_p_values_equal_scipys():
    draw = random.Random(0)
    for _ in range(60):
        a, b = (
            [draw.gauss(mean, std) for _ in range(draw.randint(2, 9))] for mean, std in [(0, 1), (draw.random() * 3, 2)]
        )
        assert p_value(a, b) == pytest.approx(stats.ttest_ind(a, b, equal_var=False).pvalue, rel=1e-3)
        assert p_value(a[:1], b) == pytest.approx(stats.ttest_ind(a[:1], b).pvalue, rel=1e-3)
    assert (p_value([1], [2]), p_value([1, 1], [1, 1]), p_value([1, 1], [2, 2])) == (None, 1, 0)


def test_the_rows_of_a_launch_that_has_not_saved_do_not_count_for_the_run_before_it(tmp_path, compared):
    for name, saved in (("half", 10), ("whole", 20)):
        make_run(tmp_path / name, 4.0, steps_done=40)
        (tmp_path / name / "log.txt").write_text("diverged: the loss at step 41 is nan\n")
        (tmp_path / name / ".unrecorded").write_text(str(saved))
    rows = compared()
    assert [rows[name]["status"] for name in ("half", "whole")] == ["unfinished", "done"]
    assert float(rows["whole"]["val_loss"]) == 4


def test_a_group_that_diverges_is_never_best_and_a_run_is_done_only_once_validated(tmp_path, compared):
    make_run(tmp_path / "calm", 2.0, lr=1), make_run(tmp_path / "lucky", 1.0, lr=2)
    for seed, name in enumerate(["blown", "killed"], 1):  # at the last step, before its validation
        make_run(tmp_path / name, 0.0, steps_done=10, lr=2, seed=seed)
        with (tmp_path / name / "metrics.jsonl").open("a") as file:
            file.write('\n{"step": 20, "loss": 0.5}\n')
    (tmp_path / "blown/log.txt").write_text("diverged: the validation loss after step 20 is nan\n")
    make_run(tmp_path / "early", 2.0, steps_done=10, lr=1, target_loss=3.5)
    rows = compared()
    assert [rows[name]["status"] for name in ("blown", "killed", "early")] == ["diverged", "unfinished", "done"]
    assert (rows["calm"]["verdict"], rows["lucky"]["verdict"], rows["lucky"]["seeds"]) == ("best", "1 diverged", "1")
