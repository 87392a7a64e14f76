"""The trial: running a few rows together and in two parts, to find the outputs that count or mix rows.

Equal micro-batches cannot show those. Their rows × rows logits look like embeddings, and their counts like a constant.
The trial is made in evaluation mode, which turns off dropout and batch norm's mixing, and its verdicts are remembered.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from wcl_fast.caching import inputs, outputs, scalars, sharding
from wcl_fast.caching.drift import Drift
from wcl_fast.caching.inputs import MicroBatch
from wcl_fast.caching.state import RandomState, State

if TYPE_CHECKING:
    from wcl_fast.caching.passes import Pass

HEAD_ROWS = 4  # so few that they change much if they depend on the others
MOST_DRIFT = 4  # times what bfloat16 explains. Other sizes take other kernels, and quantised ones differ more

Verdicts = dict[str, str | None]  # for each output that could be judged, why it does not fit together, or None
_OWN_SPLIT = "If it should see one micro-batch at a time, pass a list of wcl_fast.caching.MicroBatch"

# By an encoder's last layer, since the module around it is often made anew for each step.
_remembered: WeakKeyDictionary[nn.Module, dict[object, Verdicts]] = WeakKeyDictionary()


class _Parts(NamedTuple):
    whole: MicroBatch
    head: MicroBatch
    tail: MicroBatch


class _Trial(NamedTuple):
    """One output's tensors. The head and the tail together have the rows of the whole."""

    whole: Tensor
    head: Tensor
    tail: Tensor
    repeat: Tensor  # of the whole


def refusals(first_run: "Pass", run: outputs.Run) -> dict[str, str]:
    """By path, the outputs that would change if the batch ran at once, and why. `run` is the first micro-batch's."""
    if len(first_run.micro_batches) == 1:
        return {}
    found = outputs.tensors(run)
    doubts = _doubts(run, [each.rows for each in first_run.micro_batches])
    known, key = _remembered.setdefault(first_run.modules[-1], {}), _key(first_run, found, doubts)
    is_wanted = key not in known and bool(doubts or not first_run.is_split_by_user)
    if sharding.exchange_counts(first_run.modules, first_run.devices, int(is_wanted)).most:
        known[key] = _verdicts(first_run, found)
    if first_run.is_split_by_user:  # such rows have no whole batch to differ from, unless the trial has found one
        doubts = {path: doubt for path, doubt in doubts.items() if found[path].numel() == 1}
    return {path: reason for path, reason in (doubts | known.get(key, {})).items() if reason}


def forget(first_run: "Pass") -> None:
    """After an error, the encoder may be mended."""
    _remembered.pop(first_run.modules[-1], None)


def _doubts(run: outputs.Run, rows: Sequence[int]) -> dict[str, str]:
    """The outputs that only a trial can clear, each with the reason to refuse it otherwise."""
    doubts = {}
    for path, tensor in outputs.tensors(run).items():
        if tensor.shape[:1] == (rows[0],):
            if len(set(rows)) == 1 and rows[0] in tensor.shape[1:]:
                doubts[path] = f"may pair only the rows of one micro-batch. Choose another micro_batch. {_OWN_SPLIT}"
        elif tensor.numel() == 1 and not outputs.had_graph(run, path) and scalars.is_whole(tensor):
            doubts[path] = (
                f"is one number for the whole batch, and may count only one micro-batch. {scalars.REMEDY}. "
                "If it is a constant or a parameter, read it there"
            )
    return doubts


def _key(first_run: "Pass", found: Mapping[str, Tensor], doubts: Mapping[str, str]) -> object:
    """What tells one use of an encoder from another. A switch, such as `mode="logits"`, may change its outputs."""
    root, method = first_run.modules[0], getattr(first_run.encoder, "__name__", None)
    settings = [*vars(root).values(), *inputs.values(first_run.micro_batches[0].inputs)]
    switches = tuple(each for each in settings if isinstance(each, str | bool | None))
    return type(root), method, len(first_run.modules), switches, first_run.is_split_by_user, (*found,), (*doubts,)


