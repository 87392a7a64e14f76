"""`wcl_fast.tune`, on a clock that the tiles in use move."""

import pytest
import torch

import wcl_fast
from tests.support import DEVICE
from wcl_fast.selfcheck import timing, tuner
from wcl_kernels import tiles
from wcl_kernels.gpu.host import runtime
from wcl_kernels.gpu.host.launch import Launch
from wcl_kernels.tiles import TileConfig

FASTEST, FASTER, AS_FAST, TOO_LARGE = (TileConfig(rows, 16, 0, 4, 2) for rows in (16, 32, 64, 256))
BACKWARD = "backward exact 128 one exp bounded narrow"


@pytest.fixture
def inputs():
    views = torch.randn(2, 12, 16, generator=torch.Generator().manual_seed(0))
    return [x.to(DEVICE).requires_grad_() for x in views]


@pytest.fixture
def gpu(monkeypatch):
    """Only the backward sweep's time depends on its tile. That tile can be made `wrong`, or fast only by `luck`."""
    from triton.runtime.errors import OutOfResources

    class Gpu:
        now, wrong, luck, tile = 0.0, None, None, None

    def launch(self, *arguments, original=Launch.__call__):
        is_backward = self.tile_keys[:1] == (BACKWARD,)
        tile = tiles.choose(runtime.architecture(), self.tile_keys) if is_backward else None
        if tile == TOO_LARGE:
            raise OutOfResources(2**20, 2**16, "shared memory")
        original(self, *arguments)
        if is_backward:
            Gpu.tile = tile
            Gpu.now += {FASTEST: 0.5, FASTER: 0.7, AS_FAST: 0.99}.get(tile, 1.0)
            arguments[self.kernel.arg_names.index("out")].mul_(1.01 if tile == Gpu.wrong else 1)

    def seconds_of_one_round(clock, original=tuner.GpuClock.seconds):
        clock.rounds = 1
        seconds = original(clock)
        if Gpu.tile == Gpu.luck:
            Gpu.luck = None
            return 0.1
        return seconds

    monkeypatch.setattr(Launch, "__call__", launch)
    monkeypatch.setattr(timing, "clock", lambda device: lambda: Gpu.now)
    monkeypatch.setattr(tuner.GpuClock, "seconds", seconds_of_one_round)
    monkeypatch.setattr(tuner, "_obstacle", lambda call: "")
    monkeypatch.setattr(
        tuner, "candidates", lambda arch, key: [AS_FAST, TOO_LARGE, FASTER, FASTEST] * (key == BACKWARD)
    )
    with tiles.tuned():
        yield Gpu


def test_the_fastest_tile_is_used_from_then_on_and_can_be_saved(gpu, inputs, tmp_path):
    tuned = wcl_fast.tune(wcl_fast.nt_xent_loss, *inputs, backend="triton")
    assert tuned.tiles == {BACKWARD: FASTEST} and inputs[0].grad is None
    assert all(words in str(tuned) for words in ("chosen", "replaced", "kept", "does not fit", "Tiles changed: 1"))
    gpu.tile = None
    wcl_fast.nt_xent_loss(*inputs, backend="triton").backward()
    assert gpu.tile == FASTEST

    file, other = tmp_path / "tiles.json", {"sm_70": {"forward fast 128 one": FASTER}}
    tiles.write_table(file, other)
    tuned.save(file)
    assert tiles.read_table(file.read_text(), "") == other | {f"sm_{tuned.arch}": {BACKWARD: FASTEST}}


def test_a_wrong_tile_and_a_lucky_one_are_passed_over(gpu, inputs):
    gpu.wrong, gpu.luck = FASTEST, AS_FAST
    tuned = wcl_fast.tune(wcl_fast.nt_xent_loss, *inputs, backend="triton")
    outcomes = {trial.tile: trial.outcome for trial in tuned.trials}
    assert tuned.tiles == {BACKWARD: FASTER}
    assert (outcomes[FASTEST], outcomes[AS_FAST]) == ("FAILED the check", "not faster a second time")


def test_without_a_gpu_it_says_so_and_changes_nothing(inputs, tmp_path):
    before = tiles.tuning
    with pytest.warns(UserWarning, match="Nothing was tuned: tiles are timed on a CUDA GPU"):
        tuned = wcl_fast.tune(wcl_fast.nt_xent_loss, *(x.cpu() for x in inputs))
    with pytest.raises(RuntimeError, match="no table to save"):
        tuned.save(tmp_path / "tiles.json")
    assert tiles.tuning is before and not tuned.tiles and not list(tmp_path.iterdir())
