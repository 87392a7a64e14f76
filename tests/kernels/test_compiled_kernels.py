"""A representative part of the compile audit. It needs a process without the interpreter."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest

from bench import audit
from bench.offline import counts
from bench.offline.compiler import Launch, Report
from tests.support import INSTALLED, NEWEST, OLDEST, python
from wcl_fast.selfcheck.cases import PLAIN
from wcl_kernels import tiles

FAST_WCL = "--case wcl --precision fast --temperature ordinary"

SWEEP = {
    "BLOCK_M": 64,
    "width": 128,
    "VARIANT": SimpleNamespace(pairs=SimpleNamespace(reads_kept=False, guide_depth=0)),
}


def listing_of(code):
    return "\n".join(line if line[0] == "." else f"  /*{16 * n:04x}*/ {line} ;" for n, line in enumerate(code))


def audited(tmp_path, arguments, path=(), version=""):
    """Exits with an error if any kernel does not fit, spills or draws a warning, or a step is over its ceiling."""
    output = python("-m", "bench.audit", *arguments.split(), "--json", tmp_path / "audit.json", first_on_path=path)
    assert output.startswith(f"Triton {version}")
    return json.loads((tmp_path / "audit.json").read_text())["kernels"]


@pytest.mark.parametrize("triton", [INSTALLED, OLDEST, NEWEST])
def test_wcl_on_hopper_passes_the_audit(tmp_path, triton):
    kernels = audited(tmp_path, f"--arch 90 {FAST_WCL} --width 128 --batch small large", *triton)
    sweeps = [kernel for kernel in kernels if kernel["shape"]]
    assert [round(kernel["mufu"], 1) for kernel in sweeps] == [2, 2.5, 3, 1, 1.5]
    assert all(kernel["tensor_cores"] and kernel["instructions"] > 3 for kernel in sweeps)


@pytest.mark.parametrize("triton", [INSTALLED, NEWEST])
def test_the_main_calls_are_estimated_within_their_ceilings(triton):
    script = "from bench.estimate import *; raise SystemExit(against_ceilings(list(CEILINGS)) or 0)"
    assert python("-c", script, first_on_path=triton.path).count("D = ") == 15


@pytest.mark.parametrize("line_numbers", [False, True])
def test_the_audit_compiles_the_machine_code_that_a_user_gets(line_numbers):
    """It compiles without line numbers. With them, ptxas may put the same instructions in another order."""
    script = """
import re
from unittest import mock
from triton import knobs
from triton.runtime import driver
from triton.runtime.jit import JITFunction
from bench import audit
from bench.offline.compiler import StandInDriver, disassemble

def opcodes(listing):
    found = re.findall(r"/\\*[0-9a-f]{4}\\*/ +(?:@\\S+ )?(\\S+)", listing)
    return found if knobs.compilation.disable_line_info else sorted(found)

def compile_as_users_do(function, *arguments, warmup, **keywords):
    direct.append(opcodes(disassemble(run(function, *arguments, warmup=True, **keywords).asm["cubin"])))

for arch in (86, 90):
    scenario, direct, run = audit.Scenario("nt-xent"), [], JITFunction.run
    audited = [opcodes(launch.code.listing) for launch in audit.launches_of(scenario, arch)]
    driver._active = StandInDriver(arch)
    with mock.patch.object(JITFunction, "run", compile_as_users_do):
        audit.run(scenario)
    assert len(direct) == 5 and all(direct) and direct == audited
"""
    python("-c", script, TRITON_DISABLE_LINE_INFO=str(int(not line_numbers)))


def test_every_other_target(tmp_path):
    kernels = audited(tmp_path, f"--arch 80 86 89 100 120 {FAST_WCL} --width 128 --batch small --no-counts")
    assert Counter(kernel["arch"] for kernel in kernels) == dict.fromkeys((80, 86, 89, 100, 120), 6)


def test_launches_and_kernel_variants():
    script = """
import json
import torch
from wcl_fast.selfcheck.cases import CASES
from bench.launches import Setting
from bench.offline.compiler import compiling
from bench.offline.host import counted_launches, launches
from bench.timing.measure import MIB, peak_bytes

