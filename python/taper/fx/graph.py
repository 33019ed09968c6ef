"""A list of nodes, with the methods that build and edit it."""

from __future__ import annotations

import builtins
import contextlib
import keyword
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import _C
from ._names import qualified_name
from .node import Node, Target, map_aggregate, map_arg

__all__ = ["Graph"]

_KINDS = ("placeholder", "get_attr", "call_function", "call_method", "call_module", "output")
_RESERVED = frozenset([*dir(builtins), *keyword.kwlist, "self"])


class _Nodes:
    """A view of a graph's nodes. Nodes may be added and erased during a loop over it."""

    def __init__(self, root: Node) -> None:
        self._root = root

    def _walk(self, direction: str) -> Iterator[Node]:
        node = self._root
        while (node := getattr(node, direction)) is not self._root:
            if not node._is_erased:
                yield node

    def __iter__(self) -> Iterator[Node]:
        return self._walk("next")

    def __reversed__(self) -> Iterator[Node]:
        return self._walk("prev")

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Reference:
    """Stands for a node in a pickle, which would otherwise recurse through the whole graph."""

    def __init__(self, name: str) -> None:
        self.name = name


class _Record(NamedTuple):
    name: str
    op: str
    target: Any
    arguments: Any
    meta: dict[str, Any]


def _writes_or_draws(node: Node, module: Any) -> bool:
    """Returns whether a node that nothing uses must still run."""
    if node.op in ("placeholder", "output") or node.target is operator.setitem:
        return True
    if node.op == "call_module":
        return module is None or bool(getattr(module.get_submodule(node.target), "inplace", False))
    name = qualified_name(node.target).rpartition(".")[2]
    writes = name.endswith("_") and node.target not in (operator.and_, operator.or_)
    writes = writes or bool(node.kwargs.get("inplace")) or node.kwargs.get("out") is not None
    return node.op != "get_attr" and (writes or name.startswith(("rand", "_record_function")))


class Graph:
    """New nodes go at the end, unless `inserting_before` or `inserting_after` says otherwise."""

    def __init__(self, owning_module: Any = None) -> None:
        self.owning_module = owning_module
        self._root = Node(self, "", "root", "", (), {})
        self._insert: Callable[[Node], None] = self._root.prepend
        self._counts: dict[str, int] = {}  # For each name in use, the last suffix that was added to it.

    @property
    def nodes(self) -> _Nodes:
        return _Nodes(self._root)

    def _unique_name(self, hint: str) -> str:
        base = re.sub(r"\W+", "_", hint).lower()
        name = base = base if base.isidentifier() else f"_{base}"
        while name in self._counts or name in _RESERVED:
            self._counts[base] = self._counts.get(base, 0) + 1
            name = f"{base}_{self._counts[base]}"
        self._counts[name] = 0
        return name

    def create_node(
        self,
        op: str,
        target: Target,
        args: Any = None,
        kwargs: Any = None,
        name: str | None = None,
        type_expr: Any = None,
    ) -> Node:
        if op not in _KINDS or not (callable(target) if op == "call_function" else isinstance(target, str)):
            raise ValueError(f"a node cannot have the op {op!r} and the target {target!r}")
        hint = name or (target if isinstance(target, str) else qualified_name(target).rpartition(".")[2])
        node = Node(self, self._unique_name(hint), op, target, args or (), kwargs or {})
        self._insert(node)
        return node

    def placeholder(self, name: str) -> Node:
        return self.create_node("placeholder", name)

    def get_attr(self, qualified_name: str) -> Node:
        return self.create_node("get_attr", qualified_name)

    def call_function(self, the_function: Callable[..., Any], args: Any = None, kwargs: Any = None) -> Node:
        return self.create_node("call_function", the_function, args, kwargs)

    def call_method(self, method_name: str, args: Any = None, kwargs: Any = None) -> Node:
        return self.create_node("call_method", method_name, args, kwargs)

    def call_module(self, module_name: str, args: Any = None, kwargs: Any = None) -> Node:
        return self.create_node("call_module", module_name, args, kwargs)

    def output(self, result: Any) -> Node:
        return self.create_node("output", "output", (result,))

    def node_copy(self, node: Node, arg_transform: Callable[[Node], Any] = lambda node: node) -> Node:
        args, kwargs = map_arg((node.args, node.kwargs), arg_transform)
        copy = self.create_node(node.op, node.target, args, kwargs, node.name)
        copy.meta = dict(node.meta)
        return copy

    def graph_copy(self, g: Graph, val_map: dict[Node, Any]) -> Any:
        """Copies the nodes of `g` that `val_map` does not map yet, and returns what stands for its result."""
        for node in g.nodes:
            if node.op == "output":
                return map_arg(node.args[0], val_map.__getitem__)
            if node not in val_map:
                val_map[node] = self.node_copy(node, val_map.__getitem__)
        return None

    def _inserting(self, insert: Callable[[Node], None]) -> contextlib.ExitStack:
        undo = contextlib.ExitStack()
        undo.callback(setattr, self, "_insert", self._insert)
        self._insert = insert
        return undo

    def inserting_before(self, n: Node | None = None) -> contextlib.ExitStack:
        return self._inserting(self._root.append if n is None else n.prepend)

    def inserting_after(self, n: Node | None = None) -> contextlib.ExitStack:
        return self._inserting(self._root.prepend if n is None else n.append)

    def erase_node(self, to_erase: Node) -> None:
        if to_erase.users:
            raise _C.Error(f"{to_erase} cannot be erased, because {list(to_erase.users)} still use it")
        if not to_erase._is_erased:
            to_erase._unlink()
            to_erase._is_erased = True
            to_erase._set_arguments((), {})

    def eliminate_dead_code(self) -> bool:
        count = len(self.nodes)
        for node in reversed(self.nodes):
            if not node.users and not _writes_or_draws(node, self.owning_module):
                self.erase_node(node)
        return len(self.nodes) < count

    def lint(self) -> None:
        defined: set[Node] = set()
        for node in self.nodes:
            for source in node.all_input_nodes:
                if source not in defined:
                    raise _C.Error(f"{node} uses {source}, which does not come before it in this graph")
            defined.add(node)

    def _rows(self) -> list[tuple[str, ...]]:
        return [(n.op, n.name, qualified_name(n.target), repr(n.args), repr(n.kwargs)) for n in self.nodes]

    def print_tabular(self) -> None:
        rows = [("opcode", "name", "target", "args", "kwargs"), *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())

    def __str__(self) -> str:
        lines = ("    %{1} = {0}[target={2}](args = {3}, kwargs = {4})".format(*row) for row in self._rows())
        return "\n".join(["graph():", *lines])

    def __reduce__(self) -> tuple[Any, ...]:
        def record(node: Node) -> _Record:
            arguments = map_arg((node.args, node.kwargs), lambda source: _Reference(source.name))
            return _Record(node.name, node.op, node.target, arguments, node.meta)

        return Graph, (), [record(node) for node in self.nodes]

    def __setstate__(self, records: list[_Record]) -> None:
        nodes: dict[str, Node] = {}
        for record in records:
            args, kwargs = map_aggregate(
                record.arguments, lambda leaf: nodes[leaf.name] if isinstance(leaf, _Reference) else leaf
            )
            nodes[record.name] = self.create_node(record.op, record.target, args, kwargs, record.name)
            nodes[record.name].meta = record.meta
