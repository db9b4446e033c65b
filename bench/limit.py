"""The share of this CPU's matmul rate that a whole training step sustains, at width 512 and 512 tokens of context.

    python bench/limit.py
    python bench/limit.py --models speedrun jax --precisions fp32 --seeds 3

A step is the script's own, compiled, with AdamW: batch, forward, backward, clipping and update. Only the model's FLOPs
count, with causal attention. The matmul rate is the better of two large shapes, in the script's framework and
precision. A shared machine's speed moves within seconds, so each step is set against the rates just before and after
it. `a @ b` is the framework's product as it comes. `fastest` is that product with what the script does to speed it up,
where it does: oneDNN for torch's fp32, an fp32 result for JAX's bf16.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import itertools
import math
import runpy
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from bench import harness
from common import flags
from common.console import launch, say

GPT2 = "train_gpt2_muon.py --preset gpt2-124m --optimizer adamw --n_embd 512 --n_layer 4 --seq_len 512 --compile"
GPT2 += " --total_batch 4096 --device_batch 8"
MODELS = {
    "speedrun": f"{GPT2} --arch speedrun",
    "gpt2": GPT2,
    "fela": f"{GPT2} --arch fela",
    "dragon": "train_dragon.py --preset reference --d_model 512 --layers_config lrdlr --sequence_length 512 "
    "--batch_size 4 --compile",
    "jax": "train_tpu_jax.py --preset cpu --hidden_size 512 --num_hidden_layers 3 --intermediate_size 1408 "
    "--reasoning_intermediate_size 2048 --num_attention_heads 4 --max_seq_length 512 --global_batch_size 8",
}
SHAPES = ((2048, 2048, 2048), (4096, 512, 2048))
Pairs = list[tuple[np.ndarray, np.ndarray]]  # the two sides of each shape
MARK = "products:"
WARM_UP = 3  # steps that are slowed by a heap that still grows


@dataclass(kw_only=True)
class Config(flags.Flags):
    models: tuple[Literal["speedrun", "gpt2", "fela", "dragon", "jax"], ...] = ("speedrun", "fela", "dragon", "jax")
    """Four layers each, and one period of five of Dragon's default pattern, on a vocabulary of 256."""
    precisions: tuple[Literal["fp32", "bf16"], ...] = ()
    """Default: fp32, and bf16 where there are units for it."""
    steps: int = 12
    """Of each run. The median counts, without the first three."""
    seeds: int = 1
    """Repeat everything with so many seeds, and report medians."""


def torch_products(precision: str, pairs: Pairs) -> list[Callable[[], object]]:
    import torch

    from common.devices import DTYPES

    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    scripts_way = backend.fp32_precision

    def product(way: str, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        backend.fp32_precision = way
        torch.mm(a, b, out=out)
        backend.fp32_precision = scripts_way

    sides = [[torch.tensor(x, dtype=DTYPES[precision]) for x in pair] for pair in pairs]
    ways = dict.fromkeys(["none", scripts_way] if precision == "fp32" else [scripts_way])
    return [partial(product, way, a, b, a.new_zeros(len(a), b.size(1))) for way in ways for a, b in sides]


def jax_products(precision: str, pairs: Pairs) -> list[Callable[[], object]]:
    import jax

    def product(dot: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> None:
        dot(a, b).block_until_ready()

    dtype = "float32" if precision == "fp32" else "bfloat16"
    sides = [[jax.numpy.asarray(x, dtype) for x in pair] for pair in pairs]
    dots = [jax.jit(partial(jax.numpy.dot, preferred_element_type=kind)) for kind in dict.fromkeys([dtype, "float32"])]
    return [partial(product, dot, a, b) for dot in dots for a, b in sides]


def train_between_products(precision: str, script: str, *words: str) -> None:
    """Run a script here. Before its first step and after each, off its clock, print each product's FLOP/s."""
    from common.run import Run

    steps, draw = Run.steps, np.random.default_rng(0).normal

    def steps_between_products(run: Run) -> Iterator[int]:
        make = jax_products if script == "train_tpu_jax.py" else torch_products
        products = make(precision, [(draw(size=(m, k)), draw(size=(k, n))) for m, k, n in SHAPES])

        def measure() -> None:
            seconds = [statistics.median(timeit.repeat(product, number=1, repeat=3)) for product in products]
            print(MARK, *(2 * math.prod(shape) / s for shape, s in zip(itertools.cycle(SHAPES), seconds)))

        measure()
        for step in steps(run):
            yield step
            measure()

    Run.steps = steps_between_products  # type: ignore[assignment, method-assign]
    sys.argv = [script, *words]
    runpy.run_path(script, run_name="__main__")


def shares(steps: list[float], rates: list[list[float]]) -> tuple[float, ...]:
    """The steps' FLOP/s; then the plain product's and their share of it; then the same for the fastest product.

    `rates` has a row before each step and one after the last, with a column for each product, the plain ones first.
    """
    around = (np.array(rates[:-1]) + np.array(rates[1:])) / 2
    rate, share = np.median(around, 0), np.median(np.array(steps)[:, None] / around, 0)
    plain, fastest = share[: len(SHAPES)].argmin(), share.argmin()
    return statistics.median(steps), rate[plain], share[plain], rate[fastest], share[fastest]


def train(line: str, precision: str, *more: object) -> tuple[list[float], list[list[float]]]:
    """Each step's FLOP/s, and the products' around them. `line` is a script with its flags."""
    line += f" {harness.QUIET} --device cpu --peak_tflops 1 --precision {precision}"
    run = harness.train(f"bench/limit.py train {precision} {line}", *more)
    rates = [list(map(float, said.split()[1:])) for said in run.said.splitlines() if said.startswith(MARK)]
    return [1e12 * row["mfu"] for row in run.rows], rates


def main(config: Config) -> None:
    config.require("steps", lambda n: n > WARM_UP, f"{WARM_UP + 1} or more")
    config.require("seeds", lambda n: n > 0, "1 or more")
    say(harness.processor())
    say(f"{'GFLOP/s':14}  step  a @ b  share  fastest  share")
    with tempfile.TemporaryDirectory() as folder:
        data = [*harness.random_tokens(folder, 256, 1 << 20, 512), "--steps", config.steps]
        for precision in config.precisions or ("fp32", "bf16")[: 1 + harness.has_bf16()]:
            for model in config.models:
                runs = (train(MODELS[model], precision, *data, "--seed", seed) for seed in range(config.seeds))
                found = [shares(steps[WARM_UP:], rates[WARM_UP:]) for steps, rates in runs]
                step, plain, of_plain, best, of_best = map(statistics.median, zip(*found, strict=True))
                figures = f"{step / 1e9:4.0f}  {plain / 1e9:5.0f}  {of_plain:5.0%}  {best / 1e9:7.0f}  {of_best:5.0%}"
                say(f"{model:9} {precision}  {figures}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train_between_products(*sys.argv[2:])
    else:
        launch(lambda: main(flags.parse(Config, __doc__)))
