"""Tiny Dragon models, and the comparison of two computations forward and backward."""

import shlex

import torch

import train_dragon as dragon
from common import checkpoints
from common.flags import parse
from common.state import Saved

TINY = (
    "--preset smoke --d_model 16 --head_dim 8 --mamba_headdim 8 --mamba_d_state 8 --swa_window_size 6 "
    "--nsa_block_size 2 --nsa_window_size 3 --dsa_topk 5 --moe_routed_intermediate_size 16 "
    "--moe_shared_intermediate_size 16 --ngram_embeddings_ratio 1 --ngram_embeddings_channels 1"
)

SHORT = f"{TINY} --device cpu --precision fp32 --sequence_length 16 --val_iterations 1 --log_every 1"


def config(flags=""):
    return parse(dragon.Config, argv=shlex.split(flags))


def train(flags):
    """A run in this process. Returns its folder."""
    return dragon.main(config(flags))


def weights(run, step=None):
    saved = Saved(checkpoints.find(run) if step is None else run / f"checkpoints/step_{step:08d}", "model/")
    found = {name: torch.empty(shape) for name, shape in saved.shapes.items()}
    for name, tensor in found.items():
        saved.copy_into(name, tensor)
    return found


def two_layers(letter):
    return "lr" if letter == "r" else 2 * letter


def tiny(flags="", dtype=torch.float64):
    """A model in which nothing is 0 or 1 by initialisation, as that would hide a wrong gradient."""
    model = dragon.build_model(config(f"{TINY} --vocab_size 32 --bos_id 1 {flags}"))
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if model.roles[name].kind == "vector":
                weight.add_(0.2 * torch.randn_like(weight))
            else:
                weight.normal_(0, 1 if model.roles[name].kind == "embed" else weight.size(-1) ** -0.5)
    return model.to(dtype)


def tokens(*shape):
    return torch.randint(2, 32, shape, generator=torch.Generator().manual_seed(1))


def first_mixer(flags, length=21, dtype=torch.float64):
    """The first layer's mixers with their projection, a context and an input."""
    model = tiny(flags, dtype)
    u = torch.randn(2, length, model.cfg.d_model, dtype=dtype, requires_grad=True)
    return model.blocks[0].mixer, model.context(tokens(2, length)), u


def gap(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm().clamp(min=1e-30)).item()


def assert_same(ours, theirs, leaves, tolerance=None):
    """Two results agree, and so do their gradients for every leaf."""
    tolerance = tolerance or (1e-8 if ours.dtype == theirs.dtype == torch.float64 else 2e-4)
    assert ours.shape == theirs.shape
    assert gap(ours, theirs) < tolerance
    leaves, probe = list(leaves), torch.randn(ours.shape, generator=torch.Generator().manual_seed(2))
    grads = [
        torch.autograd.grad((out * probe.to(out.device)).sum(), leaves, retain_graph=True) for out in (ours, theirs)
    ]
    for i, (mine, wanted) in enumerate(zip(*grads, strict=True)):
        assert gap(mine, wanted) < tolerance, f"the gradient of leaf {i}, {tuple(leaves[i].shape)}"


def rms(x, gain=1.0, eps=1e-6):
    return gain * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def causal_conv(x, weight):
    """torch's own convolution over (B, T, ...), with a weight of (channels, group, taps)."""
    flat = torch.nn.functional.pad(x.flatten(2).mT, (weight.size(-1) - 1, 0))
    return torch.nn.functional.conv1d(flat, weight, groups=len(weight) // weight.size(1)).mT.reshape(x.shape)


def turn(x, angles):
    """RoPE with complex numbers: channel j is the real part and channel j + K/2 the imaginary one."""
    z = torch.complex(*x.chunk(2, -1))
    n = angles.size(-1)
    z = torch.cat([z[..., :n] * torch.polar(torch.ones_like(angles), angles), z[..., n:]], -1)
    return torch.cat([z.real, z.imag], -1)


def delta_loop(q, k, v, log_alpha, beta, pos=None):
    state, out = q.new_zeros(len(q), q.size(2), q.size(3), v.size(3)), []
    for t in range(q.size(1)):
        if pos is not None:
            state = state * (pos[:, t] > 0)[:, None, None, None]
        state = state * log_alpha[:, t].exp().view(len(q), q.size(2), -1, 1)
        error = v[:, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, t])
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        out.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]))
    return torch.stack(out, 1)
