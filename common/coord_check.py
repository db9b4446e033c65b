"""The coord check: does one update move a model's weights and activations by the same amount at every width?

Each run records its first updates into a folder that runs of other widths share, and then judges the whole folder:

    check = CoordCheck(flags, world, model, matrices, blocks, probe, run={"d_model": 256, ...})
    for step in ...:
        with check.update(step):
            optimizer.step()
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from common.console import UserError
from common.coord_verdict import INIT, report
from common.files import lock, replacing, writing
from common.flags import RunFlags
from common.metrics import Row
from common.world import World

if TYPE_CHECKING:  # torch is slow to import, and `--help` needs the flags below
    from torch import Tensor, nn


@dataclass(kw_only=True)
class CoordCheckFlags(RunFlags):
    # -- Coord check
    coord_check: bool = False
    """Record the sizes of a few updates and stop. Run it at several widths to test the parametrisation."""
    coord_check_sweep_dir: str = "runs/coord_check"
    """The folder that those runs share; it gets coord_check.png and coord_check.json."""
    coord_check_steps: str = "1,2,5,10"
    """The updates to record, counted from 1."""
    coord_check_verdict: bool = True
    """Judge and draw the folder after recording. A sweep does that once, at its end."""

    def recorded_steps(self) -> list[int]:
        words = self.coord_check_steps.replace(",", " ").split()
        if not words or not all(word.isdecimal() and 1 <= int(word) <= self.steps for word in words):
            raise UserError(
                f"--coord_check_steps must list steps from 1 to --steps ({self.steps}), such as 1,2,5,10, "
                f"not {self.coord_check_steps!r}"
            )
        return sorted(set(map(int, words)))

    def check_coord_flags(self) -> None:
        """Call once `steps` is settled. A coord check ends with its last recorded step."""
        if self.coord_check:
            self.idle("val_every save_every keep_last keep_every stop_at", "in a coord check")
            self.stop_at = self.recorded_steps()[-1]
        else:
            self.idle("coord_check_sweep_dir coord_check_steps coord_check_verdict", "without --coord_check")


def _whole(x: Tensor) -> Tensor:
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def _rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item()


def _spectral_norm(x: Tensor) -> float:
    """Of a matrix, or the mean over a stack of them. The Gram matrix of the short side is far quicker than an SVD."""
    import torch

    gram = x @ x.mT if x.size(-2) <= x.size(-1) else x.mT @ x
    return torch.linalg.eigvalsh(gram.cpu().double())[..., -1].clamp(min=0).sqrt().mean().item()


class CoordCheck:
    """Every rank makes one, before the first update, and calls it alike. The weights may be sharded.

    matrices: each parameter to record, with its class (embed, hidden, expert or head) and its forward factor.
    blocks: the modules whose output, or its first item, is recorded.
    probe: runs the model on one fixed batch, the same on every rank, and returns the logits.
    run: d_model, n_layers, parametrization, optim and model (a label); any more is copied into each row. For a check
        over depths: `family`, if the label changes with the depth, and `branch`, the factor on each residual branch.
    """

    def __init__(
        self,
        flags: CoordCheckFlags,
        world: World,
        model: nn.Module,
        matrices: Mapping[str, tuple[str, float]],
        blocks: Mapping[str, nn.Module],
        probe: Callable[[], Tensor],
        run: Row,
        run_id: str = "",
    ) -> None:
        self.world, self.model, self.matrices, self.blocks, self.probe = world, model, matrices, blocks, probe
        self.folder, self.steps = Path(flags.coord_check_sweep_dir).expanduser(), flags.recorded_steps()
        self.judges = flags.coord_check_verdict
        self.weights = {name: model.get_parameter(name) for name in matrices}
        run_id = run_id or "{parametrization}_{optim}_{model}_d{d_model}_l{n_layers}".format(**run) + f"_s{flags.seed}"
        self.run = run | {"run_id": re.sub(r"[^\w.+-]+", "_", run_id), "iterations": flags.steps}
        self.rows: dict[str, list[Row]] = {"delta_w": [], "activations": []}
        world.first(self._make_folder)
        self.first = self._activations()
        self._record(INIT, {}, self.first)

    def _make_folder(self) -> None:
        with writing(self.folder, "choose another --coord_check_sweep_dir"):
            self.folder.mkdir(parents=True, exist_ok=True)

    def _activations(self) -> dict[str, Tensor]:
        import torch

        seen: dict[str, Tensor] = {}

        def keeper(name: str) -> Callable[..., None]:
            return lambda _, __, out: seen.update({name: (out if torch.is_tensor(out) else out[0]).float().clone()})

        hooks = [block.register_forward_hook(keeper(name)) for name, block in self.blocks.items()]
        self.model.eval()  # or dropout would pass for a change in the weights
        try:
            with torch.no_grad():
                logits = self.probe().float()
        finally:
            self.model.train()
            for hook in hooks:
                hook.remove()
        return seen | {"logits": logits}

    def _record(self, step: int, before: Mapping[str, Tensor], activations: Mapping[str, Tensor]) -> None:
        stamp = self.run | {"ts": time.time(), "step": step}
        for name, (kind, factor) in self.matrices.items():
            weight = self.weights[name].detach()
            x = _whole(weight - before[name] if before else weight).float()
            if self.world.rank == 0:
                (m, n), spectral = x.shape[-2:], _spectral_norm(x)
                row = stamp | {"param": name, "shape": list(x.shape), "class": kind, "delta_spectral": spectral}
                row["delta_fro"] = x.square().sum((-2, -1)).sqrt().mean().item() if before else 0.0
                row["delta_rms"] = _rms(x) if before else 0.0
                # How far the update can move the RMS of the output, for an input of RMS 1 (one-hot, for a table).
                row["delta_scaled"] = spectral / n**0.5 if kind == "embed" else factor * spectral * (n / m) ** 0.5
                self.rows["delta_w"].append(row)
        for name, x in activations.items():
            change = x - self.first[name]
            sizes = {"rms": _rms(x), "delta_rms": _rms(change)}
            # One token that switches its expert can outweigh all the others, so the verdict takes the median token.
            sizes["delta_median"] = change.square().mean(-1).sqrt().median().item()
            self.rows["activations"].append(stamp | {"activation": name} | sizes)

    @contextmanager
    def update(self, step: int) -> Iterator[None]:
        """Put all that changes the weights in step `step` inside. After the last step, write and judge."""
        before = {name: w.detach().clone() for name, w in self.weights.items()} if step in self.steps else {}
        yield
        if before:
            self._record(step, before, self._activations())
        if step == self.steps[-1]:
            self.world.first(self._publish)

    def _publish(self) -> None:
        with lock(self.folder / ".lock", wait=True):  # type: ignore[union-attr]
            for kind, rows in self.rows.items():
                with replacing(self.folder / f"{kind}_{self.run['run_id']}.jsonl") as file:
                    file.writelines(json.dumps(row).encode() + b"\n" for row in rows)
            if self.judges:
                report(self.folder)
