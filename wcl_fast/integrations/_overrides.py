"""What a drop-in does with a use that it cannot fuse: it runs the original's code, and warns of that once."""

import warnings
from collections.abc import Iterable

from torch import nn

from wcl_fast._call.dynamo import constant_when_compiled


def overridden(loss: nn.Module, base: type, hooks: Iterable[str]) -> str | None:
    """A phrase that names the first of the `hooks` that is no longer the method of `base`, or None if all still are.

    Ask in every call, since a hook may be assigned to the instance at any time.
    """
    for hook in hooks:
        if hook in vars(loss) or getattr(type(loss), hook, None) is not getattr(base, hook, None):
            return f"an overridden {hook}"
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


def refuse_overrides(loss: nn.Module, original: type, methods: Iterable[str], advice: str) -> None:
    """Each of the `methods` must still be that of the `original` class."""
    for name in methods:
        if overridden(loss, original, [name]):
            raise TypeError(f"{type(loss).__name__} overrides {name}, which wcl_fast never calls. {advice}")
