"""Making all the micro-batches look to DistributedDataParallel like one forward and one backward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel


class Replicas:
    """A DDP wrapper. It is inside an encoder, or it is `enclosing`: its forward pass made the call, as in Lightning."""

    def __init__(self, wrapper: DistributedDataParallel, *, enclosing: bool) -> None:
        self.wrapper, self.enclosing = wrapper, enclosing
        self.synchronises = wrapper.require_backward_grad_sync  # as ever, `no_sync` counts at the forward pass
        self.parameters: list[Tensor] = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]

    @property
    def counts_gradients(self) -> bool:
        """Whether it would take a micro-batch's gradient for the whole batch's."""
        return self.enclosing or self.wrapper.static_graph

    @property
    def _records_graph(self) -> bool:
        """With `static_graph`, the first backward pass records the graph, and reduces when it is over."""
        return self.wrapper.static_graph and not self.wrapper._static_graph_delay_allreduce_enqueued

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Forward passes in here do not ask for a reduction."""
        wrapper = self.wrapper
        with ExitStack() as stack:
            stack.enter_context(wrapper.no_sync())
            if self._records_graph:
                stack.enter_context(_setting(wrapper, "_static_graph_delay_allreduce_enqueued", True))
            yield

    def expect_gradients(self) -> None:
        """Have it reduce the gradients that the running backward pass is about to deliver."""
        wrapper = self.wrapper
        if not (self.synchronises or self._records_graph):  # recording cannot wait, and an early average does no harm
            return
        with torch.enable_grad(), _setting(wrapper, "require_backward_grad_sync", True):
            wrapper._pre_forward(None)
            # The reducer looks in these tensors' graphs for the parameters that the backward pass will visit.
            searches = wrapper.find_unused_parameters and not wrapper.static_graph
            wrapper.reducer.prepare_for_backward([p.view_as(p) for p in self.parameters] if searches else [])
        wrapper.require_forward_param_sync = True
        if self._records_graph:
            Variable._execution_engine.queue_callback(wrapper.reducer._delay_all_reduce)
            wrapper._static_graph_delay_allreduce_enqueued = True

    def finish_backward(self) -> None:
        """DDP sorts its buckets after its first reduction. It cannot once an enclosing forward pass has ended."""
        if self.enclosing:
            self.wrapper.reducer._rebuild_buckets()


def find_replicas(modules: list[nn.Module]) -> list[Replicas]:
    found = [Replicas(module, enclosing=False) for module in modules if isinstance(module, DistributedDataParallel)]
    running = DistributedDataParallel._get_active_ddp_module()
    if running is not None:
        found.append(Replicas(running, enclosing=True))
    return found


@contextmanager
def _setting(wrapper: DistributedDataParallel, flag: str, value: bool) -> Iterator[None]:
    before = getattr(wrapper, flag)
    setattr(wrapper, flag, value)
    try:
        yield
    finally:
        setattr(wrapper, flag, before)
