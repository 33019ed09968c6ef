"""Whole models against eager PyTorch, on every instruction set that this machine has."""

import pytest
import torch

import architectures
import taper
import workloads
from oracle import ISAS, assert_close_to_largest, command, save


def check(module, inputs, folder, decompose=False):
    path = save(folder / "model.pt2", module, *inputs, decompose=decompose)
    with torch.no_grad():
        expected = module(*inputs)
    assert_close_to_largest(taper.load(path, optimize=False)(*inputs), expected)
    for isa in ISAS:
        command("run", path, "--output", folder / "out.pt", TAPER_ISA=isa)
        assert_close_to_largest(taper.load_tensors(folder / "out.pt"), expected)
    path.unlink()


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload(name, tmp_path):
    check(*workloads.build(name), tmp_path)


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_architecture(name, tmp_path):
    check(*architectures.build(name), tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "torchvision/resnet18",
        "torchvision/swin_v2",
        "torch/unet",
        "transformers/roberta",
        "transformers/qwen3",
        "transformers/wav2vec2",
    ],
)
def test_decomposed_architecture(name, tmp_path):
    check(*architectures.build(name), tmp_path, decompose=True)
