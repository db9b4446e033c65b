import errno
import json
import random
import threading

import pytest
import torch

from common import checkpoints
from common.checkpoints import Checkpoints
from common.console import UserError
from common.devices import Machine
from common.files import digest
from common.flags import RunFlags
from common.state import TorchState, load_weights
from common.world import World


class Blob:
    def __init__(self, before_writing=lambda: None):
        self.before_writing = before_writing

    def snapshot(self):
        def write(folder):
            (folder / "blob").write_bytes(b"x" * 100)
            self.before_writing()
            return [folder / "blob"]

        return write


def saved(root, steps, state=None, keep_last=3, keep_every=0):
    store = Checkpoints(root, World(), keep_last, keep_every)
    for step in steps:
        store.save(step, state or Blob(), {"train_time_s": 1.5})
    store.wait()
    return store


def steps_in(root):
    return [step for step, _ in checkpoints.listed(root)]


def test_the_newest_and_the_multiples_are_kept(tmp_path):
    saved(tmp_path, range(1, 12), keep_every=4)
    assert steps_in(tmp_path) == [4, 8, 9, 10, 11] and len(list(tmp_path.iterdir())) == 5
    saved(tmp_path, [12, 13])  # a resume that forgets the flag
    assert steps_in(tmp_path) == [4, 8, 11, 12, 13]


def test_a_save_runs_in_the_background_and_shows_only_when_whole(tmp_path):
    store, go = Checkpoints(tmp_path, World(), 3, 0), threading.Event()
    store.save(1, Blob(go.wait), {})
    assert steps_in(tmp_path) == []
    go.set()
    store.wait()
    assert steps_in(tmp_path) == [1]


@pytest.mark.parametrize("name", ["blob", checkpoints.MANIFEST])
@pytest.mark.parametrize("harm", ["flip", "truncate", "remove"])
def test_a_damaged_one_is_named_kept_and_passed_over(tmp_path, capsys, name, harm):
    store = saved(tmp_path, [1, 2])
    victim = store.path(2) / name
    content = victim.read_bytes()
    victim.write_bytes({"flip": content.replace(b"x", b"y", 1).replace(b"1.5", b"1.7")}.get(harm, content[:40]))
    if harm == "remove":
        victim.unlink()
    assert checkpoints.newest(tmp_path, set_aside=True) == store.path(1)
    assert f"step_00000002: {name}" in capsys.readouterr().err
    saved(tmp_path, [2, 3, 4, 5])
    assert steps_in(tmp_path) == [3, 4, 5] and (tmp_path / "step_00000002.damaged").is_dir()


def test_no_flipped_bit_of_the_manifest_changes_what_is_loaded(tmp_path):
    manifest = saved(tmp_path, [1]).path(1) / checkpoints.MANIFEST
    content, draw = manifest.read_bytes(), random.Random(0)
    for _ in range(500):
        flipped = bytearray(content)
        flipped[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        manifest.write_bytes(flipped)
        assert checkpoints.damage(manifest.parent) or json.loads(flipped) == json.loads(content)


def test_a_full_disk_leaves_the_last_good_one(tmp_path):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    saved(tmp_path, [1], keep_last=1)
    with pytest.raises(UserError, match="No space left"):
        saved(tmp_path, [2], Blob(fail), keep_last=1)
    assert [path.name for path in tmp_path.iterdir()] == ["step_00000001"] and checkpoints.newest(tmp_path)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    manifest = {"format": checkpoints.FORMAT + 1, "files": {}}
    (saved(tmp_path, [1]).path(1) / checkpoints.MANIFEST).write_text(
        json.dumps(manifest | {"sha256": digest(manifest)})
    )
    with pytest.raises(UserError, match="upgrade"):
        checkpoints.newest(tmp_path, set_aside=True)
    assert steps_in(tmp_path) == [1]


def dropout_run(width=4):
    model = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(width))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        (loss := model(torch.randn(8, 4)).pow(3).sum()).backward()
        optimizer.step()
        return loss.item()

    return model, TorchState(Machine(RunFlags(device="cpu")), model, [optimizer]), step


def test_a_snapshot_is_of_its_moment_with_moments_and_generators(tmp_path):
    _, state, step = dropout_run()
    step()
    write = state.snapshot()
    expected = [step() for _ in range(3)]
    store = saved(tmp_path, [1], type("Earlier", (), {"snapshot": lambda self: write})())
    _, state, step = dropout_run()
    state.restore(store.path(1))
    assert [step() for _ in range(3)] == expected


def test_snapshots_reuse_their_memory_and_each_is_of_its_own_step(tmp_path):
    model, state, step = dropout_run()
    state.reserve()
    store, weights, places = Checkpoints(tmp_path, World(), 3, 0), {}, set()
    for number in (1, 2, 3):
        step()
        weights[number] = model[0].weight.detach().clone()
        store.save(number, state, {})
        places.add(state._copies["model/0.weight"].data_ptr())
    store.wait()
    for number, weight in weights.items():
        load_weights(model, store.path(number))
        assert torch.equal(model[0].weight, weight) and len(places) == 1


def test_wrappers_leave_no_trace_and_loading_is_strict(tmp_path):
    model, state, _ = dropout_run()
    state.model = torch.compile(model)
    folder = saved(tmp_path, [1], state).path(1)
    other, _, _ = dropout_run()
    load_weights(other, folder)
    assert torch.equal(other[0].weight, model[0].weight)
    with pytest.raises(UserError, match=r"0.bias is \[4\] there and \[5\] here"):
        load_weights(dropout_run(5)[0], folder)
