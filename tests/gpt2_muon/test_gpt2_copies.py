"""`--copy_order`: the guesses, and their mixture with the softmax."""

import json

import numpy as np
import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from gpt2_support import assert_same, random_ids, random_model, train

import train_gpt2_muon as script
from common.console import UserError
from support import curve


def searched(tokens, t, n):
    """What followed the n tokens that end at t, when they last occurred."""
    ends = [s for s in range(n - 1, t) if tokens[s + 1 - n : s + 1] == tokens[t + 1 - n : t + 1]]
    return tokens[ends[-1] + 1] if ends else -1


def repetitive(T):
    """Few ids, among them the first and the last, so that guesses of every length exist, agree and disagree."""
    ids = torch.tensor([0, 7, 260])[random_ids(T) % 3]
    ids[:, T - T // 3 :] = ids[:, : T // 3]
    return ids


@pytest.mark.parametrize("seed", range(40))
def test_the_guesses_equal_a_search(seed):
    draw = np.random.default_rng(seed)
    T, order = int(draw.choice([1, 2, 3, 17, 70])), int(draw.choice([1, 2, 16, 256]))
    ids = draw.choice([0, 1, T, T + 1, (1 << 24) - 1][: draw.integers(1, 6)], (3, T))
    lengths = [n for n in (1, 2, 4, 8, 16, 32, 64, 128, 256) if n <= order]
    expected = [[[searched(row, t, n) for t in range(T)] for row in ids.tolist()] for n in lengths]
    assert script.copy_guesses(torch.tensor(ids), order).tolist() == expected


@pytest.mark.parametrize("flags", [{}, dict(common_ids=100), dict(ngram_order=1, attention=False, copy_order=1)])
def test_the_mixture_equals_a_sum_of_probabilities(flags):
    model, ids = random_model("speedrun", **dict(n_layer=1, copy_order=8) | flags), repetitive(40)
    x, rows, params = model.features(ids), [], list(model.parameters())
    softmax, gates = model.softmax(x, None).softmax(-1), x @ model.copy_head.weight.T
    for b, tokens in enumerate(ids.tolist()):
        for t in range(40):
            weights = softmax[b, t]
            for k, gate in enumerate(gates[b, t]):
                weights = weights + gate.exp() * (torch.arange(261) == searched(tokens, t, 2**k))
            rows.append((weights / weights.sum()).log())
    expected, targets = torch.stack(rows).view(2, 40, 261), ids.roll(-1, 1)
    targets[:, 5::7], targets[:, 3::11] = script.IGNORE, 99
    losses = F.nll_loss(expected.mT, targets, reduction="none", ignore_index=script.IGNORE)
    torch._dynamo.reset()
    for forward in (model, torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=False)):
        assert_same(forward(ids), expected, params)
        assert_same(forward(ids, targets), losses, params)
    torch._dynamo.reset()


def test_the_model_is_told_how_many_guesses_there_are():
    model, ids = random_model("speedrun", n_layer=1, copy_order=4), repetitive(30)
    seen = []
    model.copy_table.register_forward_hook(lambda _, inputs, out: seen.append(inputs[0].tolist()))
    grad = torch.autograd.grad(model(ids, ids).sum(), model.copy_table.weight)[0]
    assert seen == [[[sum(searched(row, t, n) >= 0 for n in (1, 2, 4)) for t in range(30)] for row in ids.tolist()]]
    assert grad.abs().amax(1).min() > 0


def test_no_guess_comes_from_the_future_or_another_sequence():
    model, ids = random_model("speedrun", n_layer=1, copy_order=16), repetitive(60)
    logits = model(ids)
    for cut in range(1, 60):
        assert (model(ids[1:, :cut]) - logits[1:, :cut]).abs().max() < 1e-10


@pytest.mark.parametrize("gain", [1e4, -1e4])
def test_a_gate_that_is_sure_and_wrong_stays_finite(gain):
    model, ids = random_model("speedrun", torch.float32, n_layer=1, copy_order=4), repetitive(30)
    model.copy_head.weight.data *= gain
    for out in (model(ids), model(ids, random_ids(30))):
        assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), list(model.parameters()))))


def test_the_sprint_copies_what_it_has_never_trained_on(tmp_path):
    """Each random word comes four times, so three quarters of the letters' 4 bits can be saved, by copying alone."""
    words = ("".join(word) for word in np.random.default_rng(0).choice([*"abcdefghijklmnop"], (2000, 15)))
    (text := tmp_path / "words.txt").write_text("".join(4 * f"{word}\n" for word in words))
    with_copies, without = (
        curve(train(tmp_path / str(n), str(text), preset="sprint", steps=None, copy_order=n), "val_bpb")[-1]
        for n in (None, 0)
    )
    assert with_copies < 2 and without > 3.5


def test_a_run_that_does_not_name_the_flag_has_no_copies(tmp_path, text_file):
    run = train(tmp_path / "run", text_file, preset="sprint", copy_order=0)
    record = json.loads((run / "config.json").read_text())
    del record["flags"]["copy_order"], record["identity"]["--copy_order"]
    (run / "config.json").write_text(json.dumps(record))
    later = train(tmp_path / "later", text_file, preset="sprint", init_from=str(run), val_every=9)
    assert curve(later, "val_bpb")[0] == curve(run, "val_bpb")[-1]
    with pytest.raises(UserError, match="copy_"):
        train(run, text_file, preset="sprint", steps=6)
    assert json.loads((run / "config.json").read_text()) == record
    assert len(curve(train(run, text_file, preset="sprint", steps=6, copy_order=0), "val_bpb")) == 2


@pytest.mark.parametrize("order", [-1, 3, 512])
def test_an_order_that_is_no_small_power_of_two_is_refused(order):
    with pytest.raises(UserError, match="--copy_order must be 0, or a power of two"):
        script.resolve(script.Config(preset="sprint", copy_order=order))
