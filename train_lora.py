"""Fine-tune a Llama-family model (Llama 2 and 3, Mistral, Qwen2, SmolLM2) with LoRA, up to MLPerf's Llama 2 70B task.

    python train_lora.py --data my_examples.jsonl
    torchrun --nproc_per_node=8 train_lora.py --preset mlperf --data scrolls_gov_report_8k/ --mllog result_0.txt

On Dolly's instructions, `--preset cpu` takes SmolLM2-135M's validation loss from 2.24 to 2.08 in one to four minutes on
two cores. The run folder's export/ is a PEFT adapter. docs/lora.md is the manual.

LoRA: arXiv 2106.09685. Llama: arXiv 2302.13971. The benchmark: llama2_70b_lora of MLPerf Training.

Shapes: T tokens of a pack (examples end to end), N targets, d width, H heads, G key/value heads, D head width,
r adapter rank, V vocabulary.
"""

import gc
import inspect
import logging
import math
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from common import flags
from common.console import UserError, begin_log, launch, say, warn

# ---- Config and presets ----

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(kw_only=True)
class Config(flags.RunFlags):
    # -- Run
    preset: Literal["smoke", "cpu", "gpu", "mlperf"] | None = None
    """A set of defaults, which replace those shown here; typed flags win. Default: gpu on CUDA, else cpu."""
    steps: int = None  # type: ignore[assignment]
    """Optimizer steps: the length of the run, and so of the schedule. Default: the preset's, else one epoch."""
    epochs: float | None = None
    """The length of the run in passes over the data, in place of --steps."""
    batch_size: int = 16
    """Examples a step, over all ranks."""
    target_loss: float = 0.0
    """Stop once the validation loss is at most this; 0 for never."""
    samples: int = 2
    """Validation prompts to answer before and after training."""
    sample_tokens: int = 48
    """The longest such answer."""
    merge: bool = False
    """Also write export/merged/, a whole model with the adapter folded in."""
    # -- Data
    data: tuple[str, ...] = ()
    """Files, folders, globs or URLs of JSON, CSV or parquet records: alpaca, prompt/completion, messages, ShareGPT, or
    input_ids/labels. Default: signatures and summaries from Python's standard library."""
    val_data: tuple[str, ...] = ()
    """The same for validation. Default: the source's own split, else the examples in the last 10% of the tokens."""
    val_tokens: int = 10_485_760
    """Validate on at most this many tokens, prompts included."""
    seq_len: int = 2048
    """An example's tokens past this many are cut off."""
    train_on_prompt: bool = False
    """Train on the prompts' tokens too. Validation still scores the answers alone."""
    chat_template: str | None = None
    """A Jinja file, or plain for `### User:` and `### Assistant:`. Default: the tokenizer's, else plain."""
    tokenizer: str | None = None
    """A Hugging Face tokenizer's folder or name, a SentencePiece model, gpt2 or bytes. Default: the model's."""
    encoding: str | None = None
    """Of text files without a byte-order mark, such as cp1251. Default: UTF-8."""
    # -- Model
    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A Hugging Face name or folder, with safetensors weights. tiny-random is made on the spot."""
    lora_rank: int = 16
    """The adapters' inner width, r."""
    lora_alpha: float = 32.0
    """An adapter's output is multiplied by alpha / r."""
    lora_dropout: float = 0.0
    """The share of an adapter's inputs that is zeroed in training."""
    lora_targets: tuple[str, ...] = PROJECTIONS
    """The projections that get an adapter. qkv_proj is one adapter over q, k and v together."""
    # -- Optimizer
    lr: float = 2e-4
    """AdamW's peak rate, from which half a cosine leads to 0."""
    warmup_ratio: float = 0.03
    """The share of the steps over which the rate rises from 0."""
    weight_decay: float = 1e-4
    """Of the adapters."""
    grad_clip: float = 0.3
    """The gradient's largest global norm; 0 for no clipping."""
    # -- Logs and checkpoints
    val_every: int = 100
    val_from: int = 0
    """Skip the validations before this step."""
    save_every: int = 100
    # -- Hardware
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the frozen weights and the matmuls; adapters stay fp32. auto: bf16 with bf16 units, fp16 with loss scaling on
    older GPUs, else fp32."""
    micro_tokens: int = 4096
    """At most this many tokens at a time on each rank; a longer example goes alone. It does not change the result.
    On CUDA the default is 8,192 or 16,384, if so many fit."""
    pack: bool = True
    """Lay examples end to end, up to --micro_tokens. Off, they go one at a time. It does not change the result."""
    activation_checkpointing: bool | None = None
    """Recompute each block in the backward pass: less memory, half as much work again. auto: if memory is short."""
    fsdp: bool | None = None
    """Shard the model over the ranks. auto: if its weights take over a third of a device's memory."""
    # -- MLPerf
    mllog: str | None = None
    """Write MLPerf's log to this file. It needs the package mlperf-logging."""
    submission_org: str = "unknown"
    """For the log."""
    submission_platform: str | None = None
    """For the log. Default: the number and name of the devices."""
    submission_division: Literal["closed", "open"] = "closed"
    """For the log."""
    submission_status: str | None = None
    """For the log: onprem, cloud, preview or research. Default: not logged."""

    def settle(self, **values: Any) -> None:
        """`fill`, also where `auto` was typed."""
        self.fill(**values)
        self.__dict__.update(values)


TINY, LLAMA2_70B = "tiny-random", "meta-llama/Llama-2-70b-hf"
MLPERF_RULES: dict[str, Any] = dict(  # what the closed division fixes
    lora_rank=16, lora_alpha=32, lora_dropout=0.1, lora_targets=("qkv_proj", "o_proj"), weight_decay=1e-4,
    grad_clip=0.3, seq_len=8192, target_loss=0.925,
)  # fmt: skip
MLPERF_ROWS = 3901, 173  # for training and validation
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": dict(model=TINY, lr=1e-2, batch_size=4, seq_len=256, steps=20, log_every=1, val_tokens=4096, samples=1)
    | dict(sample_tokens=16),
    "cpu": dict(lr=5.5e-4, warmup_ratio=0.0, batch_size=4, seq_len=512, steps=30, micro_tokens=1024, val_tokens=32768)
    | dict(log_every=1, save_every=10),
    "gpu": {},
    "mlperf": MLPERF_RULES | dict(model=LLAMA2_70B, lr=5.5e-4, warmup_ratio=0.0, batch_size=8, steps=800, samples=0)
    | dict(micro_tokens=8192, precision="bf16", fsdp=True, activation_checkpointing=True),
}  # fmt: skip
SHAPES: dict[str, dict[str, Any]] = {  # Llama 2 is gated, and a dry run should need no account
    LLAMA2_70B: dict(
        model_type="llama", vocab_size=32000, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80,
        num_attention_heads=64, num_key_value_heads=8, rms_norm_eps=1e-5, max_position_embeddings=4096,
    ),
    TINY: dict(
        model_type="llama", vocab_size=258, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=8192, bos_token_id=0, eos_token_id=1,
    ),
}  # fmt: skip

if __name__ == "__main__":
    typed_config = flags.parse(Config, __doc__)  # answers --help and a mistyped flag before the slow imports
    gc.disable()  # until `launch`

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common import folder as run_folder
from common import pretrained, schedules, twins
from common.batches import IGNORE, order
from common.devices import Machine, pick_device, prefer_fp32_on_cpu, put
from common.files import cache_dir, digest, lock, read_json, replacing, sync, write_json, writing
from common.guard import Guard, clip, total_norm
from common.pretrained import Pretrained
from common.run import Run, show_flags
from common.state import TorchState
from data import examples
from data.chat import Chat, byte_tokenizer, load_tokenizer, shared_vocabulary
from data.examples import Examples
from data.files import File
from data.layouts import Ids


