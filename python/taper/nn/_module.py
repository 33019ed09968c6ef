"""`Module`, the base class of all models."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import _C, _program, _support
from .._C import Tensor
from .._creation import as_tensor
from .._support import _IncompatibleKeys
from .._tensor import cuda_device
from ..ops import aten
from . import _state_dict
from ._conversion import convert_own_tensors, parse_to
from ._hooks import (
    Event,
    Hook,
    add_backward_hook,
    call_with_hooks,
    global_hooks,
    hook_dict,
    registration_hooks,
)
from .parameter import Buffer, Parameter

if TYPE_CHECKING:
    from typing_extensions import Self

# The attributes of a module that hold its parameters, buffers and children by name, and its lists of hooks.
# `_hooks` has the backward hooks too.
_GROUPS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_pre_hooks", "_hooks", "_pre_save_hooks", "_save_hooks", "_pre_load_hooks", "_load_hooks")


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """The base of all models. Assign parameters and modules in `__init__`, and define `forward`."""

    training: bool
    _parameters: dict[str, Tensor | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]
    _version = 1  # Saved with the state, so that `_load_from_state_dict` can recognize older versions.
    _optional_state: tuple[str, ...] = ()  # The names that a loaded state dict may lack.

    def __init__(self) -> None:
        own = vars(self)
        own.update({group: {} for group in _GROUPS}, _non_persistent_buffers_set=set(), training=True)
        own.update({hooks: [] for hooks in _HOOKS})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._pre_hooks or self._hooks or global_hooks:
            return call_with_hooks(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> Hook:
        return Hook(self._pre_hooks, hook, prepend, with_kwargs, event=Event.BEFORE_FORWARD)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> Hook:
        return Hook(self._hooks, hook, prepend, with_kwargs, always_call, Event.AFTER_FORWARD)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> Hook:
        return add_backward_hook(self._hooks, hook, Event.BEFORE_BACKWARD, prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> Hook:
        return add_backward_hook(self._hooks, hook, Event.AFTER_BACKWARD, prepend)

    def register_backward_hook(self, hook: Callable[..., Any]) -> Hook:
        """Acts like a full backward hook, and so gets the gradients of the module's own inputs."""
        return add_backward_hook(self._hooks, hook, Event.AFTER_BACKWARD_OLD_FORM, False)

    # Scripts list and clear hooks through these names of PyTorch's.
    _forward_pre_hooks = hook_dict("_pre_hooks", Event.BEFORE_FORWARD)
    _forward_hooks = hook_dict("_hooks", Event.AFTER_FORWARD)
    _backward_pre_hooks = hook_dict("_hooks", Event.BEFORE_BACKWARD)
    _backward_hooks = hook_dict("_hooks", Event.AFTER_BACKWARD, Event.AFTER_BACKWARD_OLD_FORM)

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> Hook:
        return Hook(self._pre_save_hooks, hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> Hook:
        return Hook(self._save_hooks, hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> Hook:
        return Hook(self._pre_load_hooks, hook)

    def _register_load_state_dict_pre_hook(self, hook: Callable[..., Any], with_module: bool = False) -> Hook:
        return Hook(self._pre_load_hooks, hook if with_module else functools.partial(_without_module, hook))

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> Hook:
        return Hook(self._load_hooks, hook)

    def _group_of(self, name: str) -> Any:
        """Returns the dict of parameters, buffers or children that has `name`, or None."""
        own = vars(self)
        for group in _GROUPS:
            if name in own.get(group, ()):
                return own[group]
        return None

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        for group in _GROUPS:
            if name in own.get(group, ()):
                return own[group][name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        parts = (name for group in _GROUPS for name in vars(self).get(group, ()))
        return sorted({*super().__dir__(), *filter(str.isidentifier, parts)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __setattr__(self, name: str, value: Any) -> None:
        group = self._group_of(name)
        if isinstance(value, Parameter):
            self.register_parameter(name, value)
        elif isinstance(value, Buffer) and group is not self.__dict__.get("_parameters", ()):
            self.register_buffer(name, value, value.persistent)
        elif isinstance(value, (Module, _C.Program)):
            self._register("_modules", name, as_module(value), Module)
        elif group is None:
            object.__setattr__(self, name, value)
        elif value is None or (group is self._buffers and isinstance(value, Tensor)):
            group[name] = self._after_registration_hooks("_buffers", name, value)
        else:
            if group is self._parameters:
                kind = "a Parameter"
            elif group is self._buffers:
                kind = "a tensor"
            else:
                kind = "a module"
            raise TypeError(f"{name!r} must be {kind} or None, not a {type(value).__name__}")

    def __delattr__(self, name: str) -> None:
        group = self._group_of(name)
        if group is None:
            object.__delattr__(self, name)
            return
        del group[name]
        self._non_persistent_buffers_set.discard(name)

    def _register(self, group: str, name: str, value: Any, kind: builtins.type) -> None:
        """Stores a value in one of `_GROUPS`, and removes any other attribute of that name."""
        if group not in vars(self):
            raise AttributeError(f"call super().__init__() before assigning {name!r}")
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name!r} must be a {kind.__name__} or None, not a {type(value).__name__}")
        if not name or "." in name:
            raise KeyError(f"{name!r} is empty or has a dot, and so cannot name a part of a module")
        vars(self).pop(name, None)
        other = self._group_of(name)
        if other is not None and other is not vars(self)[group]:
            del other[name]
            self._non_persistent_buffers_set.discard(name)
        vars(self)[group][name] = self._after_registration_hooks(group, name, value)

    def _after_registration_hooks(self, group: str, name: str, value: Any) -> Any:
        for hook in registration_hooks[group] if value is not None else ():
            changed = hook.function(self, name, value)
            value = value if changed is None else changed
        return value

    def register_parameter(self, name: str, param: Tensor | None) -> None:
        self._register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._register("_buffers", name, tensor, Tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Module | _C.Program | None) -> None:
        self._register("_modules", name, as_module(module), Module)

    def register_module(self, name: str, module: Module | _C.Program | None) -> None:
        self.add_module(name, module)

    def get_submodule(self, target: str) -> Any:
        module = self
        for name in filter(None, target.split(".")):
            module = getattr(module, name)
            if not isinstance(module, Module):
                raise AttributeError(f"{name!r} is not a module")
        return module

    def set_submodule(self, target: str, module: Module | _C.Program, strict: bool = False) -> None:
        """Replaces the submodule of that dotted name or, unless `strict`, adds it to its parent."""
        path, _, name = target.rpartition(".")
        if not name or not isinstance(module, (Module, _C.Program)):
            raise ValueError(f"expected a name and a module, not {target!r} and a {type(module).__name__}")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            parent.get_submodule(name)
        setattr(parent, name, module)

    def get_parameter(self, target: str) -> Tensor:
        return self._find("_parameters", target)

    def get_buffer(self, target: str) -> Tensor:
        return self._find("_buffers", target)

    def _find(self, group: str, target: str) -> Tensor:
        for name, tensor in self._named(group, "", True, False):
            if name == target:
                return tensor
        raise AttributeError(f"there is no {target!r} among the {group[1:]}")

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        seen = set() if memo is None else memo
        if self in seen:
            return
        if remove_duplicate:
            seen.add(self)
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(seen, _join(prefix, name), remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Any]]:
        seen: set[Module | None] = {None}
        for name, child in list(self._modules.items()):
            if child not in seen:
                seen.add(child)
                yield name, child

    def _named(self, group: str, prefix: str, recurse: bool, distinct: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields the names and tensors of the parameters or the buffers, as `group` says."""
        seen = set()
        modules = (
            self.named_modules(prefix=prefix, remove_duplicate=distinct) if recurse else [(prefix, self)]
        )
        for path, module in modules:
            for name, tensor in vars(module)[group].items():
                if tensor is not None and not (distinct and tensor in seen):
                    seen.add(tensor)
                    yield _join(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named("_buffers", prefix, recurse, remove_duplicate)

    def modules(self) -> Iterator[Any]:
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator[Any]:
        return (child for _, child in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_buffers(recurse=recurse))

    def _own_state(self) -> dict[str, Tensor]:
        """Returns the tensors that this module, without its children, puts in a state dict."""
        tensors = self._parameters | self._buffers
        left_out = self._non_persistent_buffers_set
        return {name: t for name, t in tensors.items() if t is not None and name not in left_out}

    def get_extra_state(self) -> Any:
        """A subclass that overrides this and `set_extra_state` keeps the result in its state dict."""
        raise NotImplementedError(f"{type(self).__name__} has no get_extra_state")

    def set_extra_state(self, state: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no set_extra_state")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        _state_dict.save_own(self, destination, prefix, keep_vars)

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        return _state_dict.save(self, destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads this module's own state, and not its children's."""
        _state_dict.load_own(
            self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _assign(self, name: str, value: Any) -> None:
        """Replaces a parameter or a buffer with a loaded tensor. A parameter keeps its `requires_grad`."""
        tensor: Any = as_tensor(value)
        old = self._parameters.get(name)
        if old is not None and isinstance(tensor, Parameter):
            tensor.requires_grad_(old.requires_grad)
        elif old is not None:
            tensor = Parameter(tensor, old.requires_grad)
        setattr(self, name, tensor)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Copies the values in, or on any mismatch changes nothing.

        An override or a hook must see the values as they arrive. With one, or with `assign`, what was loaded
        before the mismatch stays, as in PyTorch.
        """
        return _state_dict.load(self, state_dict, strict, assign)

    def apply(self, fn: Callable[[Any], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        if mode not in (False, True):
            raise ValueError(f"the mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            is_differentiable = parameter.is_floating_point() or parameter.is_complex()
            parameter.requires_grad_(requires_grad and is_differentiable)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        _support.zero_grad(self.parameters(), set_to_none)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Applies a move or a conversion to every tensor.

        A parameter is changed in place, so that it stays the object that its optimizer holds.
        """
        if recurse:
            for child in self.children():
                child._apply(fn)
        convert_own_tensors(self, fn)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves all parameters and buffers, and converts those that are floating-point or complex."""
        device, dtype, memory_format = parse_to(*args, **kwargs)
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"a module cannot be converted to {dtype}")

        def convert(t: Tensor) -> Tensor:
            is_inexact = t.is_floating_point() or t.is_complex()
            layout = memory_format if t.ndim in (4, 5) else None
            return t.to(device=device, dtype=dtype if is_inexact else None, memory_format=layout)

        return self._apply(convert)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Gives the parameters and buffers new memory on a device, without copying their values."""

        def empty(t: Tensor) -> Tensor:
            strides = aten.empty_like(t, device="meta").stride()
            return aten.empty_strided(t.shape, strides, dtype=t.dtype, device=device or t.device)

        return self._apply(empty, recurse)

    def cpu(self) -> Self:
        return self._apply(lambda t: t.cpu())

    def cuda(self, device: str | int | None = None) -> Self:
        return self._apply(lambda t: t.to(cuda_device(device)))

    def share_memory(self) -> Self:
        """Moves the parameters, their gradients and the buffers to memory that other processes can map."""
        from .._sharing import share

        gradients = (parameter.grad for parameter in self.parameters() if parameter.grad is not None)
        share([*self.parameters(), *gradients, *self.buffers()])
        return self

    def compile(self, **options: Any) -> None:
        """Compiles this module's `forward` in place, with the options of `taper.compile`."""
        from .._compile import compile_in_place

        compile_in_place(self, options)

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        extra = self.extra_repr()
        if not self._modules:
            return f"{self._get_name()}({extra})"
        lines = [extra] if extra else []
        lines += [f"({name}): {child}" for name, child in self._modules.items()]
        indented = "\n".join(lines).replace("\n", "\n  ")
        return f"{self._get_name()}(\n  {indented}\n)"

    def _cast(self, dtype: _C.dtype) -> Self:
        return self._apply(lambda t: t.to(dtype) if t.is_floating_point() else t)

    def type(self, dst_type: Any) -> Self:
        """Converts all parameters and buffers, whatever their dtypes."""
        return self._apply(lambda t: t.type(dst_type))

    def half(self) -> Self:
        return self._cast(_C.dtype.float16)

    def bfloat16(self) -> Self:
        return self._cast(_C.dtype.bfloat16)

    def float(self) -> Self:
        return self._cast(_C.dtype.float32)

    def double(self) -> Self:
        return self._cast(_C.dtype.float64)


def _without_module(hook: Callable[..., Any], module: Module, *args: Any) -> None:
    hook(*args)


def as_module(module: Any) -> Any:
    """Wraps a program as a module, and returns anything else unchanged."""
    if not isinstance(module, _C.Program):
        return module
    return _program.root_of(module)
