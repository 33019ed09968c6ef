"""Layers, precisions, draws, random graphs and operators on a GPU. tools/test gpu runs these."""

import copy
import os
import pickle

import pytest
import scipy.stats
import torch

import architectures
import operator_checks
import taper
from gpu_device import DEVICE, on_device, on_the_device_alone  # noqa: F401
from oracle import assert_close_to_largest, data, save, to_taper, to_torch
from random_graph_checks import check_call
from random_graphs import RandomGraph
from training_table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def classifier(library):
    nn = library.nn
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 3)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_module_trains_and_resumes_as_in_pytorch(way, tmp_path):
    theirs, ours = classifier(torch), classifier(taper)
    ours.load_state_dict(to_taper(dict(theirs.state_dict())))
    batch = data(torch, 12, 1, 8, 8), torch.arange(12) % 3

    def losses(library, model, run, images, labels):
        kept = tmp_path / f"{library.__name__}.pt"
        for _ in range(2):
            optimizer = library.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
            if kept.exists():
                optimizer.load_state_dict(library.load(kept, weights_only=True))
            for _ in range(5):
                optimizer.zero_grad()
                (loss := library.nn.functional.cross_entropy(run(images), labels)).backward()
                library.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
                optimizer.step()
                yield loss.item()
            library.save(optimizer.state_dict(), kept)

    ours.to(DEVICE)
    actual = list(losses(taper, ours, taper.compile(ours) if way == "compiled" else ours, *on_device(batch)))
    assert actual == pytest.approx(list(losses(torch, theirs, theirs, *batch)), rel=1e-3)
    assert_close_to_largest(ours.state_dict()["1.running_var"], theirs[1].running_var)


@pytest.mark.parametrize(
    "form", ["bfloat16", "int8-dynamic", "int8-static", "int8-weight", "int4-weight", "int4-dynamic"]
)
def test_low_precision(form, tmp_path):
    """It is no further from float32 than twice what the CPU's plain operators are."""
    module, inputs = architectures.build("transformers/qwen3")
    path, packed = save(tmp_path / "m.pt2", module, *inputs), tmp_path / "m.taper"
    plain = taper.load(path, optimize=False, precision=form if form == "bfloat16" else None)
    (plain if form == "bfloat16" else taper.quantize(plain, form, [inputs])).save(packed)

    def error(**options):
        return (to_torch(taper.load(packed, **options)(*inputs)) - module(*inputs)).norm().item()

    assert 0 < error(device=DEVICE) < 2 * error(optimize=False)


def test_quantizing_a_program_that_is_there(tmp_path):
    x = data(torch, 4, 5)
    path = save(tmp_path / "m.pt2", torch.nn.Linear(5, 32), x)
    there = taper.quantize(taper.load(path, device=DEVICE), "int8-static", [(on_device(x),)])
    assert there.device == on_device(x).device
    assert_close_to_largest(there(x), to_torch(taper.quantize(taper.load(path), "int8-static", [(x,)])(x)))


@pytest.mark.parametrize("layer", ["LSTM", "GRU", "TransformerEncoderLayer"])
def test_a_layer_moves_with_its_gradients(layer):
    here = getattr(taper.nn, layer)(8, 2).eval()
    there, x = copy.deepcopy(here).to(DEVICE), data(taper, 3, 2, 8, grad=True)
    results = [here(x)[0], there(x.to(DEVICE))[0]]
    expected, actual = (
        taper.autograd.grad(y.sin().sum(), [x, *model.parameters()])
        for y, model in zip(results, (here, there))
    )
    assert [g.is_cpu for g in actual[:2]] == [True, False]
    torch.testing.assert_close(to_torch([results[1], *actual]), to_torch([results[0], *expected]))


