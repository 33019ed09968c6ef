"""taper.func, autograd.functional and forward_ad. Each script runs in PyTorch and in Taper."""

import collections
import copy
import threading

import pytest
import torch

import taper
from oracle import assert_same_in_both, data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

SCRIPTS = []
Pair = collections.namedtuple("Pair", ["left", "right"])


def script(function):
    SCRIPTS.append(function)
    return function


def filled(lib, module, seed=0):
    with lib.no_grad():
        for i, weight in enumerate(module.parameters()):
            weight.copy_(0.3 * data(lib, *weight.shape, seed=seed + i))
    return module


def weights_of(module):
    return {name: t.detach() for name, t in module.named_parameters()}


@script
def vmap_dims_and_containers(lib):
    x, y = data(lib, 3, 4, 5), data(lib, 5, 3, seed=1)

    def f(pair, named, scale, shift=0):
        return {
            "sum": pair.left.sum(0) * scale + named["y"] + shift,
            "more": [pair.right, named["y"].outer(named["y"])],
        }

    return [
        lib.vmap(f, (Pair(0, None), {"y": -1}, None), {"sum": 1, "more": [None, 2]})(
            Pair(x, y), {"y": y}, 2, shift=y[0, 0]
        ),
        lib.func.vmap(lambda a: y)(x),
        lib.vmap(lib.dot, (1, 0), (0,))(y, y.t()),
        lib.vmap(lib.vmap(lambda a, b: a @ b, (0, None)), (None, 1))(x[0], y),
        lib.vmap(lambda a: (a.sin(), a.flatten()), 1, (0, 1), chunk_size=3)(x),
        lib.vmap(lambda a: a.sin() + 1)(x[:0]),
    ]


@script
def vmap_promotes_as_one_example_does(lib):
    scalars, vector = data(lib, 3).double(), data(lib, 4)
    return [
        lib.vmap(lambda s: vector * s)(scalars),
        lib.vmap(lambda s: s + scalars[0])(vector),
        lib.vmap(lambda i: i * 2.5)(lib.arange(3)),
    ]


@script
def vmap_indexes(lib):
    x, i = data(lib, 3, 4, 5, 6), lib.tensor([[1, 0], [3, 2], [-1, 1]])

    def write(a, j):
        a = a.clone()
        a[:, j, 1] = a[:, 0, 2:4]
        a[a > 1] = 0
        return a

    return [
        lib.vmap(lambda a, j: (a[j], a[:, j], a[j, :, j], a[:, j[:, None], j], a[j[0]], x[0][:, j[1]]))(x, i),
        lib.vmap(lambda a: (a[:, i[0]], a[i[0], :, i[1]], a[x[0, :, 0, 0] > 0]))(x),
        # PyTorch's vmap misplaces the dimensions of this value.
        lib.vmap(write)(x, i) if lib is taper else lib.stack(list(map(write, x, i))),
        lib.vmap(lambda j: lib.nn.functional.one_hot(j.abs(), 4))(i),
    ]


@script
def vmap_writes_in_place(lib):
    def f(a, b):
        a.mul_(b)
        out = a.new_zeros(2, 4)
        out[0] += a
        out[1, ::2] = b[:2]
        return out.t_().unsqueeze_(0).relu_()

    x = data(lib, 4, 3)
    return lib.vmap(f, (1, None))(x, data(lib, 4, seed=1)), x


@script
def autograd_through_vmap(lib):
    layer, x = filled(lib, lib.nn.Linear(4, 2)), data(lib, 5, 4, grad=True)
    lib.vmap(lambda a: layer(a).mul_(a[:2]).tanh_())(x).square().sum().backward()
    return x.grad, layer.weight.grad


