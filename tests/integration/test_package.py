"""The package as a whole: its released pickles, its docstrings and its imports."""

import ast
import doctest
import graphlib
import inspect

import pytest
import torch

import wcl_fast
from tests.integration.peers import peer
from tests.support import ROOT, python

SAMPLES = ROOT / "tests/data/released"
PACKAGES = {"wcl_fast": ROOT, "wcl_kernels": ROOT / "kernels", "wcl_train": ROOT / "train"}


@pytest.mark.parametrize("release", ["29e48d5", "0679e64"])
def test_a_module_that_a_release_pickled_gives_the_loss_that_it_gave_then(release):
    peer("pytorch_metric_learning")
    samples = torch.load(SAMPLES / release / "modules.pt", weights_only=False)
    assert samples.keys() >= {"bank", "wcl", "info_nce", "clip", "siglip"}
    for name, (module, inputs, loss) in samples.items():
        assert module(*inputs).item() == pytest.approx(loss, 1e-5), name
        assert type(module).__name__ in repr(module)


@pytest.mark.parametrize("name", wcl_fast.__all__)
def test_every_public_name_has_an_example_that_runs(name):
    scope = {"torch": torch, "wcl_fast": wcl_fast}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(wcl_fast, name)), scope, name, None, None)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def imports_by_module():
    """Also the imports inside functions."""
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for package, root in PACKAGES.items()
        for path in (root / package).rglob("*.py")
    }

    def imported(node):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            return [name if name in files else node.module for name in names]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    return {
        module: {name for node in ast.walk(ast.parse(path.read_text("utf-8"))) for name in imported(node)} & set(files)
        for module, path in files.items()
    }


def test_imports_run_one_way_and_in_no_circle():
    graph = imports_by_module()
    assert "wcl_fast._call.call" in graph["wcl_fast.losses.softmax"]
    graphlib.TopologicalSorter({name: found for name, found in graph.items() if "train" not in name}).prepare()
    layers = ["wcl_kernels", "wcl_fast", "wcl_train"]
    for module, names in graph.items():
        assert all(layers.index(name.split(".")[0]) <= layers.index(module.split(".")[0]) for name in names), module


def test_a_loss_on_the_cpu_needs_torch_alone():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "sentence_transformers", "transformers", "lightly", "open_clip"]))
import torch, wcl_fast
print(wcl_fast.__version__, wcl_fast.nt_xent_loss(torch.eye(4), torch.eye(4)).item())
"""
    version, loss = python("-c", script).split()
    assert version == wcl_fast.__version__ and float(loss) == pytest.approx(0.5944, abs=1e-4)
