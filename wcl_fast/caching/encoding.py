"""One encoder, and one batch in its micro-batches."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wcl_fast.caching import inputs, outputs, sharding
from wcl_fast.caching.inputs import Inputs, MicroBatch
from wcl_fast.caching.outputs import Run
from wcl_fast.caching.state import Autocast

Encoder = Callable[..., Any]


class Encoding:
    def __init__(self, name: str, encoder: Encoder, batch: Inputs, micro_batch: int) -> None:
        module = encoder if isinstance(encoder, nn.Module) else getattr(encoder, "__self__", None)
        if not isinstance(module, nn.Module):
            # A plain function would hide its parameters, its batch norms and its DDP wrapper.
            raise TypeError(f"an encoder must be a torch.nn.Module or a method of one, got {type(encoder).__name__}")
        self.name, self.encoder = f"{name} ({type(module).__name__})", encoder
        self.modules = list(module.modules())
        self.devices = _devices(module, batch)
        self.batch, self.is_split_by_user, self.most_rows = batch, inputs.is_split(batch), micro_batch
        self.micro_batches = self._split(batch, micro_batch)
        self.rows = [each.rows for each in self.micro_batches]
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


def _devices(module: nn.Module, batch: Any) -> set[torch.device]:
    parts = [each.inputs for each in batch] if inputs.is_split(batch) else [batch]
    tensors = [tensor for part in parts for tensor in inputs.tensors(part)]
    devices = {tensor.device for tensor in (*tensors, *module.parameters(), *module.buffers())}
    devices |= sharding.compute_devices(list(module.modules()))
    for each in module.modules():
        if isinstance(each, nn.DataParallel):
            devices |= {torch.device(each.src_device_obj.type, index) for index in each.device_ids}
    return devices
