"""Tokens per second, MFU and peak memory of the pretraining scripts, each beside its nearest model in transformers.

    python bench/peers.py --models gpt2 --rows 2 --seeds 3

    gpt2       GPT-2 124M, beside GPT2LMHeadModel: the same model
    speedrun   the fineweb preset's model, beside NanoChatForCausalLM, which lacks its tables and windows
    dragon     the default hybrid at width 1,024, beside a dense Qwen3Next of that width and depth: Gated DeltaNet in
               three layers of four. It is a smaller model, so compare the MFU

Each contender is a process of its own on one device, with the same precision, batch and random tokens, and takes the
script's usual optimizer or, in transformers, fused AdamW, with clipping. A peer runs as transformers' Trainer would by
default, with fused attention, uncompiled unless --compile_peer is given. The first step is not timed.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import json
import statistics
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from bench import harness
from common import flags
from common.console import launch, say

Model = Literal["gpt2", "speedrun", "dragon"]


@dataclass(kw_only=True)
class Config(flags.Flags):
    models: tuple[Model, ...] = ("gpt2",)
    """See above."""
    rows: int = 2
    """Sequences a micro-step."""
    micro_steps: int = 1
    """Micro-steps a step."""
    steps: int = 4
    """Of each run."""
    seeds: int = 1
    """Repeat everything with so many seeds, and report medians."""
    device: str = "auto"
    """As in the scripts."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """As in the scripts."""
    optimizer: Literal["muon", "adamw"] = "adamw"
    """Ours, for gpt2 and speedrun."""
    compile: bool = True
    """Compile ours, as any run of more than a few minutes is."""
    compile_peer: bool = False
    """Compile transformers' model too."""
    tiny: bool = False
    """Toy sizes, to try the benchmark itself."""
    peer_of: Model | None = None
    """Be that one contender, and leave a metrics.jsonl in --out_dir."""
    out_dir: str = ""
    """With --peer_of."""

    def shape(self, model: Model) -> tuple[int, int, int, int]:
        """Width, layers, context and vocabulary."""
        width, layers = (1024, 20) if model == "dragon" else (768, 12)
        return (128, 4, 64, 256) if self.tiny else (width, layers, 1024, 50257)


def our_line(c: Config, model: Model) -> str:
    (d, L, T, _), rows = c.shape(model), c.rows * c.micro_steps
    if model == "dragon":
        line = f"train_dragon.py --preset reference --d_model {d} --layers_config {('lrdlr' * L)[:L]}"
        line += f" --sequence_length {T} --batch_size {rows} --device_batch_size {c.rows}" + " --head_dim 32" * c.tiny
    else:
        line = f"train_gpt2_muon.py --preset {'fineweb' if model == 'speedrun' else 'gpt2-124m'} --n_embd {d}"
        line += f" --n_layer {L} --seq_len {T} --total_batch {rows * T} --device_batch {c.rows}"
        line += f" --optimizer {c.optimizer}"
    return f"{line} --compile {c.compile} --steps {c.steps} --device {c.device} --precision {c.precision}"


