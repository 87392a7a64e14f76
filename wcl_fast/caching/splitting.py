"""Finding the outputs that count or mix rows, and so would be different if the batch ran at once.

Equal micro-batches cannot show those. Their rows × rows logits look like embeddings, and their counts like a constant.
A `trial` shows them. It is repeated ever more rarely, since a layer whose weights start at 0 mixes nothing at first.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from wcl_fast.caching import inputs, outputs, scalars, sharding, trial
from wcl_fast.caching.drift import Drift
from wcl_fast.caching.encoding import Encoding
from wcl_fast.caching.rounding import Checksums
from wcl_fast.caching.trial import Results, Trial

CALLS_WITH_A_TRIAL = {4**power for power in range(16)}
MOST_DRIFT = 4  # times what rounding explains between two runs of one size, since other sizes take other kernels

_OWN_SPLIT = "If it should see one micro-batch at a time, pass a list of wcl_fast.caching.MicroBatch"
_MIXES = f"mixes or counts the rows of one micro-batch. Do that in loss_fn. {_OWN_SPLIT}"
_COUNTS = f"is one number for the whole batch, but depends on the rows. {scalars.REMEDY}"
_UPDATES = (
    "comes from a forward pass that changes a frozen parameter, and would do so for each micro-batch. "
    "Make a momentum update outside the encoder"
)
_MAY_MIX = f"may pair only the rows of one micro-batch. Choose another micro_batch. {_OWN_SPLIT}"
_MAY_COUNT = (
    f"is one number for the whole batch, and may count only one micro-batch. {scalars.REMEDY}. "
    "If it is a constant or a parameter, read it there"
)


@dataclass
class _Verdicts:
    """Of the latest trial of one use of an encoder, by path. An output that it could not judge is in neither."""

    refused: dict[str, str] = field(default_factory=dict)
    cleared: set[str] = field(default_factory=set)
    obstacle: str = ""  # why the trial could not be made


@dataclass
class _Use:
    calls: int = 0
    verdicts: _Verdicts = field(default_factory=_Verdicts)


_remembered: WeakKeyDictionary[nn.Module, dict[int, _Use]] = WeakKeyDictionary()


def refusals(encoding: Encoding, run: outputs.Run) -> dict[str, str]:
    """By path, the outputs that the loss must not use, and why. `run` is the first micro-batch's."""
    if len(encoding.micro_batches) == 1:
        return {}
    doubts = _doubts(run, encoding.rows)
    uses = _remembered.setdefault(_last_layer(encoding), {})
    use = uses.setdefault(_key_of_use(encoding, run, doubts), _Use())
    use.calls += 1
    # The user's own micro-batches may mix their rows, so only a doubt is worth a trial.
    is_due = use.calls in CALLS_WITH_A_TRIAL and bool(doubts or not encoding.is_split_by_user)
    if sharding.exchange_counts(encoding.modules, encoding.devices, int(is_due)).most:
        use.verdicts = _judge(encoding)
    excused = {path for path, doubt in doubts.items() if doubt == _MAY_MIX and encoding.is_split_by_user}
    standing = doubts.keys() - use.verdicts.cleared - excused
    return {path: doubts[path] + use.verdicts.obstacle for path in standing} | use.verdicts.refused


def forget(encoding: Encoding) -> None:
    """After an error, the encoder may be mended."""
    _remembered.pop(_last_layer(encoding), None)


def _last_layer(encoding: Encoding) -> nn.Module:
    """It stands for the encoder, since the module around the layers is often made anew for each step."""
    return next((each for each in reversed(encoding.modules) if each._parameters), encoding.modules[-1])


def _key_of_use(encoding: Encoding, run: outputs.Run, doubts: Mapping[str, str]) -> int:
    """Tells one use of an encoder from another. A switch, such as `mode="logits"`, may change its outputs."""
    settings = [getattr(encoding.encoder, "__func__", None), encoding.is_split_by_user, *run, *doubts]
    settings += inputs.values(encoding.micro_batches[0].inputs)
    for module in encoding.modules:
        settings += [type(module).__qualname__, *(x for name, x in vars(module).items() if not name.startswith("_"))]
    switches = [x for x in settings if isinstance(x, str | bool)]
    functions = [x.__code__ for x in settings if isinstance(x, FunctionType)]
    return hash((*switches, *functions))


