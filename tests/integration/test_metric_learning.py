"""`wcl_fast.integrations.pytorch_metric_learning` against that package's classes."""

from functools import partial, wraps

import pytest
import torch

import wcl_fast
from bench.timing import measure
from tests.integration.peers import (
    ONE_WORKER,
    assert_examples_run,
    assert_linear_memory,
    assert_rounding_does_not_cancel,
    columns,
    compare,
    converged,
    one_warning,
    parameters_of,
    peer,
)
from tests.support import DEVICE, assert_near

pytestmark = [ONE_WORKER, pytest.mark.filterwarnings("error:wcl_fast cannot fuse")]

BOTH = pytest.mark.parametrize("name", ["NTXentLoss", "SupConLoss"])
LABELS = torch.tensor([7, -1, 7, 2**40, -1, 7, 3, 7, 5])  # classes of four, two and one


def part(name):
    return peer(f"pytorch_metric_learning.{name}")


def modules():
    theirs = part("losses")
    return peer("wcl_fast.integrations.pytorch_metric_learning"), theirs


def both(name, backend="auto", **options):
    ours, theirs = (getattr(module, name)(**options) for module in modules())
    ours.backend = backend
    return ours, theirs


def with_labels(losses, labels=LABELS):
    return [partial(loss, labels=labels) for loss in losses]


@pytest.mark.parametrize("name", ["NTXentLoss", "SupConLoss", "CrossBatchMemory"])
def test_the_signatures_are_the_originals(name):
    ours, theirs = (getattr(module, name) for module in modules())
    assert parameters_of(ours) == parameters_of(theirs) and parameters_of(ours.forward) == parameters_of(theirs.forward)


def test_the_examples_run():
    assert_examples_run(modules()[0])


@BOTH
@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
def test_each_back_end(name, backend):
    compare(*with_labels(both(name, backend)), *columns(1))


@BOTH
@pytest.mark.parametrize(
    "labels", [[0, 1, 2] * 3, [0.5, 0.25, 0.5], [True, False, True, True], range(5), [4] * 5, [0], []]
)
def test_labels_of_each_kind(name, labels):
    compare(*with_labels(both(name), torch.tensor(labels)), *columns(1, len(labels)))


@BOTH
@pytest.mark.parametrize(
    ("labels", "ref_labels"),
    [([0, 1, 1, 2, 5], [1, 0, 1, 1, 2, 3, 3]), ([0, 1], [0, 0, 0]), ([0], [0, 1]), ([0], [0, 1, 1]), ([0, 1], [])],
    ids=["mixed", "an anchor without negatives", "one pair of each kind", "one anchor", "no rows"],
)
def test_reference_rows(name, labels, ref_labels):
    def call(loss, embeddings, ref_emb):
        return loss(embeddings, torch.tensor(labels), ref_emb=ref_emb, ref_labels=torch.tensor(ref_labels).long())

    compare(
        *(partial(call, loss) for loss in both(name)), *columns(1, len(labels)), *columns(1, len(ref_labels), seed=1)
    )


@BOTH
@pytest.mark.parametrize("ref_labels", [None, LABELS, LABELS.clone()], ids=["none", "the same tensor", "a copy"])
def test_reference_rows_with_the_anchors_labels(name, ref_labels):
    compare(*(lambda x, y, loss=loss: loss(x, LABELS, None, y, ref_labels) for loss in both(name)), *columns(2))


@BOTH
def test_reducers_distances_and_regularisers(name):
    reducers, dot = part("reducers"), part("distances").DotProductSimilarity
    for options in (
        {"reducer": reducers.MeanReducer()},
        {"reducer": reducers.SumReducer()},
        {"reducer": reducers.ThresholdReducer(low=2.0)},
        {"reducer": reducers.PerAnchorReducer(reducers.AvgNonZeroReducer())},
        {"distance": dot()},
        {"distance": dot(normalize_embeddings=False), "temperature": 1.0},
        {"embedding_regularizer": part("regularizers").LpRegularizer(), "embedding_reg_weight": 0.3},
    ):
        compare(*with_labels(both(name, **options)), *columns(1))


@BOTH
def test_the_unreduced_losses_their_indices_and_the_statistics(name):
    def outputs(module):
        distance = part("distances").CosineSimilarity(collect_stats=True)
        loss = getattr(module, name)(reducer=part("reducers").DoNothingReducer(), distance=distance)
        terms = loss(*columns(1), LABELS)["loss"]
        return [terms["losses"], *terms["indices"], torch.tensor(distance.initial_avg_query_norm)]

    assert_near(*map(outputs, modules()))