@script
def grad_arguments(lib):
    x, y, func = data(lib, 3), data(lib, 3, seed=1), lib.func

    def f(a, named, unused, scale=1.0):
        return (a * named["b"]).sin().sum() * scale, {"aux": a * 2}

    return [
        func.grad(f, (0, -2, 2), has_aux=True)(x, {"b": y}, y, scale=3.0),
        func.grad_and_value(f, has_aux=True)(x, {"b": y}, None),
        func.grad_and_value(lambda a: y.sum())(x),
        func.grad(func.grad(func.grad(lib.sin)))(x[0]),
        func.grad(lambda a: func.grad(lambda b: a * b * b)(a * 2))(x[0]),
        func.grad(lambda z: (z * z).abs().sum())(lib.complex(x, y)),
    ]


@script
def grad_modes(lib):
    x, w = data(lib, 3), data(lib, 3, seed=1, grad=True)

    def f(a):
        with lib.no_grad():
            constant = a * w
        return (a * constant + a.detach() * a * w).sum() * a[0].item()

    with lib.no_grad():
        without = lib.func.grad(f)(x)
    lib.func.grad(f)(x).square().sum().backward()
    return without, without.requires_grad, w.grad


@script
def ordinary_autograd_inside_grad(lib):
    def f(a):
        (slope,) = lib.autograd.grad(a.sin().sum(), a, create_graph=True)
        return slope.square().sum()

    return lib.func.grad(f)(data(lib, 3))


def with_writes(lib):
    def f(a):
        out = lib.zeros(2, 3) + 0 * a[0]
        row = out[1]
        out[0] = a.exp()
        out[:, 1:].mul_(a[:2])
        out[1].add_(a).sin_()
        return out * row

    return f


def into_fresh_tensor(lib):
    def f(a):
        out = lib.zeros(3)
        view = out[1:]
        out[0], out[2] = a[0] * a[1], a[2].cos()
        return out * view.sum()

    return f


@script
def writes_under_derivatives(lib):
    x, func = data(lib, 3), lib.func
    return [
        (func.jacrev(f)(x), func.jacfwd(f)(x), func.hessian(f)(x), func.jacrev(func.jacrev(f))(x))
        for f in (with_writes(lib), into_fresh_tensor(lib))
    ]


@script
def vjp_jvp_and_linearize(lib):
    x, y, func = data(lib, 2, 3), data(lib, 3, seed=1), lib.func

    def f(a, named):
        return {"product": a @ named["b"], "rest": (a.softmax(1), y)}

    out, pull_back = func.vjp(f, x, {"b": y})
    value, push = func.linearize(lambda a: (a @ y).tanh(), x)
    return [
        (out, pull_back(out), pull_back(out, retain_graph=False)),
        func.vjp(lambda a: (a.exp(), a + 1), x, has_aux=True)[2],
        func.jvp(f, (x, {"b": y}), (x.cos(), {"b": y.sin()})),
        func.jvp(lambda a: (a.relu(), a + 1), (x,), (x,), has_aux=True, strict=True),
        func.jvp(lambda a: func.jvp(lib.sin, (a,), (a * a,))[1], (x,), (x,)),
        (value, push(x.cos()), push(x)),
    ]


@script
def jacobians(lib):
    x, y, func = data(lib, 2, 3), data(lib, 3, seed=1), lib.func

    def f(a, b):
        return ((a @ b).tanh(), {"scalar": (a * b).sum(), "constant": y}), a + 1

    return [
        func.jacrev(f, (0, 1), has_aux=True)(x, y),
        func.jacfwd(f, (1, 0), has_aux=True)(x, y),
        [func.jacrev(f, 1, has_aux=True, chunk_size=size)(x, y) for size in (1, 4)],
        func.hessian(lambda a, b: (a @ b).logsumexp(0), (0, 1))(x, y),
        func.jacfwd(func.jacfwd(lambda b: b.cumprod(0)))(y),
        func.jacrev(func.jacfwd(lambda b: lib.linalg.inv(b.diag() + 0.1)))(y + 3),
        func.vmap(func.hessian(lambda b: b.norm()))(x),
        func.jacrev(func.vmap(lambda b: b.sort().values))(x),
    ]


