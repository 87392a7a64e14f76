"""The code in the README and on the pages about weights and own losses runs, and the docs' links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

from tests.integration.peers import ONE_WORKER, peer
from tests.support import DEVICE, ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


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

    (commands,) = blocks(ROOT / "README.md", "sh")
    environment = os.environ | {"VENV": str(tmp_path), "MAKEFLAGS": "", "PYTHONPATH": ".:kernels:train"}
    done = subprocess.run(["sh", "-ec", commands], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "demo/loss.png").exists() and " passed" in done.stdout
    assert set(re.findall(r"^```(\w+)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)) == {"sh", "python"}


@ONE_WORKER
@pytest.mark.parametrize("page", ["README.md", "docs/weights.md", "docs/own-loss.md"])
def test_the_python_blocks_run_in_order(page):
    peer("lightly")
    scope = {}
    for block in blocks(ROOT / page, "python"):
        exec(block, scope)
    assert scope["loss"].isfinite() and scope["loss"].requires_grad


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU it would tune the tiles for the other tests")
def test_the_examples_of_checking_run():
    scope = {}
    with pytest.warns(UserWarning, match="Nothing was tuned"):
        exec("\n".join(blocks(ROOT / "docs/checking.md", "python")), scope)
    assert scope["report"].ok


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
        file, _, heading = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], target
