"""The benchmark's preset and its log, judged by MLCommons' own checker."""

import json
import subprocess
import sys

import pytest
from lora_support import random_examples, save_model, save_rows, train

import train_lora
from common.console import UserError
from common.files import lock
from common.flags import parse
from common.pretrained import Pretrained
from data import records as record_files
from support import curve, rows


def events(path):
    return [json.loads(line.removeprefix(":::MLLOG ")) for line in path.read_text().splitlines()]


def failed_rules(path, ruleset="5.1.0"):
    checker = [sys.executable, "-m", "mlperf_logging.compliance_checker", "--usage=training", f"--ruleset={ruleset}"]
    done = subprocess.run([*checker, path], capture_output=True, text=True, cwd=path.parent)
    failures = [line for line in (done.stdout + done.stderr).splitlines() if "Failed checks" in line]
    assert bool(failures) == bool(done.returncode), done.stdout + done.stderr
    return failures


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return save_rows(tmp_path_factory.mktemp("benchmark") / "rows", random_examples([16] * 45))


def test_a_small_runs_log_is_true_and_fails_only_on_the_target(two_ranks):
    log, run, said = two_ranks / "result_0.txt", two_ranks / "mlperf", (two_ranks / "stderr").read_text()
    assert "no result of the closed division, whose rules fix another --model, --val_every, --val_from\n" in said
    assert "training set (3,901 rows, not 40), validation set (173 rows, not 5)\n" in said
    for ruleset in ("5.1.0", "6.0.0"):
        (failure,) = failed_rules(log, ruleset)
        assert "eval_accuracy" in failure and "0.925" in failure
    logged = events(log)
    values = {event["key"]: event["value"] for event in logged}
    expected = dict(train_samples=40, eval_samples=5, global_batch_size=8, gradient_accumulation_steps=2, seed=42)
    assert values.items() >= (expected | dict(cache_clear=False, opt_learning_rate_training_steps=25)).items()

    def series(key):
        return [(event["metadata"]["samples_count"] / 8, event["value"]) for event in logged if event["key"] == key]

    assert series("eval_accuracy") == list(zip([20, 25], curve(run, "val_loss"), strict=True))
    assert series("train_loss") == [(10, curve(run)[9]), (20, curve(run)[19])]
    assert [event["metadata"]["lr"] for event in logged if event["key"] == "train_loss"] == curve(run, "lr")[10::10]
    assert [step for step, _ in series("block_start") + series("block_stop")] == [0, 20, 20, 25]
    assert logged[-1]["key"] == "run_stop" and logged[-1]["metadata"]["status"] == "aborted"
    assert rows(run)[0]["targets"] == 8 * 15


@pytest.mark.parametrize("division", ["closed", "open"])
def test_a_run_that_reaches_the_target_passes_every_rule(tmp_path, division):
    example = random_examples([5])[0]
    data, log = save_rows(tmp_path / "rows", [example] * 13), tmp_path / "result_0.txt"  # learnt by heart
    flags = dict(preset="mlperf", steps=200, lr=0.01, val_every=5, lora_rank=16, lora_dropout=0.0)
    model = save_model(tmp_path / "base", initializer_range=0.6)  # its head is steep enough for a low loss
    run = train(model, [data], tmp_path / "run", mllog=str(log), submission_division=division, **flags)
    assert not failed_rules(log) and events(log)[-1]["metadata"]["status"] == "success"
    assert curve(run, "val_loss")[-1] <= 0.925 and rows(run)[-1]["step"] < 200


def test_the_clock_starts_after_the_model_is_loaded_and_before_a_row_is_read(llama, tmp_path, monkeypatch):
    data, log, last_keys = save_rows(tmp_path / "rows", random_examples([9] * 9)), tmp_path / "log.txt", []
    for owner, name in ((train_lora, "load_model"), (record_files, "read")):
        real = getattr(owner, name)

        def spy(*arguments, real=real):
            last_keys.append(events(log)[-1]["key"])
            return real(*arguments)

        monkeypatch.setattr(owner, name, spy)
    for cache in ("cold", "warm"):
        log = tmp_path / f"{cache}.txt"
        train(llama, [data], tmp_path / cache, mllog=str(log), steps=1)
    assert last_keys == ["lora_alpha", "run_start", "run_start"] * 2


