"""The instructions that the runner knows. Importing a module registers its forms."""

from tests.ptx_runner.instructions import floating, integer, moves, synchronise, tensor_cores, transfers

__all__ = ["floating", "integer", "moves", "synchronise", "tensor_cores", "transfers"]
