"""The drop-ins for open_clip's losses against the originals, and the plain modules that have their names."""

import copy
import inspect
import json
import pickle
import random
import re
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import wcl_fast
from tests.integration.peers import ONE_WORKER, assert_examples_run, assert_linear_memory, parameters_of, peer
from tests.support import DEVICE, ROOT, assert_near

pytestmark = ONE_WORKER

NAMES = ["ClipLoss", "SigLipLoss", "DistillClipLoss"]
EACH = pytest.mark.parametrize("name", NAMES)


def inputs_of(name, image, text):
    """A teacher gets the student's features, with the towers swapped and a column less."""
    scale, bias = (torch.tensor(x, requires_grad=True) for x in (3.0, -1.0))
    teacher = [text.detach()[:, 1:], image.detach()[:, 1:], torch.tensor(7.0)] if name == "DistillClipLoss" else []
    return [image, text, scale, *teacher, bias]


def some_inputs(name):
    torch.manual_seed(0)
    return inputs_of(name, *(x.requires_grad_() for x in 0.4 * torch.randn(2, 9, 6)))


@pytest.fixture
def theirs(monkeypatch):
    """open_clip's module of losses. What `patch` does is undone afterwards."""
    package = peer("open_clip")
    for module in (package, package.loss, package.factory):
        for name in NAMES:
            monkeypatch.setattr(module, name, getattr(package.loss, name), raising=False)
    return package.loss


@pytest.fixture
def ours(theirs):
    return peer("wcl_fast.integrations.open_clip")


@pytest.mark.parametrize("name", ["ClipLoss", "SigLipLoss"])
def test_a_plain_module_names_the_drop_in_when_it_gets_open_clips_arguments(theirs, name):
    plain, features = getattr(wcl_fast, name), torch.eye(4)
    calls = [
        lambda: plain(0.07),
        lambda: plain()(features, features, 2.0, -1.0, True),
        lambda: plain()(image_features=features, text_features=features, logit_scale=2.0, output_dict=True),
    ]
    calls += [lambda key=key: plain(**{key: 1}) for key in inspect.signature(getattr(theirs, name)).parameters]
    for call in calls:
        with pytest.raises(TypeError, match=f"from wcl_fast.integrations.open_clip import {name}$"):
            call()


