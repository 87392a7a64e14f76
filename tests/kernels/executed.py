"""The compiled PTX against float64, with races checked. `test_executed` runs this in a process that can compile."""

import contextlib
import functools
import os
import shlex
from unittest import mock

import pytest
import torch

import wcl_fast
from bench import parity
from tests.losses import test_logsumexp, test_many_candidates, test_ties
from tests.ptx_runner import running
from tests.support import assert_near, outputs
from tests.support.text import text_pairs
from wcl_fast.selfcheck.cases import CASES, FORMS, PLAIN, SUMS
from wcl_fast.selfcheck.loss_call import LossCall
from wcl_kernels import tiles
from wcl_train.__main__ import main as wcl
from wcl_train.training.metrics import read_metrics


@contextlib.contextmanager
def executing(arch=90, **tuning):
    """One program walks all of its rows' columns, so that the loops make several trips."""
    with running(arch, rough=True) as log, tiles.tuned(**{"splits": 1, "fast_from": (0, 0)} | tuning):
        yield log
    assert log.launches


def check(name, anchors, width, arch=90, t=0.2, precision="fast", workspace=None, **tuning):
    """Returns the names of the kernels that ran."""
    case = CASES[name]
    batch = anchors // 2 if case.inputs[0] in ("z1", "b1") else anchors // 3 if name == "supcon-views" else anchors
    learnt = {name: x for name, x in case.learnt_scalars().items() if not (torch.is_tensor(t) and name == case.scale)}
    inputs = case.make(batch, width) | learnt
    with executing(arch, **tuning) as log:
        if case.jumps:
            parity.check(case, inputs, t, "triton", precision)
        else:
            found = outputs(case, inputs, t, backend="triton", precision=precision, workspace=workspace)
            expected = outputs(case, parity.copies(inputs, torch.float64), t, backend="reference")
            limits = parity.tolerance(precision, torch.as_tensor(t).item())
            assert_near(found[:1], expected[:1], limits.loss)
            assert_near(found[1:], expected[1:], limits.gradient)
    return [launch.kernel for launch in log.launches]


@pytest.mark.parametrize("name", PLAIN)
def test_losses(name):
    check(name, 202, 100)


@pytest.mark.parametrize("name", FORMS)
def test_forms(name):
    check(name, 126, 100)


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("learnt", [False, True])
def test_sums(name, learnt):
    check(name, 202, 100, t=torch.tensor(0.2, requires_grad=True) if learnt else 0.2)


def test_sums_at_the_edges():
    with executing():
        for sizes in ((1, 1), (1, 70), (70, 1), (63, 129), (128, 64)):
            test_logsumexp.test_sizes_around_a_tile("triton", *sizes, learnt=True)
        test_logsumexp.test_empty_sums_pass_no_gradient_on_even_if_it_is_nan("triton", 0.5, "ids")
        test_logsumexp.test_one_tensor_as_both_inputs("triton", normalize=True)


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_sums_of_tensor_cores_tie_with_the_positive(precision):
    with executing():
        test_ties.test_only_copies_tie("triton", precision, "main", "keys")


def test_sums_of_tensor_cores_do_not_mine_a_copy_of_the_positive():
    with executing():
        test_ties.test_a_copy_of_the_positive_is_not_mined("triton", "fast")


@pytest.mark.parametrize("width", [200, 300])
def test_forms_of_mining_in_wider_rows(width):
    """The wide tile is taken in slices, and the rows fill more than one tile."""
    check("triplet-semi-hard", 330, width)


@pytest.mark.parametrize("name", ["rank", "rank-in-corpus"])
def test_forms_rank(name):
    inputs = CASES[name].make(100, 100)
    with executing():
        assert torch.equal(CASES[name](inputs, backend="triton"), CASES[name](inputs, backend="reference"))


@pytest.mark.parametrize(
    ("name", "width"), [("cross-entropy", 100), ("cross-entropy-biased", 100), ("cross-entropy", 320)]
)
def test_targets(name, width):
    check(name, 70, width)


