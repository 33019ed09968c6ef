"""Backward hooks, global hooks and the lesser methods of Module, beside PyTorch's."""

import contextlib
import gc
import weakref

import pytest

import taper
from layer_calls import names_for, with_known_state
from oracle import assert_same_in_both, data, loss_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def module_of(torch, forward):
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    module.layer = torch.nn.Linear(3, 3)
    return with_known_state(torch, module)


def doubled(gradients):
    return tuple(None if g is None else 2 * g for g in gradients)


# A forward, its arguments, and the part of its result that the loss reads.
CALLS = [
    ("lambda self, a: self.layer(a)", "x(2, 3)", "out"),
    ("lambda self, a: a", "x(2, 3)", "out"),
    ("lambda self, a: self.layer(a)", "x(2, 3).detach()", "out"),
    ("lambda self, a, n, b: self.layer(a) * n + b", "x(2, 3), 2, x(3).detach()", "out"),
    ("lambda self, a, b: (a * b, 'text', self.layer(b), a.argmax())", "x(3), x(3)", "out"),
    ("lambda self, a, b: (a.sin(), b.cos())", "x(3), x(3)", "out[1]"),
    ("lambda self, a, rows: self.layer(a)[rows]", "x(2, 3), i(2, 4)", "out"),
    ("lambda self, a, b: a * b", "*[x(3)] * 2", "out"),
    ("lambda self, a: {'y': self.layer(a)}", "x(3)", "out"),
]


@pytest.mark.parametrize(("forward", "arguments", "used"), CALLS)
def test_full_backward_hooks(forward, arguments, used):
    def run(torch):
        (names, inputs), seen = names_for(torch), []
        module = module_of(torch, eval(forward))
        module.register_full_backward_pre_hook(lambda _, out: seen.append(("pre", out)) or doubled(out))
        module.register_full_backward_hook(lambda _, into, out: seen.append(("second", into, out)))
        module.register_full_backward_hook(lambda _, into, out: seen.append("first") or doubled(into), True)
        module.register_full_backward_hook(lambda *_: 1 / 0).remove()
        args = eval(f"({arguments},)", names)
        with torch.no_grad():
            module(*args)
        loss = sum(loss_of(torch, eval(used, {"out": module(*args)})) for _ in range(2))
        loss.backward(retain_graph=True)
        loss.backward()
        return seen, [t.grad for t in (*inputs, *module.parameters())]

    assert_same_in_both(run)


def test_hooks_under_a_second_derivative():
    def run(torch):
        module, x, seen = (
            module_of(torch, lambda self, a: self.layer(a).tanh()),
            data(torch, 3, grad=True),
            [],
        )
        module.register_full_backward_hook(lambda _, into, out: seen.append((into, out)))
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return seen, x.grad

    assert_same_in_both(run)


def test_the_old_form_allows_layers_that_write_in_place():
    def run(torch):
        nn, seen, x = torch.nn, [], data(torch, 1, 2, 4, grad=True)
        net = with_known_state(torch, nn.Sequential(nn.Conv1d(2, 2, 1), nn.ReLU(True), nn.Conv1d(2, 1, 2)))
        net[0].register_backward_hook(lambda _, into, out: seen.append((into[0], out)))
        net[1].register_backward_hook(lambda _, into, out: seen.append(out) or (into[0].clamp(min=0),))
        hidden = net[0](x)
        net[1:](hidden).sum().backward()
        return seen, x.grad, hidden

    assert_same_in_both(run)


def test_full_hooks_allow_the_in_place_writes_that_pytorch_refuses():
    def run(torch):
        layer, x = torch.nn.ReLU(True), data(torch, 5, grad=True)
        if torch is taper:
            layer.register_full_backward_hook(lambda *_: None)
        hidden = x * 1
        output = layer(hidden)
        (output.sum() + hidden.square().sum()).backward()
        return x.grad, hidden

    assert_same_in_both(run)


