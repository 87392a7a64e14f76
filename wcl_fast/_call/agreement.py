"""Comparing a call across ranks, so that all go on or all raise the same error."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from wcl_fast._call.dynamo import never_compiled
from wcl_fast._call.validation import FLOAT_DTYPES, Names
from wcl_kernels.problem import BySide, Inputs
from wcl_kernels.weight_stats import fingerprints


class Summary(NamedTuple):
    """What a rank sends in every call, as integers. A dtype code for each embedding follows."""

    failed: int
    digest: int  # of its description
    rows: int
    negative_rows: int
    ids: int  # how many go on over the negatives
    weights: int
    first_digest: int = 0  # of a few rows, in a call that pools its negatives; otherwise 0
    negatives_digest: int = 0


class Agreed(NamedTuple):
    rows: tuple[int, ...]  # of each rank
    negative_rows: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]  # for each of the main and the guide's embeddings, one that holds it on every rank
    ids_cover: bool  # the ids go on over the negatives
    weights_cover: bool


class Description(NamedTuple):
    demands: dict[str, Any]  # all that must be the same on every rank, by the demand that an error would make
    inputs: Inputs
    pooled_by: str = ""  # the keyword that pools the ranks' negatives, if they are pooled


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


def _digest_of_rows(x: Tensor) -> int:
    """Of a few rows. It is 0 if those are all alike, as in a queue that is not filled yet."""
    prints = fingerprints(x[:: max(1, len(x) // 8)].float()).tolist()
    return _digest(prints) if len(set(prints)) > 1 else 0


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def describe(loss: str, names: Names, inputs: Inputs, options: dict[str, Any], pools: bool) -> Description:
    found: dict[str, Any] = {"every rank must call the same loss": loss}
    for option, value in options.items():
        shown = f"tensor({value.item()!r})" if isinstance(value, Tensor) else value
        found[f"{option} must be the same on every rank"] = shown
        found[f"{option} must require a gradient on every rank or on none"] = _needs_gradient(value)
    for name, x in zip(names, inputs, strict=True):
        if name is not None:
            found[f"{name} must be given on every rank or on none"] = x is not None
            if x is not None and x.dim() > 1:
                found[f"{name} must have the same width on every rank"] = x.shape[-1]
                found[f"{name} must have the same number of rows for each sample on every rank"] = list(x.shape[1:-1])
            found[f"{name} must require a gradient on every rank or on none"] = _needs_gradient(x)
    if not pools or inputs.negatives is None or inputs.negatives.dim() != 2:
        return Description(found, inputs)
    keywords = [name for name in ("gather_negatives", "gather_candidates") if name in options]
    return Description(found, inputs, keywords[0] if keywords else "gather_distributed")


def _exchange_device(inputs: Inputs, group: Any) -> torch.device:
    """The CPU where the group can use it, as that leaves the GPU's queue alone."""
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    devices = [x.device for x in inputs if isinstance(x, Tensor) and x.device.type in kinds]
    return devices[0] if devices else torch.device(kinds[0])


@never_compiled
def agree(check: Callable[[], Description], names: Names, inputs: Inputs, group: Any) -> Agreed:
    """`check` checks this rank's call, and returns its description."""
    problem = None
    description: dict[str, Any] = {}
    mine, codes = Summary(failed=1, digest=0, rows=0, negative_rows=0, ids=0, weights=0), [0] * 2 * len(BySide._fields)
    try:
        description, inputs, pooled_by = check()
        rows, negative_rows = len(inputs.first), 0 if inputs.negatives is None else len(inputs.negatives)
        ids, weights = (0 if x is None else len(x) - rows for x in (inputs.ids, inputs.weights))
        mine = Summary(0, _digest(description), rows, negative_rows, ids, weights)
        if pooled_by and inputs.negatives is not None:
            mine = mine._replace(
                first_digest=_digest_of_rows(inputs.first), negatives_digest=_digest_of_rows(inputs.negatives)
            )
        codes = [0 if x is None else FLOAT_DTYPES.index(x.dtype) for x in (*inputs.main(), *inputs.guides())]
    except (TypeError, ValueError) as error:
        problem = error

    world, device = dist.get_world_size(group), _exchange_device(inputs, group)
    sent = torch.tensor([*mine, *codes], device=device)
    parts = [torch.empty_like(sent) for _ in range(world)]
    dist.all_gather(parts, sent, group=group)
    by_rank = torch.stack(parts, 1).tolist()
    ranks: Any = Summary(*by_rank[: len(mine)])  # with a list in each field
    codes_by_rank = by_rank[len(mine) :]

    if any(ranks.failed) or len(set(ranks.digest)) > 1:
        details: list[Any] = [None] * world
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            dist.all_gather_object(details, (problem, description), group=group)
        raise _first_difference(*zip(*details, strict=True))

    for name, entries in ((names.ids, ranks.ids), (names.weights, ranks.weights)):
        if any(entries) and entries != ranks.negative_rows:
            got = f"{entries} entries for {ranks.negative_rows} negatives"
            raise ValueError(f"{name} must cover the negatives on every rank or on none, got {got}")

    # Ranks whose whole batches are equal, as in a benchmark, mean what they ask for.
    same_batches = all(ranks.first_digest) and len(set(ranks.first_digest)) == 1
    if all(ranks.negatives_digest) and len(set(ranks.negatives_digest)) == 1 and not same_batches:
        raise ValueError(
            f"every rank holds the same {names.negatives}, so pooling them would count each row {world} times; "
            f"pass {pooled_by}=False"
        )

    def common_dtype(found: list[int]) -> torch.dtype:
        return FLOAT_DTYPES[found[0] if len(set(found)) == 1 else max(FLOAT_DTYPES.index(torch.float32), *found)]

    dtypes = tuple(map(common_dtype, codes_by_rank))
    return Agreed(tuple(ranks.rows), tuple(ranks.negative_rows), dtypes, any(ranks.ids), any(ranks.weights))


def _first_difference(problems: tuple[Exception | None, ...], descriptions: tuple[dict[str, Any], ...]) -> Exception:
    for rank, problem in enumerate(problems):
        if problem is not None:
            return type(problem)(f"on rank {rank}: {problem}")
    demands = dict.fromkeys(demand for description in descriptions for demand in description)
    by_demand = {demand: [description.get(demand) for description in descriptions] for demand in demands}
    return next(
        ValueError(f"{demand}, got {values}") for demand, values in by_demand.items() if len(set(map(repr, values))) > 1
    )
