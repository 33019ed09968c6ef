"""What the tests run on the mocks of tests/support/vendors: `gpu_scenarios.py SCENARIO...`.

It does not import PyTorch, so the CPU gives the expected values. The scenarios for ranks also run on OpenCL.
"""

import contextlib
import ctypes
import os
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np

import taper
import taper.distributed as dist
from ranks import join, refused, same, values
from taper.distributed import checkpoint
from taper.nn import functional as F
from taper.nn.parallel import DistributedDataParallel

KIND = os.environ["DEVICE"]
API = getattr(taper, KIND)
DEVICE = f"{KIND}:{1 if 'MOCK' in os.environ else 0}"  # Not the one that a new thread has.
MOCK = ctypes.CDLL(os.environ["MOCK"]) if "MOCK" in os.environ else None
DIGITS = Path(__file__).parents[2] / "examples/digits/digits.pt2"
CONVOLVE = "cudnnBackendExecute" if KIND == "cuda" else "run_solution"


@contextlib.contextmanager
def calls(**expected):
    """The mock's counts grow by just so much in the block."""
    before = {name: MOCK.mock_count(name.encode()) for name in expected}
    yield
    grown = {name: MOCK.mock_count(name.encode()) - count for name, count in before.items()}
    assert grown == expected, grown


def agrees(function, *inputs, tolerance=0.0):
    actual = function(*(t.to(DEVICE) for t in inputs))
    assert actual.device == DEVICE
    np.testing.assert_allclose(actual.cpu().double(), function(*inputs).double(), tolerance, tolerance)


def basics():
    host = MOCK.mock_device()
    properties = API.get_device_properties(1)
    architecture = f"sm_{os.environ.get('MOCK_CAPABILITY', 90)}" if KIND == "cuda" else "gfx90a"
    assert (API.device_count(), properties.name, properties.architecture) == (2, "Mock 1", architecture)
    assert (properties.total_memory, properties.multi_processor_count) == (2**30, 3)
    x = values(0, 600).to(DEVICE)
    same((x + x).to(f"{KIND}:0").cpu(), values(0, 600) * 2)
    assert MOCK.mock_device() == host, "the host program's device has changed"


def driver():
    basics()
    x = values(0, 600).to(DEVICE)
    thread = threading.Thread(target=lambda: x.copy_(x + x))
    thread.start(), thread.join()
    side, start, end = API.Stream(DEVICE), API.Event(enable_timing=True), API.Event(enable_timing=True)
    start.record(API.current_stream(DEVICE))
    doubled = x + x
    end.record(API.current_stream(DEVICE))
    assert not end.query()
    side.wait_event(end)
    with API.stream(side):
        twice = doubled + doubled
        assert not side.query()
        same(twice.cpu(), values(0, 600) * 8)
    assert side.query() and end.query() and start.elapsed_time(end) == 0.002  # A step takes a microsecond.

    # The driver runs out first. Kept blocks go back, and a failure is not left for a library to find.
    for size in (2**25, 2**25 + 2**23):
        taper.empty(size, device=DEVICE)
    with refused("out of memory"):
        taper.empty(2**27, device=DEVICE)


def kernel_files():
    before = taper.gpu.get_statistics()
    basics()
    after = taper.gpu.get_statistics()
    print(
        "compiled",
        after.kernels_compiled - before.kernels_compiled,
        "read",
        after.kernels_read - before.kernels_read,
    )


def products():
    def by(count, function, *shapes, dtype=taper.float32):
        with calls(gemm=count):
            agrees(function, *(values(i, *shape, dtype=dtype) for i, shape in enumerate(shapes)))

    for dtype in (taper.float32, taper.float64, taper.float16):
        by(1, taper.mm, (3, 4), (4, 5), dtype=dtype)
    by(1, lambda a, b: a.mT @ b, (4, 3), (4, 5)), by(1, F.linear, (2, 3, 4), (5, 4))
    by(1, lambda a, b: a[1:, 1:] @ b[:, :2], (4, 5), (4, 5))
    for m, k, n in ((1, 4, 5), (3, 1, 5), (3, 4, 1)):
        by(1, taper.bmm, (2, m, k), (2, k, n)), by(1, lambda a, b: a.mT @ b.mT, (2, k, m), (2, n, k))
    by(1, lambda a, b: taper.bmm(a.expand(6, 3, 4), b), (1, 3, 4), (6, 4, 5))
    by(2, lambda a, b: a.transpose(1, 2) @ b, (2, 3, 7, 4), (2, 7, 4, 5))
    by(0, lambda a, b: a[::2, ::2] @ b, (6, 8), (4, 5))
    by(1, taper.mm, (3, 4), (4, 5), dtype=taper.bfloat16)  # The mock refuses, and Taper's kernel runs.
    with calls(tf32=1), taper.gpu.flags(allow_tf32=True):
        by(1, taper.mm, (3, 4), (4, 5)), by(1, taper.mm, (3, 4), (4, 5), dtype=taper.float64)
    with calls(tf32=0):
        by(1, taper.mm, (3, 4), (4, 5))
    with taper.gpu.flags(vendor_libraries=False):
        by(0, taper.mm, (3, 4), (4, 5))
    with calls(tf32=0), taper.gpu.flags(convolution_tf32=True, vendor_convolutions=False):
        by(1, taper.mm, (3, 4), (4, 5))
    with calls(tf32=1), taper.gpu.flags(matmul_tf32=True):
        by(1, taper.mm, (3, 4), (4, 5))


