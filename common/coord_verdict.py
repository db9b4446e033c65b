"""Judging a folder of coord-check records: slopes against the width or the depth, a table and a picture."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.console import UserError, say, warn
from common.files import replacing, write_json
from common.metrics import Row, read_rows

INIT = -1  # the step of the rows that describe the first weights
TOLERANCE = 0.2  # of a class's median slope
FAR_OFF = 0.5  # one matrix's slope strays by about 0.35 in a sound model, and by 1 with a stray factor of the width
SETUP = ("parametrization", "optim", "model", "variant", "n_layers")  # runs that differ in these are judged apart
DEPTH_SETUP = ("parametrization", "optim", "model", "variant", "d_model")
FIXED = ("lr", "batch_size", "iterations", "head_dim", "base_width")  # a slope means nothing if one of these varies
CLASSES = ("embed", "hidden", "expert", "head", "block", "block change", "logits", "logits change")
Curves = dict[tuple[str, str], dict[int, dict[int, float]]]  # (class, name) -> step -> width or depth -> value
Records = tuple[list[Row], list[Row]]  # of weights and of activations; each row's `size` is its width or depth


def _curves(rows: list[Row], key: str) -> Curves:
    """Repeats are averaged. What has no logarithm, such as a layer that has not yet moved, is left out."""
    points = defaultdict(list)
    for row in rows:
        if 0 < row.get(key, 0) < math.inf:
            change = " change" * (key == "delta_median")
            kind = row.get("class") or ("logits" if row["activation"] == "logits" else "block") + change
            points[kind, row.get("param") or row["activation"], row["step"], row["size"]].append(row[key])
    curves: Curves = defaultdict(lambda: defaultdict(dict))
    for (kind, name, step, size), values in sorted(points.items()):
        curves[kind, name][step][size] = statistics.fmean(values)
    return curves


def _slope(by_step: dict[int, dict[int, float]]) -> float | None:
    """Of log value against log size: the median of each update's least-squares fit."""
    fits = [
        statistics.linear_regression([math.log(x) for x in line], [math.log(y) for y in line.values()]).slope
        for step, line in by_step.items()
        if step != INIT and len(line) > 1
    ]
    return statistics.median(fits) if fits else None


def _by_depth(weights: list[Row], activations: list[Row]) -> Records:
    """Models of different depths share no list of blocks, so compare the average block's matrices, and the last block.

    The L blocks' updates add up in the stream: each matrix's, times its branch's factor, must shrink as 1 / L.
    """
    pooled = []
    for row in weights:
        name, in_block = re.subn(r"(?<=\.)\d+(?=\.)", "*", row["param"], count=1)
        share = row.get("branch", 1.0) * row["n_layers"] if in_block and row["class"] != "embed" else 1.0
        pooled.append(row | {"param": name, "size": row["n_layers"], "delta_scaled": row["delta_scaled"] * share})
    last = {row["n_layers"]: row["activation"] for row in activations if row["activation"] != "logits"}
    return pooled, [
        row | {"size": row["n_layers"], "activation": "logits" if row["activation"] == "logits" else "last block"}
        for row in activations
        if row["activation"] in ("logits", last.get(row["n_layers"]))
    ]


def _judge(weights: list[Row], activations: list[Row], over: str) -> Row:
    shapes, raw = defaultdict(set), _curves(weights, "delta_spectral")
    for row in weights:
        shapes[row["param"]].add(tuple(row["shape"][-2:]))
    items = []
    curves = _curves(weights, "delta_scaled") | _curves(activations, "rms") | _curves(activations, "delta_median")
    for (kind, name), by_step in curves.items():
        if (slope := _slope(by_step)) is None:
            continue
        expected = -0.5 if (kind, over) == ("logits", "width") else 0.0
        item: Row = {"class": kind, "name": name, "slope": slope, "expected": expected}
        if name in shapes and kind in CLASSES[:4]:
            # The theory is about matrices that grow on both sides; a fixed rank or count of experts is outside it.
            grows = over == "depth" or all(len(set(side)) > 1 for side in zip(*shapes[name], strict=True))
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
    moved = {row["param"] for row in weights if row["step"] != INIT and 0 < row["delta_scaled"] < math.inf}
    unmoved = [name for name in shapes if name not in moved]
    still = {row["class"] for row in weights} - {row["class"] for row in weights if row["param"] in moved}
    parameters = [item for item in items if "spectral_slope" in item]
    return {
        "over": over,
        f"{over}s": sorted({row["size"] for row in weights}),
        "pass": not still and all(c["pass"] for c in classes.values()) if classes else None,
        "classes": classes,
        "far_off": [item["name"] for item in parameters if item["judged"] and abs(item["slope"]) > FAR_OFF],
        "unmoved": unmoved,
        "parameters": parameters,
        "activations": [item for item in items if "spectral_slope" not in item],
    }


def _title(setup: Row) -> str:
    size = f"{setup['n_layers']} layers" if setup["over"] == "width" else f"width {setup['d_model']}"
    return ", ".join(filter(None, [*(str(setup[key]) for key in SETUP[:4]), size]))


def _sizes(setup: Row) -> list[int]:
    return setup[setup["over"] + "s"]


