"""The model, the optimizers and the sharded step against independent oracles, in fp32."""

import functools
import math
import re
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from torch.nn import functional

import train_tpu_jax as script
from common.batches import IGNORE
from common.jax_checkpoints import by_name
from common.jax_devices import Chips, Pod, hasty_options
from common.jax_feed import Batch, Markers
from train_tpu_jax import Config, Layout, Plan, Program, resolve

SMALL = resolve(Config(preset="smoke", max_seq_length=24))


@dataclass(frozen=True)
class SomeChips(Chips):
    def devices(self):
        return jax.devices()[: self.count]


def program(config, mesh=(1, 1, 1, 1), micro_steps=1, use_splash=False, precision="fp32"):
    plan = Plan(*mesh, config.global_batch_size // micro_steps, micro_steps, use_splash)
    return Program(config, plan, SomeChips(math.prod(mesh), "cpu", 1 << 33, precision))


def lively_weights(config):
    """Larger than a fresh model's, with uneven gains, so that a wrong formula shows."""
    draw = np.random.default_rng(0)

    def fill(path, like):
        return (draw.normal(path[-1].key == "gain", 0.15, like.shape)).astype(np.float32)

    return jax.tree.map_with_path(fill, nnx.to_pure_dict(nnx.state(nnx.eval_shape(lambda: script.build_model(config)))))


def random_batch(*shape, seed=0):
    """Documents end in the id 2, and the rows have unequal amounts of filler."""
    draw = np.random.default_rng(seed)
    ids = draw.integers(3, 261, (*shape[:-1], shape[-1] + 1), dtype=np.int32)
    ids[draw.random(ids.shape) < 3 / shape[-1]] = 2
    filler = np.arange(shape[-1]) >= draw.integers(shape[-1] // 2, shape[-1] + 1, (*shape[:-1], 1))
    inputs = ids[..., :-1]
    return Batch(inputs, np.where(filler, IGNORE, ids[..., 1:]), Markers(after=2).segments(inputs).astype(np.int32))


def llama_config(c, **more):
    return transformers.LlamaConfig(
        vocab_size=c.vocab_size, hidden_size=c.hidden_size, num_attention_heads=c.num_attention_heads,
        num_key_value_heads=c.num_key_value_heads, num_hidden_layers=c.num_hidden_layers + c.num_reasoning_layers,
        rms_norm_eps=1e-5, tie_word_embeddings=False, **more,
    )  # fmt: skip


def as_llama(c, tree):
    """Weights or gradients under transformers' names, with every MLP zero-padded to the widest."""
    V, d, F = c.vocab_size, c.hidden_size, c.reasoning_intermediate_size
    named = {"model.embed_tokens": tree["embedding"][:V], "lm_head": tree["head"].T[:V]}
    named["model.norm"] = tree["norm"]["gain"]
    layers = [(tree[stack], i) for stack in ("blocks", "reasoning") for i in range(len(tree[stack]["wq"]))]
    for n, (stack, i) in enumerate(layers):
        pad = F - stack["up"].shape[-1]
        layer = {f"self_attn.{x}_proj": stack[f"w{x}"][i].reshape(d, -1).T for x in "qkv"}
        layer |= {f"mlp.{x}_proj": np.pad(stack[x][i], ((0, 0), (0, pad))).T for x in ("gate", "up")}
        layer["self_attn.o_proj"] = stack["wo"][i].reshape(-1, d).T
        layer["mlp.down_proj"] = np.pad(stack["down"][i], ((0, pad), (0, 0))).T
        layer["input_layernorm"] = stack["attention_norm"]["gain"][i]
        layer["post_attention_layernorm"] = stack["mlp_norm"]["gain"][i]
        named |= {f"model.layers.{n}.{name}": value for name, value in layer.items()}
    return {f"{name}.weight": torch.tensor(np.array(value)) for name, value in named.items()}


def llama(c, weights):
    rope = {"rope_type": "linear", "factor": 1 / c.rope_scaling_factor, "rope_theta": 10000.0}
    model = transformers.LlamaForCausalLM(
        llama_config(c, intermediate_size=c.reasoning_intermediate_size, rope_parameters=rope)
    )
    model.load_state_dict(as_llama(c, weights))
    return model


def assert_close(found, wanted, tolerance):
    """Each array, relative to its own largest entry."""
    for (name, a), b in zip(by_name(found).items(), jax.tree.leaves(wanted), strict=True):
        assert np.abs(np.asarray(a) - np.asarray(b)).max() <= tolerance * np.abs(np.asarray(b)).max(), name


@pytest.mark.parametrize("scaling", [True, False])
def test_logits_match_transformers(scaling):
    c = resolve(replace(SMALL, use_rope_scaling=scaling))
    weights, tokens = lively_weights(c), random_batch(2, 24).inputs
    graph = program(c).graph
    found = jax.jit(lambda params: nnx.merge(graph, params)(tokens))(weights)
    wanted = llama(c, weights)(torch.tensor(tokens)).logits.detach().numpy()
    print(f"largest logit difference {np.abs(found - wanted).max():.1e}")
    assert c.rope_scaling_factor == (0.5 if scaling else 1) and np.abs(found - wanted).max() < 1e-4


@pytest.mark.parametrize("remat, micro_steps, logits_at_once", [(False, 1, 1 << 26), (True, 4, 3000)])
def test_packed_loss_and_gradients_match_transformers_on_each_document(remat, micro_steps, logits_at_once):
    c = replace(SMALL, use_gradient_checkpointing=remat)
    weights, batch = lively_weights(c), random_batch(8, 24)
    oracle, total = llama(c, weights), 0
    for inputs, targets, segments in zip(*batch, strict=True):
        for part in (segments == n for n in np.unique(segments)):
            logits = oracle(torch.tensor(inputs[part])[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, torch.tensor(targets[part]).long(), reduction="sum")
    (wanted := total / (batch.targets != IGNORE).sum()).backward()

    ours = program(c, micro_steps=micro_steps)
    ours.layout = replace(ours.layout, logits_at_once=logits_at_once)
    loss, grads = jax.jit(ours.gradient)(weights, Batch(*(x.reshape(micro_steps, -1, 24) for x in batch)))
    found, truth = as_llama(c, grads), {name: p.grad for name, p in oracle.named_parameters()}
    gap = max((found[name] - truth[name]).abs().max() / truth[name].abs().max() for name in truth)
    print(f"largest gradient difference {gap:.1e}")
    assert batch.segments.max() > 1 and float(loss) == pytest.approx(wanted.item(), abs=1e-5)
    assert_close(found, truth, 1e-4)
    assert not grads["head"][:, 261:].any() and not grads["embedding"][261:].any()


@pytest.mark.parametrize("dtype, tolerance", [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2)])
@pytest.mark.parametrize("batch, m, k, n", [((), 1100, 500, 540), ((), 1100, 540, 500), ((3, 2), 250, 180, 260)])
def test_large_cpu_products_match_numpy_both_ways(batch, m, k, n, dtype, tolerance):
    """Each side is large enough to be stored before it is transposed."""
    draw = np.random.default_rng(0)
    a, b, probe = (draw.standard_normal((*batch, *shape)).astype(dtype) for shape in ((m, k), (k, n), (m, n)))

    @jax.jit
    def both_ways(a, b, probe):
        out, backward = jax.vjp(lambda a, b: script.cpu_dot(2 * a, b), a, b)
        return [x.astype(jnp.float32) for x in (out, *backward(probe.astype(jnp.float32)))]

    found = both_ways(a, b, probe)
    a, b, probe = (x.astype(np.float64) for x in (a, b, probe))
    assert_close(found, [2 * a @ b, 2 * probe @ b.mT, 2 * a.mT @ probe], tolerance)


def errors_both_ways(ours, oracle, inputs, probe, options=None):
    """Of the result and of each gradient, relative to the norm of torch's in fp64."""

    def both_ways(inputs, probe):
        out, backward = jax.vjp(ours, *inputs)
        return out, *backward(probe)

    found = jax.jit(both_ways, compiler_options=options)(inputs, probe)
    *leaves, probe = (torch.tensor(x.astype(np.float64), requires_grad=True) for x in (*inputs, probe))
    out = oracle(*leaves)
    wanted = [x.numpy() for x in (out.detach(), *torch.autograd.grad(out, leaves, probe))]
    return [np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b) for a, b in zip(found, wanted, strict=True)]


@pytest.mark.parametrize("hasty", [False, True])
@pytest.mark.parametrize("dtype, tolerance", [(jnp.float32, 1e-4), (jnp.bfloat16, 3e-2)])
@pytest.mark.parametrize("T, K, sharpness", [(40, 4, 2.0), (257, 1, 0.2), (700, 2, 2.0)])
def test_cpu_attention_matches_torch_when_keys_and_values_share_an_offset(T, K, sharpness, dtype, tolerance, hasty):
    """The offsets cancel in the scores' gradient only if both of its terms are made of the same rounded values."""
    B, H, h, draw, segments = 2, 4, 32, np.random.default_rng(0), random_batch(2, T).segments
    q, probe = (size * draw.standard_normal((B, H, T, h)) for size in (sharpness, 1))
    k, v = (draw.standard_normal((B, K, T, h)) + 8 * draw.standard_normal(h) for _ in range(2))
    mask = torch.tensor(np.tri(T, dtype=bool) & (segments[:, :, None] == segments[:, None, :]))[:, None]
    oracle = functools.partial(functional.scaled_dot_product_attention, attn_mask=mask, scale=1.0, enable_gqa=True)
    *inputs, probe = (x.astype(dtype) for x in (q, k, v, probe))
    options = hasty_options() if hasty else None
    errors = errors_both_ways(lambda *x: script.cpu_attention(*x, segments), oracle, inputs, probe, options)
    assert np.max(errors) < tolerance


@pytest.mark.parametrize("dtype, tolerance", [(jnp.float32, 1e-5), (jnp.bfloat16, 4e-3)])
@pytest.mark.parametrize("size", [1e-3, 100.0])
def test_the_cpu_norm_matches_torch_both_ways(size, dtype, tolerance):
    draw = np.random.default_rng(0)
    x, probe = (draw.normal(mean, spread, (8, 512, 96)).astype(dtype) for mean, spread in ((size, size), (0.5, 1)))
    inputs = [x, draw.normal(1, 0.5, 96).astype(np.float32)]
    errors = errors_both_ways(script.cpu_norm, lambda x, gain: torch.rms_norm(x, (96,), gain, 1e-5), inputs, probe)
    assert np.max(errors) < tolerance


def test_the_step_never_holds_all_the_logits():
    c = resolve(Config(preset="smoke", vocab_size=32000, max_seq_length=512))
    ours = program(c)
    ours.layout = replace(ours.layout, logits_at_once=1 << 20)
    assert ours.compile_step().result().memory_analysis().temp_size_in_bytes < 8 * 512 * 32000 * 4 / 2


def test_parameter_counts():
    counts = {"125m": 133_320_960, "7b": 6_176_387_072, "13b": 11_823_119_360, "70b": 70_889_283_584}
    counts |= {"175b": 211_653_292_032, "600b": 635_391_571_968}
    assert {preset: script.count_parameters(Config(preset=preset)) for preset in counts} == counts
    c = resolve(Config(preset="7b", use_reasoning_layer=False))
    with torch.device("meta"):
        oracle = transformers.LlamaForCausalLM(llama_config(c, intermediate_size=c.intermediate_size))
    assert script.count_parameters(c) == oracle.num_parameters()


@pytest.mark.parametrize("mesh", [(1, 1, 1, 1), (1, 2, 2, 2)])
def test_splash_matches_dense_attention_with_document_masks(mesh):
    B, H, K, T, h = 2, 4, 2, 768 if mesh[2] > 1 else 384, 16  # three blocks on each device
    draw, segments = np.random.default_rng(0), random_batch(B, T).segments
    *inputs, probe = (draw.standard_normal((B, n, T, h), np.float32) for n in (H, K, K, H))
    kernel = script.splash_attention(program(SMALL, mesh).layout.mesh, H, T)

    def oracle(q, k, v, segments):
        mask = (segments[:, :, None] == segments[:, None, :])[:, None]
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, scale=1.0).swapaxes(1, 2)

    @functools.partial(jax.jit, static_argnums=0)
    def both_ways(attention, *inputs):
        out, backward = jax.vjp(lambda q, k, v: attention(q / 4, k, v, segments), *inputs)
        return out, backward(probe)

    wanted = both_ways(oracle, *inputs)
    assert_close(both_ways(kernel, *inputs), wanted, 1e-5)
    assert_close(both_ways(script.dense_attention, *inputs), wanted, 1e-5)
    assert_close(both_ways(script.cpu_attention, *inputs), wanted, 1e-5)


