"""Runs Dragon's layers on fla-core's Triton kernels, on a CPU. Needs TRITON_INTERPRET=1 before Triton is imported."""

import sys
from pathlib import Path

sys.path.extend(map(str, Path(__file__).resolve().parents[1:3]))

import fla.ops.gated_delta_rule
import fla.ops.kda
import fla.ops.simple_gla  # noqa: F401
import torch
from dragon_support import assert_same, tiny, tokens

import train_dragon as dragon
import triton_shims
from common.devices import Machine

triton_shims.install()

SHAPES = "--head_dim 32 --expand_factor 2 --mamba_headdim 32 --mamba_d_state 16"
for letter, kernel, T, flags in [
    ("g", "gdn", 70, ""),
    ("g", "gdn", 40, "--intra_doc_masking --n_heads_gdn 2 --head_dim_gdn 32 --n_kv_heads_gdn 1"),
    ("k", "kda", 20, "--intra_doc_masking --kda_allow_neg_eigval"),
    ("2", "scan", 70, ""),
    ("M", "scan", 40, "--intra_doc_masking"),
]:
    model, ids = (
        tiny(f"--layers_config {letter} {SHAPES} {flags}", torch.float32),
        tokens(1 if letter == "k" else 2, T),
    )  # its kernels are the slowest to interpret
    ids[0, 3] = 1
    plain = model(ids)
    model.fast = frozenset([kernel])
    fast = model(ids)
    assert not torch.equal(fast, plain)
    assert_same(fast, plain, model.parameters(), 1e-3)
    print(letter, flags, "agrees")

model = tiny(f"--layers_config g {SHAPES} --kernels fast --device cpu --precision fp32")
assert dragon.choose_kernels(model, Machine(model.cfg)) == {"gdn"}
