"""The default dtype and the default device."""

import contextlib
import threading
import warnings

import pytest
import torch

import taper
from conformance import compare, public, suite
from conformance.calls import copied, tensors_in
from oracle import data, to_taper
from snippets import assert_alike, check_both_refuse, check_line, lines
from trial import load

SETUP = "n = t.arange(1, 7).view(2, 3); big = t.tensor([2**24 + 1]); x = n.float() / 7"


@contextlib.contextmanager
def default_dtype(name):
    for library in (torch, taper):
        library.set_default_dtype(getattr(library, name))
    try:
        yield
    finally:
        for library in (torch, taper):
            library.set_default_dtype(library.float32)


DTYPE_CALLS = """
t.get_default_dtype(), t.finfo().eps, t.tensor(0.1), t.tensor([]), t.as_tensor([0.1, 1]), t.Tensor([0.1]),
  t.Tensor(2).dtype
t.tensor([1]), t.tensor(np.float32(0.1)), t.tensor([x[0, 0], 0.1]), t.FloatTensor([0.1]), t.asarray([0.1])
t.zeros(2), t.ones(2), t.eye(2), t.full((2,), 0.1), t.full((2,), 1), t.empty(2).dtype, t.scalar_tensor(1)
t.arange(0, 1, 0.1), t.arange(3), t.linspace(0, 1, 4), t.logspace(0, 1, 3), t.linspace(x[0, 0], x[0, 1], 3),
  t.range(0, 1)
t.rand(2).dtype, t.randn(2).dtype, t.normal(0.0, 1.0, (2,)).dtype, t.randint(3, (2,)).dtype,
  t.randperm(2).dtype
t.hann_window(4), t.fft.fftfreq(4), t.empty_strided((2,), (1,)).dtype, t.tril_indices(2, 2)
t.zeros(2, dtype=t.float32), t.zeros_like(x), t.full_like(n, 0.5), x.new_ones(1),
  t.zeros(2, out=t.empty(0).float())
n * 0.1, 0.1 + n, n / 7, 1 / n, n / n, n // 2, n // 0.7, n % 0.7, n - 1, n**0.5, 1.1**n, (n > 2) * 0.1,
  n[0, 0] * 0.1
x * 0.1, x[0, 0] * 0.1, n * x, n * x[0, 0], x / n, x.half() + 0.1
t.mul(n, 0.1), t.div(n, 7), t.div(n, 2, rounding_mode="floor"), t.add(0.1, 2), t.true_divide(1, 3),
  n.clamp(max=2.1)
n.sin(), n.sqrt(), n.sigmoid(), n.reciprocal(), t.atan2(n, n + 1), t.xlogy(0.1, n), n.logsumexp(1), n.sum(),
  n.abs()
t.where(n > 2, 0.1, 0), t.where(n > 2, 1, 0), t.where(n > 2, n, 0.1), t.where(n > 2, x, 0.1)
(n > 2).masked_fill(n > 4, 0.0), t.full_like(n > 0, 0.5), n.float(), n.to(t.float32), n.type_as(x),
  n.view(t.float64).dtype
t.result_type(n, 0.1), t.result_type(x, 0.1), t.result_type(1, 0.1), t.sin(n, out=t.empty(0))
t.sparse_coo_tensor([[0]], [0.1]), n.to_sparse() / 7
"""
# PyTorch gives complex32 for these under float16, or lacks the kernel.
FLOAT64_CALLS = """
t.tensor(0.1j), n * 0.1j, t.full((1,), 0.1j), t.linspace(0, 1j, 3), x * 1j, t.fft.fft(n), t.result_type(n, 1j)
big > 2**24 + 0.5, big == 2.0**24, t.lt(big, 2**24 + 1.5), t.cov(n), t.trapezoid(n), t.gradient(n), t.angle(n)
"""


@pytest.mark.parametrize(
    ("name", "line"),
    [(name, line) for name in ("float64", "float16") for line in lines(DTYPE_CALLS)]
    + [("float64", line) for line in lines(FLOAT64_CALLS)],
)
def test_call(name, line):
    with default_dtype(name):
        check_line(line, SETUP)