def networks(lib):
    nn = lib.nn
    convolutional = [nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(True), nn.MaxPool2d(2)]
    convolutional += [
        nn.ConvTranspose2d(4, 2, 2, 2),
        nn.BatchNorm2d(2).eval(),
        nn.Flatten(),
        nn.Linear(32, 3),
    ]
    block = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True)
    attending = [nn.Embedding(7, 8, padding_idx=0), block, nn.RMSNorm(8), nn.Flatten(), nn.Linear(24, 3)]
    tokens = lib.arange(15).view(5, 3) % 7
    return (nn.Sequential(*convolutional), data(lib, 5, 2, 4, 4)), (nn.Sequential(*attending), tokens)


@script
def per_sample_gradients(lib):
    results = []
    for model, x in networks(lib):

        def loss(weights, sample, label, model=model):
            scores = lib.func.functional_call(model, weights, sample[None])
            return lib.nn.functional.cross_entropy(scores, label[None])

        weights = weights_of(filled(lib, model))
        results.append(lib.vmap(lib.func.grad(loss), (None, 0, 0))(weights, x, lib.arange(5) % 3))
        if lib is torch:  # Its fused attention has no forward mode.
            attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
        else:
            attention = lib.enable_grad()
        with attention:
            gradient = lib.func.grad(lambda w, loss=loss, x=x: loss(w, x[1], lib.tensor(1)))
            results.append(lib.func.jvp(gradient, (weights,), (weights,))[1])
    return results


@script
def ensembles(lib):
    results = []
    for model, x in networks(lib):
        models = [filled(lib, copy.deepcopy(model), seed) for seed in (0, 20, 40)]
        parameters, buffers = lib.func.stack_module_state(models)

        def run(parameters, buffers, x, model=model):
            return lib.func.functional_call(model, (parameters, buffers), x)

        scores = lib.vmap(run, (0, 0, None))(parameters, buffers, x)
        scores.square().mean().backward()
        results += [scores, buffers, {name: t.grad for name, t in parameters.items()}]
    return results


@script
def batch_norm_without_statistics(lib):
    model = lib.func.replace_all_batch_norm_modules_(lib.nn.Sequential(lib.nn.BatchNorm1d(3)))
    return lib.vmap(model)(data(lib, 2, 4, 3)), len(list(model.buffers()))


@script
def functionalize(lib):
    def f(a, b):
        a[0].add_(b)
        return with_writes(lib)(a[1]), a.t()

    results = []
    for remove in ("mutations", "mutations_and_views"):
        x = data(lib, 2, 3)
        results += [lib.func.functionalize(f, remove=remove)(x, data(lib, 3, seed=1)), x]
    return results, lib.vmap(lib.func.functionalize(into_fresh_tensor(lib)))(x)


@script
def debug_unwrap(lib):
    seen = []

    def f(a):
        seen.extend(lib.func.debug_unwrap(a, recurse=recurse).shape for recurse in (False, True))
        return a

    lib.vmap(lib.vmap(f))(data(lib, 2, 3, 4))
    return [list(shape) for shape in seen]


@script
def rearrange(lib):
    x, patterns = data(lib, 2, 4, 6), ["b h w -> h (b w)", "... w -> w (...)", "b ... -> ... 1 b ()"]
    return [
        *(lib.func.rearrange(x, pattern) for pattern in patterns),
        lib.func.rearrange(x, "b (h p) (q w) -> (b q) h w p", p=2, q=3),
        lib.func.rearrange([x, x + 1], "n b h w -> b h (n w)"),
    ]


