"""The replay of one pass: sending the gradients of the whole batch's outputs through its encoder."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from wcl_fast.caching import sharding
from wcl_fast.caching.drift import Drift, Rounding
from wcl_fast.caching.outputs import Run
from wcl_fast.caching.passes import Pass
from wcl_fast.caching.scalars import GradientComparison
from wcl_fast.caching.sums import DirectSums

Check = Drift | GradientComparison


class Replay:
    """`wholes` and `gradients` have an entry for each output of the pass. The dicts here are keyed by its index."""

    def __init__(
        self,
        first_run: Pass,
        wholes: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        stand_ins: Mapping[Tensor, Tensor],
    ) -> None:
        self.first_run, self.stand_ins = first_run, stand_ins
        self.outputs = first_run.layout.outputs
        trained = [any(output.had_graphs) for output in self.outputs]
        # A frozen teacher's outputs may differ in the replay, since no gradient goes through them.
        self.gradients = {index: each for index, each in enumerate(gradients) if each is not None and trained[index]}
        twins, modules = set(stand_ins.values()), first_run.modules
        self.direct_sums = DirectSums(sharding.gradient_holders(modules), twins)
        # FSDP follows each backward pass through its modules, so it gets no extra one for a comparison.
        compares = not any(map(sharding.is_sharded, modules))

        self.drifts: dict[int, Drift] = {}
        self.comparisons: dict[int, GradientComparison] = {}
        dtypes = _dtypes(first_run)
        for index in self.gradients:
            name, whole, has_rows = self.outputs[index].name, wholes[index], self.outputs[index].has_rows
            self.drifts[index] = Drift(name, whole if has_rows else whole[None], Rounding.of(whole, dtypes, modules))
            if len(first_run.micro_batches) > 1 and not has_rows:
                self.comparisons[index] = GradientComparison(name, twins, compares)

    def run(self) -> list[Check]:
        """Returns what must be checked before the gradients are used. Those checks wait for the device."""
        if not self.gradients:
            return []
        self.first_run.start.restore()
        start = 0
        try:
            with self.first_run.lazy_layers.replaying():
                for number, micro_batch in enumerate(self.first_run.micro_batches):
                    self._run_one(number, slice(start, start + micro_batch.rows))
                    start += micro_batch.rows
        finally:
            self.direct_sums.give_back()
        return [*self.drifts.values(), *self.comparisons.values()]

    def _run_one(self, number: int, rows: slice) -> None:
        run = self._forward(number)
        roots, shares = [], []
        with self.first_run.autocast.suspended():
            for index, gradient in self.gradients.items():
                output = run[self.outputs[index].path]
                if index in self.comparisons:
                    self.comparisons[index].add(output)
                if self.outputs[index].has_rows:
                    share = gradient[rows]
                    self.drifts[index].add(output, rows, share)
                elif number == 0:  # the number is the same in every micro-batch, so the first takes its whole gradient
                    share = gradient
                    self.drifts[index].add(output[None], slice(1), share[None])
                else:
                    continue
                if self.outputs[index].had_graphs[number]:
                    roots.append(output)
                    shares.append(share)
            if roots:
                self._backward(roots, shares)

    def _forward(self, number: int) -> Run:
        with torch.enable_grad(), self.first_run.autocast.resumed():
            run = self.first_run.run(self.first_run.micro_batches[number], self.stand_ins)
        for index in self.gradients:
            output = self.outputs[index]
            if not isinstance(run.get(output.path), Tensor):
                raise RuntimeError(f"the replay did not return {output.name}, which the first run did")
            if output.had_graphs[number] and not run[output.path].requires_grad:
                raise RuntimeError(
                    f"{output.name} had a graph in the first run, and has none in the replay. "
                    "An encoder must compute its result each time, and not remember it"
                )
        return run

    def _backward(self, roots: list[Tensor], shares: list[Tensor]) -> None:
        self.direct_sums.search(roots)
        try:
            torch.autograd.backward(roots, shares)
        except RuntimeError as error:
            if "a second time" in str(error):
                error.add_note(
                    f"{self.first_run.name} uses one tensor with a graph in several micro-batches. "
                    "Compute it in each forward pass, or give it to the encoder as an input"
                )
            raise
        self.direct_sums.collect()


def _dtypes(first_run: Pass) -> set[torch.dtype]:
    """Those of the encoder's parameters and of autocast. Quantised weights are computed with in one of the others."""
    parameters = [parameter for module in first_run.modules for parameter in module.parameters(recurse=False)]
    dtypes = {*(parameter.dtype for parameter in parameters), *first_run.autocast.dtypes.values()}
    return {dtype for dtype in dtypes if dtype is not None and dtype.is_floating_point and dtype.itemsize > 1}