def test_every_operator_on_integers_gives_pytorchs_dtypes():
    compared = 0
    for name, entry in suite.ENTRIES.items():
        if (
            torch.int64 not in entry.supported_dtypes("cpu")
            or name[0] == "_"
            or (name, "python") in suite.known_failures()
        ):
            continue
        with warnings.catch_warnings(action="ignore"):
            sample = next(iter(entry.sample_inputs("cpu", torch.int64)))
            arguments = (sample.input, *sample.args), sample.kwargs
            with default_dtype("float64"):
                call = next(public.calls(entry, arguments), None)
                if call is None:
                    continue
                theirs = tensors_in(call.theirs(copied(arguments)))
                with contextlib.suppress(*compare.REFUSALS):
                    ours = tensors_in(call.ours(copied(arguments, "cpu")))
                    assert [x.dtype for x in ours] == [to_taper(x.dtype) for x in theirs], name
                    compared += 1
    assert compared > 400


LAYERS = """
nn.Linear(2, 3)
nn.Conv2d(1, 2, 3)
nn.BatchNorm1d(2)
nn.Embedding(3, 2)
nn.LSTM(2, 3)
nn.PReLU()
nn.RMSNorm(3)
nn.Transformer(4, 2, 1, 1, 8)
"""


@pytest.mark.parametrize("layer", lines(LAYERS))
def test_layers_have_the_default_dtype(layer):
    with default_dtype("float64"):
        check_line(f"{{name: weight.dtype for name, weight in {layer}.state_dict().items()}}")


def test_training_follows_pytorch():
    line = """
model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
for p in model.parameters():
    p.data = t.linspace(-1, 1, p.numel()).sin().view(p.shape)
optimizer = t.optim.Adam(model.parameters(), 0.1, eps=1e-3)
for step in range(3):
    optimizer.zero_grad()
    F.cross_entropy(model(t.arange(12).view(4, 3).cos() * 0.3), t.tensor([0, 1, 1, 0])).backward()
    optimizer.step()
dict(model.state_dict())
"""
    with default_dtype("float64"):
        check_line(line, tolerance=1e3)


def makes_floats(x, n):
    return x * torch.arange(3) / 7, n / 7, n.sqrt() * 0.1, torch.ones(2), torch.where(n > 1, 0.1, 0.2)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_loaded_program_computes_what_was_exported(optimize):
    inputs = data(torch, 3), torch.arange(3)
    expected = makes_floats(*inputs)
    program = load(makes_floats, *inputs, optimize=optimize)
    with default_dtype("float64"):
        results = program(*to_taper(inputs))
    assert_alike(results, expected)


def test_a_compiled_function_follows_a_change_of_the_default():
    function = taper.compile(lambda n: (n / 7 + taper.ones(1)).sum())
    for name in ("float32", "float64", "float32"):
        with default_dtype(name):
            for _ in range(3):
                assert_alike(function(taper.arange(100_000)), (torch.arange(100_000) / 7 + 1).sum())


DEVICE_CALLS = """
t.get_default_device(), t.zeros(2), t.arange(3), t.rand(2), t.tensor([1]), t.as_tensor([1.5]), t.eye(2)
t.zeros(2, device="cpu"), t.ones_like(x), x.new_ones(2), t.tensor([1], device="cpu"), x + 1, t.Tensor([1])
nn.Linear(2, 3).weight, nn.BatchNorm1d(2).running_mean, nn.Embedding(3, 2).weight
x[0] = 2; x[[1], [0, 2]] = 5.0; x
"""


@pytest.mark.parametrize("line", lines(DEVICE_CALLS))
def test_default_device(line):
    *statements, last = line.split("; ")
    body = "; ".join([*statements, f"results = {last}"])
    check_line(f"with t.device('meta'): {body}\nresults, t.zeros(1)", SETUP)
    check_line(
        f"t.set_default_device('meta')\ntry: {body}\nfinally: t.set_default_device(None)\nresults", SETUP
    )


def test_the_default_device_belongs_to_a_thread():
    seen = []
    for library in (torch, taper):
        with library.device("meta"):
            thread = threading.Thread(target=lambda t=library: seen.append(t.zeros(1).device.type))
            thread.start()
            thread.join()
    assert seen == ["cpu", "cpu"]


def test_the_older_way_to_set_the_default():
    check_line(
        "t.set_default_tensor_type(t.DoubleTensor); x = t.ones(1);"
        "t.set_default_tensor_type('torch.FloatTensor'); x, t.ones(1)"
    )


@pytest.mark.parametrize(
    "line", ["t.set_default_dtype(t.int64)", "t.set_default_dtype(t.cfloat)", "t.set_default_device('disk')"]
)
def test_refusal(line):
    check_both_refuse(line)
