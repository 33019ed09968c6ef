"""A random graph must agree with eager in its results, inputs, state, aliasing and gradients.

It is run optimized and interpreted, and some are run as ONNX.
SEEDS=1000:5000 tools/test -k random_graph tries more of them.
"""

import io
import os
from unittest import mock

import onnx
import pytest
import torch
from torch.fx._lazy_graph_module import _use_lazy_graph_module

import taper
from onnx_runner import open_checked, run, with_reference_arithmetic
from oracle import data, to_taper, to_torch
from random_graph_checks import assert_agree, check_call, observe
from random_graphs import RandomGraph

SEEDS = [
    pytest.param(seed, marks=pytest.mark.repeat if seed >= 200 else ())
    for seed in range(*map(int, os.environ.get("SEEDS", "0:400").split(":")))
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", autouse=True)
def quick_exports():
    """Much of an export's time goes to source code, stack traces and sorting."""
    with (
        _use_lazy_graph_module(True),
        mock.patch("torch.fx.config.do_not_emit_stack_traces", True),
        mock.patch("torch._export.serde.serialize.canonicalize", lambda program, *_, **__: program),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # Its GELU of infinity is NaN.
        torch.backends.nnpack.flags(enabled=False),  # Its convolution spreads a NaN beyond its windows.
    ):
        yield


def archive_of(graph, decomposed):
    varying = (dict.fromkeys((0, 1), torch.export.Dim.AUTO),) * 2 + (None,) if graph.other_sizes else None
    exported = torch.export.export(graph.eval(), tuple(graph.inputs()), dynamic_shapes=varying)
    file = io.BytesIO()
    torch.export.save(exported.run_decompositions() if decomposed else exported, file)
    return file.getvalue()


def check_results(graph, programs, decomposed):
    strided = [t.mT.contiguous().mT if t.dim() > 1 else t for t in graph.inputs()]
    for number, inputs in enumerate([graph.inputs(), strided, graph.inputs(graph.other_sizes)]):
        state = to_torch(programs["interpreted"].state_dict()["state"])
        for name, program in programs.items():
            try:
                actual, homes = observe(program, inputs)
            except taper.Error:
                if name == "interpreted" and number == 2 and graph.other_sizes:
                    return  # PyTorch may have tied the export to the example's sizes.
                raise
            what = f"{name}, call {number}"
            eager_homes = check_call(graph, inputs, state, actual, what)
            if name == "interpreted":
                expected_homes = homes if decomposed else eager_homes  # Decomposing makes copies of its own.
            if inputs is not strided:  # A strided input may be copied.
                compared = [None if other is None else home for home, other in zip(homes, expected_homes)]
                assert compared == expected_homes, what


def gradients(library, function, inputs, weights):
    """Of a weighted sum of the results, for the inputs and those weights. Zeros stand for a missing one."""
    leaves = [(t.clone() if library is torch else to_taper(t)).requires_grad_() for t in inputs]
    results = [t for t in function(*[t.clone() for t in leaves]) if t.requires_grad]
    loss = sum((t * data(library, *t.shape)).sum() for t in results) + 0 * leaves[0].sum()
    found = library.autograd.grad(loss, [*leaves, *weights], allow_unused=True)
    return to_torch(
        [library.zeros_like(t) if grad is None else grad for t, grad in zip([*leaves, *weights], found)]
    )


def check_gradients(graph, programs, trains):
    inputs = graph.inputs()
    names = [name for name, _ in graph.requires_grad_(trains).named_parameters() if trains]

    def eager():
        weights = [graph.get_parameter(name) for name in names]
        return gradients(torch, lambda *x: graph.run(*x, graph.state.clone()), inputs, weights)

    try:
        expected = eager()
    except RuntimeError as error:
        assert "inplace" in str(error) or "in-place" in str(error)
        return  # A write has spoiled what PyTorch saved, so there is no gradient to compare with.
    if not all(t.isfinite().all() for t in expected):
        return  # Which elements are then NaN is left open.
    for name, program in programs.items():
        program.reset()
        parameters = dict(program.requires_grad_(trains).named_parameters())
        actual = gradients(taper, program, inputs, [parameters[name] for name in names])
        assert_agree(actual, eager, expected, graph, f"{name}, gradients")


def check_onnx(graph, program, path):
    """On finite inputs, as ONNX leaves open what becomes of NaN."""
    program.reset()
    program.save(path)
    session = open_checked(path, optimize=not graph.has_patterns)  # ONNX Runtime's own folds overflow.
    if any(
        a.name == "to" and a.i == onnx.TensorProto.FLOAT16
        for node in onnx.load(path).graph.node
        for a in node.attribute
    ):
        session = with_reference_arithmetic(session, path)  # ONNX Runtime drops a cast to float16 and back.
    inputs = graph.inputs(finite=True)
    results = run(session, *inputs)
    first = dict(zip(program.input_names, inputs)) | {"state": graph.state}
    written = [results.pop(f"{name}.next", value) for name, value in first.items()]
    check_call(graph, inputs, graph.state, [*results.values(), *written], "ONNX")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, tmp_path_factory):
    graph = RandomGraph(seed)
    decomposed = seed % 20 == 0 and not graph.is_exact
    archive = archive_of(graph, decomposed)
    precision = "bfloat16" if graph.is_exact else None
    programs = {
        name: taper.load(io.BytesIO(archive), optimize=name == "optimized", precision=precision)
        for name in ("interpreted", "optimized")
    }
    check_results(graph, programs, decomposed)
    if seed % 4 == 1 and not graph.is_exact and not graph.has_autocast:
        check_onnx(graph, programs["interpreted"], tmp_path_factory.getbasetemp() / "random.onnx")
    if graph.finite and (graph.survives_decomposing or not decomposed):
        check_gradients(graph, programs, trains=seed % 2 == 0)