def factorizations():
    for count, dtype in ((1, taper.float32), (3, taper.float32), (1, taper.float64), (3, taper.float64)):
        root = values(0, count, 4, 4, dtype=dtype)
        with calls(factorize=1), API.stream(API.Stream(DEVICE)) if count == 3 else contextlib.nullcontext():
            agrees(lambda a: taper.linalg.cholesky_ex(a)[0], root @ root.mT + taper.eye(4), tolerance=1e-5)
    bad = taper.stack([taper.eye(4), taper.diag(taper.tensor([1.0, 1.0, -1.0, 1.0]))])
    assert taper.linalg.cholesky_ex(bad.to(DEVICE))[1].tolist() == [0, 3]


def convolutions():
    def twice(function, *shapes):
        """The second time, it calls just the way that was chosen."""
        inputs = [values(i, *shape) for i, shape in enumerate(shapes)]
        agrees(function, *inputs)
        with calls(**{CONVOLVE: 1}):
            agrees(function, *inputs)

    def weight_gradient(x, w, dy):
        y = F.conv2d(x, w := w.detach().requires_grad_(), None, (2, 1), (1, 0), (1, 2), 2)
        return taper.autograd.grad(y, w, dy)[0]

    last = {"memory_format": taper.channels_last}
    twice(lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 0), (1, 2), 2), (2, 4, 5, 6), (6, 2, 3, 2))
    twice(lambda x, w: F.conv2d(x.contiguous(**last), w), (2, 3, 4, 4), (2, 3, 2, 2))
    twice(lambda x, w: F.conv2d(x[1:].view(1, 1, 3, 4), w), (13,), (2, 1, 2, 2))
    twice(lambda x, w: F.conv1d(x, w, None, 2, 1), (2, 3, 6), (2, 3, 2))
    twice(F.conv3d, (1, 2, 3, 3, 3), (2, 2, 2, 1, 2))
    inputs = values(0, 2, 4, 5, 6), values(1, 6, 2, 3, 2), values(2, 2, 6, 3, 4)
    agrees(weight_gradient, *inputs)
    with calls(**{CONVOLVE: 2}):
        agrees(weight_gradient, *inputs)

    # Way 0 fails, way 1 finds no memory, and of the others the last is the fastest. A timed one runs twice.
    for size, (settings, runs) in enumerate(
        (
            ({}, (1, 0, 0)),
            ({"benchmark": True}, (2, 2, 3)),
            ({"benchmark": True, "benchmark_limit": 0}, (2, 2, 3)),
            ({"benchmark": True, "benchmark_limit": 2}, (2, 3, 0)),
            ({"benchmark": True, "immediate": True}, (1, 0, 0)),
        )
    ):
        with (
            taper.gpu.flags(**settings),
            calls(**{"algorithm 7": 0, "algorithm 8": 0}),
            calls(tf32=0, **{f"algorithm {i}": n for i, n in enumerate((1, 0, *runs))}),
        ):
            agrees(F.conv2d, values(0, 1, 1, 2, 2 + size), values(1, 1, 1, 2, 2))
    has_tf32 = int(os.environ["MOCK_VERSION"]) > 6
    for size, (settings, counts) in enumerate(
        (
            ({"allow_tf32": True}, {"tf32": has_tf32}),
            ({"convolution_tf32": True}, {"tf32": has_tf32}),
            ({"allow_tf32": True, "convolution_tf32": False}, {"tf32": 0}),
            ({"matmul_tf32": True}, {"tf32": 0}),
            ({"allow_fast_convolutions": True}, {"algorithm 7": 1}),
            ({"vendor_convolutions": False}, {CONVOLVE: 0}),
        )
    ):
        with taper.gpu.flags(**settings), calls(**counts):
            agrees(F.conv2d, values(0, 1, 1, 3, 2 + size), values(1, 1, 1, 2, 2))


