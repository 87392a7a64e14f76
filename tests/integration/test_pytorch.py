"""What PyTorch users take for granted."""

import copy
import functools
import pickle
import sys
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import wcl_fast
from bench import parity
from bench.offline.host import Operators
from tests.support import DEVICE, assert_near, gradients, make, run
from wcl_fast import profiling
from wcl_fast._call import custom_ops
from wcl_fast.selfcheck.cases import CASES, FORMS, PLAIN


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


ON_TRITON = ("wcl", "bias", "triplet-semi-hard", "siglip", "supcon", "wcl-weighted", "info-nce-guided")


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "torch") for name in PLAIN | FORMS), *((name, "triton") for name in ON_TRITON)]
)
def test_compile_in_one_graph_with_changing_batches(name, backend):
    case = CASES[name]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: case(x, backend=backend), fullgraph=True, backend=counter)
    for batch in (6, 9, 4):
        inputs = make(case, batch, 8)
        loss = compiled(inputs)
        assert_near([loss, gradients(case, inputs, loss)], run(case, inputs, backend=backend))
    assert counter.frame_count <= 2  # one for the first size, and one for all others


@pytest.mark.parametrize(("name", "backend"), [("wcl", "triton"), ("clip", "auto")])
def test_inductor_with_a_learnable_temperature_and_nvtx(name, backend, monkeypatch):
    monkeypatch.setattr(profiling, "_enabled", True)
    monkeypatch.setitem(sys.modules, "nvtx", mock.MagicMock())
    case, t = CASES[name], torch.tensor(0.3, device=DEVICE, requires_grad=True)

    def loss(x):
        with profiling.nvtx_range("loss"):
            return case(x, t, backend=backend)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for batch in (6, 1)[: 1 + (name == "clip")]:
        inputs = make(case, batch, 8)
        found, expected = (
            [y := f(inputs), *torch.autograd.grad(y, [t, inputs[case.inputs[0]]])] for f in (compiled, loss)
        )
        assert_near(found, expected)


def test_compile_with_changing_options():
    case = CASES["hcl"]
    inputs = make(case, 6, 8)

    def loss(t, tau_plus, beta):
        return case(inputs, t, tau_plus=tau_plus, beta=beta)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for values in ((0.5, 0.1, 1.0), (0.2, 0.05, 2.0), (0.01, 0.0, 0.5)):
        assert_near([compiled(*values)], [loss(*values)])


def test_a_schedule_of_tensor_temperatures_compiles_once():
    case, counter = CASES["nt-xent"], CompileCounterWithBackend("eager")
    inputs = make(case, 4, 8)
    compiled = torch.compile(lambda t: case(inputs, t), fullgraph=True, backend=counter)
    for t in torch.linspace(0.05, 0.5, 10).tolist():
        assert_near([compiled(torch.tensor(t, device=DEVICE))], [case(inputs, t)])
    assert counter.frame_count == 1


def test_a_forward_mode_derivative_is_refused(backend):
    z1, z2 = (x.detach() for x in make(CASES["nt-xent"], 4, 8).values())
    with pytest.raises(RuntimeError, match=r'forward-mode.*backend="reference"'):
        torch.func.jvp(lambda x: wcl_fast.nt_xent_loss(x, z2, backend=backend), (z1,), (z2,))


def test_a_compiled_temperature_that_is_not_positive_gives_nan():
    case = CASES["nt-xent"]
    compiled = torch.compile(lambda x, t: case(x, t), fullgraph=True, backend="eager")
    assert compiled(make(case, 4, 8), torch.tensor(-0.5)).isnan()


