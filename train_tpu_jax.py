"""Pretrain a Llama-style language model with JAX, on a TPU pod, one TPU VM or a CPU.

    python train_tpu_jax.py --data my_texts/
    python train_tpu_jax.py --preset 7b --dry_run --topology v4-32
    gcloud compute tpus tpu-vm ssh NAME --worker=all --command='cd trainsheet && python train_tpu_jax.py \\
        --preset 7b --data HuggingFaceFW/fineweb-edu --tokenizer tokenizer.model --out_dir gs://bucket/run'

On tiny Shakespeare, `--preset cpu` passes nanoGPT's CPU recipe (2.72 bits per byte) within a minute. The TPU paths
are compiled for real slices but have not run on one. docs/tpu_jax.md is the manual.

Llama: arXiv 2302.13971. Position interpolation: arXiv 2306.15595. Lion: arXiv 2302.06675.

Shapes: A micro-steps, B batch, T time, d width, H query heads, K key/value heads, h head width, F MLP width,
V vocabulary.
"""

import gc
import itertools
import math
import os
import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

from common import flags
from common.console import Diverged, UserError, begin_log, launch, say
from data.flags import TextFlags

# ---- Config and presets ----


@dataclass(kw_only=True)
class Config(TextFlags, flags.RunFlags):
    ALIASES: ClassVar = {
        "model_size": "preset",
        "max_steps": "steps",
        "train_file": "data",
        "eval_file": "val_data",
        "tokenizer_file": "tokenizer",
        "output_dir": "out_dir",
        "logging_steps": "log_every",
        "eval_steps": "val_every",
        "save_steps": "save_every",
        "use_wandb": "wandb",
        "wandb_run_name": "wandb_name",
    }
    # -- Run
    preset: Literal["smoke", "cpu", "125m", "7b", "13b", "70b", "175b", "600b"] | None = None
    """A set of defaults, which replace those shown here; typed flags win. Default: cpu on a CPU; on a TPU 7b, or 125m
    without --data."""
    out_dir: str | None = None
    """The run folder, on a disk or at gs://; the same command again resumes it. Default: a new one under runs/."""
    steps: int = 100_000
    max_seq_length: int = 131_072
    """Tokens of context."""
    global_batch_size: int = 32
    """Sequences a step, over all devices. Untyped, it rises to a size that the mesh can share."""
    batch_size: float | None = None
    """Sequences per device and micro-step; 0.0625 on 16 chips is one sequence. Default: the most that fits."""
    gradient_accumulation_steps: int | None = None
    """Micro-steps a step: the global batch is --batch_size x devices x this. Default: what the other two leave."""
    resume_from_checkpoint: str | None = None
    """Another run's folder, or one of its steps, to continue from while --out_dir has no checkpoint."""
    # -- Logs and checkpoints
    log_every: int = 100
    val_every: int = 1000
    save_every: int = 1000
    save_minutes: float = 30.0
    """Also save when so long has passed since the last save, as a step can outlast a preemption notice; 0 for never."""
    wandb_project: str = "llm-training"
    log_memory_usage: bool = True
    """Log the peak memory of the fullest chip, or on a CPU of the process."""
    profile_steps: int = 100
    """Trace one step in so many into profile/, keeping three; 0, the default on a CPU, for never."""
    # -- Data
    use_streaming: bool | None = None
    """Tokenize text while reading it, in place of once into a cache. Default: for remote JSON, CSV and parquet."""
    streaming_buffer_size: int = 10_000
    """Documents that a stream shuffles together, over all rows of the batch."""
    preprocessing_num_workers: int = 16
    """Tokenizer threads on each host; at most its cores."""
    mask_documents: bool = True
    """Keep attention within each of the documents that are packed into a sequence."""
    # -- Model
    hidden_size: int = 4096
    """Width."""
    num_hidden_layers: int = 32
    """Blocks, not counting the reasoning ones."""
    num_attention_heads: int = 32
    """Query heads."""
    num_key_value_heads: int = 8
    """Key/value heads, each shared by as many query heads."""
    intermediate_size: int = 11008
    """Width of the MLPs."""
    use_reasoning_layer: bool = True
    """End with reasoning blocks: ordinary blocks with a wider MLP."""
    num_reasoning_layers: int = 1
    """How many."""
    reasoning_intermediate_size: int = 16384
    """Width of their MLPs."""
    use_rope_scaling: bool = True
    """Interpolate positions."""
    rope_scaling_factor: float = 0.5
    """Positions are multiplied by this: 0.5 is Hugging Face's linear scaling with the factor 2. cpu: 1."""
    # -- Optimizer
    optimizer: Literal["adamw", "lion"] = "adamw"
    """Lion keeps one moment in place of two. Untyped, its rate is a fifth of AdamW's and its decay five times."""
    learning_rate: float = 3e-4
    """The peak rate. It rises from 0, then follows a cosine down to a tenth."""
    warmup_steps: int = 1000
    """Untyped, at most a tenth of --steps."""
    weight_decay: float = 0.01
    """Of all but the norms' gains."""
    adam_beta1: float = 0.9
    """Lion's too."""
    adam_beta2: float = 0.999
    """Lion's too, for which it is 0.99."""
    adam_epsilon: float = 1e-8
    """Added to the root of AdamW's second moment."""
    max_grad_norm: float = 1.0
    """The gradient's largest global norm; 0 for no clipping."""
    # -- Hardware
    device: str = "auto"
    """auto, cpu or tpu."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the matmuls and the residual stream; the state stays fp32. auto: bf16 on a TPU, else fp32. fp16 is refused."""
    compile: bool | None = None
    """JAX always compiles. On a CPU, false does so in haste, for a quick start and slower steps. smoke: false."""
    deterministic: bool = False
    """TPUs and CPUs always give the same bits."""
    parallelism_type: Literal["data", "tensor"] | None = None
    """data: no tensor axis. tensor: use one. Default: one for contexts above 8,192, or where memory asks for it."""
    data_parallel_size: int | None = None
    """Replicas of the weights. Default: 1. The FSDP axis takes the devices that this and the next two leave."""
    sequence_parallel_size: int | None = None
    """Devices that share each sequence. Default: up to 4 for contexts above 8,192, more where memory asks for it."""
    tensor_parallel_size: int | None = None
    """Devices that share each block's heads and MLP. Default: up to 4; up to 8 with --parallelism_type tensor."""
    use_flash_attention: bool | None = None
    """Splash attention in place of dense. Default: on a TPU. On a CPU it is interpreted, and slow."""
    use_gradient_checkpointing: bool = True
    """Keep only each block's input, and work the rest out again in the backward pass."""
    topology: str | None = None
    """With --dry_run: compile the step for this TPU slice (v4-32, v5e-16, v5p-128, v6e-256, ...) without having it."""
    coordinator_address: str | None = None
    """host:port of process 0, to join processes by hand. The hosts of a TPU slice find each other."""
    num_processes: int | None = None
    """With --coordinator_address: how many there are."""
    process_id: int | None = None
    """With --coordinator_address: which this is, from 0."""


