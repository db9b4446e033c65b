"""Machines that share no disk, with threads for ranks. test_nodes.py has real ones."""

import errno
import json
import shutil
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from recovery_support import contents, train

from common import checkpoints, disks
from common.console import UserError
from common.metrics import Metrics
from common.world import World
from support import curve

WHOLE = [float(step) for step in range(1, 11)]


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    """A source/ of one file, and files that travel in several pieces."""
    monkeypatch.setattr("common.files.ROOT", tmp_path)
    monkeypatch.setattr(disks, "PIECE_BYTES", 100)


class Thread(World):
    def __init__(self, rank, size, tables, barriers):
        self.rank, self.size, self.tables, self.barriers = rank, size, tables, barriers

    def meet(self, channel, count, value):
        barrier = self.barriers.setdefault(channel, threading.Barrier(count, timeout=120))
        self.tables[channel][self.rank] = value
        barrier.wait()
        found = dict(self.tables[channel])
        barrier.wait()
        return found

    def gather(self, value, *, background=False):
        found = self.meet(background, self.size, json.dumps(value))
        return [json.loads(found[rank]) for rank in range(self.size)]

    def line(self, ranks):
        return lambda value, source: self.meet("line", len(ranks), value)[source]


def together(folders, remote=None, **flags):
    """A rank for each folder. Returns each one's first step, or its error."""
    tables, barriers = defaultdict(dict), {}

    def rank(number):
        try:
            return train(folders[number], remote, world=Thread(number, len(folders), tables, barriers), **flags).began
        except UserError as error:
            return str(error)

    with ThreadPoolExecutor(len(folders)) as pool:
        return list(pool.map(rank, range(len(folders))))


@pytest.fixture
def abc(tmp_path):
    """Two disks with two ranks each that stopped at step 6, and an empty one."""
    a, b, c = (tmp_path / name for name in "abc")
    assert together([a, a, b, b], stop_at=6) == [0] * 4
    return a, b, c


def test_each_disk_is_a_whole_run(abc):
    for disk in abc[:2]:
        assert [step for step, _ in checkpoints.listed(disk / "checkpoints")] == [2, 4, 6]
        assert len(checkpoints.files_in(checkpoints.find(disk))) == 5 and not list(disk.glob(".seen*"))
        assert train(disk, None).began == 6 and curve(disk) == WHOLE and (disk / "tokenizer/vocabulary").exists()


@pytest.mark.parametrize("layout", ["ab", "ba", "ac", "cb", "ccab", "bb"])
def test_any_one_disk_is_enough_whichever_rank_it_gets(abc, layout):
    folders = [abc["abc".index(letter)] for letter in layout]
    assert together(folders) == [6] * len(layout)
    for disk in folders:
        assert curve(disk) == WHOLE and checkpoints.find(disk).name == "step_00000010"


@pytest.mark.parametrize(("harmed", "step"), [("a", 6), ("b", 6), ("ab", 4)])
def test_a_damaged_copy_is_replaced_from_another_disk(abc, harmed, step):
    for letter in harmed:
        (abc["ab".index(letter)] / "checkpoints/step_00000006/total3").write_text("[9]")
    assert together(abc[:2]) == [step] * 2 and curve(abc[0]) == curve(abc[1]) == WHOLE


def test_all_disks_are_lost_and_the_mirror_serves_every_machine(tmp_path):
    a, b, store = tmp_path / "a", tmp_path / "b", tmp_path / "store"
    together([a, b], store, stop_at=6)
    shutil.rmtree(a)
    shutil.rmtree(b)
    assert together([a, b], store) == [6, 6] and curve(a) == curve(b) == curve(store) == WHOLE


def test_disks_with_different_runs_are_refused_and_left_alone(abc):
    a, _, c = abc
    train(c, None, stop_at=8)
    before = contents(a) | contents(c)
    assert all("ranks 0 and 1 hold different runs" in error for error in together([a, c]))
    assert contents(a) | contents(c) == before


@pytest.mark.parametrize("write", ["add", "sync"])
def test_a_log_that_cannot_be_written_ends_all_ranks(abc, monkeypatch, write):
    a, b, _ = abc

    def full(*_):
        raise UserError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Metrics, write, full)
        assert together([a, b]) == ["No space left on device"] * 2
    assert together([a, b]) == [6, 6] and curve(a) == WHOLE


def test_a_full_disk_on_one_machine_ends_all_ranks_and_loses_nothing(abc, monkeypatch):
    a, b, _ = abc

    def full(path):
        if path.is_relative_to(b / "checkpoints"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("common.files.sync", full)
        assert all("No space left" in error for error in together([a, b], keep_last=1))
    assert together([a, b]) == [6, 6] and curve(a) == WHOLE
