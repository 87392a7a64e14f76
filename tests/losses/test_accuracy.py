"""The accuracy table, against dense float64, on every path through both fast back ends."""

import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import wcl_fast
from bench import parity
from tests.support import DEVICE, WITH_TEMPERATURE, assert_near, make, run
from wcl_fast.selfcheck.cases import CASES, FORMS, PLAIN
from wcl_kernels import tiles
from wcl_kernels.instruments import watched
from wcl_kernels.tiled import sweeps


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Make a small batch span several tiles of the torch back end."""
    monkeypatch.setattr(sweeps, "CPU_TILES", sweeps.TileSizes(64, 32, 96))
    monkeypatch.setattr(sweeps, "DEVICE_TILES", sweeps.TileSizes(64, 32, 96))


@contextlib.contextmanager
def square_tiles(side):
    """The interpreter's time goes by the number of tiles. Tests without this keep the table's own."""
    choose, changes = tiles.choose, {"rows": side, "columns": side} if DEVICE == "cpu" else {}
    with mock.patch.object(tiles, "choose", lambda *args: choose(*args)._replace(**changes)), tiles.tuned():
        yield  # under a new tuning, no earlier plan is used


@pytest.fixture
def coarse_tiles():
    with square_tiles(256):
        yield


def check_with_and_without_the_clamp(case, inputs, t, backend, precision):
    """A clamped anchor sends nothing through the backward sweep, and tight clusters clamp most of them."""
    parity.check(case, inputs, t, backend, precision)
    if case.function in parity.DEBIASED and parity.clamped_share(case, inputs, t) > 0.5:
        parity.check(case, inputs, t, backend, precision, tau_plus=0.0)


def rows_for(case, anchors):
    return anchors // 2 if case.inputs[0] == "z1" else anchors


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("t", [0.07, 0.01])
def test_exact_precision(case, backend, t, clustered, coarse_tiles):
    inputs = make(case, rows_for(case, 134), 96, biased_width=40, clustered=clustered)
    check_with_and_without_the_clamp(case, inputs, t, backend, "exact")


@pytest.mark.parametrize(("t", "clustered"), [(0.07, True), (0.01, False)])
def test_exact_precision_of_the_forms(form, backend, t, clustered, coarse_tiles):
    inputs = make(form, rows_for(form, 134), 96, biased_width=40, clustered=clustered)
    check_with_and_without_the_clamp(form, inputs, t, backend, "exact")


@pytest.mark.parametrize(
    ("name", "t", "anchors", "clustered"),
    [
        *((name, 0.2, 134, False) for name in PLAIN | FORMS),
        *((name, 0.07, 1026, True) for name in (*PLAIN, "wcl-weighted", "info-nce-guided", "clip-same-id")),
        # Among so many random negatives, few anchors are clear of a near-tie. The unfiltered test has those.
        *((name, 0.01, 1026, False) for name in WITH_TEMPERATURE if "semi-hard" not in name),
        *((name, *rest) for name in ("wcl", "clip") for rest in [(0.07, 1026, False), (0.01, 1026, True)]),
    ],
)
def test_fast_precision(name, t, anchors, clustered):
    """With just enough anchors that the operands really are rounded. The torch back end never rounds them."""
    case = CASES[name]
    inputs = make(case, rows_for(case, anchors), 96, biased_width=40, clustered=clustered)
    with square_tiles(256):
        check_with_and_without_the_clamp(case, inputs, t, "triton", "fast")


@pytest.mark.parametrize(("backend", "precision"), [("triton", "fast"), ("triton", "exact"), ("torch", "exact")])
@pytest.mark.parametrize(
    ("name", "t", "clustered"),
    [
        *((name, 0.07, True) for name in ("wcl", "dcl", "hcl", "supcon")),
        ("triplet", 1, False),
        ("logistic-semi-hard", 0.07, False),
    ],
)
def test_every_anchor_against_the_dense_formula_in_the_same_precision(name, t, clustered, backend, precision):
    """Unfiltered: at the clamp, the hinge and near-ties, and in classes so tight that their gradients cancel."""
    case = CASES[name]
    inputs = make(case, rows_for(case, 1026 if precision == "fast" else 500), 96, biased_width=40, clustered=clustered)
    if name == "supcon":
        centres = torch.randn(8, 96, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        inputs["labels"] = torch.arange(len(inputs["labels"]), device=DEVICE) % 8
        noise = make(case, len(inputs["labels"]), 96)["embeddings"].detach()
        inputs["embeddings"] = (centres[inputs["labels"]] + F.normalize(noise)).requires_grad_()  # cosines of 0.99
    with square_tiles(256):
        parity.check_unfiltered(case, inputs, t, backend, precision)


def test_the_table_is_not_claimed_for_inputs_with_few_clear_anchors():
    case = CASES["logistic-semi-hard"]
    with pytest.raises(ValueError, match=r"only \d+ of 1026 anchors"):
        parity.check(case, make(case, 513, 96), 0.07, "torch", "fast")


def test_errors_of_single_anchors_do_not_cancel():
    true, gradient = torch.ones(4, dtype=torch.float64), torch.ones(1)
    errors = parity.errors_between((true + torch.tensor([0.1, -0.1, 0, 0]), gradient), (true, gradient), slice(None))
    assert errors == pytest.approx((0, 0.1, 0))


@pytest.mark.parametrize("workspace", [0, 2**17, 2**26])
@pytest.mark.parametrize("t", [0.5, 0.01])
def test_pulls_made_in_the_forward_pass_from_kept_or_new_tiles(any_case, t, workspace):
    inputs = make(any_case, rows_for(any_case, 150), 24, dtype=torch.float64)
    found = run(any_case, inputs, t, backend="torch", workspace=workspace)
    assert_near(found, run(any_case, inputs, t, backend="reference"), 1e-11)


@pytest.mark.parametrize("seed", range(4))
def test_ragged_shapes(case, backend, seed):
    """Every case draws shapes and settings of its own."""
    draw = random.Random(f"{case.name} {seed}")
    batch, biased_width = draw.randint(8, 140 if seed < 2 else 70), draw.randint(2, 300)
    width = draw.randint(*[(2, 32), (33, 128), (129, 256), (257, 400)][seed])
    t, precision = draw.choice([0.01, 0.07, 0.2, 1.0]), draw.choice(["fast", "exact"])
    inputs = make(case, batch, width, biased_width=biased_width, clustered=draw.random() < 0.5, seed=seed)
    with square_tiles(128):
        check_with_and_without_the_clamp(case, inputs, t, backend, precision)


@pytest.mark.parametrize(("width", "precision", "t"), [(300, "fast", 0.2), (130, "exact", 0.01)])
@pytest.mark.parametrize("name", ["wcl", "hcl", "logistic", "triplet", "info-nce-queue", "clip", "siglip", "supcon"])
def test_wide_rows_in_several_blocks(name, width, precision, t, coarse_tiles):
    case = CASES[name]
    inputs = make(case, rows_for(case, 262), width, biased_width=20, clustered=True)
    with tiles.tuned(strip=(256, 256)):
        parity.check(
            case, inputs, t, "triton", precision, **({"tau_plus": 0.0} if case.function in parity.DEBIASED else {})
        )


@pytest.mark.parametrize("name", ["siglip", "siglip-same-id"])
def test_wide_siglip_with_its_pulls_made_in_the_forward_pass(name, coarse_tiles):
    case = CASES[name]
    inputs = make(case, 300, 300, clustered=True) | case.learnt_scalars(DEVICE)
    inputs["mask"] = torch.arange(300, device=DEVICE) % 7 > 0

    def outputs(x, **options):
        loss = 3 * case(x, **options)
        return [loss, *torch.autograd.grad(loss, [value for value in x.values() if value.requires_grad])]

    with tiles.tuned(strip=(256, 256), fast_from=(0, 0)):
        found = outputs(inputs, backend="triton", precision="fast")
    assert_near(found, outputs(parity.copies(inputs, torch.float64), backend="reference"), 1e-3)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        *(
            (name, 128)
            for name in ("wcl", "wcl-distance", "wcl-masked", "nt-xent", "nt-xent-mask", "nt-xent-ids", "clip")
        ),
        *[("wcl", 200), ("hcl", 300), ("clip", 300)],
    ],
)
def test_sweeps_in_several_launches(name, width):
    case = CASES[name]
    with square_tiles(128), tiles.tuned(triangle_from=0, band=2, chain=256):
        parity.check(case, make(case, 330 if name == "clip" else 165, width), 0.2, "triton", "fast")


@pytest.mark.parametrize("name", ["wcl", "logistic-semi-hard", "clip", "supcon"])
def test_one_program_walks_many_tiles(name):
    """A small batch is split into one tile for each program, which leaves the loop itself untested."""
    for t, precision in ((0.5, "fast"), (0.01, "exact")):
        with tiles.tuned(splits=1):
            check_with_and_without_the_clamp(
                CASES[name], make(CASES[name], 70 if name == "wcl" else 140, 64, clustered=True), t, "triton", precision
            )


@pytest.mark.parametrize("name", ["wcl", "siglip"])
def test_the_widest_rows(name, backend):
    parity.check(CASES[name], make(CASES[name], 3, 4096, biased_width=1025), 0.07, backend, "exact")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["wcl", "bias", "clip", "triplet-semi-hard"])
def test_half_inputs(name, backend, dtype, coarse_tiles):
    parity.check(CASES[name], make(CASES[name], 130, 64, dtype=dtype), 0.2, backend, "fast")


@pytest.mark.parametrize("t", [0.5, 0.01])
def test_float64_on_the_torch_back_end(case, t):
    inputs = make(case, 70, 24, biased_width=9, clustered=True, dtype=torch.float64)
    assert max(parity.measure(case, inputs, t, "torch", "exact")) < 1e-11


@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize("name", WITH_TEMPERATURE)
def test_a_learnable_temperature(name, backend, precision, coarse_tiles):
    case = CASES[name]
    inputs = make(case, rows_for(case, 134), 48, clustered=True)
    upstream = parity.clear_anchors(case, inputs, 0.2, precision)

    def differentiate(x, dtype, **options):
        t = torch.tensor(0.2, dtype=dtype, requires_grad=True)
        loss = (case(x, t, reduction="none", **options) * upstream).sum()
        return torch.autograd.grad(loss, [t, x[case.inputs[0]]])

    expected = differentiate(parity.copies(inputs, torch.float64), torch.float64, backend="reference")
    with tiles.tuned(fast_from=(0, 0)):
        found = differentiate(inputs, torch.float32, backend=backend, precision=precision)
    assert_near(found, expected, parity.tolerance(precision, 0.2).gradient)


@pytest.mark.parametrize("factor", [1e-12, 65536.0])
@pytest.mark.parametrize("name", ["wcl", "hcl", "siglip", "supcon"])
def test_scaling_the_loss_only_scales_the_gradient(name, factor, coarse_tiles):
    """Coefficients pass through float16, whose range is far narrower than that of upstream gradients."""
    case = CASES[name]
    inputs = make(case, 130, 48)
    upstream = torch.ones(130 * case.anchors_per_row, device=inputs[case.inputs[0]].device)
    plain, scaled = (
        parity.evaluate(case, inputs, 0.2, upstream * f, backend="triton", precision="fast")[1] for f in (1, factor)
    )
    assert_near([scaled / factor], [plain], 1e-3)


@pytest.mark.parametrize("name", ["nt-xent", "clip", "siglip", "supcon"])
def test_a_tiny_loss_keeps_its_digits(name, backend):
    case, x = CASES[name], make(CASES["nt-xent"], 6, 200)
    first, second = x["z1"].detach(), (x["z1"] + 0.3 * F.normalize(x["z2"])).detach()
    inputs = dict(zip(case.inputs, (first.requires_grad_(), second.requires_grad_()), strict=True))
    if name == "supcon":
        both = torch.cat([first, second]).detach().requires_grad_()
        inputs = {"embeddings": both, "labels": torch.arange(12, device=both.device) % 6}
    options = {"logit_bias": -60.0} if name == "siglip" else {}
    t = 0.01 if name == "siglip" else 0.025
    assert 0 < case(inputs, t, backend=backend, **options) < 1e-10
    parity.check(case, inputs, t, backend, "exact", **options)


@pytest.mark.parametrize("factor", [1e-12, 1.0, 2.0**40])
@pytest.mark.parametrize("side", [1.0, -1.0])
@pytest.mark.parametrize("name", ["nt-xent", "nt-xent-ids", "clip-masked", "logsumexp"])
def test_the_plain_softmax_needs_no_maxima_down_to_a_temperature_of_0_015(name, side, factor, backend):
    """Cosines near 1 and −1 take the sums to both ends of float32, and the upstream gradient must not pass them."""
    case = CASES[name]
    inputs = make(case, 20, 40)
    for x, sign in zip((inputs[name] for name in case.inputs), (1.0, side), strict=True):
        x.detach().copy_(F.normalize(x.detach()) + sign)
    upstream = torch.full((20 * case.anchors_per_row,), factor, device=DEVICE)
    with watched() as launches:
        found = parity.evaluate(case, inputs, 0.015, upstream, backend=backend, precision="exact")
    assert not any("shifted" in launch.description for launch in launches)
    expected = parity.evaluate(case, parity.copies(inputs, torch.float64), 0.015, upstream, backend="reference")
    assert_near(found, expected, parity.tolerance("exact", 0.015).gradient)


def test_the_triangle_at_a_temperature_of_0_015():
    with square_tiles(128), tiles.tuned(triangle_from=0, fast_from=(0, 0)), watched() as launches:
        parity.check(CASES["nt-xent"], make(CASES["nt-xent"], 165, 128, clustered=True), 0.015, "triton", "fast")
    assert any("two_way_exp_bounded" in launch.description for launch in launches)


@pytest.mark.parametrize(("t", "beta"), [(0.5, 10.0), (0.1, 10.0), (0.2, 0.3)])
def test_other_betas(backend, t, beta):
    errors = parity.measure(CASES["hcl"], make(CASES["hcl"], 20, 50, clustered=True), t, backend, "exact", beta=beta)
    assert max(errors) <= parity.tolerance("exact", t / (1 + beta)).gradient  # β steepens the logits as 1/t does


def test_rows_on_both_sides_of_the_clamp(backend):
    case = CASES["wcl"]
    inputs = make(case, 40, 32)
    with torch.no_grad():
        inputs["z2"][:20] = inputs["z1"][:20] + 0.05 * inputs["z2"][:20]
    losses = case(inputs, 0.1, reduction="none", backend=backend).view(2, 40)
    assert (losses[:, :20] < 1e-6).all() and (losses[:, 20:] > 1).all()
    parity.check(case, inputs, 0.1, backend, "exact")


def test_dot_products_of_rows_whose_lengths_differ_a_million_times(backend):
    """The documented range. The long row has a dimension of its own, so that the others' losses stay ordinary."""
    case = CASES["clip-dot"]
    inputs = make(case, 20, 48)
    with torch.no_grad():
        inputs["image"][:, 0] = inputs["text"][:, 0] = inputs["image"][0] = 0
        inputs["image"][0, 0] = 1e6 * inputs["image"][1:].norm(dim=1).min()
    found, expected = (
        case(x, reduction="none", backend=name)
        for x, name in ((inputs, backend), (parity.copies(inputs, torch.float64), "reference"))
    )
    assert_near([found], [expected])


