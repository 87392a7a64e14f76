"""Fine-tune a sentence-transformers model on pairs of texts. Only the import of the loss is ours.

The loss sees the whole batch, while the model holds the activations of one mini-batch.
It needs `pip install "sentence-transformers[train]"`, and downloads the model.
"""

import argparse

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.base.sampler import BatchSamplers

from wcl_fast.integrations.sentence_transformers import CachedMultipleNegativesRankingLoss

# An invented company's names for its systems, which no pretrained model can know.
SYSTEMS = {
    "send an invoice": "Kestrel",
    "book a meeting room": "Marlin",
    "reset my password": "Juniper",
    "order a laptop": "Basalt",
    "request a holiday": "Otter",
    "deploy a service": "Saffron",
    "claim travel costs": "Comet",
    "report an outage": "Willow",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the hub, or a folder")
parser.add_argument("--data", help="a CSV file with a header, and columns of queries, positives and any hard negatives")
parser.add_argument("--out", default="runs/text-embeddings", help="the folder for the trained model")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=1024)
parser.add_argument("--mini-batch-size", type=int, default=32)
args = parser.parse_args()

if args.data:
    data = Dataset.from_csv(args.data)
else:
    data = Dataset.from_list(
        [{"query": f"How do I {task}?", "answer": f"Use {name} for that."} for task, name in SYSTEMS.items()]
    )

model = SentenceTransformer(args.model)
settings = SentenceTransformerTrainingArguments(
    output_dir=args.out,
    num_train_epochs=args.epochs,
    per_device_train_batch_size=args.batch_size,
    batch_sampler=BatchSamplers.NO_DUPLICATES,  # a repeated text would be its own negative
    learning_rate=1e-4,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=args.mini_batch_size)
trainer = SentenceTransformerTrainer(model, settings, train_dataset=data, loss=loss)
trainer.train()
model.save(args.out)

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"saved in {args.out}; the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
