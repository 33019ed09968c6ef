"""Tensors, kernels and programs on a GPU, or on PoCL in its place. tools/test gpu runs many more."""

import json
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch import nn

import taper
from gpu_device import API, DEVICE, Counted, assert_same_on_device, on_device, on_the_device_alone  # noqa: F401
from oracle import assert_close_to_largest, command, data, report, save, to_torch
from taper.nn.attention import SDPBackend, sdpa_kernel
from trial import large_quotients


def x(*shape, seed=0):
    return data(torch, *shape, seed=seed)


def indices(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0))


def attend(t, q, k, v, **options):
    return t.nn.functional.scaled_dot_product_attention(q, k, v, **options)


# Sizes pass a block, a tile or a part, and are multiples of none.
KERNELS = {
    "pointwise over strides": (lambda t, a, b: a[1:, ::2].mT + b[:, None], x(9, 70), x(35)),
    "sums": (lambda t, a: (a.sum(0), a.sum(1), a.sum(), a.mT.sum(1), a[:0].sum(0)), x(301, 67)),
    "extremes": (lambda t, a: (a.argmax(0), a.argmin(1), a.argmax()), x(301, 67).round()),
    "scans": (lambda t, a: (a.cumsum(0), a.cumsum(1)), x(301, 5)),
    "a stable sort": (lambda t, a: a.argsort(dim=1, stable=True), x(2, 1100).round()),
    "softmax": (lambda t, a: a.softmax(-1), x(5, 301)),
    "colliding scatters": (lambda t, a, i, b: a.scatter_add(0, i, b), x(4), indices(4, 700), x(700)),
    "products": (lambda t, a, b: (a @ b, b.mT @ a.mT), x(2, 70, 35), x(2, 35, 66)),
    "resizing": (lambda t, a: t.nn.functional.interpolate(a, (9, 5), mode="bicubic"), x(2, 3, 6, 7)),
    "cholesky": (lambda t, a: t.linalg.cholesky(a), x(30, 9, 12) @ x(30, 9, 12).mT),
    "attention": (
        lambda t, *qkv: attend(t, *qkv, is_causal=True, enable_gqa=True),
        *(x(1, 4, 70, 20), x(1, 2, 70, 20, seed=1), x(1, 2, 70, 20, seed=2)),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel(name):
    assert_same_on_device(*KERNELS[name], atol=1e-4)


def test_floor_division_of_large_quotients():
    """In float64, since OpenCL need not round a float32 division correctly."""
    assert_same_on_device(lambda t, a, b: a // b, *large_quotients(torch.float64), rtol=0, atol=0)


def test_tensors_move_and_keep_their_strides():
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float64, torch.complex64):
        there = taper.from_dlpack(x(3, 4).to(dtype)).mT.to(DEVICE)
        assert (there.device.type, there.stride()) == (DEVICE.partition(":")[0], (1, 4))
        assert there.to(DEVICE) is there and torch.equal(to_torch(there), x(3, 4).to(dtype).mT)
    here = taper.tensor([1.0, 2.0])
    there = here.to(DEVICE)
    assert there.tolist() == [1, 2] and there[1].item() == 2 and f"device='{there.device}'" in repr(there)
    with pytest.raises(taper.Error, match="must be on one device"):
        there + here
    with pytest.raises(taper.Error, match=r"\.cpu\(\)"):
        there.numpy()
    with pytest.raises(taper.Error, match="not available: there"):
        here.to(f"{there.device.type}:31")


def python(script, **environment):
    prologue = f"import taper; DEVICE = {DEVICE!r}\n"
    result = subprocess.run(
        [sys.executable, "-c", prologue + script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    return (result.stdout or result.stderr).splitlines()[-1]


def test_a_missing_driver_is_a_clear_error(tmp_path):
    script = "assert not taper.opencl.is_available(); taper.ones(1).to('opencl')"
    message = python(script, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="")
    assert "device 'opencl' is not available" in message and "Install" in message


def test_an_index_out_of_range_is_an_error_on_the_host():
    table, good, bad = on_device((x(5, 3), torch.tensor([4, 0]), torch.tensor([1, 5])))
    with pytest.raises(IndexError, match="index 5 is out of range for dimension 0 of size 5"):
        table.index_select(0, bad)
    with taper.gpu.flags(defer_errors=True):
        table.index_select(0, bad)
        with pytest.raises(IndexError, match="index 5"):
            API.synchronize()
    assert torch.equal(to_torch(table.index_select(0, good)), x(5, 3)[[4, 0]])


def test_an_operator_with_no_kernel_runs_on_the_cpu_and_says_so_once():
    a = on_device(x(5))
    with pytest.raises(taper.Error, match="allow_fallback is off"):
        taper.special.airy_ai(a)
    with taper.gpu.flags(allow_fallback=True), warnings.catch_warnings(record=True, action="always") as said:
        for _ in range(2):
            assert_same_on_device(lambda t, a: t.special.airy_ai(a), x(5))
    assert len(said) == 1 and "airy_ai has no kernel" in str(said[0].message)
    assert taper.gpu.get_statistics().fallbacks["aten::special_airy_ai"] == 2


def test_the_allocator_reuses_blocks_and_survives_running_out():
    API.empty_cache()
    start, reserved = API.memory_allocated(), API.memory_reserved()
    API.reset_peak_memory_stats()
    address = taper.empty(2**18, device=DEVICE).data_ptr()
    assert taper.empty(2**18 - 9, device=DEVICE).data_ptr() == address
    assert (API.memory_allocated(), API.max_memory_allocated()) == (start, start + 2**20)
    assert API.memory_reserved() == reserved + 2**20
    with pytest.raises(taper.OutOfMemoryError):
        taper.empty(API.get_device_properties().total_memory, device=DEVICE)
    API.empty_cache()
    assert API.memory_reserved() == reserved


def test_streams_wait_for_events():
    a, side, start, end = on_device(torch.arange(5.0)), API.Stream(), API.Event(), API.Event()
    assert side != API.current_stream() == API.default_stream() and end.query()
    side.wait_stream(API.current_stream())
    with API.stream(side):
        assert API.current_stream() == side
        start.record()
        b = a
        for _ in range(200):
            b = b + a
        end.record()
    API.current_stream().wait_event(end)
    b.record_stream(API.current_stream())
    assert (b + a).tolist() == [202 * i for i in range(5)]
    assert end.query() and side.query() and start.elapsed_time(end) > 0


SCALED = "template <typename T> T scaled(T x, T y, T alpha) { return ::abs(x) + alpha * static_cast<T>(y); }"


def test_the_jiterator():
    scaled, (a, b) = taper.gpu.jiterator(SCALED, alpha=1), on_device((x(3, 1), indices(9, 4)))
    torch.testing.assert_close(to_torch(scaled(a, b, alpha=0.5)), x(3, 1).abs() + 0.5 * indices(9, 4))
    split = (
        "template <class U> void split(U x, U& whole, U& rest) { whole = std::floor(x); rest = x - whole; }"
    )
    whole, rest = to_torch(taper.cuda.jiterator._create_multi_output_jit_fn(split, 2)(a))
    assert torch.equal(whole, x(3, 1).floor()) and torch.equal(rest, x(3, 1) - whole)
    for call, message in (
        (lambda: scaled(a), "takes 3 tensors and numbers"),
        (lambda: scaled(a.cpu(), a.cpu()), "no tensor is on one"),
        (lambda: scaled(a.detach().requires_grad_(), a), "no gradient"),
        (lambda: taper.gpu.jiterator("x + 1"), "expected functions"),
        (lambda: taper.gpu.jiterator("T f(T x) { return nonsense; }")(a), "(?s)does not compile.*nonsense"),
    ):
        with pytest.raises(taper.Error, match=message):
            call()


def test_more_strides_than_a_kernels_parameters_hold():
    names = "abcdefghijklmnop"
    total = taper.gpu.jiterator(
        f"T total({', '.join(f'T {n}' for n in names)}) {{ return {' + '.join(names)}; }}"
    )
    tensors = [x(*[2] * 5, seed=i).movedim(0, i % 5) for i in range(16)]
    torch.testing.assert_close(to_torch(total(*on_device(tensors))), sum(tensors))


def test_kernels_are_kept_on_disk(tmp_path):
    def counts(**environment):
        script = (
            "a = taper.tensor([2.0, 3.0]).to(DEVICE); assert (a + a).tolist() == [4, 6]\n"
            "s = taper.gpu.get_statistics(); print(s.kernels_compiled, s.kernels_read)"
        )
        return python(script, **{"TAPER_KERNEL_CACHE": str(tmp_path)} | environment)

    assert (counts(), counts()) == ("1 0", "0 1")
    binary = next(path for path in tmp_path.glob("*/*") if path.suffix in (".bin", ".cubin", ".hsaco"))
    assert counts(TAPER_KERNEL_CACHE="", TAPER_KERNELS=str(binary.parent)) == "0 1"
    binary.write_bytes(binary.read_bytes()[:-1])
    assert counts() == "1 0"
    assert counts(TAPER_KERNEL_DEBUG="1") == "1 0" and len(list(tmp_path.glob("*-debug/taper_add-*"))) == 2


class Reader(nn.Module):
    """Has a gather, a convolution with a batch norm, pooling, a norm, products with epilogues, and state."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(9, 6), nn.LayerNorm(4), nn.Linear(4, 7)
        self.image = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(1, 2)
        )
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, ids):
        hidden = self.image(nn.functional.pad(self.table(ids), (1, 1)))
        return nn.functional.gelu(self.head(self.norm(hidden))) * self.calls.add_(1).sin()


def test_a_program_runs_and_is_replayed(tmp_path):
    module, ids = Reader().eval().requires_grad_(False), indices(9, 2, 3, 5)
    program = taper.load(save(tmp_path / "m.pt2", module, ids), device=DEVICE)
    assert {program.device, *(t.device for t in program.state_dict().values())} == {on_device(ids).device}
    for warmup, replays in ((2, 6), (5, 3), (None, 0)):
        counted, given = Counted(), on_device(ids)
        with taper.gpu.flags(graph_warmup=warmup):
            for call in range(8):
                given.copy_(on_device(ids.roll(call)))
                assert_close_to_largest(program(given), module(ids.roll(call)))
        assert counted.graph_replays == replays
    for _ in range(6):
        assert_close_to_largest(program(ids), module(ids))  # Inputs on the CPU are copied.
    with pytest.raises(IndexError, match="index 9"):
        program(torch.full_like(ids, 9))

    program.reset(), module.calls.zero_()
    program.state_dict()["head.bias"].copy_(on_device(module.head.bias.copy_(x(7))))
    assert_close_to_largest(program(ids), module(ids))
    program.save(tmp_path / "m.taper")
    expected = module(ids)
    assert_close_to_largest([taper.load(tmp_path / "m.taper")(ids), program.to("cpu")(ids)], [expected] * 2)


def mlp(library):
    layers = library.nn.Linear(6, 20), library.nn.Tanh(), library.nn.Linear(20, 5)
    return library.nn.Sequential(*layers)


@pytest.mark.parametrize(
    "optimizer",
    [
        "RMSprop(params, momentum=0.5, centered=True)",
        "Rprop(params)",
        *(
            pytest.param(f"{name}(params)", marks=pytest.mark.repeat)
            for name in "Adagrad Adadelta Adamax NAdam RAdam ASGD Adafactor".split()
        ),
        pytest.param("LBFGS(params, max_iter=2, line_search_fn='strong_wolfe')", marks=pytest.mark.repeat),
    ],
)
def test_an_optimizer_steps_as_in_pytorch(optimizer):
    def run(library, *params):
        made = eval(optimizer, vars(library.optim), {"params": [p.requires_grad_() for p in params]})

        def closure():
            made.zero_grad()
            (loss := sum((p * p * p * p).sum() for p in params)).backward()
            return loss

        for _ in range(3):
            made.step(closure)
        return [p.detach() for p in params]

    assert_same_on_device(run, x(9, 33), x(7))


def test_a_program_trains_as_in_pytorch(tmp_path):
    module, inputs, targets = mlp(torch), x(16, 6), x(16, 5)

    def losses(library, model, inputs, targets):
        optimizer = library.optim.AdamW(model.parameters(), lr=0.02)
        for _ in range(20):
            optimizer.zero_grad()
            (loss := library.nn.functional.mse_loss(model(inputs), targets)).backward()
            optimizer.step()
            yield loss.item()

    program = taper.load(save(tmp_path / "m.pt2", module, inputs), device=DEVICE).requires_grad_()
    actual = list(losses(taper, program, *on_device((inputs, targets))))
    assert actual == pytest.approx(list(losses(torch, module, inputs, targets)), rel=1e-3)
    assert actual[-1] < actual[0] / 2


def test_threads_share_a_program(tmp_path):
    module, results = mlp(torch).requires_grad_(False), {}
    program = taper.load(save(tmp_path / "m.pt2", module, x(16, 6)), device=DEVICE)

    def call(seed):
        with API.Stream():
            results[seed] = [program(x(16, 6, seed=seed)).cpu() for _ in range(10)]

    threads = [threading.Thread(target=call, args=[seed]) for seed in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for seed in range(3):
        assert_close_to_largest(results[seed], [module(x(16, 6, seed=seed))] * 10)


def test_the_profiler_sees_kernels(tmp_path):
    program = taper.load(save(tmp_path / "m.pt2", mlp(torch), x(16, 6)), device=DEVICE)
    activities = [taper.profiler.ProfilerActivity.CPU, taper.profiler.ProfilerActivity.CUDA]
    with taper.profiler.profile(activities=activities) as recorded, taper.gpu.flags(vendor_libraries=False):
        program(x(16, 6))
    recorded.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["name"] for e in events if e.get("cat") == "kernel"].count("taper_linear") == 2
    assert sum(row.self_device_time_total for row in recorded.key_averages()) > 0
    assert (
        report("bench", tmp_path / "m.pt2", "--device", DEVICE, "--runs", 5, TAPER_KERNEL_CACHE="")["runs"]
        == 5
    )
    profile = report("profile", tmp_path / "m.pt2", "--device", DEVICE, "--runs", 2, TAPER_KERNEL_CACHE="")
    assert profile["on_gpu"] and "machine" not in profile and 0 < profile["self_ms"] < profile["wall_ms"]


def test_attention_can_be_chosen():
    inputs = KERNELS["attention"][1:3]
    with sdpa_kernel(SDPBackend.MATH):
        counted = Counted()
        assert_same_on_device(lambda t, q, k: attend(t, k, k, k), *inputs)
        assert counted.launches > 0 and taper.gpu.settings.attention == "plain"
    wide = on_device(x(1, 1, 2, 300))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(taper.Error, match="at most 256 features"):
        attend(taper, wide, wide, wide)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(taper.Error, match="vendor's attention"):
        attend(taper, wide, wide, wide)


def test_settings_are_checked():
    for name, value, error in (
        ("benchmark_limit", -1, taper.Error),
        ("graph_warmup", 0, taper.Error),
        ("attention", "fast", ValueError),
        ("benchmarks", True, AttributeError),
    ):
        with pytest.raises(error):
            setattr(taper.gpu.settings, name, value)
    with taper.gpu.flags(benchmark=False):
        taper.backends.cudnn.benchmark = True
        assert taper.gpu.settings.benchmark


def test_cudnn_flags_leave_matrix_products_alone():
    cudnn, matmul = taper.backends.cudnn, taper.backends.cuda.matmul
    for both in (False, True):
        for changed, other in ((cudnn, matmul), (matmul, cudnn)):
            with taper.gpu.flags(allow_tf32=both):
                changed.allow_tf32 = not both
                assert (changed.allow_tf32, other.allow_tf32) == (not both, both)
                with taper.gpu.flags(allow_tf32=both):
                    assert changed.allow_tf32 == both
                assert changed.allow_tf32 != both
    assert not cudnn.allow_tf32 and not matmul.allow_tf32
    with taper.gpu.flags(vendor_convolutions=True):
        cudnn.enabled = False
        assert taper.gpu.settings.vendor_libraries and not taper.gpu.settings.vendor_convolutions


def test_a_product_does_not_differ_from_itself(tmp_path):
    def spread(a, b):
        return (a * b - (a * b).amin(-1, keepdim=True)).sqrt()

    inputs = x(64, 70), x(64, 70, seed=1)
    actual = to_torch(taper.load(save(tmp_path / "m.pt2", spread, *inputs), device=DEVICE)(*inputs))
    assert (actual.amin(-1) == 0).all()
    torch.testing.assert_close(actual, spread(*inputs))
    rest = taper.gpu.jiterator("T rest(T a, T b, T product) { return a * b - product; }")
    assert not to_torch(rest(*on_device((*inputs, inputs[0] * inputs[1])))).any()


@pytest.mark.parametrize(("arch", "endings"), [("sm_90", {".cu", ".cubin"}), ("gfx90a", {".hip", ".hsaco"})])
def test_compiling_ahead_of_time(arch, endings, tmp_path):
    path = save(tmp_path / "m.pt2", nn.Sequential(nn.Linear(6, 20), nn.Tanh()), x(16, 6))
    kernels = report("compile", path, "--arch", arch, "-o", tmp_path / "out")["kernels"]
    assert {name.partition("-")[0] for name in kernels} == {"taper_linear", "taper_epilogue"}
    files = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert files.keys() == {name + ending for name in kernels for ending in endings}
    assert all(b"\x7fELF" in text for name, text in files.items() if name.endswith((".cubin", ".hsaco")))
    refused = command("compile", path, "--arch", arch[:3] + "7777", "-o", tmp_path / "none", status=1)
    assert arch[:3] + "7777" in refused.stderr and not (tmp_path / "none").exists()