def resolve(config: Config) -> Config:
    """A copy with the untyped flags settled, but for those that depend on the data or the machine."""
    c = replace(config)
    if c.preset is None:
        c.settle(preset="gpu" if pick_device(c.device).type == "cuda" else "cpu")
    if c.preset not in PRESETS:
        raise UserError(f"--preset {c.preset} is unknown; use one of {', '.join(PRESETS)}")
    c.fill(**PRESETS[c.preset] | (dict(steps=None) if c.epochs else {}))
    if (c.preset, c.model) == ("smoke", TINY):
        prefer_fp32_on_cpu(c)
    c.require("batch_size micro_tokens lora_rank val_tokens sample_tokens", lambda n: n >= 1, "1 or more")
    c.require("lr weight_decay grad_clip target_loss samples val_from", lambda x: x >= 0, "0 or more")
    c.require("epochs lora_alpha", lambda x: x > 0, "above 0")
    c.require("seq_len", lambda n: n >= 2, "2 or more")
    c.require("lora_dropout warmup_ratio", lambda x: 0 <= x < 1, "at least 0 and below 1")
    c.require("submission_org submission_platform mllog", bool, "a name")
    typed_targets = [c.lora_targets] if isinstance(c.lora_targets, str) else c.lora_targets
    targets = set(" ".join(typed_targets).replace(",", " ").replace("all-linear", " ".join(PROJECTIONS)).split())
    known = ("qkv_proj", *PROJECTIONS)
    if not targets or targets - set(known):
        raise UserError(f"--lora_targets takes {', '.join(known)}, not {' '.join(sorted(targets - set(known)))!r}")
    if "qkv_proj" in targets and targets & set(PROJECTIONS[:3]):
        raise UserError("--lora_targets has qkv_proj, which covers q_proj, k_proj and v_proj; name it or them")
    c.lora_targets = tuple(name for name in known if name in targets)
    if c.preset == "mlperf":
        c.fill(val_every=mlperf_cadence(c.batch_size)["val_every"])
        c.fill(**mlperf_cadence(c.batch_size, c.val_every))
    return c


def mlperf_cadence(batch_size: int, every: int | None = None) -> dict[str, int]:
    """The rules validate every 384 examples, but not at first, when the target is out of reach."""
    every = math.ceil(384 / batch_size) if every is None else every
    return dict(val_every=every, val_from=(batch_size // 8 + 3) * every)


def is_timed(config: Config) -> bool:
    """MLPerf's clock starts after the model is loaded, and covers all reading of records: no cache stands in for it."""
    return bool(config.mllog) and not config.dry_run


def check_flags(c: Config, data: "Data", machine: Machine) -> None:
    """Warn about what cannot act."""
    if not c.mllog:
        c.idle("submission_org submission_platform submission_division submission_status", "without --mllog")
    if not c.pack:
        c.idle("micro_tokens", "with --no_pack")
    if data.chat is None:
        c.idle("samples sample_tokens", "without a tokenizer")
    elif not c.samples:
        c.idle("sample_tokens", "with --samples 0")
    if not data.train.report["text"]:
        c.idle("train_on_prompt", "on records that bring their own labels")
    if not data.train.report["templated"] + data.val.report["templated"]:
        c.idle("chat_template", "on the training: no record has turns")
    if not c.val_every:
        c.idle("val_from", "with --val_every 0")
    if c.target_loss and not 0 < c.val_every < c.steps:
        c.idle("target_loss", "between the first step and the last, as no validation comes there; lower --val_every")
    if c.batch_size < machine.size:
        warn(f"--batch_size {c.batch_size} leaves some of the {machine.size} ranks with nothing to do")


# ---- Model: its shape, from a Hugging Face config.json ----


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    windows: tuple[int | None, ...]  # for each layer, the keys that a query sees, itself included; None is all
    biased: tuple[str, ...]  # the projections with a bias
    norm_eps: float
    tied: bool
    rope: dict[str, Any]
    context: int


def rope_frequencies(rope: dict[str, Any], D: int) -> Tensor:
    """In radians a position."""
    f = 1 / rope["rope_theta"] ** (torch.arange(0, D, 2, dtype=torch.float32, device="cpu") / D)
    kind = rope["rope_type"]
    if kind == "linear":
        return f / rope["factor"]
    if kind == "llama3":  # slow waves are stretched, fast ones are kept, and those between are blended
        turns = rope["original_max_position_embeddings"] * f / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return f * (kept + (1 - kept) / rope["factor"])
    if kind != "default":
        raise ValueError(f"its RoPE type is {kind}, and default, linear and llama3 are supported")
    return f


def read_shape(name: str, hf: dict[str, Any]) -> Shape:
    """Absent keys mean what they do in transformers."""
    family = hf.get("model_type")
    if family not in ("llama", "mistral", "qwen2"):
        raise UserError(f"--model {name} has the architecture {family!r}; name a llama, mistral or qwen2 model")
    if hf.get("quantization_config"):
        raise UserError(f"--model {name} is quantized; name its original, with 16- or 32-bit weights")
    try:
        sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
        V, d, mlp_width, H, layers = (hf[key] for key in sizes)
        G = hf.get("num_key_value_heads", {"mistral": 8, "qwen2": 32}.get(family)) or H
        D = hf.get("head_dim") or d // H
        if not all(isinstance(n, int) and n > 0 for n in (V, d, mlp_width, H, layers, G, D)) or H % G or D % 2:
            raise ValueError("its sizes do not fit together")
        rope = {"rope_theta": hf.get("rope_theta") or 1e4} | (hf.get("rope_scaling") or hf.get("rope_parameters") or {})
        rope["rope_type"] = rope.get("rope_type") or rope.pop("type", "default")
        rope_frequencies(rope, D)  # refuses a kind that it does not know
        for key, usual in (("hidden_act", "silu"), ("partial_rotary_factor", 1)):
            if (value := (hf | rope).get(key)) not in (None, usual):
                raise ValueError(f"its {key} is {value}, and only {usual} is supported")
        sliding = [family == "mistral"] * layers
        if family == "qwen2" and hf.get("use_sliding_window"):
            kinds = [kind == "sliding_attention" for kind in hf.get("layer_types") or ()]
            sliding = kinds or [i >= hf.get("max_window_layers", 28) for i in range(layers)]
        biased: tuple[str, ...] = PROJECTIONS[:3] if family == "qwen2" else ()
        if family == "llama":
            biased = PROJECTIONS[:4] * bool(hf.get("attention_bias")) + PROJECTIONS[4:] * bool(hf.get("mlp_bias"))
        return Shape(
            V, d, mlp_width, H, G, D, tuple(hf.get("sliding_window", 4096) if on else None for on in sliding), biased,
            float(hf.get("rms_norm_eps", 1e-6)), bool(hf.get("tie_word_embeddings")),
            rope, int(hf.get("max_position_embeddings", 2048)),
        )  # fmt: skip
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"--model {name} has a config.json that cannot be used: {fault}; name another") from error


# ---- Model: packs and attention ----


class Pack:
    """A micro-batch: examples end to end. Each has its own positions and attends only to itself.

    With `targets` the model returns their summed loss, and without them the logits; either way only at `places`.
    """

    def __init__(self, ids: Tensor, lengths: list[int], places: Tensor, targets: Tensor | None = None) -> None:
        self.ids, self.lengths, self.places, self.targets = ids, lengths, places, targets  # (T,), list, (N,), (N,)
        self.positions = put(torch.cat([torch.arange(n) for n in lengths]), ids.device)  # (T,)
        self.bounds = put(torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32), ids.device)
        self.noise: Tensor | None = None  # (T,): 32 random bits a token, which decide its dropout masks
        self.cache: dict[nn.Module, tuple[Tensor, Tensor]] | None = None  # in sampling, each block's keys and values


def attend_apart(q: Tensor, k: Tensor, v: Tensor, pack: Pack, window: int | None) -> Tensor:
    """Causal attention, one example at a time: the plain twin. q is (T, H, D); k and v are (T, G, D)."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    key_lengths = pack.lengths if pack.cache is None else [len(k)]
    out = []
    for example in zip(q.split(pack.lengths), k.split(key_lengths), v.split(key_lengths), strict=True):
        queries, keys, mask = len(example[0]), len(example[1]), None
        if queries < keys or (window or keys) < keys:
            t = torch.arange(keys, device=q.device)
            back = t[-queries:, None] - t
            mask = (back >= 0) & (back < (window or keys))
        heads = [x.transpose(0, 1)[None] for x in example]  # (1, H, length, D)
        y = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], mask, is_causal=mask is None)
        out.append(y[0].transpose(0, 1))
    return torch.cat(out)


@cache
def grouping_option(kernel: Callable[..., Any]) -> dict[str, Any]:
    """torch 2.11 groups queries without being asked."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(kernel).parameters else {}


def attend_together(q: Tensor, k: Tensor, v: Tensor, pack: Pack, window: int | None) -> Tensor:
    """The same in one call of variable-length FlashAttention. It needs CUDA and 16 bits."""
    from torch.nn.attention.varlen import varlen_attn

    longest, reach = max(pack.lengths), (window - 1 if window else -1, 0)
    grouped = grouping_option(varlen_attn)
    out = varlen_attn(q, k, v, pack.bounds, pack.bounds, longest, longest, window_size=reach, **grouped)
    assert isinstance(out, Tensor)
    return out


