"""`Proxy`, which stands for a value and adds a node to a graph for whatever is done with it."""

from __future__ import annotations

import dataclasses
import dis
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .. import ops
from ._names import INFIX, PREFIX, REFLECTED, operator_function
from .graph import Graph
from .node import Node, Target, _leaves, map_aggregate

__all__ = ["GraphAppendingTracer", "Proxy", "TraceError", "TracerBase"]


class TraceError(ValueError):
    """The code needs a value that is not known while it is traced."""


class TracerBase:
    """Makes the nodes and proxies of `graph`. A subclass may override any method."""

    graph: Graph

    def create_node(
        self,
        kind: str,
        target: Target,
        args: Any,
        kwargs: Any,
        name: str | None = None,
        type_expr: Any = None,
    ) -> Node:
        return self.graph.create_node(kind, target, args, kwargs, name, type_expr)

    def proxy(self, node: Node) -> Proxy:
        return Proxy(node, self)

    def create_proxy(
        self,
        kind: str,
        target: Target,
        args: Any,
        kwargs: Any,
        name: str | None = None,
        type_expr: Any = None,
    ) -> Proxy:
        return self.proxy(
            self.create_node(kind, target, self.create_arg(args), self.create_arg(kwargs), name, type_expr)
        )

    def create_arg(self, a: Any) -> Any:
        """Replaces the proxies in nested arguments with their nodes."""
        if isinstance(a, tuple) and hasattr(a, "_fields"):
            return self.create_node("call_function", type(a), self.create_arg(tuple(a)), {})
        if dataclasses.is_dataclass(type(a)):
            return self.create_node("call_function", type(a), (), self.create_arg(vars(a)))
        if isinstance(a, (tuple, list)):
            return (tuple if isinstance(a, tuple) else list)(map(self.create_arg, a))
        if isinstance(a, dict):
            return {key: self.create_arg(item) for key, item in a.items()}
        return map_aggregate(a, self._argument_of)

    def _argument_of(self, leaf: Any) -> Any:
        if isinstance(leaf, Proxy):
            return leaf.node
        if any(isinstance(member, Proxy) for member in getattr(leaf, "__dict__", {}).values()):
            raise TraceError(
                f"a {type(leaf).__name__} cannot hold traced values. Use a tuple, a list or a dict"
            )
        return leaf


class GraphAppendingTracer(TracerBase):
    """Adds to an existing graph, at its present point of insertion."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph


class Proxy:
    """Operators take a proxy anywhere. Taper's functions that are written in Python become one node each
    during a trace, and otherwise add the nodes of what they call.
    """

    __array_ufunc__ = None  # NumPy then leaves `array + proxy` to the proxy.

    def __init__(self, node: Node, tracer: TracerBase | None = None) -> None:
        self._node = node
        self.tracer = tracer or GraphAppendingTracer(node.graph)

    @property
    def node(self) -> Node:
        return self._node

    def __repr__(self) -> str:
        return f"Proxy({self.node.name})"

    def _record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Proxy:
        return self.tracer.create_proxy("call_function", function, tuple(args), kwargs)

    @classmethod
    def _dispatch(cls, name: str, /, *args: Any, **kwargs: Any) -> Proxy:
        """An operator calls this if it is given a proxy."""
        namespace, _, name = name.rpartition("::")
        function = getattr(getattr(ops, namespace or "aten"), name)
        return _leaves((args, kwargs), Proxy)[0]._record(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries probe for such names to find their protocols.
            raise AttributeError(name)
        return _Attribute(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Proxy:
        return self.tracer.create_proxy("call_method", "__call__", (self, *args), kwargs)

    def __iter__(self) -> Iterator[Proxy]:
        """Only an assignment such as `a, b = proxy` shows how many items there are."""
        caller = sys._getframe(1)
        for instruction in dis.get_instructions(caller.f_code):
            if instruction.offset == caller.f_lasti and instruction.opname == "UNPACK_SEQUENCE":
                return (self._record(operator.getitem, (self, i), {}) for i in range(instruction.argval))
        self._refuse("the items")

    def __bool__(self) -> bool:
        self._refuse("the truth")

    def __len__(self) -> int:
        self._refuse("the length")

    def _refuse(self, what: str) -> NoReturn:
        raise TraceError(
            f"control flow cannot depend on {what} of {self.node.name}, which is not known during a trace. "
            "Fix an input with `concrete_args`, or keep the function out of the trace with `fx.wrap`"
        )


class _Attribute(Proxy):
    """Adds a node only when it is used, since calling it is one `call_method` node."""

    def __init__(self, owner: Proxy, name: str) -> None:
        self.tracer = owner.tracer
        self._owner = owner
        self._name = name

    @property
    def node(self) -> Node:
        if "_node" not in vars(self):
            self._node = self._record(getattr, (self._owner, self._name), {}).node
        return self._node

    def __call__(self, *args: Any, **kwargs: Any) -> Proxy:
        return self.tracer.create_proxy("call_method", self._name, (self._owner, *args), kwargs)


def _add_operator(name: str) -> None:
    function = operator_function(name)
    setattr(Proxy, f"__{name}__", lambda self, *others: self._record(function, (self, *others), {}))
    if name in REFLECTED:
        setattr(Proxy, f"__r{name}__", lambda self, other: self._record(function, (other, self), {}))


for _name in (*INFIX, *PREFIX, "abs", "getitem", "setitem"):
    _add_operator(_name)
