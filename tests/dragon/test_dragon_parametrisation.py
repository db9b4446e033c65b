"""Init, rates, decay and epsilon of each class of parameter, against figures worked out by hand."""

import pytest
import torch
from dragon_support import assert_same, config, tokens

import train_dragon as dragon

MODEL = "--preset cpu --layers_config ll --layers_mlp_config dm --ngram_embeddings --ngram_embeddings_ratio 1"
NAMES = {
    "embed": "embedding",
    "ngram": "ngrams.0.table",
    "head": "lm_head",
    "hidden": "blocks.0.mlp.up.weight",
    "out": "blocks.0.mlp.down.weight",
    "scalar": "blocks.0.mixer.parts.1.beta.weight",
    "router": "blocks.1.mlp.router.weight",
    "expert": "blocks.1.mlp.up",
    "expert out": "blocks.1.mlp.down",
    "gain": "blocks.0.mixer.parts.0.finish.head_norm.gain",
    "qk": "blocks.0.mixer.parts.0.q_norm.gain",
    "A_log": "blocks.0.mixer.parts.1.A_log",
    "final": "final_norm.gain",
}


def rules(flags):
    cfg = config(f"{MODEL} {flags}")
    dragon.resolve(cfg)
    found = dragon.rules_of(dragon.Dragon(cfg))
    return found | {short: found[name] for short, name in NAMES.items() if name in found}


def check(flags, field, **expected):
    found = rules(flags)
    assert {name: getattr(found[name.replace("_out", " out")], field) for name in expected} == pytest.approx(expected)


def test_standard():
    rates = "--learning_rate 1 --learning_rate_scalar 2 --learning_rate_embed 3 --learning_rate_head 4"
    check(f"{rates} --learning_rate_expert 5", "rate", hidden=1, scalar=1, gain=2, embed=3, ngram=3, head=4, expert=5)
    check(f"{rates} --no_scalar_proj_as_hidden_matrix", "rate", scalar=2, router=1)
    check("--weight_decay 2", "decay", hidden=2, expert=2, head=2, scalar=2, embed=0, ngram=0, gain=0, A_log=0)
    check("--weight_decay 2 --wd_emb --no_scalar_proj_as_hidden_matrix", "decay", embed=2, ngram=0, scalar=0)
    check("--init_gpt2", "std", hidden=0.006, embed=0.006, head=0.006, out=0.003, expert=0.006, expert_out=0.003)


def test_who_takes_which_matrix():
    adam = dict(embed="adamw", gain="adamw")
    check(
        "--optim muon_moonlight",
        "optimizer",
        hidden="muon",
        expert="muon",
        head="adamw",
        router="adamw",
        scalar="adamw",
        **adam,
    )
    check("--optim adamh", "optimizer", hidden="adamh", expert="adamh", head="adamh", **adam)
    check("--optim ademamixh --tie_lm_head", "optimizer", hidden="ademamixh", embed="ademamix")
    check("--optim adamh --d_model 64 --weight_decay 1", "std", hidden=1 / 8, head=1 / 8, embed=1 / 16)
    check("--optim adamh --weight_decay 1", "decay", hidden=0, head=0)
    check("--optim splus", "rate", hidden=0.2, expert=0.2, router=1e-3, scalar=1e-3, head=1e-3, embed=1e-3)
    check("--optim muon_modded", "rate", hidden=2e-4)


def test_cosnet():
    found = rules("--cosnet --cosnet_rank 16 --optim muon --learning_rate 1")
    net = {part: found[f"blocks.0.mlp.up.cosnet.{part}"] for part in ("down", "mix", "up", "frequency", "phase")}
    assert [rule.rate for rule in net.values()] == pytest.approx([1, 8**0.45, 8**0.6, 3, 5])
    assert {rule.optimizer for rule in net.values()} == {"adamw"}
    assert (found["hidden"].std, net["down"].std, net["up"].std) == pytest.approx((0.003, 0.003, 0.0015))


def test_u_mup():
    flags = "--use_uscaling --d_model 64 --learning_rate 8 --uscaling_mult_embed 2 --uscaling_mult_head 3"
    check(flags, "std", hidden=1, embed=1, head=1, expert=1)
    check(flags, "rate", hidden=1, out=0.5, expert=1, embed=16, head=24, gain=8)
    check(f"{flags} --optim normuon", "rate", hidden=8, out=8, expert=8, router=1)
    check(f"{flags} --weight_decay 0.01 --wd_emb", "decay", hidden=0.01, out=0.02, embed=0.01 / 16, head=0, gain=0)


