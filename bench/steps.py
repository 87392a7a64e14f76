"""Whole training steps with the usual loss and with ours: `python -m bench.steps`.

A step is the encoders, the loss, the backward pass and Adam's update, on random data. The two take turns, so that the
ratio of their times holds on a machine whose speed drifts.
"""

import argparse
import os
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import wcl_fast
from bench.timing import measure
from bench.timing.measure import DEVICE, Record
from wcl_fast.selfcheck import baselines
from wcl_fast.selfcheck.report import markdown


class Training(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]


def _simclr(ours: bool, batch: int) -> Training:
    os.environ.setdefault("LIGHTLY_DID_VERSION_CHECK", "True")  # importing lightly otherwise contacts its maker
    import lightly.loss
    import torchvision

    from wcl_fast.integrations.lightly import NTXentLoss

    model, views = torchvision.models.resnet18(num_classes=128), torch.randn(2, batch, 3, 32, 32)
    criterion = (NTXentLoss if ours else lightly.loss.NTXentLoss)(temperature=0.5)
    return Training(model, lambda: criterion(*map(model, views)))


def _wcl(ours: bool, batch: int) -> Training:
    main, biased = (nn.Sequential(nn.Linear(768, 512), nn.ReLU(), nn.Linear(512, 128)) for _ in range(2))
    views, losses = torch.randn(2, batch, 768), wcl_fast if ours else baselines

    def loss() -> Tensor:
        (z1, z2), (b1, b2) = main(views), biased(views)
        return losses.wcl_loss(z1, z2, b1, b2) + losses.bias_amplifying_loss(b1, b2)

    return Training(nn.ModuleList([main, biased]), loss)


def _static_embeddings(ours: bool, batch: int) -> Training:
    import tokenizers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses, modules

    from wcl_fast.integrations.sentence_transformers import MultipleNegativesRankingLoss

    words, length = 30_000, 16
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(words)}, "0"))
    model = SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer, embedding_dim=256)], device=DEVICE)
    ranking = (MultipleNegativesRankingLoss if ours else losses.MultipleNegativesRankingLoss)(model)
    criterion = losses.MatryoshkaLoss(model, ranking, [256, 128, 64])
    columns, offsets = torch.randint(words, (2, batch * length)), torch.arange(batch) * length
    return Training(model, lambda: criterion([{"input_ids": ids, "offsets": offsets} for ids in columns], None))


def _recommender(ours: bool, batch: int) -> Training:
    users, items = nn.Embedding(batch, 128), nn.Embedding(100 * batch, 128)
    target = torch.randint(len(items.weight), (batch,))

    def loss() -> Tensor:
        if ours:
            return wcl_fast.cross_entropy_loss(users.weight, items.weight, target)
        return F.cross_entropy((F.normalize(users.weight) / 0.07) @ F.normalize(items.weight).T, target)

    return Training(nn.ModuleList([users, items]), loss)


class Workload(NamedTuple):
    title: str
    usual: str  # the loss that ours replaces
    build: Callable[[bool, int], Training]
    batch: int


WORKLOADS = (
    Workload("A softmax over 100,000 items", "`F.cross_entropy`", _recommender, 1000),
    Workload("Static text embeddings under Matryoshka", "sentence-transformers", _static_embeddings, 8192),
    Workload("WCL with two MLPs", "The dense formula", _wcl, 4096),
    Workload("SimCLR with a ResNet-18 at 32 px", "lightly", _simclr, 256),
)


def _step(workload: Workload, ours: bool) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, loss = workload.build(ours, workload.batch)
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> Tensor:
        (value := loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


def compare(workload: Workload, rounds: int = 5) -> Record:
    steps = {"usual": _step(workload, ours=False), "ours": _step(workload, ours=True)}
    torch.testing.assert_close(steps["ours"](), steps["usual"](), rtol=1e-3, atol=0)
    times = measure.time_in_turns(list(steps.values()), rounds)
    seconds = dict(zip(steps, map(statistics.median, times), strict=True))
    peak_mib = {name: measure.peak_bytes(step) / measure.MIB for name, step in steps.items()}
    return {
        "title": workload.title,
        "usual": workload.usual,
        "batch": workload.batch,
        "seconds": seconds,
        "peak_mib": peak_mib,
    }


def table(records: Sequence[Record]) -> str:
    def row(record: Record) -> list[object]:
        seconds, mib = record["seconds"], record["peak_mib"]
        figures = [f"{seconds['usual'] / seconds['ours']:.1f}×", f"{mib['usual']:.0f} → {mib['ours']:.0f}"]
        return [record["title"], record["batch"], record["usual"], *figures]

    return markdown(["A whole training step", "Batch", "In place of", "Speed-up", "Peak MiB"], map(row, records))


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m bench.steps", description=__doc__).parse_args()
    print(table([compare(workload) for workload in WORKLOADS]))
