"""Every architecture is one graph."""

import pytest
import torch
from dragon_support import assert_same, tiny, tokens
from test_dragon_properties import EXTRAS, VARIANTS

import train_dragon as dragon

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