def test_a_validation_that_departs_from_the_rules_is_named(llama, packed, records, tmp_path, capsys):
    flags = dict(mllog=str(tmp_path / "log.txt"), steps=1, batch_size=8)
    train(llama, [packed], tmp_path / "cut", val_tokens=1, val_every=48, val_from=0, **flags)
    said = capsys.readouterr().err
    assert "--val_from\n" in said and "--val_every," not in said and "not 1), --val_tokens (enough" in said
    train(llama, [records], tmp_path / "split", **flags)
    assert "--val_data (not the end of the training data)" in capsys.readouterr().err


def test_a_wrong_out_dir_is_refused_before_the_model_is_loaded(llama, packed, tmp_path, monkeypatch):
    run = train(llama, [packed], tmp_path / "run", steps=1)
    (tmp_path / "other/export").mkdir(parents=True)
    monkeypatch.setattr(train_lora, "load_model", pytest.fail)

    def refused(out_dir, message, **flags):
        with pytest.raises(UserError, match=message):
            train(llama, [packed], out_dir, mllog=str(tmp_path / "log.txt"), **flags)
        assert not (tmp_path / "log.txt").exists()

    refused(run, "holds another run: --seed was 42 and is 2", seed=2)
    refused(tmp_path / "other", "it is not a run")
    refused(run / "log.txt/below", "choose another --out_dir")
    with lock(run / ".lock", wait=False):
        refused(run, "in use by another process")


def test_a_dry_run_of_llama_2_70b_checks_text_if_it_has_the_files(llama, records, packed, monkeypatch, capsys):
    def dry_run(data):
        train_lora.main(train_lora.Config(model=train_lora.LLAMA2_70B, data=data, device="cpu", dry_run=True))
        return "".join(capsys.readouterr())

    def gated(_):
        raise UserError("it is gated")

    monkeypatch.setattr(train_lora, "Pretrained", gated)
    said = dry_run([records])
    assert "it is gated" in said and "is not checked" in said and "68,976,648,192 frozen" in said
    assert "training on 40 examples" in dry_run([packed])
    monkeypatch.setattr(train_lora, "Pretrained", lambda _: Pretrained(llama))
    assert "an example, with its targets" in dry_run([records])


def test_a_resumed_run_gets_a_log_of_its_own(llama, packed, tmp_path, capsys):
    log = tmp_path / "run/result.txt"
    train(llama, [packed], tmp_path / "run", mllog=str(log), stop_at=3)
    first = log.read_bytes()
    train(llama, [packed], tmp_path / "run", mllog=str(log))
    assert log.read_bytes() == first and "no valid MLPerf timing" in capsys.readouterr().err
    starts = [event for event in events(log.with_stem("result.1")) if event["key"] == "block_start"]
    assert starts[0]["metadata"]["samples_count"] == 12


def test_a_missing_logger_is_named(llama, packed, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlperf_logging.mllog.mllog", None)
    with pytest.raises(UserError, match="pip install mlperf-logging"):
        train(llama, [packed], tmp_path, mllog=str(tmp_path / "log.txt"))


def test_the_dry_run_counts_llama_2_70b_with_no_account(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("socket.socket", pytest.fail)
    monkeypatch.setattr(train_lora, "Pretrained", pytest.fail)
    train_lora.main(parse(train_lora.Config, argv=["--preset=mlperf", "--dry_run"]))
    said = capsys.readouterr().out
    assert "68,976,648,192 frozen parameters and 44,564,480 in adapters" in said
    line = next(line for line in said.splitlines() if "on 8 ranks" in line)
    assert "weights 17.24" in line and "block inputs 10.74" in line and not list(tmp_path.iterdir())
