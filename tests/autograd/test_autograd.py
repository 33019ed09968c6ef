"""Autograd's behaviour. Each script runs in PyTorch and in Taper, eagerly and compiled."""

import copy
import gc
import threading
import weakref

import pytest

import taper
from oracle import assert_same_in_both, data

SCRIPTS = []
script = SCRIPTS.append


def leaves(torch, count=2, *shape):
    return [data(torch, *(shape or (3, 4)), seed=i, grad=True) for i in range(count)]


@script
def accumulation(torch):
    x, y = leaves(torch)
    for _ in range(2):
        (x * y + x).sum().backward()
    (x * y).backward(data(torch, 3, 4), inputs=[y])
    return x.grad, y.grad, x.grad is x.grad, x.is_leaf, (x + 1).is_leaf, x.grad_fn


@script
def gradients_do_not_share_memory(torch):
    x, y = leaves(torch)
    seed = data(torch, 3, 4)
    (x + y).backward(seed)
    x.grad.mul_(2)
    return x.grad, y.grad, seed


@script
def fourth_order(torch):
    (x,) = leaves(torch, 1)
    y = (x.sin() * x.softmax(1) @ x.T).tanh()
    for _ in range(4):
        (y,) = torch.autograd.grad(y.square().sum() / 9, x, create_graph=True)
    return y / y.abs().max(), x.grad


@script
def gradient_penalty(torch):
    x, w = leaves(torch)
    (g,) = torch.autograd.grad(
        torch.nn.functional.layer_norm(x * w, [4]).sigmoid().sum(), x, create_graph=True
    )
    g.norm().backward()
    return w.grad


@script
def unused_and_inner_inputs(torch):
    x, y = leaves(torch)
    inner = x.exp()
    grad = torch.autograd.grad
    return grad((inner * 2).sum(), [inner, y], allow_unused=True), grad(x.sum(), y, materialize_grads=True)


@script
def watching_a_result_after_it_was_used(torch):
    x, y = leaves(torch)
    hidden, seen = (x * y).tanh(), []
    out = (hidden @ hidden.T).sum()
    seen.append(out.item())
    hidden.retain_grad()
    hidden.register_hook(lambda g: g * 2)
    (out + hidden.sum()).backward()
    return seen, hidden.grad, x.grad


@script
def modes(torch):
    x, _ = leaves(torch)

    @torch.no_grad()
    def steps():
        yield (x * 2).requires_grad
        yield torch.enable_grad()(lambda: x * 2)().requires_grad

    seen = [(inside, torch.is_grad_enabled()) for inside in steps()]
    with torch.set_grad_enabled(False):
        seen.append((x * 2).requires_grad)
    with torch.inference_mode():
        seen.append((x * 2).requires_grad)
    return seen, torch.no_grad(lambda: x * 2)().requires_grad, x.detach().requires_grad, (x > 0).requires_grad


@script
def hooks(torch):
    x, _ = leaves(torch)
    seen = []
    y = x * 3
    y.retain_grad()
    y.register_hook(lambda g: g * 2)
    y.register_hook(lambda g: seen.append(g.clone()))
    x.register_hook(lambda g: g * 100).remove()
    x.register_hook(lambda g: g + 1)
    (y.sin() + y).sum().backward()
    return seen, x.grad, y.grad


@script
def writes_through_views(torch):
    x, y = leaves(torch)
    z = x.clone()
    row, flat = z[1], z.view(-1)
    z[:, 1:3].mul_(y[:, :2])
    z.T[0] += y[:, 3].exp()
    row.clamp_(min=0)
    z[[0, 2], [1, 1]] = y[0, :2]
    z[z > 1] = 0
    (flat.square().sum() + row.sum()).backward()
    return z, x.grad, y.grad


@script
def filling_a_constant(torch):
    x, y = leaves(torch)
    out = torch.zeros(4, 4)
    before = out[1:]
    for i in range(3):
        out[i + 1] = out[i].clone() * y[i] + x[i]
    before.square().sum().backward()
    return before.requires_grad, x.grad, y.grad


@script
def update_under_no_grad(torch):
    x, y = leaves(torch)
    for _ in range(3):
        (x * y).square().sum().backward()
        with torch.no_grad():
            x -= 0.1 * x.grad
        y.data.add_(y.grad, alpha=-0.1)
        x.grad = None
        y.grad.zero_()
    y.data = y.data.double()
    return x, y, x.is_leaf


