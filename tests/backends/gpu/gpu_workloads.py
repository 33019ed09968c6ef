"""Whole models on a GPU, with no help from the CPU. tools/test gpu runs these."""

import os

import pytest
import torch
import transformers

import architectures
import taper
import workloads
from decoders import LENGTH, MODELS, export, step
from gpu_device import DEVICE, Counted, on_device, on_the_device_alone  # noqa: F401
from model_gradients import worst_error
from oracle import assert_close_to_largest, data, is_compiled, save, to_torch


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload(name, tmp_path):
    module, inputs = workloads.build(name)
    program = taper.load(save(tmp_path / "m.pt2", module, *inputs), device=DEVICE)
    with torch.no_grad():
        assert_close_to_largest(program(*inputs), module(*inputs))
    (tmp_path / "m.pt2").unlink()


@pytest.mark.parametrize(
    "name", os.environ.get("ARCHITECTURES", "transformers/qwen3 transformers/segformer torch/unet").split()
)
def test_gradients(name, tmp_path):
    module, inputs = architectures.build(name)
    program = taper.load(save(tmp_path / "m.pt2", module, *inputs), device=DEVICE).requires_grad_()
    actual, expected = program(*inputs), module(*inputs)
    assert_close_to_largest(actual, expected.detach())
    weights = data(torch, *expected.shape)
    actual.backward(on_device(weights)), expected.backward(weights)

    def found(model):
        return {name: to_torch(p.grad) for name, p in model.named_parameters() if p.grad is not None}

    assert is_compiled() and worst_error(found(program), found(module))[0] < 1e-3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_decoding_with_a_cache(tmp_path):
    torch.manual_seed(0)
    model, text = (
        transformers.AutoModelForCausalLM.from_config(MODELS["llama"]()).eval(),
        torch.randint(99, (1, 20)),
    )
    expected = model(text, use_cache=False).logits.detach()
    export(model, tmp_path / "m.pt2", LENGTH, False)
    program, counted = taper.load(tmp_path / "m.pt2", device=DEVICE).clone(), Counted()
    for start, end in [(0, 9), *((i, i + 1) for i in range(9, 20))]:
        assert_close_to_largest(step(program, text, start, end), expected[:, start:end])
    assert counted.graph_replays >= 6
