"""Tiny PyTorch programs, each aimed at one way a .pt2 loader can be silently wrong.

CASES maps a name to a function that returns

    (module, example_args, example_kwargs, dynamic_shapes or None, further_calls)

where further_calls is a list of (args, kwargs). Every function seeds the generator, so
calling it twice gives equal, independent objects.

Some modules change their buffers or their inputs. Save the archive before the first eager
call, make the calls in order (the example first) on one loaded instance, and give each side
its own copy of the inputs.

    python cases.py [--keep DIR] [NAME ...]

checks that PyTorch itself exports, saves, reloads and reproduces each case.
"""

import argparse
import copy
import math
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.utils import _pytree as pytree

CASES = {}


def case(build):
    """Registers `build` in CASES under its own name, with a fixed seed."""

    def seeded():
        torch.manual_seed(0)
        return build()

    seeded.__doc__ = build.__doc__
    CASES[build.__name__] = seeded
    return seeded


def positional(module, example, *further, dynamic=None, train=False):
    """Builds the result of a case whose calls have no keyword arguments."""
    return module.train(train), example, {}, dynamic, [(args, {}) for args in further]


def holding(module, **members):
    """Attaches submodules, parameters, buffers or plain tensors to `module`."""
    for name, member in members.items():
        setattr(module, name, member)
    return module


# Weights and constants.


@case
def tied_weights():
    """Two parameter names refer to one payload."""

    class Net(nn.Module):
        def forward(self, ids):
            return self.head(self.embed(ids))

    net = holding(Net(), embed=nn.Embedding(7, 4), head=nn.Linear(4, 7, bias=False))
    net.head.weight = net.embed.weight
    return positional(net, (torch.tensor([[0, 6, 3]]),), (torch.tensor([[5, 5, 1]]),))


@case
def storage_offset_views():
    """Offset, transposed, stepped and zero-stride weights all read one payload."""

    class Net(nn.Module):
        def forward(self, x):
            return x + self.tail, x * self.turned, x - self.stepped, x / self.spread

    pool = torch.arange(1.0, 25.0)
    net = holding(
        Net(),
        tail=nn.Parameter(pool[18:].view(2, 3)),
        turned=nn.Parameter(pool[2:8].view(3, 2).t()),
        stepped=nn.Buffer(pool[1:13:2].view(2, 3)),
        spread=nn.Buffer(pool[9:12].expand(2, 3)),
    )
    return positional(net, (torch.randn(2, 3),), (torch.randn(2, 3),))


@case
def constants_and_buffers():
    """Non-persistent buffers, plain attributes and literals live apart from the weights."""

    class Net(nn.Module):
        def forward(self, x):
            literal = torch.tensor([1.0, 2.0, 3.0])
            literal.add_(x[0])  # Must not leak into the next call.
            return x * self.kept + self.dropped * self.plain + literal

    net = holding(
        Net(),
        kept=nn.Buffer(torch.tensor(1.5)),
        dropped=nn.Buffer(torch.randn(3), persistent=False),
        plain=torch.randn(3),
    )
    return positional(net, (torch.randn(2, 3),), (torch.randn(2, 3),))


@case
def empty_tensors():
    """Empty weights of different shapes share a zero-byte payload; cat skips shape (0,)."""

    class Net(nn.Module):
        def forward(self, x, nothing):
            joined = torch.cat([self.flat, self.no_rows, x, nothing])
            return joined, nothing.sum(0), x[:, :0] @ self.no_rows, nothing * 2

    net = holding(Net(), no_rows=nn.Parameter(torch.empty(0, 3)), flat=nn.Buffer(torch.empty(0)))
    return positional(net, (torch.randn(2, 3), torch.empty(0, 3)), (torch.randn(2, 3), torch.empty(0, 3)))


@case
def channels_last_weights():
    """The payload is in memory order, which only the strides reveal."""
    net = nn.Sequential(nn.Conv2d(3, 4, (2, 3), padding=1), nn.Flatten())
    net = net.to(memory_format=torch.channels_last)

    def image():
        return torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)

    return positional(net, (image(),), (image(),))


@case
def half_weights():
    """bfloat16 and float16 have one width and distinct codes; mixing them gives float32."""

    class Net(nn.Module):
        def forward(self, x):
            a, b = self.brain(x.bfloat16()), self.ieee(x.half())
            return a, b, a + b

    net = holding(Net(), brain=nn.Linear(4, 3).bfloat16(), ieee=nn.Linear(4, 3).half())
    return positional(net, (torch.randn(2, 4),), (torch.randn(2, 4),))


# Mutation and mode flags.


