"""Custom operators, as in `torch.library`. Once an operator is defined, archives that name it can
be loaded.
"""

from __future__ import annotations

import dataclasses as _dataclasses
import inspect as _inspect
import types as _types
import typing as _typing
from collections.abc import Callable as _Callable
from collections.abc import Iterable as _Iterable
from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from . import _C, _support

_Function = _Callable[..., _Any]
_TYPES = {
    _C.Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    _C.dtype: "ScalarType",
}


class _Context:
    """What `setup_context` leaves for `backward`."""

    saved_tensors: tuple[_C.Tensor, ...] = ()

    def __init__(self, inputs: _Sequence[_Any]) -> None:
        self.needs_input_grad = tuple(any(t.requires_grad for t in _support.tensors_in(x)) for x in inputs)

    def save_for_backward(self, *tensors: _C.Tensor) -> None:
        self.saved_tensors = tensors


@_dataclasses.dataclass
class _Definition:
    name: str
    schema: str
    kernel: _Function | None = None
    fake: _Function | None = None
    backward: _Function | None = None
    setup_context: _Function | None = None

    def split(self, arguments: _Sequence[_Any]) -> tuple[tuple[_Any, ...], dict[str, _Any]]:
        """Those that are given by place, and those that are given by name."""
        pairs = list(zip(_C._parameters(self.name), arguments))
        by_name = {name: value for (name, keyword_only), value in pairs if keyword_only}
        return tuple(arguments[: len(arguments) - len(by_name)]), by_name

    def unpacking(self, function: _Function | None) -> _Function | None:
        if function is None:
            return None

        def call(arguments: _Sequence[_Any]) -> list[_Any]:
            args, kwargs = self.split(arguments)
            results = function(*args, **kwargs)
            results = [] if results is None else results if isinstance(results, (list, tuple)) else [results]
            return [t if isinstance(t, _C.Tensor) else _C.from_dlpack(t) for t in results]

        return call

    def gradient(self, arguments: _Sequence[_Any], results: _Any, grads: _Any) -> list[_C.Tensor | None]:
        assert self.backward
        args, kwargs = self.split(arguments)
        is_list = "[]" in self.schema.rpartition("->")[2]
        context = _Context(args)
        if self.setup_context:
            output = results if is_list else tuple(results) if len(results) > 1 else results[0]
            extra = {"keyword_only_inputs": kwargs} if kwargs else {}
            self.setup_context(ctx=context, inputs=args, output=output, **extra)
        found = self.backward(context, *([grads] if is_list else grads))
        found = found if isinstance(found, tuple) else (found,)
        if len(found) != len(args):
            raise _C.Error(
                f"the backward of {self.name} returned {len(found)} gradients for {len(args)} inputs"
            )
        flat = []
        for value, grad in zip(arguments, [*found, *[None] * len(kwargs)]):
            values = value if isinstance(value, list) else [value]
            each = [None] * len(values) if grad is None else grad if values is value else [grad]
            flat += [g for v, g in zip(values, each, strict=True) if isinstance(v, _C.Tensor)]
        return flat

    def install(self) -> None:
        gradient = self.gradient if self.backward else None
        _C._define(self.name + self.schema, self.unpacking(self.kernel), self.unpacking(self.fake), gradient)
        _definitions[self.name] = self


_definitions: dict[str, _Definition] = {}


def _register(op: str | CustomOp, field: str, function: _Function | None, **others: _Any) -> _Any:
    """Without `function`, a decorator."""
    name = op if isinstance(op, str) else op.name
    if name not in _definitions:
        raise _C.Error(f"{name} was not defined through taper.library")

    def register(given: _Any) -> _Any:
        _dataclasses.replace(_definitions[name], **(others | {field: given})).install()
        return given

    return register if function is None else register(function)


def define(qualname: str, schema: str) -> None:
    """Declares an operator, as in `define("mine::scale", "(Tensor x, float by=2.) -> Tensor")`."""
    _Definition(qualname, schema).install()


def impl(qualname: str, types: str | _Sequence[str], func: _Function | None = None) -> _Any:
    """Sets an operator's kernel, which may return NumPy arrays. The kernel runs on the CPU, whatever `types`
    is.
    """
    if not {"cpu", "default"} & ({types} if isinstance(types, str) else set(types)):
        raise ValueError(f"a kernel must be for 'cpu' or 'default', not {types!r}")
    return _register(qualname, "kernel", func)


def register_fake(op: str | CustomOp, func: _Function | None = None) -> _Any:
    """Sets the shape function, which runs on meta tensors."""
    return _register(op, "fake", func)


def register_autograd(
    op: str | CustomOp, backward: _Function, *, setup_context: _Function | None = None
) -> None:
    """Sets an operator's gradient.

    All inputs and results are kept for the backward pass. `setup_context` receives them just before
    `backward` runs.
    """
    _register(op, "backward", backward, setup_context=setup_context)


class CustomOp:
    """The result of `custom_op`. Calling it calls the operator."""

    def __init__(self, name: str) -> None:
        self.name = name
        function, _, overload = name.partition(".")
        self._operator = getattr(_C._added_functions()[function], overload or "default")

    def __call__(self, *args: _Any, **kwargs: _Any) -> _Any:
        return self._operator(*args, **kwargs)

    def register_fake(self, fn: _Function) -> _Any:
        """Sets the shape function, which runs on meta tensors."""
        return register_fake(self, fn)

    def register_autograd(self, backward: _Function, *, setup_context: _Function | None = None) -> None:
        """Sets the gradient, as `taper.library.register_autograd` does."""
        register_autograd(self, backward, setup_context=setup_context)


def _type_name(hint: _Any, mark: str = "") -> str:
    origin, inner = _typing.get_origin(hint), [x for x in _typing.get_args(hint) if x is not type(None)]
    if origin in (_typing.Union, _types.UnionType, list, _Sequence) and len(inner) == 1:
        return _type_name(inner[0], mark) + ("[]" if origin in (list, _Sequence) else "?")
    if hint not in _TYPES:
        raise TypeError(f"no schema has a type for {hint!r}. Annotate the function, or give a schema")
    return _TYPES[hint] + mark


def _infer_schema(function: _Function, written: set[str]) -> str:
    hints, items = _typing.get_type_hints(function), []
    parameters = _inspect.signature(function).parameters
    if not written <= set(parameters):
        raise ValueError(f"mutates_args names what is no parameter: {sorted(written - set(parameters))}")
    for i, (name, p) in enumerate(parameters.items()):
        if p.kind is p.KEYWORD_ONLY and "*" not in items:
            items.append("*")
        default = (
            ""
            if p.default is p.empty
            else f"={list(p.default) if isinstance(p.default, tuple) else p.default!r}"
        )
        items.append(f"{_type_name(hints.get(name), f'(a{i}!)' if name in written else '')} {name}{default}")
    result = hints.get("return", object)
    results = (
        ()
        if result is type(None)
        else _typing.get_args(result)
        if _typing.get_origin(result) is tuple
        else [result]
    )
    return f"({', '.join(items)}) -> ({', '.join(map(_type_name, results))})"


def custom_op(
    name: str, fn: _Function | None = None, *, mutates_args: _Iterable[str], schema: str | None = None
) -> _Any:
    """Defines an operator from a function, whose annotations give the schema. Without `fn` it is a
    decorator.
    """

    def make(function: _Function) -> CustomOp:
        _Definition(name, schema or _infer_schema(function, set(mutates_args)), function).install()
        return CustomOp(name)

    return make if fn is None else make(fn)
