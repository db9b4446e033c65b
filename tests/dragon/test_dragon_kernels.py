"""Attention, the two scans and the experts' matmul against token loops, dense softmax and the fast kernels."""

import weakref

import pytest
import torch
import torch._dynamo  # it notes Tensor's attributes once, which must not be while a test has replaced is_cpu
import torch.nn.functional as F
from dragon_support import assert_same, causal_conv, config, delta_loop, gap, rms, tiny, tokens
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

import train_dragon as dragon
from common.devices import Machine
from support import launch


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(dragon, "SPAN", 128)


def context(T, segmented, window=None, fast=()):
    starts = torch.zeros(2, T, dtype=torch.bool)
    starts[0, [t for t in (5, 6, 64, 100) if t < T]] = starts[1, [t for t in (63, 129, 300) if t < T]] = True
    return dragon.make_context(tokens(2, T), starts if segmented else None, window, fast=frozenset(fast))


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("segmented", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("T", "K", "decay"), [(3, 4, 1), (128, 4, 0.02), (150, 40, 0.3), (70, 4, 60)])
def test_delta_rule_matches_the_recurrence(T, K, decay, per_channel, segmented):
    q, k, v, g, beta = inputs = leaves(*[(2, T, 3, n) for n in (K, K, 6)], (2, T, 3, K)[: 3 + per_channel], (2, T, 3))
    args, ctx = (q, F.normalize(k, dim=-1), v, -decay * g.abs(), 2 * beta.sigmoid()), context(T, segmented)
    assert_same(dragon.delta_rule(*args, ctx), delta_loop(*args, ctx.pos), inputs)


@pytest.mark.parametrize("size", [1, 15, 16, 17, 34, 60, 64])
@pytest.mark.parametrize(("beta", "spread"), [(1, 3), (1, 0.05), (1.99, 0.05), (1.99, 0)])
def test_triangular_inverse_in_fp32_matches_a_general_one_in_fp64_even_if_keys_repeat(size, beta, spread):
    common, own = leaves((2, 3, 1, 40), (2, 3, size, 40))
    k = F.normalize(common + spread * own, dim=-1).detach().float()
    kk = beta * k @ k.mT
    assert gap(dragon.triangular_inverse(kk), torch.linalg.inv(kk.double().tril(-1) + torch.eye(size))) < 2e-5


@pytest.mark.parametrize("compiled", [False, True])
def test_delta_rule_stays_in_fp32_both_ways_under_autocast(compiled):
    q, k, v, g, beta = inputs = [x.float() for x in leaves(*[(2, 150, 2, 4)] * 3, (2, 150, 2), (2, 150, 2))]
    args, ctx = (q, F.normalize(k, dim=-1), v, -0.05 * g.abs(), beta.sigmoid()), context(150, True)
    expected = delta_loop(*args, ctx.pos)
    wanted = torch.autograd.grad(expected.square().sum(), inputs, retain_graph=True)
    rule = torch.compile(dragon.delta_rule, backend="aot_eager", fullgraph=True) if compiled else dragon.delta_rule
    with torch.autocast("cpu", torch.bfloat16):
        out = rule(*args, ctx)
        found = torch.autograd.grad(out.square().sum(), inputs)
    assert max(map(gap, (out, *found), (expected, *wanted))) < 1e-5


@pytest.mark.parametrize("form", [dict(bias=True), dict(group=2)])
def test_a_convolution_that_the_fused_kernel_cannot_do_takes_the_plain_path(form):
    conv, x = dragon.Conv(8, **form).to_empty(device="cpu"), torch.randn(2, 9, 2, 4)
    for weight in conv.parameters():
        torch.nn.init.normal_(weight)
    assert conv.activated(x, context(9, False, fast=["conv"]), 0.0).equal(F.silu(conv(x, context(9, False))))


