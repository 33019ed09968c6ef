"""The names of `torch` and `Tensor` that `op_db` does not call, each beside PyTorch's."""

import gc
import re
import warnings
import weakref

import pytest
import torch

import taper
from oracle import data, to_torch
from snippets import assert_alike, check_both_refuse, check_line, lines, run
from trial import load

pytestmark = pytest.mark.usefixtures("scratch")

SETUP = """
import array, os
x, y, v, n = data(3, 4), data(3, 4, seed=1), data(4, seed=2), t.arange(6).view(2, 3)
w = data(4, grad=True)
"""

TYPES = """
[t.can_cast(a, b) for a in (t.bool, t.int8, t.half, t.cfloat) for b in (t.bool, t.uint8, t.float, t.cfloat)]
[t.result_type(a, b) for a in (n, x.half(), n[0, 0], n > 0, 2, 2.5)
  for b in (n.int(), x.double()[0, 0], 1.5, True)]
[(d.is_signed, t.ones(1, dtype=d).is_signed()) for d in (t.bool, t.uint8, t.uint32, t.int8, t.half, t.cfloat)]
t.is_signed(n), t.cfloat.to_real(), t.double.to_complex(), t.is_complex(x), t.is_floating_point(x), t.numel(x)
[kind([1, 0]) for kind in (t.FloatTensor, t.DoubleTensor, t.HalfTensor, t.BFloat16Tensor, t.BoolTensor)]
[kind([1, 0]) for kind in (t.ByteTensor, t.CharTensor, t.ShortTensor, t.IntTensor, t.LongTensor)]
t.IntTensor(2, 3).shape, t.DoubleTensor().shape, t.FloatTensor(np.arange(3, dtype=np.int32)), t.Tensor(n)
t.Tensor([[v[0]]]), t.tensor(__import__("collections").deque([1, 2])), t.empty(size=(2, 1)).shape
[isinstance(a, kind) for a in (x, n, 1.0, x.to_sparse())
  for kind in (t.FloatTensor, t.LongTensor, t.cuda.FloatTensor)]
x.type(), n.type(), x.bfloat16().type(), x.to_sparse().type(), t.cuda.LongTensor.dtype
x.type("torch.IntTensor"), x.type(t.DoubleTensor), x.type(t.half), x.type(n.type()), n.type(t.Tensor)
t.typename(x), t.typename(3), t.typename(math.sqrt), t.typename(dict), t.is_tensor(x), t.is_tensor(1)
n.new(2, 1).shape, n.new([1, 2]), x.new().shape, x.new(x.shape).shape, x.new_tensor([1])
x.get_device(), t.get_device(x), x.grad_dtype, x.is_conj(), t.is_conj(x), x.is_neg(), x.is_pinned(),
  x[t.newaxis]
x.is_cpu, x.is_cuda, x.is_meta, x.is_mps, x.is_xpu, x.is_xla, x.is_ipu, x.is_quantized, x.is_sparse,
  x.is_sparse_csr
x.is_nested, x.is_mkldnn, x.itemsize, x.nbytes, x.element_size(), x.ndimension(), x.nelement(), x.cpu() is x
t.compiled_with_cxx11_abi(), issubclass(t.AcceleratorError, RuntimeError), t.version.hip,
  t.is_anomaly_enabled()
t.device("cpu", 0).index, t.device("cuda:1").type, t.Stream("cpu") is not None, t.Event("cpu").query()
"""

WRITES = """
x.fill_diagonal_(7)
[t.zeros(shape).fill_diagonal_(1, wrap) for shape in ((8, 3), (7, 3), (2, 5), (0, 2))
  for wrap in (False, True)]
t.zeros(3, 3, 3).fill_diagonal_(2)
z = w.repeat(4, 1); z.fill_diagonal_(0).sum().backward(); w.grad
x.swapaxes_(0, 1), y.swapdims_(-1, 0)
x.t().apply_(math.tanh), n.map_(t.tensor([1, 2, 3]), max), y.map2_(x, v, lambda a, b, c: a + b * c)
seen = []; handle = w.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()));
  (w * v).sum().backward(); w.sum().backward(); handle.remove(); w.sum().backward(); seen
z = w * 2; before = z.retains_grad; z.retain_grad(); w.retain_grad(); before, z.retains_grad, w.retains_grad
x.module_load(y), x.module_load(v, assign=True), x
before = x._version; x[0].add_(1); x._version - before
"""

