"""What `cached_loss` and `cached_backward` take and return, against an ordinary pass over the same micro-batches."""

import weakref
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wcl_fast
from tests.integration.caching_models import (
    PRECISIONS,
    Apply,
    Routed,
    TwoTowers,
    assert_same_gradients,
    cached_nt_xent,
    encoder,
    gradients,
    in_chunks,
    make_views,
    outside_a_trial,
    plain_nt_xent,
    returning,
    with_twin,
)
from wcl_fast import cached_backward, cached_loss
from wcl_fast.caching import MicroBatch


@pytest.fixture
def views():
    return make_views()


def wcl_objective(z1, z2, b1, b2):
    return wcl_fast.wcl_loss(z1, z2, b1, b2) + wcl_fast.bias_amplifying_loss(b1, b2)


def squares(z):
    """A loss in which each row counts differently."""
    return (z.square().sum(1) * torch.arange(len(z))).sum()


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Dropout(0.5),
        lambda: nn.BatchNorm1d(16),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    ],
    ids=["dropout", "batch norm", "spectral norm"],
)
def test_gradients_buffers_and_random_state_equal_the_uncached_ones(layer, views):
    cached, plain = with_twin(nn.ModuleList([encoder(layer()), encoder(layer())]))
    torch.manual_seed(1)
    expected = wcl_objective(*(in_chunks(module, view) for module in plain for view in views))
    expected.backward()
    random_state = torch.get_rng_state()
    torch.manual_seed(1)
    loss = cached_backward(wcl_objective, [(module, view) for module in cached for view in views], micro_batch=4)
    assert not loss.requires_grad
    torch.testing.assert_close(loss, expected.detach())
    assert_same_gradients(cached, plain)
    torch.testing.assert_close(cached.state_dict(), plain.state_dict())  # with num_batches_tracked
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("why", ["the loss sends it no gradient", "it is frozen", "no_grad"])
def test_an_encoder_without_a_gradient_runs_once(why, views):
    main, other, calls = encoder(), encoder(), []
    other.register_forward_hook(lambda *_: calls.append(outside_a_trial()))
    passes = [(module, view) for module in (main, other) for view in views]
    if why == "no_grad":
        with torch.no_grad():
            loss = cached_loss(wcl_objective, passes, micro_batch=4)
        assert not loss.requires_grad
    else:
        other.requires_grad_(why != "it is frozen")
        cached_backward(wcl_objective if why == "it is frozen" else wcl_fast.wcl_loss, passes, micro_batch=4)
        assert main[0].weight.grad.any()
    assert sum(calls) == 6
    assert other[0].weight.grad is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gives_the_loss(mode, views):
    model = encoder()
    with mode():
        torch.testing.assert_close(cached_nt_xent(model, views), plain_nt_xent(model, views))


def test_only_one_micro_batchs_activations_are_alive_at_a_time(views):
    model, saved, most = returning(lambda z: [{"rows": z}]), weakref.WeakSet(), []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved.add(self)
            most.append(sum(each.tensor.numel() for each in saved if each.tensor.shape == (1, 16)))

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda each: each.tensor):
        cached_backward(lambda out: out["rows"].square().sum(), [(model, views[0])], micro_batch=1)
    assert max(most) == 2 * 16  # the Tanh's output, saved by it and by the layer after it


def test_a_loss_kept_after_its_backward_does_not_keep_the_batch():
    batch = make_views()[0].clone()
    loss, alive = cached_loss(squares, [(encoder(), batch)], micro_batch=4), weakref.ref(batch)
    del batch
    assert alive() is not None
    loss.backward()
    assert alive() is None


