import json
import os
import shutil
import signal
import sys
from dataclasses import dataclass

import pytest

from common.console import Diverged, Interrupted, UserError
from common.files import replacing
from common.flags import RunFlags
from common.run import Run
from common.world import World
from support import ROOT, curve, launch, rows, until


@dataclass(kw_only=True)
class Config(RunFlags):
    rate: float = 1.0
    url: str = ""


class Counter:
    total = 0.0

    def snapshot(self):
        text = str(self.total)
        return lambda folder: [folder / "total"] if (folder / "total").write_text(text) else []

    def restore(self, folder):
        self.total = float((folder / "total").read_text())


def train(folder, during=lambda step: None, identity=None, script=__file__, **flags):
    config = Config(**dict(out_dir=str(folder), steps=6, log_every=1, val_every=0, save_every=2) | flags)
    with Run(config, World(), script, identity or {"--width": 4}) as run:
        run.resume(state := Counter())
        if run.validation_due():
            run.log_validation(val_loss=state.total)
        for step in run.steps():
            with run.clock():
                state.total += config.rate
                during(step)
            run.log(tokens=10, loss=state.total, lr=config.rate, grad_norm=float("nan"))
            if run.validation_due():
                run.log_validation(val_loss=state.total)
    return run


def crash_at(last):
    return lambda step: 1 / (step - last)


def test_the_folder_has_what_is_promised(tmp_path):
    train(tmp_path, log_every=4, val_every=5)
    assert [row["step"] for row in rows(tmp_path)] == [4, 6] and curve(tmp_path, "tokens") == [40, 60]
    assert [row["step"] for row in rows(tmp_path, "val_loss")] == [0, 5, 6]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG") and (tmp_path / "source/common/run.py").exists()
    assert {"format", "flags", "command", "versions", "git_commit"} <= set(
        json.loads((tmp_path / "config.json").read_text())
    )
    assert (tmp_path / "log.txt").read_text().splitlines()[-1].startswith("done: step 6/6")


def test_after_a_crash_no_step_appears_twice(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, crash_at(6), val_every=5)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    train(tmp_path, val_every=5)
    train(tmp_path, val_every=5)  # finished: nothing is added
    assert curve(tmp_path) == [1, 2, 3, 4, 5, 6] and curve(tmp_path, "val_loss") == [0, 5, 6]
    assert curve(tmp_path, "train_time_s") == sorted(curve(tmp_path, "train_time_s"))


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_at_the_end_of_the_step(tmp_path, signum):
    before = signal.getsignal(signum)
    with pytest.raises(Interrupted) as stop:
        train(tmp_path, lambda step: step == 3 and os.kill(os.getpid(), signum))
    assert stop.value.status == 128 + signum and (tmp_path / "checkpoints/step_00000003").is_dir()
    assert signal.getsignal(signum) == before
    assert (tmp_path / "log.txt").read_text().splitlines()[-1].startswith("interrupted")


@pytest.mark.parametrize("handler, status", [("default_int_handler", 130), ("SIG_IGN", 0)])
def test_a_ctrl_c_that_python_drops_at_the_start_still_stops_the_run(tmp_path, handler, status):
    (script := tmp_path / "dropped.py").write_text(f"""
import signal
from common.console import launch
from test_run import train

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def main():
    Finalized()
    train("run")

signal.signal(signal.SIGINT, signal.{handler})
launch(main)
""")
    path = os.pathsep.join(str(ROOT / folder) for folder in ("", "tests", "tests/plumbing"))
    launch(script, status=status, cwd=tmp_path, env={"PYTHONPATH": path})
    assert len(rows(tmp_path / "run")) == (0 if status else 6)


def test_another_identity_is_refused_and_nothing_changes(tmp_path):
    train(tmp_path, stop_at=2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match="--width was 4 and is 5"):
        train(tmp_path, identity={"--width": 5})
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_other_flags_and_edited_code_warn_and_are_recorded(tmp_path, capsys):
    script, run = tmp_path / "idea.py", tmp_path / "run"
    script.write_text("one")
    train(run, script=script, stop_at=2)
    script.write_text("two")
    train(run, script=script, rate=2.0, steps=3)
    warnings = capsys.readouterr().err
    assert "--rate was 1.0 and is 2.0" in warnings and "edited code: idea.py" in warnings and "stop_at" not in warnings
    (resume,) = json.loads((run / "config.json").read_text())["resumes"]
    assert resume["changed"]["steps"] == [6, 3] and curve(run) == [1, 2, 4]
    assert [(run / name / "idea.py").read_text() for name in ("source.0", "source")] == ["one", "two"]


