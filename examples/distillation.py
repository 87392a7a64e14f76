"""Distil a sentence encoder into a table of word vectors, on the sentences of Python's language reference.

It needs `pip install sentence-transformers`, and downloads the teacher.
"""

import argparse
import pydoc_data.topics
import re

import torch
from sentence_transformers import SentenceTransformer
from torch import nn

from wcl_fast import distillation_loss, positive_rank

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--teacher", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the hub, or a folder"
)
parser.add_argument("--sentences", type=int, default=1500)
args = parser.parse_args()

text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
sentences = list(dict.fromkeys(re.findall(r"[A-Z][a-z ,-]{30,150}\.", text)))[: args.sentences]
model = SentenceTransformer(args.teacher, device="cpu")
teacher = torch.tensor(model.encode(sentences, normalize_embeddings=True))
tokens = torch.tensor(model.tokenizer(sentences, padding=True, add_special_tokens=False)["input_ids"])
vocabulary, tokens = tokens.unique(return_inverse=True)

torch.manual_seed(0)
held_out, corpus = torch.randperm(len(sentences)).tensor_split([len(sentences) // 5])
teachers_nearest = (teacher[held_out] @ teacher[corpus].T).argmax(1)
student = nn.EmbeddingBag(len(vocabulary), 64, padding_idx=int((vocabulary == model.tokenizer.pad_token_id).nonzero()))
optimizer = torch.optim.Adam(student.parameters(), 0.1)

for step in range(91):
    if step % 30 == 0:
        rank = positive_rank(student(tokens[held_out]), student(tokens[corpus]), positive=teachers_nearest)
        print(f"step {step}: the teacher's nearest sentence is in the student's top 5: {(rank < 5).float().mean():.3f}")
    anchors, candidates = corpus[torch.randperm(len(corpus))].tensor_split([len(corpus) // 4])
    teachers = teacher[anchors], teacher[candidates]
    loss = distillation_loss(student(tokens[anchors]), student(tokens[candidates]), teachers, temperature=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
