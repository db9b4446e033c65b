"""The coord check: does one update move a model's weights and activations by the same amount at every width?

Each run records its first updates into a folder that runs of other widths share, and then judges the whole folder:

    check = CoordCheck(flags, world, model, matrices, blocks, probe, run={"d_model": 256, ...})
    for step in ...:
        with check.update(step):
            optimizer.step()
"""

from __future__ import annotations

import json
import math
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.console import UserError, say, warn
from common.files import lock, replacing, write_json, writing
from common.flags import RunFlags
from common.metrics import Row, read_rows
from common.world import World

if TYPE_CHECKING:  # torch is slow to import, and `--help` needs the flags below
    from torch import Tensor, nn

INIT = -1  # the step of the rows that describe the first weights
TOLERANCE = 0.2  # of a class's median slope
FAR_OFF = 0.5  # one matrix's slope strays by about 0.35 in a sound model, and by 1 with a stray factor of the width
SETUP = ("parametrization", "optim", "model", "n_layers")  # runs that differ in these are judged apart
FIXED = ("lr", "batch_size", "iterations", "head_dim", "base_width")  # a slope means nothing if one of these varies
CLASSES = ("embed", "hidden", "expert", "head", "block", "block change", "logits", "logits change")
Curves = dict[tuple[str, str], dict[int, dict[int, float]]]  # (class, name) -> step -> width -> value


@dataclass(kw_only=True)
class CoordCheckFlags(RunFlags):
    # -- Coord check
    coord_check: bool = False
    """Record the sizes of a few updates and stop. Run it at several widths to test the parametrisation."""
    coord_check_sweep_dir: str = "runs/coord_check"
    """The folder that those runs share; it gets coord_check.png and coord_check.json."""
    coord_check_steps: str = "1,2,5,10"
    """The updates to record, counted from 1."""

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
            self.idle("coord_check_sweep_dir coord_check_steps", "without --coord_check")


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
    run: d_model, n_layers, parametrization, optim and model (a label); any more is copied into each row.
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
        self.world, self.matrices, self.blocks, self.probe = world, matrices, blocks, probe
        self.folder, self.steps = Path(flags.coord_check_sweep_dir).expanduser(), flags.recorded_steps()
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
        try:
            with torch.no_grad():
                logits = self.probe().float()
        finally:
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
                row["delta_fro"] = x.norm(dim=(-2, -1)).mean().item() if before else 0.0
                row["delta_rms"] = _rms(x) if before else 0.0
                # How far the update can move the RMS of the output, for an input of RMS 1 (one-hot, for a table).
                row["delta_scaled"] = spectral / n**0.5 if kind == "embed" else factor * spectral * (n / m) ** 0.5
                self.rows["delta_w"].append(row)
        for name, x in activations.items():
            sizes = {"rms": _rms(x), "delta_rms": _rms(x - self.first[name])}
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
            report(self.folder)


def _curves(rows: list[Row], key: str) -> Curves:
    """Repeats are averaged. What has no logarithm, such as a layer that has not yet moved, is left out."""
    points = defaultdict(list)
    for row in rows:
        if 0 < row.get(key, 0) < math.inf:
            change = " change" * (key == "delta_rms")
            kind = row.get("class") or ("logits" if row["activation"] == "logits" else "block") + change
            points[kind, row.get("param") or row["activation"], row["step"], row["d_model"]].append(row[key])
    curves: Curves = defaultdict(lambda: defaultdict(dict))
    for (kind, name, step, width), values in sorted(points.items()):
        curves[kind, name][step][width] = statistics.fmean(values)
    return curves


def _slope(by_step: dict[int, dict[int, float]]) -> float | None:
    """Of log value against log width: the median of each update's least-squares fit."""
    fits = [
        statistics.linear_regression([math.log(x) for x in line], [math.log(y) for y in line.values()]).slope
        for step, line in by_step.items()
        if step != INIT and len(line) > 1
    ]
    return statistics.median(fits) if fits else None


