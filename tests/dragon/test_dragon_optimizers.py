"""Each optimizer against its oracle, fed the same gradients."""

import math

import pytest
import pytorch_optimizer
import torch
from dragon_support import config, gap

import train_dragon as dragon

RATE = 0.01


def weights_and_gradients(shape, steps, spike=None):
    torch.manual_seed(0)
    gradients = torch.randn(steps, *shape) * torch.rand(steps, *[1] * len(shape)) + 0.2 * torch.randn(shape)
    if spike:
        gradients[spike, 0] *= 300
    return torch.randn(shape), gradients


def drive(weight, gradients, make):
    """How far an optimizer moves a copy of the weight."""
    p = torch.nn.Parameter(weight.clone())
    step = make(p)
    for grad in gradients:
        p.grad = grad.clone()
        step()
    return p.detach() - weight


def ours(flags, weight, gradients, decay=0.0, eps=1e-8, schedule=1.0):
    cfg = config(f"--steps {len(gradients)} {flags}")

    def make(p):
        optimizer = dragon.Optimizer(cfg, {"w": p}, {"w": dragon.Rule(cfg.optim, 0, RATE / schedule, decay, eps)})
        return lambda: optimizer.step(schedule)

    return drive(weight, gradients, make)


def test_adamw_matches_torch():
    data = weights_and_gradients((6, 5), 20)
    theirs = drive(*data, lambda p: torch.optim.AdamW([p], RATE, (0.8, 0.9), 1e-3, 0.3).step)
    assert gap(ours("--adam_beta1 0.8 --adam_beta2 0.9", *data, 0.3, 1e-3, schedule=0.5), theirs) < 1e-5


def test_ademamix_matches_optax():
    import optax

    weight, gradients = weights_and_gradients((6, 5), 20)

    def beta3(count):  # optax counts from 0. The half-life goes evenly from beta1's to beta3's
        first, last = (math.log(0.5) / math.log(beta) for beta in (0.8, 0.99))
        return 0.5 ** (1 / (first + (last - first) * (count + 1) / 20))

    oracle = optax.contrib.ademamix(RATE, 0.8, 0.9, beta3, lambda count: 5 * (count + 1) / 20, 1e-3, weight_decay=0.3)
    w, state = weight.numpy(), oracle.init(weight.numpy())
    for grad in gradients:
        update, state = oracle.update(grad.numpy(), state, w)
        w = optax.apply_updates(w, update)
    flags = "--optim ademamix --adam_beta1 0.8 --adam_beta2 0.9 --adam_beta3 0.99 --alpha_ademamix 5"
    assert gap(ours(flags, weight, gradients, 0.3, 1e-3), torch.tensor(w.tolist()) - weight) < 1e-5
    one = weight, gradients[:1]
    assert gap(6 * ours(f"{flags} --alpha_normalize", *one), ours(flags, *one)) < 1e-3


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_muon_and_normuon_match_their_bf16_oracles(shape):
    data = weights_and_gradients(shape, 10)
    theirs = drive(*data, lambda p: torch.optim.Muon([p], RATE, 0.3, adjust_lr_fn="match_rms_adamw").step)
    assert gap(ours("--optim muon", *data, 0.3), theirs) < 0.01
    groups = lambda p: [{"params": [p], "use_muon": True}]  # noqa: E731
    theirs = drive(*data, lambda p: pytorch_optimizer.NorMuon(groups(p), RATE, update_scale="match_rms").step)
    assert gap(ours("--optim normuon", *data), theirs) < 0.01


def test_modded_muon_has_unit_rows_and_cautious_decay():
    weight, gradients = weights_and_gradients((12, 20), 1)
    step = ours("--optim muon_modded", weight, gradients)
    torch.testing.assert_close(step.square().mean(1).sqrt(), torch.full((12,), RATE))
    assert gap(step, 5 * ours("--optim normuon", weight, gradients)) < 1e-4
    shrinks = step * weight <= 0
    assert gap(ours("--optim muon_modded", weight, gradients, 0.5) - step, -RATE * 0.5 * weight * shrinks) < 1e-3


@pytest.mark.parametrize("optim", ["muon", "normuon", "muon_modded", "adamh", "ademamixh", "splus"])
def test_each_expert_is_its_own_matrix(optim):
    weight, gradients = (x.double() for x in weights_and_gradients((3, 6, 8), 1 if optim == "splus" else 4))
    gradients[:, 2] = 0  # an idle one
    alone = torch.stack([ours(f"--optim {optim}", weight[e], gradients[:, e]) for e in range(3)])
    assert gap(ours(f"--optim {optim}", weight, gradients), alone) < 1e-9
    assert alone[2].abs().max() < 1e-12


