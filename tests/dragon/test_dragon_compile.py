"""Every architecture is one graph, or is cut only around fla-core's calls."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from dragon_support import assert_same, gap, tiny, tokens
from test_dragon_properties import EXTRAS, VARIANTS

import train_dragon as dragon
from common.batches import IGNORE

MASKS = "--intra_doc_masking --slw_warmup_iters 1 --slw_start 4"
FAMILIES = ["wtcCfTAvV", "nsmb", "gk23M", "lrd"]


def test_the_families_hold_every_letter():
    assert sorted("".join(FAMILIES)) == sorted(dragon.LETTERS)


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--layers_config {letters} {MASKS}" for letters in FAMILIES[:-1]),
        "--layers_config lrd --layers_mlp_config ddm",
        *(pytest.param(f"--layers_config {letters} {EXTRAS}", marks=pytest.mark.slow) for letters in FAMILIES),
        *(pytest.param(flags, marks=pytest.mark.slow) for flags in VARIANTS),
    ],
)
def test_the_forward_pass_compiles_without_a_graph_break(flags):
    torch._dynamo.reset()
    model, ids = tiny(flags), tokens(2, 12)
    ids[0, 5] = 1
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(compiled(ids, ids)[0], model(ids, ids)[0], model.parameters(), 1e-7)


def test_attention_compiles_at_a_second_length():
    """torch then traces the length as a symbol."""
    torch._dynamo.reset()
    model = tiny("--layers_config d")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for ids in (tokens(2, 20), tokens(2, 24)):
        assert_same(compiled(ids), model(ids), model.parameters())
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("precision", "tolerance"), [pytest.param(torch.float32, 1e-4, marks=pytest.mark.slow), (torch.bfloat16, 0.1)]
)
def test_inductors_code_for_a_mixer_has_the_gradients_of_fp64(precision, tolerance):
    """Only Inductor acts on `laid_out`, and only bf16 on what is narrowed."""
    flags = "--layers_config d --intra_doc_masking"
    ours, exact, ids = tiny(flags, torch.float32), tiny(flags), tokens(2, 16)
    ids[0, 5] = 1
    u, probe = torch.randn(2, 2, 16, 16)
    torch._dynamo.reset()
    ours.blocks[0].mixer.compile(fullgraph=True)
    found = []
    for model, x in ((ours, u.requires_grad_()), (exact, u.double())):
        mixer = model.blocks[0].mixer
        with torch.autocast("cpu", enabled=model is ours and precision == torch.bfloat16):
            out = mixer(x, model.context(ids))
        found.append([out, *torch.autograd.grad((out * probe).sum(), [x, *mixer.parameters()])])
    assert found[0][0].dtype == precision
    assert all(gap(*pair) < tolerance for pair in zip(*found, strict=True))


@dragon.eager
def stand_in_for_fla(kernel, ctx, turns, q, k, v, *gates):
    plain = replace(ctx, fast=frozenset())
    return (
        dragon.linear_scan(q, k, v, *gates, plain, turns)
        if kernel == "scan"
        else dragon.delta_rule(q, k, v, *gates, plain)
    )


@dragon.eager  # so that every variant is tried across a cut, as it would be with document masks
def stand_in_for_gated_delta(*inputs):
    pos = torch.arange(inputs[0].size(1)).expand(inputs[0].shape[:2])
    return dragon.in_spans(dragon.delta_rule_plain, *inputs, pos=pos)


@pytest.fixture
def compile_around_fla(monkeypatch):
    """Compiles a model's blocks as on a GPU, and returns the set to which their graphs are added."""
    graphs, compile = set(), torch.compile

    def backend(graph, inputs, options):
        graphs.add(torch._guards.CompileContext.current_compile_id())  # one may take several attempts
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def prepare(model):
        model.fast = frozenset(["gdn", "kda", "scan"])
        dragon.compile_blocks(model)
        return graphs

    torch._dynamo.reset()
    monkeypatch.setattr(dragon, "call_fla", stand_in_for_fla)
    monkeypatch.setattr(dragon, "GatedDelta", SimpleNamespace(apply=stand_in_for_gated_delta))
    monkeypatch.setattr(torch, "compile", partial(compile, backend=backend))
    with torch._dynamo.config.patch(nested_graph_breaks=False):  # put back for later tests
        yield prepare


@pytest.mark.parametrize(
    "flags",
    [
        "--layers_config lrd --intra_doc_masking --resformer --mlp_linking",
        *(pytest.param(f"--layers_config {letters} {EXTRAS}", marks=pytest.mark.slow) for letters in FAMILIES[2:]),
        pytest.param("--layers_config lr --activation_checkpointing", marks=pytest.mark.slow),
        *(pytest.param(flags, marks=pytest.mark.slow) for flags in VARIANTS),
    ],
)
def test_blocks_compiled_around_fla_keep_their_gradients(flags, compile_around_fla):
    model, ids = tiny(flags), tokens(2, 12)
    ids[0, 5] = 1
    plain = model(ids, ids)[0]
    compile_around_fla(model)
    assert_same(model(ids, ids)[0], plain, model.parameters(), 1e-7)


def test_a_call_of_fla_cuts_a_block_once_and_like_blocks_share_their_code(compile_around_fla):
    model, ids = tiny("--layers_config ddd --intra_doc_masking"), tokens(2, 12)
    graphs = compile_around_fla(model)
    model(ids, ids)
    assert len(graphs) == 3  # before the call, after it, and the loss


@pytest.mark.parametrize(("patch", "vocab_size"), [(1, 29), (3, 29), (1, None)])
def test_the_compiled_loss_of_an_accelerator_is_the_cross_entropy(patch, vocab_size, monkeypatch):
    h, head = inputs = [torch.randn(rows, 8, dtype=torch.float64, requires_grad=True) for rows in (10, 32)]
    targets = tokens(10, patch) % 29
    targets[3, 0] = IGNORE
    theirs = F.cross_entropy((h @ head.T)[:, :vocab_size, None].expand(-1, -1, patch), targets, reduction="none")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert_same(dragon.cross_entropy(h, head, targets, vocab_size), theirs, inputs)
