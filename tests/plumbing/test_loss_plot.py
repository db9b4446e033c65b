import math
import random
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageColor, ImageDraw

from common import loss_plot
from common.loss_plot import CURVES, HEIGHT, WIDTH, Axis, draw_losses
from support import ROOT


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """Gives the pixels, and each text with its anchor point and its box."""
    texts, write = {}, ImageDraw.ImageDraw.text

    def note(pen, xy, text, fill, font, anchor):
        texts[text] = xy, pen.textbbox(xy, text, font, anchor)
        write(pen, xy, text, fill, font, anchor)

    def draw(rows, title="run"):
        draw_losses(rows, title, tmp_path / "loss.png")
        with Image.open(tmp_path / "loss.png") as image:
            return np.asarray(image), texts

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", note)
    return draw


def painted(pixels, key, x, y):
    around = pixels[round(y) - 1 : round(y) + 2, round(x) - 1 : round(x) + 2]
    return (around == ImageColor.getrgb(CURVES[key][1])).all(-1).any()


def test_the_curves_pass_where_the_labels_say(draw):
    losses, held_out = {100: 9, 200: 4, 300: 6, 500: 2}, {0: 8, 200: 7, 400: 3}
    rows = [{"step": step, "loss": losses.get(step), "val_loss": held_out.get(step)} for step in range(501)]
    pixels, texts = draw(rows)
    for key, points in ("loss", losses), ("val_loss", held_out):
        for step, loss in points.items():
            x, y = texts[str(step)][0][0], texts[str(loss)][0][1]
            assert painted(pixels, key, x, y) and not painted(pixels, key, x + 30, y - 60)
    assert texts["9"][0][1] < texts["2"][0][1] and texts["100"][0][0] < texts["500"][0][0]
    assert {"run", "step", "training (last 2.0000)", "validation (last 3.0000)"} <= set(texts)


@pytest.mark.parametrize("whole", [False, True])
def test_an_axis_holds_its_values_and_its_labels_are_true(whole):
    rng = random.Random(0)
    for _ in range(3000):
        if whole:
            values = [start := int(10 ** rng.uniform(-1, 8)), start + int(10 ** rng.uniform(-1, 8))]
        else:
            start = rng.choice([-1, 0, 1, 1]) * 10 ** rng.uniform(-12, rng.choice([2, 38]))
            values = [start, start + rng.choice([0, 1, abs(start)]) * 10 ** rng.uniform(-9, 2)]
        axis = Axis(values, whole)
        assert all(0.04 < axis.place(value, 0, 1) < 0.96 for value in values)
        assert 3 <= len(axis.labels) <= 8
        for tick, label in axis.labels.items():
            read = (int if whole else float)(label.replace(",", ""))
            assert 0 <= axis.place(tick, 0, 1) <= 1 and abs(read - tick) < 1e-6 * (axis.high - axis.low)
            assert read >= 0 or start < 0


@pytest.mark.parametrize(
    "losses",
    [{0: 0.0}, {1: 2.0, 2: 3e38}, {1: math.nan, 2: math.inf, 3: 1.0}, {1: 11.0, 7_000_000: 1e-9}, {5: 999_999.9}],
    ids=str,
)
def test_no_text_overlaps_another_or_leaves_the_picture(draw, losses):
    _, texts = draw([{"step": s, "loss": loss, "val_loss": loss} for s, loss in losses.items()], "W" * 250 + "seed=3")
    del texts["loss (nats per token)"]  # written on a strip of its own
    boxes = [box for _, box in texts.values()]
    assert any(text.endswith("seed=3") for text in texts)
    for n, (left, top, right, bottom) in enumerate(boxes):
        assert left >= 0 and top >= 0 and right <= WIDTH and bottom <= HEIGHT
        assert not any(left < r and x < right and top < b and y < bottom for x, y, r, b in boxes[:n])


def test_a_lone_training_step_shows(draw):
    pixels, texts = draw([{"step": 7, "loss": 2.0}])
    assert painted(pixels, "loss", texts["7"][0][0], texts["2.0000"][0][1])


def test_a_title_stays_text_in_any_alphabet(draw):
    rows = [{"step": 0, "val_loss": 1.0}]
    assert r"$\oops$ a b ?" in draw(rows, "$\\oops$ a\nb \udcff")[1]
    assert (draw(rows, "щ")[0] != draw(rows, "ю")[0]).any()  # two missing glyphs would look alike


def test_pillows_own_font_serves_where_matplotlibs_is_missing(draw, monkeypatch):
    rows = [{"step": 0, "val_loss": 1.0}]
    usual, _ = draw(rows)
    monkeypatch.setattr(loss_plot, "_font", loss_plot._font.__wrapped__)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    title = draw(rows)[0][:30]
    assert title.min() < 100 and (title != usual[:30]).any()


def test_drawing_imports_no_matplotlib(tmp_path):
    code = """if True:
        import pathlib, sys, common.metrics
        common.metrics.draw_losses([{"step": 0, "val_loss": 1.0}], "run", pathlib.Path(sys.argv[1]))
        sys.exit("matplotlib" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "loss.png"], cwd=ROOT).returncode == 0
    assert (tmp_path / "loss.png").exists()