@case
def buffer_mutation():
    """State persists across calls although the signature lists no mutation."""

    class Net(nn.Module):
        def forward(self, x):
            self.step += 1
            self.history.index_copy_(0, (self.step % 3).view(1), x[None])
            return self.history.sum(0) * self.step

    net = holding(Net(), step=nn.Buffer(torch.tensor(0)), history=nn.Buffer(torch.zeros(3, 2)))
    return positional(net, *[(torch.randn(2),) for _ in range(5)])


@case
def constant_mutation():
    """A cache that no module owns is lifted as a constant, and is state all the same."""

    class Cache:
        def __init__(self):
            self.keys = torch.zeros(4, 2)

    class Net(nn.Module):
        def forward(self, x, position):
            before = self.cache.keys.sum(0) * 2  # Depends on constants alone, yet must not be folded.
            self.cache.keys.index_copy_(0, position, x)
            return before + self.cache.keys.sum(0)

    calls = [(torch.randn(1, 2), torch.tensor([i])) for i in range(4)]
    return positional(holding(Net(), cache=Cache()), *calls)


@case
def inplace_on_view():
    """Writes through views reach the base, and views taken earlier see them."""

    class Net(nn.Module):
        def forward(self, x):
            base = x.clone()
            early = base.t()
            base[0].mul_(2)
            base[:, 1:3] = 7.0
            base.diagonal().neg_()
            base.reshape(-1).add_(1)  # A view: the base changes.
            early.reshape(-1).zero_()  # A copy: the base does not.
            base.float().sub_(0.5)  # The same tensor: the base changes.
            return base, early + 1

    return positional(Net(), (torch.randn(3, 4),), (torch.randn(3, 4),))


@case
def input_mutation():
    """The caller's tensor changes, through nodes that no output depends on."""

    class Net(nn.Module):
        def forward(self, x, total):
            before = total * 2
            total[1:].add_(x[1:])
            return before

    return positional(Net(), *[(torch.randn(3), torch.randn(3)) for _ in range(2)])


@case
def eval_dropout():
    """Dropout stays in the graph with p > 0; only its train flag turns it off."""
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.ReLU(True))
    net[1].running_mean.normal_()
    net[1].running_var.uniform_(0.5, 2.0)
    return positional(net, (torch.randn(5, 3),), (torch.randn(5, 3),))


@case
def train_batch_norm():
    """batch_norm updates its running statistics, with no underscore in its name."""

    class Net(nn.Module):
        def forward(self, x):
            return self.norm(x), self.norm.running_var.clone()

    net = holding(Net(), norm=nn.BatchNorm1d(3))
    return positional(net, *[(torch.randn(4, 3),) for _ in range(3)], train=True)


# Calling convention and argument encoding.


@case
def structured_io():
    """Dict, None and int inputs, keywords out of order, and non-tensor outputs."""

    class Net(nn.Module):
        def forward(self, batch, mask, repeat, *, scale, shift):
            y = (batch["z"] - batch["a"][0] * batch["a"][1]) * scale + shift
            return {"y": y.repeat(repeat), "mask": mask, "more": [repeat, (y, y)], "echo": shift}

    def call(*keywords):
        batch = {"z": torch.randn(3), "a": [torch.randn(3), torch.randn(3)]}
        return (batch, None, 2), {name: torch.randn(3) for name in keywords}

    return Net().eval(), *call("shift", "scale"), None, [call("scale", "shift")]


@case
def special_scalars():
    """Infinities and NaN are JSON strings; large integers do not fit a double."""

    class Net(nn.Module):
        def forward(self, x, n):
            return (
                x.masked_fill(x < 0, -math.inf).softmax(-1),
                x.clamp(max=math.inf)[1:],
                torch.full_like(x, math.nan),
                (x * -0.0).signbit(),
                n + (2**53 + 1),
                n * 2,
                n * 2.0,
            )

    return positional(Net(), *[(torch.randn(2, 5), torch.randint(9, (3,))) for _ in range(2)])


@case
def arguments_and_results():
    """Omitted defaults, keyword-only arguments, None indices and unused results."""

    class Net(nn.Module):
        def forward(self, x, picks):
            _, where = x.max(dim=1)
            first, _, last = x.split([1, 2, 1], dim=1)
            return (
                where,
                torch.add(first, last, alpha=3),
                x[:, picks],
                x.var(1),
                torch.div(picks - 3, 2, rounding_mode="floor"),
                F.max_pool2d(x[None], 2),
                F.gelu(x, approximate="tanh"),
            )

    return positional(Net(), *[(torch.randn(4, 4), torch.randint(4, (3,))) for _ in range(2)])


# Symbolic sizes.