QUERY_BLOCK, LONGEST_IN_BLOCKS = 128, 512  # tokens; on longer examples, torch's fused kernel is often as fast


def by_group(x: Tensor, G: int) -> Tensor:
    """(T, H, D) -> (G, T * H/G, D), in at least fp32: the heads that share their keys become rows of one matrix."""
    x = x.unflatten(1, (G, -1)).transpose(0, 1).contiguous()
    return x.flatten(1, 2).to(torch.promote_types(x.dtype, torch.float32))


def by_token(x: Tensor, like: Tensor) -> Tensor:
    return x.unflatten(1, (len(like), -1)).transpose(0, 1).flatten(1, 2).to(like.dtype)


def attention_blocks(q: Tensor, k: Tensor, pack: Pack, window: int | None) -> Iterator[tuple[slice, slice, Tensor]]:
    """For q and k by group: each block's rows of q, the keys that they can see, and their weights."""
    R, t, reach = q.size(1) // k.size(1), torch.arange(k.size(1)), window or k.size(1)
    for first, end in pairwise([0, *accumulate(pack.lengths)]):
        for low in range(first, end, QUERY_BLOCK):
            high = min(low + QUERY_BLOCK, end)
            rows, keys = slice(low * R, high * R), slice(max(first, low + 1 - reach), high)
            back = t[low:high, None, None] - t[keys]
            scores = q[:, rows] @ k[:, keys].mT
            scores.unflatten(1, (-1, R)).add_(torch.where((back >= 0) & (back < reach), 0, -math.inf))
            yield rows, keys, scores.softmax(-1)


class BlockAttention(torch.autograd.Function):
    """`attend_apart` as plain matmuls, for a CPU. The backward pass works the weights out again."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, pack: Pack, window: int | None) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.pack, ctx.window, ctx.scale = pack, window, q.size(-1) ** -0.5
        Q, K, V = (by_group(x, k.size(1)) for x in (q, k, v))
        out = [weights @ V[:, keys] for _, keys, weights in attention_blocks(Q, K * ctx.scale, pack, window)]
        return by_token(torch.cat(out, 1), q)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        Q, K, V, d_out = (by_group(x, k.size(1)) for x in (q, k, v, grad))
        K, dQ, dK, dV = K * ctx.scale, torch.empty_like(Q), torch.zeros_like(K), torch.zeros_like(V)
        for rows, keys, weights in attention_blocks(Q, K, ctx.pack, ctx.window):
            d_scores = torch._softmax_backward_data(d_out[:, rows] @ V[:, keys].mT, weights, -1, Q.dtype)
            dQ[:, rows] = d_scores @ K[:, keys]
            dK[:, keys] += d_scores.mT @ Q[:, rows]
            dV[:, keys] += weights.mT @ d_out[:, rows]
        return by_token(dQ, q), by_token(dK * ctx.scale, k), by_token(dV, v), None, None


def attend_on_cpu(q: Tensor, k: Tensor, v: Tensor, pack: Pack, window: int | None) -> Tensor:
    in_blocks = pack.cache is None and max(pack.lengths) <= LONGEST_IN_BLOCKS
    return (BlockAttention.apply if in_blocks else attend_apart)(q, k, v, pack, window)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: channel i turns with channel i + D/2. x is (T, H, D); cos and sin are (T, 1, D/2)."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


# ---- Model: LoRA and the Llama ----


def dropout_keeps(token_noise: Tensor, channel_noise: Tensor, p: float) -> Tensor:
    """A (T, channels) mask, hashed from 32 random bits a token and 32 a channel.

    It draws on no generator, so recomputation, a resume, another packing and another rank all find the same mask.
    """
    bits = (token_noise[:, None] ^ channel_noise).mul_(0x7FEB352D).bitwise_and_(0xFFFFFFFF)  # int64 never overflows
    return bits.bitwise_xor_(bits >> 15).mul_(0x2C1B3C6D).bitwise_and_(0xFFFFFFFF) >= int(p * 2**32)


class Projection(nn.Module):
    """y = W x + b + (alpha / r) B A dropout(x). W and b are frozen. Under qkv_proj, k and v use the A of q."""

    def __init__(self, name: str, n_in: int, n_out: int, shape: Shape, config: Config) -> None:
        super().__init__()
        r, fused = config.lora_rank, "qkv_proj" in config.lora_targets and name in PROJECTIONS[:3]
        has_A = name in config.lora_targets or (fused and name == "q_proj")
        self.scale, self.dropout = config.lora_alpha / r, config.lora_dropout
        self.weight = nn.Parameter(torch.empty(n_out, n_in), requires_grad=False)
        self.bias = nn.Parameter(torch.empty(n_out), requires_grad=False) if name in shape.biased else None
        self.lora_A = nn.Parameter(torch.empty(r, n_in)) if has_A else None
        self.lora_B = nn.Parameter(torch.empty(n_out, r)) if has_A or fused else None
        self.channel_noise = torch.empty(0)  # (n_in,), drawn along with A

    def narrow(self, x: Tensor, noise: Tensor | None) -> Tensor | None:
        """(alpha / r) A dropout(x), of shape (T, r)."""
        if self.lora_A is None:
            return None
        scale = self.scale
        if noise is not None:
            x, scale = x * dropout_keeps(noise, self.channel_noise, self.dropout), scale / (1 - self.dropout)
        return F.linear(x, self.lora_A.to(x.dtype)) * scale

    def forward(self, x: Tensor, noise: Tensor | None, shared: Tensor | None = None) -> Tensor:
        y = F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))
        low = self.narrow(x, noise) if shared is None else shared
        return y if low is None or self.lora_B is None else y.addmm_(low, self.lora_B.to(x.dtype).t())


class RMSNorm(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.eps, self.weight = shape.norm_eps, nn.Parameter(torch.empty(shape.width), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype) * self.weight.to(x.dtype)


class Block(nn.Module):
    """Its parts have Hugging Face's names. What comes before and after attention is compiled; attention is not."""

    def __init__(self, shape: Shape, config: Config, window: int | None) -> None:
        super().__init__()
        d, m, q, kv = shape.width, shape.mlp_width, shape.heads * shape.head_width, shape.kv_heads * shape.head_width
        sizes = zip(PROJECTIONS, [(d, q), (d, kv), (d, kv), (q, d), (d, m), (d, m), (m, d)], strict=True)
        layers = [(name, Projection(name, n_in, n_out, shape, config)) for name, (n_in, n_out) in sizes]
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(shape), RMSNorm(shape)
        self.self_attn: Any = nn.ModuleDict(dict(layers[:4]))
        self.mlp: Any = nn.ModuleDict(dict(layers[4:]))
        self.head_width, self.window, self.fused = shape.head_width, window, "qkv_proj" in config.lora_targets
        self.attend = attend_apart

    def before_attention(self, x: Tensor, cos: Tensor, sin: Tensor, noise: Tensor | None) -> tuple[Tensor, ...]:
        attn, h = self.self_attn, self.input_layernorm(x)
        shared = attn.q_proj.narrow(h, noise) if self.fused else None
        layers = (attn.q_proj, attn.k_proj, attn.v_proj)
        q, k, v = [layer(h, noise, shared).unflatten(-1, (-1, self.head_width)) for layer in layers]
        return rotate(q, cos, sin), rotate(k, cos, sin), v  # (T, H, D), (T, G, D), (T, G, D)

    def after_attention(self, x: Tensor, y: Tensor, noise: Tensor | None) -> Tensor:
        x = x + self.self_attn.o_proj(y, noise)
        mlp, h = self.mlp, self.post_attention_layernorm(x)
        return x + mlp.down_proj(F.silu(mlp.gate_proj(h, noise)) * mlp.up_proj(h, noise), noise)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, pack: Pack) -> Tensor:
        q, k, v = self.before_attention(x, cos, sin, pack.noise)
        if pack.cache is not None:
            past_k, past_v = pack.cache.get(self, (k[:0], v[:0]))
            k, v = pack.cache[self] = torch.cat([past_k, k]), torch.cat([past_v, v])
        attend = self.attend if len(pack.lengths) > 1 else attend_apart
        attend = attend_on_cpu if x.is_cpu else attend
        return self.after_attention(x, attend(q, k, v, pack, self.window).flatten(1), pack.noise)


LOGITS_AT_ONCE = 1 << 24


