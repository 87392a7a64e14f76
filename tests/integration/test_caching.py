"""`cached_backward` against an ordinary backward pass over the same micro-batches."""

import copy
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import wcl_fast
from wcl_fast import cached_backward


def encoder(*middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 4)).double()


def in_chunks(module, inputs, count=3):
    return torch.cat([module(chunk) for chunk in inputs.tensor_split(count)])


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@pytest.fixture
def views():
    torch.manual_seed(0)
    return torch.randn(2, 11, 6, dtype=torch.float64).unbind()  # 11 rows split unevenly, into 4, 4 and 3


def wcl_objective(z1, z2, b1, b2):
    return wcl_fast.wcl_loss(z1, z2, b1, b2) + wcl_fast.bias_amplifying_loss(b1, b2)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Dropout(0.5),
        lambda: nn.BatchNorm1d(16),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    ],
    ids=["dropout", "batch norm", "spectral norm"],
)
def test_gradients_buffers_and_random_state_equal_the_uncached_ones(layer, views):
    cached = nn.ModuleList([encoder(layer()), encoder(layer())])
    plain = copy.deepcopy(cached)
    torch.manual_seed(1)
    expected = wcl_objective(*(in_chunks(module, view) for module in plain for view in views))
    expected.backward()
    random_state = torch.get_rng_state()
    torch.manual_seed(1)
    loss = cached_backward(wcl_objective, [(module, view) for module in cached for view in views], micro_batch=4)
    torch.testing.assert_close(loss, expected.detach())
    torch.testing.assert_close(gradients(cached), gradients(plain))
    torch.testing.assert_close(cached.state_dict(), plain.state_dict())  # with num_batches_tracked
    assert torch.equal(torch.get_rng_state(), random_state)


def test_an_encoder_without_a_gradient_runs_once(views):
    main, biased = encoder(), encoder(nn.BatchNorm1d(16))
    cached_backward(wcl_fast.wcl_loss, [(module, view) for module in (main, biased) for view in views], micro_batch=4)
    assert biased[0].weight.grad is None
    assert biased[1].num_batches_tracked == 6
    assert main[0].weight.grad.any()


def test_only_one_micro_batchs_activations_are_alive_at_a_time(views):
    model, saved, most = encoder(), weakref.WeakSet(), []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved.add(self)
            most.append(sum(each.tensor.numel() for each in saved if each.tensor.shape == (1, 16)))

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda each: each.tensor):
        cached_backward(lambda z: z.square().sum(), [(model, views[0])], micro_batch=1)
    assert max(most) == 2 * 16  # the Tanh's output, saved by it and by the layer after it


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = encoder(), encoder()
        self.log_scale = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))

    def embed_text(self, text):
        return self.text(text)

    def forward(self, image, text):
        return self.image(image), self.text(text), self.log_scale.exp()


class ScaleOutside(TwoTowers):
    def forward(self, image, text):
        return super().forward(image, text)[:2]


@pytest.mark.parametrize("style", ["tuple", "mapping", "separate towers"])
def test_two_towers_and_a_learnable_scale_accumulate_their_gradients(style, views):
    model, (image, text) = TwoTowers(), views
    wcl_fast.clip_loss(*model(image, text)).backward()
    twice = {name: 2 * gradient for name, gradient in gradients(model).items()}
    if style == "separate towers":
        passes = [(model.image, image), (model.embed_text, text)]
        cached_backward(lambda a, b: wcl_fast.clip_loss(a, b, model.log_scale.exp()), passes, micro_batch=4)
    else:
        inputs = (image, text) if style == "tuple" else {"text": text, "image": image}
        cached_backward(wcl_fast.clip_loss, [(model, inputs)], micro_batch=4)
    torch.testing.assert_close(gradients(model), twice)


def test_autocast_reaches_every_weight(views):
    """Autocast caches the first pass's casts, which have no graph."""
    cached, (first, second) = encoder().float(), (view.float() for view in views)
    plain = copy.deepcopy(cached)
    with torch.autocast("cpu", torch.bfloat16):
        cached_backward(wcl_fast.nt_xent_loss, [(cached, first), (cached, second)], micro_batch=11)
        expected = wcl_fast.nt_xent_loss(plain(first), plain(second))
    expected.backward()
    torch.testing.assert_close(gradients(cached), gradients(plain), rtol=2e-2, atol=2e-3)


def test_bad_arguments_are_named(views):
    model, (first, second) = encoder(), views
    with pytest.raises(ValueError, match="micro_batch must be a positive integer, got 0"):
        cached_backward(torch.sum, [(model, first)], micro_batch=0)
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module or a method of one, got function"):
        cached_backward(torch.sum, [(lambda x: model(x), first)], micro_batch=4)
    with pytest.raises(ValueError, match=r"equally many rows, got \[11, 5\]"):
        cached_backward(torch.sum, [(TwoTowers(), (first, second[:5]))], micro_batch=4)
    with pytest.raises(ValueError, match=r"got 4 rows but returned shape \(24,\)"):
        cached_backward(torch.sum, [(nn.Flatten(0), first)], micro_batch=4)
    with pytest.raises(ValueError, match=r"0-dim tensor, got shape \(11, 4\)"):
        cached_backward(torch.abs, [(model, first)], micro_batch=4)
    with pytest.raises(ValueError, match="must have no graph"):
        cached_backward(torch.sum, [(model, first.clone().requires_grad_() * 2)], micro_batch=4)
    with pytest.raises(RuntimeError, match="no_grad"), torch.no_grad():
        cached_backward(torch.sum, [(model, first)], micro_batch=4)


def run_rank(rank, store, views):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    for split in (9, 11):  # three micro-batches against one, then against an empty one
        mine = [view.tensor_split([split])[rank] for view in views]
        for model in (encoder(), ScaleOutside()):
            plain, parallel, reductions = copy.deepcopy(model), DistributedDataParallel(model), []
            parallel.register_comm_hook(reductions, lambda seen, bucket: seen.append(1) or allreduce_hook(None, bucket))
            for step in (1, 2):  # DDP rebuilds its buckets in the second step
                if isinstance(model, ScaleOutside):
                    wcl_fast.clip_loss(*plain(*views), plain.log_scale.exp()).backward()
                    cached_backward(
                        lambda a, b, m=model: wcl_fast.clip_loss(a, b, m.log_scale.exp(), gather_distributed=True),
                        [(parallel, mine)],
                        micro_batch=4,
                    )
                else:
                    wcl_fast.nt_xent_loss(*map(plain, views)).backward()
                    cached_backward(
                        lambda a, b: wcl_fast.nt_xent_loss(a, b, gather_distributed=True),
                        [
                            (torch.compile(parallel, backend="eager") if split == 11 else parallel, view)
                            for view in mine
                        ],
                        micro_batch=4,
                    )
                assert len(reductions) == step
                torch.testing.assert_close(gradients(model), gradients(plain))
    dist.destroy_process_group()


def test_ddp_reduces_once_and_matches_one_process(views, child_env, tmp_path):
    torch.save(views, tmp_path / "views.pt")
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=child_env) for rank in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), f"{sys.argv[2]}/store", torch.load(f"{sys.argv[2]}/views.pt"))
