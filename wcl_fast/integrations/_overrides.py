"""What a drop-in does with a use that it cannot fuse: it runs the original's code, and warns of that once."""

import warnings
from collections.abc import Sequence

from torch import Tensor, nn

from wcl_fast._call.dynamo import constant_when_compiled


def overridden(loss: nn.Module, original: type, hooks: Sequence[str] = ()) -> str | None:
    """A phrase that names a method whose code a fused loss would skip, or None if there is none.

    The `hooks` are the methods that only the `original` calls. Ask in every call, since one can change at any time.
    """
    hook = next((hook for hook in hooks if hook in vars(loss)), None)
    hook = hook or overridden_in_classes(type(loss), original, tuple(hooks))
    return hook and f"an overridden {hook}"


@constant_when_compiled
def overridden_in_classes(kind: type, original: type, hooks: tuple[str, ...]) -> str | None:
    """Every base counts: a drop-in's own methods hide those of later bases, and a user may assign to any class."""
    skipped = list(hooks)
    for owner in kind.__mro__:
        is_ours, members = owner.__module__.startswith("wcl_fast."), vars(owner)
        for name in skipped if owner is not nn.Module else ():
            if name in members and not ((is_ours or owner in original.__mro__) and _is_as_written(owner, name)):
                return name
        if is_ours:
            skipped += [name for name, member in members.items() if callable(member) and not name.startswith("__")]
    return None


def _is_as_written(owner: type, name: str) -> bool:
    """Whether a method is the one in its class's body. A wrapper can copy a function's name, but not its code's."""
    method = getattr(owner, name)
    is_at_home = getattr(method, "__globals__", {}).get("__name__") == owner.__module__
    return is_at_home and method.__code__.co_qualname == f"{owner.__qualname__}.{name}"


def is_plain(module: object, base: type[nn.Module], hooks: Sequence[str] = ()) -> bool:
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