class HeadLoss(torch.autograd.Function):
    """The summed cross-entropy of h W^T for a frozen W. Each chunk of logits gives its gradient at once, and goes."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, W: Tensor, targets: Tensor) -> Tensor:
        total, grad = h.new_zeros((), dtype=torch.float32), torch.empty_like(h)  # (N, d)
        rows = max(1, LOGITS_AT_ONCE // len(W))
        ctx.lift = 1024 if W.dtype == torch.float16 else 1  # else small probabilities are 0 before the loss is scaled
        for at in range(0, len(h), rows):
            chunk, right = slice(at, at + rows), targets[at : at + rows, None]
            log_p = F.linear(h[chunk], W).float().log_softmax(-1)  # (rows, V)
            picked = log_p.gather(1, right)
            total -= picked.sum()
            if ctx.needs_input_grad[0]:  # softmax minus one-hot
                error = log_p.exp_().scatter_(1, right, picked.expm1())
                grad[chunk] = (error if ctx.lift == 1 else error.mul_(ctx.lift)).to(W.dtype) @ W
        ctx.save_for_backward(grad)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (grad,) = ctx.saved_tensors
        return (grad.float() * (upstream / ctx.lift)).to(grad.dtype), None, None


def to_logits(h: Tensor, W: Tensor) -> Tensor:
    """For the plain loss, the samples and the tools."""
    return F.linear(h, W.to(h.dtype)).float()


def plain_head_loss(h: Tensor, W: Tensor, targets: Tensor) -> Tensor:
    """`HeadLoss` with all its logits kept: its plain twin, and the one to use if W trains."""
    return F.cross_entropy(to_logits(h, W), targets, reduction="sum")


class Llama(nn.Module):
    def __init__(self, shape: Shape, config: Config) -> None:
        super().__init__()
        self.shape, self.recompute = shape, bool(config.activation_checkpointing)
        self.usual_scale = config.lora_alpha / config.lora_rank  # PEFT's, whatever an edited `Projection` takes
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(shape.vocab_size, shape.width))
        self.layers = nn.ModuleList(Block(shape, config, window) for window in shape.windows)
        self.norm = RMSNorm(shape)
        self.lm_head = None if shape.tied else nn.Linear(shape.width, shape.vocab_size, False).requires_grad_(False)
        self.frequencies = rope_frequencies(shape.rope, shape.head_width)  # no buffer, so never on the meta device
        self.head_loss: Callable[..., Tensor] = HeadLoss.apply
        self.dtype: torch.dtype | None = None  # of the activations, where it is not that of a trained embedding

    def forward(self, pack: Pack | Tensor) -> Tensor:
        """What the pack asks for. A plain (batch, time) tensor of ids gives (batch, time, V) logits."""
        rows = None
        if isinstance(pack, Tensor):
            rows = pack.shape
            pack = Pack(pack.flatten(), [rows[1]] * rows[0], torch.arange(pack.numel(), device=pack.device))
        x = self.embed_tokens(pack.ids).to(dtype=self.dtype)  # (T, d)
        angles = pack.positions[:, None, None] * put(self.frequencies, x.device)  # (T, 1, D/2), in fp32
        inputs = angles.cos().to(x.dtype), angles.sin().to(x.dtype), pack
        for block in self.layers:
            recompute = self.recompute and torch.is_grad_enabled()
            x = checkpoint(block, x, *inputs, use_reentrant=False) if recompute else block(x, *inputs)
        h, W = self.norm(x[pack.places]), (self.lm_head or self.embed_tokens).weight  # (N, d), (V, d)
        if pack.targets is not None:
            return (plain_head_loss if W.requires_grad else self.head_loss)(h, W, pack.targets)
        logits = to_logits(h, W)
        return logits.unflatten(0, rows) if rows else logits

    def frozen(self) -> dict[str, nn.Parameter]:
        """The base model's weights, under the names that its files use. Name any that you add `lora_*`."""
        named = ((name, p) for name, p in self.named_parameters() if ".lora_" not in f".{name}")
        return {name if name.startswith("lm_head") else f"model.{name}": p for name, p in named}

    def trained(self) -> list[nn.Parameter]:
        return [p for p in self.parameters() if p.requires_grad]


# ---- Model: finding, sharding and loading the weights ----


def skeleton(shape: Shape, config: Config, dtype: torch.dtype = torch.float32) -> Llama:
    """The model on the meta device: shapes and types, but no memory."""
    with torch.device("meta"):
        model = Llama(shape, config)
    for p in model.frozen().values():
        if p.requires_grad:  # unfrozen by an edit. In 16 bits its updates would round away
            model.dtype = dtype
        else:
            p.data = p.data.to(dtype)
    return model


def tiny_random_model() -> str:
    """A real model folder in the cache, so that even a smoke run's export has a base to be loaded on."""
    folder = cache_dir("models", f"{TINY}-{digest(SHAPES[TINY])[:8]}")
    with lock(folder / ".lock", wait=True), writing(folder):  # type: ignore[union-attr]
        if not (folder / "config.json").exists():
            draw = torch.Generator().manual_seed(0)
            weights = {
                name: torch.randn(p.shape, generator=draw) / p.size(1) ** 0.5 if p.ndim == 2 else torch.ones(p.shape)
                for name, p in skeleton(read_shape(TINY, SHAPES[TINY]), Config()).frozen().items()
            }
            (folder / pretrained.SINGLE).write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
            byte_tokenizer().save_pretrained(folder)
            write_json(folder / "config.json", SHAPES[TINY] | {"architectures": ["LlamaForCausalLM"]})
    return str(folder)


def find_base(config: Config) -> tuple[Pretrained, Shape]:
    base = Pretrained(tiny_random_model() if config.model == TINY else config.model)
    return base, read_shape(config.model, base.config)


def find_base_or_shape(config: Config) -> tuple[Pretrained | None, Shape]:
    """A dry run of Llama 2 70B does without its files if it has no data to check, or cannot get them."""
    if not (config.dry_run and config.model == LLAMA2_70B):
        return find_base(config)
    if config.data:
        try:
            return find_base(config)
        except UserError as error:
            warn(str(error))
    say("model: counting from its published shape, without its files")
    return None, read_shape(config.model, SHAPES[config.model])


def check_weights(base: Pretrained, shape: Shape, config: Config) -> Shape:
    """Fetch the weights if need be, and hold them to the shape. A head that is stored is used, tied or not."""
    shape = replace(shape, tied=shape.tied and "lm_head.weight" not in base.places)
    found = {name: base.shape(name) for name in base.places if not name.endswith("rotary_emb.inv_freq")}
    wanted = {name: list(p.shape) for name, p in skeleton(shape, config).frozen().items()}
    if odd := sorted(name for name in {*found, *wanted} if found.get(name) != wanted.get(name)):
        advice = ". If you added it, name it `lora_*`" if found.keys() < wanted.keys() else ""
        raise UserError(
            f"--model {config.model} does not match its config.json: {odd[0]} is {found.get(odd[0], 'absent')} and "
            f"should be {wanted.get(odd[0], 'absent')} ({len(odd)} tensors differ); name an ordinary checkpoint{advice}"
        )
    return shape


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a tensor that may be sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def draw_adapter(name: str, n_in: int, config: Config) -> tuple[Tensor, Tensor]:
    """A projection's first A and its dropout's bits: drawn whole, so that they are the same on any number of ranks."""
    draw = np.random.default_rng([config.seed, *name.encode()])
    A = draw.uniform(-1, 1, (config.lora_rank, n_in)) / math.sqrt(n_in)
    return torch.from_numpy(A).float(), torch.from_numpy(draw.integers(1 << 32, size=n_in))


@torch.no_grad()
def load_model(base: Pretrained, shape: Shape, config: Config, machine: Machine | None = None) -> Llama:
    """Shard first and allocate second, so that a rank only ever reads and holds its own rows."""
    model = skeleton(shape, config, machine.dtype if machine else torch.float32)
    device, rank, ranks = machine.device if machine else torch.device("cpu"), 0, 1
    if machine and config.fsdp:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        rank, ranks, mesh = machine.rank, machine.size, init_device_mesh(device.type, (machine.size,))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
    model.to_empty(device=device)
    added: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if re.search(r"\blora_(?![AB]$)", name)}
    added |= {name: buffer for name, buffer in model.named_buffers() if buffer.is_floating_point()}
    for tensor in added.values():
        local(tensor).fill_(math.nan)

    def my_rows(p: Tensor) -> slice:
        start = rank * math.ceil(len(p) / ranks)
        return slice(start, start + len(local(p)))

    read = 0
    for name, p in model.frozen().items():
        if local(p).numel():
            read += local(p).copy_(base.read(name, my_rows(p))).numel()
    for name, layer in model.named_modules():
        if isinstance(layer, Projection) and layer.lora_B is not None:
            local(layer.lora_B).zero_()
            if layer.lora_A is not None:
                A, noise = draw_adapter(name, layer.lora_A.size(1), config)
                local(layer.lora_A).copy_(A[my_rows(layer.lora_A)])
                layer.channel_noise = noise.to(device)
    if unset := [name for name, tensor in added.items() if local(tensor).isnan().any()]:
        raise UserError(
            f"{unset[0]} has no first values, as the model is built without memory; fill it in `load_model`"
        )
    if machine:
        say(f"weights: read {read:,} of {sum(p.numel() for p in model.frozen().values()):,} on this rank")
    return model


