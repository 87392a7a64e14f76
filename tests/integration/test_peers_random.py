"""Each drop-in agrees with its original over random options and batches, or both raise.

A draw is a function of a package's module and a `Draw`. It is made twice from one seed, once for each package.
"""

import random

import pytest
import torch
from torch import nn

from tests.integration.peers import ONE_WORKER, Table, dense_model, peer, ranking_losses
from tests.support import DEVICE
from wcl_fast.integrations import lightly

pytestmark = [
    ONE_WORKER,
    pytest.mark.filterwarnings("ignore:wcl_fast cannot fuse", "ignore:To copy construct from a tensor"),
]

SEEDS = range(100)


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.dtype = self.choice([torch.float32, torch.float64])
        self.rows, self.width = self.choice([1, 2, 3, 8, 21]), self.choice([3, 16, 48])
        self.temperature = self.choice([0.005, 0.02, 0.07, 0.5])
        self.sources = torch.arange(self.rows)
        if self.rarely(0.3):  # some samples are in the batch twice
            self.sources = torch.randint(self.rows, (self.rows,))
        self.leaves = []

    def rarely(self, share=0.1):
        return self.random() < share

    def columns(self, count, classes=None, decades=3):
        """Rows that lie around their class's centre, from far off to exactly on it, and have any length."""
        centres = torch.randn(self.rows, self.width)[torch.arange(self.rows) if classes is None else classes]
        noise = torch.tensor(self.choices(self.sample([0, 1e-3, 0.1, 0.5, 3.0], 2), k=self.rows))[:, None]
        near = nn.functional.normalize(centres + noise * torch.randn(count, self.rows, self.width), dim=2)
        lengths = 10 ** (decades * (2 * torch.rand(count, self.rows, 1) - 1))
        leaves = [x.to(DEVICE, self.dtype).requires_grad_() for x in near[:, self.sources]]
        self.leaves += leaves  # of unit length, so that no row's gradient drowns the others
        columns = [x * length.to(x) for x, length in zip(leaves, lengths[:, self.sources], strict=True)]
        if self.rarely(0.03):
            columns[-1] = columns[-1][:, 1:]
        return columns


def lightlys(module, draw):
    name, options = draw.choice(["NTXentLoss", "DCLLoss", "DCLWLoss"]), {}
    if name == "NTXentLoss" and draw.rarely(0.5):
        options["memory_bank_size"] = draw.choice([5, 32]), draw.width
    elif name == "DCLLoss":
        options["weight_fn"] = draw.choice([None, lambda a, b: a[:, 0].exp(), lambda a, b: 0.5, lambda a, b: b[:, :1]])
    elif name == "DCLWLoss":
        options["sigma"] = draw.choice([0.1, 0.5, 2.0])
    loss = getattr(module, name)(draw.temperature, **options).to(DEVICE, draw.dtype)
    if "memory_bank_size" in options:  # its first rows are of unit length only to float32's precision
        loss.memory_bank.bank = nn.functional.normalize(loss.memory_bank.bank)
    if name == "NTXentLoss" and draw.rarely(0.2):
        loss.cross_entropy = nn.CrossEntropyLoss(label_smoothing=0.1)
    return sum(loss(*draw.columns(2)) for _ in range(2))


