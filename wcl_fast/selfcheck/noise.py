"""How far rounding alone can move a call's results, found in float64 and in linear memory.

A *probe* adds noise like that of rounding to the embeddings and to the operands of the products, once in each
direction and several times too large. The odd part of the response is what the formula makes of small errors: it is
large just above the debiasing floor, and where gradients cancel. The even part is what jumps within reach of the noise:
the floor, a hinge, mining's choice, or a threshold in a weight function. The results under test affect neither.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from wcl_fast.selfcheck.loss_call import LossCall, Result
from wcl_kernels.instruments import Disturbance, disturbed

PROBES = 4
FLOAT32_NOISE = 2.0**-23
SHARED_ERROR = {"exact": 2.0**-20, "fast": 2.0**-12}  # that all terms of a sum can have, if they are nearly equal


class Probe(NamedTuple):
    """The float64 result with one part of the response added."""

    magnified: Result  # the odd part, scaled down to the size of real rounding
    jumped: Result  # the even part


class _Noise:
    """The same seed gives the same noise, and `factor` multiplies it."""

    def __init__(self, seed: int, factor: float, precision: str, device: torch.device) -> None:
        self.seed, self.factor, self.precision = seed, factor, precision
        self.generator = torch.Generator(device).manual_seed(seed)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.generator.device).double()

    def on_embeddings(self, x: Tensor) -> Tensor:
        return x + x * self._normal(*x.shape) * (self.factor * FLOAT32_NOISE)

    def on_operands(self, x: Tensor) -> Tensor:
        """Each element is rounded. So are a row's length and the gain of all rows, whose errors do not average out."""
        self.generator.manual_seed(PROBES + self.seed)  # each run of the call, on each rank, gets the same
        noise = x * (self._normal(*x.shape) + self._normal(len(x), 1) + self._normal()) * FLOAT32_NOISE
        if self.precision == "fast":  # real rounding treats equal rows alike; the stretch makes each probe's differ
            stretch = 1 + (self.seed + 0.5) / PROBES
            noise += (x * stretch).half().double() / stretch - x
        return x + self.factor * noise


def _disturbed(call: LossCall, disturbance: Disturbance) -> Result:
    with disturbed(disturbance):
        return call.result()


def _noisy(call: LossCall, noise: _Noise) -> Result:
    return _disturbed(call.with_embeddings(noise.on_embeddings), Disturbance(operands=noise.on_operands))


def _combined(formula: Callable[..., Tensor], *results: Result) -> Result:
    return Result(
        loss=formula(*(each.loss for each in results)),
        anchors=formula(*(each.anchors for each in results)),
        gradients={name: formula(*(each.gradients[name] for each in results)) for name in results[0].gradients},
    )


def probes(call: LossCall, expected: Result, precision: str, reach: float) -> Iterator[Probe]:
    """Of a float64 `call` that gave `expected`, with noise `reach` times as large as the rounding of `precision`."""
    for seed in range(PROBES):
        up, down = (_noisy(call, _Noise(seed, sign * reach, precision, call.first.device)) for sign in (1, -1))
        yield Probe(
            magnified=_combined(lambda x, up, down: x + (up - down) / (2 * reach), expected, up, down),
            jumped=_combined(lambda x, up, down: up + down - x, expected, up, down),
        )


def with_shared_errors(call: LossCall, expected: Result, precision: str) -> Iterator[Result]:
    """With one error in all logits, and then with one in all that the negatives add to the gradients.

    The gradient of a scale or a bias is one sum, in which the negatives' terms can cancel the positives' almost wholly.
    """
    step = 2.0**-36  # too small to reach a jump

    def scaled(size: float, moved: Result) -> Result:
        return _combined(lambda x, moved: x + (moved - x) * (size / step), expected, moved)

    yield scaled(SHARED_ERROR["exact"], _disturbed(call, Disturbance(operands=lambda x: x * (1 + step))))
    yield scaled(SHARED_ERROR[precision], _disturbed(call, Disturbance(first_slope=1 + step)))
