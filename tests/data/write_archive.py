"""Writes torch-VERSION.pt2 beside this script, with whichever PyTorch runs it.

The archives here show that each layout of the format loads. Their weights follow a formula, so the
tests can rebuild the module.
"""

import re
from pathlib import Path

import torch
from torch import nn
from torch._higher_order_ops.scan import scan


class Net(nn.Module):
    """Tied weights, state, a constant, a non-finite literal, control flow, keywords and a dynamic size."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
        self.first.weight.data = torch.arange(9.0).view(3, 3).sin()
        self.first.bias.data = torch.tensor([0.5, -1.0, 2.0])
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.scale = torch.tensor([1.0, 2.0, 3.0])

    def forward(self, x, *, shift):
        self.calls.add_(1)
        with torch.no_grad():
            y = self.first(x) * self.scale
        y = torch.cond(shift.sum() > 0, lambda v: v.relu(), lambda v: v.cos(), (y,))
        y = self.second(y).masked_fill(x > 1, float("-inf")).softmax(-1)
        _, trail = scan(
            lambda c, row: (c * 0.5 + row, c - row), shift * 2, shift.repeat(4, 1).cumsum(0), reverse=True
        )
        return {"trail": trail, "y": y.reshape(x.shape[0] * 3) + self.calls, "shifted": (x + shift, None)}


if __name__ == "__main__":
    shapes = {"x": {0: torch.export.Dim("rows", max=9)}, "shift": None}
    exported = torch.export.export(
        Net().eval(), (torch.zeros(2, 3),), {"shift": torch.ones(3)}, dynamic_shapes=shapes
    )
    for module in exported.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the paths of the machine that exports.
    path = Path(__file__).with_name(f"torch-{re.match(r'[0-9]+.[0-9]+', torch.__version__)[0]}.pt2")
    torch.export.save(exported, str(path), extra_files={"note.txt": "hello"})
