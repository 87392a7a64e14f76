"""Argument checks. Each error names the argument, the value given and what is allowed."""

import math
import numbers
import reprlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wcl_kernels.problem import BySide, Inputs, Scalar

MAX_WIDTH = 2**19  # at twice this, float32's sums along a row no longer meet the accuracy table
MAX_ROWS = 2**23  # the indices and counts of twice as many anchors travel through the sweeps as float32
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Names = Any  # `Inputs` with, in the place of each tensor, what the loss's users call it


def input_names(**names: str) -> Names:
    return Inputs(**{"mask": "mask", "ids": "ids", "weights": "candidate_weight"} | names)  # type: ignore[arg-type]


def shown(value: object) -> str:
    """On one short line, whatever it holds."""
    if hasattr(value, "shape"):
        return f"<shape {tuple(value.shape)}>"
    return repr(value) if isinstance(value, str) else " ".join(reprlib.repr(value).split())


def choice(name: str, value: object, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {shown(value)}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {shown(value)}")
    return value


def byte_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{name} must be None or a whole number of bytes, got {type(value).__name__} {shown(value)}")
    count = value if isinstance(value, int) else int(value)
    if not 0 <= count < 2**63:
        raise ValueError(f"{name} must be from 0 to 2**63 - 1 bytes, got {value!r}")
    return count


def _real(name: str, value: object, allowed: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"{name} must be {allowed}, got {type(value).__name__} {shown(value)}")
    return float(value)


def at_least_zero(name: str, value: object, below: float = math.inf) -> float:
    """Return `value` as a float in [0, below)."""
    number = _real(name, value, "a real number")
    if not 0 <= number < below:
        raise ValueError(f"{name} must be in [0, {below}), got {value!r}")
    return number


def share(name: str, value: object) -> float:
    number = _real(name, value, "a real number")
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {value!r}")
    return number


def integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__} {shown(value)}")
    return value if isinstance(value, int) else int(value)


def above(name: str, value: object, low: float = 0, kind: str = "a real number") -> float:
    """Return `value` as a finite float greater than `low`."""
    number = _real(name, value, kind)
    if not low < number < math.inf:
        raise ValueError(f"{name} must be finite{f' and greater than {low}' if low > -math.inf else ''}, got {value!r}")
    return number


def is_readable(x: Tensor) -> bool:
    """Whether its values can be looked at without stalling a device or a compiler."""
    return x.is_cpu and type(x) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()


def _one_float(name: str, value: Tensor) -> None:
    if not value.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {value.dtype}")
    if value.numel() != 1:
        raise ValueError(f"{name} must be a number or a tensor with one element, got shape {tuple(value.shape)}")


def scalar(name: str, value: Scalar, *, positive: bool = True) -> Scalar:
    """Check a number that may be learnt. Where a bad tensor cannot be read, it makes the loss NaN."""
    if not isinstance(value, Tensor):
        return above(name, value, 0 if positive else -math.inf, "a real number or a 0-dim tensor")
    _one_float(name, value)
    if positive and is_readable(value) and value.item() <= 0:
        raise ValueError(f"{name} must be greater than 0, got {value.item()}")
    return value


def detached(name: str, x: Tensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} gets no gradient, so it must not require one; pass {name}.detach()")


def scheduled(name: str, value: Scalar) -> Scalar:
    """Check a number of at least 0 that may be a tensor, but is not learnt."""
    if not isinstance(value, Tensor):
        return at_least_zero(name, value)
    _one_float(name, value)
    detached(name, value)
    if is_readable(value):
        at_least_zero(name, value.item())
    return value


def weight_function(name: str, value: object) -> object:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function of a pair, got {type(value).__name__} {shown(value)}")
    return value


