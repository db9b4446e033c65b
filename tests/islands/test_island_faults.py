"""Islands die, hang and are asked to stop. Launched again, they end as if nothing had happened."""

import random
import re
import shutil
import socket
import time
from signal import SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest
from island_support import Fleet, assert_identical, same, tensors, train

from common.board import Board, Lost
from common.console import UserError
from support import free_port


def resumed_at(nodes):
    (step,) = {(re.findall(r"resumed from .*, after step (\d+)", node.said) or [None])[0] for node in nodes}
    return step and int(step)


@pytest.mark.parametrize(
    ("victim", "place", "step", "common"),
    [
        (1, "after the step", 2, 0),
        (0, "after the step", 5, 3),
        (1, "before the transfer", 12, 9),  # the other has done step 12 but not its sync, and a save is due
        (0, "after the transfer", 12, 9),  # the other has synced and saves step 12
        (1, "in the save", 0, None),
        (0, "in the save", 14, 12),  # the other has finished
    ],
)
def test_after_a_kill_the_other_saves_and_names_it_and_both_go_on_exactly(fleet, unbroken, victim, place, step, common):
    survivor = fleet.start(traps={victim: [(place, step, SIGKILL)]})[1 - victim]
    assert survivor.wait() == 4 and survivor.last_line.startswith(f"island lost: island {victim} is gone, as its conn")
    assert (survivor.dir / "log.txt").read_text().splitlines()[-1] == survivor.last_line
    saved = int(re.search(r"saved step (\d+)", survivor.last_line)[1])
    if "without its sync" in survivor.last_line:
        assert saved not in survivor.saved and tensors(survivor.dir / "unsynced")
    else:
        assert saved == survivor.saved[-1] and place != "before the transfer"
    assert resumed_at(fleet.run()) == common and not (survivor.dir / "unsynced").exists()
    assert_identical(fleet.nodes, unbroken)


def test_a_loss_during_a_slow_save_leaves_that_checkpoint_as_it_was(fleet, unbroken):
    survivor, _ = fleet.start(traps={0: [("in the save", 3, 4)], 1: [("before the transfer", 4, SIGKILL)]})
    assert survivor.wait() == 4 and same(tensors(survivor.dir, "", 3), tensors(unbroken[0].dir, "", 3))


def test_a_death_is_noticed_inside_a_long_round(fleet):
    long = dict(steps=10**6, inner_steps=10**5, log_every=0, val_every=0, save_every=0)
    survivor, _ = fleet.start(traps={1: [("after the step", 2, SIGKILL)]}, **long)
    assert survivor.wait() == 4 and 0 < survivor.saved[-1] < 10**4


@pytest.mark.parametrize(
    ("victim", "trap", "cause"),
    [
        (0, ("after the step", 7, SIGSTOP), "nothing has come from it for 5 s"),
        (1, ("before the transfer", 8, SIGSTOP), "nothing has come from it for 5 s"),
        (1, ("after the step", 7, 9999), "hangs: it has made no progress for 5 s"),
    ],
)
def test_a_frozen_or_hung_island_times_out(fleet, unbroken, victim, trap, cause):
    survivor = fleet.start(traps={victim: [trap]}, island_timeout=5)[1 - victim]
    assert survivor.wait() == 4 and f"island {victim}" in survivor.last_line and cause in survivor.last_line
    assert "saved step" in survivor.last_line and resumed_at(fleet.run()) in (3, 6)
    assert_identical(fleet.nodes, unbroken)


@pytest.mark.parametrize(
    ("traps", "steps"),
    [
        ({1: [("after the step", 5, SIGTERM)]}, range(5, 9)),
        ({0: [("after the step", 4, 2), ("after the step", 5, SIGINT)]}, range(5, 9)),  # it must catch up
        ({1: [("after the step", 9, SIGTERM)], 0: [("after the step", 8, 2)]}, range(9, 13)),  # it must wait
        ({0: [("before the transfer", 8, SIGTERM)]}, range(8, 13)),
    ],
)
def test_a_signal_to_one_island_stops_all_at_one_step_and_loses_nothing(fleet, unbroken, traps, steps):
    k, signum = next(
        (k, trap[2]) for k, own in traps.items() for trap in own if trap[2] is SIGTERM or trap[2] is SIGINT
    )
    a, b = fleet.run(128 + signum, traps=traps)
    assert (step := a.saved[-1]) == b.saved[-1] and step in steps
    assert a.last_line == b.last_line and f"{signum.name} on island {k}: all islands saved step {step}" in a.last_line
    assert resumed_at(fleet.run()) == step
    assert_identical(fleet.nodes, unbroken)


def test_three_islands_with_a_group_among_them(fleet, tmp_path, text_file):
    """With three, the order of the sum matters, and island 0 passes on the news."""
    fleet.settings["num_nodes"], ranks = 3, {1: 2}
    whole = Fleet(tmp_path / "whole", text_file, num_nodes=3).run(ranks=ranks)
    nodes = fleet.run(143, ranks=ranks, traps={1: [("after the step", 2, SIGTERM)]})  # to the group's second rank
    assert len({node.saved[-1] for node in nodes}) == 1
    *survivors, _ = fleet.start(ranks=ranks, traps={2: [("before the transfer", 12, SIGKILL)]})
    assert all(node.wait() == 4 and "island 2 is gone" in node.last_line for node in survivors)
    assert_identical(fleet.run(ranks=ranks), whole)
    assert same(tensors(whole[0].dir), tensors(whole[2].dir))