@pytest.mark.parametrize(
    ("module", "function", "scalars"),
    [(wcl_fast.ClipLoss, wcl_fast.clip_loss, [2.0]), (wcl_fast.SigLipLoss, wcl_fast.siglip_loss, [2.0, -1.0])],
)
def test_a_plain_modules_options_and_per_batch_keywords_reach_the_function(module, function, scalars):
    inputs, options = (*torch.randn(2, 5, 8), *scalars), {"normalize": False, "same_id": "positive"}
    per_batch = {"mask": torch.arange(5) != 4, "ids": torch.arange(5) // 2, "candidate_weight": torch.arange(1.0, 6)}
    assert module(**options)(*inputs, **per_batch) == function(*inputs, **options, **per_batch)


@EACH
def test_a_drop_in_is_built_called_and_stored_like_the_original(ours, theirs, name):
    drop_in, original = getattr(ours, name), getattr(theirs, name)
    assert issubclass(drop_in, original) and parameters_of(drop_in.forward) == parameters_of(original.forward)
    assert parameters_of(drop_in) == parameters_of(original)
    loss = drop_in(cache_labels=True)
    for twin in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert type(twin) is drop_in and vars(twin) == vars(original(cache_labels=True))


def test_the_examples_run(ours):
    assert_examples_run(ours)


@EACH
def test_memory_is_linear(ours, name, monkeypatch):
    loss = getattr(ours, name)()
    loss.backend, loss.workspace = "torch", 0
    assert_linear_memory(lambda *x: sum(loss(*inputs_of(name, *x), output_dict=True).values()), 2, monkeypatch)


def test_clips_bias_gets_a_zero_gradient_and_passes_on_a_nan(ours):
    criterion, features, bias = ours.ClipLoss(), torch.eye(4), torch.tensor([-3.0], requires_grad=True)
    loss = criterion(features, features, 2.0, bias)
    assert loss == criterion(features, features, 2.0) and torch.autograd.grad(loss, bias)[0] == 0
    assert criterion(features, features, 2.0, torch.tensor(torch.nan)).isnan()


@EACH
def test_a_world_size_that_is_not_running_is_an_error(ours, name):
    with pytest.raises(ValueError, match="rank and world_size must be the process group's, 0 and 1, got 0 and 4"):
        getattr(ours, name)(world_size=4)(*some_inputs(name))


def outcome(loss, inputs, dtype, **keywords):
    """The losses, and the gradient of their weighted sum for each tensor. None if the call raises."""
    given = [x.to(DEVICE, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x for x in inputs]
    leaves = [x for x in given if torch.is_tensor(x) and x.requires_grad]
    try:
        found = loss(*given, **keywords)
    except (ValueError, RuntimeError, IndexError):
        return None
    values = list(found.values()) if isinstance(found, dict) else list(found) if isinstance(found, tuple) else [found]
    total = sum(weight * value for weight, value in enumerate(values, 1))
    gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    return list(found) if isinstance(found, dict) else type(found), [*values, *gradients]


def random_features(draw, rows):
    """Two towers' rows. Nearly converged ones and duplicates are common, and so are lengths other than 1."""
    image = F.normalize(torch.randn(rows, draw.choice([1, 8, 33])))
    text = F.normalize(image + draw.choice([1e-3, 0.1, 3]) * torch.randn_like(image))
    if draw.random() < 0.3:
        image[rows // 2 :], text[rows // 2 :] = image[: rows - rows // 2].clone(), text[: rows - rows // 2].clone()
    spread = draw.choice([0, 0, 0.7])
    image, text = (x * (spread * torch.randn(rows, 1)).exp() for x in (image, text))
    if draw.random() < 0.2:
        image[0] = 0
    length = draw.choice([1, 1, 1e-3, 1e3])
    return image * length, text / length


def random_number(draw, values, rows, *, learnt):
    value = draw.choice(values)
    form = draw.choice(["float", "integer", (), (1,), (1, 1)] * 3 + [(rows, 1), (rows + 1,)])
    if value is None or form == "float":
        return value
    if form == "integer":
        return torch.tensor(int(value))
    return (value * (1 + 0.1 * torch.rand(form))).requires_grad_(learnt)


def random_call(draw, name):
    """The options of the constructor, and the inputs."""
    rows = draw.choice([1, 2, 7, 19])
    scales, biases = [1.0, 14.3, 100.0, 100.0, 0.0, -3.0], [None, -10.0, 2.0]
    image, text = (x.requires_grad_() for x in random_features(draw, rows))
    if draw.random() < 0.1:
        text = torch.cat([text, -text]).detach().requires_grad_()
    scale, bias = (random_number(draw, values, rows, learnt=True) for values in (scales, biases))
    options = {"cache_labels": draw.random() < 0.5, "rank": draw.choice([0, 1])}
    if name == "SigLipLoss":
        options |= {"dist_impl": draw.choice([None, "shift", "bidir", "reduce"]), "chunk_size": draw.choice([0, 4])}
    else:
        options |= {"local_loss": draw.random() < 0.5, "gather_with_grad": draw.random() < 0.5}
    if name != "DistillClipLoss":
        return options, [image, text, scale, bias]
    teacher = [x.detach().clone() for x in (image, text)] if draw.random() < 0.3 else random_features(draw, rows)
    teacher[0].requires_grad_(draw.random() < 0.1)
    teachers_scale = random_number(draw, scales, rows, learnt=draw.random() < 0.1)
    teachers_bias = random_number(draw, biases, rows, learnt=draw.random() < 0.5)
    return options, [image, text, scale, *teacher, teachers_scale, bias, teachers_bias]


def rounding_scales(inputs, losses):
    """Where terms cancel, rounding follows their size: the largest logit, over an input's size for its gradient."""
    image, text, scale = (torch.as_tensor(x).detach() for x in inputs[:3])
    largest = 1 + scale.abs().max() * image.norm(dim=1).max() * text.norm(dim=1).max()
    sizes = [x.detach().abs().max().item() for x in inputs if torch.is_tensor(x) and x.requires_grad]
    return [largest.item() / (size or 1) for size in [1] * losses + sizes]


@EACH
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-5)])
def test_random_calls_agree_with_the_original_or_both_raise(ours, theirs, name, dtype, tolerance):
    tolerance = max(tolerance, 1e-6) if name == "SigLipLoss" else tolerance  # the original sums in float32
    ways = set()
    for seed in range(100):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        options, inputs = random_call(draw, name)
        as_dict = draw.random() < 0.5
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            found = outcome(getattr(ours, name)(**options), inputs, dtype, output_dict=as_dict)
        expected = outcome(getattr(theirs, name)(**options), inputs, torch.float64, output_dict=as_dict)
        assert (found is None) == (expected is None), seed
        ways.add("raised" if found is None else "original" if warned else "fused")
        if found is not None:
            assert found[0] == expected[0], seed
            scales = rounding_scales(inputs, 2 if name == "DistillClipLoss" else 1)
            for a, b, scale in zip(found[1], expected[1], scales, strict=True):
                assert a.shape == b.shape and (a - b).norm() <= tolerance * (b.norm() + scale), seed
    assert ways == {"raised", "original", "fused"}


