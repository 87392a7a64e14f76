"""Steps of sentence-transformers' trainer on MiniLM, with a loss of theirs or of ours."""

import copy
import functools

import torch

from tests.integration.peers import MINILM, flat_gradient, peer
from tests.support import DEVICE

TOPICS = ["bees", "the old harbour", "tea", "a total eclipse of the sun", "chess", "glaciers", "rye bread", "tides"]
ASPECTS = ["history", "cost"]
TRIPLETS = {
    "anchor": [f"What is the {aspect} of {topic}?" for aspect in ASPECTS for topic in TOPICS],
    "positive": [f"A page about {topic}" for _ in ASPECTS for topic in TOPICS],
    "negative": [f"The {aspect} of {topic} is unknown" for aspect in ASPECTS[::-1] for topic in TOPICS],
}


@functools.cache
def minilm(layers):
    package = peer("sentence_transformers")
    card = package.SentenceTransformerModelCardData(local_files_only=True, generate_widget_examples=False)
    config = {"num_hidden_layers": layers}
    model = package.SentenceTransformer(MINILM, device=DEVICE, model_card_data=card, config_kwargs=config)
    model[0].auto_model.get_input_embeddings().requires_grad_(False)  # its gradient would take most of the time
    return model


def train(build_loss, folder, layers, **arguments):
    """Train a copy of its first layers, accumulating over two batches. Returns it, the gradients and the losses."""
    package, model, gradients = peer("sentence_transformers"), copy.deepcopy(minilm(layers)), []

    class KeepGradients(peer("transformers").TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append(flat_gradient(model))

    settings = package.SentenceTransformerTrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",  # Adam would blow up the rounding of gradients that are 0 in theory
        learning_rate=1e-3,
        max_grad_norm=0,  # clipping would hide a wrong factor
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=DEVICE == "cpu",
        **arguments,
    )
    data = peer("datasets").Dataset.from_dict(TRIPLETS)
    trainer = package.SentenceTransformerTrainer(
        model, settings, train_dataset=data, loss=build_loss(model), callbacks=[KeepGradients()]
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return model, [*gradients, torch.tensor(losses)]


def reset_accelerate():
    """A trainer leaves its settings in Accelerate's global state."""
    state = peer("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
