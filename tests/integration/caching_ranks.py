"""The two ranks of `test_caching_distributed`. Each runs every scenario against the uncached step."""

import importlib.util
import os
import sys
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import wcl_fast
from tests.integration import caching_fsdp
from tests.integration.caching_models import (
    Apply,
    Checkpointed,
    ScaleOutside,
    TwoTowers,
    WeightInAList,
    assert_same_gradients,
    cached_nt_xent,
    encoder,
    make_views,
    plain_nt_xent,
    with_twin,
)
from tests.integration.caching_steps import (
    DDP_OPTIONS,
    STEPS,
    LossInForward,
    assert_steps_match,
    gathered_clip_loss,
    gathered_loss,
    own,
    whole_batch,
)
from tests.support.two_ranks import run_ranks
from wcl_fast import cached_backward, cached_loss


def reduces_once(split, wrap=lambda parallel: parallel):
    views, (model, plain), reductions = make_views(), with_twin(encoder()), []
    parallel = DistributedDataParallel(model)
    parallel.register_comm_hook(reductions, lambda seen, bucket: seen.append(1) or allreduce_hook(None, bucket))
    for step in range(STEPS):
        passes = [(wrap(parallel), view) for view in own(views, split)]
        cached_backward(partial(wcl_fast.nt_xent_loss, gather_distributed=True), passes, micro_batch=4)
        whole_batch(plain, views)
        assert len(reductions) == step + 1
        assert_same_gradients(model, plain)


def half_precision_sums(options):
    """Each rank adds 300 ones, which a sum in bfloat16 stops counting at 256."""
    parallel = DistributedDataParallel(nn.Linear(2, 2).bfloat16(), **options)
    for step in (1, 2):
        cached_backward(torch.sum, [(parallel, torch.ones(300, 2, dtype=torch.bfloat16))], micro_batch=1)
        assert (parallel.module.weight.grad == 300 * step).all()


def a_scale_that_only_the_loss_uses(options):
    def step(parallel, views):
        scale = parallel.module.log_scale.exp()  # made before the call, so autograd reaches it after the replay
        cached_loss(lambda a, b: gathered_clip_loss(a, b, scale), [(parallel, own(views))], micro_batch=4).backward()

    def plain_step(model, views):
        wcl_fast.clip_loss(*model(*views), model.log_scale.exp()).backward()

    assert_steps_match(ScaleOutside(), step, plain_step, **options)


def a_scale_that_takes_further_runs_on_one_rank():
    """Only the rank with several micro-batches compares its gradients, so that must not broadcast the buffers."""
    model = TwoTowers()
    model.register_buffer("unused", torch.ones(1))

    def step(parallel, views):
        cached_backward(gathered_clip_loss, [(parallel, own(views))], micro_batch=4)

    def plain_step(model, views):
        wcl_fast.clip_loss(*model(*views)).backward()

    assert_steps_match(model, step, plain_step, find_unused_parameters=True)


def only_the_scale_is_trained():
    def step(parallel, views):
        def objective(a, b):
            return gathered_clip_loss(a.detach(), b.detach(), parallel.module.log_scale.exp())

        cached_backward(objective, [(parallel, own(views))], micro_batch=4)

    def plain_step(model, views):
        wcl_fast.clip_loss(*(z.detach() for z in model(*views)), model.log_scale.exp()).backward()

    assert_steps_match(ScaleOutside(), step, plain_step, find_unused_parameters=True)


class Routes(nn.Module):
    def __init__(self, frozen, spare=False):
        super().__init__()
        self.routes = nn.ModuleDict({"query": encoder(), "document": encoder().requires_grad_(not frozen)})
        self.spare = nn.Linear(1, 1).double() if spare else None

    def forward(self, x, route):
        return self.routes[route](x)


