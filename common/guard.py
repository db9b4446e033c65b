"""Measures and clips the gradient, and holds back a step that is not finite without making the host wait."""

import math

import torch
from torch import Tensor

from common.devices import LossScale, Machine
from common.run import Run

ROW = 4096  # few enough squares for fp32 to add up with little rounding


class Guard(LossScale):
    """`halted` lives on the device, and is 1 from the first step that is not finite. An optimizer takes it as
    `found_inf` and then leaves the weights alone; the run ends when it next logs, validates or saves.

    Under fp16 the next step's factor depends on this one, so the host does wait, and `halted` is None. So on MPS.
    """

    def __init__(self, machine: Machine, run: Run) -> None:
        super().__init__(machine.precision)
        waits = self.dynamic or machine.device.type == "mps"
        self.run, self.halted = run, None if waits else torch.zeros((), device=machine.device)

    def admits(self, loss: Tensor, grad_norm: Tensor) -> bool:
        """Are the optimizers to be called? All ranks pass the same values. It may change `factor`: read that first."""
        if self.halted is None:
            sound = self.accepts(self.run.step, loss.item(), grad_norm.item())
            self.run.watch(loss, grad_norm if sound else 0.0)
            return sound
        self.halted.masked_fill_(~(loss.isfinite() & grad_norm.isfinite()), 1)
        self.run.watch(loss, grad_norm)
        return True


def total_norm(tensors: list[Tensor]) -> Tensor:
    """The 2-norm of all their entries.

    On a CPU torch adds up a tensor's squares in a few running sums on one thread, and the rounding leaves the norm of
    200 million entries 3% short. So large tensors are first reduced to the norms of short rows, which is faster too.
    """
    parts = []
    for x in tensors:
        if x.is_cpu and x.numel() > 16 * ROW:
            rows, x = x.flatten().tensor_split([x.numel() // ROW * ROW])
            parts.append(torch.linalg.vector_norm(rows.view(-1, ROW), dim=1))
        parts.append(x)
    return torch.nn.utils.get_total_norm(parts)


def clip(grads: list[Tensor], norm: Tensor, limit: float, factor: float) -> None:
    """Divide the gradients by `factor`, after which their norm is `norm`, and shrink that to `limit` (0: none)."""
    if limit or factor != 1:
        torch._foreach_mul_(grads, ((limit or math.inf) / (norm + 1e-6)).clamp(max=1) / factor)