def build_model(config: Config) -> Llama:
    """The pretrained model with fresh adapters, in fp32 on the CPU."""
    config = resolve(config)
    base, shape = find_base(config)
    return load_model(base, check_weights(base, shape, config), config)


def check_twins(shape: Shape, config: Config) -> None:
    """Refuse an edit that has reached only one of a kernel's forms, or only its forward pass."""
    ids, model = torch.arange(T := QUERY_BLOCK + 20), skeleton(shape, config)
    for window in {window and 20 for window in shape.windows}:
        options: dict[str, Any] = dict(pack=Pack(ids, [T - 12, 12], ids), window=window)
        fast, plain = partial(attend_on_cpu, **options), partial(attend_apart, **options)
        twins.check("`attend_on_cpu` and `attend_apart`", fast, (T, 4, 8), (T, 2, 8), (T, 2, 8), twin=plain)
    W = torch.arange(40, dtype=torch.float64).view(5, 8).sin()
    losses = (lambda h: model.head_loss(h, W, ids[:4])), (lambda h: plain_head_loss(h, W, ids[:4]))
    if not (model.lm_head or model.embed_tokens).weight.requires_grad:  # else only the plain form runs
        twins.check("`Llama.head_loss` and `plain_head_loss`", losses[0], (4, 8), twin=losses[1])


def use_fast_paths(model: Llama, machine: Machine, flash: bool) -> None:
    """On an accelerator: compare each fast path with its plain twin, and use it if they agree."""
    s, draw, lengths = model.shape, torch.Generator().manual_seed(0), [150, 1, 73]
    T = sum(lengths)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=draw).to(machine.device, machine.dtype)

    W, ids = noise(1000, 64) / 8, torch.arange(T, device=machine.device)
    losses = (lambda h, fast=model.head_loss: fast(h, W, ids)), (lambda h: plain_head_loss(h, W, ids))
    if not machine.fast_path_agrees("the chunked loss", *losses, [noise(T, 64)]):
        model.head_loss = plain_head_loss

    def trial(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *qkv: torch.stack([attend(*qkv, Pack(ids, lengths, ids), window) for window in (None, 20)])

    qkv = [noise(T, heads, s.head_width) for heads in (s.heads, s.kv_heads, s.kv_heads)]
    if not flash:
        say("attention: one call for each example")
    elif machine.fast_path_agrees("variable-length FlashAttention", trial(attend_together), trial(attend_apart), qkv):
        for block in model.layers:
            block.attend = attend_together  # type: ignore[assignment]


def flops_per_token(model: Llama, length: float, target_share: float) -> float:
    """Forward and backward, in examples of this length. A frozen matrix needs no gradient, so it costs 4, not 6."""
    s, blocks = model.shape, sum(p.numel() * (6 if p.requires_grad else 4) for p in model.layers.parameters())
    reach = [min(window or length, length) for window in s.windows]
    attention = sum(12 * s.heads * s.head_width * w * (1 - w / (2 * length)) for w in reach)
    return blocks + attention + 4 * s.vocab_size * s.width * target_share


def plan_memory(shape: Shape, config: Config, machine: Machine) -> None:
    """Count parameters and memory without allocating any, settle the flags that depend on them, and refuse a misfit."""
    model, size, memory = skeleton(shape, config), machine.dtype.itemsize, machine.memory_bytes()
    frozen, trained = (sum(p.numel() for p in params) for params in (model.frozen().values(), model.trained()))
    block = sum(p.numel() for p in model.layers[0].parameters())
    layers, tokens = len(shape.windows), max(config.seq_len, config.micro_tokens * config.pack)

    def needs(shards: int, recompute: bool, tokens: int) -> dict[str, float]:
        inside_block = tokens * (16 * shape.width + size * (6 * shape.width + 4 * shape.mlp_width))
        return {
            "weights": frozen * size / shards,
            "adapters, gradients and moments": 16 * trained / shards,
            "two gathered blocks and the embeddings": (frozen + trained - (layers - 2) * block) * size * (shards > 1),
            "block inputs": layers * tokens * shape.width * size * recompute,
            "other activations, roughly": inside_block * (2 if recompute else layers) + 10 * LOGITS_AT_ONCE,
        }

    if machine.size == 1 and config.fsdp:
        config.idle("fsdp", "in one process; start several with torchrun")
    config.settle(fsdp=machine.size > 1 and (frozen * size > memory / 3 if config.fsdp is None else config.fsdp))
    shards = machine.size if config.fsdp else 1
    if config.activation_checkpointing is None:
        config.settle(activation_checkpointing=sum(needs(shards, False, tokens).values()) > 0.8 * memory)
    if machine.device.type == "cuda" and config.pack and config.preset != "mlperf" and not config.typed("micro_tokens"):
        for more in (8192, 16384):  # the host's time follows the count of micro-batches, and the card waits for it
            if sum(needs(shards, bool(config.activation_checkpointing), more).values()) < 0.6 * memory:
                config.settle(micro_tokens=more)
                tokens = max(tokens, more)
    say(f"model: {config.model}, {frozen:,} frozen parameters and {trained:,} in adapters")
    for n in [shards] + [8] * (config.dry_run and shards == 1 and frozen * size > 1e10):
        parts = needs(n, bool(config.activation_checkpointing), tokens)
        listing = "; ".join(f"{name} {amount / 1e9:,.2f}" for name, amount in parts.items() if amount)
        where = f"with FSDP on {n} ranks" if n > 1 else "without FSDP"
        say(f"memory per device {where}, for {tokens:,} tokens: {sum(parts.values()) / 1e9:,.2f} GB ({listing})")
    if frozen * size / shards > memory:
        message = f"the weights need {frozen * size / shards / 1e9:,.1f} GB on a device with {memory / 1e9:,.1f} GB"
        if not config.dry_run:
            raise UserError(f"{message}; use more ranks with --fsdp, or a smaller --model")
        warn(message)
    if config.seq_len > shape.context:
        warn(f"--seq_len {config.seq_len} is past the {shape.context} positions that the model was trained on")


def agree_on_memory(config: Config, machine: Machine) -> None:
    """Ranks with unequal memory take the most frugal plan. Under FSDP, different ones would wait for each other."""
    config.settle(micro_tokens=-machine.highest(-config.micro_tokens))
    for name in ("fsdp", "activation_checkpointing"):
        config.settle(**{name: bool(machine.highest(int(getattr(config, name))))})


def prepare_model(base: Pretrained, shape: Shape, config: Config, machine: Machine, run_tokens: float) -> Llama:
    """Load, choose the kernels and compile. No training data is touched."""
    model = load_model(base, shape, config, machine)
    machine.expect_varied_lengths(model)
    if machine.device.type != "cpu":
        use_fast_paths(model, machine, flash=machine.device.type == "cuda" and machine.precision != "fp32")
    if machine.should_compile(flops_per_token(model, config.seq_len, 1) * run_tokens):
        from torch.fx.experimental import _config

        _config.use_duck_shape = False  # else a length that equals the model's width would be taken for it
        for block in model.layers:
            for part in ("before_attention", "after_attention"):
                setattr(block, part, torch.compile(getattr(block, part), dynamic=True))
        filler = Ids(*np.zeros((2, config.seq_len), np.int64))
        model(make_pack([filler], machine, [[0]] if config.lora_dropout else None)).backward()
        model.zero_grad()
        with torch.no_grad():
            model(make_pack([filler], machine))
    return model


# ---- Batches ----


class Data(NamedTuple):
    train: Examples
    val: Examples
    chat: Chat | None


def load_chat(config: Config, base: Pretrained | None) -> Chat | None:
    """None for a model that came without a tokenizer, which can still train on ids."""
    has_own = base and any((base.folder / name).exists() for name in pretrained.TOKENIZER_FILES)
    own = str(base.folder) if base and has_own else None
    if not (name := config.tokenizer or own):
        return None
    tokenizer = load_tokenizer(name)
    if config.tokenizer and own and (shared := shared_vocabulary(tokenizer, own)) < 0.9:
        raise UserError(f"--tokenizer {name} agrees with only {shared:.0%} of the model's own ids; leave the flag out")
    return Chat(tokenizer, config.chat_template, config.encoding)


def load_data(config: Config, files: Sequence[list[File]], chat: Chat | None, shape: Shape) -> Data:
    """Read the records, and settle the flags that depend on how many there are."""
    options = chat, config.seq_len, shape.vocab_size, config.encoding
    train, val = Examples(files[0], *options), Examples(files[1], *options) if files[1] else None
    train, val = examples.split(train, val, config.val_tokens)
    train.with_prompts = config.train_on_prompt
    steps = math.ceil((config.epochs or 1) * len(train) / config.batch_size)
    if config.steps is None:
        config.settle(steps=steps)
        if (config.stop_at or 0) > steps:
            config.idle("stop_at", f"past the last step, {steps}")
    elif config.epochs and config.steps != steps:
        raise UserError(f"--epochs {config.epochs:g} is {steps:,} steps, but --steps is {config.steps:,}; keep one")
    if config.preset == "cpu" and not config.target_loss:  # a validation costs as much as a dozen steps
        config.fill(val_every=max(1, config.steps))
    passes = config.steps * config.batch_size / len(train)
    say(f"plan: {config.steps:,} steps of {config.batch_size} examples are {passes:.3g} passes over the data")
    if chat:
        ids, labels = train[int(np.argmin(train.lengths[:20]))]
        cuts = 1 + np.flatnonzero(np.diff(labels != IGNORE))
        pieces = zip(np.split(ids, cuts), np.split(labels, cuts), strict=True)
        text = "".join(
            chat.decode(part) if marks[0] == IGNORE else f"[[{chat.decode(part)}]]" for part, marks in pieces
        )
        template = f" (chat template: {chat.origin})" * bool(train.report["templated"])
        say(f"an example, with its targets in [[ ]]{template}:\n  {abridged(text)}")
    return Data(train, val, chat)


def abridged(text: str) -> str:
    return repr(text if len(text) < 600 else f"{text[:280]} ... {text[-280:]}")


def lay_out(lengths: Sequence[int], config: Config, machine: Machine) -> list[list[int]]:
    """This rank's micro-batches, as indices into `lengths`. Every rank works out the same plan and takes its part.

    Longest first, an example goes to the rank with the fewest tokens, into the first micro-batch that has room.
    """
    plans: list[list[list[int]]] = [[] for _ in range(machine.size)]
    loads: list[list[int]] = [[] for _ in range(machine.size)]
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        plan, load = min(zip(plans, loads, strict=True), key=lambda pair: sum(pair[1]))
        room = config.micro_tokens * config.pack - lengths[i]
        if (j := next((j for j, tokens in enumerate(load) if tokens <= room), len(load))) == len(load):
            plan.append([])
            load.append(0)
        plan[j].append(i)
        load[j] += lengths[i]
    mine = plans[machine.rank]
    return mine + [[]] * (max(map(len, plans)) - len(mine) if config.fsdp else 0)  # FSDP's ranks move in step


def make_pack(batch: Sequence[Ids], machine: Machine, seeds: Sequence[Sequence[int]] | None = None) -> Pack:
    """Position t predicts token t + 1 of the same example. `seeds`, one for each example, turn dropout on."""
    if not batch:  # filler, with no target
        batch, seeds = [Ids(np.zeros(9, np.int64), np.full(9, IGNORE))], None if seeds is None else [[0]]
    ids, labels = np.concatenate([e.ids[:-1] for e in batch]), np.concatenate([e.labels[1:] for e in batch])
    places, lengths = np.flatnonzero(labels != IGNORE), [len(e.ids) - 1 for e in batch]
    if machine.device.type == "cuda":  # cuBLAS searches anew for each length. No target sees what comes after it
        lengths[-1] += -len(ids) % 128
        ids = np.pad(ids, (0, -len(ids) % 128))
    tensors = [put(x, machine.device) for x in (ids, places, labels[places])]
    pack = Pack(tensors[0], lengths, tensors[1], tensors[2])
    if seeds is not None:
        draws = [np.random.default_rng(seed).integers(1 << 32, size=n) for seed, n in zip(seeds, lengths, strict=True)]
        pack.noise = put(np.concatenate(draws), machine.device)
    return pack


def count_targets(batch: Sequence[Ids]) -> int:
    return sum(int((example.labels[1:] != IGNORE).sum()) for example in batch)


def chosen_for(step: int, train: Examples, config: Config) -> list[int]:
    """The global batch of step 1, 2, ..."""
    return order(len(train), config.seed, (step - 1) * config.batch_size, config.batch_size)


# ---- Optimizer ----


def learning_rate(config: Config, done: int) -> float:
    """For the step after `done` steps. As in transformers, a warm-up starts from 0."""
    warmup = math.ceil(config.warmup_ratio * config.steps)
    return config.lr * (done / warmup if done < warmup else schedules.cosine(done, config.steps, warmup))


def backward(model: Llama, batch: list[Ids], step: int, config: Config, machine: Machine, factor: float = 1) -> Tensor:
    """Leave in `.grad` the gradient of `factor` times the global batch's mean loss per target. Returns that mean."""
    model.zero_grad()
    targets, total = count_targets(batch), torch.zeros((), device=machine.device)
    for members in lay_out([len(example.ids) - 1 for example in batch], config, machine):
        seeds = [[config.seed, step, i] for i in members] if config.lora_dropout else None
        loss = model(make_pack([batch[i] for i in members], machine, seeds)) / targets
        (loss * (factor * (machine.size if config.fsdp else 1))).backward()  # FSDP takes the mean over ranks
        total += loss.detach()
    if machine.size > 1 and not config.fsdp:  # the adapters are small enough for one sum at the end
        params = model.trained()
        flat = machine.sum(torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in params]))
        for p, grad in zip(params, flat.split([p.numel() for p in params]), strict=True):
            p.grad = grad.view_as(p)
    return machine.sum(total)


