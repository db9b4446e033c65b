"""Ordinary edits to a copy of a script either act everywhere or are refused. None is ignored or mistrained."""

import importlib.util
import runpy
import sys

import numpy as np
import pytest
import torch

from common.console import UserError
from common.state import Saved
from support import ROOT, curve
from tools import evaluate
from tools._load import load
from tools._model_flags import ModelFlags

runpy.run_path(str(ROOT / "tests/tpu_jax/conftest.py"))  # the same devices, whichever tests are chosen

GPT2, DRAGON, JAX, LORA = "train_gpt2_muon", "train_dragon", "train_tpu_jax", "train_lora"
TINY = {
    GPT2: dict(n_layer=1, seq_len=16, total_batch=64, val_tokens=200, sample_tokens=0),
    DRAGON: dict(d_model=16, head_dim=8, layers_config="wg", sequence_length=16, batch_size=2, val_iterations=2),
    LORA: dict(batch_size=2, samples=0, lr=5e-4),
    JAX: {},
}
CAP = "scores = 2 * torch.tanh(scores / 2)\n    "
IN_DRAGONS_MLP = "        self.leaves_link = bool(links) and links[1]\n"
NEW_GAIN = (
    ("        self.channel_noise = torch.empty(0)", "        self.lora_gain = nn.Parameter(torch.ones(1))\n{}"),
    ("y = F.linear(x, self.weight.to(x.dtype),", "y = self.lora_gain * F.linear(x, self.weight.to(x.dtype),"),
)
TRAINED_NORMS = "nn.Parameter(torch.empty(shape.width), requires_grad=False)", "nn.Parameter(torch.empty(shape.width))"


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Imports a copy of a script with each (old, new) replaced. `{}` in the new text stands for the old."""

    def copy(name, *edits):
        code = (ROOT / f"{name}.py").read_text()
        for old, new in edits:
            assert code.count(old) == 1, old
            code = code.replace(old, new.replace("{}", old))
        (path := tmp_path / f"{name}.py").write_text(code)
        spec = importlib.util.spec_from_file_location("edited", path)
        monkeypatch.setitem(sys.modules, "edited", script := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(script)

        def train(folder="run", **flags):
            usual = dict(preset="smoke", device="cpu", precision="fp32", steps=3, log_every=1, val_every=0)
            return script.main(script.Config(out_dir=str(tmp_path / folder), **usual | TINY[name] | flags))

        script.train_tiny = train
        return script

    return copy


@pytest.mark.parametrize(("name", "old", "new", "flags", "fault"), [
    (GPT2, "return scores.add_(", CAP + "{}", {}, "`BlockAttention`.* differ"),
    (GPT2, "(query - key <= window)", "({} | (key < 4))", {}, "`BlockAttention`.* differ"),
    (GPT2, "v, is_causal=True)", "v, is_causal=True, dropout_p=0.1)", dict(arch="gpt2"), "`attend`.* differ"),
    (GPT2, "q, k) / math.sqrt(q.size(-1))", "q, k) / q.size(-1)", {}, "`plain_attend`.* differ"),
    (GPT2, "return F.rms_norm(", "return F.layer_norm(", {}, "`norm`.* differ"),
    (GPT2, "return super().forward(ids)", "{} * 8", {}, "`Table`.* differ"),
    (GPT2, "irfft(U * H, n)", "irfft(U * H * 1.1, n)", dict(arch="fela"), "`FFTConvolution`: the backward"),
    (DRAGON, "return scores.add_(", CAP + "{}", {}, "`BlockAttention`.* differ"),
    (DRAGON, "y = F.rms_norm(", "y = F.layer_norm(", {}, "`unit_rms`.* differ"),
    (DRAGON, "y = x * taps[0]", "{} + 1", {}, "`DepthwiseConv`.* differ"),
    (DRAGON, "later = grad[:, by:] if pos is None", "{} or True", dict(intra_doc_masking=True, bos_id=37), "`Conv`"),
    (DRAGON, "k[n], S, alpha=-1,", "k[n], S, alpha=-0.9,", {}, "`DeltaChunks`.*: the backward"),
    (DRAGON, "    return [y]", "    return [y.relu()]", dict(moe=True), "`ExpertLoop`: the backward"),
    (DRAGON, "wide(logits[:, :vocab_size])", "2 * {}", {}, "`cross_entropy`.* differ"),
    (DRAGON, IN_DRAGONS_MLP, "{}        nn.init.zeros_(self.down.weight)\n", {}, "down.weight has no memory yet"),
    (DRAGON, IN_DRAGONS_MLP, "{}        self.up.weight.register_hook(abs)\n", {}, "register its hook after"),
    (DRAGON, IN_DRAGONS_MLP, "{}        self.up.requires_grad_(False)\n", {}, "rate_factor=0"),
    (DRAGON, IN_DRAGONS_MLP, "{}        self.tied = self.up.weight\n", {}, "share the layer instead"),
    (LORA, "mask, is_causal=mask is None", "{}, scale=2.0", {}, "`attend_apart`.* differ"),
    (LORA, 'reduction="sum"', "{}, label_smoothing=0.1", {}, "`plain_head_loss`.* differ"),
    (LORA, "F.linear(h, W.to(h.dtype)).float()", "{}.tanh()", {}, "`plain_head_loss`.* differ"),
    (LORA, *NEW_GAIN[0], {}, "lora_gain has no first values"),
    (LORA, "self.norm = RMSNorm(shape)", "{}; self.lora_bias = nn.Parameter(torch.ones(1))", {}, "first values"),
    (LORA, NEW_GAIN[0][0], NEW_GAIN[0][1].replace("lora_", ""), {}, "gain is absent.* If you added it"),
])  # fmt: skip
def test_an_edit_that_would_mislead_is_refused(edited, name, old, new, flags, fault):
    with pytest.raises(UserError, match=fault):
        edited(name, (old, new)).train_tiny(**flags)


def test_a_cast_to_fp32_hides_no_wrong_gradient(edited):
    script = edited(
        DRAGON, ("unit_rms(x, 1e-6 /", "unit_rms(x.float(), 1e-6 /"), ("n], S, alpha=-1,", "n], S, alpha=-0.9,")
    )
    with pytest.raises(UserError, match="DeltaChunks"):
        script.train_tiny()


def test_a_kernel_that_is_edited_with_its_twin_must_still_have_the_right_gradient(edited):
    mean = "x = x - x.mean(-1, keepdim=True)\n        factor = (torch.linalg"
    script = edited(GPT2, ("factor = (torch.linalg", mean), ("return F.rms_norm(", "return F.layer_norm("))
    with pytest.raises(UserError, match="`RMSNorm`: the backward pass"):
        script.train_tiny()


@pytest.mark.parametrize(("name", "old", "new"), [
    (GPT2, "    if twins.fast(x.is_cpu and not", "    return F.layer_norm(x, x.shape[-1:])\n{}"),
    (GPT2, "    B, T, H, D = q.shape\n    fused", "    return plain_attend(q, k, v, window)\n{}"),
    (DRAGON, "    if twins.fast(q.is_cpu)", "    q = q.relu().float().to(q.dtype)\n{}"),
    (DRAGON, "return unit_rms(x, 1e-6 /", "return unit_rms(x.float(), 1e-6 /"),
    (DRAGON, "group: int = 1, bias: bool = False", "group: int = 1, bias: bool = True"),
    (DRAGON, '    if (kernel := "kda"', "    v = F.dropout(v, 0.1, torch.is_grad_enabled())\n{}"),
    (DRAGON, "return F.linear(h, head)", "return 0.5 * torch.tanh(F.linear(h, head))"),
    (DRAGON, "self.down(hidden)", "self.down(F.dropout(hidden, 0.5, self.training))"),
    (DRAGON, "parameter(1, init=math.log(D) / 2) if cfg.normalize_lm_head else None", "parameter(init=1.0)"),
])  # fmt: skip
def test_an_edit_that_holds_in_all_forms_is_what_validation_and_the_tools_see(edited, name, old, new):
    run = edited(name, (old, new)).train_tiny()
    found = evaluate.main(evaluate.Config(run=str(run)))["validation"]
    assert found["loss"] == pytest.approx(curve(run, "val_loss")[-1], rel=1e-5)


def test_a_parameter_that_the_loss_passes_by_is_named(edited, capsys):
    edited(GPT2, ("linear(d, padded, std=0.001", "{}, bias=True")).train_tiny()
    assert capsys.readouterr().err.count("the loss does not depend on head.bias") == 1


def test_a_hook_on_gpt2s_table_acts_when_compiled(edited):
    script, ids = edited(GPT2), torch.arange(8)[None]
    model = script.build_model(script.Config(preset="smoke", arch="gpt2", n_layer=1))
    model.embed.register_forward_hook(lambda layer, inputs, rows: 10 * rows)
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager")(ids), model(ids))


def test_dragons_warm_up_pass_leaves_a_resume_with_dropout_exact(edited, monkeypatch):
    script = edited(DRAGON, ("self.down(hidden)", "self.down(F.dropout(hidden, 0.5, self.training))"))
    monkeypatch.setattr(script, "compile_blocks", lambda model: None)
    monkeypatch.setattr(script.Machine, "should_compile", lambda *_: True)
    script.train_tiny("parts", stop_at=1)
    assert curve(script.train_tiny("parts")) == curve(script.train_tiny("whole"))


def test_lora_validates_without_a_dropout_that_is_added(edited):
    plain = edited(LORA).train_tiny("plain", val_every=3)
    noisy = edited(LORA, ("F.silu(mlp.gate_proj(h, noise))", "F.dropout({}, 0.5, self.training)"))
    run = noisy.train_tiny(val_every=3)
    assert curve(run, "val_loss")[0] == curve(plain, "val_loss")[0] and curve(run)[0] != curve(plain)[0]


def test_a_parameter_that_is_added_to_lora_and_filled_trains(edited, capsys):
    fill = "    if unset := ", "    for tensor in added.values():\n        tensor.fill_(1)\n{}"
    run = edited(LORA, *NEW_GAIN, fill).train_tiny()
    assert 0 < abs(load(ModelFlags(run=str(run))).module.layers[0].mlp.up_proj.lora_gain.item() - 1) < 0.01
    assert "lacks the trained layers.0.self_attn.q_proj.lora_gain" in capsys.readouterr().err


def test_loras_unfrozen_weights_train_in_bf16(edited):
    run = edited(LORA, TRAINED_NORMS, ("shape.vocab_size, shape.width)", "{}, freeze=False")).train_tiny(
        precision="bf16"
    )
    Saved(run / "checkpoints/step_00000003", "model/").copy_into("norm.weight", gains := torch.empty(64))
    assert 0 < (gains - 1).abs().max() < 2e-3  # bf16's own steps are 4e-3 or more


def test_a_head_that_trains_needs_only_its_plain_loss(edited):
    head = ("        self.dtype: torch.dtype | None = None", "        self.requires_grad_()\n{}")
    assert len(curve(edited(LORA, head, ('reduction="sum"', "{}, label_smoothing=0.1")).train_tiny())) == 3


def test_loras_export_follows_an_edited_scale(edited):
    import transformers

    script = edited(LORA, ("config.lora_alpha / r, config", "config.lora_alpha / math.sqrt(r), config"))
    run, ids = script.train_tiny(merge=True, lr=1e-2), np.arange(20)[None]
    merged = transformers.AutoModelForCausalLM.from_pretrained(run / "export/merged")
    theirs = merged(torch.from_numpy(ids)).logits.detach().numpy()
    np.testing.assert_allclose(theirs, load(ModelFlags(run=str(run))).logits(ids), atol=1e-4)
    adapter = (run / "export/adapter_model.safetensors").read_bytes()
    edited(LORA).train_tiny(lr=1e-2)  # with the usual scale, and nothing left to train
    assert (run / "export/adapter_model.safetensors").read_bytes() == adapter and (run / "export/merged").exists()


@pytest.mark.parametrize(("old", "new", "fault"), [
    ("(wide * scale * gain)", "(wide * scale * (1 + gain))", "`cpu_norm_backward`"),
    ("visible(segments)[:, None, None]", "{} & ~jnp.tri(T, k=-64, dtype=bool)", "`dense_attention`"),
    ("return swiglu(gate.astype(jnp.float32), up)", "return (jax.nn.relu(gate) * up)", "`cpu_swiglu`"),
])  # fmt: skip
def test_jax_refuses_twins_that_an_edit_has_parted(edited, old, new, fault):
    with pytest.raises(UserError, match=fault):
        edited(JAX, (old, new)).check_twins()


def test_jax_accepts_an_activation_without_a_gate(edited):
    script = edited(JAX, ("jax.nn.silu(gate) * up", "jax.nn.relu(up) ** 2"))
    script.check_twins()
    np.testing.assert_allclose(script.cpu_swiglu(np.ones(2), np.array([-1.0, 3.0])), [0, 9])


def test_jax_takes_an_activation_and_a_tied_head_to_its_cpu_forms(edited):
    tied = ('"...d,dv->...v", x, self.head', '"...d,vd->...v", x, self.embedding')
    script, ids = edited(JAX, ("jax.nn.silu(gate) * up", "jax.nn.relu(gate) ** 2 * up"), tied), np.arange(8)[None]
    script.check_twins()
    model = script.build_model(script.Config(preset="smoke", hidden_size=32, num_reasoning_layers=0))
    np.testing.assert_allclose(model(ids, on=script.Layout(one_cpu=True)), model(ids), atol=1e-5)


def test_jax_refuses_a_variable_that_it_would_train_by_mistake(edited):
    script = edited(JAX, ("        self.norm = Norm(d)\n", "{}        self.fixed = nnx.Variable(jnp.ones(d))\n"))
    with pytest.raises(UserError, match=r"fixed is no nnx\.Param"):
        script.train_tiny()
