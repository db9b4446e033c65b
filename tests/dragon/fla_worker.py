"""Runs Dragon's layers on fla-core's Triton kernels, on a CPU. Needs TRITON_INTERPRET=1 before Triton is imported."""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

sys.path.extend(map(str, Path(__file__).resolve().parents[1:3]))

import fla.ops.gated_delta_rule
import fla.ops.kda
import fla.ops.simple_gla  # noqa: F401
import torch
from dragon_support import assert_same, tiny, tokens
from torch._subclasses import FakeTensorMode

import train_dragon as dragon
import triton_shims
from common.devices import Machine

triton_shims.install()

SHAPES = "--head_dim 32 --expand_factor 2 --mamba_headdim 32 --mamba_d_state 16"
for letter, kernel, T, flags in [
    ("g", "gdn", 70, ""),
    ("g", "gdn", 40, "--intra_doc_masking --n_heads_gdn 2 --head_dim_gdn 32 --n_kv_heads_gdn 1"),
    ("g", "conv", 70, "--shrink_qk_gdn 1"),
    ("g", "conv", 150, "--intra_doc_masking --n_heads_gdn 2 --head_dim_gdn 32 --n_kv_heads_gdn 1"),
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

# A hybrid block is one graph, kernels and all.
model, ids = tiny(f"--layers_config l {SHAPES}", torch.float32), tokens(1, 70)
plain = model(ids)
model.fast = frozenset(["gdn"])
assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(ids), plain, model.parameters(), 1e-3)

# What the compiler is told of the kernels' results is so, even if the plain scans' chunk has been edited.
inputs = [0.1 * torch.rand(2, 70, 3, *shape) for shape in ([16], [16], [32], [], [])]
layouts = []
for mode in (nullcontext(), FakeTensorMode(allow_non_fake_inputs=True)):
    with mode, patch.object(dragon, "CHUNK", 32):
        q, k, v, log_alpha, beta = (x.clone() for x in inputs)
        out, *kept = dragon.gated_delta_forward(q, k, v, -log_alpha, beta)
        grads = dragon.gated_delta_backward(out, [q, k, v, beta, *kept])
    layouts.append([(x.shape, x.stride(), x.dtype) for x in (out, *kept, *grads)])
assert layouts[0] == layouts[1]

# The first call, on which the kernels are tuned, has the size of a micro-batch.
size = "--device_batch_size 3 --sequence_length 20"
model = tiny(f"--layers_config g {SHAPES} {size} --kernels fast --device cpu --precision fp32")
with patch.object(dragon, "gated_delta_backward", wraps=dragon.gated_delta_backward) as backward:
    assert dragon.choose_kernels(model, Machine(model.cfg)) == {"gdn", "conv"}
assert [call.args[0].shape[:2] for call in backward.call_args_list] == [(3, 20), (2, 150)]
