"""WCL with its two encoders. The biased one learns the easiest features, and shows which negatives are hard."""

import torch
from torch import nn

from wcl_fast import BiasAmplifyingLoss, WCLLoss

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
main, biased = (nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, width)).to(device) for width in (64, 16))
optimizer = torch.optim.Adam(main.parameters(), 3e-3)
optimizer.add_param_group({"params": biased.parameters(), "lr": 1e-2})
wcl, amplify = WCLLoss(temperature=0.5, tau_plus=0.1), BiasAmplifyingLoss(tau_plus=0.1)

for step in range(61):
    x = torch.randn(128, 32, device=device)
    view1, view2 = x + 0.5 * torch.randn_like(x), x + 0.5 * torch.randn_like(x)
    b1, b2 = biased(view1), biased(view2)
    loss = wcl(main(view1), main(view2), b1, b2)  # sends no gradient to b1 or b2
    optimizer.zero_grad()
    (loss + amplify(b1, b2)).backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
