"""Calls that op_db has no sample for, and whose meaning PyTorch's Python layer decides."""

import gc
import weakref

import numpy as np
import pytest
import torch

import taper
from oracle import to_torch
from trial import load, python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

CALLS = """
t.tensor([np.float64(-1234.56789012)])
t.tensor([np.float64(1), 0.1])
t.tensor([np.float32(1), 0.1, 2])
t.tensor([[np.int32(1)], [np.int32(2)]])
t.tensor([np.uint8(1), 300])
t.tensor([np.arange(2.0), np.ones(2)])
t.tensor([np.arange(2), [0.5, 1]])
t.tensor([x.double().sum() / 7, 0.1])
t.tensor([x[0, :1], x[1, :1]])
t.tensor([x.int().sum()])
t.tensor([0.1, 2], dtype=float)
t.tensor([2**53 + 1, 1.5], dtype=t.int64)
t.tensor([2**70], dtype=t.float64)
t.tensor([1 + 0.1j, 2], dtype=t.complex128)
t.tensor([-1], dtype=t.uint8)
t.tensor([0.5, 0], dtype=t.bool)
t.tensor([range(2), range(2)])
t.tensor(np.float64(0.1))
t.as_tensor([np.float64(0.1)])
t.Tensor(x.size()).shape
t.Tensor(x.shape[1:] + (2,)).shape
t.Tensor((2,) + x.shape).shape
t.Tensor(np.int64(3), 2).shape
t.Tensor((4, 5))
t.LongTensor(range(3))
t.Size([2, 3]).numel()
x.new_tensor([1], requires_grad=True).requires_grad
x.type(t.LongTensor)
t.zeros(2, dtype=int)
[t.zeros(2, requires_grad=flag).requires_grad for flag in (False, True)]
t.zeros(n, 3)
t.zeros((n, n))
x.view(n, -1)
x.reshape((-1, n))
x.sum(n - 1)
x.sum(axis=0, keepdims=True)
x.to("cpu", None)
t.unique_consecutive(t.tensor([1, 1, 2]))
x.norm(dim=-1)
x.norm(1, keepdim=True)
x[None].norm(2, (0, 1, 2))
x.var(n - 1)
x.split(n)
t.rand_like(x, generator=t.manual_seed(np.int64(1)), requires_grad=True).requires_grad
nn.init.constant_(x.long(), 2**60 + 1)
nn.init._calculate_fan_in_and_fan_out(x[..., None].expand(3, 4, 2))
x.nonzero(as_tuple=True)
x.split(split_size=[1, 2]) + x.chunk(2)
t.split(x, split_size_or_sections=2, dim=1)
t.einsum(x, [0, 1], x, [2, 1], [2, 0])
t.einsum(x, [..., 1], x[0], [1])
t.tensordot(x, x, dims=([0], [0]))
t.atleast_2d(x[0], n)
t.meshgrid([x[0], x[1]], indexing=None)
t.promote_types(t.uint8, t.int8) is t.int16
t.eye(2)[range(2), [0, 1]]
x[range(0)]
x[[[0, 1], [1, 2]]]
x[[slice(1, 3), 0]]
x[[n, n]]
x[[np.int64(1), np.int64(2)]]
x[np.array([[0, 1], [1, 2]])]
(x.__setitem__(range(2), t.ones(1, 1, 4)), x)
(x.long().view(-1).__ilshift__(1), 1 << n, 64 >> n)
(5 in x, 50 in x, reversed(x), f"{n}")
F.softmax(x[None])
F.softmax(x, 1, dtype=t.float64)
F.mse_loss(x, x * 2, False)
F.l1_loss(x, x * 2, reduce=False)
F.mse_loss(x, x * 2, weight=x)
F.huber_loss(x, x * 2, "sum", 2.0, x)
F.cross_entropy(x, t.tensor([0, 1, 2]), None, None, 1)
F.adaptive_avg_pool2d(x[None], (None, 2))
F.interpolate(x[None], size=n)
(F.embedding(t.tensor([2]), x, max_norm=1.0), x)
nn.CrossEntropyLoss(None, False)(x, t.tensor([0, 1, 2]))
nn.ConvTranspose1d(3, 1, 3, 2)(x, output_size=[10]).shape
nn.MaxUnpool1d(2)(*nn.MaxPool1d(2, return_indices=True)(x))
nn.EmbeddingBag(3, 4, _weight=x)(t.tensor([[0, 2]]))
nn.Embedding.from_pretrained(x, padding_idx=1)(t.tensor([1]))
next(iter(t.utils.data.DataLoader([{"a": np.ones(2)}], None)))
[t.inference_mode(on)(t.is_inference_mode_enabled)() for on in (True, False)]
"""