@BOTH
def test_a_learnt_temperature(name):
    def loss(module, temperature, embeddings):
        return getattr(module, name)(temperature)(embeddings, LABELS)

    compare(*(partial(loss, module) for module in modules()), 0.2, *columns(1))


@BOTH
@pytest.mark.parametrize("symmetric", [True, False])
def test_inside_self_supervised_loss(name, symmetric):
    compare(*(part("losses").SelfSupervisedLoss(loss, symmetric) for loss in both(name)), *columns(2))


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("own_rows", [True, False])
def test_losses_that_the_original_rounds_to_zero_stay_out_of_a_mean_of_the_others(name, dtype, own_rows):
    """The losses run from 1e-21 to 2."""
    axes, labels = torch.eye(28, dtype=dtype, device=DEVICE), torch.arange(14)
    cosines = axes.new_tensor([1.0, 0.9, 0.65, 0.5, 0.25, 0.1, 0.02]).repeat(2)[:, None]
    first, second = axes[:14], cosines * axes[:14] + (1 - cosines**2).sqrt() * axes[14:]

    def outputs(loss):
        x = torch.cat([first, second]).requires_grad_()
        value = loss(x, labels.repeat(2)) if own_rows else loss(x[:14], labels, None, x[14:], labels.clone())
        return [value, *torch.autograd.grad(value, x), torch.tensor(loss.reducer.num_past_filter)]

    reducer = partial(part("reducers").AvgNonZeroReducer, collect_stats=True)
    found, expected = (outputs(getattr(module, name)(0.02, reducer=reducer())) for module in modules())
    assert 0 < expected[2] < (28 if own_rows else 14)
    assert_near(found, expected)


@pytest.mark.parametrize("temperature", [0.04, 0.02])
def test_supcon_is_the_originals_where_many_losses_are_near_float32s_rounding(temperature):
    shared, *own = columns(3, 256, 128)
    noise, labels = torch.linspace(0, 1.6, 256, device=DEVICE)[:, None] ** 2, torch.arange(256)
    x, y = (shared + noise * offset for offset in own)
    for arguments in ((torch.cat([x, y]), labels.repeat(2)), (x, labels, None, y, labels.clone())):
        assert_near(*([loss(*arguments)] for loss in both("SupConLoss", temperature=temperature)), 1e-2)


def test_nt_xent_is_capped_where_the_originals_probability_underflows():
    embeddings = torch.tensor([[1.0, 0.1], [-1.0, 0.0], [1.0, 0.0]], device=DEVICE)
    ours, theirs = (loss(embeddings, torch.tensor([0, 0, 1])) for loss in both("NTXentLoss", temperature=0.01))
    assert ours.item() == pytest.approx(theirs.item()) and ours < 87.4


@BOTH
@pytest.mark.parametrize("class_size", [2, 4])
def test_converged_classes_under_autocast(name, class_size, monkeypatch):
    monkeypatch.setattr(peer("wcl_fast.integrations.pytorch_metric_learning._losses"), "GROUP_ANCHORS", 16)
    labels = torch.arange(8).repeat(class_size)
    assert_rounding_does_not_cancel(
        *with_labels(both(name, "triton", temperature=0.1), labels), torch.cat(converged(class_size, 8))
    )


@pytest.mark.parametrize("group_anchors", [1, 2048])
def test_supcons_groups_may_lack_anchors_or_reference_rows(group_anchors, monkeypatch):
    monkeypatch.setattr(peer("wcl_fast.integrations.pytorch_metric_learning._losses"), "GROUP_ANCHORS", group_anchors)
    losses, labels, ref_labels = both("SupConLoss", "triton"), torch.tensor([2, 0, 1, 2]), torch.tensor([2, 3, 0, 2, 3])
    losses[0].precision = "fast"
    calls = (lambda x, y, loss=loss: loss(x, labels, None, y, ref_labels) for loss in losses)
    compare(*calls, *columns(1, 4), *columns(1, 5, seed=1))


def test_more_positive_pairs_than_the_limit_are_refused():
    rows = 2**16
    with pytest.raises(ValueError, match="at most 1,073,741,824 pairs, but these labels make 2,147,418,112"):
        both("NTXentLoss")[0](torch.ones(rows, 2), torch.arange(rows) % 2)


