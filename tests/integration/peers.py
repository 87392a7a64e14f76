"""Loading the packages that users come from, and the loops that run a loss of theirs or of ours."""

import contextlib
import doctest
import functools
import importlib
import inspect
import os

import pytest
import torch
from torch import nn

from bench.timing import measure
from tests.support import DEVICE, assert_near
from wcl_kernels import tiles
from wcl_kernels.instruments import watched
from wcl_kernels.tiled import sweeps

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


def compare_with_a_learnt_number(ours, theirs, number, *leaves):
    """Where the original masks a logit, its gradient of a scale or a temperature is NaN. So this takes a difference."""

    def with_slope(learnt, *inputs):
        value, step = learnt.item(), 1e-6
        slope = (theirs(value + step, *inputs) - theirs(value - step, *inputs)).detach() / (2 * step)
        return theirs(value, *inputs) + slope * (learnt - value)

    compare(ours, with_slope, number, *leaves)


@contextlib.contextmanager
def one_warning(cause):
    """The block says once that the original's code runs, because of `cause`."""
    with pytest.warns(UserWarning, match=f"cannot fuse {cause}.* runs the code of .* memory is quadratic") as caught:
        yield
    assert sum("cannot fuse" in str(warning.message) for warning in caught) == 1


def assert_rounding_does_not_cancel(ours, theirs, *leaves):
    """Under autocast the kernels round, and yet the gradient is the original's in float64. `ours` uses Triton."""
    given, precise = ([x.to(DEVICE, dtype).requires_grad_() for x in leaves] for dtype in (torch.float, torch.double))
    with tiles.tuned(fast_from=(0, 0)), watched() as launches:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = ours(*given)
        found = torch.autograd.grad(loss, given)
    assert any(launch.rounds for launch in launches)
    assert_near([torch.cat(found)], [torch.cat(torch.autograd.grad(theirs(*precise), precise))], 5e-3)


def converged(count, rows=16):
    """Columns whose rows have a cosine of 0.999 with the same row of the others, and are wide enough to be rounded."""
    shared, *own = columns(count + 1, rows, 64)
    return [shared + 0.03 * noise for noise in own]


def parameters_of(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def columns(count, rows=9, width=6, seed=0):
    """Rows that lie near those of the other columns, but not so near that the loss vanishes."""
    generator = torch.Generator().manual_seed(seed)
    shared, own = torch.randn(rows, width, generator=generator), torch.randn(count, rows, width, generator=generator)
    return (0.5 * shared + own).to(DEVICE).unbind()


def assert_linear_memory(loss, count, monkeypatch):
    """Of a function of `count` columns on the torch back end, with tiles so small that a matrix of pairs would show."""

    def peak(rows):
        leaves = [x.requires_grad_() for x in map(torch.clone, columns(count, rows, 8))]
        return measure.peak_bytes(lambda: torch.autograd.grad(loss(*leaves), leaves, allow_unused=True))

    monkeypatch.setattr(sweeps, "LEAST_ALLOWANCE", 0)
    for name in ("CPU_TILES", "DEVICE_TILES"):
        monkeypatch.setattr(sweeps, name, sweeps.TileSizes(256, 128, 256))
    peak(8)  # cuBLAS allocates its workspace
    assert 0 < peak(1024) <= 2.1 * peak(512)


def assert_examples_run(module):
    results = doctest.testmod(module, extraglobs={"torch": torch})
    assert results.attempted and not results.failed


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


def dense_model(seed=0):
    """A SentenceTransformer of one layer, whose features are `{"sentence_embedding": [B, 6]}`."""
    torch.manual_seed(seed)
    layer = peer("sentence_transformers.sentence_transformer.modules").Dense(6, 8)
    return peer("sentence_transformers").SentenceTransformer(modules=[layer], device=DEVICE)


class Table(nn.Module):
    """Stands in for a SentenceTransformer with a tokenizer. It returns the features' entry under its name."""

    max_seq_length = 8

    def __init__(self, name):
        super().__init__()
        self.name, self.tokenizer = name, _tokenizer()

    def __getitem__(self, index):
        return self

    def forward(self, features):
        return {"sentence_embedding": features[self.name]}


@functools.cache
def _tokenizer():
    return peer("transformers").BertTokenizer()


def gist_on_embeddings(module, guides, name="GISTEmbedLoss", backend="auto", **options):
    """A GIST loss of theirs or of ours, as a function of the model's columns."""
    loss = getattr(module, name)(Table("model"), Table("guide"), **options)
    loss.backend = backend

    def of_columns(*columns):
        widened = [guide.to(columns[0].dtype) for guide in guides]
        if name == "CachedGISTEmbedLoss":
            return loss.calculate_loss([[x] for x in columns], [[x] for x in widened])
        return loss([{"model": x, "guide": guide} for x, guide in zip(columns, widened, strict=True)], None)

    return of_columns


def ranking_losses():
    """The modules that hold our ranking and GIST losses and sentence-transformers'."""
    theirs = peer("sentence_transformers.sentence_transformer.losses")
    return importlib.import_module("wcl_fast.integrations.sentence_transformers"), theirs
