"""Fake tensors: beside PyTorch's, and beside the memory that a real device takes."""

import gc
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import taper
from conformance import compare, public, suite
from conformance.calls import Mismatch, copied, tensors_in
from gpu_device import API, DEVICE
from snippets import REFUSALS, lines, run
from trees import tree_leaves, tree_map_only
from trial import load, python

MODES = {torch: FakeTensorMode, taper: taper._subclasses.fake_tensor.FakeTensorMode}
SETUP = "x, y, c = t.empty(4, 6, device='cuda'), t.empty(4, 6, device='cuda:1'), t.empty(4, 6)"


def described(results):
    leaves = tree_leaves(results)
    return [(tuple(x.shape), str(x.dtype)[6:], str(x.device), x.requires_grad) for x in leaves]


# A PyTorch without CUDA takes only some calls on a fake GPU.
CALLS = """
x, y, c, t.zeros(3, dtype=t.int8, device="cuda"), t.arange(5, device="cuda:1"), t.empty(2, device="meta")
x + 1, y * y, c.sin(), x @ x.t(), x.sum(1), t.cat([x, x]), x.view(-1), x.t(), t.softmax(x, 1), x.sort(), x > 0
x * c.sum(), t.empty_like(y), x.new_ones(2), t.zeros_like(c, device="cuda"), x.add_(1), t.where(x > 0, x, 0.0)
F.conv2d(x.view(1, 1, 4, 6), t.empty(3, 1, 3, 3, device="cuda"), padding=1), F.layer_norm(y, (6,)),
  F.dropout(x)
m = nn.Linear(6, 2); m(c).sum().backward(); m.weight, m.weight.grad
t.empty(2**20, 2**20, device="cuda").mul(2)
"""


@pytest.mark.parametrize("line", lines(CALLS))
def test_shapes_and_devices_are_pytorchs(line):
    found = []
    for library, mode in MODES.items():
        with mode():
            results = run(line, library, SETUP)
        found.append(described(results))
    assert found[0] == found[1]
    assert all(x.is_meta or isinstance(x, taper.fake.FakeTensor) for x in tree_leaves(results))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x + c", "must be on one device, but are on cuda:0 and cpu"),
        ("x * y", "must be on one device, but are on cuda:0 and cuda:1"),
        ("t.cat([x, c])", "must be on one device"),
        ("nn.Linear(6, 2)(x)", "must be on one device"),
        ("x @ x", "inner sizes differ"),
        ("x.sum().item()", "a fake tensor has none"),
        ("bool(c.sum() > 0)", "a fake tensor has none"),
        ("x.nonzero()", "a fake tensor has none"),
        ("c.numpy()", "a fake tensor has none"),
        ("x.tolist()", "a fake tensor has none"),
    ],
)
def test_refusal(line, message):
    with FakeTensorMode(), pytest.raises(REFUSALS):
        run(line, torch, SETUP)
    with taper.fake.FakeTensorMode(), pytest.raises(taper.Error, match=message):
        run(line, taper, SETUP)


def test_real_tensors_take_part_and_keep_their_values():
    real = taper.ones(3)
    with taper.fake.FakeTensorMode() as mode:
        fake = mode.from_tensor(real.expand(2, 3))
        assert (fake.stride(), fake.device, (real * 2).tolist()) == ((0, 1), "cpu", [2, 2, 2])
        assert all(map(taper.fake.is_fake, (fake + real, real.cuda(), taper.tensor([1], device="cuda"))))
        for write in (
            real.copy_,
            real.add_,
            lambda values: real.index_put_((taper.tensor([0, 1, 2]),), values),
        ):
            with pytest.raises(taper.Error, match="fake"):
                write(fake[0])
    assert real.tolist() == [1, 1, 1] and not taper.fake.is_fake(taper.ones(1))
    assert repr(fake + 1) == "tensor(..., shape=[2, 3], dtype=float32, device='cpu', fake=True)"


def test_memory_is_counted_by_device_and_by_mode():
    with taper.fake.FakeTensorMode() as mode:
        kept = taper.empty(2**30, device="cuda")
        views = kept[1:], kept.view(2, -1), kept.add_(1)
        (kept * 2).to("cuda:1").cpu()
        with taper.fake.FakeTensorMode() as inner:
            taper.empty(256, device="cuda")
        assert (taper.cuda.memory_allocated(), taper.cuda.max_memory_allocated(1)) == (2**32, 2**32)
    assert mode.peak_memory() == {"cpu": 2**32, "cuda:0": 2**33, "cuda:1": 2**32}
    assert inner.peak_memory() == {"cuda:0": 1024}
    mode.reset_peak_memory()
    del kept, views
    assert (mode.current_memory()["cuda:0"], mode.peak_memory()["cuda:0"]) == (0, 2**32)


