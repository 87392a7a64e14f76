"""Correct kernels must give torch's numbers with no fault, and each planted fault must be reported."""

import re
from collections.abc import Callable

import pytest
import torch
import triton
from torch import Tensor

from tests.ptx_runner import Fault, Log, Unsupported, running
from tests.ptx_runner import sample_kernels as kernels


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)


def kinds(log: Log) -> set[str]:
    return {fault.kind for fault in log.faults}


def replacing(pattern: str, replacement: str = "") -> Callable[[str], str]:
    def edit(ptx: str) -> str:
        edited, count = re.subn(pattern, replacement, ptx)
        assert count, f"the PTX has no {pattern}"
        return edited

    return edit


def matmul(a: Tensor, b: Tensor, step: int = 64) -> Tensor:
    out = torch.full((len(a), b.shape[1]), torch.nan)
    grid = (triton.cdiv(len(a), 64),)
    kernels.matmul[grid](a, b, out, len(a), len(b), a.stride(), b.stride(), b.shape[1], step, num_stages=3)
    return out


def halves() -> tuple[Tensor, Tensor]:
    return torch.randn(80, 320).half(), torch.randn(320, 64).half()


@pytest.mark.parametrize(
    ("arch", "dtype", "step", "flipped"),
    [
        (90, torch.float16, 64, False),  # each step has another swizzle
        (90, torch.float16, 32, True),
        (90, torch.bfloat16, 16, False),
        (90, torch.float32, 32, True),
        (80, torch.float16, 64, False),
        (89, torch.float32, 32, True),
    ],
)
def test_matmul(arch: int, dtype: torch.dtype, step: int, flipped: bool) -> None:
    a, b = (x.to(dtype).mT.contiguous().mT if flipped else x.to(dtype) for x in halves())
    with running(arch) as log:
        out = matmul(a, b, step)
    assert ("wgmma" if arch == 90 else "mma.sync") in log.launches[0].ptx
    torch.testing.assert_close(out.double(), a.double() @ b.double(), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("arch", "expected"), [(90, 1 + 2**-22), (80, 1.0)])
def test_tensor_cores_truncate(arch: int, expected: float) -> None:
    a, b = torch.zeros(80, 320).half(), torch.zeros(320, 64).half()
    a[0, 0] = b[0, 0] = 1
    a[0, 1:12], b[1:12, 0] = 2**-12, 2**-13  # the exact sum, 1 + 2.75 * 2**-23, would round to 1 + 3 * 2**-23
    with running(arch):
        assert matmul(a, b)[0, 0].item() == expected


@pytest.mark.parametrize("rough", [False, True])
def test_softmax(rough: bool) -> None:
    x, out = torch.randn(5, 1000), torch.empty(5, 1000)
    with running(90, rough=rough):
        kernels.softmax[(5,)](x, out, 1000, 1024)
    torch.testing.assert_close(out, x.softmax(1), atol=0, rtol=2e-6)


