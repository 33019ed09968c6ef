"""Replaces each part of a graph that computes one function with another function."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import _C
from ._tracer import symbolic_trace
from .graph_module import GraphModule
from .node import Node

__all__ = ["Match", "replace_pattern"]


class Match(NamedTuple):
    """`anchor` is the pattern's last node. `nodes_map` takes the pattern's nodes to the graph's."""

    anchor: Node
    nodes_map: dict[Node, Any]


def _matches(wanted: Any, found: Any, pairs: dict[Node, Any]) -> bool:
    """Compares a pattern's argument with a graph's, and records in `pairs` what its nodes stand for."""
    if isinstance(wanted, Node):
        if wanted in pairs:
            return bool(pairs[wanted] == found)
        pairs[wanted] = found
        if wanted.op == "placeholder":
            return True
        is_same_call = isinstance(found, Node) and (wanted.op, wanted.target) == (found.op, found.target)
        return is_same_call and _matches((wanted.args, wanted.kwargs), (found.args, found.kwargs), pairs)
    if isinstance(wanted, (list, tuple)) and isinstance(found, (list, tuple)):
        return len(wanted) == len(found) and all(_matches(a, b, pairs) for a, b in zip(wanted, found))
    if isinstance(wanted, dict) and isinstance(found, dict):
        return wanted.keys() == found.keys() and all(
            _matches(wanted[key], found[key], pairs) for key in wanted
        )
    return type(wanted) is type(found) and bool(wanted == found)


def _traced(function: Any) -> tuple[GraphModule, list[Node], Node]:
    """Returns a function's trace, with its inputs and its result."""
    module = symbolic_trace(function)
    nodes = list(module.graph.nodes)
    result = nodes[-1].args[0]
    if not isinstance(result, Node) or any(node.op in ("get_attr", "call_module") for node in nodes):
        raise _C.Error(
            "a pattern and its replacement must have one result, and no modules or constant tensors"
        )
    return module, [node for node in nodes if node.op == "placeholder"], result


def replace_pattern(gm: GraphModule, pattern: Any, replacement: Any) -> list[Match]:
    """Returns the places that were replaced. A place whose inner values are used elsewhere is left alone."""
    _, inputs, anchor = _traced(pattern)
    new, new_inputs, _ = _traced(replacement)
    if len(inputs) != len(new_inputs) or not all(node.users and node is not anchor for node in inputs):
        raise _C.Error("the pattern must compute with all its inputs, and the replacement must take as many")
    graph = gm.graph
    matches = []
    originals = list(graph.nodes)
    available = set(originals)
    for node in originals:
        pairs: dict[Node, Any] = {}
        if not _matches(anchor, node, pairs):
            continue
        inner = {found for wanted, found in pairs.items() if wanted.op != "placeholder"}
        is_closed = all(other is node or inner.issuperset(other.users) for other in inner)
        if not (is_closed and inner <= available) or any(pairs[x] in list(inner) for x in inputs):
            continue
        with graph.inserting_before(node):
            result = graph.graph_copy(new.graph, {b: pairs[a] for a, b in zip(inputs, new_inputs)})
        node.replace_all_uses_with(result)
        for other in sorted(inner, key=originals.index, reverse=True):
            graph.erase_node(other)
        matches.append(Match(anchor, pairs))
    gm.recompile()
    return matches
