"""The share of this CPU's matmul rate that a whole training step sustains, at width 512 and 512 tokens of context.

    python bench/limit.py
    python bench/limit.py --models speedrun jax --precisions fp32 --seeds 3

A step is the script's own, compiled, with AdamW: batch, forward, backward, clipping and update. Only the model's FLOPs
count, with causal attention. The matmul rate is the better of two large shapes, in the script's framework and
precision, taken before and after each run. `a @ b` is the framework's product as it comes. `fastest` is that product
with what the script does to speed it up, where it does: oneDNN for torch's fp32, an fp32 result for JAX's bf16.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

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


@dataclass(kw_only=True)
class Config(flags.Flags):
    models: tuple[Literal["speedrun", "gpt2", "fela", "dragon", "jax"], ...] = ("speedrun", "fela", "dragon", "jax")
    """Four layers each, and one period of five of Dragon's default pattern, on a vocabulary of 256."""
    precisions: tuple[Literal["fp32", "bf16"], ...] = ()
    """Default: fp32, and bf16 where there are units for it."""
    steps: int = 8
    """Of each run. The median counts, as the first three or so are slowed by a heap that still grows."""
    seeds: int = 1
    """Repeat everything with so many seeds, and report medians."""


def sustained(product: Callable[[Any, Any], object], make: Callable[[int, int], Any]) -> float:
    rates = []
    for m, k, n in SHAPES:
        a, b, times = make(m, k), make(k, n), []
        for _ in range(6):
            start = time.perf_counter()
            product(a, b)
            times.append(time.perf_counter() - start)
        rates.append(2 * m * k * n / statistics.median(times[1:]))
    return max(rates)


def matmul_rates(framework: str, precision: str) -> list[float]:
    """FLOP/s of the plain product, and of the script's."""
    if framework == "jax":
        import jax

        def rate(**options: Any) -> float:
            dot, dtype = jax.jit(partial(jax.numpy.dot, **options)), "float32" if precision == "fp32" else "bfloat16"
            return sustained(lambda a, b: dot(a, b).block_until_ready(), lambda *shape: jax.numpy.ones(shape, dtype))

        return [plain := rate(), rate(preferred_element_type="float32") if precision == "bf16" else plain]
    import torch

    from common import allocator, devices

    allocator.keep_freed_memory()
    measure = partial(sustained, torch.mm, partial(torch.randn, dtype=devices.DTYPES[precision]))
    return [plain := measure(), measure() if precision == "fp32" and devices.use_onednn_for_fp32() else plain]


def shares(model: str, precision: str, *more: object) -> tuple[float, ...]:
    """The step's FLOP/s, and its share of the plain and of the fastest product's."""
    probe = partial(harness.call, __file__, "matmul", "jax" if model == "jax" else "torch", precision)
    before = json.loads(probe()[0])
    run = harness.train(f"{MODELS[model]} {harness.QUIET} --device cpu --peak_tflops 1 --precision {precision}", *more)
    plain, tuned = map(statistics.mean, zip(before, json.loads(probe()[0]), strict=True))
    step = 1e12 * run.median("mfu")
    return step, plain, step / plain, max(plain, tuned), step / max(plain, tuned)


def main(config: Config) -> None:
    config.require("steps", lambda n: n > 1, "2 or more")
    config.require("seeds", lambda n: n > 0, "1 or more")
    say(harness.processor())
    say(f"{'GFLOP/s':14}  step  a @ b  share  fastest  share")
    with tempfile.TemporaryDirectory() as folder:
        data = [*harness.random_tokens(folder, 256, 1 << 20, 512), "--steps", config.steps]
        for precision in config.precisions or ("fp32", "bf16")[: 1 + harness.has_bf16()]:
            for model in config.models:
                found = [shares(model, precision, *data, "--seed", seed) for seed in range(config.seeds)]
                step, plain, of_plain, best, of_best = map(statistics.median, zip(*found, strict=True))
                figures = f"{step / 1e9:4.0f}  {plain / 1e9:5.0f}  {of_plain:5.0%}  {best / 1e9:7.0f}  {of_best:5.0%}"
                say(f"{model:9} {precision}  {figures}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["matmul"]:
        print(json.dumps(matmul_rates(*sys.argv[2:])))
    else:
        launch(lambda: main(flags.parse(Config, __doc__)))
