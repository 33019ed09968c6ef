"""Transforms of loaded programs, and programs whose models call transforms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import taper
from oracle import assert_close_to_largest, data, save, to_taper

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8)
        self.attention, self.head = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(32, 3)

    def forward(self, x):
        h = F.silu(self.norm(self.conv(x)), inplace=True).flatten(2).mT
        h = h + self.attention(h, h, h)[0]
        return self.head(h.flatten(1))


def derivatives(lib, model):
    x, func = data(lib, 5, 2, 4, 4), lib.func
    weights = {name: t.detach() for name, t in model.named_parameters()}

    def loss(weights, sample, label):
        return lib.nn.functional.cross_entropy(
            func.functional_call(model, weights, sample[None]), label[None]
        )

    per_sample = func.vmap(func.grad(loss), (None, 0, 0))(weights, x, lib.arange(5) % 3)
    return [
        lib.cat([per_sample[name].flatten() for name in sorted(per_sample)]),
        func.vmap(model)(x[:, None]),
        func.jacrev(model)(x[:1]),
        func.jacfwd(model)(x[:1]),
        func.hessian(lambda sample: model(sample).logsumexp((0, 1)))(x[:1]),
        lib.autograd.functional.jacobian(model, x[:1], vectorize=True),
        model(x[:1]),
    ]


@pytest.mark.parametrize("suffix", [".pt2", ".taper"])
def test_transforms_of_a_program(tmp_path, suffix):
    torch.manual_seed(0)
    model = Network().eval()
    path = save(tmp_path / "model.pt2", model, data(torch, 1, 2, 4, 4))
    if suffix == ".taper":
        taper.load(path).save(path := tmp_path / "model.taper")
    expected = [t.detach() for t in derivatives(torch, model)]
    assert_close_to_largest(derivatives(taper, taper.load(path)), expected)


def test_a_programs_batch_norms_can_drop_their_statistics(tmp_path):
    x, model = data(torch, 5, 3, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    program = taper.load(save(tmp_path / "model.pt2", model, x[0]))
    with pytest.raises(taper.Error, match="replace_all_batch_norm_modules_"):
        taper.vmap(program)(to_taper(x))
    actual = taper.vmap(taper.func.replace_all_batch_norm_modules_(program))(to_taper(x))
    assert_close_to_largest(actual, torch.vmap(torch.func.replace_all_batch_norm_modules_(model))(x).detach())


def test_an_ensemble_of_programs(tmp_path):
    x, models = data(torch, 4, 3), [nn.Sequential(nn.Linear(3, 2), nn.Tanh()) for _ in range(2)]
    programs = [taper.load(save(tmp_path / f"{i}.pt2", model, x)) for i, model in enumerate(models)]
    state = taper.func.stack_module_state(programs)
    actual = taper.vmap(lambda *state: taper.func.functional_call(programs[0], state, to_taper(x)))(*state)
    assert_close_to_largest(actual, torch.stack([model(x).detach() for model in models]))


class Transforming(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(3, 3), function

    def forward(self, x):
        return self.function(self.layer, x)


def causal_mask(layer, x):
    """A mask that is built as transformers builds one: from a function of indices, under nested vmaps."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    padding = x[:, 0] > -1
    positions = torch.arange(x.shape[0])

    def is_visible(query, key):
        return query.new_ones((), dtype=torch.bool) & (key <= query) & (padding[key] | (key == query))

    with TransformGetItemToIndex():
        mask = torch.vmap(torch.vmap(is_visible, (None, 0)), (0, None))(positions, positions)
    return F.scaled_dot_product_attention(layer(x)[None], x[None], x[None], mask)


def with_dual_level(layer, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        out = torch.zeros(4, 4)
        out[:, 1:] = layer(dual).tanh() * dual.amax()
        return tuple(forward_ad.unpack_dual(out))


def mapped(layer, x):
    def f(row):
        first, rest = layer(row).relu_().add_(1).split([1, 2])
        return (first * rest.outer(row)).flatten(), row.cumsum(0)

    return torch.vmap(f)(x)


MODELS = {
    "vmap": (mapped, True),
    "mask": (causal_mask, True),
    "jvp": (lambda layer, x: torch.func.jvp(lambda a: F.gelu(layer(a)).cumprod(1), (x,), (x * 2,)), False),
    "dual_level": (with_dual_level, False),
}


@pytest.mark.parametrize("function, is_dynamic", MODELS.values(), ids=MODELS)
def test_exports_that_use_transforms(tmp_path, function, is_dynamic):
    torch.manual_seed(0)
    model = Transforming(function)
    shapes = ({0: torch.export.Dim.DYNAMIC},) if is_dynamic else None
    # PyTorch can save a tensor that is indexed under vmap only from a strict export.
    path = save(
        tmp_path / "model.pt2",
        model,
        data(torch, 4, 3),
        dynamic_shapes=shapes,
        strict=function is causal_mask,
    )
    taper.load(path).save(tmp_path / "model.taper")
    x = data(torch, 7 if is_dynamic else 4, 3, seed=1)
    with torch.no_grad():
        expected = model(x)
    for program in (taper.load(path), taper.load(path, optimize=False), taper.load(tmp_path / "model.taper")):
        assert_close_to_largest(program(to_taper(x)), expected)

    def gradient(run, x):
        result = run(x.requires_grad_())
        (result[-1] if isinstance(result, tuple) else result).square().sum().backward()
        return x.grad

    assert_close_to_largest(gradient(taper.load(path), to_taper(x)), gradient(model, x.clone()))
