"""How long train_tpu_jax.py's step takes to trace and compile, as the model gets deeper.

python bench/jax_compile.py
python bench/jax_compile.py --preset 125m --topology v5e-4
"""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

import time
from dataclasses import dataclass, replace
from typing import Any

from common import flags
from common.console import launch, say


@dataclass(kw_only=True)
class Config(flags.Flags):
    preset: str = "smoke"
    """One of train_tpu_jax.py's."""
    depths: tuple[int, ...] = (2, 16, 128)
    """Numbers of blocks."""
    topology: str | None = None
    """A TPU slice to compile for. Default: this machine's devices."""


def main(config: Config) -> None:
    import train_tpu_jax as script

    given: dict[str, Any] = dict(preset=config.preset, topology=config.topology, dry_run=True)
    base, seconds = script.resolve(script.Config(**given)), []
    with script.Pod(base, topology=config.topology) as pod:
        for depth in config.depths:
            start, c = time.perf_counter(), replace(base, num_hidden_layers=depth)
            script.Program(c, script.plans(c, pod.chips)[-1], pod.chips).compile_step().result()
            seconds.append(time.perf_counter() - start)
            say(f"{depth:4} blocks: {seconds[-1]:5.1f} s, {seconds[-1] / seconds[0]:.2f}x")


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__)))
