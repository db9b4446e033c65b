"""Under torchrun: checks every optimizer on sharded weights, then trains once for each argument, a line of flags.

One launch serves many runs because starting the processes takes far longer than a tiny run.
"""

import os
import sys
from pathlib import Path
from typing import get_args, get_type_hints

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch
import torch.distributed as dist
from dragon_support import config, gap, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import train_dragon as dragon

OPTIMIZERS = get_args(get_type_hints(dragon.Config)["optim"])
SHAPES = [(7, 5), (7, 5), (2, 9), (1, 4), (4, 6, 5), (1, 3, 3)]  # uneven shards, and ranks that get no row


def optimize(optim, place):
    torch.manual_seed(0)
    cfg = config(f"--optim {optim} --steps 4 --second_order_optim snoo --second_order_interval 3")
    weights = {str(i): torch.nn.Parameter(place(torch.randn(shape).double())) for i, shape in enumerate(SHAPES)}
    rule = dragon.Rule(optim.replace("_moonlight", ""), 0, 0.1, 0.2, 1e-8)
    optimizer, norms = dragon.Optimizer(cfg, weights, dict.fromkeys(weights, rule)), []
    for step in range(4):
        for weight in weights.values():
            weight.grad = place(torch.randn(weight.shape).double() * (step + 1))
        norms.append(optimizer.gradient_norm())
        optimizer.step(1.0)
    return [torch.stack(norms), *(dragon.whole(weight.detach()) for weight in weights.values())]


alone = {optim: optimize(optim, torch.clone) for optim in OPTIMIZERS}
dist.init_process_group("gloo")
os.environ["LOCAL_WORLD_SIZE"] = os.environ.get("RANKS_PER_MACHINE", os.environ["WORLD_SIZE"])
shards = int(os.environ["LOCAL_WORLD_SIZE"])
mesh = init_device_mesh("cpu", (dist.get_world_size() // shards, shards))
for optim in OPTIMIZERS:
    for place in torch.clone, lambda x: distribute_tensor(x, mesh, [Replicate(), Shard(0)], src_data_rank=None):
        assert max(map(gap, optimize(optim, place), alone[optim])) < 1e-9, optim


def materialize(model, device, fill=dragon.materialize):
    assert all(p.is_meta for p in model.parameters())
    fill(model, device)
    held, total = (sum(part(p).numel() for p in model.parameters()) for part in (dragon.local, lambda p: p))
    assert held < 1.25 * total / shards if model.cfg.parallel == "fsdp" else held == total


dragon.materialize = materialize
dist.init_process_group = dist.destroy_process_group = lambda *args, **options: None
for flags in sys.argv[1:]:
    train(flags)
print("all optimizers agree")
