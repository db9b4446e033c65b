"""Keeps a torch script from applying a step that is not finite, without making the host wait for the device."""

import math

import torch
from torch import Tensor

from common.devices import LossScale, Machine
from common.run import Run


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


def clip(grads: list[Tensor], norm: Tensor, limit: float, factor: float) -> None:
    """Divide the gradients by `factor`, after which their norm is `norm`, and shrink that to `limit` (0: none)."""
    if limit or factor != 1:
        torch._foreach_mul_(grads, ((limit or math.inf) / (norm + 1e-6)).clamp(max=1) / factor)
