"""Outputs that count or mix rows are refused, also among equal micro-batches. Their harmless look-alikes are not."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

import wcl_fast
from tests.integration.caching_models import (
    Apply,
    TwoTowers,
    assert_same_gradients,
    encoder,
    in_chunks,
    make_views,
    returning,
    with_twin,
)
from wcl_fast import cached_backward, cached_loss
from wcl_fast.caching import MicroBatch

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.fixture
def batch():
    """At `micro_batch=4` its parts are equal, and have as many rows as the embeddings are wide."""
    return make_views(12)[0]


def squares(z):
    return z.square().sum()


def own_split(batch):
    return [MicroBatch(part, rows=4) for part in batch.split(4)]


def packed(batch):
    return [MicroBatch(part.flatten(), rows=4) for part in batch.split(4)]


MIXING = {
    "logits": lambda z: z @ z.T,
    "logits with hard negatives": lambda z: z @ torch.cat([z, -z]).T,
    "each row's loss": lambda z: (z @ z.T).logsumexp(1),
    "centred rows": lambda z: z - z.mean(0),
    "each row's share": lambda z: z / len(z),
    "a running sum": lambda z: z.cumsum(0),
    "mixup": lambda z: 0.9 * z + 0.1 * z.flip(0),
    "labels": lambda z: torch.arange(len(z)),
    "a slight change": lambda z: z * (1 + 0.01 * len(z)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("micro_batch", [1, 4, 5])
@pytest.mark.parametrize("form", MIXING)
def test_rows_that_depend_on_the_others_are_refused(form, micro_batch, mode, batch):
    model = nn.Sequential(encoder(nn.Dropout(0.3)), Apply(MIXING[form]))
    with pytest.raises(RuntimeError, match=r"output of passes\[0\] .* mixes or counts .*MicroBatch"), mode():
        cached_loss(squares, [(model, batch)], micro_batch=micro_batch)


def test_logits_are_refused_in_the_users_own_split(batch):
    with pytest.raises(RuntimeError, match="mixes or counts"):
        cached_loss(squares, [(returning(MIXING["logits"]), own_split(batch))], micro_batch=4)


def test_the_users_own_split_may_mix_its_rows(batch):
    cached, plain = with_twin(returning(MIXING["centred rows"]))
    cached_backward(squares, [(cached, own_split(batch))], micro_batch=4)
    squares(in_chunks(plain, batch)).backward()
    assert_same_gradients(cached, plain)


COUNTS = {
    "an int": len,
    "a float": lambda z: float(len(z)),
    "a tensor": lambda z: torch.ones_like(z).sum(),
    "CLIP's largest scale": lambda z: 25.0 * len(z),
    "its inverse": lambda z: 1 / (len(z) + 2),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("micro_batch", [1, 4])
@pytest.mark.parametrize("form", COUNTS)
def test_a_count_is_refused_even_beside_a_scale_of_its_size(form, micro_batch, mode, batch):
    model = returning(lambda z: (z, COUNTS[form](z)))
    model.scale = nn.Parameter(torch.tensor(float(COUNTS[form](torch.ones(micro_batch, 4)))))
    with pytest.raises(RuntimeError, match=r"output\[1\] .* depends on the rows"), mode():
        cached_loss(lambda z, count: z.sum() / count, [(model, batch)], micro_batch=micro_batch)


def test_a_trained_scale_times_a_count_is_refused(batch):
    model = returning(lambda z: (z, model.scale * len(z)))
    model.scale = nn.Parameter(torch.tensor(0.3))
    with pytest.raises(RuntimeError, match="depends on the rows"):
        cached_loss(lambda z, number: z.sum() / number, [(model, batch)], micro_batch=4)


def test_a_count_that_was_0_at_first_is_refused_later():
    model = nn.Sequential(Apply(lambda x: (x, (x > 0).sum().float())))
    assert cached_loss(lambda x, count: count, [(model, -torch.ones(8, 2))], micro_batch=4) == 0
    with pytest.raises(RuntimeError, match="depends on the rows"):
        cached_loss(lambda x, count: count, [(model, torch.ones(8, 2))], micro_batch=4)


@pytest.mark.parametrize(("split", "message"), [(own_split, "depends on the rows"), (packed, "may count only one")])
def test_a_count_is_refused_in_the_users_own_split(split, message, batch):
    model = nn.Sequential(Apply(lambda x: x.view(-1, 6)), returning(lambda z: (z, float(len(z)))))
    with pytest.raises(RuntimeError, match=message):
        cached_loss(lambda z, count: z.sum() / count, [(model, split(batch))], micro_batch=4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("split", "micro_batch"), [(torch.clone, 1), (torch.clone, 4), (own_split, 4)])
@pytest.mark.parametrize("constant", [4, 4.0, torch.tensor(100.0)])
def test_a_whole_number_that_ignores_the_rows_is_no_count(constant, split, micro_batch, mode, batch):
    model = returning(lambda z: (z, constant))
    with mode():
        found = cached_loss(lambda z, scale: z.sum() * scale, [(model, split(batch))], micro_batch=micro_batch)
    torch.testing.assert_close(found, constant * model(batch)[0].sum())


SCALES = {
    "itself": (torch.tensor(20.0), lambda x: x),
    "its inverse": (torch.tensor(0.05), lambda x: 1 / x),
    "a float's inverse": (0.04, lambda x: 1 / x),
    "its exponential in bfloat16": (nn.Parameter(torch.tensor(4.6)), lambda x: x.bfloat16().exp()),
    "a cap": (nn.Parameter(torch.tensor(3.95)), lambda x: x.exp().clamp(max=50)),
    "the exponential of its negative": (nn.Parameter(torch.tensor(0.1).log()), lambda x: (-x).exp().bfloat16()),
}


@pytest.mark.parametrize("form", SCALES)
@torch.no_grad()
def test_a_whole_number_that_comes_from_one_that_the_encoder_holds_is_no_count(form):
    held, scale_of = SCALES[form]
    model, batch = returning(lambda z: (z, scale_of(model.held))), make_views(12)[0]
    model.held = held
    found = cached_loss(lambda z, scale: z.sum() * scale, [(model, batch)], micro_batch=4)
    assert float(scale_of(held)).is_integer()
    torch.testing.assert_close(found, float(scale_of(held)) * model(batch)[0].sum())


def test_a_frozen_scale_of_100_is_no_count():
    model, views = TwoTowers(), make_views(12)
    model.log_scale.requires_grad_(False).fill_(5)
    capped = Apply(lambda *views: (*model(*views)[:2], model.log_scale.exp().clamp(max=100)))
    capped.model = model
    expected = wcl_fast.clip_loss(*capped(*views))
    torch.testing.assert_close(cached_loss(wcl_fast.clip_loss, [(capped, views)], micro_batch=4), expected)


def quantised(x):
    step = x.detach().abs().max() / 7
    return x + ((x / step).round().to(torch.int8) * step - x).detach()


def drop_some_columns(x):
    dropped = torch.ones(x.shape[1])
    while dropped.all():
        dropped.bernoulli_(0.1)
    return x * (1 - dropped)


def flip_some(x):
    return x * torch.where(torch.rand(len(x), 1) < 0.3, -1, 1)


HARMLESS = {
    "batch norm": lambda: nn.BatchNorm1d(16),
    "batch norm without running statistics": lambda: nn.BatchNorm1d(16, track_running_stats=False),
    "batch norm that is no module": lambda: Apply(lambda x: F.batch_norm(x, None, None, training=True)),
    "quantising by the batch's range": lambda: Apply(quantised),
    "a hook on a gradient": lambda: Apply(lambda x: x.register_hook(torch.clone) and x),
    "drawing again until a mask has a 0": lambda: Apply(drop_some_columns),
    "dropout in any mode": lambda: Apply(F.dropout),
    "an augmentation of some rows": lambda: Apply(flip_some),
    "a squeeze": lambda: Apply(lambda x: x[:, None].squeeze()),
}


@pytest.mark.parametrize("micro_batch", [2, 4])
@pytest.mark.parametrize("layer", HARMLESS)
def test_no_false_alarm(layer, micro_batch, batch):
    for seed in range(3):
        cached, plain = with_twin(encoder(HARMLESS[layer]()))
        torch.manual_seed(seed)
        cached_backward(squares, [(cached, batch)], micro_batch=micro_batch)
        torch.manual_seed(seed)
        squares(in_chunks(plain, batch, 12 // micro_batch)).backward()
        assert_same_gradients(cached, plain)
        assert all(module.training for module in cached.modules())


def test_padding_to_the_longest_row_is_no_mixing():
    pad = Apply(lambda texts: nn.utils.rnn.pad_sequence([torch.tensor(x) for x in texts], batch_first=True))
    cached, plain = with_twin(nn.Sequential(pad, nn.Embedding(4, 3, padding_idx=0)))
    texts = [[1], [2], [3, 1], [1, 2, 3, 1]] * 3
    cached_backward(squares, [(cached, (texts,))], micro_batch=4)
    squares(plain(texts)).backward()
    assert_same_gradients(cached, plain)


@pytest.mark.parametrize("rows", [3, 4])
def test_an_encoder_of_one_size_is_refused_only_where_its_output_is_in_doubt(rows, batch):
    cached, plain = with_twin(encoder(Apply(lambda x: x.view(rows, 16))))
    if rows == 4:
        with pytest.raises(RuntimeError, match=r"may pair only the rows .*MicroBatch.* raised .*invalid for input"):
            cached_loss(squares, [(cached, batch)], micro_batch=4)
    cached_backward(squares, [(cached, own_split(batch) if rows == 4 else batch)], micro_batch=rows)
    squares(in_chunks(plain, batch, 12 // rows)).backward()
    assert_same_gradients(cached, plain)


class LogitsInTraining(nn.Sequential):
    def forward(self, x):
        z = super().forward(x)
        return {"logits": z @ z.T} if self.training else z


def test_logits_that_only_training_returns_are_refused(batch):
    with pytest.raises(RuntimeError, match="mixes or counts"):
        cached_loss(lambda out: out["logits"].sum(), [(LogitsInTraining(encoder()), batch)], micro_batch=4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", ["attention", "LSTM"])
def test_a_layer_with_dropout_is_refused_if_it_runs_along_the_batch(kind, batch_first, mode):
    torch.manual_seed(0)
    options, tokens = {"dropout": 0.3, "batch_first": batch_first}, torch.randn(12, 5, 8)
    attention, lstm = nn.TransformerEncoderLayer(8, 2, 16, **options), nn.LSTM(8, 8, 2, **options)
    model = attention if kind == "attention" else lstm
    with mode(), contextlib.nullcontext() if batch_first else pytest.raises(RuntimeError, match="mixes or counts"):
        assert cached_loss(lambda z, *_: squares(z), [(model, tokens)], micro_batch=6) > 0


def test_mixing_behind_a_gate_that_starts_at_0_is_found_later(batch):
    model = returning(lambda z: z + model.gate * z.mean(0))
    model.gate = nn.Parameter(torch.tensor(0.0))
    cached_backward(squares, [(model, batch)], micro_batch=4)
    model.gate.data += 1
    with pytest.raises(RuntimeError, match="mixes or counts"):
        for _ in range(3):
            cached_backward(squares, [(model, batch)], micro_batch=4)


class Switched(nn.Sequential):
    def forward(self, x, mode):
        z = super().forward(x)
        return z @ z.T if mode == "logits" else z


def test_each_use_of_an_encoder_has_its_own_trial(batch):
    model = Switched(encoder())
    torch.testing.assert_close(
        cached_loss(squares, [(model, (batch, "rows"))], micro_batch=4), squares(model[0](batch))
    )
    with pytest.raises(RuntimeError, match="mixes or counts"):
        cached_loss(squares, [(model, (batch, "logits"))], micro_batch=4)


def test_an_encoder_may_be_mended_after_the_error(batch):
    model = returning(lambda z: last_step(z))
    last_step = MIXING["logits"]
    with pytest.raises(RuntimeError, match="mixes or counts"):
        cached_loss(squares, [(model, batch)], micro_batch=4)
    last_step = torch.tanh
    torch.testing.assert_close(cached_loss(squares, [(model, batch)], micro_batch=4), squares(model(batch)))


def test_the_trial_is_rare_and_compiles_nothing(batch):
    model, sizes, graphs = encoder(), [], []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    for _ in range(3):
        wrapper = nn.Sequential(Apply(lambda x: sizes.append(len(x)) or x), compiled, nn.Tanh())
        cached_loss(squares, [(wrapper, batch)], micro_batch=6)
    assert sizes == [6, 6, *(6, 3, 3, 6), 6, 6, 6, 6]
    assert len(graphs) == 1


class Regularised(nn.Linear):
    def forward(self, x):
        self.extras = {"penalty": squares(self.weight)}
        return super().forward(x)


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_what_the_encoder_keeps_for_the_loss_has_its_graph_after_a_trial(micro_batch, batch):
    cached, plain = with_twin(Regularised(6, 3).double())
    cached_backward(lambda z: squares(z) + cached.extras["penalty"], [(cached, batch)], micro_batch=micro_batch)
    (squares(plain(batch)) + plain.extras["penalty"]).backward()
    assert_same_gradients(cached, plain)


def test_training_for_quantisation_is_no_false_alarm(batch):
    cached, plain = with_twin(nn.Sequential(nn.Linear(6, 3), FusedMovingAvgObsFakeQuantize(quant_max=15)))
    cached_backward(squares, [(cached, batch.float())], micro_batch=4)
    squares(in_chunks(plain, batch.float())).backward()
    assert_same_gradients(cached, plain)


class MomentumInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = encoder(), encoder().requires_grad_(False)

    def forward(self, x):
        for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
            key.data.lerp_(query.data, 0.001)
        return self.query(x), self.key(x)


def test_a_momentum_update_in_the_forward_pass_is_refused(batch):
    with pytest.raises(RuntimeError, match="momentum update outside the encoder"):
        cached_loss(lambda query, key: (query * key).sum(), [(MomentumInForward(), batch)], micro_batch=4)


def test_instance_norm_hides_no_mixing(batch):
    model = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2), nn.Softmax(0))
    with pytest.raises(RuntimeError, match="mixes or counts"):
        cached_loss(squares, [(model, batch)], micro_batch=4)


def test_complex_rows_may_differ_by_rounding(batch):
    model = returning(lambda z: torch.complex(z, z) * (1 + 1e-12 * len(z)))
    found = cached_loss(lambda z: z.abs().sum(), [(model, batch)], micro_batch=4)
    torch.testing.assert_close(found, model(batch).abs().sum())


def test_the_verdicts_keep_no_encoder_alive(batch):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(6, 3).double())
    cached_backward(squares, [(model, batch)], micro_batch=4)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
