"""The trial: running a few rows together and in two parts, with dropout and batch norm out of the way."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from wcl_fast.caching import inputs, outputs, sharding
from wcl_fast.caching.inputs import MicroBatch
from wcl_fast.caching.state import RandomState, State

if TYPE_CHECKING:
    from wcl_fast.caching.passes import Pass

LEAST_ROWS = 4  # many encoders fail on a part of one row
HEAD_ROWS = 4  # so few that they change much if they depend on the others


class Parts(NamedTuple):
    """The head and the tail together have the rows of the whole."""

    whole: MicroBatch
    head: MicroBatch
    tail: MicroBatch


class Results(NamedTuple):
    """One output's tensors."""

    whole: Tensor
    head: Tensor
    tail: Tensor
    repeat: Tensor  # of the whole


class Trial(NamedTuple):
    results: dict[str, Results]  # by path
    may_differ: bool  # something legitimate, such as a random number, can make a row's values differ between the runs
    coarsest: torch.dtype  # that the encoder computed in


def parts_of(first_run: "Pass") -> Parts | None:
    """From the first micro-batch, or a few more rows. A layout of the user's own may not split."""
    first = first_run.micro_batches[0]
    if not first_run.is_split_by_user:
        batch, rows = first_run.batch, sum(each.rows for each in first_run.micro_batches)
    elif first.rows > 1 and inputs.lengths(first.inputs) == {first.rows}:
        batch, rows = first.inputs, first.rows
    else:
        return None
    size = min(max(first.rows, LEAST_ROWS), rows)
    head_size = min(size // 2, HEAD_ROWS)
    whole, _ = inputs.split(batch, [size, rows - size])
    head, tail, _ = inputs.split(batch, [head_size, size - head_size, rows - size])
    return Parts(whole, head, tail)


def run(first_run: "Pass", parts: Parts) -> Trial:
    modules, devices = first_run.modules, first_run.devices
    before, operators, runs, drew_random_numbers = State(modules, devices), _WithoutDropout(), [], False
    # Uncompiled, since other sizes would compile anew. The first run has already given the encoder's own warnings.
    with torch.compiler.set_stance("force_eager"), _without_graphs(modules), warnings.catch_warnings(action="ignore"):
        for part in (*parts, parts.whole):
            try:
                for module in modules:
                    if isinstance(module, _BatchNorm):
                        module.training = False
                with operators:
                    runs.append(outputs.tensors(outputs.without_graph(first_run.run(part, {}))))
                drew_random_numbers |= RandomState(modules, devices) != before.random
            finally:
                before.restore()
    dtypes = operators.dtypes | set(first_run.autocast.dtypes.values())
    return Trial(
        results={path: Results(*(run[path] for run in runs)) for path in runs[0] if all(path in run for run in runs)},
        may_differ=drew_random_numbers or operators.follow_the_batch or torch.int8 in dtypes,
        coarsest=torch.bfloat16 if torch.bfloat16 in dtypes else torch.float16,  # which has the digits of TF32
    )


@contextmanager
def _without_graphs(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Afterwards, whatever had a graph has it again, such as the weight that `weight_norm` computes in each call."""
    attributes = [
        (module, name, value)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.grad_fn is not None and not sharding.is_sharded(module)
    ]
    try:
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()
        for module, name, value in attributes:
            vars(module)[name] = value


class _WithoutDropout(TorchDispatchMode):
    """Turns dropout off, and notes what ran. Evaluation mode would also hide the code that only training runs."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self.follow_the_batch = False  # some did: batch norm that is no module, quantising, or dropping the padding

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(function, torch._ops.OpOverload):
            return function(*args, **kwargs or {})
        name, names = function.overloadpacket.__name__, [each.name for each in function._schema.arguments]
        if name == "bernoulli_":
            return args[0].fill_(1)
        off = {"dropout": 0.0, "dropout_p": 0.0} | ({"train": False} if "dropout" in name else {})
        args = [off.get(key, value) for key, value in zip(names, args, strict=False)]
        kwargs = {key: off.get(key, value) for key, value in (kwargs or {}).items()}
        if "batch_norm" in name and "no_training" not in name:
            self.follow_the_batch |= "training" not in names or args[names.index("training")]
        self.follow_the_batch |= any(word in name for word in ("quant", "scaled_mm", "nested_tensor"))
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
        return result