def test_the_quick_causal_mask_gives_splash_the_same_tables():
    ours, theirs = (
        splash.make_splash_mha(splash.MultiHeadMask([mask((1024, 1024))] * 4), head_shards=2, q_seq_shards=2)
        for mask in (script.CausalBlocks, splash.CausalMask)
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_kernel_that_disagrees_is_named_and_turned_off(monkeypatch, capsys):
    def blind_to_documents(q, k, v, segments):
        return script.dense_attention(q, k, v, 0 * segments)

    c = resolve(Config(preset="smoke", use_flash_attention=True))
    with Pod(c) as pod:
        script.check_splash(c, pod)
        assert c.use_flash_attention and "fast path: splash attention, within" in capsys.readouterr().out
        monkeypatch.setattr(script, "splash_attention", lambda *_: blind_to_documents)
        script.check_splash(c, pod)
    assert not c.use_flash_attention and "plain path in place of splash attention" in capsys.readouterr().err


@functools.cache
def short_run(mesh, micro_steps=1, use_splash=False, T=24, precision="fp32"):
    """Four steps' losses and gradient norms, and the last state."""
    c = replace(SMALL, max_seq_length=T, global_batch_size=2 if use_splash or T > 24 else 8)
    ours = program(c, mesh, micro_steps, use_splash, precision)
    ours.layout = replace(ours.layout, logits_at_once=3000 if mesh[0] == 1 else 1 << 26)
    weights, step, found = lively_weights(c), ours.compile_step().result(), []
    zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), ours.state_like["optimizer"])
    state = jax.device_put({"params": weights, "optimizer": zeros}, ours.shardings)
    for seed in range(4):
        batch = Batch(*(x.reshape(micro_steps, -1, T) for x in random_batch(c.global_batch_size, T, seed=seed)))
        state, measures = step(state, jax.device_put(batch, ours.ids_like.sharding), np.float32(3e-3))
        found.append([float(measures["loss"]), float(measures["grad_norm"])])
    return np.array(found), state


