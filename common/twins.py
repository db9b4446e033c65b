"""A trial that keeps an edit to a hand-written kernel, or to its plain twin, from passing unnoticed.

Such an edit could leave the backward pass behind, or act on one device and not on another. The trial takes
milliseconds on a CPU, whatever the run's device: the tools may later run the model there.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from common.console import UserError

_forced: bool | None = None


def fast(condition: bool) -> bool:
    """`condition`, which chooses a kernel over its plain form. A trial takes both branches."""
    return condition if _forced is None else _forced


def _result(function: Callable[..., Tensor], inputs: Sequence[Tensor], branch: bool) -> Tensor:
    global _forced
    _forced = branch
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # for dropout
            return function(*inputs).double()
    finally:
        _forced = None


def _has_own_backward(out: Tensor) -> bool:
    """Did an `autograd.Function` have a part in it?"""
    seen, waiting = set(), [out.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)


def _noise(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def _is_slope(loss: Callable[[list[Tensor]], Tensor], inputs: list[Tensor], grads: Sequence[Tensor]) -> bool:
    """By central differences along a random line, on which each input has a slope near 1."""
    ways = [_noise(grad.shape, 100 + i) / grad.norm().clamp_min(1e-3) for i, grad in enumerate(grads)]
    claimed = sum((grad * way).sum() for grad, way in zip(grads, ways, strict=True))
    for step in (1e-6, 2e-2):  # the longer one is for code that rounds to fp32
        step /= max(float(way.abs().max()) for way in ways)
        ends = ([x + (way * side).to(x.dtype) for x, way in zip(inputs, ways, strict=True)] for side in (step, -step))
        up, down = map(loss, ends)
        if abs((up - down) / (2 * step) - claimed) <= 1e-3:
            return True
    return False


def check(
    name: str, function: Callable[..., Tensor], *shapes: tuple[int, ...], twin: Callable[..., Tensor] | None = None
) -> None:
    """Refuse a `function` whose branches or `twin` disagree on noise, or whose gradient is wrong."""
    try:
        fault = _fault(function, twin, shapes, torch.float64)
    except RuntimeError:  # an edit that casts some tensors to fp32 leaves the others in fp64
        fault = _fault(function, twin, shapes, torch.float32)
    if fault:
        raise UserError(
            f"{name}: {fault}. After an edit to one, change the other to match; or call the plain form alone, which "
            "autograd differentiates. If you mean it, as with a straight-through gradient, delete this trial's line in "
            "the script's `check_twins`"
        )


def _fault(
    function: Callable[..., Tensor],
    twin: Callable[..., Tensor] | None,
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
) -> str | None:
    def loss(out: Tensor) -> Tensor:
        return (out * _noise(out.shape, len(shapes))).sum()

    def gradients(out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss(out), inputs, materialize_grads=True)

    inputs = [_noise(shape, i).to(dtype).requires_grad_() for i, shape in enumerate(shapes)]
    out = _result(function, inputs, True)
    for form in filter(None, (function, twin)):
        gap = (((plain := _result(form, inputs, False)) - out).norm() / out.norm()).item()
        if not gap <= 1e-5:
            return f"the fast form and the plain one differ by {gap:.1e}"
    grads = gradients(out)
    if _has_own_backward(plain):
        is_right = _is_slope(lambda xs: loss(_result(function, xs, True)), inputs, grads)
    else:
        is_right = all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(grads, gradients(plain), strict=True))
    return None if is_right else "the backward pass does not give the gradient of the forward pass"
