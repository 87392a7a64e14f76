"""The two ranking losses against sentence-transformers' own, on embeddings and on a model of one layer."""

import importlib
import itertools
import runpy
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import wcl_fast
from bench import parity
from tests.integration.peers import (
    ONE_WORKER,
    assert_examples_run,
    assert_linear_memory,
    assert_rounding_does_not_cancel,
    columns,
    compare,
    compare_with_a_learnt_number,
    converged,
    dense_model,
    flat_gradient,
    one_warning,
    parameters_of,
    peer,
    ranking_losses,
)
from tests.support import DEVICE, assert_near, python
from tests.support.text import text_pairs
from wcl_fast.selfcheck.recording import record
from wcl_kernels import tiles
from wcl_kernels.instruments import watched

pytestmark = [ONE_WORKER, pytest.mark.filterwarnings("error:wcl_fast cannot fuse")]

PLAIN, CACHED = "MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"
BOTH_WAYS = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}
FURTHER = ("query_to_query", "doc_to_query", "doc_to_doc")
JOINT = [{"directions": ("query_to_doc", *more)} for n in (1, 2, 3) for more in itertools.combinations(FURTHER, n)]
GTE = JOINT[-1]
MODES = [None, "in_batch_negatives", "hard_negatives", "all_negatives"]


def features(count=3):
    return [{"sentence_embedding": column} for column in columns(count)]


def from_embeddings(backend="auto", **options):
    ours, theirs = (module.MultipleNegativesRankingLoss(None, **options) for module in ranking_losses())
    ours.backend = backend
    return [lambda *x, loss=loss: loss.compute_loss_from_embeddings(list(x), None) for loss in (ours, theirs)]


@pytest.mark.parametrize("name", [PLAIN, CACHED])
def test_the_signature_and_the_model_cards_entries_are_the_originals(name):
    ours, theirs = (getattr(module, name) for module in ranking_losses())
    assert parameters_of(ours) == parameters_of(theirs)
    ours, theirs = (cls(dense_model(), 7.0, hardness_mode="all_negatives", **BOTH_WAYS) for cls in (ours, theirs))
    assert ours.get_config_dict() == theirs.get_config_dict() and ours.citation == theirs.citation


def test_the_examples_run():
    assert_examples_run(ranking_losses()[0])


@pytest.mark.parametrize("directions", [{}, {"partition_mode": "per_direction"}, BOTH_WAYS, *JOINT], ids=str)
@pytest.mark.parametrize(("similarity", "scale"), [("cos_sim", 20.0), ("dot_score", 1.0)])
@pytest.mark.parametrize("count", [2, 4])
def test_each_option(directions, similarity, scale, count):
    similarity = getattr(peer("sentence_transformers.util"), similarity)
    for mode in MODES:
        options = {"scale": scale, "similarity_fct": similarity, "hardness_mode": mode, "hardness_strength": 5.0}
        compare(*from_embeddings(**options, **directions), *columns(count))