def routes(options, **model_options):
    def step(parallel, views):
        passes = [(parallel, pair) for pair in zip(own(views), ("query", "document"), strict=True)]
        cached_backward(partial(wcl_fast.info_nce_loss, gather_distributed=True), passes, micro_batch=4)

    def plain_step(model, views):
        wcl_fast.info_nce_loss(model(views[0], "query"), model(views[1], "document")).backward()

    assert_steps_match(Routes(**model_options), step, plain_step, **options)


def an_unused_layer_gets_zeros():
    parallel = DistributedDataParallel(Routes(frozen=False))
    for _ in range(STEPS):
        cached_backward(torch.sum, [(parallel, (own(make_views())[0], "query"))], micro_batch=4)
    assert parallel.module.routes["query"][0].weight.grad.any()
    assert not parallel.module.routes["document"][0].weight.grad.any()


def accumulation(options):
    def step(parallel, views):
        with parallel.no_sync():
            first = gathered_loss(parallel, own(views))
        first.backward()
        if not parallel.static_graph:
            mine, both = parallel.module[0].weight.grad, [torch.empty(16, 6, dtype=torch.float64) for _ in range(2)]
            dist.all_gather(both, mine)
            assert not torch.allclose(*both)
        gathered_loss(parallel, own(views)).backward()

    assert_steps_match(encoder(), step, lambda model, views: (2 * plain_nt_xent(model, views)).backward(), **options)


def several_terms_and_backwards(options):
    def step(parallel, views):
        loss = gathered_loss(parallel, own(views)) + gathered_loss(parallel, own(views, 3))
        loss.backward(retain_graph=True)
        loss.backward()

    assert_steps_match(encoder(), step, lambda model, views: (4 * plain_nt_xent(model, views)).backward(), **options)


def beside_an_ordinary_forward_pass():
    def step(parallel, views):
        before = parallel(views[0]).square().mean()
        (before + gathered_loss(parallel, own(views)) + parallel(views[1]).mean()).backward()
        with torch.no_grad():
            gathered_loss(parallel, own(views))

    def plain_step(model, views):
        (model(views[0]).square().mean() + plain_nt_xent(model, views) + model(views[1]).mean()).backward()

    assert_steps_match(encoder(), step, plain_step)


def an_encoder(make):
    assert_steps_match(make(), lambda parallel, views: gathered_loss(parallel, own(views)).backward(), whole_batch)


def a_wrapped_teacher_gets_no_gradient():
    views, student, teacher = own(make_views()), DistributedDataParallel(encoder()), DistributedDataParallel(encoder())
    for _ in range(STEPS):
        passes = [(model, view) for model in (student, teacher) for view in views]
        cached_backward(partial(wcl_fast.wcl_loss, gather_distributed=True), passes, micro_batch=4)
    assert student.module[0].weight.grad.any()
    assert teacher.module[0].weight.grad is None


def buffers_that_differ_between_ranks():
    """DDP overwrites them with rank 0's in the first micro-batch, so the replay must do so too."""

    def step(parallel, views):
        parallel.module[1].running_mean += dist.get_rank()
        gathered_loss(parallel, own(views)).backward()

    assert_steps_match(encoder(nn.BatchNorm1d(16).eval()), step, whole_batch)


def a_rank_that_joins_early():
    views, (model, plain) = make_views(), with_twin(encoder())
    parallel = DistributedDataParallel(model)
    with Join([parallel]):
        for _ in range(STEPS - dist.get_rank()):
            model.zero_grad()
            cached_nt_xent(parallel, views).backward()
    (plain_nt_xent(plain, views) / (2 - dist.get_rank())).backward()  # rank 0 took its last step alone
    if dist.get_rank() == 0:
        assert_same_gradients(model, plain)


def called_inside_the_wrapper(options):
    def plain_step(model, views):
        whole_batch(model.net, views)

    def step(parallel, views):
        parallel(views).backward()

    assert_steps_match(LossInForward(Checkpointed(reentrant=True)), step, plain_step, **options)


