"""`Module`, the base class of all models, and `Parameter`."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import _C, _support
from .._C import Tensor
from .._creation import as_tensor
from .._support import _IncompatibleKeys
from .._tensor import cuda_device
from ..autograd import no_grad
from ..ops import aten
from ._hooks import Hook, call_with_hooks

if TYPE_CHECKING:
    from typing_extensions import Self

# The attributes of a module that hold its parameters, buffers and children by name, and its lists of hooks.
_GROUPS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_pre_hooks", "_hooks", "_pre_save_hooks", "_save_hooks", "_pre_load_hooks", "_load_hooks")
_EXTRA_STATE = "_extra_state"


class _IsParameter(type):
    """Makes `isinstance(tensor, Parameter)` read the tensor's flag, because Tensor has no subclasses."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance._is_parameter


class Parameter(metaclass=_IsParameter):
    """A tensor that a module takes as one of its parameters when it is assigned."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Tensor:  # type: ignore[misc]
        parameter = (Tensor() if data is None else data).detach().requires_grad_(requires_grad)
        parameter._is_parameter = True
        return parameter

    def __init_subclass__(cls) -> None:
        raise TypeError(
            "a parameter is a plain Tensor, so a subclass's methods would never be called. Use a Module"
        )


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
        if self._pre_hooks or self._hooks:
            return call_with_hooks(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> Hook:
        return Hook(self._pre_hooks, hook, prepend, with_kwargs)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> Hook:
        return Hook(self._hooks, hook, prepend, with_kwargs, always_call)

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
        if isinstance(value, Tensor) and value._is_parameter:
            self.register_parameter(name, value)
        elif isinstance(value, (Module, _C.Program)):
            self._register("_modules", name, as_module(value), Module)
        elif group is None:
            object.__setattr__(self, name, value)
        elif value is None or (group is self._buffers and isinstance(value, Tensor)):
            group[name] = value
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

    def _register(self, group: str, name: str, value: Any, kind: type) -> None:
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
        vars(self)[group][name] = value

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
        for name, tensor in self._own_state().items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if _overrides(self, "get_extra_state"):
            destination[prefix + _EXTRA_STATE] = self.get_extra_state()

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        if destination is None:
            destination = collections.OrderedDict()
            destination._metadata = {}
        metadata = {"version": self._version}
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]] = metadata
        for hook in tuple(self._pre_save_hooks):
            hook.function(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in tuple(self._save_hooks):
            changed = hook.function(self, destination, prefix, metadata)
            if changed is not None:
                destination = changed
        return destination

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
        for hook in tuple(self._pre_load_hooks):
            hook.function(
                self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        own = self._own_state()
        targets = {}
        for name, tensor in own.items():
            key = prefix + name
            if key not in state_dict:
                if strict and name not in self._optional_state:
                    missing_keys.append(key)
            elif not hasattr(state_dict[key], "shape"):
                error_msgs.append(f"{key!r} must be a tensor, not a {type(state_dict[key]).__name__}")
            elif list(state_dict[key].shape) != list(tensor.shape):
                shape = list(state_dict[key].shape)
                error_msgs.append(f"{key!r} must hold data of shape {list(tensor.shape)}, not {shape}")
            elif local_metadata.get("assign_to_params_buffers"):
                self._assign(name, state_dict[key])
            else:
                targets[key] = tensor
        # load_state_dict() may put off the copies until the whole state dict has been checked.
        if "deferred_targets" in local_metadata:
            local_metadata["deferred_targets"].update(targets)
        else:
            _copy_state(targets, state_dict)
        known = set(own)
        if _overrides(self, "set_extra_state"):
            known.add(_EXTRA_STATE)
            if prefix + _EXTRA_STATE in state_dict:
                self.set_extra_state(state_dict[prefix + _EXTRA_STATE])
            elif strict:
                missing_keys.append(prefix + _EXTRA_STATE)
        if not strict:
            return
        for key in state_dict:
            local_name = key[len(prefix) :]
            child, dot, _ = local_name.partition(".")
            belongs_to_child = bool(dot) and self._modules.get(child) is not None
            if key.startswith(prefix) and local_name not in known and not belongs_to_child:
                unexpected_keys.append(key)

    def _assign(self, name: str, value: Any) -> None:
        """Replaces a parameter or a buffer with a loaded tensor. A parameter keeps its `requires_grad`."""
        tensor: Any = as_tensor(value)
        old = self._parameters.get(name)
        if old is not None and tensor._is_parameter:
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
        if not hasattr(state_dict, "items"):
            raise TypeError(f"expected a dict of tensors, not a {type(state_dict).__name__}")
        keys = _IncompatibleKeys([], [])
        problems: list[str] = []
        targets: dict[str, Tensor] = {}
        options: dict[str, Any] = {"assign_to_params_buffers": True} if assign else {}
        if not any(module._has_own_loading() for module in self.modules()):
            options["deferred_targets"] = targets
        metadata = getattr(state_dict, "_metadata", None) or {}

        def load(module: Module, state: dict[str, Any], prefix: str) -> None:
            module._load_from_state_dict(
                state, prefix, metadata.get(prefix[:-1], {}) | options, True, *keys, problems
            )
            for name, child in module._modules.items():
                if child is not None:
                    inner = f"{prefix}{name}."
                    load(child, {key: value for key, value in state.items() if key.startswith(inner)}, inner)
            for hook in tuple(module._load_hooks):
                hook.function(module, keys)

        load(self, dict(state_dict.items()), "")
        if strict:
            problems += [f"{key!r} is missing" for key in keys.missing_keys]
            problems += [f"{key!r} is not expected" for key in keys.unexpected_keys]
        if problems:
            raise _C.Error(f"cannot load the state dict: {'; '.join(problems)}")
        _copy_state(targets, state_dict)
        return keys

    def _has_own_loading(self) -> bool:
        """Returns whether a hook or an override takes part in loading this module's state."""
        has_hooks = bool(self._pre_load_hooks or self._load_hooks)
        return has_hooks or _overrides(self, "_load_from_state_dict") or _overrides(self, "set_extra_state")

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
        for parameter in self._parameters.values():
            if parameter is not None:
                _convert_in_place(parameter, fn)
        self._buffers.update({name: fn(t) for name, t in self._buffers.items() if t is not None})
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves all parameters and buffers, and converts those that are floating-point or complex."""
        device, dtype, memory_format = _parse_to(*args, **kwargs)
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"a module cannot be converted to {dtype}")

        def convert(t: Tensor) -> Tensor:
            is_inexact = t.is_floating_point() or t.is_complex()
            layout = memory_format if t.ndim in (4, 5) else None
            return t.to(device=device, dtype=dtype if is_inexact else None, memory_format=layout)

        return self._apply(convert)

    def cpu(self) -> Self:
        return self._apply(lambda t: t.cpu())

    def cuda(self, device: str | int | None = None) -> Self:
        return self._apply(lambda t: t.to(cuda_device(device)))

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

    def half(self) -> Self:
        return self._cast(_C.dtype.float16)

    def bfloat16(self) -> Self:
        return self._cast(_C.dtype.bfloat16)

    def float(self) -> Self:
        return self._cast(_C.dtype.float32)

    def double(self) -> Self:
        return self._cast(_C.dtype.float64)


def _overrides(module: Module, method: str) -> bool:
    """Returns whether the module's class, or the module itself, replaces one of Module's methods."""
    return getattr(type(module), method) is not getattr(Module, method) or method in vars(module)


def _without_module(hook: Callable[..., Any], module: Module, *args: Any) -> None:
    hook(*args)


def _copy_state(targets: dict[str, Tensor], state: Mapping[str, Any]) -> None:
    _C._copy_state_dict(targets, {key: state[key] for key in targets})


@no_grad()
def _convert_in_place(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
    grad = tensor.grad
    tensor.data = convert(tensor)
    if grad is not None and not tensor.is_meta:
        tensor.grad = convert(grad)


def _parse_to(
    *args: Any,
    device: Any = None,
    dtype: Any = None,
    tensor: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> tuple[Any, Any, Any]:
    """Returns the device, dtype and memory format that the arguments of `to` ask for."""
    for arg in (*args, tensor):
        if isinstance(arg, Tensor):
            device = arg.device
            dtype = arg.dtype
        elif isinstance(arg, _C.dtype):
            dtype = arg
        elif isinstance(arg, str) or type(arg) is int:
            device = arg
        elif arg not in (None, False, True):
            raise TypeError(f"expected a device, a dtype or a tensor, not a {type(arg).__name__}")
    if device is not None:
        device = cuda_device(device)
    return device, dtype, memory_format


class Exported(Module):
    """Wraps a loaded program, so that it can be a child of a module.

    The wrapper has no children, so the names of its own parameters and buffers contain dots.
    """

    def __init__(self, program: _C.Program) -> None:
        super().__init__()
        self._parameters.update(program.named_parameters())
        self._buffers.update(program.named_buffers())
        vars(self).update(
            _program=program, _originals=self._parameters | self._buffers, training=program.training
        )
        self._optional_state = tuple(name for name in self._buffers if name.endswith("num_batches_tracked"))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # func.functional_call replaces weights for the length of one call.
        weights = self._parameters | self._buffers
        replaced = {name: t for name, t in weights.items() if t is not self._originals[name]}
        if replaced:
            return self._program._call_with(replaced, True, args, kwargs)
        return self._program(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_program"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._originals and value is self._originals[name]:
            return
        if isinstance(value, Tensor) or self._is_part(name):
            self._refuse_change(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_part(name):
            self._refuse_change(name)
        super().__delattr__(name)

    def _is_part(self, name: str) -> bool:
        """Returns whether `name` is a weight of the program, or a submodule that has weights."""
        return any(key.partition(".")[0] == name for key in self._originals)

    def _register(self, group: str, name: str, value: Any, kind: type) -> None:
        self._refuse_change(name)

    def _refuse_change(self, name: str) -> None:
        raise _C.Error(
            f"a program runs the graph that was exported, so its {name!r} cannot be set or deleted. "
            "Copy into its weights, or use func.functional_call"
        )

    def train(self, mode: bool = True) -> Self:
        self._program.train(mode)
        return super().train(mode)

    def _own_state(self) -> dict[str, Tensor]:
        return self._program.state_dict()

    def _assign(self, name: str, value: Any) -> None:
        raise _C.Error("a program's weight cannot be given other memory. Load it without `assign`")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(aten.empty(0, device=self._program.device)).device
        if device != self._program.device:
            self._program.to(device)
        for tensor in self._originals.values():
            _convert_in_place(tensor, fn)
        return self


def as_module(module: Any) -> Any:
    """Wraps a program as a module, and returns anything else unchanged."""
    return Exported(module) if isinstance(module, _C.Program) else module