@pytest.mark.parametrize(
    "mesh, micro_steps", [((8, 1, 1, 1), 1), ((1, 8, 1, 1), 1), ((1, 1, 8, 1), 2), ((1, 4, 1, 2), 1), ((2, 1, 2, 2), 4)]
)
def test_every_mesh_gives_the_losses_of_one_device(mesh, micro_steps):
    found, wanted = short_run(mesh, micro_steps)[0], short_run((1, 1, 1, 1))[0]
    print(f"largest loss difference {np.abs(found - wanted)[:, 0].max():.1e}")
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)


def test_sharded_splash_gives_the_losses_of_dense_attention_on_one_device():
    found, wanted = short_run((1, 2, 2, 2), use_splash=True, T=256)[0], short_run((1, 1, 1, 1), T=256)[0]
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)


def test_bf16_stays_near_fp32_and_keeps_an_fp32_state():
    (found, state), wanted = short_run((1, 1, 1, 1), precision="bf16"), short_run((1, 1, 1, 1))[0]
    assert 1e-5 < np.abs(found / wanted - 1).max() < 0.05
    assert {x.dtype.name for x in jax.tree.leaves(state) if x.ndim} == {"float32"}


def test_no_product_on_a_cpu_reads_a_transposed_side():
    """XLA runs such a product slowly, and in fp32 whatever its inputs."""
    text = program(SMALL).compile_step().result().as_text()
    products = re.findall(r"\[([\d,]+)\]\S* dot\(.*lhs_contracting_dims=\{(\d)\}.*rhs_contracting_dims=\{(\d)\}", text)
    products = [found for found in products if not re.fullmatch(r"1,\d+", found[0])]  # a vector reads alike both ways
    summed = {(int(left) - shape.count(","), int(right) - shape.count(",")) for shape, left, right in products}
    assert len(products) > 30 and summed == {(0, -1)}  # the left's last axis, and the right's last but one


