"""The variants that no library implements, against their formulas written out token by token in fp64."""

import math

import pytest
import torch
import torch.nn.functional as F
from dragon_support import assert_same, causal_conv, delta_loop, first_mixer, rms, tiny, tokens, turn

import train_dragon as dragon

BARE = "--no_mixer_gn --no_qk_norm --no_scalable_softmax --rope_type none"


def times(x, linear, *shape):
    return (x @ linear.weight.T).unflatten(-1, shape or (-1,))


def previous(x):
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)


def token_shift(x, u, module):
    alpha = times(u, module.proj).sigmoid()[..., None]
    return torch.cat([x[:, :1], (alpha * previous(x) + (1 - alpha) * x)[:, 1:]], 1)


def attention(q, k, v, keys=lambda b, t, h: range(t + 1), bias=None):
    """One query at a time, over the keys that `keys` lists."""
    out = []
    for b, t, h in ((b, t, h) for b in range(len(q)) for t in range(q.size(1)) for h in range(q.size(2))):
        js = list(keys(b, t, h))
        logits = k[b, js, h * k.size(2) // q.size(2)] @ q[b, t, h] / q.size(-1) ** 0.5
        out.append((logits + (0 if bias is None else bias[b, t, js])).softmax(0) @ v[b, js, h * v.size(2) // q.size(2)])
    return torch.stack(out).view(*q.shape[:3], -1)


def test_every_step_of_the_attention_pipeline_in_order():
    steps = "--use_value_embedding --token_shift_attn --token_conv1d_attn --rope_type p-rope --xsa --slw_window 7"
    layer, ctx, u = first_mixer(f"--layers_config V --n_heads 6 --num_signal_heads_diff 4 --gate_attn {steps}", 10)
    m = layer.parts[0]
    q = times(u, m.q, 6, 8)
    k, v = (torch.einsum("bthr,btrk->bthk", times(u, x.a, 2, 2), times(u, x.b, 2, 8)) / 2 for x in (m.k, m.v))
    v = v + m.value_embedding.scale * m.value_embedding.table[ctx.ids].view(2, 10, 2, 8)
    k, v = token_shift(k, u, m.shifts[0]), token_shift(v, u, m.shifts[1])
    q, k, v = (F.silu(causal_conv(x, conv.weight)) for x, conv in zip((q, k, v), m.convs, strict=True))
    t = torch.arange(10.0, dtype=u.dtype)[:, None, None]
    angles = t * 1e4 ** (-torch.arange(3) / 4)
    q, k = turn(rms(q, m.q_norm.gain), angles), turn(rms(k, m.k_norm.gain), angles)
    out = attention(q * m.softmax_scale * (t + 1).clamp(max=7).log(), k, v, lambda b, t, h: range(max(0, t - 6), t + 1))
    own = F.normalize(v, dim=-1).repeat_interleave(3, 2)
    out = out - (out * own).sum(-1, keepdim=True) * own
    weight = times(u, m.lambda_proj).sigmoid()[:, :, [0, 0, 1, 1], None]
    out = (out[:, :, [0, 1, 3, 4]] - weight * out[:, :, [2, 2, 5, 5]]) * F.silu(times(u, m.finish.gate, 4, 8))
    assert_same(m(u, ctx), rms(out, m.finish.head_norm.gain), [u, *m.parameters()], 1e-6)


def test_resformer_mixes_in_the_first_layers_values():
    model = tiny(f"--layers_config ff --resformer --n_heads 3 --num_signal_heads_diff 2 {BARE}")
    first, m = (block.mixer.parts[0] for block in model.blocks)
    ctx, (u0, u) = model.context(tokens(2, 6)), torch.randn(2, 2, 6, 16, dtype=torch.float64)
    first(u0, ctx)
    v = m.value_mix[0] * times(u0, first.v, 1, 8) + m.value_mix[1] * times(u, m.v, 1, 8)
    out, (a1, b1, a2, b2) = attention(times(u, m.q, 3, 4), times(u, m.k, 3, 4), v), m.lambdas
    weight = (a1 @ b1).exp() - (a2 @ b2).exp() + 0.8 - 0.6 * math.exp(-0.6)
    assert first.value_mix is None
    assert_same(m(u, ctx), out[:, :, :2] - weight * out[:, :, 2:], [first.v.weight, *m.parameters()], 1e-6)


def test_r_reads_the_previous_layers_keys_and_averages_its_halves():
    model = tiny(f"--layers_config wr {BARE}")
    first, layer = (block.mixer for block in model.blocks)
    ctx, (u0, u) = model.context(tokens(2, 9)), torch.randn(2, 2, 9, 16, dtype=torch.float64)
    first(u0, ctx)
    k, v = (times(u0, x, 4, 8) for x in (first.parts[0].k, first.parts[0].v))
    out = attention(times(u, layer.parts[0].q, 4, 8), k, v, lambda b, t, h: range(max(0, t - 5), t + 1))
    theirs = times((out + layer.parts[1](u, ctx)).flatten(2) / 2, layer.out)
    assert_same(layer(u, ctx), theirs, [first.parts[0].k.weight, first.parts[0].v.weight, *layer.parameters()])


def test_mixture_of_blocks_takes_its_own_block_and_the_best_earlier_ones():
    layer, ctx, u = first_mixer(f"--layers_config b --nsa_block_size 2 --nsa_topk 3 --n_kv_heads 2 {BARE}", 13)
    m = layer.parts[0]
    q, k, v = times(u, m.q, 4, 8), times(u, m.k, 2, 8), times(u, m.v, 2, 8)

    def keys(b, t, h):
        ranked = sorted(range(t // 2), key=lambda n: -(q[b, t, h] @ k[b, 2 * n : 2 * n + 2, h // 2].mean(0)).item())
        return [j for j in range(t + 1) if j // 2 in (t // 2, *ranked[:2])]

    assert_same(m(u, ctx), attention(q, k, v, keys), [u, *m.parameters()])


def test_the_indexer_picks_the_keys_and_learns_through_their_logits():
    layer, ctx, u = first_mixer(f"--layers_config s {BARE}", 13)
    m = layer.parts[0]
    index = m.sparse.index(u)

    def keys(b, t, h):
        return sorted(range(t + 1), key=lambda j: (index[b, t, j].item(), j))[-5:]

    theirs = attention(*(times(u, x, 4, 8) for x in (m.q, m.k, m.v)), keys, index - index.detach())
    assert_same(m(u, ctx), theirs, [u, *m.parameters()])


@pytest.mark.parametrize("letter", "smb")
def test_selecting_everything_is_dense_attention(letter):
    layer, ctx, u = first_mixer(f"--layers_config {letter} --dsa_topk 99 --nsa_topk 99 {BARE}", 9)
    m = layer.parts[0]
    if letter == "m":
        m.sparse.A.data.zero_()
    torch.testing.assert_close(m(u, ctx), attention(*(times(u, x, 4, 8) for x in (m.q, m.k, m.v))))


def test_kimi_delta_with_every_switch():
    switches = "--use_value_embedding --token_shift_gdn --rope_gdn rope --kda_allow_neg_eigval --kda_num_v_heads 8"
    layer, ctx, u = first_mixer(f"--layers_config k --n_kv_heads_gdn 2 --legacy_gate --gate_type kimi {switches}")
    m = layer.parts[0]
    q, k, v = times(u, m.q, 4, 4), times(u, m.k, 2, 4), times(u, m.v, 8, 8)
    v = v + m.value_embedding.scale * m.value_embedding.table[ctx.ids].view_as(v)
    k, v = token_shift(k, u, m.shifts[0]), token_shift(v, u, m.shifts[1])
    q, k, v = (F.silu(causal_conv(x, conv.weight)) for x, conv in zip((q, k, v), m.convs, strict=True))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k.repeat_interleave(2, 2)))
    dt = F.softplus(times(times(u, m.dt[0]), m.dt[1], 4, 4) + m.dt_bias)
    angles = (dt.mean(-1, keepdim=True) * math.pi * times(u, m.rotation.proj).tanh()[:, :, None]).cumsum(1)
    inputs = turn(q, angles) / 2, turn(k, angles), -m.A_log.exp() * dt, 2 * times(u, m.beta).sigmoid()
    q, k, log_alpha, beta = (x.repeat_interleave(2, 2) for x in inputs)
    gate = (times(times(u, m.finish.gate[0]), m.finish.gate[1]) + m.finish.gate_bias).sigmoid().view_as(v)
    theirs = rms(rms(delta_loop(q, k, v, log_alpha, beta), m.finish.pre_norm.gain) * gate, m.finish.head_norm.gain)
    assert_same(m(u, ctx), theirs, [u, *m.parameters()])


@pytest.mark.parametrize(("letter", "R", "derf"), [("3", 1, False), ("3", 1, True), ("M", 3, False)])
def test_mamba3_matches_its_recurrence(letter, R, derf):
    flags = f"--mamba_mimo_dim 3 --mamba_ngroups 2 --mamba3_postgate_norm --no_mixer_gn --mamba3_derf {derf}"
    layer, ctx, u = first_mixer(f"--layers_config {letter} {flags}", 70)
    m = layer.parts[0]
    dt, share = F.softplus(times(u, m.dt) + m.dt_bias), times(u, m.trapezoid).sigmoid()
    alpha = (-dt * F.softplus(times(u, m.A)).clamp(min=1e-4)).exp()
    angles = (dt[..., None] * math.pi * times(u, m.rotation.proj).tanh()[:, :, None]).cumsum(1)[:, :, :, None]

    def prepared(i, linear):
        x, n = times(u, linear, 2, R, 8), m.norms[i]
        x = n.gain * torch.erf(n.a * x + n.c) + n.bias if derf else rms(x, n.gain)
        return turn(x.repeat_interleave(2, 2) + m.biases[:, i], angles)

    b, c, x = prepared(0, m.B), prepared(1, m.C), times(u, m.x, 4, 1, 8) * (m.x_ranks if R > 1 else 1)
    state, last, out = 0, 0, []
    for t in range(70):
        a, d, s, write = *(y[:, t, :, None, None] for y in (alpha, dt, share)), b[:, t].mT @ x[:, t]
        state, last = a * state + (1 - s) * d * a * last + s * d * write, write
        out.append(c[:, t] @ state + m.skip * x[:, t])
    y = torch.stack(out, 1)
    y = (
        m.out_ranks * y * F.silu(m.z_ranks * times(u, m.z, 4, 1, 8))
        if R > 1
        else y * F.silu(times(u, m.finish.gate, 4, 1, 8))
    )
    assert_same(m(u, ctx).flatten(2), rms(y.sum(3).flatten(2), m.finish.post_norm.gain), [u, *m.parameters()])


def test_mamba3_without_its_switches_is_mamba2():
    off = "--no_mamba3_rope --mamba3_remove_BC_bias --no_mamba3_is_id_rms --no_mamba3_is_A_dd --no_mamba3_add_trapezoid"
    third, second = tiny(f"--layers_config 3 --no_mamba3_remove_conv {off}"), tiny("--layers_config 2")
    assert torch.equal(third(tokens(2, 20)), second(tokens(2, 20)))


def test_mimo_at_rank_one_is_mamba3_with_its_own_gate():
    mimo, third = tiny("--layers_config M --mamba_mimo_dim 1"), tiny("--layers_config 3 --legacy_gate")
    weights = {name.replace("finish.gate", "z"): x for name, x in third.state_dict().items()}
    mimo.load_state_dict({name: weights.get(name, torch.ones_like(x)) for name, x in mimo.state_dict().items()})
    torch.testing.assert_close(mimo(tokens(2, 20)), third(tokens(2, 20)))


@pytest.mark.parametrize("first", [True, False])
def test_a_centred_headwise_gate_and_the_head_norm_in_either_order(first):
    flags = f"--gate_type headwise --gate_act sigmoid --zero_centered_gate --gate_before_norm {first}"
    layer, _, u = first_mixer(f"--layers_config g --zero_centered_gamma --eps_rmsnorm 0.5 {flags}")
    end, y = layer.parts[0].finish, torch.randn(2, 21, 4, 8, dtype=u.dtype)
    gate, gain = (times(u, end.gate) + 1.15).sigmoid()[..., None], 1 + end.head_norm.gain
    assert_same(end(y, u), rms(y * gate, gain, 0.5) if first else rms(y, gain, 0.5) * gate, [u, *end.parameters()])


@pytest.mark.parametrize("form", [1, 2, 3, 4])
def test_seednorm(form):
    n = tiny(f"--normalization_type seednorm --seednorm_type {form} --seednorm_rank 2").final_norm
    x = torch.randn(5, 16, dtype=torch.float64, requires_grad=True)
    gain = {
        1: lambda: (x @ n.beta).tanh()[:, None] * n.alpha + n.gain,
        2: lambda: times(x, n.proj).tanh() * n.alpha + n.gain,
        3: lambda: times(times(x, n.proj[0]), n.proj[1]).tanh() + n.gain,
        4: lambda: F.silu(times(times(x, n.proj[0]), n.proj[1]) + 1.15),
    }[form]()
    assert_same(n(x), rms(x, gain), [x, *n.parameters()])


def test_fan_linked_to_stem():
    model = tiny("--layers_config ww --mlp_type fan --mlp_linking --layers_stem_config 01")
    (fan, stem), ctx = (block.mlp for block in model.blocks), model.context(tokens(2, 5))
    u0, u1 = torch.randn(2, 2, 5, 16, dtype=torch.float64)
    z = times(u0, fan.periodic)
    hidden, keep = torch.cat([z.cos(), z.sin(), times(u0, fan.up).relu() ** 2], -1), stem.link.sigmoid()
    second = F.silu(times(keep * u1 + (1 - keep) * hidden[..., :16], stem.up)) * stem.table[ctx.ids]
    assert (z.size(-1), hidden.size(-1)) == (6, 64)
    theirs = times(hidden, fan.down) + times(second, stem.down)
    assert_same(fan(u0, ctx) + stem(u1, ctx), theirs, [*fan.parameters(), *stem.parameters()])


def test_cosnet():
    linear, x = tiny("--cosnet").blocks[0].mlp.up, torch.randn(5, 16, dtype=torch.float64)
    net = linear.cosnet
    inner = (net.frequency[0] * (x @ net.down.T) + net.phase[0]).cos()
    theirs = times(x, linear) + (net.frequency[1] * (inner @ net.mix.T) + net.phase[1]).cos() @ net.up.T
    assert_same(linear(x), theirs, linear.parameters())


def residual(flags, *shape):
    model = tiny(flags)
    x = torch.randn(2, 5, *shape, dtype=torch.float64, requires_grad=True)
    return model.blocks[0].mlp_residual, x, model.context(tokens(2, 5))


P, DEPTH = torch.tensor(0.5), torch.tensor(2.0)


def test_the_geodesic_update_turns_by_its_angle_and_keeps_the_length():
    form, x, ctx = residual("--geodesic_update", 16)
    out, y = form(x, torch.sin, P, DEPTH, ctx), x.sin()
    tangent = y - F.normalize(x, dim=-1) * (F.normalize(x, dim=-1) * y).sum(-1, keepdim=True)
    ratio = (tangent.norm(dim=-1) / x.norm(dim=-1)).clamp(max=math.pi / 4)
    angle = 0.5 * ((form.scale * ratio + form.offset) / 2).clamp(max=math.pi / 4)[..., None]
    theirs = x * angle.cos() + x.norm(dim=-1, keepdim=True) * F.normalize(tangent, dim=-1) * angle.sin()
    assert_same(out, theirs, [x, *form.parameters()])
    torch.testing.assert_close(out.norm(dim=-1), x.norm(dim=-1))


def test_deep_delta_at_beta_one_writes_its_values_along_k():
    form, x, ctx = residual("--ddl_type extended", 16, 4)
    form.beta.weight.data.zero_(), form.beta_bias.data.zero_()
    read = causal_conv(x, form.read.conv.weight) @ form.read.weights
    k, v = (
        F.normalize(rms(read, form.norm.gain).sin(), dim=-1),
        4 * (times(read, form.value) + form.value_bias).sigmoid(),
    )
    out = form(x, torch.sin, None, DEPTH, ctx)
    torch.testing.assert_close(torch.einsum("btdc,btd->btc", out, k), v)
    assert (torch.linalg.matrix_rank(out - x, atol=1e-9) == 1).all()
    torch.testing.assert_close(form(x, torch.sin, P, DEPTH, ctx), (out + x) / 2)


def test_virtual_width():
    form, x, ctx = residual("--vwn --use_uscaling --uscaling_tau 0.36", 3, 8)
    rows = form.static + form.dynamic_scale * (rms(x, form.slot_norm.gain) @ form.dynamic / 8**0.5).tanh()
    y = rms(torch.einsum("btnm,btnk->btmk", rows[..., :2], x).flatten(2), form.norm.gain).sin().view(2, 5, 2, 8)
    theirs = 0.8 * torch.einsum("btni,btnk->btik", rows[..., 2:5], x) + 0.6 * 0.5 * rows[..., 5:] @ y
    assert_same(form(x, torch.sin, P, DEPTH, ctx), theirs, [x, *form.parameters()], 1e-6)


def test_virtual_width_with_as_many_slots_as_pieces_starts_as_the_plain_residual():
    model = dragon.build_model(dragon.Config(preset="smoke", d_model=16, vwn=True, vwn_n=2))
    x = torch.randn(2, 5, 16)
    out = model.blocks[0].mlp_residual(x.view(2, 5, 2, 8), torch.sin, None, DEPTH, None)
    torch.testing.assert_close(out.flatten(2), x + rms(x).sin())


def test_prores_wakes_shallow_layers_first_and_layer_norm_scaling_shrinks_deep_inputs():
    model, ids = tiny("--layers_config www --prores --prores_warmup_iters 10 --layer_norm_scaling"), tokens(2, 5)
    model.set_step(15)
    x, ctx = model.embedding[ids], model.context(ids)
    for i, (block, p) in enumerate(zip(model.blocks, (1, 0.75, 0.5), strict=True)):
        x = x + p * block.mixer(rms(x, block.mixer_residual.norm.gain) / (i + 1) ** 0.5, ctx)
        x = x + p * block.mlp(rms(x, block.mlp_residual.norm.gain) / (i + 1) ** 0.5, ctx)
    assert_same(model.features(ids), rms(x, model.final_norm.gain), [model.embedding, *model.blocks.parameters()])


def test_ngram_embeddings_hash_the_last_tokens():
    flags = "--ngram_embeddings --ngram_embeddings_neighbor 3 --ngram_embeddings_channels 2 --normalize_embeddings"
    model, ids = tiny(f"--prores --no_final_norm {flags}"), tokens(1, 6)  # faded out, the blocks change nothing
    x, row = model.embedding[ids[0]], ids[0].tolist()
    for j, (order, ngram) in enumerate(zip((2, 2, 3, 3), model.ngrams, strict=True)):
        index = [sum(row[t - a] * 128**a for a in range(order) if a <= t) % (129 + 2 * j) for t in range(6)]
        assert ngram.table.shape == (129 + 2 * j, 4)
        x = x + times(ngram.table[index], ngram.proj)
    assert_same(model.features(ids)[0], 4 * F.normalize(x / 5, dim=-1), [model.embedding, *model.ngrams.parameters()])


def test_a_reduced_cosine_head_and_the_geo_loss():
    model = tiny("--reduce_lm_head 8 --normalize_lm_head --logits_scaling_ngpt --geo_loss_coeff 1")
    ids, targets = tokens(2, 2, 5)
    cosines = F.cosine_similarity(times(model.features(ids), model.reduce)[:, :, None], model.lm_head[:32], dim=-1)
    assert_same(model(ids), model.temperature.exp() * cosines * model.logit_scale[:32, 0], model.parameters())
    torch.testing.assert_close(model(ids, targets)[1], (1 - cosines.gather(2, targets[..., None])).sum())
    plain = tiny("--geo_loss_coeff 1")
    angles = 1 - F.cosine_similarity(plain.features(ids), plain.embedding[targets], dim=-1)
    assert_same(plain(ids, targets)[1], angles.sum(), [plain.embedding, *plain.blocks.parameters()])


def test_a_patch_is_the_mean_of_its_tokens_and_predicts_each_of_the_next():
    model, ids = tiny("--prores"), tokens(2, 12)
    x = model.embedding[ids[:, :9]].view(2, 3, 3, 16).mean(2)
    logits = (rms(x, model.final_norm.gain) @ model.lm_head[:32].T).repeat_interleave(3, 1)
    theirs = F.cross_entropy(logits.mT, ids[:, 3:], reduction="none")
    assert_same(model(ids[:, :9], ids[:, 3:], 3)[0], theirs, [model.embedding, model.lm_head])


@pytest.mark.parametrize(
    ("flags", "windows"),
    [
        ("", [0, 0, 0, 0, 0]),
        ("--slw_window 9", [9, 9, 9, 9, 9]),
        ("--slw_warmup_iters 0.5 --slw_start 8 --slw_end 60 --slw_increment 16", [16, 32, 48, 60, 60]),
        ("--slw_warmup_iters 0.4 --slw_start 8 --slw_end 64 --complete_slw", [8, 16, 32, 64, 64]),
    ],
)
def test_the_window_warms_up(flags, windows):
    cfg = tiny(f"--steps 100 {flags}").cfg
    assert [dragon.window_at(cfg, step) for step in (0, 10, 25, 50, 99)] == windows


def test_the_geo_loss_ramps_up_and_down():
    ramps = "--geo_loss_offset_iters 10 --geo_loss_warmup_iters 20 --geo_loss_decay_iters 40"
    cfg = tiny(f"--steps 100 --geo_loss_coeff 2 {ramps}").cfg
    assert [dragon.geo_weight_at(cfg, step) for step in (0, 10, 20, 30, 60, 80)] == [0, 0, 1, 2, 2, 1]
