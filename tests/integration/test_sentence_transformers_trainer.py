"""In sentence-transformers' trainer on MiniLM, with dropout, our losses give the original's values and gradients."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch

from tests.integration.peers import ONE_WORKER, peer, ranking_losses
from tests.integration.peers_trainer import TRIPLETS, minilm, reset_accelerate, train
from tests.support import DEVICE, assert_near
from wcl_fast.integrations._sentence_maths import ranking

pytestmark = ONE_WORKER


@pytest.fixture(autouse=True)
def clean_accelerate():
    yield
    reset_accelerate()


def plain(module, model):
    return module.MultipleNegativesRankingLoss(model)


def cached(module, model):
    return module.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3)


def under_matryoshka(module, model):
    return ranking_losses()[1].MatryoshkaLoss(model, plain(module, model), [384, 64], [1, 0.5])


def cached_by_tokens_under_matryoshka(module, model):
    loss = module.CachedMultipleNegativesRankingLoss(model, mini_batch_num_tokens=30)
    return ranking_losses()[1].MatryoshkaLoss(model, loss, [384, 64], [1, 0.5])


def gte(module, model):
    directions = ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")
    return module.MultipleNegativesRankingLoss(model, directions=directions)


def gist_under_matryoshka(module, model):
    loss = module.GISTEmbedLoss(model, minilm(6).eval(), temperature=0.1, margin=-0.2)
    return ranking_losses()[1].MatryoshkaLoss(model, loss, [384, 64], [1, 0.5])


def cached_gist_that_retokenizes_under_matryoshka(module, model):
    guide = copy.deepcopy(minilm(1)).eval()
    guide.max_seq_length = 8
    loss = module.CachedGISTEmbedLoss(model, guide, temperature=0.1, mini_batch_size=3, margin=-0.2)
    assert loss.must_retokenize
    return ranking_losses()[1].MatryoshkaLoss(model, loss, [384, 64], [1, 0.5])


@pytest.mark.parametrize(
    ("build", "layers"),
    [
        (plain, 6),
        (cached, 6),
        (under_matryoshka, 1),
        (cached_by_tokens_under_matryoshka, 1),
        (gte, 1),
        (gist_under_matryoshka, 1),
        (cached_gist_that_retokenizes_under_matryoshka, 1),
    ],
)
def test_two_steps_of_two_batches_each(build, layers, tmp_path):
    (_, found), (_, expected) = (train(partial(build, module), tmp_path, layers) for module in ranking_losses())
    assert len(found) == 3 and found[-1].min() > 0.1
    assert_near(found, expected, 1e-4)


@pytest.mark.parametrize(
    ("build", "bf16", "chosen", "expected"),
    [(plain, False, "auto", "auto"), (plain, True, "auto", "fast"), (cached, True, "exact", "exact")],
)
def test_bf16_makes_an_automatic_precision_fast(build, bf16, chosen, expected, tmp_path, monkeypatch):
    def with_precision(model):
        loss = build(ranking_losses()[0], model)
        loss.precision = chosen
        return loss

    monkeypatch.setattr(ranking, "info_nce_loss", spy := mock.Mock(wraps=ranking.info_nce_loss))
    train(with_precision, tmp_path, layers=1, max_steps=1, bf16=bf16)
    assert {call.kwargs["precision"] for call in spy.call_args_list} == {expected}


def test_the_trained_model_saves_and_loads_with_its_card(tmp_path):
    model, _ = train(partial(cached, ranking_losses()[0]), tmp_path, layers=1, max_steps=1)
    model.save(str(tmp_path / "model"))
    loaded = peer("sentence_transformers").SentenceTransformer(str(tmp_path / "model"), device=DEVICE)
    found, expected, untrained = (
        m.encode(TRIPLETS["anchor"], convert_to_tensor=True) for m in (loaded, model, minilm(1))
    )
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found, untrained, atol=1e-4)
    card = (tmp_path / "model" / "README.md").read_text()
    assert "wcl_fast.integrations.sentence_transformers.CachedMultipleNegativesRankingLoss" in card
    assert "loss:CachedMultipleNegativesRankingLoss" in card and '"mini_batch_size": 3' in card
