"""Our classes beside the peers' on two Gloo ranks: `python -m tests.integration.peers_ranks FOLDER`."""

import itertools
import os
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import wcl_fast
from tests.integration import peers_trainer
from tests.integration.peers import MoCo, columns, gist_on_embeddings, peer, ranking_losses, train_moco
from tests.support import assert_near
from tests.support.two_ranks import run_ranks
from wcl_fast.integrations import lightly

BOTH_WAYS = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}
GTE = {"directions": ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")}


def own_rows(columns, first_rank_rows):
    rows = slice(first_rank_rows) if dist.get_rank() == 0 else slice(first_rank_rows, None)
    return [column[rows] for column in columns]


def value_and_gradients(loss, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    value = loss(*leaves)
    value.backward()
    return [value.detach(), *(leaf.grad for leaf in leaves)]


def moco(gather, broadcast_buffers):
    """Each rank starts with a bank of its own, which DDP's broadcast replaces by rank 0's."""
    rank, records = dist.get_rank(), []
    for criterion in (wcl_fast.NTXentLoss, peer("lightly.loss").NTXentLoss):
        model = MoCo(partial(criterion, 0.2, (14, 8), gather), seed=rank)
        wrapped = DistributedDataParallel(model, broadcast_buffers=broadcast_buffers)
        records.append(train_moco(wrapped, [3, 4, 3, 3, 3, 8, 2], seed=10 + rank))
    assert_near(*records)


def lightlys_code_on_our_bank():
    """A changed `cross_entropy` runs it, and the bank still fills from both ranks."""
    records = []
    for module in (lightly, peer("lightly.loss")):
        model = MoCo(partial(module.NTXentLoss, 0.2, (14, 8), True))
        model.criterion.cross_entropy.label_smoothing = 0.1
        records.append(train_moco(DistributedDataParallel(model), [3, 4, 3], seed=10 + dist.get_rank()))
    assert_near(*records)


def moco_without_a_width():
    model = DistributedDataParallel(MoCo(partial(wcl_fast.NTXentLoss, 0.2, 14, True, even_batches=True)))
    *_, bank, pointer = train_moco(model, [3, 4, 3], seed=10 + dist.get_rank())
    first_ranks = bank.clone()
    dist.broadcast(first_ranks, 0)
    assert bank.shape == (14, 8) and pointer == 6 and torch.equal(bank, first_ranks)


def moco_with_uneven_ranks_and_padding():
    """lightly cannot gather these, so it gets the whole batch."""
    ours = MoCo(partial(wcl_fast.NTXentLoss, 0.2, (14, 8), True)).criterion
    theirs = MoCo(partial(peer("lightly.loss").NTXentLoss, 0.2, (14, 8))).criterion
    mask = torch.arange(7) != 1
    for first_rank_rows in (5, 2, 7, 3):
        z1, z2 = torch.randn(2, 7, 8)
        *views, own_mask = own_rows((z1, z2, mask), first_rank_rows)
        _, *found = value_and_gradients(partial(ours, mask=own_mask), views)
        _, *whole = value_and_gradients(lambda a, b: theirs(a[mask], b[mask]), (z1, z2))
        assert_near([x / 2 for x in found], own_rows(whole, first_rank_rows))
        assert_near([ours.memory_bank.bank], [theirs.memory_bank.bank])


def moco_with_bad_input_on_one_rank():
    """Both ranks raise, neither bank changes, and the next step finds the ranks in step."""
    z1, z2 = torch.randn(2, 4, 8, requires_grad=True)
    bad_calls = {
        "on rank 1: z1 must have the memory bank's width": ((z1[:, :6], z2[:, :6]), {}),
        "on rank 1: z1 and z2 must have the same number of rows": ((z1, z2[:3]), {}),
        "on rank 1: z1 must be a torch.Tensor": ((None, z2), {}),
        "on rank 1: mask must have dtype torch.bool": ((z1, z2), {"mask": torch.ones(4)}),
        "on rank 1: ids cannot be used with a memory bank": ((z1, z2), {"ids": torch.arange(4)}),
        "on rank 1: labels cannot be used with a memory bank": ((z1, z2), {"labels": torch.arange(4)}),
        "z1 must require a gradient on every rank or on none": ((z1.detach(), z2), {}),
    }
    criterion = wcl_fast.NTXentLoss(0.2, (14, 8), True)
    for message, bad_call in bad_calls.items():
        views, keywords = bad_call if dist.get_rank() else ((z1, z2), {})
        with pytest.raises((TypeError, ValueError), match=message):
            criterion(*views, **keywords)
    criterion(z1, z2)
    assert criterion.memory_bank.bank_ptr == 8

    criterion, width = wcl_fast.NTXentLoss(0.2, 14, True), 8 - dist.get_rank()
    with pytest.raises(ValueError, match="z1 must have the same width on every rank"):
        criterion(z1[:, :width], z2[:, :width])
    assert criterion.memory_bank.size == (14,)


def moco_with_an_overflow_on_one_rank():
    criterion, (z1, z2) = wcl_fast.NTXentLoss(0.2, (14, 8), True), torch.randn(2, 7, 8)
    z2[2, 0] = torch.inf
    criterion(*own_rows((z1.requires_grad_(), z2), 4))
    assert criterion.memory_bank.bank_ptr == 6
    assert_near([criterion.memory_bank.bank[:6]], [F.normalize(z2[torch.arange(7) != 2])])


def simclr():
    views = own_rows(torch.randn(2, 8, 6), 4)
    losses = wcl_fast.NTXentLoss(0.2, 0, True), peer("lightly.loss").NTXentLoss(0.2, 0, True)
    assert_near(*(value_and_gradients(loss, views) for loss in losses))


def decoupled():
    views, theirs = torch.randn(2, 8, 6), peer("lightly.loss")
    for name in ("DCLLoss", "DCLWLoss"):
        losses = [getattr(module, name)(0.2, gather_distributed=True) for module in (lightly, theirs)]
        assert_near(*(value_and_gradients(loss, own_rows(views, 4)) for loss in losses))
    ours, (_, *whole) = lightly.DCLLoss(gather_distributed=True), value_and_gradients(theirs.DCLLoss(), views)
    for first_rank_rows in (5, 8):
        _, *uneven = value_and_gradients(ours, own_rows(views, first_rank_rows))
        assert_near([x / 2 for x in uneven], own_rows(whole, first_rank_rows))
    with pytest.raises(ValueError, match="on rank 1: out0 and out1 must have the same number of rows"):
        ours(views[0], views[1, dist.get_rank() :])


def metric_learning():
    """Its wrapper gathers the rows, and with `efficient` it lists the pairs."""
    wrapper = peer("pytorch_metric_learning.utils.distributed").DistributedLossWrapper
    modules = peer("wcl_fast.integrations.pytorch_metric_learning"), peer("pytorch_metric_learning.losses")
    *batches, labels = own_rows([*torch.randn(3, 10, 6), torch.tensor([0, 1, 2, 0, 1, 0, 3, 2, 0, 4])], 5)
    for name, form in itertools.product(("NTXentLoss", "SupConLoss"), ("whole", "efficient", "memory")):
        results = []
        for module in modules:
            loss = getattr(module, name)()
            loss = wrapper(module.CrossBatchMemory(loss, 6, 24) if form == "memory" else loss, form == "efficient")
            results.append([x for z in batches for x in value_and_gradients(partial(loss, labels=labels), [z])])
        assert_near(*results)


def ranking_step(module, columns, **options):
    loss = module.MultipleNegativesRankingLoss(None, hardness_strength=5.0, **options)
    return value_and_gradients(lambda *x: loss.compute_loss_from_embeddings(list(x), None), columns)


def ranking_losses_gather():
    ours, theirs = ranking_losses()
    modes = [None, "in_batch_negatives", "hard_negatives", "all_negatives"]
    for mode, directions, count in itertools.product(modes, [{}, BOTH_WAYS, GTE], [2, 4]):
        columns, step = torch.randn(count, 8, 6), partial(ranking_step, hardness_mode=mode, **directions)
        assert_near(*(step(module, own_rows(columns, 4), gather_across_devices=True) for module in (ours, theirs)))
        # The original needs even ranks. DDP would halve our gradients.
        _, *uneven = step(ours, own_rows(columns, 5), gather_across_devices=True)
        assert_near([x / 2 for x in uneven], own_rows(step(theirs, columns)[1:], 5))


def gist_gathers():
    def step(module, embeddings, guides, **options):
        return value_and_gradients(gist_on_embeddings(module, guides, temperature=0.1, **options), embeddings)

    ours, theirs = ranking_losses()
    for name, count, margin in itertools.product(("GISTEmbedLoss", "CachedGISTEmbedLoss"), (2, 3), (0.0, 0.1)):
        embeddings, guides = columns(count, 8), [x.clone() for x in columns(count, 8, seed=1)]
        guides[1][6] = guides[1][0]  # a copy of a positive, on the other rank
        options = {"name": name, "margin": margin, "gather_across_devices": True}
        assert_near(*(step(m, own_rows(embeddings, 4), own_rows(guides, 4), **options) for m in (ours, theirs)))
        # The original needs even ranks. Only without the other anchors, which stay local, is this the whole batch's.
        options["contrast_anchors"] = False
        _, *uneven = step(ours, own_rows(embeddings, 5), own_rows(guides, 5), **options)
        _, *whole = step(theirs, embeddings, guides, **options | {"gather_across_devices": False})
        assert_near([x / 2 for x in uneven], own_rows(whole, 5))


def cached_in_the_trainer():
    def build(module, model):
        loss = module.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2, gather_across_devices=True)
        return ranking_losses()[1].MatryoshkaLoss(model, loss, [384, 64])

    place = {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    options = {"layers": 1, "ddp_backend": "gloo", "ddp_find_unused_parameters": True}
    (_, found), (_, expected) = (
        peers_trainer.train(partial(build, module), sys.argv[1], **options) for module in ranking_losses()
    )
    assert len(found) == 2  # one step has used up the data, so the ranks did share it
    assert_near(found, expected, 1e-4)


SCENARIOS = {
    "lightly, MoCo": partial(moco, gather=True, broadcast_buffers=True),
    "lightly, MoCo, no broadcast": partial(moco, gather=True, broadcast_buffers=False),
    "lightly, MoCo, a bank for each rank": partial(moco, gather=False, broadcast_buffers=False),
    "lightly, MoCo, its own code": lightlys_code_on_our_bank,
    "lightly, MoCo, no width": moco_without_a_width,
    "lightly, MoCo, uneven ranks": moco_with_uneven_ranks_and_padding,
    "MoCo, bad input on one rank": moco_with_bad_input_on_one_rank,
    "MoCo, an overflow on one rank": moco_with_an_overflow_on_one_rank,
    "lightly, SimCLR": simclr,
    "lightly, decoupled": decoupled,
    "pytorch-metric-learning": metric_learning,
    "sentence-transformers, gathering": ranking_losses_gather,
    "sentence-transformers, GIST": gist_gathers,
    "sentence-transformers, trainer": cached_in_the_trainer,  # last, since Accelerate's state is global
}


if __name__ == "__main__":
    for slow_import in ("lightly.loss", "pytorch_metric_learning.losses", "sentence_transformers"):
        peer(slow_import)
    run_ranks(SCENARIOS, sys.argv[1])
