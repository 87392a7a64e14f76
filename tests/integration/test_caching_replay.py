"""An encoder whose second run would differ from its first gets the right gradient, or an error and no gradient."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import wcl_fast
from tests.integration.caching_models import (
    PRECISIONS,
    Apply,
    Unordered,
    assert_same_gradients,
    cached_nt_xent,
    encoder,
    gradients,
    hidden_noise,
    make_views,
    outside_a_trial,
    plain_nt_xent,
    relative_error,
    with_twin,
)
from wcl_fast.caching import MicroBatch


@pytest.fixture
def views():
    return make_views()


class OwnGenerator(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def forward(self, x):
        if isinstance(self.generator, torch.Generator):
            return x * torch.rand(x.shape, generator=self.generator)
        return x * self.generator.random()


class LazyBranches(nn.Module):
    """The second layer first runs in the last micro-batch, and the third never does."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.LazyLinear(16) for _ in range(3))

    def forward(self, x):
        return self.layers[len(x) == 3](x)


class GrowingBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.ones(1))
        self.register_buffer("expanded", torch.ones(1).expand(16))

    def forward(self, x):
        self.history = torch.cat([self.history, self.history[-1:] / 2])
        return x * self.history.sum() * self.expanded


class FirstMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, x):
        centred = x if self.centre is None else x - self.centre
        self.centre = x.detach().mean(0)
        return centred


class ReversedGradient(nn.Module):
    """Its strength, which grows with each call, does not show in its output."""

    def __init__(self):
        super().__init__()
        self.strength = 0.0

    def forward(self, x):
        self.strength += 0.1
        return x.detach() - self.strength * (x - x.detach())


REPRODUCIBLE = {
    "a float attribute that changes": lambda: encoder(ReversedGradient()),
    "edits its input": lambda: nn.Sequential(Apply(lambda x: x.mul_(2).add_(1)), encoder()),
    "Python's generator": lambda: encoder(Apply(lambda x: x * random.random())),
    "NumPy's generator": lambda: encoder(Apply(lambda x: x * torch.from_numpy(np.random.rand(*x.shape)))),
    "its own torch.Generator": lambda: encoder(OwnGenerator(torch.Generator().manual_seed(3))),
    "its own random.Random": lambda: encoder(OwnGenerator(random.Random(3))),
    "its own NumPy Generator": lambda: encoder(OwnGenerator(np.random.default_rng(3))),
    "its own NumPy RandomState": lambda: encoder(OwnGenerator(np.random.RandomState(3))),
    "lazy layers between dropouts": lambda: encoder(
        nn.Dropout(0.2), nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.Dropout(0.2)
    ),
    "a buffer that grows": lambda: encoder(GrowingBuffer()),
    "a buffer that starts as None": lambda: encoder(FirstMean()),
    "reads the grad mode": lambda: encoder(Apply(lambda x: x * (1 + torch.is_grad_enabled()))),
}


@pytest.mark.parametrize("kind", REPRODUCIBLE)
def test_the_right_gradient_and_the_same_state_afterwards(kind):
    def two_steps(loss_of):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        model = REPRODUCIBLE[kind]()
        for _ in range(2):
            loss_of(model, [view.clone() for view in make_views()]).backward()
        return gradients(model), model.state_dict(), random.random(), np.random.rand()

    def uncached(model, views):
        return wcl_fast.nt_xent_loss(*(torch.cat([model(x.clone()) for x in view.tensor_split(3)]) for view in views))

    torch.testing.assert_close(two_steps(cached_nt_xent), two_steps(uncached))


def test_lazy_layers_that_start_late_or_never(views):
    def step(loss_of):
        torch.manual_seed(1)
        model = encoder(LazyBranches(), nn.Dropout(0.2))
        loss_of(model, views).backward()
        return gradients(model)

    torch.testing.assert_close(step(cached_nt_xent), step(plain_nt_xent))


def test_a_generator_that_is_reseeded_whenever_torchs_state_is_set(views, monkeypatch):
    """This is how cuDNN keeps the dropout state of its recurrent layers."""
    hidden, stale, set_state = np.random.default_rng(0), False, torch.set_rng_state

    def setting_state(state):
        nonlocal stale
        stale = True
        set_state(state)

    def dropout(x):
        nonlocal hidden, stale
        if stale:
            hidden, stale = np.random.default_rng(int(torch.randint(2**31, ()))), False
        masks.append(torch.from_numpy(hidden.random(x.shape) < 0.5))
        return x * masks[-1]

    monkeypatch.setattr(torch, "set_rng_state", setting_state)
    masks, (cached, plain) = [], with_twin(encoder(Apply(dropout)))
    cached_nt_xent(cached, views).backward()
    first_run = iter(masks[:3] + masks[7:10])  # the trial follows the first pass
    plain[1].function = lambda x: x * next(first_run)
    plain_nt_xent(plain, views).backward()
    assert_same_gradients(cached, plain)