def _judge(weights: list[Row], activations: list[Row]) -> Row:
    shapes, raw = defaultdict(set), _curves(weights, "delta_spectral")
    for row in weights:
        shapes[row["param"]].add(tuple(row["shape"][-2:]))
    items = []
    curves = _curves(weights, "delta_scaled") | _curves(activations, "rms") | _curves(activations, "delta_rms")
    for (kind, name), by_step in curves.items():
        if (slope := _slope(by_step)) is None:
            continue
        item: Row = {"class": kind, "name": name, "slope": slope, "expected": -0.5 if kind == "logits" else 0.0}
        if name in shapes and kind in CLASSES[:4]:
            # The theory is about matrices that grow on both sides; a fixed rank or count of experts is outside it.
            grows = all(len(set(side)) > 1 for side in zip(*shapes[name], strict=True))
            item |= {"spectral_slope": _slope(raw[kind, name]), "judged": grows or kind in ("embed", "head")}
        else:
            item["judged"] = kind.startswith("block")  # muP's logits start smaller at each width, by design
        items.append(item)
    classes = {}
    for kind in CLASSES:
        if slopes := [item["slope"] for item in items if item["class"] == kind and item["judged"]]:
            median = statistics.median(slopes)
            # The stream may shrink with the width while a layer fades in or averages over it; it may not grow.
            passed = median <= TOLERANCE if kind.startswith("block") else abs(median) <= TOLERANCE
            classes[kind] = {"slope": median, "expected": 0.0, "count": len(slopes), "pass": passed}
    parameters = [item for item in items if "spectral_slope" in item]
    return {
        "widths": sorted({row["d_model"] for row in weights}),
        "pass": all(c["pass"] for c in classes.values()) if classes else None,
        "classes": classes,
        "far_off": [item["name"] for item in parameters if item["judged"] and abs(item["slope"]) > FAR_OFF],
        "parameters": parameters,
        "activations": [item for item in items if "spectral_slope" not in item],
    }


def _title(setup: Row) -> str:
    return "{parametrization}, {optim}, {model}, {n_layers} layers".format(**setup)


def _print(setup: Row) -> None:
    say(f"coord check of {_title(setup)}, at width {', '.join(map(str, setup['widths']))}")
    if setup["pass"] is None:
        say("  no verdict yet: run it again at another width")
        return
    items = setup["parameters"] + setup["activations"]
    width = max(len(item["name"]) for item in items)
    say(f"  {'':{width}}  {'class':13}  slope  expected")
    for item in items:
        far_off = item["name"] in setup["far_off"] and "spectral_slope" in item
        remark = "far off" if far_off else "" if item["judged"] else "not judged"
        slopes = f"{item['slope']:+.2f}  {item['expected']:8g}"
        say(f"  {item['name']:{width}}  {item['class']:13}  {slopes}  {remark}".rstrip())
    for kind, c in setup["classes"].items():
        median = f"median of {c['count']}"
        say(f"  {median:{width}}  {kind:13}  {c['slope']:+.2f}  {0:8}  {'ok' if c['pass'] else 'FAILS'}")
    failing = ", ".join(kind for kind, c in setup["classes"].items() if not c["pass"])
    verdict = "PASS" if setup["pass"] else f"FAIL: the median slope is more than {TOLERANCE} from 0 for {failing}"
    far = setup["far_off"]
    named = ", ".join(far[:8]) + f" and {len(far) - 8} more" * (len(far) > 8)
    say(f"  verdict: {verdict}" + f"; far off: {named}" * bool(far))