SHAPE = [
    "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size",
    "num_reasoning_layers", "reasoning_intermediate_size",
]  # fmt: skip
SIZES = {
    "smoke": (64, 2, 4, 2, 128, 1, 256),
    "cpu": (96, 1, 4, 2, 192, 1, 320),
    "125m": (768, 12, 6, 2, 2048, 1, 3072),
    "7b": (4096, 32, 32, 8, 11008, 1, 16384),
    "13b": (5120, 40, 40, 10, 13824, 1, 20480),
    "70b": (8192, 80, 64, 8, 28672, 2, 32768),
    "175b": (12288, 96, 96, 12, 49152, 2, 49152),
    "600b": (18432, 128, 128, 16, 73728, 3, 73728),
}
RECIPES: dict[str, dict[str, Any]] = {
    "smoke": dict(max_seq_length=128, global_batch_size=8, learning_rate=3e-3, steps=20, log_every=1, val_tokens=4096)
    | dict(compile=False),
    "cpu": dict(max_seq_length=64, global_batch_size=16, learning_rate=5e-3, steps=1000, log_every=20, val_every=250)
    | dict(val_tokens=131_072, adam_beta2=0.99, rope_scaling_factor=1.0, use_gradient_checkpointing=False),
    "125m": dict(max_seq_length=2048, learning_rate=6e-4, log_every=10),
}
BYTE_PRESETS = ("smoke", "cpu")
LAYOUT_FLAGS = "parallelism_type data_parallel_size sequence_parallel_size tensor_parallel_size batch_size"
LAYOUT_FLAGS += " gradient_accumulation_steps use_flash_attention use_gradient_checkpointing"
PER_HOST = ("process_id", "coordinator_address", "data", "val_data", "tokenizer", "preprocessing_num_workers")

if __name__ == "__main__":
    typed_config = flags.parse(Config, __doc__)  # answers --help and a mistyped flag before the slow imports
    gc.disable()  # until `launch`

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, NamedSharding, P
from jax.experimental import layout, mesh_utils
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import Mesh

from common import schedules
from common.batches import IGNORE, validation_batches
from common.console import warn
from common.jax_checkpoints import JaxState, named_by
from common.jax_devices import Chips, Pod, compiling, gaps_between, hasty_options, on_tpu, refused_bytes
from common.jax_feed import Batch, Feed, Markers, Source, Windows
from common.jax_run import PodRun, bucket_url
from common.run import show_flags
from common.world import World
from data import corpus, stream
from data import tokenizer as tokenizers
from data.corpus import Corpus

GIB = 1 << 30


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def divisors(n: int) -> list[int]:
    return [k for k in range(1, n + 1) if n % k == 0]