def a_closure_inside_the_wrapper(call):
    """The encoder is not among the wrapper's modules, and they are not among its."""

    class Task(LossInForward):
        def forward(self, views):
            passes = [(Apply(lambda x: self.net(x)), view) for view in own(views)]
            loss = call(partial(wcl_fast.nt_xent_loss, gather_distributed=True), passes, micro_batch=4)
            return loss.requires_grad_()

    def plain_step(model, views):
        whole_batch(model.net, views)

    assert_steps_match(Task(encoder()), lambda parallel, views: parallel(views).backward(), plain_step)


def a_weight_in_a_list_inside_the_wrapper():
    parallel = DistributedDataParallel(LossInForward(WeightInAList()))
    with pytest.raises(RuntimeError, match=r"WeightInAList\.weight through a list.*DistributedDataParallel"):
        parallel(make_views()).backward()


class Synchronised(nn.SyncBatchNorm):
    """The real forward pass needs a GPU. This one talks to the other ranks as often."""

    def forward(self, x):
        if self.training:
            dist.all_reduce(torch.zeros(1))
            self.calls.append(len(x))
        return x * self.weight + self.bias


def a_collective_in_the_forward_pass():
    """Only one rank's second batch has as many rows as its unused output is wide, so that only it wants a trial."""
    net = nn.Sequential(encoder(), Apply(lambda z: dist.all_reduce(torch.zeros(1)) or (z.sum(1), z)))
    model = DistributedDataParallel(net)
    for rows in (11, 11 + dist.get_rank()):
        batch = make_views(rows)[0]
        loss = cached_backward(lambda sums, z: sums.sum(), [(model, batch)], micro_batch=4)
        torch.testing.assert_close(loss, net[0](batch).sum())


def synchronised_batch_norm():
    views, (model, plain) = make_views(), with_twin(encoder(Synchronised(16)))
    model[1].calls, plain[1].calls = [], []
    gathered_loss(model, own(views)).backward()
    assert model[1].calls == ([1, 1, 0] if dist.get_rank() else [3, 3, 3]) * 4


def lightning_movement(style, options, automatic, accumulate):
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    from tests.integration.caching_lightning import Task, movement

    # The process group is already up, so Lightning starts no process of its own.
    strategy = DDPStrategy(cluster_environment=LightningEnvironment(), **options)
    task = Task(style, automatic=automatic, spare_layer="find_unused_parameters" in options)
    rows = slice(9, None) if dist.get_rank() else slice(9)
    with mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank()), MASTER_ADDR="127.0.0.1"):
        moved = movement(task, rows, strategy=strategy, devices=2, accumulate_grad_batches=accumulate)
    return {name: step for name, step in moved.items() if name.startswith("towers")}


@cache
def uncached_lightning_movement(accumulate):
    return lightning_movement("uncached", {}, automatic=True, accumulate=accumulate)


def under_lightning(style, options, *, automatic=True, accumulate=1):
    found = lightning_movement(style, options, automatic, accumulate)
    torch.testing.assert_close(found, uncached_lightning_movement(accumulate))


def under_fabric():
    """Its wrapper holds the DDP wrapper."""
    from lightning.fabric import Fabric

    views, (model, plain) = [view.float() for view in make_views()], with_twin(encoder().float())
    with mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank()), MASTER_ADDR="127.0.0.1"):
        fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
        fabric.launch()
        wrapped = fabric.setup(model)
    for _ in range(STEPS):
        with fabric.no_backward_sync(wrapped):
            fabric.backward(gathered_loss(wrapped, own(views)))
        fabric.backward(gathered_loss(wrapped, own(views)))
        (2 * plain_nt_xent(plain, views)).backward()
        assert_same_gradients(model, plain)


