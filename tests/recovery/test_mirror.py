"""--remote, on a folder of the disk. test_s3.py has what needs a server."""

import json
import random
import shutil
import threading

import pytest
from recovery_support import contents, train

from common import checkpoints, mirror
from common.console import UserError
from common.files import digest
from common.remote import Store, Unreachable
from common.run import Run
from support import curve, until

WHOLE = [float(step) for step in range(1, 11)]


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    """A short lease, and a source/ of one file."""
    monkeypatch.setattr(mirror, "HEARTBEAT_S", 0.02)
    monkeypatch.setattr("common.files.ROOT", tmp_path)


@pytest.fixture
def store(tmp_path):
    """The mirror of a run that stopped at step 6, on a machine that is gone."""
    train(tmp_path / "gone", tmp_path / "store", stop_at=6)
    return tmp_path / "store"


def sealed(store):
    return sorted(int(path.parent.name[5:]) for path in store.glob("checkpoints/*/mirror.json"))


def run_id(folder):
    return json.loads((folder / "config.json").read_text())["run_id"]


def failing(monkeypatch, when):
    """Make the store's calls fail for which `when(verb, name)` holds."""
    attempt = Store._attempt

    def flaky(self, verb, name, *rest):
        if when(verb, name):
            raise Unreachable(f"cannot {verb} {name}: the line is down")
        return attempt(self, verb, name, *rest)

    monkeypatch.setattr(Store, "_attempt", flaky)


def test_an_empty_disk_resumes_with_the_whole_record(store, tmp_path):
    run = train(new := tmp_path / "new", store)
    assert run.began == 6 and curve(new) == curve(store) == WHOLE and run_id(new) == run_id(tmp_path / "gone")
    assert (new / "tokenizer/vocabulary").read_text() == "abc" and "stopped: step 6" in (new / "log.txt").read_text()
    assert (store / "log.txt").read_text().splitlines()[-1].startswith("done: step 10/10")
    assert sealed(store) == [6, 8, 10] and not (store / ".lease").exists()
    assert checkpoints.find(store).name == "step_00000010"  # a copy of the mirror is a run folder


def test_an_old_disk_takes_the_later_step_of_the_mirror(store, tmp_path):
    train(tmp_path / "new", store, stop_at=8)
    assert train(tmp_path / "gone", store).began == 8 and curve(tmp_path / "gone") == WHOLE


def test_an_edit_of_the_runs_code_outlasts_the_mirrors_record(store, tmp_path, capsys):
    train(old := tmp_path / "gone", store, stop_at=8)
    (script,) = (old / "source").iterdir()
    original = script.read_text()
    script.write_text("my fix")
    shutil.rmtree(old / "checkpoints/step_00000008")
    assert train(old, store).began == 8 and "kept as edited.0/" in capsys.readouterr().err
    assert (old / "edited.0" / script.name).read_text() == "my fix" and script.read_text() == original


def test_a_damaged_local_checkpoint_is_fetched_again(store, tmp_path):
    (tmp_path / "gone/checkpoints/step_00000006/total").write_text("[0]")
    assert train(tmp_path / "gone", store).began == 6 and curve(tmp_path / "gone") == WHOLE


def test_kept_steps_and_other_peoples_files_stay_and_a_users_own_are_not_sent(tmp_path):
    store, run = tmp_path / "store", tmp_path / "run"
    for path in (store / "latest.pt", run / "notes.env"):
        path.parent.mkdir()
        path.write_text("mine")
    train(run, store, keep_last=1, keep_every=4)
    assert sealed(store) == [4, 8, 10] == sorted(int(path.name[5:]) for path in store.glob("checkpoints/*"))
    assert (store / "latest.pt").exists() and not (store / "notes.env").exists()


def test_the_steps_that_a_run_wants_kept_come_to_a_new_machine(tmp_path):
    store = tmp_path / "store"
    train(tmp_path / "gone", store, lambda run: run.notes.update(keep_steps=[2]), keep_last=1, stop_at=8)
    train(tmp_path / "new", store, keep_last=1)
    assert sealed(store) == [2, 10] == [step for step, _ in checkpoints.listed(tmp_path / "new/checkpoints")]


