import functools
import math
import operator
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # it notes Tensor's attributes once, which must not be while a test has replaced is_cpu
import torch.nn.functional as F
import transformers
from gpt2_support import ARCHS, assert_same, random_ids, random_model

import train_gpt2_muon as script
from common.devices import Machine
from common.weights import Weights
from support import ROOT, hub_model, launch


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        (dict(preset="smoke", arch="fela"), 199_106),
        (dict(preset="gpt2-small"), 109_403_940),
        (dict(preset="gpt2-1b"), 1_128_630_368),
        (dict(preset="gpt2-8b"), 8_184_992_128),
        (dict(preset="byte-125m"), 128_504_880),
        (dict(preset="gpt2-124m"), 124_439_808),
        (dict(preset="gpt2-small", arch="gpt2"), 124_439_808),
        (dict(preset="sprint"), 3_692_899),
        (dict(preset="sprint-wide", vocab_size=2942), 1_638_927),
        (dict(preset="distance"), 17_022_979),
        (dict(preset="distance-plain"), 475_140),
        (dict(preset="fineweb"), 586_989_780),
        (dict(preset="speedrun-124m"), 586_989_780),
        (dict(preset="speedrun-124m", value_embeds=False, ngram_order=1), 162_201_624),
    ],
)
def test_parameter_counts(flags, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in script.build_model(script.Config(**flags)).parameters()) == count


def test_a_new_width_keeps_the_head_width():
    config = script.resolve(script.Config(preset="gpt2-1b", n_embd=1024))
    assert (config.n_head, config.mlp_width, config.fno_taps) == (8, 2816, 512) and script.resolve(config) == config


@pytest.mark.parametrize("preset", script.PRESETS)
def test_every_value_of_a_preset_takes_effect(preset):
    config = script.resolve(script.Config(preset=preset))
    assert {name: getattr(config, name) for name in script.PRESETS[preset]} == script.PRESETS[preset]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("T", [37, 300])
def test_no_future_token_leaks(arch, T):
    model, ids = random_model(arch, seq_len=T, ngram_order=4), random_ids(T)
    logits = model(ids)
    for cut in (1, 2, 16, 17, T - 1):
        changed = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % 261], 1)
        gaps = (model(changed) - logits).abs().amax((0, 2))
        assert gaps[:cut].max() < 1e-10 and gaps[cut:].min() > 1e-4
        assert (model(ids[:, :cut]) - logits[:, :cut]).abs().max() < 1e-10


@pytest.mark.parametrize("shape", [(1, 1), (3, 5, 80), (2, 7, 3, 4)])
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 1e4])
def test_the_norm_equals_torchs(shape, scale):
    x = (scale * torch.randn(shape, dtype=torch.float64)).requires_grad_()
    for view in (x, x.transpose(0, -1)):
        assert_same(script.norm(view), F.rms_norm(view, view.shape[-1:], eps=1e-6), [x])


@pytest.mark.parametrize("arch", ARCHS)
def test_the_first_loss_is_near_that_of_guessing(arch):
    model, ids = (
        script.build_model(script.Config(preset="gpt2-small", arch=arch, n_layer=1, vocab_size=261)),
        random_ids(65),
    )
    assert model(ids[:, :-1], ids[:, 1:]).mean().item() == pytest.approx(math.log(261), abs=0.25)


@pytest.mark.parametrize("arch", ARCHS)
def test_recomputation_gives_the_same_gradients(arch):
    plain, recomputed, ids = random_model(arch), random_model(arch, grad_checkpoint=True), random_ids(20)
    calls = []
    recomputed.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same(recomputed(ids), plain(ids), list(recomputed.parameters()), list(plain.parameters()))
    assert len(calls) == 2


@pytest.mark.parametrize("arch", ARCHS)
def test_the_forward_pass_compiles_without_a_graph_break(arch):
    """Also at a second length, which torch then traces as a symbol."""
    torch._dynamo.reset()
    model = random_model(arch, n_layer=2)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for ids in (random_ids(20), random_ids(33)):
        assert_same(compiled(ids, ids), model(ids, ids), list(model.parameters()))
    torch._dynamo.reset()