def small_network(nn):
    return nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 10))


def train(model, device):
    optimizer = taper.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        scores = model(taper.ones(32, 64, device=device))
        taper.nn.functional.cross_entropy(
            scores, taper.zeros(32, dtype=taper.int64, device=device)
        ).backward()
        optimizer.step()


@pytest.mark.parametrize("kind", ["module", "program"])
def test_the_peak_is_that_of_a_real_device(kind):
    def made():
        if kind == "module":
            return small_network(taper.nn)
        return load(small_network(torch.nn), torch.ones(32, 64)).requires_grad_()

    model = made()
    with taper.fake.FakeTensorMode() as mode:
        train(model.to(DEVICE), DEVICE)
    gc.collect()
    before = API.memory_allocated()
    API.reset_peak_memory_stats()
    train(made().to(DEVICE), DEVICE)
    assert mode.peak_memory()[f"{DEVICE}:0"] == pytest.approx(API.max_memory_allocated() - before, rel=0.02)


LARGE_JOB = """
import taper
from taper import nn
with taper.fake.FakeTensorMode() as mode, taper.device("cuda"):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True), 32)
    nn.init.trunc_normal_(model.layers[0].linear1.weight)
    optimizer = taper.optim.AdamW(model.parameters())
    with taper.autocast("cuda", taper.bfloat16):
        model(taper.randn(4, 2048, 4096)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
weights = sum(p.nbytes for p in model.parameters())
pages = open("/proc/self/statm").read().split()[1]
print(weights, mode.current_memory()["cuda:0"], mode.peak_memory()["cuda:0"], pages)
"""


def test_a_job_of_a_hundred_gigabytes_takes_none():
    result = python("-c", LARGE_JOB)
    assert result.returncode == 0, result.stderr
    weights, held, peak, pages = map(int, result.stdout.split())
    assert held == pytest.approx(4 * weights, rel=0.001) and peak >= held > 1e11 and pages < 50_000


def test_a_program_a_compiled_function_and_a_custom_operator_run():
    @taper.library.custom_op("fake_test::halve", mutates_args=())
    def halve(x: taper.Tensor) -> taper.Tensor:
        return taper.from_numpy(x.numpy()[::2].copy())

    halve.register_fake(lambda x: x[::2].clone())
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU())
    compiled = taper.compile(lambda x: (x * 2).sin())
    programs = {device: load(layers, torch.ones(2, 3, 8, 8), vary=[[0]]) for device in ("cpu", "cuda:1")}
    for device, program in programs.items():
        with taper.fake.FakeTensorMode():
            program.to(device)
            results = [halve(compiled(program(taper.empty(1000, 3, 8, 8, device=device)))) for _ in range(3)]
        assert described(results) == [((500, 4, 6, 6), "float32", device, False)] * 3
    assert compiled(taper.zeros(1000, 4, 6, 6)).sum().item() == 0


def test_every_operator_that_takes_meta_tensors_takes_fake_ones():
    failures = []
    for name, entry in suite.ENTRIES.items():
        if name.rpartition(".")[2][0] == "_" or (name, "python") in suite.known_failures():
            continue
        with warnings.catch_warnings(action="ignore"):
            sample = next(iter(entry.sample_inputs("cpu", suite.usual_dtype(entry))))
            arguments = (sample.input, *sample.args), sample.kwargs
            call = next(public.calls(entry, arguments), None)
            if call is None:
                continue
            real = copied(arguments, "cpu")
            real[1].pop("device", None)
            try:
                expected = tensors_in(call.ours(tree_map_only(taper.Tensor, lambda x: x.to("meta"), real)))
            except (Mismatch, *compare.REFUSALS):
                continue
            with taper.fake.FakeTensorMode():
                try:
                    results = tensors_in(call.ours(tree_map_only(taper.Tensor, taper.Tensor.cuda, real)))
                    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]
                except (AssertionError, *compare.REFUSALS) as error:
                    failures.append(f"{name}: {error}")
    assert failures == []