MEMORY = """
s = x[1].untyped_storage(); s.nbytes(), s.size(), len(s), s.element_size(), s.tolist(), s[5], s.device,
  s.is_cuda
s = n.storage(); s.size(), s.nbytes(), s.dtype, s.tolist(), s[-1], list(s), s.untyped().nbytes(),
  s.is_shared()
n.storage()[1] = 9; x.untyped_storage().fill_(0); y.storage().copy_(t.ones(12).storage()); n, x, y
s = n.storage().clone(); s.fill_(1); n, s.tolist(), s.cpu().tolist(), n.untyped_storage().resize_(64).nbytes()
x[1].untyped_storage().data_ptr() == x.data_ptr(), x[1].const_data_ptr() - x.data_ptr()
t.empty(5, 2, device="meta").untyped_storage().nbytes()
t.is_storage(x.storage()), t.is_storage(x.untyped_storage()), t.is_storage(x), n.storage_type().__name__
t.UntypedStorage([1, 2]).tolist(), t.TypedStorage([1.5], dtype=t.half).tolist(), t.Storage(3).nbytes()
z = t.empty(0).set_(x.t()); z[0] = 0; x, z.is_set_to(x.t()), z.is_set_to(x), z.is_set_to(z.clone())
t.empty(0).set_(x.untyped_storage()), t.empty(0).set_(x.untyped_storage(), 2, (2, 2), (1, 4)), y.set_()
t.empty(0).set_(x.storage(), 1, (2, 3))
z = t.empty(2, 3, 4, 5); [a.dim_order() for a in (z, z.permute(2, 0, 3, 1), z[:, :1].mT, z[..., ::2], v[0])]
t.empty(2, 3, 4, 5, memory_format=t.channels_last).dim_order(ambiguity_check=True), x.t().dim_order()
"""

CONVERSIONS = """
b = array.array("i", [1, 2, 3]); z = t.frombuffer(b, dtype=t.int32, offset=4); z[0] = 7; z, b.tolist()
t.frombuffer(bytes(range(8)), dtype=t.int16, count=3),
  t.frombuffer(bytearray(8), dtype=t.float, requires_grad=True)
v.numpy().tofile("f"); z = t.from_file("f", size=3); z[0] = 0;
  z * 1, t.from_file("f", size=4) * 1, t.from_file("f")
z = t.from_file("g", shared=True, size=2, dtype=t.int16); z[1] = 5; np.fromfile("g", np.int16).tolist(),
  os.remove("g")
a = np.ones(2); t.asarray(a)[0] = 3; t.asarray(a, copy=True)[1] = 4; a.tolist(), t.asarray([[1, 2.5]]),
  t.asarray(3)
t.asarray(x) is x, t.asarray(x, dtype=t.half), t.asarray(bytearray(8), dtype=t.int32),
  t.asarray(np.float64(2))
t.asarray(w), t.asarray(x, requires_grad=True), t.asarray(w * 2, copy=True)
t.from_dlpack(t.to_dlpack(x)), t.from_numpy(np.arange(3)), t.as_tensor([1, 2]), t.from_dlpack(np.ones(2))
t.range(1, 4), t.range(0, 1, 0.25), t.range(5, 0, -2, dtype=t.int32),
  t.range(0, 2, out=t.empty(0, dtype=t.double))
"""

CONTROL_FLOW = """
t.sym_float(2), t.sym_int(-2.5), t.sym_max(1, 0.5), t.sym_min(1, 2), t.sym_min(1, 2.5), t.sym_not(False),
  t.sym_sqrt(4)
t.sym_ite(True, 1, 2), t.sym_sum([1, 2]), t.sym_sum(1, 2, 3), t._assert(True, ""), t._check(True)
[t.cond(flag, lambda a: a.sin(), lambda a: a.cos(), (x,)) for flag in (True, False)]
"""

