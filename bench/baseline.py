"""nanoGPT's published CPU recipe, written out in plain eager PyTorch: the baseline of `time_to_loss.py`.

    python bench/baseline.py train.txt val.txt
    python bench/baseline.py train.txt val.txt '{"layers": 6, "seed": 2}'

A character-level GPT-2 without biases, trained with AdamW in fp32. The JSON object changes fields of `Recipe`. It
prints one JSON object, and shares no code with the scripts.
"""

import json
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Recipe:
    layers: int = 4
    heads: int = 4
    width: int = 128
    context: int = 64
    batch: int = 12
    steps: int = 2000
    warmup: int = 100
    lr: float = 1e-3
    seed: int = 1

    def learning_rate(self, step: int) -> float:
        if step < self.warmup:
            return self.lr * (step + 1) / (self.warmup + 1)
        return self.lr * (0.55 + 0.45 * math.cos(math.pi * (step - self.warmup) / (self.steps - self.warmup)))


class Layer(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        d, self.heads = recipe.width, recipe.heads
        self.norms = nn.ModuleList(nn.LayerNorm(d, bias=False) for _ in range(2))
        self.qkv, self.mix = nn.Linear(d, 3 * d, bias=False), nn.Linear(d, d, bias=False)
        self.up, self.down = nn.Linear(d, 4 * d, bias=False), nn.Linear(4 * d, d, bias=False)
        for layer in (self.qkv, self.mix, self.up, self.down):
            shrink = math.sqrt(2 * recipe.layers) if layer in (self.mix, self.down) else 1
            nn.init.normal_(layer.weight, std=0.02 / shrink)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in self.qkv(self.norms[0](x)).chunk(3, -1))
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Baseline(nn.Module):
    def __init__(self, recipe: Recipe, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocab_size, recipe.width))
        self.positions = nn.Parameter(0.02 * torch.randn(recipe.context, recipe.width))
        layers = (Layer(recipe) for _ in range(recipe.layers))
        self.layers = nn.Sequential(*layers, nn.LayerNorm(recipe.width, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each window's characters from those before."""
        x = F.embedding(windows[:, :-1], self.tokens) + self.positions
        return F.cross_entropy(F.linear(self.layers(x), self.tokens).flatten(0, 1), windows[:, 1:].flatten())


def main(train_path: str, val_path: str, changes: str = "{}") -> None:
    recipe = Recipe(**json.loads(changes))
    torch.manual_seed(recipe.seed)
    torch.set_flush_denormal(True)  # as the scripts do, so that it is not what the comparison measures
    texts, T = [Path(path).read_text(encoding="utf-8") for path in (train_path, val_path)], recipe.context
    number = {character: i for i, character in enumerate(sorted({*texts[0], *texts[1]}))}
    train, val = (torch.tensor([number[character] for character in text]) for text in texts)
    train, val = train.unfold(0, T + 1, 1), val.unfold(0, T + 1, T)
    model = Baseline(recipe, len(number))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))

    start = time.perf_counter()
    for step in range(recipe.steps):
        for group in optimizer.param_groups:
            group["lr"] = recipe.learning_rate(step)
        model(train[torch.randint(len(train), (recipe.batch,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - start

    with torch.no_grad():
        nats = sum(model(windows).item() * len(windows) for windows in val.split(64)) / len(val)
    scored = texts[1][1:][: len(val) * T]
    bpb = nats * len(scored) / (math.log(2) * len(scored.encode()))
    print(json.dumps({"val_loss": nats, "val_bpb": bpb, "train_time_s": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
