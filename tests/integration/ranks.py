"""One rank of `test_distributed`: runs every scenario, and prints each one's outcome as JSON."""

import copy
import datetime
import functools
import itertools
import json
import sys
import traceback
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tests.conftest  # noqa: F401  (sets up the interpreter)
import wcl_fast
from bench import parity
from bench.offline.host import Operators
from bench.work import work_of
from tests.losses.test_logsumexp import draw, rows
from tests.support import DEVICE, assert_near, gradients, make, run
from wcl_fast.selfcheck import accuracy
from wcl_fast.selfcheck.cases import CASES, FORMS, PLAIN, RECTANGLES
from wcl_kernels import tiles

RANK, WORLD = int(sys.argv[1]), int(sys.argv[2])
SIZES = {2: (5, 2), 3: (3, 0, 6)}[WORLD]
QUEUE_SIZES = {2: (3, 7), 3: (0, 8, 4)}[WORLD]


def own(inputs, sizes=SIZES):
    def part(name, x):
        if x.dim() == 0:
            return x
        return x.split(QUEUE_SIZES if name == "negatives" and x.dim() == 2 else sizes)[RANK]

    return {name: part(name, x) for name, x in inputs.items()}


class Model(torch.nn.Module):
    def __init__(self, case, learnt):
        super().__init__()
        torch.manual_seed(0)
        self.case, self.layer = case, torch.nn.Linear(8, 6)
        self.t = torch.nn.Parameter(torch.tensor(0.3)) if case.scale and learnt else 0.3
        self.bias = torch.nn.Parameter(torch.tensor(-2.0)) if case.name == "siglip" else None

    def forward(self, inputs, **options):
        embedded = {name: self.layer(x) if x.dim() > 1 else x for name, x in inputs.items()}
        return self.case(embedded, self.t, **options, **({} if self.bias is None else {"logit_bias": self.bias}))


def under_ddp(case, backend, learnt=True, reduction="mean", shared_queue=False):
    inputs = make(case, sum(SIZES), 8)
    alone, shared = Model(case, learnt).to(DEVICE).double(), DistributedDataParallel(Model(case, learnt).to(DEVICE))
    expected = alone(parity.copies(inputs, torch.float64), backend="reference", reduction=reduction)
    mine, options = own(inputs), {}
    if shared_queue:
        mine["negatives"], options = inputs["negatives"], {"gather_negatives": False}
    loss = shared(mine, backend=backend, reduction=reduction, gather_distributed=True, **options)
    expected.backward()
    loss.backward()
    mean = loss.detach() / WORLD
    dist.all_reduce(mean)
    assert_near([mean, *(p.grad for p in shared.parameters())], [expected, *(p.grad for p in alone.parameters())])