@pytest.mark.parametrize("scale_shape", [(), (1,)])
@pytest.mark.parametrize("style", ["tuple", "mapping", "separate towers"])
def test_two_towers_and_a_learnable_scale_accumulate_their_gradients(style, scale_shape, views):
    model, (image, text) = TwoTowers(scale_shape), views
    wcl_fast.clip_loss(*model(image, text)).backward()
    twice = {name: 2 * gradient for name, gradient in gradients(model).items()}
    if style == "separate towers":
        passes = [(model.image, image), (model.embed_text, text)]
        cached_backward(lambda a, b: wcl_fast.clip_loss(a, b, model.log_scale.exp()), passes, micro_batch=4)
    else:
        inputs = (image, text) if style == "tuple" else {"text": text, "image": image}
        cached_backward(wcl_fast.clip_loss, [(model, inputs)], micro_batch=4)
    torch.testing.assert_close(gradients(model), twice)


def test_a_scale_of_shape_1_is_no_row_of_a_last_micro_batch_of_one():
    (cached, plain), views = with_twin(TwoTowers((1,))), make_views(5)
    cached_backward(wcl_fast.clip_loss, [(cached, views)], micro_batch=2)
    wcl_fast.clip_loss(*plain(*views)).backward()
    assert_same_gradients(cached, plain)


def test_a_scale_of_shape_1_among_micro_batches_of_one_is_explained(views):
    with pytest.raises(ValueError, match=r"output\[2\] .* of shape \[1\].* return it with shape \[\]"):
        cached_backward(wcl_fast.clip_loss, [(TwoTowers((1,)), views)], micro_batch=1)


def test_one_number_that_depends_on_the_inputs_is_refused_if_the_loss_uses_it(views):
    cached, plain = with_twin(nn.Sequential(encoder(), Apply(lambda z: (z, z.mean()))))
    with pytest.raises(RuntimeError, match=r"output\[1\] of passes\[0\] .* one number .* a value for each row"):
        cached_backward(lambda z, mean: squares(z) + mean, [(cached, views[0])], micro_batch=4)
    cached_backward(lambda z, mean: squares(z), [(cached, views[0])], micro_batch=4)
    squares(plain(views[0])[0]).backward()
    assert_same_gradients(cached, plain)


class Custom(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient)


class ThroughCustom(nn.Sequential):
    def forward(self, *inputs):
        return [Custom.apply(output) for output in self[0](*inputs)]


class Reentrant(nn.Sequential):
    def forward(self, *inputs):
        return checkpoint(self[0], *(x.requires_grad_() for x in inputs), use_reentrant=True)


OPAQUE_GRAPHS = {
    "compiled": lambda model: torch.compile(model, backend="aot_eager", dynamic=False),
    "a custom function": ThroughCustom,
    "a reentrant checkpoint": Reentrant,
}


@pytest.mark.parametrize(
    ("precision", "graph"), [(each, None) for each in PRECISIONS] + [("bfloat16 weights", x) for x in OPAQUE_GRAPHS]
)
def test_a_statistic_of_the_batch_is_refused_even_if_it_rounds_to_one_value(precision, graph):
    setting = PRECISIONS[precision]
    model, batch = Routed().to(setting.weights), make_views(12)[0].to(setting.weights)
    passes = [(OPAQUE_GRAPHS[graph](model) if graph else model, batch)]
    with pytest.raises(RuntimeError, match=r"output\[1\] .* one number .* a value for each row"), setting.autocast():
        cached_backward(lambda z, balance: balance, passes, micro_batch=4)
    assert model.router.weight.grad is None


@pytest.mark.parametrize("graph", OPAQUE_GRAPHS)
def test_a_scale_is_trained_whatever_graph_it_comes_from(graph):
    (cached, plain), views = with_twin(TwoTowers()), make_views(12)
    cached_backward(wcl_fast.clip_loss, [(OPAQUE_GRAPHS[graph](cached), views)], micro_batch=4)
    wcl_fast.clip_loss(*plain(*views)).backward()
    assert_same_gradients(cached, plain)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("statistic", ["a count", "detached in the encoder", "read by the loss"])
def test_a_statistic_of_the_batch_is_refused_even_without_a_gradient(statistic, grad_mode, views):
    def outputs(z):
        return z, {"a count": (z > 0).sum(), "detached in the encoder": z.detach().std()}.get(statistic, z.std())

    model = nn.Sequential(encoder(), Apply(outputs))
    with pytest.raises(RuntimeError, match=r"output\[1\] .* one number"), grad_mode():
        cached_loss(lambda z, number: squares(z) / number.item(), [(model, views[0])], micro_batch=4)