def _doubts(run: outputs.Run, rows: Sequence[int]) -> dict[str, str]:
    """The outputs that only a trial can clear, each with the reason to refuse it otherwise."""
    doubts = {}
    for path, tensor in outputs.tensors(run).items():
        if outputs.have_rows([tensor], rows[:1]):
            if len(set(rows)) == 1 and rows[0] in tensor.shape[1:]:
                doubts[path] = _MAY_MIX
        elif tensor.numel() == 1 and not outputs.had_graph(run, path) and scalars.is_whole(tensor):
            doubts[path] = _MAY_COUNT
    return doubts


def _judge(encoding: Encoding) -> _Verdicts:
    modules, parts = encoding.modules, trial.parts_of(encoding)
    if not sharding.exchange_counts(modules, encoding.devices, int(parts is not None)).fewest or parts is None:
        return _Verdicts(obstacle=". A MicroBatch of this layout cannot be split to find out")
    unsharded = [x for module in modules if not sharding.is_sharded(module) for x in module.parameters(recurse=False)]
    frozen = Checksums([], [parameter for parameter in unsharded if not parameter.requires_grad])
    try:
        found = trial.run(encoding, parts)
    except Exception as error:
        if not any(map(sharding.is_sharded, modules)):
            return _Verdicts(obstacle=f". Running the encoder on other rows to find out raised {error!r}")
        sizes = sorted({part.rows for part in parts})
        error.add_note(f"Gradient caching ran {encoding.name} on {sizes} rows, to see if it mixes them. {_OWN_SPLIT}")
        raise
    if frozen.changed():
        return _Verdicts(dict.fromkeys(found.results, _UPDATES))
    compares_rows = not (encoding.is_split_by_user or found.may_differ)
    refused, judged = {}, set()
    with encoding.autocast.suspended():
        for path, results in found.results.items():
            if outputs.have_rows([results.whole, results.head, results.tail], [part.rows for part in parts]):
                judged.add(path)
                if _shape_follows_rows(results) or (compares_rows and _rows_change(results, found, modules)):
                    refused[path] = _MIXES
            elif all(each.numel() == 1 for each in results):
                judged.add(path)
                if not scalars.are_equal(results):
                    refused[path] = _COUNTS
    return _Verdicts(refused, cleared=judged - set(refused))


def _shape_follows_rows(results: Results) -> bool:
    """Padding does not count: in each dimension, one of the parts has the longest row."""
    sizes = zip(results.whole.shape[1:], results.head.shape[1:], results.tail.shape[1:], strict=False)
    return any(whole not in (head, tail) for whole, head, tail in sizes)


def _rows_change(results: Results, found: Trial, modules: Sequence[nn.Module]) -> bool:
    """Whether a part's rows change without the others, though they stay the same in a second run with them."""
    results = Results(*(torch.view_as_real(x) if x.is_complex() else x for x in results))

    def differ(expected: Tensor, rows: Tensor, most_drift: float) -> bool:
        if not expected.is_floating_point():  # rounding may change a few, as of an argmax
            return bool(2 * (expected != rows).sum() > expected.numel())
        drift = Drift("", results.whole, modules)
        drift.add(0, expected, rows, torch.ones_like(expected))
        return drift.excess(found.coarsest) > most_drift

    if results.repeat.shape != results.whole.shape or differ(results.whole, results.repeat, 1):
        return False
    in_the_whole = results.whole.split([len(results.head), len(results.tail)])
    pairs = zip(in_the_whole, (results.head, results.tail), strict=True)
    return any(expected.shape == rows.shape and differ(expected, rows, MOST_DRIFT) for expected, rows in pairs)
