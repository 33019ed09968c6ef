"""A small text model to quantize, and the error that each scheme may cause."""

import torch
import torch.ao.quantization.fx._decomposed  # It registers its operators.
from torch import nn

from oracle import save, to_torch

SCHEMES = {
    "int8-dynamic": 0.03,
    "int8-static": 0.05,
    "int8-weight": 0.02,
    "int4-weight": 0.25,
    "int4-dynamic": 0.25,
}


def error(actual, expected):
    actual, expected = to_torch(actual).float(), to_torch(expected).detach().float()
    return ((actual - expected).norm() / expected.norm()).item()


class Text(nn.Module):
    """A table tied to the head, slices of one weight, a transposed weight and a dynamic length."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 64), nn.Linear(64, 50, bias=False)
        self.block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.turned, self.head.weight = nn.Parameter(torch.randn(64, 64) / 8), self.table.weight

    def forward(self, ids):
        return self.head(self.block(self.table(ids)) @ self.turned)


def text(folder, decompose=False, dtype=torch.float32):
    torch.manual_seed(0)
    module, ids = Text().eval().to(dtype), torch.randint(50, (12, 2, 9))
    shapes = ({1: torch.export.Dim("length")},)
    return module, ids, save(folder / "m.pt2", module, ids[0], dynamic_shapes=shapes, decompose=decompose)
