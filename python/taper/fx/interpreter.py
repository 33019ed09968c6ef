"""Runs a graph one node at a time, for passes that watch or change what each node does."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from .graph_module import GraphModule
from .node import Node, map_arg

__all__ = ["Interpreter"]


class Interpreter:
    """Override `run_node`, or the method that is named after a node's `op`. `env` holds the nodes' values."""

    def __init__(self, module: GraphModule, garbage_collect_values: bool = True) -> None:
        self.module = module
        self.garbage_collect_values = garbage_collect_values
        self.env: dict[Node, Any] = {}
        self.args_iter: Iterator[Any] = iter(())

    def run(self, *args: Any, initial_env: dict[Node, Any] | None = None) -> Any:
        self.env = dict(initial_env or {})
        self.args_iter = iter(args)
        nodes = list(self.module.graph.nodes)
        last_users = {source: node for node in nodes for source in node.all_input_nodes}
        for node in nodes:
            if node not in self.env:
                self.env[node] = self.run_node(node)
            if node.op == "output":
                return self.env[node]
            for source in node.all_input_nodes:
                if self.garbage_collect_values and last_users[source] is node:
                    del self.env[source]
        return None

    def run_node(self, n: Node) -> Any:
        return getattr(self, n.op)(n.target, *self.fetch_args_kwargs_from_env(n))

    def fetch_args_kwargs_from_env(self, n: Node) -> tuple[Any, Any]:
        return map_arg((n.args, n.kwargs), self.env.__getitem__)

    def fetch_attr(self, target: str) -> Any:
        return operator.attrgetter(target)(self.module)

    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        for value in self.args_iter:
            return value
        if not args:
            raise TypeError(f"the graph's input {target!r} was not given")
        return args[0]

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.fetch_attr(target)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return target(*args, **kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        return getattr(args[0], target)(*args[1:], **kwargs)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.fetch_attr(target)(*args, **kwargs)

    def output(self, target: Any, args: Any, kwargs: Any) -> Any:
        return args[0]
