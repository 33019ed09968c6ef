"""Makes a module compute one of its tensors, whenever it is read, from tensors that are trained in
its place.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..._C import Tensor
from ...autograd import no_grad
from .._checks import ArgumentError
from .._containers import ModuleDict, ModuleList
from .._module import Module
from ..parameter import Parameter
from ._recomputed import set_values

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "transfer_parametrizations_and_params",
    "type_before_parametrizations",
]


class _Cache(threading.local):
    values: dict[ParametrizationList, Tensor] | None = None  # None outside `cached()`.


_cache = _Cache()


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Computes each parametrized tensor only once inside a `with` block."""
    outer = _cache.values
    _cache.values = {} if outer is None else outer
    try:
        yield
    finally:
        _cache.values = outer


def _check_like(result: Any, like: Tensor, what: str) -> None:
    if not isinstance(result, Tensor):
        raise ArgumentError(f"{what} must return a tensor, not a {type(result).__name__}")
    if (result.shape, result.dtype) != (like.shape, like.dtype):
        raise ArgumentError(
            f"{what} turns {like.dtype} of shape {list(like.shape)} into {result.dtype} of shape "
            f"{list(result.shape)}. Pass unsafe=True to allow that"
        )


def _first_inverse(parametrization: Module, value: Any) -> Any:
    """Returns the right inverse for a first value. A parametrization without one starts from the value
    itself.
    """
    with contextlib.suppress(NotImplementedError), no_grad():
        if hasattr(parametrization, "right_inverse"):
            return parametrization.right_inverse(value)
    return value


def _add_tensor(module: Module, name: str, tensor: Tensor) -> None:
    register = module.register_parameter if isinstance(tensor, Parameter) else module.register_buffer
    register(name, tensor)


class ParametrizationList(ModuleList):
    """The parametrizations of one tensor, and their input: `original`, or `original0`, `original1`
    and so on.
    """

    def __init__(self, modules: Iterable[Module], original: Tensor, unsafe: bool = False) -> None:
        super().__init__(modules)
        if len(self) == 0:
            raise ArgumentError("a ParametrizationList needs at least one module")
        self.unsafe = unsafe
        before = original.detach().clone()
        inputs: Any = original
        for module in reversed(self):
            inputs = _first_inverse(module, inputs)
        self.is_tensor = isinstance(inputs, Tensor)
        parts = self._as_parts(inputs)
        self.ntensors = len(parts)
        if self.is_tensor:
            # The parameter stays the object that an optimizer may already hold.
            _add_tensor(self, "original", original)
            self._store(parts)
        else:
            for name, part in zip(self._names(), parts):
                own = Parameter(part) if isinstance(original, Parameter) else part.detach()
                _add_tensor(self, name, own.requires_grad_(original.requires_grad))
        try:
            if not unsafe:
                _check_like(self(), before, "the parametrization")
        except Exception:
            set_values(original, before)
            raise

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    def _originals(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names()]

    def _as_parts(self, inputs: Any) -> Sequence[Tensor]:
        parts = [inputs] if self.is_tensor else inputs
        if not isinstance(parts, Sequence) or not all(isinstance(part, Tensor) for part in parts):
            wanted = "a tensor" if self.is_tensor else "a sequence of tensors"
            raise ArgumentError(f"right_inverse must return {wanted}, not this {type(inputs).__name__}")
        return parts

    def _store(self, parts: Sequence[Tensor]) -> None:
        found, wanted = ([t.dtype for t in tensors] for tensors in (parts, self._originals()))
        if found != wanted:
            raise ArgumentError(f"right_inverse must return tensors of {wanted}, not of {found}")
        for original, part in zip(self._originals(), parts):
            set_values(original, part)

    def right_inverse(self, value: Tensor) -> None:
        """Sets the originals so that the parametrizations give `value`."""
        for module in reversed(self):
            if not hasattr(module, "right_inverse"):
                raise RuntimeError(
                    f"a tensor cannot be assigned through {type(module).__name__}, which has no right_inverse"
                )
            with no_grad():
                value = module.right_inverse(value)
        self._store(self._as_parts(value))

    def forward(self) -> Tensor:
        first, *rest = self
        value = first(*self._originals())
        for module in rest:
            value = module(value)
        return value


