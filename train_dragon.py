"""Train Dragon: language models that mix softmax attention, linear recurrences and experts, one letter a layer.

    python train_dragon.py --preset smoke                        seconds, on any CPU
    python train_dragon.py --layers_config lrd3 --optim muon --data my_text/
    torchrun --nproc_per_node=8 train_dragon.py --d_model 1024   532M parameters on eight GPUs

On Tiny Shakespeare the smoke run ends below 4.2 bits per byte with any letter and any optimizer.

    w t C      local attention: grouped-query, tensor-product, compressed convolutional
    c          global compressed convolutional attention
    f T A      differential attention: plain, tensor-product, latent
    v V        its second version: plain, tensor-product
    n s m b    sparse attention: native, DeepSeek, dynamic mask, mixture of blocks
    g k        Gated DeltaNet, Kimi delta attention
    2 3 M      Mamba-2, Mamba-3, Mamba-3 MIMO
    l r d      `g` side by side with: `w`, `w` on the previous layer's keys and values, differential attention

docs/dragon.md has the formulas, names the papers and shows how to add a letter.

Shapes: B rows, T time, D model width, H heads, K key width, V value width, G groups of heads, R rank, E experts,
N chunks of C tokens. A matrix is m x n, out x in. u is a sublayer's normed input.
"""

import gc
import json
import math
import os
import re
import time
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from common.console import UserError, begin_log, launch, say, warn
from common.coord_check import CoordCheck, CoordCheckFlags
from common.flags import parse
from data.flags import TextFlags

# ---- Config and presets ----


@dataclass(kw_only=True)
class Config(CoordCheckFlags, TextFlags):
    ALIASES: ClassVar = {
        "total_iterations": "steps",
        "input_bin": "data",
        "input_val_bin": "val_data",
        "val_loss_every": "val_every",
        "log_wandb": "wandb",
    }
    # -- Run
    preset: Literal["smoke", "cpu", "reference"] | None = None
    """A named set of defaults; typed flags win. Default: reference on CUDA, else cpu."""
    seed: int = 123456789
    log_dir: str = "logs/"
    """If this or --run_name is typed, the run folder is log_dir/run_name."""
    run_name: str = ""
    """Names the run folder, the tracker's run and a coord check's file. Default: the date."""
    resume_from: str | None = None
    """Continue this run folder or checkpoint in place, or as a branch if --out_dir is another folder."""
    load_arg_from_config: bool = False
    """Take untyped flags from the run of --resume_from."""
    load_optim: bool = True
    """With --resume_from: keep the optimizer's state."""
    load_sched: bool = True
    """With --resume_from: keep the schedule. false: warm up and down anew over the remaining steps."""
    start_from_dir: str | None = None
    """Begin a new run at step 0 from the weights and model flags of this run, checkpoint or export."""
    # -- Logs and checkpoints
    val_every: int = 125
    save_every: int = 1000
    wandb_project: str = "dragon_v1.5"
    val_iterations: int = 50
    """Global batches in a validation, from the start of the validation data."""
    inspect_every: int = 0
    """Steps between rows of every parameter's statistics in inspect.jsonl; 0 is never."""
    # -- Hardware
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """fsdp shards within a machine and replicates across machines. auto: where a replica would crowd the device."""
    activation_checkpointing: bool = False
    """Keep only each block's input and recompute the rest in the backward pass."""
    kernels: Literal["auto", "fast", "plain"] = "auto"
    """fla-core, FlexAttention and grouped matmuls. Each must match its plain twin at start-up. auto: on CUDA only."""
    compile_dynamic: bool = False
    """Compile for dynamic shapes."""
    fused_loss_computation: bool = False
    """Compute the loss in pieces, and again in the backward pass, so that the logits are never whole."""
    # -- Batches
    batch_size: int = 512
    """Rows in a step, over all ranks."""
    device_batch_size: int | None = None
    """At most this many rows in a micro-step. Default: an even split into at most 16,384 tokens."""
    sequence_length: int = 1024
    """Targets in a row."""
    dataset_type: Literal["hf", "mg"] | None = None
    """Insist on llm.c shards (hf) or a Megatron .bin (mg). Default: detect the format."""
    bos_id: int | None = None
    """The token that starts a document. Default: the tokenizer's."""
    intra_doc_masking: bool = False
    """Let nothing cross a document's start: attention, states, convolutions, shifts or n-grams."""
    patch_level_training: bool = False
    """Average each run of tokens into one position, which predicts all tokens of the next run."""
    patch_level_training_size: int = 4
    """Tokens in a patch."""
    # -- Shape
    d_model: int = 768
    """Width of the residual stream."""
    layers_config: str = 4 * "lrdlr"
    """One letter a layer; see above."""
    expand_factor: int = 2
    """A mixer's inner width over --d_model."""
    n_heads: int | None = None
    """Query heads. Default: expand_factor * d_model / head_dim."""
    head_dim: int | None = None
    """Width of a head. Default: from --n_heads, else the largest of 128, 64, 32, 16 that gives an even count."""
    n_kv_heads: int | None = None
    """Key and value heads. Default: --n_heads."""
    # -- Norms
    eps_rmsnorm: float = 1e-6
    """Added to the mean square."""
    normalization_type: Literal["rmsnorm", "seednorm"] = "rmsnorm"
    """seednorm makes the gain of every norm but the head norm depend on its input."""
    zero_centered_gamma: bool = False
    """Store each gain less 1, so that decay pulls it to 1."""
    seednorm_type: Literal[1, 2, 3, 4] = 1
    """The gain: 1 tanh(x.b) a + g; 2 the same with b a matrix; 3 tanh(W W x) + g; 4 SiLU(W W x + 1.15)."""
    seednorm_rank: int = 1
    """Rank of seednorm types 3 and 4."""
    final_norm: bool = True
    """Norm the stream before the head."""
    layer_norm_scaling: bool = False
    """Divide layer i's normed inputs by sqrt(i + 1)."""
    mixer_gn: bool = True
    """RMSNorm over each head of a mixer's output."""
    # -- Output gates
    gate_attn: bool = False
    """Gate attention's output."""
    gate_gdn: bool = True
    """Gate the output of g, k, 2, 3 and a hybrid's recurrent half."""
    gate_type: Literal["elementwise", "headwise", "kimi"] = "elementwise"
    """A gate for each channel, for each head, or for each channel through a low rank."""
    gate_act: Literal["silu", "sigmoid"] = "silu"
    """The gate's activation."""
    zero_centered_gate: bool = False
    """Add 1.15 inside the gate, so that SiLU of it starts near 1."""
    gate_before_norm: bool = True
    """Gate, then head norm; false is the other order."""
    legacy_gate: bool = False
    """Gate g, k, 2 and 3 as their papers do, in place of --gate_gdn."""
    # -- Attention
    rope_type: Literal["rope", "p-rope", "none", ""] = "rope"
    """Rotate all of q and k by position, the fastest 75% of their channels, or none."""
    rope_theta: float = 10_000.0
    """RoPE's base; 0 switches it off."""
    swa_window_size: int = 1024
    """Keys that a local letter sees, its own included."""
    softcap_attn: float = 0.0
    """Squash attention's logits into (-c, c); 0 is off."""
    qk_norm: bool = True
    """Norm each head's q and k."""
    scalable_softmax: bool = True
    """Scale q by a learned multiple of the log of the number of visible keys (d f v T V A c)."""
    resformer: bool = False
    """Mix the values of the first f, T or A layer into those of the later ones."""
    xsa: bool = False
    """Remove from attention's output its part along the token's own value."""
    token_shift_attn: bool = False
    """Blend each key and value with the previous token's."""
    token_conv1d_attn: bool = False
    """Short convolution and SiLU on attention's q, k and v."""
    num_signal_heads_diff: int | None = None
    """Signal heads of f, T, A, v and V; the rest are noise heads. Default: half."""
    shrink_qk_da: int = 2
    """Queries and keys of f, T and A are this many times narrower than values."""
    tpa_rank: int = 2
    """Rank of tensor-product keys and values (t T V)."""
    mla_kv_rank: int = 128
    """Width of A's latent."""
    cca_seq_kernel_size: int = 4
    """Taps of c's two convolutions."""
    # -- Sparse attention
    nsa_topk: int = 16
    """Blocks that n and b select."""
    nsa_block_size: int = 64
    """Tokens in a block of n and b."""
    nsa_window_size: int = 512
    """Window of n's third branch."""
    dsa_topk: int = 512
    """Keys that s and m select."""
    dsa_q_lora_rank: int = 128
    """Rank of the queries of s's indexer."""
    num_attention_heads_indexer: int = 8
    """Heads of s's indexer."""
    head_dim_indexer: int = 32
    """Width of a head of s's indexer."""
    # -- Delta rule (g, k, hybrids)
    n_heads_gdn: int | None = None
    """Query heads. Default: as attention, or what keeps its total width."""
    n_kv_heads_gdn: int | None = None
    """Key and value heads. Default: --n_heads_gdn."""
    head_dim_gdn: int | None = None
    """Width of a value head. Default: as attention, or what keeps its total width."""
    shrink_qk_gdn: int = 2
    """Queries and keys are this many times narrower than values."""
    rope_gdn: Literal["rope", "srope"] | None = None
    """Rotate q and k by angles that depend on the data; both names mean the same. Default: off."""
    token_shift_gdn: bool = False
    """Blend each key and value with the previous token's."""
    token_conv1d_gdn: bool = True
    """Short convolution and SiLU on q, k and v."""
    kda_num_v_heads: int | None = None
    """Value heads of k, a multiple of --n_heads_gdn. Default: --n_kv_heads_gdn."""
    kda_allow_neg_eigval: bool = False
    """Let k's write strength reach 2, so that its transitions can reflect."""
    # -- Mamba (2, 3, M)
    mamba_d_state: int = 128
    """Width of B and C."""
    mamba_headdim: int = 64
    """Width of a head."""
    mamba_ngroups: int = 1
    """Groups of heads that share B and C."""
    mamba_mimo_dim: int = 4
    """Rank of M."""
    mamba3_rope: bool = True
    """Rotate B and C by angles that depend on the data."""
    mamba3_remove_BC_bias: bool = False
    """Leave out the per-head biases of B and C."""
    mamba3_is_id_rms: bool = True
    """Norm B and C."""
    mamba3_derf: bool = False
    """Use a learned erf in place of that norm."""
    mamba3_remove_conv: bool | None = None
    """Leave out the short convolution. Default: 2 has it, 3 and M do not."""
    mamba3_is_A_dd: bool = True
    """Let the decay rate A depend on the data."""
    mamba3_add_trapezoid: bool = True
    """Write a blend of this token and the previous one to the state."""
    mamba3_postgate_norm: bool = False
    """Norm all channels after the gate."""
    # -- MLP
    mlp_type: Literal["simple", "gated", "fan"] = "simple"
    """Squared ReLU, SwiGLU, or squared ReLU beside sines and cosines."""
    mlp_expand: float = 4.0
    """The MLP's width over --d_model."""
    intermediate_size: int | None = None
    """The MLP's width, in place of --mlp_expand."""
    fan_periodic_ratio: float = 0.2
    """The share of a fan MLP's channels that are periodic."""
    mlp_linking: bool = False
    """Blend 16 hidden activations of each dense MLP into the next one's input."""
    layers_mlp_config: str = ""
    """A letter a layer: d dense, m experts. Default: all m with --moe, else all d."""
    layers_stem_config: str = ""
    """A digit a layer: 1 gates that dense MLP with a table indexed by the token (STEM)."""
    # -- Mixture of experts
    moe: bool = False
    """Routed experts in place of the MLP."""
    moe_router_type: Literal["classic", "dragon"] = "classic"
    """One matrix, or a small MLP whose state passes from layer to layer."""
    moe_num_routed_experts: int = 2
    """Experts in a layer."""
    moe_num_active_experts: int = 1
    """Experts that each token visits."""
    moe_routed_scaling_factor: float = 2.5
    """Multiplies the routed experts' output."""
    moe_routed_intermediate_size: int = 768
    """Hidden width of a routed expert."""
    moe_shared_intermediate_size: int = 768
    """Hidden width of the expert that every token visits; 0 is none."""
    moe_routed_input_dim: int | None = None
    """The routed experts read and write a latent of this width. Default: the stream itself."""
    # -- Residual stream
    geodesic_update: bool = False
    """Turn the stream towards each sublayer's output, keeping its length."""
    ddl_type: Literal["", "vdim1", "extended", "expanded", "ec"] = ""
    """Deep delta learning on one column, or on four (the last three names)."""
    vwn: bool = False
    """Virtual width: the stream is n slots of width d_model / m."""
    vwn_m: int = 2
    """Slots that make up a sublayer's input."""
    vwn_n: int = 3
    """Slots in the stream."""
    vwn_dynamic: bool = True
    """Let the mixing of slots depend on the data."""
    prores: bool = False
    """Fade the layers in, the shallow ones first."""
    cosnet: bool = False
    """Add a low-rank cosine network beside every hidden matrix."""
    cosnet_rank: int = 64
    """Its rank."""
    # -- Embeddings and head
    use_value_embedding: bool = False
    """Add a table indexed by the token to a mixer's values."""
    layers_ve_config: str = ""
    """A digit a layer: 1 has a value embedding. Default: every layer that can."""
    ngram_embeddings: bool = False
    """Average hashed n-gram embeddings into the token's own."""
    ngram_embeddings_neighbor: int = 4
    """The longest n-gram."""
    ngram_embeddings_channels: int = 4
    """Tables for each length of n-gram."""
    ngram_embeddings_ratio: int = 15
    """Rows of each table over the vocabulary."""
    normalize_embeddings: bool = False
    """Scale embeddings to length sqrt(d_model). On by default with --geodesic_update."""
    normalize_embeddings_ngpt: bool = False
    """Scale embeddings to length 1."""
    tie_lm_head: bool = False
    """Use the embedding as the head."""
    reduce_lm_head: int = 0
    """Factor the head through this width; 0 is off."""
    normalize_lm_head: bool = False
    """Logits are cosines times a learned temperature."""
    logits_scaling_ngpt: bool = False
    """A learned factor for each logit."""
    # -- Parametrisation
    use_uscaling: bool = False
    """u-muP: unit-scale weights, with the width in the forward pass and the rates."""
    uscaling_tau: float = 0.2
    """u-muP: each sublayer's share of the stream's variance."""
    use_completed_p: bool = False
    """Complete(d)-P: scale init, rates, decay and epsilon from a base run's width, depth, batch and length."""
    completed_p_alpha: float = 0.5
    """Sublayers are multiplied by (depth / base_depth) to the minus this."""
    base_width: int | None = None
    """--d_model of the base run; adamh and ademamixh read it too. Default: 256."""
    base_expert_width: float | None = None
    """The base's --moe_routed_intermediate_size. Default: a typed width grew with --d_model, a default one did not."""
    base_shared_width: float | None = None
    """The same for --moe_shared_intermediate_size."""
    base_latent_width: float | None = None
    """The same for --moe_routed_input_dim."""
    base_mlp_width: float | None = None
    """The same for --intermediate_size."""
    base_depth: int | None = None
    """Layers of the base run. Default: this run's."""
    base_batch_size: int | None = None
    """Tokens in a step of the base run. Default: this run's."""
    base_dataset_size: int | None = None
    """Tokens in the whole base run. Default: this run's."""
    base_routed_experts: int | None = None
    """Experts of the base run. Default: this run's."""
    completed_p_wd_other: bool = True
    """Complete(d)-P: embeddings and vectors decay too."""
    completed_p_beta_scaling: bool = False
    """Complete(d)-P: scale each 1 - beta with the batch and the run's length."""
    completed_p_experts_scaling: Literal["none", "linear", "sqrt"] = "none"
    """Complete(d)-P: how the experts' rate grows with their number."""
    uscaling_mult_embed: float = 0.0
    """u-muP: multiplies the rate of tables; 0 means 1."""
    uscaling_mult_scalar: float = 0.0
    """u-muP: multiplies the rate of vectors; 0 means 1."""
    uscaling_mult_head: float = 0.0
    """u-muP: multiplies the rate of the head; 0 means 1."""
    init_std: float | None = None
    """Of matrices and tables. Default: 0.006; 1 under u-muP; 1 / sqrt(base_width) with adamh and ademamixh."""
    init_gpt2: bool = False
    """Divide the std of each sublayer's output matrix by sqrt(2 * layers)."""
    # -- Optimizer
    optim: Literal[
        "adamw", "ademamix", "muon", "muon_moonlight", "normuon", "muon_modded",
        "adamh", "ademamixh", "spam", "stable-spam", "splus",
    ] = "adamw"  # fmt: skip
    """The Muon family, the two hyperball forms (...h) and splus take the matrices; an Adam-type rule takes the rest."""
    learning_rate: float | None = None
    """Peak rate of hidden matrices. Default: 1e-3, or what suits the optimizer and the parametrisation."""
    learning_rate_scalar: float | None = None
    """Peak rate of vectors. Default: --learning_rate; 1e-3 beside hyperball and splus."""
    learning_rate_embed: float | None = None
    """Peak rate of tables. Default: --learning_rate; 1e-3 beside hyperball and splus."""
    learning_rate_head: float | None = None
    """Peak rate of the head. Default: --learning_rate; 1e-3 beside splus."""
    learning_rate_expert: float | None = None
    """Peak rate of routed experts. Default: --learning_rate."""
    scalar_proj_as_hidden_matrix: bool = True
    """Projections to one number a head are hidden matrices. false: they take the vectors' rate and no decay."""
    weight_decay: float = 0.0
    """Weights shrink by rate * this in a step; under u-muP by this alone, at the peak."""
    wd_emb: bool = False
    """Tables decay too."""
    wd_ngram: bool = False
    """N-gram tables decay too."""
    seednorm_wd: bool = True
    """Seednorm's vectors a and b decay too."""
    vwn_wd_alpha_beta: bool = False
    """The scales of virtual width's dynamic mixing decay too."""
    adam_beta1: float = 0.9
    """Decay of the gradient's average."""
    adam_beta2: float = 0.95
    """Decay of the squared gradient's average."""
    adam_beta3: float = 0.999
    """Final decay of AdEMAMix's slow average."""
    adam_eps: float = 1e-8
    """Added to Adam's denominator."""
    alpha_ademamix: float = 8.0
    """Final weight of AdEMAMix's slow average."""
    alpha_normalize: bool = False
    """Divide AdEMAMix's direction by 1 + that weight."""
    grad_norm_clip: float = 1.0
    """Clip the global gradient to this norm; 0 is off."""
    second_order_optim: Literal["snoo"] | None = None
    """snoo: an outer Nesterov step on the weights' drift. Default: off."""
    second_order_lr: float = 0.68
    """SNOO's rate."""
    second_order_momentum: float = 0.37
    """SNOO's momentum."""
    second_order_interval: int = 25
    """Steps between SNOO's steps."""
    moe_bias_update_rate: float = 1e-3
    """How far each step moves a router's bias towards an even load."""
    # -- Schedules
    warmup_iters: int | None = None
    """Steps of warm-up. Default: a fifth of the run, at most 200."""
    warmdown_iters: int | None = None
    """Steps of warm-down. Default: a fifth of the run."""
    warmdown_type: Literal["linear", "cosine", "1-sqrt"] = "linear"
    """The warm-down's shape."""
    slw_warmup_iters: float = 0.0
    """The fraction of the run over which every attention window grows; 0 is off."""
    slw_start: int = 8
    """The first window."""
    slw_end: int | None = None
    """The last window. Default: --sequence_length."""
    slw_increment: int = 64
    """The window is rounded up to a multiple of this."""
    complete_slw: bool = False
    """Cut rows into pieces of the window's length, for recurrent layers too."""
    slw_window: int = 0
    """A fixed window for all attention, without warm-up; 0 is none."""
    prores_warmup_iters: int = 1000
    """--prores fades layer i in over (i + 1) times this many steps."""
    geo_loss_coeff: float = 0.0
    """Weight of a loss on the angle between the head's input and the target's embedding."""
    geo_loss_offset_iters: int = 0
    """Steps before that loss begins."""
    geo_loss_warmup_iters: int = 0
    """Steps over which its weight rises."""
    geo_loss_decay_iters: int = 0
    """Last steps over which its weight falls to 0."""

    @property
    def n_layers(self) -> int:
        return len(self.layers_config)

    @property
    def patch(self) -> int:
        return self.patch_level_training_size if self.patch_level_training else 1

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.sequence_length * self.patch

    @property
    def parametrization(self) -> str:
        return "u-muP" if self.use_uscaling else "Complete(d)-P" if self.use_completed_p else "standard"

    def settled(self, name: str) -> bool:
        """Typed, or taken from an earlier run."""
        return self.typed(name) or name in self.chosen

    def has(self, letters: str) -> bool:
        return any(letter in self.layers_config for letter in letters)

    def size(self, name: str) -> int:
        """A derived flag, once `resolve` has given it a value."""
        return getattr(self, name)

    def widening(self, name: str) -> float | None:
        """One of BASE_WIDTHS over the base run's. None if it is not set."""
        return self.size(name) / self.size(BASE_WIDTHS[name]) if self.size(name) else None


# The flags from --d_model to --base_depth decide what the weights mean: a resume may not change them.
FLAGS = [f.name for f in fields(Config)]
MODEL_FLAGS = FLAGS[FLAGS.index("d_model") : FLAGS.index("base_depth") + 1]
BASE_WIDTHS = {
    "moe_routed_intermediate_size": "base_expert_width",
    "moe_shared_intermediate_size": "base_shared_width",
    "moe_routed_input_dim": "base_latent_width",
    "intermediate_size": "base_mlp_width",
}
MUON = ("muon", "muon_moonlight", "normuon", "muon_modded")
HYPERBALL = ("adamh", "ademamixh")
MICRO_BATCH_TOKENS = 16_384  # the reference model then peaks at 42 GB

PRESETS: dict[str, dict[str, Any]] = {
    "smoke": dict(
        layers_config="lrd", d_model=64, head_dim=16, sequence_length=64, batch_size=8,
        steps=20, val_every=20, val_iterations=8, compile=False, swa_window_size=32, slw_increment=8,
        mla_kv_rank=16, nsa_topk=4, nsa_block_size=8, nsa_window_size=16, dsa_topk=16, dsa_q_lora_rank=16,
        num_attention_heads_indexer=2, head_dim_indexer=8, mamba_d_state=16, mamba_headdim=16, mamba_mimo_dim=2,
        moe_routed_intermediate_size=64, moe_shared_intermediate_size=64, cosnet_rank=8, prores_warmup_iters=5,
    ),
    "cpu": dict(
        layers_config="lrd", d_model=128, head_dim=32, sequence_length=128, batch_size=16,
        val_every=250, val_iterations=16, save_every=250, compile=False, swa_window_size=64, slw_increment=16,
        mla_kv_rank=32, nsa_topk=4, nsa_block_size=16, nsa_window_size=32, dsa_topk=32, dsa_q_lora_rank=32,
        num_attention_heads_indexer=4, head_dim_indexer=16, mamba_d_state=32, mamba_headdim=32, mamba_mimo_dim=2,
        moe_routed_intermediate_size=128, moe_shared_intermediate_size=128, cosnet_rank=16, prores_warmup_iters=50,
    ),
    "reference": dict(d_model=1024),
}  # fmt: skip

if __name__ == "__main__":
    typed_config = parse(Config, __doc__)  # answers --help and a mistyped flag before the slow imports
    gc.disable()  # until `launch`

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common import checkpoints, twins
from common.allocator import keep_freed_memory
from common.batches import IGNORE, Batches, check_divides, validation_batches
from common.devices import LossScale, Machine, pick_device, put
from common.files import read_json, replacing, writing
from common.folder import FORMAT, public
from common.guard import Guard, clip, total_norm
from common.metrics import read_rows
from common.opaque import opaque
from common.run import Run, show_flags
from common.schedules import wsd
from common.state import Saved, TorchState, check_shapes, load_weights, model_tensors
from common.weights import Weights
from data.corpus import Corpus
from data.corpus import load as load_corpus


def refuse(condition: object, message: str) -> None:
    if condition:
        raise UserError(message)


def divide(whole: int, part: int, what: str, by: str) -> int:
    refuse(whole % part, f"{what} ({whole}) must be a multiple of {by} ({part}); change one of them")
    return whole // part


