"""Kept cosines: wide rows give the same results whatever the `workspace` holds."""

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from bench import parity
from bench.timing import measure
from bench.work import work_of
from tests.losses.test_accuracy import square_tiles
from tests.support import DEVICE, assert_near, make, outputs
from tests.support.text import text_pairs
from wcl_fast import op
from wcl_fast.selfcheck.cases import CASES
from wcl_kernels import tiles
from wcl_kernels.instruments import watched

BATCH, WIDTH = 300, 264
PART = 2 * 256 * 512  # bytes for 256 anchors against BATCH candidates, as the kernels pad them
WORKSPACES = {"nothing": 0, "part": PART, "default": None}


@pytest.fixture(autouse=True)
def rounded_in_large_tiles():
    with square_tiles(256), tiles.tuned(fast_from=(0, 0)):
        yield


def assert_accurate(case, inputs, t, precision="fast", backend="triton", **options):
    found = outputs(case, inputs, t, backend=backend, precision=precision, **options)
    options.pop("workspace", None)
    expected = outputs(case, parity.copies(inputs, torch.float64), t, backend="reference", **options)
    limits = parity.tolerance(precision, torch.as_tensor(t).item())
    assert_near(found[:1], expected[:1], limits.loss)
    assert_near(found[1:], expected[1:], limits.gradient)


def part_for(case, precision="fast"):
    return PART * (2 if "negatives" in case.inputs else 1) * (2 if precision == "exact" else 1)


@pytest.mark.parametrize("kept", ["part", "default"])
@pytest.mark.parametrize(
    "name",
    [
        *("info-nce", "info-nce-queue", "info-nce-moco", "info-nce-guided", "info-nce-dot"),
        *("clip", "clip-dot", "clip-same-id", "logsumexp", "logsumexp-weighted"),
    ],
)
def test_the_mean_and_each_anchor(name, kept, backend):
    case = CASES[name]
    inputs, workspace = make(case, BATCH, WIDTH, clustered=True), part_for(case) if kept == "part" else None
    assert_accurate(case, inputs, 0.07, backend=backend, workspace=workspace)
    parity.check(case, inputs, 0.07, backend, "fast", workspace=workspace)


@pytest.mark.parametrize("name", ["info-nce-queue", "clip", "siglip"])
def test_exact_precision_in_several_chains(name):
    case = CASES[name]
    with tiles.tuned(exact_chain=128, chain=256):
        assert_accurate(case, make(case, BATCH, WIDTH), 0.07, "exact", workspace=part_for(case, "exact"))


@pytest.mark.parametrize("name", ["info-nce", "clip", "siglip"])
def test_masks_ids_weights_and_a_learnt_temperature(name):
    case, rows = CASES[name], torch.arange(BATCH, device=DEVICE)
    inputs = make(case, BATCH, WIDTH) | {"mask": rows % 7 > 0, "ids": rows % 200, "candidate_weight": rows % 4 / 2}
    inputs[case.inputs[0]].detach()[0] = torch.nan  # a masked row
    assert_accurate(case, inputs, torch.tensor(0.1, device=DEVICE, requires_grad=True), workspace=PART)


@pytest.mark.parametrize("frozen", [("query",), ("key",), ("key", "negatives"), ("query", "key")])
def test_frozen_sides(frozen):
    case = CASES["info-nce-queue"]
    inputs = make(case, BATCH, WIDTH)
    for name in frozen:
        inputs[name].requires_grad_(False)
    assert_accurate(case, inputs, 0.1, workspace=part_for(case))


def unit_rows(seed, rows=BATCH):
    return F.normalize(torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed))).to(DEVICE)


def towers(case, first, second):
    return {name: x.clone().requires_grad_() for name, x in zip(case.inputs, (first, second), strict=True)}


