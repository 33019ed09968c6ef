"""Whole models against eager PyTorch, on every instruction set that this machine has."""

import functools

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torch.utils import _pytree as pytree

import architectures
import oracle
import taper
import workloads
from export_cache import cached_archive, cached_value
from model_gradients import gradients, worst_error
from onnx_runner import open_checked, run
from oracle import ISAS, assert_close_to_largest, command, is_compiled, save, to_torch

# The files that decide how a model is exported.
SOURCES = [__file__, oracle.__file__]


def check_gradients(module, inputs, path):
    expected = gradients(torch, module, inputs)
    # BLOOM's GELU is an autograd.Function. Its backward is the true derivative, which no archive can show.
    has_custom_backward = any(type(part).__name__ == "BloomGelu" for part in module.modules())
    if has_custom_backward:
        with pytest.raises(taper.Error, match=r"autograd\.Function.*approximate_training"):
            gradients(taper, taper.load(path), inputs)
    program = taper.load(path, approximate_training=has_custom_backward)
    error = worst_error(gradients(taper, program, inputs), expected)
    assert is_compiled()
    if error[0] > 1e-4:
        # Rounding takes some inputs of a ReLU across zero. In ResNet-50 that puts PyTorch's own gradients 3%
        # from those in float64. So the bar is then what a change to the weights' last bits does in PyTorch.
        with torch.no_grad():
            for parameter in module.parameters():
                parameter *= 1 + 2e-6 * torch.randn_like(parameter)
        assert error[0] < 3 * worst_error(gradients(torch, module, inputs), expected)[0], error


def check_low_precision(path, inputs, expected):
    """The kernels of a packed file round no worse than the operators that they stand for."""

    def error(program):
        pairs = zip(pytree.tree_leaves(to_torch(program(*inputs))), pytree.tree_leaves(expected))
        return max(((got - want).norm() / want.norm()).item() for got, want in pairs)

    program, packed = taper.load(path, optimize=False), path.with_suffix(".taper")
    for form in ("bfloat16", "int8-dynamic", "int8-static", "int4-weight"):
        if form == "bfloat16":
            taper.load(path, optimize=False, precision=form).save(packed)
        else:
            taper.quantize(program, form, [inputs]).save(packed)
        assert 0 < error(taper.load(packed)) < 2 * error(taper.load(packed, optimize=False)), form


def build(name):
    return (architectures if "/" in name else workloads).build(name)


def check(name, folder, decompose=False, low_precision=True):
    module, inputs = build(name)
    path = folder / "model.pt2"
    write = functools.partial(save, path, module, *inputs, decompose=decompose)
    cached_archive(f"{name}.decomposed" if decompose else name, module, inputs, path, write, SOURCES)
    with torch.no_grad():
        expected = module(*inputs)
    assert_close_to_largest(taper.load(path, optimize=False)(*inputs), expected)
    for isa in ISAS:
        command("run", path, "--output", folder / "out.pt", TAPER_ISA=isa)
        assert_close_to_largest(taper.load_tensors(folder / "out.pt"), expected)
    taper.load(path, optimize=False).save(folder / "model.onnx")
    assert_close_to_largest(run(open_checked(folder / "model.onnx"), *inputs), expected)
    (folder / "model.onnx").unlink()
    if low_precision:
        check_low_precision(path, inputs, expected)
    check_gradients(module, inputs, path)
    path.unlink()


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload(name, tmp_path):
    check(name, tmp_path, low_precision=False)


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_architecture(name, tmp_path):
    check(name, tmp_path)


# PyTorch cannot save the first two with a height and width that vary, and the others' exports take only one.
ONLY_THE_BATCH_VARIES = (
    "timm/mobilevit_xxs",
    "timm/tf_efficientnet_lite0",
    "timm/levit_128s",
    "timm/maxvit_pico_rw_256",
)

# The guards of these exports rule out twice the example's sizes. Each has a shape that they allow.
GUARDED_SHAPES = {
    "transformers/swin": (3, 3, 72, 72),
    "torchvision/swin_v2": (3, 3, 72, 72),
    "torchvision/r2plus1d": (3, 3, 3, 64, 64),
}


def export_with_varying_sizes(module, inputs, only_the_batch):
    shapes = torch.export.ShapesCollection()
    for x in inputs:
        shapes[x] = dict.fromkeys(range(1 if only_the_batch else x.dim()), torch.export.Dim.AUTO)
    return torch.export.export(module, inputs, dynamic_shapes=shapes.dynamic_shapes(module, inputs))


def varying_dimensions(exported):
    """For each input, the dimensions that PyTorch has not fixed."""

    def varies(size):
        return isinstance(size, torch.SymInt) and not size.node.expr.is_number

    nodes = [node for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs]
    return [[dim for dim, size in enumerate(node.meta["val"].shape) if varies(size)] for node in nodes]


def refusal_of(exported, inputs):
    """PyTorch's message for inputs that the export does not allow."""
    with pytest.raises(AssertionError) as caught:
        exported.module()(*inputs)
    return str(caught.value)


def grown(x, dimensions):
    """With one more in the batch, and twice any other size that varies."""
    for dim in dimensions:
        if dim != 1 or x.dim() == 2:
            x = x.index_select(dim, torch.arange(2 * x.shape[dim] if dim else len(x) + 1) % x.shape[dim])
    return x


@pytest.mark.parametrize("name", [*architectures.ARCHITECTURES, "minilm-8x128", "t5-small"])
def test_onnx_at_a_second_shape(name, tmp_path):
    module, inputs = build(name)
    inputs = tuple(torch.cat([x, x.flip(-1)]) if len(x) == 1 else x for x in inputs)
    exported = functools.cache(
        lambda: export_with_varying_sizes(module, inputs, name in ONLY_THE_BATCH_VARIES)
    )
    dimensions = cached_value(
        f"{name}.dimensions", module, inputs, lambda: varying_dimensions(exported()), SOURCES
    )
    doubled = list(map(grown, inputs, dimensions))
    others = [torch.randn(GUARDED_SHAPES[name])] if name in GUARDED_SHAPES else doubled
    assert others[0].shape != inputs[0].shape
    # With the first size's statistics, EfficientNet explodes, and PyTorch itself is 2e-4 from float64.
    workloads.calibrate(module, others[0].shape[1:])  # The export shares the module's buffers.
    module.eval()
    path = tmp_path / "m.pt2"
    cached_archive(
        f"{name}.varying", module, inputs, path, lambda: torch.export.save(exported(), path), SOURCES
    )
    command("convert", path, tmp_path / "m.onnx")
    session = open_checked(tmp_path / "m.onnx")
    with torch.no_grad():
        assert_close_to_largest(run(session, *others), module(*others))
    if name in GUARDED_SHAPES:
        refusal = cached_value(
            f"{name}.refusal", module, doubled, lambda: refusal_of(exported(), doubled), SOURCES
        )
        assert "Guard failed" in refusal
        with pytest.raises(InvalidArgument, match="outside the export's conditions"):
            run(session, *doubled)
    path.unlink()
    (tmp_path / "m.onnx").unlink()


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
    check(name, tmp_path, decompose=True)