MATRICES = """
t.chain_matmul(x, y.t(), x), t.chain_matmul(x)
a = data(30, 3) @ data(3, 20, seed=1); U, S, V = t.svd_lowrank(a.double(), 3); S.float(),
  ((U * S) @ V.t()).float()
a = (data(2, 9, 2) @ data(2, 2, 30)).double(); U, S, V = t.svd_lowrank(a, 3, M=a[:, :1]); S[:, :2].float(),
  V.shape
a = (data(30, 2) @ data(2, 8) + 5).double(); U, S, V = t.pca_lowrank(a, 2); S.float(), V.abs().float(),
  U.shape
a = data(12, 4).relu().double().to_sparse(); t.pca_lowrank(a, 4)[1].float(), t.svd_lowrank(a, 4)[1].float()
a = data(20, 20).double(); E, V = t.lobpcg(a @ a.t(), 2, tol=1e-10); E.float(), V.abs().float()
a = data(20, 20).double(); b = t.arange(1.0, 21).double().diag();
  E, V = t.lobpcg((a @ a.t() + b).to_sparse(), 2, b, largest=False, tol=1e-10); E.float(), V.abs().float()
"""

QUANTIZED = """
[t.quantize_per_tensor(x, 0.02, 3, kind) for kind in (t.quint8, t.qint8, t.qint32)]
q = t.quantize_per_tensor(x, t.tensor(0.1), t.tensor(2), t.qint8); q.q_scale(), q.q_zero_point(), q.qscheme(),
  t.q_scale(q), t.q_zero_point(q), t.int_repr(q), t.dequantize(q), t.dequantize([q, q]), q.size(),
  x.dequantize()
q = t.quantize_per_channel(x, v.abs(), t.arange(4), 1, t.quint8); q, q.qscheme(), q.q_per_channel_axis(),
  q.q_per_channel_scales(), q.q_per_channel_zero_points(), t.q_per_channel_axis(q), t.q_per_channel_scales(q)
[t.quantize_per_tensor_dynamic(a, kind, less) for a in (x, x.abs(), x * 0) for kind in (t.quint8, t.qint8)
  for less in (False, True)]
q = t.quantize_per_tensor(data(1, 2, 5, 6), 0.05, 100, t.quint8);
  t.quantized_max_pool2d(q, [2, 2], padding=[1, 1])
t.quantized_max_pool1d(t.quantize_per_tensor(x[None], 0.05, 0, t.qint8), [2])
t.quantized_max_pool3d(t.quantize_per_tensor(data(1, 2, 4, 4, 4), 0.05, 9, t.quint8), [2, 2, 2])
q = t.quantize_per_tensor(data(2, 4, 3, 3), 0.05, 100, t.quint8);
  t.quantized_batch_norm(q, v, v / 2, v / 3, v.exp(), 1e-5, 0.1, 120)
q = t.quantize_per_tensor(x, 0.1, 2, t.qint8); pickle.loads(pickle.dumps(q)), copy.deepcopy(q)
"""

RANDOM = """
t.manual_seed(5); t.initial_seed(), t.random.initial_seed(), t.default_generator.initial_seed()
t.seed() == t.initial_seed(), t.random.seed() == t.seed(), t.random.manual_seed(-1).initial_seed()
g = t.Generator(); g.manual_seed(7).initial_seed(), g.seed() == g.initial_seed(), g.device
state = t.get_rng_state(); a = t.rand(3); t.set_rng_state(state); a.equal(t.rand(3))
t.manual_seed(1); a = t.rand(3); t.manual_seed(1); t.random.fork_rng()(lambda: t.manual_seed(2))();
  a.equal(t.rand(3)), t.initial_seed()
"""

