"""Encoders that talk to other ranks in every forward pass: FSDP and synchronised batch norm."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn


class Counts(NamedTuple):
    fewest: int
    most: int


def is_sharded(module: nn.Module) -> bool:
    """Both versions of FSDP set this mark on every module that they manage. Importing their classes is slow."""
    return vars(module).get("_is_fsdp_managed_module", False)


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
    if hasattr(type(module), "_get_fsdp_state"):  # fully_shard
        state = module._get_fsdp_state()
        units = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        return [group for unit in units if unit is not None for group in unit.mesh_info.mesh.get_all_groups()]
    if "_fsdp_wrapped_module" in module._modules:  # FullyShardedDataParallel, with a second group if it is hybrid
        return [group for name in ("process_group", "_inter_node_pg") if (group := vars(module).get(name))]
    return []