@torch.no_grad()
def clip_gradients(model: Llama, config: Config, machine: Machine, factor: float) -> Tensor:
    """Divide the gradients by `factor` and clip them. Returns their norm before clipping."""
    grads = [local(p.grad) for p in model.trained() if p.grad is not None]
    square = total_norm(grads).square()
    norm = (machine.sum(square) if config.fsdp else square).sqrt() / factor
    clip(grads, norm, config.grad_clip, factor)
    return norm


# ---- Evaluation, sampling and export ----


@torch.no_grad()
def evaluate(model: Llama, val: Examples, config: Config, machine: Machine) -> float:
    """The mean loss over every answer token, each example once."""
    total, at_once = torch.zeros((), dtype=torch.float64), 128 * machine.size
    model.eval()
    for start in range(0, len(val), at_once):
        for members in lay_out((val.lengths[start : start + at_once] - 1).tolist(), config, machine):
            total += model(make_pack([val[start + i] for i in members], machine)).item()
    model.train()
    return machine.sum(total).item() / val.answer_tokens


@torch.no_grad()
def generate(model: Llama, prompt: list[int], limit: int, stop: set[int], machine: Machine) -> list[int]:
    """The greedy continuation, with cached keys and values. All ranks call it together."""
    ids, seen = list(prompt), 0
    cache: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    model.eval()
    while len(ids) < len(prompt) + limit and not (seen and ids[-1] in stop):
        fresh = torch.tensor(ids[seen:], device=machine.device)
        pack = Pack(fresh, [len(fresh)], fresh.new_tensor([len(fresh) - 1]))
        pack.positions, pack.cache, seen = pack.positions + seen, cache, len(ids)
        ids.append(machine.highest(int(model(pack).argmax())))  # a near tie must not part the ranks
    model.train()
    return ids[len(prompt) :]


def show_samples(when: str, model: Llama, data: Data, config: Config, machine: Machine) -> None:
    """Answer the shortest of the first validation examples."""
    if data.chat is None:
        return
    for i in np.argsort(data.val.lengths[: 4 * config.samples], kind="stable")[: config.samples]:
        ids, labels = data.val[i]
        prompt = ids[: 1 + np.argmax(labels[1:] != IGNORE)].tolist()
        with torch.compiler.set_stance("force_eager") if "before_attention" in vars(model.layers[0]) else nullcontext():
            answer = generate(model, prompt, config.sample_tokens, data.chat.special_ids, machine)
        say(f"sample {when}: {abridged(data.chat.decode(prompt))}\n  -> {data.chat.decode(answer)!r}")