# Functions that `op_db` calls under another name, or not at all.
SPELLINGS = """
t.adaptive_avg_pool1d(x, 3), t.avg_pool1d(x, 2), t.bilinear(x, y, data(2, 4, 4), None), t.hardshrink(x)
t.bartlett_window(5), t.blackman_window(5), t.hamming_window(5), t.kaiser_window(5), t.vander(v, 3)
t.celu_(x + 0), t.relu_(x + 0), t.rrelu_(x + 0), t.selu_(x + 0), t.threshold_(x, 0.1, 2), x
F.celu_(x + 0), F.hardtanh_(x + 0), F.leaky_relu_(x + 0), F.rrelu_(x + 0), F.selu_(x), x
z = data(1, 4, 2, 2); t.channel_shuffle(z, 2), t.native_channel_shuffle(z, 2), t.pixel_shuffle(z, 2)
t.pixel_unshuffle(data(1, 4, 2), 2), t.prelu(x, v), t.conv_tbc(data(5, 2, 3), data(2, 3, 4), v, 1)
t.cosine_similarity(x, y), t.pairwise_distance(x, y), t.pdist(x), t.is_nonzero(v[0]), t.slogdet(x[:, :3])
t.detach_copy(x), t.select_copy(x, 1, 2), t.slice_copy(x, 1, 1, 3), t.split_copy(x, 2)
t.view_as_complex_copy(x.view(6, 2)), t.view_as_real_copy(x * 1j), (x * 1j).H, (x * 1j).adjoint()
t.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15), t.segment_reduce(v, "max", lengths=t.tensor([1, 3]))
t.fake_quantize_per_channel_affine(x, v.abs(), t.arange(4).int(), 1, 0, 15)
t.addbmm(v, data(2, 3, 2), data(2, 2, 4)), x.addbmm(data(2, 3, 2), data(2, 2, 4), alpha=2)
x.addbmm_(data(2, 3, 2), data(2, 2, 4), beta=0.5), x, (w * 2).detach_(), t.rand(2, 3, out=y).shape
z = x[:, :3]; z.det(), z.inverse(), z.matrix_power(3), v.ger(v), z.orgqr(v[:2])
[t.set_grad_enabled(on)(t.is_grad_enabled)() for on in (False, True)], t.enable_grad()(t.is_grad_enabled)()
F.lp_pool1d(x.abs(), 2, 2), F.lp_pool2d(x.abs()[None], 3, 2), F.lp_pool3d(data(1, 2, 2, 4), 2, 2)
F.dropout1d(x, 1.0), F.dropout1d(x, 0.5, False), nn.FeatureAlphaDropout().eval()(x), nn.RReLU().eval()(x)
z = data(1, 4, 4, 4); nn.ChannelShuffle(2)(z), nn.PixelUnshuffle(2)(z), nn.Fold(4, 2)(nn.Unfold(2)(z))
z = data(1, 4, 4, 4); nn.UpsamplingBilinear2d(6)(z), nn.UpsamplingNearest2d(scale_factor=2)(z)
z = data(1, 4, 4, 4); nn.MaxUnpool2d(2)(*F.max_pool2d(z, 2, return_indices=True))
z = data(1, 4, 4, 4); nn.MaxUnpool3d(2)(*F.max_pool3d(z, 2, return_indices=True))
nn.PairwiseDistance(1)(x, y), nn.TripletMarginWithDistanceLoss(swap=True)(x, y, x * y)
o = t.optim.SGD([w], 1.0); rates = {"get_lr": lambda self: [self.base_lrs[0] / (1 + self.last_epoch)]};
  s = type("Harmonic", (t.optim.lr_scheduler.LRScheduler,), rates)(o); s.step(); s.get_last_lr()
[float(nn.init.calculate_gain(name)) for name in ("linear", "tanh", "relu", "leaky_relu", "selu")]
"""

SWITCHES = """
state = lambda: (t.are_deterministic_algorithms_enabled(), t.is_deterministic_algorithms_warn_only_enabled(),
  t.get_deterministic_debug_mode()); [t.use_deterministic_algorithms(True, warn_only=True), state(),
  t.set_deterministic_debug_mode("error"), state(), t.set_deterministic_debug_mode(0), state()]
[(t.set_float32_matmul_precision(p), t.get_float32_matmul_precision(), t.backends.cuda.matmul.allow_tf32)
  for p in ("high", "medium", "highest")]
[(t.set_warn_always(on), t.is_warn_always_enabled()) for on in (True, False)]
t.set_flush_denormal(False), t.tensor([1e-40]) * 2, t.get_num_interop_threads() > 0
"""


