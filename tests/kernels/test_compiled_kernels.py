"""A representative part of the compile audit. It needs a process without the interpreter."""

import json
import os
from collections import Counter

import pytest

from bench import audit, sass
from bench.compiler import Kernel
from tests.support import python
from wcl_kernels import tiles

FAST_WCL = "--case wcl --precision fast --temperature ordinary"
OLDEST = [path for path in [os.environ.get("WCL_OLDEST_TRITON")] if path]  # `make test` installs it there
on_each_triton = pytest.mark.parametrize(
    "path", [[], OLDEST][: 1 + len(OLDEST)], ids=lambda path: f"oldest={bool(path)}"
)


def audited(tmp_path, arguments, path=()):
    """Exits with an error if any kernel does not fit, spills, draws a warning or is over budget."""
    output = python("-m", "bench.audit", *arguments.split(), "--json", tmp_path / "audit.json", first_on_path=path)
    assert not path or output.startswith("Triton 3.6.")
    return output, json.loads((tmp_path / "audit.json").read_text())["kernels"]


@on_each_triton
def test_wcl_on_hopper_at_every_width(tmp_path, path):
    output, kernels = audited(tmp_path, f"--arch 90 {FAST_WCL}", path)
    sweeps = [kernel for kernel in kernels if kernel["shape"]]
    assert len(sweeps) == 15 and all(kernel["tensor_cores"] and kernel["mufu"] >= 1 for kernel in sweeps)
    assert "7.50 MUFU" in output and "5.50 MUFU" in output


def test_every_other_target(tmp_path):
    _, kernels = audited(tmp_path, f"--arch 80 86 89 100 120 {FAST_WCL} --width 128 --batch small")
    assert Counter(kernel["arch"] for kernel in kernels) == dict.fromkeys((80, 86, 89, 100, 120), 5)


def test_every_loss_on_one_rank_of_several(tmp_path):
    """Narrow rows use the exact kernels, and compile soonest."""
    _, kernels = audited(tmp_path, "--arch 90 --width 20 --precision exact --temperature learnt --batch sharded")
    assert len({kernel["name"] for kernel in kernels if kernel["shape"]}) == 18


def test_launch_counts_and_kernel_variants():
    script = """
import json
from bench import audit, launches
from bench.cases import CASES
from bench.compiler import compiling

with compiling(90) as made:
    for batch, t, tau, beta in [(64, .5, .1, 1), (257, .2, 0, 2), (1024, .3, .3, .5), (4001, .07, .2, 1)]:
        inputs = CASES["hcl"].make(batch, 128)
        CASES["hcl"](inputs, t, tau_plus=tau, beta=beta, backend="triton", precision="fast").backward()
nt_xent = [kernel for _, kernel in audit.launches_of(audit.Scenario("nt-xent"), 90) if kernel.shape]
print(json.dumps({
    "launches": [launches.wcl_launches(*size) for size in [(256, 128), (1001, 256), (32768, 128)]],
    "variants": len({key for key, _ in made}),
    "exponentials": [kernel.mufu for kernel in nt_xent],
}))
"""
    found = json.loads(python("-c", script))
    assert all(20 < ours <= dense for ours, dense in found["launches"])
    assert found["variants"] == 4  # normalise, forward, backward, and back through the normalisation
    assert found["exponentials"] == [1, 1]


def test_the_audit_reports_each_kind_of_fault():
    clean = dict.fromkeys(Kernel.__annotations__, 0) | {"arch": 86, "shape": "x", "tensor_cores": True, "warnings": ()}
    assert not audit.faults(Kernel(**clean), "fast")
    faults = {"shared_bytes": 100 * 1024, "spill_bytes": 4, "warnings": ("C7515",), "atomics": 1, "tensor_cores": 0}
    for field, value in faults.items():
        assert len(audit.faults(Kernel(**clean | {field: value}), "fast")) == 1


def test_instructions_are_counted_along_the_unmasked_path():
    code = ["MOV R0", ".L_1:", "IADD R1", ".L_2:", "HGMMA.64 R2", "@P0 BRA `(.L_2)", "@P1 BRA `(.L_3)", "FSEL R2"]
    code += [".L_3:", "MUFU.EX2 R3", "@P2 BRA `(.L_1)", "EXIT"]
    listing = "\n".join(line if line[0] == "." else f"  /*{16 * n:04x}*/ {line} ;" for n, line in enumerate(code))
    assert sass.per_tile(listing, 3) == {"IADD": 1, "HGMMA": 3, "BRA": 5, "MUFU": 1}
    other_ending = listing.replace("EXIT", "BRA `(.L_1)").replace("@P2 BRA `(.L_1)", "@P2 EXIT")
    assert sass.per_tile(other_ending, 3) == sass.per_tile(listing, 3) | {"EXIT": 1}


@pytest.mark.parametrize("arch", [80, 86, 87, 89, 90, 100, 103, 120, 121])
def test_the_table_has_a_tile_for_every_launch(arch):
    assert set(tiles.table(arch)) >= tiles.GENERAL_KEYS


def test_a_table_of_the_users_own(tmp_path, monkeypatch):
    path, key = tmp_path / "tiles.json", "forward fast 128 one"
    monkeypatch.setenv("WCL_TILES", str(path))
    read = tiles.table.__wrapped__
    path.write_text(json.dumps({"sm_90": {key: [64, 32, 0, 4, 2]}}), "utf-8-sig")
    assert read(90)[key] == (64, 32, 0, 4, 2) and read(80)[key] != read(90)[key]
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
