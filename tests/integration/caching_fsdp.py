"""The scenarios of `caching_ranks` that shard the encoder."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import wcl_fast
from tests.integration.caching_models import (
    Checkpointed,
    Routed,
    TwoTowers,
    Unordered,
    encoder,
    gradients,
    hidden_noise,
    make_views,
    plain_nt_xent,
    relative_error,
    returning,
    with_twin,
)
from tests.integration.caching_steps import STEPS, LossInForward, gathered_clip_loss, gathered_loss, own, whole_batch
from wcl_fast import cached_loss
from wcl_fast.caching import MicroBatch


def shard(*modules, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in modules:
        fully_shard(module, mesh=mesh, **options)


def assert_same_sharded_gradients(model, plain):
    found = {name: gradient.full_tensor() for name, gradient in gradients(model).items()}
    torch.testing.assert_close(found, gradients(plain))


def fsdp(split, offload=False):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

    views, (model, plain) = make_views(), with_twin(TwoTowers(scale_shape=(1,)))
    policy = CPUOffloadPolicy(pin_memory=False) if offload else OffloadPolicy()
    shard(model.image[0], model.text, model, offload_policy=policy)
    for _ in range(STEPS):
        (cached_loss(gathered_clip_loss, [(model, own(views, split))], micro_batch=4) / 3).backward()
        (wcl_fast.clip_loss(*plain(*views)) / 3).backward()
        assert_same_sharded_gradients(model, plain)
    with torch.no_grad():
        cached_loss(gathered_clip_loss, [(model, own(views, split))], micro_batch=4)


def fsdp_with_unequal_splits_of_the_callers():
    model = encoder()
    shard(model)
    batch = [MicroBatch(make_views(2)[0], rows=2)] * (1 + dist.get_rank())
    with pytest.raises(ValueError, match="equally many MicroBatch entries, got from 1 to 2"):
        cached_loss(torch.sum, [(model, batch)], micro_batch=4)


def fsdp_beside_an_ordinary_forward_pass():
    views, (model, plain) = make_views(), with_twin(encoder())
    shard(model[0], model)
    (model(views[0]).mean() + gathered_loss(model, own(views))).backward()
    (plain(views[0]).mean() + plain_nt_xent(plain, views)).backward()
    assert_same_sharded_gradients(model, plain)
    with pytest.raises(RuntimeError, match=r"ordinary forward pass .* FSDP.*each term separately"):
        (gathered_loss(model, own(views)) + model(views[0]).mean()).backward()


def the_older_fsdp():
    views, (model, plain) = make_views(), with_twin(encoder())
    model = older_fsdp(nn.Sequential(older_fsdp(model[0]), *model[1:]))
    for _ in range(2):
        gathered_loss(model, own(views)).backward()
        whole_batch(plain, views)
        for each in (model, plain):
            torch.optim.SGD(each.parameters(), 0.5).step()
    with torch.no_grad():
        torch.testing.assert_close(model(views[0]), plain(views[0]))
    with pytest.raises(RuntimeError, match="part of a larger FSDP module"):
        older_fsdp(LossInForward(older_fsdp(encoder())))(views)


def called_inside_fsdp(units):
    model = LossInForward(encoder())
    shard(*[model.get_submodule(name) for name in units], model)
    with pytest.raises(RuntimeError, match=r"part of a larger FSDP module.*shard only the encoders"):
        model(make_views())


def fsdp_frees_each_layer_in_the_replay():
    views, (model, plain), gathered = make_views(), with_twin(LossInForward(Checkpointed(reentrant=False))), []
    net = model.net
    shard(net.first, net.rest[0], net)
    net.rest[2].register_forward_pre_hook(lambda *_: gathered.append(type(net.first.weight) is nn.Parameter))
    model(views).backward()
    whole_batch(plain.net, views)
    assert_same_sharded_gradients(model, plain)
    assert gathered and not any(gathered[:7])  # six in the first run. Later ones include FSDP's backward prefetch


def half_precision_sums(version):
    """Each rank adds 300 ones, which a sum in bfloat16 stops counting at 256. The first step does not reduce."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    def step():
        cached_loss(torch.sum, [(model, torch.ones(300, 2, dtype=torch.bfloat16))], micro_batch=1).backward()

    model = nn.Linear(2, 2).bfloat16()
    if version == "fully_shard":
        shard(model)
        model.set_requires_gradient_sync(False)
        model.set_is_last_backward(False)
        step()
        model.set_requires_gradient_sync(True)
    else:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=version == "original")
        with model.no_sync():
            step()
    step()
    found = [p.grad.to_local() if version == "fully_shard" else p.grad for p in model.parameters() if p.numel()]
    assert relative_error(found, [torch.full(gradient.shape, 600) for gradient in found]) < 2**-7


def older_fsdp(module, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)


def newer_fsdp(module):
    shard(module)
    return module