def test_library_functions_and_inline_assembly() -> None:
    x, out = torch.rand(256) * 3 + 0.01, torch.empty(8, 256)
    with running(90):
        kernels.functions[(1,)](x, out)
    half, brain = x.half(), x.bfloat16()
    expected = [x.log1p(), x.tanh(), x.erf(), x.log2(), 1 / x, (half.float() ** 2 + half).half(), brain * brain]
    expected.append((x * 1000).long() * 2**21 // ((x * 7).long() + 1) % 1000)
    torch.testing.assert_close(out, torch.stack([row.float() for row in expected]), atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "operands", "expected"),
    [
        ("prmt.b32 $0, $1, $2, $3;", (0x83221100, 0x77665544, 0xB741), 0xFF774411),
        ("lop3.b32 $0, $1, $2, $3, 0xCA;", (0xFFFF0000, 0x12345678, 0x9ABCDEF0), 0x1234DEF0),
        ("shf.l.wrap.b32 $0, $1, $2, $3;", (0x12345678, 0x9ABCDEF0, 40), 0xBCDEF012),
        ("bfe.s32 $0, $1, $2, $3;", (0x00000A00, 8, 4), 0xFFFFFFFA),
        ("bfi.b32 $0, $1, $2, $3, 8;", (0xABC, 0x11111111, 12), 0x111BC111),
        ("shr.s32 $0, $1, $2;", (0x80000000, 99, 0), 0xFFFFFFFF),
        ("div.s32 $0, $1, $2;", (0xFFFFFFF9, 2, 0), 0xFFFFFFFD),
        ("mul.hi.s32 $0, $1, $2;", (0x80000000, 6, 0), 0xFFFFFFFD),
        ("clz.b32 $0, $1;", (0x00F00000, 0, 0), 8),
        ("redux.sync.add.s32 $0, $1, -1;", (3, 0, 0), 96),
        ("ex2.approx.f32 $0, $1;", (0xC3020000, 0, 0), 0x00080000),  # 2**-130
        ("ex2.approx.ftz.f32 $0, $1;", (0xC3020000, 0, 0), 0),
        ("ex2.approx.f16x2 $0, $1;", (0xBC004200, 0, 0), 0x38004800),
        ("div.approx.f32 $0, $1, $2;", (0x7F000000, 0x7F000000, 0), 0),  # the reciprocal of 2**127 is flushed
        ("max.f32 $0, $1, $2;", (0x7FC00000, 0x3F800000, 0), 0x3F800000),
        ("cvt.rn.f16x2.f32 $0, $1, $2;", (0x3F800000, 0x47800000, 0), 0x3C007C00),
        ("cvt.rn.bf16x2.f32 $0, $1, $2;", (0x3F808000, 0x3F818000, 0), 0x3F803F82),  # two ties
        ("cvt.rzi.s32.f32 $0, $1;", (0x7F000000, 0, 0), 0x7FFFFFFF),
    ],
)
def test_instruction(text: str, operands: tuple[int, ...], expected: int) -> None:
    out = torch.empty(128, dtype=torch.int32)
    with running(90):
        kernels.assembly[(1,)](torch.tensor(operands).int().repeat_interleave(128), out, text)
    assert {value % 2**32 for value in out.tolist()} == {expected}


