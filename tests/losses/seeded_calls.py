"""Seeded calls across the losses, the options and the inputs on which the formulas are ill-conditioned."""

import functools
import random

import torch

from tests.support import make
from wcl_fast.selfcheck.cases import FORMS, PLAIN

CASES = list((PLAIN | FORMS).values())
SHAPES = ("random", "clustered", "collapsed", "duplicated", "aligned")


def _reshaped(inputs, shape):
    embeddings = [x for x in inputs.values() if x.dim() > 1]
    with torch.no_grad():
        for x in embeddings:
            if shape == "collapsed":  # gradients cancel
                x.copy_(1 + 0.03 * x)
            if shape == "duplicated":  # mining meets exact ties
                x[1::2] = x[: len(x) // 2 * 2 : 2]
        if shape == "aligned" and len(embeddings) > 1 and embeddings[0].shape == embeddings[1].shape:
            embeddings[1].mul_(0.7).add_(embeddings[0])  # anchors lie on both sides of the debiasing floor
    return inputs


def seeded_call(seed, backend, most_rows=40):
    """A function without arguments."""
    draw, case = random.Random(seed), CASES[seed % len(CASES)]
    shape, dtype = draw.choice(SHAPES), draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    batch, width = draw.randint(2, most_rows), draw.choice([3, 24, 48, 100, 128])
    inputs = _reshaped(make(case, batch, width, clustered=shape == "clustered", seed=seed, dtype=dtype), shape)
    t = draw.choice([0.01, 0.07, 0.2, 0.5])
    if draw.random() < 0.3:
        t = torch.tensor(t, requires_grad=True)
    options = {"precision": draw.choice(["fast", "exact"]), "reduction": draw.choice(["mean", "mean", "sum", "none"])}
    return functools.partial(case, inputs, t, backend=backend, **options)