def test_weights_are_created_in_shards_and_alike_on_every_mesh():
    create = program(SMALL, (1, 2, 2, 2)).compile_create().result()
    state = create()
    for name, x in by_name(state).items():
        assert x.addressable_shards[0].data.size * (1 if name.endswith(("gain", "count")) else 8) == x.size, name
    assert "all-gather" not in create.as_text()
    whole = nnx.to_pure_dict(nnx.state(nnx.jit(lambda: script.build_model(SMALL))()))
    assert_close(state["params"], whole, 1e-6)
    wq = np.asarray(whole["blocks"]["wq"])
    assert wq.std() == pytest.approx(0.02, rel=0.05) and abs(np.corrcoef(wq[0].flat, wq[1].flat)[0, 1]) < 0.1


def test_the_compiler_gets_the_same_program_at_any_depth():
    def operations(layers):
        ours = program(replace(SMALL, num_hidden_layers=layers))
        return jax.jit(ours.step).lower(ours.state_like, Batch(*[ours.ids_like] * 3), 0.0).as_text().count("\n")

    assert operations(2) == operations(64)


def test_the_sharded_step_lowers_for_a_tpu_without_its_compiler(monkeypatch):
    make = splash.make_splash_mha
    monkeypatch.setattr(splash, "make_splash_mha", lambda mask, **given: make(mask, **given | {"interpret": False}))
    ours = program(replace(SMALL, max_seq_length=256), (1, 2, 2, 2), use_splash=True, precision="bf16")
    traced = jax.jit(ours.step).trace(ours.state_like, Batch(*[ours.ids_like] * 3), 0.0)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert all(f"splash_mha_{kernel}" in text for kernel in ("fwd", "dq", "dkv")) and "tpu_custom_call" in text