@EACH
@pytest.mark.filterwarnings("error:wcl_fast cannot fuse")
def test_float32_on_each_back_end(ours, theirs, name, backend):
    loss = getattr(ours, name)()
    loss.backend = backend
    found = outcome(loss, some_inputs(name), torch.float32)[1]
    expected = outcome(getattr(theirs, name)(), some_inputs(name), torch.float64)[1]
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() <= 2e-5 * b.norm() + 1e-12


@EACH
def test_a_drop_in_compiles_as_one_graph(ours, name):
    loss = getattr(ours, name)()
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    assert_near(*(outcome(each, some_inputs(name), torch.float32)[1] for each in (compiled, loss)))


def changed(hook):
    """A method that gives another result than `hook`."""

    def method(self, *arguments, **keywords):
        result = hook(self, *arguments, **keywords)
        return (
            tuple(2 * x for x in result) if isinstance(result, tuple) else result.flip(0) if result.dim() else -result
        )

    return method


def assert_runs_the_original(loss, original, name, cause):
    with pytest.warns(UserWarning, match=f"cannot fuse {cause}.*quadratic") as warned:
        found = [outcome(loss, some_inputs(name), torch.float32)[1] for _ in range(2)]
    assert len(warned) == 1
    assert_near(found[1], outcome(original, some_inputs(name), torch.float32)[1], 0)


@EACH
@pytest.mark.parametrize("place", ["subclass", "later base", "instance", "open_clip's class"])
def test_every_overridden_method_runs_the_originals_code_with_one_warning(ours, theirs, name, place):
    drop_in, original = getattr(ours, name), getattr(theirs, name)
    methods = {key for base in original.__mro__[:-2] for key, value in vars(base).items() if callable(value)}
    hooks = methods - ({"__init__", "forward"} if place in ("subclass", "instance") else {"__init__"})
    assert hooks >= {"get_logits", "get_ground_truth"}
    for hook in hooks:
        override = {hook: changed(getattr(original, hook))}
        options = {"chunk_size": 4} if "chunk" in hook else {}
        users = type("Mine", (original,), override)
        with pytest.MonkeyPatch.context() as patched:
            bases = {"subclass": ((drop_in,), override), "later base": ((drop_in, users), {})}
            loss = type("Mine", *bases.get(place, ((drop_in,), {})))(**options)
            if place == "instance":
                setattr(loss, hook, override[hook].__get__(loss))
            elif place == "open_clip's class":
                patched.setattr(original, hook, override[hook])
            assert_runs_the_original(loss, users(**options), name, f"an overridden {hook}")


def test_a_subclass_that_extends_forward_stays_fused(ours):
    class Halved(ours.ClipLoss):
        def forward(self, *inputs):
            return super().forward(*inputs) / 2

    with warnings.catch_warnings(action="error"):
        assert Halved()(torch.eye(4), torch.eye(4), 2.0) == wcl_fast.clip_loss(torch.eye(4), torch.eye(4), 2.0) / 2


def test_replaced_labels_count_but_the_originals_own_cache_is_still_fused(ours, theirs):
    pair = [module.ClipLoss(cache_labels=True) for module in (ours, theirs)]
    device = torch.empty(0, device=DEVICE).device
    with warnings.catch_warnings(action="error"):
        labels = [loss.get_ground_truth(device, 9) for loss in pair]
        assert outcome(pair[0], some_inputs("ClipLoss"), torch.float32)
    for each in labels:
        each[0] = 5
    assert_runs_the_original(*pair, "ClipLoss", "replaced labels")


