"""One encoder on one batch: its micro-batches, and their first run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from wcl_fast.caching import inputs, outputs, scalars, sharding
from wcl_fast.caching.inputs import Inputs, MicroBatch
from wcl_fast.caching.lazy import LazyLayers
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

    def run(self, micro_batch: MicroBatch, stand_ins: Mapping[Tensor, Tensor]) -> Outputs:
        return Outputs.of(inputs.call(self.encoder, micro_batch.inputs, stand_ins), self.name)

    @contextmanager
    def recording(self, devices: set[torch.device]) -> Iterator[None]:
        """Keep what the replay needs to repeat a first run that is made in here."""
        self.start = State(self.modules, devices)
        self.start.random.restore()  # setting the state reseeds cuDNN's RNN dropout, so both runs must set it
        self.lazy_layers = LazyLayers(self.modules, devices)
        with self.lazy_layers.recording():
            yield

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
        self.varying_scalars: set[int] = set()
        for index, name in enumerate(self.layout.names):
            parts = [run.tensors[index] for run in runs]
            self.has_rows.append(outputs.has_rows(name, parts, rows))
            if len(parts) > 1 and set(rows) == {1} and parts[0].shape == (1,):
                self.ambiguous_outputs.append(name)
            with self.autocast.suspended():
                wholes.append(outputs.concatenate(name, parts) if self.has_rows[-1] else parts[0])
                if not self.has_rows[-1] and scalars.varies(parts):
                    self.varying_scalars.add(index)
        return wholes

    def _embed_one(self, micro_batch: MicroBatch) -> Outputs:
        run = self.run(micro_batch, {})
        # The copy lets go of whatever an output is a view of, such as all tokens behind a class token.
        return replace(run, tensors=[tensor.detach().clone() for tensor in run.tensors])

    def arguments(self, wholes: Sequence[Tensor]) -> list[Any]:
        """What `loss_fn` gets for this pass."""
        usable = [
            scalars.Unusable.named(name) if index in self.varying_scalars else whole
            for index, (name, whole) in enumerate(zip(self.layout.names, wholes, strict=True))
        ]
        return self.layout.arguments(usable)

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
