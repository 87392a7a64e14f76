"""The timing model, on programs whose time is known, and the tuner's use of it."""

from types import SimpleNamespace

import pytest

from bench import estimate as command
from bench import tune
from bench.offline.model import sass, trace
from bench.offline.model.chip import H100
from bench.offline.model.launch import Kernel, cost, estimate
from bench.offline.model.step import trips_of
from tests.support import python
from wcl_fast.selfcheck import tuner
from wcl_kernels import tiles
from wcl_kernels.tiles import TileConfig

PRODUCT = "HGMMA.64x128x16.F32 R24, R4, gdesc[UR4], R24, gsb0"  # 64 clocks of a scheduler's tensor core
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
EXPONENTIAL = "MUFU.EX2 R3, R3"  # 8 clocks of its MUFU


def listing(*lines):
    """As nvdisasm prints it, with a stall of one clock and no scoreboards."""
    control = (1 | 7 << 5 | 7 << 8) << 41
    return "\n".join(
        line if line[0] == "." else f"  /*{16 * n:04x}*/ {line} ; /* 0x0 */\n  /* 0x{control:016x} */"
        for n, line in enumerate(lines)
    )


def loop(*body, registers=128):
    return Kernel(listing(".L_1:", *body, "@P0 BRA `(.L_1)", "EXIT"), 4, registers, 0)


def test_a_busy_unit_sets_the_time():
    assert cost(loop(*[PRODUCT] * 20), 1).per_trip == pytest.approx(20 * 64, rel=0.01)
    assert cost(loop(PRODUCT, *[EXPONENTIAL] * 100), 1).per_trip == pytest.approx(100 * 8, rel=0.03)


def test_one_program_takes_turns_and_two_overlap():
    kernel = loop(*[PRODUCT] * 20, WAIT, *[EXPONENTIAL] * 160)
    assert cost(kernel, 1).per_trip == pytest.approx(2 * 1280, rel=0.05)
    assert cost(kernel, 2).per_trip == pytest.approx(2 * 1280, rel=0.15)  # in which both programs make a trip


def test_programs_run_in_waves():
    kernel = loop(*[PRODUCT] * 20, registers=255)._replace(warps=8)
    one, full, over = (estimate(kernel, [100] * programs).clocks for programs in (1, 132, 133))
    assert one == full == pytest.approx(over / 2)
    with pytest.raises(ValueError, match="does not fit"):
        estimate(kernel._replace(shared_bytes=H100.shared_bytes), [1])


def test_a_trace_skips_masks_and_follows_loops_side_by_side():
    inner = [[f".L_{n}:", PRODUCT, f"@P0 BRA `(.L_{n})"] for n in (2, 3)]
    masking = ["@P1 BRA `(.L_4)", "FSEL R2, R2, R3, P2", ".L_4:"]
    code = sass.parse(listing(".L_1:", "NOP", *inner[0], *inner[1], *masking, EXPONENTIAL, "@P0 BRA `(.L_1)", "EXIT"))
    units = [each.unit for each in trace.unrolled(code, trips=3, inner_trips=5)]
    assert (units.count(sass.Unit.TENSOR), units.count(sass.Unit.MUFU), units.count(sass.Unit.ALU)) == (30, 3, 0)
    with pytest.raises(ValueError, match="needs a loop with tensor-core products"):
        trace.unrolled(sass.parse(listing(EXPONENTIAL, "EXIT")), 1)


@pytest.mark.parametrize(("triangle", "tiles"), [(False, 4 * 8), (True, 8 + 6 + 4 + 2)])
def test_the_programs_trips_cover_the_sweep(triangle, tiles):
    given = {"BLOCK_M": 128, "BLOCK_N": 64, "first_row": 0, "first_column": 0, "end_column": 500, "TRIANGLE": triangle}
    assert sum(trips_of(given, (4, 3, 2))) == 2 * tiles


def test_the_model_is_within_a_quarter_of_published_timings():
    script = """
import itertools
from bench.offline.model.validate import runs
print(*(run.predicted() / run.published for run in itertools.islice(runs(), 4)))
"""
    ratios = [float(word) for word in python("-c", script).split()]
    assert len(ratios) == 4 and all(0.75 < ratio < 1.25 for ratio in ratios)


def test_the_command_prints_each_kernel_and_says_that_it_estimates():
    output = python("-m", "bench.estimate", "nt-xent", "--batch", "8192")
    assert "estimates" in output and "wcl_two_way_exp_bounded_fast" in output and "wcl_backward_exp" in output


def test_an_estimate_over_its_ceiling_is_reported(monkeypatch):
    monkeypatch.setattr(command.Step, "estimate", lambda step: {"sweep": 6.0})
    (problem,) = command.against_ceilings([command.Step("wcl"), command.Step("nt-xent")])
    assert problem.startswith("nt-xent, D = 128: an estimated 6.00 ms")


@pytest.mark.parametrize(("times", "chosen"), [({32: 9.7}, None), ({32: 9.7, 64: 9.5, 128: 9.0, 256: 1.0}, 128)])
def test_the_tuner_keeps_the_present_tile_unless_a_sound_one_gains_a_tenth_of_the_sweep(times, chosen, monkeypatch):
    key, tile = "forward fast 128 one", lambda columns: TileConfig(128, columns, 0, 8, 3)

    def columns():
        return tiles.choose(90, [key]).columns

    monkeypatch.setattr(tune, "likeliest", lambda arch, key: map(tile, times))
    monkeypatch.setattr(tune.audit, "launches_of", lambda *_: [])
    monkeypatch.setattr(tune, "_sweeps", lambda *_: [((key,), SimpleNamespace(name="sweep"))])
    monkeypatch.setattr(tune.audit, "faults", lambda *_: ["spills"] * (columns() == 256))
    monkeypatch.setattr(tune, "_estimate", lambda _: {"sweep": times.get(columns(), 10.0) - 6, "other": 6})
    with tiles.using({key: tile(16)}):
        trials = tune._contest((key,), [tune.audit.Scenario("nt-xent")])
    assert tuner.winners(trials) == ({key: tile(chosen)} if chosen else {})
