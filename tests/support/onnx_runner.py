"""Checking an ONNX file, and running it in ONNX Runtime."""

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import torch

from oracle import to_torch


def open_checked(path, optimize=True, settings=None):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def with_reference_arithmetic(session, path):
    """The session, with ONNX's own slow evaluator in its place."""

    def evaluate(_, values):
        arrays = onnx.reference.ReferenceEvaluator(str(path)).run(
            None, {k: v.numpy() for k, v in values.items()}
        )
        return [onnxruntime.OrtValue.ortvalue_from_numpy(np.array(x, order="C")) for x in arrays]

    session.run_with_ort_values = evaluate
    return session


def run(session, *inputs, **named):
    """All outputs by name. `inputs` are the leaves of the arguments, without the constant ones."""
    given = dict(zip((port.name for port in session.get_inputs()), to_torch(inputs), strict=True)) | named
    arrays = {
        name: np.array(x.detach() if isinstance(x, torch.Tensor) else x, order="C")
        for name, x in given.items()
    }
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    return {
        port.name: torch.from_dlpack(value).clone()
        if "bfloat16" in port.type
        else torch.tensor(value.numpy())
        for port, value in zip(session.get_outputs(), session.run_with_ort_values(None, values), strict=True)
    }


def weight_bytes(path):
    return sum(len(tensor.raw_data) for tensor in onnx.load(path).graph.initializer)


def operator_types(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
