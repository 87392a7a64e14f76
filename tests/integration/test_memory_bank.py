"""The memory bank through what training does to it: overflow, resuming, and being built without memory."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import DEVICE
from wcl_fast import NTXentLoss


def batch(step, rows=5):
    z1, z2 = torch.randn(2, rows, 8, generator=torch.Generator().manual_seed(step)).to(DEVICE)
    return z1.requires_grad_(), z2


def model(size=(12, 8), **options):
    """The criterion is a submodule, so that it is moved and loaded through its parent."""
    return nn.Sequential(NTXentLoss(0.2, size, **options), nn.Linear(2, 2))


def trained(size=(12, 8), **options):
    result = model(size, **options).to(DEVICE)
    for step in range(4):
        result[0](*batch(step))
    return result


def on_meta(size=(12, 8), **options):
    with torch.device("meta"):
        return model(size, **options)


def assert_same_steps(found, expected):
    for step in range(10, 14):
        torch.testing.assert_close(found[0](*batch(step)), expected[0](*batch(step)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_an_overflow_spoils_one_step_and_the_other_keys_join(value, dtype):
    criterion, (z1, z2) = NTXentLoss(0.2, (12, 8)).to(DEVICE), batch(0)
    before, z2 = criterion.memory_bank.bank.clone(), z2.to(dtype)
    z2[1, 3] = value
    assert not criterion(z1, z2, mask=torch.arange(5, device=DEVICE) != 3).isfinite()
    torch.testing.assert_close(criterion.memory_bank.bank, torch.cat([F.normalize(z2[::2].float()), before[3:]]))
    assert criterion.memory_bank.bank_ptr == 3
    assert criterion(*batch(1)).isfinite()


def test_a_batch_without_a_finite_key_changes_nothing():
    found = trained()
    expected, (z1, z2) = copy.deepcopy(found), batch(0, rows=15)
    found[0](z1, z2 * torch.inf)
    assert_same_steps(found, expected)


@pytest.mark.parametrize("size", [(12, 8), 12])
@pytest.mark.parametrize("built", ["with memory", "to_empty", "assign"])
def test_a_persistent_bank_resumes_where_it_was(built, size):
    first = trained(size, persistent_bank=True)
    second = (model if built == "with memory" else on_meta)(size, persistent_bank=True)
    if built == "to_empty":
        second.to_empty(device=DEVICE)
    second.load_state_dict(copy.deepcopy(first.state_dict()), assign=built == "assign")
    assert_same_steps(second, first)
    assert list(second[0].state_dict()) == ["memory_bank.bank", "memory_bank.bank_ptr"]


def test_a_checkpoint_from_before_the_first_batch_starts_the_bank_anew():
    used = trained(12, persistent_bank=True)
    before = used[0].memory_bank.bank.clone()
    used.load_state_dict(model(12, persistent_bank=True).state_dict())
    assert used[0].memory_bank.bank_ptr == 0 and not (used[0].memory_bank.bank == before).any()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({}, "Missing key.*memory_bank.bank"),
        ({"size": (10, 8), "persistent_bank": True}, "size mismatch for 0.memory_bank.bank"),
        ({"size": (12, 6), "persistent_bank": True}, "size mismatch for 0.memory_bank.bank"),
    ],
)
def test_a_checkpoint_without_this_bank_is_refused(saved, message):
    with pytest.raises(RuntimeError, match=message):
        model(persistent_bank=True).load_state_dict(model(**saved).state_dict())


def test_a_bad_persistent_bank_is_refused():
    with pytest.raises(ValueError, match="persistent_bank=True needs a memory bank, got memory_bank_size=0"):
        NTXentLoss(persistent_bank=True)
    with pytest.raises(TypeError, match="persistent_bank must be True or False, got 'yes'"):
        NTXentLoss(0.2, 12, persistent_bank="yes")


def swap_buffers(empty, rows, pointer):
    """As transformers and Accelerate do, which call no method of the module."""
    empty[0].memory_bank._buffers.update(bank=rows.to(DEVICE), bank_ptr=torch.tensor([pointer], device=DEVICE))


def reset_as_fsdp_does(empty):
    empty[0].memory_bank.to_empty(device=DEVICE, recurse=False)
    empty[0].memory_bank.reset_parameters()


LOADERS = {
    "to_empty": lambda empty: empty.to_empty(device=DEVICE),
    "assign": lambda empty: empty.load_state_dict(model().state_dict(), assign=True) and empty.to(DEVICE),
    "reset_parameters": reset_as_fsdp_does,
    "none": lambda empty: None,
    "memory of zeros": lambda empty: swap_buffers(empty, torch.zeros(12, 8), 0),
    "memory of NaN": lambda empty: swap_buffers(empty, torch.full((12, 8), torch.nan), 0),
    "memory of other numbers": lambda empty: swap_buffers(empty, torch.rand(12, 8) + 1, 3),
    "a position out of range": lambda empty: swap_buffers(empty, torch.eye(8)[[0] * 12], 2**40),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_bank_from_the_meta_device_starts_as_random_unit_rows(loader):
    empty = on_meta()
    LOADERS[loader](empty)
    with torch.inference_mode():
        assert empty[0](*batch(0)).isfinite()
    memory = empty[0].memory_bank
    torch.testing.assert_close(memory.bank.norm(dim=1), torch.ones(12, device=DEVICE))
    assert len(memory.bank.unique(dim=0)) == 12
    empty[0](*batch(1))
    assert memory.bank_ptr == 5


def test_a_bank_that_a_loader_has_swapped_in_is_kept():
    first, second = trained(), on_meta(persistent_bank=True)
    first[0].memory_bank.bank[7] = 0
    swap_buffers(second, first[0].memory_bank.bank.clone(), int(first[0].memory_bank.bank_ptr))
    assert_same_steps(second, first)


def test_unwritten_memory_is_not_saved():
    empty = on_meta(persistent_bank=True)
    LOADERS["memory of NaN"](empty)
    torch.testing.assert_close(empty[0].state_dict()["memory_bank.bank"].norm(dim=1).cpu(), torch.ones(12))


def test_to_empty_keeps_a_bank_that_has_rows():
    first = trained()
    assert_same_steps(copy.deepcopy(first).to_empty(device=DEVICE), first)


def test_a_bank_pickled_with_nothing_but_its_buffers():
    first = trained()
    del first[0].memory_bank._may_be_unwritten
    assert_same_steps(pickle.loads(pickle.dumps(first)), first)


def test_a_bank_built_under_a_float64_default_leaves_a_float32_loss_so():
    torch.set_default_dtype(torch.float64)
    try:
        criterion = NTXentLoss(memory_bank_size=(8, 4))
    finally:
        torch.set_default_dtype(torch.float32)
    assert criterion(torch.randn(3, 4), torch.randn(3, 4)).dtype == torch.float32