@pytest.mark.parametrize("error", [UserError("does not fit"), ZeroDivisionError(), KeyboardInterrupt()])
@pytest.mark.parametrize(("name", "code"), [("idea.py", "one"), ("idea.py", "two"), ("renamed.py", "two")])
def test_a_launch_that_cannot_load_the_run_leaves_it_as_it_was(tmp_path, monkeypatch, error, name, code):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in run.rglob("*") if path.name != "log.txt"}

    def fail(*_):
        assert contents() == before  # so a kill would leave it so too
        raise error

    (script := tmp_path / "idea.py").write_text("one")
    train(run := tmp_path / "run", script=script, stop_at=2)
    before = contents()
    (tmp_path / name).write_text(code)
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(Counter, "restore", fail)
        train(run, script=tmp_path / name, rate=2.0)
    assert contents() == before
    with pytest.raises(ZeroDivisionError):  # once it has saved, its steps and its record stand
        train(run, crash_at(5), script=tmp_path / name, rate=2.0)
    assert (run / "source" / name).read_text() == code
    assert json.loads((run / "config.json").read_text())["flags"]["rate"] == 2


def record_of(run):
    files = [run / "config.json", *run.glob("source*/**/*"), *run.glob(".source*"), *run.glob(".*.tmp")]
    return {path: path.is_file() and path.read_bytes() for path in files}


@pytest.mark.parametrize("change", [dict(code="two"), dict(code="one", rate=2.0)])
def test_other_code_or_flags_are_recorded_only_with_a_checkpoint_of_their_own(tmp_path, capsys, change):
    (script := tmp_path / "idea.py").write_text("one")
    train(run := tmp_path / "run", script=script, steps=2)
    before, flags = record_of(run), dict(change, script=script)
    script.write_text(flags.pop("code"))
    train(run, steps=2, **flags)  # nothing to train
    assert record_of(run) == before and "this launch is not recorded" in capsys.readouterr().out
    with pytest.raises(ZeroDivisionError):
        train(run, crash_at(4), **flags)
    assert record_of(run) == before and (run / ".unrecorded").read_text() == "2"
    train(run, **flags)
    assert not (run / ".unrecorded").exists()
    (resume,) = (record := json.loads((run / "config.json").read_text()))["resumes"]
    assert resume["step"] == 2 and record["flags"]["rate"] == change.get("rate", 1)
    assert (run / "source/idea.py").read_text() == change["code"]


def test_a_save_that_fails_records_nothing(tmp_path, monkeypatch):
    train(tmp_path, steps=2)
    before = record_of(tmp_path)
    monkeypatch.setattr(Counter, "snapshot", lambda self: lambda folder: [folder / "never written"])
    with pytest.raises(UserError, match="earlier checkpoints are whole"):
        train(tmp_path, rate=2.0)
    assert record_of(tmp_path) == before


def test_a_record_whose_checkpoints_are_lost_gives_way_to_the_first_command(tmp_path):
    (script := tmp_path / "idea.py").write_text("one")
    train(run := tmp_path / "run", script=script, steps=2)
    script.write_text("two")
    train(run, script=script, steps=4)
    (run / "checkpoints/step_00000004/total").write_text("damaged")
    script.write_text("one")
    train(run, script=script, steps=2)
    script.write_text("three")  # and then it stays, as any checkpoint's own record does
    train(run, script=script, steps=2)
    assert (run / "source/idea.py").read_text() == "one"
    assert json.loads((run / "config.json").read_text())["flags"]["steps"] == 2


def test_an_export_is_replaced_only_with_weights_of_the_present_script(tmp_path, capsys):
    (script := tmp_path / "idea.py").write_text("one")
    run = tmp_path / "run"
    first = train(run, script=script, steps=2)
    assert first.may_export(2, run)
    first.note_export(2)
    script.write_text("two")
    assert not train(run, script=script, steps=2).may_export(2, run)
    train(run, script=script, steps=4)
    last = train(run, script=script)
    assert [last.may_export(step, run) for step in (2, 4, 6)] == [False, True, True]
    last.note_export(1)  # a stale export is worse than one under newer code
    assert last.may_export(2, run) and "yet it is exported" in capsys.readouterr().err


def test_a_fault_in_a_scripts_own_record_costs_no_checkpoint(tmp_path, capsys):
    train(tmp_path, steps=2)
    with Run(Config(out_dir=str(tmp_path), steps=3), World(), __file__, {"--width": 4}) as run:
        run.with_record(lambda: 1 / 0)
        run.resume(Counter())
        list(run.steps())
    assert (tmp_path / "checkpoints/step_00000003").is_dir() and "division by zero" in capsys.readouterr().err


def test_each_file_is_recorded_as_python_read_it(tmp_path):
    code = f"""
from common import console, flags, run, world
class Config(flags.RunFlags): ...
config = flags.parse(Config)
open(__file__, "w").write("the next idea")
open({str(tmp_path / "common/schedules.py")!r}, "w").write("# imported")
from common import schedules
def main():
    open(schedules.__file__, "w").write("# edited while tokenizing")
    with run.Run(config, world.World(), __file__, {{}}): ...
console.launch(main)
"""
    shutil.copytree(ROOT / "common", tmp_path / "common", ignore=shutil.ignore_patterns("__pycache__"))
    (script := tmp_path / "idea.py").write_text(code)
    launch(script, "--out_dir", tmp_path / "run", "--steps", 1)
    assert (tmp_path / "run/source/idea.py").read_text() == code
    assert (tmp_path / "run/source/common/schedules.py").read_text() == "# imported"


