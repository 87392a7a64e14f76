"""The two GIST losses against sentence-transformers' own, on embeddings and on a model of one layer."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

import wcl_fast
from bench.retrieval import GIST
from bench.timing import implementations
from tests.integration.peers import (
    ONE_WORKER,
    Table,
    assert_linear_memory,
    assert_rounding_does_not_cancel,
    columns,
    compare,
    compare_with_a_learnt_number,
    converged,
    dense_model,
    flat_gradient,
    gist_on_embeddings,
    one_warning,
    parameters_of,
    ranking_losses,
)
from tests.integration.peers_trainer import TRIPLETS, minilm
from tests.support import assert_near

pytestmark = [ONE_WORKER, pytest.mark.filterwarnings("error:wcl_fast cannot fuse")]

PLAIN, CACHED = "GISTEmbedLoss", "CachedGISTEmbedLoss"
BOTH = pytest.mark.parametrize("name", [PLAIN, CACHED])


def both(guides, **options):
    return [gist_on_embeddings(module, guides, **{"temperature": 0.1} | options) for module in ranking_losses()]


def guide_columns(count, rows=9):
    return [column.clone() for column in columns(count, rows, width=5, seed=1)]


def features():
    pairs = zip(columns(3), guide_columns(3), strict=True)
    return [{"sentence_embedding": column, "guide": guide} for column, guide in pairs]


def build(module, name, **options):
    model, guide = dense_model(), Table("guide")
    model[0].tokenizer, model[0].max_seq_length = guide.tokenizer, guide.max_seq_length
    return getattr(module, name)(model, guide, **{"temperature": 0.1} | options)


@BOTH
def test_the_signature_and_the_model_cards_entries_are_the_originals(name):
    ours, theirs = (getattr(module, name) for module in ranking_losses())
    assert parameters_of(ours) == parameters_of(theirs)
    models = Table("model"), Table("guide")
    assert ours(*models, margin=0.2).get_config_dict() == theirs(*models, margin=0.2).get_config_dict()


@pytest.mark.parametrize(("name", "count"), [(PLAIN, 2), (PLAIN, 3), (CACHED, 2), (CACHED, 5)])
@pytest.mark.parametrize(
    ("strategy", "margin"), [("absolute", 0), ("absolute", 0.2), ("absolute", -0.2), ("relative", 0.5)]
)
def test_each_option(name, count, strategy, margin):
    for anchors, positives in itertools.product([True, False], repeat=2):
        contrasts = {"contrast_anchors": anchors, "contrast_positives": positives}
        losses = both(guide_columns(count), name=name, margin_strategy=strategy, margin=margin, **contrasts)
        compare(*losses, *columns(count))


def test_the_default_temperature():
    compare(*both(guide_columns(3), temperature=0.01), *columns(3), tolerance=2e-4)


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
def test_copies_of_an_anchor_or_its_positive_tie_with_the_threshold_and_stay(backend):
    anchors, positives, negatives = guides = guide_columns(3, rows=16)
    positives[4:8], negatives[:4] = positives[:4], positives[:4]
    anchors[12:], positives[12:] = positives[8:12], anchors[8:12]  # the same pairs, the other way round
    compare(*both(guides, backend=backend), *columns(3, rows=16))


@pytest.mark.parametrize(("rows", "margin"), [(1, 0.0), (9, 2.0)])
def test_anchors_without_any_negative_have_no_loss_and_no_gradient(rows, margin):
    leaves = [column.clone().requires_grad_() for column in columns(2, rows)]
    loss = both(guide_columns(2, rows), margin=margin)[0](*leaves)
    assert loss == 0 and not torch.cat(torch.autograd.grad(loss, leaves)).any()


def test_converged_pairs_under_autocast():
    guide = guide_columns(1, rows=16)[0]
    assert_rounding_does_not_cancel(*both([guide, guide], backend="triton"), *converged(2))


def test_a_learnt_temperature():
    def loss(module, temperature, *embeddings):
        return gist_on_embeddings(module, guide_columns(3), temperature=temperature)(*embeddings)

    compare_with_a_learnt_number(*(partial(loss, module) for module in ranking_losses()), 0.2, *columns(3))


@pytest.mark.parametrize("implementation", ["torch", "dense"])
def test_the_benchmarks_case_is_the_original(implementation):
    guides, timed = guide_columns(2), implementations.build(implementation, GIST)

    def of_columns(*embeddings):
        return timed(dict(zip(GIST.inputs + GIST.per_batch, [*embeddings, *guides], strict=True)))

    compare(of_columns, both(guides, temperature=0.01)[1], *columns(2), tolerance=2e-4)


def test_it_compiles_into_one_graph():
    ours, theirs = both(guide_columns(3), name=CACHED, margin_strategy="relative", margin=0.1)
    compare(torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs, *columns(3))


def test_memory_is_linear(monkeypatch):
    def loss(*embeddings):
        return both(guide_columns(3, len(embeddings[0])), backend="torch")[0](*embeddings)

    assert_linear_memory(loss, 3, monkeypatch)


def step(module, name, matryoshka=False, **options):
    """The loss and the gradient under an upstream factor, and the loss in an evaluation."""
    loss = build(module, name, **options)
    if matryoshka:
        loss = ranking_losses()[1].MatryoshkaLoss(loss.model, loss, [8, 4, 2], [1, 0.5, 2])
    value = loss(features(), None)
    (value / 3).backward()
    with torch.no_grad():
        return [value.detach(), flat_gradient(loss.model), loss(features(), None)]


@pytest.mark.parametrize("matryoshka", [False, True])
def test_cached_and_plain_steps_equal_the_plain_original(matryoshka):
    ours, theirs = ranking_losses()
    expected = step(theirs, PLAIN, matryoshka)
    assert_near(step(ours, PLAIN, matryoshka), expected)
    assert_near(step(ours, CACHED, matryoshka, mini_batch_size=4), expected)


def test_the_guide_runs_once_on_each_mini_batch():
    loss, rows = build(ranking_losses()[0], CACHED, mini_batch_size=4), []
    loss.guide.register_forward_hook(lambda _, __, output: rows.append(len(output["sentence_embedding"])))
    loss(features(), None).backward()
    assert rows == [4, 4, 1] * 3


def test_packed_texts_are_retokenized_one_by_one():
    ours, model = ranking_losses()[0], minilm(1)
    loss, padded = ours.GISTEmbedLoss(model, model), model.preprocess(TRIPLETS["anchor"][:4])
    loss.must_retokenize, loss.tokenizer = True, model.tokenizer
    live = padded["attention_mask"].bool()
    packed = {
        "input_ids": padded["input_ids"][live][None],
        "cu_seq_lens_q": nn.functional.pad(live.sum(1).cumsum(0), (1, 0)),
    }
    assert torch.equal(ours._for_the_guide(loss, packed)["input_ids"].cpu(), padded["input_ids"])


@BOTH
def test_check_takes_the_loss_and_leaves_the_model_without_gradients(name):
    loss = build(ranking_losses()[0], name)
    report = wcl_fast.check(loss, features(), None)
    assert report.ok and len(report.calls) == 2 and all(x.grad is None for x in loss.parameters())


@BOTH
@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("similarity_fct", lambda x, y: (x * y).sum(-1), "a changed similarity_fct"),
        ("similarity_fct", nn.CosineSimilarity(dim=-1, eps=2.0), "a changed similarity_fct"),
        ("cross_entropy_loss", nn.CrossEntropyLoss(reduction="sum"), "a changed cross_entropy_loss"),
        ("sim_matrix", lambda x, y: x @ y.T, "an overridden sim_matrix"),
        ("margin", torch.tensor(0.1), "a margin that is a tensor or infinite"),
        ("margin", -torch.inf, "a margin that is a tensor or infinite"),
    ],
)
def test_an_attribute_that_is_changed_later_runs_the_originals_code(name, attribute, value, cause):
    def outputs(module):
        loss = build(module, name)
        loss._modules.pop(attribute, None)  # or PyTorch would refuse a function in a module's place
        setattr(loss, attribute, value)
        (result := loss(features(), None)).backward()
        return [result.detach(), flat_gradient(loss.model)]

    with one_warning(cause):
        assert_near(*map(outputs, ranking_losses()))


@BOTH
def test_a_hook_that_is_replaced_in_the_originals_class_runs(name, monkeypatch):
    monkeypatch.setattr(getattr(ranking_losses()[1], name), "sim_matrix", lambda _, x, y: x @ y.T)
    with one_warning("an overridden sim_matrix"):
        assert_near(*([build(module, name)(features(), None).detach()] for module in ranking_losses()))


@BOTH
@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("temperature", 0.0, "temperature must be finite and greater than 0"),
        ("margin", float("nan"), "margin must be finite"),
    ],
)
def test_a_bad_option_is_refused_by_name(name, attribute, value, message):
    loss = build(ranking_losses()[0], name)
    setattr(loss, attribute, value)
    with pytest.raises((TypeError, ValueError), match=message):
        loss(features(), None)


def test_bad_input_is_refused():
    ours = ranking_losses()[0]
    with pytest.raises(ValueError, match="at least 2 columns"):
        build(ours, PLAIN)(features()[:1], None)
    with pytest.raises(ValueError, match="anchors and positives must have the same number of rows"):
        both(guide_columns(2))[0](*columns(1), *columns(1, rows=4))
    with pytest.raises(ValueError, match="the guide must have as many columns as the model, 3, got 2"):
        both(guide_columns(2), name=CACHED)[0](*columns(3))
    with pytest.raises(ValueError, match="temperature cannot be learnt in a cached loss under MatryoshkaLoss"):
        step(ours, CACHED, matryoshka=True, temperature=nn.Parameter(torch.tensor(0.1)))
