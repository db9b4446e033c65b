"""Branch-Train-Merge: branches, what they publish, and tools/merge.py."""

import json
import shutil

import pytest
import torch
from island_support import same, tensors, train
from s3_server import s3  # noqa: F401

from common.console import UserError
from common.weights import weights_digest
from support import curve, launch, prose
from tools import merge


@pytest.fixture(scope="module")
def grown(tmp_path_factory, text_file):
    """A trained start, and its branches on two texts, which are also published to the folder `store`."""
    home = tmp_path_factory.mktemp("btm")
    texts = [prose(20_000, seed=1).upper(), "".join(f"{n} + {n % 7} = {n + n % 7}; " for n in range(1500))]
    train(home / "start", text_file, steps=30)
    for k, text in enumerate(texts):
        (home / f"{k}.txt").write_text(text, encoding="utf-8")
        branch(home / str(k), home, k, steps=20, remote=home / "store")
    return home


def branch(folder, home, k, **more):
    settings = dict(btm=True, num_nodes=2, node_rank=k, init_from=home / "start", steps=2)
    return train(folder, home / f"{k}.txt", **settings | more)


def run_merge(out_dir, *runs, **more):
    return merge.main(merge.Config(runs=tuple(map(str, runs)), out_dir=str(out_dir), **more))


@pytest.mark.parametrize(("weights", "shares"), [((), (0.5, 0.5)), ((3.0, 1.0), (0.75, 0.25))])
def test_the_merge_is_the_weighted_mean_from_folders_or_from_a_store(grown, tmp_path, weights, shares):
    a, b = tensors(grown / "0"), tensors(grown / "1")
    merged = tensors(run_merge(tmp_path / "local", grown / "0", grown / "1", weights=weights))
    assert merged.keys() == a.keys() and not same(a, b)
    for name, tensor in merged.items():
        torch.testing.assert_close(tensor, (shares[0] * a[name].double() + shares[1] * b[name].double()).float())
    for name, store in [("path", grown / "store"), ("url", f"file://{grown}/store")]:
        assert same(tensors(run_merge(tmp_path / name, store, weights=weights)), merged)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["local", "path", "url"]


def test_the_merge_beats_each_branch_on_their_joint_validation_data(grown, tmp_path):
    def joint_loss(run):
        scored = [train(tmp_path / f"{run.name}-{k}", grown / f"{k}.txt", init_from=run, steps=0) for k in (0, 1)]
        return sum(curve(folder, "val_loss")[0] for folder in scored)

    merged = run_merge(tmp_path / "merged", grown / "0", grown / "1")
    assert joint_loss(merged) < min(joint_loss(grown / name) for name in ("0", "1", "start"))


def test_the_commands_result_is_a_run_to_sample_and_to_train_on_but_not_to_resume(grown, tmp_path, text_file):
    merged = tmp_path / "злиття 1"
    assert "0.500 x" in launch("tools/merge.py", "--runs", grown / "store", "--out_dir", merged).stdout
    assert "The miller" in launch("tools/sample.py", merged, "--prompt", "The miller", "--tokens", 5).stdout
    assert [entry["tokens"] for entry in json.loads((merged / "config.json").read_text())["merged"]] == [2560] * 2
    more = train(tmp_path / "more", text_file, init_from=merged, steps=10, val_every=10)
    assert same(tensors(train(tmp_path / "same", text_file, init_from=merged, steps=0)), tensors(merged))
    assert curve(more, "val_loss")[1] < curve(more, "val_loss")[0]
    with pytest.raises(UserError, match="a merge, to train on with --init_from"):
        branch(merged, grown, 0)


def test_published_files_are_plain_state_dicts_that_name_their_start(grown):
    start = torch.load(grown / "store/init.pt", weights_only=True)
    assert same(start, tensors(grown / "start"))
    for k in (0, 1):
        node = grown / f"store/node_000{k}"
        assert same(torch.load(node / "latest.pt", weights_only=True), tensors(grown / str(k)))
        assert json.loads((node / "latest.json").read_text())["initial_weights_sha256"] == weights_digest(start)
        assert not list((grown / str(k)).rglob("*.pt"))


def test_a_resumed_branch_is_the_unbroken_one_and_remembers_its_start(grown, tmp_path):
    branch(tmp_path / "1", grown, 1, steps=20, stop_at=7)
    with pytest.raises(UserError, match="is at step 7 of 20; finish it, or name"):
        run_merge(tmp_path / "early", grown / "0", tmp_path / "1")
    run_merge(tmp_path / "early", grown / "0", tmp_path / "1/checkpoints/step_00000007")
    assert same(tensors(branch(tmp_path / "1", grown, 1, steps=20)), tensors(grown / "1"))
    run_merge(tmp_path / "merged", grown / "0", tmp_path / "1")


def test_a_launch_that_trains_nothing_publishes_the_flags_that_trained_the_branch(grown, tmp_path):
    for rate in (0.02, 0.5):
        branch(tmp_path / "1", grown, 1, remote=tmp_path / "store", matrix_lr=rate)
    (latest,) = (tmp_path / "store").rglob("latest.json")
    assert json.loads(latest.read_text())["config"]["flags"]["matrix_lr"] == 0.02


def test_a_new_machine_resumes_a_branch_without_the_starting_weights(grown, tmp_path):
    start = shutil.copytree(grown / "start", tmp_path / "start")
    settings = dict(steps=20, init_from=start, remote=tmp_path / "store")
    shutil.rmtree(branch(tmp_path / "run", grown, 1, stop_at=7, **settings))
    shutil.rmtree(start)
    assert same(tensors(branch(tmp_path / "run", grown, 1, **settings)), tensors(grown / "1"))
    with pytest.raises(UserError, match="start does not exist"):
        branch(tmp_path / "new", grown, 0, **settings)


