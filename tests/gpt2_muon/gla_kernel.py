"""The chunked GLA scan beside fla-core's recurrence and its Triton kernel. Needs TRITON_INTERPRET=1."""

import torch
from fla.ops.simple_gla.naive import naive_recurrent_simple_gla
from gpt2_support import assert_same

import train_gpt2_muon as script
import triton_shims

triton_shims.install()
torch.manual_seed(0)
leaves = [torch.randn(1, 100, 2, 32, requires_grad=True) for _ in range(3)]
leaves.append((-0.2 * torch.rand(1, 100, 2)).requires_grad_())
for theirs in (naive_recurrent_simple_gla(*leaves)[0], script.fla_gla(*leaves)):
    assert_same(script.chunked_gla(*leaves, chunk=16), theirs, leaves, tolerance=1e-5)
print("agree")
