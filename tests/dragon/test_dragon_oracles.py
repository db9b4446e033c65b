"""Dragon's layers against those of transformers and fla-core, forward and backward.

The oracle runs on tensors computed from our parameters, so both gradients land on the same leaves.
"""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from dragon_support import assert_same, first_mixer, rms, tiny, tokens
from torch.func import functional_call
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek_sparse
from transformers.models.diffllama.modeling_diffllama import DiffLlamaAttention
from transformers.models.doge.modeling_doge import DogeAttention
from transformers.models.gemma2.modeling_gemma2 import Gemma2Attention
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMoE
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet
from transformers.models.zaya import modeling_zaya as zaya

import train_dragon as dragon

BARE = "--no_mixer_gn --no_qk_norm --no_scalable_softmax"
SHAPE = dict(hidden_size=16, num_attention_heads=4, head_dim=8, attn_implementation="eager")
T = 21


def mixer32(flags, length=T):
    layer, ctx, u = first_mixer(flags, length, torch.float32)
    return layer, layer.parts[0], ctx, u


def rope(width=8, theta=1e4):
    angles = torch.arange(T)[:, None] * theta ** (-torch.arange(0, width, 2) / width)
    angles = torch.cat([angles, angles], -1)[None]
    return angles.cos(), angles.sin()


def no_rope(width=8):
    return torch.ones(1, T, width), torch.zeros(1, T, width)


def mask(window=T):
    lag = torch.arange(T)[:, None] - torch.arange(T)
    return torch.where((lag >= 0) & (lag < window), 0.0, torch.finfo(torch.float32).min).expand(2, 1, T, T)


def projections(layer):
    m = layer.parts[0]
    return {f"{name}_proj.weight": x.weight for name, x in zip("qkvo", (m.q, m.k, m.v, layer.out), strict=True)}


def test_a_whole_model_matches_arcee():
    model, ids = tiny(f"--layers_config ww --n_kv_heads 2 --swa_window_size 99 {BARE}", torch.float32), tokens(2, T)
    sizes = dict(vocab_size=32, intermediate_size=64, num_hidden_layers=2, num_key_value_heads=2, rms_norm_eps=1e-6)
    weights = {"model.embed_tokens.weight": model.embedding[:32], "lm_head.weight": model.lm_head[:32]}
    weights["model.norm.weight"] = model.final_norm.gain
    for i, block in enumerate(model.blocks):
        layer = {f"self_attn.{name}": x for name, x in projections(block.mixer).items()}
        layer |= {"mlp.up_proj.weight": block.mlp.up.weight, "mlp.down_proj.weight": block.mlp.down.weight}
        layer["input_layernorm.weight"] = block.mixer_residual.norm.gain
        layer["post_attention_layernorm.weight"] = block.mlp_residual.norm.gain
        weights |= {f"model.layers.{i}.{name}": x for name, x in layer.items()}
    oracle = hf.ArceeForCausalLM(hf.ArceeConfig(**SHAPE, **sizes, bos_token_id=1, eos_token_id=2))
    theirs = functional_call(oracle, weights, ids, {"labels": ids})
    assert_same(model(ids), theirs.logits, model.parameters())
    assert_same(model(ids[:, :-1], ids[:, 1:])[0].mean(), theirs.loss, model.parameters())