@pytest.mark.parametrize("cut", [False, True])
def test_compiled_the_tied_table_gets_both_of_its_gradients(cut):
    """With repeated ids, and also where its two uses fall into different graphs."""
    model, ids = random_model("gpt2", n_layer=1), random_ids(20) % 7
    if cut:
        model.final_norm.forward = torch.compiler.disable(model.final_norm.forward)
    torch._dynamo.reset()
    assert_same(torch.compile(model, backend="aot_eager")(ids, ids), model(ids, ids), list(model.parameters()))


@pytest.mark.parametrize("arch", ARCHS)
def test_sampling_takes_few_lengths_and_gives_the_plain_loops_tokens(arch):
    model, lengths = random_model(arch, n_layer=1, seq_len=70, sample_tokens=80, precision="fp32"), set()
    ids, generator = [7, 8], torch.Generator().manual_seed(model.config.seed)
    for _ in range(80):
        logits = model(torch.tensor([ids[-70:]]))[0, -1, :200]
        ids.append(int(torch.multinomial((logits / 0.8).softmax(-1), 1, generator=generator)))
    model.register_forward_pre_hook(lambda _, inputs: lengths.add(inputs[0].size(1)))
    tokenizer, machine = SimpleNamespace(vocab_size=200, decode=list), Machine(model.config)
    assert script.sample(model, tokenizer, ids[:2], model.config, machine) == ids
    assert lengths == {32, 64, 70}


@pytest.mark.parametrize("recomputed", [False, True])
def test_compiled_around_fla_the_gradients_hold_and_the_head_stays_with_the_loss(recomputed, monkeypatch):
    model, ids, graphs = random_model("fela", n_layer=4), random_ids(20), []
    plain = model(ids, ids)
    monkeypatch.setattr(script, "fla_gla", torch.compiler.disable(script.chunked_gla))
    model.blocks[3].mixer.use_fla, model.config.grad_checkpoint = True, recomputed

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    with torch._dynamo.config.patch(nested_graph_breaks=True):
        assert_same(torch.compile(model, backend=backend)(ids, ids), plain, list(model.parameters()))
    assert "linear" in graphs[-1] and "cross_entropy" in graphs[-1]


@pytest.mark.parametrize(
    ("T", "M"), [(1, 4), (5, 32), (33, 32), (34, 32), (64, 1), (100, 29), (17, 32), (33, 16), (33, 17)]
)
def test_the_fft_convolution_equals_the_direct_one(T, M):
    u, taps = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, T, 3), (3, M)))
    direct = F.conv1d(F.pad(u.mT, (M - 1, 0)), taps.flip(1)[:, None], groups=3).mT
    assert_same(script.causal_convolution(u, taps), direct, [u, taps])


def recurrent_gla(q, k, v, g):
    state, out = 0, []
    for t in range(q.size(1)):
        state = g[:, t, :, None, None].exp() * state + k[:, t, :, :, None] * v[:, t, :, None, :]
        out.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) / math.sqrt(q.size(-1)))
    return torch.stack(out, 1)


@pytest.mark.parametrize(
    ("T", "chunk", "forgetting"), [(1, 4, 1), (50, 16, 0.05), (64, 16, 1), (50, 1, 1), (70, 64, 200)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-3)])
def test_chunked_gla_equals_the_recurrence(T, chunk, forgetting, dtype, tolerance):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, T, 3, 4, dtype=dtype, requires_grad=True) for _ in range(3))
    g = (-forgetting * torch.rand(2, T, 3, dtype=dtype)).requires_grad_()
    assert_same(script.chunked_gla(q, k, v, g, chunk), recurrent_gla(q, k, v, g), [q, k, v, g], tolerance=tolerance)


def test_chunked_gla_equals_fla_cores_kernel():
    pytest.importorskip("triton")
    output = launch(
        "tests/gpt2_muon/gla_kernel.py", env={"TRITON_INTERPRET": "1", "PYTHONPATH": f"{ROOT}:{ROOT}/tests"}
    ).stdout
    assert output.splitlines()[-1] == "agree"


def test_fela_is_its_formulas():
    model, ids = random_model("fela"), random_ids(40)
    rms = lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()  # noqa: E731
    x = rms(model.embed.weight[ids])
    for i, block in enumerate(model.blocks):
        u, mixer = rms(x), block.mixer
        if i == 3:
            q, k, v = ((u @ layer.weight.T).view(2, 40, 2, 32) for layer in (mixer.q, mixer.k, mixer.v))
            y = rms(recurrent_gla(q, k, v, (u @ mixer.forget.weight.T + mixer.forget_bias).sigmoid().log())).flatten(2)
        else:
            y = sum(mixer.taps[:, j] * F.pad(u, (0, 0, j, 0))[:, :40] for j in range(32))
        u = rms(x := x + y @ mixer.out.weight.T)
        x = x + (F.silu(u @ block.gate.weight.T) * (u @ block.up.weight.T)) @ block.down.weight.T
    assert_same(model(ids), rms(x) @ model.embed.weight.T, list(model.parameters()))


