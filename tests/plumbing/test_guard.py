import math

import pytest
import torch

from common.guard import total_norm
from support import ROOT


def test_the_norm_of_a_large_tensor_matches_its_closed_form():
    x = torch.full((4099, 1025), 0.1)
    assert total_norm([x]).item() == pytest.approx(0.1 * math.sqrt(x.numel()), rel=1e-5)


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (256, 256), (65537,), (32, 4096), (301, 7, 59)])
def test_the_norm_counts_every_entry_once_whatever_the_layout(shape):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    tensors = [x, torch.ones(3, dtype=torch.float64), 2 * x.permute(tuple(reversed(range(x.ndim))))]
    expected = math.sqrt(3 + 5 * math.fsum(value**2 for value in x.flatten().tolist()))
    assert total_norm(tensors).item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("at", [0, -1])
def test_one_entry_that_is_not_finite_shows_in_the_norm(bad, at):
    x = torch.ones(100_000)
    x[at] = bad
    assert not total_norm([x]).isfinite()


def test_no_script_takes_torchs_own_norm_of_its_gradients():
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("train_*.py")]
    assert sources and not any("get_total_norm" in source or "clip_grad_norm_" in source for source in sources)
