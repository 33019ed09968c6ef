"""Traces Python code into a graph that can be inspected, edited and run, with the names of `torch.fx`.

The graph's nodes call Python functions, methods and modules. It is not the graph of a loaded program.
"""

from . import node, proxy
from ._tracer import Tracer, symbolic_trace, wrap
from .graph import Graph
from .graph_module import GraphModule
from .interpreter import Interpreter
from .node import Node, map_arg
from .proxy import Proxy
from .subgraph_rewriter import replace_pattern

__all__ = [
    "Graph",
    "GraphModule",
    "Interpreter",
    "Node",
    "Proxy",
    "Tracer",
    "map_arg",
    "node",
    "proxy",
    "replace_pattern",
    "symbolic_trace",
    "wrap",
]
