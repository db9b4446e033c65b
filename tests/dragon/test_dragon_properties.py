"""What must hold for every letter and variant, with no oracle."""

import re

import pytest
import torch
from dragon_support import assert_same, config, gap, tiny, tokens, two_layers

import train_dragon as dragon
from common.console import UserError
from support import ROOT

EXTRAS = (
    "--token_shift_attn --token_conv1d_attn --token_shift_gdn --rope_gdn rope --use_value_embedding --xsa --gate_attn "
    "--softcap_attn 3 --resformer --no_mamba3_remove_conv --n_kv_heads 2 --n_kv_heads_gdn 2 --slw_window 19"
)
VARIANTS = [
    "--ngram_embeddings --mlp_linking --layers_stem_config 010 --mlp_type fan --normalize_embeddings_ngpt",
    "--ddl_type extended --cosnet --tie_lm_head",
    "--ddl_type vdim1 --use_completed_p --gate_type kimi --normalization_type seednorm --seednorm_type 2",
    "--vwn --use_uscaling --normalization_type seednorm --legacy_gate",
    "--vwn --vwn_m 1 --vwn_n 8 --no_vwn_dynamic --reduce_lm_head 8 --logits_scaling_ngpt",
    "--geodesic_update --normalize_lm_head --layer_norm_scaling",
    "--layers_mlp_config mdm --moe_router_type dragon --moe_num_routed_experts 4 --moe_num_active_experts 2",
    "--layers_config fTA --resformer --moe --mlp_type gated --moe_routed_input_dim 8",
]
MODELS = [f"--layers_config {two_layers(letter)} {more}" for letter in dragon.LETTERS for more in ("", EXTRAS)]
every_model = pytest.mark.parametrize("flags", MODELS + VARIANTS, ids=lambda flags: flags.replace(EXTRAS, "+"))


@every_model
def test_later_tokens_do_not_reach_earlier_logits(flags):
    model, ids = tiny(flags), tokens(2, 80)
    other = torch.cat([ids[:, :67], ids[:, 67:].flip(1)], 1)
    with torch.no_grad():
        before, after, shorter = model(ids), model(other), model(ids[:, :1])
    assert gap(after[:, :67], before[:, :67]) < 1e-13 < 1e-3 < gap(after[:, 67:], before[:, 67:])
    assert gap(shorter, before[:, :1]) < 1e-10


@every_model
def test_a_packed_document_gets_the_logits_it_gets_alone(flags):
    model, ids = tiny(f"{flags} --intra_doc_masking"), tokens(2, 90)
    lengths = [7, 1, 56, 26], [3, 87]
    ids[0, [7, 8, 64]] = ids[1, [0, 3]] = 1
    packed = model(ids)
    model.cfg.intra_doc_masking = False
    rows = [torch.cat([model(doc[None])[0] for doc in row.split(n)]) for row, n in zip(ids, lengths, strict=True)]
    assert_same(packed, torch.stack(rows), model.parameters(), 1e-7)  # this also needs a gradient for every parameter
    assert gap(model(ids), packed) > 1e-3


@every_model
def test_bf16_stays_close_to_fp32(flags):
    model, ids = tiny(f"{flags} --dsa_topk 99 --nsa_topk 99", torch.float32), tokens(2, 13)
    with torch.autocast("cpu", torch.bfloat16):
        losses, _ = model(ids[:, :-1], ids[:, 1:])
    losses.mean().backward()
    assert losses.dtype == torch.float32
    assert gap(losses, model(ids[:, :-1], ids[:, 1:])[0]) < 0.1
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_a_complete_window_cuts_the_row_for_recurrent_layers_too():
    model, ids = tiny("--layers_config ld3 --slw_window 8 --complete_slw --ngram_embeddings"), tokens(2, 24)
    torch.testing.assert_close(model(ids), torch.cat([model(piece) for piece in ids.split(8, 1)], 1))