def test_targets_near_zero_and_at_a_scale_of_100():
    with executing():
        test_many_candidates.test_cross_entropy_keeps_its_digits_near_zero("triton", "fast", 128)
        test_many_candidates.test_ignoring_every_target_gives_zeros("triton", 0.0)
        test_many_candidates.test_distillation("triton", "fast", 128, 0.01, 0.01, 3.0, True)
        test_many_candidates.test_distillation("triton", "fast", 128, 0.04, 0.025, 0.3, True)


@pytest.mark.parametrize(("arch", "anchors"), [(90, 402), (80, 126)])
def test_wcl_with_more_trips_than_stages(arch, anchors):
    assert len(check("wcl", anchors, 100, arch)) == 6


def test_wcl_on_the_triangle_in_several_bands():
    kernels = check("wcl", 330, 100, triangle_from=0, band=1)
    assert {"wcl_two_way_similarity_weighted_bounded_fast", "wcl_fold", "wcl_norms"} <= set(kernels)


def test_wcl_exact_with_a_learnable_temperature_and_split_columns():
    kernels = check("wcl", 70, 20, t=torch.tensor(0.1, requires_grad=True), precision="exact", splits=32)
    assert "wcl_backward_similarity_weighted_shifted_exact" in kernels


@pytest.mark.parametrize("name", ["nt-xent", "nt-xent-mask", "nt-xent-ids", "hcl", "wcl-distance", "wcl-masked"])
def test_tuned_triangles_with_more_trips_than_stages(name):
    assert any("two_way" in kernel for kernel in check(name, 330, 100, triangle_from=0))


def test_tuned_wide_rows_with_more_trips_than_stages():
    check("clip", 260, 320, workspace=0)


@pytest.mark.parametrize(
    ("name", "precision", "learnt"),
    [("info-nce", "fast", False), ("info-nce-dot", "fast", True), ("clip", "fast", True), ("info-nce", "exact", False)],
)
def test_kept_cosines_in_two_bands_or_in_part(name, precision, learnt):
    t, workspace = torch.tensor(0.2, requires_grad=True) if learnt else 0.02, 2**18 * (2 if precision == "exact" else 1)
    kernels = check(name, 260, 320, t=t, precision=precision, workspace=workspace)
    assert sum(kernel.endswith("_kept") for kernel in kernels) == (2 if name == "clip" else 4)


def test_kept_cosines_of_a_band_that_raises_the_limit():
    case = CASES["info-nce"]
    inputs = case.make(260, 320)
    inputs["key"].detach()[:256] = inputs["query"][:256]
    with executing():
        found = outputs(case, inputs, 0.1, backend="triton", precision="fast", workspace=2**18)
    assert_near(found, outputs(case, parity.copies(inputs, torch.float64), 0.1, backend="reference"), 1e-3)


def test_kept_cosines_train_a_layer_as_the_torch_back_end_does():
    rows, steps = (520, 5) if os.environ.get("WCL_TEST_TEXT_MODEL") else (100, 2)
    query, key = text_pairs(rows)

    def train(backend):
        weight, history = torch.eye(query.shape[1], requires_grad=True), []
        for _ in range(steps):
            options = {"backend": backend, "precision": "fast", "workspace": 2 * 256 * 768}
            loss = wcl_fast.info_nce_loss(query @ weight, key @ weight, temperature=0.05, **options)
            (gradient,) = torch.autograd.grad(loss, weight)
            weight.detach().sub_(gradient)
            history.append((loss.detach(), gradient))
        return history

    with executing() as log:
        found = train("triton")
    assert {launch.kernel for launch in log.launches if "ward_" in launch.kernel} == {
        f"wcl_{direction}_exp_bounded_fast_kept" for direction in ("forward", "backward")
    }
    for (loss, gradient), (true_loss, true_gradient) in zip(found, train("torch"), strict=True):
        print(f"{loss:.6f} for {true_loss:.6f}, gradient off by {parity.relative(gradient, true_gradient):.1e}")
        assert_near([loss], [true_loss], 1e-4)
        assert_near([gradient], [true_gradient], 1e-3)
    assert found[-1][0] < found[0][0]


