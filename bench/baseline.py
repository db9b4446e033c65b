"""nanoGPT's published CPU recipe, written out in plain eager PyTorch: the baseline of `time_to_loss.py`.

    python bench/baseline.py input.txt [seed]

A character-level GPT-2 without biases: 4 layers, 4 heads, width 128, context 64, batch 12, 2,000 AdamW steps in fp32.
It validates on the last 10% of the text and prints one JSON object. It shares no code with the scripts.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
STEPS, WARMUP, PEAK_LR, LAST_LR = 2000, 100, 1e-3, 1e-4


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)
        for layer in (self.qkv, self.mix, self.up, self.down):
            nn.init.normal_(layer.weight, std=0.02 / (math.sqrt(2 * LAYERS) if layer in (self.mix, self.down) else 1))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in self.qkv(self.norms[0](x)).chunk(3, -1))
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Baseline(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocab_size, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each window's characters from those before."""
        x = F.embedding(windows[:, :-1], self.tokens) + self.positions
        return F.cross_entropy(F.linear(self.layers(x), self.tokens).flatten(0, 1), windows[:, 1:].flatten())


def learning_rate(step: int) -> float:
    if step < WARMUP:
        return PEAK_LR * (step + 1) / (WARMUP + 1)
    return LAST_LR + (PEAK_LR - LAST_LR) * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def main(path: str, seed: str = "1") -> None:
    torch.manual_seed(int(seed))
    torch.set_flush_denormal(True)  # as the scripts do, so that it is not what the comparison measures
    text = Path(path).read_text(encoding="utf-8")
    number = {character: i for i, character in enumerate(sorted(set(text)))}
    ids, cut = torch.tensor([number[character] for character in text]), int(0.9 * len(text))
    train, val = ids[:cut].unfold(0, CONTEXT + 1, 1), ids[cut:].unfold(0, CONTEXT + 1, CONTEXT)
    model = Baseline(len(number))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))

    start = time.perf_counter()
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step)
        model(train[torch.randint(len(train), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - start

    with torch.no_grad():
        nats = sum(model(windows).item() * len(windows) for windows in val.split(64)) / len(val)
    scored = text[cut + 1 :][: len(val) * CONTEXT]
    bpb = nats * len(scored) / (math.log(2) * len(scored.encode()))
    print(json.dumps({"val_loss": nats, "val_bpb": bpb, "train_time_s": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
