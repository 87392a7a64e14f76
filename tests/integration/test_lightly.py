"""`NTXentLoss` with a memory bank, against lightly's class in a MoCo loop."""

import copy
import inspect
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import wcl_fast
from tests.integration.peers import ONE_WORKER, MoCo, flat_gradient, peer, train_moco
from tests.support import DEVICE, assert_near

pytestmark = ONE_WORKER

# In a bank of 12 rows these end on its last row, run past it, and outnumber it.
BATCHES = [4, 4, 4, 5, 5, 5, 1, 15, 3]


def theirs(*arguments):
    return peer("lightly.loss").NTXentLoss(*arguments)


def moco(criterion, size=(12, 8), seed=0, **options):
    return MoCo(partial(criterion, 0.2, size, **options), seed).to(DEVICE)


def pair(rows=5, width=8):
    z1, z2 = torch.randn(2, rows, width, device=DEVICE)
    return z1.requires_grad_(), z2


def test_the_arguments_have_lightlys_order_and_defaults():
    found, expected = (
        [(p.name, p.default) for p in inspect.signature(cls).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
        for cls in (wcl_fast.NTXentLoss, peer("lightly.loss").NTXentLoss)
    )
    assert found == expected


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
def test_a_moco_loop_that_wraps_the_bank(backend):
    assert_near(train_moco(moco(wcl_fast.NTXentLoss, backend=backend), BATCHES), train_moco(moco(theirs), BATCHES))


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [saved_and_loaded, copy.deepcopy])
def test_a_saved_module_keeps_its_bank(duplicate):
    ours, original = moco(wcl_fast.NTXentLoss), moco(theirs)
    for model in (ours, original):
        train_moco(model, BATCHES[:4])
    assert_near(train_moco(duplicate(ours), BATCHES), train_moco(duplicate(original), BATCHES))
    assert ours.criterion.memory_bank.bank_ptr == 5


def test_checkpoints_hold_no_bank_and_load_into_the_other_class():
    ours, original = moco(wcl_fast.NTXentLoss), moco(theirs)
    for model in (ours, original):
        train_moco(model, BATCHES[:4])
    resumed = moco(wcl_fast.NTXentLoss, seed=5), moco(theirs, seed=5)
    for model, source in zip(resumed, (original, ours), strict=True):
        model.load_state_dict(saved_and_loaded(source.state_dict()))
    assert not ours.criterion.state_dict()
    assert_near(*(train_moco(model, BATCHES) for model in resumed))


def test_a_bank_without_a_width_takes_that_of_a_first_validation_batch():
    model = moco(wcl_fast.NTXentLoss, 12)
    assert model.criterion.memory_bank.size == (12,)
    with torch.inference_mode():
        embeddings = torch.randn(2, 5, 8, device=DEVICE)
        torch.manual_seed(0)
        model.criterion(*embeddings)
    assert "size=(12, 8)" in repr(model.criterion)
    assert_near(train_moco(model, BATCHES), train_moco(moco(theirs), BATCHES))


def test_the_bank_follows_the_batch_to_its_device():
    criterion = wcl_fast.NTXentLoss(0.2, (12, 8))
    criterion(*(x.to("meta") for x in pair()))  # whose values cannot be read, so nothing waits for them either
    assert criterion.memory_bank.bank.is_meta and criterion.memory_bank.bank_ptr.is_meta


def test_only_a_step_that_trains_the_first_input_fills_the_bank():
    criterion, (z1, z2) = wcl_fast.NTXentLoss(0.2, (12, 8)).to(DEVICE), pair()
    before = criterion.memory_bank.bank.clone()
    criterion(z2, z1)
    with torch.no_grad():
        criterion(z1, z2)
    assert torch.equal(criterion.memory_bank.bank, before) and criterion.memory_bank.bank_ptr == 0