class _Parametrized(Module):
    """What a parametrized module's class adds to the class that the module had."""

    def __getattr__(self, name: str) -> Any:
        if not is_parametrized(self, name):
            return super().__getattr__(name)
        compute = self._modules["parametrizations"][name]
        if _cache.values is None:
            return compute()
        if compute not in _cache.values:
            _cache.values[compute] = compute()
        return _cache.values[compute]

    def __setattr__(self, name: str, value: Any) -> None:
        if is_parametrized(self, name):
            self.parametrizations[name].right_inverse(value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle cannot name the class, which is made at run time."""
        state = self.__getstate__() if hasattr(type(self), "__getstate__") else vars(self)
        return _rebuild_parametrized, (type_before_parametrizations(self),), state


# By the id of the base, which each class keeps alive. The class of a program's part equals its layer's class.
_classes: dict[int, type] = {}


def _parametrized_class(base: type) -> Any:
    if id(base) not in _classes:
        _classes[id(base)] = type(f"Parametrized{base.__name__}", (_Parametrized, base), {})
    return _classes[id(base)]


def _rebuild_parametrized(base: type) -> Module:
    return object.__new__(_parametrized_class(base))


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    lists = vars(module).get("_modules", {}).get("parametrizations")
    return isinstance(lists, ModuleDict) and (len(lists) > 0 if tensor_name is None else tensor_name in lists)


def type_before_parametrizations(module: Module) -> type:
    return type(module).__bases__[1] if isinstance(module, _Parametrized) else type(module)


def _install(module: Module, name: str, parametrizations: ParametrizationList) -> None:
    if name in module._parameters or name in module._buffers:
        delattr(module, name)
    if not isinstance(module, _Parametrized):
        module.parametrizations = ModuleDict()
        module.__class__ = _parametrized_class(type(module))
    module.parametrizations[name] = parametrizations


def register_parametrization(
    module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Any:
    """Makes `module.<tensor_name>` the result of `parametrization` on what it was. Returns the module."""
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            value = getattr(module, tensor_name)
            _check_like(parametrization(value), value, "the parametrization")
            _check_like(_first_inverse(parametrization, value), value, "right_inverse")
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
        return module
    original = (module._parameters | module._buffers).get(tensor_name)
    if original is None:
        raise ArgumentError(f"{type(module).__name__} has no parameter or buffer {tensor_name!r}")
    _install(module, tensor_name, ParametrizationList([parametrization], original, unsafe))
    return module


def remove_parametrizations(module: Module, tensor_name: str, leave_parametrized: bool = True) -> Any:
    """Makes the tensor a plain one again, with its present value or else with its original's."""
    if not is_parametrized(module, tensor_name):
        raise ArgumentError(f"{tensor_name!r} of {type(module).__name__} is not parametrized")
    parametrizations = module.parametrizations[tensor_name]
    if parametrizations.is_tensor:
        tensor = parametrizations.original
        if leave_parametrized:
            set_values(tensor, getattr(module, tensor_name))
    elif leave_parametrized:
        tensor, like = getattr(module, tensor_name).detach(), parametrizations.original0
        if isinstance(like, Parameter):
            tensor = Parameter(tensor, like.requires_grad)
    else:
        raise ArgumentError(f"{tensor_name!r} has several originals, so leave_parametrized must be True")
    del module.parametrizations[tensor_name]
    if not is_parametrized(module):
        del module.parametrizations
        module.__class__ = type_before_parametrizations(module)
    _add_tensor(module, tensor_name, tensor)
    return module


def transfer_parametrizations_and_params(
    from_module: Module, to_module: Module, tensor_name: str | None = None
) -> Any:
    """Gives `to_module` the parametrizations of `from_module`. The two then share those and their
    originals.
    """
    if not is_parametrized(from_module):
        return to_module
    for name in list(from_module.parametrizations) if tensor_name is None else [tensor_name]:
        source = from_module.parametrizations[name]
        shared = {id(item): item for item in (*source, *source._originals())}
        _install(to_module, name, copy.deepcopy(source, shared))
    return to_module
