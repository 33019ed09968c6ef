"""The operator table's rows for losses, gradients, optimizers and distributions."""

import math

import torch
import torch.distributions as D
import torch.nn.functional as F
from torch.optim.adam import adam
from torch.optim.sgd import sgd
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from operator_table import ROWS, aten, row

__all__ = ["ROWS"]


def gradient(names, forward, *builders, **options):
    """Rows with the arguments that PyTorch's own backward pass through `forward` gives each operator."""

    def arguments(g, build, name):
        calls = []

        class Spy(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                if function.overloadpacket.__name__ == name:
                    calls.append(
                        (*(a.detach() if isinstance(a, torch.Tensor) else a for a in args), kwargs or {})
                    )
                return function(*args, **(kwargs or {}))

        first, *rest = build(g)
        if "batch_norm" in name and first.numel() == 0:
            raise ValueError("PyTorch aborts")
        result = forward(first.requires_grad_(), *rest)
        result = result[0] if isinstance(result, tuple) else result
        grad = g.w(1, *result.shape)[0].to(result.dtype)
        with Spy():
            result.backward(grad)
        if not calls:
            raise ValueError(f"PyTorch did not call {name}")
        return calls[0]

    for name in names.split():
        row(
            name,
            *(lambda g, build=build, name=name: arguments(g, build, name) for build in builders),
            **options,
        )


def plain(*options):
    return lambda g: (g.x(), *options)


def without_nan(*options):
    """At a NaN, PyTorch's vector loop and its loop over the last elements give different gradients."""
    return lambda g: (g.x().nan_to_num(0, torch.inf, -torch.inf), *options)


def in_float32(operator):
    """PyTorch rounds a 16-bit position to a place that may be another pixel's."""

    def call(*args):
        wide = pytree.tree_map_only(torch.Tensor, lambda t: t.float() if t.itemsize < 4 else t, args)
        return [t.to(args[0].dtype) for t in operator(*wide)]

    return call


def image(dims, *options):
    return lambda g: (g.image(dims), *options)


for name in [
    "gelu",
    "silu",
    "mish",
    "sigmoid",
    "tanh",
    "hardsigmoid",
    "leaky_relu",
    "softplus",
    "log_sigmoid",
]:
    gradient(f"{name}_backward", getattr(aten, name), plain())
for name in ["hardswish", "hardtanh", "elu", "hardshrink", "softshrink"]:
    gradient(f"{name}_backward", getattr(aten, name), without_nan())
gradient("gelu_backward", lambda x: F.gelu(x, approximate="tanh"), plain())
gradient("elu_backward", lambda x: aten.elu_(x.clone(), 0.5, 2, 1.5), without_nan())
gradient("threshold_backward", F.threshold, plain(0, 0), plain(1, 2))
gradient("logit_backward", torch.logit, lambda g: (g.w() + 0.5,), without_nan(0.1))
gradient("glu_backward", F.glu, lambda g: (g.x(g.a, 2 * g.b, g.c), 1))
gradient("_prelu_kernel_backward", F.prelu, lambda g: (g.x(), g.w(g.b)))
gradient("_softmax_backward_data", torch.softmax, plain(-1), plain(0))
gradient("_log_softmax_backward_data", torch.log_softmax, plain(-1), plain(0))
row("_prelu_kernel", lambda g: (g.x(), g.w(g.b, 1)))
row("log_sigmoid_forward", plain(), oracle=lambda x: (F.logsigmoid(x), (-x.detach().abs()).exp()))
row("native_dropout_backward", lambda g: (g.x(), g.m(), 2.0))

gradient("select_backward", aten.select, plain(1, -1))
gradient("slice_backward", aten.slice, plain(2, 1, None, 2), plain(0, -2, 99, 1))
gradient("diagonal_backward", aten.diagonal, plain(1, 2, 1))
gradient("unfold_backward", aten.unfold, plain(2, 3, 2), plain(1, 1, 2))
row("index_select_backward", lambda g: (g.x(g.a, 6, g.c), [g.a, g.b, g.c], 1, g.i(g.b, 6)))
row("trace_backward", lambda g: (g.scalar(), [g.b, g.b + 1]))
row("masked_scatter_backward", lambda g: (g.x(), g.m(), [g.a + 1, g.b, g.c]))
row("sum_to_size", lambda g: (g.x(), [g.b, 1]))
row("is_same_size", lambda g: (g.x(), g.x()), lambda g: (g.x(), g.x(g.c)))
for dims in (1, 2, 3):
    for name in (f"reflection_pad{dims}d", f"replication_pad{dims}d"):
        gradient(f"{name}_backward", getattr(aten, name), image(dims, [1, 2] * dims))
    gradient(f"upsample_nearest{dims}d_backward", F.interpolate, image(dims, [4, 9, 7][:dims]))

for name, dims, mode, options in [
    ("upsample_linear1d", 1, "linear", {}),
    ("upsample_bilinear2d", 2, "bilinear", {"align_corners": True}),
    ("upsample_trilinear3d", 3, "trilinear", {}),
    ("upsample_bicubic2d", 2, "bicubic", {}),
    ("_upsample_nearest_exact2d", 2, "nearest-exact", {}),
    ("_upsample_bilinear2d_aa", 2, "bilinear", {"antialias": True}),
    ("_upsample_bicubic2d_aa", 2, "bicubic", {"antialias": True}),
]:
    resize = lambda x, size, m=mode, o=options: F.interpolate(x, size, mode=m, **o)  # noqa: E731
    gradient(f"{name}_backward", resize, image(dims, [4, 9, 7][:dims]))
gradient("avg_pool3d_backward", F.avg_pool3d, image(3, 3, 2, 1, True, False))
gradient("_adaptive_avg_pool3d_backward", F.adaptive_avg_pool3d, image(3, [2, 3, 4]))
gradient("max_pool3d_with_indices_backward", F.max_pool3d, image(3, 3, 2, 1))
for dims in (2, 3):
    name = f"adaptive_max_pool{dims}d"
    gradient(f"{name}_backward", getattr(aten, name), image(dims, [2, 3, 4][:dims]))
    for mode, padding in [(0, 0), (1, 1), (0, 2), (2, 0)][: 6 - dims]:
        gradient(
            f"grid_sampler_{dims}d_backward",
            aten.grid_sampler,
            lambda g, d=dims, o=(mode, padding, False): (
                g.w(*g.image(d).shape),
                (2.5 * g.w(g.a, *[2] * d, d)).requires_grad_(),
                *o,
            ),
            oracle=in_float32(getattr(aten, f"grid_sampler_{dims}d_backward")),
        )
for p in (1.0, 2.0, 3.0):
    gradient("_cdist_backward", aten._cdist_forward, lambda g, p=p: (g.w(), g.w(g.a, 2, g.c), p, 2))
    gradient("_pdist_backward", aten.pdist, lambda g, p=p: (g.w(g.b + 1, g.c + 1), p))

for training in (False, True):
    gradient(
        "native_batch_norm_backward",
        aten.native_batch_norm,
        lambda g, t=training: (
            g.image(),
            *(g.p(g.b).contiguous().requires_grad_(i < 2) for i in range(4)),
            t,
            0.1,
            1e-3,
        ),
    )


def weight_norm(g):
    return g.w(g.a + 1, g.b, g.c + 1).contiguous(), g.p(g.a + 1, 1, 1).contiguous(), 0


def attention(g, *options):
    return *(g.w(g.a + 1, 2, g.c + 1, 8).contiguous() for _ in range(3)), 0.0, *options


row("_weight_norm_interface", weight_norm)
gradient("_weight_norm_interface_backward", aten._weight_norm_interface, weight_norm)
row(
    "_scaled_dot_product_flash_attention_for_cpu",
    lambda g: attention(g, True),
    lambda g: attention(g, False, {"attn_mask": g.w(g.c + 1, g.c + 1), "scale": 0.5}),
)
gradient(
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    aten._scaled_dot_product_flash_attention_for_cpu,
    lambda g: attention(g, True),
)

# Losses.


def classes(g, *rest):
    return g.x(g.a, g.b, *rest), g.i(g.b, g.a, *rest)


def signs(g):
    return (2 * g.i(2, g.a) - 1).to(g.dtype)


for r in (0, 1, 2):
    row("mse_loss l1_loss smooth_l1_loss huber_loss", lambda g, r=r: (g.x(), g.w(), r))
    for name in ("mse_loss", "smooth_l1_loss", "huber_loss"):
        gradient(f"{name}_backward", getattr(aten, name), lambda g, r=r: (g.x(), g.w(), r))
    row("binary_cross_entropy", lambda g, r=r: (g.p() / 5, g.p() / 5, g.p() if r else None, r))
    gradient(
        "binary_cross_entropy_backward",
        aten.binary_cross_entropy,
        lambda g, r=r: (g.p() / 5, g.p() / 5, g.p(), r),
    )
    row(
        "binary_cross_entropy_with_logits",
        lambda g, r=r: (4 * g.w(), g.p() / 5, *[g.p() if r else None] * 2, r),
    )
    row("kl_div", lambda g, r=r: (g.w(), g.p(), r, {"log_target": r == 2}))
    row("margin_ranking_loss", lambda g, r=r: (g.x(g.a), g.x(g.a), signs(g), 0.5, r))
    row("cosine_embedding_loss", lambda g, r=r: (g.w(g.a, g.b), g.w(g.a, g.b), signs(g), -0.5, r))
    row("triplet_margin_loss", lambda g, r=r: (g.w(), g.w(), g.w(), 0.5, 2.0, 1e-6, r == 1, r))
    row("nll_loss nll_loss_forward nll_loss_nd", lambda g, r=r: (*classes(g), g.p(g.b) if r else None, r, 0))
    row("nll_loss2d_forward nll_loss_nd", lambda g, r=r: (*classes(g, 2, g.c), None, r, 1))
    gradient("nll_loss_backward", aten.nll_loss, lambda g, r=r: (*classes(g), g.p(g.b), r, 0))
    gradient("nll_loss2d_backward", aten.nll_loss2d, lambda g, r=r: (*classes(g, 2, g.c), None, r, 1))
    row(
        "cross_entropy_loss",
        lambda g, r=r: (*classes(g), None, r, 0),
        lambda g, r=r: (*classes(g, g.c), g.p(g.b), r, 1, 0.2),
        lambda g, r=r: (g.w(g.a, g.b), g.p(g.a, g.b), g.p(g.b), r, -100, 0.1 * r),
    )

row("normal.float_float", lambda g: (1.0, 2.0, [g.a, g.b]), values=False)
row("rand.generator randn.generator", lambda g: ([g.a, g.b], {"generator": None}), values=False)
row("randint.generator", lambda g: (9, [g.a, g.b], {"generator": None}), values=False)
row("randint.low_generator", lambda g: (2, 9, [g.a, g.b], {"generator": None}), values=False)
row("randperm.generator", lambda g: (g.b, {"generator": None}), values=False)

# Taper's own.


def pulled(forward, grad, *inputs):
    """The gradients of `inputs`, as a function that PyTorch can differentiate again."""
    if not grad.is_floating_point():
        raise TypeError("there is no gradient of integers")
    found = torch.func.vjp(forward, *inputs)[1](grad)
    return found[0] if len(found) == 1 else found


def floats(oracle):
    def checked(*args):
        if not args[0].is_floating_point() or args[0].numel() == 0:
            raise TypeError("it takes floats")
        return oracle(*args)

    return checked


def through_zeros(forward):
    return floats(lambda grad, size, *_: pulled(forward, grad, grad.new_zeros(*grad.shape[:2], *size)))


def on_channels(t):
    return t[:, None, None]


def row_norm_gradient(grad, x, dims, mean, rstd, weight):
    normalized, weighted = (x if mean is None else x - mean) * rstd, grad * weight
    centered = weighted if mean is None else weighted - weighted.mean(-1, True)
    first = (centered - normalized * (weighted * normalized).mean(-1, True)) * rstd
    return first, (grad * normalized).sum((0, 1)), grad.sum((0, 1))


def losses_and_totals(x, weight, bias, target, ignored, block):
    logits = F.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, target, ignore_index=ignored, reduction="none"), logits.logsumexp(1)


