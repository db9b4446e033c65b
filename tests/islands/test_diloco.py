"""DiLoCo's maths, its data and its flags."""

import copy
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from island_support import DILOCO, MODEL, SCRIPT, Node, same, tensors, train, words

import train_gpt2_muon as script
from common import flags
from common.batches import Batches
from common.console import UserError
from common.devices import Machine
from common.shards import Tokens, open_shard
from common.world import World
from support import command, curve, free_port, launch, prose


@pytest.mark.parametrize("arch", ["speedrun", "fela"])  # the second has a tied table
def test_one_island_with_rate_1_and_no_momentum_is_plain_training(tmp_path, text_file, arch):
    plain = train(tmp_path / "plain", text_file, arch=arch, steps=10)
    island = dict(arch=arch, steps=10, master_ip="127.0.0.1", inner_steps=3)
    alone = train(tmp_path / "alone", text_file, outer_lr=1, outer_momentum=0, **island)
    assert curve(alone) == curve(plain) and same(tensors(alone), tensors(plain))
    assert curve(train(tmp_path / "usual", text_file, **island))[3:] != curve(plain)[3:]


def test_two_islands_match_a_simulation_with_torchs_nesterov_sgd(unbroken, text_file):
    config = script.resolve(script.Config(**MODEL, steps=14, data=text_file))
    config, data = script.load_data(config, None)
    batches = Batches(data.train, 32, 8, config.seed, World())  # the batch of both
    torch.manual_seed(config.seed)
    theta = script.build_model(config)
    outer = torch.optim.SGD(theta.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    models = [copy.deepcopy(theta) for _ in range(2)]
    inner, losses = [script.build_optimizers(model, Machine(config)) for model in models], [[], []]
    for step in range(1, 15):
        for k, ids in enumerate(torch.from_numpy(batches[step - 1]).chunk(2)):
            models[k].zero_grad()
            loss = F.cross_entropy(models[k](ids[:, :-1]).transpose(1, 2), ids[:, 1:])
            loss.backward()
            losses[k].append(loss.item())
            torch.nn.utils.clip_grad_norm_(models[k].parameters(), 1.0)
            script.apply_schedule(inner[k], config, step - 1)
            for optimizer in inner[k]:
                optimizer.step()
        if step in (4, 8, 12, 14):
            for p, a, b in zip(theta.parameters(), *(model.parameters() for model in models), strict=True):
                p.grad = (p - (a + b) / 2).detach()
            (outer if step < 14 else torch.optim.SGD(theta.parameters(), lr=1)).step()
            for model in models:
                model.load_state_dict(theta.state_dict())
    for node, expected in zip(unbroken, losses, strict=True):
        assert curve(node.dir) == pytest.approx(expected, abs=2e-4)
    weights, velocity = tensors(unbroken[0].dir), tensors(unbroken[0].dir, "extra/outer/velocity/")
    for name, p in theta.named_parameters():
        for ours, theirs in [(weights[name], p), (velocity[name], outer.state[p]["momentum_buffer"])]:
            assert (ours - theirs).norm() <= 5e-3 * theirs.norm(), name


def test_islands_differ_inside_a_round_and_agree_after_each_sync(unbroken):
    a, b = (node.dir for node in unbroken)
    assert [same(tensors(a, step=s), tensors(b, step=s)) for s in (0, 3, 9, 12, 14)] == [True, False, False, True, True]
    assert same(tensors(a, "extra/outer/", 9), tensors(b, "extra/outer/", 9))
    assert same(tensors(a), tensors(a, "extra/outer/theta/")) and curve(a, "val_loss") == curve(b, "val_loss")
    assert json.loads((a / "checkpoints/step_00000014/checkpoint.json").read_text())["notes"]["round"] == 4


def test_an_island_under_torchrun_joins_one_that_is_a_single_process(tmp_path, text_file, unbroken):
    line = words(DILOCO | dict(data=text_file, gloo_port=free_port()))
    with subprocess.Popen(command(SCRIPT, *line, "--node-rank", 1, "--out_dir", tmp_path / "1", ranks=2)) as group:
        try:
            assert "sync 4 at step 14" in launch(SCRIPT, *line, "--out_dir", tmp_path / "0").stdout
            assert group.wait(600) == 0
        finally:
            group.terminate()
    assert same(tensors(tmp_path / "0"), tensors(tmp_path / "1"))
    for k, node in enumerate(unbroken):
        assert curve(tmp_path / str(k)) == pytest.approx(curve(node.dir), abs=1e-3)


def test_only_syncs_send_weights_and_each_sends_four_bytes_a_parameter(fleet):
    a, _ = fleet.run(traps={0: [("count the bytes", None, None)]})
    size = sum(4 * tensor.numel() for tensor in tensors(a.dir).values())
    assert re.findall(r"^sent (\d+) (\d+)$", a.said, re.M) == [(str(step), str(size)) for step in (4, 8, 12, 14)]


def test_parameters_in_another_order_are_refused(fleet):
    nodes = fleet.run(2, traps={1: [("reverse the parameters", None, None)]})
    assert all("differ from island 0's in name, shape or order" in node.last_line for node in nodes)


def test_checkpoints_of_one_step_from_two_histories_are_refused(fleet, tmp_path):
    for node in fleet.run(stop_at=3):
        shutil.copytree(node.dir, tmp_path / f"early{node.dir.name}")
    fleet.run(stop_at=5)
    fleet.run(stop_at=5, outer_lr=0.1, own={k: dict(out_dir=tmp_path / f"early{k}") for k in (0, 1)})
    nodes = fleet.run(2, own={1: dict(out_dir=tmp_path / "early1")})
    assert all("reached step 5 by different syncs" in node.last_line for node in nodes)


def test_a_folder_that_records_no_method_is_a_plain_run(tmp_path, text_file):
    record = json.loads((path := train(tmp_path, text_file, steps=1) / "config.json").read_text())
    for name in script.Config().node_identity():
        del record["identity"][name]
    path.write_text(json.dumps(record))
    with pytest.raises(UserError, match="holds a plain run"):
        train(tmp_path, text_file, steps=2, btm=True, num_nodes=2, node_rank=1)
    assert len(curve(train(tmp_path, text_file, steps=2))) == 2


def test_weights_travel_in_pieces(fleet, unbroken):
    nodes = fleet.run(traps={k: [("pieces of", 10_007, None)] for k in (0, 1)})
    assert same(tensors(nodes[1].dir), tensors(unbroken[0].dir))


@pytest.mark.parametrize(("windows", "nodes", "ranks"), [(96, 2, 1), (101, 3, 2), (250, 4, 2)])
@pytest.mark.parametrize("whole", [False, True])
def test_nodes_share_no_window_until_all_are_seen(tmp_path, windows, nodes, ranks, whole):
    np.save(tmp_path / "a.npy", np.arange(4 * windows + 1))
    tokens, seen = Tokens([open_shard(tmp_path / "a.npy")]), []
    for node in range(nodes):
        worlds = [type("Rank", (World,), dict(rank=rank, size=ranks))() for rank in range(ranks)]
        parts = [Batches(tokens, 4, 2, 7, world, node=node, nodes=nodes, whole=whole) for world in worlds]
        seen.append([int(row[0]) // 4 for step in range(windows) for part in parts for row in part[step]])
    early = [k for own in seen for k in own[: windows // (2 * nodes) * 2]]
    assert len(set(early)) == len(early) > windows - 2 * nodes
    assert all(sorted(own[:windows]) == list(range(windows)) for own in seen) == whole


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (dict(inner_steps=5, matrix_lr=0.5), "--matrix_lr is 0.02 on island 0 but 0.5 on island 1, --inner_steps is 4"),
        (dict(save_every=2), "--save_every is 3 on island 0 but 2 on island 1"),
        (dict(max_data_tokens=9000), "training data (content hash) is"),
        (dict(num_nodes=3), "--num_nodes is 2 on island 0 but 3 on island 1"),
    ],
)
def test_islands_that_differ_are_refused_by_name_before_a_folder_is_made(fleet, own, cause):
    for node in fleet.run(2, own={1: own}):
        assert cause in node.last_line and not node.dir.exists()


def test_a_rank_that_is_taken_twice_is_refused(fleet):
    fleet.settings["num_nodes"] = 3
    assert sorted(node.wait() for node in fleet.start(own={2: dict(node_rank=1)})) == [2, 2, 4]
    assert all("two islands have --node_rank 1" in node.last_line for node in fleet.nodes)


def test_islands_may_have_their_own_data_paths_and_micro_batches(fleet, tmp_path, unbroken):
    (other := tmp_path / "other.txt").write_text(prose(20_000, seed=1), encoding="utf-8")
    a, b = fleet.run(own_data=True, own={1: dict(data=other, device_batch=3, log_every=2)})
    assert same(tensors(a.dir), tensors(b.dir)) and curve(a.dir, "val_loss") != curve(b.dir, "val_loss")


def test_all_start_from_island_0s_weights(fleet, unbroken):
    starts = [unbroken[0].dir, unbroken[1].dir / "checkpoints/step_00000003"]
    nodes = fleet.run(stop_at=0, own={k: dict(init_from=start) for k, start in enumerate(starts)}, ranks={1: 2})
    for node in nodes:
        assert "all take island 0's" in node.said and same(tensors(node.dir), tensors(starts[0]))
        assert same(tensors(node.dir, "extra/outer/theta/"), tensors(starts[0]))


@pytest.mark.parametrize("k", [0, 1])
def test_an_island_that_never_comes_is_named(tmp_path, text_file, fleet, k):
    node = Node(tmp_path / "run", fleet.settings | dict(node_rank=k, gloo_port=free_port(), join_timeout=1))
    assert node.wait() == 4 and f"island {1 - k} has not joined at 127.0.0.1" in node.last_line
    assert ("Connection refused" in node.last_line) == (k == 1)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (dict(num_nodes=2), r"needs --master_ip \(DiLoCo\) or --btm"),
        (dict(btm=True, master_ip="127.0.0.1"), "contradict each other"),
        (dict(btm=True, num_nodes=2, node_rank=2), "--node_rank must be from 0"),
        (dict(master_ip=""), "--master_ip must be"),
        (dict(master_ip="127.0.0.1", inner_steps=0), "--inner_steps must be above 0"),
        (dict(master_ip="127.0.0.1", outer_momentum=1), "--outer_momentum must be"),
        (dict(master_ip="127.0.0.1", gloo_port=70000), "--gloo_port must be"),
        (dict(master_ip="127.0.0.1", coord_check=True), "--coord_check looks at one node"),
        (dict(s3_bucket="a", remote="s3://b/c"), "--s3_bucket and --remote"),
    ],
)
def test_bad_flags_are_refused(tmp_path, text_file, typed, cause):
    with pytest.raises(UserError, match=cause):
        train(tmp_path / "run", text_file, dry_run=True, **typed)


def test_a_flag_that_cannot_act_is_named(tmp_path, text_file, capsys):
    idle = dict(inner_steps=3, outer_lr=1, outer_momentum=0, gloo_port=99, run_name="a", own_data=True, join_timeout=9)
    train(tmp_path, text_file, dry_run=True, **idle)
    assert sorted(line.split()[1][2:] for line in capsys.readouterr().err.splitlines()) == sorted(idle)


def test_a_launch_line_of_the_reference_trainer():
    line = """--node-rank 3 --num-nodes 4 --inner-steps 100 --outer-lr 0.7 --outer-momentum 0.9 --s3-bucket pail
    --run-name first --master-ip 127.0.0.1 --gloo-port 23456"""
    config = flags.parse(script.Config, argv=line.split())
    for _ in range(2):  # as when a run's recorded flags are used again
        config.check_node_flags()
        assert config.remote == "s3://pail/first/node_0003"


def test_a_folder_keeps_its_method_and_its_rank(tmp_path, text_file, fleet):
    train(tmp_path / "plain", text_file, steps=1)
    with pytest.raises(UserError, match='the method was "plain" and is "DiLoCo"'):
        train(tmp_path / "plain", text_file, steps=2, master_ip="127.0.0.1", inner_steps=1)
    a, b = fleet.run(stop_at=1)
    fleet.start(own={0: dict(out_dir=b.dir), 1: dict(out_dir=a.dir)})
    assert all(node.wait() == 2 and "--node_rank was" in node.last_line for node in fleet.nodes)