def the_older_fsdp_with_cpu_offload():
    from torch.distributed.fsdp import CPUOffload

    with pytest.raises(RuntimeError, match=r"FullyShardedDataParallel with CPU offload.*fully_shard"):
        gathered_loss(older_fsdp(encoder(), cpu_offload=CPUOffload(offload_params=True)), own(make_views()))


def the_older_fsdp_with_a_scale():
    views, (model, plain) = make_views(), with_twin(TwoTowers(scale_shape=(1,)))
    model = older_fsdp(model)
    for _ in range(2):
        cached_loss(gathered_clip_loss, [(model, own(views))], micro_batch=4).backward()
        wcl_fast.clip_loss(*plain(*views)).backward()
        for each in (model, plain):
            torch.optim.SGD(each.parameters(), 0.5).step()
    with torch.no_grad():
        torch.testing.assert_close(model(*views), plain(*views))


def a_statistic_that_rounds_to_one_value(wrap):
    model, batch = wrap(Routed().bfloat16()), make_views()[0].bfloat16()
    with pytest.raises(RuntimeError, match="its gradient differs from one micro-batch to another"):
        cached_loss(lambda z, balance: balance, [(model, batch)], micro_batch=4).backward()


def a_count_among_equal_micro_batches(wrap):
    for mode in (torch.enable_grad, torch.no_grad):
        model = wrap(returning(lambda z: (z, 25.0 * len(z))))
        with pytest.raises(RuntimeError, match="depends on the rows"), mode():
            cached_loss(lambda z, count: z.sum() / count, [(model, make_views(12)[0])], micro_batch=4)


def a_trial_that_one_rank_wants(wrap):
    """Only one rank's second batch has micro-batches of as many rows as the embeddings are wide."""
    model, plain = with_twin(returning(lambda z: (z, 100.0)))
    model = wrap(model)
    for rows in (11, 11 + dist.get_rank()):
        batch = make_views(rows)[0]
        loss = cached_loss(lambda z, scale: z.sum() * scale, [(model, batch)], micro_batch=4)
        loss.backward()
        torch.testing.assert_close(loss, 100 * plain(batch)[0].sum())


def rounding_on_one_rank(wrap):
    """Both ranks make the runs that show it, and these leave the gradients and FSDP's weights as they were."""
    batch, (model, plain) = make_views()[0].float(), with_twin(encoder(Unordered(), Unordered()).float())
    if dist.get_rank():
        model[1].shuffled = model[2].shuffled = lambda: range(16)
    model, before = wrap(model), plain(batch).detach()
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = cached_loss(torch.sum, [(model, batch)], micro_batch=4)
        loss.backward()
        plain(batch).sum().backward()
        for each in (model, plain):
            torch.optim.SGD(each.parameters(), 0.005).step()
    with torch.no_grad():
        assert relative_error([model(batch) - before], [plain(batch) - before]) < 0.02


def slight_noise(wrap):
    model = wrap(encoder(hidden_noise(2**-8)).float())
    with pytest.raises(RuntimeError, match="even in float32"), torch.autocast("cpu", torch.bfloat16):
        cached_loss(torch.sum, [(model, make_views()[0].float())], micro_batch=4).backward()


SCENARIOS = {
    **{
        f"{name}, {scenario.__name__.replace('_', ' ')}": partial(scenario, wrap)
        for name, wrap in {"FSDP": newer_fsdp, "FullyShardedDataParallel": older_fsdp}.items()
        for scenario in (
            a_statistic_that_rounds_to_one_value,
            a_count_among_equal_micro_batches,
            a_trial_that_one_rank_wants,
            rounding_on_one_rank,
            slight_noise,
        )
    },
    "FSDP, CPU offload": partial(fsdp, 9, offload=True),
    "FullyShardedDataParallel, CPU offload": the_older_fsdp_with_cpu_offload,
    "FullyShardedDataParallel, a scale": the_older_fsdp_with_a_scale,
    "FSDP, bfloat16": partial(half_precision_sums, "fully_shard"),
    "FullyShardedDataParallel, bfloat16": partial(half_precision_sums, "flat"),
    "FullyShardedDataParallel, bfloat16, original parameters": partial(half_precision_sums, "original"),
    "FSDP, beside an ordinary forward pass": fsdp_beside_an_ordinary_forward_pass,
    "FSDP, uneven ranks": partial(fsdp, 9),
    "FSDP, a rank with no rows": partial(fsdp, 11),
    "FSDP, the caller's splits": fsdp_with_unequal_splits_of_the_callers,
    "FSDP, resharding": fsdp_frees_each_layer_in_the_replay,
    "FullyShardedDataParallel": the_older_fsdp,
    "inside FSDP": partial(called_inside_fsdp, []),
    "inside FSDP, a unit": partial(called_inside_fsdp, ["net"]),
    "inside FSDP, units": partial(called_inside_fsdp, ["net.0", "net.2"]),
}
