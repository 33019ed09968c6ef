"""Writes packed-VERSION-*.taper beside this script, with what each gives in packed-VERSION.npz.

Run it once for each new version of the format. The older files must stay as they are.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import taper

HERE = Path(__file__).parent


def image():
    return torch.arange(2 * 4 * 5 * 5.0).view(2, 4, 5, 5).cos()


class Modes(nn.Module):
    def forward(self, input_ids, token_type_ids):
        return (input_ids + token_type_ids) * (3 if self.training else 1)


if __name__ == "__main__":
    stem = HERE / f"packed-{sys.argv[1]}"
    taper.load(HERE / "torch-2.9.pt2").save(f"{stem}-float32.taper")
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(4, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(32, 5))
    expected = {}
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        torch.export.save(torch.export.export(module, (image(),)), file.name)
        for scheme in ("int8-dynamic", "int8-static", "int4-weight"):
            program = taper.quantize(taper.load(file.name), scheme, [image()])
            program.save(f"{stem}-{scheme}.taper")
            expected[scheme] = program(image())
            expected |= {
                f"{scheme} {name}": t.float() for name, t in program.state_dict().items() if "weight" in name
            }
        torch.export.save(torch.export.export(nn.Dropout(), (image(),)), file.name)
        taper.load(file.name).save(f"{stem}-training.taper")
        taper.export.module(Modes(), *torch.ones(2, 2, dtype=torch.int64), path=file.name)
        taper.load(file.name).save(f"{stem}-modes.taper")
        norms = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4))
        taper.export.module(norms, image(), path=file.name)
        program = taper.load(file.name).train()
        program[2].eval()
        program.save(f"{stem}-parts.taper")
    taper.save_tensors(expected, f"{stem}.npz")