def test_window_and_softcap_match_gemma2():
    layer, _, ctx, u = mixer32(f"--layers_config w --n_kv_heads 2 --softcap_attn 1.5 {BARE}")
    settings = hf.Gemma2Config(**SHAPE, num_key_value_heads=2, query_pre_attn_scalar=8, attn_logit_softcapping=1.5)
    theirs, _ = functional_call(Gemma2Attention(settings, 0), projections(layer), (u, rope(), mask(6)))
    assert_same(layer(u, ctx), theirs, [u, *layer.parameters()])


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_differential_attention_matches_diffllama(kv_heads):
    layer, m, ctx, u = mixer32(f"--layers_config d --n_kv_heads {kv_heads} --no_qk_norm --no_scalable_softmax")
    oracle = DiffLlamaAttention(hf.DiffLlamaConfig(**SHAPE, num_key_value_heads=kv_heads, rms_norm_eps=1e-6), 1)

    def signal_heads_first(linear):  # it pairs head h with head h + H/2
        return linear.weight.view(kv_heads // 2, 2, -1, 16).transpose(0, 1).reshape(-1, 16)

    weights = {f"{name}_proj.weight": signal_heads_first(getattr(m, name)) for name in "qkv"}
    weights["o_proj.weight"] = layer.out.weight * m.finish.head_norm.gain.flatten() / (1 - oracle.lambda_init)
    weights |= {f"lambda_{name}": x for name, x in zip(("q1", "k1", "q2", "k2"), m.lambdas, strict=True)}
    theirs, _ = functional_call(oracle, weights, (u, no_rope(), mask()))
    assert_same(layer.out(m(u, ctx).flatten(2)), theirs, [u, *m.parameters()])


def test_latent_keys_and_values_match_deepseek():
    layer, m, ctx, u = mixer32(f"--layers_config A --rope_type none {BARE}")
    sizes = dict(kv_lora_rank=16, q_lora_rank=None, qk_nope_head_dim=4, qk_rope_head_dim=2, v_head_dim=8)
    settings = hf.DeepseekV3Config(hidden_size=16, num_attention_heads=4, num_key_value_heads=4, **sizes)
    settings._attn_implementation = "eager"
    oracle = deepseek.DeepseekV3Attention(settings, 0)
    oracle.scaling = 0.5
    a1, b1, a2, b2 = m.lambdas
    weight = (a1 @ b1).exp() - (a2 @ b2).exp() + 0.8 - 0.6 * math.exp(-0.3)
    values, out = m.v.weight.view(2, 8, 16).repeat_interleave(2, 0), layer.out.weight.view(16, 2, 8)
    weights = {
        "q_proj.weight": F.pad(m.q.weight.view(4, 4, 16), (0, 0, 0, 2)).flatten(0, 1),  # its RoPE channels are 0
        "kv_a_proj_with_mqa.weight": F.pad(m.latent[0].weight, (0, 0, 0, 2)),
        "kv_a_layernorm.weight": m.latent[1].gain,
        "kv_b_proj.weight": torch.cat([m.k.weight.view(4, 4, 16), values], 1).flatten(0, 1),
        "o_proj.weight": torch.stack([out, -weight * out], 2).flatten(1),  # signal - lambda * noise
    }
    theirs, _ = functional_call(oracle, weights, (u, no_rope(2), mask()))
    assert_same(layer(u, ctx), theirs, [u, *layer.parameters()])


@pytest.mark.parametrize(("letter", "taps"), [("c", 4), ("C", 2)])
def test_compressed_convolutional_attention_matches_zaya(letter, taps):
    _, m, ctx, u = mixer32(f"--layers_config {letter} --n_kv_heads 2 --rope_type none {BARE}")
    settings = hf.ZayaConfig(**SHAPE, num_key_value_heads=2, cca_time0=taps, cca_time1=taps)
    first, second, temperature = m.convolve.over_time, m.convolve.within_heads, m.convolve.temperature[:, 0]
    weights = {"q_proj.weight": m.q.weight, "k_proj.weight": m.k.weight, "v_proj_current.weight": m.v.weight}
    weights |= {"v_proj_delayed.weight": m.v_previous.weight}
    for name, conv in ("depthwise", first), ("grouped", second):
        weights[f"conv_qk_{name}.weight"] = conv.weight
        weights[f"conv_qk_{name}.bias"] = torch.zeros(48) if conv.bias is None else conv.bias
    q, k, v = functional_call(zaya.ZayaCCAProjection(settings, 0), weights, (u, None))
    q, k = functional_call(zaya.ZayaQKNorm(settings), {"temp": temperature.exp() if taps == 4 else temperature}, (q, k))
    ours, theirs = torch.cat(m.queries_keys_values(u, ctx), 2), torch.cat([q, k, v], 2)
    start = letter == "C"  # it pads once, so its first token sees the first convolution's bias; we pad twice
    assert_same(ours[:, start:], theirs[:, start:], [u, *m.parameters()])


def test_the_deep_router_matches_zaya():
    model, u = tiny("--layers_config ww --moe --moe_router_type dragon", torch.float32), torch.randn(2, T, 16)
    routers, ctx = [block.mlp.router for block in model.blocks], model.context(tokens(2, T))
    ours = [router(u, ctx) for router in routers][1]
    norm, fc1, _, fc2, _, out = routers[1].mlp
    weights = {"norm.weight": norm.gain, "fc1.weight": fc1.weight, "fc2.weight": fc2.weight}
    weights |= {"out_proj.weight": out.weight, "fc1.bias": torch.zeros(256), "fc2.bias": torch.zeros(256)}
    state = u @ routers[1].down.weight.T + routers[1].keep * (u @ routers[0].down.weight.T)
    theirs = functional_call(zaya.ZayaRouterMLP(256, 2, 1e-6), weights, state)
    assert_same(ours, theirs, [routers[0].down.weight, *routers[1].parameters()])


def test_the_indexer_scores_keys_as_deepseek_does(monkeypatch):
    _, m, _, u = mixer32("--layers_config s")
    index, sizes = m.sparse, dict(index_n_heads=2, index_head_dim=8, q_lora_rank=16, qk_rope_head_dim=2)
    oracle = deepseek_sparse.DeepseekV32Indexer(hf.DeepseekV32Config(hidden_size=16, **sizes), 0)
    monkeypatch.setattr(deepseek_sparse, "select_indexer_tokens", lambda scores, *_, **__: scores)
    monkeypatch.setattr(deepseek_sparse, "prepare_indexer_keys", lambda keys, *_, **__: keys)
    monkeypatch.setattr(type(oracle), "forward", type(oracle).forward.__wrapped__)  # without its no_grad
    weights = {"wq_b.weight": index.q[2].weight, "wk.weight": index.k.weight, "k_norm.weight": index.k_gain}
    weights |= {"k_norm.bias": index.k_bias, "weights_proj.weight": index.head_weights.weight}
    latent = rms(u @ index.q[0].weight.T, index.q[1].gain)
    theirs = functional_call(oracle, weights, (u, latent, no_rope(2), mask()))
    assert_same(index.index(u), theirs, [u, *index.parameters()])


def test_the_dynamic_mask_matches_doge():
    layer, m, ctx, u = mixer32("--layers_config m --n_kv_heads 2 --no_mixer_gn")
    oracle = DogeAttention(hf.DogeConfig(**SHAPE, num_key_value_heads=2, keep_window_size=5, rms_norm_eps=1e-6), 0)
    own = oracle.prepare_dynamic_mask
    oracle.prepare_dynamic_mask = lambda dt_states, **rest: own(dt_states=dt_states.log(), **rest)  # its bias is exp
    weights = projections(layer) | {"A": m.sparse.A, "dt_proj.weight": m.sparse.proj.weight}
    weights |= {"q_norm.weight": m.q_norm.gain, "k_norm.weight": m.k_norm.gain}
    theirs, _ = functional_call(oracle, weights, (u, rope(), mask()))
    assert_same(layer(u, ctx), theirs, [u, *layer.parameters()])


@pytest.mark.filterwarnings("ignore:Triton is not supported")
def test_native_sparse_attention_matches_fla():
    from fla.ops.nsa import naive

    _, m, ctx, u = mixer32("--layers_config n --n_kv_heads 2 --nsa_block_size 3 --nsa_topk 5 --no_mixer_gn")
    q, k, v = m.queries_keys_values(u, ctx)
    k_mean, v_mean = (x.unflatten(1, (-1, 3)).mean(2) for x in (k, v))
    coarse, _ = naive.naive_nsa_compression(q, k_mean, v_mean, 3, 8**-0.5)
    chosen = naive.naive_nsa_topk(q, k_mean, 5, 3, 8**-0.5)
    fine = naive.naive_nsa_selection(q, k, v, chosen, 3, 8**-0.5)
    near = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask(3), enable_gqa=True)
    gates = (u @ m.sparse.gates.weight.T).sigmoid().view(2, T, 4, 3, 1).unbind(3)
    theirs = gates[0] * coarse + gates[1] * fine + gates[2] * near.transpose(1, 2)
    assert_same(m(u, ctx), theirs, [u, *m.parameters()])