@pytest.mark.parametrize("flags", VARIANTS)
def test_recomputation_and_the_fused_loss_change_nothing(flags, monkeypatch):
    monkeypatch.setattr(dragon, "LOSS_PIECE", 7 * 128)
    plain, frugal = tiny(flags), tiny(f"{flags} --activation_checkpointing --fused_loss_computation")
    ids = tokens(2, 21)
    for model in plain, frugal:
        model(ids[:, :-1], ids[:, 1:])[0].sum().backward()
    for mine, theirs in zip(frugal.parameters(), plain.parameters(), strict=True):
        assert gap(mine.grad, theirs.grad) < 1e-10
    for mine, theirs in zip(frugal.buffers(), plain.buffers(), strict=True):  # the experts' load is counted once
        assert torch.equal(mine, theirs)


def test_the_fused_loss_keeps_no_logits_and_recomputation_no_activations():
    def kept(flags):
        model, ids, shapes = tiny(flags), tokens(2, 50), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
            model(ids, ids)
        return shapes

    assert (100, 32) in kept("--mlp_expand 3 --expand_factor 4")
    assert (100, 32) not in kept("--mlp_expand 3 --expand_factor 4 --fused_loss_computation")
    assert len(kept("--activation_checkpointing")) < len(kept("")) / 10


def test_balancing_moves_the_bias_against_the_load_of_training_passes_only():
    model = tiny("--layers_config w --moe --moe_num_routed_experts 3")
    moe = model.blocks[0].mlp
    moe.bias[1] = 9
    with torch.no_grad():
        model(tokens(2, 5))
    model(tokens(2, 5)), model(tokens(1, 5))
    assert moe.load.tolist() == [0, 15, 0]
    assert dragon.balance_experts(model, 0.25) == {"moe_entropy_0": 0}
    assert (moe.bias.tolist(), moe.load.tolist()) == ([0.25, 8.75, 0.25], [0, 0, 0])


def test_the_reference_model_has_its_published_size():
    cfg = config("--preset reference --d_model 1024")
    dragon.resolve(cfg)
    model = dragon.Dragon(cfg)
    assert sum(p.numel() for p in model.parameters()) == 531_954_368
    assert all(p.is_meta for p in model.parameters())
    assert (cfg.n_heads, cfg.head_dim, cfg.warmup_iters, cfg.warmdown_iters, cfg.slw_end) == (16, 128, 200, 200, 1024)


@pytest.mark.parametrize("flags", [*VARIANTS, "--layers_config 23v --legacy_gate --optim adamh"])
def test_a_runs_stored_flags_rebuild_its_model(flags):
    first = dragon.build_model(config(f"--preset smoke --ngram_embeddings_ratio 1 {flags}"))
    again = dragon.build_model(dragon.Config(**first.cfg.values()))
    assert again.cfg == first.cfg
    assert torch.equal(again(tokens(1, 9)), first(tokens(1, 9)))


def test_a_switch_leaves_the_first_values_of_other_parameters_alone():
    plain, gated = (dragon.build_model(config(f"--preset smoke {flags}")).state_dict() for flags in ("", "--gate_attn"))
    assert len(gated) > len(plain)
    assert all(torch.equal(plain[name], gated[name]) for name in plain)


def test_the_manuals_new_letter_works(monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/dragon.md").read_text(), re.DOTALL)
    monkeypatch.setattr(dragon, "LETTERS", dict(dragon.LETTERS))
    exec(code, dict(vars(dragon)))
    test_later_tokens_do_not_reach_earlier_logits("--layers_config wx")
    test_a_packed_document_gets_the_logits_it_gets_alone("--layers_config wx")


def test_a_parameter_without_a_role_is_named(monkeypatch):
    class Foreign(dragon.Mixer):
        def __init__(self, cfg, i):
            super().__init__()
            self.heads, self.width, self.proj = 1, 16, torch.nn.Linear(16, 16)

    monkeypatch.setitem(dragon.LETTERS, "x", [Foreign])
    with pytest.raises(UserError, match=r"proj\.weight has no role"):
        tiny("--layers_config x")