@pytest.mark.parametrize("full_at", ["shutil.copystat", "common.folder.replacing"])
def test_a_record_that_cannot_be_written_stays_whole_and_costs_no_checkpoint(tmp_path, monkeypatch, capsys, full_at):
    def full(path, *_, **options):
        if full_at == "common.folder.replacing" and path.name == "config.json":
            return replacing(path, **options)
        raise OSError(28, "No space left on device")

    def make_room(step):
        if step == 5:
            until((run / "checkpoints/step_00000004").is_dir, patience_s=30)
            assert record_of(run) == before and "not recorded yet" in capsys.readouterr().err
            monkeypatch.undo()

    (script := tmp_path / "idea.py").write_text("one")
    train(run := tmp_path / "run", script=script, stop_at=2)
    before = record_of(run)
    script.write_text("two")
    monkeypatch.setattr(full_at, full)
    train(run, make_room, script=script)
    assert (run / "checkpoints/step_00000004").is_dir()
    assert [(run / name / "idea.py").read_text() for name in ("source.0", "source")] == ["one", "two"]


def test_a_resume_keeps_what_a_user_put_in_the_runs_code(tmp_path):
    train(tmp_path, stop_at=2)
    (tmp_path / "source/common/schedules.py").write_text("my fix")
    (tmp_path / "source.0/common").mkdir(parents=True)
    (tmp_path / "source.0/common/schedules.py").write_text("my backup")
    train(tmp_path)
    found = [(tmp_path / name / "common/schedules.py").read_text() for name in ("source.0", "source.1", "source")]
    assert found == ["my backup", "my fix", (ROOT / "common/schedules.py").read_text()]


def test_the_code_is_recorded_as_it_was_at_the_launch(tmp_path):
    (script := tmp_path / "idea.py").write_text("one")
    train(folder := tmp_path / "run", script=script, stop_at=2)
    script.write_text("two")
    with Run(Config(out_dir=str(folder), steps=3), World(), script, {"--width": 4}) as run:
        script.write_text("edited while the model compiles")
        run.resume(Counter())
        list(run.steps())
    assert (folder / "source/idea.py").read_text() == "two"


def test_a_folder_in_use_is_refused(tmp_path):
    with pytest.raises(UserError, match="in use"):
        train(tmp_path, lambda step: train(tmp_path))


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
def test_a_foreign_folder_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=name):
        train(tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_runs_without_a_folder_never_share_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({train(None, out_dir=None, stop_at=1).dir for _ in range(3)}) == 3


def test_weights_with_no_finite_loss_are_not_saved(tmp_path):
    with pytest.raises(Diverged):
        train(tmp_path, rate=1e308, steps=2)
    assert not (tmp_path / "checkpoints").exists()


def test_no_secret_is_stored(tmp_path, monkeypatch):
    url = "https://me:hunter2@host/a.txt?sig=hunter2"
    monkeypatch.setattr(sys, "argv", ["script", "--url", url])
    train(tmp_path / "$x^{$ 日本", url=url)  # a title that is neither mathtext nor in the font
    stored = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".py"]
    assert stored and not any(b"hunter2" in path.read_bytes() for path in stored)


def test_tensorboard_has_each_step_once_after_a_crash(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(ZeroDivisionError):
        train(tmp_path, crash_at(6), tensorboard=True)
    train(tmp_path, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(step, step) for step in range(1, 7)]


def test_wandb_gets_the_rows_under_the_runs_id(tmp_path, capsys):
    run = train(tmp_path, wandb=True, rate=1234.5)
    (stored,) = tmp_path.glob(f"wandb/offline-run-*/run-{run.record['run_id']}.wandb")
    assert b"7407" in stored.read_bytes() and "--wandb failed" not in capsys.readouterr().err


def test_a_broken_tracker_never_stops_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr("tensorboardX.SummaryWriter.add_scalar", lambda *arguments: 1 / 0)
    train(tmp_path, wandb=True, tensorboard=True)
    assert capsys.readouterr().err.count("the run goes on without it") == 2 and len(curve(tmp_path)) == 6


def test_the_wait_for_watched_steps_counts_as_training_time(tmp_path, monkeypatch):
    now, world = [0.0], World()
    monkeypatch.setattr("common.run.time.perf_counter", lambda: now[0])
    monkeypatch.setattr(world, "synchronize", lambda: now.insert(0, now[0] + 100))
    with Run(Config(out_dir=str(tmp_path), steps=4, log_every=2), world, __file__, {}) as run:
        run.resume(None)
        for step in run.steps():
            with run.clock():
                run.watch(1.0, 1.0)
            run.log(10, loss=1.0)
            now[0] += 1000 if step % 2 == 0 else 1  # after a row the device is idle, and else it is at work
    assert curve(tmp_path, "train_time_s") == [101, 202]