def test_threads_may_take_different_branches() -> None:
    x, out = torch.arange(128, dtype=torch.int32) % 7, torch.empty(128, dtype=torch.int32)
    with running(90):
        kernels.triangular_numbers[(1,)](x, out)
    assert torch.equal(out, x * (x + 1) // 2)


def test_race_between_warps() -> None:
    x, scratch, out = torch.randn(128), torch.zeros(128), torch.empty(128)
    with running(90):
        kernels.reverse[(1,)](x, scratch, out, True)
    assert torch.equal(out, x.flip(0))
    with pytest.raises(Fault, match=r"race between warps.*`scratch`"), running(90):
        kernels.reverse[(1,)](x, scratch, out, False)


def test_race_between_blocks_is_benign_only_if_they_agree() -> None:
    with running(90) as log:
        kernels.fill[(2,)](torch.zeros(128), 0.0)
    assert [finding.kind for finding in log.benign] == ["race between blocks"]
    with pytest.raises(Fault, match="race between blocks"), running(90):
        kernels.fill[(2,)](torch.zeros(128), 0.5)


@pytest.mark.parametrize("backwards", [False, True])
def test_race_between_a_read_and_another_blocks_write(backwards: bool) -> None:
    with pytest.raises(Fault, match="race between blocks"), running(90, backwards=backwards):
        kernels.shift_left[(2,)](torch.randn(384))


def last_block_sum(order: str, barrier: bool, backwards: bool = False) -> Log:
    x, out, counter = torch.randn(4, 128), torch.empty(128), torch.zeros(1, dtype=torch.int32)
    with running(90, check=False, backwards=backwards) as log:
        kernels.last_block_sum[(4,)](x, torch.zeros(4, 128), counter, out, order, barrier)
    torch.testing.assert_close(out, 2 * x.sum(0))
    return log


@pytest.mark.parametrize(("order", "backwards"), [("acq_rel", False), ("acq_rel", True), ("fenced", False)])
def test_release_and_acquire_order_blocks(order: str, backwards: bool) -> None:
    assert not last_block_sum(order, True, backwards).faults


@pytest.mark.parametrize("order", ["relaxed", "acquire", "release"])
def test_weaker_atomics_do_not(order: str) -> None:
    assert kinds(last_block_sum(order, True)) == {"race between blocks"}


def test_a_release_covers_other_warps_only_through_a_barrier() -> None:
    log = last_block_sum("acq_rel", False)
    between = log.launches[0].ptx.partition("st.global")[2].partition("atom.")[0]
    assert kinds(log) == (set() if "bar.sync" in between else {"race between blocks"})


def test_atomic_sums_do_not_race() -> None:
    x, out = torch.randn(3, 128), torch.zeros(8)
    with running(90):
        kernels.histogram[(3,)](x, out)
    torch.testing.assert_close(out, x.view(-1, 8).sum(0))


@pytest.mark.parametrize("shift", [-1, 1])
def test_out_of_bounds_load(shift: int) -> None:
    with pytest.raises(Fault, match=r"out of bounds.*`x`"), running(90):
        kernels.copy[(1,)](torch.zeros(512), torch.zeros(512), shift, False)


def test_false_promise_of_alignment() -> None:
    with pytest.raises(Fault, match="misaligned"), running(90):
        kernels.copy[(1,)](torch.zeros(600), torch.zeros(512), 1, True)


def test_out_of_bounds_in_shared_memory() -> None:
    edit = replacing(r"mov\.[bu]32\s+(%r\d+), global_smem;", r"add.s32 \1, global_smem, 4096;")
    with pytest.raises(Fault, match=r"out of bounds.*shared memory"), running(90, edit=edit):
        matmul(*halves())


@pytest.mark.parametrize(
    ("arch", "pattern", "replacement", "kind"),
    [
        (90, r"bar\.sync\s+0;", "", "race between warps"),
        (80, r"bar\.sync\s+0;", "", "race between warps"),
        (90, r"cp\.async\.wait_group\s+\d+;", "", "cp.async in flight"),
        (80, r"cp\.async\.wait_group\s+2;", "cp.async.wait_group 3;", "cp.async in flight"),
        (80, r"(cp\.async\.wait_group\s+2;)\s*(bar\.sync\s+0;)", r"\2\1", "race between warps"),
        (90, r"wgmma\.wait_group\.sync\.aligned 0;", "", "wgmma in flight"),  # touches the accumulators
        (90, r"wgmma\.wait_group\.sync\.aligned 1;", "", "wgmma in flight"),  # overwrites the operands
    ],
)
def test_broken_synchronisation(arch: int, pattern: str, replacement: str, kind: str) -> None:
    with running(arch, check=False, edit=replacing(pattern, replacement)) as log:
        matmul(*halves())
    assert kind in kinds(log)


def test_chained_products_and_their_proxy_fence() -> None:
    x, out = torch.randint(-2, 3, (64, 64)).half(), torch.empty(64, 64)
    with running(90):
        kernels.cube[(1,)](x, out)
    assert torch.equal(out, x.float() @ x.float() @ x.float())
    with pytest.raises(Fault, match="no proxy fence"), running(90, edit=replacing(r"fence\.proxy[^;]*;")):
        kernels.cube[(1,)](x, out)


def test_shared_memory_starts_poisoned() -> None:
    out = torch.zeros(64, 64)
    with running(90, edit=replacing(r"(@%p\d+ )?st\.shared[^;]*;")) as log:
        kernels.cube[(1,)](torch.ones(64, 64).half(), out)
    assert out.isnan().all()
    assert "unwritten" in {finding.kind for finding in log.benign}


def test_unknown_instructions_are_named() -> None:
    with pytest.raises(Unsupported, match=r"unknown instruction.*ex3"), running(90, edit=replacing("ex2", "ex3")):
        kernels.softmax[(1,)](torch.zeros(1000), torch.zeros(1000), 1000, 1024)


def test_endless_loops_are_refused() -> None:
    with pytest.raises(Unsupported, match="over 1000 instructions"), running(90, limit=1000):
        kernels.spin[(1,)](torch.zeros(1, dtype=torch.int32))
