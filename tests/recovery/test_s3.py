"""--remote against a real S3 server."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from recovery_support import train
from s3_server import SECRET, s3  # noqa: F401

from common import mirror, remote
from common.console import UserError
from common.remote import Store
from support import curve, until

# ruff: noqa: F811
WHOLE = [float(step) for step in range(1, 11)]


@pytest.fixture(autouse=True)
def quick(s3, monkeypatch, tmp_path):
    """A short lease, and a source/ of one file."""
    assert s3.process.poll() is None, "an earlier test left the server dead, and this one could wait for ever"
    monkeypatch.setattr("common.files.ROOT", tmp_path)
    monkeypatch.setattr(mirror, "HEARTBEAT_S", 0.5)


def test_the_newest_step_is_found_beyond_the_first_page_of_a_listing(s3, tmp_path):
    train(tmp_path / "gone", url := s3.folder(), stop_at=6)
    client, place = s3.client(), url.removeprefix("s3://")
    with ThreadPoolExecutor(4) as pool:  # an upload that never finished, which is listed first
        list(pool.map(lambda i: client.pipe_file(f"{place}/checkpoints/step_00000001/{i}", b""), range(1010)))
    bucket, prefix = place.split("/")
    page = client.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{prefix}/checkpoints/")
    assert page["IsTruncated"] and not any("mirror.json" in entry["Key"] for entry in page["Contents"])
    assert len(Store(url).list("checkpoints/step_00000001", deep=False)) == 1010
    assert train(tmp_path / "new", url).began == 6 and curve(tmp_path / "new") == WHOLE
    assert {name.split("/")[1] for name in Store(url).list("checkpoints")} == {f"step_{n:08d}" for n in (6, 8, 10)}


def test_training_goes_on_while_the_server_is_dead_and_the_mirror_catches_up(s3, tmp_path):
    def during(run):
        if run.step == 3:
            until(lambda: 2 in run.mirror.steps)
            s3.kill()
        if run.step == 9:
            until(lambda: "falling behind" in (run.dir / "log.txt").read_text())
            assert run.mirror.steps == {2}
            s3.start()

    train(tmp_path / "first", url := s3.folder(), during)
    assert "has caught up" in (tmp_path / "first/log.txt").read_text()
    assert train(new := tmp_path / "new", url).began == 10 and curve(new) == WHOLE
    assert not any(SECRET.encode() in path.read_bytes() for path in new.rglob("*") if path.is_file())


def test_an_outage_at_the_start_and_at_the_end(s3, tmp_path, capsys):
    train(run := tmp_path / "run", url := s3.folder(), stop_at=4)
    with s3.away():
        with pytest.raises(UserError, match="nothing is started afresh"):
            train(tmp_path / "new", url, remote_wait=0)
        assert train(run, url, remote_wait=0).began == 4 and curve(run) == WHOLE
    assert "is incomplete" in capsys.readouterr().err
    train(run, url)
    assert train(tmp_path / "new", url).began == 10


def test_a_wrong_key_is_refused_at_once_and_not_shown(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2hunter2")
    with pytest.raises(UserError, match="your access") as refusal:
        train(tmp_path, s3.folder(), remote_wait=1e9)
    assert "hunter2" not in str(refusal.value)


def test_a_large_file_goes_up_and_down_in_pieces(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PIECE_BYTES", 1 << 20)
    (tmp_path / "up").write_bytes(content := os.urandom((3 << 20) + 5))
    (store := Store(s3.folder())).upload(tmp_path / "up", "a/big")
    store.write("a.txt", b"")
    assert store.download("a/big", tmp_path / "down") and (tmp_path / "down").read_bytes() == content
    assert store.list("a") == ["a/big"] and store.list(deep=False) == ["a", "a.txt"]
    assert not store.download("b", tmp_path / "none") and store.list("b") == [] and store.read("a.txt") == b""