def counting():
    calls = []
    return Apply(lambda x: calls.append(1) or x + len(calls) / 10)


def not_finite_the_second_time():
    calls = []
    return Apply(lambda x: calls.append(outside_a_trial()) or x * (1 if sum(calls) <= 6 else torch.nan))


IRREPRODUCIBLE = {
    "a hidden generator": lambda: hidden_noise(0.5),
    "slight noise": lambda: hidden_noise(0.01),
    "in the last micro-batch alone": lambda: hidden_noise(0.5, only_rows=3),
    "a counter": counting,
    "NaN": not_finite_the_second_time,
}


@pytest.mark.parametrize("kind", IRREPRODUCIBLE)
def test_an_error_and_the_earlier_gradients_untouched(kind, views):
    model = encoder(IRREPRODUCIBLE[kind]())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    with pytest.raises(RuntimeError, match=r"did not reproduce output of passes\[0\] \(Sequential\).*global generator"):
        wcl_fast.cached_backward(wcl_fast.nt_xent_loss, [(model, view) for view in views], micro_batch=4)
    assert all((gradient == 1).all() for gradient in gradients(model).values())


def in_bfloat16(model, views):
    with torch.autocast("cpu", torch.bfloat16):
        return cached_nt_xent(model.float(), [view.float() for view in views])


@pytest.mark.parametrize("only_rows", [None, 3], ids=["everywhere", "in the last micro-batch"])
def test_noise_is_an_error_also_beside_rounding_of_its_size(only_rows, views):
    model = encoder(Unordered(), hidden_noise(2**-7, only_rows))
    with pytest.raises(RuntimeError, match=r"did not reproduce .* even in float32"):
        in_bfloat16(model, views).backward()
    assert model[0].weight.grad is None


class OwnAutocast(nn.Sequential):
    """As a model that Accelerate has prepared."""

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


@pytest.mark.parametrize(("obeys_pytorch", "further_runs"), [(True, 2), (False, 4)])
@pytest.mark.parametrize("precision", ["bfloat16 autocast", "float16 weights", "its own autocast"])
def test_kernels_that_add_in_a_varying_order_train(precision, obeys_pytorch, further_runs, views):
    torch.use_deterministic_algorithms(False)
    setting, calls = PRECISIONS.get(precision, PRECISIONS["float32"]), []
    model, exact = with_twin(encoder(Unordered(obeys_pytorch), nn.BatchNorm1d(16), Unordered(obeys_pytorch)))
    wrapped = (OwnAutocast if precision == "its own autocast" else nn.Sequential)(model).to(setting.weights)
    wrapped.register_forward_hook(lambda *_: calls.append(outside_a_trial()))
    with setting.autocast():
        loss = wcl_fast.cached_loss(torch.sum, [(wrapped, views[0].to(setting.weights))], micro_batch=6)
    loss.backward()
    sum(exact(part).sum() for part in views[0].split(6)).backward()
    assert relative_error(gradients(model).values(), gradients(exact).values()) < 0.03
    assert sum(calls) == 4 + further_runs
    assert model[2].num_batches_tracked == 2 and model[2].running_mean.dtype == setting.weights
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_varying_order_is_refused_if_nothing_can_show_it(views):
    only_bfloat16 = Apply(lambda x: x.bfloat16() @ torch.eye(16))
    with pytest.raises(RuntimeError, match="cannot be computed in float32"):
        in_bfloat16(encoder(Unordered(), Unordered(), only_bfloat16), views).backward()


