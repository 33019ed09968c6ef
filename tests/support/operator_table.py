"""One row or more for every operator: its names, and a function from a Sampler to its arguments.

A trailing dict holds keyword arguments.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

aten = torch.ops.aten
ROWS = defaultdict(list)


@dataclass
class Row:
    arguments: Any
    oracle: Any = None  # In place of PyTorch's operator of the same name.
    values: bool = True  # False where the values are random or undefined.


def row(names, *builders, **options):
    for name in names.split():
        ROWS[name if "::" in name else f"aten::{name}"] += [Row(build, **options) for build in builders]


def with_in_place(names):
    return " ".join(
        f"{name} {name.replace('.', '_.') if '.' in name else name + '_'}" for name in names.split()
    )


# Pointwise.

row(
    with_in_place(
        "abs neg sign ceil floor round trunc reciprocal sqrt rsqrt exp expm1 log log1p log2 log10 sin cos "
        "tanh erf sigmoid square bitwise_not logical_not nan_to_num relu relu6 hardtanh leaky_relu silu "
        "hardsigmoid hardswish gelu elu selu celu mish"
    ),
    lambda g: (g.x(),),
)
row(
    "signbit tan asin acos atan sinh cosh asinh acosh atanh erfc isnan isinf isfinite isposinf isneginf "
    "negative absolute sgn frac exp2 deg2rad rad2deg special_expit special_erf sinc logit softplus "
    "log_sigmoid hardshrink softshrink angle",
    lambda g: (g.x(),),
)
row("abs neg exp sqrt reciprocal real imag angle view_as_real", lambda g: (g.z(),))
row("arccos arcsin arctan positive conj_physical", lambda g: (g.x(),), lambda g: (g.w(),))
row("conj_physical", lambda g: (g.z(),))
row("logit", lambda g: (g.x(), 0.1))
row("round.decimals", lambda g: (g.x(), {"decimals": 1}), lambda g: (g.x() * 9, {"decimals": -1}))
row("nan_to_num", lambda g: (g.x(), 1.0, 2.0, -3.0))
row("gelu", lambda g: (g.x(), {"approximate": "tanh"}))
row("elu", lambda g: (g.x(), 0.5, 2.0, 1.5))
row("celu leaky_relu hardshrink softshrink", lambda g: (g.x(), 0.25))
row("softplus threshold threshold_", lambda g: (g.x(), 2, 3))
row("hardtanh", lambda g: (g.x(), 0.5, 2.5))
row(
    "clamp clamp_ clip clip_",
    lambda g: (g.x(), 1, 3),
    lambda g: (g.x(), None, 0.5),
    lambda g: (g.x(), 2, 1),
    lambda g: (g.x(), math.nan),
)
row(
    "clamp.Tensor clamp_.Tensor clip.Tensor",
    lambda g: (g.x(), g.x(g.c), g.x()),
    lambda g: (g.x(), None, g.x()),
)
row(with_in_place("clamp_min clamp_max"), lambda g: (g.x(), 1), lambda g: (g.x(), 0.5))
row("prelu", lambda g: (g.x(), g.w(g.b)), lambda g: (g.x(), g.w(1)))
row("glu", lambda g: (g.x(g.a, 2 * g.b, g.c), 1))

BINARY = (
    lambda g: (g.x(), g.x()),
    lambda g: (g.x(), g.x(g.b, 1)),
    lambda g: (g.x(), g.x(dtype=torch.int32)),
    lambda g: (g.x(), torch.tensor(1.5, dtype=torch.float64)),
    lambda g: (g.x(g.c, dtype=torch.uint8), g.x()),
)
NUMBERS = (lambda g: (g.x(), 3), lambda g: (g.x(), -1.5), lambda g: (g.x(), True))
row(with_in_place("add.Tensor sub.Tensor mul.Tensor div.Tensor"), *BINARY, *NUMBERS)
row(
    "add.Tensor sub.Tensor mul.Tensor div.Tensor eq.Tensor",
    lambda g: (g.z(), g.p()),
    lambda g: (g.z(), g.z()),
)
row(
    with_in_place(
        "bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor logical_and logical_or logical_xor"
    ),
    *BINARY,
)
row(
    "atan2 arctan2 copysign.Tensor maximum minimum max.other min.other fmax fmin rsub.Tensor "
    "multiply.Tensor subtract.Tensor divide.Tensor true_divide.Tensor eq.Tensor ne.Tensor lt.Tensor "
    "le.Tensor gt.Tensor ge.Tensor greater.Tensor less.Tensor __and__.Tensor __or__.Tensor __xor__.Tensor "
    "__iand__.Tensor __ior__.Tensor __ixor__.Tensor xlogy.Tensor logaddexp clamp_min.Tensor "
    "clamp_max.Tensor",
    *BINARY,
)
row(with_in_place("add.Scalar sub.Scalar mul.Scalar div.Scalar fmod.Scalar remainder.Scalar"), *NUMBERS)
row(
    "copysign.Scalar rsub.Scalar multiply.Scalar floor_divide.Scalar eq.Scalar ne.Scalar lt.Scalar "
    "le.Scalar gt.Scalar ge.Scalar greater.Scalar less.Scalar bitwise_and.Scalar bitwise_or.Scalar "
    "bitwise_xor.Scalar __and__.Scalar __or__.Scalar __xor__.Scalar __iand__.Scalar __ior__.Scalar "
    "__ixor__.Scalar",
    *NUMBERS,
)
row("greater_equal.Tensor less_equal.Tensor not_equal.Tensor", *BINARY)
row("greater_equal.Scalar less_equal.Scalar not_equal.Scalar isin.Tensor_Scalar", *NUMBERS)
row("subtract.Scalar divide.Scalar true_divide.Scalar", *NUMBERS)
row("eq.Scalar lt.Scalar add.Scalar", lambda g: (g.x(), 259), lambda g: (g.x(), -1))
row("add.Tensor sub.Tensor rsub.Tensor", lambda g: (g.x(), g.x(), {"alpha": 3}))
DIVIDING = (lambda g: (g.x(), g.p()), lambda g: (g.x(), -g.p(g.c)), lambda g: (g.x(), g.x()))
row(with_in_place("fmod.Tensor remainder.Tensor") + " floor_divide floor_divide_.Tensor", *DIVIDING)
for mode in (None, "floor", "trunc"):
    row("div.Tensor_mode div_.Tensor_mode", lambda g, mode=mode: (g.x(), -g.p(), {"rounding_mode": mode}))
    row("div.Scalar_mode", lambda g, mode=mode: (g.x(), 2, {"rounding_mode": mode}))
row("remainder.Scalar_Tensor pow.Scalar", lambda g: (2, g.p()), lambda g: (1.5, g.x()))
row("pow.Tensor_Tensor pow_.Tensor", lambda g: (g.x(), g.p()), lambda g: (g.p(), g.x()))
row(
    "pow.Tensor_Scalar pow_.Scalar",
    *(lambda g, e=e: (g.x(), e) for e in (2, 3, 0.5, -0.5, -1, 0, 1, 2.0, 1.7)),
)
row(
    "bitwise_left_shift.Tensor bitwise_right_shift.Tensor __lshift__.Tensor __rshift__.Tensor",
    lambda g: (g.x(), g.p()),
)
row(
    "bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar __lshift__.Scalar __rshift__.Scalar",
    lambda g: (g.x(), 2),
)
row("atan2.out", lambda g: (g.x(), g.x(), {"out": g.x(0)}), lambda g: (g.x(), g.x(), {"out": g.x()}))
row(with_in_place("addcmul addcdiv"), lambda g: (g.x(), g.x(), g.p(g.c), {"value": 2}))
row("lerp.Scalar lerp_.Scalar", lambda g: (g.x(), g.x(), 0.75))
row("lerp.Tensor lerp_.Tensor", lambda g: (g.x(), g.x(), g.w() + 0.5))
row("where.self", lambda g: (g.m(), g.x(), g.x(g.c)), lambda g: (g.m(g.c), g.x(), g.x(dtype=torch.int32)))
row("where.ScalarSelf", lambda g: (g.m(), 2.5, g.x()))
row("where.ScalarOther masked_fill.Scalar masked_fill_.Scalar", lambda g: (g.m(), g.m(), 1))
row("where.ScalarOther", lambda g: (g.m(), g.x(), 2))
row("where.Scalar", lambda g: (g.m(), 2, 0.5))
row(
    "masked_fill.Scalar masked_fill_.Scalar",
    lambda g: (g.x(), g.m(g.c), 2),
    lambda g: (g.x(), g.m(), -math.inf),
)
row("masked_fill.Tensor masked_fill_.Tensor", lambda g: (g.x(), g.m(), g.scalar()))
row("isclose allclose", lambda g: (g.x(), g.x(), 0.3, 1.0), lambda g: (x := g.x(), x.clone(), 0.0, 0.0, True))
row("equal", lambda g: (g.x(), g.x()), lambda g: (x := g.x(), x.clone()))
row("isin.Tensor_Tensor", lambda g: (g.x(), g.x(g.c)), lambda g: (g.x(), g.x(g.c), {"invert": True}))
row("complex polar", lambda g: (g.p(), g.w()))

# Views.

row(
    "alias detach detach_ lift_fresh resolve_conj resolve_neg ravel squeeze mT numpy_T real atleast_1d "
    "atleast_2d flatten.using_ints",
    lambda g: (g.x(),),
)
row("t t_ atleast_2d", lambda g: (g.x(g.a, g.b),), lambda g: (g.x(g.c),))
row(
    "view reshape _unsafe_view",
    lambda g: (g.x(), [g.a * g.b, g.c]),
    lambda g: (g.x(), [-1]),
    lambda g: (g.x(g.a, 6, g.c), [g.a, 2, 1, 3, g.c]),
)
row("view_as reshape_as", lambda g: (g.x(), g.x(g.c, g.a * g.b)))
row("view.dtype", *(lambda g, t=t: (g.x(g.a, 8), t) for t in (torch.uint8, torch.int32, torch.int64)))
row("view_as_complex", lambda g: (g.x(g.a, g.b, 2),))
row("as_strided", lambda g: (g.x(), [g.b, 2], [1, 2], 1), lambda g: (g.x(), [g.c], [2]))
row(
    "expand broadcast_to", lambda g: (g.x(g.a, 1, g.c), [2, -1, g.b, g.c]), lambda g: (g.x(), [g.a, g.b, g.c])
)
row("expand_as", lambda g: (g.x(g.b, 1), g.x()))
row("permute", lambda g: (g.x(), [2, 0, -2]), lambda g: (g.scalar(), []))
row("transpose.int transpose_ swapaxes swapdims movedim.int moveaxis.int", lambda g: (g.x(), 0, -1))
row("movedim.intlist", lambda g: (g.x(), [0, 1], [2, 0]))
row("select.int", lambda g: (g.x(), 1, -1), lambda g: (g.x(), -1, g.c - 1))
row(
    "slice.Tensor",
    lambda g: (g.x(), 2, 1, 2**63 - 1, 2),
    lambda g: (g.x(), 1, -3, -1),
    lambda g: (g.x(), 0, 9, 2),
)
row("narrow", lambda g: (g.x(), 1, -2, 2), lambda g: (g.x(), 2, 1, g.c - 1))
row("squeeze.dim squeeze_.dim unsqueeze unsqueeze_", lambda g: (g.x(), -1), lambda g: (g.x(g.a, 1, g.c), 1))
row("squeeze.dims", lambda g: (g.x(1, g.b, 1), [0, 1, 2]), lambda g: (g.x(), []))
row("diagonal", lambda g: (g.x(),), lambda g: (g.x(), -1, 2, 0), lambda g: (g.x(), 9, 1, 2))
row("unfold", lambda g: (g.x(), -1, 3, 2), lambda g: (g.x(), 0, 1, 1))
row("flatten.using_ints", lambda g: (g.x(), 1, 2))
row(
    "unflatten.int", lambda g: (g.x(g.a, 2 * g.b), 1, [2, -1]), lambda g: (g.x(g.a * g.b, g.c), 0, [g.a, g.b])
)
row("broadcast_tensors", lambda g: ([g.x(), g.x(g.b, 1), g.m(g.c)],))
row("meshgrid", lambda g: ([g.x(g.a), g.x(g.b)],))
row("meshgrid.indexing", lambda g: ([g.x(g.a), g.x(g.b), g.x(g.c)], {"indexing": "xy"}))
row(
    "split.Tensor unsafe_split.Tensor chunk unsafe_chunk tensor_split.sections",
    lambda g: (g.x(g.a, 7), 3, 1),
    lambda g: (g.x(), 2, -1),
)
row("split_with_sizes split.sizes tensor_split.indices", lambda g: (g.x(), [1, 0, g.c - 1], 2))
row("unsafe_split_with_sizes", lambda g: (g.x(), [1, g.c - 1], 2))
row("narrow.Tensor", lambda g: (g.x(), 1, torch.tensor(1), 2))
row("cartesian_prod", lambda g: ([g.x(g.a), g.x(g.c)],))
row("squeeze_", lambda g: (g.x(1, g.b, 1),))
row("unbind.int", lambda g: (g.x(g.a, 3, g.c), 1))
row("resize_", lambda g: (g.x(g.b, g.a + 2).contiguous(), [g.b, g.a]), lambda g: (g.x(2), [1, 2]))
row("resize_", lambda g: (g.x(2), [g.a, 9, 9]), values=False)

# Copies.

row("clone contiguous lift_fresh_copy _to_copy", lambda g: (g.x(),))
row("clone contiguous _to_copy", lambda g: (g.image(), {"memory_format": torch.channels_last}))
for target in (
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int8,
    torch.bool,
    torch.complex64,
):
    row(
        "to.dtype",
        lambda g, t=target: (g.x().nan_to_num(0, 0, 0) if t in (torch.int64, torch.int8) else g.x(), t),
    )
row("to.device", lambda g: (g.x(), "cpu", torch.float32, False, True))
row(
    "to.dtype_layout _to_copy",
    lambda g: (g.x(), {"dtype": torch.float64, "layout": torch.strided, "device": "cpu"}),
)
row("to.other type_as", lambda g: (g.x(), g.x(2, dtype=torch.float64)))
row("copy copy_", lambda g: (g.x(), g.x(g.c, dtype=torch.int32)), lambda g: (g.x(), g.x()))
row(
    "cat concat concatenate",
    lambda g: ([g.x(), g.x(g.a, 2, g.c, dtype=torch.int32), g.x(0)], 1),
    lambda g: ([g.image(), g.image()], 1),
)
row("stack", lambda g: ([g.x(), g.x()], -1))
row("vstack hstack", lambda g: ([g.x(), g.x()],), lambda g: ([g.x(g.c), g.x(g.c)],))
row("slice_scatter", lambda g: (g.x(), g.x(g.a, g.b, g.c // 2), 2, 1, None, 2))
row("select_scatter", lambda g: (g.x(), g.x(g.a, g.c), 1, -1))
row("diagonal_scatter", lambda g: (g.x(g.c, g.c), g.x(g.c - 1), 1))
row("as_strided_scatter", lambda g: (g.x().contiguous(), g.x(2, 2), [2, 2], [1, 3], 1))
row("fliplr flipud rot90", lambda g: (g.x(),))
row("rot90", *(lambda g, k=k: (g.x(), k, [2, 0]) for k in (0, 2, -1)))
row("flip", lambda g: (g.x(), [0, -1]), lambda g: (g.x(), [0]))
row("roll", lambda g: (g.x(), [1, -7], [0, 2]), lambda g: (g.x(), [2]))
row("repeat tile", lambda g: (g.x(), [2, 1, 3, 2]), lambda g: (g.x(g.c), [g.a, 2]))
row("tile", lambda g: (g.x(), [2]))
row("repeat_interleave.self_int", lambda g: (g.x(), 2, 1), lambda g: (g.x(), g.b))
row("repeat_interleave.self_Tensor", lambda g: (g.x(), g.i(3, g.b), 1))
row("repeat_interleave.Tensor", lambda g: (g.i(3, g.c),))
row(
    "constant_pad_nd",
    lambda g: (g.x(), [1, 2, -1, 3], 1),
    lambda g: (g.image(), [2, -1, 0, 1]),
    lambda g: (g.x(), []),
)
for dims in (1, 2, 3):
    row(
        f"reflection_pad{dims}d replication_pad{dims}d",
        lambda g, n=dims: (g.image(n), [2, 1, 0, 2, -1, 3][: 2 * n]),
    )
row(
    "pad",
    *(lambda g, m=m: (g.image(), [1, 2, 2, 0], m) for m in ("constant", "reflect", "replicate", "circular")),
)
row(with_in_place("tril triu") + " diag_embed", lambda g: (g.x(),), lambda g: (g.x(), -1))
row("diag", lambda g: (g.x(g.c), 1), lambda g: (g.x(g.b, g.c), -1))
row("pixel_shuffle channel_shuffle", lambda g: (g.image(channels=4 * g.b), 2))
# PyTorch returns an empty input with its shape unchanged, so the sizes are never 0.
row("pixel_unshuffle", lambda g: (g.x(g.a + 1, 2, 2 * g.b, 2 * g.c + 2), 2))

# Factories.

row("zeros ones", lambda g: ([g.a, g.c],), lambda g: ([], {"dtype": g.dtype}))
row("full", lambda g: ([g.a, g.c], 2), lambda g: ([g.c], True), lambda g: ([g.b], 2.5, {"dtype": g.dtype}))
row("scalar_tensor", lambda g: (3,), lambda g: (2.5, {"dtype": g.dtype}))
row("zeros_like ones_like zero zero_", lambda g: (g.x(),))
row("full_like fill.Scalar fill_.Scalar", lambda g: (g.x(), 2.5))
row("fill.Tensor fill_.Tensor", lambda g: (g.x(), g.scalar()))
row("new_zeros new_ones", lambda g: (g.x(), [g.c, 2]))
row("new_full", lambda g: (g.x(), [g.c], 3))
row("arange", lambda g: (g.c,), lambda g: (g.c + 0.5, {"dtype": g.dtype}))
row("arange.start", lambda g: (1, g.c + 2, {"dtype": g.dtype}))
row(
    "arange.start_step",
    lambda g: (g.c, -4, -3),
    lambda g: (0.5, g.b + 1, 0.3),
    lambda g: (2**60, 2**60 + 7, 2),
)
row("linspace", lambda g: (1, 9, g.c, {"dtype": g.dtype}), lambda g: (-2.5, 0.5, g.b), lambda g: (g.a, 9, 4))
row("logspace", lambda g: (0, 2, g.c, 3.0))
row("eye hann_window", lambda g: (g.c, {"dtype": g.dtype}))
row("triu_indices tril_indices", lambda g: (g.a, g.c, 1))
row("multinomial", lambda g: (g.p(g.a, g.c + 2), 2), lambda g: (g.p(g.b), 9, True), values=False)
row("eye.m", lambda g: (g.a, g.c))
row("hann_window.periodic", lambda g: (g.c, False))
row("one_hot", lambda g: (g.i(4, g.a, g.c), 6), lambda g: (g.i(4, g.c),))
row("empty.memory_format rand randn", lambda g: ([g.a, g.c], {"dtype": g.dtype}), values=False)
row("empty_strided", lambda g: ([g.a, g.c], [1, g.a + 1]), values=False)
row("empty_permuted", lambda g: ([g.a, g.b, g.c], [1, 2, 0]), values=False)
row(
    "empty_like rand_like randn_like uniform uniform_ normal_ exponential_ bernoulli_.float",
    lambda g: (g.x(),),
    values=False,
)
row("new_empty", lambda g: (g.x(), [g.c]), values=False)
row("bernoulli", lambda g: (g.w() + 0.5,), values=False)
row("bernoulli.p", lambda g: (g.x(), 0.3), values=False)
row("random_.from", lambda g: (g.x(), 0, 2), values=False)
row("randint", lambda g: (7, [g.a, g.c]), values=False)
row("randint.low", lambda g: (-3, 7, [g.a, g.c]), values=False)
row("randperm", lambda g: (g.c,), values=False)
DROPOUTS = "dropout dropout_ feature_dropout feature_dropout_ alpha_dropout native_dropout"
row(
    DROPOUTS,
    lambda g: (g.x(), 0.5, False),
    lambda g: (g.w(), 1.0, True) if g.dtype.is_floating_point else (g.x(), 0.0, False),
)
row(DROPOUTS, lambda g: (g.x(), 0.5, True), values=False)

# Numbers and checks.

row("sym_size.int sym_stride.int", lambda g: (g.x(), -1))
row("sym_numel sym_storage_offset sym_is_contiguous", lambda g: (g.x(),))
row("item _local_scalar_dense is_nonzero", lambda g: (g.scalar(),))
row("_assert_scalar", lambda g: (True, "message"))
row("_assert_async", lambda g: (g.p(1),))
row("_assert_async.msg", lambda g: (g.p(1), "message"))
row("_assert_tensor_metadata", lambda g: (g.x(), None, None, g.dtype))
row("sym_constrain_range sym_constrain_range_for_size", lambda g: (g.c, {"min": 0, "max": 200}))
row("_linalg_check_errors", lambda g: (torch.zeros(g.a, dtype=torch.int32), "cholesky", {"is_matrix": False}))

# Reductions.

OVER_DIMS = (
    lambda g: (g.x(), [0]),
    lambda g: (g.x(), [-1], True),
    lambda g: (g.x(), [0, 2]),
    lambda g: (g.x(), []),
    lambda g: (g.image(), [2, 3], True),
)
OVER_DIM = (lambda g: (g.x(), 0), lambda g: (g.x(), 1, True), lambda g: (g.x(), -1))
row(
    "sum mean max min any all argmax argmin count_nonzero var std nonzero nonzero_numpy argwhere norm.Scalar",
    lambda g: (g.x(),),
)
row(
    "sum mean cumsum prod.dim_int",
    lambda g: (g.x(g.c), {"dtype": torch.float64}),
    lambda g: (g.x(g.b), 0, {"dtype": torch.float64}),
)
row("prod", lambda g: (g.x(g.a, 3),))
row("sum.dim_IntList mean.dim amax amin any.dims all.dims", *OVER_DIMS)
row(
    "logsumexp frobenius_norm.dim count_nonzero.dim_IntList",
    lambda g: (g.x(), [0]),
    lambda g: (g.x(), [0, 2]),
)
row("any.dim all.dim argmax argmin max.dim min.dim", *OVER_DIM)
row("prod.dim_int cumprod", lambda g: (g.x(), 0), lambda g: (g.x(g.a, g.c, 4), -1))
row("cumsum cumsum_ count_nonzero", lambda g: (g.x(), 0), lambda g: (g.x(), -1))
row("argmax argmin", lambda g: (g.x(), None, True))
row("nansum aminmax", lambda g: (g.x(),))
row("bincount", lambda g: (g.i(5, g.c),), lambda g: (g.i(3, g.c), g.x(g.c), 6))
row(
    "var.dim std.dim var_mean.dim std_mean.dim",
    lambda g: (g.x(), [0]),
    lambda g: (g.x(), [0, 2], False, True),
)
row(
    "var.correction std.correction var_mean.correction std_mean.correction",
    lambda g: (g.x(),),
    lambda g: (g.x(), [-1], {"correction": 1.5, "keepdim": True}),
)
row(
    "linalg_vector_norm norm.ScalarOpt_dim linalg_norm",
    *(lambda g, p=p: (g.x(), p, [-1], True) for p in (2, 1, 0, 3, -1, math.inf, -math.inf)),
)
row("cosine_similarity pairwise_distance", lambda g: (g.x(), g.x(g.b, g.c)))
row(
    "cdist _cdist_forward",
    *(lambda g, p=p: (g.x(), g.x(1, g.b + 1, g.c), p, None) for p in (2.0, 1.0, 0.0, 3.0, math.inf)),
)
row(
    "pdist _pdist_forward",
    lambda g: (g.x(g.b, g.c).contiguous(),),
    lambda g: (g.x(g.a, g.c).contiguous(), 1.0),
)
row("diff", lambda g: (g.x(),), lambda g: (g.x(), 2, 1, g.x(g.a, 1, g.c), g.x()))
row("sort argsort", lambda g: (g.distinct(),), lambda g: (g.distinct(), -1, True))
row(
    "sort.stable argsort.stable",
    lambda g: (g.x(), {"stable": True, "dim": 0}),
    lambda g: (g.x(), {"stable": True, "descending": True}),
)
row(
    "topk",
    lambda g: (g.distinct(), 1),
    lambda g: (g.distinct(), g.c // 2, -1, False),
    lambda g: (g.distinct(g.b, g.c).T, g.c, 0),
)
row(
    "searchsorted.Tensor",
    lambda g: (g.x().sort()[0], g.x(g.a, g.b, 3)),
    lambda g: (g.p(g.c).sort()[0], g.x(), {"right": True, "out_int32": True}),
)
row("bucketize.Tensor", lambda g: (g.x(), g.p(g.c).sort()[0]))
row("_unique2", lambda g: (g.p().round() if g.dtype.is_floating_point else g.x(), True, True, True))
row("unique_consecutive", lambda g: (g.x(), True, True))

# Indexing.

row(
    "gather",
    lambda g: (g.x(), 1, g.i(g.b, g.a, 2, g.c)),
    lambda g: (g.x(), -1, g.i(g.c, 1, g.b, 7)),
    lambda g: (g.scalar(), 0, g.i(1)),
)
row(
    "index_select",
    lambda g: (g.x(), 0, g.i(g.a, g.c)),
    lambda g: (g.x(), -1, g.i(g.c, 3).int()),
    lambda g: (g.x(), 0, g.i(1)),
)
row(
    "index.Tensor _unsafe_index.Tensor",
    lambda g: (g.x(), [g.i(g.a, 2, g.c, low=-g.a)]),
    lambda g: (g.x(), [None, g.i(g.b, 2, 1), g.i(g.c, 3)]),
    lambda g: (g.x(), [g.i(g.a, 2), None, g.i(g.c, 2)]),
    lambda g: (g.image(), [None, g.i(g.b, 2), None, g.i(2)]),
)
row("index.Tensor", lambda g: (g.x(), [g.m(g.a, g.b)]), lambda g: (g.x(), [None, None, g.m(g.c)]))
row(
    "index_put index_put_ _unsafe_index_put",
    lambda g: (g.x(), [None, torch.arange(g.b).flip(0)], g.x(g.c)),
    lambda g: (g.x(), [g.i(g.a, 4), None, g.i(g.c, 4)], g.x(4, g.b), True),
    lambda g: (g.x(), [g.m()], g.scalar()),
)
row("take", lambda g: (g.x(), g.i(g.a * g.b, 2, g.c)))
row("take_along_dim", lambda g: (g.x(), g.i(g.b, 1, 2, g.c), 1), lambda g: (g.x(), g.i(g.c, 3)))
row(
    "scatter.src scatter_.src",
    lambda g: (g.x(), 2, g.distinct(g.a, 1, g.c).nan_to_num(0, 0, 0).long(), g.x()),
    lambda g: (g.scalar(), 0, g.i(1), g.scalar()),
)
row("scatter.value scatter_.value", lambda g: (g.x(), 1, g.i(g.b, g.a, 2, g.c), 1))
row(
    "scatter_add scatter_add_",
    lambda g: (g.x(), 0, g.i(g.a, g.a, g.b, 1), g.x()),
    lambda g: (g.x(3), 0, torch.tensor([0, 0]), g.x(3)),
)
for how in ("sum", "prod", "mean", "amax", "amin"):
    for include in (True, False):
        row(
            "scatter_reduce.two scatter_reduce_.two",
            lambda g, how=how, include=include: (
                g.x(),
                1,
                g.i(g.b, g.a, 3, g.c),
                g.x(g.a, 3, g.c),
                how,
                {"include_self": include},
            ),
        )
row(
    with_in_place("index_copy index_add"),
    lambda g: (g.x(), 1, torch.arange(g.b).flip(0)[1:], g.x(g.a, g.b - 1, g.c)),
)
row("index_add", lambda g: (g.x(), 1, g.i(g.b, 5), g.x(g.a, 5, g.c), {"alpha": 2}))
row("index_fill.int_Scalar index_fill_.int_Scalar", lambda g: (g.x(), -1, g.i(g.c, 2), 1))
row("masked_select", lambda g: (g.x(), g.m(g.c)), lambda g: (g.x(), g.m()))
row("masked_scatter masked_scatter_", lambda g: (g.x(), g.m(), g.x()), lambda g: (g.x(), g.m(g.c), g.x()))
row("where", lambda g: (g.m(),))
row("embedding", lambda g: (g.x(g.b, g.c), g.i(g.b, g.a, 2)), lambda g: (g.x(g.b, g.c), g.i(g.b).int()))
row(
    "embedding_dense_backward",
    lambda g: (g.x(), g.i(6, g.a, g.b), 6, 1, False),
    lambda g: (g.x(), g.i(6, g.a, g.b), 6, -1, True),
)
for mode in (0, 1, 2):
    row(
        "embedding_bag _embedding_bag _embedding_bag_forward_only",
        lambda g, m=mode: (
            g.x(g.b, g.c),
            g.i(g.b, g.a + 4).contiguous(),
            torch.tensor([0, 2, 2, 3]),
            False,
            m,
        ),
    )
    row(
        "embedding_bag.padding_idx",
        lambda g, m=mode: (
            g.x(g.b, g.c),
            g.i(g.b, 7),
            torch.tensor([0, 3, 7]),
            False,
            m,
            False,
            None,
            True,
            -1,
        ),
    )
row(
    "embedding_bag _embedding_bag",
    lambda g: (g.x(g.b, g.c), g.i(g.b, 6).contiguous(), torch.tensor([0, 2]), False, 0, False, g.w(6)),
)

# Products.

row(
    "linear",
    lambda g: (g.x(), g.w(g.b + 3, g.c), g.w(g.b + 3)),
    lambda g: (g.x(g.c), g.w(g.b, g.c)),
    lambda g: (g.x(g.a, 9 * g.c), g.w(2 * g.b, 9 * g.c)),
)
row(
    "mm matmul",
    lambda g: (g.x(g.a, g.c), g.w(g.c, g.b)),
    lambda g: (g.x(2, g.b), g.w(g.b, 64)),
    lambda g: (g.x(3 * g.c, g.b), g.w(g.b, g.c)),
)
row("bmm matmul linalg_matmul", lambda g: (g.x(), g.w(g.a, g.c, g.b + 1)))
row(
    "matmul",
    lambda g: (g.x(2, 1, g.b, g.c), g.w(g.a, g.c, 3)),
    lambda g: (g.x(g.b), g.w()),
    lambda g: (g.x(), g.w(g.c)),
    lambda g: (g.x(), g.w(g.c, 2)),
)
row("dot matmul outer", lambda g: (g.x(g.c), g.w(g.c)))
row("mv", lambda g: (g.x(g.a, g.c), g.w(g.c)))
row("addmv", lambda g: (g.x(g.a), g.x(g.a, g.c), g.w(g.c), {"beta": 2}))
row(
    "addmm",
    lambda g: (g.x(g.b), g.x(g.a, g.c), g.w(g.c, g.b)),
    lambda g: (g.x(g.a, 1), g.x(g.a, g.c), g.w(g.c, g.b)),
    lambda g: (g.x(g.a, g.b), g.p(g.a, g.c), g.w(g.c, g.b), {"beta": 0, "alpha": 2}),
)
row("baddbmm", lambda g: (g.x(g.b, 1), g.x(), g.w(g.a, g.c, 3), {"beta": 2, "alpha": 3}))
row("mm", lambda g: (g.z(g.a, g.c), g.z(g.c, 2)))
row("bilinear", lambda g: (g.w(g.a, g.b), g.w(g.a, g.c), g.w(2, g.b, g.c), g.w(2)))
row("tensordot", lambda g: (g.x(), g.w(g.c, 2, g.a), [0, 2], [2, 0]))
row("linalg_cross", lambda g: (g.x(g.a, 3), g.x(1, 3)))
row("cross", lambda g: (g.x(3, g.c), g.x(3, g.c)))
row("trace", lambda g: (g.x(g.b, g.c),))
row(
    "einsum",
    lambda g: ("bij,bkj->bik", [g.x(), g.w(g.a, 2, g.c)]),
    lambda g: ("...j, jk", [g.x(), g.w(g.c, 3)]),
    lambda g: ("ii->i", [g.x(g.c, g.c)]),
    lambda g: ("i,j->ji", [g.x(g.a), g.w(g.c)]),
    lambda g: ("abc,cd,Ab->A", [g.w(), g.w(g.c, 2), g.w(3, g.b)]),
    lambda g: ("ij,ij", [g.w(g.a, 1), g.w(g.a, g.c)]),
)
row(
    "linalg_cholesky linalg_cholesky_ex", lambda g: (g.definite(),), lambda g: (g.definite(), {"upper": True})
)
row(
    "cholesky_solve",
    lambda g: (g.w(g.c, 2), torch.linalg.cholesky(g.definite())),
    lambda g: (g.w(g.a, g.c, 2), g.definite().triu(), True),
)

# Convolution, pooling and resizing.


def convolutions(n):
    k = (3, 2, 2)[:n]
    return (
        lambda g: (g.image(n), g.w(g.b + 1, g.b, *k), g.w(g.b + 1), [1] * n, [1] * n, [1] * n, 1),
        lambda g: (g.image(n), g.w(2 * g.b, g.b, *[1] * n), None, [2] * n, [0] * n, [1] * n, 1),
        lambda g: (g.image(n), g.w(g.b, 1, *k), g.w(g.b), [2, 1, 1][:n], [2] * n, [2] * n, g.b),
        lambda g: (g.image(n, 6), g.w(4, 3, *k), g.w(4), [1, 2, 1][:n], [0, 1, 1][:n], [1, 2, 1][:n], 2),
        lambda g: (g.image(n, 3)[0], g.w(6, 1, *k), None, [1] * n, [1] * n, [1] * n, 3),
    )


for n in (1, 2, 3):
    ones, twos = [1] * n, [2] * n
    row(f"conv{n}d", *convolutions(n))
    row(
        f"conv{n}d.padding",
        *(
            lambda g, n=n, p=p: (g.image(n), g.w(2, g.b, *(2, 3, 2)[:n]), None, [1] * n, p)
            for p in ("same", "valid")
        ),
    )
    row(
        f"conv_transpose{n}d" + (".input" if n > 1 else ""),
        lambda g, n=n: (
            g.image(n, 4),
            g.w(4, 3, *(3, 2, 2)[:n]),
            g.w(6),
            [2] * n,
            [1] * n,
            [1] * n,
            2,
            [1, 2, 1][:n],
        ),
    )
    row(
        "convolution",
        lambda g, n=n: (
            g.image(n),
            g.w(3, g.b, *[2] * n),
            g.w(3),
            [2] * n,
            [1] * n,
            [1] * n,
            False,
            [0] * n,
            1,
        ),
        lambda g, n=n: (g.image(n), g.w(g.b, 2, *[3] * n), None, [3] * n, [2] * n, [1] * n, True, [2] * n, 1),
    )
    row(
        f"max_pool{n}d max_pool{n}d_with_indices",
        lambda g, n=n: (g.image(n), [2] * n),
        lambda g, n=n: (g.image(n), [3] * n, [2] * n, [1] * n, [1, 2, 1][:n], True),
    )
    row(
        f"avg_pool{n}d",
        lambda g, n=n: (g.image(n), [2] * n),
        *(lambda g, n=n, c=c: (g.image(n), [3] * n, [2] * n, [1] * n, True, c) for c in (True, False)),
    )
    row(
        f"adaptive_avg_pool{n}d adaptive_max_pool{n}d",
        lambda g, n=n: (g.image(n), [3, 9, 2][:n]),
        lambda g, n=n: (g.image(n), [1] * n),
    )
    linear = ("linear", "bilinear", "trilinear")[n - 1]
    row(
        f"upsample_nearest{n}d.vec _upsample_nearest_exact{n}d.vec",
        lambda g, n=n: (g.image(n), [g.b + 5, 3, 4][:n], None),
        *(lambda g, n=n, s=s: (g.image(n), None, [s] * n) for s in (1.1, 1.7, 2.05, 0.6)),
    )
    row(f"upsample_nearest{n}d", lambda g, n=n: (g.image(n), [g.c + 4, 3, 4][:n]))
    resizers = f"upsample_{linear}{n}d" + (
        " upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa" if n == 2 else ""
    )
    for name in resizers.split():
        for align in (False, True):
            row(
                f"{name}.vec",
                lambda g, n=n, a=align: (g.image(n), [g.c + 6, 3, 1][:n], a, None),
                *(lambda g, n=n, a=align, s=s: (g.image(n), None, a, [s] * n) for s in (1.1, 1.7, 0.6)),
            )
        row(name, lambda g, n=n: (g.image(n), [5, g.b + 4, 3][:n], False))
row("_upsample_nearest_exact2d", lambda g: (g.image(), [5, 9]))
row(
    "_convolution",
    lambda g: (
        g.image(),
        g.w(3, g.b, 2, 2),
        None,
        [1, 1],
        [0, 0],
        [1, 1],
        False,
        [0, 0],
        1,
        False,
        False,
        True,
        True,
    ),
)
row("avg_pool2d", lambda g: (g.image()[0], [3, 2], [], [1, 0], False, True, 5))
row("_adaptive_avg_pool2d", lambda g: (g.image(), [4, g.b]))
row("_adaptive_avg_pool3d", lambda g: (g.image(3), [2, 3, 4]))
row("_adaptive_avg_pool2d_backward", lambda g: (g.x(g.a, g.b, 4, 3), g.image()))
row(
    "avg_pool2d_backward",
    lambda g: (
        g.x(*F.avg_pool2d(g.image().float(), 3, 2, 1, True).shape),
        g.image(),
        [3, 3],
        [2, 2],
        [1, 1],
        True,
        False,
        None,
    ),
)
row("im2col", lambda g: (g.image(), [2, 3], [2, 1], [1, 1], [1, 2]))
row("col2im", lambda g: (g.x(g.a, 6 * g.b, 3 * (g.c + 1)), [g.c + 1, 5], [2, 3], [2, 1], [1, 1], [1, 2]))


def sample_in_float32(image, grid, *modes):
    """PyTorch rounds each coordinate to 16 bits on the way, which Taper does not."""
    if image.itemsize != 2 or not image.is_floating_point():
        return aten.grid_sampler(image, grid, *modes)
    return aten.grid_sampler(image.float(), grid.float(), *modes).to(image.dtype)


for interpolation in (0, 1, 2):
    for padding in (0, 1, 2):
        row(
            "grid_sampler_2d",
            *(
                lambda g, i=interpolation, p=padding, a=a: (g.image(), 5 * g.w(g.a, 3, g.b, 2), i, p, a)
                for a in (False, True)
            ),
            oracle=sample_in_float32,
        )
        row(
            "grid_sampler_3d grid_sampler",
            lambda g, i=interpolation % 2, p=padding: (g.image(3), 3 * g.w(g.a, 2, 3, g.b, 3), i, p, False),
            oracle=sample_in_float32,
        )
row(
    "affine_grid_generator",
    lambda g: (g.w(g.a, 2, 3), [g.a, 1, g.b, g.c], False),
    lambda g: (g.w(g.a, 3, 4), [g.a, 1, 2, g.b, g.c], True),
)


def max_pool_gradient(g):
    image = g.image()
    pooled, places = F.max_pool2d(image, 3, 2, 1, return_indices=True)
    return g.x(*pooled.shape), image, [3, 3], [2, 2], [1, 1], [1, 1], False, places


def convolution_gradient(g, transposed, mask):
    image, weight = g.image(channels=4), g.w(4, 2, 3, 2)
    options = [2, 1], [1, 0], [1, 2], transposed, [1, 1] if transposed else [0, 0], 2
    return g.w(*aten.convolution(image, weight, None, *options).shape), image, weight, [4], *options, mask


row("max_pool2d_with_indices_backward", max_pool_gradient)
row("convolution_backward", *(lambda g, t=t: convolution_gradient(g, t, [True] * 3) for t in (False, True)))

# Norms, attention and recurrent layers.


def layer_norm_gradient(g):
    x, weight, bias = g.x(), g.w(g.c), g.w(g.c)
    return (
        g.w(),
        x,
        [g.c],
        *aten.native_layer_norm(x, [g.c], weight, bias, 1e-2)[1:],
        weight,
        bias,
        [True] * 3,
    )


def group_norm_gradient(g):
    x, weight, sizes = (
        g.x(g.a, 2 * g.b, g.c + 1).contiguous(),
        g.w(2 * g.b).contiguous(),
        (g.a, 2 * g.b, g.c + 1, 2),
    )
    statistics = aten.native_group_norm(x, weight, None, *sizes, 1e-2)[1:]
    return g.w(*x.shape).contiguous(), x, *statistics, weight, *sizes, [True] * 3


def channel_norm(g, training):
    return g.image(), g.w(g.b), g.w(g.b), g.w(g.b), g.p(g.b), training, 0.1, 1e-3


def attention_inputs(g, queries, heads=2, features=8):
    return g.x(g.a, 2, queries, features), g.w(g.a, heads, g.c, features), g.w(g.a, heads, g.c, 16)


def recurrent(g, gates, projection=0):
    width = projection or g.b

    def layer(inputs):
        return [g.w(gates * g.b, inputs), g.w(gates * g.b, width), g.w(gates * g.b), g.w(gates * g.b)] + [
            g.w(width, g.b)
        ] * bool(projection)

    state = [g.w(4, g.a, width), g.w(4, g.a, g.b)] if gates == 4 else g.w(4, g.a, width)
    return (
        g.w(g.a, 3, g.c),
        state,
        [w for n in (g.c, g.c, 2 * width, 2 * width) for w in layer(n)],
        True,
        2,
        0.0,
        False,
        True,
        True,
    )


def packed_recurrent(g, gates, projection=0):
    batch_sizes = torch.tensor([g.a, g.a, (g.a + 1) // 2, 1])
    return g.w(int(batch_sizes.sum()), g.c), batch_sizes, *recurrent(g, gates, projection)[1:-1]


def cell(g, gates):
    state = [g.w(g.a, g.b), g.w(g.a, g.b)] if gates == 4 else g.w(g.a, g.b)
    return (
        g.w(g.a, g.c),
        state,
        g.w(gates * g.b, g.c),
        g.w(gates * g.b, g.b),
        g.w(gates * g.b),
        g.w(gates * g.b),
    )


row(
    "layer_norm native_layer_norm",
    lambda g: (g.x(), [g.c], g.w(g.c), g.w(g.c), 1e-5),
    lambda g: (g.x(), [g.b, g.c], None, None, 1e-2),
)
row("rms_norm", lambda g: (g.x(), [g.c], g.w(g.c), 1e-5), lambda g: (g.x(), [g.b, g.c]))
row("group_norm", lambda g: (g.image(channels=2 * g.b), 2, g.w(2 * g.b), g.w(2 * g.b)))
row(
    "native_group_norm",
    lambda g: (
        g.x(g.a, 2 * g.b, g.c).contiguous(),
        g.w(2 * g.b).contiguous(),
        None,
        g.a,
        2 * g.b,
        g.c,
        2,
        1e-2,
    ),
)
row("native_layer_norm_backward", layer_norm_gradient)
row("native_group_norm_backward", group_norm_gradient)
for training in (False, True):
    row(
        "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional",
        lambda g, t=training: channel_norm(g, t),
    )
    row("batch_norm instance_norm", lambda g, t=training: (*channel_norm(g, t), False))
row("_native_batch_norm_legit.no_stats", lambda g: (g.x(), None, g.w(g.b), True, 0.1, 1e-3))
row("_native_batch_norm_legit_no_training", lambda g: (g.x(), g.w(g.b), None, g.w(g.b), g.p(g.b), 0.1, 1e-3))
# PyTorch dies on an empty weight here, so the sizes are never 0.
row(
    "_weight_norm",
    lambda g: (g.w(g.b, 2, g.c + 1), g.p(g.b, 1, 1), 0),
    lambda g: (g.w(2, 3, g.b), g.p(1, 1, g.b), 2),
)
row(
    "softmax.int log_softmax.int _safe_softmax",
    lambda g: (g.x(), -1),
    lambda g: (g.x(), 0),
    lambda g: (g.x(), -1, torch.float64),
)
row("_softmax _log_softmax", lambda g: (g.x() * 30, -1, False), lambda g: (g.x(), 0, False))
row(
    "scaled_dot_product_attention",
    lambda g: attention_inputs(g, g.b),
    lambda g: (*attention_inputs(g, 1), g.m(g.a, 1, 1, g.c)),
    lambda g: (*attention_inputs(g, g.b), g.w(g.b, g.c), {"scale": 0.3}),
    lambda g: (*attention_inputs(g, g.c + 2, 1), None, 0.0, True, {"enable_gqa": True}),
    lambda g: (g.x(), g.w(g.a, 600, g.c), g.w(g.a, 600, 3), g.m(g.b, 600)),
    lambda g: (g.w(530, 4), g.w(530, 4), g.w(530, 70), None, 0.0, True),
)
row("lstm.input", lambda g: recurrent(g, 4), lambda g: recurrent(g, 4, 2))
row("gru.input", lambda g: recurrent(g, 3))
row("rnn_tanh.input rnn_relu.input", lambda g: recurrent(g, 1))
row("lstm.data", lambda g: packed_recurrent(g, 4), lambda g: packed_recurrent(g, 4, 2))
row("gru.data", lambda g: packed_recurrent(g, 3))
row("rnn_tanh.data rnn_relu.data", lambda g: packed_recurrent(g, 1))
row(
    "_pack_padded_sequence",
    lambda g: (g.x(4, 3, g.c), torch.tensor([4, 2, 2]), False),
    lambda g: (g.x(2, 5), torch.tensor([3, 1]), True),
)
row(
    "_pad_packed_sequence",
    lambda g: (g.x(6, g.c), torch.tensor([3, 2, 1]), False, 0, 0),
    lambda g: (g.x(4), torch.tensor([2, 2]), True, 1, 5),
)
row(
    "pad_sequence",
    lambda g: ([g.x(g.a, g.c), g.x(g.b, g.c), g.x(1, g.c)],),
    lambda g: ([g.x(g.b), g.x(g.c)], True, 1.0, "left"),
)
row("conv_tbc", lambda g: (g.w(g.c + 2, g.a, g.b), g.w(3, g.b, 2), g.w(2), 1))
row("norm_except_dim", lambda g: (g.w(),), lambda g: (g.w(), 1, 1), lambda g: (g.w(), 2, -1))
row("lstm_cell", lambda g: cell(g, 4))
row("gru_cell", lambda g: cell(g, 3))
row("rnn_tanh_cell rnn_relu_cell", lambda g: cell(g, 1))

# Fourier transforms.

row("_fft_c2c", lambda g: (g.z(), [0, 2], 1, False))
row("_fft_r2c", lambda g: (g.w(), [2], 0, True), lambda g: (g.w(), [0, 1], 2, False))
row("_fft_c2r", lambda g: (torch.fft.rfft2(g.w()), [1, 2], 2, g.c))
row("fft_fft fft_ifft fft_rfft fft_irfft", lambda g: (g.w(),), lambda g: (g.w(), g.b + 3, 1, "ortho"))
row(
    "fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2",
    lambda g: (g.w(),),
    lambda g: (g.w(), [3, g.c + 1], [0, 2], "forward"),
)
row(
    "stft",
    lambda g: (g.w(g.a, 16 + g.c), 8, 3, 6, g.p(6), True, None, True),
    lambda g: (g.w(16 + g.c), 8, None, None, g.p(8), False, False, False),
)

row("fft_fftshift fft_ifftshift", lambda g: (g.x(g.b, g.c),), lambda g: (g.x(), [-1]))

# Taper's own operators. The packed ones are compared with their refs in test_operators.py.

row("taper::arithmetic", lambda g: (14, -g.c, 3), oracle=lambda _, a, b: a // b)
row(
    "taper::apply_pointwise",
    lambda g: ([g.x()], 2, 0.0, 0.0),
    oracle=lambda x, *_: -x[0] if x[0].is_floating_point() else x[0].sum("refused"),
)
row(
    "taper::fused",  # The sum of each row of x times -y.
    lambda g: (
        [g.x(), g.x(g.c)],
        "(x0, x1) {x2 = neg(x1); x3 = mul(x0, x2); x4 = row_sum(x3)}",
        torch.float32,
    ),
    oracle=lambda x, *_: (
        (x[0].float() * -x[1].float()).sum(-1, True) if not x[0].is_complex() else x[0].sum("refused")
    ),
)
row(
    "taper::attention",
    lambda g: (g.x(), g.x(), g.x(), None, False, 0.5, False, torch.arange(g.b) % 2 == 0, -1.0, False),
    oracle=lambda q, k, v, *rest: (q @ k.mT * 0.5).where(rest[4], -1.0).softmax(-1) @ v,
)
row("taper::batched_matmul", lambda g: (g.x(), g.w(g.c, 2)), oracle=torch.matmul)
row(
    "taper::rank",
    lambda g: (g.x(), 1, 0, False),
    oracle=lambda x, *_: x.argsort(dim=0, stable=True).narrow(0, 0, 1),
)
row(
    "taper::combine_at_",
    lambda g: (g.x(), 0, torch.zeros(1, g.b, g.c).long(), g.x(), 0),
    oracle=lambda x, *rest: x.scatter_(*rest[:3]),
)
row("taper::max_pool", lambda g: (g.image(), [2, 2], [1, 1], [1, 1], [1, 1], False), oracle=aten.max_pool2d)
row(
    "taper::max_pool_places",
    lambda g: (g.image(), [2, 2], [1, 1], [1, 1], [1, 1], False),
    oracle=lambda *a: aten.max_pool2d_with_indices(*a)[1],
)
row(
    "taper::avg_pool",
    lambda g: (g.image(), [2, 2], [1, 1], [1, 1], False, True, None),
    oracle=aten.avg_pool2d,
)
row("taper::adaptive_avg_pool", lambda g: (g.image(), [1, 1]), oracle=aten.adaptive_avg_pool2d)
row(
    "taper::adaptive_max_pool_places",
    lambda g: (g.image(), [2, 3]),
    oracle=lambda *a: aten.adaptive_max_pool2d(*a)[1],
)
row(
    "taper::resize",
    lambda g: (g.image(), [3, 9], [0.0, 0.0], 0, False),
    oracle=lambda x, size, *_: F.interpolate(x, size),
)
row(
    "taper::fold",
    lambda g: (g.x(g.a, g.b, 2, 2, g.c, 3), [g.c + 1, 4], [1], [0], [1]),
    oracle=lambda x, size, *_: F.fold(x.flatten(4).flatten(1, 3), size, 2),
)
