"""Gives `Program` the methods of a module.

They are those of the root of the program's tree, which is made on first use. Until then a program is only its
graph, and a call of it runs no Python code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from . import _C

# The program keeps its root under this key. The root holds another handle to the program, so no cycle forms.
_ROOT = "_kept_root"
_METHODS_OF_ROOT = (
    *("get_submodule", "set_submodule", "get_parameter", "get_buffer", "add_module"),
    *("named_modules", "modules", "named_children", "children", "forward"),
    *("register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"),
    *("register_parameter", "register_buffer"),
    *("__getitem__", "__setitem__", "__delitem__", "__len__", "__iter__", "__repr__"),
)
# The program's own versions of these take no options, and know nothing of a module's overrides.
_METHODS_WITH_OPTIONS = ("parameters", "named_parameters", "buffers", "named_buffers", "state_dict")


def root_of(program: _C.Program) -> Any:
    """Returns the module that is the root of the program's tree."""
    root = _C._root_module_of(program)
    if root is None:
        from .nn._parts import make_root

        root = make_root(_C._other_handle(program))
        attributes = users_attributes(program)
        for name, value in attributes.items():
            del vars(program)[name]
            setattr(root, name, value)
        vars(program)[_ROOT] = root
    return root


def program_of(root: Any) -> _C.Program:
    """Returns a program that keeps `root` alive."""
    program = _C._other_handle(root._program)
    vars(program)[_ROOT] = root
    return program


def call(root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return root(*args, **kwargs)


def users_attributes(program: _C.Program) -> dict[str, Any]:
    root = _C._root_module_of(program)
    if root is not None:
        return root._users_attributes()
    return {name: value for name, value in vars(program).items() if not name.startswith("_kept_")}


def _method_of_root(name: str) -> Callable[..., Any]:
    def method(self: _C.Program, *args: Any, **kwargs: Any) -> Any:
        root = root_of(self)
        if not hasattr(type(root), name):
            raise TypeError(f"the program was exported from a {type(root).__name__}, which is no container")
        return getattr(root, name)(*args, **kwargs)

    method.__name__ = name
    return method


def _method_with_options(name: str) -> Callable[..., Any]:
    plain = getattr(_C.Program, name)

    def method(self: _C.Program, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or (name == "state_dict" and _C._is_changed(self)):
            return getattr(root_of(self), name)(*args, **kwargs)
        return plain(self)

    method.__name__ = name
    return method


def _load_state_dict(self: _C.Program, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
    if assign or _C._is_changed(self):
        return root_of(self).load_state_dict(state_dict, strict, assign)
    return self._load_state_dict(state_dict, strict)


def _apply(self: _C.Program, fn: Callable[[Any], object]) -> _C.Program:
    root_of(self).apply(fn)
    return self


def _conversion(name: str) -> Callable[..., _C.Program]:
    def method(self: _C.Program, *args: Any, **kwargs: Any) -> _C.Program:
        getattr(root_of(self), name)(*args, **kwargs)
        return self

    method.__name__ = name
    return method


def _to(self: _C.Program, device: Any = None, *args: Any, **kwargs: Any) -> _C.Program:
    """As for a module, the first argument may also be a dtype or a tensor."""
    if isinstance(device, str) and not args and not kwargs and _C._root_module_of(self) is None:
        self._to_device(device)
    else:
        root_of(self).to(*(args if device is None else (device, *args)), **kwargs)
    return self


def _call_with(self: _C.Program, tensors: Any, tie_weights: bool, args: Any, kwargs: Any, /) -> Any:
    if not _C._is_changed(self):
        return self._call_with_substitutes(tensors, tie_weights, args, kwargs)
    from .func import functional_call

    return functional_call(root_of(self), tensors, args, kwargs, tie_weights=tie_weights)


def _get_attribute(self: _C.Program, name: str) -> Any:
    if name.startswith("__") or (_C._root_module_of(self) is None and not _C._has_part(self, name)):
        raise AttributeError(f"the program has no attribute, module or weight {name!r}")
    return getattr(root_of(self), name)


def _set_attribute(self: _C.Program, name: str, value: Any) -> None:
    if isinstance(getattr(_C.Program, name, None), property):
        raise AttributeError(f"the program's {name!r} cannot be set")
    is_plain_value = not isinstance(value, (_C.Tensor, _C.Program)) and not hasattr(value, "_modules")
    if (
        is_plain_value
        and name != "forward"
        and _C._root_module_of(self) is None
        and not _C._has_part(self, name)
    ):
        vars(self)[name] = value
    else:
        setattr(root_of(self), name, value)


def _delete_attribute(self: _C.Program, name: str) -> None:
    if name in vars(self):
        del vars(self)[name]
    else:
        delattr(root_of(self), name)


def _names(self: _C.Program) -> Iterator[str]:
    root = root_of(self)
    yield from {*dir(_C.Program), *root._parameters, *root._buffers, *root._modules, *users_attributes(self)}


def add_methods() -> None:
    methods: dict[str, Any] = {name: _method_of_root(name) for name in _METHODS_OF_ROOT}
    methods |= {name: _method_with_options(name) for name in _METHODS_WITH_OPTIONS}
    methods |= {
        name: _conversion(name) for name in ("cpu", "cuda", "half", "bfloat16", "float", "double")
    } | {"to": _to}
    methods |= {"load_state_dict": _load_state_dict, "apply": _apply, "_call_with": _call_with}
    methods |= {
        "__getattr__": _get_attribute,
        "__setattr__": _set_attribute,
        "__delattr__": _delete_attribute,
    }
    methods |= {"__dir__": _names, "__bool__": lambda self: True}
    for name, method in methods.items():
        setattr(_C.Program, name, method)
