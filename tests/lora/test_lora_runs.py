"""Whole runs: against PEFT, across ranks and restarts, and what they export."""

import json
import re
import shutil
import signal
import subprocess
import time

import peft
import pytest
import torch
import transformers
from lora_support import AWKWARD, IDLE_RANK, alpaca, arguments, edit_json, gap, padded, save_model, train, write_records
from safetensors.torch import load_file, save_file
from torch._dynamo.testing import CompileCounterWithBackend

import train_lora
from common.console import Diverged, UserError
from common.state import Saved
from data import examples
from support import command, curve, hub_model, launch, rows

SCRIPT = "train_lora.py"


def load_base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adapter(run):
    return load_file(run / "export/adapter_model.safetensors")


def settled(run):
    """A run's flags and data."""
    config = train_lora.Config(**json.loads((run / "config.json").read_text())["flags"])
    base, shape = train_lora.find_base(config)
    files = examples.find(config.data, config.val_data)
    return config, train_lora.load_data(config, files, train_lora.load_chat(config, base), shape)


@pytest.fixture(scope="module")
def unbroken(llama, records, tmp_path_factory):
    return train(llama, [records], tmp_path_factory.mktemp("unbroken"), merge=True, **AWKWARD)


def test_ten_steps_give_the_losses_of_the_trainer_with_peft(llama, records, tmp_path):
    flags = dict(steps=10, lr=3e-3, warmup_ratio=0.2, weight_decay=0.5, micro_tokens=200)
    run = train(llama, [records], tmp_path / "run", stop_at=0, **flags)
    model = peft.PeftModel.from_pretrained(load_base(llama), run / "export", is_trainable=True)
    config, data = settled(train(llama, [records], run, **flags))
    seen = [data.train[i] for step in range(1, 11) for i in train_lora.chosen_for(step, data.train, config)]
    settings = transformers.TrainingArguments(
        tmp_path / "peer", max_steps=10, per_device_train_batch_size=4, train_sampling_strategy="sequential",
        learning_rate=3e-3, lr_scheduler_type="cosine", warmup_steps=2, weight_decay=0.5, max_grad_norm=0.3,
        logging_steps=1, save_strategy="no", report_to="none", use_cpu=True, remove_unused_columns=False,
    )  # fmt: skip
    trainer = transformers.Trainer(model, settings, padded, seen)
    trainer.train()
    for ours, theirs in (("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate")):
        assert curve(run, ours) == pytest.approx([row[theirs] for row in trainer.state.log_history[:10]], abs=1e-5)
    val_loss = model(**padded([data.val[i] for i in range(len(data.val))])).loss.item()
    assert curve(run, "val_loss")[-1] == pytest.approx(val_loss, abs=1e-5) and min(curve(run, "grad_norm")) > 0.3


def test_export_and_merge_give_our_logits(unbroken, llama):
    ours, saved = train_lora.build_model(settled(unbroken)[0]), Saved(unbroken / "checkpoints/step_00000010", "model/")
    assert set(saved.shapes) == {name for name, p in ours.named_parameters() if p.requires_grad}  # and nothing frozen
    for name in saved.shapes:
        saved.copy_into(name, ours.get_parameter(name))
    ids = torch.randint(258, (2, 30))
    assert gap(ours(ids), peft.AutoPeftModelForCausalLM.from_pretrained(unbroken / "export")(ids).logits) < 1e-5
    assert gap(ours(ids), load_base(unbroken / "export/merged")(ids).logits) < 1e-5
    assert gap(ours(ids), train_lora.build_model(train_lora.Config(model=str(unbroken / "export/merged")))(ids)) < 1e-5
    assert gap(ours(ids), load_base(llama)(ids).logits) > 0.05
    tokenizer = transformers.AutoTokenizer.from_pretrained(unbroken / "export/merged")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "q"}], add_generation_prompt=True, tokenize=False
    )
    assert prompt == "<bos>### User:\nq\n\n### Assistant:\n"


@pytest.mark.parametrize("flags", [dict(pack=False), dict(micro_tokens=4096, activation_checkpointing=True)])
def test_packing_changes_no_loss(unbroken, llama, records, tmp_path, flags):
    run = train(llama, [records], tmp_path, **AWKWARD | flags)
    for key in ("loss", "val_loss"):
        assert curve(run, key) == pytest.approx(curve(unbroken, key), abs=1e-5)


