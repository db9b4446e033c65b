"""Time Dragon's mixers on a CPU, forward plus backward in fp32: beside transformers, and as the context grows.

    python bench/mixers.py

A layer is everything from its normed input to its output projection. Each time is the fastest of --repeats, with the
contenders taking turns, and memory is the peak of torch's allocations during a pass.
"""

import itertools
import os
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
warnings.filterwarnings("ignore", "Triton is not supported")

import torch
from torch import Tensor, nn

import train_dragon as dragon
from common.allocator import keep_freed_memory
from common.console import launch
from common.flags import Flags, parse

Pass = Callable[[], object]


@dataclass(kw_only=True)
class Config(Flags):
    d_model: int = 256
    """Width of the layers; the mixers are twice as wide inside."""
    head_dim: int = 64
    """Width of a head. Mamba's state has the default width of both libraries, 128."""
    tokens: int = 4096
    """Length of the row in the comparison with transformers."""
    short: int = 1024
    """The growth is measured from this length to ten times it."""
    window: int = 128
    """Of the local letters."""
    letters: str = "wtClrgk23M"
    """The letters whose growth is measured."""
    repeats: int = 3
    """Timed passes of each contender."""


def one_pass(layer: nn.Module, forward: Callable[[Tensor], Tensor], tokens: int, width: int) -> Pass:
    u, probe = torch.randn(1, tokens, width, requires_grad=True), torch.randn(1, tokens, width)
    return lambda: torch.autograd.grad(forward(u), [u, *layer.parameters()], probe)


def ours(cfg: Config, letter: str, tokens: int, **flags: Any) -> tuple[Pass, int]:
    """A pass of one letter, and its parameters."""
    flags |= dict(d_model=cfg.d_model, head_dim=cfg.head_dim, mamba_headdim=cfg.head_dim)
    layers = "lr" if letter == "r" else letter
    model = dragon.build_model(dragon.Config(layers_config=layers, vocab_size=256, **flags))
    layer = model.get_submodule(f"blocks.{len(layers) - 1}.mixer")
    lent = torch.randn(1, tokens, model.cfg.size("n_heads"), cfg.head_dim, requires_grad=True)

    def forward(u: Tensor) -> Tensor:
        ctx = dragon.make_context(torch.zeros(1, tokens, dtype=torch.long), local_window=cfg.window)
        ctx.carry.update(k=lent, v=lent)  # what `r` reads
        return layer(u, ctx)

    return one_pass(layer, forward, tokens, cfg.d_model), sum(p.numel() for p in layer.parameters())


def peers(cfg: Config) -> list[tuple[str, str, nn.Module]]:
    """Our letter, and the layer of transformers at the same shapes; Mamba-2 also with chunks that suit a CPU."""
    from transformers import Mamba2Config, Qwen3NextConfig, logging
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

    logging.set_verbosity_error()
    D, d, H = cfg.d_model, cfg.head_dim, 2 * cfg.d_model // cfg.head_dim
    delta = dict(linear_num_key_heads=H, linear_num_value_heads=H, linear_key_head_dim=d // 2, linear_value_head_dim=d)
    mamba = dict(hidden_size=D, num_heads=H, head_dim=d, n_groups=1, use_conv_bias=False)
    return [
        ("g", "Qwen3NextGatedDeltaNet", Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=D, **delta), 0)),
        ("2", "Mamba2Mixer", Mamba2Mixer(Mamba2Config(**mamba), 0)),
        ("2", "Mamba2Mixer, chunk_size=64", Mamba2Mixer(Mamba2Config(**mamba, chunk_size=64), 0)),
    ]


def seconds(passes: list[Pass], repeats: int) -> list[float]:
    times: list[list[float]] = [[] for _ in passes]
    for _ in range(repeats + 1):
        for run, record in zip(passes, times, strict=True):
            start = time.perf_counter()
            run()
            record.append(time.perf_counter() - start)
    return [min(record[1:]) for record in times]


def repeated(run: Pass, times: int) -> Pass:
    return lambda: [run() for _ in range(times)]


def peak_bytes(run: Pass) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results is not None
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in events))


def main(cfg: Config) -> None:
    cfg.require("d_model head_dim tokens short window repeats", lambda n: n > 0, "above 0")
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # these two as in training, and for both sides
    keep_freed_memory()
    cpu = torch.cpu.get_capabilities().get("cpu_name")
    print(f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}, d_model {cfg.d_model}\n")
    print(f"{f'{cfg.tokens:,} tokens':32}{'parameters':>22}{'theirs':>10}{'ours':>10}{'speed-up':>10}")
    for letter, name, layer in peers(cfg):
        run, count = ours(cfg, letter, cfg.tokens, legacy_gate=True, mixer_gn=False)  # the paper's own layer
        mine, theirs = seconds([run, one_pass(layer, layer, cfg.tokens, cfg.d_model)], cfg.repeats)
        counts = f"{sum(p.numel() for p in layer.parameters()):,} / {count:,}"
        print(f"{letter} / {name:28}{counts:>22}{theirs * 1e3:7.0f} ms{mine * 1e3:7.0f} ms{theirs / mine:9.2f}x")
    print(f"\n{f'{cfg.short:,} -> {10 * cfg.short:,} tokens':24}{'time':>21}{'memory':>29}")
    for letter in cfg.letters:
        short, long = (ours(cfg, letter, tokens)[0] for tokens in (cfg.short, 10 * cfg.short))
        ten, t1 = seconds([repeated(short, 10), long], cfg.repeats)  # equally long timings meet equal disturbances
        t0, m0, m1 = ten / 10, peak_bytes(short), peak_bytes(long)
        times = f"{t0 * 1e3:5.0f} ->{t1 * 1e3:6.0f} ms{t1 / t0:6.1f}x"
        print(f"{letter:21}{times}{m0 / 1e6:10.0f} ->{m1 / 1e6:6.0f} MB{m1 / m0:6.1f}x", flush=True)


if __name__ == "__main__":
    launch(lambda: main(parse(Config, __doc__)))
