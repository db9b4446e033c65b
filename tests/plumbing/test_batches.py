import random

import numpy as np
import pytest
import torch
from transformers import get_wsd_schedule

from common import schedules
from common.batches import IGNORE, Batches, order, shuffled, validation_batches
from common.console import UserError
from common.shards import Tokens, open_shard
from common.world import World


def world(rank, size):
    made = World()
    made.rank, made.size = rank, size
    return made


def counting(folder, sizes):
    """The tokens 0, 1, 2, ... in shards of these sizes."""
    parts = np.split(np.arange(sum(sizes), dtype=np.int32), np.cumsum(sizes)[:-1])
    for i, part in enumerate(parts):
        np.save(folder / f"{i}.npy", part)
    return Tokens([open_shard(folder / f"{i}.npy") for i in range(len(parts))])


@pytest.mark.parametrize("n", [1, 2, 3, 16, 17, 255, 4096, 4097, 10_001])
def test_each_epoch_visits_everything_once_in_a_new_order(n):
    first, second = order(n, 7, 0, n), order(n, 7, n, n)
    assert sorted(first) == sorted(second) == list(range(n))
    assert n < 16 or len({tuple(first), tuple(second), tuple(order(n, 8, 0, n)), tuple(range(n))}) == 4


def test_the_order_is_well_mixed_and_needs_no_replay():
    n = 10**12
    items = np.array(order(n, 0, 5 * n - 10_000, 10_000)) / n
    assert abs(items.mean() - 0.5) < 0.02 and abs(np.corrcoef(items[1:], items[:-1])[0, 1]) < 0.05


def test_the_order_is_that_of_stored_runs():
    """A checkpoint holds no data position, so a changed order would silently repeat and skip data on a resume."""
    assert shuffled(np.arange(6), 1000, 42, 1).tolist() == [252, 140, 933, 194, 558, 652]


@pytest.mark.parametrize("seed", range(15))
def test_a_step_sees_the_same_windows_on_any_number_of_ranks(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("common.batches.RESIDENT_TOKENS", 0)
    draw = random.Random(seed)
    tokens = counting(tmp_path, [draw.choice([1, 3, 50, 400]) for _ in range(5)] + [30])
    T, step = draw.randint(1, 20), draw.randrange(1000)
    whole = Batches(tokens, T, 12, seed, World())[step]
    assert (whole == whole[:, :1] + np.arange(T + 1)).all() and (whole[:, 0] % T == 0).all()
    for size in (2, 3, 4):
        loaders = [Batches(tokens, T, 12, seed, world(rank, size), prefetch=True) for rank in range(size)]
        assert all(len(loader[step - 1]) == 12 // size for loader in loaders)
        assert (np.concatenate([loader[step] for loader in loaders]) == whole).all()


def test_an_epoch_has_each_target_once(tmp_path):
    batches = Batches(counting(tmp_path, [33, 1, 65]), 8, 4, 0, World())
    targets = np.concatenate([batches[step][:, 1:].ravel() for step in range(3)])
    assert sorted(targets) == list(range(1, 97)) and "last 2 tokens" in batches.describe(3)


@pytest.mark.parametrize(("length", "size", "rows"), [(2, 3, 2), (17, 1, 1), (100, 2, 3), (97, 4, 2), (64, 3, 50)])
def test_validation_has_each_target_once_and_ranks_in_step(tmp_path, length, size, rows):
    tokens = counting(tmp_path, [length])
    parts = [list(validation_batches(tokens, 8, rows, world(rank, size))) for rank in range(size)]
    inputs, targets = (np.concatenate([batch[i].ravel() for part in parts for batch in part]) for i in (0, 1))
    real = targets != IGNORE
    assert sorted(targets[real]) == list(range(1, length)) and (inputs[real] + 1 == targets[real]).all()
    assert len({len(part) for part in parts}) == 1


def test_too_little_data_is_refused_with_both_counts(tmp_path):
    with pytest.raises(UserError, match=r"has 8 tokens and one takes 9"):
        Batches(counting(tmp_path, [8]), 8, 1, 0, World())


@pytest.mark.parametrize("shape", ["linear", "cosine", "1-sqrt"])
def test_wsd_equals_that_of_transformers(shape):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = get_wsd_schedule(optimizer, 10, 30, 100, decay_type=shape, min_lr_ratio=0.0).lr_lambdas[0]
    expected = [theirs(step + 1 if step < 10 else step) for step in range(100)]  # their warm-up starts at 0
    assert [schedules.wsd(step, 100, 10, 30, shape) for step in range(100)] == pytest.approx(expected)


def test_a_large_corpus_has_each_window_announced_once_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("common.batches.RESIDENT_TOKENS", 0)
    batches, announced = Batches(counting(tmp_path, [999]), 8, 4, 0, World()), []
    monkeypatch.setattr(batches.tokens, "announce", lambda start, count: announced.append(start))
    first = batches[5][:, 0].tolist()
    assert announced[:] == first + batches[6][:, 0].tolist() and len(announced) == 12
