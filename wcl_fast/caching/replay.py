"""The replay of one pass: sending the gradients of the whole batch's outputs through its encoder, and checking it."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from wcl_fast.caching import inputs, rounding, sharding
from wcl_fast.caching.drift import Drift
from wcl_fast.caching.outputs import Output
from wcl_fast.caching.passes import Pass
from wcl_fast.caching.scalars import GradientComparison
from wcl_fast.caching.state import State
from wcl_fast.caching.sums import DirectSums


class _Target(NamedTuple):
    """An output that the loss sends a gradient. One number is held as a batch of one row."""

    output: Output
    whole: Tensor
    gradient: Tensor

    def as_rows(self, tensor: Tensor) -> Tensor:
        with torch.enable_grad():
            return tensor if self.output.has_rows else tensor[None]


class Replay:
    """`wholes` and `gradients` have an entry for each output of the pass."""

    def __init__(
        self,
        first_run: Pass,
        wholes: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        stand_ins: Mapping[Tensor, Tensor],
    ) -> None:
        self.first_run, self.stand_ins = first_run, stand_ins
        # A frozen teacher's outputs may differ in the replay, since no gradient goes through them.
        self.targets = [
            _Target(output, whole, gradient) if output.has_rows else _Target(output, whole[None], gradient[None])
            for output, whole, gradient in zip(first_run.layout.outputs, wholes, gradients, strict=True)
            if gradient is not None and any(output.had_graphs)
        ]
        self.starts = list(accumulate(first_run.layout.rows, initial=0))
        self.is_sharded = any(map(sharding.is_sharded, first_run.modules))
        self.drifts = self._new_drifts()
        numbers = [each for each in self.targets if not each.output.has_rows and len(first_run.micro_batches) > 1]
        self.comparison = GradientComparison(
            " or ".join(each.output.name for each in numbers),
            {each.output.path: each.gradient[0] for each in numbers},
            set(stand_ins.values()),
        )

    def run(self) -> None:
        if not self.targets:
            return
        self.first_run.start.restore()
        direct_sums = DirectSums(sharding.gradient_holders(self.first_run.modules), set(self.stand_ins.values()))
        try:
            with self.first_run.lazy_layers.replaying():
                for number in range(len(self.first_run.micro_batches)):
                    self._run_one(number, direct_sums)
        finally:
            direct_sums.give_back()
        for number in self.comparison.missing():
            run = self._forward(number)
            with self.first_run.autocast.suspended():
                self.comparison.add_by_backward(number, run, sharding.gradient_holders(self.first_run.modules))

    def _run_one(self, number: int, direct_sums: DirectSums) -> None:
        run = self._forward(number)
        roots, shares = [], []
        with self.first_run.autocast.suspended():
            if not self.is_sharded:  # FSDP follows each backward pass, and takes only one for each forward pass
                self.comparison.add_if_graph_survives(number, run)
            for target, drift in zip(self.targets, self.drifts, strict=True):
                if number and not target.output.has_rows:
                    continue  # it is the same in every micro-batch, so the first takes its whole gradient
                replayed, rows = target.as_rows(run[target.output.path]), self._rows(target, number)
                drift.add(number, target.whole[rows], replayed, target.gradient[rows])
                if target.output.had_graphs[number]:
                    roots.append(replayed)
                    shares.append(target.gradient[rows])
            if roots:
                direct_sums.search(roots)
                self._backward(roots, shares)
                direct_sums.collect()

    def _rows(self, target: _Target, number: int) -> slice:
        return slice(self.starts[number], self.starts[number + 1]) if target.output.has_rows else slice(1)

    def _new_drifts(self) -> list[Drift]:
        return [Drift(target.output.name, target.whole, self.first_run.modules) for target in self.targets]

    def _forward(self, number: int) -> dict[str, Tensor]:
        with torch.enable_grad(), self.first_run.autocast.resumed():
            run = self.first_run.run(self.first_run.micro_batches[number], self.stand_ins)
        for output, _, _ in self.targets:
            if not isinstance(run.get(output.path), Tensor):
                raise RuntimeError(f"the replay did not return {output.name}, which the first run did")
            if output.had_graphs[number] and not run[output.path].requires_grad:
                raise RuntimeError(
                    f"{output.name} had a graph in the first run, and has none in the replay. "
                    "An encoder must compute its result each time, and not remember it"
                )
        return run

    def _backward(self, roots: list[Tensor], shares: list[Tensor]) -> None:
        try:
            torch.autograd.backward(roots, shares)
        except RuntimeError as error:
            if "a second time" in str(error):
                error.add_note(
                    f"{self.first_run.name} uses one tensor with a graph in several micro-batches. "
                    "Compute it in each forward pass, or give it to the encoder as an input"
                )
            raise

    def check(self) -> None:
        """Raise unless the gradients are those of the first run. This waits for the device."""
        if not self.targets:
            return
        drifted = [drift for drift in self.drifts if drift.excess(torch.float32) > 1]
        for drift in drifted:
            drift.check_within_rounding_to(torch.bfloat16)  # nothing rounds more coarsely
        if drifted and self.first_run.checksums.changed():
            raise drifted[0].error("comes from inputs or parameters that have changed since the call")
        self.comparison.check()
        if self._on_any_rank(bool(drifted)):
            with rounding.in_a_fixed_order():
                self._show_that_rounding_is_the_cause(drifted)

    def _show_that_rounding_is_the_cause(self, drifted: list[Drift]) -> None:
        """Two more runs of one micro-batch must agree in a fixed order or, failing that, in float32."""
        number = drifted[0].worst_micro_batch() if drifted else 0
        modules, devices = self.first_run.modules, self.first_run.devices
        dtypes = {torch.float32, *(target.whole.dtype for target in self.targets if target.whole.element_size() == 2)}
        with self.first_run.autocast.resumed(), rounding.noting_dtypes(modules, devices, dtypes):
            noisy = self._differences_between_two_runs(number, self.stand_ins)
        for drift in drifted:
            drift.check_within_rounding_to(max(dtypes, key=lambda dtype: torch.finfo(dtype).eps))
        if not self._on_any_rank(bool(noisy)):
            return
        tensors = inputs.tensors(self.first_run.micro_batches[number].inputs)
        wide_inputs = {tensor: rounding.widened(self.stand_ins.get(tensor, tensor)) for tensor in tensors}
        try:
            with rounding.in_float32(modules, devices):
                noisy = self._differences_between_two_runs(number, wide_inputs)
        except RuntimeError as error:
            finding = "differs slightly, and cannot be computed in float32 to show that rounding is the cause"
            raise (noisy or self.drifts)[0].error(finding) from error
        if noisy:
            raise noisy[0].error("differs from run to run even in float32")

    def _differences_between_two_runs(self, number: int, stand_ins: Mapping[Tensor, Tensor]) -> list[Drift]:
        state, runs = State(self.first_run.modules, self.first_run.devices), []
        for _ in range(2):
            state.restore()
            runs.append(self._run_without_gradient(number, stand_ins))
        drifts = self._new_drifts()
        with self.first_run.autocast.suspended():
            for target, drift, first, second in zip(self.targets, drifts, *runs, strict=True):
                drift.add(number, first, second, target.gradient[self._rows(target, number)])
        return [drift for drift in drifts if drift.excess(torch.float32) > 1]

    def _run_without_gradient(self, number: int, stand_ins: Mapping[Tensor, Tensor]) -> list[Tensor]:
        with torch.enable_grad():
            run = self.first_run.run(self.first_run.micro_batches[number], stand_ins)
        results = [run[target.output.path] for target in self.targets]
        if self.is_sharded:  # FSDP frees its gathered parameters in a backward pass, and would else keep stale ones
            roots = [result for result in results if result.requires_grad]
            with self.first_run.autocast.suspended():
                torch.autograd.backward(roots, [torch.zeros_like(root) for root in roots])
        return [target.as_rows(result.detach().clone()) for target, result in zip(self.targets, results, strict=True)]

    def _on_any_rank(self, condition: bool) -> bool:
        """Among the ranks that must make the same forward passes."""
        return bool(sharding.exchange_counts(self.first_run.modules, self.first_run.devices, int(condition)).most)