def test_gated_deltanet_matches_qwen3_next():
    layer, m, ctx, u = mixer32("--layers_config g --legacy_gate --no_mixer_gn", 70)
    heads = dict(linear_num_key_heads=4, linear_num_value_heads=4, linear_key_head_dim=4, linear_value_head_dim=8)

    def by_head(*linears):
        return torch.cat([linear.weight.view(4, -1, 16) for linear in linears], 1).flatten(0, 1)

    weights = {"in_proj_qkvz.weight": by_head(m.q, m.k, m.v, m.finish.gate), "in_proj_ba.weight": by_head(m.beta, m.dt)}
    weights |= {"conv1d.weight": torch.cat([conv.weight for conv in m.convs]), "out_proj.weight": layer.out.weight}
    weights |= {"dt_bias": m.dt_bias[:, 0], "A_log": m.A_log[:, 0], "norm.weight": m.finish.pre_norm.gain}
    theirs = functional_call(Qwen3NextGatedDeltaNet(hf.Qwen3NextConfig(hidden_size=16, **heads), 0), weights, u)
    assert_same(layer(u, ctx), theirs, [u, *layer.parameters()])


def test_mamba2_matches_transformers():
    layer, m, ctx, u = mixer32("--layers_config 2 --legacy_gate --no_mixer_gn", 70)
    sizes = dict(num_heads=4, head_dim=8, state_size=8, n_groups=1, chunk_size=32, layer_norm_epsilon=1e-6)
    weights = {"in_proj.weight": torch.cat([x.weight for x in (m.finish.gate, m.x, m.B, m.C, m.dt)])}
    weights |= {"conv1d.weight": torch.cat([conv.weight for conv in m.convs]), "out_proj.weight": layer.out.weight}
    weights |= {"dt_bias": m.dt_bias, "A_log": m.A_log, "D": m.skip.flatten(), "norm.weight": m.finish.post_norm.gain}
    theirs = functional_call(Mamba2Mixer(hf.Mamba2Config(hidden_size=16, use_conv_bias=False, **sizes), 0), weights, u)
    assert_same(layer(u, ctx), theirs, [u, *layer.parameters()])


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("active", "gated"), [(1, False), (3, False), (2, True)])
def test_experts_match_nemotron_and_deepseek(active, gated, grouped):
    form = "--mlp_type gated" if gated else "--moe_routed_input_dim 8"
    model = tiny(f"--moe --moe_num_routed_experts 6 --moe_num_active_experts {active} {form}", torch.float32)
    model.fast = frozenset(["grouped"] * grouped)
    moe, u = model.blocks[0].mlp, torch.randn(2, T, 16, requires_grad=True)
    moe.bias.normal_(0, 0.1)[4] = -9  # an idle expert
    sizes = dict(hidden_size=16, n_routed_experts=6, num_experts_per_tok=active, moe_intermediate_size=16, n_group=1)
    sizes |= dict(topk_group=1, routed_scaling_factor=2.5, norm_topk_prob=active > 1)
    weights = {
        "gate.weight": moe.router.weight,
        "gate.e_score_correction_bias": moe.bias,
        "experts.down_proj": moe.down,
    }
    weights["shared_experts.down_proj.weight"] = moe.shared.down.weight
    if gated:
        oracle = deepseek.DeepseekV3MoE(hf.DeepseekV3Config(**sizes, n_shared_experts=1))
        weights["experts.gate_up_proj"] = torch.cat([moe.up, moe.gate], 1)
        weights["shared_experts.gate_proj.weight"] = moe.shared.up.weight
        weights["shared_experts.up_proj.weight"] = moe.shared.gate.weight
    else:
        oracle = NemotronHMoE(hf.NemotronHConfig(**sizes, moe_latent_size=8, moe_shared_expert_intermediate_size=16))
        weights |= {"experts.up_proj": moe.up, "shared_experts.up_proj.weight": moe.shared.up.weight}
        weights |= {"fc1_latent_proj.weight": moe.enter.weight, "fc2_latent_proj.weight": moe.leave.weight}
    theirs = functional_call(oracle, weights, u)
    assert_same(moe(u, model.context(tokens(2, T))), theirs, [u, *moe.parameters()])


def test_the_schedule_matches_transformers_one_step_ahead():
    cfg = tiny("--steps 50 --warmup_iters 7").cfg
    up, down = dragon.ramps(cfg, 50)
    for shape in ("linear", "cosine", "1-sqrt"):
        sgd = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
        (theirs,) = hf.get_wsd_schedule(sgd, 7, 10, num_training_steps=50, decay_type=shape).lr_lambdas
        for step in range(50):
            assert dragon.wsd(step, 50, up, down, shape) == pytest.approx(theirs(step + (step < 7)))
