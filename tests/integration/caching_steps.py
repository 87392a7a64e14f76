"""What the scenarios of gradient caching on two ranks share."""

from functools import partial

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import wcl_fast
from tests.integration.caching_models import (
    assert_same_gradients,
    cached_nt_xent,
    make_views,
    plain_nt_xent,
    with_twin,
)

STEPS = 3  # DDP rebuilds its buckets in the second, and reports an unfinished reduction a step late
DDP_OPTIONS = {
    "plain": {},
    "find_unused_parameters": {"find_unused_parameters": True},
    "static_graph": {"static_graph": True},
}
gathered_loss = partial(cached_nt_xent, gather_distributed=True)
gathered_clip_loss = partial(wcl_fast.clip_loss, gather_distributed=True)


def own(views, split=9):
    """By default the ranks have three micro-batches and one. At 11, the second has no rows."""
    return [view.tensor_split([split])[dist.get_rank()] for view in views]


def assert_steps_match(model, cached_step, plain_step, **options):
    """Gradients accumulate over the steps, so a reduction that is missed or repeated shows."""
    views, (model, plain) = make_views(), with_twin(model)
    parallel = DistributedDataParallel(model, **options)
    for _ in range(STEPS):
        cached_step(parallel, views)
        plain_step(plain, views)
        assert_same_gradients(model, plain)


def whole_batch(model, views):
    plain_nt_xent(model, views).backward()


class LossInForward(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, views):
        return gathered_loss(self.net, own(views))