@pytest.mark.parametrize("hard_first", [False, True])
def test_bands_whose_gradients_differ_by_many_powers_of_ten(hard_first):
    """A band with larger dlogits than all before it rescales what those have added."""
    case, query = CASES["info-nce"], unit_rows(0, 600)
    noise = torch.tensor([0.1, 1.0, 8.0], device=DEVICE).repeat_interleave(256)[:600, None]
    inputs = towers(case, query, query + (noise.flip(0) if hard_first else noise) * unit_rows(1, 600))
    assert_accurate(case, inputs, 0.03, workspace=2 * 256 * 768)
    if not hard_first:  # the first band's own rows keep their digits beside the later ones
        found = outputs(case, inputs, 0.03, backend="triton", precision="fast", workspace=2 * 256 * 768)[1]
        expected = outputs(case, parity.copies(inputs, torch.float64), 0.03, backend="reference")[1]
        assert 0 < expected[: 256 * WIDTH].norm() < 1e-8 * expected.norm()
        assert_near([found[: 256 * WIDTH]], [expected[: 256 * WIDTH]], 1e-2)


@pytest.mark.parametrize("workspace", WORKSPACES.values(), ids=WORKSPACES)
@pytest.mark.parametrize("name", ["info-nce", "clip"])
@pytest.mark.parametrize("kind", ["opposed", "near copies", "tiny loss"])
def test_awkward_batches(kind, name, workspace):
    case, centre = CASES[name], unit_rows(2, 1)
    first, second, t = {
        "opposed": (centre + 0.655 * unit_rows(0), 0.655 * unit_rows(1) - centre, 0.01),  # all cosines are near −0.7
        "near copies": (unit_rows(0, 100).repeat(3, 1) + 0.1 * unit_rows(3), unit_rows(0, 100).repeat(3, 1), 0.02),
        "tiny loss": (unit_rows(0), unit_rows(0) + 0.3 * unit_rows(1), 0.02),
    }[kind]
    assert_accurate(case, towers(case, first, second + 0.1 * unit_rows(4)), t, workspace=workspace)


@pytest.mark.parametrize("workspace", WORKSPACES.values(), ids=WORKSPACES)
@pytest.mark.parametrize(("name", "t"), [("info-nce", 0.01), ("clip", 0.07)])
def test_embeddings_of_texts(name, t, workspace):
    case = CASES[name]
    assert_accurate(case, towers(case, *(x.to(DEVICE) for x in text_pairs(BATCH))), t, workspace=workspace)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["even", "uneven", "offset"])
@pytest.mark.parametrize(("name", "width"), [("info-nce-dot", 384), ("clip-dot", 384), ("info-nce-dot", 96)])
def test_dot_products_are_nearer_the_truth_than_the_dense_formula_under_autocast(name, width, kind, dtype):
    """Uneven rows differ in length by a factor of thousands. Offset ones are long, and have tiny cosines."""
    spread = 1.5 if kind == "uneven" else 0.0
    case, lengths = CASES[name], torch.randn(2, BATCH, 1, generator=torch.Generator().manual_seed(0)).mul(spread).exp()
    rows = F.normalize(torch.stack(list(text_pairs(BATCH)))[:, :, :width], dim=2) * lengths / lengths.max().sqrt()
    if kind == "offset":
        rows[:, :, :2] = 300 * torch.eye(2)[:, None]
    inputs = towers(case, *rows.to(DEVICE))

    def dense(first, second):
        logits, target = first @ second.T * 10, torch.arange(BATCH, device=DEVICE)
        directions = [logits, logits.T] if name == "clip-dot" else [logits]
        return torch.cat([F.cross_entropy(each, target, reduction="none") for each in directions])

    def results(losses, given):
        return losses.detach(), torch.cat(torch.autograd.grad(1024 * losses.mean(), list(given.values())))

    precise = parity.copies(inputs, torch.float64)
    expected = results(dense(*precise.values()), precise)
    with torch.autocast(DEVICE, dtype), watched() as launches:
        ours, theirs = case(inputs, 0.1, backend="triton", reduction="none"), dense(*inputs.values())
    assert any(launch.rounds for launch in launches)
    for found, rounded, true in zip(results(ours, inputs), results(theirs, inputs), expected, strict=True):
        assert parity.relative(found, true) < parity.relative(rounded, true)


