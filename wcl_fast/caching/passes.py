"""The first run of one encoder on one batch, and what its replay needs of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from wcl_fast.caching import inputs, outputs, splitting
from wcl_fast.caching.encoding import Encoding
from wcl_fast.caching.lazy import LazyLayers
from wcl_fast.caching.outputs import Layout
from wcl_fast.caching.rounding import Checksums
from wcl_fast.caching.state import State


class Pass(Encoding):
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
            self.layout = Layout(self.name, runs, self.rows, refusals)
            return self.layout.join(runs)

    def record_checksums(self) -> None:
        is_trained = any(any(output.had_graphs) for output in self.layout.outputs)
        self.checksums = Checksums(self.modules, self.input_tensors()) if is_trained else Checksums([], [])

    def input_tensors(self) -> list[Tensor]:
        return [tensor for micro_batch in self.micro_batches for tensor in inputs.tensors(micro_batch.inputs)]
