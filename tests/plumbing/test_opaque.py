import torch
from torch import Tensor

from common.opaque import opaque


def scaler(factor):
    @opaque
    def scale(x: Tensor) -> list[Tensor]:
        return [x * factor]

    return scale


def test_a_function_defined_again_leaves_the_first_one_working():
    """As when one process both imports a script and runs it."""
    double, triple = scaler(2), scaler(3)
    both = torch.compile(lambda x: double(x) + triple(x), backend="aot_eager", fullgraph=True)
    assert [part.tolist() for part in both(torch.ones(2))] == [[2, 2], [3, 3]]
