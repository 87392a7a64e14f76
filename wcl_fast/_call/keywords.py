"""The keywords that every loss takes."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import torch

from wcl_fast._call import validation
from wcl_fast._call.dynamo import constant_when_compiled
from wcl_kernels.tiled.precision import float32_precision


class Common(TypedDict, total=False):
    """Keywords shared by every loss function and module."""

    reduction: Literal["mean", "sum", "none"]
    backend: Literal["auto", "triton", "torch", "reference"]
    precision: Literal["auto", "fast", "exact"]
    workspace: int | None
    gather_distributed: bool
    process_group: Any
    even_batches: bool


DEFAULTS: dict[str, Any] = {
    "reduction": "mean",
    "backend": "auto",
    "precision": "auto",
    "workspace": None,
    "gather_distributed": False,
    "process_group": None,
    "even_batches": False,
}


def complete(common: Mapping[str, Any]) -> dict[str, Any]:
    """Check the common keywords and fill in their defaults."""
    if not common:
        return dict(DEFAULTS)
    for name in common:
        if name not in DEFAULTS:
            raise TypeError(
                f"unknown option {name}={validation.shown(common[name])}; the common options are {', '.join(DEFAULTS)}"
            )
    options = {**DEFAULTS, **common}
    validation.choice("reduction", options["reduction"], ("mean", "sum", "none"))
    validation.choice("backend", options["backend"], ("auto", "triton", "torch", "reference"))
    validation.choice("precision", options["precision"], ("auto", "fast", "exact"))
    options["workspace"] = validation.byte_count("workspace", options["workspace"])
    validation.flag("gather_distributed", options["gather_distributed"])
    validation.flag("even_batches", options["even_batches"])
    if options["process_group"] is not None and not options["gather_distributed"]:
        raise ValueError("process_group needs gather_distributed=True, got gather_distributed=False")
    return options


def exact_by_default(common: Mapping[str, Any]) -> dict[str, Any]:
    """For a formula in which ordinary training makes terms cancel, so that rounding must be asked for by name."""
    precision = common.get("precision", "auto")
    return {**common, "precision": "exact" if isinstance(precision, str) and precision == "auto" else precision}


@constant_when_compiled
def rounds_float32_products(device_type: str) -> bool:
    """Whether PyTorch is set to multiply float32 matrices in TF32 or bfloat16."""
    return float32_precision(device_type) in ("tf32", "bf16")


def may_round(device: torch.device) -> bool:
    """Whether PyTorch's own products are allowed to be rounded just now, which makes "auto" precision "fast"."""
    return (device.type != "meta" and torch.is_autocast_enabled(device.type)) or rounds_float32_products("cuda")