@pytest.mark.parametrize(("similarity", "scale"), [("cos_sim", 20.0), ("dot_score", 1.0)])
def test_both_directions_of_a_large_batch_share_a_product(similarity, scale, monkeypatch):
    monkeypatch.setattr("wcl_fast.integrations._sentence_maths.ranking.SHARES_FROM", 1)
    similarity = getattr(peer("sentence_transformers.util"), similarity)
    ours, theirs = from_embeddings(scale=scale, similarity_fct=similarity, **BOTH_WAYS)
    assert [call.function.__name__ for call in record(ours, columns(4), {}).calls] == ["clip_loss", "logsumexp"]
    compare(ours, theirs, *columns(4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_hardness_mode_is_fast_and_nearer_the_truth_than_the_original_under_autocast(dtype):
    ours, theirs = from_embeddings("triton", hardness_mode="in_batch_negatives", hardness_strength=9.0)
    given = [x.to(DEVICE).requires_grad_() for x in text_pairs(200)]
    precise = [x.detach().double().requires_grad_() for x in given]
    with tiles.tuned(fast_from=(0, 0)), torch.autocast(DEVICE, dtype), watched() as launches:
        losses = ours(*given), theirs(*given)
    assert any(launch.rounds for launch in launches)
    found, rounded, true = (
        torch.cat(torch.autograd.grad(1024 * loss, x))
        for loss, x in zip((*losses, theirs(*precise)), (given, given, precise), strict=True)
    )
    assert parity.relative(found, true) < parity.relative(rounded, true)


@pytest.mark.parametrize("options", [{}, BOTH_WAYS, JOINT[0], GTE, {"hardness_mode": "all_negatives"}], ids=str)
def test_converged_pairs_under_autocast(options, monkeypatch):
    monkeypatch.setattr("wcl_fast.integrations._sentence_maths.ranking.SHARES_FROM", 1)
    losses = from_embeddings("triton", scale=10.0, hardness_strength=2.0, **options)
    assert_rounding_does_not_cancel(*losses, *converged(2), *columns(1, 16, 64, seed=1))


def test_hard_negatives_may_be_fewer_than_the_queries_without_doc_to_doc():
    inputs = *columns(2), *columns(1, rows=4, seed=1)
    compare(*from_embeddings(directions=("query_to_doc", "query_to_query", "doc_to_query")), *inputs)
    with pytest.raises(ValueError, match="with the direction 'doc_to_doc', all columns must have one shape"):
        from_embeddings(**GTE)[0](*inputs)


@pytest.mark.parametrize("directions", [{}, GTE], ids=["plain", "GTE"])
def test_rows_as_wide_as_splades(directions):
    losses = from_embeddings(scale=1.0, similarity_fct=peer("sentence_transformers.util").dot_score, **directions)
    compare(*losses, *[(column - 3).relu() / 2 for column in columns(2, rows=4, width=30522)])


def test_half_precision_columns_ask_for_fast_products_and_round_their_gradients_once():
    ours, halves = from_embeddings(**GTE)[0], [x.bfloat16().requires_grad_() for x in columns(3)]
    assert {call.may_round for call in record(ours, halves, {}).calls} == {True}
    wide = [x.detach().float().requires_grad_() for x in halves]
    found, expected = (torch.autograd.grad(ours(*x), x) for x in (halves, wide))
    assert all(torch.equal(a, b.bfloat16()) for a, b in zip(found, expected, strict=True))


def test_autocast_by_accelerate_is_seen_through_the_trainers_wrappers():
    model = dense_model()
    loss = ranking_losses()[0].MultipleNegativesRankingLoss(torch.compile(torch.nn.DataParallel(model)), **GTE)

    def may_round():
        return {call.may_round for call in record(loss.compute_loss_from_embeddings, (columns(2), None), {}).calls}

    assert may_round() == {False}
    model._original_forward = model.forward  # the trainer's tests show that Accelerate leaves this mark
    assert may_round() == {True}


def test_gte_compiles_into_one_graph():
    ours, theirs = from_embeddings(hardness_mode="all_negatives", hardness_strength=2.0, **GTE)
    compare(torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs, *columns(3))


def test_gtes_memory_is_linear(monkeypatch):
    assert_linear_memory(from_embeddings("torch", **GTE)[0], 3, monkeypatch)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize(("mode", "directions"), [(None, BOTH_WAYS), ("in_batch_negatives", BOTH_WAYS), (None, GTE)])
def test_the_other_back_ends(backend, mode, directions):
    compare(*from_embeddings(backend, hardness_mode=mode, hardness_strength=9.0, **directions), *columns(3))


@pytest.mark.parametrize("name", [PLAIN, CACHED])
@pytest.mark.parametrize(("directions", "calls"), [(BOTH_WAYS, 2), (GTE, 3)])
def test_check_takes_the_loss_and_leaves_the_model_without_gradients(name, directions, calls):
    model = dense_model()
    loss = getattr(ranking_losses()[0], name)(model, hardness_mode="all_negatives", hardness_strength=2.0, **directions)
    report = wcl_fast.check(loss, features(), None)
    assert report.ok and len(report.calls) == calls and all(x.grad is None for x in model.parameters())


def test_hardness_on_dot_products_whose_exponential_overflows():
    dot = peer("sentence_transformers.util").dot_score
    losses = from_embeddings(scale=1.0, similarity_fct=dot, hardness_mode="all_negatives", hardness_strength=9.0)
    compare(*losses, *(3 * column for column in columns(3)), tolerance=2e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("directions", [{}, GTE], ids=["plain", "GTE"])
def test_a_batch_of_one_row(mode, directions):
    compare(*from_embeddings(scale=2.0, hardness_mode=mode, hardness_strength=5.0, **directions), *columns(3, rows=1))


@pytest.mark.parametrize("mode", [None, "all_negatives"])
@pytest.mark.parametrize("directions", [{}, GTE], ids=["plain", "GTE"])
def test_a_learnt_scale(mode, directions):
    def loss(module, scale, *embeddings):
        built = module.MultipleNegativesRankingLoss(
            None, scale, hardness_mode=mode, hardness_strength=5.0, **directions
        )
        return built.compute_loss_from_embeddings(list(embeddings), None)

    compare_with_a_learnt_number(*(partial(loss, module) for module in ranking_losses()), 7.0, *columns(3))


def step(module, name, matryoshka=False, **options):
    """The loss and the gradient under an upstream factor, and the loss in an evaluation."""
    model = dense_model()
    loss = getattr(module, name)(model, **options)
    if matryoshka:
        loss = ranking_losses()[1].MatryoshkaLoss(model, loss, [8, 4, 2], [1, 0.5, 2])
    value = loss(features(), None)
    (value / 3).backward()
    with torch.no_grad():
        return [value.detach(), flat_gradient(model), loss(features(), None)]


@pytest.mark.parametrize("matryoshka", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"hardness_mode": "hard_negatives", "hardness_strength": 5.0, **BOTH_WAYS}, GTE]
)
def test_cached_and_plain_steps_equal_the_plain_original(matryoshka, options):
    ours, theirs = ranking_losses()
    expected = step(theirs, PLAIN, matryoshka, **options)
    assert_near(step(ours, PLAIN, matryoshka, **options), expected)
    assert_near(step(ours, CACHED, matryoshka, mini_batch_size=4, **options), expected)


def test_the_progress_bar_counts_the_mini_batches(capsys):
    step(ranking_losses()[0], CACHED, mini_batch_size=4, show_progress_bar=True)
    assert "9/9" in capsys.readouterr().err


def test_a_learnt_scale_in_the_cached_loss_is_right_or_refused():
    ours, theirs = ranking_losses()
    scales = [torch.nn.Parameter(torch.tensor(7.0)) for _ in range(2)]
    step(ours, CACHED, scale=scales[0], mini_batch_size=4)
    step(theirs, PLAIN, scale=scales[1])
    assert_near([scales[0].grad], [scales[1].grad])
    with pytest.raises(ValueError, match="scale cannot be learnt in a cached loss under MatryoshkaLoss"):
        step(ours, CACHED, matryoshka=True, scale=scales[0])


@pytest.mark.parametrize("name", [PLAIN, CACHED])
def test_attributes_and_the_models_similarity_are_read_in_each_step(name):
    ours, theirs = ranking_losses()
    model = dense_model()
    losses = [cls(model, similarity_fct=model.similarity) for cls in (getattr(ours, name), getattr(theirs, PLAIN))]
    for model.similarity_fn_name, scale in (("cosine", 20.0), ("dot", 2.0)):
        losses[0].scale = losses[1].scale = scale
        assert_near(*([loss(features(), None)] for loss in losses))
    model.similarity_fn_name = "euclidean"
    with one_warning("similarity_fct=euclidean_sim"):
        assert_near(*([loss(features(), None)] for loss in losses))


@pytest.mark.parametrize("name", [PLAIN, CACHED])
@pytest.mark.parametrize("matryoshka", [False, True])
def test_another_similarity_runs_the_originals_code(name, matryoshka):
    with one_warning("similarity_fct=cdist"):
        assert_near(*(step(module, name, matryoshka, similarity_fct=torch.cdist) for module in ranking_losses()))


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("partition_mode", "per_direction", "directions=.* with partition_mode='per_direction'"),
        ("hardness_strength", -1.0, "hardness_mode='all_negatives' with hardness_strength=-1.0"),
        ("scale", torch.arange(1.0, 10.0, device=DEVICE)[:, None], "a scale that is not one"),
    ],
)
def test_a_setting_that_is_changed_later_runs_the_originals_code(attribute, value, cause):
    options = {"hardness_mode": "all_negatives", "hardness_strength": 2.0, **GTE}
    losses = [getattr(module, PLAIN)(dense_model(), **options) for module in ranking_losses()]
    for loss in losses:
        setattr(loss, attribute, value)
    with one_warning(cause):
        assert_near(*([loss(features(), None)] for loss in losses))