# The check of each option, for the functions and for the modules. Each returns the value to use.
OPTIONS: dict[str, Callable[[str, Any], Any]] = {
    "temperature": scalar,
    "logit_scale": scalar,
    "logit_bias": partial(scalar, positive=False),
    "tau_plus": partial(at_least_zero, below=1),
    "beta": scheduled,
    "teacher_temperature": lambda name, value: value if value is None else scalar(name, value),
    "label_smoothing": share,
    "ignore_index": integer,
    "gather_candidates": flag,
    "margin": at_least_zero,
    "negative_weight": above,
    "gather_negatives": flag,
    "in_batch": flag,
    "normalize": flag,
    "views": flag,
    "pair_weight": weight_function,
    "difficulty": partial(choice, allowed=("similarity", "distance")),
    "mining": partial(choice, allowed=("all", "semi_hard")),
    "negatives": partial(choice, allowed=("sum", "mean")),
    "same_id": partial(choice, allowed=("skip", "positive")),
}


def option(name: str, value: Any) -> Any:
    if name not in OPTIONS:
        raise NotImplementedError(f"the option {name} has no check: add one to wcl_fast._call.validation.OPTIONS")
    return OPTIONS[name](name, value)


def tensor(name: str, x: Any, first_name: str, first: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {x.layout}")
    if x.device != first.device:
        raise ValueError(f"{name} must be on the device of {first_name}, {first.device}, got {x.device}")


def embedding(name: str, x: Tensor, shapes: str = "") -> None:
    """`shapes` names the dimensions of its 3-D form, if it has one."""
    if x.dtype not in FLOAT_DTYPES:
        hint = ". For embeddings with labels, use supcon_loss, or pass the labels as ids" if x.dim() == 1 else ""
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}{hint}")
    if not (x.dim() == 2 or (shapes and x.dim() == 3)):
        raise ValueError(
            f"{name} must be 2-D (batch, width){shapes and f' or 3-D {shapes}'}, got shape {tuple(x.shape)}"
        )
    if x.shape[0] > MAX_ROWS:
        row_count(name, x.shape[0])
    if not 1 <= x.shape[-1] <= MAX_WIDTH:
        raise ValueError(f"{name} must have a width from 1 to {MAX_WIDTH}, got shape {tuple(x.shape)}")


def _mismatch(what: str, first_name: Any, first: Tensor, second_name: Any, second: Tensor) -> ValueError:
    shapes = f"{tuple(first.shape)} and {tuple(second.shape)}"
    return ValueError(f"{first_name} and {second_name} must have the same {what}, got shapes {shapes}")


def _one_encoder(names: BySide, sides: BySide, batch_name: str, batch: Tensor, with_views: bool) -> None:
    """`batch` is the first input of the main encoder."""
    views = "(batch, views, width)" if with_views else ""
    for name, x, by_sample in zip(names, sides, BySide(True, True, False), strict=True):
        if name is not None:
            tensor(name, x, batch_name, batch)
            embedding(name, x, views if by_sample else "(batch, negatives, width)")
            if x.shape[0] != batch.shape[0] and (by_sample or x.dim() == 3):
                raise _mismatch("number of rows", batch_name, batch, name, x)
            if x.shape[-1] != sides.first.shape[-1]:
                raise _mismatch("width", names.first, sides.first, name, x)


def tensors(names: Names, inputs: Inputs, with_views: bool = False) -> None:
    """Check all but the values of the inputs that have a name. Only the negatives and the keywords may be missing."""
    main, guides = inputs.main(), inputs.guides()
    main_names = names.main()._replace(negatives=None) if main.negatives is None else names.main()
    _one_encoder(main_names, main, names.first, inputs.first, with_views)
    _one_encoder(names.guides(), guides, names.first, inputs.first, with_views)
    if guides.negatives is not None and guides.negatives.shape[:-1] != main.negatives.shape[:-1]:
        raise _mismatch("number of rows", names.negatives, main.negatives, names.guide_negatives, guides.negatives)
    _keywords(names, inputs)


def second_encoder(name: str, given: Any, guided: Sequence[str]) -> None:
    if not isinstance(given, tuple | list) or len(given) != len(guided):
        got = f"{len(given)} of them" if isinstance(given, tuple | list) else f"a {type(given).__name__}"
        raise TypeError(f"{name} must be a tuple with embeddings for each of ({', '.join(guided)}), got {got}")


