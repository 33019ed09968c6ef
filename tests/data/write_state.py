"""Writes state-VERSION.pt beside this script, with whichever PyTorch runs it: a checkpoint after one step.

With a release whose export Taper does not read, it also writes too-old-VERSION.archive.
"""

import os
import re

import torch
from torch import nn


def checkpoint():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    model[0].weight.data = torch.arange(6.0).view(3, 2).t()
    model[0].bias.data = torch.tensor([0.5, -1.0])
    model[1].weight.data = torch.tensor([1.0, 2.0])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25)
    model(torch.arange(12.0).view(4, 3).sin())
    for parameter in model.parameters():
        parameter.grad = parameter.detach() + 2
    optimizer.step()
    return {"epoch": 3, "model": model.state_dict(), "optimizer": optimizer.state_dict()}


if __name__ == "__main__":
    version = re.match(r"[0-9]+\.[0-9]+", torch.__version__).group()
    os.chdir(os.path.dirname(os.path.abspath(__file__)))
    torch.save(checkpoint(), "state-" + version + ".pt")
    if version in ("2.1", "2.2", "2.3", "2.4", "2.5"):
        exported = torch.export.export(nn.ReLU(), (torch.ones(2),))
        for node in exported.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the paths of the machine that exports.
        torch.export.save(exported, "too-old-" + version + ".archive")
