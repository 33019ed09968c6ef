"""Module and Parameter."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import _C, _support
from .._C import Tensor
from .._tensor import cuda_device

if TYPE_CHECKING:
    from typing_extensions import Self

_GROUPS = ("_parameters", "_buffers", "_modules")
_Keys = collections.namedtuple("_Keys", ["missing_keys", "unexpected_keys"])


class _IsParameter(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance._is_parameter


class Parameter(metaclass=_IsParameter):
    """A tensor that a module takes as one of its parameters when it is assigned."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Tensor:  # type: ignore[misc]
        parameter = (Tensor() if data is None else data).detach().requires_grad_(requires_grad)
        parameter._is_parameter = True
        return parameter


class _Hook:
    def __init__(
        self, hooks: list[_Hook], function: Callable[..., Any], prepend: bool, with_kwargs: bool
    ) -> None:
        self.hooks, self.function, self.with_kwargs = hooks, function, with_kwargs
        hooks.insert(0 if prepend else len(hooks), self)

    def remove(self) -> None:
        if self in self.hooks:
            self.hooks.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """The base of all models. Assign parameters and modules in `__init__`, and define `forward`."""

    training: bool
    _parameters: dict[str, Tensor | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _transient: set[str]
    _pre_hooks: list[_Hook]
    _hooks: list[_Hook]

    def __init__(self) -> None:
        vars(self).update(
            {group: {} for group in _GROUPS}, _transient=set(), _pre_hooks=[], _hooks=[], training=True
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for hook in tuple(self._pre_hooks):
            if hook.with_kwargs:
                args, kwargs = hook.function(self, args, kwargs) or (args, kwargs)
            elif (changed := hook.function(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        result = self.forward(*args, **kwargs)
        for hook in tuple(self._hooks):
            changed = hook.function(self, args, *([kwargs] if hook.with_kwargs else []), result)
            result = result if changed is None else changed
        return result

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> _Hook:
        return _Hook(self._pre_hooks, hook, prepend, with_kwargs)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> _Hook:
        return _Hook(self._hooks, hook, prepend, with_kwargs)

    def _group_of(self, name: str) -> Any:
        own = vars(self)
        for group in _GROUPS:
            if name in own.get(group, ()):
                return own[group]
        return None

    def __getattr__(self, name: str) -> Any:
        group = self._group_of(name)
        if group is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return group[name]

    def __setattr__(self, name: str, value: Any) -> None:
        group = self._group_of(name)
        if isinstance(value, Tensor) and value._is_parameter:
            self.register_parameter(name, value)
        elif isinstance(value, (Module, _C.Program)):
            self.add_module(name, value)
        elif group is None:
            object.__setattr__(self, name, value)
        elif value is None or (group is self._buffers and isinstance(value, Tensor)):
            group[name] = value
        else:
            kind = (
                "a Parameter"
                if group is self._parameters
                else "a tensor"
                if group is self._buffers
                else "a module"
            )
            raise TypeError(f"{name!r} must be {kind} or None, not a {type(value).__name__}")

    def __delattr__(self, name: str) -> None:
        if (group := self._group_of(name)) is None:
            return object.__delattr__(self, name)
        del group[name]
        self._transient.discard(name)

    def _register(self, group: str, name: str, value: Any, kind: type) -> None:
        if group not in vars(self):
            raise AttributeError(f"call super().__init__() before assigning {name!r}")
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name!r} must be a {kind.__name__} or None, not a {type(value).__name__}")
        if not name or "." in name:
            raise KeyError(f"{name!r} is empty or has a dot, and so cannot name a part of a module")
        vars(self).pop(name, None)
        if (other := self._group_of(name)) is not None and other is not vars(self)[group]:
            del other[name]
        vars(self)[group][name] = value

    def register_parameter(self, name: str, param: Tensor | None) -> None:
        self._register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._register("_buffers", name, tensor, Tensor)
        (self._transient.discard if persistent else self._transient.add)(name)

    def add_module(self, name: str, module: Module | _C.Program | None) -> None:
        self._register("_modules", name, as_module(module), Module)

    register_module = add_module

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
        seen = set()
        for path, module in self.named_modules(None, prefix, distinct) if recurse else [(prefix, self)]:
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
        tensors = self._parameters | self._buffers
        return {name: t for name, t in tensors.items() if t is not None and name not in self._transient}

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        return collections.OrderedDict(
            (prefix + _join(path, name), tensor if keep_vars else tensor.detach())
            for path, module in self.named_modules(remove_duplicate=False)
            for name, tensor in module._own_state().items()
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> _Keys:
        """Copies the values in, or on any mismatch changes nothing."""
        # Older checkpoints have no such count.
        own = {
            name: t
            for name, t in self.state_dict().items()
            if name in state_dict or not name.endswith("num_batches_tracked")
        }
        _C._copy_state_dict(own, state_dict, strict)
        return _Keys(
            [name for name in own if name not in state_dict], [name for name in state_dict if name not in own]
        )

    def apply(self, fn: Callable[[Any], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        for child in self.children():
            child.train(mode)
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad and parameter.is_floating_point() | parameter.is_complex())
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        _support.zero_grad(self.parameters(), set_to_none)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves all parameters and buffers in place, and converts the floating-point ones."""
        device = args[0].device if args and isinstance(args[0], Tensor) else kwargs.get("device")
        device = args[0] if args and isinstance(args[0], str) else device
        for module in self.modules():
            if isinstance(module, Exported) and device not in (None, "meta"):
                module._program.to(device)
        for tensor in (*self.parameters(), *self.buffers()):
            if not tensor.is_floating_point() and device not in (None, "meta"):
                tensor.data = tensor.detach().to(device)
            if tensor.is_floating_point():
                converted = (
                    tensor.detach().to(*args, **kwargs)
                    if tensor.ndim == 4
                    else tensor.detach().to(
                        *args, **{k: v for k, v in kwargs.items() if k != "memory_format"}
                    )
                )
                if not (converted.is_floating_point() or converted.is_complex()):
                    raise TypeError(f"a module cannot be converted to {converted.dtype}")
                tensor.data = converted
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: str | int | None = None) -> Self:
        return self.to(cuda_device(device))

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = [self.extra_repr()] * bool(self.extra_repr()) + [
            f"({name}): {child}" for name, child in self._modules.items()
        ]
        inside = "".join(lines) if not self._modules else "\n".join(["", *lines]).replace("\n", "\n  ") + "\n"
        return f"{type(self).__name__}({inside})"

    def half(self) -> Self:
        return self.to(_C.dtype.float16)

    def bfloat16(self) -> Self:
        return self.to(_C.dtype.bfloat16)

    def float(self) -> Self:
        return self.to(_C.dtype.float32)

    def double(self) -> Self:
        return self.to(_C.dtype.float64)


class Exported(Module):
    """A program as a part of a larger model. The names of its own tensors have dots."""

    def __init__(self, program: _C.Program) -> None:
        super().__init__()
        self._parameters.update(program.named_parameters())
        self._buffers.update(program.named_buffers())
        vars(self).update(
            _program=program, _originals=self._parameters | self._buffers, training=program.training
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        changed = {
            name: t
            for name, t in (self._parameters | self._buffers).items()
            if t is not self._originals[name]
        }
        return (
            self._program._call_with(changed, True, args, kwargs)
            if changed
            else self._program(*args, **kwargs)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_program"), name)

    def train(self, mode: bool = True) -> Self:
        self._program.train(mode)
        return super().train(mode)

    def _own_state(self) -> dict[str, Tensor]:
        return self._program.state_dict()


def as_module(module: Any) -> Any:
    return Exported(module) if isinstance(module, _C.Program) else module
