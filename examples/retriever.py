"""A retriever that finds a function of Python's standard library from the first line of its docstring.

Each step scores 256 descriptions against all of the several thousand names. It needs no download.
"""

import ast
import re
import sysconfig
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn

from wcl_fast import cross_entropy_loss, positive_rank

BUCKETS = 2**14

descriptions = {}
for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef) and node.name[0] != "_" and (docstring := ast.get_docstring(node)):
            descriptions[f"{path.stem}.{node.name}"] = docstring.splitlines()[0]


def trigrams(texts: list[str]) -> Tensor:
    """For each text, the buckets of its first 48 groups of three letters, padded with zeros."""
    spaced = [" " + re.sub("[^a-z]+", " ", text.lower())[:48] + " " for text in texts]
    rows = [[1 + zlib.crc32(text[n : n + 3].encode()) % BUCKETS for n in range(len(text) - 2)] for text in spaced]
    return torch.tensor([row + [0] * (48 - len(row)) for row in rows])


torch.manual_seed(0)
queries, names = trigrams(list(descriptions.values())), trigrams(list(descriptions))
held_out, training = torch.randperm(len(queries)).tensor_split([400])
encoder = nn.EmbeddingBag(1 + BUCKETS, 64, padding_idx=0)
optimizer = torch.optim.Adam(encoder.parameters(), 0.05)

for step in range(61):
    if step % 20 == 0:
        rank = positive_rank(encoder(queries[held_out]), encoder(names), positive=held_out)
        print(
            f"step {step}: recall at 10 of held-out queries, among {len(names)} names: {(rank < 10).float().mean():.3f}"
        )
    target = training[torch.randperm(len(training))[:256]]
    loss = cross_entropy_loss(encoder(queries[target]), encoder(names), target, temperature=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