def under_accelerate():
    from accelerate import Accelerator

    views, (model, plain), rank = make_views(), with_twin(encoder()), str(dist.get_rank())
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, ranks):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
        parallel = accelerator.prepare(model)
    assert isinstance(parallel, DistributedDataParallel)
    for _ in range(STEPS):
        for split in (9, 2, 11, 5):
            with accelerator.accumulate(parallel):
                accelerator.backward(gathered_loss(parallel, own(views, split)))
        whole_batch(plain, views)
        assert_same_gradients(model, plain)


SCENARIOS = {
    "DDP, uneven ranks": partial(reduces_once, 9),
    "DDP, a rank with no rows": partial(reduces_once, 11),
    "DDP, compiled": partial(reduces_once, 9, partial(torch.compile, backend="eager")),
    "DDP, inside another module": partial(reduces_once, 9, nn.Sequential),
    "DDP, a returned scale": a_scale_that_takes_further_runs_on_one_rank,
    "DDP, only the scale is trained": only_the_scale_is_trained,
    "DDP, an unused layer": partial(routes, DDP_OPTIONS["find_unused_parameters"], frozen=False, spare=True),
    "DDP, beside an ordinary forward pass": beside_an_ordinary_forward_pass,
    "DDP, reentrant checkpoint": partial(an_encoder, partial(Checkpointed, reentrant=True)),
    "DDP, a weight in a list": partial(an_encoder, WeightInAList),
    "DDP, bucket views": partial(accumulation, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}),
    "DDP, an unused layer that it does not look for": an_unused_layer_gets_zeros,
    "DDP, bfloat16": partial(half_precision_sums, {"gradient_as_bucket_view": True}),
    "DDP, a teacher": a_wrapped_teacher_gets_no_gradient,
    "DDP, buffers": buffers_that_differ_between_ranks,
    "DDP, join": a_rank_that_joins_early,
    "inside DDP, a weight in a list": a_weight_in_a_list_inside_the_wrapper,
    "inside DDP, a closure in cached_loss": partial(a_closure_inside_the_wrapper, cached_loss),
    "inside DDP, a closure in cached_backward": partial(a_closure_inside_the_wrapper, cached_backward),
    **caching_fsdp.SCENARIOS,
    "a collective in the forward pass": a_collective_in_the_forward_pass,
    "synchronised batch norm": synchronised_batch_norm,
}
WITH_TRAINERS = {
    "Lightning, accumulation": partial(under_lightning, "cached_loss", {}, accumulate=2),
    "Fabric": under_fabric,
}
for label, options in DDP_OPTIONS.items():
    SCENARIOS |= {
        f"DDP ({label}), a scale that only the loss uses": partial(a_scale_that_only_the_loss_uses, options),
        f"DDP ({label}), two routes": partial(routes, options, frozen=False),
        f"DDP ({label}), a frozen route last": partial(routes, options, frozen=True),
        f"DDP ({label}), no_sync": partial(accumulation, options),
        f"DDP ({label}), several terms and backwards": partial(several_terms_and_backwards, options),
        f"inside DDP ({label})": partial(called_inside_the_wrapper, options),
    }
    WITH_TRAINERS |= {
        f"Lightning ({label}), automatic": partial(under_lightning, "cached_loss", options),
        f"Lightning ({label}), manual_backward": partial(under_lightning, "cached_loss", options, automatic=False),
        f"Lightning ({label}), cached_backward": partial(under_lightning, "cached_backward", options, automatic=False),
    }
WITH_TRAINERS["Accelerate"] = under_accelerate  # last, since its state is global
SCENARIOS |= WITH_TRAINERS
TRAINERS = ("accelerate", "lightning")
HAS_TRAINERS = all(map(importlib.util.find_spec, TRAINERS))


if __name__ == "__main__":
    for slow_import in (*(TRAINERS if HAS_TRAINERS else ()), "torch._dynamo", "torch.distributed.fsdp"):
        importlib.import_module(slow_import)
    run_ranks({name: run for name, run in SCENARIOS.items() if HAS_TRAINERS or name not in WITH_TRAINERS}, sys.argv[1])