def test_more_positives_than_queries_run_the_originals_code():
    with one_warning("more positives than queries"):
        compare(*from_embeddings(), *columns(1, rows=4), *columns(1, seed=1))


def test_an_overridden_hook_of_the_cache_runs_the_originals_code():
    def with_hook(module):
        class Mine(getattr(module, CACHED)):
            def embed_minibatch(self, *arguments, **keywords):
                embeddings, state = super().embed_minibatch(*arguments, **keywords)
                return embeddings + 1, state

        return SimpleNamespace(Mine=Mine)

    with one_warning("an overridden embed_minibatch"):
        assert_near(*(step(with_hook(module), "Mine", mini_batch_size=4) for module in ranking_losses()))


@pytest.mark.parametrize(("name", "hook"), [(PLAIN, "compute_loss_from_embeddings"), (CACHED, "calculate_loss")])
def test_a_method_that_is_replaced_in_the_originals_class_runs(name, hook, monkeypatch):
    original = getattr(ranking_losses()[1], name)
    method = getattr(original, hook)
    monkeypatch.setattr(original, hook, lambda *arguments, **keywords: 2 * method(*arguments, **keywords))
    with one_warning(f"an overridden {hook}"):
        assert_near(*(step(module, name) for module in ranking_losses()))


@pytest.mark.parametrize(("version", "is_refused"), [("6.2.9", True), ("6.3.0.dev0", False), ("6.10.0", False)])
def test_the_version_is_checked(version, is_refused, monkeypatch):
    file = ranking_losses()[0].__file__
    monkeypatch.setattr(peer("sentence_transformers"), "__version__", version)
    if is_refused:
        with pytest.raises(ImportError, match=rf"needs sentence-transformers 6\.3 or newer \(found {version}\)"):
            runpy.run_path(file)
    else:
        assert PLAIN in runpy.run_path(file)


