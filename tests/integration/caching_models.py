"""Small float64 encoders for the gradient-caching tests, and the uncached steps that they are compared with."""

import copy
import random
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wcl_fast


class Precision(NamedTuple):
    weights: torch.dtype
    autocast_to: torch.dtype | None = None

    def autocast(self):
        return torch.autocast("cpu", self.autocast_to, enabled=self.autocast_to is not None)


PRECISIONS = {
    "float32": Precision(torch.float32),
    "bfloat16 autocast": Precision(torch.float32, torch.bfloat16),
    "float16 autocast": Precision(torch.float32, torch.float16),
    "bfloat16 weights": Precision(torch.bfloat16),
    "float16 weights": Precision(torch.float16),
}


def encoder(*middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 4)).double()


def make_views(rows=11):
    """At `micro_batch=4`, 11 rows split unevenly, into 4, 4 and 3."""
    torch.manual_seed(0)
    return torch.randn(2, rows, 6, dtype=torch.float64).unbind()


def in_chunks(module, inputs, count=3):
    return torch.cat([module(chunk) for chunk in inputs.tensor_split(count)])


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def relative_error(found, exact):
    """Of two sequences of tensors, each taken as one vector."""
    found, exact = (torch.cat([x.to_dense().flatten().double() for x in tensors]) for tensors in (found, exact))
    return float((found - exact).norm() / exact.norm())


def assert_same_gradients(found, expected, **tolerances):
    assert any(gradient is not None and gradient.any() for gradient in gradients(expected).values())
    torch.testing.assert_close(gradients(found), gradients(expected), **tolerances)


def with_twin(module):
    return module, copy.deepcopy(module)


def cached_nt_xent(module, views, **options):
    passes = [(module, view) for view in views]
    return wcl_fast.cached_loss(lambda z1, z2: wcl_fast.nt_xent_loss(z1, z2, **options), passes, micro_batch=4)


def plain_nt_xent(module, views, count=3):
    return wcl_fast.nt_xent_loss(*(in_chunks(module, view, count) for view in views))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def outside_a_trial():
    """Whether a forward pass is none of those that look for mixed rows, which alone run under a dispatch mode."""
    return not torch._C._len_torch_dispatch_stack()


def returning(function):
    return nn.Sequential(encoder(), Apply(function))


def hidden_noise(size, only_rows=None):
    generator = np.random.default_rng(0)

    def noisy(x):
        noise = torch.from_numpy(generator.standard_normal(x.shape)).to(x.dtype)
        return x * (1 + size * noise) if only_rows in (None, len(x)) else x

    return Apply(noisy)


class TwoTowers(nn.Module):
    def __init__(self, scale_shape=()):
        super().__init__()
        self.image, self.text = encoder(), encoder()
        self.log_scale = nn.Parameter(torch.ones(scale_shape, dtype=torch.float64))

    def embed_text(self, text):
        return self.text(text)

    def forward(self, image, text):
        return self.image(image), self.text(text), self.log_scale.exp()


class ScaleOutside(TwoTowers):
    def forward(self, image, text):
        return super().forward(image, text)[:2]


class Routed(nn.Module):
    """Also returns a mixture of experts' balancing loss, which is close to 1 for any batch."""

    def __init__(self):
        super().__init__()
        self.net, self.router = encoder(), nn.Linear(6, 2)
        nn.init.normal_(self.router.weight, std=1e-4)

    def forward(self, x):
        return self.net(x), 2 * self.router(x).softmax(1).mean(0).square().sum()


class Unordered(nn.Linear):
    """Adds its products in another order in each call, as a kernel with atomics does."""

    def __init__(self, obeys_pytorch=False):
        super().__init__(16, 16)
        self.shuffled = partial(random.Random(0).sample, range(16), 16)  # out of the replay's reach
        self.obeys_pytorch = obeys_pytorch

    def forward(self, x):
        is_fixed = self.obeys_pytorch and torch.are_deterministic_algorithms_enabled()
        first, second = torch.tensor(range(16) if is_fixed else self.shuffled()).chunk(2)
        return x[:, first] @ self.weight[:, first].T + x[:, second] @ self.weight[:, second].T + self.bias


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.rest, self.reentrant = nn.Linear(6, 6).double(), encoder(), reentrant

    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=self.reentrant)


class WeightInAList(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 4, dtype=torch.float64))
        self.listed = [self.weight]

    def forward(self, x):
        return x @ self.listed[0]
