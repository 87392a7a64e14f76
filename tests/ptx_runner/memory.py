"""Global and shared memory. An access is one address for each of some threads, and a width in bytes."""

import ctypes
from collections.abc import Iterator

import numpy as np
import torch

from tests.ptx_runner.formats import Array
from tests.ptx_runner.races import Clocks, Shadow

SHARED_BASE = 1024  # the driver keeps the first KiB
POISON = 0xFF  # NaN in every floating type
_COPIED, _STORED = 1, 2  # how a cell was last written, if that was since the last proxy fence
_APART = 40  # log2 of the distance between storages, so that no overrun of one lands in another


class Allocation:
    """Bytes `start` to `stop` of `data`, which lies at address `base`. Races are tracked in cells of `cell` bytes."""

    def __init__(self, name: str, data: Array, base: int, start: int, stop: int, cell: int, clocks: Clocks) -> None:
        self.name, self.data, self.base, self.start, self.stop, self.cell = name, data, base, start, stop, cell
        self.clocks, self.reporter = clocks, clocks.reporter
        self.shadow = Shadow(name, len(data) // cell, cell, clocks)

    def locate(self, addresses: Array, width: int, warps: Array) -> tuple[Array, Array, Array]:
        """Check an access. Returns its rows in `rows(width)`, its cells, and the warp of each cell."""
        offsets = addresses - self.base
        for offset in (offsets.min(), offsets.max()):
            if not self.start <= offset <= self.stop - width:
                where = f"{width} bytes at byte {offset - self.start} of {self.name}"
                self.reporter.stop("out of bounds", f"{where}, which has {self.stop - self.start}")
        if (offsets & (width - 1)).any():
            offset = offsets[(offsets % width).argmax()]
            self.reporter.stop("misaligned", f"{width} bytes at byte {offset - self.start} of {self.name}")
        rows, count = offsets // width, width // self.cell
        if count == 1:
            return rows, rows, warps
        return rows, ((rows * count)[:, None] + np.arange(count)).ravel(), warps.repeat(count)

    def rows(self, width: int) -> Array:
        return self.data.view(f"V{width}")

    def load(self, addresses: Array, width: int, warps: Array, atomic: bool = False) -> Array:
        """[threads, width] bytes."""
        rows, cells, warps = self.locate(addresses, width, warps)
        self.before_load(cells)
        self.shadow.read(cells, warps, atomic)
        return self.rows(width).take(rows).view(np.uint8).reshape(-1, width)

    def store(self, addresses: Array, payload: Array, warps: Array) -> None:
        _, cells, warps = self.locate(addresses, payload.shape[1], warps)
        self.before_store(cells)
        self.write(cells, payload, warps)

    def write(self, cells: Array, payload: Array, warps: Array) -> None:
        words = self.data.view(f"u{self.cell}")
        values = payload.ravel().view(words.dtype)
        changed = words.take(cells) != values
        words[cells] = values
        self.shadow.write(cells, warps, changed, lost=words.take(cells) != values)

    def before_load(self, cells: Array) -> None:
        pass

    def before_store(self, cells: Array) -> None:
        pass

    def split(self, addresses: Array) -> Iterator[tuple["Allocation", Array | slice]]:
        yield self, slice(None)


class Global:
    """The storages of a launch's tensors, which it reads and writes in place."""

    def __init__(self, cell: int, clocks: Clocks) -> None:
        self._cell, self._clocks = cell, clocks
        self._storages: dict[int, Allocation] = {}  # by host address
        self._numbered: dict[int, Allocation] = {}

    def address_of(self, name: str, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        host, size = storage.data_ptr(), storage.nbytes()
        if not size:
            return 0
        if host not in self._storages:
            skew, number = host % 16, len(self._storages) + 1
            padded = ctypes.c_uint8 * (-(-(skew + size) // 16) * 16)
            data = np.frombuffer(memoryview(padded.from_address(host - skew)), np.uint8)
            extent = (number << _APART, skew, skew + size)
            allocation = Allocation(f"the storage of `{name}`", data, *extent, self._cell, self._clocks)
            self._storages[host] = self._numbered[number] = allocation
        allocation = self._storages[host]
        return allocation.base + allocation.start + tensor.data_ptr() - host

    def split(self, addresses: Array) -> Iterator[tuple[Allocation, Array | slice]]:
        """Each storage that `addresses` aim at, and which of them do."""
        numbers = (addresses + (1 << _APART - 1)) >> _APART
        same = (numbers == numbers[0]).all()
        for number in (numbers[:1] if same else np.unique(numbers)).tolist():
            if number not in self._numbered:
                address = addresses[numbers == number][0]
                self._clocks.reporter.stop("out of bounds", f"address {address:#x} is in no argument's storage")
            yield self._numbered[number], slice(None) if same else numbers == number


class Shared(Allocation):
    """One block's shared memory, with the asynchronous copies into it and products from it that are under way."""

    def __init__(self, size: int, cell: int, clocks: Clocks) -> None:
        data = np.full(-(-size // 16) * 16, POISON, np.uint8)
        super().__init__("shared memory", data, SHARED_BASE, 0, size, cell, clocks)
        self._copying = np.zeros(len(data) // cell, np.int16)
        self._multiplying = np.zeros_like(self._copying)
        self._unfenced = np.zeros_like(self._copying)

    def before_load(self, cells: Array) -> None:
        if self._copying.take(cells).any():
            self.reporter.add("cp.async in flight", "shared memory is read before the wait for a copy into it")
        elif self.shadow.never_written(cells):
            self.reporter.add("unwritten", "shared memory is read before any write, and gives NaN", benign=True)

    def before_store(self, cells: Array) -> None:
        self._check_idle(cells)
        self._unfenced[cells] = _STORED

    def _check_idle(self, cells: Array) -> None:
        if self._copying.take(cells).any():
            self.reporter.add("cp.async in flight", "shared memory is written before the wait for a copy into it")
        if self._multiplying.take(cells).any():
            self.reporter.add("wgmma in flight", "shared memory is written before the wait for a product from it")

    def proxy_fence(self) -> None:
        self._unfenced[:] = 0

    def start_copy(self, addresses: Array, width: int, warps: Array) -> tuple[Array, Array]:
        rows, cells, warps = self.locate(addresses, width, warps)
        self._check_idle(cells)
        self.shadow.prepare_write(cells, warps)
        self.data.reshape(-1, width)[rows] = POISON
        self._copying[cells] += 1
        return cells, warps

    def finish_copy(self, cells: Array, payload: Array, warps: Array) -> None:
        self._copying[cells] -= 1
        self._unfenced[cells] = _COPIED
        self.write(cells, payload, warps)

    def start_product(self, addresses: Array) -> tuple[Array, Array]:
        """The bytes of the 16-byte pieces at `addresses`, and their cells."""
        rows, cells, warps = self.locate(addresses, 16, np.full(len(addresses), self.clocks.tensor_cores))
        self.before_load(cells)
        self.shadow.read(cells, warps, atomic=True)  # checked now, and recorded when it ends
        if how := self._unfenced.take(cells).max():  # Triton 3.6 fences after stores, but never after copies
            message = f"wgmma reads what was {'copied' if how == _COPIED else 'stored'} since the last proxy fence"
            self.reporter.add("no proxy fence", message, benign=bool(how == _COPIED))
        self._multiplying[cells] += 1
        return self.rows(16).take(rows).view(np.uint8), cells

    def finish_product(self, cells: Array) -> None:
        self._multiplying[cells] -= 1
        self.shadow.read(cells, np.full(len(cells), self.clocks.tensor_cores))