def test_bad_input_is_refused():
    cached = ranking_losses()[0].CachedMultipleNegativesRankingLoss
    with pytest.raises(ValueError, match="mini_batch_size must be a positive integer, got 0"):
        cached(dense_model(), mini_batch_size=0)
    ours, _ = from_embeddings(hardness_mode="all_negatives", hardness_strength=1.0)
    with pytest.raises(ValueError, match="at least 2 columns"):
        ours(*columns(1))
    with pytest.raises(ValueError, match="all columns must have one shape"):
        ours(*columns(2), *columns(1, rows=1))


def test_the_library_imports_no_peer_and_the_integration_says_what_to_install():
    script = """
import sys
sys.modules.update(dict.fromkeys(["sentence_transformers", "transformers", "lightly", "open_clip"]))
sys.modules["pytorch_metric_learning"] = None
import wcl_fast.integrations.lightly
for name in ("sentence_transformers", "pytorch_metric_learning"):
    try:
        __import__(f"wcl_fast.integrations.{name}")
    except ImportError as error:
        print(error)
"""
    output = python("-c", script)
    assert 'pip install "sentence-transformers[train]' in output and "pip install pytorch-metric-learning" in output


def test_the_benchmark_finds_our_loss_smaller(capsys):
    ranking_losses()
    importlib.import_module("bench.sentence_transformers").main(
        ["--batch", "2048", "--width", "8", "--mini-batch-size", "1024", "--rounds", "1"]
    )
    ours, original, _ = (line.split("|") for line in capsys.readouterr().out.splitlines()[-3:])
    assert float(ours[3]) == 1 and float(original[3]) > 2 and float(original[5]) > 0
