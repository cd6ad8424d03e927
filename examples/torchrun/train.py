"""Fit a line with data-parallel training. Nothing here knows of cohortq: plain `torchrun train.py` starts it."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(rank)  # Each rank has data of its own.
x = torch.randn(256, 1)
y = 3 * x + 2 + 0.1 * torch.randn(256, 1)

line = torch.nn.Linear(1, 1)
model = DistributedDataParallel(line)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()

print(f"rank {rank} of {ranks} learnt y = {line.weight.item():.3f} x + {line.bias.item():.3f}")
dist.destroy_process_group()