@pytest.mark.parametrize(("optim", "inner"), [("adamh", "adamw"), ("ademamixh", "ademamix")])
def test_hyperball_steps_along_adams_direction_and_stays_on_the_sphere(optim, inner):
    weight, gradients = (x.double() for x in weights_and_gradients((6, 5), 5))
    expected, path = weight, [ours(f"--optim {inner} --steps 5", weight, gradients[:t]) for t in range(6)]
    for t in range(5):
        direction = path[t + 1] - path[t]
        expected = expected + RATE * weight.norm() * direction / direction.norm()
        expected = expected * weight.norm() / expected.norm()
    moved = ours(f"--optim {optim}", weight, gradients)
    assert gap(moved, expected - weight) < 1e-6
    assert gap((weight + moved).norm(), weight.norm()) < 1e-12


def test_spam_matches_pytorch_optimizer_and_cuts_a_spike():
    data = weights_and_gradients((6, 5), 40, spike=30)
    theirs = drive(*data, lambda p: pytorch_optimizer.SPAM([p], RATE, (0.9, 0.95), eps=1e-12).step)
    assert gap(ours("--optim spam", *data, eps=1e-12), theirs) < 1e-4 < 1e-3 < gap(ours("", *data), theirs)


@pytest.mark.parametrize(("optim", "period"), [("spam", 500), ("stable-spam", 1000)])
def test_the_spams_restart_their_moments(optim, period):
    weight, gradients = (x.double() for x in weights_and_gradients((3,), period + 1))
    step = ours(f"--optim {optim}", weight, gradients) - ours(f"--optim {optim}", weight, gradients[:-1])
    ramp = math.sin(math.pi / 300) ** 2 if optim == "spam" else 1
    assert gap(step, -RATE * ramp * gradients[-1].sign()) < 1e-4  # a first step of Adam


def test_spam_does_not_freeze_a_row_that_has_had_no_gradient_yet():
    weight, gradients = weights_and_gradients((2, 5), 30)
    gradients[:25, 0] = 0  # a rare token
    assert ours("--optim spam", weight, gradients)[0].abs().min() > 0


def test_stable_spam_matches_pytorch_optimizer():
    data = weights_and_gradients((6, 5), 40, spike=30)
    theirs = drive(*data, lambda p: pytorch_optimizer.StableSPAM([p], RATE, (0.9, 0.95), weight_decay=0.2).step)
    assert gap(ours("--optim stable-spam", *data, 0.2), theirs) < 1e-4


def test_splus_matches_pytorch_optimizer():
    data = weights_and_gradients((6, 6), 110)
    options = dict(weight_decay=0.3, init_eps=0.0, betas=(0.9, 0.999))
    assert (
        gap(
            ours("--optim splus", *data, 0.3),
            drive(*data, lambda p: pytorch_optimizer.SPlus([p], RATE, **options).step),
        )
        < 1e-3
    )


def test_snoo_is_nesterov_sgd_on_the_drift():
    data = weights_and_gradients((6, 5), 10)

    def make(p):
        slow = p.detach().clone()
        inner, count = torch.optim.AdamW([p], RATE, (0.9, 0.95), weight_decay=0), iter(range(1, 99))
        outer = torch.optim.SGD([slow], 0.68, 0.37, nesterov=True)

        def step():
            inner.step()
            if next(count) % 3 == 0:
                slow.grad = slow - p.detach()
                outer.step()
                p.data.copy_(slow)

        return step

    snoo = "--second_order_optim snoo --second_order_interval 3"
    assert gap(ours(snoo, *data), drive(*data, make)) < 1e-4
    assert gap(ours(f"{snoo} --second_order_lr 1 --second_order_momentum 0", *data), ours("", *data)) < 1e-4


def test_newton_schulz_scales_a_large_matrix_by_its_true_norm():
    X, value = torch.full((1, 256, 8192), 0.3), 1.0  # its one singular value, over its norm
    for _ in range(5):
        value = 3.4445 * value - 4.775 * value**3 + 2.0315 * value**5
    expected = torch.full_like(X, value / math.sqrt(X.numel()))
    torch.testing.assert_close(dragon.orthogonalize(X), expected, rtol=2e-4, atol=0)
