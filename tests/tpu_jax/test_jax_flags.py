"""Flags, and the mesh and micro-batch that follow from them and the hardware."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
from jax_support import SCRIPT

import train_tpu_jax as script
from common import flags, jax_devices
from common.console import UserError
from common.jax_devices import Chips
from support import ROOT, refusal
from train_tpu_jax import Config, resolve

V4_32 = Chips(16, "TPU v4", int(30.75 * 2**30), "bf16")
LAUNCH_LINE = """--model_size 13b --learning_rate 1e-4 --batch_size 0.125 --gradient_accumulation_steps 3 --max_steps 50
--warmup_steps 7 --train_file a.jsonl --eval_file b.jsonl --tokenizer_file t.model --max_seq_length 16384
--use_streaming --streaming_buffer_size 9 --text_column body --preprocessing_num_workers 2 --parallelism_type tensor
--tensor_parallel_size 2 --use_flash_attention --use_gradient_checkpointing false --use_rope_scaling
--rope_scaling_factor 0.25 --use_reasoning_layer --num_reasoning_layers 2 --output_dir out --logging_steps 3
--save_steps 4 --eval_steps 5 --use_wandb --wandb_project p --wandb_entity e --wandb_run_name n --no_log_memory_usage
--profile_steps 6 --seed 1 --resume_from_checkpoint old"""


def chosen(chips=V4_32, **given):
    c = resolve(Config(**{"preset": "7b"} | given))
    plan = script.first_within(script.estimates(c, chips), chips.memory_bytes)
    return plan.mesh_shape, plan.rows, plan.micro_steps


def test_a_launch_line_with_every_long_name():
    c = resolve(flags.parse(Config, argv=LAUNCH_LINE.split()))
    assert (c.preset, c.steps, c.data, c.val_data, c.tokenizer) == ("13b", 50, ("a.jsonl",), ("b.jsonl",), "t.model")
    assert (c.out_dir, c.log_every, c.save_every, c.val_every, c.wandb, c.wandb_name) == ("out", 3, 4, 5, True, "n")
    assert (c.hidden_size, c.num_reasoning_layers, c.warmup_steps, c.use_gradient_checkpointing) == (5120, 2, 7, False)
    assert script.plans(c, V4_32)[0] == script.Plan(1, 2, 4, 2, rows=2, micro_steps=3, splash=True)
    assert resolve(flags.parse(Config, argv=["--eval_file", ""])).val_data == ()


def test_the_preset_follows_the_hardware(monkeypatch):
    assert (resolve(Config()).preset, resolve(Config()).profile_steps) == ("cpu", 0)
    monkeypatch.setattr(script, "on_tpu", lambda _: True)
    assert [resolve(Config(data=data)).preset for data in ((), "x")] == ["125m", "7b"]
    assert (resolve(Config()).profile_steps, resolve(Config(steps=500)).warmup_steps) == (100, 50)


@pytest.mark.parametrize(
    "given, wanted",
    [
        ({}, ((1, 1, 4, 4), 2, 16)),
        (dict(preset="13b"), ((1, 2, 4, 2), 2, 16)),
        (dict(preset="125m"), ((1, 16, 1, 1), 32, 1)),
        (dict(preset="125m", data_parallel_size=4), ((4, 4, 1, 1), 32, 1)),
        (dict(preset="smoke"), ((1, 16, 1, 1), 16, 1)),  # the untyped batch of 8 rises
        (dict(max_seq_length=4096, parallelism_type="tensor"), ((1, 2, 1, 8), 32, 1)),
        (dict(parallelism_type="data", batch_size=0.25), ((1, 4, 4, 1), 4, 8)),
        (dict(batch_size=0.0625, gradient_accumulation_steps=2), ((1, 1, 4, 4), 1, 2)),
        (dict(preset="125m", batch_size=4.0, global_batch_size=48), ((1, 16, 1, 1), 48, 1)),  # only a cap
        (dict(preset="125m", gradient_accumulation_steps=3), ((1, 16, 1, 1), 16, 3)),
    ],
)
def test_mesh_and_micro_batch(given, wanted):
    assert chosen(**given) == wanted


def test_memory_grows_the_mesh_beyond_the_usual():
    (_, _, sequence, tensor), *_ = chosen(replace(V4_32, count=1024), preset="600b")
    assert sequence * tensor > 16


@pytest.mark.parametrize(
    "given, message",
    [
        (dict(preset="13b", tensor_parallel_size=8), "--num_key_value_heads 10 is not a multiple of 8"),
        (dict(tensor_parallel_size=3), "does not divide the 16 device"),
        (dict(parallelism_type="data", tensor_parallel_size=2), "contradicts --parallelism_type"),
        (dict(batch_size=0.01), "try 0.0625"),
        (dict(batch_size=1.0, gradient_accumulation_steps=2, global_batch_size=8), "leave one of them out"),
        (dict(global_batch_size=9, sequence_parallel_size=1, tensor_parallel_size=4), "try 12"),
        (dict(max_seq_length=1000, use_flash_attention=True), "--max_seq_length 1000 is not a multiple of 128"),
        (dict(use_reasoning_layer=False, num_reasoning_layers=2), "contradicts"),
        (dict(use_rope_scaling=False, rope_scaling_factor=0.25), "contradicts"),
        (dict(num_key_value_heads=5), "does not divide the 32 query heads"),
        (dict(hidden_size=100), "heads of even width"),
        (dict(adam_beta2=1.0), "--adam_beta2 must be"),
        (dict(topology="v4-32"), "--dry_run"),
        (dict(device="tpu"), "finds no TPU"),
        (dict(device="cuda"), "use auto, cpu or tpu"),
    ],
)
def test_contradictions_are_refused(given, message):
    with pytest.raises(UserError, match=re.escape(message)):
        chosen(**given)


@pytest.mark.parametrize(
    "given, message",
    [
        (dict(topology="v4-33", dry_run=True), "v4-32, v4-64"),
        (dict(precision="fp16"), "use bf16 or fp32"),
        (dict(num_processes=2), "go together"),
        (dict(coordinator_address="127.0.0.1:1", num_processes=2, process_id=2), "count them from 0"),
        (dict(out_dir="ftp://127.0.0.1/run"), "a folder, gs:// or file:///"),
        (dict(resume_from_checkpoint="no/such/run"), "holds no checkpoint"),
    ],
)
def test_impossible_launches_are_refused(given, message):
    with pytest.raises(UserError, match=re.escape(message)):
        script.main(Config(**given))


def test_a_model_that_cannot_fit_is_told_where_it_would():
    c = resolve(Config(preset="70b"))
    with pytest.raises(script.TooLarge, match="at least"):
        script.fit(c, V4_32)
    assert re.search(
        r"it fits a v4-\d+, by estimate .*largest preset that fits here is 13b", script.ways_to_fit(c, V4_32)
    )
    assert "it fits here without --batch_size" in script.ways_to_fit(
        resolve(Config(preset="7b", batch_size=32.0)), V4_32
    )


def test_flags_that_cannot_act_are_named(text_file, tmp_path, capsys):
    idle = dict(deterministic=True, adam_epsilon=1e-6, streaming_buffer_size=5, wandb_entity="e")
    idle |= dict(reasoning_intermediate_size=64)
    given = dict(preset="smoke", optimizer="lion", use_reasoning_layer=False, data=text_file, dry_run=True)
    script.main(Config(**given, **idle, out_dir=str(tmp_path / "run")))
    printed = capsys.readouterr()
    assert set(re.findall(r"warning: --(\w+)", printed.err)) == set(idle)
    assert "parameters" in printed.out and "GiB per device" in printed.out and not (tmp_path / "run").exists()


def test_a_tpu_is_never_compiled_for_in_haste(capsys):
    script.warn_of_idle_flags(resolve(Config(compile=False, topology="v4-32", dry_run=True)))
    assert "--compile" in capsys.readouterr().err


def test_haste_survives_an_xla_that_has_dropped_its_option(monkeypatch):
    assert "xla_cpu_use_fusion_emitters" in jax_devices.hasty_options()
    lowered = script.jax.stages.Lowered
    monkeypatch.setattr(lowered, "compile", lambda self, _, real=lowered.compile: real(self, {"xla_dropped": False}))
    assert jax_devices.hasty_options.__wrapped__() == {"xla_backend_optimization_level": 0}


def test_slice_names_count_their_chips():
    assert [jax_devices.SLICES[name][0] for name in ("v4-32", "v5p-32", "v5e-16", "v6e-16")] == [16] * 4
    for chips, shape in jax_devices.SLICES.values():
        assert chips == script.math.prod(map(int, shape.partition(":")[2].split("x")))


def test_help_and_a_mistyped_flag_need_no_jax():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / SCRIPT, "--help"], capture_output=True, text=True
    )
    assert "--sequence_parallel_size" in shown.stdout and not re.search(r"\| +(jax|numpy)$", shown.stderr, re.MULTILINE)
    assert "did you mean --topology" in refusal(SCRIPT, "--topolgy", "v4-32")


def test_advice_passes_over_presets_that_the_typed_flags_rule_out():
    assert "it fits a v4-" in script.ways_to_fit(resolve(Config(preset="70b", num_key_value_heads=16)), V4_32)
