"""A model's graph for TensorBoard: the operators of one call that gradients pass through, inside their
modules.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from ... import _C, _support
from ...autograd import enable_grad
from ...nn._module import as_module
from ._files import field


class _Recorder:
    """Names each step of the autograd graph after the innermost module that made it."""

    def __init__(self) -> None:
        self.names: dict[_C.Node, str] = {}
        self.messages: list[bytes] = []
        self.open_scopes: list[str] = []

    def add(self, scope: str, operator: str, inputs: list[str]) -> str:
        name = f"{scope}/{operator.rpartition(':')[2]}_{len(self.messages)}"
        sources = b"".join(field(3, source) for source in inputs)
        self.messages.append(field(1, field(1, name) + field(2, operator) + sources))
        return name

    def add_history(self, tree: Any) -> list[str]:
        """Adds the unnamed steps behind some tensors, and returns the names of the last ones."""
        last = [tensor.grad_fn for tensor in _support.tensors_in(tree) if tensor.grad_fn is not None]
        stack = list(last)
        while stack:
            node = stack[-1]
            sources = [source for source, _ in node.next_functions if source is not None]
            unnamed = [source for source in sources if source not in self.names]
            if node in self.names:
                stack.pop()
            elif unnamed:
                stack += unnamed
            else:
                inputs = [self.names[source] for source in sources]
                self.names[node] = self.add(
                    self.open_scopes[-1], node.name() if sources else "Parameter", inputs
                )
        return [self.names[node] for node in last]

    def enter(self, scope: str, module: Any, args: Any) -> None:
        if self.open_scopes:
            self.add_history(args)
        self.open_scopes.append("/".join([*self.open_scopes[-1:], scope]))

    def leave(self, module: Any, args: Any, result: Any) -> None:
        self.add_history(result)
        self.open_scopes.pop()


def graph_of(model: Any, inputs: Any) -> bytes:
    """Calls the model in eval mode, and returns a `GraphDef` message."""
    model = as_module(model)
    recorder = _Recorder()
    arguments = list(inputs) if isinstance(inputs, (list, tuple)) else [inputs]
    with contextlib.ExitStack() as undo, enable_grad():
        for i, argument in enumerate(arguments):
            if isinstance(argument, _C.Tensor) and argument.is_floating_point():
                arguments[i] = argument.detach().requires_grad_().clone()
                recorder.names[arguments[i].grad_fn] = recorder.add("input", "Input", [])
        for module in reversed(list(model.modules())):  # They are restored from the root down.
            undo.callback(module.train, module.training)
        for path, module in model.named_modules():
            scope = type(module).__name__ + (f"[{path.rpartition('.')[2]}]" if path else "")
            undo.callback(module.register_forward_pre_hook(functools.partial(recorder.enter, scope)).remove)
            undo.callback(module.register_forward_hook(recorder.leave).remove)
        model.eval()
        recorder.add("output", "Output", recorder.add_history(model(*arguments)))
    return b"".join(recorder.messages) + field(4, field(1, 22))