def metric_learnings(module, draw):
    distances, reducers, miners = (peer(f"pytorch_metric_learning.{x}") for x in ("distances", "reducers", "miners"))
    dot = distances.DotProductSimilarity(normalize_embeddings=False)
    distance = draw.choice([None, None, None, dot, distances.LpDistance()])
    reducer = draw.choice([None, None, reducers.MeanReducer(), reducers.AvgNonZeroReducer()])
    loss = getattr(module, draw.choice(["NTXentLoss", "SupConLoss"]))(
        draw.temperature, distance=distance, reducer=reducer
    )
    miner = miners.BatchHardMiner() if draw.rarely() else None
    labels = draw.choice([torch.arange(draw.rows) // 2, torch.randint(draw.rows // 3 + 1, (draw.rows,))])
    x, y = draw.columns(2, labels, decades=0.2 if distance is dot else 3)
    labels = labels[draw.sources].to(DEVICE)
    form = draw.choice(["batch", "batch", "references", "memory"])
    if form == "batch":
        return loss(x, labels, miner and miner(x, labels))
    if form == "references":
        return loss(x, labels, None, y, draw.choice([None, labels, labels.clone()]))
    memory = module.CrossBatchMemory(loss, draw.width, draw.choice([8, 30]), miner)
    enqueue_mask = draw.choice([None, torch.arange(draw.rows) % 2 == 0])
    memory(y.detach(), labels, enqueue_mask=enqueue_mask)
    return memory(x, labels, enqueue_mask=enqueue_mask)


def rankings(module, draw):
    util = peer("sentence_transformers.util")
    similarity = draw.choice([util.cos_sim, util.cos_sim, util.dot_score, util.manhattan_sim])
    partition_mode = draw.choice(["joint", "joint", "per_direction"])
    further = ["query_to_query", "doc_to_query", "doc_to_doc"]
    if partition_mode == "per_direction" and not draw.rarely():
        further = ["doc_to_query"]
    options = {
        "scale": 1 / draw.temperature,
        "similarity_fct": similarity,
        "directions": ("query_to_doc", *draw.sample(further, draw.randint(0, len(further)))),
        "partition_mode": partition_mode,
        "hardness_mode": draw.choice([None, None, "in_batch_negatives", "hard_negatives", "all_negatives"]),
        "hardness_strength": draw.choice([0.5, 9.0]),
    }
    columns = draw.columns(draw.randint(2, 4), decades=3 if similarity is util.cos_sim else 0.2)
    if draw.rarely(0.5):
        return module.MultipleNegativesRankingLoss(None, **options).compute_loss_from_embeddings(columns, None)
    loss = module.CachedMultipleNegativesRankingLoss(dense_model(), mini_batch_size=8, **options)
    return loss.calculate_loss([list(column.split(8)) for column in columns])


def gists(module, draw):
    name = draw.choice(["GISTEmbedLoss", "CachedGISTEmbedLoss"])
    loss = getattr(module, name)(
        Table("model"),
        Table("guide"),
        temperature=draw.temperature,
        margin_strategy=draw.choice(["absolute", "relative"]),
        margin=draw.choice([0.0, 0.0, 0.1, -0.3]),
        contrast_anchors=draw.rarely(0.5),
        contrast_positives=draw.rarely(0.5),
    )
    if draw.rarely():
        loss.cross_entropy_loss = nn.CrossEntropyLoss(reduction="sum")
    columns = draw.columns(draw.randint(2, 3))
    guides = torch.randn(len(columns), draw.rows, 5)[:, draw.sources].to(columns[0])
    if name == "CachedGISTEmbedLoss":
        return loss.calculate_loss([[x] for x in columns], [[x] for x in guides])
    return loss([{"model": x, "guide": guide} for x, guide in zip(columns, guides, strict=True)], None)


def modules_of(function):
    if function is lightlys:
        return lightly, peer("lightly.loss")
    if function is metric_learnings:
        theirs = peer("pytorch_metric_learning.losses")
        return peer("wcl_fast.integrations.pytorch_metric_learning"), theirs
    return ranking_losses()


def outcome(function, module, seed):
    """The loss and its gradient, or the error."""
    draw = Draw(seed)
    try:
        loss = function(module, draw)
    except (ValueError, RuntimeError, AssertionError, IndexError) as error:
        return error
    gradients = torch.autograd.grad(loss, draw.leaves, materialize_grads=True)
    return loss.detach(), torch.cat(gradients)


def agree(found, expected, draw):
    """Up to the original's own rounding, which is that of its logits however small the result is."""
    logit_rounding = torch.finfo(draw.dtype).eps / draw.temperature
    return all(
        torch.equal(a, b) or (a - b).norm() <= 10 * logit_rounding * (b.norm() + unit)
        for a, b, unit in zip(found, expected, (1, 1 / draw.temperature), strict=True)
    )


@pytest.mark.parametrize("function", [lightlys, metric_learnings, rankings, gists])
def test_the_drop_in_agrees_with_its_original_or_both_raise(function):
    raised = 0
    for seed in SEEDS:
        found, expected = (outcome(function, module, seed) for module in modules_of(function))
        if isinstance(found, Exception) or isinstance(expected, Exception):
            assert isinstance(found, Exception) and isinstance(expected, Exception), (seed, found, expected)
            raised += 1
        else:
            assert agree(found, expected, Draw(seed)), (seed, found[0], expected[0])
    assert 0 < raised < len(SEEDS) / 4