def test_a_compiler_may_change_kernels_between_the_runs(views):
    """The uneven last micro-batch makes it compile for any size, and the replay then takes that graph for all."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        last_bit = 1 + 2**-7 * (len(graphs) - 1)
        return lambda *arguments: [last_bit * output for output in graph(*arguments)]

    torch._dynamo.reset()
    model, exact = with_twin(encoder())
    in_bfloat16(torch.compile(model, backend=backend), views).backward()
    plain_nt_xent(exact, views).backward()
    assert relative_error(gradients(model).values(), gradients(exact).values()) < 0.05
    assert len(graphs) == 2


@pytest.mark.parametrize("changed", ["a weight's data", "the inputs"])
def test_a_change_before_backward_does_not_pass_for_rounding(changed, views):
    model, views = encoder(), [view.float() for view in views]
    loss = in_bfloat16(model, views)
    (views[1] if changed == "the inputs" else model[0].weight.data).mul_(1.002)
    with pytest.raises(RuntimeError, match="have changed since the call"):
        loss.backward()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cover", ["a shared mean", "a long row", "columns that the loss ignores"])
def test_something_large_does_not_hide_a_drift(cover, precision, views):
    def cover_up(z, clean):
        if cover == "a shared mean":
            return z + 10
        if cover == "a long row":
            return torch.cat([1000 * clean[:1], z[1:]])
        return torch.cat([z, 1000 * clean], 1)

    def objective(z1, z2):
        return wcl_fast.nt_xent_loss(z1[:, :4], z2[:, :4])

    noise, setting = hidden_noise(0.5), PRECISIONS[precision]
    model = nn.Sequential(encoder(), Apply(lambda z: cover_up(noise(z), z))).to(setting.weights)
    # The long row is each micro-batch's first, which only a split of one's own may tell from the others.
    batches = [[MicroBatch(part, len(part)) for part in view.to(setting.weights).split(4)] for view in views]
    with setting.autocast():
        loss = wcl_fast.cached_loss(objective, [(model, batch) for batch in batches], micro_batch=4)
    with pytest.raises(RuntimeError, match=r"did not reproduce .* times as much as rounding explains"):
        loss.backward()


def test_an_encoder_that_remembers_its_results_is_refused(views):
    memory = {}

    def remember(z):
        if (key := float(z.detach().sum())) in memory:
            return memory[key]
        memory[key] = z.detach()
        return z

    with pytest.raises(RuntimeError, match=r"has none in the replay.*not remember"):
        cached_nt_xent(nn.Sequential(encoder(), Apply(remember)), views).backward()


def test_a_graph_that_the_micro_batches_share_is_explained(views):
    gain = torch.ones((), requires_grad=True).exp()
    with pytest.raises(RuntimeError, match=r"one tensor with a graph in several micro-batches.*as an input"):
        cached_nt_xent(encoder(Apply(lambda x: gain * x)), views).backward()


def test_the_smallest_step_before_backward_is_an_error(views):
    model = encoder()
    cached_nt_xent(model, views).backward()
    loss = cached_nt_xent(model, views)
    torch.optim.SGD(model.parameters(), 1e-9).step()
    with pytest.raises(RuntimeError, match=r"Linear\.weight was changed.*before the optimizer's step"):
        loss.backward()


@pytest.mark.parametrize("changed", ["a weight's data", "the inputs"])
def test_other_changes_before_backward_are_errors(changed, views):
    model = encoder()
    loss = cached_nt_xent(model, views)
    (views[1] if changed == "the inputs" else model[0].weight.data).mul_(1.1)
    with pytest.raises(RuntimeError, match="leave the inputs and parameters alone"):
        loss.backward()


def test_a_momentum_encoder_may_change_before_backward(views):
    cached, plain = with_twin(nn.ModuleList([encoder(), encoder().requires_grad_(False)]))
    loss = wcl_fast.cached_loss(wcl_fast.info_nce_loss, list(zip(cached, views, strict=True)), micro_batch=4)
    cached[1][0].weight.lerp_(cached[0][0].weight.detach(), 0.5)
    loss.backward()
    wcl_fast.info_nce_loss(plain[0](views[0]), plain[1](views[1])).backward()
    assert_same_gradients(cached, plain)


def test_no_value_is_read_until_the_last_micro_batch_has_run(views):
    """Reading one would make the host wait for a GPU."""
    model, events = encoder(nn.Dropout(0.5)), []
    for _ in range(2):  # these make the first two trials
        cached_nt_xent(model, views)
    model.register_forward_hook(lambda *_: events.append("forward"))

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
                events.append("read")
            return function(*args, **(kwargs or {}))

    with Reads():
        wcl_fast.cached_backward(lambda a, b: (a * b).sum(), [(model, view) for view in views], micro_batch=4)
    assert events == ["forward"] * 12 + ["read"] * 2
