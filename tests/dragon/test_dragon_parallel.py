"""One process, DDP and FSDP2 compute the same run, and read each other's checkpoints. Real ranks, over gloo."""

import json

import pytest
from dragon_support import SHORT, gap, train, weights

from common import metrics
from support import curve, launch, rows

SETUPS = {
    "adamw": "--weight_decay 0.1 --intra_doc_masking --bos_id 37 --inspect_every 5",
    "muon": "--layers_config fT3 --optim muon --learning_rate 2e-3 --resformer --mlp_linking --tie_lm_head "
    "--activation_checkpointing",
    "moe": "--layers_config lr --moe --moe_num_routed_experts 4 --moe_num_active_experts 2 --moe_router_type dragon "
    "--optim normuon --fused_loss_computation --second_order_optim snoo --second_order_interval 3",
}
LAYOUTS = ("ddp", "fsdp")
CHECK = "--layers_config w --moe --coord_check --coord_check_steps 1,2"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, text_file):
    root = tmp_path_factory.mktemp("parallel")

    def flags(name, more):
        return f"{SHORT} --data {text_file} --steps 10 --batch_size 12 --val_tokens 100 --out_dir {root / name} {more}"

    for name, setup in SETUPS.items():
        train(flags(name, setup))
    train(flags("check", f"{CHECK} --coord_check_sweep_dir {root / 'sweep'} --run_name alone"))
    lines = [flags("started", f"--start_from_dir {root / 'muon'} --parallel fsdp --steps 0")]
    for layout, other in LAYOUTS, LAYOUTS[::-1]:
        ranks = f"--parallel {layout} --device_batch_size 3"  # and a shorter last micro-batch
        lines += [flags(f"{name}-{layout}", f"{setup} {ranks}") for name, setup in SETUPS.items()]
        lines += [flags(f"broken-{layout}", f"{SETUPS['moe']} {ranks} --stop_at {n}") for n in (5, 10)]
        lines += [
            flags(f"check-{layout}", f"{CHECK} {ranks} --coord_check_sweep_dir {root / 'sweep'} --run_name {layout}")
        ]
        train(flags(f"relay-{layout}", f"{SETUPS['moe']} --stop_at 2"))
        lines += [
            flags(f"relay-{layout}", f"{SETUPS['moe']} --parallel {x} --stop_at {n}")
            for x, n in ((layout, 4), (other, 7))
        ]
    assert "all optimizers agree" in launch("tests/dragon/ranks_worker.py", *lines, ranks=3).stdout
    for layout in LAYOUTS:
        train(flags(f"relay-{layout}", SETUPS["moe"]))
    return root, flags


def assert_same_run(ours, theirs):
    assert len(curve(ours)) == 10
    for key in ("loss", "val_loss", "val_bpb", "moe_entropy_1"):
        assert curve(ours, key) == pytest.approx(curve(theirs, key), abs=1e-4)
    assert curve(ours, "grad_norm") == pytest.approx(curve(theirs, "grad_norm"), rel=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("setup", SETUPS)
def test_ranks_give_the_losses_of_one_process(runs, setup, layout):
    assert_same_run(runs[0] / f"{setup}-{layout}", runs[0] / setup)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_passes_through_every_layout(runs, layout):
    assert_same_run(runs[0] / f"relay-{layout}", runs[0] / "moe")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_resume_on_the_same_ranks_is_exact(runs, layout):
    assert curve(runs[0] / f"broken-{layout}") == curve(runs[0] / f"moe-{layout}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_coord_check_and_inspection_see_whole_matrices(runs, layout):
    root = runs[0]
    for ours, theirs, keys in [
        (f"sweep/delta_w_{layout}.jsonl", "sweep/delta_w_alone.jsonl", "delta_spectral delta_fro"),
        (f"sweep/activations_{layout}.jsonl", "sweep/activations_alone.jsonl", "rms delta_rms"),
        (f"adamw-{layout}/inspect.jsonl", "adamw/inspect.jsonl", "param_norm param_max grad_norm"),
    ]:
        mine, wanted = ([row[k] for row in metrics.read_rows(root / x) for k in keys.split()] for x in (ours, theirs))
        assert wanted and mine == pytest.approx(wanted, rel=1e-2)


def test_a_sharded_run_starts_from_another_runs_weights(runs):
    started, source = weights(runs[0] / "started"), weights(runs[0] / "muon")
    assert all(gap(started[name], source[name]) == 0 for name in source)


def test_shards_within_machines_and_replicas_across_them(runs):
    root, flags = runs
    line = flags("hybrid", f"{SETUPS['moe']} --parallel fsdp --device_batch_size 2")
    done = launch("tests/dragon/ranks_worker.py", line, ranks=4, env={"RANKS_PER_MACHINE": "2"})
    assert "FSDP, 2 x 2 shards" in done.stdout
    assert_same_run(root / "hybrid", root / "moe")


def test_torchrun_needs_no_data_and_prints_no_library_warning(tmp_path):
    brief = "--d_model", 32, "--parallel", "fsdp", "--stop_at", 1, "--val_every", 0, "--device", "cpu"
    done = launch("train_dragon.py", *brief, ranks=2, cwd=tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    assert "preset: cpu" in done.stdout and "Warning" not in done.stderr
    assert json.loads((run / "config.json").read_text())["ranks"] == 2
    assert [(row["step"], 5 < row["loss"] < 6) for row in rows(run)] == [(1, True)]
