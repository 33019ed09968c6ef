"""What scripts call around their training loop: `compile`'s arguments, `compiler`, `jit`, `onnx`, `backends`,
`accelerator` and `cpu`.
"""

import copy
import importlib
import pickle
import types

import onnxruntime
import pytest
import torch

import taper
from oracle import save

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def wave(x):
    return x.sin() * 2


@pytest.mark.parametrize(
    ("options", "compiles"),
    [
        (dict(mode="max-autotune", fullgraph=True, dynamic=True), True),
        (dict(mode="reduce-overhead", backend="inductor", dynamic=False), True),
        (dict(options={}), True),
        (dict(backend="eager"), False),
        (dict(backend="aot_eager"), False),
        (dict(disable=True), False),
    ],
    ids=str,
)
def test_the_arguments_of_compile(options, compiles):
    function = taper.compile(**options)(lambda x: (wave(x), taper.compiler.is_compiling()))
    for size in (2, 3):
        result, was_compiling = function(taper.ones(size))
        assert result.tolist() == pytest.approx(wave(torch.ones(size)).tolist()) and was_compiling == compiles
    assert bool(getattr(function, "_compiler", None) and function._compiler.compilations) == compiles
    assert not taper.compiler.is_compiling()


@pytest.mark.parametrize(
    "options", [dict(mode="fastest"), dict(mode="default", options={}), dict(backend="x")]
)
def test_compile_refuses_what_pytorch_refuses(options):
    for t in (taper, torch):
        with pytest.raises(RuntimeError):
            t.compile(wave, **options)


def test_compile_says_what_it_cannot_do():
    with pytest.raises(TypeError, match="FX graph"):
        taper.compile(wave, backend=lambda graph, inputs: graph)
    with pytest.warns(UserWarning, match="no effect in Taper: epilogue_fusion"):
        taper.compile(wave, options={"epilogue_fusion": True})


class Reporting(taper.nn.Linear):
    def forward(self, x):
        return super().forward(x), taper.compiler.is_compiling()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_module_copies_and_pickles(in_place):
    module, x = Reporting(2, 1), taper.ones(2)
    expected, keys = module(x)[0].item(), list(module.state_dict())
    if in_place:
        assert module.compile(mode="default") is None
    compiled = module if in_place else taper.compile(module)
    assert getattr(compiled, "_orig_mod", module) is module and list(compiled.state_dict()) == keys
    copies = copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))
    taper.nn.init.zeros_(module.weight)
    assert compiled(x)[0].item() == module.bias.item()
    for duplicate in copies:
        result, was_compiling = duplicate(x)
        assert was_compiling and result.item() == pytest.approx(expected)


def test_disable_and_the_stance_keep_code_out_of_graphs():
    compiler = taper.compiler
    inner, module = compiler.disable(wave), compiler.disable(Reporting(2, 2))
    function = compiler.compile(lambda x: module(inner(x)))
    result, was_compiling = function(taper.ones(2))
    assert result.requires_grad and not was_compiling and function._compiler.compilations == 0
    probe = taper.compile(compiler.is_dynamo_compiling)
    with compiler.set_stance("force_eager"):
        assert not probe()
    assert not compiler.set_stance("force_eager")(probe)() and probe()
    with pytest.raises(taper.Error, match="force_eager"):
        compiler.set_stance("fail_on_recompile")


@pytest.mark.parametrize(
    "source",
    """
t.compiler.is_compiling(), t.compiler.is_exporting(), t.compiler.reset()
t.compiler.cudagraph_mark_step_begin()
t.compiler.assume_constant_result(lambda: 1)(), t.compiler.allow_in_graph(lambda: 2)()
"inductor" in t.compiler.list_backends(), "eager" in t.compiler.list_backends()
"eager" in t.compiler.list_backends(())
t.jit.is_scripting(), t.jit.is_tracing(), t.jit.annotate(list[int], []), t.onnx.is_in_onnx_export()
[f(lambda: 1)() for f in (t.jit.export, t.jit.unused, t.jit.ignore, t.jit.ignore(drop=False))]
t.jit.script_if_tracing(lambda: 1)()
t.jit.wait(t.jit.fork(t.neg, t.ones(1))).item(), round(t.jit.script(wave)(t.ones(1)).item(), 5)
t.jit.trace(t.nn.ReLU(), t.ones(2))(-t.ones(3)).tolist(), list(t.jit.script(t.nn.Linear(1, 1)).state_dict())
isinstance(t.jit.script(t.nn.ReLU()), t.jit.ScriptModule)
t.jit.script(t.nn.Dropout()).eval()(t.ones(2)).tolist()
t.cpu.is_available(), t.cpu.is_initialized(), t.cpu.device_count(), t.cpu.current_device()
t.cpu.synchronize()
t.cpu.set_device("cpu"), t.cpu.Event().query(), t.cpu.current_stream().wait_stream(t.cpu.Stream())
t.backends.mps.is_available(), t.backends.mps.is_built(), t.backends.cpu.get_cpu_capability().isupper()
t.get_device_module("cpu") is t.cpu, t.get_device_module(t.device("cuda:1")) is t.cuda
t.functional.F is t.nn.functional
all(getattr(t.functional, n) is getattr(t, n) for n in t.functional.__all__)
t.backends.cudnn.enabled, t.backends.cudnn.benchmark, t.backends.cudnn.deterministic
""".strip().splitlines(),
)
def test_results(source):
    assert eval(source, {"t": taper, "wave": wave}) == eval(source, {"t": torch, "wave": wave})