@pytest.mark.parametrize("segmented", [False, True])
@pytest.mark.parametrize(("T", "G", "R", "decay"), [(3, 4, 1, 1), (150, 2, 1, 0.05), (70, 1, 3, 0.3), (70, 4, 1, 60)])
def test_linear_scan_matches_the_recurrence(T, G, R, decay, segmented):
    q, k, v, g = inputs = leaves((2, T, G, R, 5), (2, T, G, R, 5), (2, T, 4, R, 6), (2, T, 4))
    ctx, state, out = context(T, segmented), 0, []
    for t in range(T):
        q_t, k_t = (x[:, t].repeat_interleave(4 // G, 1) for x in (q, k))
        keep = (-decay * g[:, t].abs()).exp() * (ctx.pos[:, t, None] > 0)
        state = keep[..., None, None] * state + k_t.mT @ v[:, t]
        out.append(q_t @ state)
    assert_same(dragon.ranked_scan(q, k, v, -decay * g.abs(), ctx), torch.stack(out, 1), inputs)


def test_violent_decay_gives_finite_gradients_in_fp32():
    q, k, v, g = inputs = [x.float() for x in leaves(*[(2, 70, 2, 4)] * 4)]
    ctx, decay = context(70, True), -500 * g.abs()
    delta = dragon.delta_rule(q, F.normalize(k, dim=-1), v, decay, g[..., 0].sigmoid(), ctx)
    out = delta + dragon.linear_scan(q, k, v, decay[..., 0], ctx)
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


def test_scans_match_transformers():
    from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    q, k, v, g, beta = inputs = [x.float() for x in leaves(*[(2, 70, 2, 4)] * 4, (2, 70, 2))]
    ctx, decay = context(70, False), -0.2 * g.abs()
    for oracle, log_alpha in (torch_recurrent_gated_delta_rule, decay[..., 0]), (recurrent_kimi_delta_attention, decay):
        theirs, _ = oracle(q, k, v, log_alpha, beta.sigmoid(), None, False, use_qk_l2norm_in_kernel=True)
        ours = dragon.delta_rule(dragon.unit_length(q, 0.5), dragon.unit_length(k), v, log_alpha, beta.sigmoid(), ctx)
        assert_same(ours, theirs, inputs, 1e-5)
    dt, A = beta.sigmoid(), torch.tensor([-0.1, -1.0])
    theirs = mamba2_chunk_scan(v, dt, A, k, q, 32)
    assert_same(dragon.linear_scan(q, k, v * dt[..., None], A * dt, ctx), theirs, [q, k, v, beta], 1e-5)


def dense_attention(q, k, v, pos, window, softcap):
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))
    logits = 0.4 * torch.einsum("bthk,bjhk->bhtj", q, k)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    segment, lag = (pos == 0).cumsum(1), torch.arange(q.size(1))[:, None] - torch.arange(q.size(1))
    visible = (lag >= 0) & (lag < (window or 1e9)) & (segment[:, :, None] == segment[:, None])
    return torch.einsum("bhtj,bjhv->bthv", logits.masked_fill(~visible[:, None], -torch.inf).softmax(-1), v)


