"""Schedules as pure functions of the step, so a resume needs no state. `step` counts the steps already done."""

import math
from collections.abc import Callable

# The share of the way from the floor to the peak that is left when x of the decay has passed.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "1-sqrt": lambda x: 1 - math.sqrt(x),
}


def progress(step: int, start: float, length: float) -> float:
    """0 until `start`, then rising evenly to 1 over `length` steps."""
    return min(1.0, max(0.0, (step - start) / length)) if length > 0 else float(step >= start)


def wsd(step: int, steps: int, warmup: int, decay: int, shape: str = "linear", floor: float = 0.0) -> float:
    """The rate's multiplier: up from 1/warmup, flat at 1, and down towards `floor` over the last `decay` steps."""
    if step < warmup:
        return (step + 1) / warmup
    return floor + (1 - floor) * DECAYS[shape](progress(step, steps - decay, decay))


def cosine(step: int, steps: int, warmup: int, floor: float = 0.0) -> float:
    """Warm-up, then half a cosine over all the remaining steps."""
    return wsd(step, steps, warmup, steps - warmup, "cosine", floor)