@case
def derived_dims():
    """The root symbol n is no input's size and has to be solved for."""

    class Net(nn.Module):
        def forward(self, even, odd):
            return (even + odd[1:]).view(-1, 2).sum(1)

    def call(n):
        return torch.randn(2 * n), torch.randn(2 * n + 1)

    n = Dim("n", min=2, max=16)
    return positional(Net(), call(3), call(2), call(16), dynamic=({0: 2 * n}, {0: 2 * n + 1}))


@case
def size_arithmetic():
    """Python's rules for // and % on negative values, float sizes, and a dynamic int input."""

    class Net(nn.Module):
        def forward(self, x, k):
            n = x.shape[0]
            y = x * ((k - n) // 3) + (k - n) % 4 + n / 2
            return y * n**-0.5 + torch.sym_max(n, k), n * k

    calls = [(torch.randn(n), k) for n, k in [(6, 4), (9, 2), (3, 11)]]
    return positional(Net(), *calls, dynamic=({0: Dim.DYNAMIC}, Dim.DYNAMIC))


@case
def batch_of_one():
    """A dimension recorded with a lower bound of 2 still accepts 1 and 0."""
    net = nn.Sequential(nn.Linear(3, 2), nn.Softmax(-1))
    calls = [(torch.randn(n, 3),) for n in (4, 1, 0, 7)]
    return positional(net, *calls, dynamic=({0: Dim.AUTO},))


@case
def nonzero_and_unique():
    """Output sizes depend on values, and can be zero."""

    class Net(nn.Module):
        def forward(self, x):
            values, counts = torch.unique(x, return_counts=True)
            return x.nonzero(), x[x > 1] * 2, values, counts

    rows = [[3, 0, 3, 1, 0], [0, 0, 0, 0, 0], [5, 4, 3, 2, 1]]
    return positional(Net(), *[(torch.tensor(row),) for row in rows])


@case
def item_as_size():
    """Values read from tensors become a size and a scalar, under runtime asserts."""

    class Net(nn.Module):
        def forward(self, x, length):
            n = length.item()
            torch._check(n >= 0)
            torch._check(n <= x.shape[0])
            return x[:n] * x.max().item(), torch.arange(n)

    return positional(Net(), *[(torch.randn(6), torch.tensor(n)) for n in (3, 0, 6)])


# Nested graphs.


@case
def cond_branches():
    """Both branches capture weights and reuse the same value names."""

    class Net(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda v: self.up(v).sin(), lambda v: self.down(v), (x,))

    net = holding(Net(), up=nn.Linear(3, 2), down=nn.Linear(3, 2))
    return positional(net, (torch.rand(3),), (-torch.rand(3),))


@case
def while_loop_trips():
    """The trip count depends on an input, and can be zero."""

    class Net(nn.Module):
        def forward(self, x, limit):
            return torch.while_loop(
                lambda i, v: i < limit,
                lambda i, v: (i + 1, v * self.decay + 1),
                (torch.zeros((), dtype=torch.int64), x),
            )

    net = holding(Net(), decay=nn.Buffer(torch.rand(3)))
    return positional(net, *[(torch.randn(3), torch.tensor(n)) for n in (3, 0, 5)])


@case
def scan_and_map():
    """Loops over the leading dimension, with a carry and with a captured operand."""

    class Net(nn.Module):
        def forward(self, rows, start):
            last, trail = scan(lambda c, row: (c * 0.5 + row, c - row), start, rows, reverse=True)
            return last, trail, map_rows(lambda row, s: row.cos() * s, rows, start)

    return positional(Net(), *[(torch.randn(4, 3), torch.randn(3)) for _ in range(2)])


@case
def no_grad_block():
    """The block becomes a nested graph, whose in-place write is visible outside it."""

    class Net(nn.Module):
        def forward(self, x):
            y = self.linear(x)
            with torch.no_grad():
                self.peak.copy_(torch.maximum(self.peak, y.abs().max()))
                norm = y.norm()
            return y / norm + self.peak

    net = holding(Net(), linear=nn.Linear(3, 3), peak=nn.Buffer(torch.tensor(0.0)))
    return positional(net, *[(torch.randn(2, 3) * gain,) for gain in (1, 9, 0.1)])


@case
def autocast_block():
    """The casts that autocast implies are not nodes; an inner block turns them off."""

    class Net(nn.Module):
        def forward(self, x):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                low = self.linear(x)
                with torch.autocast("cpu", enabled=False):
                    full = x @ x.t()
            return low, full, low.float() + 1

    net = holding(Net(), linear=nn.Linear(4, 3))
    return positional(net, (torch.randn(2, 4),), (torch.randn(2, 4),))


# Composite operators that reach the file whole.


@case
def lstm_and_gru():
    """Each recurrent stack is one node with a flat list of weights."""

    class Net(nn.Module):
        def forward(self, x):
            y, (h, c) = self.lstm(x)
            return h, c, *self.gru(y)

    lstm = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True)
    net = holding(Net(), lstm=lstm, gru=nn.GRU(8, 2))
    return positional(net, (torch.randn(2, 5, 3),), (torch.randn(2, 5, 3),))


