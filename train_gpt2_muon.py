"""Pretrain a language model with Muon: the speedrun transformer, FELA (FNO + GLA) or GPT-2.

    python train_gpt2_muon.py --data my_texts/
    torchrun --nproc_per_node=8 train_gpt2_muon.py --preset fineweb --data fineweb10B

On tiny Shakespeare, `--preset sprint` passes nanoGPT's CPU recipe (2.72 bits per byte) in seconds, and `--preset cpu`
gets below 2.25 in about a minute. docs/gpt2_muon.md is the manual, and docs/islands.md that of training on machines
with a slow link or none.

Muon: kellerjordan.github.io/posts/muon. Polar Express: arXiv 2505.16932. Gated linear attention: arXiv 2312.06635.
Adaptive softmax: arXiv 1609.04309. Pointer sentinel mixtures: arXiv 1609.07843.
DiLoCo: arXiv 2311.08105. Branch-Train-Merge: arXiv 2208.03306.
The speedrun transformer follows the recipes of modded-nanogpt and nanochat.

Shapes: B batch, T time, d width, H heads, D head width, V vocabulary, C chunk length, N chunks.
"""

import gc
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

from common import flags
from common.console import UserError, begin_log, launch, say, warn
from common.coord_check import CoordCheck, CoordCheckFlags
from common.nodes import NodeFlags
from data.flags import TextFlags

# ---- Config and presets ----

Preset = Literal[
    "smoke", "sprint", "sprint-wide", "cpu", "distance", "distance-plain", "fineweb", "speedrun-124m", "gpt2-124m",
    "gpt2-small", "gpt2-1b", "gpt2-8b", "byte-125m",
]  # fmt: skip


@dataclass(kw_only=True)
class Config(NodeFlags, CoordCheckFlags, TextFlags):
    ALIASES: ClassVar = {
        "config": "preset",
        "data_dir": "data",
        "val_shard": "val_data",
        "ckpt_dir": "out_dir",
        "checkpoint_every": "save_every",
    }
    # -- Run
    preset: Preset | None = None
    """A set of defaults, which replace those shown here; typed flags win. Default: gpt2-small on CUDA, else cpu."""
    tokens: int = 2_000_000_000
    """The length of the run in tokens, in place of --steps."""
    total_batch: int = 131072
    """Tokens a step, over all ranks: a multiple of --seq_len times the ranks."""
    device_batch: int = 4
    """At most this many sequences at a time on each rank. It changes memory and speed, not the result.
    On CUDA the default is as many as fit, up to 65,536 tokens."""
    init_from: str | None = None
    """Start from the weights of a run, a checkpoint, a state-dict file or a Hugging Face GPT-2 (a name or folder)."""
    sample_tokens: int = 200
    """Tokens of text to generate when the run is done; 0 for none."""
    # -- Data
    data_format: Literal["parquet", "bin", "text", "bytes"] | None = None
    """parquet: a column of ids. bin: bare int32 ids. text, bytes: text in GPT-2's or byte tokens. Default: detected."""
    # -- Model
    arch: Literal["fela", "speedrun", "gpt2"] = "fela"
    """Another than the preset's keeps its width, depth, context and batch, and takes its own defaults for the rest."""
    n_embd: int = 768
    """Width. The preset's head width stays, so the number of heads follows."""
    n_layer: int = 12
    """Blocks."""
    n_head: int = 0
    """Heads; 0 derives them."""
    mlp_width: int = 0
    """Hidden width of the MLPs; 0 keeps the preset's ratio to --n_embd: usually 4, or about 8/3 for fela."""
    seq_len: int = 1024
    """Tokens of context."""
    n_positions: int = 0
    """gpt2: rows of the position table; 0 is --seq_len."""
    fno_taps: int = 0
    """fela: length of the convolution filters; 0 is half of --seq_len, at most 256."""
    gla_chunk: int = 64
    """fela: chunk length of the plain GLA scan; it never changes the result. Typed, it turns fla-core's kernel off."""
    attention: bool = True
    """speedrun: without it a block is only its MLP, and context comes from the n-gram tables and the copies."""
    value_embeds: bool = True
    """speedrun: add a learned vector per token to the values of every second layer."""
    ngram_order: int = 2
    """speedrun: the longest n-grams with a hashed embedding table. Each further table has three quarters of the length
    of the last, down to the bigrams. 1 is no table."""
    ngram_rows: int = 0
    """speedrun: rows of each such table; 0 is 5 x the vocabulary."""
    copy_order: int = 0
    """speedrun: also predict by copying what followed the last 1, 2, 4, ... tokens, up to this many, when they last
    occurred in the sequence. A power of two, or 0 for no copies."""
    windows: bool = True
    """speedrun: three layers of four look back only a quarter of --seq_len, rounded up to a multiple of 128."""
    softcap: float = 15.0
    """speedrun: squash the logits into plus or minus this; 0 for no cap."""
    common_ids: int = 0
    """speedrun: the ids from this one on share one logit, and a second softmax chooses among them. That saves time on
    a CPU, where it is worked out only for the targets that need it. 0 is one softmax over all."""
    # -- Optimizer
    optimizer: Literal["muon", "adamw"] = "muon"
    """For the blocks' matrices. All else takes AdamW."""
    matrix_lr: float = 0.01
    """Peak rate of the blocks' matrices. speedrun: 0.02; with --optimizer adamw: 0.002."""
    emb_lr: float = 0.02
    """Peak rate of the embedding tables at width 768, scaled by sqrt(768 / width). speedrun: 0.3; gpt2: 0.004;
    fela on a small preset: 0.005."""
    head_lr: float = 0.008
    """speedrun: the same for the output matrix, which the others tie to the embedding."""
    weight_decay: float = 0.1
    """Of the blocks' matrices. speedrun: 0.28, falling to 0 over the run."""
    lr_min_ratio: float = 0.1
    """The last rate as a share of the peak. speedrun: 0.05."""
    normuon: bool = False
    """Even out the rows of Muon's update. speedrun: on."""
    cautious_decay: bool = False
    """Muon decays only the weights that its update already shrinks. speedrun: on."""
    grad_clip: float = 1.0
    """The gradient's largest global norm; 0 for no clipping."""
    # -- Islands: DiLoCo and Branch-Train-Merge
    inner_steps: int = 500
    """DiLoCo: steps between syncs."""
    outer_lr: float = 0.7
    """DiLoCo: the rate of the outer step."""
    outer_momentum: float = 0.9
    """DiLoCo: its Nesterov momentum. A run of few syncs wants less."""
    # -- Hardware
    grad_checkpoint: bool = False
    """Recompute each block in the backward pass: less memory, a third more work."""
    num_gpus: int | None = None
    """The ranks on this machine, as a check on torchrun's --nproc_per_node."""
    instance_price: float = 12.0
    """Dollars an hour for one machine, for the cost of a million tokens."""


SMALL: dict[str, Any] = dict(arch="speedrun", device_batch=64, save_every=500)
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": SMALL | dict(
        n_embd=64, n_layer=4, seq_len=64, total_batch=512, steps=20, gla_chunk=16,
        log_every=1, val_tokens=16384, sample_tokens=40,
    ),
    "sprint": SMALL | dict(
        n_embd=32, n_layer=1, n_head=1, mlp_width=32, seq_len=1024, total_batch=8192, steps=56,
        attention=False, ngram_order=12, ngram_rows=16384, copy_order=16, value_embeds=False,
        matrix_lr=0.12, emb_lr=0.15, head_lr=0.02, grad_clip=0.0,
        softcap=0.0, normuon=False, cautious_decay=False, weight_decay=0.0, val_tokens=1 << 20,
    ),
    "sprint-wide": SMALL | dict(  # what sprint becomes where rare ids are many, as among the characters of Chinese
        n_embd=64, n_layer=1, n_head=1, mlp_width=64, seq_len=256, total_batch=2048, steps=192,
        attention=True, ngram_order=2, ngram_rows=16384, copy_order=4, value_embeds=True, common_ids=512,
        matrix_lr=0.08, emb_lr=0.4, head_lr=0.01, grad_clip=0.0,
        softcap=0.0, normuon=False, cautious_decay=False, weight_decay=0.0, val_tokens=1 << 20,
    ),
    "cpu": SMALL | dict(
        n_embd=128, n_layer=2, n_head=4, mlp_width=384, seq_len=64, total_batch=2048, steps=480,
        ngram_order=5, ngram_rows=16384, matrix_lr=0.03, emb_lr=0.1, head_lr=0.004,
        log_every=20, val_every=200, val_tokens=1 << 20,
    ),
    "distance": SMALL | dict(
        n_embd=128, n_layer=1, n_head=2, mlp_width=384, seq_len=128, total_batch=4096, steps=400,
        ngram_order=5, ngram_rows=32768, value_embeds=False, matrix_lr=0.06, emb_lr=0.1, head_lr=0.004,
        softcap=0.0, normuon=False, cautious_decay=False, weight_decay=0.0,
        log_every=20, val_every=250, val_tokens=1 << 20,
    ),
    "distance-plain": SMALL | dict(  # no table but the embedding: the blocks do the work
        n_embd=128, n_layer=2, n_head=4, seq_len=256, total_batch=4096, steps=1000,
        ngram_order=1, value_embeds=False, matrix_lr=0.03, softcap=0.0, cautious_decay=False, weight_decay=0.0,
        log_every=20, val_every=250, val_tokens=1 << 20,
    ),
    "fineweb": dict(
        arch="speedrun", seq_len=2048, total_batch=524288, device_batch=16, steps=2400,
        val_every=200, val_tokens=10_485_760, save_every=1000,
    ),
    "speedrun-124m": dict(arch="speedrun", total_batch=524288, device_batch=16, save_every=500),
    "gpt2-124m": dict(arch="gpt2", total_batch=524288, device_batch=16, save_every=500),
    "gpt2-small": dict(n_head=12, fno_taps=256),
    "gpt2-1b": dict(n_embd=2048, n_layer=24, n_head=16, fno_taps=512, seq_len=2048),
    "gpt2-8b": dict(n_embd=4096, n_layer=48, n_head=32, fno_taps=512, seq_len=2048),
    "byte-125m": dict(n_embd=1024, n_head=16, fno_taps=256, seq_len=16384),
}  # fmt: skip
SPRINTS = ("sprint", "sprint-wide")
BYTE_PRESETS = ("smoke", *SPRINTS, "cpu", "distance", "distance-plain", "byte-125m")
ARCH_DEFAULTS: dict[str, dict[str, Any]] = {
    "fela": {},
    "gpt2": dict(emb_lr=0.004),
    "speedrun": dict(
        matrix_lr=0.02, emb_lr=0.3, weight_decay=0.28, lr_min_ratio=0.05, normuon=True, cautious_decay=True
    ),
}
ARCH_SHAPE = {  # the flags that make one architecture's model what it is
    "fela": "fno_taps",
    "gpt2": "n_positions",
    "speedrun": "attention value_embeds ngram_order ngram_rows copy_order windows softcap common_ids",
}
MICRO_BATCH_TOKENS = 65536  # the most that a GPU takes at a time by default
SHAPE = "arch n_embd n_layer n_head mlp_width vocab_size"
TUNED = {"n_head", "mlp_width", "fno_taps", "matrix_lr", "emb_lr", "weight_decay", "lr_min_ratio"}  # to a preset's arch