@pytest.mark.parametrize(("softcap", "on_cpu"), [(0, True), (0, False), (1.5, True)])
@pytest.mark.parametrize("segmented", [False, True])
@pytest.mark.parametrize(("T", "window"), [(9, 2), (300, 129), (300, 130), (700, None)])
def test_attention_matches_a_dense_softmax(T, window, segmented, softcap, on_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", on_cpu)  # else the plain path of an accelerator
    q, k, v = inputs = leaves((2, T, 4, 3), (2, T, 2, 3), (2, T, 1, 6))
    ctx = context(T, segmented, window)
    theirs = dense_attention(q, k, v, ctx.pos, window, softcap)
    assert_same(dragon.attend(q, k, v, ctx.local, 0.4, softcap), theirs, inputs)


def test_a_key_keeps_the_small_gradients_of_far_queries_in_bf16():
    T, grad = 2048, torch.ones(1, 2048, 1, 2)
    grad[0, 0] = 1024  # bf16 steps by 8 there, and no later block adds half of that
    q, k, v = (torch.zeros(1, T, 1, 2, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    dragon.attend(q, k, v, dragon.make_context(torch.zeros(1, T, dtype=torch.long)).whole, 1.0).backward(
        grad.bfloat16()
    )
    assert v.grad[0, 0, 0, 0] == 1032  # 1023 + the sum of 1/t is 1031.2


def test_documents_cost_the_sparse_layers_only_the_blocks_that_they_have():
    ids = torch.zeros(1, 64, dtype=torch.long)
    blocks = dragon.KeyBlocks(dragon.make_context(ids, torch.arange(64)[None] == 20), 16)
    assert blocks.members.shape == (1, 1, 2 + 3, 64)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("T", "window", "segmented"), [(100, 7, True), (700, 300, False), (640, None, True)])
def test_flex_attention_gets_the_right_blocks_and_mask(T, window, segmented, monkeypatch):
    monkeypatch.setattr(dragon, "compiled_flex", lambda: flex_attention)
    ctx = context(T, segmented, window, ["flex"])
    ours = ctx.local.blocks
    theirs = create_block_mask(ours.mask_mod, 2, None, T, T, "cpu")
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    whole = T // 128  # torch calls a ragged last block partial; the kernels check its bounds either way
    for b, i in ((b, i) for b in range(2) for i in range(whole)):
        mine, wanted = (m.full_kv_indices[b, 0, i, : m.full_kv_num_blocks[b, 0, i]] for m in (ours, theirs))
        assert mine.tolist() == wanted.tolist()
    q, k, v = (x.detach().float() for x in leaves((2, T, 4, 16), (2, T, 2, 16), (2, T, 2, 32)))
    assert gap(dragon.attend(q, k, v, ctx.local, 0.4, 2.0), dense_attention(q, k, v, ctx.pos, window, 2.0)) < 1e-5


@pytest.mark.parametrize("letters", ["ww", "dd --intra_doc_masking", "ff --softcap_attn 5", "gk", "2M"])
def test_what_the_backward_pass_keeps_grows_linearly(letters):
    model = tiny(f"--layers_config {letters}", torch.float32)

    def kept(T):
        storages = {}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            logits = model(tokens(1, T))
        assert logits.requires_grad
        return sum(storages.values())

    assert kept(2048) < 4.5 * kept(512)


@pytest.mark.parametrize("recomputed", [False, True])
def test_the_memory_estimate_counts_the_cast_weights_that_stay_alive(recomputed):
    model = tiny(f"--layers_config ww --activation_checkpointing {recomputed}", torch.float32)
    machine, casts = Machine(config("--device cpu --precision bf16")), []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if function is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter):
                casts.append(weakref.ref(out.untyped_storage()))
            return out

    with dragon.autocast(machine), Casts():
        logits = model(tokens(1, 8))
        alive = sum(storage.nbytes() for cast in casts if (storage := cast()) is not None)
    assert logits.requires_grad and alive == dragon.copied_bytes(model, machine) > 0


@pytest.mark.parametrize("T", [2, 30])
def test_handwritten_backward_passes_match_autograd(T):
    x, weight = inputs = leaves((2, T, 6), (6, 1, 4))
    assert_same(dragon.unit_rms(x, 0.1, 0.7), rms(x, 0.7, 0.1), [x])
    conv, taps = dragon.DepthwiseConv.apply, weight[:, 0].T.flip(0)
    assert_same(conv(x, taps, None), causal_conv(x, weight), inputs)
    pos = (torch.arange(T) % 7).expand(2, T)
    assert_same(conv(x, taps, pos), torch.cat([causal_conv(part, weight) for part in x.split(7, 1)], 1), inputs)


@pytest.mark.parametrize("T", [24, 25])
def test_compiled_gains_and_taps_have_their_formulas_gradients(T):
    x, gain, weight = leaves((2, T, 3, 4), (3, 4), (12, 1, 4))
    conv, ctx = dragon.Conv(12), context(T, False)
    conv.weight = torch.nn.Parameter(weight)
    torch._dynamo.reset()
    compiled = torch.compile(lambda: dragon.with_gain(conv(x, ctx), gain), fullgraph=True, backend="aot_eager")
    assert_same(compiled(), causal_conv(x.flatten(2), conv.weight).view_as(x) * gain, [x, gain, conv.weight])


def test_grouped_matmul_matches_a_loop_with_an_idle_expert():
    x, weight = inputs = [x.float() for x in leaves((20, 16), (3, 8, 16))]
    counts = torch.tensor([13, 0, 7])
    theirs = torch.cat([x[:13] @ weight[0].T, x[13:] @ weight[2].T])
    for grouped in (False, True):
        assert_same(dragon.expert_matmul(x, weight, counts, grouped), theirs, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_grouped_matmul_compiles_in_every_precision(dtype):
    torch._dynamo.reset()
    x, weight = inputs = [x.float() for x in leaves((24, 16), (3, 8, 16))]
    compiled, counts = torch.compile(dragon.expert_matmul, backend="aot_eager"), torch.tensor([16, 0, 8])
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        ours, theirs = compiled(x, weight, counts, True), dragon.expert_matmul(x, weight, counts, False)
    assert_same(ours.float(), theirs.float(), inputs, 0.02)


@pytest.mark.parametrize("letter", "Mnb")
def test_another_count_of_documents_compiles_nothing_new(letter):
    torch._dynamo.reset()
    model, graphs, counts = tiny(f"--layers_config {letter}", torch.float32), [], []
    mixer = torch.compile(model.blocks[0].mixer, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    for length in (6, 3, 1):
        starts = torch.arange(12)[None] % length == 0
        ctx = dragon.make_context(tokens(1, 12), starts, fast=frozenset(["gdn"]))  # with fla-core's cu_seqlens
        mixer(torch.randn(1, 12, 16), ctx)
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


def test_flex_attention_stays_compiled_for_many_shapes_without_compiled_blocks():
    with torch._dynamo.config.patch(recompile_limit=8):
        dragon.compiled_flex.__wrapped__()
        assert torch._dynamo.config.recompile_limit > 100


def test_fla_kernels_match_their_twins_in_tritons_interpreter():
    lines = launch("tests/dragon/fla_worker.py", env={"TRITON_INTERPRET": "1"}).stdout.splitlines()
    assert [line.split()[0] for line in lines if line.endswith("agrees")] == ["g", "g", "g", "g", "k", "2", "M"]
    assert sum(line.startswith("fast path: fla-core's") for line in lines) == 1


def test_a_kernel_that_fails_its_trial_is_named_and_left_out(monkeypatch, capsys):
    monkeypatch.setattr(dragon, "flex", lambda q, k, v, *rest: q + k.mean() + v.mean())
    model = tiny("--layers_config w --moe --kernels fast")
    assert dragon.choose_kernels(model, Machine(config("--device cpu --precision fp32"))) == {"grouped"}
    printed = capsys.readouterr()
    assert "fast path: grouped_mm" in printed.out
    assert "plain path in place of FlexAttention" in printed.err


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", "--intra_doc_masking --softcap_attn 30"])
def test_every_fast_kernel_passes_its_trial_on_a_gpu(flags, few_settings):
    sizes = "--d_model 128 --head_dim 64 --mamba_headdim 64 --mamba_d_state 64"
    model = tiny(f"--layers_config lrdk2M --moe {sizes} {flags}", torch.float32)
    assert dragon.choose_kernels(model, Machine(model.cfg)) == {"flex", "gdn", "kda", "scan", "conv", "grouped"}
