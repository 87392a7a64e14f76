"""What a drop-in does with a use that it cannot fuse: it runs the original's code, and warns of that once."""

import warnings
from collections.abc import Iterable

from torch import Tensor, nn

from wcl_fast._call.dynamo import constant_when_compiled


def overridden(loss: nn.Module, base: type, hooks: Iterable[str]) -> str | None:
    """A phrase that names the first of the `hooks` that is no longer the method of `base`, or None if all still are.

    Ask in every call, since a hook may be assigned to the instance at any time.
    """
    for hook in hooks:
        if hook in vars(loss) or getattr(type(loss), hook, None) is not getattr(base, hook, None):
            return f"an overridden {hook}"
    return None


def is_plain(module: object, base: type[nn.Module], hooks: Iterable[str] = ()) -> bool:
    """Whether a module that the original calls, and a fused loss does not, still does just what `base` does."""
    if not isinstance(module, base) or overridden(module, base, ["forward", *hooks]):
        return False
    return not (
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def changed_cross_entropy(loss: nn.Module, name: str) -> str | None:
    """A phrase that names the attribute, unless it is still `nn.CrossEntropyLoss()`."""
    module = getattr(loss, name)
    if is_plain(module, nn.CrossEntropyLoss):
        is_unweighted = module.weight is None and module.ignore_index < 0
        if is_unweighted and module.reduction == "mean" and not module.label_smoothing:
            return None
    return f"a changed {name}"


def not_one_float(loss: nn.Module, name: str) -> str | None:
    """A phrase that names a temperature or a scale that only broadcasting can apply, such as one for each row."""
    value = getattr(loss, name)
    if isinstance(value, Tensor) and (value.numel() != 1 or not value.is_floating_point()):
        return f"a {name} that is not one floating-point number"
    return None


def warn_of_original(loss: nn.Module, package: str, unfused: str) -> None:
    """Say that `package`'s code runs, once for each `loss`. `unfused` names the cause, such as "a miner"."""
    if "_has_warned" not in vars(loss):
        loss._has_warned = True  # type: ignore[assignment]
        _warn(type(loss).__name__, package, unfused)


@constant_when_compiled
def _warn(name: str, package: str, unfused: str) -> None:
    warnings.warn(
        f"wcl_fast cannot fuse {unfused}, so {name} runs the code of {package}, "
        "whose memory is quadratic in the batch size",
        stacklevel=3,
    )
