"""What would leave a GPU idle, as far as a CPU can show it: waits for a value, and compiling again."""

import importlib
import math
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common.console import Diverged
from common.devices import Machine
from common.flags import parse
from common.guard import Guard
from common.run import Run
from support import ROOT, curve, rows

GPT2 = "train_gpt2_muon --n_layer 2 --seq_len 16 --total_batch 64 --device_batch 2 --sample_tokens 0"
DRAGON = "train_dragon --d_model 16 --head_dim 8 --sequence_length 16 --batch_size 4 --device_batch_size 2"
LORA = "train_lora --samples 0 --lora_dropout 0.1"
EXPERTS = "--moe --moe_routed_intermediate_size 16 --moe_shared_intermediate_size 16"
SHORT = "--preset smoke --device cpu --precision fp32 --steps 6 --log_every 5 --val_every 0 --val_tokens 40"
aten = torch.ops.aten


def train(line, out_dir):
    name, *words = line.split()
    script = importlib.import_module(name)
    return script.main(parse(script.Config, argv=[*SHORT.split(), *words, "--out_dir", str(out_dir)]))


class Waits(TorchDispatchMode):
    """Notes the step of each call whose result the host needs: a value, or a shape that depends on values."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.step, self.steps, steps = None, set(), Run.steps
        for owner, name in ((torch.Tensor, "tolist"), (torch.Tensor, "numpy"), (Machine, "synchronize")):
            real = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *a, real=real: self.note() or real(*a))

        def watched(run):
            for self.step in steps(run):
                with self:
                    yield self.step
            self.step = None

        monkeypatch.setattr(Run, "steps", watched)

    def note(self):
        self.steps |= {self.step} - {None}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if waits:
            self.note()
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "line",
    [
        *(f"{GPT2} --arch {arch}" for arch in ("speedrun", "fela", "gpt2 --optimizer adamw")),
        DRAGON,
        f"{DRAGON} --layers_config k3nb --optim normuon --second_order_optim snoo --second_order_interval 2",
        # A soft cap leads past the attention that is for CPUs alone, and `fast` past the loop over experts.
        f"{DRAGON} --layers_config wb {EXPERTS} --kernels fast --softcap_attn 5 --slw_warmup_iters 1 --optim ademamix",
        LORA,
    ],
)
def test_a_step_waits_for_the_device_only_to_log(line, tmp_path, monkeypatch):
    waits = Waits(monkeypatch)
    assert [row["step"] for row in rows(train(line, tmp_path))] == [5, 6]
    assert waits.steps == {5, 6}


@pytest.mark.parametrize(
    "line",
    [
        GPT2,
        LORA,
        *(f"{DRAGON} --layers_config w --optim {name}" for name in ("adamw", "muon", "normuon", "adamh", "splus")),
        f"{DRAGON} --layers_config w --second_order_optim snoo --second_order_interval 3",
    ],
)
@pytest.mark.parametrize("first_read", ["--log_every 5", "--log_every 0 --save_every 4"])
def test_an_unread_step_that_is_not_finite_is_neither_applied_nor_saved(line, first_read, tmp_path, monkeypatch):
    admits, weights = Guard.admits, []

    def spoil_the_third(guard, loss, grad_norm):
        params = list(guard.run.state.model.parameters())
        weights.append(torch.cat([p.detach().flatten() for p in params]))
        if guard.run.step == 3:
            torch._foreach_mul_([p.grad for p in params if p.grad is not None], math.nan)
        return admits(guard, loss, grad_norm * (math.nan if guard.run.step == 3 else 1))

    monkeypatch.setattr(Guard, "admits", spoil_the_third)
    with pytest.raises(Diverged, match=r"step 3 has loss .* and gradient norm nan"):
        train(f"{line} {first_read}", tmp_path)
    assert not torch.equal(weights[1], weights[2]) and torch.equal(weights[2], weights[-1]) and len(weights) > 3
    assert not rows(tmp_path) and not list(tmp_path.glob("checkpoints/step_*"))


@pytest.mark.parametrize(
    ("line", "graphs", "changing"),
    [
        (f"{GPT2} --n_layer 1", 1, "lr"),  # and Muon's momentum with it
        (f"{DRAGON} --layers_config w --slw_warmup_iters 1 --slw_start 4 --slw_increment 2", 2, "slw_window"),
    ],
)
def test_nothing_compiles_again_as_the_schedules_move(line, graphs, changing, tmp_path, monkeypatch):
    compiled, counts, log, real = [], [], Run.log, torch.compile

    def counted(function, dynamic, options=None):
        return real(function, backend=lambda graph, _: compiled.append(graph) or graph, dynamic=dynamic)

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", counted)
    monkeypatch.setattr(Machine, "should_compile", lambda *_: True)
    monkeypatch.setattr(Run, "log", lambda *a, **row: counts.append(len(compiled)) or log(*a, **row))
    assert len(set(curve(train(f"{line} --log_every 1", tmp_path), changing))) > 3
    assert counts == [graphs] * 6


@pytest.mark.slow
@pytest.mark.parametrize(("family", "graphs"), [("wav2vec2-bert", 2), ("hubert", 3)])
def test_the_speech_script_compiles_each_kind_of_batch_before_its_clock_starts(family, graphs, tmp_path, monkeypatch):
    """Under Inductor itself, which can tie a graph to a length where tracing does not."""
    import transformers
    from torch._dynamo.utils import counters

    import train_asr_finetune as script

    model, counts, resume, log = script.TINY, [], Run.resume, Run.log
    if family == "hubert":
        sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32, conv_dim=[8] * 7)
        transformers.HubertModel(transformers.HubertConfig(**sizes)).save_pretrained(model := str(tmp_path / "model"))
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(model)
    torch._dynamo.reset()
    counters.clear()
    monkeypatch.setattr(Run, "resume", lambda *a: counts.append(counters["stats"]["unique_graphs"]) or resume(*a))
    monkeypatch.setattr(
        Run, "log", lambda *a, **row: counts.append(counters["stats"]["unique_graphs"]) or log(*a, **row)
    )
    flags = dict(preset="smoke", device="cpu", precision="fp32", steps=9, val_every=4, workers=0, compile=True)
    script.main(script.Config(**flags, model=model, out_dir=str(tmp_path / "run")))
    assert counts == [graphs] * 10


def test_a_sprint_does_not_wait_for_the_compiler_to_be_imported(tmp_path):
    words = ["-X", "importtime", ROOT / "train_gpt2_muon.py", "--preset=sprint", "--steps=2", f"--out_dir={tmp_path}"]
    imported = subprocess.run([sys.executable, *words, "--device=cpu"], capture_output=True, check=True).stderr
    assert b" torch.nn\n" in imported and b"torch._dynamo" not in imported
