"""A sweep's grid: from `NAME=VALUES` words to the flags and the folder name of each run."""

import csv
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from common.console import UserError
from common.files import digest

MAX_RUNS = 10_000
Point = dict[str, str]  # an axis's name -> its value in one run
WIDTHS = ("d_model", "n_embd", "hidden_size", "width")
DEPTHS = ("layers_config", "n_layer", "n_layers", "num_hidden_layers", "depth")
NUMBER = r"(?:2\^-?\d{1,3}|\d*\.?\d+(?:[eE][-+]?\d+)?)"


@dataclass
class Axis:
    name: str  # one flag, or several joined by + that change together
    values: list[str]


def flag_name(word: str) -> str:
    return word.lstrip("-").replace("-", "_")


def is_one_of(axis: str, flags: Sequence[str]) -> bool:
    return not set(axis.split("+")).isdisjoint(flags)


def _number(text: str) -> float:
    return 2.0 ** int(text[2:]) if text.startswith("2^") else float(text)


def _expand(item: str) -> list[str]:
    """1..3 counts; 1e-3..8e-3x2 multiplies; so does 2^-9..2^-6, by 2."""
    if re.fullmatch(NUMBER, item) and not item.isdecimal():  # 1e-3 and 0.001 are one run
        return [f"{_number(item):.12g}"]
    if not (match := re.fullmatch(rf"({NUMBER})\.\.({NUMBER})(?:x({NUMBER}))?", item)):
        return [item]
    first, last = _number(match[1]), _number(match[2])
    if not (match[3] or item.startswith("2^")):
        if not (first.is_integer() and last.is_integer() and 0 <= last - first < MAX_RUNS):
            raise UserError(f"--grid cannot count through {item}; give a factor, as in 1e-3..8e-3x2, or a list")
        return [str(n) for n in range(int(first), int(last) + 1)]
    factor = _number(match[3] or "2")
    if not (0 < first <= last < math.inf and 1 < factor < math.inf):
        raise UserError(f"--grid cannot multiply through {item}; it must rise from above 0, by a factor above 1")
    count = min(MAX_RUNS, math.floor((math.log(last) - math.log(first)) / math.log(factor) + 1e-9))
    return [f"{first * factor**i:.12g}" for i in range(count + 1)]


def parse_grid(words: Sequence[str]) -> list[Axis]:
    axes: list[Axis] = []
    for word in words:
        names, _, listing = word.partition("=")
        flags = [flag_name(name) for name in names.split("+")]
        if not all(re.fullmatch(r"\w+", flag) for flag in flags) or not listing or "\n" in listing:
            raise UserError(f"--grid takes NAME=VALUE,VALUE, as in learning_rate=1e-3,2e-3, not {word!r}")
        items = [item for item in next(csv.reader([listing], skipinitialspace=True)) if item]
        axis = Axis("+".join(flags), list(dict.fromkeys(value for item in items for value in _expand(item))))
        if not axis.values:
            raise UserError(f"--grid gives {names} no value; list some, as in {names}=1,2")
        if len(flags) > 1 and (odd := [v for v in axis.values if v.count(":") not in (0, len(flags) - 1)]):
            raise UserError(f"--grid {names} takes one value for all its flags, or one each (1:2), not {odd[0]}")
        axes.append(axis)
    named = [flag for axis in axes for flag in axis.name.split("+")]
    if twice := [flag for flag in named if named.count(flag) > 1]:
        raise UserError(f"--grid names {twice[0]} twice; list its values once, with commas")
    if (count := math.prod(len(axis.values) for axis in axes)) > MAX_RUNS:
        raise UserError(f"--grid has {count:,} runs, and the limit is {MAX_RUNS:,}; take fewer values")
    return axes


def points(axes: Sequence[Axis]) -> list[Point]:
    """Seeds change slowest, so that a sweep which is cut short has whole curves."""
    ordered = sorted(axes, key=lambda axis: axis.name != "seed")
    names = [axis.name for axis in ordered]
    found = (dict(zip(names, values, strict=True)) for values in itertools.product(*(a.values for a in ordered)))
    return [{axis.name: point[axis.name] for axis in axes} for point in found]


def arguments(point: Point) -> list[str]:
    words = []
    for name, value in point.items():
        flags = name.split("+")
        values = value.split(":") if len(flags) > 1 and ":" in value else [value] * len(flags)
        words += [f"--{flag}={v}" for flag, v in zip(flags, values, strict=True)]
    return words


def label(point: Point) -> str:
    """Of flags that are set alike, the first stands for all."""
    words = []
    for name, value in point.items():
        words += [word[2:] for word in arguments({name: value})[: None if ":" in value else 1]]
    return " ".join(words)


def folder_name(point: Point) -> str:
    """Readable where it can be, and never the same for two points, on a disk that ignores letter case too."""
    exact = [f"{name.split('+')[0]}={value}" for name, value in sorted(point.items())]
    name = ",".join(re.sub(r"[^\w.+=-]", "_", part, flags=re.ASCII) for part in exact)
    plain = name == ",".join(exact) == name.lower() and len(name) <= 150
    return name if plain else f"{name[:150]}-{digest(exact)[:8]}"