@case
def transformer_encoder():
    """Packed projections and padding masks, where True means "ignore this key"."""

    class Net(nn.Module):
        def forward(self, x, padding):
            y = self.encoder(x, src_key_padding_mask=padding)
            return self.attend(y[:, :2], y, y, key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    net = holding(
        Net(),
        encoder=nn.TransformerEncoder(layer, 1, enable_nested_tensor=False),
        attend=nn.MultiheadAttention(8, 2, batch_first=True),
    )

    def call(*lengths):
        return torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor(lengths)[:, None]

    return positional(net, call(4, 2), call(1, 3))


@case
def sdpa_masked_row():
    """A fully masked row gives zeros, not NaN; the causal mask is aligned top left."""

    class Net(nn.Module):
        def forward(self, q, k, v, keep):
            bias = torch.zeros(keep.shape).masked_fill(~keep, -math.inf)
            attend = F.scaled_dot_product_attention
            return (
                attend(q, k, v, keep),
                attend(q, k, v, bias, scale=0.3),
                attend(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True),
            )

    def call(masked_row):
        keep = torch.ones(3, 5, dtype=torch.bool).tril(1)
        keep[masked_row] = False
        return torch.randn(1, 4, 3, 4), torch.randn(1, 4, 5, 4), torch.randn(1, 4, 5, 4), keep

    return positional(Net(), call(1), call(0))


@case
def interpolate_modes():
    """A given scale factor is used as given, not recomputed from the rounded size."""

    class Net(nn.Module):
        def forward(self, x):
            return (
                F.interpolate(x, scale_factor=1.7, mode="nearest"),
                F.interpolate(x, scale_factor=1.7, mode="bilinear"),
                F.interpolate(x, size=(3, 8), mode="nearest-exact"),
                F.interpolate(x, size=(7, 4), mode="bicubic", align_corners=True),
                F.interpolate(x, size=(2, 3), mode="bilinear", antialias=True),
            )

    return positional(Net(), (torch.randn(1, 2, 5, 6),), (torch.randn(1, 2, 5, 6),))


@case
def cholesky_strides():
    """The factor is column-major, so a view of its transpose is legal."""

    class Net(nn.Module):
        def forward(self, a, b):
            factor = torch.linalg.cholesky(a @ a.mT + torch.eye(3, dtype=a.dtype))
            return factor.mT.view(-1), torch.cholesky_solve(b, factor)

    return positional(Net(), *[(torch.randn(3, 3).double(), torch.randn(3, 2).double()) for _ in range(2)])


# The round trip through PyTorch.


def assert_same(actual, expected):
    """Compares structure, then tensors within tolerance and other leaves exactly."""
    actual_leaves, actual_spec = pytree.tree_flatten(actual)
    expected_leaves, expected_spec = pytree.tree_flatten(expected)
    assert actual_spec == expected_spec, f"{actual_spec} != {expected_spec}"
    for got, want in zip(actual_leaves, expected_leaves):
        if isinstance(want, torch.Tensor):
            torch.testing.assert_close(got, want, equal_nan=True)
        else:
            assert got == want, f"{got!r} != {want!r}"


def check(name, folder):
    """Writes folder/name.pt2 and compares outputs, inputs and state with eager."""
    module, args, kwargs, dynamic_shapes, further = CASES[name]()
    path = folder / f"{name}.pt2"
    program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    torch.export.save(program, path)
    loaded = torch.export.load(path).module()

    eager = CASES[name]()[0]
    for call in [(args, kwargs), *further]:
        ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
        assert_same(loaded(*ours[0], **ours[1]), eager(*theirs[0], **theirs[1]))
        assert_same(ours, theirs)
        state = loaded.state_dict()
        for key, value in eager.state_dict().items():
            assert_same(state[key], value)


def main():
    parser = argparse.ArgumentParser(description="Round-trips the cases through PyTorch.")
    parser.add_argument("names", nargs="*", metavar="NAME", help="cases to run (default: all)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the archives here")
    options = parser.parse_args()

    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.names or CASES:
            try:
                check(name, folder)
                print(f"ok    {name}")
            except Exception as error:
                failures += 1
                print(f"FAIL  {name}: {type(error).__name__}: {error}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
