"""Small float64 encoders for the gradient-caching tests, and the uncached steps that they are compared with."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wcl_fast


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
