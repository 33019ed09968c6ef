"""The module that runs a graph."""

from __future__ import annotations

import linecache
import operator
from typing import Any

from .._C import Tensor
from ..nn import Module, Parameter
from ._code import Source
from .graph import Graph

__all__ = ["GraphModule"]


def _place(root: Module, path: str, value: Any) -> None:
    """Sets a nested attribute, and makes the empty modules that lead to it."""
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, Module())
        root = getattr(root, parent)
    if getattr(root, name, None) is value:
        return
    if isinstance(value, Tensor) and not isinstance(value, Parameter):
        root.register_buffer(name, value)
    else:
        setattr(root, name, value)


class GraphModule(Module):
    """Shares with `root`, a module or a dict by path, the modules and tensors that the graph names.

    After editing the graph, call `recompile`.
    """

    def __init__(self, root: Module | dict[str, Any], graph: Graph, class_name: str = "GraphModule") -> None:
        super().__init__()
        self.training = getattr(root, "training", True)
        self._class_name = class_name
        paths = [node.target for node in graph.nodes if node.op in ("get_attr", "call_module")]
        for path in sorted(paths, key=lambda path: any(path.startswith(f"{other}.") for other in paths)):
            _place(self, path, root[path] if isinstance(root, dict) else operator.attrgetter(path)(root))
        self.graph = graph

    @property
    def graph(self) -> Graph:
        return self._graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        self._graph = graph
        graph.owning_module = self
        self.recompile()

    def recompile(self) -> None:
        source = Source(list(self.graph.nodes))
        self.code = source.text
        filename = f"<graph {hash(source.text):x}>"
        # Tracebacks then show the lines.
        linecache.cache[filename] = (len(source.text), None, source.text.splitlines(True), filename)
        exec(compile(source.text, filename, "exec"), source.objects)
        self._function = source.objects["forward"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self, *args, **kwargs)

    def add_submodule(self, target: str, m: Module) -> bool:
        _place(self, target, m)
        return True

    def _get_name(self) -> str:
        return self._class_name

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_function"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.graph = self._graph
