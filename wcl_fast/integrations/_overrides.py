"""Refusing a user's replacement for a method that a drop-in never calls, as it would silently have no effect."""

from collections.abc import Iterable


def refuse_overrides(loss: object, original: type, methods: Iterable[str], advice: str) -> None:
    """Each of the `methods` must still be that of the `original` class."""
    for name in methods:
        if name in vars(loss) or getattr(type(loss), name) is not getattr(original, name):
            raise TypeError(f"{type(loss).__name__} overrides {name}, which wcl_fast never calls. {advice}")