@script
def index_smaller_than_source(torch):
    source = torch.tensor([1.0, 2, 4], requires_grad=True)
    out = torch.zeros(3).scatter_add(0, torch.tensor([0, 0]), source[:2])
    out.sum().backward()
    return out, source.grad


@script
def ties_and_edges(torch):
    x = torch.tensor([0.0, 1, 1, -1], requires_grad=True)
    parts = [x.max(), x.amax(0), x.abs(), x.relu(), x.clamp(0, 1), x.maximum(x.flip(0)), x.prod(), x**2, x**0]
    return [torch.autograd.grad(part.sum(), x) for part in (*parts, (x * 0).norm(), x.cumprod(0))]


@script
def custom_function(torch):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor, y):
            result = (x * y).exp()
            ctx.save_for_backward(x, y, result)
            ctx.factor, sign = factor, x.sign()
            ctx.mark_non_differentiable(sign)
            return result * factor, sign, "text", result

        @staticmethod
        def backward(ctx, grad, sign, text, more):
            x, y, result = ctx.saved_tensors
            grad = (grad * ctx.factor + more) * result
            return grad * y, None, grad * x if ctx.needs_input_grad[2] else None

    x, y = leaves(torch)
    out, sign, text, _ = Scale.apply(x, 2.0, y)
    (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    first.sum().backward()
    return first, x.grad, y.grad, sign.requires_grad, text


@script
def custom_function_in_place(torch):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.mul_(2)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.mark_dirty(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return grad * 5

    x, _ = leaves(torch)
    y = x.clone()
    Double.apply(y[0])
    y.square().sum().backward()
    return y, x.grad


@script
def checkpoints(torch):
    x, w = leaves(torch)
    checkpoint = torch.utils.checkpoint.checkpoint
    inner = lambda t: checkpoint(lambda u: (u * w).sin(), t, use_reentrant=False)  # noqa: E731
    out = checkpoint(lambda t, scale: {"y": inner(t).exp() * scale}, x, scale=2, use_reentrant=False)["y"]
    out = torch.utils.checkpoint.checkpoint_sequential([torch.sin] * 5, 2, out, use_reentrant=False)
    (grad,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    grad.square().sum().backward()
    return grad, w.grad


@script
def mixed_types(torch):
    x, y = leaves(torch)
    (torch.fft_rfft if torch is taper else torch.fft.rfft)(x.double() * y[0]).abs().sum().backward()
    return x.grad, y.grad


@script
def copies_and_constructors(torch):
    x = torch.nn.Parameter(torch.Tensor([1, 2]))
    twin = copy.deepcopy([x, x])
    made = (
        torch.tensor([x[0], x[1]]),
        torch.as_tensor(x) is x,
        torch.zeros(2, requires_grad=True).requires_grad,
    )
    best = x.max(dim=0)
    named = torch.sum(input=x, axis=0), torch.einsum("i,i", x, x), best.values, best.indices
    return (
        twin[0] is twin[1],
        twin[0] is x,
        isinstance(twin[0], torch.nn.Parameter),
        made,
        named,
        x.device.type,
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", SCRIPTS, ids=lambda f: f.__name__)
def test_follows_pytorch(function, compiled):
    assert_same_in_both(lambda lib: (taper.compile(function) if compiled and lib is taper else function)(lib))


def test_a_source_larger_than_the_index_gets_zeros_there():
    source = taper.tensor([1.0, 2, 4], requires_grad=True)
    out = taper.zeros(3).scatter_add(0, taper.tensor([0, 0]), source)
    out.sum().backward()
    assert (out.tolist(), source.grad.tolist()) == ([3, 0, 0], [1, 1, 0])


def changed_after_saving(x):
    y = x.exp()
    y[0].add_(1)
    y.sum().backward()


def twice(x):
    y = x.exp().sum()
    y.backward()
    y.backward()


def wrong(backward):
    methods = {"forward": staticmethod(lambda ctx, x: x * 2), "backward": staticmethod(backward)}
    return type("Wrong", (taper.autograd.Function,), methods).apply


def with_hook(x, hook):
    x.register_hook(hook)
    x.sum().backward()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (changed_after_saving, taper.Error, "gradient of exp needs was modified by an in-place"),
        (twice, taper.Error, "a second time.*retain_graph"),
        (lambda x: x.add_(1), taper.Error, "a leaf tensor that requires grad"),
        (lambda x: x[0].zero_(), taper.Error, "a view of a leaf"),
        (lambda x: (x * 2).backward(), taper.Error, "Only a real scalar"),
        (lambda x: (x * 2).backward(taper.ones(3)), taper.Error, r"its gradient is float32 of shape \[3\]"),
        (lambda x: x.detach().sum().backward(), taper.Error, "does not require grad"),
        (lambda x: taper.autograd.grad(x.sum(), x * 2), taper.Error, "allow_unused"),
        (lambda x: x.long().requires_grad_(), taper.Error, "only floating-point"),
        (lambda x: (x * 2).requires_grad_(False), taper.Error, "only for a leaf"),
        (lambda x: x.numpy(), taper.Error, r"Call detach\(\) first"),
        (lambda x: setattr(x, "grad", taper.ones(3)), taper.Error, r"of shape \[2\]"),
        (lambda x: wrong(lambda ctx, g: (g, g))(x).sum().backward(), taper.Error, "2 gradients for 1 inputs"),
        (
            lambda x: wrong(lambda ctx, g: g.repeat(2))(x).sum().backward(),
            taper.Error,
            r"Wrong gave .* \[4\]",
        ),
        (lambda x: wrong(lambda ctx, g: 1)(x).sum().backward(), TypeError, "only tensors and None"),
        (lambda x: wrong(lambda ctx, g: 1 / 0)(x).sum().backward(), ZeroDivisionError, "division"),
        (lambda x: with_hook(x, lambda g: g[:1]), taper.Error, "a hook returned"),
        (lambda x: with_hook(x, lambda g: 1), TypeError, "a hook must return"),
        (
            lambda x: taper.autograd.gradcheck(wrong(lambda ctx, g: g), x.double()),
            taper.Error,
            "is 1.0, but finite",
        ),
        (
            lambda x: taper.autograd.gradgradcheck(wrong(lambda ctx, g: 2 * g.detach()), x.double()),
            taper.Error,
            "finite",
        ),
        (lambda x: taper.compile(abs, memory_budget=2), taper.Error, "from 0 to 1"),
    ],
)
def test_refusals(call, kind, message):
    with pytest.raises(kind, match=message):
        call(taper.ones(2, requires_grad=True))
    assert taper.is_grad_enabled()


def test_anomaly_detection_names_the_operator_and_the_line():
    x = taper.zeros(1, requires_grad=True)
    with taper.autograd.detect_anomaly():
        y = x.sqrt() * 0
        with pytest.raises(taper.Error, match=r"(?s)gradient of sqrt holds a NaN.*y = x.sqrt\(\) \* 0"):
            y.backward()
    (x.sqrt() * 0).backward()
    assert x.grad.isnan().item()


def test_a_long_chain_needs_no_stack():
    def run():
        for backward in (True, False):
            y = x
            for _ in range(200_000):
                y = y * 1.0 if backward else y.view(1)
            _ = backward and y.backward()

    x, before = taper.ones(1, requires_grad=True), threading.stack_size(256 << 10)
    thread = threading.Thread(target=run)
    thread.start()
    threading.stack_size(before)
    thread.join()
    assert x.grad.item() == 1


def test_the_tape_is_freed_without_the_collector():
    class Keep(taper.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.marker, y = marker, x.exp()
            ctx.save_for_backward(y)
            return y

    marker, x = threading.Event(), taper.ones(2, requires_grad=True)
    watch = weakref.ref(marker)
    gc.disable()
    try:
        y = taper.utils.checkpoint.checkpoint(lambda t: Keep.apply(t).tanh(), x)
        marker = None
        assert watch() is not None
        del y
        assert watch() is None
    finally:
        gc.enable()


def test_threads_add_to_one_gradient_and_have_their_own_mode():
    w = taper.ones(50_000, requires_grad=True)
    threads = [
        threading.Thread(target=lambda: [(w * 2).sum().backward() for _ in range(50)]) for _ in range(4)
    ]
    with taper.no_grad():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (w.grad == 400).all()


def test_jacobians_and_hessians():
    def run(torch):
        functional, (x, y) = torch.autograd.functional, leaves(torch, 2, 3)
        kept = functional.jacobian(lambda x: x.sin() * x.sum(), x, create_graph=True)
        return (
            functional.jacobian(lambda x, y: (x.exp() * y, x.sum(), torch.ones(2)), (x, y)),
            functional.hessian(lambda x: (x**3).sum(), x),
            functional.hessian(lambda x, y: (x.tanh() * y).sum(), (x, y)),
            torch.autograd.grad(kept.sum(), x),
        )

    assert_same_in_both(run)
