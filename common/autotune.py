"""Has Triton choose a kernel library's settings at the size of a training batch, and without minutes of compiling."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def settings_compiled_together() -> Iterator[None]:
    """Triton's tuner compiles one setting after the other, and fla-core's delta rule alone has some ninety."""
    import triton

    listed = triton.runtime.Autotuner.prune_configs  # called once for each kernel that is about to be tuned

    def compiled(tuner: Any, keywords: dict[str, Any]) -> list[Any]:
        settings = listed(tuner, keywords)
        with (
            ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),  # the tuner meets them again, and skips those settings
        ):
            for setting in settings:
                tuner.fn.run(*tuner.nargs.values(), **keywords | setting.all_kwargs() | {"warmup": True})
        return settings

    triton.runtime.Autotuner.prune_configs = compiled
    try:
        yield
    finally:
        triton.runtime.Autotuner.prune_configs = listed


def tune(kernel: Callable[..., Tensor], inputs: Sequence[Tensor], rows: int, length: int) -> None:
    """Run both passes once on `inputs` (B, T, ...), repeated to so many rows of that length.

    fla-core keeps the settings that won on its first inputs, on disk too, whatever the size of later ones.
    """
    b, t = (torch.arange(n, device=inputs[0].device) for n in (rows, length))
    leaves = [x.detach()[b[:, None] % x.size(0), t % x.size(1)].requires_grad_() for x in inputs]
    with settings_compiled_together():
        out = kernel(*leaves)
        torch.autograd.grad(out, leaves, out.detach())
