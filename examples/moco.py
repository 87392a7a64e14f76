"""MoCo with a queue. Neither the keys nor the queue need a gradient, so only the queries' is computed."""

import copy

import torch
from torch import nn

from wcl_fast import info_nce_loss

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
encoder = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 64)).to(device)
key_encoder = copy.deepcopy(encoder).requires_grad_(False)
optimizer = torch.optim.Adam(encoder.parameters(), 3e-3)
queue = key_encoder(torch.randn(1024, 32, device=device))

for step in range(61):
    x = torch.randn(128, 32, device=device)
    queries, keys = encoder(x + 0.5 * torch.randn_like(x)), key_encoder(x + 0.5 * torch.randn_like(x))
    loss = info_nce_loss(queries, keys, queue, temperature=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(key_encoder.parameters(), encoder.parameters(), strict=True):
            slow.lerp_(fast, 0.05)
    queue = torch.cat([keys, queue[: -len(keys)]])
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
