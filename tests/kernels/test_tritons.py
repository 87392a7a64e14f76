"""What happens with each supported Triton, and with one that cannot be used."""

import shutil
import sys
import tomllib
import types
import warnings
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import INSTALLED, NEWEST, OLDEST, ROOT, assert_near, make, python, run
from wcl_fast._call import backends
from wcl_fast.selfcheck.cases import CASES
from wcl_kernels.gpu.host import launch, runtime

GPU = torch.device("cuda", 5)


@pytest.mark.parametrize("triton", [OLDEST, NEWEST])
def test_parity_in_other_interpreters(triton):
    selection = "several_launches or one_program_walks or (exact_precision and triton and 0.07-True)"
    arguments = ["-q", "-x", "-p", "no:cacheprovider", "tests/losses/test_accuracy.py", "-k", selection]
    python("-m", "pytest", *arguments, interpret=True, first_on_path=triton.path)


@pytest.mark.parametrize("triton", [INSTALLED, NEWEST])
def test_the_interpreter_as_it_comes(triton):
    """Without this project's set-up, as in a user's own script."""
    script = """
from bench import parity
from wcl_fast.selfcheck.cases import CASES
from wcl_kernels import tiles
with tiles.tuned(triangle_from=0, fast_from=(0, 0)):
    for name in ("wcl", "clip", "bias"):
        assert max(parity.measure(CASES[name], CASES[name].make(9, 40), 0.5, "triton", "fast")) < 2e-3
"""
    python("-c", script, interpret=True, first_on_path=triton.path)


def test_every_launch_says_whether_to_fuse_multiplies_and_adds(any_case):
    """Triton 3.9 warns otherwise, and later ones change their default."""
    with mock.patch.object(launch.Launch, "__call__", autospec=True) as launched:
        run(any_case, make(any_case, 6, 8), backend="triton")
    assert launched.called and all("enable_fp_fusion" in call.args[0].fixed for call in launched.mock_calls)


def test_a_changed_record_changes_every_kernels_key_in_the_disk_cache(tmp_path):
    script = """
import sys
sys.path.insert(0, sys.argv[1])
import torch, wcl_fast
from wcl_kernels.gpu.host.launch import Launch
Launch.__call__ = lambda self, *arguments: print(self.fixed["VARIANT"].cache_key)
z = torch.randn(8, 32, requires_grad=True)
(wcl_fast.nt_xent_loss(z, z, backend="triton") + wcl_fast.bias_amplifying_loss(z, z, backend="triton")).backward()
"""
    shutil.copytree(ROOT / "kernels/wcl_kernels", tmp_path / "wcl_kernels")
    before = python("-c", script, tmp_path, interpret=True).split()
    path = tmp_path / "wcl_kernels/gpu/device/records.py"
    first, second = "    first_factor: Value", "    other_factor: Value"
    path.write_text(path.read_text().replace(first, "@").replace(second, first).replace("\n@  #", f"\n{second}  #"))
    after = python("-c", script, tmp_path, interpret=True).split()
    assert len(before) == len(after) == 9 and not set(before) & set(after)


def test_installing_leaves_the_triton_of_torchs_own_build_alone():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert not any("triton" in each for each in needed)


def test_a_step_under_the_flop_counter():
    """That of PyTorch 2.11 fails on the mixed-precision products of wide rows, so it must not see them."""
    case = CASES["clip"]
    inputs = make(case, 4, 300)
    with FlopCounterMode(display=False) as counter:
        found = run(case, inputs, backend="triton")
    assert_near(found, run(case, inputs, backend="reference"))
    assert counter.get_total_flops() == 0


@pytest.mark.parametrize("triton", [INSTALLED, OLDEST, NEWEST])
def test_an_unknown_target_and_an_old_driver_are_found_by_compiling_and_loading(triton):
    script = """
import torch
from triton.runtime import driver
from bench.offline.host import dropped_launches
from wcl_kernels.gpu.host import runtime

def refuse(*arguments):
    raise RuntimeError("device kernel image is invalid")

for arch, old_driver in ((90, False), (91, False), (90, True)):
    with dropped_launches(arch) as launched:
        if old_driver:
            driver.active.utils.load_binary = refuse
        print(repr(runtime.failure(torch.device("cpu"))))
    assert not launched
"""
    sound, unknown, old = python("-c", script, first_on_path=triton.path).splitlines()
    assert sound == "''" and "cannot compile for cpu" in unknown and "sm_91" in unknown
    assert "the driver cannot load" in old and "image is invalid" in old


def replace_triton(monkeypatch, **attributes):
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(**attributes) if attributes else None)


def half_remove_triton(monkeypatch):
    monkeypatch.setattr(backends, "backend_named", backends.backend_named.__wrapped__)
    monkeypatch.delattr("wcl_kernels.gpu.plan", raising=False)
    monkeypatch.delitem(sys.modules, "wcl_kernels.gpu.plan", raising=False)
    monkeypatch.setitem(sys.modules, "wcl_kernels.gpu.host.launch", None)


def fail(monkeypatch, name, message):
    monkeypatch.setattr(
        runtime, name, mock.Mock(side_effect=RuntimeError(message), **{"warmup.side_effect": RuntimeError(message)})
    )


@pytest.fixture
def gpu(monkeypatch):
    """A GPU that the kernels serve, until a test spoils something."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: GPU.index)
    monkeypatch.setattr(runtime, "current_device", lambda: GPU.index)
    monkeypatch.setattr(runtime, "wcl_probe", mock.MagicMock())
    monkeypatch.setattr(backends, "_served_gpus", set())
    yield GPU
    backends._automatic_backend.cache_clear()


def test_a_sound_gpu_gets_the_kernels(gpu):
    assert backends.resolve_backend("auto", gpu, False) == backends.resolve_backend("triton", gpu, False) == "triton"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (replace_triton, "Triton is missing or broken"),
        (lambda patch: replace_triton(patch, __version__="3.3.1"), "Triton 3.6 or newer, and 3.3.1 is installed"),
        (half_remove_triton, "Triton is missing or broken .ModuleNotFoundError"),
        (lambda patch: fail(patch, "current_device", "no cc"), "C compiler and Python.h.*no cc"),
        (lambda patch: fail(patch, "wcl_probe", "sm_110a is not defined"), "cannot compile for cuda:5.*sm_110a"),
        (lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5)), "8.0 or newer.*7.5"),
        (lambda patch: patch.setattr(torch.version, "hip", "7.0"), "written for NVIDIA"),
    ],
)
def test_auto_warns_once_with_the_cause_and_triton_refuses(gpu, monkeypatch, spoil, cause):
    spoil(monkeypatch)
    with pytest.warns(UserWarning, match=f"slower torch back end.*{cause}"):
        assert backends.resolve_backend("auto", gpu, False) == "torch"
    with warnings.catch_warnings(action="error"):
        assert backends.resolve_backend("auto", gpu, False) == "torch"
    with pytest.raises(ValueError, match=f"backend='triton' cannot run.*{cause}"):
        backends.resolve_backend("triton", gpu, False)