def resolve(cfg: Config) -> None:
    """Give each untyped flag its value, and refuse what cannot work. The layers check their own shapes."""
    preset = PRESETS[cfg.preset or "reference"]
    cfg.fill(**preset)
    if cfg.vocab_size is None:  # until `main` has seen the data
        cfg.fill(vocab_size=50257 if preset is PRESETS["reference"] else 261)
    check_ranges(cfg)

    def chosen(name: str) -> int:  # a size typed as 0 asks for the default
        return (getattr(cfg, name) or 0) if cfg.settled(name) else 0

    def derive(**sizes: float) -> None:
        cfg.fill(**sizes)
        vars(cfg).update({name: value for name, value in sizes.items() if not getattr(cfg, name)})

    def split(total: int, heads: str, width: str, default_width: int) -> tuple[int, int]:
        H, d = chosen(heads), chosen(width) or (0 if chosen(heads) else default_width)
        H = H or divide(total, d, "the mixers' width, --expand_factor * --d_model", f"--{width}")
        d = d or divide(total, H, "the mixers' width, --expand_factor * --d_model", f"--{heads}")
        derive(**{heads: H, width: d})
        return H, d

    inner = cfg.expand_factor * cfg.d_model
    widths = [d for d in (preset.get("head_dim", 128), 128, 64, 32, 16) if inner % (2 * d) == 0]
    H, d = split(inner, "n_heads", "head_dim", widths[0] if widths else 16)
    H_gdn, _ = split(H * d, "n_heads_gdn", "head_dim_gdn", d)
    derive(n_kv_heads=H, n_kv_heads_gdn=H_gdn, slw_end=cfg.sequence_length, base_width=256, base_depth=cfg.n_layers)
    derive(base_batch_size=cfg.batch_tokens, base_dataset_size=cfg.batch_tokens * max(1, cfg.steps))
    derive(base_routed_experts=cfg.moe_num_routed_experts)
    for name, base in BASE_WIDTHS.items():
        if width := cfg.size(name):
            derive(**{base: width * cfg.size("base_width") / cfg.d_model if cfg.settled(name) else width})
    cfg.fill(moe="m" in cfg.layers_mlp_config, use_value_embedding="1" in cfg.layers_ve_config)
    cfg.fill(gate_gdn=not cfg.legacy_gate)
    cfg.fill(normalize_embeddings=cfg.geodesic_update and not cfg.normalize_embeddings_ngpt)

    def default(**values: float) -> None:  # as `derive`, for flags whose 0 means 0
        cfg.fill(**values)
        vars(cfg).update({name: value for name, value in values.items() if getattr(cfg, name) is None})

    up, down = ramps(cfg, cfg.steps)
    default(warmup_iters=up, warmdown_iters=down)
    default(learning_rate=default_rates(cfg.values())["learning_rate"])
    default(**default_rates(cfg.values()))
    std = 1.0 if cfg.use_uscaling else 0.06 if cfg.preset == "smoke" else 0.006
    default(init_std=cfg.size("base_width") ** -0.5 if cfg.optim in HYPERBALL else std)
    check_combinations(cfg)


def default_rates(flags: dict[str, Any]) -> dict[str, float]:
    """--learning_rate's default, and those of the classes' rates at its value in `flags`."""
    # The smoke run is so short that it needs larger steps, from larger weights, to learn anything.
    optim, adam_rate = flags["optim"], 8e-3 if flags["preset"] == "smoke" else 1e-3
    usual = {"adamh": 0.01, "ademamixh": 0.01, "splus": 0.2}.get(optim, adam_rate)
    if flags["use_uscaling"]:
        usual = 0.06 if optim in MUON else 0.25
    rate = flags["learning_rate"] or 0.0
    companion = adam_rate if optim in (*HYPERBALL, "splus") else rate
    return {
        "learning_rate": usual / 5 if optim == "muon_modded" else usual,
        "learning_rate_scalar": companion,
        "learning_rate_embed": companion,
        "learning_rate_head": companion if optim == "splus" else rate,
        "learning_rate_expert": rate,
    }


def check_ranges(cfg: Config) -> None:
    cfg.require(
        "d_model expand_factor batch_size device_batch_size sequence_length val_iterations patch_level_training_size "
        "seednorm_rank swa_window_size num_signal_heads_diff shrink_qk_da tpa_rank mla_kv_rank cca_seq_kernel_size "
        "nsa_topk nsa_block_size nsa_window_size dsa_topk dsa_q_lora_rank num_attention_heads_indexer head_dim_indexer "
        "shrink_qk_gdn kda_num_v_heads mamba_d_state mamba_headdim mamba_ngroups mamba_mimo_dim mlp_expand vwn_m vwn_n "
        "intermediate_size moe_num_routed_experts moe_num_active_experts moe_routed_intermediate_size cosnet_rank "
        "moe_routed_scaling_factor ngram_embeddings_channels ngram_embeddings_ratio second_order_interval slw_start "
        "slw_increment prores_warmup_iters init_std eps_rmsnorm adam_eps",
        lambda x: x > 0,
        "above 0",
    )
    numbers = [name for name, value in cfg.values().items() if type(value) in (int, float)]
    cfg.require(" ".join(numbers), lambda x: x >= 0, "0 or more")
    cfg.require("adam_beta1 adam_beta2 adam_beta3 second_order_momentum", lambda x: x < 1, "below 1")
    cfg.require("uscaling_tau fan_periodic_ratio", lambda x: 0 < x < 1, "between 0 and 1")
    cfg.require("slw_warmup_iters", lambda x: x <= 1, "a fraction of the run, at most 1")
    cfg.require("ngram_embeddings_neighbor", lambda n: n >= 2, "2 or more")
    cfg.require("layers_config", lambda text: text and set(text) <= set(LETTERS), f"made of {''.join(LETTERS)}")
    for name, letters in (("layers_mlp_config", "dm"), ("layers_stem_config", "01"), ("layers_ve_config", "01")):
        text = getattr(cfg, name)
        rule = f"one of {' or '.join(letters)} for each of the {cfg.n_layers} layers"
        refuse(text and (len(text) != cfg.n_layers or set(text) - set(letters)), f"--{name} must be {rule}, not {text}")


def check_combinations(cfg: Config) -> None:
    mup = "use_uscaling" if cfg.use_uscaling else "use_completed_p"
    for names, why in [
        ("use_uscaling use_completed_p", "a run has one parametrisation"),
        ("geodesic_update ddl_type vwn", "each replaces the residual stream"),
        ("normalize_embeddings normalize_embeddings_ngpt", "they set different lengths"),
        ("tie_lm_head reduce_lm_head", "a tied head has the embedding's shape"),
        ("use_uscaling layer_norm_scaling", "u-muP needs unit-scale inputs"),
        (f"{mup} cosnet", "cosnet's rates are for the standard parametrisation"),
        (f"{mup} init_gpt2", "the parametrisation sets the init"),
        ("resume_from start_from_dir", "one continues a run and the other begins one"),
        ("resume_from coord_check", "a coord check records a run's first steps"),
        ("slw_window slw_warmup_iters", "the window is either fixed or growing"),
        ("patch_level_training intra_doc_masking", "a patch can span two documents"),
        ("patch_level_training use_value_embedding", "a patch has no one token to look up"),
    ]:
        on = [f"--{name}" for name in names.split() if getattr(cfg, name)]
        refuse(len(on) > 1, f"{' and '.join(on)} exclude each other: {why}; keep one")
    refuse(
        getattr(cfg, mup) and cfg.optim not in ("adamw", "ademamix", *MUON),
        f"--optim {cfg.optim} has no scaling rules under --{mup}; use adamw, ademamix or the Muon family",
    )
    refuse(
        cfg.use_uscaling and cfg.weight_decay > 0.01,
        f"under --use_uscaling, --weight_decay {cfg.weight_decay} is the shrinkage in each step; 1e-4 is usual",
    )
    refuse(
        cfg.patch_level_training and "1" in cfg.layers_stem_config,
        "--patch_level_training and --layers_stem_config exclude each other: a patch has no one token to look up",
    )
    refuse(not cfg.moe and "m" in cfg.layers_mlp_config, "--moe is off but --layers_mlp_config has an m; drop one")
    refuse(
        not cfg.use_value_embedding and "1" in cfg.layers_ve_config,
        "--use_value_embedding is off but --layers_ve_config has a 1; drop one",
    )
    refuse(
        cfg.moe and cfg.moe_num_active_experts > cfg.moe_num_routed_experts,
        f"--moe_num_active_experts exceeds --moe_num_routed_experts ({cfg.moe_num_routed_experts}); lower it",
    )
    if cfg.slw_warmup_iters:
        refuse(cfg.slw_start > cfg.size("slw_end"), f"--slw_start exceeds --slw_end ({cfg.slw_end}); lower it")
    if cfg.complete_slw and (cfg.slw_warmup_iters or cfg.slw_window):
        last = "slw_window" if cfg.slw_window else "slw_end"
        divide(cfg.sequence_length, cfg.size(last), "with --complete_slw, --sequence_length", f"--{last}")
    betas = adam_betas(cfg)
    refuse(min(betas) < 0, "--completed_p_beta_scaling takes a beta below 0; raise --base_batch_size or switch it off")
    refuse("ademamix" in cfg.optim and not betas[0] * betas[2], "AdEMAMix needs --adam_beta1 and --adam_beta3 above 0")


def warn_about_idle_flags(cfg: Config) -> None:
    """Name each typed flag that cannot act in this set-up."""
    ups, completed, hyperball = cfg.use_uscaling, cfg.use_completed_p, cfg.optim in HYPERBALL
    attention, delta, mamba3 = cfg.has("wlrdfTAvVtcCnsmb"), cfg.has("gklrd"), cfg.has("3M")
    gated = (cfg.gate_attn and attention) or (cfg.gate_gdn and not cfg.legacy_gate and cfg.has("gklrd23"))
    kinds = [mlp_kind(cfg, i) for i in range(cfg.n_layers)]
    moe, dense, seednorm = "experts" in kinds, len(kinds) - kinds.count("experts"), cfg.normalization_type == "seednorm"
    decays, snoo = cfg.weight_decay and not hyperball, cfg.second_order_optim
    rotates = cfg.has("wlrfTAvVtcCnsmb")
    scalars = cfg.has("gklrd23MvVnsm") or cfg.ddl_type or (attention and cfg.token_shift_attn)
    expands = cfg.has("23M") or cfg.size("n_heads") * cfg.size("head_dim") == cfg.expand_factor * cfg.d_model
    warned: set[str] = set()
    for acts, why, names in [
        (attention, "without an attention letter", "gate_attn softcap_attn xsa token_shift_attn token_conv1d_attn"),
        (attention or delta, "without attention or a delta rule", "n_heads head_dim"),
        (cfg.has("wlrdfvcCnsmb"), "on these letters", "n_kv_heads"),
        (expands, "beside --n_heads and --head_dim", "expand_factor"),
        (rotates, "on these letters", "rope_type rope_theta"),
        (cfg.rope_type in ("rope", "p-rope") or not cfg.rope_theta, "without a --rope_type", "rope_theta"),
        (cfg.rope_theta or cfg.rope_type in ("none", ""), "with --rope_theta 0", "rope_type"),
        (cfg.has("wlrtC"), "without a local letter (w l r t C)", "swa_window_size"),
        (cfg.has("wlrdfTAvVtnsmb"), "on these letters", "qk_norm"),
        (cfg.has("dfvTVAc"), "without d, f, v, T, V, A or c", "scalable_softmax"),
        (sum(map(cfg.layers_config.count, "fTA")) > 1, "without two layers of f, T or A", "resformer"),
        (cfg.has("fTAvV"), "without f, T, A, v or V", "num_signal_heads_diff"),
        (cfg.has("fTA"), "without f, T or A", "shrink_qk_da"),
        (cfg.has("tTV"), "without t, T or V", "tpa_rank"),
        (cfg.has("A"), "without the letter A", "mla_kv_rank"),
        (cfg.has("c"), "without the letter c", "cca_seq_kernel_size"),
        (cfg.has("nb"), "without n or b", "nsa_topk nsa_block_size"),
        (cfg.has("n"), "without the letter n", "nsa_window_size"),
        (cfg.has("sm"), "without s or m", "dsa_topk"),
        (cfg.has("s"), "without the letter s", "dsa_q_lora_rank num_attention_heads_indexer head_dim_indexer"),
        (delta, "without g, k or a hybrid", "n_heads_gdn n_kv_heads_gdn head_dim_gdn shrink_qk_gdn rope_gdn"),
        (delta, "without g, k or a hybrid", "token_shift_gdn token_conv1d_gdn"),
        (cfg.has("k"), "without the letter k", "kda_num_v_heads kda_allow_neg_eigval"),
        (cfg.has("23M"), "without 2, 3 or M", "mamba_d_state mamba_headdim mamba_ngroups mamba3_remove_conv"),
        (cfg.has("M"), "without the letter M", "mamba_mimo_dim"),
        (mamba3, "without 3 or M", "mamba3_rope mamba3_remove_BC_bias mamba3_is_id_rms mamba3_derf mamba3_is_A_dd"),
        (mamba3, "without 3 or M", "mamba3_add_trapezoid mamba3_postgate_norm"),
        (cfg.mamba3_is_id_rms, "without --mamba3_is_id_rms", "mamba3_derf"),
        (cfg.has("gklrd23"), "without g, k, 2, 3 or a hybrid", "gate_gdn legacy_gate"),
        (not (cfg.legacy_gate and cfg.gate_gdn), "as --legacy_gate replaces it", "gate_gdn"),
        (gated or (cfg.legacy_gate and cfg.has("k") and cfg.gate_type == "kimi"), "without such a gate", "gate_type"),
        (gated, "without --gate_attn or --gate_gdn at work", "gate_act zero_centered_gate gate_before_norm"),
        (cfg.mixer_gn, "without --mixer_gn", "gate_before_norm"),
        (seednorm, "without --normalization_type seednorm", "seednorm_type seednorm_rank seednorm_wd"),
        (cfg.seednorm_type > 2, "with --seednorm_type 1 or 2", "seednorm_rank"),
        (cfg.seednorm_type <= 2, "with --seednorm_type 3 or 4", "seednorm_wd"),
        (cfg.n_layers > 1, "in one layer", "layer_norm_scaling"),
        (dense, "without a dense MLP", "mlp_expand intermediate_size"),
        (cfg.intermediate_size is None, "beside --intermediate_size", "mlp_expand"),
        (set(kinds) != {"stem"}, "when every MLP is a STEM", "mlp_type"),
        ("fan" in kinds or cfg.mlp_type != "fan" or (moe and cfg.moe_shared_intermediate_size), "here", "mlp_type"),
        (cfg.mlp_type == "fan", "without --mlp_type fan", "fan_periodic_ratio"),
        (dense > 1, "without two dense MLPs", "mlp_linking"),
        (moe or not cfg.moe, "as --layers_mlp_config has no m", "moe"),
        (moe, "without --moe", " ".join(name for name in FLAGS if name.startswith("moe_"))),
        (moe, "without --moe", "learning_rate_expert completed_p_experts_scaling base_routed_experts"),
        (cfg.vwn, "without --vwn", "vwn_m vwn_n vwn_dynamic vwn_wd_alpha_beta"),
        (cfg.vwn_dynamic, "without --vwn_dynamic", "vwn_wd_alpha_beta"),
        (cfg.prores, "without --prores", "prores_warmup_iters"),
        (cfg.cosnet, "without --cosnet", "cosnet_rank"),
        (cfg.has("wldfTAvVtcCnsmbgkM"), "on these letters", "use_value_embedding"),
        (cfg.ngram_embeddings, "without --ngram_embeddings", "ngram_embeddings_neighbor ngram_embeddings_channels"),
        (cfg.ngram_embeddings, "without --ngram_embeddings", "ngram_embeddings_ratio wd_ngram"),
        (cfg.geo_loss_coeff, "without --geo_loss_coeff", "geo_loss_offset_iters geo_loss_warmup_iters"),
        (cfg.geo_loss_coeff, "without --geo_loss_coeff", "geo_loss_decay_iters"),
        (ups, "without --use_uscaling", "uscaling_tau uscaling_mult_embed uscaling_mult_scalar uscaling_mult_head"),
        (not (cfg.geodesic_update and ups), "with --geodesic_update", "uscaling_tau"),
        (not ups, "under u-muP; see --uscaling_mult_*", "learning_rate_scalar learning_rate_embed learning_rate_head"),
        (not ups, "under u-muP, where experts take --learning_rate", "learning_rate_expert"),
        (not cfg.tie_lm_head, "with --tie_lm_head", "learning_rate_head uscaling_mult_head"),
        (completed, "without --use_completed_p", " ".join(name for name in FLAGS if name.startswith("completed_p_"))),
        (completed, "without --use_completed_p", "base_depth base_batch_size base_dataset_size base_routed_experts"),
        (completed or hyperball, "without --use_completed_p, adamh or ademamixh", "base_width"),
        (completed or hyperball, "without --use_completed_p, adamh or ademamixh", " ".join(BASE_WIDTHS.values())),
        (moe, "without --moe", "base_expert_width base_shared_width base_latent_width"),
        (dense, "without a dense MLP", "base_mlp_width"),
        *((cfg.size(name), f"without --{name}", base) for name, base in BASE_WIDTHS.items()),
        (cfg.n_layers != cfg.base_depth, "at the base depth; see --base_depth", "completed_p_alpha"),
        (batch_ratio(cfg) != 1, "while the run has as many steps as its base", "completed_p_beta_scaling"),
        (cfg.completed_p_experts_scaling != "none", "without --completed_p_experts_scaling", "base_routed_experts"),
        (cfg.moe_num_routed_experts != cfg.base_routed_experts, "at the base count", "completed_p_experts_scaling"),
        (not hyperball, f"with --optim {cfg.optim}, where nothing decays", "weight_decay"),
        (decays, "without weight decay", "wd_emb wd_ngram seednorm_wd vwn_wd_alpha_beta completed_p_wd_other"),
        (not (completed and cfg.completed_p_wd_other), "beside --completed_p_wd_other", "wd_emb vwn_wd_alpha_beta"),
        (not (completed and cfg.completed_p_wd_other), "beside --completed_p_wd_other", "seednorm_wd"),
        (scalars or (gated and cfg.gate_type == "headwise"), "on these letters", "scalar_proj_as_hidden_matrix"),
        ("ademamix" in cfg.optim, "without AdEMAMix", "adam_beta3 alpha_ademamix alpha_normalize"),
        (snoo, "without --second_order_optim snoo", "second_order_lr second_order_momentum second_order_interval"),
        (
            not snoo or cfg.second_order_interval <= cfg.steps,
            "in fewer --steps than --second_order_interval",
            "second_order_optim second_order_lr second_order_momentum",
        ),
        (
            cfg.geo_loss_offset_iters < max(1, cfg.steps),
            "as --geo_loss_offset_iters outlasts the run",
            "geo_loss_coeff",
        ),
        (cfg.inspect_every <= cfg.steps, "past the last step", "inspect_every"),
        (cfg.warmdown_iters, "without a warm-down", "warmdown_type"),
        (cfg.slw_warmup_iters, "without --slw_warmup_iters", "slw_start slw_end slw_increment"),
        (cfg.slw_warmup_iters or cfg.slw_window, "without --slw_warmup_iters or --slw_window", "complete_slw"),
        (not cfg.complete_slw, "with --complete_slw", "slw_increment"),
        (attention or cfg.complete_slw, "without attention or --complete_slw", "slw_warmup_iters slw_window"),
        (cfg.patch_level_training, "without --patch_level_training", "patch_level_training_size"),
        (cfg.intra_doc_masking, "without --intra_doc_masking", "bos_id"),
        (cfg.compile, "without --compile", "compile_dynamic"),
        (cfg.resume_from, "without --resume_from", "load_arg_from_config load_optim load_sched"),
        (not cfg.start_from_dir, "with --start_from_dir", "init_std init_gpt2"),
        (not cfg.coord_check, "in a coord check", "val_iterations"),
    ]:
        if not acts:
            cfg.idle(" ".join(name for name in names.split() if name not in warned), why)
            warned.update(names.split())
    for name in ("swa_window_size", "nsa_window_size", "slw_window", "dsa_topk"):
        if cfg.typed(name) and name not in warned and cfg.size(name) >= cfg.sequence_length:
            warn(f"--{name} {cfg.size(name)} hides no key in rows of {cfg.sequence_length} tokens")


# ---- Parameters and small layers ----

Init = float | Callable[[Tensor], object]  # a constant, or a function that fills a tensor in place


@dataclass(frozen=True)
class Role:
    """What a parameter is. `rule_for` turns that into its init, optimizer, rate and decay; names play no part."""

    kind: Literal["embed", "head", "hidden", "expert", "vector"] = "vector"
    init: Init | None = None  # None: normal, with the parametrisation's std
    widening: float | None = None  # fan-in over the base run's. None: as d_model. 1: a constant, such as a rank
    decays: bool | None = None  # None: as its kind does
    scalar: bool = False  # projects to one number a head
    adam: bool = False  # never Muon's or SPlus's
    output: bool = False  # writes to the stream
    cosnet: bool = False
    qk: bool = False  # a gain that all heads share
    in_block: bool = True
    std_factor: float = 1.0
    rate_factor: float = 1.0


def parameter(*shape: int, **role: Any) -> nn.Parameter:
    """A parameter with a `Role` and, until `materialize`, no memory. A scalar has the shape (1,), for FSDP."""
    weight = nn.Parameter(torch.empty(shape or (1,), device="meta"))
    weight.role = Role(**role)  # type: ignore[attr-defined]
    return weight


def wide(x: Tensor) -> Tensor:
    """In fp32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def narrow(x: Tensor) -> Tensor:
    """In the precision of the matmuls."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def full_precision(x: Tensor) -> AbstractContextManager:
    return torch.autocast(x.device.type, enabled=False)


def autocast(machine: Machine) -> torch.autocast:
    """Without autocast's cache, which would keep a whole cast model beside FSDP's shards and recomputed blocks."""
    mixed = machine.precision != "fp32"
    return torch.autocast(machine.device.type, machine.dtype if mixed else None, enabled=mixed, cache_enabled=False)


def eager(function: Callable) -> Callable:
    """Keep a function out of compiled graphs. Unlike `torch.compiler.disable`, this imports no compiler."""

    @wraps(function)
    def call(*args: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args)

    return call


class Linear(nn.Module):
    """A hidden matrix without a bias."""

    def __init__(self, cfg: Config, n: int, m: int, **role: Any) -> None:
        super().__init__()
        self.weight = parameter(m, n, kind="hidden", **role)
        self.factor = forward_factor(cfg, "hidden", n)
        self.cosnet = CosNet(cfg, n, m) if cfg.cosnet else None

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight if self.factor == 1 else self.weight * self.factor)
        return y if self.cosnet is None else y + self.cosnet(x)


class CosNet(nn.Module):
    def __init__(self, cfg: Config, n: int, m: int) -> None:
        super().__init__()
        R = cfg.cosnet_rank
        kappa, matrix = min(m, n) / R, partial(parameter, kind="hidden", cosnet=True)
        self.down = matrix(R, n)
        self.mix = matrix(R, R, init=nn.init.xavier_uniform_, rate_factor=kappa**0.45)
        self.up = matrix(m, R, std_factor=2 / R**0.5, rate_factor=kappa**0.6)  # 2: it alone is not halved
        self.frequency = parameter(2, R, init=lambda x: x.uniform_(0.8, 1.2), rate_factor=3)
        self.phase = parameter(2, R, init=lambda x: x.normal_(0, 0.1), rate_factor=5)

    def forward(self, x: Tensor) -> Tensor:
        for matrix, frequency, phase in zip((self.down, self.mix), self.frequency, self.phase, strict=True):
            x = torch.cos(frequency * F.linear(x, matrix) + phase)
        return F.linear(x, self.up)


def low_rank(cfg: Config, n: int, rank: int, m: int, **role: Any) -> nn.Sequential:
    return nn.Sequential(Linear(cfg, n, rank, **role), Linear(cfg, rank, m, widening=1))


