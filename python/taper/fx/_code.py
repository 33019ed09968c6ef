"""Writes a graph as the source of a Python function."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from ._names import INFIX, PREFIX, operator_function, qualified_name
from .node import Node

_FORMATS = {operator_function(name): f"{{}} {symbol} {{}}" for name, symbol in INFIX.items()}
_FORMATS |= {operator_function(name): f"{symbol}{{}}" for name, symbol in PREFIX.items()}
_FORMATS[operator.getitem] = "{}[{}]"


def _attribute(base: str, path: str) -> str:
    for name in path.split("."):
        base = f"{base}.{name}" if name.isidentifier() else f"getattr({base}, {name!r})"
    return base


def _identifier(name: str) -> str:
    """Keeps any other text from becoming code."""
    if not name.isidentifier():
        raise ValueError(f"{name!r} cannot be the name of a graph's input or of a keyword")
    return name


class Source:
    """`text` defines `forward`, and `objects` holds the functions and constants that it refers to."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.objects: dict[str, Any] = {}
        self._taken = {node.name for node in nodes}
        last_users = {source: node for node in nodes for source in node.all_input_nodes}
        parameters = ["self"]
        lines = []
        for node in nodes:
            if node.op == "placeholder":
                parameters.append(
                    _identifier(node.target) + "".join(f" = {self._value(x)}" for x in node.args)
                )
                if node.name != node.target:
                    lines.append(f"{node.name} = {node.target}")
            elif node.op == "output":
                lines.append(f"return {self._value(node.args[0])}")
            else:  # A value is released after its last use, as it would be in the original code.
                done = "".join(f"{x.name} = " for x in node.all_input_nodes if last_users[x] is node)
                lines.append(f"{node.name} = {self._expression(node)}" + (done and f";  {done}None"))
        self.text = f"def forward({', '.join(parameters)}):\n"
        self.text += "".join(f"    {line}\n" for line in lines or ["pass"])

    def _object(self, thing: Any, hint: str) -> str:
        name = "".join(c if c.isalnum() else "_" for c in hint)
        while name in self._taken or self.objects.setdefault(name, thing) is not thing:
            name += "_"
        return name

    def _value(self, value: Any) -> str:
        kind = type(value)
        if kind is list:
            return f"[{self._arguments(value, {})}]"
        if kind is tuple:
            return f"({self._arguments(value, {})}{',' * (len(value) == 1)})"
        if kind is dict:
            return "{" + ", ".join(f"{self._value(key)}: {self._value(x)}" for key, x in value.items()) + "}"
        if kind is slice:
            return f"slice({self._arguments([value.start, value.stop, value.step], {})})"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return f"{self._object(kind, kind.__name__)}({self._arguments(value, {})})"
        if kind in (Node, bool, int, str, type(None), type(...)) or (kind is float and math.isfinite(value)):
            return repr(value)
        return self._object(value, "constant")

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        return ", ".join(
            [
                *map(self._value, args),
                *(f"{_identifier(key)} = {self._value(x)}" for key, x in kwargs.items()),
            ]
        )

    def _expression(self, node: Node) -> str:
        if node.op == "get_attr":
            return _attribute("self", node.target)
        if node.op == "call_module":
            return f"{_attribute('self', node.target)}({self._arguments(node.args, node.kwargs)})"
        if node.op == "call_method":
            method = _attribute(self._value(node.args[0]), node.target)
            return f"{method}({self._arguments(node.args[1:], node.kwargs)})"
        if node.target is getattr and len(node.args) == 2:
            return _attribute(self._value(node.args[0]), node.args[1])
        if node.target in _FORMATS:
            operands = map(self._value, node.args)
            return _FORMATS[node.target].format(*(f"({x})" if x.startswith("-") else x for x in operands))
        function = self._object(node.target, qualified_name(node.target))
        return f"{function}({self._arguments(node.args, node.kwargs)})"
