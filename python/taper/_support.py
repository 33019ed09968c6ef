"""Small helpers that the package and the extension module share. C++ looks up several of them by name."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import _C

_IncompatibleKeys = collections.namedtuple("_IncompatibleKeys", ["missing_keys", "unexpected_keys"])


def public_functions() -> dict[str, Any]:
    """Returns ATen's operators by their bare names, except those whose names begin with an underscore."""
    return {
        name.removeprefix("aten::"): function
        for name, function in _C.functions.items()
        if name.startswith("aten::") and not name.startswith("aten::_")
    }


def family(prefix: str) -> dict[str, _C.Operator]:
    """Returns the operators with a prefix, by the rest of their names: `linalg_svd` is "svd" for "linalg"."""
    return {
        name.partition("_")[2]: function
        for name, function in _C.functions.items()
        if name.partition("::")[2].startswith(f"{prefix}_")
    }


# The names that `taper` imports on first use. Each maps to the module that defines it, or to None if the name
# is itself a submodule.
LATE_NAMES = {
    **dict.fromkeys(
        """ao backends cuda distributed distributions export fft func gpu hip hipify library linalg lora nn
        opencl optim profiler serialization special text utils""".split()
    ),
    **dict.fromkeys(("autocast", "get_autocast_dtype", "is_autocast_enabled"), "_autocast"),
    **dict.fromkeys("fake random sparse storage testing version".split()),
    **dict.fromkeys(("Event", "Stream"), "_streams"),
    "compile": "_compile",
    **dict.fromkeys("accelerator amp compiler cpu functional fx jit multiprocessing onnx".split()),
    "vmap": "_transforms",
    "GradScaler": "amp",
    **dict.fromkeys(
        """get_autocast_cpu_dtype get_autocast_gpu_dtype is_autocast_cpu_enabled set_autocast_cpu_dtype
        set_autocast_cpu_enabled set_autocast_dtype set_autocast_enabled set_autocast_gpu_dtype""".split(),
        "_autocast",
    ),
    "get_device_module": "accelerator",
    "thread_safe_generator": "utils.data._utils.worker",
    "quantize": "_quantize",
    **dict.fromkeys("default_generator initial_seed seed".split(), "random"),
    **dict.fromkeys("Storage TypedStorage UntypedStorage is_storage".split(), "storage"),
    **dict.fromkeys("asarray from_file frombuffer range to_dlpack".split(), "_conversions"),
    **dict.fromkeys("chain_matmul lobpcg pca_lowrank svd_lowrank".split(), "_matrices"),
    **dict.fromkeys(
        """BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor IntTensor
        LongTensor ShortTensor set_default_tensor_type typename""".split(),
        "_tensor_types",
    ),
    **dict.fromkeys(
        """are_deterministic_algorithms_enabled get_default_device get_deterministic_debug_mode
        get_float32_matmul_precision get_num_interop_threads is_deterministic_algorithms_warn_only_enabled
        is_warn_always_enabled set_default_device set_deterministic_debug_mode set_float32_matmul_precision
        set_flush_denormal set_num_interop_threads set_printoptions set_warn_always
        use_deterministic_algorithms""".split(),
        "_settings",
    ),
    **dict.fromkeys(
        """ccol_indices_copy col_indices_copy crow_indices_copy dsmm hsmm hspmm indices_copy row_indices_copy
        saddmm smm sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor spmm
        sspaddmm values_copy""".split(),
        "sparse._names",
    ),
    **dict.fromkeys(
        """dequantize int_repr per_channel_affine per_tensor_affine q_per_channel_axis q_per_channel_scales
        q_per_channel_zero_points q_scale q_zero_point qint8 qint32 qscheme quantize_per_channel
        quantize_per_tensor quantize_per_tensor_dynamic quantized_batch_norm quantized_max_pool1d
        quantized_max_pool2d quantized_max_pool3d quint8""".split(),
        "_quantized",
    ),
    **dict.fromkeys(
        """_assert _check cond sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum
        while_loop""".split(),
        "_control_flow",
    ),
}


