"""The members of Tensor that are defined in Python: operators as methods, conversions and Python's
protocols.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from . import _C, _functions, autograd
from ._C import Tensor, dtype
from ._creation import from_data, from_legacy_arguments
from ._creation import tensor as tensor
from ._optional import gpu as _gpu
from .ops import aten


def _backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    autograd.backward(self, gradient, retain_graph, create_graph, inputs)


def _length(self: Tensor) -> int:
    if self.ndim == 0:
        raise TypeError("a tensor with no dimensions has no length")
    return self.shape[0]


def _iterate(self: Tensor) -> Iterator[Tensor]:
    return (self.select(0, i) for i in range(len(self)))


def _to(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Converts PyTorch's several signatures of `to`, in which an int names a CUDA device, to the
    operator's.
    """
    if len(args) == 1 and not kwargs and isinstance(args[0], str):
        return aten.to.device(self, args[0], self.dtype)
    if args and (args[0] is None or isinstance(args[0], str) or type(args[0]) is int):
        kwargs.update(zip(("device", "dtype", "non_blocking", "copy")[: len(args)], args, strict=True))
        args = ()
    if type(kwargs.get("device")) is int:
        kwargs["device"] = cuda_device(kwargs["device"])
    if not args and kwargs.get("dtype") is None:
        kwargs["dtype"] = self.dtype
    return aten.to(self, *args, **kwargs)


def cuda_device(device: str | int | None) -> str:
    """Returns a device's name. An int is the index of a CUDA device, and None is the current CUDA device."""
    if device is None:
        return "cuda"
    return f"cuda:{device}" if isinstance(device, int) else device