def entries(name: str, x: Any, kind: str, first_name: str, first: Tensor) -> None:
    """Check all but the shape of a tensor whose entries are of the `kind` "bool", "integer", "index" or "real"."""
    tensor(name, x, first_name, first)
    is_bool, is_whole = x.dtype == torch.bool, not (x.is_floating_point() or x.is_complex())
    fits, allowed = {
        "bool": (is_bool, "dtype torch.bool"),
        "integer": (is_whole, "an integer dtype"),
        "index": (is_whole and not is_bool, "an integer dtype"),
        "real": (not (is_bool or x.is_complex()), "a floating-point or integer dtype"),
    }[kind]
    if not fits:
        raise TypeError(f"{name} must have {allowed}, got {x.dtype}")


def indices(name: str, index: Tensor, rows_name: str, rows: int, ignored: int | None = None) -> None:
    if len(index) and not rows:
        raise ValueError(f"{name} must index {rows_name}, which has no rows")
    if is_readable(index):
        outside, allowed = (index.long() < 0) | (index.long() >= rows), f"from 0 to {rows - 1}, to index {rows_name}"
        if ignored is not None:
            outside, allowed = outside & (index.long() != ignored), f"{allowed}, or the ignore_index {ignored}"
        _refuse_first(name, index, outside, allowed)


def _refuse_first(name: str, x: Tensor, bad: Tensor, allowed: str) -> None:
    if bad.any():
        at = int(bad.nonzero()[0])
        raise ValueError(f"{name} must be {allowed}, got {x[at].item()} at index {at}")


def _per_sample(name: str, x: Tensor, lengths: Sequence[int]) -> None:
    if x.dim() != 1 or not any(x.shape[0] == length for length in lengths):
        allowed = f"({lengths[0]},), one per sample" + "".join(f", or ({n},) with the negatives" for n in lengths[1:])
        raise ValueError(f"{name} must have shape {allowed}, got {tuple(x.shape)}")


def _keywords(names: Names, inputs: Inputs) -> None:
    """Check the mask, the ids and the weights. The last two may go on over a matrix of negatives."""
    mask, ids, weights, negatives = inputs.mask, inputs.ids, inputs.weights, inputs.negatives
    batch = inputs.first.shape[0]
    lengths = [batch] if negatives is None or negatives.dim() == 3 else [batch, batch + negatives.shape[0]]
    if mask is not None:
        entries(names.mask, mask, "bool", names.first, inputs.first)
        _per_sample(names.mask, mask, [batch])
    if ids is not None:
        entries(names.ids, ids, "integer", names.first, inputs.first)
        _per_sample(names.ids, ids, lengths)
    if weights is not None:
        entries(names.weights, weights, "real", names.first, inputs.first)
        _per_sample(names.weights, weights, lengths)
    if (real := inputs.negative_mask) is not None:
        entries(names.negative_mask, real, "bool", names.first, inputs.first)
        if negatives is None or negatives.dim() != 3:
            got = None if negatives is None else f"shape {tuple(negatives.shape)}"
            raise ValueError(f"{names.negative_mask} needs 3-D {names.negatives} (batch, negatives, width), got {got}")
        if real.shape != negatives.shape[:2]:
            allowed = f"{tuple(negatives.shape[:2])}, one per negative"
            raise ValueError(f"{names.negative_mask} must have shape {allowed}, got {tuple(real.shape)}")


def weight_values(names: Names, inputs: Inputs, may_be_zero: bool = True) -> None:
    weights, mask = inputs.weights, inputs.mask
    if weights is None:
        return
    detached(names.weights, weights)
    if is_readable(weights):
        bad = ~((weights >= 0 if may_be_zero else weights > 0) & weights.isfinite())
        if mask is not None:
            bad[: len(mask)] &= mask
        _refuse_first(names.weights, weights, bad, f"finite and {'at least' if may_be_zero else 'greater than'} 0")


def row_count(name: Any, rows: int, least: int = 1) -> None:
    if not least <= rows <= MAX_ROWS:
        raise ValueError(f"{name} must have from {least} to {MAX_ROWS} rows, got {rows}")
