"""The examples run, and learn."""

import runpy

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("name", ["simclr", "wcl", "clip", "moco"])
def test_the_loss_falls(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] - 0.2