@pytest.mark.parametrize(
    "line",
    lines(
        TYPES
        + WRITES
        + MEMORY
        + CONVERSIONS
        + CONTROL_FLOW
        + MATRICES
        + QUANTIZED
        + RANDOM
        + SWITCHES
        + SPELLINGS
    ),
)
def test_name(line):
    check_line(line, SETUP)


REFUSED = """
v.fill_diagonal_(0)
t.zeros(2, 3, 3).fill_diagonal_(0)
w.apply_(abs)
w.set_(x)
x.set_(n)
x.set_(y.untyped_storage(), -1, (2,), (1,))
(w * 2).register_post_accumulate_grad_hook(print)
x.type("torch.NoTensor")
x.to("meta").pin_memory()
t.empty(2, 1, 1, 1).dim_order(ambiguity_check=True)
t.frombuffer(bytes(5), dtype=t.int32)
t.frombuffer(bytes(8), dtype=t.int32, count=3)
t.frombuffer(bytes(8), dtype=t.int32, offset=8)
v.numpy().tofile("f"); t.from_file("f", size=5)
t.asarray([1], copy=False)
t.asarray(x, dtype=t.half, copy=False)
t.range(3, 1)
t.chain_matmul(v, v)
t.pca_lowrank(x, 5)
t.lobpcg(t.eye(5), 2)
t.quantize_per_tensor(x, 0.1, 300, t.quint8)
t.quantize_per_tensor(n, 0.1, 0, t.quint8)
t.quantize_per_tensor(x, 0.1, 0, t.uint8)
t.quantize_per_tensor(x, 0.1, 0, t.quint8) + 1
t.quantize_per_tensor(x, 0.1, 0, t.quint8).q_per_channel_axis()
x.int_repr()
t.use_deterministic_algorithms(1)
t.set_deterministic_debug_mode("loud")
t.set_num_interop_threads(0)
t._assert(False, "no")
t._check(False)
t._foreach_add([x, y], [x])
t._foreach_abs([])
"""


@pytest.mark.parametrize("line", lines(REFUSED))
def test_refusal(line):
    check_both_refuse(line, SETUP)


def test_a_hook_after_accumulation_lives_as_long_as_its_leaf():
    seen = []
    program = load(torch.nn.Linear(2, 2), torch.ones(2)).requires_grad_()
    for parameter in program.parameters():
        parameter.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.shape))
    del parameter
    gc.collect()
    program(taper.ones(2)).sum().backward()
    assert sorted(seen) == [(2,), (2, 2)]
    leaf = taper.ones(1, requires_grad=True)
    leaf.register_post_accumulate_grad_hook(print)
    reference = weakref.ref(leaf)
    del leaf
    gc.collect()
    assert reference() is None


def test_while_loop():
    """PyTorch's compiles the loop, which takes seconds, so the expected values are written out."""
    x = data(taper, 3)
    count, result = taper.while_loop(lambda i, a: i < 3, lambda i, a: (i + 1, a.sin()), (taper.tensor(0), x))
    assert_alike((count, result), (torch.tensor(3), data(torch, 3).sin().sin().sin()))


def test_the_number_of_interop_threads_is_kept():
    """PyTorch's can be set only once in a process."""
    before = taper.get_num_interop_threads()
    taper.set_num_interop_threads(before + 1)
    assert taper.get_num_interop_threads() == before + 1
    taper.set_num_interop_threads(before)


def test_a_deprecation_is_repeated_only_on_request():
    def count():
        with warnings.catch_warnings(record=True, action="always") as seen:
            taper.range(0, 1)
        return len(seen)

    count()
    silent = count()
    taper.set_warn_always(True)
    repeated = count()
    taper.set_warn_always(False)
    assert (silent, repeated) == (0, 1)