@pytest.mark.parametrize("compiler", [None, "aot_eager_decomp_partition"])
def test_each_term_of_a_symmetric_loss_keeps_the_bank_that_it_read(compiler):
    z1, z2 = (x.requires_grad_() for x in pair())
    ours, original = moco(wcl_fast.NTXentLoss).criterion, moco(theirs).criterion
    if compiler:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend=compiler)
    found, expected = (
        [loss := f(z1, z2) + f(z2, z1), *torch.autograd.grad(loss, (z1, z2)), f.memory_bank.bank]
        for f in (ours, original)
    )
    assert_near(found, expected)


def test_padding_stays_out_of_the_bank():
    ours, original = moco(wcl_fast.NTXentLoss).criterion, moco(theirs).criterion
    for kept in ([0, 1, 1, 0, 1], [1] * 5, [0, 0, 0, 0, 1], [1, 0, 1, 1, 1], [0, 1, 0, 1, 0]):
        (z1, z2), mask = pair(), torch.tensor(kept, dtype=torch.bool, device=DEVICE)
        z2[~mask] = torch.nan
        found, expected = (
            [loss, *torch.autograd.grad(loss, z1), f.memory_bank.bank, f.memory_bank.bank_ptr]
            for f, loss in ((ours, ours(z1, z2, mask=mask)), (original, original(z1[mask], z2[mask])))
        )
        assert_near(found, expected)


def test_half_precision_keys_are_stored_as_float32_unit_rows():
    criterion, (z1, z2) = wcl_fast.NTXentLoss(0.2, (12, 8)), pair()
    with torch.autocast(DEVICE, torch.bfloat16):
        criterion(z1.bfloat16(), z2.bfloat16()).backward()
    torch.testing.assert_close(criterion.memory_bank.bank[:5], F.normalize(z2.bfloat16().float()))


def test_gradient_caching_fills_the_bank_once():
    class Embeds(MoCo):
        def embed(self, view1, view2):  # its module holds the bank, so the replay sets and restores that too
            return self.encoder(view1), self.key_encoder(view2)

    cached, plain = (Embeds(partial(cls, 0.2, (12, 8))).to(DEVICE) for cls in (wcl_fast.NTXentLoss, theirs))
    for views in torch.randn(2, 2, 5, 6, device=DEVICE):
        wcl_fast.cached_loss(cached.criterion, [(cached.embed, tuple(views))], micro_batch=2).backward()
        plain.criterion(*plain.embed(*views)).backward()
        assert_near(*([flat_gradient(model), model.criterion.memory_bank.bank] for model in (cached, plain)))


@pytest.mark.parametrize("size", [0, (0,), (0, 8), [0, 8]])
def test_a_bank_without_rows_is_simclr(size):
    z1, z2 = pair()
    assert wcl_fast.NTXentLoss(0.5, size)(z1, z2) == wcl_fast.nt_xent_loss(z1, z2)


@pytest.mark.parametrize("size", [-1, (), (4, 0), (4, 2**19 + 1), (4, 8, 2), 2**40, 4.0, True, None, "4"])
def test_a_bad_size_is_refused(size):
    with pytest.raises((TypeError, ValueError), match="memory_bank_size must be 0, a number of rows"):
        wcl_fast.NTXentLoss(0.5, size)


def test_a_bad_call_is_refused_and_leaves_the_bank_alone():
    criterion, (z1, z2) = wcl_fast.NTXentLoss(0.5, (12, 8)), pair()
    with pytest.raises(ValueError, match=r"z1 must have the memory bank's width, 8, got shape \(5, 6\)"):
        criterion(*pair(width=6))
    with pytest.raises(ValueError, match="z1 and z2 must have the same number of rows"):
        criterion(z1, z2[:4])
    for name in ("ids", "candidate_weight", "guide"):
        with pytest.raises(ValueError, match=f"{name} cannot be used with a memory bank.*in_batch=False"):
            criterion(z1, z2, **{name: torch.arange(5)})
    assert criterion.memory_bank.bank_ptr == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_which_would_read_a_later_bank_is_refused(reentrant):
    loss = checkpoint(wcl_fast.NTXentLoss(0.5, (12, 8)), *pair(), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="outside activation checkpointing"):
        loss.backward()