def import_on_first_use(name: str) -> Any:
    """Implements `taper.__getattr__`, so that a script that only runs a model does not import the rest."""
    if name.startswith("_foreach_"):
        return importlib.import_module("taper._foreach").function_named(name)
    if name not in LATE_NAMES:
        raise AttributeError(f"module 'taper' has no attribute {name!r}")
    home = LATE_NAMES[name]
    if home is None:
        return importlib.import_module(f"taper.{name}")
    return getattr(importlib.import_module(f"taper.{home}"), name)


class device(str):
    """A device's name, such as "cpu", "meta" or "cuda:1". Whatever takes a device also takes a string.

    Inside a `with` block, the device is the thread's default device.
    """

    __slots__ = ()

    def __new__(cls, type: object = "", index: int | None = None) -> device:
        if isinstance(type, int):
            return super().__new__(cls, f"cuda:{type}")
        return super().__new__(cls, type if index is None else f"{type}:{index}")

    def __enter__(self) -> device:
        thread_state.default_devices.append(_C._default_device())
        _C._set_default_device(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _C._set_default_device(thread_state.default_devices.pop())

    @property
    def type(self) -> str:
        return str(self).partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        number = str(self).partition(":")[2]
        return int(number) if number else None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.cancel_tests: list[Callable[[], object]] = []
        self.fake_modes: list[Any] = []  # Those of the open blocks, innermost last.
        self.default_devices: list[str] = []  # The default device before each open `with device(...)` block.


thread_state = _ThreadState()


@contextlib.contextmanager
def cancel_when(should_stop: Callable[[], object]) -> Iterator[None]:
    """Lets this thread's work be cancelled inside a `with` block.

    Loads, calls of programs, backward passes and large operators raise `CancelledError` soon after
    `should_stop()` returns true. Taper calls `should_stop` when such work starts, and then every 10 ms. It
    must not use Taper.
    """
    tests = thread_state.cancel_tests
    tests.append(should_stop)
    _C._set_has_cancel_tests(True)
    try:
        yield
    finally:
        tests.remove(should_stop)
        _C._set_has_cancel_tests(bool(thread_state.cancel_tests))


def is_cancelled() -> bool:
    """Runs this thread's tests from `cancel_when`. The extension module calls it during long work."""
    return any(test() for test in thread_state.cancel_tests)


def tensors_in(tree: Any) -> list[_C.Tensor]:
    """Returns the tensors in nested lists, tuples and dicts."""
    if isinstance(tree, (list, tuple, dict)):
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items for tensor in tensors_in(item)]
    return [tree] if isinstance(tree, _C.Tensor) else []


def zero_grad(parameters: Iterable[_C.Tensor], set_to_none: bool) -> None:
    if set_to_none:
        parameters = list(parameters)
        try:
            _C._drop_gradients(parameters)
        except TypeError:  # A lazy layer's parameter holds no tensor yet.
            for parameter in parameters:
                parameter.grad = None
        return
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.detach_().zero_()


@functools.cache
def result_type(schema: str) -> Any:
    """Returns the named tuple class for an operator's results, with fields such as `values` and `indices`."""
    results = schema.rpartition("-> (")[2][:-1].split(",")
    return named_tuple(tuple(result.split()[-1] for result in results))


@functools.cache
def named_tuple(fields: tuple[str, ...]) -> Any:
    """Returns the class for a result that the model returned as a named tuple with these fields."""
    make_class: Any = collections.namedtuple  # Type checkers understand only fields that are literals.
    output = make_class("Output", fields, rename=True)
    # The class has no name that a pickle could find.
    output.__reduce__ = lambda self: (rebuild_named_tuple, (fields, tuple(self)))
    return output


def rebuild_named_tuple(fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return named_tuple(fields)(*values)
