"""Encoders that talk to other ranks in every forward pass: FSDP and synchronised batch norm."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Counts(NamedTuple):
    fewest: int
    most: int


def is_sharded(module: nn.Module) -> bool:
    """Both versions of FSDP set this mark on every module that they manage. Importing their classes is slow."""
    return vars(module).get("_is_fsdp_managed_module", False)


def gradient_holders(modules: list[Any]) -> list[Tensor]:
    """The tensors in whose `grad` FSDP accumulates. A module shows only some of them at a time."""
    holders = [module._flat_param for module in modules if _is_fsdp1(module)]
    for shard in (shard for module in modules for shard in _parameter_groups(module)):
        for parameter in shard.fsdp_params:
            holders += [parameter.sharded_param, getattr(parameter, "_unsharded_param", None)]
    return [holder for holder in holders if holder is not None]


def shards(modules: list[Any]) -> list[Tensor]:
    """This rank's parts of the parameters that FSDP manages."""
    flat = [module._flat_param for module in modules if _is_fsdp1(module)]
    groups = [group for module in modules for group in _parameter_groups(module)]
    return [each._local_shard for each in flat if each is not None] + [
        parameter._sharded_param_data for group in groups for parameter in group.fsdp_params
    ]


def compute_devices(modules: list[Any]) -> set[torch.device]:
    """With CPU offload, neither the parameters nor the inputs need be where FSDP computes."""
    of_fsdp1 = {module.compute_device for module in modules if _is_fsdp1(module)}
    return of_fsdp1 | {group.device for module in modules for group in _parameter_groups(module)}


def exchange_counts(modules: list[nn.Module], devices: set[torch.device], count: int) -> Counts:
    """How many micro-batches the ranks want, among those that must make equally many forward passes."""
    groups = dict.fromkeys(group for module in modules for group in _groups(module))
    if not groups:
        return Counts(fewest=count, most=count)
    device = next((device for device in devices if device.type != "cpu"), "cpu")
    extremes = torch.tensor([-count, count], device=device)
    for group in groups:
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    negated_fewest, most = extremes.tolist()
    return Counts(fewest=-negated_fewest, most=most)


def _groups(module: Any) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return []
    if isinstance(module, nn.SyncBatchNorm):
        return [module.process_group] if module.training else []
    if _is_fsdp1(module):  # with a second group if its sharding is hybrid
        return [group for name in ("process_group", "_inter_node_pg") if (group := vars(module).get(name))]
    return [group for shard in _parameter_groups(module) for group in shard.mesh_info.mesh.get_all_groups()]


def check_can_accumulate(modules: list[Any]) -> None:
    """The replay is many backward passes, whose gradients must add up."""
    if any(_is_fsdp1(module) and module.cpu_offload.offload_params for module in modules):
        raise RuntimeError(
            "gradient caching does not work under FullyShardedDataParallel with CPU offload, which does not add up "
            "the gradients of micro-batches. Use fully_shard with CPUOffloadPolicy, or turn the offload off"
        )
    if any(hasattr(parameter, "ds_id") for module in modules for parameter in module._parameters.values()):
        raise RuntimeError(
            "gradient caching does not work under DeepSpeed's ZeRO stage 3, which gathers and reduces the parameters "
            "on a schedule of its own. Use stage 2 or lower, or shard the encoder with FSDP"
        )


def check_roots(modules: list[Any]) -> None:
    """FSDP finishes its reductions at the end of its outermost module's backward, so a replay must include that."""
    units = [module for module in modules if _is_fsdp1(module) or _is_fsdp2(module)]
    covered = {module for unit in units for module in unit.modules()}
    inside_forward = any(_is_fsdp2(unit) and unit._get_fsdp_state()._state_ctx.iter_forward_root for unit in units)
    root_marks = {unit._is_root for unit in units if _is_fsdp1(unit)}  # None before the first forward pass
    below_root = root_marks == {False}
    outside_units = any(is_sharded(module) and module._parameters and module not in covered for module in modules)
    if inside_forward or below_root or outside_units:
        raise RuntimeError(
            "an encoder is part of a larger FSDP module, which would not reduce the gradients of its micro-batches. "
            "Pass that outermost module as the encoder, from outside its forward, or shard only the encoders"
        )


def check_no_backward_running(modules: list[Any]) -> None:
    """FSDP follows one backward pass at a time, and each micro-batch of the replay is one."""
    for module in modules:
        if (_is_fsdp1(module) and vars(module).get("_post_backward_callback_queued")) or (
            _is_fsdp2(module) and module._get_fsdp_state()._state_ctx.post_backward_final_callback_queued
        ):
            raise RuntimeError(
                "this loss also holds an ordinary forward pass of an encoder under FSDP, which cannot interleave that "
                "backward pass with the replay. Make it one of the passes, or call backward on each term separately"
            )


@contextmanager
def resharding(modules: list[Any]) -> Iterator[None]:
    """Free each layer's gathered parameters after its forward pass.

    Within a backward pass, `fully_shard` takes a forward pass for activation checkpointing and keeps them.
    """

    def reshard(module: nn.Module, *_: Any) -> None:
        for shard in _parameter_groups(module):
            if shard._training_state.name == "FORWARD" and module is shard.modules[-1]:
                shard.reshard()  # in this state it obeys reshard_after_forward

    with ExitStack() as stack:
        for module in filter(_is_fsdp2, modules):
            stack.enter_context(module.register_forward_hook(reshard, prepend=True))
        yield


@contextmanager
def finishing_reductions(modules: list[Any]) -> Iterator[None]:
    """Have each backward pass wait for its reductions, as by default, so that its gradients can be read after it."""
    with ExitStack() as stack:
        for module in filter(_is_fsdp2, modules):
            stack.callback(module.set_is_last_backward, module._get_fsdp_state()._state_ctx.is_last_backward)
            module.set_is_last_backward(True)
        yield


def _is_fsdp1(module: nn.Module) -> bool:
    """A FullyShardedDataParallel wrapper."""
    return "_fsdp_wrapped_module" in module._modules


def _is_fsdp2(module: nn.Module) -> bool:
    """A module that was passed to `fully_shard`."""
    return hasattr(type(module), "_get_fsdp_state")


def _parameter_groups(module: Any) -> list[Any]:
    if not _is_fsdp2(module):
        return []
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]  # torch 2.11 has at most one
