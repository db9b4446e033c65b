"""The model, the adapters, the loss and the schedule, against transformers and PEFT."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from lora_support import build, edit_json, gap, padded, random_examples, save_model

import train_lora
from common.devices import Machine
from train_lora import Config, Pack, resolve

LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3 |= dict(original_max_position_embeddings=32)
FAMILIES = {
    "llama": {},
    "tied, bf16 files": dict(tie_word_embeddings=True, dtype=torch.bfloat16),
    "biases, own head width": dict(attention_bias=True, mlp_bias=True, head_dim=10, num_key_value_heads=4),
    "llama3 rope": dict(rope_parameters=LLAMA3 | dict(rope_theta=100.0), head_dim=16),
    "linear rope": dict(rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=500.0)),
    "mistral": dict(family="mistral", sliding_window=5),
    "mistral, no window": dict(family="mistral", sliding_window=None),
    "qwen2": dict(family="qwen2", sliding_window=5, max_window_layers=0),
    "qwen2, one windowed layer": dict(family="qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1),
}
LENGTHS = [37, 2, 19, 50, 8]


def gradients(model, config, batch, step=1):
    loss = train_lora.backward(model, batch, step, config, Machine(config))
    return loss.item(), torch.cat([p.grad.flatten() for p in model.trained()])


def peft_twin(ours, config, tmp_path):
    train_lora.export(ours, train_lora.find_base(config)[0], None, config, Machine(config), tmp_path / "export")
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, tmp_path / "export", is_trainable=True)


@pytest.mark.parametrize("longest_in_blocks", [0, 512])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_gradients_match_peft(family, longest_in_blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(train_lora, "LONGEST_IN_BLOCKS", longest_in_blocks)
    config, ours = build(save_model(tmp_path / "base", **FAMILIES[family]), micro_tokens=60, lora_rank=4)
    theirs, batch = peft_twin(ours, config, tmp_path), random_examples(LENGTHS)
    ids = torch.randint(259, (2, 45))
    assert gap(ours(ids), theirs(ids).logits) < 1e-5
    expected = theirs(**padded(batch)).loss
    expected.backward()
    assert gradients(ours, config, batch)[0] == pytest.approx(expected.item(), abs=1e-5)
    for name, p in ours.named_parameters():
        if p.requires_grad:
            assert gap(p.grad, theirs.get_parameter(f"base_model.model.model.{name}.default.weight").grad) < 1e-4, name


def test_fused_adapter_is_three_adapters_with_one_A(llama, tmp_path):
    config, ours = build(llama, lora_targets=("qkv_proj", "o_proj"))
    theirs, batch = peft_twin(ours, config, tmp_path), random_examples(LENGTHS)
    theirs(**padded(batch)).loss.backward()
    gradients(ours, config, batch)
    for block, their_block in zip(ours.layers, theirs.base_model.model.model.layers, strict=True):
        parts = [getattr(their_block.self_attn, f"{x}_proj") for x in "qkv"]
        assert gap(block.self_attn.q_proj.lora_A.grad, sum(part.lora_A.default.weight.grad for part in parts)) < 1e-4
        assert gap(block.self_attn.v_proj.lora_B.grad, parts[2].lora_B.default.weight.grad) < 1e-4
        assert block.self_attn.k_proj.lora_A is None and block.mlp.up_proj.lora_B is None


@pytest.mark.parametrize(
    "family, drop, old_keys",
    [
        ("llama3 rope", ["rope_parameters"], dict(rope_theta=100.0, rope_scaling=LLAMA3)),
        ("linear rope", ["rope_parameters"], dict(rope_theta=500.0, rope_scaling=dict(type="linear", factor=4.0))),
        ("qwen2, one windowed layer", ["layer_types", "rope_parameters", "rms_norm_eps"], {}),
    ],
)
def test_older_configs_mean_the_same(family, drop, old_keys, tmp_path):
    folder, ids = save_model(tmp_path, **FAMILIES[family]), torch.randint(259, (1, 40))
    expected = build(folder)[1](ids)
    edit_json(tmp_path / "config.json", drop, **old_keys)
    assert torch.equal(build(folder)[1](ids), expected)


def test_fresh_adapters_change_nothing_and_A_is_uniform(llama):
    model, ids = train_lora.build_model(Config(model=llama, lora_rank=64)), torch.randint(259, (1, 9))
    assert gap(model(ids), transformers.AutoModelForCausalLM.from_pretrained(llama)(ids).logits) < 1e-5
    A = model.layers[0].mlp.down_proj.lora_A * math.sqrt(41)
    assert A.abs().max() <= 1 and A.std().item() == pytest.approx(3**-0.5, abs=0.02)
    assert not torch.equal(model.layers[0].mlp.up_proj.lora_A, model.layers[1].mlp.up_proj.lora_A)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("change", [dict(pack=False), dict(micro_tokens=40), dict(activation_checkpointing=True)])
def test_layout_and_recomputation_change_no_gradient(llama, change, dropout):
    results = []
    for flags in ({}, change):
        config, model = build(llama, lora_dropout=dropout, **flags)
        results.append(gradients(model, config, random_examples(LENGTHS)))
    assert results[1][0] == pytest.approx(results[0][0], abs=1e-5) and gap(results[1][1], results[0][1]) < 1e-5


def test_dropout_matches_peft_given_the_same_masks(llama, tmp_path):
    config, ours = build(llama, lora_dropout=0.25)
    theirs, batch = peft_twin(ours, config, tmp_path), random_examples([30])
    noise = train_lora.make_pack(batch, Machine(config), [[config.seed, 1, 0]]).noise
    for name, layer in ours.named_modules():
        if isinstance(layer, train_lora.Projection):
            mask = F.pad(train_lora.dropout_keeps(noise, layer.channel_noise, 0.25), (0, 0, 0, 1))
            theirs.get_submodule(f"base_model.model.model.{name}.lora_dropout.default").forward = (mask / 0.75).mul
    expected = theirs(**padded(batch)).loss
    expected.backward()
    loss, grads = gradients(ours, config, batch)
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert gap(grads, torch.cat([p.grad.flatten() for p in theirs.parameters() if p.requires_grad])) < 1e-4
    assert abs(gradients(ours, config, batch, step=2)[0] - loss) > 1e-4


def test_dropout_masks_look_independent():
    tokens, channels = torch.randint(1 << 32, (2, 1000), generator=torch.Generator().manual_seed(0))
    dropped = 1 - train_lora.dropout_keeps(tokens, channels, 0.1).float()
    assert dropped.mean().item() == pytest.approx(0.1, abs=0.002)
    for rows in (dropped, dropped.T):
        assert rows.mean(1).std().item() == pytest.approx(math.sqrt(0.09 / 1000), rel=0.1)
        correlations = torch.corrcoef(rows) - torch.eye(1000)
        assert correlations.std().item() == pytest.approx(1000**-0.5, rel=0.05) and correlations.abs().max() < 0.25


@pytest.mark.parametrize("count", [0, 1, 23])
def test_chunked_loss_matches_cross_entropy(count, monkeypatch):
    monkeypatch.setattr(train_lora, "LOGITS_AT_ONCE", 500)
    h, W, targets = torch.randn(count, 8, requires_grad=True), torch.randn(100, 8), torch.randint(100, (count,))
    ours, theirs = train_lora.HeadLoss.apply(h, W, targets), F.cross_entropy(h @ W.T, targets, reduction="sum")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(0.3 * loss, h)[0] for loss in (ours, theirs)))


def test_fp16_loss_keeps_probabilities_too_small_for_fp16():
    h, W = torch.tensor([[1.0, 0.0]]).half().requires_grad_(), torch.tensor([[18.0, 0.0], [0.0, 1.0]]).half()
    (4096 * train_lora.HeadLoss.apply(h, W, torch.tensor([0]))).backward()
    assert h.grad[0, 1].item() == pytest.approx(4096 * math.exp(-18), rel=0.01)


def test_an_unfrozen_head_gets_its_gradient(llama):
    config, model = build(llama)
    model.lm_head.requires_grad_()
    gradients(model, config, random_examples(LENGTHS))
    assert model.lm_head.weight.grad.norm() > 0


@pytest.mark.parametrize("precision, tolerance", [("bf16", 0.08), ("fp16", 0.01)])
def test_16_bit_base_keeps_fp32_adapters_and_nearly_the_gradient(llama, precision, tolerance):
    config, exact = build(llama)
    half_config = replace(config, precision=precision)
    half = train_lora.load_model(*train_lora.find_base(config), half_config, Machine(half_config))
    half.load_state_dict(exact.state_dict())
    assert {p.itemsize for p in half.frozen().values()} == {2} and {p.itemsize for p in half.trained()} == {4}
    ours, expected = (gradients(model, config, random_examples(LENGTHS))[1] for model in (half, exact))
    assert (ours - expected).norm() / expected.norm() < tolerance


def test_cached_sampling_matches_transformers(tmp_path):
    config, ours = build(save_model(tmp_path / "base", **FAMILIES["qwen2, one windowed layer"]))
    prompt = [0, 7, 99]
    expected = peft_twin(ours, config, tmp_path).generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
    answer = train_lora.generate(ours, prompt, 20, {1}, Machine(config))
    assert answer == expected[0, 3:].tolist() and len(set(answer)) > 5
    assert train_lora.generate(ours, prompt, 20, {answer[0]}, Machine(config)) == answer[:1]


def test_schedule_gives_the_reference_runs_rates():
    logged = {10: 5.497879850e-4, 20: 5.491522668e-4, 100: 5.290668714e-4, 200: 4.694543648e-4, 380: 2.965762513e-4}
    config = resolve(Config(preset="mlperf"))
    assert {step: train_lora.learning_rate(config, step) for step in logged} == pytest.approx(logged, rel=1e-9)


@pytest.mark.parametrize("ratio, warmup", [(0.0, 0), (0.03, 2), (0.5, 25)])
def test_schedule_matches_transformers(ratio, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = transformers.get_cosine_schedule_with_warmup(optimizer, warmup, 50).lr_lambdas[0]
    config = Config(steps=50, lr=1.0, warmup_ratio=ratio)
    assert [train_lora.learning_rate(config, s) for s in range(51)] == pytest.approx([theirs(s) for s in range(51)])


@pytest.mark.parametrize("batch_size, every, first", [(8, 48, 192), (1, 384, 1152), (16, 24, 120), (20, 20, 100)])
def test_mlperf_evaluation_cadence(batch_size, every, first):
    config = resolve(Config(preset="mlperf", batch_size=batch_size))
    assert (config.val_every, config.val_from) == (every, first)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 100), st.booleans())
def test_every_example_is_laid_out_once_and_ranks_move_in_step(lengths, ranks, room, pack):
    config = Config(micro_tokens=room, pack=pack, fsdp=True)
    plans = [train_lora.lay_out(lengths, config, SimpleNamespace(rank=rank, size=ranks)) for rank in range(ranks)]
    micro_batches = list(itertools.chain(*plans))
    assert sorted(itertools.chain(*micro_batches)) == list(range(len(lengths)))
    assert len(set(map(len, plans))) == 1
    assert all(len(members) <= 1 or (pack and sum(lengths[i] for i in members) <= room) for members in micro_batches)
    loads = [sum(lengths[i] for members in plan for i in members) for plan in plans]
    assert max(loads) - min(loads) <= max(lengths)


@pytest.mark.parametrize("window", [None, 1, 4])
def test_flash_attention_is_asked_for_what_the_plain_twin_computes(window, monkeypatch):
    """The kernel needs CUDA, so a stand-in does what its documentation says of the arguments."""

    def documented(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size, enable_gqa):
        assert cu_seq_q.dtype == torch.int32 and max_q == max_k == cu_seq_k.diff().max()
        t = torch.arange(len(q))
        owner, back, (left, right) = torch.bucketize(t, cu_seq_q, right=True), t[:, None] - t, window_size
        mask = (owner[:, None] == owner) & (back >= -right) & (back <= (left if left >= 0 else len(q)))
        heads = (x.transpose(0, 1) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads, mask, enable_gqa=enable_gqa).transpose(0, 1)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", documented)
    ids, qkv = torch.arange(17), [torch.randn(17, heads, 8) for heads in (4, 2, 2)]
    arguments = *qkv, Pack(ids, [9, 1, 7], ids), window
    torch.testing.assert_close(train_lora.attend_together(*arguments), train_lora.attend_apart(*arguments))


def attention_and_gradients(attend, qkv, lengths, window):
    ids, leaves = torch.arange(sum(lengths)), [x.detach().requires_grad_() for x in qkv]
    out = attend(*leaves, Pack(ids, lengths, ids), window)
    probe = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return [out, *torch.autograd.grad(out, leaves, probe)]


@pytest.mark.parametrize("window", [None, 1, 5, 128, 129, 400])
@pytest.mark.parametrize("heads", [(6, 2, 2), (3, 3, 3), (2, 1, 1)])
@pytest.mark.parametrize("lengths", [[1], [300, 1, 128, 129, 7]])
def test_attention_in_blocks_equals_torchs_backward_too(lengths, heads, window):
    qkv = [torch.randn(sum(lengths), n, 8, dtype=torch.float64) for n in heads]
    paths = train_lora.BlockAttention.apply, train_lora.attend_apart
    torch.testing.assert_close(*(attention_and_gradients(path, qkv, lengths, window) for path in paths))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_in_blocks_does_not_round_large_scores_to_16_bits(dtype):
    """Pretrained keys can have a large bias, which the softmax cancels."""
    q, k, v = torch.randn(3, 150, 2, 8, generator=torch.Generator().manual_seed(1))
    qkv = [x.to(dtype) for x in (q, k + 100, v)]
    ours = attention_and_gradients(train_lora.BlockAttention.apply, qkv, [150], None)
    exact = attention_and_gradients(train_lora.attend_apart, [x.double() for x in qkv], [150], None)
    for a, b in zip(ours, exact, strict=True):
        assert a.dtype == dtype and gap(a.double(), b) < 4 * torch.finfo(dtype).eps


def test_a_kernel_that_fails_its_trial_is_named_and_not_used(llama, capsys):
    config, model = build(llama)
    train_lora.use_fast_paths(model, Machine(config), flash=True)  # which no CPU has
    said = capsys.readouterr()
    assert "fast path: the chunked loss" in said.out and "in place of variable-length FlashAttention" in said.err
    assert all(block.attend is train_lora.attend_apart for block in model.layers)


@pytest.mark.gpu
def test_flash_attention_passes_its_trial(tmp_path):
    config = resolve(Config(model=save_model(tmp_path, head_dim=64), device="cuda", precision="bf16", compile=False))
    with Machine(config) as machine:
        model = train_lora.prepare_model(*train_lora.find_base(config), config, machine, 0)
    assert all(block.attend is train_lora.attend_together for block in model.layers)


def test_ranks_with_unequal_memory_take_the_most_frugal_plan():
    mine, theirs = Config(), iter([-4096, 1, 0])
    mine.settle(micro_tokens=16384, fsdp=False, activation_checkpointing=True)
    train_lora.agree_on_memory(mine, SimpleNamespace(highest=lambda number: max(number, next(theirs))))
    assert (mine.micro_tokens, mine.fsdp, mine.activation_checkpointing) == (4096, True, True)


def test_a_pack_padded_for_a_card_has_the_same_loss_and_gradient(llama, monkeypatch):
    _, model = build(llama, lora_dropout=0.3)
    monkeypatch.setattr(train_lora, "put", lambda values, device: torch.as_tensor(values))
    found = []
    for device, length in [("cpu", 139), ("cuda", 256)]:
        machine = SimpleNamespace(device=torch.device(device))
        pack = train_lora.make_pack(random_examples([100, 41]), machine, [[1], [2]])
        assert len(pack.ids) == sum(pack.lengths) == length
        found.append([loss := model(pack), *torch.autograd.grad(loss, model.trained())])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "gigabytes", "tokens"),
    [
        ({}, 80, 16384),
        ({}, 16, 8192),
        ({}, 8, 4096),
        (dict(micro_tokens=512), 80, 512),
        (dict(seq_len=16384), 80, 16384),
        (dict(seq_len=10000), 16, 8192),
    ],
)
def test_untyped_micro_tokens_grow_with_the_card(flags, gigabytes, tokens):
    config = resolve(Config(preset="gpu", device="cpu", **flags))
    sizes = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=7, num_attention_heads=32)
    shape = train_lora.read_shape("mine", dict(model_type="llama", vocab_size=32000, **sizes))
    card = SimpleNamespace(
        device=torch.device("cuda"), dtype=torch.bfloat16, size=1, memory_bytes=lambda: gigabytes * 1e9
    )
    train_lora.plan_memory(shape, config, card)
    assert config.micro_tokens == tokens and not config.activation_checkpointing