FOREACH_ARGUMENTS = {
    "add sub": ["A, B", "A, B, alpha=2", "A, 1.5", "A, [1, 2]"],
    "mul div": ["A, B", "A, 1.5", "A, [1, 2]", "A, t.tensor(3.0)"],
    "clamp_max clamp_min maximum minimum pow": ["A, B", "A, 0.5", "A, [0.5, 0.6]"],
    "addcdiv addcmul": [
        "A, B, B",
        "A, B, B, 2",
        "A, B, B, value=2",
        "A, B, B, [2, 3]",
        "A, B, B, t.ones(2) * 2",
    ],
    "lerp": ["A, B, 0.25", "A, B, B", "A, B, [0.1, 0.2]"],
    "norm powsum": ["A", "A, 1", "A, 3, dtype=t.double"],
    "copy": ["A, B"],
    "mm": ["A[:1], [B[0].t()]"],
}


@pytest.mark.parametrize("name", [name for name in dir(torch) if name.startswith("_foreach_")])
def test_foreach(name):
    setup = "A, B = ([data(2, 3, seed=s).sigmoid(), data(4, seed=s).sigmoid().double()] for s in (0, 1))"
    base = name.removeprefix("_foreach_").removesuffix("_")
    for arguments in next((found for key, found in FOREACH_ARGUMENTS.items() if base in key.split()), ["A"]):
        check_line(f"list(t.{name}({arguments})), A", setup)


PRINT_OPTIONS = [
    "precision=2",
    "precision=7, threshold=5, edgeitems=1",
    "precision=3, sci_mode=True",
    "precision=4, threshold=math.inf, linewidth=40",
    "precision=1, profile='full'",
    "profile='short'",
]


@pytest.mark.parametrize("options", PRINT_OPTIONS)
def test_print_options_show_the_numbers_that_pytorch_shows(options):
    line = f"t.set_printoptions({options}); text = repr(x); t.set_printoptions(profile='default'); text"
    size = 300 if "inf" in options or "full" in options or "short" in options else 8
    ours, theirs = (run(line, library, f"x = data(4, {size}).sigmoid() + 1") for library in (taper, torch))
    assert re.findall(r"\d\.[\de+-]+|\.\.\.", ours) == re.findall(r"\d\.[\de+-]+|\.\.\.", theirs)
    if "linewidth" in options:
        assert max(len(line.rstrip("],")) for line in ours.splitlines()[:-1]) < 40
    assert repr(taper.tensor([1 / 3])) == "tensor([0.333333], shape=[1], dtype=float32)"


COMPARED = """
x, x + 1e-6
x, x + 1e-3
x, x + 1e-3, rtol=0, atol=1e-2
x, x, rtol=0
x.half(), x.half() * 1.0005
x.bfloat16(), x.bfloat16() * 1.05
x.double(), x.double() + 1e-6
x * 1j, x * 1.001j
n, n + 1
n + 2**60, n + 2**60 + 1
n > 1, n > 1
x, x.double()
x, x.double(), check_dtype=False
x, x[:1]
x, x.t().contiguous().t(), check_stride=True
x, x.to_sparse()
x, x.to_sparse(), check_layout=False
x.to_sparse(), x.to_sparse() * 2
x / 0, x / 0
x * math.nan, x * math.nan
x * math.nan, x * math.nan, equal_nan=True
{"a": [x, 1], "b": None}, {"a": (x, 1), "b": None}
1, 1.0
{"a": x}, {"b": x}
[x], [x, x]
1.0, 1.001
1, 1.0, check_dtype=False
x, 1.0
x, x.numpy()
x.numpy(), x.numpy() + 1
"a", "a"
nn.Parameter(x), x
x.to("meta"), y.to("meta")
"""


@pytest.mark.parametrize("arguments", lines(COMPARED))
def test_assert_close_accepts_and_refuses_what_pytorchs_does(arguments):
    def outcome(library):
        try:
            return run(f"t.testing.assert_close({arguments})", library, SETUP)
        except (AssertionError, TypeError, ValueError) as error:
            return type(error)

    assert outcome(taper) is outcome(torch)


def test_assert_close_says_where_the_difference_is():
    x = data(taper, 2, 3)
    y = x.clone()
    y[1, 2] += 1
    assert to_torch(x).ne(to_torch(y)).sum() == 1
    with pytest.raises(AssertionError, match=r"why: \['w'\]: 1 of 6 elements .* at \[1, 2\]"):
        taper.testing.assert_close({"w": x}, {"w": y}, msg=lambda text: f"why: {text}")