def per_anchor(case, backend, sizes=SIZES, width=8, precision="exact", frozen=None):
    """Each rank's own losses, and its rows' gradients under an upstream gradient that differs from row to row."""
    inputs = make(case, sum(sizes), width)
    upstream = torch.randn(case.anchors_per_row, sum(sizes), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    whole = parity.copies(inputs, torch.float64)
    expected = case(whole, 0.3, backend="reference", reduction="none").view_as(upstream)
    expected.backward(upstream.double())
    mine = parity.copies(own(inputs, sizes))
    trained = [name for name in case.trained if name != frozen]
    if frozen:
        mine[frozen].requires_grad_(False)
    losses = case(mine, 0.3, backend=backend, precision=precision, reduction="none", gather_distributed=True)
    losses.backward(upstream.split(sizes, 1)[RANK].flatten())
    wanted = own({name: whole[name].grad for name in trained}, sizes)
    found = [losses, *(mine[name].grad for name in trained)]
    tolerance = parity.tolerance(precision, 0.3).gradient
    assert_near(found, [expected.split(sizes, 1)[RANK].flatten(), *wanted.values()], tolerance)


def many_tiles(name, width):
    with tiles.tuned(strip=(256, 256)):
        per_anchor(CASES[name], "triton", (135, 131) if WORLD == 2 else (3, 133, 130), width, "fast")


def one_rectangle(name, backend, width, sizes=SIZES, precision="exact", workspace=None):
    """The ranks' sums have different upstream gradients, and one rank's is 0."""
    case, upstream = CASES[name], torch.tensor([0.0, 3.0, 1e-3], device=DEVICE)[:WORLD]
    inputs = make(case, sum(sizes), width)
    whole, mine = parity.copies(inputs, torch.float64), parity.copies(own(inputs, sizes))
    t, true_t = (torch.tensor(0.3, dtype=x[case.inputs[0]].dtype, requires_grad=True) for x in (mine, whole))
    by_anchor = case(whole, true_t, backend="reference", reduction="none").view(-1, sum(sizes))
    expected = torch.stack([WORLD * each.sum() for each in by_anchor.split(sizes, 1)])
    expected.backward(upstream.double())
    with tiles.tuned(fast_from=(0, 0)):
        options = {"backend": backend, "precision": precision, "workspace": workspace}
        loss = case(mine, t, reduction="sum", gather_distributed=True, **options)
    found, again = (
        torch.autograd.grad(loss, [t, *(mine[name] for name in case.trained)], upstream[RANK], retain_graph=True)
        for _ in range(2)
    )
    assert all(map(torch.equal, found, again))
    by_t = found[0].to(DEVICE)
    dist.all_reduce(by_t)
    wanted = own({name: whole[name].grad for name in case.trained}, sizes).values()
    limit = parity.tolerance(precision, 0.3).gradient
    assert_near([loss, by_t.cpu(), *found[1:]], [expected[RANK], true_t.grad, *wanted], limit)


def three_products_of_its_own_rectangle(name, backend):
    sizes = (768, 512)
    mine = own(make(CASES[name], sum(sizes), 320), sizes)
    options = {"backend": backend, "precision": "fast", "gather_distributed": True}
    work = work_of(lambda: CASES[name](mine, **options).backward())
    assert work.multiplications == 3 * sizes[RANK] * sum(sizes) * 320


def many_candidates(name, backend, pooled=True, reduction="mean"):
    """Each rank's targets are among its own candidates, and a rank may have candidates but no anchors."""
    case, table = replace(CASES[name], candidates_per_row=1), (4, 3) if WORLD == 2 else (2, 3, 4)
    inputs = make(case, sum(SIZES), 8)
    of_table = ("candidates", "candidate_bias", "candidate_ids", "teacher_1")
    mine = {
        key: x if key in of_table and not pooled else x.split(table if key in of_table else SIZES)[RANK]
        for key, x in inputs.items()
    }
    if "target" in inputs and pooled:
        targets = [x.where(x < 0, x % size) for x, size in zip(inputs["target"].split(SIZES), table, strict=True)]
        inputs["target"] = torch.cat([x.where(x < 0, x + sum(table[:rank])) for rank, x in enumerate(targets)])
        mine["target"] = targets[RANK]
    whole, mine = parity.copies(inputs, torch.float64), parity.copies(mine)
    expected = case(whole, 0.3, backend="reference", reduction=reduction)
    options = {"backend": backend, "reduction": reduction, "gather_distributed": True, "gather_candidates": pooled}
    loss = case(mine, 0.3, **options)
    expected.sum().backward()
    loss.sum().backward()
    times = 1 if reduction == "none" else WORLD
    total = loss.detach().sum()
    dist.all_reduce(total)
    assert_near([total], [times * expected.sum()])
    for key in case.trained:
        found, wanted = mine[key].grad, times * whole[key].grad
        if key in of_table and not pooled:
            dist.all_reduce(found)
        else:
            wanted = wanted.split(table if key in of_table else SIZES)[RANK]
        assert_near([found], [wanted])


def ranks_in_a_corpus_of_all_ranks(backend):
    queries, corpus = rows(sum(SIZES)).detach(), rows(5 * WORLD, seed=1).detach()
    positive = torch.arange(sum(SIZES), device=DEVICE) % 5
    starts = torch.cat([torch.full((size,), 5 * rank, device=DEVICE) for rank, size in enumerate(SIZES)])
    expected = wcl_fast.positive_rank(queries, corpus, positive=positive + starts, backend="reference")
    mine = queries.split(SIZES)[RANK], corpus.split(5)[RANK]
    found = wcl_fast.positive_rank(
        *mine, positive=positive.split(SIZES)[RANK], backend=backend, gather_distributed=True
    )
    assert expected.any() and torch.equal(found, expected.split(SIZES)[RANK])


def bad_candidates_on_one_rank():
    x, last = torch.ones(3, 4, device=DEVICE), int(RANK == WORLD - 1)
    target, bias = torch.arange(3, device=DEVICE), torch.zeros(3, device=DEVICE)
    cross_entropy = functools.partial(wcl_fast.cross_entropy_loss, x, x, gather_distributed=True)
    for call, message in [
        (lambda: cross_entropy(target + last), f"on rank {WORLD - 1}: target must be from 0 to 2"),
        (lambda: cross_entropy(target, candidate_bias=bias[last:]), f"on rank {WORLD - 1}: candidate_bias must have"),
        (lambda: cross_entropy(target, candidate_bias=bias if last else None), "candidate_bias must be given on every"),
        (lambda: cross_entropy(target, candidate_bias=bias.requires_grad_(bool(last))), "candidate_bias must require"),
        (lambda: wcl_fast.distillation_loss(x, x, (x, x[last:]), gather_distributed=True), r"on rank.*teacher\[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def a_table_that_every_rank_holds_is_not_pooled():
    table, mine, target = rows(20), rows(3, seed=1 + RANK), torch.arange(3, device=DEVICE)
    for call, keyword in [
        (functools.partial(wcl_fast.info_nce_loss, mine, mine, table), "gather_negatives"),
        (functools.partial(wcl_fast.cross_entropy_loss, mine, table, target), "gather_candidates"),
        (functools.partial(wcl_fast.logsumexp, mine, table), "gather_distributed"),
    ]:
        with pytest.raises(ValueError, match=f"count each row {WORLD} times; pass {keyword}=False"):
            call(gather_distributed=True)
        assert call(**{"gather_distributed": True, keyword: False}).isfinite().all()
    assert wcl_fast.info_nce_loss(mine, mine, 0 * table, gather_distributed=True).isfinite()
    assert wcl_fast.info_nce_loss(table, table, table, gather_distributed=True).isfinite()


def same_error_everywhere():
    x, last = torch.ones(3, 4, device=DEVICE), RANK == WORLD - 1
    for z1, z2, error, message in [
        (*[x[:, : 4 - last]] * 2, ValueError, r"z1 must have the same width on every rank, got \[4, .*3\]"),
        (x, x[:, : 4 - last], ValueError, f"on rank {WORLD - 1}: z1 and z2 must have the same width"),
        (x, x.long() if last else x, TypeError, f"on rank {WORLD - 1}: z2 must be float16"),
        (x.clone().requires_grad_(last), x, ValueError, "z1 must require a gradient on every rank or on none"),
        (x[:0], x[:0], ValueError, "z1 must have from 1 to"),
    ]:
        with pytest.raises(error, match=message):
            wcl_fast.nt_xent_loss(z1, z2, gather_distributed=True)


def ranks_that_disagree():
    x, last = torch.ones(3, 4, device=DEVICE), RANK == WORLD - 1
    ids = torch.arange(3, device=DEVICE)
    for loss, theirs, ours, message in [
        (wcl_fast.nt_xent_loss, {"temperature": 0.036}, {"temperature": 0.034}, r"temperature .* \[0.036, .*0.034\]"),
        (wcl_fast.nt_xent_loss, {"temperature": torch.tensor(0.1)}, {"temperature": torch.tensor(0.09)}, "temperature"),
        (wcl_fast.debiased_loss, {}, {"tau_plus": 0.2}, "tau_plus must be the same"),
        (wcl_fast.nt_logistic_loss, {}, {"mining": "semi_hard"}, "mining must be the same"),
        (wcl_fast.nt_xent_loss, {}, {"reduction": "sum"}, "reduction must be the same"),
        (wcl_fast.nt_xent_loss, {}, {"backend": "reference"}, "backend must be the same"),
        (wcl_fast.nt_xent_loss, {}, {"ids": ids}, "ids must be given on every rank or on none"),
        (wcl_fast.nt_xent_loss, {"pair_weight": lambda pair: 2}, {"pair_weight": lambda pair: 3}, "pair_weight must"),
        (wcl_fast.debiased_loss if last else wcl_fast.nt_xent_loss, {}, {}, "every rank must call the same loss"),
    ]:
        with pytest.raises(ValueError, match=message):
            loss(x, x, gather_distributed=True, **(ours if last else theirs))
    for keywords in ({"tempreature": 0.1}, {"guide": x, "pair_weight": lambda pair: 1}):  # the others must not wait
        with pytest.raises(TypeError, match=f"on rank {WORLD - 1}: .*{next(iter(keywords))}"):
            wcl_fast.nt_xent_loss(x, x, gather_distributed=True, **(keywords if last else {}))


def even_batches_in_one_graph(name, backend, width=8):
    case, sizes = CASES[name], (4,) * WORLD
    mine = parity.copies(own(make(case, sum(sizes), width), sizes))
    expected = run(case, mine, backend=backend, gather_distributed=True)

    def loss(x):
        return case(x, backend=backend, gather_distributed=True, even_batches=True)

    with mock.patch("wcl_fast._call.validation.is_readable", return_value=False), Operators() as ran:
        gradients(case, mine, loss(mine))
    assert backend == "torch" or not {"_local_scalar_dense", "lift_fresh"} & set(ran.names)
    torch.compiler.reset()
    found = torch.compile(loss, fullgraph=True, backend="aot_eager")(mine)
    assert_near([found, gradients(case, mine, found)], expected)


def ranks_of_positives(backend):
    inputs = make(CASES["rank"], sum(SIZES), 8) | {"ids": torch.arange(sum(SIZES), device=DEVICE) % 5}
    expected = CASES["rank"](inputs, views=True).view(2, -1).split(SIZES, 1)[RANK].flatten()
    assert torch.equal(CASES["rank"](own(inputs), views=True, backend=backend, gather_distributed=True), expected)


def a_subgroup():
    members = [0, WORLD - 1]
    group, case = dist.new_group(members), CASES["dcl"]
    inputs = make(case, 6, 8)
    if RANK not in members:
        with pytest.raises(ValueError, match="process_group must include this process"):
            case(inputs, gather_distributed=True, process_group=group)
        return
    module = copy.deepcopy(wcl_fast.DebiasedLoss(gather_distributed=True, process_group=group))
    mean = module(*(x.split((4, 2))[members.index(RANK)] for x in inputs.values())).detach() / 2
    dist.all_reduce(mean, group=group)
    assert_near([mean], [case(inputs)])


def clip_module_with_mixed_dtypes_compiled():
    inputs = make(CASES["clip"], sum(SIZES), 8, dtype=torch.bfloat16)
    mine = [x.float() if RANK else x for x in own(inputs).values()]
    loss = torch.compile(wcl_fast.ClipLoss(gather_distributed=True), backend="aot_eager")
    mean = loss(*mine, 10.0).detach() / WORLD
    dist.all_reduce(mean)
    assert_near([mean], [wcl_fast.clip_loss(**inputs, logit_scale=10.0)])


def queues_of_each_ranks_own():
    case = CASES["info-nce-queue"]
    inputs = make(case, sum(SIZES), 8)
    mine = own(inputs) | {"negatives": inputs["negatives"][: 3 * RANK]}  # empty on rank 0
    losses = case(mine, gather_distributed=True, gather_negatives=False, reduction="none")
    losses.sum().backward()
    assert_near([losses], [case(inputs | {"negatives": mine["negatives"]}, reduction="none").split(SIZES)[RANK]])


def ids_and_weights_beside_negatives(name, covering):
    """With three ranks, one has no negatives and one no rows."""
    case, samples = CASES[name], sum(SIZES)
    inputs = make(case, samples, 8)
    ids = torch.arange(samples + (len(inputs["negatives"]) if covering else 0), device=DEVICE) % 5
    parts = [ids[:samples].split(SIZES)[RANK], *([ids[samples:].split(QUEUE_SIZES)[RANK]] if covering else [])]
    mine = torch.cat(parts)
    found = case(own(inputs), ids=mine, candidate_weight=mine / 2, gather_distributed=True, reduction="none")
    assert_near([found], [case(inputs, ids=ids, candidate_weight=ids / 2, reduction="none").split(SIZES)[RANK]])
    if covering:
        with pytest.raises(ValueError, match="ids must cover the negatives on every rank or on none"):
            case(own(inputs), ids=parts[0] if RANK == WORLD - 1 else mine, gather_distributed=True)


def sums_over_all_ranks_candidates(backend):
    """The anchors and the candidates are uneven in different ways. Ids hold across ranks, and `positive` within one."""
    anchors, candidates = sum(SIZES), sum(SIZES[::-1]) + WORLD
    counts = [size + 1 for size in SIZES[::-1]]
    a, c, guide_a, guide_c = (rows(n, 8, seed) for seed, n in enumerate((anchors, candidates) * 2))
    guide_c = guide_c.detach()[torch.arange(candidates) % 3]  # so that other ranks hold copies of the positives
    starts = torch.tensor([sum(counts[:rank]) for rank in range(WORLD)], device=DEVICE)
    positive = starts.repeat_interleave(torch.tensor(SIZES, device=DEVICE))
    by_anchor = {"anchors": a, "anchor_ids": draw(4, anchors), "guide_0": guide_a, "values_0": draw(3, anchors)}
    by_candidate = {"candidates": c, "candidate_ids": draw(4, candidates, 1), "guide_1": guide_c}
    by_candidate["candidate_weight"] = 1 + draw(3, candidates)
    case, t = CASES["logsumexp-weighted"], torch.tensor(0.3, device=DEVICE, requires_grad=True)
    upstream = torch.linspace(1, 2, anchors, device=DEVICE)
    expected = case(by_anchor | by_candidate | {"positive": positive}, t, backend="reference", reduction="none")

    mine = {name: x.split(SIZES)[RANK] for name, x in (by_anchor | {"positive": 0 * positive}).items()}
    mine |= {name: x.split(counts)[RANK] for name, x in by_candidate.items()}
    found = case(mine, t, backend=backend, reduction="none", gather_distributed=True)
    gradients = torch.autograd.grad(found, [a, c, t], upstream.split(SIZES)[RANK])
    for gradient in gradients:
        dist.all_reduce(gradient)
    assert_near([found, *gradients], [expected.split(SIZES)[RANK], *torch.autograd.grad(expected, [a, c, t], upstream)])
    if backend != "triton":  # one rank's float64 widens the others' values too
        wide = mine | {"candidates": mine["candidates"].to(torch.float64 if RANK else torch.float32)}
        assert_near([case(wide, t, backend=backend, reduction="none", gather_distributed=True)], [found])
    with pytest.raises(ValueError, match=f"on rank {WORLD - 1}: positive must be from 0"):
        case(mine | {"positive": mine["positive"] - int(RANK == WORLD - 1)}, gather_distributed=True)


def log_q_and_ragged_negatives(backend):
    case, samples = CASES["info-nce-own"], sum(SIZES)
    inputs = make(case, samples, 8) | {"sampling_probability": (1 + draw(9, samples)) / 10}
    inputs["negative_mask"] = draw(2, 3 * samples).view(samples, 3) > 0
    mine = own(inputs)
    found = case(mine, backend=backend, gather_distributed=True, reduction="none")
    assert_near([found], [case(inputs, reduction="none").split(SIZES)[RANK]])
    with pytest.raises(ValueError, match="sampling_probability must be given on every rank or on none"):
        case(mine | ({"sampling_probability": None} if RANK else {}), gather_distributed=True)
    with pytest.raises(ValueError, match="on rank 0: sampling_probability must be finite and greater than 0"):
        case(mine | {"sampling_probability": mine["sampling_probability"] * RANK}, gather_distributed=True)


def second_derivative():
    mine = own(make(CASES["dcl"], sum(SIZES), 8))
    (first,) = torch.autograd.grad(CASES["dcl"](mine, gather_distributed=True), mine["z1"], create_graph=True)
    with pytest.raises(RuntimeError, match='backend="reference"'):
        torch.autograd.grad(first.sum(), mine["z1"])


def checked(name):
    """Only rank 0 exceeds its limits, and the others must follow it through the further calls that widen them."""
    inputs, limit = own(make(CASES[name], sum(SIZES), 8)), 2e-5 if RANK else 1e-9
    with mock.patch.object(accuracy, "tolerance", return_value=accuracy.Errors(limit, limit, limit)):
        report = wcl_fast.check(CASES[name], inputs, backend="torch", gather_distributed=True)
    assert report.ok and "well-conditioned" in str(report), report


def scenarios():
    for name, case in (PLAIN | FORMS).items():
        yield name, under_ddp, (case, "torch", WORLD == 2, "mean" if WORLD == 2 else "sum")
        yield name, under_ddp, (case, "reference", WORLD == 2)
        yield name, per_anchor, (case, "triton" if WORLD == 2 else "torch")
    for name in ("wcl", "bias-mask", "info-nce-queue", "clip", "siglip", "supcon"):
        yield name, under_ddp, (CASES[name], "triton")
    for name, backend in (("wcl-weighted", "triton"), ("bias", "triton"), ("clip", "torch"), ("supcon", "torch")):
        if WORLD == 2 or name == "clip":
            yield "even", even_batches_in_one_graph, (name, backend)
    for name in ("info-nce", "clip") if WORLD == 2 else ():
        yield "even", even_batches_in_one_graph, (name, "triton", 264)
    for backend in ("torch", "triton", "reference"):
        yield "queue", under_ddp, (CASES["info-nce-queue"], backend, True, "mean", True)
        yield "queue", log_q_and_ragged_negatives, (backend,)
        yield "logsumexp", per_anchor, (CASES["logsumexp"], backend)
        yield "logsumexp", under_ddp, (CASES["logsumexp"], backend)
        yield "logsumexp-weighted", sums_over_all_ranks_candidates, (backend,)
        yield "rank", ranks_of_positives, (backend,)
        yield "rank-in-corpus", ranks_in_a_corpus_of_all_ranks, (backend,)
        for name in RECTANGLES:
            yield name, many_candidates, (name, backend)
            yield name, many_candidates, (name, backend, WORLD == 3, "none" if WORLD == 3 else "sum")
        yield "frozen", per_anchor, (CASES["clip"], backend, SIZES, 8, "exact", "image")
    for arguments in (("wcl", 64), ("supcon", 300)) if WORLD == 2 else (("clip", 300), ("nt-xent", 64)):
        yield "tiles", many_tiles, arguments
    for name in ("info-nce-queue", "info-nce-masked", "info-nce-dot", "clip-masked", "clip-same-id", "siglip"):
        yield "rectangle", one_rectangle, (name, "torch", 264)
        sizes = SIZES if "queue" in name else tuple(20 * size for size in SIZES)  # over which rounding averages out
        yield "rectangle", one_rectangle, (name, "triton", 264, sizes, "fast")
    for name in ("info-nce-guided", "info-nce-moco", "clip-dot", "siglip-same-id"):
        yield "rectangle", per_anchor, (CASES[name], "triton", SIZES, 136 if WORLD == 2 else 264)
    if WORLD == 2:
        for name in ("info-nce", "clip"):  # in two bands, and with a part kept
            yield "rectangle", one_rectangle, (name, "triton", 264, (7, 270), "fast", 2**18)
        for name, backend in itertools.product(("info-nce", "clip", "siglip"), ("torch", "triton")):
            yield "rectangle", three_products_of_its_own_rectangle, (name, backend)
    for arguments in (("info-nce-queue", False), ("info-nce-queue", True), ("info-nce-own", False)):
        yield "queue", ids_and_weights_beside_negatives, arguments
    yield "queue", queues_of_each_ranks_own, ()
    yield "errors", same_error_everywhere, ()
    yield "errors", ranks_that_disagree, ()
    yield "errors", a_table_that_every_rank_holds_is_not_pooled, ()
    yield "errors", bad_candidates_on_one_rank, ()
    yield "errors", second_derivative, ()
    yield "wcl", checked, ("wcl",)
    yield "triplet-semi-hard", checked, ("triplet-semi-hard",)
    yield "groups", a_subgroup, ()
    yield "groups", clip_module_with_mixed_dtypes_compiled, ()


dist.init_process_group("gloo", f"file://{sys.argv[3]}", datetime.timedelta(seconds=120), WORLD, RANK)
outcomes = {}
for label, scenario, arguments in scenarios():
    failures = outcomes.setdefault(label, [])
    try:
        scenario(*arguments)
    except (AssertionError, pytest.fail.Exception):
        failures.append(f"rank {RANK} {arguments}\n{traceback.format_exc()}")
dist.destroy_process_group()
print(json.dumps(outcomes))