@torch.no_grad()
def adapter_pairs(model: Llama) -> dict[str, tuple[Tensor, Tensor]]:
    """Each adapted projection's whole A and B, on the CPU, for a scale of alpha / r. All ranks call it together."""

    def whole(p: Any) -> Tensor:
        return (p.full_tensor() if hasattr(p, "full_tensor") else p).to("cpu", copy=True)

    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Projection)}
    pairs = {}
    for name, layer in layers.items():
        if layer.lora_B is not None:
            owner = layer if layer.lora_A is not None else layers[f"{name.rpartition('.')[0]}.q_proj"]
            pairs[f"model.{name}"] = whole(owner.lora_A), whole(layer.lora_B) * (owner.scale / model.usual_scale)
    return pairs


def generation_settings(base: Pretrained, data: Data | None) -> dict[str, Any]:
    """The base's, but stopping also at the tokens that end the answers it was tuned on."""
    path = base.folder / "generation_config.json"
    settings = read_json(path) if path.exists() else {"bos_token_id": base.config.get("bos_token_id")}
    known = settings.get("eos_token_id", base.config.get("eos_token_id"))
    stops = [] if known is None else known if isinstance(known, list) else [known]
    if data and data.chat:
        stops = stops + data.chat.tokenizer.convert_tokens_to_ids(data.train.report["end_tokens"])
    settings.pop("_from_model_config", None)  # under which transformers may prefer config.json's
    return settings | {"eos_token_id": list(dict.fromkeys(stops)) or None}


def export(
    model: Llama,
    base: Pretrained,
    data: Data | None,
    config: Config,
    machine: Machine,
    folder: Path,
    shared: bool = True,
) -> None:
    """A PEFT adapter, and with --merge a whole model. Nothing appears in `folder` before it is complete.

    The ranks split the merging if the folder is `shared`. Otherwise rank 0 does it all, so that one disk has it whole.
    """
    pairs, draft, merged = adapter_pairs(model), folder.with_name(".export.partial"), folder / "merged"

    def start_draft() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        if data and data.chat:
            try:
                data.chat.tokenizer.save_pretrained(draft)
            except Exception as error:  # tokenizers raises bare Exception, on a full disk too
                raise OSError(str(error)) from error

    def write_adapter() -> None:
        tensors = {
            f"base_model.model.{name}.lora_{letter}.weight": matrix
            for name, pair in pairs.items()
            for letter, matrix in zip("AB", pair, strict=True)
        }
        content, weights = safetensors.torch.save(tensors, {"format": "pt"}), folder / "adapter_model.safetensors"
        settings = dict(
            peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=base.name, r=config.lora_rank,
            lora_alpha=int(config.lora_alpha) if config.lora_alpha % 1 == 0 else config.lora_alpha,
            lora_dropout=config.lora_dropout, target_modules=sorted({name.rpartition(".")[2] for name in pairs}),
            bias="none",
        )  # fmt: skip
        with writing(folder):
            start_draft()
            write_json(draft / "adapter_config.json", settings)
            with replacing(draft / weights.name) as file:
                file.write(content)
            folder.mkdir(exist_ok=True)
            if merged.exists() and (config.merge or not weights.exists() or weights.read_bytes() != content):
                say(f"export: removing {merged}, which an earlier export wrote")
                shutil.rmtree(merged.rename(draft / merged.name))
            for path in sorted(draft.iterdir(), key=lambda path: path.name == "adapter_config.json"):
                if path.is_dir():
                    shutil.rmtree(folder / path.name, ignore_errors=True)
                path.replace(folder / path.name)
            start_draft() if config.merge else draft.rmdir()

    def merge_my_shards() -> int:
        size = 0
        for path in base.files[machine.rank :: machine.size] if shared else base.files * (machine.rank == 0):
            tensors = {}
            for name in (name for name in kept if base.places[name] == path):
                W = base.read(name)
                if pair := pairs.get(name.removesuffix(".weight")):
                    W = W.float().addmm(pair[1], pair[0], alpha=config.lora_alpha / config.lora_rank)
                tensors[name] = W.to(machine.dtype)
                size += tensors[name].nbytes
            with writing(merged):
                try:
                    safetensors.torch.save_file(tensors, draft / path.name, {"format": "pt"})
                except safetensors.SafetensorError as error:
                    raise OSError(str(error)) from error
                sync(draft / path.name)
        return size

    def publish_merged() -> None:
        dtype = str(machine.dtype).removeprefix("torch.")
        settings = {key: value for key, value in base.config.items() if key != "torch_dtype"}
        with writing(merged):
            write_json(draft / "config.json", settings | {"dtype": dtype, "tie_word_embeddings": model.shape.tied})
            if base.files[0].name != pretrained.SINGLE:
                places = {name: base.places[name].name for name in kept}
                write_json(draft / pretrained.INDEX, {"metadata": {"total_size": size}, "weight_map": places})
            write_json(draft / "generation_config.json", generation_settings(base, data))
            draft.rename(merged)

    adapters = {p for layer in model.modules() if isinstance(layer, Projection) for p in (layer.lora_A, layer.lora_B)}
    if others := [name for name, p in model.named_parameters() if p.requires_grad and p not in adapters]:
        warn(f"{folder} lacks the trained {others[0]}, as PEFT's adapter has only A and B; tools/export.py bundles all")
    machine.first(write_adapter)
    say(f"export: a PEFT adapter in {folder}")
    if config.merge:
        kept = list(model.frozen())
        size = sum(machine.each(merge_my_shards))
        machine.first(publish_merged)
        say(f"export: the merged model, in {machine.precision}, in {merged}")


# ---- MLPerf's log ----