def attention():
    q, k, v = ((values(i, 1, 5, heads, 8) / 4).half() for i, heads in enumerate((4, 2, 2)))

    def attend(*qkv, **options):
        return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in qkv), enable_gqa=True, **options)

    with taper.gpu.flags(attention="vendor"):
        with refused("the vendor's attention was chosen, but .* has none"):
            attend(*(t.to(DEVICE, taper.float32 if KIND == "cuda" else taper.float16) for t in (q, k, v)))
        for options in ({}, {"is_causal": True}, {"scale": 2.0}) if KIND == "cuda" else ():
            with calls(cudnnBackendExecute=1):
                agrees(lambda *qkv, options=options: attend(*qkv, **options), q, k, v, tolerance=1e-3)


def graphs():
    on_cpu, on_gpu = taper.load(DIGITS), taper.load(DIGITS, device=DEVICE)
    before = taper.gpu.get_statistics().graph_replays
    x = taper.empty(2, 1, 16, 16, device=DEVICE)
    done = threading.Event()

    def wait_for_all_streams():
        while not done.wait(0.0002):
            API.synchronize(DEVICE)

    (other := threading.Thread(target=wait_for_all_streams, daemon=True)).start()
    with taper.gpu.flags(graph_warmup=1), taper.no_grad():
        for step in range(6):
            x.copy_(given := values(step, *x.shape))
            np.testing.assert_allclose(on_gpu(x).cpu(), on_cpu(given), 1e-4, 1e-4)
            if step == 3:  # A graph keeps its memory.
                API.empty_cache()
    done.set(), other.join()
    print("replays", min(taper.gpu.get_statistics().graph_replays - before, 2))


def without_libraries():
    with warnings.catch_warnings(record=True, action="always") as said, calls(gemm=0):
        agrees(lambda a: a @ a @ a, values(0, 3, 3))
    print(len(said), "warned:", *(warning.message for warning in said))


def on_both(collective, *inputs):
    """It changes tensors on the GPU as it does those on the CPU. Work before it has not been waited for."""
    expected = [t.clone() for t in inputs]
    actual = [taper.empty_like(t, device=DEVICE).copy_(t.to(DEVICE)) for t in inputs]
    collective(*expected), collective(*actual)
    for a, e in zip(actual, expected, strict=True):
        same(a.cpu(), e)


def collectives():
    rank, size = join()
    by_ring = dist.get_backend() in ("nccl", "rccl")
    one, many, other = values(rank, 2, 3), values(rank + 5, size, 2, 3), values(rank + 9, size, 2, 3)

    def through(name, collective, *inputs):
        with calls(**{name: int(by_ring)}) if MOCK else contextlib.nullcontext():
            on_both(collective, *inputs)

    for dtype in taper.dtype:
        for name in ("SUM", "PRODUCT", "MIN", "MAX", "BOR"):
            if (name[0] == "M" and dtype.is_complex) or (name == "BOR" and dtype != taper.int32):
                continue
            is_staged = "int16" in dtype.name or name == "BOR" or (dtype.is_complex and name != "SUM")
            with calls(reduce=int(by_ring and not is_staged)) if MOCK else contextlib.nullcontext():
                t = one.to(dtype) * (1 + 2j) if dtype.is_complex else one.to(dtype)
                on_both(lambda t, name=name: dist.all_reduce(t, dist.ReduceOp[name]), t)
    through("reduce", lambda t: dist.all_reduce(t.mT, dist.ReduceOp.AVG), one * size)
    through("reduce", lambda t: dist.reduce(t, size - 1), one)
    through(
        "reduce", lambda t, parts: dist.reduce_scatter_tensor(t, parts, dist.ReduceOp.AVG), one, many * size
    )
    through("ncclBroadcast", lambda t: dist.broadcast(t.mT, size - 1), one)
    through("ncclGroupEnd", lambda whole, t: dist.all_gather_into_tensor(whole, t), many, one)
    through("ncclGroupEnd", lambda t, all: dist.gather(t, all.unbind() if rank == 0 else None), one, many)
    through("ncclGroupEnd", lambda t, all: dist.scatter(t, all.unbind() if rank == 0 else None), one, many)
    through("ncclGroupEnd", dist.all_to_all_single, many, other)
    through("ncclGroupEnd", lambda t: dist.all_to_all_single(t, t), many)
    on_both(dist.all_reduce, one[:0])

    def ring(sent, received):
        works = [dist.isend(sent, (rank + 1) % size), dist.irecv(received, (rank - 1) % size)]
        assert all(work.wait() for work in works)

    on_both(ring, many, other)
    ends = dist.new_group([0, size - 1])
    on_both(lambda t: dist.all_reduce(t, group=ends), one)
    dist.all_gather_object(objects := [None] * size, one.to(DEVICE))
    same(objects[0], values(0, 2, 3))
    with refused("must be on one device"):
        dist.all_gather_into_tensor(many, one.to(DEVICE))
    if by_ring:
        with refused(f"GPU in the group is {DEVICE}"):
            dist.all_reduce(one.to(f"{KIND}:0"))
    with calls(ncclCommDestroy=by_ring * (1 + (rank in (0, size - 1)))) if MOCK else contextlib.nullcontext():
        dist.destroy_process_group()