def resolve(config: Config) -> Config:
    """A copy with the untyped flags settled, but for those that wait for the data and the devices."""
    c = replace(config)
    tpu = bool(c.topology) or on_tpu(c.device)
    c.fill(preset="cpu" if not tpu else "7b" if c.data or c.topology else "125m")
    if c.preset not in SIZES:
        raise UserError(f"--preset {c.preset} is unknown; use one of {', '.join(SIZES)}")
    c.fill(**dict(zip(SHAPE, SIZES[c.preset], strict=True)) | RECIPES.get(c.preset, {}))
    c.fill(vocab_size=261 if c.preset in BYTE_PRESETS else 32000)  # until `main` has seen the tokenizer
    c.fill(warmup_steps=min(Config.warmup_steps, c.steps // 10), profile_steps=Config.profile_steps * tpu)
    if c.optimizer == "lion":
        rate = RECIPES.get(c.preset, {}).get("learning_rate", Config.learning_rate)
        c.fill(learning_rate=rate / 5, weight_decay=Config.weight_decay * 5, adam_beta2=0.99)
    if not c.use_reasoning_layer:
        c.fill(num_reasoning_layers=0)
    if c.typed("use_rope_scaling"):
        c.fill(rope_scaling_factor=Config.rope_scaling_factor if c.use_rope_scaling else 1.0)
    if c.val_data == ("",):  # as launch lines write "none"
        c.val_data = ()

    sizes = " ".join(name for name in SHAPE if name != "num_reasoning_layers")
    c.require(
        f"{sizes} max_seq_length global_batch_size gradient_accumulation_steps streaming_buffer_size "
        "preprocessing_num_workers data_parallel_size sequence_parallel_size tensor_parallel_size",
        lambda n: n >= 1,
        "1 or more",
    )
    c.require("batch_size rope_scaling_factor adam_epsilon", lambda x: x > 0, "above 0")
    c.require(
        "num_reasoning_layers learning_rate warmup_steps weight_decay max_grad_norm save_minutes profile_steps",
        lambda x: x >= 0,
        "0 or more",
    )
    c.require("adam_beta1 adam_beta2", lambda x: 0 <= x < 1, "from 0 to below 1")
    d, H, K = c.hidden_size, c.num_attention_heads, c.num_key_value_heads
    if d % (2 * H):
        raise UserError(f"--hidden_size {d} does not split into {H} heads of even width; change --num_attention_heads")
    if H % K:
        raise UserError(f"--num_key_value_heads {K} does not divide the {H} query heads; try {math.gcd(H, K)}")
    if not c.use_reasoning_layer and c.num_reasoning_layers:
        raise UserError("--num_reasoning_layers contradicts --no_use_reasoning_layer; keep one")
    if not c.use_rope_scaling and c.rope_scaling_factor != 1:
        raise UserError("--rope_scaling_factor contradicts --no_use_rope_scaling; keep one")
    if c.parallelism_type == "data" and (c.tensor_parallel_size or 1) > 1:
        raise UserError("--tensor_parallel_size contradicts --parallelism_type data; keep one")
    if c.topology and (not c.dry_run or c.coordinator_address):
        raise UserError("--topology compiles in one process and cannot train; use it with --dry_run, or leave it out")
    return c


def warn_of_idle_flags(c: Config) -> None:
    c.check_run_flags()
    c.idle("deterministic", "here: TPUs and CPUs always give the same bits")
    if c.compile is False and (c.topology or on_tpu(c.device)):
        c.idle("compile", "on a TPU: the step is always compiled in full")
    if c.topology:
        c.idle("device", "with --topology")
    if c.optimizer == "lion":
        c.idle("adam_epsilon", "with Lion")
    if not c.num_reasoning_layers:
        c.idle("reasoning_intermediate_size", "without reasoning layers")


# ---- Layout: which devices hold what ----

AXES = ("data", "fsdp", "sequence", "tensor")
ROWS = ("data", "fsdp")  # the mesh axes that split a batch's sequences
WIDTH = ("fsdp", "sequence")  # those that split a weight along d. It is gathered where it is used.
RESIDUAL = (ROWS, "sequence", "tensor")  # of (B, T, d)
QUERIES = (ROWS, "tensor", "sequence", None)  # of (B, H, T, h)
KEYS = (ROWS, "tensor", None, None)  # of (B, K, T, h): each device attends to the whole sequence

Attention = Callable[[Array, Array, Array, Array], Array]  # q, k, v, segments


def visible(segments: Array) -> Array:
    """Which keys each query sees, as (B, T, T). Splash has a mask of its own."""
    return jnp.tri(segments.shape[1], dtype=bool) & (segments[:, :, None] == segments[:, None, :])


def dense_attention(q: Array, k: Array, v: Array, segments: Array) -> Array:
    """Causal within each segment, with q already scaled. It holds all T x T scores, and is splash's plain twin."""
    B, H, T, h = q.shape
    q = q.reshape(B, k.shape[1], -1, T, h)  # (B, K, H/K, T, h)
    scores = jnp.einsum("bkgth,bksh->bkgts", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(visible(segments)[:, None, None], scores, -jnp.inf))
    return jnp.einsum("bkgts,bksh->bkgth", weights.astype(v.dtype), v).reshape(B, H, T, h)


@jax.custom_vjp
def cpu_dot(a: Array, b: Array) -> Array:
    """a @ b in fp32. XLA's fast CPU kernels take neither a bf16 result nor a transposed side, which are just what its
    own derivative asks for.
    """
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def by_rows(x: Array) -> Array:
    """Stored row by row. Else XLA folds a transposition into the product that follows."""
    return layout.with_layout_constraint(x, layout.Layout(tuple(range(x.ndim))))


def transposed(x: Array) -> Array:
    """As a copy. A large x is stored first: fused with the code that makes it, the copy is several times slower."""
    return by_rows((by_rows(x) if x.size >= 1 << 18 else x).mT)


def cpu_dot_backward(inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    a, b = inputs
    grad = grad.astype(a.dtype)
    a_is_smaller = a.shape[-1] <= b.shape[-1]  # than the gradient, and so the cheaper to transpose
    d_b = cpu_dot(transposed(a), grad) if a_is_smaller else by_rows(cpu_dot(transposed(grad), a)).mT
    return cpu_dot(grad, transposed(b)).astype(a.dtype), d_b.astype(b.dtype)


cpu_dot.defvjp(lambda a, b: (cpu_dot(a, b), (a, b)), cpu_dot_backward)


def cpu_einsum(pattern: str, x: Array, weight: Array) -> Array:
    """As one product of two matrices."""
    left, right, out = re.split(",|->", pattern.replace("...", "wxyz"[: x.ndim - 1]))
    inner = "".join(axis for axis in right if axis in left)
    outer = "".join(axis for axis in left if axis not in right)
    new = "".join(axis for axis in right if axis not in left)
    x, weight = jnp.einsum(f"{left}->{outer}{inner}", x), jnp.einsum(f"{right}->{inner}{new}", weight)
    K = math.prod(weight.shape[: len(inner)])
    y = cpu_dot(x.reshape(-1, K), weight.reshape(K, -1)).reshape(*x.shape[: len(outer)], *weight.shape[len(inner) :])
    return jnp.einsum(f"{outer}{new}->{out}", y)


def cpu_attention_forward(q: Array, k: Array, v: Array, segments: Array) -> tuple[Array, Any]:
    """`dense_attention` for one block of queries after another, each with only the keys before it. As in flash
    attention, the softmax's total divides the result, which is smaller than the weights.
    """
    (B, H, T, h), K, keys, out, blocks = q.shape, k.shape[1], transposed(k), [], []
    hidden = jnp.where(visible(segments), 0, -jnp.inf)
    starts = list(range(0, T, max(128, T // 4)))
    for start, end in zip(starts, [*starts[1:], T], strict=True):
        queries = q[:, :, start:end].reshape(B, K, -1, h)  # a group's heads are further rows
        scores = cpu_dot(queries, keys[..., :end]) + jnp.tile(hidden[:, None, start:end, :end], (H // K, 1))
        weights = by_rows(jnp.exp(scores - scores.max(-1, keepdims=True)).astype(v.dtype))
        total = by_rows(weights.sum(-1, jnp.float32, keepdims=True))
        y = by_rows(cpu_dot(weights, v[:, :, :end])) / total
        out.append(y.reshape(B, H, -1, h).astype(v.dtype))
        blocks.append((queries, weights, total, y))
    return jnp.concatenate(out, 2), (k, v, blocks)


def cpu_attention_backward(saved: Any, grad: Array) -> tuple[Array, Array, Array, None]:
    k, v, blocks = saved
    (B, H, T, h), values, start, d_q = grad.shape, transposed(v), 0, []
    d_k = d_v = jnp.zeros(values.shape)  # transposed, (B, K, h, T)
    for queries, weights, total, y in blocks:
        end = weights.shape[-1]
        d_y = by_rows((grad[:, :, start:end].reshape(y.shape) / total).astype(v.dtype))
        shared = by_rows((d_y * y).sum(-1, keepdims=True))  # it and `total` sum rounded values, so the rounding cancels
        d_scores = by_rows((weights * (by_rows(cpu_dot(d_y, values[..., :end])) - shared)).astype(v.dtype))
        d_q.append(cpu_dot(d_scores, k[:, :, :end]).reshape(B, H, -1, h).astype(v.dtype))
        later_keys = [(0, 0)] * 3 + [(0, T - end)]
        d_k += jnp.pad(cpu_dot(transposed(queries), d_scores), later_keys)
        d_v += jnp.pad(cpu_dot(transposed(d_y), weights), later_keys)
        start = end
    return jnp.concatenate(d_q, 2), by_rows(d_k).mT.astype(k.dtype), by_rows(d_v).mT.astype(v.dtype), None


cpu_attention = jax.custom_vjp(lambda *inputs: cpu_attention_forward(*inputs)[0])
cpu_attention.defvjp(cpu_attention_forward, cpu_attention_backward)


class CausalBlocks(splash.CausalMask):
    """Splash scans each block of a mask to see if it is full or empty: a minute at 131,072 tokens. One entry tells."""

    def __getitem__(self, block: tuple[slice, slice]) -> np.ndarray:
        q, kv = block
        uniform = q.start >= kv.stop or q.stop <= kv.start
        return np.full((1, 1), q.start >= kv.stop) if uniform else super().__getitem__(block)


def splash_attention(mesh: Mesh, H: int, T: int) -> Attention:
    """The same from Pallas's block-sparse TPU kernel, which a CPU interprets. Call this outside `jit`."""
    heads, parts = mesh.shape["tensor"], mesh.shape["sequence"]
    block = math.gcd(512, T // parts)  # a multiple of 128; 2048 overflows a v4's vector memory
    names = "q kv kv_compute q_dkv kv_dkv kv_dkv_compute q_dq kv_dq"
    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([CausalBlocks((T, T))] * H),
        block_sizes=splash.BlockSizes(**{f"block_{name}": block for name in names.split()}),  # type: ignore[arg-type]
        head_shards=heads,
        q_seq_shards=parts,
        interpret=mesh.devices.flat[0].platform != "tpu",
    )
    kernel_spec = kernel.manual_sharding_spec(NamedSharding(mesh, P("tensor", "sequence")))
    specs = (kernel_spec, P(*QUERIES), P(*KEYS), P(*KEYS), P(ROWS, "sequence"), P(ROWS, None))

    @partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=P(*QUERIES), check_vma=False)
    def on_each_device(kernel: Any, q: Array, k: Array, v: Array, q_segments: Array, kv_segments: Array) -> Array:
        return jax.vmap(kernel)(q, k, v, splash.SegmentIds(q_segments, kv_segments))

    return lambda q, k, v, segments: on_each_device(kernel, q, k, v, segments, segments)


@dataclass(frozen=True)
class Layout:
    """How the model is computed, which changes its results by rounding only. The default is the plainest way."""

    mesh: Mesh | None = None
    dtype: Any = jnp.float32
    attention: Attention = dense_attention
    remat: bool = False
    one_cpu: bool = False  # products take the forms that XLA has fast CPU kernels for
    logits_at_once: int = 1 << 26  # on each device

    def size(self, *axes: str) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes) if self.mesh else 1

    def split(self, x: Array, *spec: Any) -> Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, P(*spec))) if self.mesh else x

    def matmul(self, pattern: str, x: Array, weight: nnx.Param, **options: Any) -> Array:
        """FSDP: the weight is cast, then gathered along d for this one use."""
        if self.one_cpu:
            y = cpu_einsum(pattern, x, weight[...].astype(self.dtype))
            return y.astype(options.get("preferred_element_type", self.dtype))
        whole = [None if axes == WIDTH else axes for axes in weight.get_metadata("split")]
        return jnp.einsum(pattern, x, self.split(weight[...].astype(self.dtype), *whole), **options)


# ---- Model ----


def matrix(rngs: nnx.Rngs, shape: tuple[int, ...], *split: Any) -> nnx.Param:
    """`split` names the mesh axes that split each dimension, and so the weight's gradient and moments too."""
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape), split=split)


def rms_norm(x: Array, gain: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    """The result, and what `cpu_norm_backward` needs. That is its derivative on one CPU: change the two together."""
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
    return (wide * scale * gain).astype(x.dtype), (x, gain, scale)


def cpu_norm_backward(saved: tuple[Array, Array, Array], grad: Array) -> tuple[Array, Array]:
    """Both sums are products with a vector. For its own, XLA would store a copy of the gains for every position."""
    x, gain, scale = saved
    terms = by_rows(grad.astype(jnp.float32) * x).reshape(-1, len(gain))
    along_x = (terms @ gain).reshape(scale.shape) * scale**2 / len(gain)
    return (scale * (grad * gain - x * along_x)).astype(x.dtype), scale.reshape(-1) @ terms


cpu_norm = jax.custom_vjp(lambda x, gain: rms_norm(x, gain)[0])
cpu_norm.defvjp(rms_norm, cpu_norm_backward)


class Norm(nnx.Module):
    def __init__(self, d: int) -> None:
        self.gain = nnx.Param(jnp.ones(d))

    def __call__(self, x: Array, on: Layout = Layout()) -> Array:
        return cpu_norm(x, self.gain[...]) if on.one_cpu else rms_norm(x, self.gain[...])[0]


def rope_turns(T: int, h: int, scale: float, as_constants: bool = False) -> tuple[Array, Array]:
    """The cosine and sine of scale * p * 10000^(-2j/h) for each position p and pair j."""
    xp: Any = np if as_constants else jnp  # a CPU would work them out again for every head and sequence
    rates = (scale * 10000.0 ** (-np.arange(0, h, 2) / h)).astype(np.float32)
    angles = xp.arange(T, dtype=np.float32)[:, None] * rates  # (T, h/2)
    return xp.cos(angles), xp.sin(angles)


def rope(x: Array, cos: Array, sin: Array) -> Array:
    """Turn the pairs (j, j + h/2), in fp32."""
    a, b = jnp.split(x.astype(jnp.float32), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


@jax.checkpoint
def cpu_swiglu(gate: Array, up: Array) -> Array:
    """In fp32 throughout, and worked out again for the gradient: cheaper than rounding and storing each part."""
    return swiglu(gate.astype(jnp.float32), up).astype(up.dtype)


class Block(nnx.Module):
    def __init__(self, c: Config, F: int, rngs: nnx.Rngs) -> None:
        d, H, K = c.hidden_size, c.num_attention_heads, c.num_key_value_heads
        self.attention_norm, self.mlp_norm = Norm(d), Norm(d)
        self.wq = matrix(rngs, (d, H, d // H), WIDTH, "tensor", None)
        self.wk = matrix(rngs, (d, K, d // H), WIDTH, "tensor", None)
        self.wv = matrix(rngs, (d, K, d // H), WIDTH, "tensor", None)
        self.wo = matrix(rngs, (H, d // H, d), "tensor", None, WIDTH)
        self.gate = matrix(rngs, (d, F), WIDTH, "tensor")
        self.up = matrix(rngs, (d, F), WIDTH, "tensor")
        self.down = matrix(rngs, (F, d), "tensor", WIDTH)

    def __call__(self, x: Array, segments: Array, turns: tuple[Array, Array], on: Layout) -> Array:
        y = on.split(self.attention_norm(x, on), ROWS, "sequence", None)
        q, k, v = (on.split(on.matmul("btd,dnh->bnth", y, w), *QUERIES) for w in (self.wq, self.wk, self.wv))
        q, k = (rope(q, *turns) / math.sqrt(q.shape[-1])).astype(x.dtype), rope(k, *turns).astype(x.dtype)
        y = on.split(on.attention(q, on.split(k, *KEYS), on.split(v, *KEYS), segments), *QUERIES)  # (B, H, T, h)
        x = on.split(x + on.matmul("bnth,nhd->btd", y, self.wo), *RESIDUAL)

        y = on.split(self.mlp_norm(x, on), ROWS, "sequence", None)
        gate, up = (on.split(on.matmul("btd,df->btf", y, w), *RESIDUAL) for w in (self.gate, self.up))
        y = (cpu_swiglu if on.one_cpu else swiglu)(gate, up)
        return on.split(x + on.matmul("btf,fd->btd", y, self.down), *RESIDUAL)


def stacked_blocks(c: Config, count: int, F: int, rngs: nnx.Rngs) -> Block:
    """One `Block` whose weights have a leading layer axis. A scan over it compiles one block, whatever the depth."""
    return nnx.vmap(lambda key: Block(c, F, nnx.Rngs(key)))(jax.random.split(rngs.params(), count))


class Llama(nnx.Module):
    def __init__(self, c: Config, rngs: nnx.Rngs) -> None:
        d, V, R = c.hidden_size, padded_vocabulary(c), c.num_reasoning_layers
        self.vocab_size, self.rope_scale = c.vocab_size or V, c.rope_scaling_factor
        self.embedding = matrix(rngs, (V, d), "tensor", WIDTH)
        self.head = matrix(rngs, (d, V), WIDTH, "tensor")
        self.blocks = stacked_blocks(c, c.num_hidden_layers, c.intermediate_size, rngs)
        self.reasoning = stacked_blocks(c, R, c.reasoning_intermediate_size, rngs) if R else None
        self.norm = Norm(d)

    def features(self, tokens: Array, segments: Array, on: Layout) -> Array:
        turns = rope_turns(tokens.shape[1], self.blocks.wq.shape[-1], self.rope_scale, on.one_cpu)

        def layer(x: Array, block: Block) -> Array:
            return block(x, segments, turns, on)

        body = nnx.remat(layer, prevent_cse=False) if on.remat else layer  # within a scan nothing can be merged
        table = on.split(self.embedding[...], "tensor", None)
        x = on.split(table[tokens].astype(on.dtype), *RESIDUAL)  # (B, T, d)
        for stack in filter(None, (self.blocks, self.reasoning)):
            unroll = on.one_cpu and not on.remat and stack.wq.shape[0] <= 8  # a loop copies what the backward needs
            x = nnx.scan(body, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry, unroll=unroll)(x, stack)
        return self.norm(x, on)

    def logits(self, x: Array, on: Layout) -> Array:
        logits = on.matmul("...d,dv->...v", x, self.head, preferred_element_type=jnp.float32)
        return jnp.where(jnp.arange(logits.shape[-1]) < self.vocab_size, logits, -jnp.inf)

    def __call__(self, tokens: Array, segments: Array | None = None, on: Layout = Layout()) -> Array:
        """All the logits, (B, T, V). Training uses `losses`."""
        x = self.features(tokens, jnp.zeros_like(tokens) if segments is None else segments, on)
        return self.logits(x, on)[..., : self.vocab_size]

    def losses(self, batch: Batch, on: Layout) -> Array:
        """Each target's cross-entropy, (B, T), and 0 for IGNORE.

        Each device takes its positions in chunks, and works a chunk's logits out again in the backward pass.
        """
        (B, T), S, V = batch.inputs.shape, on.size("sequence"), self.head.shape[1]
        logits_here = B * T * V // on.size(*AXES)
        chunks = next((n for n in divisors(T // S) if logits_here <= n * on.logits_at_once), T // S)

        def chunked(x: Array) -> Array:  # (B, T, ...) -> (chunks, B, S, C, ...)
            return jnp.moveaxis(x.reshape(B, S, chunks, -1, *x.shape[2:]), 2, 0)

        def cross_entropy(chunk: tuple[Array, Array]) -> Array:
            x, targets = on.split(chunk[0], ROWS, "sequence", None, None), chunk[1]
            logits = on.split(self.logits(x, on), ROWS, "sequence", None, "tensor")  # (B, S, C, V)
            right = jnp.where(jnp.arange(V) == targets[..., None], logits, 0).sum(-1)  # no gather along a split axis
            return jnp.where(targets == IGNORE, 0, jax.nn.logsumexp(logits, -1) - right)

        x = on.split(chunked(self.features(batch.inputs, batch.segments, on)), None, ROWS, "sequence", None, "tensor")
        body = jax.checkpoint(cross_entropy, prevent_cse=False) if chunks > 1 else cross_entropy
        return jnp.moveaxis(jax.lax.map(body, (x, chunked(batch.targets))), 0, 2).reshape(B, T)


def padded_vocabulary(c: Config) -> int:
    return round_up(c.vocab_size or 0, 128)


def build_model(config: Config) -> Llama:
    """With the weights that --seed gives, on any mesh. `Program.create` runs this under `jit`, already sharded."""
    c = resolve(config)
    key = jax.random.fold_in(jax.random.key(np.uint32(c.seed % 2**32)), np.uint32(c.seed >> 32))
    return Llama(c, nnx.Rngs(key))


def count_parameters(config: Config) -> int:
    return sum(x.size for x in jax.tree.leaves(nnx.eval_shape(lambda: build_model(config))))


def flops_per_token(c: Config) -> int:
    """Forward and backward, with causal attention and no rematerialisation. The embedding is looked up."""
    d, layers = c.hidden_size, c.num_hidden_layers + c.num_reasoning_layers
    return 6 * (count_parameters(c) - padded_vocabulary(c) * d) + 6 * layers * d * c.max_seq_length


# ---- Optimizer ----


def build_optimizer(c: Config) -> optax.GradientTransformation:
    """The direction of a step. The step multiplies it by the rate, so the schedule has no state."""

    def decays(params: Any) -> Any:  # by name, as stacked gains are matrices too
        return jax.tree.map_with_path(lambda path, _: path[-1].key != "gain", params)

    adam = optax.scale_by_adam(c.adam_beta1, c.adam_beta2, c.adam_epsilon)
    return optax.chain(
        optax.clip_by_global_norm(c.max_grad_norm or math.inf),
        adam if c.optimizer == "adamw" else optax.scale_by_lion(c.adam_beta1, c.adam_beta2),
        optax.add_decayed_weights(c.weight_decay, decays),
    )


def learning_rate(c: Config, done: int) -> float:
    """Of the step after `done` steps."""
    if done < c.warmup_steps:
        return c.learning_rate * done / c.warmup_steps
    return c.learning_rate * schedules.cosine(done, c.steps, c.warmup_steps, floor=0.1)


# ---- The compiled step ----


@dataclass(frozen=True)
class Plan:
    """The sizes of the mesh's axes, and how the global batch is cut."""

    data: int
    fsdp: int
    sequence: int
    tensor: int
    rows: int  # sequences a micro-step, over all devices
    micro_steps: int
    splash: bool

    @property
    def mesh_shape(self) -> tuple[int, int, int, int]:
        return self.data, self.fsdp, self.sequence, self.tensor

    def __str__(self) -> str:
        mesh = " x ".join(f"{axis} {size}" for axis, size in zip(AXES, self.mesh_shape, strict=True))
        attention = "splash" if self.splash else "dense"
        return f"{mesh}, {self.micro_steps} micro-step(s) of {self.rows} sequence(s), {attention} attention"


class Program:
    """The functions that run on the mesh. Their state is a tree: {"params": weights, "optimizer": moments}."""

    def __init__(self, config: Config, plan: Plan, chips: Chips) -> None:
        self.config, self.plan, self.chips, self.optimizer = config, plan, chips, build_optimizer(config)
        mesh = Mesh(
            mesh_utils.create_device_mesh(plan.mesh_shape, chips.devices(), allow_split_physical_axes=True), AXES
        )
        H, T = config.num_attention_heads, config.max_seq_length
        one_cpu = mesh.size == 1 and not chips.tpu
        attention = splash_attention(mesh, H, T) if plan.splash else cpu_attention if one_cpu else dense_attention
        self.layout = Layout(mesh, chips.dtype, attention, config.use_gradient_checkpointing, one_cpu)
        self.matmul_precision = "highest" if chips.precision == "fp32" else None  # a TPU would round fp32 to bf16
        self.options = hasty_options() if config.compile is False and not chips.tpu else None
        self.everywhere, self.by_row = NamedSharding(mesh, P()), NamedSharding(mesh, P(ROWS, "sequence"))

        def sharding(weight: nnx.Variable) -> NamedSharding:
            split = weight.get_metadata().get("split", ())
            return NamedSharding(mesh, P(*[None] * (weight.ndim - len(split)), *split))  # the layer axis stays whole

        self.graph, self.variables = nnx.split(nnx.eval_shape(lambda: build_model(config)))
        if fixed := [path for path, x in nnx.to_flat_state(self.variables) if not isinstance(x, nnx.Param)]:
            raise UserError(
                f"{fixed[0][-1]} is no nnx.Param, but would be trained; compute a constant where it is used"
            )
        weights = nnx.to_pure_dict(self.variables, sharding)
        shapes = jax.eval_shape(self.create)
        moments = optax.tree_map_params(
            self.optimizer, lambda _, s: s, shapes["optimizer"], weights, transform_non_params=lambda _: self.everywhere
        )
        self.shardings = {"params": weights, "optimizer": moments}
        self.state_like = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, self.shardings)
        by_micro_step = NamedSharding(mesh, P(None, ROWS, "sequence"))
        self.ids_like = jax.ShapeDtypeStruct((plan.micro_steps, plan.rows, T), jnp.int32, sharding=by_micro_step)

    def create(self) -> dict[str, Any]:
        params = nnx.to_pure_dict(nnx.state(build_model(self.config)))
        return {"params": params, "optimizer": self.optimizer.init(params)}

    def losses(self, params: Any, batch: Batch) -> Array:
        return nnx.merge(self.graph, params).losses(batch, self.layout)

    def gradient(self, params: Any, batch: Batch) -> tuple[Array, Any]:
        """The mean loss over all targets of an (A, B, T) batch, and its gradient, summed in fp32 over micro-steps."""
        count = jnp.sum(batch.targets != IGNORE)

        def add_micro_step(sums: Any, micro: Batch) -> tuple[Any, None]:
            loss, grads = jax.value_and_grad(lambda p: self.losses(p, micro).sum() / count)(params)
            grads = jax.lax.with_sharding_constraint(grads, self.shardings["params"])
            return jax.tree.map(jnp.add, sums, (loss, grads)), None

        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        return jax.lax.scan(add_micro_step, zeros, batch)[0]

    def step(self, state: Any, batch: Batch, lr: Array) -> tuple[Any, dict[str, Array]]:
        loss, grads = self.gradient(state["params"], batch)
        directions, moments = self.optimizer.update(grads, state["optimizer"], state["params"])
        params = jax.tree.map(lambda weight, direction: weight - lr * direction, state["params"], directions)
        measures = {"loss": loss, "grad_norm": optax.tree.norm(grads), "weight_norm": optax.tree.norm(params)}
        return {"params": params, "optimizer": moments}, measures

    # Compiled ahead of time: a call with another shape or sharding is an error, never a second compilation.

    def compile_step(self) -> Future[Any]:
        step = jax.jit(self.step, donate_argnums=0, out_shardings=(self.shardings, self.everywhere))
        lr = jax.ShapeDtypeStruct((), jnp.float32, sharding=self.everywhere)
        with jax.default_matmul_precision(self.matmul_precision):
            return compiling(step.lower(self.state_like, Batch(*[self.ids_like] * 3), lr), self.options)

    def compile_losses(self) -> Future[Any]:
        ids = jax.ShapeDtypeStruct(self.ids_like.shape[1:], jnp.int32, sharding=self.by_row)
        losses = jax.jit(self.losses, out_shardings=self.everywhere)
        with jax.default_matmul_precision(self.matmul_precision):
            return compiling(losses.lower(self.state_like["params"], Batch(*[ids] * 3)), self.options)

    def compile_create(self) -> Future[Any]:
        """It runs once, and on a CPU optimising its random generators would take longer than all else."""
        options = None if self.chips.tpu else hasty_options()
        return compiling(jax.jit(self.create, out_shardings=self.shardings).lower(), options)


# ---- Choosing the mesh and the micro-batch ----


def meshes(c: Config, devices: int) -> list[tuple[int, int, int, int]]:
    """Every (data, fsdp, sequence, tensor) that the typed flags allow, the usual one first."""
    K, long = c.num_key_value_heads, c.max_seq_length > 8192
    data, sequence, tensor = c.data_parallel_size, c.sequence_parallel_size, c.tensor_parallel_size
    if devices % (fixed := (data or 1) * (sequence or 1) * (tensor or 1)):
        raise UserError(
            f"--data_parallel_size x --sequence_parallel_size x --tensor_parallel_size is {fixed}, which does not "
            f"divide the {devices} device(s); lower them"
        )
    tensor = tensor or {"data": 1, "tensor": math.gcd(8, K, devices // fixed), None: None}[c.parallelism_type]
    usual_tensor = tensor or (math.gcd(4, K, devices // fixed) if long else 1)
    usual_sequence = sequence or (math.gcd(4, devices // (data or 1) // usual_tensor) if long else 1)
    choices = ([size] if size else divisors(devices) for size in (data, sequence, tensor))
    found = [(r, devices // (r * s * t), s, t) for r, s, t in itertools.product(*choices) if devices % (r * s * t) == 0]
    # Causal work is uneven along the sequence axis, so that one grows last.
    return sorted(found, key=lambda m: (m[0], m[2:] != (usual_sequence, usual_tensor), m[2], m[3]))


def batch_cuts(c: Config, devices: int, shards: int) -> list[tuple[int, int]]:
    """The (rows, micro-steps) that the typed flags allow on so many batch shards, the fewest micro-steps first."""
    G, A, fixed = c.global_batch_size, c.gradient_accumulation_steps, c.typed("global_batch_size")
    unit, way_out = f"the {shards} batch shard(s) (data x fsdp)", "change it or the mesh"
    most = None if c.batch_size is None else round(c.batch_size * devices)
    if c.batch_size and most is not None:
        if not most or abs(most - c.batch_size * devices) > 1e-3 or most % shards:
            raise UserError(
                f"--batch_size {c.batch_size:g} on {devices} device(s) is {c.batch_size * devices:g} sequences, no "
                f"multiple of {unit}; try {round_up(max(most, 1), shards) / devices:g}"
            )
        if A and fixed and most * A != G:
            raise UserError(
                f"--global_batch_size {G} is not --batch_size x devices x --gradient_accumulation_steps "
                f"({c.batch_size:g} x {devices} x {A}); leave one of them out"
            )
        if A or not fixed:
            return [(most, A or -(-G // most))]
    if fixed and G % (shards * (A or 1)):
        unit += f" x {A} micro-steps" if A else ""
        way_out = f"try {round_up(G, shards * (A or 1))}"
        raise UserError(f"--global_batch_size {G} is not a multiple of {unit}; {way_out}")
    G = round_up(G, shards * (A or 1))
    return [(G // a, a) for a in ([A] if A else divisors(G // shards)) if G // a <= (most or G)]


def plans(c: Config, chips: Chips) -> list[Plan]:
    """Every way to lay the step out, best first. If there is none, the error is that of the usual mesh."""
    T, found, errors = c.max_seq_length, [], []
    splash = c.use_flash_attention if c.use_flash_attention is not None else chips.tpu and T % 128 == 0
    across_tensor = {
        "--num_key_value_heads": c.num_key_value_heads,
        "--intermediate_size": c.intermediate_size,
        "--reasoning_intermediate_size": c.reasoning_intermediate_size if c.num_reasoning_layers else 0,
        "the padded vocabulary": padded_vocabulary(c),
    }
    for data, fsdp, sequence, tensor in meshes(c, chips.count):
        rules = [(name, size, tensor, "the tensor axis") for name, size in across_tensor.items()]
        rules += [("--hidden_size", c.hidden_size, fsdp * sequence, "the fsdp x sequence axes")]
        rules += [
            (
                "--max_seq_length",
                T,
                sequence * (128 if splash else 1),
                "the sequence axis" + " x splash attention's 128" * splash,
            )
        ]
        try:
            for name, size, unit, what in rules:
                if size % unit:
                    raise UserError(f"{name} {size} is not a multiple of {unit} ({what}); change it or the mesh")
            found += [
                Plan(data, fsdp, sequence, tensor, *cut, splash) for cut in batch_cuts(c, chips.count, data * fsdp)
            ]
        except UserError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def estimate_bytes(c: Config, parameters: int, plan: Plan, chips: Chips) -> tuple[float, float]:
    """On each device: what no compiler can go below, and a guess at the peak."""
    d, T, w = c.hidden_size, c.max_seq_length, jnp.dtype(chips.dtype).itemsize
    layers = c.num_hidden_layers + c.num_reasoning_layers
    F = max(c.intermediate_size, c.reasoning_intermediate_size if c.num_reasoning_layers else 0)
    weights = 4 * parameters / (plan.fsdp * plan.sequence * plan.tensor)
    state = weights * (3 if c.optimizer == "adamw" else 2)
    gradients = weights * (2 if plan.micro_steps > 1 else 1)
    share = plan.rows * T / chips.count  # of each activation's positions, counting the tensor axis's part of its width
    inputs = layers * share * d * w
    block = share * w * (6 * F + 8 * d + 4 * d * plan.tensor) + (
        0 if plan.splash else 12 * share * T * c.num_attention_heads
    )
    gathered = 4 * 3 * d * F / plan.tensor
    logits = 12 * min(share * padded_vocabulary(c), Layout.logits_at_once)
    working = block * (1 if c.use_gradient_checkpointing else layers) + gathered + logits
    return state + inputs, state + gradients + inputs + working


def estimates(c: Config, chips: Chips) -> dict[Plan, tuple[float, float]]:
    parameters = count_parameters(c)
    return {plan: estimate_bytes(c, parameters, plan, chips) for plan in plans(c, chips)}


class TooLarge(UserError):
    pass


def first_within(sizes: dict[Plan, tuple[float, float]], limit: float) -> Plan | None:
    return next((plan for plan, (_, guess) in sizes.items() if guess <= 0.92 * limit), None)  # guesses run a bit low


def fit(c: Config, chips: Chips, compiled: bool = True) -> tuple[Program, Any]:
    """The best plan that fits, with its compiled step. Estimates rank the plans, and the compiler has the last word."""
    sizes, limit = estimates(c, chips), chips.memory_bytes
    plan: Plan | None = first_within(sizes, limit) or min(sizes, key=lambda plan: sizes[plan][1])
    while plan:
        floor, guess = sizes[plan]
        if floor > limit or (guess > limit and not chips.tpu):
            need = f"at least {floor / GIB:,.2f}" if floor > limit else f"about {guess / GIB:,.2f}"
            break
        say(f"mesh: {plan}; about {guess / GIB:,.2f} GiB per device by estimate" + "; compiling" * compiled)
        program = Program(c, plan, chips)
        try:
            step = program.compile_step().result() if compiled else None
        except jax.errors.JaxRuntimeError as error:
            if not (taken := refused_bytes(error)):
                raise
            need, plan = f"{taken / GIB:,.2f}", first_within(sizes, min(guess, limit * guess / taken))
            say(f"memory: {need} GiB per device, of {limit / GIB:,.2f}: it does not fit")
            continue
        if step and chips.tpu:
            peak, text = step.memory_analysis().peak_memory_in_bytes, step.as_text()
            say(f"kernels: {', '.join(sorted(set(re.findall('splash_mha_(?:fwd|dq|dkv)', text)))) or 'none'}")
            say(f"memory: {peak / GIB:,.2f} GiB per device, of {limit / GIB:,.2f}: it fits")
        return program, step
    raise TooLarge(f"the step does not fit {chips}: it takes {need} GiB per device, of {limit / GIB:,.2f}")


def ways_to_fit(c: Config, chips: Chips) -> str:
    """Another layout or else a larger slice, and the largest preset. With --topology the compiler checks the first."""

    def attempt(config: Config, on: Chips, compiled: bool = False) -> Plan | None:
        try:
            if (plan := first_within(estimates(resolve(config), on), on.memory_bytes)) and compiled:
                say(f"trying {on}")
                return fit(config, on)[0].plan
        except UserError:
            return None
        return plan

    typed, ways = [name for name in LAYOUT_FLAGS.split() if c.typed(name)], []
    free = replace(c, **{name: getattr(Config, name) for name in typed})
    without = f" without {', '.join(f'--{name}' for name in typed)}" if typed else ""
    for on in [chips] * bool(typed) + chips.larger():
        if plan := attempt(free, on, compiled=bool(c.topology)):
            where, proof = "here" if on is chips else f"a {on.topology}", "as compiled" if c.topology else "by estimate"
            ways.append(f"it fits {where}{without}, {proof} ({plan})")
            break
    smaller: list[Any] = list(SIZES)[: list(SIZES).index(str(c.preset))]
    if preset := next((name for name in reversed(smaller) if attempt(replace(c, preset=name), chips)), None):
        ways.append(f"the largest preset that fits here is {preset}, by estimate")
    ways = ways or ["lower --max_seq_length or the model's size"]
    return "; ".join(ways + ["--dry_run --topology v4-32 checks a TPU slice"] * (not chips.tpu))


# ---- Evaluation ----


def evaluate(losses: Callable[[Batch], Array], data: Corpus, markers: Markers, program: Program) -> dict[str, float]:
    """The mean loss over every validation target, and bits per byte over the targets that are text."""
    sums, rows = np.zeros(4), program.plan.rows
    for inputs, targets in validation_batches(data.val, program.config.max_seq_length, rows, World()):
        filler = (0, rows - len(inputs)), (0, 0)
        inputs, targets = np.pad(inputs, filler), np.pad(targets, filler, constant_values=IGNORE)
        sums += data.score(inputs, targets, np.asarray(losses(markers.batch(inputs, targets, program.by_row))))
    return data.validation_row(sums)


# ---- Training ----


def load_data(config: Config, workers: int) -> tuple[Corpus, stream.Text | None]:
    """Read the data, and settle what depends on it: the vocabulary, and the built-in corpus's batch."""
    default = "bytes" if config.preset in BYTE_PRESETS else "gpt2"
    config.fill(vocab_size=None)
    streamed = stream.load(config, default, config.use_streaming, workers)
    data, text = streamed or (corpus.load(config, default, workers=workers), None)
    config.choose(vocab_size=data.vocab_size)
    config.fill(tokenizer=data.tokenizer and data.tokenizer.name, use_streaming=bool(text))
    if not text:
        config.idle(
            "streaming_buffer_size" + " use_streaming" * bool(config.use_streaming), "on data that is not streamed"
        )
    if "text" not in data.kinds:
        config.idle("preprocessing_num_workers", "on data that is already tokens")
    if data.is_builtin:
        config.choose(global_batch_size=data.shrunk(config.global_batch_size, config.max_seq_length))
    return data, text


def document_markers(config: Config, data: Corpus) -> Markers:
    if config.mask_documents and data.tokenizer and data.tokenizer.separator is not None:
        return Markers(data.tokenizer.before, data.tokenizer.after)
    if config.mask_documents:
        warn("--mask_documents has no effect, as no token is known to part these documents; --tokenizer names one")
    return Markers()


def check_splash(config: Config, pod: Pod) -> None:
    """Hold the kernel to its twin on one device, over three blocks and two documents. Turn it off if it fails."""
    H, T = config.num_attention_heads // config.num_key_value_heads, 3 * math.gcd(512, config.max_seq_length)
    h, segments = config.hidden_size // config.num_attention_heads, (np.arange(T) > T // 4).astype(np.int32)[None]
    kernel = splash_attention(Mesh(np.reshape(jax.local_devices()[:1], (1, 1, 1, 1)), AXES), H, T)
    fast, plain = (lambda q, k, v, f=f: f(q / math.sqrt(h), k, v, segments) for f in (kernel, dense_attention))
    if not pod.fast_path_agrees("splash attention", fast, plain, [(1, H, T, h), (1, 1, T, h), (1, 1, T, h)]):
        config.use_flash_attention = False


def check_twins() -> None:
    """Refuse an edit that has reached only one of a kernel's forms, or only its forward pass."""
    segments = np.array([[0] * 5 + [1] * 75], np.int32)
    attention = (lambda *qkv, form=form: form(*qkv, segments) for form in (cpu_attention, dense_attention))
    trials: dict[str, Any] = {
        "`cpu_attention` and `dense_attention`": (*attention, [(1, 2, 80, 4), (1, 1, 80, 4), (1, 1, 80, 4)]),
        "`cpu_norm_backward` and `rms_norm`": (cpu_norm, lambda x, gain: rms_norm(x, gain)[0], [(3, 8), (8,)]),
        "`cpu_swiglu` and `swiglu`": (cpu_swiglu, swiglu, [(8,), (8,)]),
    }
    for names, gap in zip(trials, gaps_between(list(trials.values()), np.float32, hasty_options()), strict=True):
        if not gap <= 1e-4:
            raise UserError(
                f"{names} differ by {gap:.1e}, forward or backward. After an edit, change the other to match, or set "
                "`one_cpu` to false in `Program`, which takes the plain forms alone"
            )


def prepare_step(config: Config, pod: Pod) -> tuple[Program, Any]:
    """Lay the step out, and for a TPU compile it, before anything is allocated. The config takes on what was chosen."""
    chips = pod.chips
    say(f"model: {count_parameters(config):,} parameters, {flops_per_token(config):,} FLOPs a token")
    if plans(config, chips)[0].splash and not config.topology:
        check_splash(config, pod)
    try:
        program, step = fit(config, chips, compiled=chips.tpu)
    except TooLarge as error:
        raise UserError(f"{error}; {ways_to_fit(config, chips)}") from None
    plan = program.plan
    if plan.tensor == 1 and config.parallelism_type == "tensor":
        config.idle("parallelism_type", "with a tensor axis of 1")
    config.choose(global_batch_size=plan.rows * plan.micro_steps, use_flash_attention=plan.splash)
    config.choose(batch_size=plan.rows / chips.count, gradient_accumulation_steps=plan.micro_steps)
    config.choose(data_parallel_size=plan.data, sequence_parallel_size=plan.sequence, tensor_parallel_size=plan.tensor)
    return program, step


def main(config: Config) -> Path | None:
    """Train, and return the run folder."""
    begin_log()
    c = resolve(config)
    if not c.typed("preset"):
        say(f"preset: {c.preset}, for {'a CPU' if c.preset == 'cpu' else 'a TPU'} (--preset changes it)")
    warn_of_idle_flags(c)
    if bucket_url(c.out_dir) and c.remote:
        raise UserError("--out_dir is in a store already, and --remote mirrors a folder on a disk; keep one")
    joining = dict(coordinator=c.coordinator_address, processes=c.num_processes, process=c.process_id)
    with Pod(c, **joining, topology=c.topology, log_memory=c.log_memory_usage) as pod:  # type: ignore[arg-type]
        if c.topology and not c.data:  # a question about memory alone
            if c.tokenizer:
                c.choose(vocab_size=tokenizers.load(c.tokenizer).vocab_size)
            say(f"data: no --data, so none is checked; compiling for {c.vocab_size:,} ids (--vocab_size changes it)")
            prepare_step(c, pod)
            show_flags(c)
            return None
        workers = min(c.preprocessing_num_workers, os.cpu_count() or 1)
        if (other := c.resume_from_checkpoint) and (c.dry_run or not c.out_dir):  # else --out_dir may not need it
            pod.together(lambda: named_by(other))
        data, text = pod.together(lambda: load_data(c, workers))
        pod.check_same(
            {f"--{name}": value for name, value in c.values().items() if name not in PER_HOST} | data.identity
        )
        markers = document_markers(c, data)

        def open_source(rows: int) -> Source:
            if text:
                return stream.Lanes(text, c.max_seq_length, rows, c.seed, c.streaming_buffer_size, workers)
            return Windows(data.train, c.max_seq_length, rows, c.seed, World())

        pod.together(lambda: open_source(c.global_batch_size))  # bad data is refused before the slow compilation
        program, step = prepare_step(c, pod)
        source = pod.together(lambda: open_source(c.global_batch_size))
        if data.is_builtin:
            c.choose(steps=min(c.steps, data.few_passes(c.global_batch_size * c.max_seq_length)))
            c.fill(warmup_steps=min(Config.warmup_steps, c.steps // 10))
        show_flags(c)
        say(source.describe(c.steps))
        if c.dry_run:
            return None
        fixed = [*SHAPE, "vocab_size", "rope_scaling_factor", "max_seq_length", "global_batch_size", "seed"]
        fixed += ["optimizer"] + ["streaming_buffer_size"] * bool(text)
        identity = {f"--{name}": getattr(c, name) for name in fixed} | {"--use_streaming": bool(text)} | data.identity
        run = PodRun(c, pod, __file__, identity, saving_optional=not (c.out_dir or c.data or other))
        with run:
            if data.tokenizer:
                pod.first(partial(data.tokenizer.save, run.dir / "tokenizer"))
            feed = Feed(source, markers, program.ids_like, pod)
            state = JaxState(program.state_like, feed, identity, pod, program.options)
            run.load(state, other)
            train(c, run, program, step, state, data)
        return run.dir


def train(c: Config, run: PodRun, program: Program, train_step: Any, state: JaxState, data: Corpus) -> None:
    say("compiling")
    create = None if state.arrays else program.compile_create()  # XLA compiles each while Python traces the next
    new_step = None if train_step else program.compile_step()
    new_losses = program.compile_losses()
    if program.layout.one_cpu:
        check_twins()
    train_step = new_step.result() if new_step else train_step
    create_state, losses = create and create.result(), new_losses.result()
    run.world.highest(0)  # a barrier: on CPUs, the first collective waits only 30 s for a slower host
    if create_state:
        state.arrays = create_state()
    feed, run.flops_per_token = state.feed, flops_per_token(c)

    def validate() -> None:
        if run.validation_due():
            run.log_validation(**evaluate(partial(losses, state.arrays["params"]), data, feed.markers, program))

    validate()
    for step, batch in run.batches(state, c.save_minutes):
        lr = learning_rate(c, step - 1)
        with run.traced(c.profile_steps), run.clock():
            state.arrays, measures = jax.block_until_ready(train_step(state.arrays, batch, np.float32(lr)))
            measures = {name: float(value) for name, value in jax.device_get(measures).items()}
        if not all(map(math.isfinite, measures.values())):
            found = ", ".join(f"{name} {value:.4g}" for name, value in measures.items())
            raise Diverged(f"step {step} has {found}, and is not kept; lower the learning rate")
        run.log(
            c.global_batch_size * c.max_seq_length, **measures, lr=lr, epoch=feed.source.passes(step, feed.positions)
        )
        validate()


if __name__ == "__main__":
    launch(lambda: main(typed_config))