def adam_step(
    params, grads, averages, squares, maxima, steps, lr, beta1, beta2, eps, decay, decoupled, maximize
):
    counts = [torch.tensor(step - 1) for step in steps]
    options = dict(amsgrad=bool(maxima), beta1=beta1, beta2=beta2, lr=lr, weight_decay=decay, eps=eps)
    adam(
        params,
        grads,
        averages,
        squares,
        maxima,
        counts,
        decoupled_weight_decay=decoupled,
        maximize=maximize,
        **options,
    )


def sgd_step(params, grads, velocities, lr, momentum, dampening, decay, nesterov, maximize):
    options = dict(lr=lr, momentum=momentum, dampening=dampening, nesterov=nesterov, maximize=maximize)
    sgd(params, grads, velocities or [None] * len(params), weight_decay=decay, **options)


def fused_update(written, read, *_):
    if not read[0].is_floating_point():
        raise TypeError("parameters are floats")
    for first, second, other in zip(written[::2], written[1::2], read):
        second.mul_(0.5).add_(first)
        first.add_(other, alpha=2)


def lists(g, *makers):
    if not g.dtype.is_floating_point:
        raise TypeError("parameters are floats")
    return [[make(), make(7)] if make else [] for make in makers]


row(
    "taper::pad_to",
    lambda g: (g.x(), [g.a, g.b + 1, g.c + 2]),
    oracle=lambda x, size: F.pad(x, [0, 2, 0, 1, 0, 0]),
)
row("taper::power_of_size", lambda g: (g.p(), 0.5), oracle=torch.pow)
row("taper::random_key", lambda g: ("cpu",), oracle=lambda _: torch.tensor(0), values=False)
row(
    "taper::mask_from_key",
    lambda g: (torch.tensor(7), [g.a, g.c], 1.0),
    oracle=lambda _, size, p: torch.ones(size).bool(),
)
row(
    "taper::patches",
    lambda g: (g.image(), [3, 2], [1, 2], [1, 0], [1, 1]),
    oracle=lambda x, kernel, stride, padding, _: F.unfold(x, kernel, 1, padding, stride).mT.unflatten(
        1, (x.shape[2], -1)
    ),
)
row("taper::turn_kernel", lambda g: (g.image(), 1), oracle=lambda x, _: x.transpose(0, 1).flip(2, 3))
row(
    "taper::correlate",
    lambda g: (g.w(g.a, 6, g.c, g.b // 2 + 1), g.image(channels=4), [3, 2], [1, 2], [0, 0], [1, 1], 2),
    oracle=floats(
        lambda small, large, kernel, *options: torch.nn.grad.conv2d_weight(
            large, [6, 2, *kernel], small, *options
        )
    ),
)
row(
    "taper::max_pool_backward",
    lambda g: (g.w(g.a, g.b, g.c + 3, g.b + 3), g.image(), [2, 2], [1, 1], [1, 1], [1, 1], False),
    oracle=lambda grad, x, *options: pulled(lambda t: aten.max_pool2d(t, *options), grad, x),
)
row(
    "taper::avg_pool_backward",
    lambda g: (g.w(g.a, g.b, g.c + 2, 3), [g.c + 1, 5], [2, 2], [1, 2], [1, 1], False, False, None),
    oracle=through_zeros(lambda t: F.avg_pool2d(t, 2, [1, 2], 1, False, False)),
)
row(
    "taper::adaptive_avg_pool_backward",
    lambda g: (g.w(g.a, g.b, 2, 3), [g.c + 1, 7]),
    oracle=through_zeros(lambda t: F.adaptive_avg_pool2d(t, [2, 3])),
)
row(
    "taper::resize_backward",
    lambda g: (g.w(g.a, g.b, 3, 9), [g.c + 1, 7], [0.0, 0.0], 0, False),
    oracle=through_zeros(lambda t: F.interpolate(t, [3, 9])),
)
row(
    "taper::attention_backward",
    lambda g: (g.w(), g.w(), g.w(), g.w(), None, True, 0.5, False, None, 0.0, True),
    oracle=floats(
        lambda grad, q, k, v, *_: pulled(
            lambda *t: F.scaled_dot_product_attention(*t, is_causal=True, scale=0.5), grad, q, k, v
        )
    ),
)
row(
    "taper::channel_moments",
    lambda g: (g.p(*g.image().shape),),
    oracle=floats(lambda x: torch.var_mean(x, (0, 2, 3), correction=0)),
)
row(
    "taper::channel_sums",
    lambda g: (g.w(*g.image().shape), g.image(), g.w(g.b)),
    oracle=floats(
        lambda x, other, center: (x.sum((0, 2, 3)), (x * (other - on_channels(center))).sum((0, 2, 3)))
    ),
)
row(
    "taper::scale_channels",
    lambda g: (g.image(), g.w(g.b), g.w(g.b), g.w(g.b)),
    oracle=floats(
        lambda x, center, scale, shift: (x - on_channels(center)) * on_channels(scale) + on_channels(shift)
    ),
)
row(
    "taper::row_norm_backward",
    lambda g: (g.w(), g.w(), 1, g.w(g.a, g.b, 1), g.p(g.a, g.b, 1), g.w(g.c)),
    lambda g: (g.w(), g.w(), 1, None, g.p(g.a, g.b, 1), g.w(g.c)),
    oracle=floats(row_norm_gradient),
)
row(
    "taper::softmax_loss",
    lambda g: (*classes(g), 0),
    oracle=lambda x, target, ignored: F.cross_entropy(x, target, ignore_index=ignored, reduction="none"),
)
row(
    "taper::softmax_loss_backward",
    lambda g: (g.w(g.a), g.w(g.a, g.b), g.i(g.b, g.a), 0),
    oracle=lambda grad, x, target, ignored: pulled(
        lambda t: F.cross_entropy(t, target, ignore_index=ignored, reduction="none"), grad, x
    ),
)
row(
    "taper::linear_softmax_loss",
    lambda g: (g.w(g.a, g.c), g.w(5, g.c), g.w(5), g.i(5, g.a), 1, 2),
    lambda g: (g.w(g.a, g.c), g.w(5, g.c), None, g.i(5, g.a), -100, 8),
    oracle=floats(losses_and_totals),
)
row(
    "taper::linear_cross_entropy",
    *[
        lambda g, reduction=reduction: (
            g.w(g.a, g.c),
            g.w(5, g.c),
            g.i(5, g.a),
            g.w(5),
            None,
            reduction,
            1,
            3,
        )
        for reduction in range(3)
    ],
    oracle=lambda x, weight, target, bias, _, reduction, ignored, block: F.cross_entropy(
        F.linear(x, weight, bias), target, ignore_index=ignored, reduction=("none", "mean", "sum")[reduction]
    ),
)
row(
    "taper::adam_step_",
    lambda g: (*lists(g, g.w, g.w, g.w, g.p, None), [1.0, 3.0], 0.1, 0.9, 0.99, 1e-3, 0.5, True, False),
    lambda g: (*lists(g, g.w, g.w, g.w, g.p, g.p), [2.0, 2.0], 0.1, 0.9, 0.99, 1e-3, 0.5, False, True),
    oracle=adam_step,
)
row(
    "taper::fused_update_",
    lambda g: (
        [g.w(), g.w(), g.w(7), g.w(7)],
        [g.w(), g.w(7)],
        # The first result replaces an input that is read afterwards, and the second does not.
        "(x0, x1, x2) {x3 = constant(p=2.0); x4 = mul_add(x0, x2, x3); x5 = add(x0, x1, p=0.5)}",
        [4, 5],
    ),
    oracle=fused_update,
)
row(
    "taper::sgd_step_",
    lambda g: (*lists(g, g.w, g.w, None), 0.1, 0.0, 0.0, 0.5, False, True),
    lambda g: (*lists(g, g.w, g.w, g.w), 0.1, 0.9, 0.3, 0.0, False, False),
    lambda g: (*lists(g, g.w, g.w, g.w), 0.1, 0.9, 0.0, 0.5, True, False),
    oracle=sgd_step,
)


# The log-densities of distributions.


def log_density(family, *names):
    def oracle(value, *parameters):
        return family(**dict(zip(names, parameters)), validate_args=False).log_prob(value)

    return floats(oracle)


def all_within(x, low, high, open_low, open_high, whole):
    inside = (x > low if open_low else x >= low) & (x < high if open_high else x <= high)
    return bool((inside & (x.double() % 1 == 0 if whole else True)).all())


for name, family in (("normal", D.Normal), ("laplace", D.Laplace), ("cauchy", D.Cauchy)):
    row(
        f"taper::{name}_log_prob",
        lambda g: (g.x(), g.w(g.c), g.p()),
        oracle=log_density(family, "loc", "scale"),
    )
row(
    "taper::student_t_log_prob",
    lambda g: (g.x(), g.p(g.c), g.w(), g.p()),
    oracle=log_density(D.StudentT, "df", "loc", "scale"),
)
row(
    "taper::gamma_log_prob",
    lambda g: (g.p(), g.p(g.c), g.p()),
    oracle=log_density(D.Gamma, "concentration", "rate"),
)
row(
    "taper::beta_log_prob",
    lambda g: (g.p() / 5, g.p(), g.p()),
    oracle=log_density(D.Beta, "concentration1", "concentration0"),
)
row(
    "taper::dirichlet_log_prob",
    lambda g: (g.p(g.a, g.c).softmax(-1), g.p(g.c)),
    oracle=log_density(D.Dirichlet, "concentration"),
)
row("taper::poisson_log_prob", lambda g: (g.p(), g.p(g.c)), oracle=log_density(D.Poisson, "rate"))
row(
    "taper::binomial_log_prob",
    lambda g: (g.p(), g.p(g.c) + 4, g.w()),
    oracle=log_density(D.Binomial, "total_count", "logits"),
)
row(
    "taper::negative_binomial_log_prob",
    lambda g: (g.p(), g.p(g.c), g.w()),
    oracle=log_density(D.NegativeBinomial, "total_count", "logits"),
)
row(
    "taper::categorical_log_prob",
    lambda g: (g.i(g.c, g.a, g.b), g.w(g.b, g.c)),
    oracle=lambda value, logits: logits.expand(*value.shape, -1).gather(-1, value[..., None])[..., 0],
)
row(
    "taper::categorical_entropy",
    lambda g: (g.p(), g.w()),
    oracle=floats(lambda probs, logits: -(probs * logits).sum(-1)),
)
row(
    "taper::normal_kl",
    lambda g: (g.w(), g.p(), g.w(g.c), g.p(g.c)),
    oracle=floats(lambda *t: D.kl_divergence(D.Normal(*t[:2]), D.Normal(*t[2:]))),
)
row(
    "taper::all_within",
    lambda g: (g.x(), -math.inf, math.inf, False, False, False),
    lambda g: (g.p().floor(), 1.0, 3.0, False, False, True),
    lambda g: (g.p().floor(), 1.0, 4.0, True, True, False),
    lambda g: (g.p(), 0.0, 4.0, False, False, True),
    oracle=all_within,
)


# Sparse matrices.


def groupings(g, is_sorted=False):
    """The entries of a matrix of `a` by `b`, grouped by row and by column. Some are in the same place."""
    rows, columns = g.i(g.a, 3 * g.a), g.i(g.b, 3 * g.a)
    if is_sorted:
        rows = rows.sort()[0]

    def grouped(keys, others, size):
        offsets, order = group_by_key(keys, size)
        return [offsets, others[order], order]

    return grouped(rows, columns, g.a)[: 2 if is_sorted else 3], grouped(columns, rows, g.b)


def group_by_key(keys, groups):
    return F.pad(keys.bincount(minlength=groups).cumsum(0), [1, 0]), keys.argsort(stable=True)


def places_of(grouping):
    """The row and the column of each value."""
    offsets, columns, *order = grouping
    places = torch.stack([torch.repeat_interleave(offsets.diff()), columns])
    return tuple(places[:, order[0].argsort()] if order else places)


def sparse_mm(values, dense, by_row, _):
    return values.new_zeros(len(by_row[0]) - 1, len(dense)).index_put(places_of(by_row), values, True) @ dense


row("taper::group_by_key", lambda g: (g.i(g.b, g.a * g.b * g.c), g.b), oracle=group_by_key)
row(
    "taper::sparse_mm",
    lambda g: (g.w(3 * g.a), g.w(g.b, g.c), *groupings(g)),
    lambda g: (g.w(3 * g.a), g.w(g.b, g.c), *groupings(g, is_sorted=True)),
    lambda g: (g.w(3 * g.a), g.w(g.b, g.c), groupings(g)[0], []),
    oracle=sparse_mm,
)
row(
    "taper::sparse_sampled_mm",
    lambda g: (g.w(g.a, g.c), g.w(g.b, g.c), *groupings(g)),
    lambda g: (g.w(g.a, g.c), g.w(g.b, g.c), *groupings(g, is_sorted=True)),
    lambda g: (g.w(g.a, g.c), g.w(g.b, g.c), groupings(g, is_sorted=True)[0], []),
    oracle=lambda left, right, by_row, _: (left @ right.T)[places_of(by_row)],
)