def test_a_weight_function_decides_alike_in_both_sweeps():
    """Many cosines lie within an int16 step of the threshold. A pair that only one sweep counted would stand out."""
    axes = torch.eye(WIDTH, device=DEVICE)
    cos = 0.5 + 1e-4 * torch.linspace(-1, 1, 200, device=DEVICE)[:, None]
    candidates = (cos * axes[0] + (1 - cos**2).sqrt() * axes[1:201]).requires_grad_()
    for threshold in torch.linspace(0.4998, 0.5002, 14).tolist():
        t = torch.tensor(1.0, device=DEVICE, requires_grad=True)

        def below(pair, threshold=threshold):
            return op.where(pair.cos > threshold, 1e-6, 1.0)

        options = {"temperature": t, "pair_weight": below, "backend": "triton", "precision": "fast"}
        (by_t,) = torch.autograd.grad(wcl_fast.logsumexp(axes[:1], candidates, **options), t)
        assert by_t.item() == pytest.approx(-0.5, rel=2e-3)  # the dlogits add up to 1


@pytest.mark.parametrize("name", ["info-nce", "clip"])
def test_any_upstream_gradient_and_a_second_backward_pass(name, backend):
    case = CASES[name]
    inputs = make(case, BATCH, WIDTH)
    loss = case(inputs, 0.07, backend=backend, precision="fast", workspace=PART)
    plain, again, large, small = (
        torch.autograd.grad(loss, list(inputs.values()), torch.full_like(loss, factor), retain_graph=True)
        for factor in (1.0, 1.0, 2.0**24, 2.0**-40)
    )
    assert all(map(torch.equal, plain, again))
    assert_near([*(x * 2.0**-24 for x in large), *(x * 2.0**40 for x in small)], plain * 2, 1e-6)
    repeated = case(inputs, 0.07, backend=backend, precision="fast", workspace=PART)
    assert all(map(torch.equal, [loss, *plain], [repeated, *torch.autograd.grad(repeated, list(inputs.values()))]))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", ["info-nce-queue", "clip"])
def test_compiled_with_changing_batches_and_workspaces(name, reduction, backend):
    case = CASES[name]

    def loss(inputs, workspace):
        return case(inputs, backend=backend, precision="fast", workspace=workspace, reduction=reduction).sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for batch, workspace in ((BATCH, part_for(case)), (20, 2**20), (30, 0), (40, None)):
        inputs = make(case, batch, WIDTH)
        found, expected = (each(inputs, workspace) for each in (compiled, loss))
        gradients = [torch.autograd.grad(each, list(inputs.values())) for each in (found, expected)]
        assert all(map(torch.equal, [found, *gradients[0]], [expected, *gradients[1]]))


@pytest.mark.parametrize("name", ["info-nce", "clip", "logsumexp"])
def test_memory_grows_by_at_most_the_workspace_and_not_under_no_grad(name, backend):
    case = CASES[name]
    inputs = make(case, BATCH, WIDTH)

    def held(workspace):
        """From the forward pass to the backward one."""
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
            case(inputs, backend=backend, precision="fast", workspace=workspace, reduction="none")
        return sum(saved)

    @torch.no_grad()
    def peak_without_gradients(workspace):
        return measure.peak_bytes(lambda: case(inputs, backend=backend, precision="fast", workspace=workspace))

    assert 0.99 * PART <= held(PART) - held(0) <= PART
    assert peak_without_gradients(None) < peak_without_gradients(0) + PART / 4


@pytest.mark.parametrize("name", ["info-nce", "clip"])
def test_ten_times_the_batch_takes_at_most_ten_times_the_memory(name):
    """The kernels allocate nothing, so they need not run."""

    def peak(batch):
        inputs = CASES[name].unwritten(batch, WIDTH)
        return measure.peak_bytes(lambda: work_of(lambda: CASES[name](inputs, backend="triton").backward()))

    assert 4096 * 8192 < peak(40960) / 10 <= 1.02 * peak(4096)


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (2**63, ValueError), (2e9, TypeError), (True, TypeError)]
)
def test_a_workspace_that_is_no_count_of_bytes(value, error):
    with pytest.raises(error, match="workspace must be"):
        wcl_fast.info_nce_loss(torch.ones(2, 2), torch.ones(2, 2), workspace=value)
    with pytest.raises(error, match="workspace must be"):
        wcl_fast.InfoNCELoss(workspace=value)
