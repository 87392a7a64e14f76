"""All that one call leaves for the next, apart from the back ends' cached plans and what is known of a GPU."""

from typing import Any, Protocol

from torch import nn

from wcl_fast._call.call import Kind


class Observer(Protocol):
    def note_call(self, loss: str, arguments: dict[str, Any], kind: Kind) -> None:
        """A public function has accepted these arguments, which are all given by keyword."""

    def note_module(self, module: nn.Module) -> None:
        """A module may be about to change its buffers."""


# Where `check` and `tune` listen in on the losses. While neither runs, a loss pays for one test of an empty list.
observers: list[Observer] = []

# The kinds of the calls on one rank that have passed their checks, so that the next such call can skip them.
kinds: dict[Any, Kind] = {}
MOST_KINDS = 256