def test_u_mup_matches_unit_scaling():
    from unit_scaling import functional as U

    model = dragon.build_model(config("--preset smoke --use_uscaling --layers_config w --vocab_size 256"))
    up, x = model.blocks[0].mlp.up, torch.randn(2, 9, 64, requires_grad=True)
    assert_same(up(x), U.linear(x, up.weight, None), [x])
    model.features = lambda ids, patch: x
    ours, theirs = model(tokens(2, 9)), U.linear_readout(x, model.lm_head, None)
    torch.testing.assert_close(ours, theirs)
    probe = torch.randn_like(ours)
    (mine,), (wanted,) = (
        torch.autograd.grad(ours, x, probe * model.gradient_factor),
        torch.autograd.grad(theirs, x, probe),
    )
    torch.testing.assert_close(mine / 2, wanted)  # it divides by the root of the fan-out, 256, and we by that of 64


@pytest.mark.parametrize("mlp", ["simple", "gated"])
def test_u_mup_starts_at_unit_scale(mlp):
    model, sizes = dragon.build_model(config(f"--preset cpu --use_uscaling --mlp_type {mlp} --layers_config wg")), {}
    for name, module in model.blocks.named_modules():
        if isinstance(module, dragon.Linear):
            module.register_forward_hook(lambda _, __, y, name=name: sizes.update({name: y.square().mean().sqrt()}))
    model(torch.arange(256).view(4, 64))
    assert len(sizes) > 14
    assert all(0.8 < size < 1.2 for size in sizes.values()), sizes


COMPLETE = (  # w = 4, l = 1/4, rho = 1/2, e = 2
    "--use_completed_p --d_model 128 --base_width 32 --base_depth 8 --completed_p_alpha 0.75 --steps 400 "
    "--base_batch_size 10 --base_dataset_size 1000 --moe_num_routed_experts 8 --base_routed_experts 2 "
    "--completed_p_experts_scaling sqrt --learning_rate 1 --weight_decay 1 --adam_eps 1 --init_std 1"
)


def test_completed_p():
    deep, tiny = 2**0.5, 4**0.75  # l^(alpha - 1) and l^-alpha
    check(COMPLETE, "std", hidden=0.5, out=0.5, expert=0.5, embed=1, head=0.25)
    check(
        COMPLETE, "rate", hidden=deep / 8, expert=deep / 4, embed=0.5, head=1 / 8, gain=deep / 2, qk=deep / 2, final=0.5
    )
    check(COMPLETE, "decay", hidden=2, expert=1, embed=0.5, ngram=0, head=2, gain=0.5, final=0.5, A_log=0)
    check(COMPLETE, "eps", hidden=tiny / 2, expert=tiny, embed=0.5, head=2, gain=tiny / 2, qk=2 * tiny, final=2)
    check(f"{COMPLETE} --no_completed_p_wd_other", "decay", embed=0, gain=0, final=0)
    check(f"{COMPLETE} --optim muon", "rate", hidden=deep / 4, router=deep / 8)
    check(f"{COMPLETE} --optim muon", "decay", hidden=1, router=2)
    cfg = config(f"{MODEL} {COMPLETE} --completed_p_beta_scaling --tie_lm_head")
    dragon.resolve(cfg)
    assert dragon.adam_betas(cfg) == pytest.approx([0.975, 0.9875, 0.99975])
    assert dragon.residual_factors(cfg) == pytest.approx((tiny, 1))
    assert dragon.Dragon(cfg).head_factor == 0.25


def test_completed_p_follows_an_experts_own_width():
    def rate(d_model, expert_width):
        return rules(f"--use_completed_p --base_width 128 --d_model {d_model} {expert_width}")["expert out"].rate

    typed, base = "--moe_routed_intermediate_size", "--base_expert_width 64"
    assert rate(128, "") == rate(256, "") == rate(128, f"{typed} 64") == 2 * rate(256, f"{typed} 128") == 1e-3
    assert rate(256, f"{typed} 64 {base}") == 4 * rate(256, f"{typed} 256 {base}") == 1e-3


@pytest.mark.parametrize(
    "widths",
    [
        "",
        "--preset reference --d_model 128",
        "--moe_routed_intermediate_size 48 --moe_shared_intermediate_size 80 --mlp_type gated",
        "--moe_routed_input_dim 24 --intermediate_size 200",
    ],
)
def test_completed_p_is_standard_at_its_base(widths):
    flags = f"--base_width 128 --weight_decay 0.1 --no_completed_p_wd_other {widths}"
    assert rules(f"--use_completed_p {flags}") == rules(flags)


def test_first_values():
    model = dragon.build_model(config("--preset cpu --layers_config g --d_model 512 --head_dim 8"))
    m, rule = model.blocks[0].mixer.parts[0], dragon.rules_of(model)
    for name, weight in model.named_parameters():
        if model.roles[name].init is None:
            assert weight.std().item() == pytest.approx(rule[name].std, rel=0.02)
    for x, low, high in (
        (m.A_log.exp(), 1, 16),
        (m.dt_bias.exp().log1p(), 1e-3, 0.1),
        (m.convs[0].weight.abs() + 1, 1, 1.5),
    ):
        assert low <= x.min() < 1.3 * low and 0.8 * high < x.max() <= high
