"""A sweep's result: the final figure against the swept flag, as a table and as a curve for each width."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.console import say
from tools._grid import Point, label
from tools._report import is_number, literal, print_table, save_figure

Cells = dict[str, list[float]]  # the swept flag's value -> a figure for each seed; infinite where the run diverged


def _order(value: str) -> tuple[float, int, str]:
    return (float(value), 0, "") if is_number(value) else (math.inf, len(value), value)


def curves_of(results: Sequence[tuple[Point, float]], x: str) -> tuple[list[str], dict[str, Cells]]:
    """The swept values in order, and a curve for each combination of the other flags but the seed."""
    curves: dict[str, Cells] = defaultdict(lambda: defaultdict(list))
    others = [name for name in results[0][0] if name not in (x, "seed")]
    for point, figure in sorted(results, key=lambda result: [_order(result[0][name]) for name in others]):
        curves[label({name: point[name] for name in others})][point[x]].append(figure)
    return sorted({point[x] for point, _ in results}, key=_order), curves


def means(cells: Cells, values: list[str]) -> dict[str, float]:
    """A value at which any seed diverged is passed over."""
    return {v: statistics.fmean(cells[v]) for v in values if v in cells and all(map(math.isfinite, cells[v]))}


def best(cells: Cells, values: list[str]) -> str | None:
    found = means(cells, values)
    return min(found, key=found.__getitem__, default=None)


def print_curves(values: list[str], curves: dict[str, Cells], x: str, metric: str) -> None:
    def cell(cells: Cells, value: str) -> str:
        if value not in cells:
            return ""
        if diverged := sum(not math.isfinite(figure) for figure in cells[value]):
            return "diverged" + f" {diverged}/{len(cells[value])}" * (len(cells[value]) > 1)
        spread = f" ± {statistics.stdev(cells[value]):.4f}" if len(cells[value]) > 1 else ""
        return f"{statistics.fmean(cells[value]):.4f}{spread}" + " *" * (value == best(cells, values))

    say(f"\nfinal {metric} (* the lowest of its column):")
    print_table(
        [x, *(name or metric for name in curves)], ([v, *(cell(c, v) for c in curves.values())] for v in values)
    )
    bests = {name: value for name, cells in curves.items() if (value := best(cells, values)) is not None}
    if not (all(map(is_number, values)) and x != "seed" and len(values) > 2):
        return
    for name, value in bests.items():
        tried = [v for v in values if v in curves[name]]
        if value in (tried[0], tried[-1]):
            say(
                f"{name or 'the curve'} is lowest at an end of the grid; extend the grid past {value}, and run it again"
            )
    if len(bests) > 1:
        places = [values.index(value) for value in bests.values()]
        say(f"the best {x} moves by {max(places) - min(places)} grid point(s) between the curves")


def draw_curves(values: list[str], curves: dict[str, Cells], x: str, metric: str, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.4))
    axes: Any = figure.subplots()
    numeric = all(is_number(v) and math.isfinite(float(v)) for v in values)
    place = {v: float(v) if numeric else i for i, v in enumerate(values)}
    if numeric and 0 < 4 * place[values[0]] <= place[values[-1]]:
        axes.set_xscale("log")
    handles = []
    for i, cells in enumerate(curves.values()):
        line, style = means(cells, values), {"color": f"C{i % 10}"}
        spreads = [statistics.stdev(cells[v]) if len(cells[v]) > 1 else 0 for v in line]
        dashes = ["-", "--", ":"][i // 10 % 3] if numeric else ""
        handles.append(axes.errorbar([place[v] for v in line], line.values(), spreads, fmt=f"o{dashes}", ms=4, **style))
        if (value := best(cells, values)) is not None:
            axes.plot(place[value], line[value], "*", ms=15, **style)
        diverged = [place[v] for v in cells if v not in line]
        axes.plot(diverged, [0.97 - 0.03 * i] * len(diverged), "x", transform=axes.get_xaxis_transform(), **style)
    if finite := sorted(mean for cells in curves.values() for mean in means(cells, values).values()):
        top = finite[0] + 5 * (statistics.median(finite) - finite[0])
        if finite[0] < top < finite[-1]:  # a run that blew up would flatten the rest
            axes.set_ylim(finite[0] - 0.05 * (top - finite[0]), top)
    ticks = [f"{float(v):.3g}" if numeric and not v.isdecimal() else literal(v) for v in values]
    axes.set_xticks(list(place.values()), ticks, rotation=45 if len(values) > 6 else 0)
    axes.minorticks_off()
    axes.set(xlabel=literal(x), ylabel=literal(f"final {metric}"), title=literal(title))
    axes.grid(alpha=0.3)
    names = [literal(name or metric) for name in curves]
    axes.legend(handles, names, title="★ lowest   × diverged", fontsize=8, title_fontsize=8)
    save_figure(figure, path)
