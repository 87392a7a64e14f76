"""From the arguments of a public function to a checked `Call`."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from wcl_fast._call import agreement, backends, distributed, validation
from wcl_fast._call.call import Call, Kind
from wcl_fast._call.distributed import ONE_RANK, Spread
from wcl_fast._call.keywords import complete
from wcl_fast._call.pair_weight import trace
from wcl_fast._call.state import MOST_KINDS, kinds, observers
from wcl_fast._call.validation import Names
from wcl_fast.reference import PairWeight
from wcl_kernels.problem import Inputs

Guide = Sequence[Tensor] | None


def checked_call(
    loss: str,
    names: Names,
    inputs: Inputs,
    options: dict[str, Any],
    common: Mapping[str, Any],
    *,
    pair_weight: PairWeight = None,
    guide: Guide = None,
    pool_negatives: bool = False,
    with_views: bool = False,
    as_given: Mapping[str, Any] | None = None,
) -> Call:
    """Check the `inputs` that have `names`, the loss's own `options` and the `common` keywords.

    A function that made its `inputs` out of other arguments passes those `as_given`, so that the call can be repeated.
    """
    agreed, across_ranks = None, _spans_ranks(common)
    if across_ranks and not _promises_even_batches(common):

        def check_and_describe() -> agreement.Description:
            named, given = _with_guide(names, inputs, guide, pair_weight)
            chosen = complete(common)
            validation.tensors(named, given, with_views)
            validation.weight_values(named, given)
            compared = {name: chosen[name] for name in ("reduction", "backend", "precision")}
            compared |= _checked_options(options, given) | {"pair_weight": trace(pair_weight, given)}
            return agreement.describe(loss, named, given, compared, pool_negatives)

        agreed = agreement.agree(check_and_describe, names, inputs, common.get("process_group"))

    named, given = _with_guide(names, inputs, guide, pair_weight)
    if across_ranks:
        chosen = complete(common)
        validation.tensors(named, given, with_views)
        given = given if agreed is None else _in_dtypes(given, agreed.dtypes)
        kind = _kind(named, given, chosen, _spread(given, chosen["process_group"], agreed, pool_negatives))
    else:
        kind = _kind_on_one_rank(named, given, common, with_views)

    given = _with_checked_values(named, given, kind, agreed)
    call = Call(given, _checked_options(options, given), trace(pair_weight, given), kind)
    if observers:
        tensors = as_given or {**dict(zip(names, inputs, strict=True)), "guide": guide}
        arguments = {name: x for name, x in {**tensors, "pair_weight": pair_weight}.items() if x is not None}
        observers[-1].note_call(loss, arguments | options | dict(common), kind)
    return call


def _kind_on_one_rank(names: Names, inputs: Inputs, common: Mapping[str, Any], with_views: bool) -> Kind:
    """Shapes, dtypes and keywords are checked only when they are new."""
    key = _key(names, inputs, common)
    if key is not None and (kind := kinds.get(key)):
        return kind
    chosen = complete(common)
    validation.tensors(names, inputs, with_views)
    kind = _kind(names, inputs, chosen, ONE_RANK)
    if key is not None:
        if len(kinds) == MOST_KINDS:
            kinds.clear()
        kinds[key] = kind
    return kind


def _with_checked_values(names: Names, inputs: Inputs, kind: Kind, agreed: agreement.Agreed | None) -> Inputs:
    """Values can change from one call of a kind to the next."""
    if kind.has_inference_tensors:
        inputs = Inputs(*[x if x is None else _saveable(x) for x in inputs])  # type: ignore[arg-type]
    if inputs.ids is None and inputs.weights is None:
        return inputs
    validation.weight_values(names, inputs)
    return _split_samples_from_negatives(inputs, kind.dtype, agreed)


def refuse(error: Exception, first: Any, common: Mapping[str, Any]) -> NoReturn:
    """Raise an error that was found before `checked_call`, here and on the ranks that are waiting in it."""

    def check() -> NoReturn:
        raise error

    if _spans_ranks(common) and not _promises_even_batches(common):
        agreement.agree(check, None, Inputs(first), common.get("process_group"))
    raise error


def _spans_ranks(common: Mapping[str, Any]) -> bool:
    return common.get("gather_distributed") is True and distributed.spans_ranks(common.get("process_group"))


def _promises_even_batches(common: Mapping[str, Any]) -> bool:
    return common.get("even_batches") is True


def _key(names: Names, inputs: Inputs, common: Mapping[str, Any]) -> Any:
    """All that a `Kind` depends on. None while compiling, and for arguments that a check will refuse."""
    if torch.compiler.is_compiling():
        return None
    try:
        tensors = [x if x is None else (x.shape, x.dtype, x.device, x.layout, x.is_inference()) for x in inputs]
        hash(key := (names, *tensors, *common.items(), *map(type, common.values())))
    except (AttributeError, TypeError, RuntimeError):
        return None
    return key


def _kind(names: Names, inputs: Inputs, chosen: Mapping[str, Any], spread: Spread) -> Kind:
    validation.row_count(names.first, inputs.first.shape[0] if spread.samples is None else spread.samples.total)
    if inputs.negatives is not None:
        rows = inputs.negatives.shape[0] if spread.negatives is None else spread.negatives.total
        validation.row_count(names.negatives, rows, least=0)
    embeddings = [x for x in (*inputs.main(), *inputs.guides()) if x is not None]
    double, all_half = any(x.dtype == torch.float64 for x in embeddings), all(x.element_size() == 2 for x in embeddings)
    dtype, eager = torch.float64 if double else torch.float32, not torch.compiler.is_compiling()
    settled = eager and spread.samples is None
    too_wide = any(bool(x.shape[-1] > backends.KERNELS_WIDTH) for x in embeddings)
    return Kind(
        backend=backends.resolve_backend(chosen["backend"], inputs.first.device, double, too_wide),
        precision="fast" if all_half and chosen["precision"] == "auto" else chosen["precision"],
        reduction=chosen["reduction"],
        workspace=chosen["workspace"],
        dtype=dtype,
        spread=spread,
        has_inference_tensors=eager and any(x is not None and x.is_inference() for x in inputs),
        shapes=backends.shapes_of(_split_samples_from_negatives(inputs, dtype, None), spread) if settled else None,
    )


def _checked_options(options: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    """Tensors among them move to the inputs' device."""
    checked = {}
    for name, given in options.items():
        value = checked[name] = validation.option(name, given)
        if isinstance(value, Tensor):
            if value.device != (device := inputs.first.device) and not value.is_cpu:
                raise ValueError(f"{name} must be on the CPU or on {device}, got {value.device}")
            checked[name] = _saveable(value if value.device == device else value.to(device))
    return checked


