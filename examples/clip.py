"""CLIP with a learnable scale. Each "text" is a fixed linear function of its "image"."""

import math

import torch
from torch import nn

from wcl_fast import clip_loss

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
image_tower, text_tower = nn.Linear(32, 64).to(device), nn.Linear(24, 64).to(device)
log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07), device=device))
optimizer = torch.optim.Adam([*image_tower.parameters(), *text_tower.parameters(), log_scale], 3e-3)
describe = torch.randn(32, 24, device=device)

for step in range(61):
    images = torch.randn(128, 32, device=device)
    loss = clip_loss(image_tower(images), text_tower(images @ describe), log_scale.exp().clamp(max=100))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: scale {log_scale.exp().item():.1f}, loss {loss.item():.3f}")