def test_paths_of_wide_rows():
    assert not any("backward" in kernel for kernel in check("siglip", 120, 300))
    assert any("backward" in kernel for kernel in check("nt-xent", 120, 300))


@pytest.mark.parametrize(("name", "triangle_from"), [("nt-xent", 8192), ("wcl", 0)])
def test_paths_give_the_same_bits_with_the_blocks_in_reverse(name, triangle_from):
    case, runs = CASES[name], []
    inputs = case.make(70, 100)
    for backwards in (False, True):
        with running(90, backwards=backwards), tiles.tuned(fast_from=(0, 0), triangle_from=triangle_from):
            runs += [outputs(case, inputs, 0.2, backend="triton", precision="fast") for _ in range(1 + backwards)]
    assert all(all(map(torch.equal, runs[0], other)) for other in runs[1:])


class WclSteps:
    """Keeps the arguments of each training step's `wcl_loss`, and the gradients that its backward pass really gave."""

    def __init__(self):
        self.steps = []

    def note_call(self, loss, arguments, kind):
        if loss == "wcl_loss" and arguments["z1"].requires_grad and torch.is_grad_enabled():
            gradients = {}
            for name in ("z1", "z2"):
                arguments[name].register_hook(functools.partial(gradients.__setitem__, name))
            self.steps.append((LossCall.of(wcl_fast.wcl_loss, arguments, kind), gradients))


def test_paths_of_a_training_run_give_the_torch_back_ends_losses_and_weights(tmp_path):
    """On scikit-learn's handwritten digits, or on the class folders that WCL_TEST_IMAGES names."""
    images = os.environ.get("WCL_TEST_IMAGES")
    command = ["train", "simclr-small", "--data", images, "--method", "wcl"] if images else ["train", "digits"]
    steps = 3  # training amplifies rounding: after that, even the reference drifts from the torch back end
    batch = 192 if images else 72  # so that the triangle has tiles off its diagonal
    command += shlex.split(
        f"--max-steps {steps} --log-every 1 --batch-size {batch} --embedding-dim 128 --precision fast"
    )
    command += shlex.split("--optimizer sgd --lr 0.1 --biased-lr 0.001 --warmup-epochs 0 --knn-every 0")
    command += shlex.split("--device cpu --workers 0")

    def train(name, *options):
        assert wcl([*command, "--out", str(tmp_path / name), *options]) == 0
        weights = torch.cat([x.flatten() for x in torch.load(tmp_path / name / "encoder.pt").values() if x.dim() > 1])
        losses = [[record["loss"], record["biased_loss"]] for record in read_metrics(tmp_path / name)]
        return torch.tensor(losses), weights

    _, start = train("start", "--epochs", "0")
    expected_losses, expected_weights = train("torch", "--backend", "torch")
    observing = mock.patch("wcl_fast._call.arguments.observers", [seen := WclSteps()])
    with observing, running(90, rough=True) as log, tiles.tuned(triangle_from=0, splits=1):
        losses, weights = train("kernels", "--backend", "triton")
    kernels = [launch.kernel for launch in log.launches]
    for sweep in ("two_way_similarity_norms", "two_way_similarity_weighted"):
        assert kernels.count(f"wcl_{sweep}_bounded_fast") == 2 * steps  # the log's clamped share needs one too
    assert kernels.count("wcl_backward_similarity_weighted_bounded_fast") == kernels.count("wcl_bias_finish") == steps
    print(losses, (losses / expected_losses - 1).abs().max())
    torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=0)
    assert len(seen.steps) == steps
    for call, gradients in seen.steps:
        _, expected = call.in_float64("reference").step()
        found, expected = (torch.cat([each["z1"], each["z2"]]) for each in (gradients, expected))
        print(f"the gradient is off by {parity.relative(found, expected):.1e}")
        assert_near([found], [expected], parity.tolerance("fast", call.temperature).gradient)
    if not images:  # a ResNet amplifies rounding so much that the reference's update is 2% from the torch back end's
        assert_near([weights - start], [expected_weights - start], 1e-2)
