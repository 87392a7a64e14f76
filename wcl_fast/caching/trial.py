"""The trial: running a few rows together and in two parts, with dropout and batch norm out of the way."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from wcl_fast.caching import inputs, outputs, sharding
from wcl_fast.caching.encoding import Encoding
from wcl_fast.caching.inputs import MicroBatch
from wcl_fast.caching.state import RandomState, State

HEAD_ROWS = 4  # so few that they change much if they depend on the others
MOST_MASKS = 10_000  # that are all ones. Later ones are drawn, or a loop that waits for a 0 would never end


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


def parts_of(encoding: Encoding) -> Parts | None:
    """From the first micro-batch, and of at least two rows. A layout of the user's own may not split."""
    first = encoding.micro_batches[0]
    if not encoding.is_split_by_user:
        batch, rows = encoding.batch, sum(encoding.rows)
    elif first.rows > 1 and inputs.lengths(first.inputs) == {first.rows}:
        batch, rows = first.inputs, first.rows
    else:
        return None
    # A part of one row is avoided where `micro_batch` allows, since many encoders fail on it.
    size = min(max(first.rows, min(encoding.most_rows, 4), 2), rows)
    head_size = min(size // 2, HEAD_ROWS)
    whole, _ = inputs.split(batch, [size, rows - size])
    head, tail, _ = inputs.split(batch, [head_size, size - head_size, rows - size])
    return Parts(whole, head, tail)


def run(encoding: Encoding, parts: Parts) -> Trial:
    """In the caller's gradient mode, since an encoder may keep a tensor with a graph for the loss to read."""
    modules, devices = encoding.modules, encoding.devices
    before, operators = State(modules, devices), _WithoutDropout(any(map(sharding.is_sharded, modules)))
    runs, drew_random_numbers = [], False
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # other sizes would compile anew
        if parts.whole.rows > encoding.most_rows:  # the device may have no room for these activations
            stack.enter_context(torch.autograd.graph.save_on_cpu())
        for part in (*parts, parts.whole):
            try:
                for batch_norm in (module for module in modules if "running_var" in module._buffers):
                    batch_norm.training = False
                with operators:
                    runs.append(outputs.tensors(outputs.without_graph(encoding.run(part, {}))))
                drew_random_numbers |= RandomState(modules, devices) != before.random
            finally:
                before.restore()
    dtypes = operators.dtypes | set(encoding.autocast.dtypes.values())
    return Trial(
        results={path: Results(*(run[path] for run in runs)) for path in runs[0] if all(path in run for run in runs)},
        may_differ=drew_random_numbers or operators.follow_the_batch or torch.int8 in dtypes,
        coarsest=torch.bfloat16 if torch.bfloat16 in dtypes else torch.float16,  # which has the digits of TF32
    )


class _WithoutDropout(TorchDispatchMode):
    """Turns dropout off, and notes what ran. Evaluation mode would also hide the code that only training runs."""

    supports_higher_order_operators = True

    def __init__(self, is_on_all_ranks: bool) -> None:
        super().__init__()
        self.is_on_all_ranks = is_on_all_ranks
        self.dtypes: set[torch.dtype] = set()
        self.follow_the_batch = False  # whether an operator's results may rightly depend on the other rows
        self.masks = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # cuDNN refuses to make a dropout state for no dropout.
        if not isinstance(function, torch._ops.OpOverload) or "init_dropout_state" in function.name():
            return function(*args, **kwargs or {})
        if "c10d" in function.namespace and not self.is_on_all_ranks:
            raise RuntimeError("it talks to other ranks, which may not be making a trial")
        name, names = function.overloadpacket.__name__, [each.name for each in function._schema.arguments]
        if name == "bernoulli_" and self.masks < MOST_MASKS:
            self.masks += 1
            return args[0].fill_(1)
        off = {"dropout": 0.0, "dropout_p": 0.0} | ({"train": False} if "dropout" in name else {})
        args = [off.get(key, value) for key, value in zip(names, args, strict=False)]
        kwargs = {key: off.get(key, value) for key, value in (kwargs or {}).items()}
        self.follow_the_batch |= _follows_the_batch(name, dict(zip(names, args, strict=False)))
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
        return result


def _follows_the_batch(operator: str, arguments: Mapping[str, Any]) -> bool:
    """Batch norm that could not be turned off does. So do quantising, and attention that drops the padding."""
    if "batch_norm" in operator and "no_training" not in operator and "input" in arguments:
        return arguments.get("training", True) and len(arguments["input"]) > 1  # instance norm passes one row
    return any(word in operator for word in ("quant", "_fq_", "scaled_mm", "nested_tensor"))