class Scales(taper.nn.Module):
    """Only rank 0 uses `rare`, and none uses `idle`."""

    def __init__(self, seed):
        super().__init__()
        for i, name in enumerate(("first", "second", "rare", "idle")):
            setattr(self, name, taper.nn.Parameter(values((seed, i), 5)))
        self.register_buffer("shift", values(seed, 5))

    def forward(self, x):
        y = (x * self.first + self.shift) * self.second
        return y * self.rare if dist.get_rank() == 0 else y


def replicas():
    rank, _ = join()
    for bucket_cap_mb in (25, 0):
        on_cpu = DistributedDataParallel(Scales(rank), bucket_cap_mb=bucket_cap_mb)
        model = DistributedDataParallel(
            Scales(rank).to(DEVICE), [int(DEVICE[-1])], bucket_cap_mb=bucket_cap_mb
        )
        for step in range(3):
            for each in (on_cpu, model):
                if step == 2:
                    each.zero_grad()
                y = each(values((rank, step), 5))
                y.backward(values(7, 5).to(y.device))
            assert model.module.idle.grad is None
            for name in ("first", "second", "rare"):
                same(getattr(model.module, name).grad.cpu(), getattr(on_cpu.module, name).grad)
    for each in (on_cpu, model):
        dist.optim.ZeroRedundancyOptimizer(each.parameters(), taper.optim.SGD, lr=1).step()
    same(model.module.second.cpu(), on_cpu.module.second)
    checkpoint.save({"model": model}, checkpoint_id="latest")
    checkpoint.load(
        {"model": (later := DistributedDataParallel(Scales(9).to(DEVICE)))}, checkpoint_id="latest"
    )
    same(later.module.first.cpu(), on_cpu.module.first)
    with refused("names 7"):
        DistributedDataParallel(Scales(rank).to(DEVICE), [7])
    dist.destroy_process_group()


def fault():
    """The environment says what goes wrong."""
    rank, _ = join(os.environ.get("SECONDS", 120))
    t = values(0, 3).to("cpu" if rank == 1 and "ON_CPU" in os.environ else DEVICE)
    start = time.monotonic()
    try:
        dist.all_reduce(t)
    except taper.Error as error:
        print(error)
    API.synchronize(DEVICE)  # No kernel is left waiting.
    assert time.monotonic() - start < 20


ARCHITECTURE, ENDING = ("sm_90", ".cubin") if KIND == "cuda" else ("gfx90a", ".hsaco")


def compile_body(body, architecture=ARCHITECTURE):
    return taper._C._gpu.compile_body("k", body, architecture)


def compiler_errors():
    assert compile_body("KERNEL k(GLOBAL float* x) { x[THREAD] = 1; }") > 0
    with refused(rf"(?s)k does not compile for {ARCHITECTURE}.*error.*oops"):
        compile_body("KERNEL k() { oops; }")
    for unknown in (ARCHITECTURE[:3] + "999", ARCHITECTURE[:3], ARCHITECTURE + ":xnack+"):
        with refused(r"does not know the architecture|invalid value"):
            compile_body("KERNEL k() {}", unknown)


def line_tables():
    for debug in (False, True):
        folder = Path(f"kept-{debug}").absolute()
        with taper.gpu.flags(debug=debug):
            (name,) = taper.gpu.compile("m.pt2", ARCHITECTURE, folder)
        binary = (folder / (name + ENDING)).read_bytes()
        # Clang writes a path in two parts if it begins as the current folder does.
        assert (b".debug_line" in binary, folder.name.encode() in binary) == (debug, debug)
        assert KIND == "cuda" or b"amdhsa--gfx90a" in binary  # By which the driver knows one for its device.


def works_or_is_refused(work):
    """Only Debian 12's ROCm is refused beside OpenCL."""
    try:
        work()
    except taper.Error as error:
        assert KIND == "hip" and "cannot share a process" in str(error), error


def opencl_afterwards():
    works_or_is_refused(taper.opencl.synchronize)


def opencl_first():
    taper.opencl.synchronize()
    works_or_is_refused(lambda: compile_body("KERNEL k() {}"))


if __name__ == "__main__":
    taper.gpu.settings.allow_fallback = False
    for scenario in sys.argv[1:]:
        globals()[scenario]()
    print("passed;", flush=True)