@pytest.mark.parametrize("micro_batch", [4, 11])
def test_the_loss_may_edit_what_it_gets(micro_batch, views):
    def objective(image, text, scale):
        image /= 3
        text[:, 0] = 1
        return wcl_fast.clip_loss(image.relu_(), text, scale.clamp_(max=100))

    cached, plain = with_twin(TwoTowers())
    cached_backward(objective, [(cached, views)], micro_batch=micro_batch)
    objective(*(output.clone() for output in plain(*views))).backward()
    assert_same_gradients(cached, plain)


def test_an_encoder_may_edit_lists_inside_its_inputs():
    def last_tokens(texts):
        return torch.tensor([text["tokens"].pop() for text in texts])

    def texts():
        return [{"tokens": [n, 10 - n]} for n in range(11)]

    cached, plain = with_twin(nn.Sequential(Apply(last_tokens), nn.Embedding(11, 4)))
    cached_backward(squares, [(cached, (texts(),))], micro_batch=4)
    squares(plain(texts())).backward()
    assert_same_gradients(cached, plain)


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_a_mapping_reaches_the_loss_as_one_argument(kind, views):
    def outputs(z):
        return kind(rows=z, nested=(z.sin(), None), label="text", signs=z > 0)

    def objective(result):
        assert (result["label"], result["nested"][1]) == ("text", None)
        return squares(result["rows"] * result["signs"]) + result["nested"][0].sum()

    cached, plain = with_twin(nn.Sequential(encoder(), Apply(outputs)))
    cached_backward(objective, [(cached, views[0])], micro_batch=4)
    objective(plain(views[0])).backward()
    assert_same_gradients(cached, plain)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = encoder()

    def forward(self, features, words, offsets, *, power, gain, mode, layers, missing):
        assert (mode, layers, missing) == ("query", [1, 2], None)
        lengths = torch.tensor([len(word) for word in words]) + torch.as_tensor(offsets)
        features["z"] = self.net(features.pop("x") + features["crops"][1])
        return gain * features["z"] ** power * lengths[:, None]


def test_inputs_may_be_nested_and_hold_what_is_no_tensor(views):
    def inputs():
        per_row = {"features": UserDict(x=views[0], crops=list(views)), "words": ["a" * n for n in range(11)]}
        shared = {"power": 2, "gain": torch.tensor(0.5), "mode": "query", "layers": [1, 2], "missing": None}
        return per_row | shared | {"offsets": np.arange(11)}

    (cached, plain), given = with_twin(Mixed()), inputs()
    cached_backward(squares, [(cached, given)], micro_batch=4)
    squares(plain(**inputs())).backward()
    assert_same_gradients(cached, plain)
    assert list(given["features"]) == ["x", "crops"]


def test_a_list_alone_is_a_batch():
    words = ["a" * n for n in range(11)]
    tokenize = Apply(lambda texts: torch.tensor([len(text) for text in texts]))
    cached, plain = with_twin(nn.Sequential(tokenize, nn.Embedding(11, 4, sparse=True)))
    cached_backward(squares, [(cached, (words,))], micro_batch=4)
    squares(plain(words)).backward()
    assert cached[1].weight.grad.is_sparse
    torch.testing.assert_close(cached[1].weight.grad.to_dense(), plain[1].weight.grad.to_dense())


def test_inputs_pass_their_gradient_on(views):
    cached, plain = with_twin(nn.ModuleList([nn.Linear(6, 6).double(), encoder()]))
    leaf, plain_leaf = (views[1].clone().requires_grad_() for _ in range(2))
    cached_nt_xent(cached[1], [cached[0](views[0]), leaf]).backward()
    plain_nt_xent(plain[1], [plain[0](views[0]), plain_leaf]).backward()
    assert_same_gradients(cached, plain)
    torch.testing.assert_close(leaf.grad, plain_leaf.grad)


