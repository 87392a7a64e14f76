"""Gradient caching under Lightning and Accelerate, and with a transformers encoder, against the uncached step."""

import pytest
import torch

import wcl_fast
from tests.integration.caching_models import (
    assert_same_gradients,
    cached_nt_xent,
    encoder,
    make_views,
    plain_nt_xent,
    with_twin,
)

pytestmark = pytest.mark.xdist_group("caching trainers")  # so that one worker pays for the imports


@pytest.fixture
def lightning():
    pytest.importorskip("lightning")
    from tests.integration import caching_lightning

    return caching_lightning


@pytest.fixture
def transformers():
    pytest.importorskip("transformers")
    from tests.integration import caching_transformers

    return caching_transformers


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-6), ({"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}, 1e-6), ({"precision": "bf16-mixed"}, 2e-3)],
    ids=["plain", "accumulation and clipping", "bf16"],
)
def test_lightnings_automatic_optimisation(lightning, options, tolerance):
    found, expected = (lightning.movement(lightning.Task(style), **options) for style in ("cached_loss", "uncached"))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def test_cached_backward_is_refused_where_lightning_would_clear_its_gradients(lightning):
    with pytest.raises(RuntimeError, match=r"Lightning's automatic optimisation.*Return cached_loss"):
        lightning.movement(lightning.Task("cached_backward"))

    class KeepsGradients(lightning.Task):
        def on_train_batch_start(self, batch, index):
            self.zero_grad()

        def optimizer_zero_grad(self, *_):
            pass

        def backward(self, loss):
            pass

    expected = lightning.movement(lightning.Task("uncached"))
    torch.testing.assert_close(lightning.movement(KeepsGradients("cached_backward")), expected)
    torch.testing.assert_close(lightning.movement(lightning.Task("cached_backward", automatic=False)), expected)


@pytest.fixture
def accumulate():
    """Trains for two steps of four batches each, with `backward(accelerator, model, views)`."""
    pytest.importorskip("accelerate")
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    def train(backward):
        batches = zip(*(view.split(11) for view in make_views(88)), strict=True)
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4), encoder()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.5))
        for views in batches:
            with accelerator.accumulate(model):
                backward(accelerator, model, views)
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    yield train
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def through_accelerate(loss_of):
    return lambda accelerator, model, views: accelerator.backward(loss_of(model, views))


def past_accelerate(objective):
    return lambda _, model, views: wcl_fast.cached_backward(objective, [(model, x) for x in views], micro_batch=4)


def test_accelerate_with_accumulation(accumulate):
    expected = accumulate(through_accelerate(plain_nt_xent))
    torch.testing.assert_close(accumulate(through_accelerate(cached_nt_xent)), expected)
    assert not torch.allclose(accumulate(lambda *_: None)["0.weight"], expected["0.weight"])


def test_cached_backward_is_refused_under_accumulation(accumulate):
    """A division in the loss function may be the mean of four terms."""
    for objective in (wcl_fast.nt_xent_loss, lambda *z: wcl_fast.nt_xent_loss(*z) / 4):
        with pytest.raises(RuntimeError, match=r"4 times too long.*accelerator\.backward\(cached_loss"):
            accumulate(past_accelerate(objective))


def test_a_transformers_encoder_fed_by_its_tokenizer(transformers):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    cached, plain = with_twin(AutoModel.from_pretrained(name, num_hidden_layers=2).train())  # with dropout
    questions = ["Who wrote it?", "Why is the sky blue?", "Where is Peru?", "What do bees eat?", "How far?", "When?"]
    answers = ["A poet did.", "Air scatters light.", "In South America.", "Nectar and pollen.", "Ten miles.", "Noon."]
    batches = [tokenizer(texts, padding=True, return_tensors="pt") for texts in (questions, answers)]

    def loss_of_tokens(*tokens):
        means = [(x * batch.attention_mask[..., None]).sum(1) for x, batch in zip(tokens, batches, strict=True)]
        return wcl_fast.info_nce_loss(*means, temperature=0.5)

    def objective(question, answer):
        return loss_of_tokens(question.last_hidden_state, answer["last_hidden_state"])

    def in_halves(batch):
        halves = [{key: value[rows] for key, value in batch.items()} for rows in (slice(3), slice(3, 6))]
        return torch.cat([plain(**half).last_hidden_state for half in halves])

    torch.manual_seed(0)
    loss = wcl_fast.cached_loss(objective, [(cached, batch) for batch in batches], micro_batch=3)
    loss.backward()
    torch.manual_seed(0)
    expected = loss_of_tokens(*map(in_halves, batches))
    expected.backward()
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(cached, plain)  # the unused pooler's stay None


@pytest.mark.parametrize(
    ("task", "dtype"), [("ViT", torch.float16), ("BERT", torch.bfloat16), ("CLIP", torch.bfloat16)]
)
def test_no_false_alarm_under_autocast(transformers, task, dtype):
    transformers.train(task, dtype, steps=4)


@pytest.mark.parametrize("rows", [10, 12], ids=["uneven", "even"])
def test_transformers_clip_trains_on_its_embeddings_but_not_on_its_logits(transformers, rows):
    torch.manual_seed(0)
    cached, plain = with_twin(transformers.ClipWithScale().clip.double())
    batch = {"input_ids": torch.randint(3, 50, (rows, 5)), "pixel_values": torch.randn(rows, 3, 8, 8).double()}

    def objective(out):
        return wcl_fast.clip_loss(out.image_embeds, out.text_embeds, cached.logit_scale.exp())

    wcl_fast.cached_backward(objective, [(cached, batch)], micro_batch=4)
    plain(**batch, return_loss=True).loss.backward()
    assert_same_gradients(cached, plain)
    with pytest.raises(RuntimeError, match=r"logits_per_image.* mixes or counts the rows of one micro-batch"):
        wcl_fast.cached_loss(lambda out: out.logits_per_image.diagonal().mean(), [(cached, batch)], micro_batch=4)


def test_a_transformers_decoder_may_return_its_cache(transformers):
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    (cached, plain), tokens = with_twin(LlamaModel(LlamaConfig(**transformers.TEXT))), torch.randint(50, (10, 5))

    def objective(out):
        assert out.past_key_values is not None
        return wcl_fast.nt_xent_loss(*out.last_hidden_state[:, -1].chunk(2), temperature=1.0)

    wcl_fast.cached_backward(objective, [(cached, tokens)], micro_batch=4)
    objective(plain(tokens)).backward()
    assert_same_gradients(cached, plain)