@pytest.mark.parametrize("name", ["total", "checkpoint.json", "mirror.json"])
@pytest.mark.parametrize("harm", ["flip", "truncate", "remove"])
def test_a_damaged_or_unfinished_upload_is_never_taken_and_is_replaced(store, tmp_path, capsys, name, harm):
    victim = store / "checkpoints/step_00000006" / name
    content = victim.read_bytes()
    victim.write_bytes(content.replace(b"6", b"7", 1) if harm == "flip" else content[:30])
    if harm == "remove":
        victim.unlink()
    assert train(tmp_path / "new", store).began == 4 and curve(tmp_path / "new") == WHOLE
    assert (name, harm) == ("mirror.json", "remove") or f"step_00000006: {name}" in capsys.readouterr().err
    assert sealed(store) == [6, 8, 10] and not checkpoints.damage(victim.parent)


def test_a_name_in_the_store_cannot_lead_out_of_the_folder(store, tmp_path):
    path = store / "checkpoints/step_00000006/mirror.json"
    seal = {"format": 1, "run_id": run_id(store), "step": 6, "files": {"../../log.txt": ""}}
    path.write_text(json.dumps(seal | {"sha256": digest(seal)}))
    assert train(tmp_path / "new", store).began == 4 and not (tmp_path / "log.txt").exists()


def test_wherever_the_line_is_cut_for_good_a_new_machine_goes_on_exactly(tmp_path, monkeypatch):
    left, began = [0], set()
    failing(monkeypatch, lambda *_: left.__setitem__(0, left[0] - 1) or left[0] < 0)
    for calls in [*random.Random(0).sample(range(8, 70), 16), 1000]:
        store, left[0] = tmp_path / f"store{calls}", calls

        def in_step(run):
            run.checkpoints.wait()
            until(lambda: run.step % 2 == 0 or run.step == 1 or run.step - 1 in run.mirror.steps or left[0] < 0)

        train(tmp_path / f"old{calls}", store, in_step, stop_at=8, keep_last=1, remote_wait=0)
        left[0], newest = 10**9, max(sealed(store), default=0)
        assert train(new := tmp_path / f"new{calls}", store).began == newest and curve(new) == WHOLE
        began.add(newest)
    assert len(began) > 2


def test_a_slow_line_never_holds_up_training_and_outlasts_the_pruning(tmp_path, monkeypatch):
    begun, go = threading.Event(), threading.Event()
    failing(monkeypatch, lambda verb, name: name.endswith("02/checkpoint.json") and (begun.set() or not go.wait()))

    def during(run):
        if run.step == 3:
            begun.wait()
        if run.step == 9:
            run.checkpoints.wait()
            assert not run.checkpoints.path(2).exists()
            run.mirror.keep_from = 2
            go.set()

    train(tmp_path / "run", tmp_path / "store", during, keep_last=1)
    assert not checkpoints.damage(tmp_path / "store/checkpoints/step_00000002") and 10 in sealed(tmp_path / "store")


def test_an_upload_goes_on_from_the_file_at_which_it_failed(tmp_path, monkeypatch):
    written = []

    def second_file_fails_once(verb, name):
        written.extend([name.rpartition("/")[2]] * (verb == "write" and name.startswith("checkpoints")))
        return written == ["checkpoint.json", "total"] and name.endswith("total")

    failing(monkeypatch, second_file_fails_once)
    train(tmp_path / "run", tmp_path / "store", steps=1)
    assert written == ["checkpoint.json", "total", "total", "mirror.json"] and sealed(tmp_path / "store") == [1]