def test_speedrun_equals_nanochat_of_transformers():
    ours, ids = random_model("speedrun", torch.float32, value_embeds=False, ngram_order=1), random_ids(50)
    ours.stream_gains.data.fill_(1), ours.embed_gains.data.zero_()
    shape = dict(vocab_size=320, hidden_size=64, intermediate_size=256, num_hidden_layers=4, num_attention_heads=2)
    rope = {"rope_type": "default", "rope_theta": 100000.0}
    theirs = transformers.NanoChatForCausalLM(
        transformers.NanoChatConfig(**shape, num_key_value_heads=2, rope_parameters=rope)
    )
    theirs.model.embed_tokens.weight, theirs.lm_head.weight = ours.embed.weight, ours.head.weight
    for layer, block in zip(theirs.model.layers, ours.blocks, strict=True):
        a, b = layer.self_attn, block.attention
        a.q_proj, a.k_proj, a.v_proj, a.o_proj, layer.mlp.fc1, layer.mlp.fc2 = (
            b.q,
            b.k,
            b.v,
            b.out,
            block.up,
            block.down,
        )
        a.scaling *= 1.44
    assert_same(ours(ids), theirs(ids).logits[..., :261], [p for p in ours.parameters() if p.ndim == 2], tolerance=2e-4)


def test_speedruns_tables_skips_and_windows_are_their_formulas():
    T = 200
    model, ids = random_model("speedrun", seq_len=T, n_layer=5), random_ids(T, B=1)
    rms = lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()  # noqa: E731
    tokens, t = ids[0].tolist(), torch.arange(T)
    rows = [1304] + [((36313 * tokens[i]) ^ (27191 * tokens[i - 1])) % 1304 for i in range(1, T)]
    turn = torch.exp(-1j * t[:, None, None] * 100000 ** (-torch.arange(16, dtype=torch.float64) / 16))
    x = x0 = rms(model.embed.weight[tokens])
    for i, block in enumerate(model.blocks):
        x = model.stream_gains[i] * x + model.embed_gains[i] * x0 + model.ngram_gains[i] * model.ngrams[0].weight[rows]
        u, a = rms(x), block.attention
        q, k, v = ((u @ layer.weight.T).view(T, 2, 32) for layer in (a.q, a.k, a.v))
        q, k = (torch.complex(*y.chunk(2, -1)) * turn for y in (q, k))
        q, k = (1.2 * rms(torch.cat([y.real, y.imag], -1)) for y in (q, k))
        if i in (0, 2, 4):
            v = v + 3 * (u[:, :12] @ a.value_gate.weight.T).sigmoid()[..., None] * a.value_table.weight[tokens].view_as(
                v
            )
        lag = t[:, None] - t
        scores = torch.einsum("thd,shd->hts", q, k).masked_fill((lag < 0) | (lag > (128 if i < 3 else T)), -math.inf)
        x = x + torch.einsum("hts,shd->thd", (scores / 32**0.5).softmax(-1), v).flatten(1) @ a.out.weight.T
        x = x + (rms(x) @ block.up.weight.T).relu().square() @ block.down.weight.T
    assert_same(model(ids)[0], 15 * (rms(x) @ model.head.weight[:261].T / 15).tanh(), list(model.parameters()))