if __name__ == "__main__":
    typed_config = flags.parse(Config, __doc__)  # answers --help and a mistyped flag before the slow imports
    gc.disable()  # until `launch`

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from common import branches, schedules, twins
from common.allocator import keep_freed_memory
from common.batches import IGNORE, Batches, check_divides, validation_batches
from common.devices import Machine, missing_compiler, pick_device, put
from common.guard import Guard, clip, total_norm
from common.islands import Island
from common.opaque import opaque
from common.run import Run, show_flags
from common.state import TorchState, model_tensors
from common.weights import Gone, Weights
from data import corpus
from data.corpus import Corpus
from data.tokenizer import Tokenizer


def round_up(n: float, multiple: int) -> int:
    return math.ceil(n / multiple) * multiple


def resolve(config: Config) -> Config:
    """A copy with every untyped flag settled, from the preset, the architecture and the other flags."""
    c = replace(config)
    c.fill(preset="gpt2-small" if pick_device(c.device).type == "cuda" else "cpu")
    if c.preset not in PRESETS:
        raise UserError(f"--preset {c.preset} is unknown; use one of {', '.join(PRESETS)}")
    preset: dict[str, Any] = dict(arch="fela", n_embd=768, n_head=0, mlp_width=0, save_every=50) | PRESETS[c.preset]
    c.fill(arch=preset["arch"])
    if c.arch != preset["arch"]:
        preset = {name: value for name, value in preset.items() if name not in TUNED}
        if c.arch == "fela" and preset["n_embd"] < 256:  # the usual rate would move each entry by over its own size
            preset["emb_lr"] = 0.005
    c.fill(**ARCH_DEFAULTS[c.arch] | preset | (dict(matrix_lr=0.002) if c.optimizer == "adamw" else {}))
    c.require("n_embd n_layer seq_len total_batch device_batch gla_chunk ngram_order", lambda n: n > 0, "1 or more")
    c.require(
        "n_head mlp_width n_positions fno_taps ngram_rows softcap tokens sample_tokens matrix_lr emb_lr head_lr "
        "weight_decay grad_clip instance_price common_ids",
        lambda x: x >= 0,
        "0 or more",
    )
    c.require("lr_min_ratio", lambda x: 0 <= x <= 1, "from 0 to 1")
    c.require("ngram_order", lambda n: n <= len(HASH_FACTORS), f"at most {len(HASH_FACTORS)}")
    c.require("ngram_rows", lambda n: n != 1, "2 or more")
    c.require("copy_order", lambda n: 0 <= n <= 256 and n.bit_count() <= 1, "0, or a power of two up to 256")

    def usual_head_width(d: int) -> int:
        return max(1, {"fela": min(64, d // 2), "speedrun": 128 if d >= 256 else d // 2, "gpt2": min(64, d)}[c.arch])

    d, preset_d = c.n_embd, preset["n_embd"]
    D = preset_d // preset["n_head"] if preset.get("n_head") else usual_head_width(preset_d)
    usual_mlp_width = round_up(8 * d / 3, 256 if d >= 256 else 64) if c.arch == "fela" else 4 * d
    derived = {
        "n_head": max(1, d // (usual_head_width(d) if d % D else D)),
        "mlp_width": preset.get("mlp_width", 0) * d // preset_d or usual_mlp_width,
        "n_positions": c.seq_len,
        "fno_taps": preset.get("fno_taps") or max(1, min(256, c.seq_len // 2)),
    }
    c.fill(**derived)
    for name, value in derived.items():  # a typed 0 asks for the same
        setattr(c, name, getattr(c, name) or value)
    c.fill(vocab_size=261 if c.preset in BYTE_PRESETS else 50257)  # until `main` has seen the tokenizer
    if c.total_batch % c.seq_len:
        c.fill(total_batch=round_up(c.total_batch, 8 * c.seq_len))
    if c.typed("tokens") or "steps" not in preset:
        c.fill(steps=c.tokens // c.total_batch)
    if d % c.n_head or (c.arch == "speedrun" and (d // c.n_head) % 2):
        raise UserError(f"--n_embd {d} does not split into {c.n_head} heads of even width; change it or --n_head")
    if c.arch == "gpt2" and c.seq_len > c.n_positions:
        raise UserError(f"--seq_len {c.seq_len} is past the model's {c.n_positions} positions; lower it")
    return c


def check_length(c: Config, ranks: int) -> None:
    """What can be refused before the data is read, which may take hours."""
    c.check_run_flags()
    if c.typed("steps") and c.typed("tokens"):
        raise UserError("--steps and --tokens both set the length of the run; keep one")
    if c.steps == 0 and c.typed("tokens") and (c.data or c.typed("total_batch")):  # else the batch will shrink
        raise UserError(
            f"--tokens {c.tokens} is less than one step of {c.total_batch}; raise it or lower --total_batch"
        )
    check_divides("--total_batch", c.total_batch, c.seq_len * ranks, f"{ranks} rank(s) x {c.seq_len} tokens")


def check_method(c: Config) -> None:
    """The flags of DiLoCo and Branch-Train-Merge."""
    c.require("inner_steps outer_lr", lambda x: x > 0, "above 0")
    c.require("outer_momentum", lambda x: 0 <= x < 1, "at least 0 and below 1")
    if c.coord_check and (c.master_ip or c.btm):
        raise UserError("--coord_check looks at one node alone; leave out --master_ip and --btm")
    if not c.master_ip:
        c.idle("inner_steps outer_lr outer_momentum", "without --master_ip")
    elif c.inner_steps >= c.steps:
        warn(f"with --inner_steps {c.inner_steps}, the islands only average their weights once, after step {c.steps}")
        c.idle("outer_lr outer_momentum", "without an earlier sync")
    if c.btm and not c.init_from:
        warn("--btm without --init_from: branches of an untrained model usually merge into one that is worse than each")


def check_flags(c: Config, data: Corpus) -> None:
    """Refuse what contradicts the data, and warn about what cannot act."""
    fits = {"parquet": {"token parquet"}, "bin": data.kinds - {"text", "token parquet"}, None: data.kinds}
    if data.kinds - fits.get(c.data_format, {"text"}) and not data.is_builtin:
        raise UserError(
            f"--data_format is {c.data_format}, but the data is {', '.join(data.kinds)}; leave the flag out"
        )
    if data.is_builtin and c.data_format in ("parquet", "bin"):
        c.idle("data_format", "without --data")
    for arch, names in ARCH_SHAPE.items():
        if arch != c.arch:
            c.idle(names + {"fela": " gla_chunk", "speedrun": " head_lr"}.get(arch, ""), f"with --arch {c.arch}")
    if c.arch == "speedrun" and c.ngram_order == 1:
        c.idle("ngram_rows", "with --ngram_order 1")
    if c.arch == "speedrun" and c.common_ids >= data.vocab_size:
        c.idle("common_ids", f"on a vocabulary of {data.vocab_size} ids")
    if c.arch == "speedrun" and not c.attention:
        c.idle("n_head value_embeds windows", "without --attention")
    elif c.arch == "speedrun" and (c.n_layer == 1 or c.seq_len <= 129):
        c.idle("windows", "in one layer, or on a context that fits the window")
    if c.optimizer != "muon":
        c.idle("normuon cautious_decay", "without Muon")
    if data.tokenizer is None:
        c.idle("sample_tokens", "without a tokenizer")


# ---- Model: shared parts ----


def wide(x: Tensor) -> Tensor:
    """At least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class RMSNorm(torch.autograd.Function):
    """`F.rms_norm` in fewer passes over memory than it takes uncompiled on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        factor = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.size(-1) + eps).rsqrt()
        ctx.save_for_backward(y := x * factor, factor)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        y, factor = ctx.saved_tensors
        product = grad * y
        return torch.addcmul(grad, y, product.mean(-1, keepdim=True), value=-1, out=product).mul_(factor), None


def norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    if twins.fast(x.is_cpu and not torch.compiler.is_compiling()):
        return RMSNorm.apply(wide(x), eps)
    return F.rms_norm(wide(x), (x.size(-1),), eps=eps)


def fill(weight: Tensor, std: float, bound: float) -> Tensor:
    """Normal with `std`, uniform within `bound`, or else zero."""
    if weight.is_meta:  # only counted; torch would import its compiler to draw no numbers
        return weight
    return weight.uniform_(-bound, bound) if bound else weight.normal_(std=std) if std else weight.zero_()


def linear(n_in: int, n_out: int, *, std: float = 0.0, bound: float = 0.0, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(n_in, n_out, bias=bias)
    fill(layer.weight.detach(), std, bound)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Table(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        if twins.fast(ids.is_cpu and not torch.compiler.is_compiling()):  # this gradient takes half the time
            return self.weight.index_select(0, ids.flatten()).unflatten(0, ids.shape)
        return super().forward(ids)


def table(rows: int, width: int, *, std: float = 0.0, bound: float = 0.0) -> nn.Embedding:
    return Table.from_pretrained(fill(torch.empty(rows, width), std, bound), freeze=False)


def compiling_in_bf16(x: Tensor) -> bool:
    """For a GPU. All but its matmuls then wait for memory, so what passes through that should be small."""
    mixed = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16
    return mixed and x.is_cuda and torch.compiler.is_compiling()


def pad_rows(weight: Tensor) -> Tensor:
    """A GPU wants a multiple of 64; a CPU would only do more work with them."""
    return F.pad(weight, (0, 0, 0, -len(weight) % 64))


def scored(logits: Tensor, targets: Tensor | None) -> Tensor:
    """Each target's loss; without targets, the logits. Validation reports it: add a penalty only with gradients on."""
    if targets is None:
        return wide(logits)
    losses = F.cross_entropy(wide(logits).flatten(0, -2), targets.flatten(), ignore_index=IGNORE, reduction="none")
    return losses.view_as(targets)


class HeadLoss(torch.autograd.Function):
    """The losses of the logits x W^T, of which the first V count. x is (tokens, d). Not for fp16, whose range is short.

    Compiled, the pass that sums a row's exponentials also writes its gradient, but for the division by that sum.
    The backward pass divides the much smaller sides of its two products.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, W: Tensor, targets: Tensor, V: int, softcap: float) -> Tensor:
        def capped(z: Tensor) -> tuple[Tensor, Tensor | float]:
            """With its slope. A sigmoid costs a GPU less than a tanh."""
            tanh = 2 * torch.sigmoid(z * (2 / (softcap or 1))) - 1
            return (softcap * tanh, 1 - tanh * tanh) if softcap else (z, 1.0)

        logits, right = x @ W.T, targets.clamp(min=0)[:, None]
        z, slope = capped(wide(logits))
        z = z.masked_fill(torch.arange(len(W), device=x.device) >= V, -math.inf)
        top = 0.0 if 0 < softcap <= 20 else z.amax(1, keepdim=True)  # such a cap leaves nothing to overflow
        weights = (z - top).exp()
        total = weights.sum(1, keepdim=True)
        z_right, slope_right = capped(wide(logits.gather(1, right)))
        error_right = ((z_right - top).exp() - total) * slope_right
        errors = (weights * slope).to(x.dtype).scatter_(1, right, error_right.to(x.dtype))
        counts = targets[:, None] != IGNORE
        ctx.save_for_backward(x, W, errors, counts / total)
        return ((total.log() + (top - z_right)) * counts)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, W, errors, share = ctx.saved_tensors
        share = share * grad[:, None]
        return ((errors @ W) * share).to(x.dtype), errors.T @ (x * share).to(x.dtype), None, None, None


class LanguageModel(nn.Module):
    """`model(ids)` gives logits (B, T, V); `model(ids, targets)` gives each target's loss in nats (B, T)."""

    blocks: nn.ModuleList

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.vocab_size, self.fused_loss = config, config.vocab_size or 0, True

    def predict(self, x: Tensor, weight: Tensor, targets: Tensor | None, softcap: float = 0.0) -> Tensor:
        """The end of a forward pass, from the last features and the output matrix. On a GPU, `HeadLoss` does the work
        of `project` and `scored`, unless `check_loss` finds that an edit has set them apart."""
        if targets is None or not (self.fused_loss and compiling_in_bf16(x)):
            return scored(self.project(x, weight, softcap), targets)
        x, weight = x.flatten(0, -2).bfloat16(), pad_rows(weight).bfloat16()
        return HeadLoss.apply(x, weight, targets.flatten(), self.vocab_size, softcap).view_as(targets)

    def project(self, x: Tensor, weight: Tensor, softcap: float = 0.0) -> Tensor:
        """Onto the vocabulary."""
        if not x.is_cpu:
            weight = pad_rows(weight)
        elif len(weight) > self.vocab_size:
            weight = weight[: self.vocab_size]
        logits = F.linear(x, weight)
        if softcap:  # before the cut, or compiled code would put the logits' gradient in memory in fp32
            logits = softcap * torch.tanh(wide(logits) / softcap)
        return logits if x.is_cpu else logits[..., : self.vocab_size]

    def apply_block(self, block: nn.Module, *inputs: Any) -> Tensor:
        if self.config.grad_checkpoint and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    def use_fast_paths(self, machine: Machine, compiled: bool) -> None:
        """On an accelerator: compare each fast kernel with its plain twin, and switch to it if they agree."""

    def mixing_flops(self) -> float:
        """Forward FLOPs for a token, besides the matrices'. Here: causal attention in every layer."""
        return 2 * self.config.n_layer * self.config.n_embd * self.config.seq_len

    def flops_per_token(self) -> float:
        """Forward and backward. Table look-ups and recomputation do not count."""
        matrices = sum(layer.weight.numel() for layer in self.blocks.modules() if isinstance(layer, nn.Linear))
        return 3 * (2 * (matrices + self.vocab_size * self.config.n_embd) + self.mixing_flops())


def visible(query: Tensor, key: Tensor, window: int) -> Tensor:
    return (key <= query) & (query - key <= window)


QUERY_BLOCK = 128  # queries that attend together on a CPU
KEPT_KEYS = 512  # a block that sees more keys has its weights worked out again, so that memory grows only with T


def query_blocks(T: int, window: int) -> list[tuple[slice, slice, bool]]:
    """Each block's queries, the keys that they can see, and whether its weights are kept for the backward pass."""
    spans = [(max(0, t - window), t, min(T, t + QUERY_BLOCK)) for t in range(0, T, QUERY_BLOCK)]
    return [(slice(t, end), slice(low, end), end - low <= KEPT_KEYS) for low, t, end in spans]


def block_weights(q: Tensor, k: Tensor, queries: slice, keys: slice, window: int) -> Tensor:
    t, scores = torch.arange(q.size(1)), q[:, queries] @ k[:, keys].mT
    return scores.add_(torch.where(visible(t[queries, None], t[keys], window), 0, -math.inf).to(q.dtype)).softmax(-1)


@opaque
def blocks_forward(q: Tensor, k: Tensor, v: Tensor, window: int) -> list[Tensor]:
    """The output and the kept weights, for inputs of shape (B * H, T, D) with q already scaled."""
    out, kept = torch.empty_like(v), []
    for queries, keys, keep in query_blocks(q.size(1), window):
        weights = block_weights(q, k, queries, keys, window)
        out[:, queries] = weights @ v[:, keys]
        if keep:
            kept.append(weights)
    return [out, *kept]


@opaque
def blocks_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: list[Tensor], window: int) -> list[Tensor]:
    dq, saved = torch.empty_like(q), iter(kept)
    dk, dv = (torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (k, v))  # long sums
    for queries, keys, keep in query_blocks(q.size(1), window):
        weights = next(saved) if keep else block_weights(q, k, queries, keys, window)
        d_scores = torch._softmax_backward_data(grad[:, queries] @ v[:, keys].mT, weights, -1, q.dtype)
        dq[:, queries] = d_scores @ k[:, keys]
        dk[:, keys] += d_scores.mT @ q[:, queries]
        dv[:, keys] += weights.mT @ grad[:, queries]
    return [dq, dk.to(k.dtype), dv.to(v.dtype)]


class BlockAttention(torch.autograd.Function):
    """Attention as plain matmuls. On a CPU, torch's fused kernel takes up to eight times as long in bf16."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        out, *kept = blocks_forward(q, k, v, window)
        ctx.window = window
        ctx.save_for_backward(q, k, v, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *kept = ctx.saved_tensors
        return *blocks_backward(grad.contiguous(), q, k, v, kept, ctx.window), None


def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None = None, block_mask: Any = None) -> Tensor:
    """Each token attends to itself and the `window` tokens before it (None: all). All of shape (B, T, H, D)."""
    B, T, H, D = q.shape
    fused_wins = v.dtype == torch.float32 and window is None and T > KEPT_KEYS
    if twins.fast(q.is_cpu and block_mask is None and not fused_wins):
        q, k, v = (x.to(v.dtype).transpose(1, 2).contiguous().flatten(0, 1) for x in (q / math.sqrt(D), k, v))
        return BlockAttention.apply(q, k, v, T if window is None else window).view(B, H, T, D).transpose(1, 2)
    q, k, v = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))  # (B, H, T, D)
    if window is None or window >= T - 1:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    elif block_mask is not None and block_mask.shape[-1] == T:
        from torch.nn.attention.flex_attention import flex_attention

        out = flex_attention(q, k, v, block_mask=block_mask)
    else:
        t = torch.arange(T, device=q.device)
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=visible(t[:, None], t, window))
    return out.transpose(1, 2)


def plain_attend(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    """`attend` with the scores written out: its plain twin."""
    t = torch.arange(q.size(1), device=q.device)
    scores = torch.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.size(-1))
    scores = scores.masked_fill(~visible(t[:, None], t, len(t) if window is None else window), -math.inf)
    return torch.einsum("bhts,bshd->bthd", wide(scores).softmax(-1).to(v.dtype), v)


def trial_inputs(config: Config, machine: Machine, T: int) -> list[Tensor]:
    """q, k and v to compare kernels on. They draw on no generator that the run uses."""
    shape = (3, 1, T, config.n_head, config.n_embd // config.n_head)
    return list(torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(machine.device, machine.dtype))


def check_attention(model: LanguageModel, machine: Machine) -> None:
    if not machine.fast_path_agrees("fused attention", attend, plain_attend, trial_inputs(model.config, machine, 256)):
        for layer in model.modules():
            if isinstance(layer, Attention | GPT2Attention):
                layer.attend = plain_attend


def can_fuse_loss(model: LanguageModel, machine: Machine) -> bool:
    """Would the compiled model reach `HeadLoss`? A softmax in two parts does not."""
    return machine.device.type == "cuda" and machine.precision == "bf16" and getattr(model, "rare_head", None) is None


def check_loss(model: LanguageModel, machine: Machine) -> None:
    """`HeadLoss` stands in for `project` and `scored`. In fp64 the trial notices even a slight edit to those."""
    V, draw = model.vocab_size, torch.Generator().manual_seed(0)
    x, W = torch.randn(32 + V, 8, generator=draw, dtype=torch.float64).to(machine.device).split([32, V])
    targets = torch.tensor([IGNORE, V - 1, *(i % V for i in range(30))], device=machine.device)
    softcap = model.config.softcap * (model.config.arch == "speedrun")

    def plain(x: Tensor, W: Tensor) -> Tensor:
        return scored(model.project(x[None], W, softcap), targets[None])[0]

    def fused(x: Tensor, W: Tensor) -> Tensor:
        if plain(x.detach(), W.detach()).requires_grad:
            raise NotImplementedError("it would leave the weights in `project` untrained")
        return HeadLoss.apply(x, pad_rows(W), targets, V, softcap)

    model.fused_loss = machine.fast_path_agrees("the fused loss", fused, plain, [4 * x, W], tolerance=1e-6)


# ---- Model: the speedrun transformer ----

# For the token itself, the one before, ...
HASH_FACTORS = (36313, 27191, 51647, 81929, 131071, 174763, 224737, 287117, 350377, 414977, 479909, 545747)


@opaque  # else each layer would work out every cosine again, for every head and sequence
def rope_tables(t: Tensor, D: int) -> list[Tensor]:
    angles = t[:, None, None] * 100000 ** (-2 * torch.arange(D // 2, device=t.device, dtype=t.dtype) / D)
    cos, sin = 1.2 * angles.cos(), 1.2 * angles.sin()  # 1.2 is the gain of the QK-norm
    return [torch.stack([cos, cos], -2), torch.stack([sin, -sin], -2)]  # (T, 1, 2, D/2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the channel pairs (j, j + D/2): (a, b) -> (a cos + b sin, b cos - a sin). `sin` holds the signs."""
    x = x.unflatten(-1, (2, -1))
    swapped = x.flip(-2) if torch.compiler.is_compiling() else x.roll(1, -2)  # the same, and each is the faster there
    return (x * cos + swapped * sin).flatten(-2)


def ngram_lengths(order: int) -> list[int]:
    """2, 3, 4, 5, 7, 9, 12 for an order of 12. Long n-grams of neighbouring lengths would say much the same."""
    return [*ngram_lengths(min(order - 1, round(0.75 * order))), order] if order > 1 else []


def ngram_hashes(ids: Tensor, order: int, rows: int) -> list[Tensor]:
    """For each length n, the table row of the n tokens that end at each position; the last row where fewer do."""
    t = torch.arange(ids.size(1), device=ids.device)
    mixed, hashes = HASH_FACTORS[0] * ids, []
    for back in range(1, order):
        mixed = mixed ^ (HASH_FACTORS[back] * ids.roll(back, 1))
        if back + 1 in ngram_lengths(order):
            hashes.append(torch.where(t < back, rows - 1, mixed % (rows - 1)))
    return hashes


def copy_guesses(ids: Tensor, order: int) -> Tensor:
    """For n = 1, 2, 4, ... `order`: the token that followed the last n when they last occurred, or -1. (K, B, T)."""
    T, names, found = ids.size(1), ids, []
    for n in (1 << k for k in range(order.bit_length())):
        if n > 1:  # equal n-grams get equal names, from those of their halves; 0 is before the start
            names = names * (T + 1) + F.pad(names, (n // 2, 0))[:, :T]
        names, at = names.sort(stable=True)  # equal ones are now neighbours, the earliest first
        is_new = names.diff(prepend=names[:, :1] - 1) != 0
        follower = ids.roll(-1, 1).gather(1, at.roll(1, 1)).masked_fill(is_new, -1)
        found.append(ids.scatter(1, at, follower))
        names = ids.scatter(1, at, is_new.cumsum(1))  # from 1 to T
    return torch.stack(found)


def mix_in_copies(out: Tensor, gates: Tensor, guesses: Tensor, targets: Tensor | None) -> Tensor:
    """p(y) = s_0 softmax(y) + sum_k s_k [y = guess_k], where s = softmax(0, gates) over the guesses that exist.

    `out` is the softmax's losses, or its logits without targets, and the result is the same for p.
    """
    gates = wide(gates).movedim(-1, 0).masked_fill(guesses < 0, -math.inf)  # (K, B, T)
    own, shares = F.pad(gates, (0, 0, 0, 0, 1, 0)).log_softmax(0).tensor_split([1])

    def log_p(y: Tensor, log_softmax: Tensor) -> Tensor:  # both (n, B, T)
        copied = torch.where(guesses[:, None] == y, shares[:, None], -math.inf)
        return torch.cat([(own + log_softmax)[None], copied]).logsumexp(0)

    if targets is not None:
        return -log_p(targets[None], -out[None])[0] * (targets != IGNORE)
    out, y = out.log_softmax(-1).movedim(-1, 0), guesses.clamp_min(0)  # (V, B, T)
    # Equal guesses write equal values, and "amax" counts their gradient once.
    return (own + out).scatter_reduce(0, y, log_p(y, out.gather(0, y)), "amax").movedim(0, -1)


class Attention(nn.Module):
    def __init__(self, config: Config, window: int | None, value_rows: int) -> None:
        super().__init__()
        d, bound = config.n_embd, math.sqrt(3 / config.n_embd)
        self.n_head, self.window = config.n_head, window
        self.attend: Callable[..., Tensor] = attend
        self.q, self.k, self.v = (linear(d, d, bound=bound) for _ in range(3))
        self.out = linear(d, d)
        self.value_table = table(value_rows, d, bound=bound) if value_rows else None
        if value_rows:
            self.value_gate = linear(min(12, d), config.n_head)
            nn.init.uniform_(self.value_gate.weight, 0, 0.02)

    def forward(self, u: Tensor, ids: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = (self.n_head, -1)
        q, k, v = (layer(u).unflatten(-1, heads) for layer in (self.q, self.k, self.v))  # (B, T, H, D)
        if self.value_table is not None:
            gate = 3 * self.value_gate(u[..., :12]).sigmoid()  # (B, T, H)
            v = v + gate[..., None] * self.value_table(ids).unflatten(-1, heads).to(v.dtype)
        q, k = (rotate(norm(x), cos, sin) for x in (q, k))  # a rotation keeps the norm, so the two commute
        return self.out(self.attend(q, k, v, self.window).flatten(2))


class SpeedrunBlock(nn.Module):
    def __init__(self, config: Config, window: int | None, value_rows: int) -> None:
        super().__init__()
        self.attention = Attention(config, window, value_rows) if config.attention else None
        self.up = linear(config.n_embd, config.mlp_width, bound=0.4 * math.sqrt(3 / config.n_embd))
        self.down = linear(config.mlp_width, config.n_embd)

    def forward(self, x: Tensor, ids: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.attention is not None:
            x = x + self.attention(norm(x), ids, cos, sin)
        hidden = F.relu(self.up(norm(x)))
        return x + self.down(hidden * hidden)


class Speedrun(LanguageModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        d, L, padded = config.n_embd, config.n_layer, round_up(self.vocab_size, 64)
        window = round_up(config.seq_len / 4, 128)
        self.windows = [window if config.windows and i % 4 != 3 and i != L - 1 else None for i in range(L)]
        self.embed = table(padded, d, std=0.8)
        self.ngrams = nn.ModuleList(
            table(config.ngram_rows or 5 * self.vocab_size, d) for _ in ngram_lengths(config.ngram_order)
        )
        value_rows = [padded if config.value_embeds and (L - 1 - i) % 2 == 0 else 0 for i in range(L)]
        self.blocks = nn.ModuleList(SpeedrunBlock(config, self.windows[i], value_rows[i]) for i in range(L))
        self.head = linear(d, padded, std=0.001)
        self.rare_head = linear(d, 1, std=0.001) if 0 < config.common_ids < self.vocab_size else None
        K = config.copy_order.bit_length()
        self.copy_table = table(K + 1, d) if K else None  # a row for each number of guesses
        self.copy_head = linear(d, K) if K else None
        # Before each block, the stream is remixed with the token's embedding and its n-grams'.
        self.stream_gains = nn.Parameter(torch.tensor(np.linspace(1.15, 1.05, L).tolist()))
        self.embed_gains = nn.Parameter(torch.tensor(np.linspace(0.20, 0.05, L).tolist()))
        self.ngram_gains = nn.Parameter(torch.full((L,), 0.1)) if self.ngrams or K else None

    def features(self, ids: Tensor, guesses: Tensor | None = None) -> Tensor:
        config, D = self.config, self.config.n_embd // self.config.n_head
        x = norm(self.embed(ids))  # (B, T, d)
        cos, sin = rope_tables(torch.arange(ids.size(1), device=x.device, dtype=x.dtype), D)
        dtype = torch.bfloat16 if compiling_in_bf16(x) else x.dtype  # of the stream
        hashes = ngram_hashes(ids, config.ngram_order, config.ngram_rows or 5 * self.vocab_size)
        found = [lookup(rows) for lookup, rows in zip(self.ngrams, hashes, strict=True)]
        if self.copy_table is not None:
            guesses = copy_guesses(ids, config.copy_order) if guesses is None else guesses
            found.append(self.copy_table((guesses >= 0).sum(0)))
        if found:
            ngrams = sum(found[1:], found[0]).to(dtype)
        del found  # else every table's rows stay in memory through the blocks
        x = x0 = x.to(dtype)
        for i, block in enumerate(self.blocks):
            x = self.stream_gains[i] * x + self.embed_gains[i] * x0
            if self.ngram_gains is not None:
                x = x + self.ngram_gains[i] * ngrams
            x = self.apply_block(block, x, ids, cos, sin)
        return norm(x)

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> Tensor:
        if self.copy_head is None:
            return self.softmax(self.features(ids), targets)
        x = self.features(ids, guesses := copy_guesses(ids, self.config.copy_order))
        return mix_in_copies(self.softmax(x, targets), self.copy_head(x), guesses, targets)

    def softmax(self, x: Tensor, targets: Tensor | None) -> Tensor:
        """Each target's loss; without targets, the logits."""
        n, softcap = self.config.common_ids, self.config.softcap
        if self.rare_head is None:
            return self.predict(x, self.head.weight, targets, softcap)
        if targets is None or not x.is_cpu or torch.compiler.is_compiling():
            logits, shared = (self.project(x, layer.weight, softcap) for layer in (self.head, self.rare_head))
            rare = shared[..., :1] + wide(logits[..., n:]).log_softmax(-1)
            return scored(torch.cat([wide(logits[..., :n]), rare], -1), targets)
        # Skip the rare ids' logits where the target is common. A GPU would wait to learn where.
        shape, x, targets = targets.shape, x.flatten(0, 1), targets.flatten()
        common, rare = self.head.weight[: self.vocab_size].tensor_split([n])
        first = self.predict(x, torch.cat([common, self.rare_head.weight]), targets.clamp_max(n), softcap)
        (at,) = torch.where(targets >= n)
        return first.index_add(0, at, self.predict(x.index_select(0, at), rare, targets[at] - n, softcap)).view(shape)

    def use_fast_paths(self, machine: Machine, compiled: bool) -> None:
        check_attention(self, machine)
        T, window = self.config.seq_len, self.windows[0]
        if not (compiled and machine.device.type == "cuda" and window and window < T - 1):
            return
        from torch.nn.attention.flex_attention import create_block_mask

        mask = create_block_mask(lambda b, h, t, s: visible(t, s, window), None, None, T, T, machine.device)

        def flex(q: Tensor, k: Tensor, v: Tensor, window: int = window) -> Tensor:
            return attend(q, k, v, window, mask if torch.compiler.is_compiling() else None)  # it is slow uncompiled

        inputs = trial_inputs(self.config, machine, T)
        if machine.fast_path_agrees("FlexAttention", torch.compile(flex), partial(attend, window=window), inputs):
            for layer in self.modules():
                if isinstance(layer, Attention) and layer.window:
                    layer.attend = flex

    def mixing_flops(self) -> float:
        T = self.config.seq_len
        reach = [min(window or T, T) for window in self.windows if self.config.attention]
        return sum(4 * self.config.n_embd * w * (1 - w / (2 * T)) for w in reach)


# ---- Model: FELA, Fourier convolutions with gated linear attention in every fourth layer ----


def fft_length(T: int, M: int) -> int:
    """The least 2^k or 3 x 2^k that holds T + M - 1. Any less would wrap the future round into the past."""
    n = 1 << (T + M - 2).bit_length()
    return 3 * n // 4 if 3 * n // 4 >= T + M - 1 else n


@opaque
def fft_forward(u: Tensor, taps: Tensor) -> list[Tensor]:
    """The convolution of u (B, d, T) with taps (d, M), and the spectra of both, as pairs of reals."""
    n = fft_length(u.size(-1), taps.size(-1))
    U, H = torch.fft.rfft(u, n), torch.fft.rfft(taps, n)  # (B, d, n/2 + 1), (d, n/2 + 1)
    return [torch.fft.irfft(U * H, n)[..., : u.size(-1)], torch.view_as_real(U), torch.view_as_real(H)]


@opaque
def fft_backward(grad: Tensor, U: Tensor, H: Tensor, M: int) -> list[Tensor]:
    """Each input's gradient is the correlation of `grad` with the other input."""
    n = fft_length(T := grad.size(-1), M)
    G, U, H = torch.fft.rfft(grad, n), torch.view_as_complex(U), torch.view_as_complex(H)
    d_u, d_taps = G * H.conj_physical(), (G * U.conj_physical()).sum(0)
    return [torch.fft.irfft(d_u, n)[..., :T], torch.fft.irfft(d_taps, n)[:, :M]]


class FFTConvolution(torch.autograd.Function):
    """Autograd's own backward pass goes through complex transforms, which take four times as long as real ones."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, taps: Tensor) -> Tensor:
        y, *spectra = fft_forward(u, taps)
        ctx.M = taps.size(-1)
        ctx.save_for_backward(*spectra)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(fft_backward(grad.contiguous(), *ctx.saved_tensors, ctx.M))


def causal_convolution(u: Tensor, taps: Tensor) -> Tensor:
    """y[t, c] = sum_j taps[c, j] u[t - j, c], through the FFT. u is (B, T, d) and taps is (d, M)."""
    return FFTConvolution.apply(wide(u).mT.contiguous(), wide(taps[:, : u.size(1)])).mT


def chunked_gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, chunk: int = 64) -> Tensor:
    """S_t = exp(g_t) S_{t-1} + k_t v_t^T and o_t = S_t^T q_t / sqrt(D), as matmuls over chunks.

    q, k and v are (B, T, H, D); g, the log of the forget gate, is (B, T, H).
    """
    B, T, H, D = q.shape
    C = min(chunk, T)
    q, k, v, g = (  # (B, H, N, C, D); the padding of a last short chunk writes and forgets nothing
        F.pad(x, (0, 0, 0, 0, 0, -T % C)).unflatten(1, (-1, C)).permute(0, 3, 1, 2, 4) for x in (q, k, v, g[..., None])
    )
    gamma = g.cumsum(3)  # (B, H, N, C, 1)
    future = torch.ones(C, C, dtype=torch.bool, device=q.device).triu(1)
    decay = (gamma - gamma.mT).masked_fill(future, -math.inf).exp()  # masked before exp, which would overflow
    writes = (k * (gamma[..., -1:, :] - gamma).exp()).mT @ v  # (B, H, N, D, D)
    states = [gamma.new_zeros(B, H, D, D)]  # at each chunk's start
    for write, kept in zip(writes.unbind(2)[:-1], gamma[..., -1:, :].exp().unbind(2), strict=False):
        states.append(kept * states[-1] + write)
    out = ((q @ k.mT) * decay) @ v + gamma.exp() * (q @ torch.stack(states, 2))
    return out.permute(0, 2, 3, 1, 4).flatten(1, 2)[:, :T] / math.sqrt(D)


def fla_gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    from fla.ops.simple_gla import chunk_simple_gla

    return chunk_simple_gla(q, k, v, g)[0]


class FNO(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.taps = nn.Parameter(0.02 * torch.randn(config.n_embd, config.fno_taps))
        self.out = linear(config.n_embd, config.n_embd)

    def forward(self, u: Tensor) -> Tensor:
        return self.out(causal_convolution(u, self.taps))


class GLA(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        d, self.n_head, self.chunk, self.use_fla = config.n_embd, config.n_head, config.gla_chunk, False
        self.q, self.k, self.v = (linear(d, d, std=0.02) for _ in range(3))
        self.out = linear(d, d)
        self.forget = linear(d, config.n_head)
        # The heads start with memories of 4 to 512 tokens: logit(1 - 2^-e) = ln(2^e - 1).
        self.forget_bias = nn.Parameter((2 ** torch.linspace(2, 9, config.n_head) - 1).log())

    def forward(self, u: Tensor) -> Tensor:
        q, k, v = (layer(u).unflatten(-1, (self.n_head, -1)) for layer in (self.q, self.k, self.v))  # (B, T, H, D)
        g = F.logsigmoid(wide(self.forget(u)) + self.forget_bias)  # (B, T, H)
        out = fla_gla(q, k, v, g) if self.use_fla else chunked_gla(q, k, v, g, self.chunk)
        return self.out(norm(out).flatten(2))


class FelaBlock(nn.Module):
    def __init__(self, config: Config, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer
        self.gate, self.up = (linear(config.n_embd, config.mlp_width, std=0.02) for _ in range(2))
        self.down = linear(config.mlp_width, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mixer(norm(x))
        u = norm(x)
        return x + self.down(F.silu(self.gate(u)) * self.up(u))


class Fela(LanguageModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        L = config.n_layer
        self.embed = table(self.vocab_size, config.n_embd, std=2 / config.n_embd)  # small: the tied head echoes it
        mixers = (GLA(config) if i % 4 == min(3, L - 1) else FNO(config) for i in range(L))
        self.blocks = nn.ModuleList(FelaBlock(config, mixer) for mixer in mixers)

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> Tensor:
        return self.predict(norm(self.through_blocks(norm(self.embed(ids)))), self.embed.weight, targets)

    def through_blocks(self, x: Tensor) -> Tensor:
        """Apart, as the compiler gives up on a function whose loop calls fla-core, and takes only the blocks in it."""
        for block in self.blocks:
            x = self.apply_block(block, x)
        return x

    def use_fast_paths(self, machine: Machine, compiled: bool) -> None:
        if machine.device.type != "cuda" or self.config.typed("gla_chunk"):
            say("GLA: the plain chunked scan")
            return
        c, (q, k, v) = self.config, trial_inputs(self.config, machine, 200)
        micro_batch = min(c.device_batch, c.total_batch // c.seq_len // machine.size), c.seq_len
        agrees = machine.fast_path_agrees(
            "fla-core's GLA", fla_gla, chunked_gla, [q, k, v, F.logsigmoid(wide(q[..., 0]) + 3)], tune_at=micro_batch
        )
        for layer in self.modules():
            if isinstance(layer, GLA):
                layer.use_fla = agrees
        if agrees and compiled:
            torch._dynamo.config.nested_graph_breaks = True  # else the head and the loss are cut apart too

    def mixing_flops(self) -> float:
        c, gla_layers = self.config, sum(isinstance(layer, GLA) for layer in self.modules())
        scan = 4 * c.n_embd * (c.n_embd // c.n_head)  # write to the state and read it
        fft = 10 * c.n_embd * math.log2(2 * c.seq_len)  # two real transforms of twice the length
        return gla_layers * scan + (c.n_layer - gla_layers) * fft


# ---- Model: GPT-2 ----


class GPT2Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        d, self.n_head = config.n_embd, config.n_head
        self.attend: Callable[..., Tensor] = attend
        self.q, self.k, self.v = (linear(d, d, std=0.02, bias=True) for _ in range(3))  # apart, for Muon
        self.out = linear(d, d, std=0.02 / math.sqrt(2 * config.n_layer), bias=True)

    def forward(self, u: Tensor) -> Tensor:
        q, k, v = (layer(u).unflatten(-1, (self.n_head, -1)) for layer in (self.q, self.k, self.v))  # (B, T, H, D)
        return self.out(self.attend(q, k, v).flatten(2))


class GPT2Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        d = config.n_embd
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(d), GPT2Attention(config), nn.LayerNorm(d)
        self.up = linear(d, config.mlp_width, std=0.02, bias=True)
        self.down = linear(config.mlp_width, d, std=0.02 / math.sqrt(2 * config.n_layer), bias=True)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Tie(torch.autograd.Function):
    """A table's rows, and the table itself as the output matrix. Compiled, the rows' gradients are added to that
    matrix's in place. Autograd would first spread them over a second table of zeros."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight), weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_head: Tensor) -> tuple[Tensor, None]:
        return d_head.index_put(ctx.saved_tensors, d_rows, accumulate=True), None


class GPT2(LanguageModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embed = table(self.vocab_size, config.n_embd, std=0.02)
        self.positions = table(config.n_positions, config.n_embd, std=0.02)
        self.blocks = nn.ModuleList(GPT2Block(config) for _ in range(config.n_layer))
        self.final_norm = nn.LayerNorm(config.n_embd)

    def look_up(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' rows, and the output matrix. `Tie` passes by the table's own `forward` and hooks."""
        if torch.compiler.is_compiling() and not (self.embed._forward_hooks or self.embed._forward_pre_hooks):
            return Tie.apply(self.embed.weight, ids)
        return self.embed(ids), self.embed.weight

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> Tensor:
        x, head = self.look_up(ids)
        x = x + self.positions.weight[: ids.size(1)]
        for block in self.blocks:
            x = self.apply_block(block, x)
        return self.predict(self.final_norm(x), head, targets)

    def use_fast_paths(self, machine: Machine, compiled: bool) -> None:
        check_attention(self, machine)


def from_hugging_face(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers' GPT-2 weights under our names. Its matrices are (in, out), and q, k and v are one."""
    names = {"wte": "embed", "wpe": "positions", "ln_f": "final_norm", "h": "blocks", "ln_1": "norm1", "ln_2": "norm2"}
    layers = {"attn.c_proj": "attention.out", "mlp.c_fc": "up", "mlp.c_proj": "down"}
    ours: dict[str, Tensor] = {}
    for name, tensor in theirs.items():
        if name.endswith((".attn.bias", ".attn.masked_bias")) or name == "lm_head.weight":  # masks; the tied head
            continue
        tensor = tensor.t() if ".c_" in name else tensor
        name = ".".join(names.get(word, word) for word in name.removeprefix("transformer.").split("."))
        for old, new in layers.items():
            name = name.replace(old, new)
        if "attn.c_attn" in name:
            ours |= {
                name.replace("attn.c_attn", f"attention.{x}"): w for x, w in zip("qkv", tensor.chunk(3), strict=True)
            }
        else:
            ours[name] = tensor
    return ours


def adopt_shape(config: Config, source: Weights) -> None:
    """Take the untyped model flags from where --init_from's weights were trained, and refuse typed ones that differ."""
    shape: dict[str, Any] = {"common_ids": 0, "copy_order": 0} | source.flags  # a run has none that it does not name
    if hf := source.hugging_face_config:
        ours = dict(
            model_type="gpt2", activation_function="gelu_new", layer_norm_epsilon=1e-5, tie_word_embeddings=True
        )
        ours |= dict(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        if odd := [key for key, value in ours.items() if hf.get(key, value) != value]:
            raise UserError(f"--init_from {config.init_from} has {odd[0]} = {hf[odd[0]]}; only a plain GPT-2 fits")
        shape = {name: hf[name] for name in ("n_embd", "n_layer", "n_head", "n_positions", "vocab_size") if name in hf}
        shape |= dict(arch="gpt2", mlp_width=hf.get("n_inner") or 0)
        config.choose(matrix_lr=2e-4 if config.optimizer == "muon" else 5e-5, emb_lr=1e-4)  # gentle, for fine-tuning
        if not source.tokenizer and shape.get("vocab_size") == 50257:
            config.choose(tokenizer="gpt2")
    if shape.get("arch") in ARCH_SHAPE:
        shape = {name: shape[name] for name in f"{SHAPE} {ARCH_SHAPE[shape['arch']]}".split() if name in shape}
        for name, value in shape.items():
            derived = value == 0 and name in ("n_head", "mlp_width", "n_positions", "fno_taps", "ngram_rows")
            if config.typed(name) and getattr(config, name) != value and not derived:
                raise UserError(
                    f"--{name} is {getattr(config, name)}, but {value} in --init_from's model; leave it out"
                )
        config.choose(**shape)


def build_model(config: Config) -> LanguageModel:
    """With fresh weights; `main` then loads --init_from's or a checkpoint's."""
    config = resolve(config)
    return {"speedrun": Speedrun, "fela": Fela, "gpt2": GPT2}[config.arch](config)


def check_twins(c: Config) -> None:
    """Refuse an edit that has reached only one of a kernel's forms, or only its forward pass."""

    def looked_up(weight: Tensor) -> Tensor:
        rows = Table.from_pretrained(weight)
        del rows.weight
        rows.weight = weight
        return rows(torch.tensor([[2, 0, 2]]))

    twins.check("the branches of `Table`", looked_up, (3, 4))
    if c.arch != "gpt2":
        twins.check("`norm` and `RMSNorm`", norm, (4, 8))
    if c.arch == "fela":
        twins.check("`FFTConvolution`", causal_convolution, (2, 12, 3), (3, 5))
    elif c.arch == "gpt2" or c.attention:
        for window in [None] + [20] * (c.arch == "speedrun" and c.windows):
            fast, plain = (partial(form, window=window) for form in (attend, plain_attend))
            qkv = [(1, QUERY_BLOCK + 8, 2, 8)] * 3
            twins.check("`attend`, `BlockAttention` and `plain_attend`", fast, *qkv, twin=plain)


# ---- Optimizer and parameter groups ----

POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


def orthogonalize(X: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each matrix of the stack (K, m, n) near 1, with five odd polynomials."""
    tall = X.size(1) > X.size(2)
    size = X.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)  # by rows: on a CPU one long sum comes out short
    Y = (X / (1.02 * size + 1e-6)).to(dtype)
    Y = Y.mT if tall else Y
    for a, b, c in POLAR_EXPRESS:
        A = Y @ Y.mT
        Y = torch.baddbmm(Y, torch.baddbmm(A, A, A, beta=b, alpha=c), Y, beta=a)  # aY + (bA + cA^2)Y
    return (Y.mT if tall else Y).to(X.dtype)


class Optimizer:
    """What the loop and the checkpoints use of `torch.optim.Optimizer`, so any of torch's can take its place.

    Building one of those imports the compiler, which takes longer than a sprint trains.
    """

    found_inf: Tensor | None = None  # where it is 1, a step leaves the weights as they are

    def __init__(self, groups: list[dict[str, Any]], **defaults: Any) -> None:
        self.param_groups = [defaults | group for group in groups]
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    def step(self) -> None:
        raise NotImplementedError


class AdamW(Optimizer):
    """The kernel of `torch.optim.AdamW(fused=True)`."""

    def __init__(self, groups: list[dict[str, Any]], **defaults: Any) -> None:
        super().__init__(groups, **defaults)
        for p in (p for group in self.param_groups for p in group["params"]):
            step = torch.zeros((), dtype=torch.float32, device=p.device)
            self.state[p] = {"step": step, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                steps, means, squares = zip(*(self.state[p].values() for p in params), strict=True)
                torch._foreach_add_(steps, 1)
                torch._fused_adamw_(
                    params, [p.grad for p in params], means, squares, [], steps, lr=group["lr"],
                    beta1=group["betas"][0], beta2=group["betas"][1], weight_decay=group["weight_decay"],
                    eps=group["eps"], amsgrad=False, maximize=False, found_inf=self.found_inf,
                )  # fmt: skip


class Muon(Optimizer):
    """Nesterov momentum, orthogonalized. Matrices of one shape form a group and are updated as one stack.

    Of K such matrices, each of N ranks updates ceil(K / N), holds the state of those alone, and sends them to the rest.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float, weight_decay: float = 0.0, momentum: float = 0.95,
        normuon: bool = False, cautious: bool = False, dtype: torch.dtype = torch.float32,
        rank: int = 0, ranks: int = 1,
    ) -> None:  # fmt: skip
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for p in params:
            by_shape.setdefault(p.shape, []).append(p)
        groups = [dict(params=same) for same in by_shape.values()]
        super().__init__(groups, lr=lr, weight_decay=weight_decay, momentum=momentum)
        self.normuon, self.cautious, self.dtype, self.ranks = normuon, cautious, dtype, ranks
        self.stacks = []
        for (m, n), same in by_shape.items():
            share = math.ceil(len(same) / ranks)
            mine = same[rank * share : (rank + 1) * share]  # the last ranks may get fewer, or none
            stack = {"momentum": same[0].new_zeros(len(mine), m, n)}
            if normuon:
                stack["power"] = same[0].new_zeros((len(mine), m, 1) if m >= n else (len(mine), 1, n))
            self.stacks.append((mine, stack))
            for i, p in enumerate(mine):  # views, so that a checkpoint has each under its parameter's name
                self.state[p] = {name: tensor[i] for name, tensor in stack.items()}

    def updated(self, mine: list[Tensor], stack: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
        W = torch.stack(mine)  # (K, m, n)
        G = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in mine])
        m, n = W.shape[1:]
        stack["momentum"].lerp_(G, 1 - group["momentum"])
        X = orthogonalize(G.lerp_(stack["momentum"], group["momentum"]), self.dtype)
        if self.normuon:  # divide each row (or column) by its running RMS, and keep the matrix's norm
            power = X.square().mean(2 if m >= n else 1, keepdim=True)
            scale = stack["power"].lerp_(power, 0.1).clamp_min(1e-10).rsqrt()
            before, after = power.sum((1, 2), keepdim=True), (power * scale.square()).sum((1, 2), keepdim=True)
            X = X * (scale * (before / after.clamp_min(1e-30)).sqrt())
        new = W.sub(W * (X * W >= 0) if self.cautious else W, alpha=group["lr"] * group["weight_decay"])
        new.sub_(X, alpha=group["lr"] * math.sqrt(max(1, m / n)))
        return new if self.found_inf is None else torch.where(self.found_inf > 0, W, new, out=new)

    @torch.no_grad()
    def step(self) -> None:
        arriving = []
        for group, (mine, stack) in zip(self.param_groups, self.stacks, strict=True):
            params, work = group["params"], None
            W = self.updated(mine, stack, group) if mine else stack["momentum"]  # (K, m, n), or (0, m, n)
            if self.ranks > 1:
                sent = F.pad(W, (0, 0, 0, 0, 0, math.ceil(len(params) / self.ranks) - len(mine)))
                W = sent.new_empty(self.ranks * len(sent), *sent.shape[1:])
                work = torch.distributed.all_gather(list(W.chunk(self.ranks)), sent, async_op=True)
            arriving.append((params, W, work))
        for params, W, work in arriving:
            if work is not None:
                work.wait()
            torch._foreach_copy_(params, W[: len(params)].unbind())


def build_optimizers(model: LanguageModel, machine: Machine) -> list[Optimizer]:
    """The first is that of the blocks' matrices. Every parameter is in one group, those that you add included."""
    c, s = model.config, math.sqrt(768 / model.config.n_embd)
    tables = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    recipes: dict[str, dict[str, Any]] = {
        "table": dict(lr=c.emb_lr * s),
        "head": dict(lr=c.head_lr * s, betas=(0.8, 0.96), weight_decay=0.01),
        "vector": dict(lr=c.matrix_lr * s),
    }
    if c.arch == "speedrun":
        recipes["table"] |= dict(betas=(0.8, 0.995), weight_decay=0.001)
        recipes["rare_head"] = recipes["copy_head"] = recipes["head"]
        recipes["value_table"] = recipes["table"] | dict(lr=c.emb_lr * s / 2, weight_decay=0.01)
        for i, n in enumerate(ngram_lengths(c.ngram_order)[1:], 1):  # a long n-gram is rare, so its gradient is noisy
            recipes[f"ngrams.{i}"] = recipes["table"] | dict(lr=c.emb_lr * s * math.sqrt(2 / n), betas=(0.3, 0.995))
        # At first the gains only rescale a stream that is then normalised, so their gradient is rounding noise.
        # A tiny eps would blow that up to full steps, and the run would depend on the order of its sums.
        recipes["stream_gains"] = dict(lr=0.005, weight_decay=0.05, eps=1e-4)
        recipes["embed_gains"] = recipes["ngram_gains"] = dict(lr=0.5, betas=(0.96, 0.95), eps=1e-4)
    matrices: list[Tensor] = []
    members: dict[str, list[Tensor]] = {kind: [] for kind in recipes}
    for name, p in model.named_parameters():
        if not p.requires_grad:
            continue
        if kind := next((kind for kind in recipes if f".{kind}." in f".{name}."), None):
            members[kind].append(p)
        elif id(p) in tables:
            members["table"].append(p)
        else:
            (matrices if p.ndim == 2 else members["vector"]).append(p)

    adam: dict[str, Any] = dict(betas=(0.8, 0.95), eps=1e-10 if c.arch == "speedrun" else 1e-8)
    groups = [dict(params=params, **recipes[kind]) for kind, params in members.items() if params]
    first: Optimizer
    if c.optimizer == "muon":
        first = Muon(
            matrices, c.matrix_lr, c.weight_decay, normuon=c.normuon, cautious=c.cautious_decay,
            dtype=torch.bfloat16 if machine.precision == "bf16" else torch.float32,
            rank=machine.rank, ranks=machine.size,
        )  # fmt: skip
    else:
        first = AdamW([dict(params=matrices)], lr=c.matrix_lr, weight_decay=c.weight_decay, **adam)
    optimizers: list[Optimizer] = [first, AdamW(groups, weight_decay=0.0, **adam)]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


def apply_schedule(optimizers: list[Optimizer], config: Config, done: int) -> None:
    """Set the rates, and for speedrun Muon's momentum and the decay, for the step after `done` steps."""
    S, decay_steps = config.steps, round(0.65 * config.steps)
    if config.arch == "speedrun":
        multiplier = schedules.wsd(done, S, min(40, math.ceil(S / 10)), decay_steps, "linear", config.lr_min_ratio)
        momentum = 0.85 + 0.12 * schedules.progress(done, 0, min(400, math.ceil(0.35 * S)))
        momentum -= 0.07 * schedules.progress(done, S - decay_steps, decay_steps)
        for group in optimizers[0].param_groups:
            group.update(momentum=momentum, weight_decay=config.weight_decay * schedules.cosine(done, S, warmup=0))
    else:
        multiplier = schedules.cosine(done, S, max(1, round(0.01 * S)), config.lr_min_ratio)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * multiplier


class OuterOptimizer:
    """DiLoCo. Every island sets out from theta and trains alone; how far their mean has moved is theta's gradient:

    delta = theta - mean;  v <- beta v + delta;  theta <- theta - alpha (delta + beta v)

    An island's first rank holds theta and v, on the CPU. The inner optimizers' state stays as it is.
    """

    def __init__(self, model: nn.Module, island: Island, lr: float, momentum: float) -> None:
        self.island, self.lr, self.momentum = island, lr, momentum
        self.weights = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
        held = self.weights if island.world.rank == 0 else {}
        self.theta, self.velocity = ({name: torch.zeros(w.shape) for name, w in held.items()} for _ in range(2))
        self.state = {f"outer/theta/{name}": theta for name, theta in self.theta.items()}
        self.state |= {f"outer/velocity/{name}": v for name, v in self.velocity.items()}

    def start(self) -> None:
        if self.island.start(self.weights, self.theta):  # a new run
            for name, theta in self.theta.items():
                theta.copy_(self.weights[name])

    def step(self, last: bool) -> None:
        """The last sync takes the plain mean, since no training follows to mend an overshoot."""
        for name, mean in self.island.mean(self.weights).items():
            theta, v = self.theta[name], self.velocity[name]
            if not last:  # written from the mean, so that alpha = 1 and beta = 0 give exactly that
                delta = theta - mean
                v.mul_(self.momentum).add_(delta)
                mean = mean + (1 - self.lr) * delta - self.lr * self.momentum * v
            self.weights[name].copy_(theta.copy_(mean))
        self.island.spread(self.weights)


# ---- Evaluation and sampling ----


@torch.no_grad()
def evaluate(model: nn.Module, data: Corpus, config: Config, machine: Machine) -> dict[str, float]:
    """The mean loss over every validation target, and bits per byte over the targets that are text."""
    sums = np.zeros(4)  # nats, targets, nats of text, bytes of text
    model.eval()
    rows = min(config.device_batch, config.total_batch // config.seq_len // machine.size)  # no more than training holds
    if machine.device.type == "cuda":  # uncompiled, the logits take up to four times the memory
        rows = math.ceil(rows / 4)
    for inputs, targets in validation_batches(data.val, config.seq_len, rows, machine):
        with machine.autocast():
            losses = model(*(torch.from_numpy(x).to(machine.device) for x in (inputs, targets)))
        sums += data.score(inputs, targets, losses.cpu().numpy())
    model.train()
    return data.validation_row(machine.sum(torch.from_numpy(sums)).numpy())


@torch.no_grad()
def sample(model: nn.Module, tokenizer: Tokenizer, prompt: list[int], config: Config, machine: Machine) -> str:
    """Continue the prompt at temperature 0.8, running the plain forward pass again for each token."""
    ids, generator = list(prompt), torch.Generator().manual_seed(config.seed)
    model.eval()
    with machine.autocast():  # around the loop, so that the weights are cast once
        for _ in range(config.sample_tokens):
            window = ids[-config.seq_len :]
            # oneDNN builds and keeps kernels for each length. No token sees the filler that comes after it.
            filler = [0] * (min(round_up(len(window), 32), config.seq_len) - len(window))
            logits = model(torch.tensor([window + filler], device=machine.device))[0, len(window) - 1]
            chances = (logits[: tokenizer.vocab_size].cpu() / 0.8).softmax(-1)
            ids.append(int(torch.multinomial(chances, 1, generator=generator)))
    model.train()
    return tokenizer.decode([i for i in ids if i < tokenizer.vocab_size])


def start_coord_check(model: LanguageModel, batches: Batches, machine: Machine) -> CoordCheck:
    c, matrices = model.config, {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding | nn.Linear):
            kind = "embed" if isinstance(layer, nn.Embedding) else "head" if name.endswith("head") else "hidden"
            matrices[f"{name}.weight"] = kind, 1.0
    ids = torch.from_numpy(batches.tokens.read(0, c.seq_len)).long().to(machine.device)
    blocks = {f"blocks.{i}": block for i, block in enumerate(model.blocks)}
    optim = "normuon" if c.normuon and c.optimizer == "muon" else c.optimizer
    run = dict(d_model=c.n_embd, n_layers=c.n_layer, parametrization="standard", optim=optim, model=c.arch)
    run |= dict(lr=c.matrix_lr, batch_size=c.total_batch, head_dim=c.n_embd // c.n_head)
    return CoordCheck(c, machine, model, matrices, blocks, machine.autocast()(lambda: model(ids[None])), run)


def count_memory(config: Config, machine: Machine) -> tuple[LanguageModel, float, int]:
    """The model without its memory, a rank's bytes of state, and its bytes of activations for a token."""
    with torch.device("meta"):
        model = build_model(config)
    count = sum(p.numel() for p in model.parameters())
    matrices = sum(layer.weight.numel() for layer in model.blocks.modules() if isinstance(layer, nn.Linear))
    moments = 2 * count - (2 - 1 / machine.size) * matrices * (config.optimizer == "muon")
    layers = 2 if config.grad_checkpoint else config.n_layer + 1  # a block's backward pass takes as much as one more
    on_card = machine.device.type == "cuda"
    compiles = on_card and config.compile is not False and not missing_compiler(machine.device)
    per_token = layers * ((14 if compiles else 24) * config.n_embd + 3 * config.mlp_width * machine.dtype.itemsize)
    if config.arch == "fela":  # the plain scan's squares, in every fourth layer
        per_token += math.ceil(layers / 4) * 14 * config.n_head * min(config.gla_chunk, config.seq_len)
    per_logit = 20 if on_card else 14
    if compiles and can_fuse_loss(model, machine):
        per_logit = 6  # the logits, their gradient, and a copy of that while kernels are tuned
    per_token += 4 * config.n_layer * config.n_embd + per_logit * model.vocab_size
    return model, 4 * (2 * count + moments), per_token  # weights, gradients and moments are fp32


def fit_micro_batch(config: Config, machine: Machine) -> None:
    """Fill a card, as small micro-batches leave it waiting for the host."""
    if machine.device.type == "cuda":
        _, state, per_token = count_memory(config, machine)
        rows = config.total_batch // config.seq_len // machine.size
        tokens = min(MICRO_BATCH_TOKENS, (0.7 * machine.memory_bytes() - state) / per_token)
        micro_steps = machine.highest(math.ceil(rows / max(1, tokens // config.seq_len)))
        config.choose(device_batch=math.ceil(rows / micro_steps))


def describe_model(config: Config, machine: Machine) -> None:
    """Count parameters and memory without allocating any, and refuse a model that cannot fit."""
    model, state, per_token = count_memory(config, machine)
    count, rows = sum(p.numel() for p in model.parameters()), config.total_batch // config.seq_len // machine.size
    activations = min(rows, config.device_batch) * config.seq_len * per_token
    say(f"model: {config.arch}, {count:,} parameters, {model.flops_per_token():,.0f} FLOPs a token")
    micro_steps = math.ceil(rows / config.device_batch)
    say(f"batch: {machine.size} rank(s) x {rows} sequences x {config.seq_len} tokens, in {micro_steps} micro-step(s)")
    say(f"memory per device: {state / 1e9:,.2f} GB of state, and roughly {activations / 1e9:,.2f} GB of activations")
    if state > machine.memory_bytes():
        message = f"the model needs {state / 1e9:,.1f} GB on a device with {machine.memory_bytes() / 1e9:,.1f} GB"
        if not config.dry_run:
            raise UserError(f"{message}; choose a smaller --preset, --n_embd or --n_layer")
        warn(message)


# ---- Training ----


def starting_weights(config: Config) -> Weights | None:
    """Find --init_from's weights, and fit the untyped flags to them."""
    if not config.init_from:
        return None
    try:
        source = Weights(config.init_from)
    except UserError as error:
        source = Gone(error, config.out_dir, config.remote, config.remote_wait)
        config.choose(**{name: source.flags[name] for name in ("matrix_lr", "emb_lr") if name in source.flags})
    adopt_shape(config, source)
    return source


def read_data(config: Config, source: Weights | None, default_tokenizer: str) -> Corpus:
    """It also settles the tokenizer and the vocabulary."""
    if not config.typed("preset"):
        why = "without a CUDA device" if config.preset == "cpu" else "on CUDA"
        say(f"preset: {config.preset}, the default {why} (--preset changes it)")
    if implied := {"text": "gpt2", "bytes": "bytes"}.get(config.data_format or ""):
        if config.tokenizer not in (None, implied):
            raise UserError(
                f"--data_format {config.data_format} means --tokenizer {implied}, not {config.tokenizer}; keep one"
            )
        config.choose(tokenizer=implied)
    config.fill(vocab_size=None, token_dtype="int32" if config.data_format == "bin" else None)
    if source and not source.tokenizer and config.tokenizer == "alphabet":  # this text's would give other ids
        raise UserError(f"--init_from {config.init_from} has no alphabet; give its run's folder as --tokenizer")
    data = corpus.load(config, default_tokenizer, source.tokenizer if source else None)
    guessed = source and not (source.tokenizer or config.tokenizer)
    if guessed and data.tokenizer and data.tokenizer.vocab_size != data.vocab_size:
        raise UserError(f"--init_from {config.init_from} does not say how its text was tokenized; pass its --tokenizer")
    config.choose(vocab_size=data.vocab_size)
    config.fill(tokenizer=data.tokenizer and data.tokenizer.name)
    return data


def fit_sprint(c: Config, source: Weights | None) -> Corpus:
    """Read the data. Widen the sprint for many rare ids, and keep it to one pass: its tables overfit on more."""
    apart = c.num_nodes > 1 and (c.own_data or c.btm)  # nodes with different texts must still agree
    c.fill(val_tokens=PRESETS["sprint"]["val_tokens"])
    c.require("seq_len", lambda n: n > 0, "1 or more")
    data = read_data(c, source, "bytes" if apart or source else corpus.ALPHABET_IF_LARGE)
    if c.preset == "sprint" and (data.tokenizer or data).vocab_size > (common := corpus.SMALL_VOCABULARY):
        if apart or (data.train.read(0, min(len(data.train), 1 << 20)) >= common).mean() > 0.1:
            say(f"preset: sprint-wide, the sprint for a text that makes much use of over {common} ids")
            c.preset = "sprint-wide"
        elif not source:
            c.choose(common_ids=common)
    batch, steps, T = (PRESETS[c.preset or ""][name] for name in ("total_batch", "steps", "seq_len"))
    if c.typed("total_batch"):  # 8 sequences or more, unless they would be too short
        c.choose(seq_len=max(64, math.gcd(T, c.total_batch, 1 << (c.total_batch // 16).bit_length())))
    if apart:
        return data
    targets, least = (len(data.train) - 1) // c.num_nodes, 8 * c.seq_len if c.typed("seq_len") else 512
    while not c.typed("total_batch") and batch >= 2 * least and targets // batch < steps / 2:
        batch //= 2  # whatever the typed steps and the ranks, so that a run can resume with others
        c.choose(seq_len=min(T, batch // 8))
        c.choose(total_batch=round_up(batch, 8 * c.seq_len))
    if not (c.typed("steps") or c.typed("tokens")) and (fitting := targets // resolve(c).total_batch) < steps:
        say("preset: shortened to one pass over the text (--steps changes it)")
        c.choose(steps=max(1, fitting))
    return data


def load_data(config: Config, source: Weights | None, data: Corpus | None = None) -> tuple[Config, Corpus]:
    """Read the data, unless it is given, and fit the batch and steps to the built-in corpus."""
    data = data or read_data(config, source, "bytes" if config.preset in BYTE_PRESETS else "gpt2")
    if data.is_builtin:
        rows = data.shrunk(config.total_batch // config.seq_len, config.seq_len)
        config.choose(total_batch=rows * config.seq_len)
        if not config.typed("tokens"):
            config.choose(steps=min(config.steps, data.few_passes(config.total_batch * config.num_nodes)))
        config = resolve(config)
        config.require("tokens", lambda n: n >= config.total_batch or not config.typed("tokens"), "one step or more")
    config.fill(tokens=config.steps * config.total_batch)
    return config, data


def main(config: Config) -> Path | None:
    """Train, and return the run folder."""
    begin_log()
    Machine.check_ranks(config.num_gpus, "--num_gpus")
    (config := replace(config)).check_node_flags()
    source = starting_weights(config)
    data = fit_sprint(config, source) if config.preset in SPRINTS else None  # before the checks: its sizes follow
    machine = Machine(config := resolve(config))
    check_length(config, machine.size)
    check_method(config)
    check_twins(config)
    config, data = load_data(config, source, data)
    check_flags(config, data)
    config.check_coord_flags()
    with machine:
        rows, on_gpu = config.total_batch // config.seq_len, machine.device.type != "cpu"
        if not on_gpu:
            keep_freed_memory()
        batches = Batches(
            data.train, config.seq_len, rows, config.seed, machine, prefetch=on_gpu,
            node=config.node_rank, nodes=config.num_nodes, whole=config.btm or config.own_data,
        )  # fmt: skip
        fit_micro_batch(config, machine)
        show_flags(config)
        describe_model(config, machine)
        say(batches.describe(config.steps))
        if config.dry_run:
            return None
        fixed = f"{SHAPE} {ARCH_SHAPE[config.arch]} seq_len total_batch seed optimizer normuon init_from coord_check"
        identity = {f"--{name}": getattr(config, name) for name in fixed.split()} | data.identity
        with (Island if config.master_ip else Run)(config, machine, __file__, identity | config.node_identity()) as run:
            model = build_model(config)
            if source and not run.checkpoint:
                source.load_into(model, from_hugging_face)
            if data.tokenizer:
                machine.first(partial(data.tokenizer.save, run.dir / "tokenizer"))
            train(config, machine, run, model.to(machine.device), data, batches)
            if run.step >= config.steps and config.btm:
                with machine.patiently():
                    machine.first(lambda: branches.finish(run, config, model_tensors(model)))
            if run.step >= config.steps and config.sample_tokens and data.tokenizer and machine.rank == 0:
                prompt = data.val.read(0, min(16, config.seq_len)).tolist()
                say(f"sample:\n{sample(model, data.tokenizer, prompt, config, machine)}\n")
        return run.dir


def train(config: Config, machine: Machine, run: Run, model: LanguageModel, data: Corpus, batches: Batches) -> None:
    optimizers, guard = build_optimizers(model, machine), Guard(machine, run)
    for optimizer in optimizers:
        optimizer.found_inf = guard.halted
    machine.seed_ranks_apart()
    compiled = machine.should_compile(model.flops_per_token() * config.total_batch * config.steps)
    if machine.device.type != "cpu":
        model.use_fast_paths(machine, compiled)
    if compiled and can_fuse_loss(model, machine):
        check_loss(model, machine)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True) if machine.size > 1 else None
    # A CPU's tanh goes through exp, which is several times faster. A GPU takes its own instruction for exp, and one
    # of those a logit: an online softmax would take three.
    options: Any = {"cpp.use_decompose_tanh": True, "use_fast_math": True, "online_softmax": False}
    forward = torch.compile(ddp or model, dynamic=False, options=options) if compiled else ddp or model
    params = list(model.parameters())

    def backward(rows: np.ndarray) -> Tensor:
        """Add the gradient of the global batch's mean loss to `.grad`. Returns this rank's part of that loss."""
        micro_batches = put(rows, machine.device).split(config.device_batch)
        total = torch.zeros((), device=machine.device)
        for i, ids in enumerate(micro_batches, 1):
            with ddp.no_sync() if ddp and i < len(micro_batches) else nullcontext():  # must cover the forward pass too
                with machine.autocast():
                    loss = forward(ids[:, :-1].contiguous(), ids[:, 1:].contiguous()).sum() / config.total_batch
                (loss * (machine.size * guard.factor)).backward()  # DDP takes the mean over ranks
            total += loss.detach()
        return total

    # An untimed pass compiles, fla-core's kernels too. And DDP reorders its sums after its first pass, which would
    # change the bits of a resumed step.
    if compiled or ddp or machine.device.type == "cuda":
        backward(np.zeros_like(batches[0]))
        model.zero_grad()
    run.flops_per_token, run.usd_per_hour = model.flops_per_token(), config.instance_price * machine.nodes
    check = start_coord_check(model, batches, machine) if config.coord_check else None
    outer = OuterOptimizer(model, run, config.outer_lr, config.outer_momentum) if isinstance(run, Island) else None
    extra = {"loss_scale": guard.state} | (outer.state if outer else {})
    run.resume(None if check else TorchState(machine, model, optimizers, extra))
    if outer:
        outer.start()
    elif config.btm or config.init_from:
        branches.begin(run, config, model_tensors(model))
    if not check and run.validation_due():
        run.log_validation(**evaluate(model, data, config, machine))

    for step in run.steps():
        with check.update(step) if check else nullcontext(), run.clock():
            loss = machine.sum(backward(batches[step - 1]))  # like the norm, it stays on the device until it is logged
            grads = [p.grad for p in params if p.grad is not None]
            if step == 1 and (unused := [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None]):
                warn(f"the loss does not depend on {', '.join(unused)}")
            grad_norm = total_norm(grads) / guard.factor
            clip(grads, grad_norm, config.grad_clip, guard.factor)
            apply_schedule(optimizers, config, step - 1)
            if guard.admits(loss, grad_norm):
                for optimizer in optimizers:
                    optimizer.step()
            model.zero_grad()
            del grads  # the list would keep them in memory through the next step
            if outer and run.due(config.inner_steps):
                run.catch_up()
                outer.step(last=step == config.steps)
            if check:
                run.catch_up()
        lr = optimizers[0].param_groups[0]["lr"]
        run.log(config.total_batch, loss=loss, lr=lr, grad_norm=grad_norm, epoch=batches.epochs(step), **guard.metrics)
        if not check and run.validation_due():
            run.log_validation(**evaluate(model, data, config, machine))


if __name__ == "__main__":
    launch(lambda: main(typed_config))
