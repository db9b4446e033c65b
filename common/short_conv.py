"""A short causal convolution, its SiLU and each head's norm, as Triton kernels. Importing this needs Triton.

A token has C channels, in heads of W.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096  # entries that a program works on: some tokens of one head


@triton.jit
def activate(
    x: "tl.tensor", taps: "tl.tensor", pos: "tl.tensor", out: "tl.tensor", grad: "tl.tensor", d_taps: "tl.tensor",
    C: tl.constexpr, W: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, LENGTH: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Write the result or, going backward, the gradient of the sum z and this tile's part of the taps' gradient."""
    t = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.program_id(1) * W + tl.arange(0, W)[None, :]
    reach, z = tl.load(pos + t), tl.zeros((ROWS, W), tl.float32)
    for by in tl.static_range(K):
        z += tl.load(taps + by * C + c) * tl.load(x + (t - by) * C + c, reach >= by, 0).to(tl.float32)
    gate = tl.sigmoid(z)
    y = z * gate
    if LENGTH > 0:
        shrink = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + 1e-6)
        y *= shrink
    if BACKWARD:
        dy = tl.load(grad + t * C + c, reach >= 0, 0).to(tl.float32)
        if LENGTH > 0:
            dy = (dy - y * tl.sum(dy * y, 1, keep_dims=True)) * (LENGTH * shrink)
        y = dy * gate * (1 + z * (1 - gate))
        for by in tl.static_range(K):
            part = tl.sum(y * tl.load(x + (t - by) * C + c, reach >= by, 0).to(tl.float32), 0, keep_dims=True)
            tl.store(d_taps + (tl.program_id(0) * K + by) * C + c, part)
    elif LENGTH > 0:
        y *= LENGTH
    tl.store(out + t * C + c, y, reach >= 0)


@triton.jit
def gather_later(
    dz: "tl.tensor", taps: "tl.tensor", pos: "tl.tensor", dx: "tl.tensor",
    C: tl.constexpr, W: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """x's gradient, from the sums that it went into."""
    t = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.program_id(1) * W + tl.arange(0, W)[None, :]
    total = tl.zeros((ROWS, W), tl.float32)
    for by in tl.static_range(K):
        reached = tl.load(pos + t + by) >= by
        total += tl.load(taps + by * C + c) * tl.load(dz + (t + by) * C + c, reached, 0).to(tl.float32)
    tl.store(dx + t * C + c, total, tl.load(pos + t) >= 0)


def tiling(x: Tensor, taps: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid, and the sizes that both kernels take."""
    B, T, H, W = x.shape
    rows = max(1, TILE // W)
    return ((B * T + rows - 1) // rows, H), dict(C=H * W, W=W, K=len(taps), ROWS=rows, num_warps=8)


class ShortConv(torch.autograd.Function):
    """SiLU(sum of x[t - by] * taps[by]), scaled to `length` in each head unless that is 0.

    x is (B, T, H, W) with W a power of two, and taps (K, H * W). pos (B, T) counts from each segment's start, before
    which x is 0. x and taps are contiguous.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, pos: Tensor, length: float) -> Tensor:
        (grid, sizes), out = tiling(x, taps), torch.empty_like(x)
        pos = torch.nn.functional.pad(pos.flatten().int(), (0, sizes["ROWS"] + len(taps)), value=-1)  # past the end
        activate[grid](x, taps, pos, out, x, taps, LENGTH=length, BACKWARD=False, **sizes)  # two stand-ins, not read
        ctx.length = length
        ctx.save_for_backward(x, taps, pos)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, taps, pos = ctx.saved_tensors
        (grid, sizes), dz, dx = tiling(x, taps), torch.empty_like(x), torch.empty_like(x)
        d_taps = taps.new_empty(grid[0], *taps.shape)
        activate[grid](x, taps, pos, dz, grad.contiguous(), d_taps, LENGTH=ctx.length, BACKWARD=True, **sizes)
        gather_later[grid](dz, taps, pos, dx, **sizes)
        return dx, d_taps.sum(0), None, None