def evaluate(call, t):
    names = {"t": t, "np": np, "nn": t.nn, "F": t.nn.functional}
    return eval(call, names | {"x": t.arange(12.0).view(3, 4), "n": t.tensor(2)})


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor) and not theirs.is_floating_point():
        return torch.testing.assert_close(to_torch(ours), theirs, atol=0, rtol=0)
    if isinstance(theirs, torch.Tensor):
        return torch.testing.assert_close(
            to_torch(ours), theirs, atol=0, rtol=1e-6 if theirs.itemsize < 8 else 1e-15
        )
    assert type(ours).__name__ == type(theirs).__name__
    if not isinstance(theirs, (tuple, list, dict)):
        assert ours == theirs
        return
    parts = [result.items() if isinstance(theirs, dict) else result for result in (ours, theirs)]
    for pair in zip(*parts, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("call", CALLS.strip().splitlines())
def test_call(call):
    assert_same(evaluate(call, taper), evaluate(call, torch))


@pytest.mark.parametrize(
    "call",
    [
        "t.tensor([300], dtype=t.uint8)",
        "t.tensor([float('nan')], dtype=t.int32)",
        "t.tensor([1j], dtype=t.float32)",
        "t.tensor(['a'])",
        "x.byte().__setitem__(0, 256)",
        "F.binary_cross_entropy_with_logits(x, x[:1])",
        "F.interpolate(x[None], 2, align_corners=True)",
        "F.batch_norm(x[:1], None, None, training=True)",
        "nn.GRU(4, 2)(x[:, None].expand(3, 5, 4), t.zeros(1, 1, 2))",
        "nn.Conv1d(1, 1, 3, 2, 'same')",
        "nn.ReLU().train('eval')",
        "t.optim.SGD([{'params': {x}}])",
        "t.optim.lr_scheduler.StepLR(t.optim.SGD([x]), 2, last_epoch=3)",
        "t.utils.data.DataLoader([1], 2, batch_sampler=[[0]])",
    ],
)
def test_what_pytorch_refuses(call):
    for library in (torch, taper):
        with pytest.raises((RuntimeError, ValueError, TypeError, KeyError)):
            evaluate(call, library)


def test_a_reduction_in_the_place_of_size_average_is_refused():
    with pytest.raises(TypeError, match="by name"):
        taper.nn.MSELoss("sum")


@pytest.mark.parametrize(
    "make", [lambda kind: getattr(taper.nn, kind)(), taper._C._cpp_layers.build], ids=["python", "c++"]
)
@pytest.mark.parametrize("dims", [1, 3])
def test_dropout_without_a_batch_drops_whole_channels(dims, make):
    taper.manual_seed(0)
    rows = make(f"Dropout{dims}d")(taper.ones(50, *[3] * dims)).flatten(1)
    assert rows.amin(1).equal(rows.amax(1)) and 0 < rows[:, 0].count_nonzero() < 50


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_of_pytorchs_that_is_not_aligned(dtype):
    values = torch.arange(4, dtype=dtype)
    unaligned = torch.frombuffer(bytearray(1 + values.nbytes), dtype=dtype, offset=1).copy_(values)
    program = load(torch.nn.Linear(4, 4, dtype=dtype), values)
    program.load_state_dict({"weight": torch.eye(4, dtype=dtype), "bias": unaligned})
    assert program(unaligned).tolist() == [0, 2, 4, 6] and taper.tensor(unaligned).tolist() == [0, 1, 2, 3]
    with pytest.raises(taper.Error, match="alignment"):
        taper.from_dlpack(unaligned)


LAZY = {"conjugated": lambda z: z.conj(), "negated": lambda z: z.conj().imag}


@pytest.mark.parametrize("kind", LAZY)
def test_a_tensor_that_pytorch_has_only_marked(kind):
    marked = LAZY[kind](torch.tensor([1 + 2j, 3 - 4j]))
    plain = marked.resolve_conj().resolve_neg()
    zeros, holder = taper.from_dlpack(torch.zeros_like(plain)), taper.nn.Module()
    holder.register_buffer("b", zeros.clone())
    holder.load_state_dict({"b": marked})
    results = [
        load(lambda x: x * 1, plain)(marked),
        taper.tensor(marked),
        taper.tensor([marked])[0],
        taper.as_tensor(marked),
        taper.cat([marked]),
        zeros + marked,
        holder.b,
    ]
    assert [result.tolist() for result in results] == [plain.tolist()] * len(results)
    with pytest.raises(taper.Error, match="resolve_conj"):
        taper.from_dlpack(marked)
    with pytest.raises(taper.Error, match="read-only"):
        taper.ops.aten.mul_(marked, 2)


def test_compile_refuses_pytorch():
    layer = torch.nn.Linear(4, 4)
    with pytest.raises(TypeError, match=r"taper\.export"):
        taper.compile(layer)
    for function in (layer.forward, lambda x: {"y": [x * 2]}):
        with pytest.raises(TypeError, match=r"taper\.export"):
            taper.compile(function)(torch.ones(4))


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_hook_that_refers_to_its_tensor_lives_as_long_as_the_graph(is_leaf):
    seen = []

    def hooked():
        x = taper.ones(2, requires_grad=True)
        x = x if is_leaf else x * 2
        x.register_hook(lambda grad: seen.append(x.shape))
        return weakref.ref(x), x.sum()

    tensor, total = hooked()
    gc.collect()
    total.backward()
    assert seen == [(2,)]
    del total
    gc.collect()
    assert tensor() is None


DAEMONS = """
import sys, threading, time, taper
a, w = taper.randn(300, 300), taper.randn(300, 300, requires_grad=True)
optimizer, attention = taper.optim.AdamW([w]), taper.nn.MultiheadAttention(300, 2)

def spin(result):
    sum(i for i in range(20000))
    return result

class Slow(taper.autograd.Function):
    forward = backward = staticmethod(lambda context, x: spin(x * 1))

def hooked():
    y = w * 2
    y.register_hook(spin)
    Slow.apply(y).sum().backward()
    optimizer.step()

def repeat(work):
    while True:
        work()

compiled = taper.compile(lambda: spin(a + 1))
for work in (lambda: a @ a, lambda: attention(a, a, a), hooked, compiled, lambda: a[[0]].device):
    threading.Thread(target=repeat, args=[work], daemon=True).start()

# The threads get the time to ask for the GIL after Python has begun to shut down.
class Late:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

sys.modules["late"] = type(sys)("late")
sys.modules["late"].late = Late()
time.sleep(0.2)
"""


def test_python_exits_while_daemon_threads_compute():
    for _ in range(4):
        result = python("-c", DAEMONS)
        assert (result.returncode, result.stderr) == (0, "")