def test_horovod_is_left_to_the_original(ours, theirs):
    loss = ours.ClipLoss()
    loss.use_horovod = True
    assert_runs_the_original(loss, theirs.ClipLoss(), "ClipLoss", "use_horovod")


@EACH
def test_a_call_of_get_logits_gives_the_originals_with_one_warning(ours, theirs, name):
    loss, inputs = getattr(ours, name)(), (*torch.randn(2, 4, 8), 2.0, -1.0)
    with pytest.warns(UserWarning, match="a call of get_logits.*quadratic") as warned:
        found = [loss.get_logits(*inputs) for _ in range(2)]
    assert len(warned) == 1
    assert_near(found[1], getattr(theirs, name)().get_logits(*inputs), 0)


def test_patch_reaches_the_factory_and_the_tasks(ours):
    package, tasks, model = peer("open_clip"), peer("open_clip.task"), torch.nn.Identity()
    for _ in range(2):
        ours.patch()
        expected = [getattr(ours, name) for name in NAMES]
        assert [type(package.create_loss(kind)) for kind in ("clip", "siglip", "distill_clip")] == expected
        built = tasks.CLIPTask(model), tasks.SigLIPTask(model), tasks.DistillCLIPTask(model, model)
        assert [type(task.loss) for task in built] == expected
        assert package.ClipLoss is ours.ClipLoss


@pytest.fixture(scope="module")
def script_arguments(tmp_path_factory):
    """For a tiny model on 24 random images with captions."""
    folder, generator = tmp_path_factory.mktemp("open_clip"), torch.Generator().manual_seed(0)
    tower = {"layers": 1, "width": 8}
    vision, text = {"image_size": 8, "patch_size": 4, "head_width": 4}, {"context_length": 8, "heads": 2}
    config = {"embed_dim": 8, "vision_cfg": tower | vision, "text_cfg": tower | text}
    (folder / "tiny.json").write_text(json.dumps(config))
    peer("open_clip").add_model_config(folder / "tiny.json")
    for row, pixels in enumerate(torch.randint(256, (24, 8, 8, 3), dtype=torch.uint8, generator=generator)):
        Image.fromarray(pixels.numpy()).save(folder / f"{row}.png")
    (folder / "pairs.csv").write_text(
        "filepath\ttitle\n" + "".join(f"{folder}/{n}.png\tphoto {n}\n" for n in range(24))
    )
    flags = "--model tiny --dataset-type csv --batch-size 8 --epochs 1 --workers 0 --precision fp32 --warmup 1"
    # With a large eps, Adam's step is in proportion to the gradient, so a wrong factor would show.
    return [*flags.split(), "--lr=0.1", "--eps=10", "--wd=0", "--device=cpu", f"--train-data={folder}/pairs.csv"]


@pytest.fixture
def script(monkeypatch):
    """open_clip's own. It imports webdataset, which a table of images never uses, and it changes the logging."""
    for name in ("braceexpand", "webdataset", "webdataset.filters", "webdataset.tariterators"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock(PipelineStage=object))
    module = peer("open_clip_train.main")
    monkeypatch.setattr(module, "setup_logging", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or it would allow TF32 in all later tests
    return module


@pytest.mark.parametrize(("function", "flags"), [("clip_loss", []), ("siglip_loss", ["--siglip"])])
def test_the_documented_launcher_trains_with_our_loss_to_the_originals_weights(
    ours, script, script_arguments, function, flags, tmp_path, monkeypatch
):
    def arguments(name, *more):
        return [*script_arguments, *flags, f"--logs={tmp_path}", f"--name={name}", *more]

    def weights(name):
        saved = torch.load(tmp_path / name / "checkpoints/epoch_1.pt", weights_only=False)["state_dict"]
        return torch.cat([x.flatten() for x in saved.values()])

    monkeypatch.setattr(ours, function, spy := mock.Mock(wraps=getattr(ours, function)))
    script.main(arguments("start", "--lr=0"))
    script.main(arguments("original"))
    assert spy.call_count == 0

    monkeypatch.setattr(sys, "argv", ["train.py", *arguments("patched")])
    (launcher,) = re.findall(r"```python\n(import sys.*?)```", (ROOT / "docs/clip.md").read_text("utf-8"), re.DOTALL)
    exec(launcher, {"__name__": "__main__"})
    assert spy.call_count == 3
    start = weights("start")
    assert (weights("original") - start).norm() > 0.01
    assert_near([weights("patched") - start], [weights("original") - start], 1e-3)