def test_what_takes_any_tensor_takes_one_that_is_there(tmp_path):
    x = on_device(data(torch, 4, 3).double())
    assert taper.autograd.gradgradcheck(taper.sin, (x.detach().requires_grad_(),))
    (batch,) = next(iter(taper.utils.data.DataLoader(taper.utils.data.TensorDataset(x), 4)))
    taper.save({"x": x}, tmp_path / "x.pt")
    scale = taper.library.custom_op(
        "gpu::same", lambda x: x.numpy(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    with taper.gpu.flags(allow_fallback=True):
        copies = [batch, taper.tensor(x), copy.deepcopy(x), scale(x)]
    copies.append(taper.load(tmp_path / "x.pt", map_location=DEVICE)["x"])
    copies.append(pickle.loads(pickle.dumps(x)))
    assert all(t.device == x.device and taper.equal(t, x) for t in copies)


def test_control_flow_and_sizes_that_depend_on_data(tmp_path):
    def model(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return y[y > 0].sum() + torch.tensor([1.0, 2.0]) * torch.arange(2)

    x = data(torch, 4, 5)
    program = taper.load(save(tmp_path / "m.pt2", model, x), device=DEVICE)
    assert_close_to_largest([program(x), program(-x)], [model(x), model(-x)])


def test_autocast_is_for_the_devices_that_it_names():
    a = on_device(data(torch, 9, 9))
    with taper.autocast("cpu"):
        assert (a @ a).dtype == taper.float32
    with taper.autocast("cuda"):
        low, on_cpu = a @ a, a.cpu() @ a.cpu()
    assert (low.dtype, on_cpu.dtype) == (taper.float16, taper.float32)
    assert_close_to_largest(low.float(), to_torch(on_cpu), 2e-3)


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda t: t.uniform_(-1, 3), scipy.stats.uniform(-1, 4)),
        (lambda t: t.normal_(1, 2), scipy.stats.norm(1, 2)),
        (lambda t: t.exponential_(2), scipy.stats.expon(0, 0.5)),
        (lambda t: t.random_(3, 10**6), scipy.stats.uniform(3, 10**6)),
        (lambda t: t.bernoulli_(0.5) + taper.rand_like(t), scipy.stats.uniform(0, 2)),
        (lambda t: taper.dropout(t.fill_(0.5), 0.5, True) + taper.rand_like(t), scipy.stats.uniform(0, 2)),
        (lambda t: taper.randperm(t.numel(), device=t.device)[:5000], scipy.stats.uniform(0, 20_000)),
    ],
)
def test_draws_have_their_distribution_and_follow_the_seed(draw, distribution):
    def sample():
        return to_torch(draw(taper.empty(20_000, device=DEVICE)))

    taper.manual_seed(0)
    first, second = sample(), sample()
    taper.manual_seed(0)
    assert torch.equal(sample(), first) and not torch.equal(first, second)
    assert scipy.stats.kstest(first, distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("SEEDS", "0:12").split(":"))))
def test_random_graph(seed, tmp_path):
    graph = RandomGraph(seed)
    with torch.no_grad():
        path = save(tmp_path / "m.pt2", graph.eval(), *graph.inputs(), decompose=seed % 4 == 0)
    there = taper.load(path, device=DEVICE)
    # oneDNN's gelu(inf) is NaN, unlike PyTorch's own.
    with taper.gpu.flags(graph_warmup=1), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        for _ in range(4):
            inputs = graph.inputs()
            given, state = on_device(inputs), to_torch(there.state_dict()["state"])
            actual = to_torch([*there(*given), *given, there.state_dict()["state"]])
            check_call(graph, inputs, state, actual, DEVICE)
            del given


@pytest.mark.parametrize("name", sorted(name for name in ROWS if operator_checks.TABLE[name][1]))
def test_operator(name, monkeypatch):
    """The CPU's test of each operator that has a kernel there. PoCL compiles slowly, and gets fewer types."""
    left_out = (torch.float16, torch.int32, torch.int16, torch.int8) if DEVICE.startswith("opencl") else ()
    samplers = [sampler for sampler in operator_checks.samplers() if sampler.dtype not in left_out]
    monkeypatch.setattr(operator_checks, "samplers", lambda: samplers)
    monkeypatch.setattr(operator_checks, "to_taper", on_device)
    with taper.gpu.flags(allow_fallback=True):
        operator_checks.check_operator(name)