def _parts(first_run: "Pass") -> _Parts | None:
    """The first micro-batch, or two rows if it has one. A layout of the user's own may not split."""
    first = first_run.micro_batches[0]
    if first_run.is_split_by_user:
        if first.rows < 2 or inputs.lengths(first.inputs) != {first.rows}:
            return None
        batch, rows = first.inputs, first.rows
    else:
        batch, rows = first_run.batch, sum(each.rows for each in first_run.micro_batches)
    size = min(max(first.rows, 2), rows)
    head = min(size // 2, HEAD_ROWS)
    return _Parts(
        inputs.split(batch, [size, rows - size])[0], *inputs.split(batch, [head, size - head, rows - size])[:2]
    )


def _verdicts(first_run: "Pass", found: Mapping[str, Tensor]) -> Verdicts:
    modules, parts = first_run.modules, _parts(first_run)
    if not sharding.exchange_counts(modules, first_run.devices, int(parts is not None)).fewest or parts is None:
        return {}
    try:
        runs, drew_random_numbers = _run(first_run, parts)
    except Exception as error:
        if not sharding.talks_to_ranks(modules):
            return {}  # it takes one size or one mode only, so each doubt stands
        error.add_note(f"Gradient caching ran {first_run.name} in evaluation mode, on parts of a micro-batch")
        raise
    always_mixes = any(isinstance(module, _BatchNorm) and module.running_mean is None for module in modules)
    compares_rows = not (first_run.is_split_by_user or drew_random_numbers or always_mixes)
    verdicts: Verdicts = {}
    with first_run.autocast.suspended():
        for path, first in found.items():
            trial = _Trial(*(run[path] for run in runs)) if all(path in run for run in runs) else None
            if trial is None or all(each.shape != first.shape for each in trial):
                continue  # it is another output in evaluation mode
            if all(len(x.shape) and len(x) == part.rows for x, part in zip(trial, parts, strict=False)):
                mixes = _shape_follows_rows(trial) or (compares_rows and _rows_change(trial, modules))
                reason = f"mixes or counts the rows of one micro-batch. Do that in loss_fn. {_OWN_SPLIT}"
                verdicts[path] = reason if mixes else None
            elif all(each.numel() == 1 for each in trial):
                reason = f"is one number for the whole batch, but depends on the rows. {scalars.REMEDY}"
                verdicts[path] = None if scalars.are_equal(trial) else reason
    return verdicts


def _run(first_run: "Pass", parts: _Parts) -> tuple[list[dict[str, Tensor]], bool]:
    """The runs in the order of `_Trial`, and whether one drew random numbers. They leave no trace."""
    modules, devices = first_run.modules, first_run.devices
    fits = parts.whole.rows <= first_run.micro_batches[0].rows
    before, runs, drew = State(modules, devices), [], False
    try:
        # Uncompiled, since other sizes would compile anew. Without gradients only where memory may be short.
        with torch.compiler.set_stance("force_eager"), torch.set_grad_enabled(torch.is_grad_enabled() and fits):
            for part in (*parts, parts.whole):
                before.restore()
                for module in filter(_only_reads_its_mode, modules):
                    module.training = False
                runs.append(outputs.tensors(outputs.without_graph(first_run.run(part, {}))))
                drew |= RandomState(modules, devices) != before.random
    finally:
        before.restore()
        torch.clear_autocast_cache()  # its casts may lack a graph
    return runs, drew


def _only_reads_its_mode(module: nn.Module) -> bool:
    """A module with a `train` of its own may merge weights there, or empty a cache that evaluation fills."""
    return isinstance(module, _BatchNorm) or type(module).train is nn.Module.train


def _shape_follows_rows(trial: _Trial) -> bool:
    """Padding does not count: one of the parts has the longest row."""
    return trial.whole.shape[1:] not in (trial.head.shape[1:], trial.tail.shape[1:])


def _rows_change(trial: _Trial, modules: Sequence[nn.Module]) -> bool:
    """Whether the head's rows change without the others, though they stay the same in a second run with them."""
    expected = trial.whole[: len(trial.head)]
    if (
        not expected.is_floating_point()
        or expected.shape != trial.head.shape
        or trial.repeat.shape != trial.whole.shape
    ):
        return False

    def excess(rows: Tensor) -> float:
        drift = Drift("", trial.whole, modules)
        drift.add(0, expected, rows[: len(expected)], torch.ones_like(expected))
        return drift.excess(torch.bfloat16)

    return excess(trial.head) > MOST_DRIFT and excess(trial.repeat) <= 1