settings = [Setting("wcl", 2048), Setting("wcl", 4096), Setting("wcl", 256, 256, 0.07)]
settings += [Setting(name, batch) for name in CASES if name in %r for batch in (256, 2048)]
with counted_launches() as kernels:
    counts = {f"{one.case} {one.batch} {one.width}": len(launches(one.step("triton"), kernels)) for one in settings}
    mib = peak_bytes(Setting("wcl", 32768).step("triton")) / MIB
with compiling(90) as made:
    for batch, t, tau, beta in [(64, .5, .1, 1), (257, .2, 0, 2), (1024, .3, .3, .5), (4001, .07, .2, 1)]:
        inputs = CASES["hcl"].make(batch, 40)
        CASES["hcl"](inputs, t, tau_plus=tau, beta=beta, backend="triton", precision="fast").backward()
print(json.dumps({"counts": counts, "mib": mib, "variants": len({launch.code for launch in made})}))
"""
    found = json.loads(python("-c", script % [name for name in PLAIN if "semi-hard" not in name]))
    made = found["counts"]
    assert made.pop("wcl 4096 128") <= 10 and made.pop("wcl 256 256") <= 16
    assert made["wcl 256 128"] == made["wcl 2048 128"] == 7  # autograd makes one of them, for the upstream 1
    assert all(3 < count <= 10 for count in made.values()), made
    assert 64 < found["mib"] <= 256
    assert found["variants"] == 5  # prepare, forward, rows, backward and finish


def test_the_audit_reports_each_kind_of_fault():
    clean = dict.fromkeys(Report.__annotations__, 0) | {"tensor_cores": True, "warnings": (), "atomics": ()}

    def faults(**changes):
        code = SimpleNamespace(arch=86, report=Report(**clean | changes))
        return audit.faults(Launch("sweep", code, (1, 1, 1), SWEEP, 0), "fast")

    assert not faults()
    spoilt = {"shared_bytes": 100 * 1024, "spill_bytes": 4, "warnings": ("C7515",), "tensor_cores": False}
    for field, value in (spoilt | {"atomics": ("atom.add.u32",), "tensor_columns": 1024}).items():
        assert len(faults(**{field: value})) == 1


SOUND = [
    "UMOV UR6, 0x400",
    "UMOV UR7, 0x40000040",
    ".L_1:",
    "F2FP.F16.F32.PACK_AB R8, R2, R3",
    "HGMMA.64x32x16.F32 R24, R8, gdesc[UR4].tnspB, R24, gsb0",
    "F2FP.F16.F32.PACK_AB R12, R2, R3",
    "HGMMA.64x32x16.F32 R24, R12, gdesc[UR4].tnspB, R24, gsb0",
    "FADD R2, R2, R3",
    "WARPGROUP.DEPBAR.LE gsb0, 0x0",
    "@P0 BRA `(.L_1)",
    "EXIT",
]


@pytest.mark.parametrize(
    ("line", "changed", "fault"),
    [
        (7, "FADD R2, R8, R12", None),
        (7, "MOV R11, R2", "MOV at 0x0060 overwrites R11"),
        (7, "LDS.128 R36, [R2]", "overwrites R36"),  # an accumulator
        (7, "SHFL.BFLY PT, R13, R2, 0x2, 0x1f", "overwrites R13"),
        (8, "WARPGROUP.DEPBAR.LE gsb0, 0x1", "overwrites R12"),  # in the next trip, though R8 is free by then
        (1, "NOP", "descriptor from UR7 before any write"),
        (0, "@P1 BRA `(.L_1)", "descriptor from UR6 before any write"),
        (4, "HGMMA.64x32x16.F32 R24, gdesc[UR4], R24, gsb0", "descriptor from UR4 before any write"),
    ],
)
def test_the_audit_finds_the_faults_of_ptxas_in_machine_code(line, changed, fault):
    listing = listing_of([*SOUND[:line], changed, *SOUND[line + 1 :]])
    code = SimpleNamespace(arch=90, report=Report(0, 0, 0, 0, (), True, ()), listing=listing)
    found = audit.faults(Launch("sweep", code, (1, 1, 1), SWEEP, 0), "fast")
    assert all(fault in each for each in found) and bool(found) == bool(fault), found


def test_instructions_are_counted_along_the_unmasked_path():
    code = ["MOV R0", ".L_1:", "IADD R1", ".L_2:", "HGMMA.64 R2", "@P0 BRA `(.L_2)", "@P1 BRA `(.L_3)", "FSEL R2"]
    code += [".L_3:", "MUFU.EX2 R3", "@P2 BRA `(.L_1)", "EXIT"]
    listing = listing_of(code)
    assert counts.per_tile(listing, 3) == {"IADD": 1, "HGMMA": 3, "BRA": 5, "MUFU": 1}
    other_ending = listing.replace("EXIT", "BRA `(.L_1)").replace("@P2 BRA `(.L_1)", "@P2 EXIT")
    assert counts.per_tile(other_ending, 3) == counts.per_tile(listing, 3) | {"EXIT": 1}


@pytest.mark.parametrize("arch", [80, 86, 87, 89, 90, 100, 103, 120, 121])
def test_the_table_has_a_tile_for_every_launch(arch):
    assert set(tiles.table(arch)) >= tiles.GENERAL_KEYS


def test_a_table_of_the_users_own(tmp_path, monkeypatch):
    path, key = tmp_path / "tiles.json", "forward fast 128 one"
    monkeypatch.setenv("WCL_TILES", str(path))
    read = tiles.users_table.__wrapped__
    monkeypatch.setattr(tiles, "users_table", read)
    path.write_text(json.dumps({"sm_90": {key: [64, 32, 0, 4, 2]}}), "utf-8-sig")
    assert tiles.choose(90, [key]) == (64, 32, 0, 4, 2) != tiles.choose(80, [key])
    path.write_text(json.dumps({"sm_90": {f"{key} biased_softplus shifted": [64, 32, 0, 4, 2]}}))
    with pytest.warns(UserWarning, match="no kernel has the key"):  # SigLIP's key in release 0.1
        assert read(90)
    for content, message in [
        ("<html>", "is not a tile table"),
        ({"h100": {}}, "named like 'sm_90'"),
        ({"sm_90": {"forwards": [64, 32, 0, 4, 2]}}, "keys begin like"),
        ({"sm_90": {key: [48, 32, 0, 4, 2]}}, "rows of .* got 48"),
        ({"sm_90": {"forward fast wide one": [64, 32, 0, 4, 2]}}, "depth of"),
    ]:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        with pytest.raises(ValueError, match=f"WCL_TILES=.*{message}"):
            read(90)


@pytest.mark.parametrize("triton", [INSTALLED, OLDEST, NEWEST])
def test_a_later_launch_passes_what_tritons_launcher_does_and_is_seen_by_its_hooks(triton):
    script = """
import torch
from torch.utils._pytree import tree_map_only
from triton import knobs
from triton.runtime import driver
from bench.launches import Setting
from bench.offline.host import dropped_launches

def described(arguments):
    grid_stream_and_code, of_the_kernel = arguments[:6], arguments[9:]
    return tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), (grid_stream_and_code, of_the_kernel))

passed, heard = [], []
with dropped_launches():
    driver.active.launcher_cls = lambda source, metadata: lambda *arguments: passed.append(described(arguments))
    step = Setting("nt-xent").step("triton")
    step(), step()
    assert len(passed) == 10 and passed[:5] == passed[5:]
with dropped_launches():
    driver.active.launcher_cls = lambda source, metadata: lambda *arguments: heard.append(arguments[7])
    step = Setting("nt-xent", 512).step("triton")
    step(), step()
    knobs.runtime.launch_enter_hook.add(print)
    step()
    assert heard[5:] == [None] * 5 + [knobs.runtime.launch_enter_hook] * 5
"""
    python("-c", script, first_on_path=triton.path)