def test_micro_batches_split_by_the_caller_need_no_batch_dimension():
    cached, plain = with_twin(nn.EmbeddingBag(9, 4))
    bags = [(torch.arange(7), torch.tensor([0, 2, 3])), (torch.arange(4, 9), torch.tensor([0, 1]))]
    batch = [MicroBatch(bag, rows=len(bag[1])) for bag in bags]
    cached_backward(squares, [(cached, batch)], micro_batch=3)
    squares(torch.cat([plain(*bag) for bag in bags])).backward()
    assert_same_gradients(cached, plain)


MISFITS = {
    r"has shape \(16,\) for 4 rows": lambda z: z.flatten(),
    r"rows of the shapes \[\(3,\), \(4,\)\]": lambda z: z if len(z) != 3 else z[:, :3],
    "is of type object": lambda z: object(),
    "differs from one micro-batch to another": lambda z: str(len(z)),
    "Keep one structure": lambda z: list(z),
    "what varies as a tensor": lambda z: z if len(z) == 4 else None,
    "one number for the whole batch, but depends on the rows": len,
}


@pytest.mark.parametrize("message", MISFITS)
def test_only_the_outputs_that_the_loss_uses_must_fit_together(message, views):
    cached, plain = with_twin(returning(lambda z: {"inner": (MISFITS[message](z), z)}))
    with pytest.raises(RuntimeError, match=rf"uses output\['inner'\]\[0\] of passes\[0\] .*{message}"):
        cached_backward(lambda out: squares(out["inner"][1]) + out["inner"][0], [(cached, views[0])], micro_batch=4)
    cached_backward(lambda out: squares(out["inner"][1]), [(cached, views[0])], micro_batch=4)
    squares(plain(views[0])["inner"][1]).backward()
    assert_same_gradients(cached, plain)


X = torch.ones(11, 6, dtype=torch.float64)
BAD_PASSES = {
    "at least one": [],
    r"pairs, but passes\[0\] is Sequential": (encoder(), X),
    r"must be a torch\.nn\.Module or a method of one, got function": [(lambda x: x, X)],
    "a tensor, a tuple or a mapping, got ndarray": [(encoder(), X.numpy())],
    r"an entry for each row, as in \(texts,\)": [(encoder(), ["a", "b"])],
    r"equally many rows, got \[11, 5\]": [(TwoTowers(), (X, X[:5]))],
    "micro_batch is 4, but .* a MicroBatch of 11 rows": [(encoder(), [MicroBatch(X, rows=11)])],
    "must return a tensor, .* but .* returned None": [(returning(lambda z: None), X)],
    r"0-dim tensor, got shape \(11, 4\)": [(encoder(), X)],
}


@pytest.mark.parametrize("call", [cached_loss, cached_backward])
def test_bad_arguments_are_named(call):
    with pytest.raises(ValueError, match="micro_batch must be a positive integer, got 0"):
        call(torch.sum, [(encoder(), X)], micro_batch=0)
    for message, passes in BAD_PASSES.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call(torch.abs, passes, micro_batch=4)


def test_what_deepspeed_cannot_serve_is_refused_by_name(views):
    """By the marks that it leaves on a parameter under stage 3, and on its engine."""
    engine, plain = with_twin(encoder())
    engine._running_engine_backward = False
    with pytest.raises(RuntimeError, match=r"DeepSpeed .* engine\.backward\(cached_loss"):
        cached_nt_xent(engine, views).backward()
    loss = cached_nt_xent(engine, views)
    engine._running_engine_backward = True
    (loss + plain_nt_xent(plain, views)).backward()
    assert_same_gradients(engine, plain)
    engine[0].weight.ds_id = 0
    with pytest.raises(RuntimeError, match="DeepSpeed's ZeRO stage 3"):
        cached_nt_xent(engine, views)


def test_cached_backward_under_no_grad_points_to_cached_loss():
    with pytest.raises(RuntimeError, match=r"no_grad.*cached_loss"), torch.no_grad():
        cached_backward(torch.sum, [(encoder(), X)], micro_batch=4)