@pytest.mark.parametrize(("order", "lengths"), [(1, []), (3, [2, 3]), (6, [2, 3, 4, 6]), (12, [2, 3, 4, 5, 7, 9, 12])])
def test_without_attention_the_model_is_an_mlp_over_its_ngrams(order, lengths):
    model = random_model("speedrun", attention=False, n_layer=1, ngram_order=order, ngram_rows=50, softcap=0.0)
    rms = lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()  # noqa: E731
    tokens, block = (ids := random_ids(30, B=1))[0].tolist(), model.blocks[0]

    def row(t, n):
        terms = (factor * tokens[t - back] for back, factor in enumerate(script.HASH_FACTORS[:n]))
        return functools.reduce(operator.xor, terms) % 49 if t + 1 >= n else 49

    x = (model.stream_gains + model.embed_gains) * rms(model.embed.weight[tokens])
    for table, n in zip(model.ngrams, lengths, strict=True):
        x = x + model.ngram_gains * table.weight[[row(t, n) for t in range(30)]]
    x = x + (rms(x) @ block.up.weight.T).relu().square() @ block.down.weight.T
    assert_same(model(ids)[0], rms(x) @ model.head.weight[:261].T, list(model.parameters()))
    assert model.flops_per_token() == 6 * (2 * 64 * 256 + 64 * 261)


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("n", [1, 100, 260])
def test_the_softmax_in_two_parts_equals_torchs_adaptive_one(n, on_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", on_cpu)  # else the path of an accelerator
    model, ids = random_model("speedrun", n_layer=1, softcap=0.0, common_ids=n), random_ids(20)
    targets = torch.cat([torch.tensor([0, n - 1, n, 260]), random_ids(36, B=1)[0]])
    x = model.features(ids).flatten(0, 1)
    weights = {
        "head.weight": torch.cat([model.head.weight[:n], model.rare_head.weight]),
        "tail.0.0.weight": torch.eye(64, dtype=x.dtype),
        "tail.0.1.weight": model.head.weight[n:261],
    }
    theirs = torch.nn.AdaptiveLogSoftmaxWithLoss(64, 261, [n], div_value=1.0)
    expected = -torch.func.functional_call(theirs, weights, (x, targets)).output.view_as(ids)
    assert_same(model(ids, targets.view_as(ids)), expected, list(model.parameters()))


@pytest.mark.parametrize("choices", [[3, 99], [100, 260], [3, 200, script.IGNORE], [script.IGNORE]])
def test_skipping_the_rare_logits_changes_no_loss_or_gradient(choices):
    """Every weight must get a gradient even without a rare target, or ranks would wait for each other."""
    model, ids = random_model("speedrun", n_layer=1, softcap=2.0, common_ids=100), random_ids(20)
    targets, params = torch.tensor(choices)[ids % len(choices)], list(model.parameters())
    expected = F.cross_entropy(model(ids).mT, targets, reduction="none")
    assert_same(model(ids, targets), expected, params)
    assert_same(torch.compile(model, fullgraph=True, backend="eager")(ids, targets), expected, params)


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize(("T", "window"), [(1, None), (30, 5), (300, 128), (700, None), (700, 450)])
def test_fast_attention_equals_its_plain_twin(T, window, on_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", on_cpu)  # else the path of an accelerator
    qkv = [torch.randn(2, T, 2, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert_same(script.attend(*qkv, window), script.plain_attend(*qkv, window), qkv)


def test_the_fused_attention_of_long_fp32_contexts_equals_the_plain_twin():
    qkv = [torch.randn(1, 600, 2, 8, requires_grad=True) for _ in range(3)]
    assert_same(script.attend(*qkv), script.plain_attend(*qkv), qkv, tolerance=1e-5)


def test_a_key_keeps_the_small_gradients_of_far_queries_in_bf16():
    T, grad = 2048, torch.ones(1, 2048, 1, 2)
    grad[0, 0] = 1024  # bf16 steps by 8 there, and no later block adds half of that
    q, k, v = (torch.zeros(1, T, 1, 2, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    script.attend(q, k, v).backward(grad.bfloat16())
    assert v.grad[0, 0, 0, 0] == 1032  # 1023 + the sum of 1/t is 1031.2


@pytest.mark.parametrize("arch", ARCHS)
def test_the_padded_head_of_an_accelerator_gives_the_same_logits(arch, monkeypatch):
    model, ids = random_model(arch), random_ids(9)
    expected = model(ids)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert_same(model(ids), expected, list(model.parameters()))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_equals_the_plain_twin_forward():
    from torch.nn.attention.flex_attention import create_block_mask

    qkv = [torch.randn(1, 300, 2, 16) for _ in range(3)]
    mask = create_block_mask(lambda b, h, t, s: script.visible(t, s, 128), None, None, 300, 300, "cpu")
    torch.testing.assert_close(script.attend(*qkv, 128, mask), script.plain_attend(*qkv, 128))


@pytest.mark.parametrize("arch", ["speedrun", "gpt2"])
def test_a_faulty_attention_kernel_is_replaced_and_said(arch, monkeypatch, capsys):
    model, ids = random_model(arch, torch.float32), random_ids(20)
    expected = model(ids)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, **_: q + k + v)
    model.use_fast_paths(Machine(script.Config(device="cpu", precision="fp32")), compiled=False)
    assert "using the plain path" in capsys.readouterr().err and (model(ids) - expected).abs().max() < 1e-3


def test_gpt2_equals_that_of_transformers_backward_too():
    torch.manual_seed(0)
    shape = transformers.GPT2Config(vocab_size=261, n_embd=64, n_layer=4, n_head=2, n_positions=64)
    theirs, ours, ids = (
        transformers.GPT2LMHeadModel(shape).double().eval(),
        random_model("gpt2", n_head=2),
        random_ids(50),
    )
    for p in theirs.parameters():
        p.data += 0.1 * torch.randn_like(p)
    ours.load_state_dict(script.from_hugging_face(theirs.state_dict()))
    theirs(ids, labels=ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).sum().neg().backward()
    ours(ids[:, :-1], ids[:, 1:]).sum().backward()
    expected = script.from_hugging_face({name: p.grad for name, p in theirs.named_parameters()})
    torch.testing.assert_close({name: p.grad for name, p in ours.named_parameters()}, expected, atol=1e-9, rtol=0)


@torch.no_grad()
def test_the_published_gpt2_gives_the_logits_of_transformers():
    folder, config = hub_model("openai-community/gpt2"), script.Config(device="cpu", init_from="openai-community/gpt2")
    script.adopt_shape(config, source := Weights(str(folder)))
    source.load_into(ours := script.build_model(config), script.from_hugging_face)
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder).double()
    ids = torch.randint(50257, (1, 96), generator=torch.Generator().manual_seed(0))
    assert (ours.double()(ids) - theirs(ids).logits).abs().max() < 1e-9


@pytest.mark.parametrize(("softcap", "size"), [(0.0, 1), (0.0, 300), (15.0, 1), (15.0, 300), (900.0, 300)])
def test_the_loss_of_a_gpu_is_torchs_cross_entropy(softcap, size):
    torch.manual_seed(0)
    x, W = (torch.randn(rows, 8, dtype=torch.float64, requires_grad=True) for rows in (30, 64))
    targets = torch.randint(50, (30,)).index_fill(0, torch.tensor([0, 7]), -100)
    logits = (size * x @ W.T)[:, :50]
    wanted = F.cross_entropy(softcap * (logits / softcap).tanh() if softcap else logits, targets, reduction="none")
    assert_same(script.HeadLoss.apply(size * x, W, targets, 50, softcap), wanted, [x, W])


@pytest.mark.parametrize("arch", ARCHS)
def test_the_fused_loss_passes_its_trial_and_a_wrong_one_is_left_out(arch, monkeypatch):
    model, machine = random_model(arch), Machine(script.Config(device="cpu", precision="bf16"))
    script.check_loss(model, machine)
    assert model.fused_loss
    monkeypatch.setattr(script.HeadLoss, "apply", lambda *args, real=script.HeadLoss.apply: 1.2 * real(*args))
    script.check_loss(model, machine)
    assert not model.fused_loss


@pytest.mark.parametrize("edit", ["scale", "clamp", "learned scale", "z-loss", "smoothing"])
def test_the_fused_loss_gives_way_to_a_slight_edit_of_what_it_stands_in_for(edit, monkeypatch):
    model, machine = random_model("gpt2"), Machine(script.Config(device="cpu", precision="bf16"))
    project, scored, one = model.project, script.scored, torch.ones((), requires_grad=True)
    where, name, edited = {
        "scale": (model, "project", lambda *args: 1.001 * project(*args)),
        "clamp": (model, "project", lambda *args: project(*args).clamp(-30, 30)),
        "learned scale": (model, "project", lambda *args: one * project(*args)),
        "z-loss": (script, "scored", lambda z, targets: scored(z, targets) + 1e-5 * z.logsumexp(-1) ** 2),
        "smoothing": (script, "scored", lambda z, targets: scored(z, targets) - 1e-3 * z.log_softmax(-1).mean(-1)),
    }[edit]
    monkeypatch.setattr(where, name, edited)
    script.check_loss(model, machine)
    assert not model.fused_loss