def test_publishing_leaves_a_users_files_in_the_run_folder_alone(grown, tmp_path):
    (run := tmp_path / "run").mkdir()
    for name in ("init.pt", "latest.pt"):
        shutil.copy(grown / "store/init.pt", run / name)
    branch(run, grown, 0, init_from=run / "latest.pt", remote=tmp_path / "store")
    assert {(run / name).read_bytes() for name in ("init.pt", "latest.pt")} == {(grown / "store/init.pt").read_bytes()}


@pytest.mark.parametrize("name", ["init.pt", "node_0000/latest.pt"])
def test_anothers_file_in_the_store_is_refused_before_any_training(grown, tmp_path, name):
    (theirs := tmp_path / "store" / name).parent.mkdir(parents=True)
    theirs.write_text("theirs")
    with pytest.raises(UserError, match=f"{name} is not this run's"):
        branch(tmp_path / "run", grown, 0, remote=tmp_path / "store")
    assert theirs.read_text() == "theirs" and not curve(tmp_path / "run")


def test_branches_of_one_text_take_different_batches_and_an_untrained_start_is_warned_of(tmp_path, text_file, capsys):
    runs = [train(tmp_path / str(k), text_file, btm=True, num_nodes=2, node_rank=k, steps=1) for k in (0, 1)]
    assert curve(runs[0]) != curve(runs[1]) and "--btm without --init_from" in capsys.readouterr().err
    run_merge(tmp_path / "merged", *runs)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (dict(init_from=None), "started from different weights"),
        (dict(seq_len=16), "--seq_len is 32 in .* but 16 in"),
        (dict(num_nodes=3), "--num_nodes is 2 in .* but 3 in"),
        (dict(btm=None, num_nodes=None, node_rank=None, init_from=None), "is no branch"),
        (dict(node_rank=0), "node 1 of 2 is missing"),
    ],
)
def test_runs_that_are_not_branches_of_one_start_are_refused(grown, tmp_path, other, cause):
    with pytest.raises(UserError, match=cause):
        run_merge(tmp_path / "merged", grown / "0", branch(tmp_path / "other", grown, 1, **other))
    assert [path.name for path in tmp_path.iterdir()] == ["other"]


@pytest.mark.parametrize(
    ("runs", "more", "cause"),
    [
        ([], {}, "either --runs or --s3_bucket"),
        (["0", "0"], {}, "are the same branch"),
        (["0", "absent"], {}, "absent is not a folder"),
        (["0", "1"], dict(weights=(1.0,)), "1 number.* for 2 branches"),
        (["0", "1"], dict(weights=(0.0, 0.0)), "--weights must be"),
        (["0", "1"], dict(weights=(2.0, -1.0)), "--weights must be"),
    ],
)
def test_bad_flags_are_refused(grown, tmp_path, runs, more, cause):
    with pytest.raises(UserError, match=cause):
        run_merge(tmp_path / "merged", *(grown / name for name in runs), **more)


def test_a_folder_with_files_is_never_written_to(grown):
    with pytest.raises(UserError, match="is not empty"):
        run_merge(grown / "start", grown / "0", grown / "1")


def test_a_damaged_or_missing_upload_is_named(grown, tmp_path):
    node = shutil.copytree(grown / "store", tmp_path / "store") / "node_0001"
    (node / "latest.pt").write_bytes((node / "latest.pt").read_bytes()[:-1])
    with pytest.raises(UserError, match=r"node_0001/latest\.pt is missing or damaged"):
        run_merge(tmp_path / "merged", tmp_path / "store")
    (node / "latest.json").write_text("{")
    with pytest.raises(UserError, match=r"node_0001/latest\.json is damaged"):
        run_merge(tmp_path / "merged", tmp_path / "store")
    (node / "latest.json").unlink()
    with pytest.raises(UserError, match="node 1 of 2 is missing"):
        run_merge(tmp_path / "merged", tmp_path / "store")
    assert same(tensors(run_merge(tmp_path / "merged", tmp_path / "store", allow_missing=True)), tensors(grown / "0"))


def test_through_s3_with_an_outage(grown, tmp_path, s3, monkeypatch, capsys):  # noqa: F811
    bucket, name = s3.folder().removeprefix("s3://").split("/")
    where = dict(s3_bucket=bucket, run_name=name)
    with monkeypatch.context() as patch:  # the store goes away once the run has started, and stays away
        patch.setattr("common.branches.weights_digest", lambda weights: s3.cut() or weights_digest(weights))
        with pytest.raises(UserError, match="trained and saved, and the same command again publishes it"):
            branch(tmp_path / "0", grown, 0, remote_wait=1, **where)
    s3.mend()
    assert "init.pt is published at the end" in capsys.readouterr().err
    runs = [branch(tmp_path / str(k), grown, k, **where) for k in (0, 1)]
    for file in ("init.pt", "node_0000/latest.pt", "node_0001/latest.pt", "node_0001/checkpoints/step_00000002"):
        assert s3.client().exists(f"{bucket}/{name}/{file}")
    merged = run_merge(tmp_path / "merged", **where)
    assert same(tensors(merged), tensors(run_merge(tmp_path / "local", *runs)))
    assert (merged / "tokenizer").is_dir() and (merged / "source/common/run.py").exists()