@pytest.mark.parametrize(
    ("name", "backend", "learnt", "reduction"),
    [
        ("wcl", "triton", False, "mean"),
        ("wcl-weighted", "torch", True, "none"),
        ("hcl-schedule", "torch", False, "sum"),
        ("logistic-semi-hard", "torch", False, "mean"),
        ("info-nce-queue", "torch", True, "mean"),
        ("clip", "triton", True, "none"),
    ],
)
def test_opcheck(name, backend, learnt, reduction):
    case, calls = CASES[name], []
    t = torch.tensor(0.3, device=DEVICE, requires_grad=True) if learnt else None

    def spy(op):
        def record(*arguments):
            fresh = [
                x.detach().requires_grad_(x.requires_grad and torch.is_grad_enabled()) if torch.is_tensor(x) else x
                for x in arguments
            ]
            calls.append((op, tuple(fresh)))
            return op(*arguments)

        return record

    with (
        mock.patch("wcl_fast._call.autograd.is_traced", return_value=True),
        mock.patch("wcl_fast.losses.mined.take_rows", spy(custom_ops.take_rows)),
        mock.patch.multiple(custom_ops, forward_op=spy(custom_ops.forward_op), backward_op=spy(custom_ops.backward_op)),
    ):
        case(make(case, 5, 8), t, backend=backend, reduction=reduction).sum().backward()
    assert calls
    for op, arguments in calls:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_autocast_with_a_gradient_scaler(case, backend):
    inputs = make(case, 6, 8)
    layer = torch.nn.Linear(8, 8, device=DEVICE)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler(DEVICE, init_scale=256)

    def step(factor):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            embedded = {name: layer(x * factor) if x.is_floating_point() else x for name, x in inputs.items()}
            loss = case(embedded, 0.5, backend=backend)
        reference = case(embedded, 0.5, backend="reference")
        (expected,) = torch.autograd.grad(reference * 256, layer.weight, retain_graph=True)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return expected / 256

    assert_near([step(1)], [layer.weight.grad], 2e-3)
    before = layer.weight.clone()
    step(1e6)  # overflows float16
    assert torch.equal(layer.weight, before) and scaler.get_scale() == 128


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(case, backend, reentrant):
    inputs = make(case, 6, 8)

    def loss(*values):
        return case(dict(zip(inputs, values, strict=True)), backend=backend)

    checkpoint(loss, *inputs.values(), use_reentrant=reentrant).backward()
    found = torch.cat([inputs[name].grad.flatten() for name in case.trained])
    assert_near([found], run(case, inputs, backend=backend)[1:], 1e-6)


@pytest.mark.parametrize("name", ["wcl", "bias", "info-nce", "clip", "triplet-semi-hard"])
def test_selective_checkpointing_that_keeps_products(name, backend):
    def policy(context, operator, *args, **kwargs):
        return (
            CheckpointPolicy.MUST_SAVE if operator is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE
        )

    case, contexts = CASES[name], functools.partial(create_selective_checkpoint_contexts, policy)
    inputs = make(case, 6, 8)
    loss = checkpoint(case, inputs, backend=backend, use_reentrant=False, context_fn=contexts)
    assert_near([loss, gradients(case, inputs, loss)], run(case, inputs, backend="reference"))


@pytest.mark.parametrize("name", ["bias", "info-nce-queue"])
def test_a_last_input_that_only_stands_for_its_data(name, backend):
    """The functional collectives return such tensors."""
    case = CASES[name]
    inputs, last = make(case, 6, 8), case.inputs[-1]
    wrapped = AsyncCollectiveTensor(inputs[last].detach())
    assert_near([case(inputs | {last: wrapped}, backend=backend)], [case(inputs, backend="reference")])


@pytest.mark.parametrize("backend", ["torch", "triton", "reference"])
def test_inputs_from_inference_mode(any_case, backend):
    """As from a frozen encoder: all but the first input, with the mask, the ids and the temperature."""
    inputs, first = make(any_case, 6, 8), any_case.inputs[0]
    with torch.inference_mode():
        frozen = {name: x.detach().clone() for name, x in inputs.items() if name != first}
        t = torch.tensor(0.3, device=DEVICE)
    found, expected = (
        torch.autograd.grad(any_case(*arguments, backend=backend), inputs[first])
        for arguments in ((inputs | frozen, t), (inputs, t.clone()))
    )
    assert_near(found, expected)


