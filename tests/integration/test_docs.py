"""The manual's code runs, and its tables are true. `make docs` checks its links."""

import inspect
import json
import os
import re
import subprocess
import sys

import pytest

import wcl_fast
from bench import results
from tests.support import DEVICE, ROOT, python


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def test_the_readmes_commands_run(tmp_path):
    """In this environment, with nothing installed anew, and with the demo and the tests cut short."""
    demo = "import sys, wcl_train.demo as d; from wcl_train.__main__ import main; d.BATCHES.update(cpu=(8,), cuda=(8,))"
    programs = {
        "wcl": f'-c "{demo}; sys.exit(main())" "$@" --epochs 1 --out {tmp_path}/demo',
        "python": '"$@" -n 0 -p no:cacheprovider tests/losses/test_weights.py',
    }
    (tmp_path / "bin").mkdir()
    for name, arguments in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nexec {sys.executable} {arguments}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    for name in (".has-train", ".has-test", "oldest-triton/.installed", "newest-triton/.installed"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    _, commands = blocks(ROOT / "README.md", "sh")
    environment = os.environ | {"VENV": str(tmp_path), "MAKEFLAGS": "", "PYTHONPATH": ".:kernels:train"}
    done = subprocess.run(["sh", "-ec", commands], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "demo/loss.png").exists() and " passed" in done.stdout
    assert set(re.findall(r"^```(\w+)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)) == {"sh", "python"}


def test_the_readmes_python_needs_only_what_it_installs():
    """A plain install brings torch and its own requirements."""
    absent = ["lightly", "numpy", "open_clip", "sentence_transformers", "torchvision", "transformers"]
    code = "\n".join(
        [f"import sys; sys.modules.update(dict.fromkeys({absent}))", *blocks(ROOT / "README.md", "python")]
    )
    assert "FAILED" not in python("-c", f"{code}\nassert loss.isfinite() and loss.requires_grad")


@pytest.mark.parametrize("page", ["losses", "candidates", "weights", "own-loss"])
def test_the_python_blocks_run_in_order(page):
    scope = {}
    for block in blocks(ROOT / f"docs/{page}.md", "python"):
        exec(block, scope)
    assert scope["loss"].isfinite() and scope["loss"].requires_grad


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU it would tune the tiles for the other tests")
def test_the_examples_of_checking_run():
    scope = {}
    with pytest.warns(UserWarning, match="Nothing was tuned"):
        exec("\n".join(blocks(ROOT / "docs/checking.md", "python")), scope)
    assert scope["report"].ok


def test_the_table_of_which_loss_takes_which_keyword():
    table = (ROOT / "docs/losses.md").read_text("utf-8").partition("| Keyword | Taken by |")[2].split("\n\n")[0]
    functions = [name for name in wcl_fast.__all__ if name.endswith("_loss") and name != "cached_loss"] + ["logsumexp"]
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", table, re.MULTILINE)
    assert len(rows) > 10
    for keywords, takers in rows:
        for keyword in re.findall(r"\w+", keywords):
            true = [name for name in functions if keyword in inspect.signature(getattr(wcl_fast, name)).parameters]
            assert set(takers.split(", ")) == {name.removesuffix("_loss") for name in true}, keyword


def test_the_figures_are_those_of_the_records():
    for path, text in results.pages(json.loads(results.RECORDS.read_text("utf-8"))).items():
        assert path.read_text("utf-8") == text, "run python -m bench.results"
