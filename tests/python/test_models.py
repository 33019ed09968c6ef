"""Whole models against eager PyTorch, on every instruction set that this machine has."""

import pytest
import torch

import architectures
import taper
import workloads
from oracle import ISAS, assert_close_to_largest, command, is_compiled, loss_of, save, to_torch


def check_gradients(module, inputs, path):
    program = taper.load(path).requires_grad_()
    for library, model in ((torch, module), (taper, program)):
        loss_of(library, model(*inputs)).backward()
    assert is_compiled()
    ours, theirs = dict(program.named_parameters()), dict(module.named_parameters(remove_duplicate=False))
    assert len(ours) == len(list(module.parameters()))
    largest = max(p.grad.abs().max() for p in module.parameters() if p.grad is not None)
    worst = (0, "")
    for name, parameter in ours.items():
        want = theirs[name].grad
        assert (parameter.grad is None) == (want is None), name
        if want is not None:
            error = (to_torch(parameter.grad) - want).norm() / (
                want.norm() + 1e-4 * largest * want.numel() ** 0.5
            )
            worst = max(worst, (error.item(), name))
    assert worst[0] < 1e-4, worst


def check(module, inputs, folder, decompose=False):
    path = save(folder / "model.pt2", module, *inputs, decompose=decompose)
    with torch.no_grad():
        expected = module(*inputs)
    assert_close_to_largest(taper.load(path, optimize=False)(*inputs), expected)
    for isa in ISAS:
        command("run", path, "--output", folder / "out.pt", TAPER_ISA=isa)
        assert_close_to_largest(taper.load_tensors(folder / "out.pt"), expected)
    check_gradients(module, inputs, path)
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
