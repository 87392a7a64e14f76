"""`ContrastiveTrainer` in one process. `clip_ranks` runs it on two."""

import pytest
import torch

from tests.integration.clip_models import MODELS, assert_took_one_step, own_outputs, pairs, tiny_model, trainer_of
from tests.integration.peers import ONE_WORKER, peer
from tests.support import assert_near
from wcl_fast._call import keywords

pytestmark = ONE_WORKER

CACHED_OR_NOT = pytest.mark.parametrize("micro_batch", [None, 3])


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """Its state is global, and keeps the mixed precision."""
    state = peer("accelerate.state")
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


@CACHED_OR_NOT
@pytest.mark.parametrize("name", MODELS)
def test_a_step_of_accumulated_batches_is_that_of_the_models_own_loss(name, micro_batch, tmp_path):
    model, data, rows = tiny_model(name), pairs(name, 12), []
    model.register_forward_hook(lambda _, __, outputs: rows.append(len(outputs.text_embeds)))
    settings = {"per_device_train_batch_size": 7, "gradient_accumulation_steps": 2}
    logged = trainer_of(model, data, tmp_path, micro_batch, **settings).train().training_loss
    assert logged == pytest.approx(assert_took_one_step(model, name, [data[:7], data[7:]]), 1e-5)
    assert max(rows) == (micro_batch or 7)


@CACHED_OR_NOT
def test_mixed_precision_reaches_the_loss(micro_batch, tmp_path, monkeypatch):
    model, data, answers, may_round = tiny_model("SiglipModel"), pairs("SiglipModel", 8), [], keywords.may_round
    monkeypatch.setattr(keywords, "may_round", lambda device: answers.append(may_round(device)) or answers[-1])
    trainer_of(model, data, tmp_path, micro_batch, bf16=True).train()
    assert answers and all(answers)
    assert_took_one_step(model, "SiglipModel", [data], 0.1)


@CACHED_OR_NOT
def test_it_evaluates_and_predicts_the_embeddings(micro_batch, tmp_path):
    model, data = tiny_model("CLIPModel"), pairs("CLIPModel", 11)
    metrics = {"compute_metrics": lambda found: {"rows": len(found.predictions[0]), "sum": found.label_ids.sum()}}
    trainer = trainer_of(model, data, tmp_path, micro_batch, metrics, label_names=["kind"])
    first, last, whole = (own_outputs(model, part) for part in (data[:8], data[8:], data))
    found = trainer.evaluate([pair | {"kind": row} for row, pair in enumerate(data)])
    assert found["eval_loss"] == pytest.approx((8 * first.loss + 3 * last.loss).item() / 11, 1e-5)
    assert found["eval_rows"] == 11 and found["eval_sum"] == 55
    trainer.compute_metrics = None
    assert_near(map(torch.tensor, trainer.predict(data).predictions), [whole.image_embeds, whole.text_embeds])


def test_a_compiled_subclass_is_served_whatever_its_batches_say_of_return_loss(tmp_path):
    model, data = tiny_model("CLIPModel"), pairs("CLIPModel", 8)
    model.__class__ = type("Mine", (type(model),), {})
    compiled = torch.compile(model, backend="eager")
    marked = [pair | {"return_loss": False} for pair in data]
    with torch.compiler.set_stance("force_eager"):  # the wrapper is what is tested, and tracing takes long
        trainer = trainer_of(compiled, marked, tmp_path, 3, remove_unused_columns=False)
        loss = trainer.evaluate()["eval_loss"]
        trainer.train()
    assert loss == pytest.approx(assert_took_one_step(model, "CLIPModel", [data]), 1e-5)


def test_another_model_or_forward_is_refused_by_name(tmp_path):
    model = tiny_model("CLIPModel")
    with pytest.raises(TypeError, match=r"one of CLIPModel, SiglipModel, .* got CLIPText"):
        trainer_of(model.text_model, [], tmp_path)
    model.__class__ = type("WithAnotherLoss", (type(model),), {"forward": lambda self, input_ids: None})
    with pytest.raises(TypeError, match="a subclass that keeps its forward, got WithAnotherLoss"):
        trainer_of(model, [], tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"micro_batch": 0}, "micro_batch must be None or a positive integer, got 0"),
        ({"keywords": {"compute_loss_func": max}}, "does not support compute_loss_func"),
        ({"label_smoothing_factor": 0.1}, "does not support label_smoothing_factor"),
    ],
)
def test_a_setting_that_it_cannot_follow_is_refused(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_of(tiny_model("CLIPModel"), [], tmp_path, **settings)
