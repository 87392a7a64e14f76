"""`wcl_fast.integrations.pytorch_metric_learning` against that package's classes."""

from functools import partial

import pytest
import torch

import wcl_fast
from bench.timing import measure
from tests.integration.peers import (
    ONE_WORKER,
    assert_examples_run,
    assert_linear_memory,
    columns,
    compare,
    parameters_of,
    peer,
)
from tests.support import DEVICE, assert_near

pytestmark = ONE_WORKER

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


def test_supcon_counts_the_anchors_whose_losses_are_below_float32s_rounding():
    first, second = torch.eye(12)[:6] + 0.02 * torch.stack(columns(2, 6, 12)).cpu()
    second[0] = first[1] + first[0]  # some losses are large, and the rest about 1e-9
    compare(*with_labels(both("SupConLoss", temperature=0.045), torch.arange(12) % 6), torch.cat([first, second]))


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
def test_a_selection_of_pairs_is_refused(name):
    loss, (embeddings,), utilities = both(name)[0], columns(1), part("utils.loss_and_miner_utils")
    a1, p, a2, n = utilities.get_all_pairs_indices(LABELS)
    assert loss(embeddings, LABELS, (a1, p, a2, n)) == loss(embeddings, LABELS)
    repeated = torch.arange(len(n)).clamp_min(1)
    for indices in (
        (a1[1:], p[1:], a2, n),
        (a1, p, a2[1:], n[1:]),
        (a1, p, a2[repeated], n[repeated]),
        (a1, p, a2, torch.cat([n[:1] * 0, n[1:]])),
        utilities.get_all_triplets_indices(LABELS),
    ):
        with pytest.raises(ValueError, match="an indices_tuple that selects pairs or triplets"):
            loss(embeddings, LABELS, indices)
    with pytest.raises(ValueError, match="labels must be given: an indices_tuple alone is not supported"):
        loss(embeddings, indices_tuple=(a1, p, a2, n))


@BOTH
def test_other_unsupported_options_and_bad_input_are_refused_by_name(name):
    (ours, theirs), distances, (embeddings,) = modules(), part("distances"), columns(1)
    build = getattr(ours, name)
    for distance in (distances.LpDistance(), distances.CosineSimilarity(power=2), distances.CosineSimilarity(p=1)):
        with pytest.raises(ValueError, match=f"distance={type(distance).__name__} is not supported"):
            build(distance=distance)
    with pytest.raises(TypeError, match="Mine overrides _compute_loss, which wcl_fast never calls"):
        type("Mine", (build,), {"_compute_loss": print})()
    with pytest.raises(ValueError, match="temperature must be finite and greater than 0"):
        build(0)
    with pytest.raises(ValueError, match="ref_labels must be given, because ref_emb has 4 rows and labels 9"):
        build()(embeddings, LABELS, ref_emb=embeddings[:4])
    with pytest.raises(ValueError, match="embeddings and ref_emb must have the same width"):
        build()(embeddings, LABELS, ref_emb=embeddings[:, :4])
    with pytest.raises(TypeError, match=r"loss must be NTXentLoss or SupConLoss of wcl_fast\.integrations"):
        ours.CrossBatchMemory(getattr(theirs, name)(), 6)
    with pytest.raises(ValueError, match="miner is not supported"):
        ours.CrossBatchMemory(build(), 6, miner=part("miners").MultiSimilarityMiner())
    with pytest.raises(ValueError, match="indices_tuple is not supported"):
        ours.CrossBatchMemory(build(), 6)(embeddings, LABELS, (LABELS,) * 3)


@BOTH
def test_second_derivatives_on_the_reference_back_end(name):
    x = torch.randn(len(LABELS), 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def second(loss):
        (first,) = torch.autograd.grad(loss(x.requires_grad_(), LABELS), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    assert_near(*map(second, both(name, "reference")))