@pytest.mark.parametrize("backend", ["torch", "triton", "reference"])
def test_the_default_dtype_changes_nothing(any_case, backend):
    inputs = make(any_case, 6, 8)
    if "negatives" in inputs and "ids" not in inputs:
        inputs["ids"] = torch.arange(6, device=DEVICE)
    expected = run(any_case, inputs, backend=backend)
    torch.set_default_dtype(torch.float64)
    try:
        found = run(any_case, inputs, backend=backend)
    finally:
        torch.set_default_dtype(torch.float32)
    assert found[0].dtype == torch.float32 and all(map(torch.equal, found, expected))


@pytest.mark.parametrize("name", ["nt-xent", "bias", "clip", "triplet-semi-hard"])
@pytest.mark.parametrize("traced", [False, True])
def test_batched_gradients_are_right_or_refused(name, backend, traced):
    case, upstream = CASES[name], torch.rand(3, 12, device=DEVICE)
    inputs = make(case, 6, 8)

    def batched(backend):
        with mock.patch("wcl_fast._call.autograd.is_traced", return_value=traced):
            losses = case(inputs, reduction="none", backend=backend)
        return torch.autograd.grad(losses, inputs[case.inputs[0]], upstream, is_grads_batched=True)

    if name in ("triplet-semi-hard", "bias"):  # PyTorch differentiates
        assert_near(batched(backend), batched("reference"))
    else:
        with pytest.raises(RuntimeError, match=r'batched gradients.*backend="reference"'):
            batched(backend)


def test_a_module_pickled_before_it_had_a_memory_bank():
    module, inputs = wcl_fast.NTXentLoss(), make(CASES["nt-xent"], 6, 8)
    del module.memory_bank
    assert pickle.loads(pickle.dumps(module))(**inputs) == wcl_fast.nt_xent_loss(**inputs)


@pytest.mark.parametrize("width", [8, 264])
def test_the_kernels_never_wait_for_the_device_or_have_a_size_that_depends_on_data(any_case, width):
    """Either would prevent CUDA-graph capture. Only tensors on the CPU are read, by their checks."""
    t = torch.tensor(0.3, device=DEVICE, requires_grad=True)
    inputs = make(any_case, 6, width)
    with mock.patch("wcl_fast._call.validation.is_readable", return_value=False), Operators() as ran:
        run(any_case, inputs, t, backend="triton")
    blocking = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "lift_fresh", "bincount"}
    assert ran.names and not blocking & set(ran.names)


def test_the_torch_back_end_reads_no_value_off_the_cpu(any_case):
    """On the meta device, any attempt would raise."""
    made = make(any_case, 6, 8)
    inputs = {name: x.detach().to("meta").requires_grad_(x.requires_grad) for name, x in made.items()}
    t = torch.empty((), device="meta", requires_grad=True)
    assert any_case(inputs, t, reduction="none").shape == (6 * any_case.anchors_per_row,)
    assert run(any_case, inputs, t)[1].numel() == sum(made[name].numel() for name in any_case.trained)


@pytest.mark.parametrize("name", [name for name, case in PLAIN.items() if case.module])
def test_modules_match_their_functions_pickle_copy_and_print(name):
    case = CASES[name]
    inputs = make(case, 6, 8)
    in_call = case.keywords(0.3) if case.scale == "logit_scale" else {}
    own = {} if in_call else case.keywords(0.3)
    module = getattr(wcl_fast, case.module)(**own, reduction="sum", backend="torch")
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin(*inputs.values(), **in_call) == case(inputs, 0.3, reduction="sum", backend="torch")
        assert all(f"{name}={value!r}" in repr(twin) for name, value in (own | {"reduction": "sum"}).items())


def test_a_module_learns_and_saves_its_temperature():
    module = wcl_fast.NTXentLoss(torch.nn.Parameter(torch.tensor(0.5))).to(DEVICE)
    twin = copy.deepcopy(module)
    torch.compile(module, fullgraph=True, backend="aot_eager")(*make(CASES["nt-xent"], 6, 8).values()).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert module.temperature != twin.temperature == 0.5
    twin.load_state_dict(module.state_dict())
    assert module.temperature == twin.temperature and "temperature=Parameter(0." in repr(twin)


