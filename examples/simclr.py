"""SimCLR in a plain loop. Noisy copies of random vectors stand in for augmented images."""

import torch
from torch import nn

from wcl_fast import NTXentLoss

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
encoder = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 64)).to(device)
optimizer = torch.optim.Adam(encoder.parameters(), 3e-3)
criterion = NTXentLoss(temperature=0.1)

for step in range(61):
    x = torch.randn(128, 32, device=device)
    view1, view2 = x + 0.5 * torch.randn_like(x), x + 0.5 * torch.randn_like(x)
    loss = criterion(encoder(view1), encoder(view2))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