def peer_model(c: Config, model: Model) -> tuple[Any, float]:
    """With its FLOPs a token, counted as the scripts count theirs."""
    import transformers

    d, L, T, V = c.shape(model)
    size = dict(hidden_size=d, num_hidden_layers=L, intermediate_size=4 * d, num_attention_heads=d // 128)
    size |= dict(num_key_value_heads=d // 128, max_position_embeddings=T)
    hybrid = dict(head_dim=128, linear_num_key_heads=d // 128, linear_num_value_heads=d // 128, num_experts=0)
    family, settings = {
        "gpt2": ("gpt2", dict(n_embd=d, n_layer=L, n_head=d // 64, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)),
        "speedrun": ("nanochat", size),
        "dragon": ("qwen3_next", size | hybrid),
    }[model]
    config = transformers.AutoConfig.for_model(family, vocab_size=V, use_cache=False, **settings)
    net = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    matrices = sum(
        p.numel() for name, p in net.named_parameters() if p.ndim == 2 and (".h." in name or "layers" in name)
    )
    attending = L // 4 if model == "dragon" else L
    return net, 6 * (matrices + V * d + attending * d * T + (L - attending) * 3 * 128 * d)


def train_peer(c: Config, model: Model) -> None:
    import torch

    from common.autotune import settings_compiled_together
    from common.devices import Machine

    machine, (_, _, T, V) = Machine(flags.RunFlags(device=c.device, precision=c.precision)), c.shape(model)
    with machine.device:  # a card draws the weights in no time
        net, flops = peer_model(c, model)
    net.train()
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4, fused=True)
    forward = torch.compile(net) if c.compile_peer else net
    tuning = settings_compiled_together() if (model, machine.device.type) == ("dragon", "cuda") else nullcontext()
    with machine, tuning, Path(c.out_dir, "metrics.jsonl").open("w") as file:  # the processor is set up as for ours
        for step in range(1, c.steps + 1):
            start = time.perf_counter()
            for ids in torch.randint(V, (c.micro_steps, c.rows, T), device=machine.device):
                with machine.autocast():
                    loss = forward(input_ids=ids, labels=ids).loss / c.micro_steps
                loss.backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            machine.synchronize()
            rate = c.micro_steps * c.rows * T / (time.perf_counter() - start)
            row = dict(step=step, loss=loss.item(), tokens_per_s=rate, mfu=rate * flops / 1e12)
            print(json.dumps(row | {"peak_memory_bytes": machine.peak_memory_bytes()}), file=file)


def compare(c: Config, model: Model, peak_flops: float | None) -> None:
    found: dict[str, list[tuple[float, ...]]] = {"ours": [], "transformers": []}
    medians: dict[str, list[float]] = {}
    (_, _, T, V), theirs = c.shape(model), f"bench/peers.py --peer_of {model}"
    for name in ("rows", "micro_steps", "steps", "device", "precision", "compile_peer", "tiny"):
        theirs += f" --{name} {getattr(c, name)}"
    with tempfile.TemporaryDirectory() as folder:
        data = harness.random_tokens(folder, V, c.steps * c.micro_steps * c.rows * T, T)
        for seed in range(c.seeds):
            ours: list[Any] = [f"{our_line(c, model)} {harness.QUIET} --peak_tflops 1 --seed {seed}", *data]
            for name, words in (("ours", ours), ("transformers", [theirs])):
                run = harness.train(*words, enough=c.steps)
                peak = run.rows[-1].get("peak_memory_bytes") or float("nan")  # unknown on MPS
                found[name].append((run.median("tokens_per_s"), run.median("mfu"), peak))
                rate, tflops, peak = medians[name] = [*map(statistics.median, zip(*found[name], strict=True))]
                if seed == c.seeds - 1:  # at once, as the other contender may yet fail
                    mfu = f"{1e12 * tflops / peak_flops:4.0%}" if peak_flops else "   -"
                    say(f"{f'{model}, {name}':24}{rate:10,.0f}  {tflops:7.3f}  {mfu}  {peak / 1e9:7.2f}")
    speed, _, memory = (a / b for a, b in zip(*medians.values(), strict=True))
    say(f"{model}: {speed:.2f}x the tokens a second in {memory:.2f}x the memory")


def main(c: Config) -> None:
    from common.devices import Machine

    c.require("rows micro_steps seeds", lambda n: n > 0, "1 or more")
    c.require("steps", lambda n: n > 1, "2 or more")
    if c.peer_of:
        return train_peer(c, c.peer_of)
    machine = Machine(flags.RunFlags(device=c.device, precision=c.precision))
    c.precision = "fp32" if machine.precision == "fp16" else machine.precision  # type: ignore[assignment]
    say(f"{machine.name}, {c.precision}, {c.micro_steps} x {c.rows} sequences a step")
    say(f"{'':24}  tokens/s  TFLOP/s   MFU  peak GB")
    for model in c.models:
        compare(c, model, machine.peak_flops if c.precision == "bf16" else None)


if __name__ == "__main__":
    launch(lambda: main(flags.parse(Config, __doc__)))
