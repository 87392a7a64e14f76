"""In every precision, the cached gradient is about as near to float64's as the uncached one, or it is refused."""

import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import wcl_fast
from tests.integration.caching_models import PRECISIONS, Apply, Unordered, WeightInAList, hidden_noise, relative_error

WIDTH = 16


class Residual(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.branch = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.checkpointed = checkpointed

    def forward(self, x):
        return x + (checkpoint(self.branch, x, use_reentrant=False) if self.checkpointed else self.branch(x))


class Dropout(nn.Module):
    """Draws the same mask in every dtype, however the batch is split."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x * (torch.rand(x.shape, generator=self.generator) > 0.2)


LAYERS = [
    partial(nn.Linear, WIDTH, WIDTH),
    partial(nn.LayerNorm, WIDTH),
    nn.Tanh,
    Dropout,
    Residual,
    partial(Residual, checkpointed=True),
    Unordered,
]
STRUCTURES = {
    "tensor": lambda z, number: z,
    "tuple": lambda z, number: (z, number),
    "tokens": lambda z, number: [torch.stack([z, z.sin()], 1), number],
    "mapping": lambda z, number: {"rows": z, "more": {"signs": z > 0, "name": "text", "number": number}},
}
SOUND_NUMBERS = {
    "scale": lambda model, z: model.log_scale.exp(),
    "penalty": lambda model, z: model.body[0].weight.square().mean(),
}
CAUSES = {"noise": "did not reproduce", "statistic": "is one number for the whole batch"}


class Encoder(nn.Module):
    def __init__(self, layers, mean, structure, number):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, WIDTH), *layers, nn.Linear(WIDTH, WIDTH))
        self.log_scale = nn.Parameter(torch.tensor(0.5))
        self.mean, self.structure, self.number = mean, structure, number

    def forward(self, x):
        z = self.body(x) + self.mean
        return self.structure(z, self.number(self, z))


def objective(*outputs):
    """Reads every floating-point tensor of two passes."""
    tensors = [x for x in pytree.tree_leaves(outputs) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    first, second = (x.flatten(1) for x in tensors if x.ndim)
    loss = wcl_fast.info_nce_loss(first, second, temperature=0.5, backend="reference")
    return loss + sum(0.1 * x for x in tensors if not x.ndim)


@dataclass
class Case:
    """A random encoder and batch. With a `fault`, the encoder is one that caching cannot serve exactly."""

    seed: int
    precision: str
    fault: str | None = None

    def __post_init__(self):
        choices = random.Random(self.seed)
        self.layers = choices.choices(LAYERS, k=choices.randint(0, 5))
        self.mean = choices.choice([0, 0, 3])
        self.structure = choices.choice(list(STRUCTURES.values())[self.fault == "statistic" :])
        self.number = choices.choice(list(SOUND_NUMBERS.values()))
        self.rows = choices.randint(20, 40)
        self.micro_batch = choices.choice([1, 3, 7, 16, 19, 64])
        self.noise = choices.uniform(0.2, 1)
        if self.fault == "statistic":
            self.number = lambda model, z: z.softmax(1).mean(0).square().sum()

    def build(self, dtype):
        """The float64 weights and inputs are the rounded ones, so that only the arithmetic differs."""
        torch.manual_seed(self.seed)
        layers = [layer() for layer in self.layers] + [hidden_noise(self.noise)] * (self.fault == "noise")
        model, stored = Encoder(layers, self.mean, self.structure, self.number), PRECISIONS[self.precision].weights
        return model.to(stored).to(dtype), torch.randn(2, self.rows, 6).to(stored).to(dtype)

    def gradient(self, *, cached=False, exact=False):
        setting = PRECISIONS[self.precision]
        model, views = self.build(torch.float64 if exact else setting.weights)
        with setting.autocast():  # which leaves float64 alone
            if cached:
                loss = wcl_fast.cached_loss(objective, [(model, view) for view in views], micro_batch=self.micro_batch)
            else:
                loss = objective(*map(model, views))
        return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    def assert_near_enough(self):
        exact = self.gradient(exact=True)
        assert relative_error(self.gradient(cached=True), exact) <= 3 * relative_error(self.gradient(), exact), self


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_sound_encoder_is_served(precision):
    for seed in range(12):
        Case(seed, precision).assert_near_enough()


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_faulty_encoder_is_served_as_well_or_refused_with_its_cause(precision, fault):
    refusals = []
    for seed in range(100, 108):
        try:
            Case(seed, precision, fault).assert_near_enough()
        except RuntimeError as error:
            refusals.append(str(error))
    assert refusals and all(CAUSES[fault] in message for message in refusals), refusals


@pytest.mark.parametrize("precision", PRECISIONS)
def test_noise_as_slight_as_rounding_is_an_error(precision):
    for seed, size in enumerate([0.003, 0.01, 0.03]):
        case = Case(seed, precision, "noise")
        case.noise = size
        with pytest.raises(RuntimeError, match="An encoder must give the same result twice"):
            case.gradient(cached=True)


def outside_the_encoder():
    layer = nn.Linear(6, 4)
    return nn.ModuleList([Apply(lambda x: layer(x)), layer])


def sparse():
    return nn.Sequential(Apply(lambda x: x[:, 0].long()), nn.Embedding(2, 4, sparse=True))


HOLDERS = {
    "a parameter": lambda: nn.ModuleList([nn.Linear(6, 4)]),
    "a compiled module": lambda: nn.ModuleList([torch.compile(nn.Linear(6, 4), backend="aot_eager")]),
    "a sparse embedding": lambda: nn.ModuleList([sparse()]),
    "a weight in a list": lambda: nn.ModuleList([WeightInAList()]),
    "a module outside the encoder": outside_the_encoder,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_many_micro_batches_are_summed_in_float32(holder):
    """Each adds 1, and a sum in bfloat16 stops counting at 256. The first module is the encoder."""
    modules = HOLDERS[holder]().bfloat16()
    for step in (1, 2):
        wcl_fast.cached_backward(torch.sum, [(modules[0], torch.ones(260, 6, dtype=torch.bfloat16))], micro_batch=1)
        for parameter in modules.parameters():
            assert parameter.grad.dtype == torch.bfloat16
            assert parameter.grad.float().to_dense().max() == 260 * step


def test_a_parameter_that_asks_for_a_float32_gradient_gets_it_unrounded():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    model.weight.grad_dtype = torch.float32
    wcl_fast.cached_backward(torch.sum, [(model, torch.tensor([[256.0], [1.0]]).bfloat16())], micro_batch=1)
    assert model.weight.grad.item() == 257