@BOTH
@pytest.mark.parametrize("enqueue_mask", [None, torch.arange(9) % 2 == 0])
def test_in_our_cross_batch_memory_and_in_the_original(name, enqueue_mask):
    def steps(module, loss, *batches):
        """They fill the memory and wrap round it, all before the backward pass."""
        memory = module.CrossBatchMemory(loss, embedding_size=6, memory_size=20)
        return sum((n + 1) * memory(x, LABELS.roll(n), enqueue_mask=enqueue_mask) for n, x in enumerate(batches))

    ours, theirs = both(name)
    for module in modules():
        compare(partial(steps, module, ours), partial(steps, part("losses"), theirs), *columns(6))


@BOTH
def test_memory_is_linear_in_the_batch_and_the_queue(name, monkeypatch):
    def loss(embeddings):
        memory = modules()[0].CrossBatchMemory(both(name, "torch")[0], 8, len(embeddings))
        rows = torch.arange(len(embeddings))
        return memory(embeddings, rows // 4 if name == "NTXentLoss" else rows % 3)

    assert_linear_memory(loss, 1, monkeypatch)


def test_nt_xent_keeps_no_row_for_each_positive_pair(monkeypatch):
    monkeypatch.setattr(peer("wcl_fast.integrations.pytorch_metric_learning._losses"), "CHUNK_ELEMENTS", 2**15)
    labels, embeddings = torch.arange(128) % 2, columns(1, 128, 256)[0].clone().requires_grad_()
    ours, _ = with_labels(both("NTXentLoss", "torch"), labels)
    ours(embeddings).backward()  # a first call also allocates workspaces
    assert measure.peak_bytes(lambda: ours(embeddings).backward()) < 128 * 63 * 256 * 4 / 2
    compare(*with_labels(both("NTXentLoss"), labels[:20]), embeddings[:20])  # in two chunks


@BOTH
def test_under_autocast(name):
    ours, theirs = with_labels(both(name))
    embeddings = columns(1)[0].bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_near([ours(embeddings)], [theirs(embeddings.double())])


@BOTH
def test_compiled(name):
    """The labels decide the shapes, so the graph breaks, as the original's does."""
    ours, theirs = both(name)
    compare(*with_labels([torch.compile(ours, backend="aot_eager"), theirs]), *columns(1))


@BOTH
def test_check_takes_the_loss_and_leaves_the_queue_as_it_was(name):
    loss, (first, second) = both(name)[0], [x.clone().requires_grad_() for x in columns(2)]
    assert wcl_fast.check(loss, first, LABELS).ok
    memory = modules()[0].CrossBatchMemory(loss, 6, 12)
    memory(first, LABELS)
    queue = memory.embedding_memory.clone()
    assert wcl_fast.check(memory, second, LABELS).ok
    assert torch.equal(memory.embedding_memory, queue) and (memory.queue_idx, memory.has_been_filled) == (9, False)


@BOTH
def test_a_selection_of_pairs_runs_the_originals_code(name):
    utilities = part("utils.loss_and_miner_utils")
    a1, p, a2, n = utilities.get_all_pairs_indices(LABELS)
    compare(*(partial(loss, labels=LABELS, indices_tuple=(a1, p, a2, n)) for loss in both(name)), *columns(1))
    repeated = torch.arange(len(n)).clamp_min(1)
    for labels, indices in (
        (LABELS, (a1[1:], p[1:], a2, n)),
        (LABELS, (a1, p, a2[1:], n[1:])),
        (LABELS, (a1, p, a2[repeated], n[repeated])),
        (LABELS, (a1, p, a2, torch.cat([n[:1] * 0, n[1:]]))),
        (LABELS, utilities.get_random_triplet_indices(LABELS, t_per_anchor=2)),
        (LABELS, part("miners").MultiSimilarityMiner()(*columns(1), LABELS)),
        (None, (a1, p, a2, n)),
    ):
        with one_warning("mined pairs or triplets"):
            compare(*(partial(loss, labels=labels, indices_tuple=indices) for loss in both(name)), *columns(1))


def on_half_the_similarities(loss):
    method = loss.loss_method
    return lambda similarities, indices: method(similarities / 2, indices)


CHANGES = {
    "the distance LpDistance": lambda loss: setattr(loss, "distance", part("distances").LpDistance()),
    "a distance with p=1": lambda loss: setattr(loss.distance, "p", 1),
    "a distance with p=2, power=2": lambda loss: setattr(loss.distance, "power", 2),
    "a distance with .* is_inverted=False": lambda loss: setattr(loss.distance, "is_inverted", False),
    "the distance Cosine": lambda loss: setattr(loss.distance, "compute_mat", lambda x, y: x @ y.T / 2),
    "the distance CosineSimilarity": lambda loss: loss.distance.register_forward_hook(lambda _, __, out: out / 2),
    "a replaced loss_method": lambda loss: setattr(loss, "loss_method", on_half_the_similarities(loss)),
    "an overridden _compute_loss": lambda loss: setattr(
        loss, "_compute_loss", lambda x, *rest: type(loss)._compute_loss(loss, x / 2, *rest)
    ),
    "a temperature that is not one": lambda loss: setattr(loss, "temperature", torch.tensor(2)),
}


@BOTH
@pytest.mark.parametrize("cause", CHANGES)
@pytest.mark.parametrize("in_memory", [False, True])
def test_an_attribute_that_is_changed_later_runs_the_originals_code(name, cause, in_memory):
    losses = both(name)
    for loss in losses:
        CHANGES[cause](loss)
    if in_memory:
        losses = [module.CrossBatchMemory(loss, 6, 12) for module, loss in zip(modules(), losses, strict=True)]
    with one_warning(cause):
        for batch in columns(2):
            compare(*with_labels(losses), batch)


@BOTH
@pytest.mark.parametrize("place", ["the original class", "a later base"])
@pytest.mark.parametrize("hook", ["_compute_loss", "compute_loss"])
def test_a_method_that_is_replaced_behind_the_drop_in_runs(name, place, hook, monkeypatch):
    ours, theirs = (getattr(module, name) for module in modules())
    method = getattr(theirs, hook)
    replacement = wraps(method)(lambda loss, x, *rest: method(loss, x.roll(1, 0), *rest))
    if place == "a later base":
        theirs = type("Mine", (theirs,), {hook: replacement})
        ours = type("Mine", (ours, theirs), {})
    else:
        monkeypatch.setattr(theirs, hook, replacement)
    with one_warning(f"an overridden {hook}"):
        compare(*with_labels([ours(), theirs()]), *columns(1))


@BOTH
def test_a_method_that_is_replaced_in_the_distances_class_runs(name, monkeypatch):
    monkeypatch.setattr(part("distances").DotProductSimilarity, "compute_mat", lambda _, x, y: x @ y.T / 2)
    with one_warning("the distance CosineSimilarity"):
        compare(*with_labels(both(name)), *columns(1))


@BOTH
def test_other_uses_of_the_memory_run_the_originals_code(name):
    triplets = part("utils.loss_and_miner_utils").get_all_triplets_indices(LABELS)

    def with_fewer_negatives(module):
        class Mine(module.CrossBatchMemory):
            def create_indices_tuple(self, *arguments):
                a1, p, a2, n = super().create_indices_tuple(*arguments)
                return a1, p, a2[::2], n[::2]

        return Mine(getattr(module, name)(), 6)

    for cause, build in (
        ("a loss that is not one of its own", lambda m: m.CrossBatchMemory(part("losses").ContrastiveLoss(), 6)),
        ("mined", lambda m: m.CrossBatchMemory(getattr(m, name)(), 6, miner=part("miners").BatchHardMiner())),
        ("mined", lambda m: partial(m.CrossBatchMemory(getattr(m, name)(), 6), indices_tuple=triplets)),
        ("an overridden create_indices_tuple", with_fewer_negatives),
    ):
        with one_warning(cause):
            compare(*with_labels(map(build, modules())), *columns(1))


@BOTH
def test_reference_rows_past_the_labels_run_the_originals_code(name):
    with one_warning("a ref_emb of another length without ref_labels"):
        calls = (lambda x, y, loss=loss: loss(x, LABELS, ref_emb=y) for loss in both(name))
        compare(*calls, *columns(1), *columns(1, 12, seed=1))


@BOTH
def test_bad_input_is_refused_by_name(name):
    build, (embeddings,) = getattr(modules()[0], name), columns(1)
    with pytest.raises(ValueError, match="temperature must be finite and greater than 0"):
        build(0)
    with pytest.raises(ValueError, match="labels and indices_tuple cannot both be None"):
        build()(embeddings)
    with pytest.raises(ValueError, match="embeddings and ref_emb must have the same width"):
        build()(embeddings, LABELS, ref_emb=embeddings[:, :4])


@BOTH
def test_second_derivatives_on_the_reference_back_end(name):
    x = torch.randn(len(LABELS), 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def second(loss):
        (first,) = torch.autograd.grad(loss(x.requires_grad_(), LABELS), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    assert_near(*map(second, both(name, "reference")))
