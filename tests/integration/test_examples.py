"""The examples run, and learn."""

import runpy
import sys

import pytest

from tests.integration.peers import ONE_WORKER, peer
from tests.integration.peers_trainer import reset_accelerate
from tests.support import ROOT


@pytest.mark.parametrize("name", ["simclr", "wcl", "clip", "moco"])
def test_the_loss_falls(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] - 0.2


@pytest.mark.parametrize("name", ["retriever", pytest.param("distillation", marks=ONE_WORKER)])
def test_held_out_recall_rises(name, monkeypatch, capsys):
    if name == "distillation":
        peer("sentence_transformers")
    monkeypatch.setattr(sys, "argv", [name, "--sentences", "300"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    recalls = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert recalls[-1] > recalls[0] + 0.2


@ONE_WORKER
def test_fine_tuning_text_embeddings(tmp_path, monkeypatch, capsys):
    package = peer("sentence_transformers")
    monkeypatch.setattr(sys, "argv", ["text_embeddings.py", "--out", str(tmp_path), "--epochs", "4"])
    try:
        runpy.run_path(str(ROOT / "examples" / "text_embeddings.py"))
    finally:
        reset_accelerate()
    *_, first, _, last = capsys.readouterr().out.split()
    assert float(last) < float(first) - 0.2
    assert package.SentenceTransformer(str(tmp_path)).encode("Kestrel").shape == (384,)
