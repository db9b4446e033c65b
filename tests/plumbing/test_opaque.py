import torch
from torch import Tensor

from common.opaque import opaque
from support import ROOT
from tools._source import import_script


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


SCRIPT = """
from torch import Tensor
from common.opaque import opaque
from common.settings import FACTOR

@opaque
def times(x: Tensor) -> list[Tensor]:
    return [x * FACTOR]
"""


def test_each_copy_of_common_leaves_the_others_operators_working(tmp_path):
    """A run that is loaded brings its own `common`, and its script may be the very one that is being compiled."""
    files = {"script.py": SCRIPT, "common/opaque.py": (ROOT / "common/opaque.py").read_text()}
    double, triple = (
        import_script(files | {"common/settings.py": f"FACTOR = {factor}"}, "script.py", tmp_path).times
        for factor in (2, 3)
    )
    both = torch.compile(lambda x: double(x) + triple(x), backend="aot_eager", fullgraph=True)
    assert [part.tolist() for part in both(torch.ones(2))] == [[2, 2], [3, 3]]


def test_it_is_traced_only_where_autograd_needs_its_gradient():
    """As when an edit makes RoPE's rate a parameter."""
    double, graphs = scaler(2), []

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x)[0]

        @staticmethod
        def backward(ctx, grad):
            return double(grad)[0]

    def record(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    x = torch.ones(2, requires_grad=True)
    for function, operators in ((lambda x: double(x)[0], 0), (lambda x: Doubled.apply(x), 2)):
        out = torch.compile(function, backend=record, fullgraph=True)(x)
        assert torch.autograd.grad(out.sum(), x)[0].tolist() == [2, 2]
        assert graphs[-1].count("torch.ops.trainsheet.") == operators
