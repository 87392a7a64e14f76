"""The tiles that are worth trying for each key of the table. `wcl_fast.tune` and the benchmarks choose among them."""

from wcl_kernels.tiles import TileConfig

_STREAMED = "128x128x64/8/3 128x64x64/8/3 64x64x64/8/3 64x64x32/4/3 64x32x32/4/3"
_STREAMED_EXACT = "128x64x64/8/3 128x64x32/8/3 64x64x32/8/3 64x32x32/4/3"

# Rows x columns [x depth] / warps / stages, the likeliest to be fastest first. Two programs of 4 warps can share a
# multiprocessor, so that one's products overlap the other's maths, and a third stage lets the loads run ahead.
# sm_90 and sm_100 multiply straight from shared memory. The others keep the anchors in registers.
_FROM_SHARED = {
    "forward fast 128 one": "128x64/4/3 128x128/8/3 128x64/8/3 128x32/4/3",
    "forward fast 128 two": "128x32/4/3 256x64/8/3 128x64/8/3 128x32/8/3",
    "two-way fast 128 one": "128x64/4/3 128x32/4/3 128x64/8/3",
    "two-way fast 128 two": "128x32/4/3 256x64/8/3 128x64/8/3 128x32/8/3",
    "backward fast 128 one": "128x64/4/3 128x32/4/4 128x128/8/3 64x64/4/3 64x64/4/4 128x64/8/3 128x32/8/3",
    "backward fast 128 two": "128x64/8/3 64x64/4/3 64x32/4/3 128x32/8/3",
    "backward fast 256 one": "128x64/8/3 64x32/4/3 128x32/8/3",
    "fast 256 one": "256x64/8/3 128x32/4/3 128x64/8/3 128x32/8/3",
    "fast 256 two": "128x32/8/3 128x32/8/2",
    "two-way fast wide one": "256x128x64/8/4 128x128x64/8/4 128x64x64/4/4",
    "fast wide one": "128x256x64/8/4 128x128x64/8/3 128x128x64/8/4 128x64x64/4/4",
    "fast wide": "128x128x64/8/4",
    "exact 128 one": "128x64/8/2 128x32/8/2 128x16/8/2",
    "exact 128 two": "128x32/8/2 128x16/8/2",
}
_IN_TENSOR_MEMORY = {  # sm_100 reads whole tiles back into registers, and has 512 columns for the accumulators
    "fast 128": "128x64/8/3 128x32/8/3",
    "fast 256": "128x32/8/2",
    "fast wide one": "128x128x64/8/4 128x64x64/8/4",
    "fast wide two": "128x64x64/8/4",
    "forward exact 128": "128x32/8/2",
}
_FROM_REGISTERS = {
    "backward fast 128": "128x64/8/2 128x32/8/2 64x32/4/2 128x16/8/2",
    "fast 128": "128x64/8/2 128x32/8/2 64x32/8/2",
    "exact 128 one": "64x32/4/2",
}


def _parse(text: str) -> TileConfig:
    shape, warps, stages = text.split("/")
    rows, columns, *depth = map(int, shape.split("x"))
    return TileConfig(rows, columns, depth[0] if depth else 0, int(warps), int(stages))


def likeliest(arch: int, key: str) -> list[TileConfig]:
    words = set(key.split()[:4])
    lists = {9: _FROM_SHARED, 10: _IN_TENSOR_MEMORY}.get(arch // 10, _FROM_REGISTERS)
    text = next((text for pattern, text in lists.items() if set(pattern.split()) <= words), "")
    return [_parse(each) for each in text.split()]


def candidates(arch: int, key: str) -> list[TileConfig]:
    """The tiles to try for a table key, in order. Streaming the width always fits, so it comes last."""
    streamed = _STREAMED_EXACT if "exact" in key.split() else _STREAMED
    if arch // 10 == 10 and "exact" not in key.split():
        streamed = "128x64x64/8/3 128x32x64/8/3 128x16x64/8/3"
    return list(dict.fromkeys([*likeliest(arch, key), *map(_parse, streamed.split())]))
