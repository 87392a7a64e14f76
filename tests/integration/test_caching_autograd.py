"""`cached_loss` is a loss like any other to autograd, autocast, a GradScaler and the compiler."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import wcl_fast
from tests.integration.caching_models import (
    Apply,
    Checkpointed,
    WeightInAList,
    assert_same_gradients,
    cached_nt_xent,
    encoder,
    gradients,
    make_views,
    outside_a_trial,
    plain_nt_xent,
    with_twin,
)


@pytest.fixture
def views():
    return make_views()


def assert_acts_as_uncached(use, model, views, **tolerances):
    """`use(loss_of, model, views)` leaves the same gradients and buffers with either loss, and returns the same."""
    cached, plain = with_twin(model)
    torch.manual_seed(1)
    found = use(cached_nt_xent, cached, views)
    torch.manual_seed(1)
    expected = use(plain_nt_xent, plain, views)
    torch.testing.assert_close(found, expected, **tolerances)
    assert_same_gradients(cached, plain, **tolerances)
    torch.testing.assert_close(cached.state_dict(), plain.state_dict(), **tolerances)


def backward(loss_of, model, views):
    loss_of(model, views).backward()


def inside_a_larger_loss(loss_of, model, views):
    before = model(views[0]).square().mean()  # its graph holds the batch norm's buffers
    (before + loss_of(model, views).exp() / 3 + model(views[1]).sin().sum()).backward()


def two_calls_and_one_backward(loss_of, model, views):
    (loss_of(model, views) - 2 * loss_of(model, [view.cos() for view in views])).backward()


def backwards_in_another_order(loss_of, model, views):
    first, second = loss_of(model, views), loss_of(model, [view.cos() for view in views])
    second.backward()
    first.backward()
    return torch.rand(3)


def a_second_backward(loss_of, model, views):
    loss = loss_of(model, views)
    loss.backward(retain_graph=True)
    (3 * loss).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def autograd_grad(loss_of, model, views):
    found = torch.autograd.grad(loss_of(model, views), list(model.parameters()))
    assert all(gradient is None for gradient in gradients(model).values())
    loss_of(model, views).backward(inputs=[model[0].weight])
    return found


def hooks_on_parameters(loss_of, model, views):
    model.unused, seen = nn.Parameter(torch.ones(2)), []
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        parameter.register_post_accumulate_grad_hook(lambda p: seen.append(float(p.grad.sum())))
    loss_of(model, views).backward()
    model.unused.sum().backward()
    return sorted(seen)


def eval_mode_before_backward(loss_of, model, views):
    loss = loss_of(model, views)
    model.eval()
    loss.backward()
    assert not any(module.training for module in model.modules())


def unfrozen_before_backward(loss_of, model, views):
    model[0].requires_grad_(False)
    loss = loss_of(model, views)
    model.requires_grad_(True)
    loss.backward()


def frozen_before_backward(loss_of, model, views):
    loss = loss_of(model, views)
    model[0].requires_grad_(False)
    loss.backward()


def substituted_parameters(loss_of, model, views):
    holder = Apply(lambda: loss_of(model, views))
    holder.model = model
    doubled = {name: 2 * parameter for name, parameter in holder.named_parameters()}
    torch.func.functional_call(holder, doubled).backward()


@pytest.mark.parametrize(
    "use",
    [
        inside_a_larger_loss,
        two_calls_and_one_backward,
        backwards_in_another_order,
        a_second_backward,
        autograd_grad,
        hooks_on_parameters,
        eval_mode_before_backward,
        unfrozen_before_backward,
        frozen_before_backward,
        substituted_parameters,
    ],
)
def test_uses_of_the_loss(use, views):
    assert_acts_as_uncached(use, encoder(nn.BatchNorm1d(16), nn.Dropout(0.3)), views)


def tied():
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight = first.weight
    return encoder(first, nn.Tanh(), second, first)


def recurrent():
    steps = Apply(lambda x: x.view(-1, 2, 8))
    return encoder(steps, nn.LSTM(8, 16, 2, batch_first=True, dropout=0.3), Apply(lambda result: result[0][:, -1]))


ENCODERS = {
    "tied weights": tied,
    "LSTM": recurrent,
    "reentrant checkpoint": lambda: Checkpointed(reentrant=True),
    "checkpoint": lambda: Checkpointed(reentrant=False),
    "a weight in a list": WeightInAList,
    "gradient inside forward": lambda: encoder(
        Apply(lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0])
    ),
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_kinds_of_encoder(kind, views):
    assert_acts_as_uncached(backward, ENCODERS[kind](), views)


def test_a_lazy_encoder_and_a_trained_tensor_that_is_no_parameter(views):
    shift = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), Apply(lambda z: z + shift)).double()
    cached_nt_xent(model, views).backward()
    trained = [shift, *model.parameters()]
    torch.testing.assert_close([x.grad for x in trained], torch.autograd.grad(plain_nt_xent(model, views), trained))


def test_the_modules_keep_their_own_parameters_after_a_failed_replay(views):
    calls = []

    def fail_in_the_replay(x):
        calls.append(outside_a_trial())
        return x if sum(calls) <= 7 else 1 / 0

    model = encoder(nn.BatchNorm1d(16), Apply(fail_in_the_replay))
    parameters, loss = list(model.parameters()), cached_nt_xent(model, views)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert all(now is before and now.grad is None for now, before in zip(model.parameters(), parameters, strict=True))
    assert model[1].num_batches_tracked == 6


def test_what_cannot_be_served_is_refused(views):
    model = encoder()
    with pytest.raises(RuntimeError, match=r"create_graph=True.*uncached"):
        torch.autograd.grad(cached_nt_xent(model, views), model[0].weight, create_graph=True)
    with pytest.raises(RuntimeError, match=r"parametrize\.cached\(\).*inside the encoder"), parametrize.cached():
        cached_nt_xent(model, views)
    model = WeightInAList()
    with pytest.raises(RuntimeError, match=r"WeightInAList\.weight through a list.*attribute"):
        torch.autograd.grad(cached_nt_xent(model, views), model.weight)


@pytest.mark.parametrize("backward_under_autocast", [False, True])
@pytest.mark.parametrize("forward_under_autocast", [False, True])
def test_the_replay_has_the_autocast_of_the_call(forward_under_autocast, backward_under_autocast, views):
    model, dtypes = encoder().float(), []
    model.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    with torch.autocast("cpu", torch.float16, enabled=forward_under_autocast):
        loss = cached_nt_xent(model, [view.float() for view in views])
    with torch.autocast("cpu", torch.bfloat16, enabled=backward_under_autocast):
        loss.backward()
    assert dtypes == [torch.float16 if forward_under_autocast else torch.float32] * (12 + 4)  # with the trial


def test_steps_inside_one_autocast_reach_every_weight(views):
    """Autocast keeps its casts of the weights until it is left."""
    (cached, plain), views = with_twin(encoder().float()), [view.float() for view in views]
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in (cached, plain)]
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            cached(views[0])
        for _ in range(2):
            wcl_fast.cached_backward(wcl_fast.nt_xent_loss, [(cached, view) for view in views], micro_batch=11)
            optimizers[0].step()
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = plain_nt_xent(plain, views, count=1)
        loss.backward()
        optimizers[1].step()
    assert_same_gradients(cached, plain, rtol=2e-2, atol=2e-3)


def test_a_grad_scaler_saves_small_gradients_and_skips_an_overflow(views):
    def steps(loss_of, model, views):
        optimizer, scaler, scales = torch.optim.SGD(model.parameters(), 1e7), torch.amp.GradScaler("cpu", 2.0**60), []
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, views) * 1e-8  # unscaled, its gradient is 0 in float16
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
            scaler.update(2.0**30)
        assert scales == [2.0**59, 2.0**30]
        for parameter in model.parameters():
            parameter.grad *= 1e8

    assert_acts_as_uncached(steps, encoder().float(), [view.float() for view in views], rtol=5e-3, atol=5e-4)


def test_embeddings_that_overflow_are_left_to_the_grad_scaler(views):
    model = encoder().float()
    with torch.autocast("cpu", torch.float16):
        loss = wcl_fast.cached_loss(torch.sum, [(model, 1e6 * views[0].float())], micro_batch=4)
    loss.backward()
    assert not model[0].weight.grad.isfinite().all()


@pytest.mark.parametrize("compiled", ["encoder", "step"])
def test_under_torch_compile(compiled):
    (cached, plain), views, graphs = with_twin(encoder(nn.BatchNorm1d(16))), make_views(12), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    for _ in range(2):
        if compiled == "encoder":
            cached_nt_xent(torch.compile(cached, backend=backend, fullgraph=True), views).backward()
        else:
            torch.compile(lambda: (cached_nt_xent(cached, views) * 1.0).backward(), backend=backend)()
        plain_nt_xent(plain, views).backward()
    assert_same_gradients(cached, plain)
    of_the_encoder = [graph for graph in graphs if "linear" in graph.code]
    assert len(of_the_encoder) == {"encoder": 1, "step": 0}[compiled]  # the replay compiles nothing new