class UnitRMS(torch.autograd.Function):
    """`F.rms_norm` in a third of the passes over memory that it takes on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float, rms: float) -> Tensor:
        factor = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.size(-1) + eps).rsqrt() * rms
        y, ctx.length_squared = x * factor, x.size(-1) * rms**2
        ctx.save_for_backward(y, factor)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        y, factor = ctx.saved_tensors
        product = grad * y
        along = product.sum(-1, keepdim=True) / -ctx.length_squared
        return torch.addcmul(grad, y, along, out=product).mul_(factor), None, None


def unit_rms(x: Tensor, eps: float, rms: float = 1.0) -> Tensor:
    """rms * x / sqrt(mean of x^2 + eps)."""
    if twins.fast(x.is_cpu and not torch.compiler.is_compiling()):
        return UnitRMS.apply(wide(x), eps, rms)
    y = F.rms_norm(wide(x), x.shape[-1:], eps=eps)
    return y if rms == 1 else y * rms


def unit_length(x: Tensor, length: float = 1.0) -> Tensor:
    """length * x / sqrt(sum of x^2 + 1e-6)."""
    return unit_rms(x, 1e-6 / x.size(-1), length * x.size(-1) ** -0.5)


def with_gain(x: Tensor, gain: Tensor) -> Tensor:
    """x * gain. Code compiled for a CPU would sum the gain's gradient down whole columns, which defeats the cache."""
    rows = x.numel() // gain.numel()
    if not (x.is_cpu and torch.compiler.is_compiling()) or rows % 16:
        return x * gain
    return (x.reshape(-1, 16, *gain.shape) * gain.expand(rows // 16, 1, *gain.shape)).view(x.shape)


class RMSNorm(nn.Module):
    def __init__(self, cfg: Config, *shape: int, qk: bool = False) -> None:
        super().__init__()
        self.eps, self.offset = cfg.eps_rmsnorm, float(cfg.zero_centered_gamma)
        self.gain = parameter(*shape, init=1 - self.offset, qk=qk)

    def forward(self, x: Tensor) -> Tensor:
        return with_gain(unit_rms(x, self.eps), self.gain + self.offset)


class SeeDNorm(nn.Module):
    """An RMSNorm whose gain depends on its input."""

    def __init__(self, cfg: Config, n: int, qk: bool, widening: float | None) -> None:
        super().__init__()
        self.eps, self.offset, self.form = cfg.eps_rmsnorm, float(cfg.zero_centered_gamma), cfg.seednorm_type
        marked = cfg.seednorm_wd or None
        if self.form != 4:
            self.gain = parameter(n, init=1 - self.offset, qk=qk)
        if self.form <= 2:
            self.alpha = parameter(n, init=1.0, decays=marked, qk=qk)
        if self.form == 1:
            self.beta = parameter(n, init=0.0, decays=marked, qk=qk)
        elif self.form == 2:
            self.proj: nn.Module = Linear(cfg, n, 1, widening=widening, adam=True)
        else:
            self.proj = low_rank(cfg, n, cfg.seednorm_rank, n, widening=widening)

    def forward(self, x: Tensor) -> Tensor:
        x = wide(x)
        z = (x * self.beta).sum(-1, keepdim=True) if self.form == 1 else wide(self.proj(x))
        if self.form == 4:
            return F.silu(z + SILU_CENTRE) * unit_rms(x, self.eps)
        dynamic = z.tanh() * self.alpha if self.form <= 2 else z.tanh()
        return (dynamic + self.gain + self.offset) * unit_rms(x, self.eps)


SILU_CENTRE = 1.15  # E[SiLU(z + 1.15)] is about 1 for a standard normal z


def make_norm(cfg: Config, n: int, *, qk: bool = False, fixed_width: bool = False) -> nn.Module:
    if cfg.normalization_type == "seednorm":
        return SeeDNorm(cfg, n, qk, 1 if qk or fixed_width else None)
    return RMSNorm(cfg, n, qk=qk)


class Reach(NamedTuple):
    """Query t sees the keys from first[b, t] to t: one tensor stands for the window and the documents."""

    first: Tensor  # (B, T)
    span: int  # no query sees more keys
    uneven: bool  # may documents or a growing window hide some of those?
    blocks: Any = None  # the same as FlexAttention's BlockMask


@dataclass
class Context:
    """What the layers of one forward pass share. No module keeps an activation."""

    ids: Tensor  # (B, T)
    pos: Tensor  # (B, T), counted from the start of the token's segment: its row, document or piece of a row
    segmented: bool  # may a row hold more than one segment?
    local: Reach
    whole: Reach
    fast: frozenset[str] = frozenset()  # the fast kernels in use
    cu_seqlens: Tensor | None = None  # the segments' bounds in the flattened batch, for fla-core
    carry: dict[str, Tensor] = field(default_factory=dict)  # from a layer to later ones


def make_context(
    ids: Tensor,
    starts: Tensor | None = None,
    local_window: int | None = None,
    window: int | None = None,
    fast: frozenset[str] = frozenset(),
    growing: Tensor | None = None,
) -> Context:
    """`starts` (B, T) marks the tokens that begin a segment. `window` bounds all attention, and so does `growing`: a
    tensor, so that nothing is compiled again as it changes."""
    B, T = ids.shape
    t = torch.arange(T, device=ids.device).repeat(B, 1)
    pos = t if starts is None else t - (t * starts).cummax(1).values

    def reach(*windows: int | None) -> Reach:
        span = min([T, *filter(None, windows)])
        first = t - (pos if growing is None else pos.minimum(growing - 1)).clamp(max=span - 1)
        uneven = starts is not None or growing is not None
        return Reach(first, span, uneven, block_mask(first) if "flex" in fast else None)

    ctx = Context(ids, pos, starts is not None, reach(local_window, window), reach(window), fast=fast)
    if ctx.segmented and fast & {"gdn", "kda", "scan"}:
        ctx.cu_seqlens = F.pad((pos == 0).flatten().nonzero()[:, 0], (0, 1), value=B * T)
    return ctx


def shift(x: Tensor, pos: Tensor, by: int = 1) -> Tensor:
    """x (B, T, ...) from `by` tokens earlier; 0 before the segment's start."""
    return x.roll(by, 1).masked_fill((pos < by).view(*pos.shape, *[1] * (x.ndim - 2)), 0) if by else x


def laid_out(x: Tensor) -> Tensor:
    """A contiguous x that compiled code must hold in memory. The compiler drops a plain `.contiguous()`."""
    x = x.contiguous()
    if not torch.compiler.is_compiling():
        return x
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(x, x.stride())


class Contiguous(torch.autograd.Function):
    """x, `laid_out`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return laid_out(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class StoredGradient(torch.autograd.Function):
    """x, whose gradient is `laid_out`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return laid_out(grad)


class DepthwiseConv(torch.autograd.Function):
    """The sum of shift(x, by) * taps[by], added up in place. Uncompiled, the plain sum is several times slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, pos: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, taps, pos)
        y = x * taps[0]
        for by in range(1, len(taps)):
            y[:, by:].addcmul_(x[:, :-by] if pos is None else x[:, :-by] * (pos[:, by:, None] >= by), taps[by])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, taps, pos = ctx.saved_tensors
        grad_x, grad_taps = grad * taps[0], [(grad * x).sum((0, 1))]
        for by in range(1, len(taps)):
            later = grad[:, by:] if pos is None else grad[:, by:] * (pos[:, by:, None] >= by)
            grad_x[:, :-by].addcmul_(later, taps[by])
            grad_taps.append((later * x[:, :-by]).sum((0, 1)))
        return grad_x, torch.stack(grad_taps), None


class Conv(nn.Module):
    """A causal convolution over time that mixes channels within groups of `group`; the last tap is the present."""

    def __init__(self, channels: int, taps: int = 4, group: int = 1, bias: bool = False, init: Any = None) -> None:
        super().__init__()
        bound = (taps * group) ** -0.5
        self.weight = parameter(channels, group, taps, init=init or (lambda x: x.uniform_(-bound, bound)))
        self.bias = parameter(channels, init=0.0) if bias else None

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        _, group, taps = self.weight.shape
        flat = x.flatten(2)  # (B, T, channels)
        if group > 1:
            past = torch.stack([shift(flat, ctx.pos, by) for by in reversed(range(taps))], -1)
            past, weight = past.unflatten(2, (-1, group)), self.weight.unflatten(0, (-1, group))
            y = torch.einsum("btgik,goik->btgo", past, weight).flatten(2)
        elif twins.fast(not torch.compiler.is_compiling()):
            newest_first = self.weight[:, 0].T.flip(0).contiguous()
            y = DepthwiseConv.apply(wide(flat), newest_first, ctx.pos if ctx.segmented else None)
        else:
            newest_first = Contiguous.apply(self.weight[:, 0].T.flip(0))  # else gathered again for each token
            now, *past_terms = (with_gain(shift(flat, ctx.pos, by), newest_first[by]) for by in range(taps))
            y = wide(StoredGradient.apply(sum(past_terms, now).to(x.dtype)))  # else larger terms are stored, in fp32
        return (y if self.bias is None else y + self.bias).view(x.shape)

    def activated(self, x: Tensor, ctx: Context, length: float) -> Tensor:
        """Its SiLU, on x (B, T, H, K). Each head gets this length, unless it is 0."""
        if "conv" in ctx.fast and self.bias is None and self.weight.size(1) == 1:
            from common.short_conv import ShortConv

            return ShortConv.apply(x.contiguous(), self.weight[:, 0].T.flip(0).contiguous(), ctx.pos, length)
        y = F.silu(self(x, ctx))
        return unit_length(y, length) if length else y


class TokenShift(nn.Module):
    def __init__(self, cfg: Config, heads: int) -> None:
        super().__init__()
        self.proj = Linear(cfg, cfg.d_model, heads, scalar=True)

    def forward(self, x: Tensor, u: Tensor, ctx: Context) -> Tensor:
        alpha = (wide(self.proj(u)).sigmoid() * (ctx.pos > 0)[..., None])[..., None]  # (B, T, H, 1)
        return alpha * shift(x, ctx.pos) + (1 - alpha) * x


class ValueEmbedding(nn.Module):
    def __init__(self, cfg: Config, heads: int, width: int) -> None:
        super().__init__()
        self.table = parameter(padded_vocab(cfg), heads * width, kind="embed")
        self.scale = parameter(heads, width, init=0.0)

    def forward(self, v: Tensor, ctx: Context) -> Tensor:
        return v + self.scale * F.embedding(ctx.ids, self.table).view(v.shape)


def value_embedding(cfg: Config, i: int, heads: int, width: int) -> ValueEmbedding | None:
    wanted = cfg.use_value_embedding and cfg.layers_ve_config[i : i + 1] != "0"
    return ValueEmbedding(cfg, heads, width) if wanted else None


def padded_vocab(cfg: Config) -> int:
    return -(-cfg.size("vocab_size") // 128) * 128


@opaque  # else compiled code would work them out again for every head and sequence
def cos_and_sin(angles: Tensor) -> list[Tensor]:
    return [angles.cos(), angles.sin()]


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Turn channel j against channel j + K/2 by angles[..., j]. Pairs past the last angle stay."""
    cos, sin = cos_and_sin(angles)
    n = angles.size(-1)
    a, a_rest, b, b_rest = map(wide, x.split([n, x.size(-1) // 2 - n] * 2, -1))
    return torch.cat([(a * cos).addcmul_(b, -sin), a_rest, (b * cos).addcmul_(a, sin), b_rest], -1)


class DataRotation(nn.Module):
    """Angles that add up over a segment: each token turns by its step size times pi tanh(Wu)."""

    def __init__(self, cfg: Config, width: int, flags: str) -> None:
        super().__init__()
        self.proj = Linear(cfg, cfg.d_model, divide(width, 4, f"to be rotated, the width set by {flags}", "four"))

    def forward(self, u: Tensor, dt: Tensor, ctx: Context) -> Tensor:
        turns = dt[..., None] * math.pi * wide(self.proj(u)).tanh()[:, :, None]  # (B, T, H, K/4)
        angles = turns.cumsum(1)
        if ctx.segmented:
            before = torch.arange(u.size(1), device=u.device) - ctx.pos  # the segment's start
            earlier = F.pad(angles, (0, 0, 0, 0, 1, 0))
            angles = angles - earlier.gather(1, before[:, :, None, None].expand_as(angles))
        return angles


# ---- Kernels: attention, two scans and the experts' matmul, each beside its plain twin ----

BLOCK = 128  # queries that attend together
CHUNK = 64  # tokens that a scan takes together
SPAN = 1024  # tokens whose chunks are prepared together: few enough to stay in a CPU's cache


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """(B, T, G, ...) -> (B, T, heads, ...), neighbours sharing."""
    return x if x.size(2) == heads else x.repeat_interleave(heads // x.size(2), dim=2)


def attend(q: Tensor, k: Tensor, v: Tensor, reach: Reach, scale: float, softcap: float = 0.0) -> Tensor:
    """Softmax attention. q is (B, T, H, K); k and v may have fewer heads, and v another width."""
    if twins.fast(q.is_cpu) and not softcap and reach.blocks is None:
        q, k, v = (narrow(repeat_heads(x, q.size(2))).transpose(1, 2).contiguous() for x in (q * scale, k, v))
        return BlockAttention.apply(q, k, v, reach.first, reach.span, reach.uneven).transpose(1, 2)
    V = v.size(-1)
    width = max(q.size(-1), V)  # the fused kernels want one width; zeros change nothing
    v = repeat_heads(v, k.size(2))
    q, k, v = (narrow(x if x.size(-1) == width else F.pad(x, (0, width - x.size(-1)))) for x in (q, k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (B, H, T, width)
    if reach.span == q.size(2) and not reach.uneven and not softcap:
        out = sdpa(q, k, v, scale=scale, is_causal=True)
    elif reach.blocks is not None:
        out = flex(q, k, v, reach.blocks, scale, softcap)
    else:
        out = attend_in_blocks(q, k, v, reach, scale, softcap)
    return out.transpose(1, 2)[..., :V]


def sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if q.dtype != torch.bfloat16 and q.device.type != "cpu":  # only flash attention groups queries without T x T logits
        k, v = (x.repeat_interleave(q.size(1) // k.size(1), dim=1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.size(1) != k.size(1), **options)


def attention_weights(q: Tensor, k: Tensor, visible: Tensor, scale: float, softcap: float, bias: Any = 0) -> Tensor:
    """The softmax itself, for q (B, H, T, K) and k (B, G, S, K). A query that sees nothing gets zeros."""
    logits = wide(q @ k.repeat_interleave(q.size(1) // k.size(1), dim=1).mT) * scale
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    return (logits + bias).masked_fill(~visible, torch.finfo(logits.dtype).min).softmax(-1) * visible


def weigh(weights: Tensor, v: Tensor) -> Tensor:
    return narrow(weights) @ v.repeat_interleave(weights.size(1) // v.size(1), dim=1)


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, reach: Reach, scale: float, softcap: float) -> Tensor:
    """Each block of queries meets only the blocks of keys that it can see, so the cost follows the window."""

    def one_block(q: Tensor, first: Tensor, start: int, *pieces: Tensor) -> Tensor:
        k, v = torch.cat(pieces[: len(pieces) // 2], 2), torch.cat(pieces[len(pieces) // 2 :], 2)
        j = torch.arange(start, start + k.size(2), device=q.device)
        visible = (j >= first[:, None, :, None]) & (j <= j[-q.size(2) :, None])  # (B, 1, queries, keys)
        if softcap:
            return weigh(attention_weights(q, k, visible, scale, softcap), v)
        return sdpa(q, k, v, attn_mask=visible, scale=scale)

    qs, ks, vs, firsts = q.split(BLOCK, 2), k.split(BLOCK, 2), v.split(BLOCK, 2), reach.first.split(BLOCK, 1)
    out = []
    for i in range(len(qs)):
        low = max(0, i * BLOCK + 1 - reach.span) // BLOCK
        args: Any = qs[i], firsts[i], low * BLOCK, *ks[low : i + 1], *vs[low : i + 1]
        far = i - low > 3 and torch.is_grad_enabled()  # kept for the backward pass, long spans would add up to T x T
        out.append(checkpoint(one_block, *args, use_reentrant=False) if far else one_block(*args))
    return torch.cat(out, 2)


def query_blocks(first: Tensor, span: int, uneven: bool) -> Iterator[tuple[slice, slice, bool]]:
    """Each block's queries, the keys that they can see, and whether its weights are kept for the backward pass."""
    for t in range(0, T := first.size(1), BLOCK):
        looked_up = uneven and type(first) is Tensor  # while tracing there are no values, and no shape depends on them
        low, end = int(first[:, t].min()) if looked_up else max(0, t + 1 - span), min(T, t + BLOCK)
        yield slice(t, end), slice(low, end), not uneven and end - low <= 4 * BLOCK


def block_weights(q: Tensor, k: Tensor, first: Tensor, queries: slice, keys: slice) -> Tensor:
    t, scores = torch.arange(q.size(2)), q[:, :, queries] @ k[:, :, keys].mT
    visible = (t[keys] >= first[:, None, queries, None]) & (t[keys] <= t[queries, None])  # (B, 1, queries, keys)
    return scores.add_(torch.where(visible, 0, -math.inf).to(q.dtype)).softmax(-1)


@opaque
def blocks_forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor, span: int, uneven: bool) -> list[Tensor]:
    out, kept = torch.empty_like(v), []
    for queries, keys, keep in query_blocks(first, span, uneven):
        weights = block_weights(q, k, first, queries, keys)
        out[:, :, queries] = weights @ v[:, :, keys]
        if keep:
            kept.append(weights)
    return [out, *kept]


@opaque
def blocks_backward(grad: Tensor, saved: list[Tensor], span: int, uneven: bool) -> list[Tensor]:
    q, k, v, first, *kept = saved
    dq = torch.empty_like(q)
    dk, dv = (torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (k, v))  # long sums
    for queries, keys, keep in query_blocks(first, span, uneven):
        weights = kept.pop(0) if keep else block_weights(q, k, first, queries, keys)
        d_scores = torch._softmax_backward_data(grad[:, :, queries] @ v[:, :, keys].mT, weights, -1, q.dtype)
        dq[:, :, queries] = d_scores @ k[:, :, keys]
        dk[:, :, keys] += d_scores.mT @ q[:, :, queries]
        dv[:, :, keys] += weights.mT @ grad[:, :, queries]
    return [dq, dk.to(k.dtype), dv.to(v.dtype)]


class BlockAttention(torch.autograd.Function):
    """The same for a CPU, where torch's fused kernel takes up to eight times as long in bf16. q is already scaled."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, first: Tensor, span: int, uneven: bool) -> Tensor:
        out, *kept = blocks_forward(q, k, v, first, span, uneven)
        ctx.span, ctx.uneven = span, uneven
        ctx.save_for_backward(q, k, v, first, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *blocks_backward(grad.contiguous(), list(ctx.saved_tensors), ctx.span, ctx.uneven), None, None, None


def block_mask(first: Tensor) -> Any:
    """FlexAttention's lists of partly and wholly visible blocks, worked out without a T x T mask."""
    from torch.nn.attention.flex_attention import BlockMask

    T = first.size(1)
    first = torch.cat([first, first[:, -1:].expand(-1, -T % BLOCK)], 1)
    j = torch.arange(first.size(1) // BLOCK, device=first.device)
    i = j[:, None]
    touched = (j >= first[:, ::BLOCK, None] // BLOCK) & (j <= i)  # (B, query blocks, key blocks)
    whole = (j * BLOCK >= first[:, BLOCK - 1 :: BLOCK, None]) & (j < i)

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[:, None].int()
        return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    def visible(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[b, query]) & (key <= query)

    return BlockMask.from_kv_blocks(*listed(touched & ~whole), *listed(whole), BLOCK, visible, seq_lengths=(T, T))


def allow_recompiles() -> None:
    """Past its limit torch stops compiling, with only a log line; letters and batch shapes add up quickly."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024


@cache
def compiled_flex() -> Callable:
    from torch.nn.attention.flex_attention import flex_attention

    allow_recompiles()  # uncompiled, it holds T x T logits
    return torch.compile(flex_attention, dynamic=False)


def flex(q: Tensor, k: Tensor, v: Tensor, blocks: Any, scale: float, softcap: float) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    def capped(logit: Tensor, *where: Tensor) -> Tensor:
        return softcap * (logit / softcap).tanh()

    kernel: Any = flex_attention if torch.compiler.is_compiling() else compiled_flex()
    return kernel(q, k, v, capped if softcap else None, blocks, scale, enable_gqa=q.size(1) != k.size(1))


def to_chunks(x: Tensor, size: int) -> Tensor:
    """(B, T, H, K) -> (N, B, H, C, K), padded with zeros."""
    if x.size(1) % size:
        x = F.pad(x, (0, 0, 0, 0, 0, -x.size(1) % size))
    return x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()


def from_chunks(x: Tensor, T: int) -> Tensor:
    x = x.permute(1, 0, 3, 2, 4).flatten(1, 2)
    return x if x.size(1) == T else x[:, :T]


def chunk_decays(log_alpha: Tensor, pos: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """How much survives: from token j to token t of a chunk, from before the chunk to t, and from j to the chunk's end.

    Nothing survives a segment's start. That is a mask, as a huge negative log would ruin the cumulative sum; and it
    comes before the exp, whose overflow would put NaN in the backward pass.
    """
    G = to_chunks(log_alpha, size).cumsum(-2)  # (N, B, H, C, 1 or K)
    pos = to_chunks(pos[:, :, None, None], size)  # (N, B, 1, C, 1)
    t = torch.arange(size, device=pos.device)[:, None]
    linked = ((t >= t.T) & (t - t.T <= pos))[..., None]  # (N, B, 1, C, C, 1)
    between = (G[..., None, :] + (-G)[..., None, :, :]).add_(torch.where(linked, 0.0, -math.inf)).exp_()
    return between, G.exp() * (pos > t), (G[..., -1:, :] - G).exp() * linked[..., -1, :, :]


def in_spans(scan: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor, pos: Tensor) -> Tensor:
    """Run a plain scan in fp32 over one span of tokens after another, handing on its state."""
    state, outs = None, []
    with full_precision(pos):
        for span in zip(*(x.split(SPAN, 1) for x in (*map(wide, inputs), pos)), strict=True):
            out, state = scan(*span, state)
            outs.append(out)
    return torch.cat(outs, 1) if len(outs) > 1 else outs[0]


class KeyProducts(torch.autograd.Function):
    """q k^T and k k^T. Autograd would store k's gradient transposed, which slows all the code that then reads it."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(q, k)
        return q @ k.mT, k @ k.mT

    @staticmethod
    def backward(ctx: Any, d_qk: Tensor, d_kk: Tensor) -> tuple[Tensor, Tensor]:
        q, k = ctx.saved_tensors
        with full_precision(q):
            return d_qk @ k, (d_qk.mT @ q).add_((d_kk + d_kk.mT) @ k)


def triangular_inverse(x: Tensor) -> Tensor:
    """(I + L)^-1, where L is x below its diagonal. By halves, since a CPU solves one matrix at a time, and slowly."""
    half, odd = divmod(x.size(-1), 2)
    if odd or half < 8 or not x.is_cpu:
        eye = torch.eye(x.size(-1), dtype=x.dtype, device=x.device)
        return torch.linalg.solve_triangular(x.mT, eye, upper=True, unitriangular=True).mT  # comes out by rows
    first, second = triangular_inverse(torch.stack([x[..., :half, :half], x[..., half:, half:]]))
    inverse = torch.zeros_like(x)
    inverse[..., :half, :half], inverse[..., half:, half:] = first, second
    inverse[..., half:, :half] = (second @ x[..., half:, :half] @ first).neg_()
    return inverse


@opaque
def delta_chunks_forward(state: Tensor, chunks: list[Tensor]) -> list[Tensor]:
    """The outputs and the last state; then each chunk's first state S, errors, corrections c and inverse.

    A token's correction depends on the earlier ones', so c solves (I + L) c = beta (v - k S), where L is kk below its
    diagonal. q and k have decayed from the chunk's start, and k_end to its end, where `keep` of S is left.
    """
    v, kk, q, k, qk, beta, k_end, keep = chunks  # (N, B * H, C, ...)
    inverse = triangular_inverse(kk)
    out, errors, corrections = (torch.empty_like(v) for _ in range(3))
    states = state.new_empty(len(v) + 1, *state.shape)
    states[0] = state
    for n, S in enumerate(states[:-1]):
        error = torch.baddbmm(v[n], k[n], S, alpha=-1, out=errors[n])  # (B * H, C, V)
        c = torch.bmm(inverse[n] * beta[n].mT, error, out=corrections[n])
        torch.bmm(qk[n], c, out=out[n]).baddbmm_(q[n], S)
        torch.mul(S, keep[n], out=states[n + 1]).baddbmm_(k_end[n].mT, c)
    return [out, states[-1].clone(), states, errors, corrections, inverse]


@opaque
def delta_chunks_backward(grad: Tensor, d_state: Tensor, saved: list[Tensor]) -> list[Tensor]:
    q, k, qk, beta, k_end, keep, states, errors, corrections, inverse = saved
    grads = dv, d_kk, dq, dk, d_qk, d_beta, dk_end, d_keep = [torch.empty_like(x) for x in (grad, qk, *saved[:6])]
    for n in reversed(range(len(q))):
        S, c, g = states[n], corrections[n], grad[n]
        torch.bmm(g, S.mT, out=dq[n])
        torch.bmm(g, c.mT, out=d_qk[n])
        torch.bmm(c, d_state.mT, out=dk_end[n])
        d_keep[n] = (S * d_state).sum_to_size(keep[n].shape)
        dc = torch.bmm(qk[n].mT, g).baddbmm_(k_end[n], d_state)
        d_right = torch.bmm(inverse[n].mT, dc, out=dv[n])  # of the system's right side; times beta it is dv
        torch.bmm(d_right, c.mT, out=d_kk[n]).neg_().tril_(-1)
        d_beta[n] = (d_right * errors[n]).sum(-1, keepdim=True)
        torch.bmm(dv[n].mul_(beta[n]), S.mT, out=dk[n]).neg_()
        d_state = (keep[n] * d_state).baddbmm_(q[n].mT, g).baddbmm_(k[n].mT, dv[n], alpha=-1)
    return [d_state, *grads]


class DeltaChunks(torch.autograd.Function):
    """The delta rule from chunk to chunk. Under autograd it would be unrolled, and solve its systems a second time."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, *chunks: Tensor) -> tuple[Tensor, Tensor]:
        out, state, *kept = delta_chunks_forward(state, list(chunks))
        ctx.save_for_backward(*chunks[2:], *kept)
        return out, state

    @staticmethod
    def backward(ctx: Any, grad: Tensor, d_state: Tensor) -> tuple[Tensor, ...]:
        with full_precision(grad):
            return tuple(delta_chunks_backward(grad.contiguous(), d_state, list(ctx.saved_tensors)))


def delta_rule_plain(
    q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor, pos: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    (B, T, H, K), per_channel = q.shape, log_alpha.ndim == 4
    size = min(T, 16 if per_channel else CHUNK if K > CHUNK // 2 else CHUNK // 2)
    between, from_start, to_end = chunk_decays(log_alpha if per_channel else log_alpha[..., None], pos, size)
    q, k, v, beta = (to_chunks(x, size) for x in (q, k, v, beta[..., None]))  # (N, B, H, C, ...)
    if per_channel:
        qk, kk = (torch.stack([q, k], -2) @ (between * k[..., None, :, :]).mT).unbind(-2)
    else:
        qk, kk = (x * between.squeeze(-1) for x in KeyProducts.apply(q, k))  # (N, B, H, C, C)
    chunks = v, beta * kk, q * from_start, k * from_start, qk, beta, k * to_end, from_start[..., -1:, :].mT
    state = v.new_zeros(B * H, K, v.size(-1)) if state is None else state
    out, state = DeltaChunks.apply(state, *(x.flatten(1, 2).contiguous() for x in chunks))
    return from_chunks(out.view_as(v), T), state


def linear_scan_plain(
    q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, pos: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    B, T, G, K = q.shape
    size, (H, V) = min(T, CHUNK), v.shape[2:]
    between, from_start, to_end = (x.unflatten(2, (G, -1)) for x in chunk_decays(log_alpha[..., None], pos, size))
    q, k = to_chunks(q, size), to_chunks(k, size)  # (N, B, G, C, K)
    v = to_chunks(v.reshape(B, T, G, -1), size).unflatten(-1, (-1, V))  # (N, B, G, C, H/G, V)
    within = ((q @ k.mT)[:, :, :, None] * between.squeeze(-1)) @ v.transpose(3, 4)
    # The heads of a group share q and k, so their states sit side by side in one matrix.
    from_start, writes = from_start.transpose(3, 4), (v * to_end.transpose(3, 4)).flatten(1, 2).flatten(-2)
    survives = from_start[:, :, :, -1:].expand(-1, -1, -1, 1, -1, V).flatten(1, 2).flatten(-2)
    state, reads = v.new_zeros(B * G, K, H // G * V) if state is None else state, []
    for q_n, k_n, write, keep in zip(q.flatten(1, 2), k.flatten(1, 2).mT, writes, survives, strict=True):
        reads.append(torch.bmm(q_n, state))
        state = (keep * state).baddbmm_(k_n, write)
    out = (torch.stack(reads).view_as(v) * from_start).add_(within.transpose(3, 4))
    return from_chunks(out.flatten(-2), T).reshape(B, T, H, V), state


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor, ctx: Context) -> Tensor:
    """M' = diag(alpha_t) M, M = M' + beta_t k_t (v_t - M'^T k_t)^T, o_t = M^T q_t.

    q and k are (B, T, H, K), v (B, T, H, V), beta (B, T, H), and log_alpha (B, T, H) or (B, T, H, K).
    """
    if (kernel := "kda" if log_alpha.ndim == 4 else "gdn") not in ctx.fast:
        return in_spans(delta_rule_plain, q, k, v, log_alpha, beta, pos=ctx.pos)
    inputs = narrow(q), narrow(k), narrow(v), log_alpha, beta
    if kernel == "gdn" and not ctx.segmented:
        return GatedDelta.apply(*(x.contiguous() for x in inputs))
    return call_fla(kernel, ctx, 1, *inputs)


def linear_scan(q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, ctx: Context, turns: int = 1) -> Tensor:
    """h = alpha_t h + k_t v_t^T, o_t = h^T q_t. q and k are (B, T, G, K), v (B, T, H, V), log_alpha (B, T, H).

    Each token of `ctx` stands for so many `turns` of T.
    """
    if "scan" in ctx.fast:
        q, k, v = (narrow(repeat_heads(x, v.size(2))) for x in (q, k, v))
        return call_fla("scan", ctx, turns, q, k, v, log_alpha)
    pos = (turns * ctx.pos[..., None] + torch.arange(turns, device=v.device)).flatten(1)
    return in_spans(linear_scan_plain, q, k, v, log_alpha, pos=pos)


@eager  # fla-core's kernels cannot be traced, and the count of documents changes
def call_fla(kernel: str, ctx: Context, turns: int, q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda
    from fla.ops.simple_gla import chunk_simple_gla

    inputs, bounds = [q, k, v, *gates], ctx.cu_seqlens
    if bounds is not None:  # fla-core takes segments as one long row
        inputs, bounds = [x.flatten(0, 1)[None] for x in inputs], bounds if turns == 1 else turns * bounds
    chunked: Any = {"gdn": chunk_gated_delta_rule, "kda": chunk_kda, "scan": chunk_simple_gla}[kernel]
    return chunked(*inputs, scale=1.0, cu_seqlens=bounds)[0].view(v.shape)


@opaque
def gated_delta_forward(q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor) -> list[Tensor]:
    """The output, then what the backward pass would else work out again: the decays summed within each chunk, its
    solved system, that times the keys, the corrections, and the state at its start."""
    if type(q) is not Tensor:  # being traced
        (B, T, H, K), C = q.shape, 64  # fla-core's own chunk, whatever CHUNK is
        shapes = (B, T, H, C), k.shape, v.shape, (B, -(-T // C), H, K, v.size(-1))
        return [torch.empty_like(v), torch.empty_like(log_alpha), *map(v.new_empty, shapes)]
    from fla.ops.gated_delta_rule.chunk import chunk_gated_delta_rule_fwd as forward

    g, out, A, *_, h, w, v_new = forward(q, k, v, log_alpha, beta, 1.0, None, False, disable_recompute=True)
    return [out, g, A, w, v_new, h]


@opaque
def gated_delta_backward(grad: Tensor, saved: list[Tensor]) -> list[Tensor]:
    q, k, v, beta, g, A, w, v_new, h = saved
    if type(q) is not Tensor:
        return [torch.empty_like(x) for x in (q, k, v, g, beta)]
    from fla.ops.gated_delta_rule.chunk import chunk_gated_delta_rule_bwd as backward

    dq, dk, dv, d_beta, dg, *_ = backward(q, k, v, g, beta, A, 1.0, None, grad, None, w=w, v_new=v_new, h=h)
    return [dq.to(q), dk.to(k), dv.to(v), dg.to(g), d_beta.to(beta)]


class GatedDelta(torch.autograd.Function):
    """The two passes inside fla-core's `chunk_gated_delta_rule`, whose own call would cut a compiled block in two."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor) -> Tensor:
        out, *kept = gated_delta_forward(q, k, v, log_alpha, beta)
        ctx.save_for_backward(q, k, v, beta, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(gated_delta_backward(grad.contiguous(), list(ctx.saved_tensors)))


def ranked_scan(q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, ctx: Context) -> Tensor:
    """`linear_scan` where a token writes R times and then reads R times: q, k and v are (B, T, heads, R, width)."""
    R = v.size(3)
    if R == 1:
        return linear_scan(q.squeeze(3), k.squeeze(3), v.squeeze(3), log_alpha, ctx).unsqueeze(3)
    # The ranks take turns as if they were tokens, and only the first one decays the state.
    qs, ks, vs, decays = (x.transpose(2, 3).flatten(1, 2) for x in (q, k, v, F.pad(log_alpha[..., None], (0, R - 1))))
    out = linear_scan(qs, ks, vs, decays, ctx, R).unflatten(1, (-1, R)).transpose(2, 3)
    return out + repeat_heads((q @ k.mT).triu(1), v.size(2)) @ v  # the writes that came after a read's turn


def expert_matmul(x: Tensor, weight: Tensor, counts: Tensor, grouped: bool) -> Tensor:
    """Rows of x, sorted by expert and `counts` for each, times that expert's matrix of `weight` (E, m, n)."""
    x, weight = narrow(x), narrow(weight)
    if grouped and (x.dtype == torch.bfloat16 or not torch.compiler.is_compiling()):  # torch traces it in bf16 only
        return F.grouped_mm(x, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return ExpertLoop.apply(x, weight, counts)


def rows_by_expert(counts: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Reading the counts waits for the device. While tracing there are none to read."""
    return zip(*(x.split(counts.tolist()) for x in tensors), strict=True) if type(counts) is Tensor else iter(())


@opaque
def experts_forward(x: Tensor, weight: Tensor, counts: Tensor) -> list[Tensor]:
    y = x.new_empty(x.size(0), weight.size(1))
    for e, (rows, out) in enumerate(rows_by_expert(counts, x, y)):
        torch.mm(rows, weight[e].T, out=out)
    return [y]


@opaque
def experts_backward(grad: Tensor, x: Tensor, weight: Tensor, counts: Tensor) -> list[Tensor]:
    dx, d_weight = x.new_empty(x.shape), weight.new_empty(weight.shape)
    for e, (rows, upstream, out) in enumerate(rows_by_expert(counts, x, grad, dx)):
        torch.mm(upstream, weight[e], out=out)
        torch.mm(upstream.T, rows, out=d_weight[e])
    return [dx, d_weight]


class ExpertLoop(torch.autograd.Function):
    """One expert after another: the plain twin of `grouped_mm`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, counts)
        return experts_forward(x, weight, counts)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *experts_backward(grad, *ctx.saved_tensors), None


# ---- Mixers ----


class Mixer(nn.Module):
    """Built as Mixer(cfg, layer). Maps u (B, T, D) and a Context to (B, T, heads, width); the block projects that."""

    heads: int
    width: int


class Finish(nn.Module):
    """The end of a mixer: its gate and its head norm. `paper` is the letter whose own gate --legacy_gate picks."""

    def __init__(
        self, cfg: Config, heads: int, width: int, gated: bool, paper: str = "", postgate: bool = False
    ) -> None:
        super().__init__()
        D, legacy = cfg.d_model, cfg.legacy_gate and bool(paper)
        form = cfg.gate_type if not legacy or (paper == "k" and cfg.gate_type == "kimi") else "elementwise"
        sigmoid = form == "kimi" if legacy else cfg.gate_act == "sigmoid"
        self.activation = torch.sigmoid if sigmoid else F.silu
        self.centre = SILU_CENTRE if cfg.zero_centered_gate and not legacy else 0.0
        self.gate_first = cfg.gate_before_norm or legacy or not gated
        self.gate: nn.Module | None = None
        self.gate_bias: Tensor | None = None
        if (gated or legacy) and form == "kimi":
            self.gate, self.gate_bias = low_rank(cfg, D, width, heads * width), parameter(heads * width, init=0.0)
        elif gated or legacy:
            self.gate = Linear(cfg, D, heads, scalar=True) if form == "headwise" else Linear(cfg, D, heads * width)
        self.pre_norm = make_norm(cfg, width, fixed_width=True) if legacy and paper in "gk" else None
        self.post_norm = make_norm(cfg, heads * width) if postgate or (legacy and paper == "2") else None
        self.head_norm = RMSNorm(cfg, heads, width) if cfg.mixer_gn else nn.Identity()

    def forward(self, y: Tensor, u: Tensor) -> Tensor:
        if not self.gate_first:
            y = self.head_norm(y)
        if self.pre_norm is not None:
            y = self.pre_norm(y)
        if self.gate is not None:
            z = self.gate(u) if self.gate_bias is None else self.gate(u) + self.gate_bias
            y = y * self.activation(z + self.centre if self.centre else z).unflatten(-1, (y.size(2), -1))
        if self.post_norm is not None:
            y = self.post_norm(y.flatten(2)).view(y.shape)
        return self.head_norm(y) if self.gate_first else y


def logit_scale(cfg: Config, width: int) -> float:
    return width**-0.5 if cfg.parametrization == "standard" else 1 / width


class Heads(Linear):
    """u -> (B, T, heads, width)."""

    def __init__(self, cfg: Config, heads: int, width: int, n: int | None = None, **role: Any) -> None:
        super().__init__(cfg, n or cfg.d_model, heads * width, **role)
        self.shape = heads, width

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).unflatten(-1, self.shape)


class TensorProduct(nn.Module):
    """Keys or values of low rank across heads and channels."""

    def __init__(self, cfg: Config, heads: int, width: int) -> None:
        super().__init__()
        self.a, self.b = Heads(cfg, heads, cfg.tpa_rank), Heads(cfg, cfg.tpa_rank, width)

    def forward(self, u: Tensor) -> Tensor:
        a = self.a(u)
        return a @ self.b(u) / a.size(-1)


class ConvolvedQK(nn.Module):
    """What compressed convolutional attention does to q and k, before and in place of their norm."""

    def __init__(self, cfg: Config, q_heads: int, k_heads: int, width: int, local: bool) -> None:
        super().__init__()
        channels, taps, self.local = (q_heads + k_heads) * width, 2 if local else cfg.cca_seq_kernel_size, local
        self.over_time = Conv(channels, taps, bias=local)
        self.within_heads = Conv(channels, taps, group=width, bias=local)
        self.temperature = parameter(k_heads, 1, init=float(local))

    def forward(self, q: Tensor, k: Tensor, ctx: Context) -> tuple[Tensor, Tensor]:
        mean = (q + repeat_heads(k, q.size(2))) / 2
        mixed = self.within_heads(self.over_time(torch.cat([q, k], 2), ctx), ctx)
        q, k = mixed.split([q.size(2), k.size(2)], 2)
        return q + mean, k + mean.unflatten(2, (k.size(2), -1)).mean(3)

    def normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        temperature = self.temperature if self.local else self.temperature.clamp(-4, 4).exp()
        return unit_rms(q, 1e-12), unit_rms(k, 1e-12) * temperature


class Attention(Mixer):
    """The one pipeline of every attention letter.

    projection: how k and v come from u. `reused` takes the previous layer's.
    differential: 0 none; 1 each noise head has its own key; 2 it shares the key of its signal heads.
    wide_values: differential 1 with one signal head to a noise head, full-width keys and double-width values.
    sparse: a module that picks the keys, in place of `attend`.
    """

    def __init__(
        self,
        cfg: Config,
        i: int,
        local: bool = False,
        projection: Literal["plain", "reused", "product", "latent", "convolved"] = "plain",
        differential: int = 0,
        wide_values: bool = False,
        sparse: Callable[[Config], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        H, d, letters = cfg.size("n_heads"), cfg.size("head_dim"), cfg.layers_config
        grouped = projection not in ("product", "latent")
        k_heads = v_heads = cfg.size("n_kv_heads") if grouped else H
        sharing = divide(H, k_heads, "--n_heads", "--n_kv_heads")
        self.heads, self.width, K = H, d, d
        if differential:
            signal = H // 2 if wide_values else cfg.num_signal_heads_diff or H // 2
            refuse(
                not 0 < signal < H or signal % (H - signal),
                f"letter {letters[i]} needs a whole number of signal heads to each noise head, but has {signal} and "
                f"{H - signal}; change --n_heads ({H}) or --num_signal_heads_diff",
            )
            self.heads, noise = signal, H - signal
            if differential == 1:  # query heads go (value head, key of that value head, sharing group)
                v_heads = divide(noise, sharing, f"letter {letters[i]}'s noise heads", "--n_heads / --n_kv_heads")
                K = d if wide_values else divide(d, cfg.shrink_qk_da, "--head_dim", "--shrink_qk_da")
                self.width, self.layout = 2 * d if wide_values else d, (v_heads, H // noise, sharing)
                self.lambdas = parameter(4, max(1, K // 2), init=lambda x: x.normal_(0, 0.1))
                self.lambda_init = nn.Buffer(torch.tensor(0.8 - 0.6 * math.exp(-0.3 * (i + 1))), persistent=False)
            else:
                k_heads = v_heads = noise if sharing == 1 else k_heads
                divide(noise, k_heads, f"letter {letters[i]}'s noise heads", "--n_kv_heads")
                self.layout = noise, H // noise, 1
                self.lambda_proj = Linear(cfg, cfg.d_model, noise, scalar=True)
        self.local, self.projection, self.differential, self.xsa = local, projection, differential, cfg.xsa
        self.scale, self.softcap, V = logit_scale(cfg, K), cfg.softcap_attn, self.width
        self.lends_kv = letters[i + 1 : i + 2] == "r"
        self.q_heads, self.k_heads, self.v_heads, self.key_width = H, k_heads, v_heads, K

        own = projection != "reused"
        refuse(not own and letters[:i][-1:] not in ("l", "w"), "in --layers_config, r must follow l or w")
        self.q = Heads(cfg, H, K)
        if projection == "product":
            self.k: nn.Module = TensorProduct(cfg, k_heads, K)
            self.v: nn.Module = TensorProduct(cfg, v_heads, V)
        elif projection == "latent":
            rank = cfg.mla_kv_rank
            self.latent = nn.Sequential(Linear(cfg, cfg.d_model, rank), make_norm(cfg, rank, fixed_width=True))
            self.k, self.v = Heads(cfg, k_heads, K, rank, widening=1), Heads(cfg, v_heads, V, rank, widening=1)
        elif projection == "convolved":
            half = divide(v_heads * V, 2, "--n_kv_heads * --head_dim", "two")
            self.k, self.v = Heads(cfg, k_heads, K), Linear(cfg, cfg.d_model, half)
            self.v_previous = Linear(cfg, cfg.d_model, half)
            self.convolve = ConvolvedQK(cfg, H, k_heads, K, local)
        elif own:
            self.k, self.v = Heads(cfg, k_heads, K), Heads(cfg, v_heads, V)
        self.value_embedding = value_embedding(cfg, i, v_heads, V) if own else None
        shifted, normed = cfg.token_shift_attn and own, cfg.qk_norm and projection != "convolved"
        self.shifts = nn.ModuleList(TokenShift(cfg, heads) for heads in (k_heads, v_heads) if shifted)
        sizes = [H * K, k_heads * K, v_heads * V] if own else [H * K]
        self.convs = nn.ModuleList(Conv(size) for size in sizes if cfg.token_conv1d_attn)
        self.q_norm = make_norm(cfg, K, qk=True) if normed else nn.Identity()
        self.k_norm = make_norm(cfg, K, qk=True) if normed and own else nn.Identity()
        self.rope = cfg.rope_type in ("rope", "p-rope") and cfg.rope_theta > 0 and not wide_values
        if self.rope:
            pairs = divide(K, 2, "for RoPE, the width of q and k that --head_dim sets", "two")
            turning = max(1, 3 * pairs // 4) if cfg.rope_type == "p-rope" else pairs
            self.frequencies = nn.Buffer(cfg.rope_theta ** (-torch.arange(turning) / pairs), persistent=False)
        self.softmax_scale = parameter(H, 1, init=1.0) if cfg.scalable_softmax and not (local or sparse) else None
        self.resformer = cfg.resformer and differential == 1 and not wide_values
        self.value_mix = parameter(2, init=0.5) if self.resformer and set(letters[:i]) & set("fTA") else None
        self.sparse = sparse(cfg) if sparse else None
        self.finish = Finish(cfg, self.heads, V, cfg.gate_attn)

    def project(self, u: Tensor, ctx: Context) -> tuple[Tensor, Tensor, Tensor]:
        if self.projection == "convolved":
            q, k = self.convolve(self.q(u), self.k(u), ctx)
            return q, k, torch.cat([self.v(u), shift(self.v_previous(u), ctx.pos)], -1).view(k.shape)
        source = self.latent(u) if self.projection == "latent" else u
        return self.q(u), self.k(source), self.v(source)

    def turn(self, x: Tensor, ctx: Context) -> Tensor:
        if not self.rope:
            return x
        angles = (ctx.pos if ctx.segmented else ctx.pos[:1])[:, :, None, None] * self.frequencies
        return rotate(narrow(x), angles)  # x's gradient is stored on its way to the norm, and so in that precision

    def queries_keys_values(self, u: Tensor, ctx: Context) -> tuple[Tensor, Tensor, Tensor]:
        if self.projection == "reused":
            q = F.silu(self.convs[0](self.q(u), ctx)) if self.convs else self.q(u)
            return self.turn(self.q_norm(q), ctx), ctx.carry.pop("k"), ctx.carry.pop("v")
        q, k, v = self.project(u, ctx)
        if self.value_embedding is not None:
            v = self.value_embedding(v, ctx)
        if self.shifts:
            k, v = self.shifts[0](k, u, ctx), self.shifts[1](v, u, ctx)
        if self.convs:
            q, k, v = (F.silu(conv(x, ctx)) for conv, x in zip(self.convs, (q, k, v), strict=True))
        q, k = self.convolve.normalize(q, k) if self.projection == "convolved" else (self.q_norm(q), self.k_norm(k))
        return self.turn(q, ctx), self.turn(k, ctx), v

    def forward(self, u: Tensor, ctx: Context) -> Tensor:
        q, k, v = self.queries_keys_values(u, ctx)  # (B, T, heads, width)
        reach = ctx.local if self.local else ctx.whole
        if self.softmax_scale is not None:
            visible = torch.arange(1, u.size(1) + 1, device=u.device) - reach.first
            q = q * (self.softmax_scale * visible.to(self.softmax_scale.dtype).log()[:, :, None, None])
        if self.value_mix is not None:
            v = self.value_mix[0] * repeat_heads(ctx.carry["v_first"], v.size(2)) + self.value_mix[1] * v
        elif self.resformer:
            ctx.carry["v_first"] = v
        if self.lends_kv:
            ctx.carry.update(k=narrow(k), v=narrow(v))
        if self.sparse is not None:
            out = self.sparse(*(narrow(x).transpose(1, 2) for x in (q, k, v)), u, ctx).transpose(1, 2)
        else:
            out = attend(q, k, v, reach, self.scale, self.softcap)
        if self.xsa:
            own = repeat_heads(F.normalize(wide(v), dim=-1), q.size(2))
            out = out - (out * own).sum(-1, keepdim=True) * own
        if self.differential:
            signal, noise = map(wide, out.unflatten(2, self.layout).split([self.layout[1] - 1, 1], 3))
            if self.differential == 1:
                a1, b1, a2, b2 = self.lambdas
                weight = (a1 * b1).sum().exp() - (a2 * b2).sum().exp() + self.lambda_init
            else:
                weight = wide(self.lambda_proj(u)).sigmoid()[..., None, None, None]
            out = (signal - weight * noise).flatten(2, 4)
        return self.finish(out, u)


class Sparse(nn.Module):
    """Attention over chosen keys; q, k and v are (B, heads, T, width). The masks are dense: this saves no time."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.scale, self.softcap = logit_scale(cfg, cfg.size("head_dim")), cfg.softcap_attn
        self.top_keys, self.top_blocks, self.block_size = cfg.dsa_topk, cfg.nsa_topk, cfg.nsa_block_size

    def over(self, visible: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any = 0) -> Tensor:
        return weigh(attention_weights(q, k, visible, self.scale, self.softcap, bias), v)


def visible_keys(ctx: Context) -> Tensor:
    j = torch.arange(ctx.pos.size(1), device=ctx.pos.device)
    return (j >= ctx.whole.first[:, None, :, None]) & (j <= j[:, None])  # (B, 1, T, T)


def best(scores: Tensor, allowed: Tensor, count: int) -> Tensor:
    """A mask of the `count` highest allowed scores along the last axis; ties go to the most recent."""
    newest_first = torch.where(allowed, scores.detach(), -math.inf).flip(-1)
    top = newest_first.argsort(dim=-1, descending=True, stable=True)[..., :count]
    return torch.zeros_like(newest_first, dtype=torch.bool).scatter(-1, top, True).flip(-1) & allowed


class KeyBlocks:
    """A row's keys in blocks, counted from each segment's start and numbered along the row."""

    def __init__(self, ctx: Context, size: int) -> None:
        self.of_key = (ctx.pos % size == 0).cumsum(1) - 1  # (B, T)
        count = -(-ctx.pos.size(1) // size)
        if ctx.segmented:  # a graph's shapes cannot depend on the documents, and each token may be one
            count = ctx.pos.size(1) if torch.compiler.is_compiling() else int(self.of_key.max()) + 1
        n = torch.arange(count, device=ctx.pos.device)
        self.members = (self.of_key[:, None, None] == n[:, None]) / size  # (B, 1, blocks, T)
        own, oldest = (x[:, None, :, None] for x in (self.of_key, self.of_key.gather(1, ctx.whole.first)))
        self.visible = (n >= oldest) & (n <= own)  # (B, 1, T, blocks)
        self.finished = self.visible & ((n < own) | (ctx.pos % size == size - 1)[:, None, :, None])
        self.own, self.previous, self.oldest = n == own, n == own - 1, n == oldest

    def mean(self, x: Tensor) -> Tensor:
        return self.members.to(x.dtype) @ x

    def keys(self, chosen: Tensor) -> Tensor:
        return chosen.gather(-1, self.of_key[:, None, None].expand(*chosen.shape[:-1], -1))


class NativeSparse(Sparse):
    """A gated sum of attention over block means, over the best blocks' tokens and over a window."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.gates, self.window = Heads(cfg, cfg.size("n_heads"), 3, scalar=True), cfg.nsa_window_size

    def forward(self, q: Tensor, k: Tensor, v: Tensor, u: Tensor, ctx: Context) -> Tensor:
        visible, blocks = visible_keys(ctx), KeyBlocks(ctx, self.block_size)
        coarse = attention_weights(q, blocks.mean(k), blocks.finished, self.scale, self.softcap)
        scores = coarse.unflatten(1, (k.size(1), -1)).mean(2)  # the heads that share keys choose together
        scores = scores.masked_fill(blocks.own | blocks.previous | blocks.oldest, math.inf)
        chosen = blocks.keys(best(scores, blocks.visible, self.top_blocks)).repeat_interleave(q.size(1) // k.size(1), 1)
        near = visible.triu(1 - self.window)
        branches = weigh(coarse, blocks.mean(v)), self.over(visible & chosen, q, k, v), self.over(near, q, k, v)
        return (torch.stack(branches, -1) * self.gates(u).sigmoid().transpose(1, 2)[..., None, :]).sum(-1)


class BlockSparse(Sparse):
    """Mixture of blocks: a query's own block and the earlier ones whose mean key suits it best."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, u: Tensor, ctx: Context) -> Tensor:
        blocks = KeyBlocks(ctx, self.block_size)
        scores = q @ blocks.mean(k).repeat_interleave(q.size(1) // k.size(1), 1).mT
        chosen = best(scores.masked_fill(blocks.own, math.inf), blocks.visible, self.top_blocks)
        return self.over(visible_keys(ctx) & blocks.keys(chosen), q, k, v)


class IndexedSparse(Sparse):
    """DeepSeek's sparse attention: a small indexer scores the keys."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        D, rank, heads, width = cfg.d_model, cfg.dsa_q_lora_rank, cfg.num_attention_heads_indexer, cfg.head_dim_indexer
        norm = make_norm(cfg, rank, fixed_width=True)
        self.q = nn.Sequential(Linear(cfg, D, rank), norm, Heads(cfg, heads, width, rank, widening=1))
        self.k, self.head_weights = Linear(cfg, D, width), Linear(cfg, D, heads, scalar=True)
        self.k_gain, self.k_bias = parameter(width, init=1.0), parameter(width, init=0.0)
        self.eps, self.index_scale = cfg.eps_rmsnorm, (heads * width) ** -0.5

    def index(self, u: Tensor) -> Tensor:
        k = F.layer_norm(wide(self.k(u)), self.k_gain.shape, self.k_gain, self.k_bias, self.eps)
        matches = torch.einsum("bthk,bjk->bthj", self.q(u), k).relu()
        return (wide(matches) * wide(self.head_weights(u))[..., None] * self.index_scale).sum(2)  # (B, T, T)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, u: Tensor, ctx: Context) -> Tensor:
        index = self.index(u)[:, None]
        chosen = best(index, visible_keys(ctx), self.top_keys)
        return self.over(chosen, q, k, v, index - index.detach())  # adds 0, and gives the indexer a gradient


class DynamicMask(Sparse):
    """Each key's value gives it a bias, and the keys of largest bias are kept."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        heads = cfg.size("n_kv_heads")
        self.proj, self.A = Linear(cfg, heads * cfg.size("head_dim"), heads, scalar=True), parameter(heads, init=0.0)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, u: Tensor, ctx: Context) -> Tensor:
        bias = self.A * F.softplus(wide(self.proj(v.transpose(1, 2).flatten(2))))  # (B, T, G)
        bias = repeat_heads(bias, q.size(1)).mT[:, :, None]  # (B, H, 1, T)
        return self.over(best(bias, visible_keys(ctx), self.top_keys), q, k, v, bias)


def step_bias(*shape: int) -> nn.Parameter:
    """Its softplus, the step size at init, is log-uniform in [0.001, 0.1]."""
    low, high = math.log(0.001), math.log(0.1)
    return parameter(*shape, init=lambda x: x.uniform_(low, high).exp_().expm1_().log_(), decays=False)


def log_decay_rate(*shape: int) -> nn.Parameter:
    return parameter(*shape, init=lambda x: x.uniform_(1, 16).log_(), decays=False)


class DeltaNet(Mixer):
    """Gated DeltaNet; with `per_channel` decay, Kimi delta attention."""

    def __init__(self, cfg: Config, i: int, per_channel: bool = False, hybrid: bool = False) -> None:
        super().__init__()
        D, H, V, G = cfg.d_model, cfg.size("n_heads_gdn"), cfg.size("head_dim_gdn"), cfg.size("n_kv_heads_gdn")
        K = divide(V, cfg.shrink_qk_gdn, "--head_dim_gdn", "--shrink_qk_gdn")
        divide(H, G, "--n_heads_gdn", "--n_kv_heads_gdn")
        v_heads, self.heads, self.width, self.key_width = G, H, V, K
        if per_channel and cfg.kda_num_v_heads:
            v_heads = self.heads = H * divide(cfg.kda_num_v_heads, H, "--kda_num_v_heads", "--n_heads_gdn")
        self.per_channel, self.scale = per_channel, logit_scale(cfg, K)
        self.q, self.k, self.v = Heads(cfg, H, K), Heads(cfg, G, K), Heads(cfg, v_heads, V)
        self.value_embedding = None if hybrid else value_embedding(cfg, i, v_heads, V)
        self.shifts = nn.ModuleList(TokenShift(cfg, heads) for heads in (G, v_heads) if cfg.token_shift_gdn)
        self.convs = nn.ModuleList(Conv(size) for size in (H * K, G * K, v_heads * V) if cfg.token_conv1d_gdn)
        self.beta, self.max_beta = Linear(cfg, D, H, scalar=True), 2 if per_channel and cfg.kda_allow_neg_eigval else 1
        self.dt = low_rank(cfg, D, V, H * K) if per_channel else Linear(cfg, D, H, scalar=True)
        self.dt_bias, self.A_log = step_bias(H, K if per_channel else 1), log_decay_rate(H, 1)
        self.rotation = DataRotation(cfg, K, "--head_dim_gdn and --shrink_qk_gdn") if cfg.rope_gdn else None
        self.finish = Finish(cfg, self.heads, V, cfg.gate_gdn, "k" if per_channel else "g")

    def forward(self, u: Tensor, ctx: Context) -> Tensor:
        q, k, v = self.q(u), self.k(u), self.v(u)  # (B, T, heads, width)
        if self.value_embedding is not None:
            v = self.value_embedding(v, ctx)
        if self.shifts:
            k, v = self.shifts[0](k, u, ctx), self.shifts[1](v, u, ctx)
        if self.convs:
            sides = zip(self.convs, (q, k, v), (self.scale, 1.0, 0.0), strict=True)
            q, k, v = (conv.activated(x, ctx, length) for conv, x, length in sides)  # type: ignore[operator]
        else:
            q, k = unit_length(q, self.scale), unit_length(k)
        k = repeat_heads(k, q.size(2))
        dt = F.softplus(wide(self.dt(u)).unflatten(-1, self.dt_bias.shape) + self.dt_bias)  # (B, T, H, 1 or K)
        if self.rotation is not None:
            angles = self.rotation(u, dt.mean(-1), ctx)
            q, k = rotate(q, angles), rotate(k, angles)
        log_alpha, beta = -self.A_log.exp() * dt, self.max_beta * wide(self.beta(u)).sigmoid()
        log_alpha = log_alpha if self.per_channel else log_alpha.squeeze(-1)
        q, k, v, log_alpha, beta = (repeat_heads(x, self.heads) for x in (q, k, v, log_alpha, beta))
        return self.finish(delta_rule(q, k, v, log_alpha, beta, ctx), u)


class Derf(nn.Module):
    """A pointwise stand-in for a norm: gain erf(a x + c) + bias."""

    def __init__(self, n: int) -> None:
        super().__init__()
        self.a, self.c = parameter(1, init=0.5), parameter(1, init=0.0)
        self.gain, self.bias = parameter(n, init=1.0), parameter(n, init=0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * torch.erf(self.a * x + self.c) + self.bias


class Mamba(Mixer):
    """Mamba-2; with `third`, the --mamba3_* switches act; with `mimo`, each token writes and reads several times."""

    def __init__(self, cfg: Config, i: int, third: bool = False, mimo: bool = False) -> None:
        super().__init__()
        D, V, K, G = cfg.d_model, cfg.mamba_headdim, cfg.mamba_d_state, cfg.mamba_ngroups
        H = divide(cfg.expand_factor * D, V, "--expand_factor * --d_model", "--mamba_headdim")
        divide(H, G, "Mamba's heads", "--mamba_ngroups")
        R = cfg.mamba_mimo_dim if mimo else 1
        self.heads, self.width, self.key_width, self.rank, self.mimo = H, V, K, R, mimo
        self.x, self.B, self.C = Heads(cfg, H, V), Heads(cfg, G, R * K), Heads(cfg, G, R * K)
        self.value_embedding = value_embedding(cfg, i, H, V) if mimo else None
        bare = third if cfg.mamba3_remove_conv is None else cfg.mamba3_remove_conv
        self.convs = nn.ModuleList(Conv(size) for size in (H * V, G * R * K, G * R * K) if not bare)
        self.dt, self.dt_bias = Linear(cfg, D, H, scalar=True), step_bias(H)
        self.A = Linear(cfg, D, H, scalar=True) if third and cfg.mamba3_is_A_dd else None
        if self.A is None:
            self.A_log = log_decay_rate(H)
        self.skip = parameter(H, 1, 1, init=1.0, decays=False)
        norm = partial(Derf, K) if cfg.mamba3_derf else partial(make_norm, cfg, K, fixed_width=True)
        self.norms = nn.ModuleList(norm() for _ in "BC" if third and cfg.mamba3_is_id_rms)
        self.biases = parameter(H, 2, R, K, init=1.0) if third and not cfg.mamba3_remove_BC_bias else None
        self.rotation = DataRotation(cfg, K, "--mamba_d_state") if third and cfg.mamba3_rope else None
        self.trapezoid = Linear(cfg, D, H, scalar=True) if third and cfg.mamba3_add_trapezoid else None
        if mimo:
            self.z, self.z_ranks = Heads(cfg, H, V), parameter(H, R, V, init=1.0)
            self.x_ranks, self.out_ranks = parameter(H, R, V, init=1 / R), parameter(H, R, V, init=1 / R)
        paper = "" if mimo else "3" if third else "2"
        self.finish = Finish(cfg, H, V, cfg.gate_gdn and not mimo, paper, third and cfg.mamba3_postgate_norm)

    def forward(self, u: Tensor, ctx: Context) -> Tensor:
        H, x, b, c = self.heads, self.x(u), self.B(u), self.C(u)
        if self.value_embedding is not None:
            x = self.value_embedding(x, ctx)
        if self.convs:
            x, b, c = (F.silu(conv(y, ctx)) for conv, y in zip(self.convs, (x, b, c), strict=True))
        x = x.unsqueeze(3) * self.x_ranks if self.mimo else x.unsqueeze(3)  # (B, T, H, R, V)
        b, c = b.unflatten(-1, (self.rank, -1)), c.unflatten(-1, (self.rank, -1))  # (B, T, G, R, K)
        dt = F.softplus(wide(self.dt(u)) + self.dt_bias)  # (B, T, H)
        log_alpha = -dt * (self.A_log.exp() if self.A is None else F.softplus(wide(self.A(u))).clamp(min=1e-4))
        if self.norms:
            b, c = self.norms[0](b), self.norms[1](c)
        if self.biases is not None:
            b, c = repeat_heads(b, H) + self.biases[:, 0], repeat_heads(c, H) + self.biases[:, 1]
        if self.rotation is not None:
            angles = self.rotation(u, dt, ctx).unsqueeze(3)
            b, c = rotate(repeat_heads(b, H), angles), rotate(repeat_heads(c, H), angles)
        if self.trapezoid is None:
            y = ranked_scan(c, b, x * dt[..., None, None], log_alpha, ctx)
        else:
            # Token t - 1 is written twice, at its own step and at the next. One scan of the shifted inputs takes both
            # writes, and token t's first write is read directly.
            now = dt * wide(self.trapezoid(u)).sigmoid()
            both = (shift(now, ctx.pos) + dt - now) * log_alpha.exp()
            y = ranked_scan(c, shift(b, ctx.pos), shift(x, ctx.pos) * both[..., None, None], log_alpha, ctx)
            y = y + (repeat_heads(c @ b.mT, H) * now[..., None, None]) @ x
        y = y + x * self.skip
        if self.mimo:
            return self.finish((self.out_ranks * y * F.silu(self.z_ranks * self.z(u).unsqueeze(3))).sum(3), u)
        return self.finish(y.squeeze(3), u)


# A layer's mixers. Two of them run side by side on the same input and share the output projection.
LETTERS: dict[str, list[Callable[[Config, int], Mixer]]] = {
    "w": [partial(Attention, local=True)],
    "t": [partial(Attention, local=True, projection="product")],
    "c": [partial(Attention, projection="convolved")],
    "C": [partial(Attention, local=True, projection="convolved")],
    "f": [partial(Attention, differential=1)],
    "T": [partial(Attention, differential=1, projection="product")],
    "A": [partial(Attention, differential=1, projection="latent")],
    "v": [partial(Attention, differential=2)],
    "V": [partial(Attention, differential=2, projection="product")],
    "n": [partial(Attention, sparse=NativeSparse)],
    "s": [partial(Attention, sparse=IndexedSparse)],
    "m": [partial(Attention, sparse=DynamicMask)],
    "b": [partial(Attention, sparse=BlockSparse)],
    "g": [DeltaNet],
    "k": [partial(DeltaNet, per_channel=True)],
    "2": [Mamba],
    "3": [partial(Mamba, third=True)],
    "M": [partial(Mamba, third=True, mimo=True)],
    "l": [partial(Attention, local=True), partial(DeltaNet, hybrid=True)],
    "r": [partial(Attention, local=True, projection="reused"), partial(DeltaNet, hybrid=True)],
    "d": [partial(Attention, differential=1, wide_values=True), partial(DeltaNet, hybrid=True)],
}


class MixerLayer(nn.Module):
    """A letter's mixers and their output projection."""

    def __init__(self, cfg: Config, i: int) -> None:
        super().__init__()
        letter = cfg.layers_config[i]
        mixers = [make(cfg, i) for make in LETTERS[letter]]
        widths = [mixer.heads * mixer.width for mixer in mixers]
        refuse(
            len(set(widths)) > 1,
            f"the halves of letter {letter} must be equally wide, not {widths}; "
            "make --n_heads_gdn * --head_dim_gdn equal --n_heads * --head_dim",
        )
        self.parts = nn.ModuleList(mixers)
        refuse(
            cfg.layers_ve_config[i : i + 1] == "1" and not any(isinstance(m, ValueEmbedding) for m in self.modules()),
            f"--layers_ve_config gives layer {i} a value embedding, which letter {letter} cannot take; put a 0 there",
        )
        self.factor = len(mixers) ** (-0.5 if cfg.use_uscaling else -1)
        self.out = Linear(cfg, widths[0], cfg.d_model, output=True)

    def forward(self, u: Tensor, ctx: Context) -> Tensor:
        y = self.added(len(self.parts), narrow(u), ctx)  # else autocast keeps a copy for each projection
        return self.out(y * self.factor if len(self.parts) > 1 else y)

    def added(self, count: int, u: Tensor, ctx: Context) -> Tensor:
        """The sum of the first mixers. A loop would not be compiled where `call_fla` breaks the graph."""
        if count == 1:
            return self.parts[0](u, ctx).flatten(2)
        return self.added(count - 1, u, ctx) + self.parts[count - 1](u, ctx).flatten(2)


# ---- MLP and mixture of experts ----

LINK = 16  # channels that --mlp_linking passes on
ROUTER_WIDTH = 256


def mlp_kind(cfg: Config, i: int) -> str:
    if cfg.moe and cfg.layers_mlp_config[i : i + 1] != "d":
        return "experts"
    return "stem" if cfg.layers_stem_config[i : i + 1] == "1" else cfg.mlp_type


def activate(z: Tensor, gate: Tensor | None, unit_variance: bool) -> Tensor:
    """Squared ReLU, or SwiGLU if there is a gate."""
    hidden = z.relu().square() if gate is None else F.silu(z) * gate
    return hidden * (2 / 5**0.5 if gate is None else 1.68) if unit_variance else hidden


class MLP(nn.Module):
    def __init__(self, cfg: Config, kind: str, width: int, widening: float | None, links: Sequence[bool] = ()) -> None:
        """`links`: does it read the previous dense MLP's link, and does it leave one?"""
        super().__init__()
        D, self.unit_variance = cfg.d_model, cfg.use_uscaling
        periodic = int(width * cfg.fan_periodic_ratio / 2) if kind == "fan" else 0
        refuse(width < 1, "--mlp_expand leaves the MLP without a channel; raise it")
        refuse(kind == "fan" and not periodic, "--fan_periodic_ratio leaves no periodic channel; raise it")
        refuse(any(links) and min(D, width) < LINK, f"--mlp_linking needs a model and an MLP at least {LINK} wide")
        self.up = Linear(cfg, D, width - 2 * periodic)
        self.gate = Linear(cfg, D, width) if kind == "gated" else None
        self.table = parameter(padded_vocab(cfg), width, kind="embed") if kind == "stem" else None
        self.periodic = Linear(cfg, D, periodic) if periodic else None
        self.down = Linear(cfg, width, D, output=True, widening=widening)
        self.link = parameter(LINK, init=0.0) if links and links[0] else None
        self.leaves_link = bool(links) and links[1]

    def forward(self, u: Tensor, ctx: Context) -> Tensor:
        if self.link is not None:
            keep = self.link.sigmoid()
            u = torch.cat([keep * u[..., :LINK] + (1 - keep) * ctx.carry.pop("link"), u[..., LINK:]], -1)
        gate = None if self.gate is None else self.gate(u)
        hidden = activate(
            self.up(u), gate if self.table is None else F.embedding(ctx.ids, self.table), self.unit_variance
        )
        if self.periodic is not None:
            z = self.periodic(u)
            hidden = torch.cat([z.cos(), z.sin(), hidden], -1)
        if self.leaves_link:
            ctx.carry["link"] = hidden[..., :LINK]
        return self.down(hidden)


class DeepRouter(nn.Module):
    """An MLP on a small state that passes from one expert layer to the next."""

    def __init__(self, cfg: Config, first: bool) -> None:
        super().__init__()
        inner = partial(Linear, cfg, ROUTER_WIDTH, adam=True, widening=1)
        self.down = Linear(cfg, cfg.d_model, ROUTER_WIDTH, adam=True)
        self.keep = None if first else parameter(ROUTER_WIDTH, init=1.0)
        layers = inner(ROUTER_WIDTH), nn.GELU(), inner(ROUTER_WIDTH), nn.GELU(), inner(cfg.moe_num_routed_experts)
        self.mlp = nn.Sequential(RMSNorm(cfg, ROUTER_WIDTH), *layers)

    def forward(self, u: Tensor, ctx: Context) -> Tensor:
        state = self.down(u) if self.keep is None else self.down(u) + self.keep * ctx.carry["router"]
        ctx.carry["router"] = state
        return self.mlp(state)


class MoE(nn.Module):
    """Routed experts with no dropped token and no auxiliary loss: a bias on the routing evens out the load."""

    def __init__(self, cfg: Config, first: bool) -> None:
        super().__init__()
        D, E, width = cfg.d_model, cfg.moe_num_routed_experts, cfg.moe_routed_intermediate_size
        latent, shared = cfg.moe_routed_input_dim or D, cfg.moe_shared_intermediate_size
        self.active, self.scale = cfg.moe_num_active_experts, cfg.moe_routed_scaling_factor
        self.unit_variance = cfg.use_uscaling
        self.router = DeepRouter(cfg, first) if cfg.moe_router_type == "dragon" else Linear(cfg, D, E, adam=True)
        self.bias = nn.Buffer(torch.zeros(E))
        self.load = nn.Buffer(torch.zeros(E, dtype=torch.long), persistent=False)  # this rank's, since the last step
        w_latent, w_expert = cfg.widening("moe_routed_input_dim"), cfg.widening("moe_routed_intermediate_size")
        self.up = parameter(E, width, latent, kind="expert", widening=w_latent)
        gated = cfg.mlp_type == "gated"
        self.gate = parameter(E, width, latent, kind="expert", widening=w_latent) if gated else None
        self.down = parameter(E, latent, width, kind="expert", widening=w_expert, output=True)
        self.factors = forward_factor(cfg, "expert", latent), forward_factor(cfg, "expert", width)
        self.enter = Linear(cfg, D, latent) if cfg.moe_routed_input_dim else nn.Identity()
        self.leave = Linear(cfg, latent, D, widening=w_latent) if cfg.moe_routed_input_dim else nn.Identity()
        self.shared = MLP(cfg, cfg.mlp_type, shared, cfg.widening("moe_shared_intermediate_size")) if shared else None

    def forward(self, u: Tensor, ctx: Context) -> Tensor:
        with full_precision(u):
            logits = self.router(wide(u), ctx) if isinstance(self.router, DeepRouter) else self.router(wide(u))
        scores = logits.flatten(0, 1).sigmoid()  # (tokens, E)
        chosen = (scores.detach() + self.bias).topk(self.active).indices
        weights = scores.gather(1, chosen)
        if self.active > 1:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        experts, order = chosen.flatten().sort(stable=True)
        counts = torch.zeros_like(self.load).scatter_add(0, experts, torch.ones_like(experts))
        ctx.carry["load"] = counts  # the model adds it up: a recomputed block must not count twice

        def matmul(x: Tensor, weight: Tensor, factor: float) -> Tensor:
            return expert_matmul(x, weight if factor == 1 else weight * factor, counts, "grouped" in ctx.fast)

        x = narrow(self.enter(u)).flatten(0, 1).index_select(0, order // self.active)  # sorted by expert
        gate = None if self.gate is None else matmul(x, self.gate, self.factors[0])
        y = matmul(activate(matmul(x, self.up, self.factors[0]), gate, self.unit_variance), self.down, self.factors[1])
        y = y.index_select(0, order.argsort()).unflatten(0, (-1, self.active))  # (tokens, active, latent)
        y = self.leave((y * (self.scale * weights)[..., None]).sum(1).unflatten(0, u.shape[:2]))
        return y if self.shared is None else y + self.shared(u, ctx)


def make_mlp(cfg: Config, i: int) -> nn.Module:
    experts = [mlp_kind(cfg, j) == "experts" for j in range(cfg.n_layers)]
    if experts[i]:
        refuse(
            cfg.layers_stem_config[i : i + 1] == "1",
            f"--layers_stem_config marks layer {i}, which has experts; STEM needs a d in --layers_mlp_config",
        )
        return MoE(cfg, first=not any(experts[:i]))
    links = (not all(experts[:i]), not all(experts[i + 1 :])) if cfg.mlp_linking else ()
    if width := cfg.intermediate_size:
        return MLP(cfg, mlp_kind(cfg, i), width, cfg.widening("intermediate_size"), links)
    return MLP(cfg, mlp_kind(cfg, i), int(cfg.mlp_expand * cfg.d_model), None, links)


# ---- Residual streams, blocks and the model ----

Sublayer = Callable[[Tensor], Tensor]  # from the normed input to the output


class Residual(nn.Module):
    """x <- b x + a p f(Norm(x)). `depth` is i + 1 and p is --prores's fade."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.norm = nn.Identity() if cfg.geodesic_update else make_norm(cfg, cfg.d_model)
        self.a, self.b = residual_factors(cfg)

    def forward(self, x: Tensor, f: Sublayer, p: Tensor | None, depth: Tensor, ctx: Context) -> Tensor:
        y = f(self.norm(x))
        return torch.add(x if self.b == 1 else self.b * x, y if p is None else p * y, alpha=self.a)


class Geodesic(Residual):
    """Turns x towards f(x) along the sphere that it lies on."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.scale, self.offset = parameter(1, init=1.0), parameter(1, init=0.0)

    def forward(self, x: Tensor, f: Sublayer, p: Tensor | None, depth: Tensor, ctx: Context) -> Tensor:
        y, radius = wide(f(x)), x.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        tangent = y - (x * y).sum(-1, keepdim=True) / radius.square() * x
        length = tangent.norm(dim=-1, keepdim=True).clamp(min=1e-8)
        angle = ((self.scale * (length / radius).clamp(max=math.pi / 4) + self.offset) / depth).clamp(max=math.pi / 4)
        angle = angle if p is None else p * angle
        return x * angle.cos() + tangent * (radius / length * angle.sin())


def delta_columns(cfg: Config) -> int:
    return 1 if cfg.ddl_type == "vdim1" else 4


class ToColumns(nn.Module):
    """(B, T, D) -> (B, T, D, columns), by a convolution that starts as a copy."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.columns = delta_columns(cfg)
        copy = lambda weight: weight.zero_()[..., -1].fill_(1)  # noqa: E731
        self.conv = Conv(cfg.d_model * self.columns, init=copy) if self.columns > 1 else None

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        x = x[..., None].expand(*x.shape, self.columns)
        return x if self.conv is None else self.conv(x, ctx)


class FromColumns(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        columns = delta_columns(cfg)
        self.conv = Conv(cfg.d_model * columns) if columns > 1 else None
        self.weights = parameter(columns, init=1 / columns) if columns > 1 else None

    def forward(self, X: Tensor, ctx: Context) -> Tensor:
        return X.squeeze(-1) if self.conv is None else (self.conv(X, ctx) * self.weights).sum(-1)


class DeepDelta(Residual):
    """The delta rule over depth: along the direction k of the sublayer's output, move X towards the values v."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.read, columns = FromColumns(cfg), delta_columns(cfg)
        self.beta, self.beta_bias = Linear(cfg, cfg.d_model, 1, scalar=True), parameter(1, init=0.0)
        self.value, self.value_bias = Linear(cfg, cfg.d_model, columns, scalar=True), parameter(columns, init=0.0)

    def forward(self, x: Tensor, f: Sublayer, p: Tensor | None, depth: Tensor, ctx: Context) -> Tensor:
        read = self.read(x, ctx)
        u = self.norm(read)
        k = F.normalize(wide(f(u)), dim=-1)[..., None]  # (B, T, D, 1)
        beta = 2 * (self.beta(u) + self.beta_bias).sigmoid() * (self.a if p is None else self.a * p)
        v = 4 * (self.value(read) + self.value_bias).sigmoid()  # (B, T, columns)
        return x + k * (beta * (v - (x * k).sum(-2)))[..., None, :]


class ToSlots(nn.Module):
    """(B, T, D) -> (B, T, n, D / m)."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        refuse(cfg.vwn_m > cfg.vwn_n, f"--vwn_m ({cfg.vwn_m}) may not exceed --vwn_n ({cfg.vwn_n})")
        self.proj = Heads(cfg, cfg.vwn_n, divide(cfg.d_model, cfg.vwn_m, "--d_model", "--vwn_m"))

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        return wide(self.proj(x))


class FromSlots(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        m, n, self.eps = cfg.vwn_m, cfg.vwn_n, cfg.eps_rmsnorm
        self.groups = divide(n, m, "from eight times the width on, --vwn_n", "--vwn_m") if n >= 8 * m else 0
        self.proj = Linear(cfg, n * cfg.d_model // m, cfg.d_model)

    def forward(self, X: Tensor, ctx: Context) -> Tensor:
        x = X.flatten(2)
        if self.groups:
            x = F.group_norm(x.flatten(0, 1), self.groups, eps=self.eps).view(x.shape)
        return wide(self.proj(x))


class VirtualWidth(Residual):
    """Each of n slots has a row of coefficients: m to be read, n to be kept and m to receive the output's pieces."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        m, n, width = cfg.vwn_m, cfg.vwn_n, cfg.d_model // cfg.vwn_m
        self.sizes = [m, n, m]
        start = torch.cat([torch.eye(n, m), torch.eye(n), torch.eye(m)[torch.arange(n) % m]], 1)
        self.static = parameter(n, m + n + m, init=lambda x: x.copy_(start))
        self.slot_norm = make_norm(cfg, width) if cfg.vwn_dynamic else None
        if cfg.vwn_dynamic:
            self.dynamic = parameter(width, m + n + m, init=0.0, decays=True)
            self.dynamic_scale = parameter(n, m + n + m, init=1.0, decays=cfg.vwn_wd_alpha_beta or None)

    def forward(self, x: Tensor, f: Sublayer, p: Tensor | None, depth: Tensor, ctx: Context) -> Tensor:
        with full_precision(x):
            rows: Tensor = self.static
            if self.slot_norm is not None:
                rows = rows + self.dynamic_scale * (self.slot_norm(x) @ self.dynamic * x.size(-1) ** -0.5).tanh()
            read, keep, write = rows.split(self.sizes, -1)
            u = self.norm((read.mT @ x).flatten(2))
        pieces = wide(f(u)).unflatten(-1, (self.sizes[0], -1))
        with full_precision(x):
            return self.b * keep.mT @ x + (self.a if p is None else self.a * p) * write @ pieces


class Block(nn.Module):
    def __init__(self, cfg: Config, i: int) -> None:
        super().__init__()
        form = Geodesic if cfg.geodesic_update else DeepDelta if cfg.ddl_type else VirtualWidth if cfg.vwn else Residual
        self.mixer, self.mixer_residual = MixerLayer(cfg, i), form(cfg)
        self.mlp, self.mlp_residual = make_mlp(cfg, i), form(cfg)
        self.depth = nn.Buffer(torch.tensor(i + 1.0), persistent=False)  # a tensor, so that layers share compiled code
        self.fade = nn.Buffer(torch.zeros(())) if cfg.prores else None
        self.scaled, self.recomputed = cfg.layer_norm_scaling, cfg.activation_checkpointing

    def compute(self, x: Tensor, carry: dict[str, Tensor], ctx: Context) -> tuple[Tensor, dict[str, Tensor]]:
        ctx = replace(ctx, carry=dict(carry))

        def sublayer(layer: nn.Module) -> Sublayer:
            return lambda u: layer(u * self.depth.rsqrt() if self.scaled else u, ctx)

        x = self.mixer_residual(x, sublayer(self.mixer), self.fade, self.depth, ctx)
        x = self.mlp_residual(x, sublayer(self.mlp), self.fade, self.depth, ctx)
        return x, ctx.carry

    def forward(self, x: Tensor, carry: dict[str, Tensor], ctx: Context) -> tuple[Tensor, dict[str, Tensor]]:
        """What later layers need is an argument and a result, where FSDP and recomputation can see it."""
        if self.recomputed and torch.is_grad_enabled():
            return checkpoint(self.compute, x, carry, ctx, use_reentrant=False)
        return self.compute(x, carry, ctx)


class NGram(nn.Module):
    """A hashed table of the last `order` tokens, projected to the model's width."""

    def __init__(self, cfg: Config, order: int, rows: int, width: int) -> None:
        super().__init__()
        self.powers = [pow(padded_vocab(cfg), back, rows) for back in range(order)]
        self.table = parameter(rows, width, kind="embed", decays=cfg.wd_ngram)
        self.proj = Linear(cfg, width, cfg.d_model)

    def forward(self, ids: Tensor, pos: Tensor) -> Tensor:
        index = torch.stack([shift(ids, pos, back) * power for back, power in enumerate(self.powers)]).sum(0)
        return self.proj(F.embedding(index % len(self.table), self.table))


def make_ngrams(cfg: Config) -> Iterator[NGram]:
    orders = [n for n in range(2, cfg.ngram_embeddings_neighbor + 1) for _ in range(cfg.ngram_embeddings_channels)]
    refuse(len(orders) > cfg.d_model, f"{len(orders)} n-gram tables cannot share --d_model; use fewer channels")
    for j, order in enumerate(orders):
        yield NGram(cfg, order, cfg.ngram_embeddings_ratio * padded_vocab(cfg) + 2 * j + 1, cfg.d_model // len(orders))


LOSS_PIECE = 2**26  # logits that --fused_loss_computation holds at a time


def to_logits(h: Tensor, head: Tensor) -> Tensor:
    """For the loss and for the tools alike."""
    return F.linear(h, head)


def cross_entropy(h: Tensor, head: Tensor, targets: Tensor, vocab_size: int | None) -> Tensor:
    """h is (tokens, D). Each token's one distribution is scored against all of its targets (tokens, patch)."""
    logits = to_logits(h, head)
    if twins.fast(not h.is_cpu and torch.compiler.is_compiling()):  # a slice or a gather would store an fp32 gradient
        ids = torch.arange(len(head), device=h.device)
        log_p = wide(logits).masked_fill(ids >= (vocab_size or len(head)), -math.inf).log_softmax(-1)
        return torch.stack([F.nll_loss(log_p, t, ignore_index=IGNORE, reduction="none") for t in targets.unbind(1)], 1)
    log_p = wide(logits[:, :vocab_size]).log_softmax(-1)
    return -log_p.gather(1, targets.clamp(min=0)).masked_fill(targets == IGNORE, 0)


class Dragon(nn.Module):
    """Built without memory for its parameters, so that it can be sharded first; `materialize` fills them."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        refuse(cfg.intra_doc_masking and cfg.bos_id is None, "--intra_doc_masking needs --bos_id")
        self.cfg, D, V = cfg, cfg.d_model, padded_vocab(cfg)
        self.embedding = parameter(V, D, kind="embed")
        self.ngrams = nn.ModuleList(make_ngrams(cfg) if cfg.ngram_embeddings else ())
        self.enter = ToColumns(cfg) if cfg.ddl_type else ToSlots(cfg) if cfg.vwn else None
        self.blocks = nn.ModuleList(Block(cfg, i) for i in range(cfg.n_layers))
        self.leave = FromColumns(cfg) if cfg.ddl_type else FromSlots(cfg) if cfg.vwn else None
        self.final_norm = make_norm(cfg, D) if cfg.final_norm else nn.Identity()
        n = cfg.reduce_lm_head or D
        self.reduce = Linear(cfg, D, n) if cfg.reduce_lm_head else nn.Identity()
        self.lm_head = (
            None if cfg.tie_lm_head else parameter(V, n, kind="head", widening=1 if cfg.reduce_lm_head else None)
        )
        self.temperature = parameter(1, init=math.log(D) / 2) if cfg.normalize_lm_head else None
        self.logit_scale = parameter(V, 1, init=1.0) if cfg.logits_scaling_ngpt else None
        self.head_factor = forward_factor(cfg, "head", n)
        # u-muP's head passes gradients back with 1/sqrt(n), not 1/n: the norm that is clipped then ignores the width.
        self.gradient_factor = n**0.5 if cfg.use_uscaling and not cfg.normalize_lm_head else 1.0
        self.window = nn.Buffer(torch.tensor(window_at(cfg, 0)))  # of all attention; 0 is unbounded
        self.fast: frozenset[str] = frozenset()
        self.cross_entropy = cross_entropy

        values = [m.v_heads for m in self.modules() if isinstance(m, Attention) and m.resformer]
        refuse(
            any(heads % values[0] for heads in values),
            "--resformer cannot mix a T or A layer's values into an f layer with fewer heads; drop --n_kv_heads",
        )
        owned = [weight for layer in self.modules() for weight in layer.parameters(recurse=False)]
        refuse(
            len(set(owned)) < len(owned), "`materialize` would untie a weight of two layers; share the layer instead"
        )
        inside = set(self.blocks.parameters())
        self.roles: dict[str, Role] = {}
        for name, weight in self.named_parameters():
            refuse(not hasattr(weight, "role"), f"{name} has no role; make it with this script's Linear or parameter")
            refuse(weight._version, f"{name} has no memory yet; give its first values as parameter(init=...)")
            refuse(weight._backward_hooks, f"{name} is yet to be replaced; register its hook after `materialize`")
            refuse(not weight.requires_grad, f"{name} cannot be frozen; make it with rate_factor=0")
            self.roles[name] = replace(weight.role, in_block=weight in inside)  # type: ignore[attr-defined]

    def set_step(self, step: int) -> None:
        """Move the model's own schedules to where they stand after `step` steps."""
        self.window.fill_(window_at(self.cfg, step))
        for i, block in enumerate(self.blocks):
            if isinstance(block.fade, Tensor):  # never back: weights taken from another run keep their strength
                block.fade.clamp_(min=min(1.0, step / (self.cfg.prores_warmup_iters * (i + 1))))

    def context(self, ids: Tensor) -> Context:
        cfg, starts = self.cfg, None
        window, growing = (cfg.size("slw_end"), self.window) if cfg.slw_warmup_iters else (cfg.slw_window, None)
        if cfg.intra_doc_masking:
            starts = ids == cfg.size("bos_id")
        if cfg.complete_slw and window:
            cuts = (torch.arange(ids.size(1), device=ids.device) % self.window == 0).expand_as(ids)
            starts = cuts if starts is None else starts | cuts
        return make_context(ids, starts, cfg.swa_window_size, window, self.fast, growing)

    def features(self, ids: Tensor, patch: int = 1) -> Tensor:
        """(B, T * patch) tokens -> the head's input (B, T, D)."""
        ctx = self.context(ids[:, ::patch])
        x = F.embedding(ids, self.embedding)
        if self.ngrams:
            pos = (patch * ctx.pos[..., None] + torch.arange(patch, device=ids.device)).flatten(1)
            x = sum((table(ids, pos) for table in self.ngrams), x) / (len(self.ngrams) + 1)
        if patch > 1:
            x = x.unflatten(1, (-1, patch)).mean(2)
        if self.cfg.normalize_embeddings or self.cfg.normalize_embeddings_ngpt:
            x = F.normalize(x, dim=-1) * (x.size(-1) ** 0.5 if self.cfg.normalize_embeddings else 1)
        if self.enter is not None:
            x = self.enter(x, ctx)
        carry: dict[str, Tensor] = {}
        for block in self.blocks:
            x, carry = block(x, carry, ctx)
            if isinstance(block.mlp, MoE) and self.training and torch.is_grad_enabled():
                block.mlp.load.add_(carry["load"])
            carry = {name: value for name, value in carry.items() if name != "load"}
        return self.final_norm(x if self.leave is None else self.leave(x, ctx))

    def forward(self, ids: Tensor, targets: Tensor | None = None, patch: int = 1) -> Any:
        """Logits (B, T, vocabulary); or, with targets, each one's cross-entropy and the sum of their geo losses."""
        cfg, features = self.cfg, self.features(ids, patch)
        h = self.reduce(features)
        rows: Tensor = self.embedding if self.lm_head is None else self.lm_head
        if self.temperature is not None:
            h, rows = F.normalize(wide(h), dim=-1) * self.temperature.clamp(-2, 5).exp(), F.normalize(rows, dim=-1)
        elif self.head_factor != 1:
            h = h * self.head_factor
        head = rows if self.logit_scale is None else rows * self.logit_scale
        if targets is None:
            return wide(to_logits(h, head)[..., : cfg.vocab_size])
        geo = features.new_zeros(())
        if cfg.geo_loss_coeff:
            source, table = (h, rows) if cfg.normalize_lm_head else (features, self.embedding)
            wanted = F.embedding(targets.clamp(min=0), table).unflatten(1, (-1, patch))  # (B, T, patch, D)
            angles = 1 - F.cosine_similarity(source[:, :, None], wanted, dim=-1)
            geo = (angles.flatten(1) * (targets != IGNORE)).sum()
        h, by_position = h.flatten(0, 1), targets.reshape(-1, patch)
        if not cfg.fused_loss_computation:
            return self.cross_entropy(h, head, by_position, cfg.vocab_size).view(targets.shape), geo
        size = max(1, LOSS_PIECE // len(head))
        losses = [
            checkpoint(self.cross_entropy, piece, head, wanted, cfg.vocab_size, use_reentrant=False)
            for piece, wanted in zip(h.split(size), by_position.split(size), strict=True)
        ]
        return torch.cat(losses).view(targets.shape), geo


# ---- Parametrisation: standard, u-muP or Complete(d)-P ----


class Rule(NamedTuple):
    optimizer: str
    std: float  # unless the role has its own init
    rate: float  # at the schedule's peak
    decay: float  # a weight shrinks by rate * decay in a step; SPlus first divides the rate by (m + n) / 2
    eps: float


def forward_factor(cfg: Config, kind: str, n: int) -> float:
    """Multiplies a matrix of fan-in n in the forward pass."""
    if cfg.use_uscaling:
        return {"hidden": n**-0.5, "expert": n**-0.5, "head": 1 / n}.get(kind, 1.0)
    return cfg.size("base_width") / n if cfg.use_completed_p and cfg.tie_lm_head and kind == "head" else 1.0


def residual_factors(cfg: Config) -> tuple[float, float]:
    """a and b in x <- b x + a f(x)."""
    if cfg.use_uscaling:
        return cfg.uscaling_tau**0.5, (1 - cfg.uscaling_tau) ** 0.5
    return (cfg.n_layers / cfg.size("base_depth")) ** -cfg.completed_p_alpha if cfg.use_completed_p else 1.0, 1.0


def batch_ratio(cfg: Config) -> float:
    """Complete(d)-P's rho squared: the batch over the base's, divided by the run's tokens over the base's."""
    return cfg.size("base_dataset_size") / (cfg.size("base_batch_size") * max(1, cfg.steps))


def adam_betas(cfg: Config) -> list[float]:
    betas = [cfg.adam_beta1, cfg.adam_beta2, cfg.adam_beta3]
    scaled = cfg.use_completed_p and cfg.completed_p_beta_scaling
    return [1 - batch_ratio(cfg) * (1 - beta) for beta in betas] if scaled else betas


def optimizer_for(cfg: Config, role: Role) -> str:
    matrix = role.kind in ("hidden", "expert") and not role.cosnet
    if cfg.optim in HYPERBALL:
        on_sphere = role.kind == "head" or (matrix and (cfg.scalar_proj_as_hidden_matrix or not role.scalar))
        return cfg.optim if on_sphere else {"adamh": "adamw", "ademamixh": "ademamix"}[cfg.optim]
    if cfg.optim in (*MUON, "splus"):
        return cfg.optim.replace("_moonlight", "") if matrix and not (role.scalar or role.adam) else "adamw"
    return cfg.optim


def rule_for(cfg: Config, role: Role, shape: Sequence[int]) -> Rule:
    optimizer, kind, n = optimizer_for(cfg, role), role.kind, shape[-1]
    w = role.widening or cfg.d_model / cfg.size("base_width")
    std, eps, matrix = (cfg.init_std or 0.0) * role.std_factor, cfg.adam_eps, kind in ("hidden", "expert", "head")
    if role.output and cfg.init_gpt2:
        std /= (2 * cfg.n_layers) ** 0.5
    if matrix and cfg.cosnet:
        std /= 2
    if optimizer in HYPERBALL or (cfg.use_completed_p and matrix):
        std /= w if kind == "head" and cfg.use_completed_p else w**0.5

    decays = role.decays
    if role.scalar and not cfg.scalar_proj_as_hidden_matrix:
        kind, decays = "vector", False
    if decays is None:
        others = cfg.use_completed_p and cfg.completed_p_wd_other
        decays = {"embed": cfg.wd_emb or others, "vector": others, "head": not cfg.use_uscaling}.get(kind, True)
    decay = cfg.weight_decay if decays and cfg.optim not in HYPERBALL else 0.0
    # Hyperball's and SPlus's rates are in other units than those of the matrices that they leave to Adam.
    left_over = kind == "hidden" and cfg.optim in (*HYPERBALL, "splus") and optimizer != cfg.optim
    suffix = "_scalar" if kind == "vector" or left_over else "" if kind == "hidden" else f"_{kind}"
    rate = getattr(cfg, f"learning_rate{suffix}") * role.rate_factor
    # An Adam update's spectral norm grows with the width; an orthogonalised one's only with the width's root.
    muon = optimizer in MUON

    if cfg.use_uscaling:
        rate = (cfg.learning_rate or 0.0) * role.rate_factor
        if kind in ("hidden", "expert"):
            rate *= 1 if muon else n**-0.5
        else:
            rate *= getattr(cfg, f"uscaling_mult{suffix}") or 1
        decay = decay / rate if rate else 0.0
    elif cfg.use_completed_p:
        rho, alpha, width = batch_ratio(cfg) ** 0.5, cfg.completed_p_alpha, cfg.d_model / cfg.size("base_width")
        rate, decay, eps = rate * rho, decay * rho, eps / rho
        if role.in_block and kind != "embed":
            depth = cfg.n_layers / cfg.size("base_depth")
            rate, eps = rate * depth ** (alpha - 1), eps * depth**-alpha
        if kind in ("hidden", "expert", "head"):
            rate, decay = rate / (w**0.5 if muon else w), decay * (w**0.5 if muon else w)
        if kind != "head" and not role.qk and (role.in_block or kind != "vector"):
            eps /= width
        if kind == "expert":
            power = {"none": 0, "sqrt": 0.5, "linear": 1}[cfg.completed_p_experts_scaling]
            e = (cfg.moe_num_routed_experts / cfg.size("base_routed_experts")) ** power
            rate, decay, eps = rate * e, decay / e, eps * e
    return Rule(optimizer, std, rate, decay, eps)


def rules_of(model: Dragon) -> dict[str, Rule]:
    return {name: rule_for(model.cfg, model.roles[name], weight.shape) for name, weight in model.named_parameters()}


def local(x: Tensor) -> Tensor:
    """This rank's rows of a tensor that FSDP may have sharded."""
    return x.to_local() if hasattr(x, "to_local") else x


def whole(x: Tensor) -> Tensor:
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def own_rows(full: Tensor, like: Any) -> Tensor:
    """The rows of `full` that this rank would hold if it were sharded as `like` is."""
    if not hasattr(like, "device_mesh"):
        return full
    mesh = like.device_mesh
    rows = -(-len(full) // mesh.size(mesh.ndim - 1))
    return full[rows * mesh.get_local_rank(mesh.ndim - 1) :][:rows]


@torch.no_grad()
def materialize(model: Dragon, device: torch.device) -> None:
    """Give the parameters memory and first values, one at a time, so that a sharded model is never whole.

    Each has its own seed: its values depend neither on the sharding nor on which other parameters exist.
    """
    buffers = dict(model.named_buffers())
    model.to_empty(device=device)
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])
    rules = rules_of(model)
    with torch.random.fork_rng(devices=[]):
        for name, weight in model.named_parameters():
            torch.default_generator.manual_seed(zlib.crc32(f"{model.cfg.seed} {name}".encode()))
            values, init = torch.empty(weight.shape, device="cpu"), model.roles[name].init
            if init is None:
                values.normal_(0, rules[name].std)
            elif callable(init):
                init(values)
            else:
                values.fill_(init)
            local(weight).copy_(own_rows(values, weight))


def build_model(cfg: Config) -> Dragon:
    """The initialised model, whole and on the CPU."""
    resolve(cfg)
    model = Dragon(cfg)
    materialize(model, torch.device("cpu"))
    return model


# ---- Optimizers ----

SPAM_RESTART, SPAM_RAMP, SPAM_GRACE, SPAM_SPIKE = 500, 150, 20, 5000
STABLE_SPAM_RESTART = 1000
SPLUS_REFRESH = 100


def orthogonalize(X: Tensor) -> Tensor:
    """Five Newton-Schulz steps take the singular values of each matrix of the stack (K, m, n) close to 1."""
    tall, dtype = X.size(-2) > X.size(-1), X.dtype
    size = X.norm(dim=-1, keepdim=True).norm(dim=-2, keepdim=True)  # by rows: on a CPU one long sum comes out short
    X = (X.mT if tall else X) / (size + 1e-7)
    if X.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        X = X.bfloat16()
    for _ in range(5):
        A = X @ X.mT
        X = torch.baddbmm(X, torch.baddbmm(A, A, A, beta=-4.775, alpha=2.0315), X, beta=3.4445)
    return (X.mT if tall else X).to(dtype)


class Optimizer:
    """Every --optim, and SNOO around it, on whole or sharded weights.

    FSDP gives a rank some rows of each matrix, or some whole experts. The rules work on those pieces, and talk to the
    other ranks only for what needs a whole matrix. All state exists from the start, as tensors sharded like their
    weights, so that a checkpoint can fill it in place under any layout.
    """

    def __init__(self, cfg: Config, weights: dict[str, Tensor], rules: dict[str, Rule]) -> None:
        self.cfg, self.weights, self.rules, self.betas = cfg, weights, rules, adam_betas(cfg)
        mesh = getattr(next(iter(weights.values())), "device_mesh", None)
        self.shards = None if mesh is None else mesh.get_group(mesh.ndim - 1)  # the ranks that hold one copy
        self.updates = np.zeros((), np.int64)
        self.halted: Tensor | None = None  # where it is 1, a step leaves the weights as they are
        self.state = {name: self.first_state(weight.detach(), rules[name]) for name, weight in weights.items()}
        self.groups: dict[tuple, list[str]] = defaultdict(list)  # what can be stepped together
        for name, rule in rules.items():
            shape = weights[name].shape if rule.optimizer in MUON else None
            self.groups[rule._replace(std=0.0), shape].append(name)

    def first_state(self, weight: Any, rule: Rule) -> dict[str, Tensor]:
        def zeros(*shape: int) -> Tensor:
            if self.shards is None:
                return weight.new_zeros(shape)
            from torch.distributed.tensor import zeros as sharded_zeros

            return sharded_zeros(
                shape, dtype=weight.dtype, device_mesh=weight.device_mesh, placements=weight.placements
            )

        optimizer, state = rule.optimizer, {"momentum": torch.zeros_like(weight)}
        if optimizer in ("normuon", "muon_modded"):
            state["row_square"] = zeros(*weight.shape[:-1], 1)
        elif optimizer == "splus":
            for side, size in (("left", weight.size(-2)), ("right", weight.size(-1))):
                state[side], state[f"{side}_basis"] = (zeros(*weight.shape[:-2], size, size) for _ in range(2))
        elif optimizer != "muon":
            state["square"] = torch.zeros_like(weight)
        if "ademamix" in optimizer:
            state["slow_momentum"] = torch.zeros_like(weight)
        if optimizer == "stable-spam":
            state["gradient_sizes"] = local(weight).new_zeros(3)
        if self.cfg.second_order_optim:
            state["snoo_weight"], state["snoo_momentum"] = weight.clone(), torch.zeros_like(weight)
        return state

    def tensors(self) -> dict[str, Tensor]:
        named = {f"{name}.{key}": value for name, state in self.state.items() for key, value in state.items()}
        return named | {"updates": torch.from_numpy(self.updates)}

    @torch.no_grad()
    def restart(self) -> None:
        """Forget everything, as if the present weights were the first."""
        self.updates.fill(0)
        for name, state in self.state.items():
            for key, value in state.items():
                local(value).copy_(local(self.weights[name]) if key == "snoo_weight" else torch.zeros(()))

    def over_shards(self, x: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.shards is not None:
            dist.all_reduce(x, op, self.shards)
        return x

    def matrix_norms(self, x: Tensor, experts: bool) -> Tensor:
        """The Frobenius norm of each matrix in (..., rows, n). Experts are whole on their rank."""
        squares = x.square().sum((-2, -1), keepdim=True)
        return (squares if experts else self.over_shards(squares)).sqrt()

    def gradients(self) -> list[Tensor]:
        missing = [name for name, weight in self.weights.items() if weight.grad is None]
        refuse(missing, f"the loss does not depend on {', '.join(missing)}; use it in the forward pass or remove it")
        return [local(weight.grad) for weight in self.weights.values() if weight.grad is not None]

    def gradient_norm(self) -> Tensor:
        return self.over_shards(total_norm(self.gradients()).square()).sqrt()

    @torch.no_grad()
    def step(self, schedule: float) -> None:
        """One update at `schedule` times the peak rates. It may overwrite the gradients."""
        self.updates += 1
        t = int(self.updates)
        for (rule, shape), names in self.groups.items():
            rule = rule._replace(rate=rule.rate * schedule)
            if rule.optimizer in MUON:
                self.muon(names, rule, t, shape)
            elif rule.optimizer in ("adamw", "spam", "stable-spam"):
                self.adamw(names, rule, t)
            else:
                for name in names:
                    with self.unless_halted(local(self.weights[name])):
                        (self.splus if rule.optimizer == "splus" else self.adam_variant)(name, rule, t)
        if self.cfg.second_order_optim and t % self.cfg.second_order_interval == 0:
            self.snoo()

    @contextmanager
    def unless_halted(self, weight: Tensor) -> Iterator[None]:
        before = weight if self.halted is None else weight.clone()
        yield
        if self.halted is not None:
            torch.where(self.halted > 0, before, weight, out=weight)

    def pieces(self, names: Sequence[str], *keys: str) -> list[list[Tensor]]:
        """This rank's part of the weights, of their gradients and of each of these states."""
        weights = [self.weights[name] for name in names]
        columns: list[Any] = [weights, [weight.grad for weight in weights]]
        columns += [[self.state[name][key] for name in names] for key in keys]
        return [[local(x) for x in column] for column in columns]

    def adamw(self, names: list[str], rule: Rule, t: int) -> None:
        """torch's fused AdamW. The two SPAMs first tame the gradient, and restart the moments now and then."""
        from torch.optim.adamw import adamw

        weights, grads, momenta, squares = self.pieces(names, "momentum", "square")
        rate, period = rule.rate, {"spam": SPAM_RESTART, "stable-spam": STABLE_SPAM_RESTART}.get(rule.optimizer)
        age = (t - 1) % period if period else t - 1  # updates since the last restart
        if period and age == 0:
            torch._foreach_zero_(momenta + squares)
        if rule.optimizer == "spam":
            if t > SPAM_RESTART and age < SPAM_RAMP:
                rate *= (1 - math.cos(math.pi * (age + 1) / SPAM_RAMP)) / 2
            for grad, square in zip(grads, squares, strict=True) if age + 1 >= SPAM_GRACE else ():
                # An entry with no history has no spike to cut: a limit of 0 would freeze it until the next restart.
                limit = torch.where(square > 0, (SPAM_SPIKE * square).sqrt(), math.inf)
                grad.clamp_(-limit, limit)
        elif rule.optimizer == "stable-spam":
            for name, grad in zip(names, grads, strict=True):
                self.stabilize(grad, self.state[name]["gradient_sizes"], rule.eps, t)
        held = [i for i, weight in enumerate(weights) if weight.numel()]  # a rank may hold no row of a small tensor
        ages = list(torch.full((len(held),), float(age), device=weights[0].device).unbind())
        weights, grads, momenta, squares = ([column[i] for i in held] for column in (weights, grads, momenta, squares))
        adamw(
            weights, grads, momenta, squares, [], ages, fused=True, amsgrad=False, found_inf=self.halted,
            beta1=self.betas[0], beta2=self.betas[1], lr=rate, weight_decay=rule.decay, eps=rule.eps, maximize=False,
        )  # fmt: skip

    def stabilize(self, grad: Tensor, sizes: Tensor, eps: float, t: int) -> None:
        """Stable-SPAM: scale down entries above the usual maximum, then set the norm from its own history."""
        usual_peak, usual_norm, usual_square = sizes
        peak = self.over_shards(grad.abs().max() if grad.numel() else grad.new_zeros(()), dist.ReduceOp.MAX)
        limit = usual_peak.lerp_(peak, 0.001) / (1 - 0.999**t)
        grad.copy_(torch.where(grad.abs() > limit, grad / peak * limit, grad))
        norm = self.over_shards(grad.square().sum()).sqrt()
        mean = usual_norm.lerp_(norm, 0.3) / (1 - 0.7**t)
        square = usual_square.lerp_(norm.square(), 0.1) / (1 - 0.9**t)
        grad.div_(norm.clamp(min=1e-20)).mul_(mean / (square.sqrt() + eps))

    def adam_variant(self, name: str, rule: Rule, t: int) -> None:
        """AdEMAMix, and the hyperball step along its direction or Adam's."""
        (weight,), (grad,), (momentum,), (square,) = self.pieces([name], "momentum", "square")
        beta1, beta2, beta3 = self.betas
        direction = momentum.lerp_(grad, 1 - beta1) / (1 - beta1**t)
        if "ademamix" in rule.optimizer:
            progress = min(1.0, t / self.cfg.steps)
            alpha = self.cfg.alpha_ademamix * progress
            beta3 = math.exp(1 / ((1 - progress) / math.log(beta1) + progress / math.log(beta3)))  # linear half-life
            direction.add_(local(self.state[name]["slow_momentum"]).lerp_(grad, 1 - beta3), alpha=alpha)
            if self.cfg.alpha_normalize:
                direction /= 1 + alpha
        direction /= (square.lerp_(grad.square(), 1 - beta2) / (1 - beta2**t)).sqrt_().add_(rule.eps)
        if rule.optimizer in HYPERBALL:
            radius = self.matrix_norms(weight, weight.ndim == 3)
            weight -= direction * (rule.rate * radius / self.matrix_norms(direction, weight.ndim == 3).clamp(min=1e-10))
            weight *= radius / self.matrix_norms(weight, weight.ndim == 3).clamp(min=1e-10)
        else:
            weight.mul_(1 - rule.rate * rule.decay).sub_(direction, alpha=rule.rate)

    def muon(self, names: list[str], rule: Rule, t: int, shape: torch.Size) -> None:
        """Matrices of one shape, or stacks of experts."""
        weights, grads, momenta = self.pieces(names, "momentum")
        (m, n), experts = shape[-2:], len(shape) == 3
        torch._foreach_lerp_(momenta, grads, 0.05)
        torch._foreach_lerp_(grads, momenta, 0.95)  # Nesterov
        if experts:  # a layer's stack is a large enough batch
            updates = (orthogonalize(x) if self.shards else self.shared_out(x, m) for x in grads)
        else:
            updates = (x for x in self.shared_out(torch.stack(grads), m))
        for name, weight, update in zip(names, weights, updates, strict=True):
            if rule.optimizer == "muon":
                with self.unless_halted(weight):
                    weight.mul_(1 - rule.rate * rule.decay).sub_(update, alpha=rule.rate * 0.2 * max(m, n) ** 0.5)
                continue
            rows = local(self.state[name]["row_square"]).lerp_(update.square().mean(-1, keepdim=True), 0.05)
            update = update / ((rows / (1 - 0.95**t) if rule.optimizer == "muon_modded" else rows).sqrt() + 1e-8)
            if rule.optimizer == "normuon":
                update *= 0.2 * (m * n) ** 0.5 / self.matrix_norms(update, experts).clamp(min=1e-10)
            if rule.decay:  # cautiously: only where the update shrinks the weight too
                update += rule.decay * weight * (update * weight >= 0)
            with self.unless_halted(weight):
                weight.sub_(update, alpha=rule.rate)

    def shared_out(self, stack: Tensor, m: int) -> Tensor:
        """`orthogonalize` a stack (count, this rank's rows, n) of m x n matrices, each on one rank only."""
        ranks = dist.get_world_size(self.shards) if dist.is_initialized() else 1
        if ranks == 1:
            return orthogonalize(stack)
        count, held, n = stack.shape
        each, rows = -(-count // ranks), m if self.shards is None else -(-m // ranks)
        stack = F.pad(stack, (0, 0, 0, rows - held, 0, each * ranks - count))
        out = torch.empty_like(stack)
        if self.shards is None:
            mine = orthogonalize(stack[dist.get_rank() * each :][:each])
            dist.all_gather(list(out.split(each)), mine.contiguous())
            return out[:count]
        dist.all_to_all_single(out, stack, group=self.shards)  # every rank's rows of my matrices
        mine = orthogonalize(out.view(ranks, each, rows, n).transpose(0, 1).flatten(1, 2)[:, :m])
        mine = F.pad(mine, (0, 0, 0, ranks * rows - m)).unflatten(1, (ranks, rows)).transpose(0, 1)
        dist.all_to_all_single(out, mine.flatten(0, 1).contiguous(), group=self.shards)
        return out[:count, :held]

    def splus(self, name: str, rule: Rule, t: int) -> None:
        """The sign of the momentum, taken in the eigenbases of the gradient's two covariances."""
        weight, state = self.weights[name], self.state[name]
        assert weight.grad is not None
        local(state["momentum"]).lerp_(local(weight.grad), 1 - self.betas[0])
        grad, momentum = whole(weight.grad), whole(state["momentum"])
        if t == 1:
            update = momentum.sign()  # the bases start as the identity
        else:
            left, right = whole(state["left_basis"]), whole(state["right_basis"])
            update = left @ (left.mT @ momentum @ right).sign() @ right.mT
        rate = rule.rate * 2 / sum(weight.shape[-2:])
        local(weight).sub_(own_rows(update, weight), alpha=rate).mul_(1 - rate * rule.decay)
        for side, covariance in (("left", grad @ grad.mT), ("right", grad.mT @ grad)):
            local(state[side]).lerp_(own_rows(covariance, weight), 0.001)
            if t == 1 or t % SPLUS_REFRESH == 0:
                average = whole(state[side]).nan_to_num(0, 0, 0)  # a halted run is to end with its own message
                average = average.cpu() if average.is_mps else average
                # In fp64: the fp32 solver can fail to converge on an average of few gradients, which has low rank.
                local(state[f"{side}_basis"]).copy_(own_rows(torch.linalg.eigh(average.double())[1], weight))

    def snoo(self) -> None:
        mu = self.cfg.second_order_momentum
        weights, _, anchors, momenta = self.pieces(list(self.weights), "snoo_weight", "snoo_momentum")
        for weight, anchor, momentum in zip(weights, anchors, momenta, strict=True):
            drift = anchor - weight
            momentum.mul_(mu).add_(drift)
            with self.unless_halted(weight):
                weight.copy_(anchor.sub_(drift.add_(momentum, alpha=mu), alpha=self.cfg.second_order_lr))


@torch.no_grad()
def balance_experts(model: Dragon, rate: float) -> dict[str, Any]:
    """Move each router's bias towards an even load. Returns the loads' entropies, 1 being even."""
    layers = {i: block.mlp for i, block in enumerate(model.blocks) if isinstance(block.mlp, MoE)}
    if not layers:
        return {}
    loads = torch.stack([layer.load for layer in layers.values()])  # (layers, E)
    if dist.is_initialized():
        dist.all_reduce(loads)
    E, total = loads.size(1), loads.sum(1, keepdim=True)
    for layer, direction in zip(layers.values(), (total - E * loads).sign(), strict=True):
        layer.bias.add_(rate * direction)
        layer.load.zero_()
    entropies = (torch.special.entr(loads / total).sum(1) / math.log(max(E, 2))).clamp(max=1)
    return {f"moe_entropy_{i}": entropy for i, entropy in zip(layers, entropies, strict=True)}


# ---- Schedules: each is a function of the steps done ----


def ramps(cfg: Config, steps: int) -> tuple[int, int]:
    """Steps of warm-up and of warm-down in a schedule of so many steps. A typed one shortens the other."""
    up, down = (getattr(cfg, name) if cfg.settled(name) else None for name in ("warmup_iters", "warmdown_iters"))
    up = max(0, min(200, steps // 5, steps - (down or 0))) if up is None else up
    down = max(0, min(steps // 5, steps - up)) if down is None else down
    refuse(up + down > steps, f"--warmup_iters {up} and --warmdown_iters {down} exceed the {steps} steps; shorten one")
    return up, down


def window_at(cfg: Config, step: int) -> int:
    """The window of all attention; 0 is unbounded."""
    if not cfg.slw_warmup_iters:
        return cfg.slw_window
    start, end, steps = cfg.slw_start, cfg.size("slw_end"), max(1, int(cfg.slw_warmup_iters * cfg.steps))
    x = start + (end - start) * min(step, steps) / steps
    if cfg.complete_slw:
        return min((n for n in range(start, end + 1) if end % n == 0), key=lambda n: abs(n - x))
    return min(end, math.ceil(x / cfg.slw_increment) * cfg.slw_increment)


def geo_weight_at(cfg: Config, step: int) -> float:
    since = step - cfg.geo_loss_offset_iters
    rise = since / cfg.geo_loss_warmup_iters if cfg.geo_loss_warmup_iters else 1
    fall = (cfg.steps - step) / cfg.geo_loss_decay_iters if cfg.geo_loss_decay_iters else 1
    return cfg.geo_loss_coeff * min(1, rise, fall) if since >= 0 else 0.0


# ---- Evaluation and inspection ----


@torch.no_grad()
def validate(model: Dragon, corpus: Corpus, machine: Machine) -> dict[str, float]:
    """The loss on the first --val_iterations global batches, token by token; with patches, patch by patch too."""
    cfg, rows = model.cfg, model.cfg.size("device_batch_size")
    tokens = corpus.val[: cfg.val_iterations * cfg.batch_size * cfg.sequence_length + 1]

    def score(inputs: np.ndarray, targets: np.ndarray, patch: int = 1) -> Tensor:
        with autocast(machine):
            losses, _ = model(*(torch.from_numpy(x).to(machine.device) for x in (inputs, targets)), patch)
        return torch.from_numpy(corpus.score(inputs, targets, losses.cpu().numpy()))

    def total(scores: Iterator[Tensor]) -> dict[str, float]:
        return corpus.validation_row(machine.sum(torch.stack(list(scores)).sum(0)).numpy())

    model.eval()
    row = total(score(*batch) for batch in validation_batches(tokens, cfg.sequence_length, rows, machine))
    if (K := cfg.patch) > 1 and len(tokens) >= 2 * K:
        end = len(tokens) // K * K  # a patch's targets lie K tokens on, which is K - 1 more than these batches give
        views = tokens[: end - K + 1], tokens[K - 1 : end]
        pairs = zip(*(validation_batches(view, K * cfg.sequence_length, rows, machine) for view in views), strict=True)
        row["val_patch_loss"] = total(score(inputs, targets, K) for (inputs, _), (_, targets) in pairs)["val_loss"]
    model.train()
    return row


@torch.no_grad()
def inspect(model: Dragon, run: Run, loss_scale: float) -> None:
    """Append each parameter's statistics, and its gradient's norm before clipping, to inspect.jsonl."""
    lines = []
    for name, weight in model.named_parameters():
        assert weight.grad is not None
        w, grad_norm = whole(weight), total_norm([whole(weight.grad)]) / loss_scale
        values = torch.stack([total_norm([w]), w.min(), w.max(), w.mean(), grad_norm]).tolist()
        row = dict(zip(("param_norm", "param_min", "param_max", "param_avg", "grad_norm"), values, strict=True))
        lines.append(json.dumps({"step": run.step, "param": name} | row) + "\n")

    def append() -> None:
        with writing(run.dir / "inspect.jsonl"), (run.dir / "inspect.jsonl").open("a") as file:
            file.writelines(lines)

    run.world.first(append)


def drop_later_inspections(run: Run) -> None:
    if (path := run.dir / "inspect.jsonl").exists():
        kept = [row for row in read_rows(path) if row["step"] <= run.step]
        with replacing(path) as file:
            file.writelines(json.dumps(row).encode() + b"\n" for row in kept)


def start_coord_check(model: Dragon, batches: Batches, machine: Machine) -> CoordCheck:
    cfg, matrices = model.cfg, {}
    for name, weight in model.named_parameters():
        if (kind := model.roles[name].kind) != "vector":
            matrices[name] = kind, forward_factor(cfg, kind, weight.size(-1))
    ids = torch.from_numpy(batches.tokens.read(0, cfg.sequence_length)).long().to(machine.device)

    def probe() -> Tensor:
        with autocast(machine):
            return model(ids[None])

    run: dict[str, Any] = {"d_model": cfg.d_model, "n_layers": cfg.n_layers, "batch_size": cfg.batch_tokens}
    run |= {"lr": cfg.learning_rate, "head_dim": cfg.head_dim, "base_width": cfg.base_width}
    run |= {"parametrization": cfg.parametrization, "optim": cfg.optim, "model": cfg.layers_config + "+moe" * cfg.moe}
    pattern = cfg.layers_config[: (2 * cfg.layers_config).index(cfg.layers_config, 1)]  # "lrd" of "lrdlrd"
    run |= {"family": pattern + "+moe" * cfg.moe, "branch": residual_factors(cfg)[0]}
    run |= {"base_depth": cfg.base_depth if cfg.use_completed_p else None}
    blocks = {f"blocks.{i}": block for i, block in enumerate(model.blocks)}
    return CoordCheck(cfg, machine, model, matrices, blocks, probe, run, cfg.run_name)


# ---- Setting up: earlier runs, data, kernels and sharding ----

# What --load_arg_from_config leaves behind: where a launch starts, ends, runs and writes.
LAUNCH_FLAGS = (
    "out_dir log_dir run_name wandb_name resume_from start_from_dir load_arg_from_config load_optim load_sched "
    "stop_at dry_run device precision parallel device_batch_size"
)


def run_folder_of(source: str) -> Path | None:
    """The run that a run folder, its checkpoints/, one checkpoint or its export/ belongs to."""
    path = Path(source).expanduser().resolve()
    inside = {"checkpoints": path.parent, "export": path.parent}.get(path.name, path)
    folder = path.parent.parent if path.parent.name == "checkpoints" else inside
    return folder if (folder / "config.json").exists() and (folder / "source").is_dir() else None


def has_checkpoint(cfg: Config) -> bool:
    return bool(cfg.out_dir and checkpoints.listed(Path(cfg.out_dir).expanduser() / "checkpoints"))


def earlier_run(cfg: Config) -> Path | None:
    """Settle the run folder. Returns the run that this one resumes or starts from, if any."""
    source = cfg.resume_from or cfg.start_from_dir
    folder = run_folder_of(source) if source else None
    if cfg.out_dir:
        cfg.idle("log_dir", "beside --out_dir")
    elif cfg.typed("log_dir") or cfg.run_name:
        cfg.out_dir = str(Path(cfg.log_dir, cfg.run_name or time.strftime("dragon-%Y%m%d-%H%M%S")))
    elif cfg.resume_from and folder:
        cfg.out_dir = str(folder)
    if source and has_checkpoint(cfg):  # this run is under way, and no longer needs its source
        here = run_folder_of(cfg.out_dir or "")
        refuse(cfg.start_from_dir and here == folder, "--start_from_dir begins a new run; give it another --out_dir")
        folder = here
    elif source:
        flag = "--resume_from" if cfg.resume_from else "--start_from_dir"
        path = Path(source).expanduser()
        saved = (
            path.is_file()
            or any(path.glob("*.safetensors"))
            or any(map(checkpoints.listed, (path, path / "checkpoints")))
        )
        refuse(not saved, f"{flag} {source} holds no checkpoint; name a run folder or one of its checkpoints")
    refuse(
        cfg.resume_from and cfg.load_arg_from_config and not folder,
        f"--load_arg_from_config: no run's config.json lies with {source}; type the flags instead",
    )
    return folder


def settle(cfg: Config) -> Corpus:
    """Resolve every flag, from an earlier run, the hardware and the data, and load that data."""
    earlier = earlier_run(cfg)
    record = read_json(earlier / "config.json", FORMAT) if earlier else {}
    refuse(record and "layers_config" not in record.get("flags", {}), f"{earlier} is not a run of this script")
    names = [*MODEL_FLAGS, "vocab_size"] if cfg.start_from_dir else []
    if cfg.resume_from and cfg.load_arg_from_config:
        names = [name for name in FLAGS if name not in LAUNCH_FLAGS.split()]
    inherited = {name: value for name, value in record.get("flags", {}).items() if name in names}
    if "optim" in inherited and (cfg.typed("learning_rate") or cfg.typed("optim")):
        for name, rate in default_rates(record["flags"]).items():
            if inherited[name] == rate and name not in record["typed"]:  # it was derived, so derive it again
                del inherited[name]
            elif not cfg.typed(name):
                warn(f"--{name} stays at {inherited[name]:g}, as chosen for {earlier}; type it to change it")
    cfg.choose(**{name: tuple(value) if isinstance(value, list) else value for name, value in inherited.items()})
    if cfg.preset is None:
        cuda = pick_device(cfg.device).type == "cuda"
        cfg.fill(preset="reference" if cuda else "cpu")
        say(f"preset: {cfg.preset}, as there is {'a' if cuda else 'no'} CUDA device (--preset picks another)")
    if cfg.dataset_type == "mg":
        cfg.fill(token_dtype="uint32")
    stated_vocabulary = cfg.vocab_size
    resolve(cfg)  # bad flags are refused before any data is read
    cfg.fill(vocab_size=stated_vocabulary)
    tokenizer = str(earlier / "tokenizer") if earlier and (earlier / "tokenizer").exists() else None
    corpus = load_corpus(cfg, "gpt2" if cfg.preset == "reference" else "bytes", tokenizer)
    vocab_size, row_tokens = corpus.vocab_size, cfg.sequence_length * cfg.patch
    if corpus.is_builtin and cfg.dry_run and cfg.preset == "reference" and cfg.typed("preset"):
        vocab_size = cfg.vocab_size or (vocab_size if cfg.tokenizer else 50257)
        say("dry run: shown at full size, as on real data; a run on this corpus would be smaller")
    elif corpus.is_builtin:
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        if not cfg.settled("batch_size"):
            cfg.choose(batch_size=-(-corpus.shrunk(cfg.batch_size, row_tokens) // ranks) * ranks)
        if not cfg.settled("steps"):
            cfg.choose(steps=min(cfg.steps, corpus.few_passes(cfg.batch_tokens)))
    cfg.choose(vocab_size=vocab_size)
    resolve(cfg)
    if cfg.bos_id is None:
        gpt2 = 50256 if vocab_size in range(50257, 50305) else None
        cfg.fill(bos_id=corpus.tokenizer.separator if corpus.tokenizer else gpt2)
    if cfg.intra_doc_masking:
        refuse(
            cfg.bos_id is None, "--intra_doc_masking needs --bos_id, as the data does not say what starts a document"
        )
        cfg.require("bos_id", lambda token: token < vocab_size, f"one of the {vocab_size} ids")
    if cfg.dataset_type:
        wanted = {"hf": ("llm.c",), "mg": ("Megatron", "headerless")}[cfg.dataset_type]
        refuse(
            not all(kind.startswith(wanted) for kind in corpus.kinds),
            f"--dataset_type {cfg.dataset_type} means {wanted[0]} shards, but --data is "
            f"{', '.join(sorted(corpus.kinds))}; leave the flag out",
        )
    if cfg.resume_from and record and not has_checkpoint(cfg):  # else the run folder makes this check
        check_branch(cfg, corpus, record["identity"])
    cfg.check_run_flags()
    cfg.check_coord_flags()
    warn_about_idle_flags(cfg)
    # A schedule that starts anew keeps only the lengths that a user once typed.
    cfg.chosen -= {"warmup_iters", "warmdown_iters"} - set(record.get("typed", ()))
    return corpus


def identity_of(cfg: Config, corpus: Corpus) -> dict[str, Any]:
    flags = {f"--{name}": getattr(cfg, name) for name in [*MODEL_FLAGS, "vocab_size", "coord_check"]}
    return public(flags | corpus.identity)


def check_branch(cfg: Config, corpus: Corpus, old: dict[str, Any]) -> None:
    """A branch keeps its source's model, but may go on with other data."""
    for key, value in identity_of(cfg, corpus).items():
        if old.get(key, value) != value:
            difference = f"{key} is {old[key]} in {cfg.resume_from} and {value} here"
            refuse(key.startswith("--"), f"{difference}; type that run's flags, or add --load_arg_from_config")
            warn(f"branching onto other data: {difference}")


class FreshOptimizerState(TorchState):
    """Saves everything, but restores only the model."""

    def restore(self, folder: Path) -> None:
        load_weights(self.model, folder)


def reset_of(cfg: Config) -> list[Any] | None:
    """What --no_load_optim and --no_load_sched ask for. Checkpoints note it, so that a repeated command resets once."""
    asked = cfg.resume_from and not (cfg.load_optim and cfg.load_sched)
    return [cfg.load_optim, cfg.load_sched, optimizer_flags(cfg), cfg.steps] if asked else None


def optimizer_flags(cfg: Config) -> str:
    return f"--optim {cfg.optim.replace('_moonlight', '')}" + " --second_order_optim snoo" * bool(
        cfg.second_order_optim
    )


def check_source(cfg: Config, model: Dragon) -> None:
    """Refuse what does not suit the weights or the checkpoint to be loaded, before the run folder records any flag."""
    own = has_checkpoint(cfg)
    if cfg.start_from_dir and not own:
        source = Weights(cfg.start_from_dir, "--start_from_dir")
        if source.checkpoint:
            live = {name: list(tensor.shape) for name, tensor in model_tensors(model).items()}
            check_shapes(source.checkpoint, Saved(source.checkpoint, "model/").shapes, live)
    if not (named := cfg.out_dir if own else cfg.resume_from):
        return
    path = Path(named).expanduser()
    folder = [path, *(step for _, step in checkpoints.listed(path) or checkpoints.listed(path / "checkpoints"))][-1]
    try:
        manifest = read_json(folder / checkpoints.MANIFEST)
        step, notes = manifest["step"], manifest["notes"]
    except (UserError, KeyError):  # loading names the damage, or falls back on an earlier checkpoint
        return
    resets = reset_of(cfg) and not (own and notes.get("reset") == reset_of(cfg))
    refuse(
        (was := notes.get("optimizer", optimizer_flags(cfg))) != optimizer_flags(cfg)
        and (cfg.load_optim or not resets),
        f"{folder} holds the state of {was}, not of {optimizer_flags(cfg)}; "
        f"go back to that, or start a fresh optimizer with --resume_from {named} --no_load_optim",
    )
    if resets and not cfg.load_sched:
        refuse(step >= cfg.steps, f"--no_load_sched has no step left to schedule; raise --steps above {step}")
        ramps(cfg, cfg.steps - step)
    elif "schedule" in notes and (cfg.typed("warmup_iters") or cfg.typed("warmdown_iters")):
        ramps(cfg, cfg.steps - notes["schedule"][0])


def resume(run: Run, cfg: Config, machine: Machine, model: Dragon, optimizer: Optimizer, scale: LossScale) -> None:
    """Continue from the run folder's newest checkpoint; failing that, from --resume_from or --start_from_dir."""
    named, start = cfg.resume_from, None
    if named and not run.checkpoint:
        start = Path(machine.first(lambda: str(checkpoints.find(Path(named).expanduser()))))
    elif named and run.checkpoint and Path(named).name.startswith("step_") and Path(named).name != run.checkpoint.name:
        warn(f"{run.dir} has gone on to {run.checkpoint.name}; to start again from {named}, give a new --out_dir")
    reset = reset_of(cfg)
    done = reset and run.checkpoint and read_json(run.checkpoint / checkpoints.MANIFEST)["notes"].get("reset") == reset
    resets = reset and not done
    if done:
        say("--load_optim and --load_sched have acted in this run already, so it resumes as it stood")
    fresh = resets and not cfg.load_optim
    if cfg.start_from_dir and not run.checkpoint:
        Weights(cfg.start_from_dir, "--start_from_dir").load_into(model)
        optimizer.restart()
    extra = {f"optimizer/{name}": tensor for name, tensor in optimizer.tensors().items()} | {"loss_scale": scale.state}
    state = (FreshOptimizerState if fresh else TorchState)(machine, model, extra=extra)
    run.resume(None if cfg.coord_check else state, start)
    if fresh:
        optimizer.restart()
    run.notes["optimizer"] = optimizer_flags(cfg)
    if resets:
        run.notes |= {"reset": reset} | (
            {} if cfg.load_sched else {"schedule": [run.step, *ramps(cfg, cfg.steps - run.step)]}
        )
    machine.first(lambda: drop_later_inspections(run))
    model.set_step(run.step)


def convolved(ctx: Context, x: Tensor, weight: Tensor) -> Tensor:
    """For the trials: `Conv.activated` as a function of its weight."""
    conv = Conv(len(weight))
    for name, p in list(conv.named_parameters(recurse=False)):  # an edit may have added some
        delattr(conv, name)
        setattr(conv, name, weight if name == "weight" else weight.new_full(p.shape, 0.5))
    return torch.stack([conv.activated(narrow(x), ctx, length) for length in (0.0, x.size(-1) ** 0.5)])


def check_twins(model: Dragon) -> None:
    """Refuse an edit that has reached only one of a kernel's forms, or only its forward pass."""
    T, kinds = BLOCK + 8, {type(layer) for layer in model.modules()}
    t, cfg, heads = torch.arange(T)[None], model.cfg, (1, T, 2, 8)

    def delta(ctx: Context, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        return delta_rule(q, unit_length(k), v, -0.1 * F.softplus(decay), beta.sigmoid(), ctx)

    twins.check("`unit_rms` and `UnitRMS`", partial(unit_rms, eps=1e-6), (4, 8))
    loss = partial(cross_entropy, targets=torch.tensor([[0], [IGNORE], [4]]), vocab_size=5)
    twins.check("the branches of `cross_entropy`", loss, (3, 4), (6, 4))
    for starts in [None] + [(t == 5) | (t == T - 40)] * bool(cfg.intra_doc_masking or cfg.complete_slw):
        ctx = make_context(0 * t, starts, local_window=20)
        for reach in (ctx.whole, ctx.local) * (Attention in kinds and not cfg.softcap_attn):
            twins.check("`attend` and `BlockAttention`", partial(attend, reach=reach, scale=0.3), *[heads] * 3)
        if Conv in kinds:
            twins.check("`Conv` and `DepthwiseConv`", partial(convolved, ctx), heads, (16, 1, 4))
        if DeltaNet in kinds:
            twins.check("`DeltaChunks` and `KeyProducts`", partial(delta, ctx), *[heads] * 3, heads[:3], heads[:3])
    if MoE in kinds:
        twins.check(
            "`ExpertLoop`", partial(expert_matmul, counts=torch.tensor([2, 3]), grouped=False), (5, 4), (2, 3, 4)
        )


def choose_kernels(model: Dragon, machine: Machine) -> frozenset[str]:
    """Try each fast kernel that the model could use, at the model's own head sizes, against its plain twin."""
    cfg, device, T = model.cfg, machine.device, 150
    if cfg.kernels == "plain" or (cfg.kernels == "auto" and device.type != "cuda"):
        say("kernels: plain PyTorch" + (" (the fast ones need CUDA)" if cfg.kernels == "auto" else ""))
        return frozenset()
    generator, segmented = torch.Generator().manual_seed(0), cfg.intra_doc_masking or cfg.complete_slw
    micro_batch = min(cfg.device_batch_size or 1, -(-cfg.batch_size // machine.size)), cfg.sequence_length

    def attention(ctx: Context, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, ctx.local, q.size(-1) ** -0.5, cfg.softcap_attn)

    def delta(ctx: Context, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        return delta_rule(unit_length(q), unit_length(k), v, -0.1 * F.softplus(decay), beta.sigmoid(), ctx)

    def scan(ctx: Context, q: Tensor, k: Tensor, v: Tensor, decay: Tensor) -> Tensor:
        return linear_scan(q, k, v, -0.1 * F.softplus(decay), ctx)

    def experts(ctx: Context, x: Tensor, weight: Tensor) -> Tensor:
        return expert_matmul(x, weight, torch.tensor([T - 50, 0, 50], device=device), "grouped" in ctx.fast)

    def heads(*shapes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        return tuple((2, T, *shape) for shape in shapes)

    trials: list[tuple[str, Callable, tuple]] = []
    masked = segmented or cfg.slw_warmup_iters or cfg.slw_window or cfg.softcap_attn
    for m in model.modules():
        if (
            isinstance(m, Attention)
            and not m.sparse
            and (masked or (m.local and cfg.swa_window_size < cfg.sequence_length))
        ):
            shapes = heads((m.q_heads, m.key_width), (m.k_heads, m.key_width), (m.v_heads, m.width))
            trials.append(("flex", attention, shapes))
        elif isinstance(m, DeltaNet | Mamba):
            keys, values, gates = (m.heads, m.key_width), (m.heads, m.width), (m.heads,)
            if isinstance(m, Mamba):
                trials.append(("scan", scan, heads(keys, keys, values, gates)))
            else:
                shapes = heads(keys, keys, values, keys if m.per_channel else gates, gates)
                trials.append(("kda" if m.per_channel else "gdn", delta, shapes))
                if m.convs and m.key_width.bit_count() == m.width.bit_count() == 1:
                    trials += [("conv", convolved, (*heads(x), (math.prod(x), 1, 4))) for x in (keys, values)]
        elif isinstance(m, MoE):
            trials += [("grouped", experts, ((T, w.size(2)), (3, *w.shape[1:]))) for w in (m.up, m.down)]
    titles = {"flex": "FlexAttention", "grouped": "grouped_mm", "gdn": "fla-core's chunk_gated_delta_rule"}
    titles |= {"kda": "fla-core's chunk_kda", "scan": "fla-core's chunk_simple_gla", "conv": "the fused convolution"}

    def path(function: Callable, *fast: str) -> Callable[..., Tensor]:
        def call(*xs: Tensor) -> Tensor:
            ids = (torch.arange(xs[0].size(0) * xs[0].size(1), device=device) % 97).view(xs[0].shape[:2])
            return function(make_context(ids, ids == 0 if segmented else None, 70, fast=frozenset(fast)), *xs)

        return call

    works: dict[str, bool] = {}
    for name, function, shapes in dict.fromkeys(trials):
        inputs = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
        if works.get(name, True):
            tune_at = micro_batch if function in (delta, scan) else None
            works[name] = machine.fast_path_agrees(titles[name], path(function, name), path(function), inputs, tune_at)
    return frozenset(name for name in works if works[name])


def copied_bytes(model: Dragon, machine: Machine) -> int:
    """The backward pass keeps each matrix as it was multiplied: cast, or scaled by u-muP. FSDP cannot free that."""
    cfg = model.cfg
    each = 2 if machine.precision != "fp32" else 4 if cfg.use_uscaling else 0
    return each * sum(
        model.get_parameter(name).numel()
        for name, role in model.roles.items()
        if role.kind in ("hidden", "expert", "head") and not (role.in_block and cfg.activation_checkpointing)
    )


def plan_parallelism(model: Dragon, machine: Machine) -> int:
    """Settle --parallel and --device_batch_size. Returns how many ranks share one copy of the model."""
    cfg, ranks_here = model.cfg, int(os.environ.get("LOCAL_WORLD_SIZE", machine.size))
    check_divides("--batch_size", cfg.batch_size, machine.size, "each rank takes as many rows")
    share, most = cfg.batch_size // machine.size, max(1, MICRO_BATCH_TOKENS // cfg.sequence_length)
    if cfg.device_batch_size is None:
        cfg.fill(device_batch_size=max(rows for rows in range(1, min(share, most) + 1) if share % rows == 0))
    state = Optimizer(cfg, dict(model.named_parameters()), rules_of(model)).tensors()  # without memory, like the model
    size = sum(2 * p.nbytes for p in model.parameters()) + sum(x.nbytes for x in state.values())
    if machine.size == 1:
        cfg.idle("parallel", "in a single process; launch with torchrun")
    crowded = machine.highest(int(size > machine.memory_bytes() / 4))  # activations need the rest
    shards = ranks_here if machine.size > 1 and (cfg.parallel == "fsdp" or (cfg.parallel == "auto" and crowded)) else 0
    refuse(len(set(machine.gather(shards))) > 1, "FSDP needs as many ranks on every machine; use --parallel ddp")
    layout = (
        f"FSDP, {machine.size // shards} x {shards} shards" if shards else "DDP" if machine.size > 1 else "one process"
    )
    rows = min(share, cfg.size("device_batch_size"))
    say(f"parallel: {layout}; {cfg.batch_size} rows a step, as {-(-share // rows)} x {rows} on each rank")
    need, memory = size / (shards or 1) / 1e9, machine.memory_bytes() / 1e9
    say(f"memory per device: {need:.3g} GB of weights, gradients and optimizer state, plus activations")
    if copies := copied_bytes(model, machine) / 1e9:
        say(f"  and {copies:.3g} GB of unsharded copies of the matrices; --activation_checkpointing frees the blocks'")
        need += copies
    refuse(
        need > memory and not cfg.dry_run,
        f"the model needs {need:.3g} GB on a device with {memory:.3g} GB; shard it over more ranks or lower --d_model",
    )
    return shards


def distribute(model: Dragon, machine: Machine, shards: int) -> nn.Module:
    """Shard or replicate the model, and fill it. Returns what the training passes call."""
    if shards:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        # It warns of in-place changes to a returned view, such as the keys that a block lends. None is changed.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        sizes = {"replicas": machine.size // shards, "shards": shards} if shards < machine.size else {"shards": shards}
        mesh = init_device_mesh(machine.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    materialize(model, machine.device)
    if shards or machine.size == 1:
        return model
    # Broadcasting buffers would overwrite each rank's counts of expert load.
    return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)


def compile_blocks(model: Dragon) -> None:
    """Block by block, so that layers of one letter share their code and FSDP's hooks stay outside."""
    allow_recompiles()
    torch._dynamo.config.optimize_ddp = False
    torch._dynamo.config.nested_graph_breaks = True  # else `call_fla` also cuts each function around it
    options: Any = {"use_fast_math": True}  # a GPU's own instruction for exp
    compiled: Any = partial(torch.compile, dynamic=model.cfg.compile_dynamic, options=options)
    for block in model.blocks:
        block.compute = compiled(block.compute)
    model.cross_entropy = compiled(cross_entropy)


def flops_per_token(model: Dragon) -> float:
    """Forward and backward, counting the matmuls of active weights, of attention and of the recurrent states."""
    cfg, T = model.cfg, model.cfg.sequence_length
    share = {"hidden": 1, "head": 1, "expert": cfg.moe_num_active_experts / cfg.moe_num_routed_experts}
    total = sum(p.numel() * share.get(model.roles[name].kind, 0) for name, p in model.named_parameters())
    total += model.embedding.numel() * cfg.tie_lm_head
    for m in model.modules():
        if isinstance(m, Attention):
            span = min(T, cfg.swa_window_size) if m.local else T
            total += m.q_heads * (m.key_width + m.width) * span * (1 - span / (2 * T))
        elif isinstance(m, DeltaNet | Mamba):
            total += m.heads * m.key_width * m.width * (2 * m.rank if isinstance(m, Mamba) else 3)
    return 6 * total / cfg.patch


def show_parameters(model: Dragon) -> None:
    """One row for each parameter; those that differ only in their layer share it."""
    rows: Counter[tuple[str, ...]] = Counter()
    for name, rule in rules_of(model).items():
        role, shape = model.roles[name], "x".join(map(str, model.get_parameter(name).shape))
        init = f"{rule.std:.3g}" if role.init is None else "own" if callable(role.init) else f"={role.init:.3g}"
        numbers = (f"{number:.3g}" for number in (rule.rate, rule.decay, rule.eps))
        rows[re.sub(r"^(blocks|ngrams)\.\d+", r"\1.*", name), shape, role.kind, rule.optimizer, init, *numbers] += 1
    table = [("parameter", "shape", "class", "optimizer", "std", "rate", "decay", "eps", "count")]
    table += [(*row, str(count)) for row, count in rows.items()]  # type: ignore[misc]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    say("\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table))
    cfg, count = model.cfg, sum(p.numel() for p in model.parameters())
    say(f"model: {cfg.layers_config}, width {cfg.d_model}, {count:,} parameters, {cfg.parametrization} parametrisation")


# ---- Training ----


def accumulate(
    model: Dragon, trained: Any, rows: np.ndarray, machine: Machine, geo_weight: float, scale: float
) -> Tensor:
    """Leave `scale` times the global batch's gradient in the weights. Returns its mean cross-entropy and geo loss."""
    K, sums = model.cfg.patch, torch.zeros(2, device=machine.device)
    tokens = put(rows, machine.device).long()
    targets, pieces = tokens[:, K:].numel(), tokens.split(model.cfg.size("device_batch_size"))
    for piece in pieces:
        last = piece is pieces[-1]
        if hasattr(trained, "set_requires_all_reduce"):  # FSDP: machines talk once a step
            trained.set_requires_all_reduce(last)
        # DDP decides in the forward pass whether to average.
        with trained.no_sync() if hasattr(trained, "no_sync") and not last else nullcontext():
            with autocast(machine):
                losses, geo = trained(piece[:, :-K], piece[:, K:], K)
            ((losses.sum() + geo_weight * geo) * (scale * model.gradient_factor / targets)).backward()
        sums += torch.stack([losses.sum(), geo]).detach()
    return machine.sum(sums) / (targets * machine.size)


def main(cfg: Config) -> Path | None:
    """Train, and return the run folder."""
    begin_log()
    cfg = replace(cfg)
    corpus = settle(cfg)
    check_twins(model := Dragon(cfg))
    with Machine(cfg) as machine:
        if machine.device.type == "cpu":
            keep_freed_memory()
        machine.first(lambda: check_source(cfg, model))
        shards = plan_parallelism(model, machine)
        length, on_gpu = cfg.sequence_length * cfg.patch, machine.device.type != "cpu"
        batches = Batches(corpus.train, length, cfg.batch_size, cfg.seed, machine, cfg.patch, prefetch=on_gpu)
        show_flags(cfg)
        show_parameters(model)
        say(batches.describe(cfg.steps))
        if cfg.dry_run:
            return None
        with Run(cfg, machine, __file__, identity_of(cfg, corpus)) as run:
            if corpus.tokenizer:
                machine.first(partial(corpus.tokenizer.save, run.dir / "tokenizer"))
            run.flops_per_token = flops_per_token(model)
            model.fast = choose_kernels(model, machine)
            trained = distribute(model, machine, shards)
            optimizer, guard = Optimizer(cfg, dict(model.named_parameters()), rules_of(model)), Guard(machine, run)
            optimizer.halted = guard.halted
            machine.seed_ranks_apart()
            resume(run, cfg, machine, model, optimizer, guard)
            if compiled := machine.should_compile(run.flops_per_token * cfg.batch_tokens * cfg.steps):
                compile_blocks(model)
            if compiled or model.fast or trained is not model:
                # An untimed pass compiles, and lets DDP settle its buckets, whose order decides how sums round.
                with machine.keeping_random_state():
                    accumulate(model, trained, batches[0][: cfg.device_batch_size], machine, 1.0, 1.0)
                model.zero_grad()
                balance_experts(model, 0.0)
            train(run, machine, model, trained, optimizer, guard, corpus, batches)
        return run.dir


def train(
    run: Run, machine: Machine, model: Dragon, trained: nn.Module, optimizer: Optimizer, guard: Guard,
    corpus: Corpus, batches: Batches,
) -> None:  # fmt: skip
    cfg = model.cfg
    origin, up, down = run.notes.get("schedule", (0, cfg.warmup_iters, cfg.warmdown_iters))  # see --load_sched
    if origin and (cfg.typed("warmup_iters") or cfg.typed("warmdown_iters")):
        up, down = ramps(cfg, cfg.steps - origin)
    check = start_coord_check(model, batches, machine) if cfg.coord_check else None
    if not check and run.step == 0 and run.validation_due():
        run.log_validation(**validate(model, corpus, machine))

    for step in run.steps():
        schedule, factor = wsd(step - 1 - origin, cfg.steps - origin, up, down, cfg.warmdown_type), guard.factor
        with run.clock():
            losses = accumulate(model, trained, batches[step - 1], machine, geo_weight_at(cfg, step - 1), factor)
            loss, geo_loss = losses  # like the norm, they stay on the device until they are logged
            grad_norm = optimizer.gradient_norm() / factor
            sound = guard.admits(loss, grad_norm)
        if inspected := sound and cfg.inspect_every and step % cfg.inspect_every == 0:
            run.catch_up()
            inspect(model, run, factor)
        with check.update(step) if check else nullcontext(), run.clock():
            if sound:
                clip(optimizer.gradients(), grad_norm, cfg.grad_norm_clip, factor)
                optimizer.step(schedule)
            row = balance_experts(model, cfg.moe_bias_update_rate if sound else 0.0) | guard.metrics
            model.zero_grad()
            model.set_step(step)
            if check or inspected:
                machine.synchronize()
                run.catch_up()
        row |= {"geo_loss": geo_loss} if cfg.geo_loss_coeff else {}
        row |= {"slw_window": window} if (window := window_at(cfg, step - 1)) else {}
        rate = schedule * (cfg.learning_rate or 0.0)
        run.log(cfg.batch_tokens, loss=loss, lr=rate, grad_norm=grad_norm, epoch=batches.epochs(step), **row)
        if not check and run.validation_due():
            run.log_validation(**validate(model, corpus, machine))


if __name__ == "__main__":
    launch(lambda: main(typed_config))