def _print(setup: Row) -> None:
    say(f"coord check of {_title(setup)}, at {setup['over']} {', '.join(map(str, _sizes(setup)))}")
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
    if not (setup["pass"] or failing):
        verdict = "FAIL: a whole class never moved"
    for remark, names in (("far off", setup["far_off"]), ("never moved", setup["unmoved"])):
        if names:
            verdict += f"; {remark}: {', '.join(names[:8])}" + f" and {len(names) - 8} more" * (len(names) > 8)
    say(f"  verdict: {verdict}")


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
            "RMS of activations": _curves(activations, "rms") | _curves(activations, "delta_median"),
        }
        margins = {"left": 0.07, "right": 0.99, "top": 0.9, "bottom": 0.14, "wspace": 0.35, "hspace": 0.12}
        grid: Any = part.subplots(3, len(steps), sharex=True, squeeze=False, gridspec_kw=margins)
        for (label, curves), row in zip(panels.items(), grid, strict=True):
            for step, axes in zip(steps, row, strict=True):
                axes.set(xscale="log", yscale="log")
                for i, kind in enumerate(CLASSES):
                    lines = [list(c[step].items()) for (k, _), c in curves.items() if k == kind and c.get(step)]
                    if lines:
                        legend[kind] = LineCollection(lines, color=f"C{i}", lw=1, alpha=0.7)
                        axes.add_collection(legend[kind], autolim=False)
                        axes.scatter(
                            *zip(*(point for line in lines for point in line), strict=True), s=6, color=f"C{i}"
                        )
                axes.set_xticks(_sizes(setup), map(str, _sizes(setup)))
                axes.minorticks_off()
                axes.tick_params(labelsize=8)
                low, high = axes.get_ylim()
                axes.set_ylim(low / 3, high * 3)  # at least one labelled power of ten
                axes.grid(alpha=0.3)
            row[0].set_ylabel(label, fontsize=8)
        for step, top, bottom in zip(steps, grid[0], grid[-1], strict=True):
            top.set_title("Init" if step == INIT else f"Step {step}", fontsize=10)
            bottom.set_xlabel(setup["over"])
        part.legend(legend.values(), legend.keys(), loc="lower center", ncols=len(CLASSES), frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=90)


def _setups(folder: Path) -> list[tuple[Row, list[Row], list[Row]]]:
    """Each set-up's verdict and rows. Runs with no fellow of another width are compared by depth, if possible."""
    groups: dict[tuple, Records] = defaultdict(lambda: ([], []))
    for side, (kind, needed) in enumerate([("delta_w", "delta_scaled"), ("activations", "activation")]):
        for path in sorted(folder.glob(f"{kind}_*.jsonl")):
            for row in ({"variant": "", "delta_median": row.get("delta_rms", 0)} | row for row in read_rows(path)):
                if row.keys() >= {*SETUP, "d_model", needed}:
                    groups[tuple(row[key] for key in SETUP)][side].append(row | {"size": row["d_model"]})
    groups = {key: rows for key, rows in groups.items() if rows[0]}
    families = defaultdict(list)
    for key, (weights, _) in groups.items():
        if len({row["d_model"] for row in weights}) == 1:
            row = weights[0] | {"model": weights[0].get("family", weights[0]["model"])}
            families[tuple(row[name] for name in DEPTH_SETUP)].append(key)
    deep = []
    for family, keys in families.items():
        if len(keys) > 1:
            members = [groups.pop(key) for key in keys]
            rows = _by_depth(*([row for member in members for row in member[side]] for side in (0, 1)))
            deep.append((dict(zip(DEPTH_SETUP, family, strict=True)) | _judge(*rows, "depth"), *rows))
    wide = [(dict(zip(SETUP, key, strict=True)) | _judge(*rows, "width"), *rows) for key, rows in groups.items()]
    return wide + deep


def report(folder: Path, missing: Sequence[str] = ()) -> bool:
    """Judge all runs in a folder: print the verdict, and write coord_check.json and coord_check.png.

    The check cannot pass with runs `missing`, such as a width that diverged.
    """
    if not (setups := _setups(folder)):
        raise UserError(
            f"{folder} holds no coord check; run a script with --coord_check --coord_check_sweep_dir {folder}"
        )
    verdicts = [setup["pass"] for setup, *_ in setups if setup["pass"] is not None]
    passed = bool(verdicts) and all(verdicts) and not missing
    summary = {
        "pass": passed,
        "tolerance": TOLERANCE,
        "missing": list(missing),
        "setups": [setup for setup, *_ in setups],
    }
    write_json(folder / "coord_check.json", summary)
    _draw(setups, folder / "coord_check.png")
    for setup, weights, _ in setups:
        _print(setup)
        for key in (*FIXED, "base_depth") if setup["over"] == "depth" else FIXED:
            if len(values := sorted({row[key] for row in weights if row.get(key) is not None})) > 1:
                warn(
                    f"the runs of {_title(setup)} differ in {key} ({', '.join(map(str, values))}), so their slopes "
                    f"do not measure the {setup['over']} alone; run them alike, or in separate folders"
                )
    if missing:
        say(f"verdict: FAIL, as these runs diverged or failed: {'; '.join(missing)}")
    say(f"coord check: {folder / 'coord_check.png'}, {folder / 'coord_check.json'}")
    return passed