@script
def dual_tensors(lib):
    forward_ad, layer = lib.autograd.forward_ad, filled(lib, lib.nn.Linear(3, 2))
    x, v = data(lib, 3), data(lib, 3, seed=1)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, v)
        out = layer(dual).tanh()
        primal, tangent = forward_ad.unpack_dual(out)
        plain = lib.zeros(2, 3)
        before = forward_ad.unpack_dual(plain).tangent
        plain[1].copy_(dual)
        leaf = forward_ad.make_dual(x.clone().requires_grad_(), v)
        (gradient,) = lib.autograd.grad(layer(leaf).tanh().square().sum(), leaf)
        results = [primal, tangent, before, *forward_ad.unpack_dual(plain), *forward_ad.unpack_dual(gradient)]
    (out.sum() + tangent.sum()).backward()
    level = forward_ad.enter_dual_level()
    ended = forward_ad.unpack_dual(out)
    forward_ad.exit_dual_level(level=level)
    return results, layer.weight.grad, ended.tangent, isinstance(ended, forward_ad.UnpackedDualTensor)


@script
def autograd_functional(lib):
    functional = lib.autograd.functional
    x, y = data(lib, 2, 3), data(lib, 3, seed=1)

    def f(a, b):
        return (a @ b).tanh(), b.exp()

    def scalar(a, b):
        return (a @ b).logsumexp(0)

    results = [
        functional.vjp(f, (x, y), (y[:2], y)),
        functional.jvp(f, (x, y), (x, y)),
        functional.vjp(lambda a: a.sin().sum(), x),
        functional.vhp(scalar, (x, y), (x, y)),
        functional.hvp(scalar, (x, y), (x, y), strict=True),
    ]
    for vectorize, strategy in ((False, "reverse-mode"), (True, "reverse-mode"), (True, "forward-mode")):
        results += [
            functional.jacobian(f, (x, y), vectorize=vectorize, strategy=strategy),
            functional.jacobian(lib.sin, y, vectorize=vectorize, strategy=strategy),
            functional.hessian(scalar, (x, y), vectorize=vectorize, outer_jacobian_strategy=strategy),
        ]
    leaf = y.clone().requires_grad_()
    functional.jvp(lib.sin, leaf, y, create_graph=True)[1].sum().backward()
    functional.jacobian(lib.tanh, leaf, create_graph=True, vectorize=True).sum().backward()
    return results, leaf.grad


@script
def batched_gradients(lib):
    x, unused = data(lib, 3, grad=True), data(lib, 2, grad=True)
    y = (x.cumsum(0) * x).sin()
    return lib.autograd.grad(y, (x, unused), data(lib, 4, 3), allow_unused=True, is_grads_batched=True)


def custom_functions(lib):
    class Generated(lib.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x, w, power):
            return x**power * w, x > 0

        @staticmethod
        def setup_context(ctx, inputs, output):
            x, w, ctx.power = inputs
            ctx.mark_non_differentiable(output[1])
            ctx.save_for_backward(x, w)
            ctx.save_for_forward(x, w)

        @staticmethod
        def backward(ctx, grad, _):
            x, w = ctx.saved_tensors
            return grad * ctx.power * x ** (ctx.power - 1) * w, grad * x**ctx.power, None

        @staticmethod
        def jvp(ctx, dx, dw, _):
            x, w = ctx.saved_tensors
            return dx * ctx.power * x ** (ctx.power - 1) * w + dw * x**ctx.power, None

    class InNumPy(lib.autograd.Function):
        @staticmethod
        def forward(x):
            return lib.from_numpy(2.0 ** x.detach().numpy())

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)
            ctx.save_for_forward(output)

        @staticmethod
        def backward(ctx, grad):
            return 3 * grad * ctx.saved_tensors[0]  # Not the true derivative, so that it shows.

        jvp = backward

        @staticmethod
        def vmap(info, in_dims, x):
            assert info.batch_size == x.size(in_dims[0]) and info.randomness == "error"
            return InNumPy.apply(x.movedim(in_dims[0], -1)), x.ndim - 1

    return (lambda x, w: Generated.apply(x, w, 3)[0]), (lambda x, w: InNumPy.apply(x) * w)