def test_a_nearly_collapsed_biased_encoder(backend):
    inputs = make(CASES["bias"], 50, 16)
    inputs = {name: (1 + 0.01 * x).detach().requires_grad_() for name, x in inputs.items()}
    parity.check(CASES["bias"], inputs, 0.5, backend, "exact")


def test_fast_rounds_and_exact_does_not():
    case = CASES["nt-xent"]
    inputs = make(case, 67, 96)
    fast, exact = (parity.measure(case, inputs, 0.2, "triton", precision) for precision in ("fast", "exact"))
    assert fast.gradient > 20 * exact.gradient


def test_the_same_call_gives_the_same_bits(case, backend, coarse_tiles):
    inputs = make(case, 70, 40)
    torch.use_deterministic_algorithms(False)
    first, second = (run(case, inputs, backend=backend, precision="fast") for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_learnt_scales_gradient_near_0_is_as_accurate_as_its_terms():
    image, noise = torch.randn(2, 130, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    text, scale = image + 2 * noise, torch.tensor(20.0, dtype=torch.float64, device=DEVICE, requires_grad=True)
    for _ in range(8):  # Newton's method
        loss = wcl_fast.clip_loss(image.double(), text.double(), scale, backend="reference")
        (slope,) = torch.autograd.grad(loss, scale, create_graph=True)
        scale = (scale - slope / torch.autograd.grad(slope, scale)[0]).detach().requires_grad_()
    with tiles.tuned(fast_from=(0, 0)):
        loss = wcl_fast.clip_loss(image, text, scale.float(), backend="triton", precision="fast")
    term = torch.cosine_similarity(image, text).mean()
    assert abs(slope) < 1e-9 and abs(torch.autograd.grad(loss, scale)[0]) < 1e-3 * term


@pytest.mark.parametrize("distance", [1e-3, 1e-2, 1e-1])
def test_the_gradient_of_a_student_near_its_teacher_is_as_accurate_as_its_terms(distance):
    teacher, noise = torch.randn(2, 2, 130, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    student = (teacher + distance * noise).requires_grad_()
    with tiles.tuned(fast_from=(0, 0)):
        found = wcl_fast.distillation_loss(*student, (*teacher,), temperature=0.07, backend="triton", precision="fast")
    wide = student.double()
    expected = wcl_fast.distillation_loss(*wide, (*teacher.double(),), temperature=0.07, backend="reference")
    term = wcl_fast.logsumexp(*student, temperature=0.07, reduction="mean")
    found, expected, term = (torch.autograd.grad(x, student)[0] for x in (found, expected, term))
    assert (found - expected).norm() < 1e-3 * term.norm()
