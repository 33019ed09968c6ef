"""Parameter, Buffer, subclasses of Tensor, and the lazy layers, beside PyTorch's."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import taper
from layer_calls import gradients, names_for, with_known_state
from oracle import assert_same_in_both, data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_parameter_is_a_subclass_of_tensor():
    def run(torch):
        source = torch.ones(2)
        p = torch.nn.Parameter(source)
        p.no_decay = True
        source += 1
        layer = torch.nn.Linear(2, 2).double()
        kinds = [
            p,
            p + 1,
            p.data,
            p.detach(),
            p[0],
            copy.deepcopy(p),
            copy.copy(p),
            p.to("cpu"),
            layer.weight,
        ]
        kinds += [layer.state_dict()["bias"], torch.nn.Parameter(), torch.nn.Parameter(p)]
        return (
            [type(t).__name__ for t in kinds],
            issubclass(torch.nn.parameter.Parameter, torch.Tensor),
            repr(p).splitlines()[0],
            pickle.loads(pickle.dumps(p)).no_decay,
            p,
            torch.nn.Parameter(data=torch.arange(2), requires_grad=False),
        )

    assert_same_in_both(run)


class Scaled(taper.nn.Parameter):
    def __new__(cls, data=None, requires_grad=True, scale=1.0):
        self = super().__new__(cls, data, requires_grad)
        self.scale = scale
        return self


def test_a_subclass_of_parameter_trains_and_keeps_its_class():
    def run(torch):
        class Clamped(torch.nn.Parameter):
            def __new__(cls, data, requires_grad=True, limit=0.5):
                self = torch.Tensor._make_subclass(cls, data, requires_grad)
                self.limit = limit
                return self

            def project(self):
                self.data.clamp_(-self.limit, self.limit)

        layer = with_known_state(torch, torch.nn.Linear(3, 2))
        layer.weight = Clamped(layer.weight.data, limit=0.1)
        optimizer = torch.optim.SGD(layer.double().parameters(), 0.1)
        layer(data(torch, 4, 3).double()).sum().backward()
        optimizer.step()
        layer.weight.project()
        return layer.weight.data, type(copy.deepcopy(layer).weight).__name__, type(layer.weight * 2).__name__

    assert_same_in_both(run)
    for twin in (copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))):
        p = twin(Scaled(taper.ones(2), scale=3))
        assert (type(p), p.scale, p.requires_grad, p.tolist()) == (Scaled, 3, True, [1, 1])


def test_subclasses_of_tensor():
    def run(torch):
        class Plain(torch.Tensor):
            def twice(self):
                return self * 2

        class Labelled(torch.Tensor):
            def __new__(cls, values, label):
                return super().__new__(cls, values)

            def __init__(self, values, label):
                self.label = label

        x = data(torch, 3, grad=True)
        view, labelled = x.as_subclass(Plain), Labelled([1.0, 2.0], "a")
        view.twice().sum().backward()
        values = [
            t.as_subclass(torch.Tensor) for t in (Plain([1, 2]).twice(), labelled + 1, Plain(2).zero_())
        ]
        return values, x.grad, type(view).__name__, labelled.label, torch.is_tensor(view)

    assert_same_in_both(run)


def test_a_tensor_takes_attributes_and_a_cycle_through_them_is_collected():
    t = taper.ones(2)
    t.itself = [t]
    assert copy.deepcopy(t).itself[0].tolist() == [1, 1]
    watched = weakref.ref(t)
    del t
    gc.collect()
    assert watched() is None


def test_assigning_a_buffer_registers_it():
    def run(torch):
        module = torch.nn.Module()
        module.kept = torch.nn.Buffer(torch.ones(2))
        module.cache = torch.nn.Buffer(torch.zeros(1), persistent=False)
        is_buffer = isinstance(module.kept, torch.nn.Buffer), isinstance(torch.ones(1), torch.nn.Buffer)
        module.kept = module.kept + 1
        return list(copy.deepcopy(module).double().named_buffers()), list(module.state_dict()), is_buffer

    assert_same_in_both(run)


LAZY = [
    ("LazyLinear(3)", (2, 5, 4)),
    ("LazyLinear(3, bias=False)", (4,)),
    ("LazyConv1d(4, 3, groups=2)", (6, 7)),
    ("LazyConv2d(4, 3, padding='same')", (2, 3, 5, 5)),
    ("LazyConv3d(2, 1, bias=False)", (2, 3, 2, 2, 2)),
    ("LazyConvTranspose1d(4, 3, 2, groups=2)", (2, 6, 3)),
    ("LazyConvTranspose2d(4, 2)", (3, 2, 2)),
    ("LazyConvTranspose3d(1, 2)", (1, 3, 2, 2, 2)),
    ("LazyBatchNorm1d()", (5, 3)),
    ("LazyBatchNorm2d(affine=False)", (2, 3, 2, 2)),
    ("LazyBatchNorm3d(affine=False, track_running_stats=False)", (2, 3, 2, 2, 2)),
    ("LazyInstanceNorm1d()", (2, 3, 4)),
    ("LazyInstanceNorm2d(track_running_stats=False)", (2, 3, 4, 2)),
    ("LazyInstanceNorm3d(bias=False)", (2, 3, 2, 2, 2)),
]


@pytest.mark.parametrize(("layer", "shape"), LAZY)
def test_a_lazy_layer(layer, shape):
    def run(torch):
        names, inputs = names_for(torch)
        original, module, loaded = (eval(f"nn.{layer}", names).double() for _ in range(3))
        if torch is taper:  # PyTorch's copies lose the dtype, or fail.
            module, loaded = copy.deepcopy(original), pickle.loads(pickle.dumps(original))
        parameters, x = list(module.parameters()), names["x"](*shape).double()
        before = module.has_uninitialized_params(), [repr(p) for p in parameters], list(module.state_dict())
        original.load_state_dict(module.state_dict())
        module(x)
        same = [a is b for a, b in zip(parameters, module.parameters())]
        loaded.load_state_dict(with_known_state(torch, module).state_dict())
        # A loaded instance norm of PyTorch's never learns its number of features.
        loaded.num_features = getattr(module, "num_features", None)
        output = loaded(x)
        sizes = [getattr(module, name, -1) for name in ("in_features", "in_channels")]
        kinds = [type(item).__name__ for item in (original, module, loaded, *parameters)]
        state = list(loaded.state_dict().items())
        return (
            before,
            same,
            sizes,
            kinds,
            output,
            gradients(torch, output, [*inputs, *loaded.parameters()]),
            state,
        )

    assert_same_in_both(run)


def test_a_lazy_layer_starts_as_the_plain_one_does_and_trains_with_an_earlier_optimizer():
    taper.manual_seed(0)
    plain = taper.nn.Linear(5, 3)
    taper.manual_seed(0)
    lazy = taper.nn.LazyLinear(3)
    for layer in (plain, lazy):
        optimizer = taper.optim.Adam(layer.requires_grad_().parameters())
        optimizer.step()
        optimizer.zero_grad()
        layer(taper.ones(5)).sum().backward()
        optimizer.step()
    assert plain.weight.equal(lazy.weight) and repr(plain) == repr(lazy)


def test_a_lazy_module_of_ones_own():
    def run(torch):
        nn = torch.nn

        class Shift(nn.modules.lazy.LazyModuleMixin, nn.Module):
            def __init__(self):
                super().__init__()
                self.offset = nn.UninitializedParameter(dtype=torch.float64)
                self.seen = nn.UninitializedBuffer(persistent=False)

            def initialize_parameters(self, x, *, scale):
                self.offset.materialize(x.shape)
                self.seen.materialize((1,))
                self.offset.data.copy_(x * scale)

            def forward(self, x, *, scale):
                return x + self.offset

        module = Shift()
        was_lazy = nn.parameter.is_lazy(module.seen), isinstance(module.offset, nn.Parameter)
        return (
            was_lazy,
            module(torch.ones(2), scale=2),
            module(torch.ones(2), scale=5),
            list(module.state_dict()),
        )

    assert_same_in_both(run)


@pytest.mark.parametrize(
    "use", ["p.shape", "p.numel()", "p.sum()", "torch.add(p, 1)", "torch.nn.init.zeros_(p)"]
)
@pytest.mark.parametrize("library", [torch, taper])
def test_an_uninitialized_parameter_cannot_be_used(library, use):
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)uninitialized"):
        eval(use, {"torch": library, "p": library.nn.UninitializedParameter()})


def test_refusals():
    with pytest.raises(TypeError, match="never call"):
        type("Logged", (taper.Tensor,), {"__torch_function__": None})
    with pytest.raises(TypeError, match="not from a list"):
        taper.nn.Parameter([1.0])
    with pytest.raises(taper.Error, match="is uninitialized"):
        taper.nn.Linear(2, 3).load_state_dict(taper.nn.LazyLinear(3).state_dict())
    with pytest.raises(ValueError, match="cannot form 2 groups"):
        taper.nn.LazyConv1d(4, 1, groups=2)(taper.ones(3, 5))
