import math

import numpy as np
import pytest
import torch
from gpt2_support import ARCHS, random_model

import train_gpt2_muon as script
from common.devices import Machine


def polar_by_svd(X):
    U, s, Vt = np.linalg.svd(X / (1.02 * np.linalg.norm(X) + 1e-6), full_matrices=False)
    for a, b, c in script.POLAR_EXPRESS:
        s = a * s + b * s**3 + c * s**5
    return U * s @ Vt


@pytest.mark.parametrize("shape", [(8, 8), (5, 20), (20, 5), (1, 12)])
def test_polar_express_acts_on_the_singular_values(shape):
    X = torch.randn(3, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    X *= torch.tensor([1e-2, 1, 1e3])[:, None, None]  # each matrix of a stack stands alone
    ours = script.orthogonalize(X, torch.float64).numpy()
    np.testing.assert_allclose(ours, [polar_by_svd(x) for x in X.numpy()], atol=1e-9)
    assert abs(np.linalg.svd(ours, compute_uv=False) - 1).max() <= 0.143


@pytest.mark.parametrize("normuon", [False, True])
@pytest.mark.parametrize("cautious", [False, True])
def test_muon_equals_a_loop_over_its_formulas(normuon, cautious):
    draw = np.random.default_rng(0)
    weights = [draw.normal(size=shape) for shape in [(6, 6), (12, 4), (6, 6), (4, 12), (6, 6)]]
    params = [torch.tensor(w, requires_grad=True) for w in weights]
    muon = script.Muon(params, lr=0.1, weight_decay=0.3, normuon=normuon, cautious=cautious, dtype=torch.float64)
    buffers, powers = [0] * 5, [0] * 5
    for step in range(4):
        for i, W in enumerate(weights):
            (m, n), missing = W.shape, i == 2 and step in (0, 2)  # a missing gradient counts as zero
            G = draw.normal(size=W.shape) * (not missing)
            params[i].grad = None if missing else torch.tensor(G)
            buffers[i] = 0.95 * buffers[i] + 0.05 * G
            X = polar_by_svd(0.05 * G + 0.95 * buffers[i])
            if normuon and X.any():
                powers[i] = 0.9 * powers[i] + 0.1 * (X**2).mean(1 if m >= n else 0, keepdims=True)
                even = X / np.sqrt(np.maximum(powers[i], 1e-10))
                X = even * np.linalg.norm(X) / np.linalg.norm(even)
            weights[i] = W - 0.1 * math.sqrt(max(1, m / n)) * X - 0.1 * 0.3 * W * (X * W >= 0 if cautious else 1)
        muon.step()
    for p, W in zip(params, weights, strict=True):
        np.testing.assert_allclose(p.detach(), W, atol=1e-8)


@pytest.mark.parametrize("shape", [(48, 16), (16, 48)])
def test_muon_equals_that_of_torch_given_its_coefficients(monkeypatch, shape):
    monkeypatch.setattr(
        script, "POLAR_EXPRESS", [(3.4445 * 1.02, -4.775 * 1.02**3, 2.0315 * 1.02**5)] + [(3.4445, -4.775, 2.0315)] * 4
    )
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizers = script.Muon([ours], lr=0.02, weight_decay=0.1), torch.optim.Muon([theirs], lr=0.02, weight_decay=0.1)
    for _ in range(10):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()  # theirs works in bf16


def groups_by_name(model):
    optimizers = script.build_optimizers(model, Machine(model.config))
    names = {id(p): name for name, p in model.named_parameters()}
    found = [
        (names[id(p)], group) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    ]
    assert sorted(name for name, _ in found) == sorted(names.values())
    return optimizers, dict(found)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_every_parameter_is_in_one_group_and_muon_has_the_blocks_matrices(arch, optimizer):
    model = random_model(arch, optimizer=optimizer)
    model.added_by_a_user = torch.nn.Parameter(torch.ones(3))
    _, groups = groups_by_name(model)
    matrices = {n for n, p in model.named_parameters() if n.startswith("blocks") and p.ndim == 2 and "table" not in n}
    assert {name for name, group in groups.items() if "betas" not in group} == (
        matrices if optimizer == "muon" else set()
    )


def test_speedruns_rates_and_schedule():
    model, s = random_model("speedrun", steps=1000), math.sqrt(768 / 64)
    optimizers, groups = groups_by_name(model)
    names = ["embed.weight", "ngrams.0.weight", "blocks.3.attention.value_table.weight", "head.weight", "stream_gains"]
    assert [groups[name]["lr"] for name in names] == pytest.approx([0.3 * s, 0.3 * s, 0.15 * s, 0.008 * s, 0.005])
    muon = groups["blocks.0.up.weight"]
    for done, multiplier, momentum in [
        (0, 1 / 40, 0.85),
        (175, 1, 0.91),
        (350, 1, 0.97),
        (675, 0.525, 0.935),
        (1000, 0.05, 0.9),
    ]:
        script.apply_schedule(optimizers, model.config, done)
        decay = 0.28 * (1 + math.cos(math.pi * done / 1000)) / 2
        found = muon["lr"], groups["embed_gains"]["lr"], muon["momentum"], muon["weight_decay"]
        assert found == pytest.approx((0.02 * multiplier, 0.5 * multiplier, momentum, decay))


def test_longer_ngrams_learn_more_slowly_and_with_less_momentum():
    _, groups = groups_by_name(random_model("speedrun", ngram_order=8, emb_lr=0.5, n_embd=48, n_head=2))
    found = [groups[f"ngrams.{i}.weight"] for i in range(5)]
    assert [group["lr"] for group in found] == pytest.approx([2 * math.sqrt(2 / n) for n in (2, 3, 4, 6, 8)])
    assert [group["betas"][0] for group in found] == [0.8, 0.3, 0.3, 0.3, 0.3]


def test_adamw_equals_that_of_torch():
    torch.manual_seed(0)
    ours, theirs = ([torch.nn.Parameter(torch.ones(n)) for n in (3, 5)] for _ in range(2))
    settings = dict(lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)
    optimizers = script.AdamW([dict(params=ours)], **settings), torch.optim.AdamW(theirs, foreach=False, **settings)
    for step in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = None if step == len(a) else torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_felas_schedule():
    model = random_model("fela", steps=1000)
    optimizers, groups = groups_by_name(model)
    for done, multiplier in [(0, 0.1), (9, 1), (10, 1), (505, 0.55), (1000, 0.1)]:
        script.apply_schedule(optimizers, model.config, done)
        assert groups["blocks.0.mixer.taps"]["lr"] == pytest.approx(0.01 * multiplier)


def test_polar_express_scales_a_large_matrix_by_its_true_norm():
    """A norm that is a few percent short makes the polynomials diverge on a gradient of rank one."""
    X = torch.full((1, 256, 8192), 0.3)
    expected = polar_by_svd(np.ones((1, 1))).item() / math.sqrt(X.numel())
    torch.testing.assert_close(script.orthogonalize(X, torch.float32), torch.full_like(X, expected), rtol=5e-3, atol=0)