def test_two_fsdp_ranks_match_one_process(unbroken, two_ranks):
    sharded = two_ranks / "fsdp"
    for key in ("loss", "grad_norm", "val_loss"):
        assert curve(sharded, key) == pytest.approx(curve(unbroken, key), abs=1e-5)
    logs = [(run / "log.txt").read_text() for run in (sharded, unbroken)]
    read, whole = (int(n.replace(",", "")) for n in re.search(r"weights: read (\S+) of (\S+)", logs[0]).groups())
    assert 0.5 <= read / whole < 0.52
    torch.testing.assert_close(adapter(sharded), adapter(unbroken), atol=1e-4, rtol=0)
    merged = [load_base(run / "export/merged").state_dict() for run in (sharded, unbroken)]
    torch.testing.assert_close(*merged, atol=1e-3, rtol=0)
    samples = [re.findall(r"sample \w+: .*\n.*", log) for log in logs]
    assert samples[0] == samples[1] and len(samples[0]) == 2


def test_a_run_moves_between_one_process_fsdp_and_plain_ranks(unbroken, two_ranks):
    assert curve(two_ranks / "relay") == pytest.approx(curve(unbroken), abs=1e-5)
    resumes = json.loads((two_ranks / "relay/config.json").read_text())["resumes"]
    assert [resume["ranks"] for resume in resumes] == [2, 2, 1]


def test_machines_without_a_shared_disk_share_the_batch_and_leave_one_whole_merged_model(unbroken, two_ranks):
    apart = two_ranks / "machine0/apart"
    assert curve(apart, "tokens") == curve(unbroken, "tokens")
    assert curve(apart) == pytest.approx(curve(unbroken), abs=1e-5)
    merged = [load_base(run / "export/merged").state_dict() for run in (apart, unbroken)]
    torch.testing.assert_close(*merged, atol=1e-3, rtol=0)
    assert (two_ranks / "machine1/apart/checkpoints").exists() and not list(two_ranks.glob("machine1/apart/*export*"))


def test_bf16_fsdp_with_tied_weights_and_an_idle_rank(two_ranks, records, tmp_path):
    alone = train(str(two_ranks / "tied"), [records], tmp_path, **IDLE_RANK)
    assert curve(two_ranks / "idle", "grad_norm") == pytest.approx(curve(alone, "grad_norm"), rel=1e-3)


def test_sigterm_saves_and_the_resume_is_exact(llama, records, tmp_path):
    flags, run = AWKWARD | dict(steps=10**6, warmup_ratio=0.0, samples=0), tmp_path / "run"
    process = subprocess.Popen(command(SCRIPT, *arguments(model=llama, data=records, out_dir=run, **flags)))
    try:
        while process.poll() is None and not (
            (run / "metrics.jsonl").exists() and '"lr"' in (run / "metrics.jsonl").read_text()
        ):
            time.sleep(0.02)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    finally:
        process.kill()
    flags["stop_at"] = len(curve(run)) + 3
    whole = train(llama, [records], tmp_path / "whole", **flags)
    assert curve(train(llama, [records], run, **flags)) == curve(whole)
    torch.testing.assert_close(adapter(run), adapter(whole), atol=0, rtol=0)


def test_compiled_blocks_give_the_same_losses(llama, records, tmp_path, monkeypatch):
    """Traced forward and backward, for all lengths, before the clock starts. Inductor would take a minute more."""
    flags = AWKWARD | dict(lora_targets=("q_proj", "down_proj"))  # each adapter takes seconds to trace
    eager = train(llama, [records], tmp_path / "eager", **flags)
    real, graphs = torch.compile, CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", lambda part, **options: real(part, backend=graphs, fullgraph=True, **options))
    monkeypatch.setattr("common.devices.Machine.should_compile", lambda *_: True)
    loop, counts = train_lora.train, []
    monkeypatch.setattr(train_lora, "train", lambda *parts: (counts.append(graphs.frame_count), loop(*parts)))
    run = train(llama, [records], tmp_path / "compiled", activation_checkpointing=True, **flags)
    assert curve(run) == pytest.approx(curve(eager), abs=1e-5) and 0 < counts[0] == graphs.frame_count


def test_only_a_small_model_goes_without_onednn_and_its_losses_are_the_same(llama, records, tmp_path, monkeypatch):
    states, loop = [], train_lora.train
    monkeypatch.setattr(
        train_lora, "train", lambda *parts: (states.append(torch.backends.mkldnn.enabled), loop(*parts))
    )
    small = train(llama, [records], tmp_path / "small")
    monkeypatch.setattr("common.devices.ONEDNN_PARAMETERS", 1000)
    large = train(llama, [records], tmp_path / "large")
    assert states == [False, True] and curve(small) == pytest.approx(curve(large), abs=1e-5)


def test_fp16_skips_overflows_and_learns(llama, records, tmp_path):
    run = train(llama, [records], tmp_path, precision="fp16", lora_alpha=300, steps=12, lr=1e-3)
    first, last = curve(run, "val_loss")
    assert rows(run)[-1]["skipped_steps"] > 0 and last < first


