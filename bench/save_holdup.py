"""For how long a save holds up training, as a share of the time that the checkpoint takes to write.

    python bench/save_holdup.py                  # a torch state of 124M weights with Adam's moments
    python bench/save_holdup.py --framework jax

The hold-up is the time that `Checkpoints.save` takes to return. The write runs from then until the checkpoint is
flushed, checksummed and published.
"""

import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from common import flags
from common.checkpoints import Checkpoints
from common.console import launch, say
from common.world import World

WIDTH = 1024


@dataclass(kw_only=True)
class Config(flags.Flags):
    framework: Literal["torch", "jax"] = "torch"
    """Whose checkpoints."""
    weights: int = 124_000_000
    """Each is saved with two moments, in fp32."""
    saves: int = 7
    """The figure is their median."""
    device: str = "auto"
    """Where torch keeps the state."""
    folder: str = "."
    """On the disk to be measured."""


def torch_saver(config: Config, root: Path) -> tuple[Checkpoints, Any]:
    import torch

    from common.devices import Machine
    from common.state import TorchState

    machine = Machine(flags.RunFlags(device=config.device))
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(config.weights // WIDTH**2)]
    model = torch.nn.Sequential(*layers).to(machine.device)
    state = TorchState(machine, model, [torch.optim.AdamW(model.parameters())])
    state.reserve()  # as a run does before its first step
    for tensor in state.tensors().values():
        tensor.detach().normal_()
    return Checkpoints(root, machine, 1, 0), state


def jax_saver(config: Config, root: Path) -> tuple[Checkpoints, Any]:
    import jax
    import numpy as np

    from common.jax_checkpoints import JaxState, OrbaxCheckpoints

    spread, draw = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P()), np.random.default_rng(0)
    shape = config.weights // WIDTH**2, WIDTH, WIDTH
    arrays = {name: jax.device_put(draw.standard_normal(shape, np.float32), spread) for name in ("params", "mu", "nu")}
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=spread), arrays)
    feed: Any = SimpleNamespace(like=like["params"], positions={})
    state = JaxState(like, feed, {}, World())
    state.arrays = arrays
    return OrbaxCheckpoints(root, World(), 1, 0), state


def main(config: Config) -> None:
    config.require("weights", lambda n: n >= WIDTH**2, f"{WIDTH**2} or more")
    config.require("saves", lambda n: n >= 1, "1 or more")
    config.require("folder", lambda name: Path(name).is_dir(), "a folder")
    if config.framework == "jax":
        config.idle("device", "under JAX")
    with tempfile.TemporaryDirectory(dir=config.folder) as folder:
        saver = torch_saver if config.framework == "torch" else jax_saver
        checkpoints, state = saver(config, Path(folder).resolve() / "checkpoints")
        shares = []
        for step in range(1, config.saves + 1):
            start = time.perf_counter()
            checkpoints.save(step, state, {})
            held = time.perf_counter() - start
            checkpoints.wait()
            written = time.perf_counter() - start - held
            shares.append(held / written)
            say(f"save {step}: held up for {held:.3f} s, written in {written:.3f} s: {shares[-1]:.1%}")
        say(f"hold-up / write: median {statistics.median(shares):.1%}, worst {max(shares):.1%}")


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__)))