def _draw(setups: list[tuple[Row, list[Row], list[Row]]], path: Path) -> None:
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

    columns = max(len({row["step"] for row in weights}) for _, weights, _ in setups)
    figure = Figure(figsize=(1.5 + 2.4 * columns, 6.6 * len(setups)))
    for (setup, weights, activations), part in zip(
        setups, figure.subfigures(len(setups), squeeze=False).flat, strict=True
    ):
        verdict = {True: "pass", False: "FAIL", None: "one width so far"}[setup["pass"]]
        part.suptitle(
            f"{_title(setup)}: {verdict} (after Init, the two lower rows should be flat but for the logits)",
            parse_math=False,
        )
        steps, legend = sorted({row["step"] for row in weights}), {}
        panels = {
            "spectral norm of W, then of ΔW": _curves(weights, "delta_spectral"),
            "the same, scaled": _curves(weights, "delta_scaled"),
            "RMS of activations": _curves(activations, "rms") | _curves(activations, "delta_rms"),
        }
        margins = {"left": 0.07, "right": 0.99, "top": 0.9, "bottom": 0.14, "wspace": 0.35, "hspace": 0.12}
        grid: Any = part.subplots(3, len(steps), sharex=True, squeeze=False, gridspec_kw=margins)
        for (label, curves), row in zip(panels.items(), grid, strict=True):
            for step, axes in zip(steps, row, strict=True):
                axes.set(xscale="log", yscale="log")
                for i, kind in enumerate(CLASSES):
                    lines = [list(c[step].items()) for (k, _), c in curves.items() if k == kind and c.get(step)]
                    if lines:
                        legend[kind] = axes.add_collection(LineCollection(lines, color=f"C{i}", lw=1, alpha=0.7))
                        axes.scatter(
                            *zip(*(point for line in lines for point in line), strict=True), s=6, color=f"C{i}"
                        )
                axes.set_xticks(setup["widths"], map(str, setup["widths"]))
                axes.minorticks_off()
                axes.tick_params(labelsize=8)
                low, high = axes.get_ylim()
                axes.set_ylim(low / 3, high * 3)  # at least one labelled power of ten
                axes.grid(alpha=0.3)
            row[0].set_ylabel(label, fontsize=8)
        for step, top, bottom in zip(steps, grid[0], grid[-1], strict=True):
            top.set_title("Init" if step == INIT else f"Step {step}", fontsize=10)
            bottom.set_xlabel("d_model")
        part.legend(legend.values(), legend.keys(), loc="lower center", ncols=len(CLASSES), frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=90)


def report(folder: Path) -> bool:
    """Judge all runs in a folder: print the verdict, and write coord_check.json and coord_check.png."""
    groups: dict[tuple, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for side, (kind, needed) in enumerate([("delta_w", "delta_scaled"), ("activations", "activation")]):
        for path in sorted(folder.glob(f"{kind}_*.jsonl")):
            for row in (row for row in read_rows(path) if row.keys() >= {*SETUP, "d_model", needed}):
                groups[tuple(row[key] for key in SETUP)][side].append(row)
    setups = [(dict(zip(SETUP, key, strict=True)) | _judge(*rows), *rows) for key, rows in groups.items() if rows[0]]
    if not setups:
        raise UserError(
            f"{folder} holds no coord check; run a script with --coord_check --coord_check_sweep_dir {folder}"
        )
    verdicts = [setup["pass"] for setup, *_ in setups if setup["pass"] is not None]
    passed = bool(verdicts) and all(verdicts)
    summary = {"pass": passed, "tolerance": TOLERANCE, "setups": [setup for setup, *_ in setups]}
    write_json(folder / "coord_check.json", summary)
    _draw(setups, folder / "coord_check.png")
    for setup, weights, _ in setups:
        _print(setup)
        for key in FIXED:
            if len(values := sorted({row[key] for row in weights if row.get(key) is not None})) > 1:
                warn(
                    f"the runs of {_title(setup)} differ in {key} ({', '.join(map(str, values))}), so their slopes "
                    "do not measure the width alone; run them alike, or in separate folders"
                )
    say(f"coord check: {folder / 'coord_check.png'}, {folder / 'coord_check.json'}")
    return passed
