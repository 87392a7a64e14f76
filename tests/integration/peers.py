"""Loading the packages that users come from, and the loops that run a loss of theirs or of ours."""

import importlib
import os

import pytest
import torch
from torch import nn

from tests.support import DEVICE, assert_near

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ONE_WORKER = pytest.mark.xdist_group("peers")  # so that one worker pays for the imports


def peer(name):
    """`make test` installs every peer, so there a missing one is an error. A bare GPU machine may lack them."""
    os.environ.setdefault("LIGHTLY_DID_VERSION_CHECK", "True")  # importing lightly otherwise contacts its maker
    return pytest.importorskip(name) if DEVICE == "cuda" else importlib.import_module(name)


def compare(ours, theirs, *leaves, tolerance=2e-5):
    """Ours in float32 against theirs in float64."""
    found, expected = (
        [loss := function(*x), *torch.autograd.grad(loss, x, materialize_grads=True)]
        for function, dtype in ((ours, torch.float32), (theirs, torch.float64))
        for x in [[torch.as_tensor(leaf, device=DEVICE).detach().to(dtype).requires_grad_() for leaf in leaves]]
    )
    assert_near(found, expected, tolerance)


def flat_gradient(module):
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])


class MoCo(nn.Module):
    """An encoder, its moving average, and the criterion that `build` returns. A seed fixes all three."""

    def __init__(self, build, seed=0):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.key_encoder = nn.Linear(6, 8), nn.Linear(6, 8).requires_grad_(False)
        torch.manual_seed(seed)
        self.criterion = build()

    def forward(self, view1, view2):
        with torch.no_grad():
            for slow, fast in zip(self.key_encoder.parameters(), self.encoder.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
        return self.criterion(self.encoder(view1), self.key_encoder(view2))


def train_moco(model, batch_sizes, seed=1):
    """Each step's loss and gradient, and the bank and its pointer after it. `model` may be wrapped in DDP."""
    optimizer, generator = torch.optim.SGD(model.parameters(), 0.1), torch.Generator().manual_seed(seed)
    memory, record = getattr(model, "module", model).criterion.memory_bank, []
    for rows in batch_sizes:
        optimizer.zero_grad()
        loss = model(*torch.randn(2, rows, 6, generator=generator).to(DEVICE))
        loss.backward()
        optimizer.step()
        record += [loss.detach(), flat_gradient(model), memory.bank.cpu().clone(), memory.bank_ptr.cpu().clone()]
    return record


def dense_model():
    """A SentenceTransformer of one layer, whose features are `{"sentence_embedding": [B, 6]}`."""
    torch.manual_seed(0)
    layer = peer("sentence_transformers.sentence_transformer.modules").Dense(6, 8)
    return peer("sentence_transformers").SentenceTransformer(modules=[layer], device=DEVICE)


def ranking_losses():
    """The modules that hold our ranking losses and sentence-transformers'."""
    theirs = peer("sentence_transformers.sentence_transformer.losses")
    return importlib.import_module("wcl_fast.integrations.sentence_transformers"), theirs
