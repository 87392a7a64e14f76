"""What the library's tests share."""

import os
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import torch

from wcl_fast.selfcheck.accuracy import LEAST_SIZE, require_near
from wcl_fast.selfcheck.cases import PLAIN, moved

ROOT = Path(__file__).parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WITH_TEMPERATURE = [name for name, case in PLAIN.items() if case.scale]
Triton = namedtuple("Triton", ["path", "version"])  # `path` goes first on PYTHONPATH


def _triton_in(variable, name, version):
    folder = os.environ.get(variable, "")
    reason = f"`make test` installs Triton {version} for this test"
    return pytest.param(Triton([folder], version), id=name, marks=pytest.mark.skipif(not folder, reason=reason))


INSTALLED = pytest.param(Triton([], ""), id="installed")
OLDEST = _triton_in("WCL_OLDEST_TRITON", "oldest", "3.6")
NEWEST = _triton_in("WCL_NEWEST_TRITON", "newest", "3.9")


def make(case, batch, width, **options):
    """The same inputs on every machine."""
    return moved(case.make(batch, width, **options), DEVICE)


def gradients(case, inputs, loss, **options):
    found = torch.autograd.grad(loss, [inputs[name] for name in case.trained], **options)
    return torch.cat([gradient.flatten() for gradient in found])


def run(case, inputs, t=None, **options):
    """The mean loss and its gradients."""
    loss = case(inputs, t, **options)
    return loss.detach(), gradients(case, inputs, loss)


def outputs(case, inputs, t, **options):
    """The mean loss, the gradients of the embeddings as one vector, and those of the learnt scalars."""
    learnt = [x for x in (t, *inputs.values()) if torch.is_tensor(x) and x.requires_grad and x.dim() == 0]
    trained = [inputs[name] for name in case.trained if inputs[name].requires_grad]
    loss = case(inputs, t, **options)
    found = torch.autograd.grad(3 * loss, [*trained, *learnt])
    return [loss.detach(), torch.cat([x.flatten() for x in found[: len(trained)]]), *found[len(trained) :]]


def assert_near(found, expected, tolerance=2e-5):
    """Each tensor is within `tolerance` of its counterpart, relative to that one's norm."""
    for a, b in zip(found, expected, strict=True):
        require_near(a, b, tolerance, f"a result of shape {tuple(a.shape)}", least=LEAST_SIZE / (tolerance or 1))


def python(*arguments, interpret=False, first_on_path=(), **variables):
    """Run Python from the checkout in a fresh process, and return its output."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*first_on_path, ".", "kernels", "train"]),
        "OMP_NUM_THREADS": "1",
    }
    environment |= {"TRITON_INTERPRET": str(int(interpret))} | variables
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