def optimize(c, grads):
    """Ten steps of the script's own update on a matrix and stacked gains."""
    ours = program(c)
    params = {"wq": np.full((3, 4), 0.5, np.float32), "norm": {"gain": np.ones((3, 4), np.float32)}}
    state = {"params": params, "optimizer": ours.optimizer.init(params)}
    ours.gradient = lambda _, grad: (0.0, {"wq": grad[0], "norm": {"gain": grad[1]}})
    for grad in grads:
        state, _ = jax.jit(ours.step)(state, grad, 0.01)
    return np.stack([state["params"]["wq"], state["params"]["norm"]["gain"]])


GRADS = np.random.default_rng(0).normal(0, 0.2, (10, 2, 3, 4)).astype(np.float32)  # with norms on both sides of 1


def test_adamw_matches_torch():
    params = [torch.full((3, 4), 0.5, requires_grad=True), torch.ones(3, 4, requires_grad=True)]
    oracle = torch.optim.AdamW([{"params": params[:1]}, {"params": params[1:], "weight_decay": 0}], 0.01)
    for grad in GRADS:
        params[0].grad, params[1].grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        oracle.step()
    np.testing.assert_allclose(optimize(SMALL, GRADS), torch.stack(params).detach(), rtol=0, atol=1e-6)


def test_lion_matches_its_paper():
    c = resolve(Config(preset="smoke", optimizer="lion", max_grad_norm=0.0))
    weights, moment, decay = np.ones((2, 3, 4)) * [[[0.5]], [[1]]], 0, np.array([[[0.05]], [[0]]])
    for grad in GRADS:
        weights = weights - 0.01 * (np.sign(0.9 * moment + 0.1 * grad) + decay * weights)
        moment = 0.99 * moment + 0.01 * grad
    np.testing.assert_allclose(optimize(c, GRADS), weights, rtol=0, atol=1e-6)
    assert c.learning_rate == pytest.approx(3e-3 / 5)


def test_schedule_matches_optax():
    c, steps = resolve(Config(preset="7b")), [0, 1, 999, 1000, 1001, 50_500, 99_999]
    oracle = optax.warmup_cosine_decay_schedule(0, 3e-4, 1000, 100_000, 3e-5)
    np.testing.assert_allclose([script.learning_rate(c, t) for t in steps], oracle(jnp.array(steps)), rtol=1e-4)


def test_a_model_without_a_layout_gives_the_losses_of_its_logits():
    model, batch = nnx.merge(program(SMALL).graph, lively_weights(SMALL)), random_batch(2, 24)
    losses, logits = nnx.jit(lambda m: (m.losses(batch, Layout()), m(batch.inputs, batch.segments)))(model)
    wanted = optax.softmax_cross_entropy_with_integer_labels(logits, np.maximum(batch.targets, 0))
    np.testing.assert_allclose(losses, np.where(batch.targets == IGNORE, 0, wanted), atol=1e-5)
