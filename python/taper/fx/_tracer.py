"""Runs a module or a function on proxies, and so records its graph."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from .._C import Tensor
from ..nn import Module, Parameter, Sequential, functional
from .graph import Graph
from .graph_module import GraphModule
from .node import _leaves
from .proxy import Proxy, TraceError, TracerBase

# The globals and the name of each function that `wrap` was given.
_wrapped: list[tuple[dict[str, Any], str]] = []
# A trace replaces methods of Module and globals of other modules, so only one thread may trace at a time.
_lock = threading.RLock()
_ABSENT = object()


def wrap(fn_or_name: Any) -> Any:
    """Makes the calling module's calls of a function single nodes of a trace. It is also a decorator."""
    name = fn_or_name if isinstance(fn_or_name, str) else fn_or_name.__name__
    _wrapped.append((sys._getframe(1).f_globals, name))
    return fn_or_name


def _as_one_node(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        proxies = _leaves((args, kwargs), Proxy)
        return proxies[0]._record(function, args, kwargs) if proxies else function(*args, **kwargs)

    return call


def _forward_of(root: Any) -> Any:
    if isinstance(root, GraphModule):
        return types.MethodType(root._function, root)
    return root.forward if isinstance(root, Module) else root


class Tracer(TracerBase):
    """Records Taper's own layers as single nodes, and traces through all other modules."""

    def __init__(self, autowrap_modules: Any = (math,), autowrap_functions: Any = ()) -> None:
        self._namespaces = [vars(module) for module in (sys.modules["taper"], functional, *autowrap_modules)]
        self._leaf_functions = {id(function) for function in autowrap_functions} | {
            id(member)
            for namespace in self._namespaces
            for name, member in namespace.items()
            if isinstance(member, (types.FunctionType, types.BuiltinFunctionType)) and name[0] != "_"
        }

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        is_own = type(m).__module__.startswith("taper.") and not isinstance(m, GraphModule)
        return is_own and not isinstance(m, Sequential)

    def path_of_module(self, mod: Module) -> str:
        if id(mod) not in self._paths:
            raise NameError(f"this {type(mod).__name__} is called, but is not a part of the traced module")
        return self._paths[id(mod)]

    def call_module(self, m: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self.path_of_module(m)
        if self.is_leaf_module(m, path):
            return self.create_proxy("call_module", path, args, kwargs)
        return forward(*args, **kwargs)

    def _argument_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, (Tensor, Module)):
            return super()._argument_of(leaf)
        if id(leaf) not in self._paths:  # The graph can only name a constant, so the root must hold it.
            names = (f"_tensor_constant{i}" for i in itertools.count())
            self._paths[id(leaf)] = next(name for name in names if not hasattr(self.root, name))
            setattr(self.root, self._paths[id(leaf)], leaf)
        return self.create_node("get_attr", self._paths[id(leaf)], (), {})

    def _replace_global(self, namespace: dict[str, Any], name: str) -> None:
        original = namespace.get(name, _ABSENT)
        if original is _ABSENT:  # It is a builtin, such as `len`.
            self._undo.callback(namespace.pop, name)
            namespace[name] = _as_one_node(getattr(sys.modules["builtins"], name))
        else:
            self._undo.callback(namespace.__setitem__, name, original)
            namespace[name] = _as_one_node(original)

    def _replace_leaf_functions(self, namespace: dict[str, Any]) -> None:
        for name, member in list(namespace.items()):
            if id(member) in self._leaf_functions:
                self._replace_global(namespace, name)

    def _intercept_modules(self) -> None:
        """Makes this thread's calls of modules and reads of parameters go through the tracer."""
        call: Any = Module.__call__
        get: Any = Module.__getattr__
        thread = threading.get_ident()
        parameters: dict[int, Proxy] = {}

        def traced_call(module: Module, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return call(module, *args, **kwargs)
            self._replace_leaf_functions(getattr(module.forward, "__globals__", {}))
            return self.call_module(module, functools.partial(call, module), args, kwargs)

        def traced_get(module: Module, name: str) -> Any:
            value = get(module, name)
            if (
                threading.get_ident() != thread
                or not isinstance(value, Parameter)
                or id(value) not in self._paths
            ):
                return value
            if id(value) not in parameters:
                parameters[id(value)] = self.create_proxy("get_attr", self._paths[id(value)], (), {})
            return parameters[id(value)]

        for name, original, traced in (("__call__", call, traced_call), ("__getattr__", get, traced_get)):
            self._undo.callback(setattr, Module, name, original)
            setattr(Module, name, traced)

    def _inputs(self, function: Any, concrete_args: dict[str, Any]) -> inspect.BoundArguments:
        bound = inspect.signature(function).bind_partial(**concrete_args)
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TraceError(
                    f"each input of a trace needs a name, so the function cannot take {parameter}"
                )
            default = () if parameter.default is parameter.empty else (parameter.default,)
            proxy = self.create_proxy("placeholder", name, default, {})
            if name not in concrete_args:
                bound.arguments[name] = proxy
            elif isinstance(concrete_args[name], (bool, int, float, str, type(None))):
                proxy._record(check_input_, (name, proxy, concrete_args[name]), {})
        return bound

    def trace(self, root: Any, concrete_args: dict[str, Any] | None = None) -> Graph:
        """`concrete_args` fixes some inputs by name, so that the code may branch on them."""
        self.root = root if isinstance(root, Module) else Module()
        self.graph = Graph()
        self._paths: dict[int, str] = {}
        for path, module in self.root.named_modules():
            self._paths[id(module)] = path
            for name, member in (module._parameters | module._buffers | vars(module)).items():
                if isinstance(member, Tensor):
                    self._paths.setdefault(id(member), f"{path}.{name}".lstrip("."))
        function = _forward_of(root)
        inputs = self._inputs(function, concrete_args or {})
        with _lock, contextlib.ExitStack() as self._undo:
            for namespace, name in {(id(n), name): (n, name) for n, name in _wrapped}.values():
                self._replace_global(namespace, name)
            for namespace in (*self._namespaces, getattr(function, "__globals__", {})):
                self._replace_leaf_functions(namespace)
            self._intercept_modules()
            result = function(*inputs.args, **inputs.kwargs)
        self.create_node("output", "output", (self.create_arg(result),), {})
        return self.graph


def check_input_(name: str, value: Any, traced_value: Any) -> None:
    """Guards a fixed input. The underscore marks it as a call that dead code elimination must keep."""
    if value != traced_value:
        raise TraceError(f"the graph was traced with {name}={traced_value!r}, and cannot take {value!r}")


def symbolic_trace(root: Any, concrete_args: dict[str, Any] | None = None) -> GraphModule:
    tracer = Tracer()
    graph = tracer.trace(root, concrete_args)
    return GraphModule(tracer.root, graph, getattr(root, "__name__", type(root).__name__))