class MLLog:
    """Rank 0 writes, and only under --mllog. Leaving the context ends a run that has not ended as aborted."""

    def __init__(self, config: Config, machine: Machine) -> None:
        self.config, self.machine, self.samples = config, machine, 0
        self.logger: Any = None
        self.running = self.in_block = False

    def _open_file(self) -> None:
        try:
            from mlperf_logging.mllog.mllog import MLLogger
        except ImportError:
            raise UserError("--mllog needs MLCommons' logger; run: pip install mlperf-logging") from None
        path = typed = Path(str(self.config.mllog)).expanduser()
        number = 0
        while path.is_file() and path.stat().st_size:  # a second run in one file would spoil both
            path = typed.with_stem(f"{typed.stem}.{(number := number + 1)}")
        with writing(path, "choose another --mllog"):
            path.parent.mkdir(parents=True, exist_ok=True)
            sink = logging.Logger("mllog")
            sink.addHandler(logging.FileHandler(path, encoding="utf-8"))
        self.logger = MLLogger(sink, default_stack_offset=2, root_dir=re.escape(str(Path(__file__).parent)))
        say(f"MLPerf log: {path}" + f", as {typed} holds another run" * bool(number))

    def open(self) -> None:
        c, machine = self.config, self.machine
        machine.first(self._open_file)
        self.write("event", "cache_clear", False)  # this script flushes no cache
        self.write("start", "init_start")
        settings = dict(
            submission_benchmark="llama2_70b_lora", submission_org=c.submission_org,
            submission_division=c.submission_division, submission_status=c.submission_status,
            submission_platform=c.submission_platform or f"{machine.size} x {machine.name}", seed=c.seed,
            global_batch_size=c.batch_size, opt_base_learning_rate=c.lr, opt_learning_rate_warmup_factor=c.warmup_ratio,
            opt_adamw_weight_decay=c.weight_decay, opt_gradient_clip_norm=c.grad_clip, lora_rank=c.lora_rank,
            lora_alpha=c.lora_alpha,
        )  # fmt: skip
        for key, value in settings.items():
            if value is not None:
                self.write("event", key, value)

    def __enter__(self) -> "MLLog":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop("aborted")
        if self.logger:
            self.logger.logger.handlers[0].close()

    def write(self, kind: str, key: str, value: Any = None, **metadata: Any) -> None:
        if self.logger:
            getattr(self.logger, kind)(key, value, metadata)

    def _warn_of(self, departures: list[str]) -> None:
        if departures and self.config.submission_division == "closed":
            warn(f"the log is no result of the closed division, whose rules fix another {', '.join(departures)}")

    def start_clock(self, shape: Shape) -> None:
        c = self.config
        rules = MLPERF_RULES | mlperf_cadence(c.batch_size)
        odd = ["--model"] * (shape != read_shape(LLAMA2_70B, SHAPES[LLAMA2_70B]))
        self._warn_of(odd + [f"--{name}" for name, value in rules.items() if getattr(c, name) != value])
        for kind, key in (("end", "init_stop"), ("start", "run_start")):
            self.machine.synchronize()
            self.machine.highest(0)  # a barrier
            self.write(kind, key)
        self.running = True

    def data_read(self, data: Data) -> None:
        """With the two settings that depend on the data. As packing varies, accumulation is the most of any step."""
        c = self.config
        steps = (data.train.lengths[chosen_for(step, data.train, c)] - 1 for step in range(1, max(1, c.steps) + 1))
        most = self.machine.highest(max(len(lay_out(lengths.tolist(), c, self.machine)) for lengths in steps))
        counts = (("training", data.train, MLPERF_ROWS[0]), ("validation", data.val, MLPERF_ROWS[1]))
        odd = [f"{name} set ({rows:,} rows, not {len(part):,})" for name, part, rows in counts if len(part) != rows]
        if not data.train.is_whole_source:
            odd.append("--val_data (not the end of the training data)")
        elif not data.val.is_whole_source:
            odd.append("--val_tokens (enough for every row)")
        self._warn_of(odd)
        self.write("event", "train_samples", len(data.train))
        self.write("event", "eval_samples", len(data.val))
        self.write("event", "opt_learning_rate_training_steps", c.steps)
        self.write("event", "gradient_accumulation_steps", most)

    def block(self, inside: bool, done: int) -> None:
        """Say whether training goes on, after `done` steps."""
        self.samples = done * self.config.batch_size
        if inside != self.in_block:
            self.write(*(("start", "block_start") if inside else ("end", "block_stop")), samples_count=self.samples)
        self.in_block = inside

    def stop(self, status: str) -> None:
        if self.running:
            self.block(False, self.samples // self.config.batch_size)
            self.write("end", "run_stop", status=status, samples_count=self.samples, target=self.config.target_loss)
        self.running = False


# ---- Training ----


def identify(config: Config, base: Pretrained, shape: Shape) -> dict[str, Any]:
    """What must not change within a run folder, apart from the data."""
    fixed = "lora_rank lora_alpha lora_targets seq_len batch_size seed train_on_prompt"
    model = {"--model (hash of shape and weights)": digest([asdict(shape), base.fingerprint()])[:16]}
    return {f"--{name}": getattr(config, name) for name in fixed.split()} | model


def check_out_dir(config: Config, identity: dict[str, Any]) -> None:
    """Refuse now what `Run` would, as a timed run reaches it only after loading the model and starting its log."""
    if not config.out_dir:
        return
    if not (typed := Path(config.out_dir).expanduser()).exists():
        parent = next(parent for parent in typed.absolute().parents if parent.exists())
        with writing(typed, "choose another --out_dir"), tempfile.TemporaryFile(dir=parent):
            return
    path, held = run_folder.claim(config, Path(__file__))
    with held:
        run_folder.check_same_run(path, Path(__file__), identity)


def main(config: Config) -> Path | None:
    """Train, and return the run folder."""
    begin_log()
    config = resolve(config)
    replace(config, steps=sys.maxsize if config.steps is None else config.steps).check_run_flags()
    if not config.typed("preset"):
        found = "no" if config.preset == "cpu" else "a"
        say(f"preset: {config.preset}, as there is {found} CUDA device (--preset changes it)")
    lacks_data = config.preset == "mlperf" and not config.data
    if lacks_data and not config.dry_run:
        raise UserError("--preset mlperf needs the benchmark's parquet files, which MLCommons hands out; pass --data")
    files = () if lacks_data else examples.find(config.data, config.val_data)
    base, shape = find_base_or_shape(config)
    chat, data = load_chat(config, base), None
    if files and not is_timed(config):
        try:
            data = load_data(config, files, chat, shape)
        except examples.NoTokenizer:
            if base:
                raise
            warn("the data is text, and is not checked without the model's files; --tokenizer names a stand-in")
    machine = Machine(config)
    check_twins(shape, config)
    plan_memory(shape, config, machine)
    if base and not (config.dry_run and base.on_hub):  # the last of the checks, as it may download a lot
        shape = check_weights(base, shape, config)
    with machine, MLLog(config, machine) as mllog:
        agree_on_memory(config, machine)
        model = None
        if base and is_timed(config):
            machine.first(lambda: check_out_dir(config, identify(config, base, shape)))
            mllog.open()
            model = prepare_model(
                base, shape, config, machine, (config.steps or 0) * config.batch_size * config.seq_len
            )
            for part in filter(None, files):
                examples.forget(part, chat, config.seq_len, shape.vocab_size, config.encoding)
            mllog.start_clock(shape)
            data = load_data(config, files, chat, shape)
            mllog.data_read(data)
        if data:
            check_flags(config, data, machine)
        show_flags(config)
        if config.dry_run:
            return None
        assert base and data
        identity = identify(config, base, shape) | {
            "training data (hash of tokens)": data.train.identity,
            "validation data (hash of tokens)": data.val.identity,
        }
        with Run(config, machine, __file__, identity) as run:
            run_tokens = config.steps * config.batch_size * data.train.lengths.mean()
            model = model or prepare_model(base, shape, config, machine, run_tokens)
            train(config, machine, run, model, data, mllog)
            if machine.first(lambda: run.may_export(run.step, run.dir / "export")):
                export(model, base, data, config, machine, run.dir / "export", run.disks.shared)
                machine.first(lambda: run.note_export(run.step))
            if run.step:
                show_samples("after", model, data, config, machine)
        return run.dir


def train(config: Config, machine: Machine, run: Run, model: Llama, data: Data, mllog: MLLog) -> None:
    optimizer = torch.optim.AdamW(model.trained(), config.lr, weight_decay=config.weight_decay, fused=True)
    guard, lengths = Guard(machine, run), data.train.lengths
    if lengths.min() == lengths.max() and not (data.chat and config.samples):  # one length repays its kernels
        torch.backends.cuda.enable_cudnn_sdp(True)
    optimizer.found_inf = guard.halted  # type: ignore[attr-defined]
    target_share = 1 if config.train_on_prompt else data.train.answer_tokens / lengths.sum()
    run.flops_per_token = flops_per_token(model, float(np.average(lengths, weights=lengths)), float(target_share))
    run.resume(TorchState(machine, model, [optimizer], {"loss_scale": guard.state}, trained_only=True))
    run.notes["templated"] = bool(data.train.report["templated"])  # so a prompt to this model is a chat turn
    if run.checkpoint and config.mllog:
        warn("a resumed run is no valid MLPerf timing")

    def stop_at_target() -> bool:
        if reached := bool(config.target_loss) and run.notes.get("val_loss", math.inf) <= config.target_loss:
            say(f"the validation loss {run.notes['val_loss']:.4f} reached --target_loss {config.target_loss}")
            config.stop_at = run.step
        return reached

    def validate() -> float | None:
        if not run.validation_due() or run.step < min(config.val_from, config.steps):
            return None
        mllog.block(False, run.step)
        count = mllog.samples
        mllog.write("start", "eval_start", samples_count=count)
        loss = run.notes["val_loss"] = evaluate(model, data.val, config, machine)
        mllog.write("event", "eval_accuracy", loss, samples_count=count, epoch_num=math.ceil(count / len(data.train)))
        mllog.write("end", "eval_stop", samples_count=count)
        if stop_at_target():
            mllog.stop("success")
        return loss

    stop_at_target()  # a run that has reached it stays finished
    if run.step == 0:
        show_samples("before", model, data, config, machine)
    if (val_loss := validate()) is not None:
        run.log_validation(val_loss)

    for step in run.steps():
        mllog.block(True, step - 1)
        with run.clock():
            batch = [data.train[i] for i in chosen_for(step, data.train, config)]
            loss = backward(model, batch, step, config, machine, guard.factor)
            grad_norm = clip_gradients(model, config, machine, guard.factor)
            lr = optimizer.param_groups[0]["lr"] = learning_rate(config, step - 1)
            if guard.admits(loss, grad_norm):
                optimizer.step()
        mllog.block(True, step)
        if config.mllog and step % 10 == 0:
            run.catch_up()
            mllog.write("event", "train_loss", loss.item(), samples_count=mllog.samples, lr=learning_rate(config, step))
        val_loss = validate()  # first, as it may make this step the last, which is always logged
        row = dict(loss=loss, lr=lr, grad_norm=grad_norm, epoch=step * config.batch_size / len(data.train))
        run.log(sum(len(example.ids) for example in batch), **row, targets=count_targets(batch), **guard.metrics)
        if val_loss is not None:
            run.log_validation(val_loss)
    mllog.stop("aborted")


if __name__ == "__main__":
    launch(lambda: main(typed_config))