def test_a_run_stops_at_its_target_and_stays_stopped(llama, records, tmp_path):
    flags = dict(steps=200, val_every=3, val_from=4, log_every=50, target_loss=5.6, lr=3e-3)
    for _ in range(2):
        run = train(llama, [records], tmp_path, **flags)
        validations = rows(run, "val_loss")
        last = validations[-1]["step"]
        assert [row["step"] for row in validations] == list(range(6, last + 1, 3)) and 6 < last < 50
        assert validations[-1]["val_loss"] <= 5.6 < validations[-2]["val_loss"]
        assert rows(run)[-1]["step"] == last and (run / f"checkpoints/step_{last:08d}").exists()


def test_a_merge_can_come_later_and_is_never_left_stale(llama, records, tmp_path):
    merged = train(llama, [records], tmp_path, stop_at=2) / "export/merged"
    (tmp_path / "export/notes.txt").write_text("mine")
    for flags, exists in ((dict(stop_at=2, merge=True), True), (dict(stop_at=2), True), ({}, False)):
        train(llama, [records], tmp_path, **flags)
        assert merged.exists() == exists
    assert (tmp_path / "export/notes.txt").exists() and not list(tmp_path.glob(".export*"))


@pytest.mark.parametrize("has_settings", [True, False])
def test_the_merged_model_stops_at_the_templates_end_token(llama, records, tmp_path, has_settings):
    base, template = shutil.copytree(llama, tmp_path / "base"), tmp_path / "ends_with_bos.jinja"
    if not has_settings:
        (base / "generation_config.json").unlink()
    template.write_text("{% for m in messages %}{{ m.content + bos_token }}{% endfor %}")
    run = train(str(base), [records], tmp_path / "run", steps=1, merge=True, chat_template=str(template))
    assert load_base(run / "export/merged").generation_config.eos_token_id == [1, 0]


def test_epochs_set_the_steps_and_prompts_count_only_in_training(llama, records, tmp_path):
    plain, both = (train(llama, [records], tmp_path / str(on), epochs=0.5, train_on_prompt=on) for on in (False, True))
    assert len(rows(plain)) == 6 and 0.5 <= rows(plain)[-1]["epoch"] < 0.6
    assert rows(both)[0]["targets"] == rows(both)[0]["tokens"] - 4 > rows(plain)[0]["targets"]
    assert curve(both, "val_loss")[0] == curve(plain, "val_loss")[0]


def test_a_resume_with_other_weights_data_or_adapters_is_refused(llama, records, tmp_path):
    run = train(llama, [records], tmp_path / "run", stop_at=1)
    other_data = write_records(tmp_path / "other.jsonl", alpaca(50, seed=1))
    for model, data, flags, what in (
        (save_model(tmp_path / "other", initializer_range=0.1), records, {}, "--model"),
        (llama, other_data, {}, "training data"),
        (llama, records, dict(lora_alpha=8), "--lora_alpha"),
    ):
        with pytest.raises(UserError, match=f"holds another run: {what}"):
            train(model, [data], run, **flags)
    assert len(curve(train(save_model(tmp_path / "unsharded"), [records], run))) == 6


def test_a_loss_that_is_not_finite_is_never_saved_or_exported(records, tmp_path):
    model, path = save_model(tmp_path / "base"), tmp_path / "base/model.safetensors"
    save_file(load_file(path) | {"model.norm.weight": torch.full((24,), torch.inf)}, path)
    with pytest.raises(Diverged, match="step 1 "):
        train(model, [records], tmp_path / "run", val_every=0)
    assert not list((tmp_path / "run").glob("checkpoints/*")) and not (tmp_path / "run/export").exists()


def test_a_tied_model_that_also_stores_its_head(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "base")
    edit_json(tmp_path / "base/config.json", tie_word_embeddings=True)
    ours, ids = train_lora.build_model(train_lora.Config(model=str(tmp_path / "base"))), torch.randint(258, (1, 9))
    assert gap(ours(ids), load_base(tmp_path / "base")(ids).logits) < 1e-5


def test_smoke_runs_with_no_data_and_no_network(tmp_path):
    said = launch(SCRIPT, "--preset=smoke", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}).stdout
    (run,) = (tmp_path / "runs").iterdir()
    first, last = curve(run, "val_loss")
    assert last < first - 1 and "no --data" in said and "<eos>]]" in said
    assert "sample before" in said and "sample after" in said and (run / "loss.png").exists()
    assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained(run / "export"), peft.PeftModel)


def test_smollm2_by_name_gives_the_logits_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M"
    theirs, ids = load_base(hub_model(name)), torch.randint(49152, (1, 16), generator=torch.Generator().manual_seed(0))
    assert gap(train_lora.build_model(train_lora.Config(model=name))(ids), theirs(ids).logits) < 1e-4