def _saveable(x: Tensor) -> Tensor:
    """Autograd cannot keep a tensor that was made under `torch.inference_mode`, but it can keep a copy."""
    return x.clone() if not torch.compiler.is_compiling() and x.is_inference() and torch.is_grad_enabled() else x


def _with_guide(names: Names, inputs: Inputs, guide: Guide, pair_weight: PairWeight) -> tuple[Names, Inputs]:
    if guide is None:
        return names, inputs
    if pair_weight is None:
        raise ValueError("guide is read only by a weight function, but pair_weight is None")
    validation.second_encoder("guide", guide, names.main()[: 2 if inputs.negatives is None else 3])
    guide_names = [f"guide[{n}]" for n in range(len(guide))]
    return names.with_embeddings(names.main(), [*guide_names, None]), inputs.with_embeddings(
        inputs.main(), [*guide, None]
    )


def _in_dtypes(inputs: Inputs, dtypes: Sequence[torch.dtype]) -> Inputs:
    pairs = zip((*inputs.main(), *inputs.guides()), dtypes, strict=True)
    first, second, negatives, *guides = [x if x is None else x.to(dtype) for x, dtype in pairs]
    values = (
        None if inputs.values is None else inputs.values.to(torch.float64 if torch.float64 in dtypes else torch.float32)
    )
    return inputs.with_embeddings((first, second, negatives), guides)._replace(values=values)


def _spread(inputs: Inputs, group: Any, agreed: agreement.Agreed | None, pool_negatives: bool) -> Spread:
    """Without an agreement, the caller has promised that every rank has as many rows as this one."""
    world, negatives = dist.get_world_size(group), inputs.negatives
    samples = distributed.shards_of(group, (inputs.first.shape[0],) * world if agreed is None else agreed.rows)
    if negatives is None or not (pool_negatives or negatives.dim() == 3):
        return Spread(samples, None)
    negative_rows = (negatives.shape[0],) * world if agreed is None else agreed.negative_rows
    return Spread(samples, distributed.shards_of(group, negative_rows))


def _split_samples_from_negatives(inputs: Inputs, dtype: torch.dtype, agreed: agreement.Agreed | None) -> Inputs:
    def split(x: Tensor | None, as_dtype: torch.dtype, covers_elsewhere: bool) -> tuple[Any, Any]:
        if x is None:
            return None, None
        x, rows = x.detach().to(as_dtype), inputs.first.shape[0]
        return x[:rows], x[rows:] if x.shape[0] > rows or covers_elsewhere else None

    ids, negative_ids = split(inputs.ids, torch.int64, agreed is not None and agreed.ids_cover)
    weights, negative_weights = split(inputs.weights, dtype, agreed is not None and agreed.weights_cover)
    return inputs._replace(ids=ids, negative_ids=negative_ids, weights=weights, negative_weights=negative_weights)