def test_a_cpu_stream_is_current_inside_its_block():
    for t in (taper, torch):
        stream = t.cpu.Stream()
        with t.cpu.stream(stream):
            assert t.cpu.current_stream() is stream
        assert t.cpu.current_stream() is not stream


def test_torchscripts_files_and_graphs_are_refused():
    module = taper.jit.script(taper.nn.ReLU())
    calls = lambda: module.save("a"), lambda: module.graph, lambda: taper.jit.save(module, "a")
    for call in (*calls, lambda: taper.jit.load("a")):
        with pytest.raises(taper.Error, match="no TorchScript"):
            call()


def test_onnx_export_writes_a_program(tmp_path):
    x = torch.arange(3.0)
    taper.onnx.export(taper.load(save(tmp_path / "a.pt2", wave, x)), (), tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert session.run(None, {session.get_inputs()[0].name: x.numpy()})[0] == pytest.approx(wave(x).numpy())
    with pytest.raises(TypeError, match="only a loaded program"):
        taper.onnx.export(taper.nn.ReLU(), (), tmp_path / "b.onnx")


def test_the_backends_are_modules_over_the_gpu_settings():
    for name in taper.backends.__all__:
        assert importlib.import_module(f"taper.backends.{name}") is getattr(taper.backends, name)
    backends, settings = taper.backends, taper.gpu.settings
    assert not any(library.is_available() for library in (backends.mkl, backends.mkldnn, backends.openmp))
    assert backends.cuda.is_built() and backends.cudnn.is_available() == taper.cuda.is_available()
    before = repr(settings)
    with backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True):
        assert backends.cudnn.enabled and settings.benchmark and not settings.vendor_convolutions
    with taper.gpu.flags(allow_tf32=False):
        backends.cuda.matmul.fp32_precision = "tf32"
        assert backends.cuda.matmul.allow_tf32 and backends.cuda.matmul.fp32_precision == "tf32"
    assert repr(settings) == before


def test_without_a_gpu_there_is_no_accelerator(monkeypatch):
    monkeypatch.setattr(taper._devices, "gpu_count", lambda kind: 0)
    for name in ("is_available", "device_count"):
        assert not getattr(taper.accelerator, name)()
    assert taper.accelerator.current_accelerator() is None and taper.accelerator.memory_allocated() == 0
    assert not taper.cuda.is_bf16_supported()
    with pytest.raises(taper.Error, match="no CUDA or HIP device"):
        taper.accelerator.synchronize()


def test_the_accelerator_is_the_gpu_that_is_there(monkeypatch):
    accelerator, absent = taper.accelerator, types.SimpleNamespace(is_available=bool)
    monkeypatch.setattr(accelerator, "_MODULES", {"cuda": absent, "opencl": taper.opencl})
    device = accelerator.current_accelerator()
    assert (device.type, device.index, accelerator.device_count()) == (
        "opencl",
        None,
        taper.opencl.device_count(),
    )
    accelerator.set_device_index(0)
    accelerator.reset_peak_memory_stats()
    with accelerator.device_index(0):
        x = taper.empty(1000, device=device)
    accelerator.set_stream(accelerator.current_stream())
    accelerator.synchronize()
    accelerator.empty_cache()
    assert accelerator.current_device_index() == 0
    assert x.nbytes <= accelerator.memory_allocated() <= accelerator.max_memory_allocated()
    assert accelerator.memory_reserved() >= x.nbytes
