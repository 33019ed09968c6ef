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
    """The `ctx` that carries information from `setup_context` to `backward`."""

    saved_tensors: tuple[_C.Tensor, ...] = ()

    def __init__(self, inputs: _Sequence[_Any]) -> None:
        tensors_by_input = [_support.tensors_in(item) for item in inputs]
        # The saved inputs have no history here, so every gradient that may be needed is asked for.
        self.needs_input_grad = tuple(
            any(t.dtype.is_floating_point or t.dtype.is_complex for t in tensors)
            for tensors in tensors_by_input
        )

    def save_for_backward(self, *tensors: _C.Tensor) -> None:
        self.saved_tensors = tensors


def _as_results(results: _Any) -> _Sequence[_Any]:
    """Converts what a kernel returned, which is None, one result or several, to a sequence."""
    if results is None:
        return []
    return results if isinstance(results, (list, tuple)) else [results]


@_dataclasses.dataclass
class _Definition:
    """Everything that has been registered for one operator."""

    name: str
    schema: str
    kernel: _Function | None = None
    fake: _Function | None = None
    backward: _Function | None = None
    setup_context: _Function | None = None

    def split(self, arguments: _Sequence[_Any]) -> tuple[tuple[_Any, ...], dict[str, _Any]]:
        """Splits a full list of arguments into the positional and the keyword-only arguments."""
        pairs = list(zip(_C._parameters(self.name), arguments))
        by_name = {name: value for (name, keyword_only), value in pairs if keyword_only}
        return tuple(arguments[: len(arguments) - len(by_name)]), by_name

    def wrap(self, function: _Function | None) -> _Function | None:
        """Adapts a kernel or a shape function to C++, which passes a tuple and expects a list."""
        if function is None:
            return None

        def call(arguments: _Sequence[_Any]) -> list[_Any]:
            args, kwargs = self.split(arguments)
            results = _as_results(function(*args, **kwargs))
            return [t if isinstance(t, _C.Tensor) else _C.from_dlpack(t) for t in results]

        return call

    def gradient(self, arguments: _Sequence[_Any], results: _Any, grads: _Any) -> list[_C.Tensor | None]:
        """Runs `setup_context` and `backward`, and returns one gradient for each tensor among the
        arguments.
        """
        assert self.backward
        args, kwargs = self.split(arguments)
        is_list = "[]" in self.schema.rpartition("->")[2]
        context = _Context(args)
        if self.setup_context:
            if is_list:
                output = results
            elif len(results) > 1:
                output = tuple(results)
            else:
                output = results[0]
            extra = {"keyword_only_inputs": kwargs} if kwargs else {}
            self.setup_context(ctx=context, inputs=args, output=output, **extra)
        input_grads = self.backward(context, grads) if is_list else self.backward(context, *grads)
        if not isinstance(input_grads, tuple):
            input_grads = (input_grads,)
        if len(input_grads) != len(args):
            raise _C.Error(
                f"the backward of {self.name} returned {len(input_grads)} gradients for {len(args)} inputs"
            )
        flat: list[_C.Tensor | None] = []
        keyword_grads = [None] * len(kwargs)
        for value, grad in zip(arguments, [*input_grads, *keyword_grads]):
            if grad is None:
                values = value if isinstance(value, list) else [value]
                pairs = [(item, None) for item in values]
            elif isinstance(value, list):
                pairs = list(zip(value, grad, strict=True))
            else:
                pairs = [(value, grad)]
            flat += [item_grad for item, item_grad in pairs if isinstance(item, _C.Tensor)]
        return flat

    def install(self) -> None:
        """Defines the operator in C++, replacing any earlier definition."""
        gradient = self.gradient if self.backward else None
        _C._define(self.name + self.schema, self.wrap(self.kernel), self.wrap(self.fake), gradient)
        _definitions[self.name] = self


_definitions: dict[str, _Definition] = {}


def _register(op: str | CustomOp, field: str, function: _Function | None, **others: _Any) -> _Any:
    """Sets one field of an operator's definition. Without `function`, returns a decorator that does so."""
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


def _type_name(hint: _Any, alias: str = "") -> str:
    """Returns the schema's type for a Python annotation. `alias`, such as "(a0!)", marks a written tensor."""
    origin = _typing.get_origin(hint)
    inner = [item for item in _typing.get_args(hint) if item is not type(None)]
    if len(inner) == 1 and origin in (list, _Sequence):
        return _type_name(inner[0], alias) + "[]"
    if len(inner) == 1 and origin in (_typing.Union, _types.UnionType):
        return _type_name(inner[0], alias) + "?"
    if hint not in _TYPES:
        raise TypeError(f"no schema has a type for {hint!r}. Annotate the function, or give a schema")
    return _TYPES[hint] + alias


def _default_text(parameter: _inspect.Parameter) -> str:
    """Returns a parameter's default as a schema writes it, such as "=[1, 2]"."""
    if parameter.default is parameter.empty:
        return ""
    if isinstance(parameter.default, tuple):
        return f"={list(parameter.default)!r}"
    return f"={parameter.default!r}"


def _result_hints(hint: _Any) -> _Sequence[_Any]:
    """Returns the annotation of each result, from a function's return annotation."""
    if hint is type(None):
        return ()
    return _typing.get_args(hint) if _typing.get_origin(hint) is tuple else [hint]


def _infer_schema(function: _Function, written: set[str]) -> str:
    """Builds a schema from a function's annotations. `written` names the arguments that it mutates."""
    hints = _typing.get_type_hints(function)
    parameters = _inspect.signature(function).parameters
    unknown = sorted(written - set(parameters))
    if unknown:
        raise ValueError(f"mutates_args has names that are not parameters: {unknown}")
    items = []
    for i, (name, parameter) in enumerate(parameters.items()):
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in items:
            items.append("*")
        alias = f"(a{i}!)" if name in written else ""
        items.append(f"{_type_name(hints.get(name), alias)} {name}{_default_text(parameter)}")
    results = [_type_name(hint) for hint in _result_hints(hints.get("return", object))]
    return f"({', '.join(items)}) -> ({', '.join(results)})"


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