def test_a_hooked_call_frees_its_graph_without_the_collector():
    for register in ("register_full_backward_hook", "register_backward_hook"):
        layer, x = taper.nn.Tanh(), taper.ones(3, requires_grad=True) * 2
        getattr(layer, register)(lambda *_: None)
        gc.disable()
        try:
            watched = [weakref.ref(x), weakref.ref(layer(x))]
            del x
            assert [ref() for ref in watched] == [None, None]
        finally:
            gc.enable()


def test_global_hooks():
    def run(torch):
        hooks, seen, x = torch.nn.modules.module, [], data(torch, 3, grad=True)

        def note(event):
            return lambda module, *values: seen.append((event, type(module).__name__, values))

        module = module_of(torch, lambda self, a: self.layer(a).sin())
        module.register_forward_hook(note("own"))
        with contextlib.ExitStack() as handles:
            for handle in (
                hooks.register_module_forward_pre_hook(lambda _, args: args[0] + 1),
                hooks.register_module_forward_hook(note("forward"), with_kwargs=True),
                hooks.register_module_full_backward_pre_hook(note("backward pre")),
                hooks.register_module_full_backward_hook(note("backward")),
            ):
                handles.enter_context(handle)
            module(x).sum().backward()
        hooks._global_is_full_backward_hook = None  # PyTorch remembers the form after the hook's removal.
        with hooks.register_module_backward_hook(note("old")):
            (layer := torch.nn.Tanh())(x).sum().backward()
        hooks._global_is_full_backward_hook = None
        return seen, x.grad, module(x), layer(x)

    assert_same_in_both(run)


def test_registration_hooks():
    def run(torch):
        nn, hooks, seen = torch.nn, torch.nn.modules.module, []
        with (
            hooks.register_module_parameter_registration_hook(lambda _, name, p: seen.append(name)),
            hooks.register_module_buffer_registration_hook(lambda _, name, t: t + 1),
            hooks.register_module_module_registration_hook(lambda _, name, child: nn.Tanh()),
        ):
            net = nn.Sequential(nn.Linear(2, 2, bias=False))
            net.register_buffer("steps", torch.zeros(1))
            net.steps = net.steps * 3
        return seen, net.steps, type(net[0]).__name__

    assert_same_in_both(run)


def test_hooks_can_be_listed_and_cleared_as_dicts():
    def run(torch):
        layer = torch.nn.ReLU()
        handle = layer.register_forward_hook(max)
        layer.register_forward_pre_hook(min)
        layer.register_full_backward_hook(sum)
        listed = [f.__name__ for kind in (layer._forward_hooks, layer._backward_hooks) for f in kind.values()]
        del layer._forward_hooks[handle.id]
        layer._forward_pre_hooks = {}
        return listed, len(layer._backward_pre_hooks), layer(torch.ones(1))

    assert_same_in_both(run)


def test_set_submodule_to_empty_and_type():
    def run(torch):
        nn = torch.nn
        net = nn.Sequential(nn.Sequential(nn.Linear(2, 2, device="meta")), nn.BatchNorm1d(2, device="meta"))
        net.set_submodule("0.extra", nn.ReLU())
        net.set_submodule("0.extra", nn.Tanh(), strict=True)
        with pytest.raises(AttributeError):
            net.set_submodule("0.absent", nn.Tanh(), strict=True)
        net.to_empty(device="cpu").type(torch.float64)
        state = [(name, str(t.device), t.dtype == torch.float64) for name, t in net.state_dict().items()]
        return state, type(net[0].extra).__name__, net[0][0].weight.requires_grad

    assert_same_in_both(run)


def test_refusals():
    def hook(module, into, out):
        return *into, None

    layer = taper.nn.Tanh()
    layer.register_full_backward_hook(hook)
    with pytest.raises(taper.Error, match="2 gradients for the module's 1 inputs"):
        layer(taper.ones(1, requires_grad=True)).backward()
    with pytest.raises(RuntimeError, match="cannot be mixed"):
        layer.register_backward_hook(hook)