@script
def custom_functions_compose(lib):
    x, w, func = data(lib, 4, 3), data(lib, 3, seed=1), lib.func
    return [
        (
            func.vmap(f, (0, None))(x, w),
            func.vmap(func.jacrev(f, (0, 1)), (0, None))(x, w),
            func.jacrev(func.vmap(f, (0, None)), (0, 1))(x, w),
            func.jacfwd(func.vmap(f, (0, None)), (0, 1))(x, w),
            func.hessian(f)(x[0], w),
            func.jacrev(func.jacrev(f))(x[0], w),
        )
        for f in custom_functions(lib)
    ]


def exponential(lib, slope=1):
    class Exponential(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result = x.exp()
            ctx.save_for_backward(ctx.result + 0)
            return ctx.result.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

        @staticmethod
        def jvp(ctx, tangent):
            return slope * tangent * ctx.result

    return Exponential.apply


@script
def gradcheck_of_forward_mode(lib):
    x = data(lib, 3).double().requires_grad_()
    options = {"check_forward_ad": True, "check_undefined_grad": False, "raise_exception": False}
    batched = {"check_batched_grad": True, "check_batched_forward_grad": True}
    return [
        *(lib.autograd.gradcheck(exponential(lib, slope), x, **options) for slope in (1, 2)),
        lib.autograd.gradcheck(lambda a: a.softmax(0), x, **options, **batched),
    ]


@pytest.mark.parametrize("run", SCRIPTS, ids=lambda run: run.__name__)
def test_same_as_pytorch(run):
    assert_same_in_both(run, atol=1e-4)


@pytest.mark.parametrize(
    "run",
    [
        vmap_indexes,
        vmap_writes_in_place,
        grad_modes,
        writes_under_derivatives,
        jacobians,
        per_sample_gradients,
        custom_functions_compose,
        functionalize,
        batched_gradients,
    ],
    ids=lambda run: run.__name__,
)
def test_inside_compile(run, monkeypatch):
    monkeypatch.setenv("TAPER_COMPILE_ALL", "1")
    compiled = taper.compile(run)
    assert_same_in_both(lambda lib: run(lib) if lib is torch else compiled(lib), atol=1e-4)
    assert compiled._compiler.compilations > 0


def test_transforms_of_compiled_functions(monkeypatch):
    monkeypatch.setenv("TAPER_COMPILE_ALL", "1")

    def run(lib):
        def f(a):
            return (a.sin() * a).softmax(0)

        g = taper.compile(f) if lib is taper else f
        x = data(lib, 2, 3, grad=True)
        return lib.vmap(lib.func.hessian(g))(x), lib.autograd.functional.jacobian(g, x, vectorize=True)

    assert_same_in_both(run)


def test_a_custom_operator_that_reads_its_elements():
    @taper.library.custom_op("transformed::square", mutates_args=())
    def square(x: taper.Tensor) -> taper.Tensor:
        return taper.from_numpy(x.detach().numpy() ** 2)

    square.register_autograd(
        lambda ctx, grad: 2 * grad * ctx.saved_tensors[0] if ctx.needs_input_grad[0] else None,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )

    def run(lib):
        f, x = square if lib is taper else lib.square, data(lib, 2, 3)
        return lib.vmap(f)(x), lib.vmap(lib.func.jacrev(f))(x), lib.func.hessian(f)(x)

    assert_same_in_both(run)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_per_sample_gradients_of_a_recurrent_layer(kind):
    def run(lib):
        model, x = filled(lib, getattr(lib.nn, kind)(3, 4, bidirectional=True)), data(lib, 2, 5, 3)
        if lib is torch:  # Its transforms have no rule for these layers.
            rows = [torch.autograd.grad(model(a)[0].sum(), list(model.parameters())) for a in x]
            return [torch.stack(column) for column in zip(*rows)]
        gradient = lib.func.grad(lambda weights, a: lib.func.functional_call(model, weights, a)[0].sum())
        return list(lib.vmap(gradient, (None, 0))(weights_of(model), x).values())

    assert_same_in_both(run)


def test_distributions_pass_tangents():
    def f(concentration):
        taper.manual_seed(0)
        gamma = taper.distributions.Gamma(concentration, 2.0)
        return gamma.rsample() + taper.distributions.ExponentialFamily.entropy(gamma)

    x = taper.tensor([0.7, 3.0])
    expected = taper.autograd.functional.jacobian(f, x)
    assert taper.allclose(taper.func.jacfwd(f, randomness="same")(x), expected, 1e-4)


def test_a_sparse_product():
    def run(lib):
        matrix, x = data(lib, 4, 3).relu(), data(lib, 2, 3, 5, grad=True)
        matrix = matrix.to_sparse() if lib is taper else matrix

        def f(a):
            return (matrix @ a).tanh()

        lib.vmap(f)(x).sum().backward()
        return x.grad, lib.func.hessian(f)(x[0].detach())

    assert_same_in_both(run)


def test_a_function_with_a_context_under_grad():
    x = data(taper, 3)
    for transform in (taper.func.jacrev, taper.func.jacfwd):
        assert taper.allclose(transform(exponential(taper))(x), x.exp().diag())


DRAWS = {
    "randn": lambda x: taper.randn(50),
    "rand_like": taper.rand_like,
    "dropout": lambda x: taper.nn.functional.dropout(x, 0.5),
    "dropout of a shared tensor": lambda x: taper.nn.functional.dropout(taper.ones(50), 0.5),
    "normal_": lambda x: x.clone().normal_(),
    "randperm": lambda x: taper.randperm(50),
    "multinomial": lambda x: taper.multinomial(x, 20, True),
    "a gradient": taper.func.grad(lambda x: taper.nn.functional.dropout(x, 0.5).sum()),
    "a distribution": lambda x: taper.distributions.Normal(x, x).rsample(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_randomness(draw):
    x = taper.ones(4, 50)
    with pytest.raises(taper.Error, match="randomness='different'"):
        taper.vmap(draw)(x)
    for chunk_size in (None, 3):
        for randomness, distinct in (("same", 1), ("different", 4)):
            rows = taper.vmap(draw, randomness=randomness, chunk_size=chunk_size)(x).tolist()
            assert len(set(map(tuple, rows))) == distinct
    nested = taper.vmap(taper.vmap(draw, randomness="same"), randomness="different")(x.view(2, 2, 50))
    assert taper.equal(nested[:, 0], nested[:, 1]) and not taper.equal(nested[0], nested[1])


def escaped(x):
    kept = []
    taper.vmap(lambda a: kept.append(a) or a)(x)
    return kept[0] + 1


def on_another_thread(a):
    errors = []

    def use():
        try:
            a + 1
        except taper.Error as error:
            errors.append(error)

    thread = threading.Thread(target=use)
    thread.start()
    thread.join()
    raise errors[0]


def changes_saved(a):
    result = a.exp()
    result.add_(1)
    return result.sum()


def nested_dual_levels(x):
    with taper.autograd.forward_ad.dual_level(), taper.autograd.forward_ad.dual_level():
        return x


func = taper.func
REFUSALS = [
    (lambda x: func.vmap(lambda a: a if a.sum() > 0 else -a)(x), taper.Error, "control flow"),
    (lambda x: func.vmap(lambda a: a[0].item())(x), taper.Error, "one number"),
    (lambda x: func.vmap(lambda a: a.tolist())(x), taper.Error, "debug_unwrap"),
    (lambda x: func.vmap(func.grad(lambda a: a.detach().numpy()))(x), taper.Error, "debug_unwrap"),
    (lambda x: func.vmap(lambda a: a[a > 0])(x), taper.Error, "Keep the shape fixed"),
    (lambda x: func.vmap(taper.nonzero)(x), taper.Error, "Keep the shape fixed"),
    (lambda x: func.vmap(taper.zeros(3).add_)(x), taper.Error, "out-of-place"),
    (lambda x: func.vmap(taper.nn.BatchNorm1d(1))(x[..., None]), taper.Error, "replace_all_batch_norm"),
    (lambda x: func.vmap(lambda a: a.requires_grad_())(x), taper.Error, "func.grad"),
    (lambda x: func.vmap(lambda a: a + taper.ones(2))(x), taper.Error, r"\[3\].*\[2\]"),
    (lambda x: func.vmap(lambda a: a.sum(1))(x), IndexError, "dimension 1"),
    (lambda x: func.vmap(taper.add)(x, x.t()), ValueError, "same size"),
    (lambda x: func.vmap(taper.sin, 2)(x), ValueError, "no dimension 2"),
    (lambda x: func.vmap(taper.sin, (None,))(x), ValueError, "a tensor to map over"),
    (lambda x: func.vmap(taper.add, (0,))(x, x), ValueError, "structure"),
    (lambda x: func.vmap(taper.add)(x, 1), ValueError, "in_dim None"),
    (lambda x: func.vmap(lambda a: 1)(x), ValueError, "out_dim None"),
    (lambda x: func.vmap(taper.sin, out_dims=None)(x), taper.Error, "cannot be None"),
    (lambda x: func.vmap(taper.sin, chunk_size=0), ValueError, "positive"),
    (lambda x: func.vmap(taper.sin, randomness="any"), taper.Error, "'same'"),
    (lambda x: func.vmap(exponential(taper))(x), taper.Error, "generate_vmap_rule"),
    (lambda x: func.vmap(on_another_thread)(x), taper.Error, "another thread"),
    (escaped, taper.Error, "after vmap has returned"),
    (lambda x: func.grad(taper.sin)(x), taper.Error, "scalar"),
    (lambda x: func.grad(taper.sum)(x.long()), taper.Error, "floating-point"),
    (lambda x: func.grad(taper.sum, 1)(x), taper.Error, "argnums"),
    (lambda x: func.grad(taper.sum, has_aux=True)(x), taper.Error, "aux"),
    (lambda x: func.grad(lambda a: x[0].copy_(a[1]).sum())(x.clone()), taper.Error, "outside the function"),
    (lambda x: func.vmap(func.grad(changes_saved))(x), taper.Error, "modified by an in-place"),
    (lambda x: func.vjp(taper.sin, x)[1]((x,)), taper.Error, "structure"),
    (lambda x: func.jvp(taper.sin, x, x), taper.Error, "tuple"),
    (lambda x: func.jvp(taper.sin, (x,), (x[0],)), taper.Error, "does not match"),
    (lambda x: func.jvp(lambda a: x + 1, (x,), (x,), strict=True), taper.Error, "strict=False"),
    (lambda x: func.jacrev(taper.fft.fft)(x), taper.Error, "real"),
    (lambda x: func.rearrange(x, "a b -> a"), ValueError, "each side"),
    (lambda x: func.stack_module_state([taper.nn.ReLU(), taper.nn.ReLU().eval()]), taper.Error, "one mode"),
    (lambda x: taper.autograd.forward_ad.make_dual(x, x), taper.Error, "dual_level"),
    (nested_dual_levels, taper.Error, "nested"),
    (lambda x: taper.autograd.functional.vjp(lambda a, b: a, (x, x), x, strict=True), taper.Error, "strict"),
]


@pytest.mark.parametrize("run, kind, text", REFUSALS, ids=[text for _, _, text in REFUSALS])
def test_refusals(run, kind, text):
    with pytest.raises(kind, match=text):
        run(data(taper, 2, 3))
    assert not taper._C._is_transforming()


def test_tensors_that_outlive_grad_keep_their_history():
    w, kept = data(taper, 3, grad=True), []
    func.grad(lambda a: kept.append(a * w) or a.sum())(taper.full((3,), 2.0))
    (kept[0] + 1).sum().backward()
    assert w.grad.tolist() == [2, 2, 2]


def test_an_example_prints_its_batch():
    texts = []
    func.vmap(func.grad(lambda a: texts.append(repr(a)) or a))(taper.tensor([1.5, 2.5]))
    assert "example of shape []" in texts[0] and "[1.5, 2.5]" in texts[0]
