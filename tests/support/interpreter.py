"""Makes Triton's interpreter as strict as a GPU where that matters to these kernels, and faster."""

import functools

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from bench.offline.interpreter import set_up

Builder = interpreter.InterpreterBuilder


def wrap(owner, name):
    """Replace `owner.name` with the decorated function, which receives the original first."""

    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


class Launch:
    """What is known of the launch in progress."""

    def __init__(self):
        self.extents, self.patched = [], {}


def remember_types():
    """Most of the interpreter's time goes on making the same few types and shapes again."""

    def copy_from_cache(owner, key_of):
        original, made = owner.__init__, {}

        def initialise(self, *args):
            key = key_of(*args)
            if key not in made:
                original(self, *args)
                made[key] = dict(self.__dict__)
            self.__dict__.update(made[key])
            if owner is tl.tensor:
                self.handle = args[0]

        owner.__init__ = initialise

    copy_from_cache(tl.block_type, lambda kind, shape: (str(kind), *map(int, shape)))
    copy_from_cache(tl.tensor, lambda handle, kind: getattr(kind, "name", kind))
    numpy_type = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: np.dtype(np.uint64) if kind.scalar.is_ptr() else numpy_type(kind.scalar)


def shorten_plain_arithmetic():
    """Float32 with float32, and int32 with int32, go straight to numpy. Other operands take Triton's own rules."""
    semantic = TritonSemantic(interpreter.interpreter_builder)
    block_type = functools.cache(lambda kind, shape: tl.block_type(kind, list(shape)))

    def shortened(member, operation):
        def method(self, other, _semantic=None):
            kind, is_tensor = self.dtype, type(other) is tl.tensor
            if is_tensor:
                plain = other.dtype is kind and (kind is tl.float32 or kind is tl.int32)
            elif kind is tl.float32:
                plain = type(other) in (int, float) and abs(other) < 1e38
            else:
                plain = kind is tl.int32 and type(other) is int and abs(other) < 2**31
            if _semantic or not plain:
                return member(self, other, _semantic=_semantic or semantic)
            mine = self.handle.data
            with np.errstate(all="ignore"):  # as on a GPU: the kernels compute through infinities that they discard
                data = operation(mine, other.handle.data if is_tensor else mine.dtype.type(other))
            is_block = self.type.is_block() or (is_tensor and other.type.is_block())
            return tl.tensor(interpreter.TensorHandle(data, kind), block_type(kind, data.shape) if is_block else kind)

        return method

    operations = {"add": np.add, "radd": np.add, "mul": np.multiply, "rmul": np.multiply, "sub": np.subtract}
    for name, operation in operations.items():
        setattr(tl.tensor, f"__{name}__", shortened(getattr(tl.tensor, f"__{name}__"), operation))


def install():
    set_up()
    launch = Launch()
    remember_types()
    shorten_plain_arithmetic()
    interpreter.TensorHandle.__post_init__ = lambda self: None  # Triton's check of its own interpreter

    @wrap(interpreter.GridExecutor, "_init_args_hst")
    def note_tensors(original, self, args, kwargs):
        args, kwargs = original(self, args, kwargs)
        launch.patched = {}
        launch.extents = [
            (x.data_ptr(), x.data_ptr() + x.element_size() * int(np.dot(np.subtract(x.shape, 1), x.stride())))
            for x in tree_leaves((args, kwargs))
            if isinstance(x, torch.Tensor) and x.numel()
        ]
        return args, kwargs

    def check_bounds(original, self, pointers, *rest, mask_at):
        used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = used.min(), used.max()
            if not any(first <= low and high <= last for first, last in launch.extents):
                raise IndexError("a kernel reached outside its tensors")
        return original(self, pointers, *rest)

    wrap(Builder, "create_masked_load")(lambda *args: check_bounds(*args, mask_at=0))
    wrap(Builder, "create_masked_store")(lambda *args: check_bounds(*args, mask_at=1))

    @wrap(Builder, "cast_impl")
    def round_bfloat16_to_nearest(original, self, source, target):
        kinds = (source.dtype.scalar, target.scalar)
        if kinds == (tl.float32, tl.bfloat16):
            return interpreter.TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), kinds[1])
        if kinds == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle(torch.tensor(source.data).view(torch.bfloat16).float().numpy(), kinds[1])
        return original(self, source, target)

    def flushed(x):
        return interpreter.TensorHandle(np.where(np.abs(x.data) < 2.0**-126, np.float32(0), x.data), x.dtype)

    wrap(Builder, "create_exp2")(lambda original, self, x: flushed(original(self, x)))
    wrap(Builder, "create_rsqrt")(lambda original, self, x: original(self, flushed(x)))

    @wrap(Builder, "create_dot")
    def multiply_with_blas(original, self, a, b, *rest):
        a, b = (interpreter.TensorHandle(x.data.astype(np.float32), tl.float32) for x in (a, b))
        return original(self, a, b, *rest)

    @functools.cache
    def languages_of(function):
        return frozenset(id(value) for value in function.__globals__.values() if value is tl or value is tl.core)

    @wrap(interpreter, "_patch_lang")
    def patch_once_per_launch(original, function):  # it is otherwise repeated for every device function call
        languages = languages_of(function)
        if languages not in launch.patched:
            launch.patched[languages] = original(function)
        return launch.patched[languages]
