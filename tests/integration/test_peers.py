"""Values and gradients equal those of the packages that users come from."""

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from tests.integration.peers import ONE_WORKER, compare, peer
from tests.support import DEVICE, make
from wcl_fast.selfcheck.cases import CASES

pytestmark = [ONE_WORKER, pytest.mark.parametrize("backend", ["reference", "torch", "triton"])]


def views(name="nt-xent", **options):
    return make(CASES[name], 13, 10, **options).values()


@pytest.mark.parametrize("t", [0.5, 0.07])
def test_lightly(backend, t):
    compare(wcl_fast.NTXentLoss(t, backend=backend), peer("lightly.loss").NTXentLoss(temperature=t), *views())


def test_pytorch_metric_learning_on_two_views(backend):
    losses, labels = peer("pytorch_metric_learning.losses"), torch.arange(26, device=DEVICE) % 13
    cosine = peer("pytorch_metric_learning.distances").CosineSimilarity()
    mean = peer("pytorch_metric_learning.reducers").MeanReducer()
    for ours, theirs in (
        (wcl_fast.NTXentLoss(0.2, backend=backend), losses.NTXentLoss(0.2)),
        (
            wcl_fast.MarginTripletLoss(0.4, backend=backend),
            losses.TripletMarginLoss(0.4, distance=cosine, reducer=mean),
        ),
    ):
        compare(ours, lambda z1, z2, theirs=theirs: theirs(torch.cat([z1, z2]), labels), *views())


@pytest.mark.parametrize("labels", [[0, 1, 2] * 4 + [0], [0, 0, 0, 1, 1, *range(2, 10)], range(13), [7] * 13])
def test_pytorch_metric_learning_supcon(backend, labels):
    labels, theirs = torch.tensor(labels, device=DEVICE), peer("pytorch_metric_learning.losses").SupConLoss(0.1)
    compare(lambda x: wcl_fast.SupConLoss(backend=backend)(x, labels), lambda x: theirs(x, labels), next(iter(views())))


def test_info_nce_pytorch(backend):
    theirs, ours = peer("info_nce").InfoNCE(0.07), wcl_fast.InfoNCELoss(backend=backend)
    compare(ours, theirs, *views())

    def with_in_batch_negatives(query, key, negatives):  # that package drops them when it is given others
        others = [torch.cat([key[:i], key[i + 1 :], negatives]) for i in range(len(key))]
        return peer("info_nce").info_nce(query, key, torch.stack(others), 0.07, negative_mode="paired")

    compare(ours, with_in_batch_negatives, *views("info-nce-queue"))


@pytest.mark.parametrize(("mode", "shape"), [("unpaired", (7, 10)), ("paired", (13, 3, 10))])
def test_info_nce_pytorch_with_negatives(backend, mode, shape):
    ours = wcl_fast.InfoNCELoss(0.1, in_batch=False, backend=backend)
    negatives = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    compare(ours, peer("info_nce").InfoNCE(negative_mode=mode), *views(), negatives)


@pytest.mark.parametrize(("name", "bias"), [("ClipLoss", []), ("SigLipLoss", [-1.0])])
def test_open_clip_on_features_of_any_length(backend, name, bias):
    ours = getattr(wcl_fast, name)(normalize=False, backend=backend)
    compare(ours, getattr(peer("open_clip.loss"), name)(), *views(), 0.5, *bias)


def test_ids_replace_an_open_clip_subclass_that_shares_the_target(backend):
    ids = torch.tensor([0, 0, 1, 2, 2, 2, *range(3, 10)], device=DEVICE)

    class SharedCaptions(peer("open_clip.loss").ClipLoss):
        def get_ground_truth(self, device, num_logits):
            return F.normalize((ids[:, None] == ids).double(), p=1)

    ours = wcl_fast.ClipLoss(normalize=False, same_id="positive", backend=backend)
    compare(lambda *inputs: ours(*inputs, ids=ids), SharedCaptions(), *views(), 0.5)