def test_the_only_common_step_outlives_pruning(fleet, tmp_path, text_file):
    fleet.settings |= dict(keep_last=1, save_every=1, inner_steps=10)
    whole = Fleet(tmp_path / "whole", text_file, inner_steps=10).run()
    ahead, behind = fleet.start(traps={1: [("after the step", 3, 9999)]})
    while 9 not in ahead.saved:
        assert ahead.ranks[0].is_alive()
        time.sleep(0.02)
    while 2 not in behind.saved:
        time.sleep(0.02)
    assert resumed_at(fleet.run()) == 2
    assert_identical(fleet.nodes, whole)
    assert all(node.saved[0] >= 7 and node.saved[-1] == 14 for node in fleet.nodes)


def test_damage_on_one_island_takes_all_back_one_checkpoint(fleet, unbroken):
    _, b = fleet.run(stop_at=10)
    (b.dir / "checkpoints/step_00000010/training-00000.safetensors").write_bytes(b"")
    assert resumed_at(fleet.run()) == 9
    assert_identical(fleet.nodes, unbroken)


def test_a_lost_or_foreign_folder_is_refused_and_costs_the_others_nothing(fleet, unbroken):
    a, b = fleet.run(stop_at=10)
    before = a.saved
    shutil.rmtree(b.dir)
    assert all("no sound checkpoint in common" in node.last_line for node in fleet.run(2))
    shutil.rmtree(b.dir)
    shutil.copytree(unbroken[1].dir, b.dir)
    assert all("checkpoints of different runs" in node.last_line for node in fleet.run(2))
    assert a.saved == before and b.saved == unbroken[1].saved


def test_islands_with_empty_disks_go_on_from_their_mirrors(fleet, unbroken, tmp_path):
    fleet.settings |= dict(remote=tmp_path / "store", keep_last=1)
    a, b = fleet.run(stop_at=5)
    shutil.rmtree(b.dir)
    assert resumed_at(fleet.run(stop_at=10)) == 5
    shutil.rmtree(a.dir)
    shutil.rmtree(b.dir)
    shutil.rmtree(tmp_path / "store/node_0001/checkpoints/step_00000010")  # as if its upload had been cut short
    assert resumed_at(fleet.run()) < 10
    assert_identical(fleet.nodes, unbroken)


def test_an_error_on_one_island_is_quoted_by_the_other(fleet, tmp_path):
    (tmp_path / "file").touch()
    a, b = fleet.start(own={1: dict(out_dir=tmp_path / "file/run")})
    assert (a.wait(), b.wait()) == (4, 2) and "island 1 failed: cannot write" in a.last_line


def test_a_lost_islands_last_weights_start_a_new_run(fleet, tmp_path, text_file):
    survivor, _ = fleet.start(traps={1: [("before the transfer", 4, SIGKILL)]})
    assert survivor.wait() == 4
    new = train(tmp_path / "new", text_file, init_from=survivor.dir / "unsynced", steps=0)
    assert same(tensors(new), tensors(survivor.dir / "unsynced"))


def test_kills_at_random_moments(fleet, unbroken):
    draw = random.Random(0)
    fleet.settings |= dict(keep_last=1, join_timeout=60)
    for _ in range(6):
        victim = draw.choice(nodes := fleet.start())
        before = victim.dir / "metrics.jsonl"
        size = before.stat().st_mtime_ns if before.exists() else 0
        while victim.ranks[0].is_alive() and (before.stat().st_mtime_ns if before.exists() else 0) == size:
            time.sleep(0.002)
        time.sleep(draw.uniform(0, 0.1))
        draw.choice([victim.ranks[0].kill, victim.ranks[0].terminate])()
        assert {node.wait() for node in nodes} <= {0, 4, 143, -SIGKILL, -SIGTERM}, [node.said for node in nodes]
    assert_identical(fleet.run(), unbroken)


def test_the_board_drops_strangers_and_names_a_taken_port():
    port = free_port()
    first = Board("127.0.0.1", port, 0, 2, 60, 60)
    with pytest.raises(UserError, match="island 0 cannot listen"):
        Board("127.0.0.1", port, 0, 2, 60, 60)
    with socket.create_connection(("127.0.0.1", port)):  # it says nothing
        for noise in (b"GET / HTTP/1.1\r\n\r\n", b"[1]\n", b"{}\n", b"\xff\xfe"):
            with socket.create_connection(("127.0.0.1", port)) as stranger:
                stranger.sendall(noise)
        second = Board("127.0.0.1", port, 1, 2, 60, 60)
        second.post(word="b")
        assert first.exchange("word", "a") == second.exchange("word", "b") == ["a", "b"]
    second.close()
    with pytest.raises(Lost, match="island 1 is gone"):
        first.exchange("more", 1)
    first.close()


def test_a_slow_island_that_makes_progress_is_waited_for():
    port = free_port()
    fast, slow = (Board("127.0.0.1", port, k, 2, 3, 60) for k in (0, 1))
    slow.post(started=True)
    fast.exchange("started", True)
    for _ in range(25):
        slow.pulse()
        assert fast.wait(lambda: None, 0.2) is None
    slow.close()
    fast.close()