def test_modules_take_per_batch_tensors_in_forward():
    for name in ("wcl-weighted", "bias-mask", "clip-same-id"):
        case = CASES[name]
        inputs, options = make(case, 6, 8), dict(case.options)
        scale = [options.pop("logit_scale")] if "logit_scale" in options else []
        per_batch = {key: inputs[key] for key in case.per_batch}
        module = getattr(wcl_fast, case.module)(**options)
        assert module(*(inputs[key] for key in case.inputs), *scale, **per_batch) == case(inputs)


def test_cublas_sums_in_float32_whatever_the_user_allowed(monkeypatch):
    settings, seen = torch.backends.cuda.matmul, []
    monkeypatch.setattr(
        "wcl_kernels.gpu.host.products.multiply_halves", lambda *_: seen.append(settings.allow_fp16_accumulation)
    )
    settings.allow_fp16_accumulation = True
    try:
        run(CASES["clip"], make(CASES["clip"], 4, 300), backend="triton")
        assert seen and not any(seen) and settings.allow_fp16_accumulation
    finally:
        settings.allow_fp16_accumulation = False


def is_exact(*inputs, **keywords):
    with mock.patch("wcl_fast._call.autograd.evaluate") as evaluate:
        wcl_fast.nt_xent_loss(*inputs, **keywords)
    return evaluate.call_args.args[0].exact


def test_automatic_precision():
    single, half = torch.ones(1, 1), torch.ones(1, 1, dtype=torch.bfloat16)
    assert is_exact(single, single) and is_exact(single, half)
    assert not is_exact(half, half.half()) and is_exact(half, half, precision="exact")
    with torch.autocast("cpu"):
        assert not is_exact(single, single)


@pytest.mark.parametrize("setting", ["high", "medium"])
def test_exact_stays_exact_when_pytorch_may_round_products(backend, setting):
    torch.set_float32_matmul_precision(setting)
    try:
        assert not is_exact(torch.ones(1, 1), torch.ones(1, 1))
        parity.check(CASES["wcl"], make(CASES["wcl"], 40, 64), 0.07, backend, "exact")
        assert torch.get_float32_matmul_precision() == setting
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_reference_leaves_pytorch_no_product_to_round_in_either_pass(any_case):
    inputs, dtypes = make(any_case, 12, 8), set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm):
                dtypes.add(args[0].dtype)
            return function(*args, **(kwargs or {}))

    expected = any_case(inputs, backend="reference")
    torch.set_float32_matmul_precision("medium")
    try:
        with Products():
            loss = any_case(inputs, backend="reference")
            loss.backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert dtypes == {torch.float64}
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-5)


def test_the_torch_back_end_multiplies_in_full_float32_and_leaves_an_inherited_setting_inherited(monkeypatch):
    settings, seen, multiply = (torch.backends.mkldnn if DEVICE == "cpu" else torch.backends.cuda).matmul, [], torch.mm
    settings.fp32_precision = "none"
    monkeypatch.setattr(torch, "mm", lambda a, b: seen.append((a.dtype, settings.fp32_precision)) or multiply(a, b))
    with torch.backends.flags(fp32_precision="tf32"):
        run(CASES["info-nce"], make(CASES["info-nce"], 6, 8), backend="torch", precision="exact")
        assert set(seen) == {(torch.float32, "ieee")} and settings.fp32_precision == "tf32"
    assert settings.fp32_precision != "tf32"


def test_nvtx_ranges_name_each_pass_and_are_not_made_when_off(backend, monkeypatch):
    nvtx = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "nvtx", nvtx)
    inputs = make(CASES["wcl"], 4, 8)
    run(CASES["wcl"], inputs, backend=backend)
    assert not nvtx.annotate.called
    monkeypatch.setattr(profiling, "_enabled", True)
    run(CASES["wcl"], inputs, backend=backend)
    passes = ["forward similarity_norms", "forward similarity_weighted", "epilogue", "backward similarity_weighted"]
    assert [call.args[0] for call in nvtx.annotate.call_args_list] == ["prepare", *passes, "finish"]
