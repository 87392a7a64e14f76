"""One encoder on one batch: its first run, and its replay."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from wcl_fast.caching import inputs, outputs, sharding
from wcl_fast.caching.drift import Drift
from wcl_fast.caching.inputs import Inputs, MicroBatch
from wcl_fast.caching.outputs import Outputs
from wcl_fast.caching.state import Autocast, State

Encoder = Callable[..., Any]


class Pass:
    """An encoder and its inputs in micro-batches."""

    def __init__(self, name: str, encoder: Encoder, batch: Inputs, micro_batch: int) -> None:
        module = encoder if isinstance(encoder, nn.Module) else getattr(encoder, "__self__", None)
        if not isinstance(module, nn.Module):
            # A plain function would hide its parameters, its batch norms and its DDP wrapper.
            raise TypeError(f"an encoder must be a torch.nn.Module or a method of one, got {type(encoder).__name__}")
        self.name, self.encoder = f"{name} ({type(module).__name__})", encoder
        self.modules = list(module.modules())
        self.devices = _devices(module, batch)
        self.micro_batches = self._split(batch, micro_batch)
        self.autocast = Autocast(self.devices)

    def _split(self, batch: Any, micro_batch: int) -> list[MicroBatch]:
        if not inputs.is_split(batch):
            rows = inputs.count_rows(batch)
            counts = sharding.exchange_counts(self.modules, self.devices, max(1, -(-rows // micro_batch)))
            return inputs.split(batch, rows, counts.most)
        counts = sharding.exchange_counts(self.modules, self.devices, len(batch))
        if counts.fewest != counts.most:
            raise ValueError(
                f"{self.name} talks to the other ranks in each forward pass, so all must give it equally many "
                f"MicroBatch entries, got from {counts.fewest} to {counts.most}"
            )
        if (largest := max(each.rows for each in batch)) > micro_batch:
            raise ValueError(f"micro_batch is {micro_batch}, but {self.name} has a MicroBatch of {largest} rows")
        return list(batch)

    def _run(self, micro_batch: MicroBatch, stand_ins: Mapping[Tensor, Tensor]) -> Outputs:
        return Outputs.of(inputs.call(self.encoder, micro_batch.inputs, stand_ins), self.name)

    def record_start(self, devices: set[torch.device]) -> None:
        self.start = State(self.modules, devices)
        self.start.random.restore()  # setting the state reseeds cuDNN's RNN dropout, so both runs must set it

    def embed(self) -> list[Tensor]:
        """The first run. Returns the whole batch's output tensors, without a graph.

        It leaves gradients enabled, as the replay has them. Under `no_grad`, attention and `torch.compile` may choose
        other kernels, with other roundings and other dropout masks.
        """
        runs = [self._embed_one(micro_batch) for micro_batch in self.micro_batches]
        for run in runs:
            runs[0].check_matches(run)
        self.layout = replace(runs[0], tensors=[])
        self.had_graphs = [run.have_graphs for run in runs]  # for each micro-batch, for each output
        rows = [micro_batch.rows for micro_batch in self.micro_batches]
        self.has_rows, self.ambiguous_outputs, wholes = [], [], []
        for name, *parts in zip(self.layout.names, *(run.tensors for run in runs), strict=True):
            self.has_rows.append(outputs.has_rows(name, parts, rows))
            if len(parts) > 1 and set(rows) == {1} and parts[0].shape == (1,):
                self.ambiguous_outputs.append(name)
            with self.autocast.suspended():
                wholes.append(outputs.concatenate(name, parts) if self.has_rows[-1] else parts[0])
        return wholes

    def _embed_one(self, micro_batch: MicroBatch) -> Outputs:
        run = self._run(micro_batch, {})
        # The copy lets go of whatever an output is a view of, such as all tokens behind a class token.
        return replace(run, tensors=[tensor.detach().clone() for tensor in run.tensors])

    def replay(
        self, wholes: Sequence[Tensor], gradients: Sequence[Tensor | None], stand_ins: Mapping[Tensor, Tensor]
    ) -> list[Drift]:
        """Send the gradients of the whole batch's outputs through the encoder. Returns how far each has drifted."""
        trained = [any(flags) for flags in zip(*self.had_graphs, strict=True)]
        wanted = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        if not any(trained[index] for index in wanted):
            return []
        drifts = {
            index: Drift(
                self.layout.names[index], wholes[index], has_rows=self.has_rows[index], autocast=self.autocast.enabled
            )
            for index in wanted
            if trained[index] or not self.has_rows[index]  # a frozen teacher's rows may differ: no gradient uses them
        }
        self.start.restore()
        start = 0
        for number, micro_batch in enumerate(self.micro_batches):
            rows = slice(start, start + micro_batch.rows)
            # An output without rows is the same in every micro-batch, so the first takes its whole gradient.
            shares = {
                index: gradient[rows] if self.has_rows[index] else gradient
                for index, gradient in wanted.items()
                if self.had_graphs[number][index] and (self.has_rows[index] or number == 0)
            }
            self._replay_one(micro_batch, rows, shares, drifts, stand_ins)
            start = rows.stop
        return list(drifts.values())

    def _replay_one(
        self,
        micro_batch: MicroBatch,
        rows: slice,
        shares: dict[int, Tensor],
        drifts: dict[int, Drift],
        stand_ins: Mapping[Tensor, Tensor],
    ) -> None:
        with torch.enable_grad(), self.autocast.resumed():
            run = self._run(micro_batch, stand_ins)
        self.layout.check_matches(run)
        for index, drift in drifts.items():
            drift.add(run.tensors[index], rows)
        for index in shares:
            if not run.have_graphs[index]:
                raise RuntimeError(
                    f"{run.names[index]} had a graph in the first run, and has none in the replay. "
                    "An encoder must compute its result each time, and not remember it"
                )
        if shares:
            self._backward([run.tensors[index] for index in shares], list(shares.values()))

    def _backward(self, roots: list[Tensor], gradients: list[Tensor]) -> None:
        try:
            with self.autocast.suspended():
                torch.autograd.backward(roots, gradients)
        except RuntimeError as error:
            if "a second time" in str(error):
                error.add_note(
                    f"{self.name} uses one tensor with a graph in several micro-batches. "
                    "Compute it in each forward pass, or give it to the encoder as an input"
                )
            raise

    def input_tensors(self) -> list[Tensor]:
        return [tensor for micro_batch in self.micro_batches for tensor in inputs.tensors(micro_batch.inputs)]


def _devices(module: nn.Module, batch: Any) -> set[torch.device]:
    parts = [each.inputs for each in batch] if inputs.is_split(batch) else [batch]
    tensors = [tensor for part in parts for tensor in inputs.tensors(part)]
    devices = {tensor.device for tensor in (*tensors, *module.parameters(), *module.buffers())}
    for each in module.modules():
        if isinstance(each, nn.DataParallel):
            devices |= {torch.device(each.src_device_obj.type, index) for index in each.device_ids}
    return devices