def test_restarts_that_could_not_resume_are_warned_of(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    train(None, tmp_path / "store", out_dir=None, stop_at=2)
    assert train(None, tmp_path / "store", out_dir=None).began == 2 and not capsys.readouterr().err
    train(None, None, out_dir=None)
    assert "--max-restarts" in capsys.readouterr().err


@pytest.mark.parametrize("verb", ["read", "list", "write", "download"])
def test_a_store_out_of_reach_never_starts_a_run_afresh(store, tmp_path, monkeypatch, verb):
    before = contents(store)
    failing(monkeypatch, lambda asked, name: asked == verb or (verb == "download" and name.endswith("total")))
    with pytest.raises(UserError, match="nothing is started afresh"):
        train(tmp_path / "new", store)
    assert before.items() <= contents(store).items() and not (tmp_path / "new/config.json").exists()


def test_an_old_disk_that_starts_in_an_outage_leaves_later_work_alone(store, tmp_path, monkeypatch, capsys):
    train(tmp_path / "new", store, steps=20, stop_at=14)
    down, before = [True], contents(store)
    failing(monkeypatch, lambda *_: down)
    assert train(tmp_path / "gone", store, lambda run: down.clear()).began == 6
    assert contents(store).items() >= before.items() and not capsys.readouterr().out.count("caught up")
    assert "is at the later step 14" in (tmp_path / "gone/log.txt").read_text()
    down.append(True)
    train(tmp_path / "gone", store, lambda run: down.clear(), steps=16, save_every=8, rate=2.0)
    assert sealed(store) == [8, 10, 16] and curve(store) == curve(tmp_path / "gone")  # none of the other's 12 and 14


@pytest.mark.parametrize("last", [14, 16])
def test_the_store_always_has_a_checkpoint_while_later_work_is_replaced(store, tmp_path, monkeypatch, last):
    train(tmp_path / "new", store, steps=20, stop_at=14)
    down, seen = [True], []
    failing(monkeypatch, lambda *_: seen.append(sealed(store)) or down)
    train(tmp_path / "gone", store, lambda run: run.step == last and down.clear(), steps=last, keep_last=1)
    assert all(seen) and sealed(store)[-1] == last and len(curve(store)) == last


def test_a_mirror_with_no_sound_checkpoint_is_not_started_over(store, tmp_path):
    for path in store.glob("checkpoints/*/total"):
        path.write_text("[0]")
    before = contents(store)
    with pytest.raises(UserError, match="is sound; nothing was changed"):
        train(tmp_path / "new", store)
    assert contents(store) == before


def test_a_keep_file_that_is_added_later_reaches_the_mirror(store, tmp_path):
    (tmp_path / "gone/checkpoints/step_00000002/KEEP").touch()
    train(tmp_path / "gone", store, stop_at=6)
    train(tmp_path / "new", store, keep_last=1)
    assert sealed(store) == [2, 10]


def test_a_store_that_never_answers_holds_up_neither_the_start_nor_the_end(store, tmp_path, monkeypatch, capsys):
    over = threading.Event()
    monkeypatch.setattr("common.remote.STALL_S", 0.05)
    monkeypatch.setattr(Store, "_connect", lambda self: over.wait())
    assert train(tmp_path / "gone", store, remote_wait=0).began == 6 and "no answer" in capsys.readouterr().err
    over.set()


def test_another_runs_mirror_is_refused_and_left_alone(store, tmp_path):
    train(tmp_path / "other", None, stop_at=2)
    before = contents(store)
    with pytest.raises(UserError, match=r"--width was 4 and is 5.*--remote"):
        train(tmp_path / "wider", store, width=5)
    with pytest.raises(UserError, match="mirrors another run"):
        train(tmp_path / "other", store)
    assert contents(store) == before


def test_nor_is_it_touched_when_it_comes_into_reach_later(store, tmp_path, monkeypatch, capsys):
    train(tmp_path / "other", None, stop_at=2)
    down, before = [True], contents(store)
    failing(monkeypatch, lambda *_: down)
    train(tmp_path / "other", store, lambda run: down.clear())
    assert contents(store) == before and "mirrors another run" in capsys.readouterr().err
    assert curve(tmp_path / "other") == WHOLE


def test_a_checkpoint_that_another_run_left_is_not_taken(store, tmp_path):
    train(tmp_path / "other", tmp_path / "theirs", rate=3.0)
    shutil.copytree(tmp_path / "theirs/checkpoints/step_00000008", store / "checkpoints/step_00000008")
    assert train(tmp_path / "new", store).began == 6 and curve(tmp_path / "new") == WHOLE


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
def test_another_programs_folder_is_refused(tmp_path, name):
    (store := tmp_path / "store").mkdir()
    (store / name).write_text('{"format": 1}')
    with pytest.raises(UserError, match=name):
        train(tmp_path / "run", store)
    assert [path.name for path in store.iterdir()] == [name]


def test_a_plain_run_folder_is_not_taken_for_a_mirror_without_checkpoints(tmp_path):
    train(plain := tmp_path / "plain", None, stop_at=4)
    before = contents(plain)
    with pytest.raises(UserError, match="resume it as --out_dir"):
        train(tmp_path / "new", plain)
    assert contents(plain) == before
    train(tmp_path / "first", store := tmp_path / "store", stop_at=2)
    assert not (store / mirror.MARK).exists()
    (store / mirror.MARK).touch()
    (store / "checkpoints/step_00000002/mirror.json").unlink()  # as a first upload that was cut short leaves it
    assert train(tmp_path / "new", store).began == 0 and sealed(store) == [6, 8, 10]


@pytest.mark.parametrize("inside", ["", "checkpoints"])
def test_the_run_folder_is_not_its_own_mirror(tmp_path, inside):
    with pytest.raises(UserError, match="inside the run folder"):
        train(tmp_path, tmp_path / inside)


def test_a_live_mirror_is_refused(tmp_path, monkeypatch):
    store = tmp_path / "store"

    def second_machine(run):
        if run.step == 3:
            with monkeypatch.context() as patch, pytest.raises(UserError, match="in use by another run"):
                patch.setattr(mirror, "MISSED_BEATS", 5000)
                train(tmp_path / "second", store)

    train(tmp_path / "first", store, second_machine)
    assert curve(store) == WHOLE


def test_a_frozen_holder_is_taken_over_and_writes_no_more(tmp_path, capsys):
    store, after = tmp_path / "store", {}

    def freeze(run):
        if run.step == 3:
            until(lambda: run.mirror.steps)
            run.mirror._leaving.set()
            run.mirror._heart.join()
            train(tmp_path / "second", store, rate=2.0, steps=4)
            (store / ".lease").write_text("a third")
            after.update(contents(store))

    train(tmp_path / "first", store, freeze)
    assert contents(store) == after and "taken over" in capsys.readouterr().err and curve(tmp_path / "first") == WHOLE


def test_a_late_heartbeat_of_this_disks_last_launch_is_no_takeover(tmp_path, capsys):
    store, beats = tmp_path / "store", []

    def land_late(run):
        if run.step == 5:
            run.mirror._leaving.set()  # or the next beat might hide it
            run.mirror._heart.join()
            run.mirror.store.write(".lease", beats[0])

    train(tmp_path / "run", store, lambda run: beats.append((store / ".lease").read_bytes()), stop_at=4)
    (store / ".lease").write_bytes(beats[0])  # as after an outage
    train(tmp_path / "run", store, land_late)
    assert "taken over" not in capsys.readouterr().err and sealed(store)[-1] == 10


@pytest.mark.parametrize("lost", [["config.json"], ["config.json", ".lease", "tokenizer/vocabulary"]])
def test_a_store_that_loses_files_is_filled_again(tmp_path, lost):
    store = tmp_path / "store"

    def wipe(run):
        if run.step == 5:
            until(lambda: 4 in run.mirror.steps)
            for name in lost:
                (store / name).unlink()

    train(tmp_path / "run", store, wipe)
    assert train(tmp_path / "new", store).began == 10 and (tmp_path / "new/tokenizer/vocabulary").exists()


@pytest.mark.parametrize("disk", ["gone", "new"])
def test_an_earlier_step_can_be_chosen_and_later_ones_are_set_aside(store, tmp_path, disk):
    class Careful(Run):
        def choose_step(self, steps, fetch):
            assert steps == [2, 4, 6] and fetch(6) and fetch(2) and not fetch(3)
            return 2

    assert train(run := tmp_path / disk, store, kind=Careful, stop_at=3).began == 2
    assert sealed(store) == [2, 3] and (run / "checkpoints/step_00000006.ahead/total").exists()
    assert train(run, store).began == 3 and curve(run) == curve(store) == WHOLE
    assert not list(run.glob("checkpoints/*.ahead"))


@pytest.mark.parametrize(
    "url", ["s3://KEY:hunter2@b/run", "s3://KEY:hun/ter2@b/run", "az://b/run?sig=hunter2", "zip::ftp://a:hunter2@h/x"]
)
def test_a_url_with_a_secret_is_refused_without_showing_it(tmp_path, url):
    with pytest.raises(UserError, match="environment") as refusal:
        train(tmp_path, url)
    assert "ter2" not in str(refusal.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("url", "cause"), [("s4://bucket/run", "not known"), ("s3://", "no folder"), ("", "no folder")]
)
def test_a_bad_url_is_refused(tmp_path, url, cause):
    with pytest.raises(UserError, match=cause):
        train(tmp_path, url)


def test_a_call_is_retried_and_its_error_shows_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2hunter2")
    store, errors = Store(str(tmp_path)), [ConnectionError("reset")]
    store.write("a", b"1")
    pipe = store._client[0].pipe_file

    def flaky(_, path, content):
        if errors:
            raise errors.pop()
        pipe(path, content)

    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.pipe_file", flaky)
    store.write("a", b"2")
    store.patience_s, errors[:] = 0, [ValueError("bad header hunter2hunter2")]
    with pytest.raises(Unreachable, match=r"bad header \*\*\*"):
        store.write("a", b"3")
    assert store.read("a") == b"2" and store.list() == ["a"] and store.read("b") is None