def _new_tensor(
    self: Tensor,
    data: Any,
    dtype: dtype | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    if not device:
        device = None if self.device == "meta" else self.device
    return tensor(data, dtype or self.dtype, device, requires_grad)


def _share_memory(self: Tensor) -> Tensor:
    """Moves the storage to memory that other processes can map. A forked or spawned child then sees the same
    elements.
    """
    from . import _sharing

    _sharing.share([self])
    return self


def _is_shared(self: Tensor) -> bool:
    storage = _C._storage_of(self)
    return storage is not None and _C._place_in_shared(storage) is not None


def _format(self: Tensor, spec: str) -> str:
    is_scalar = self.ndim == 0 and not self.is_meta
    return format(self.item(), spec) if spec or is_scalar else repr(self)


def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Converts to a dtype, or to a type such as `FloatTensor`. Without one, returns the type's name."""
    if isinstance(dtype, _C.dtype):
        return self.to(dtype)
    from . import _tensor_types

    return _tensor_types.type_name(self) if dtype is None else _tensor_types.convert(self, dtype)


def _new(self: Tensor, *args: Any, device: str | None = None) -> Tensor:
    return from_legacy_arguments(args, self.dtype, device or self.device)


def _fill_diagonal(self: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
        raise _C.Error(f"expected a matrix, or more dimensions of equal size, not shape {list(self.shape)}")
    # With `wrap`, the diagonal of a tall matrix starts again after a gap of one row.
    starts = range(0, self.shape[0], self.shape[1] + 1) if wrap else [0]
    for start in starts:
        diagonal = self[start:]
        while diagonal.ndim > 1:
            diagonal = diagonal.diagonal()
        diagonal.fill_(fill_value)
    return self


def _map(self: Tensor, function: Callable[..., Any], *others: Tensor) -> Tensor:
    """Replaces each element by the result of a Python function of it, and of the others' elements."""
    if self.requires_grad or any(other.requires_grad for other in others):
        raise _C.Error("a Python function of elements has no gradient. Detach the tensors first")
    columns = [part.expand_as(self).flatten().tolist() for part in (self, *others)]
    return self.copy_(from_data(list(map(function, *columns)), self.dtype).view(self.shape))


class _PostAccumulateHook:
    """It refers back to its tensor, so it also acts as an ordinary hook, which the garbage collector sees."""

    def __init__(self, leaf: Tensor, function: Callable[[Tensor], object]) -> None:
        self._leaf = leaf
        self._function = function

    def __call__(self, grad: Tensor) -> None:
        return None

    def after_accumulation(self) -> None:
        if self._function(self._leaf) is not None:
            raise _C.Error("a hook that follows the accumulation must return None")


def _register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> _C.HookHandle:
    owner = _PostAccumulateHook(self, hook)
    method = weakref.WeakMethod(owner.after_accumulation)

    def call_unless_removed() -> None:
        if after_accumulation := method():
            after_accumulation()

    self._listen_to_gradient(call_unless_removed)
    return self.register_hook(owner)


def _is_on(kind: str) -> property:
    """Returns a property such as `is_cuda`."""
    return property(lambda self: self.device.type == kind)


def _to_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
    values = self.numpy()
    return values.astype(values.dtype if dtype is None else dtype, copy=bool(copy))


def _caster(target: dtype) -> Any:
    """Returns a method such as `float`, which converts to one dtype."""
    return lambda self, memory_format=None: aten.to.dtype(self, target, False, False, memory_format)


_CASTS = {
    "bool": dtype.bool,
    "byte": dtype.uint8,
    "char": dtype.int8,
    "short": dtype.int16,
    "int": dtype.int32,
    "long": dtype.int64,
    "half": dtype.float16,
    "bfloat16": dtype.bfloat16,
    "float": dtype.float32,
    "double": dtype.float64,
    "cfloat": dtype.complex64,
    "cdouble": dtype.complex128,
}


def add_methods() -> None:
    """Adds every public operator whose first argument is `self` to Tensor, and then the members below."""
    members: dict[str, Any] = {
        name.removeprefix("aten::"): _C.functions[name]
        for name in _C.methods
        if name.startswith("aten::") and not name.startswith("aten::_")
    }
    members |= {name: _caster(target) for name, target in _CASTS.items()}
    members |= {name: property(getattr(aten, name)) for name in ("mT", "mH", "real", "imag")}
    members |= {f"is_{kind}": _is_on(kind) for kind in ("cpu", "cuda", "ipu", "mps", "xla", "xpu")}
    members |= {
        "T": property(aten.numpy_T),
        "H": property(aten.matrix_H),
        "lu": lambda self, pivot=True, get_infos=False: tuple(_functions.lu(self, pivot, get_infos)),
        "nonzero": _functions.nonzero,
        "norm": _functions.norm,
        "stft": _functions.stft,
        "unique": _functions.unique,
        "unique_consecutive": _functions.unique_consecutive,
        "split": lambda self, split_size, dim=0: aten.split(self, split_size, dim),
        "polygamma": lambda self, n: aten.polygamma(n, self),
        "to": _to,
        "where": lambda self, condition, other: aten.where(condition, self, other),
        "__array__": _to_array,
        "__array_priority__": 1000,  # NumPy then leaves `array + tensor` to the tensor.
        "backward": _backward,
        "cpu": lambda self, memory_format=None: self.to("cpu", memory_format=memory_format),
        "type": _type,
        "nelement": Tensor.numel,
        "ndimension": Tensor.dim,
        "layout": property(lambda self: _C.layout.strided),
        "itemsize": property(lambda self: self.dtype.itemsize),
        "nbytes": property(lambda self: self.numel() * self.dtype.itemsize),
        "element_size": lambda self: self.dtype.itemsize,
        "is_floating_point": lambda self: self.dtype.is_floating_point,
        "is_complex": lambda self: self.dtype.is_complex,
        "cuda": lambda self, device=None, non_blocking=False: self.to(cuda_device(device)),
        "get_device": lambda self: -1 if self.device.index is None else self.device.index,
        "is_signed": lambda self: self.dtype.is_signed,
        "grad_dtype": property(lambda self: self.dtype),
        "new": _new,
        "module_load": lambda self, other, assign=False: (other if assign else self.copy_(other)).detach(),
        "fill_diagonal_": _fill_diagonal,
        "swapaxes_": lambda self, axis0, axis1: aten.transpose_(self, axis0, axis1),
        "swapdims_": aten.transpose_,
        "apply_": lambda self, callable: _map(self, callable),
        "map_": lambda self, tensor, callable: _map(self, callable, tensor),
        "map2_": lambda self, x, y, callable: _map(self, callable, x, y),
        "register_post_accumulate_grad_hook": _register_post_accumulate_grad_hook,
        "record_stream": lambda self, stream: _gpu.record_stream(self, stream._native),
        "is_meta": property(lambda self: str(self.device) == "meta"),
        "new_tensor": _new_tensor,
        "share_memory_": _share_memory,
        "is_shared": _is_shared,
        "__len__": _length,
        "__iter__": _iterate,
        "__bool__": aten.is_nonzero,
        "__int__": lambda self: int(self.item()),
        "__float__": lambda self: float(self.item()),
        "__complex__": lambda self: complex(self.item()),
        "__index__": lambda self: operator.index(self.item()),
        "__format__": _format,
        "__contains__": lambda self, element: bool(aten.eq(self, element).any()),
        "__reversed__": lambda self: self.flip(0) if self.ndim else self,
        "__neg__": aten.neg,
        "__pos__": aten.positive,
        "__abs__": aten.abs,
        "__invert__": aten.bitwise_not,
        "__pow__": aten.pow,
        "__rpow__": lambda self, base: aten.pow(base, self),
        "__lshift__": aten.bitwise_left_shift,
        "__rshift__": aten.bitwise_right_shift,
        "__rlshift__": lambda self, other: aten.bitwise_left_shift(other, self),
        "__rrshift__": lambda self, other: aten.bitwise_right_shift(other, self),
        "__rdiv__": lambda self, other: other / self,
        "__ilshift__": aten.bitwise_left_shift_,
        "__irshift__": aten.bitwise_right_shift_,
        "__iadd__": aten.add_,
        "__isub__": aten.sub_,
        "__imul__": aten.mul_,
        "__itruediv__": aten.div_,
        "__ifloordiv__": aten.floor_divide_,
        "__imod__": aten.remainder_,
        "__ipow__": aten.pow_,
        "__iand__": aten.bitwise_and_,
        "__ior__": aten.bitwise_or_,
        "__ixor__": aten.bitwise_xor_,
    }
    for name, member in members.items():
        setattr(Tensor, name, member)
