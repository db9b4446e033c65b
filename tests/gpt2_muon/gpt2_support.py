import torch

import train_gpt2_muon as script

SCRIPT = "train_gpt2_muon.py"
ARCHS = ["speedrun", "fela", "gpt2"]


def random_model(arch, dtype=torch.float64, **flags):
    """With every weight random, since zero projections hide mistakes."""
    torch.manual_seed(0)
    model = script.build_model(script.Config(**dict(preset="smoke", arch=arch, device="cpu") | flags)).to(dtype)
    with torch.no_grad():
        for p in model.parameters():
            p.add_(0.1 * torch.randn_like(p))
    return model


def random_ids(T, B=2):
    return torch.randint(261, (B, T), generator=torch.Generator().manual_seed(T))


def assert_same(ours, theirs, our_leaves, their_leaves=None, tolerance=1e-9):
    """Outputs and gradients, relative to the largest of each."""
    probe = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(1)).to(theirs)
    sides = [(ours, our_leaves), (theirs, their_leaves or our_leaves)]
    found = [[out, *torch.autograd.grad((out * probe).sum(), leaves, retain_graph=True)] for out, leaves in sides]
    for a, b in zip(*found, strict=True):
        assert a.shape == b.shape and (a - b).abs().max() <= tolerance * max(b.abs().max(), 1e-3)


def train(folder, data, **flags):
    """A short run in this process."""
    settings = dict(
        preset="smoke", device="cpu", precision="fp32", steps=4, val_every=0, val_tokens=512, sample_tokens=0
    )
    settings = {name: value for name, value in (settings | flags).items() if value is not None}
    return script.main(script.Config(out_dir=str(folder), data=data, **settings))
