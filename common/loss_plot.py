"""Draws loss.png. All ranks wait for it at each validation, so it uses Pillow: matplotlib is several times slower."""

import functools
import importlib.util
import math
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from common.files import replacing

WIDTH, HEIGHT = 770, 462
FINE = 2  # Pillow's lines are jagged, so they are drawn this much larger and then reduced
CURVES = {"loss": ("training", "#5b9cc9"), "val_loss": ("validation", "#ff7f0e")}


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """matplotlib's, found without importing it. Pillow's own has only Latin letters."""
    spec = importlib.util.find_spec("matplotlib")
    path = Path((spec and spec.origin) or "").parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(path, size) if path.exists() else ImageFont.load_default(size)


class Axis:
    """A range a little wider than the values, and a label for each of the three to eight round numbers in it."""

    def __init__(self, values: list[float], whole: bool) -> None:
        low, high = min(values, default=0), max(values, default=0)
        span = 1.1 * max(high - low, abs(high) / 1000, 3 if whole else 1e-4)
        self.low = max((low + high - span) / 2, min(low, 0) - span / 22)  # below zero, only a margin
        self.high = self.low + span
        power = math.floor(math.log10(span / 8))
        gap = next(n * 10.0**power for n in (1, 2, 5, 10) if n * 10.0**power * 8 > span)
        gap = max(gap, 1) if whole else gap
        ticks = [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        form = f",.{max(0, -math.floor(math.log10(gap)))}f" if whole or max(-low, high) < 1e6 else ".5g"
        self.labels = {tick: format(tick, form) for tick in ticks}

    def place(self, value: float, start: float, end: float) -> float:
        return start + (end - start) * (value - self.low) / (self.high - self.low)


def _fit(title: str, width: int) -> str:
    """On one line. The middle goes first, since the runs of a sweep differ at the end."""
    shown = title = " ".join(title.encode(errors="replace").decode().split())
    half = len(title) // 2
    while _font(17).getlength(shown) > width:
        half = half * 9 // 10
        shown = f"{title[:half]}...{title[len(title) - half :]}"
    return shown


def draw_losses(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    curves = {}
    for key in CURVES:
        if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None and math.isfinite(row[key])]:
            curves[key] = points
    x = Axis([step for points in curves.values() for step, _ in points], whole=True)
    y = Axis([loss for points in curves.values() for _, loss in points], whole=False)
    font = _font(14)
    left = 38 + math.ceil(max(map(font.getlength, y.labels.values())))
    right, top, bottom = WIDTH - 36, 56, HEIGHT - 50

    def fine(step: float, loss: float) -> tuple[float, float]:
        return FINE * x.place(step, left, right), FINE * y.place(loss, bottom, top)

    image = Image.new("RGB", (FINE * WIDTH, FINE * HEIGHT), "white")
    pen = ImageDraw.Draw(image)
    for tick in x.labels:
        pen.line([fine(tick, y.low), fine(tick, y.high)], "#e6e6e6", FINE)
    for tick in y.labels:
        pen.line([fine(x.low, tick), fine(x.high, tick)], "#e6e6e6", FINE)
    for key, points in curves.items():
        colour, spots = CURVES[key][1], [fine(*point) for point in points]
        pen.line(spots, colour, 2 * FINE)
        for spot in spots if key == "val_loss" or len(spots) == 1 else []:
            pen.circle(spot, 4 * FINE, colour)

    image = image.reduce(FINE)
    pen = ImageDraw.Draw(image)
    write = functools.partial(pen.text, fill="black", font=font, anchor="mm")
    pen.rectangle((left, top, right, bottom), outline="black")
    for tick, label in x.labels.items():
        write((x.place(tick, left, right), bottom + 14), label)
    for tick, label in y.labels.items():
        write((left - 7, y.place(tick, bottom, top)), label, anchor="rm")
    for n, (key, points) in enumerate(curves.items()):
        (name, colour), start = CURVES[key], left + n * (right - left) // 2
        form = ".4f" if abs(points[-1][1]) < 1e6 else ".5g"
        pen.rectangle((start, top - 15, start + 20, top - 12), colour)
        write((start + 28, top - 13), f"{name} (last {points[-1][1]:{form}})", anchor="lm")
    write((WIDTH / 2, 16), _fit(title, WIDTH - 20), font=_font(17))
    write(((left + right) / 2, HEIGHT - 14), "step")
    side = Image.new("RGB", (bottom - top, 24), "white")
    ImageDraw.Draw(side).text((side.width / 2, 12), "loss (nats per token)", "black", font, "mm")
    image.paste(side.rotate(90, expand=True), (2, top))
    with replacing(path) as file:
        image.save(file, "png", compress_level=3)
