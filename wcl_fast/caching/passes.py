"""One encoder on one batch: its micro-batches, and their first run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from wcl_fast.caching import inputs, outputs, sharding, splitting
from wcl_fast.caching.inputs import Inputs, MicroBatch
from wcl_fast.caching.lazy import LazyLayers
from wcl_fast.caching.outputs import Layout, Run
from wcl_fast.caching.rounding import Checksums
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
        self.batch, self.is_split_by_user = batch, inputs.is_split(batch)
        self.micro_batches = self._split(batch, micro_batch)
        self.autocast = Autocast(self.devices)

    def _split(self, batch: Any, micro_batch: int) -> list[MicroBatch]:
        if not self.is_split_by_user:
            rows = inputs.count_rows(batch)
            count = sharding.exchange_counts(self.modules, self.devices, max(1, -(-rows // micro_batch))).most
            return inputs.split(batch, [rows // count + (number < rows % count) for number in range(count)])
        counts = sharding.exchange_counts(self.modules, self.devices, len(batch))
        if counts.fewest != counts.most:
            raise ValueError(
                f"{self.name} talks to the other ranks in each forward pass, so all must give it equally many "
                f"MicroBatch entries, got from {counts.fewest} to {counts.most}"
            )
        if (largest := max(each.rows for each in batch)) > micro_batch:
            raise ValueError(f"micro_batch is {micro_batch}, but {self.name} has a MicroBatch of {largest} rows")
        return list(batch)

    def run(self, micro_batch: MicroBatch, stand_ins: Mapping[Tensor, Tensor]) -> Run:
        return outputs.unpack(inputs.call(self.encoder, micro_batch.inputs, stand_ins))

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
        runs = [outputs.without_graph(self.run(micro_batch, {})) for micro_batch in self.micro_batches]
        refusals = splitting.refusals(self, runs[0])
        with self.autocast.suspended():
            self.layout = Layout(self.name, runs, [each.rows for each in self.micro_batches], refusals)
            return self.layout.join(runs)

    def record_checksums(self) -> None:
        is_trained = any(any(output.had_graphs) for output in self.layout.outputs)
        self.checksums = Checksums(self.modules, self.input_tensors()) if is_trained else Checksums([], [])

    def input_tensors(self) -> list[Tensor]:
        return [tensor for micro_batch in self.micro_batches for tensor in inputs.tensors(micro_batch.inputs)]


def _devices(module: nn.Module, batch: Any) -> set[torch.device]:
    parts = [each.inputs for each in batch] if inputs.is_split(batch) else [batch]
    tensors = [tensor for part in parts for tensor in inputs.tensors(part)]
    devices = {tensor.device for tensor in (*tensors, *module.parameters(), *module.buffers())}
    devices |= sharding.compute_devices(list(module.modules()))
    for each in module.modules():
        if isinstance(each, nn.DataParallel):
            devices |= {torch.device(each.src_device_obj.type, index) for index in each.device_ids}
    return devices
