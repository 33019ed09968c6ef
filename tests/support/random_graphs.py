"""Seeded random programs, with views, writes, broadcasting, odd sizes and values that are not finite.

They also have blocks under no_grad and autocast, the optimizer's patterns with their near misses, sizes that
are equal only in the example, and results that share memory.
"""

import functools
import math
import random
from itertools import zip_longest

import torch
from torch import nn
from torch.nn import functional as F

from random_patterns import PATTERNS, reshapes

SIZES = (1, 2, 3, 5, 7, 16, 17, 33, 67)
LARGEST = 60_000


def broadcast_size(x, y):
    return math.prod(map(max, zip_longest(x.shape[::-1], y.shape[::-1], fillvalue=1)))


def home_of(tensor):
    return tensor.untyped_storage().data_ptr()


class RandomGraph(nn.Module):
    """Each step is tried in eager PyTorch as it is drawn, and kept if that takes it.

    Exporting costs about 3 ms for each operator, so most graphs are short.
    """

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.random = r = random.Random(seed)
        self.finite = r.random() < 0.8
        # Every product then stands in a block that turns autocast off, so bfloat16 must change nothing.
        self.is_exact = r.random() < 0.12
        self.has_autocast = self.has_patterns = False
        # Whether its gradient does. Decomposing drops detach, spells some corners differently, and puts off a
        # write to an input until that input has been saved for the gradient.
        self.survives_decomposing = True
        shape = [
            r.choice(SIZES[: {2: 9, 3: 8, 4: 6}[rank]]) for rank in [r.randint(2, 4)] for _ in range(rank)
        ]
        # The first two sizes of the first two inputs may vary. The example has them equal.
        self.other_sizes = None
        if len(shape) > 2 and r.random() < 0.25:
            shape[0] = shape[1] = n = r.choice([2, 3, 4])
            self.other_sizes = r.choice([(n + 1, n + 2), (n, n + 1), (2 * n, n)])
        fixed = shape[2:] if self.other_sizes else shape
        self.shapes = [shape, shape, [r.choice([n, 1]) for n in fixed][r.randrange(len(fixed)) :]]
        self.state = nn.Buffer(torch.randn(fixed[-2:] if self.other_sizes else shape[1:]))
        self.weights, self.steps = [], []

        sizes = [None, self.other_sizes] if self.other_sizes else [None]
        runs = [[*self.inputs(each, finite=True), self.state.clone()] for each in sizes]
        self.input_homes = {home_of(t) for t in runs[0]}
        length = r.randint(12, 30) if r.random() < 0.06 and not self.other_sizes else r.randint(2, 7)
        while len(self.steps) < length:
            self.draw(runs)
        self.weights = nn.ParameterList(self.weights).requires_grad_(False)
        count = len(runs[0])
        unread = set(range(4, count)) - {i for _, i, _ in self.steps}
        self.results = sorted({*unread, *r.choices(range(count), k=r.randint(0, 2))})

    def inputs(self, sizes=None, finite=False):
        shapes = [[*sizes, *s[2:]] if sizes and i < 2 else s for i, s in enumerate(self.shapes)]
        tensors = [torch.randn(shape) for shape in shapes]
        # Round numbers make ties, and meet the corners of activations.
        tensors = [torch.where(torch.rand_like(t) < 0.2, (t * 2).round() / 2, t) for t in tensors]
        for value in [] if finite or self.finite else [torch.inf, -torch.inf, torch.nan]:
            flat = self.random.choice(tensors).view(-1)
            flat[self.random.randrange(len(flat))] = value
        return tensors

    def forward(self, a, b, c):
        return self.run(a, b, c, self.state)

    def run(self, *inputs_and_state):
        values = list(inputs_and_state)
        for step, i, j in self.steps:
            values.append(step(values[i], values[j]))
        return [values[i] for i in self.results]

    def draw(self, runs):
        """Tries to add a step. `runs` has the values so far, at the example's sizes and perhaps at others."""
        r, values = self.random, runs[0]
        i = len(values) - 1 if self.steps and r.random() < 0.6 else r.choice([0, 1, *range(len(values))])
        alike = [j for j, value in enumerate(values) if value.shape == values[i].shape]
        j = r.choice(alike) if r.random() < 0.7 else r.randrange(len(values))
        if broadcast_size(values[i], values[j]) > LARGEST:
            j = i
        x, y = values[i], values[j]
        kinds = [self.view] * 4 + [self.pointwise] * 3 + [self.write] * 2
        kinds += [self.join, self.reduction, self.jump, self.without_gradient, lambda x, _: reshapes(self, x)]
        if max(x.shape + y.shape, default=0) <= 100:
            kinds += [self.product, self.under_autocast, *[self.pattern] * 6]
        kind, weight_count = r.choice(kinds), len(self.weights)
        try:
            step = kind(x, y)
            results = [step(each[i], each[j]) for each in runs]
            fits = all(0 < t.numel() < LARGEST and t.abs().max() < 1000 for t in results)
        except (RuntimeError, IndexError, ValueError):
            fits = False
        if not fits:
            del self.weights[weight_count:]
            return
        for each, result in zip(runs, results):
            each.append(result)
        self.steps.append((step, i, j))

    def weight(self, *shape, scale=1.0):
        """A function that gives the weight, which the graph gains only if that is called."""

        @functools.cache
        def index():
            self.weights.append(torch.randn(shape) * scale)
            return len(self.weights) - 1

        return lambda: self.weights[index()]

    def multiplying(self, product):
        return torch.autocast("cpu", enabled=False)(product) if self.is_exact else product

    def pattern(self, x, _):
        self.has_patterns = True
        return self.random.choice(PATTERNS)(self, x)

    def without_gradient(self, x, y):
        self.survives_decomposing = False
        step = self.random.choice([self.write, self.write, self.pointwise, self.reduction])(x, y)
        return self.random.choice(
            [torch.no_grad()(step), lambda x, y: step(x.detach(), y), lambda x, y: step(x, y.detach())]
        )

    def under_autocast(self, x, y):
        if self.is_exact or not self.finite or self.random.random() < 0.6:
            raise ValueError
        self.has_autocast = True
        step = torch.autocast("cpu")(self.product(x, y))
        return lambda x, y: step(x, y).float()

    def view(self, x, _):
        r = self.random
        d, e = r.randrange(x.dim()), r.randrange(x.dim())
        start, order = r.randrange(x.shape[d]), r.sample(range(x.dim()), x.dim())
        return r.choice(
            [
                lambda x, _: x.transpose(d, e),
                lambda x, _: x.permute(order),
                lambda x, _: x.select(d, start),
                lambda x, _: x[(slice(None),) * d + (slice(start, None, e + 1),)],
                lambda x, _: x.narrow(d, 0, start + 1),
                lambda x, _: x.unsqueeze(d),
                lambda x, _: x.squeeze(d),
                lambda x, _: x.flatten(min(d, e), max(d, e)),
                lambda x, _: x.unflatten(d, (-1, e + 1)),
                lambda x, _: x.view(-1),
                lambda x, y: x.expand_as(y),
                lambda x, _: x.chunk(2, d)[-1],
                lambda x, _: x.diagonal(0, d, e),
                lambda x, _: x.contiguous(),
                lambda x, _: x.clone(),
            ]
        )

    def pointwise(self, x, _):
        r = self.random
        k, d = r.choice([-1.5, 0.0, 0.25, 1.0, 2.0]), r.randrange(x.dim())
        constant = self.weight(x.shape[d], *[1] * (x.dim() - 1 - d))
        unary = r.choice(
            [torch.relu, torch.tanh, torch.sigmoid, torch.abs, torch.neg, F.gelu, F.silu, F.hardswish]
        )
        self.survives_decomposing &= unary is not F.hardswish
        binary = r.choice([torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum])
        return r.choice(
            [
                lambda x, _: unary(x),
                lambda x, y: binary(x, y),
                lambda x, y: unary(binary(y, x)),
                lambda x, _: binary(x, constant()),
                lambda x, y: torch.add(x, y, alpha=k),
                lambda x, y: x / (y.abs() + 1),
                lambda x, _: x * k + 1,
                lambda x, _: x.clamp(-0.5, k),
                lambda x, _: x * torch.sigmoid(x),
                lambda x, _: x + torch.arange(x.shape[-1]).cos(),
                lambda x, _: torch.full_like(x, k),
            ]
        )

    def jump(self, x, y):
        """Steps that would magnify a difference in the last bit."""
        return self.random.choice(
            [
                lambda x, y: torch.where(x > y, x, 0.5),
                lambda x, y: x.masked_fill(y < 0, -2),
                lambda x, y: (x * 3).long().clamp(-5, 5) * y.tanh() if self.finite else x.floor(),
                lambda x, y: (x.half() + y.half()).float(),
                lambda x, y: (x.isnan() | (y >= 0)).float(),
            ]
        )

    def write(self, x, y):
        if 0 in x.stride():
            raise ValueError
        self.survives_decomposing &= home_of(x) not in self.input_homes
        r = self.random
        d = r.randrange(x.dim())
        index = r.randrange(x.shape[d])
        step = r.choice(
            [
                lambda x, y: x.add_(y),
                lambda x, y: x.mul_(y.tanh()),
                lambda x, y: x.copy_(y),
                lambda x, _: x.relu_(),
                lambda x, _: x.clamp_(-1, 1),
                lambda x, _: x.mul_(-0.5),
                lambda x, _: x.select(d, index).fill_(3),
                lambda x, y: x.index_copy_(d, torch.tensor([index]), y.narrow(d, 0, 1)),
            ]
        )
        return (lambda x, y: step(x, y.clone())) if home_of(x) == home_of(y) else step

    def join(self, x, _):
        d = self.random.randrange(x.dim())
        return self.random.choice(
            [
                lambda x, y: torch.cat([x, y], d),
                lambda x, y: torch.cat([x.relu(), y + 1, x], d),
                lambda x, y: torch.cat([torch.cat([x * 2, y.neg()], d), x.tanh()], d),
                lambda x, y: torch.stack([x, y.abs()], d),
                lambda x, _: F.pad(x, (1, 2)),
                lambda x, _: x.flip(d).roll(1, -1),
            ]
        )

    def reduction(self, x, _):
        r = self.random
        d, keep = r.choice([-1, r.randrange(x.dim())]), r.random() < 0.7
        return r.choice(
            [
                lambda x, _: x.mean(d, keep),
                lambda x, y: (x * y).sum(d, keep) / 8,
                lambda x, _: x - x.amax(d, True),
                lambda x, _: x.abs().amin(d, keep),
                lambda x, _: x.softmax(d),
                lambda x, _: F.layer_norm(x, x.shape[-1:], eps=0.5),
                lambda x, _: x * (x.square().mean(d, True) + 0.5).rsqrt(),
            ]
        )

    def product(self, x, _):
        r = self.random
        linear, matmul, conv2d = map(self.multiplying, (F.linear, torch.matmul, F.conv2d))
        outputs = r.choice([x.shape[-1], *SIZES])
        if x.dim() == 4 and r.random() < 0.7:
            channels, side, stride = x.shape[1], r.choice([1, 3, 3, 5]), r.choice([1, 1, 2])
            outputs, groups = r.choice([(channels, channels), (channels, 1), (outputs, 1)])
            weight = self.weight(
                outputs, channels // groups, side, side, scale=(groups / channels) ** 0.5 / side
            )
            bias = self.weight(outputs)
            return lambda x, _: conv2d(x, weight(), bias(), stride, side // 2, 1, groups)
        first, second = (self.weight(outputs, x.shape[-1], scale=x.shape[-1] ** -0.5) for _ in range(2))
        bias = self.weight(outputs)
        return r.choice(
            [
                lambda x, _: linear(x, first(), bias()),
                lambda x, _: matmul(x, first().T),
                lambda x, _: F.silu(linear(x, first())) * linear(x, second(), bias()),
                lambda x, _: torch.cat([linear(x, first()), linear(x, second()).relu()], -1),
                lambda x, y: matmul((matmul(x.tanh(), y.tanh().mT) / 4).softmax(-1), y),
            ]
        )
