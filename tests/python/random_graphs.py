"""Seeded random programs, with views, writes, broadcasting, odd sizes and values that are not finite."""

import math
import random
from itertools import zip_longest

import torch
from torch import nn
from torch.nn import functional as F

SIZES = (1, 2, 3, 5, 7, 16, 17, 33, 67)
LARGEST = 400_000


def broadcast_size(x, y):
    return math.prod(map(max, zip_longest(x.shape[::-1], y.shape[::-1], fillvalue=1)))


class RandomGraph(nn.Module):
    """Each step is tried in eager PyTorch as it is drawn, and kept if that takes it."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.random = r = random.Random(seed)
        shape = [r.choice(SIZES[: 9 if rank < 4 else 7]) for rank in [r.randint(2, 4)] for _ in range(rank)]
        self.shapes = [shape, shape, [r.choice([n, 1]) for n in shape][r.randrange(len(shape)) :]]
        self.finite = r.random() < 0.7
        self.state = nn.Buffer(torch.randn(shape[1:]))
        self.weights = nn.ParameterList()
        self.steps = []
        values = [*self.inputs(finite=True), self.state.clone()]
        self.rounded = set()  # The storages whose last bits may depend on the order of a sum.
        with torch.no_grad():
            for _ in range(r.randint(5, 45)):
                self.draw(values)
        self.results = sorted({len(values) - 1, *r.choices(range(len(values)), k=3)})

    def inputs(self, rows=None, finite=False):
        """With `rows`, the first two have that as their first size."""
        shapes = [[rows, *s[1:]] if rows and i < 2 else s for i, s in enumerate(self.shapes)]
        tensors = [torch.randn(shape) for shape in shapes]
        for value in [] if finite or self.finite else [torch.inf, -torch.inf, torch.nan]:
            flat = self.random.choice(tensors).view(-1)
            flat[self.random.randrange(len(flat))] = value
        return tensors

    def forward(self, a, b, c):
        values = [a, b, c, self.state]
        for step, i, j in self.steps:
            values.append(step(values[i], values[j]))
        return [values[i] for i in self.results]

    def draw(self, values):
        r = self.random
        i = len(values) - 1 if r.random() < 0.6 else r.randrange(len(values))
        alike = [j for j, value in enumerate(values) if value.shape == values[i].shape]
        j = r.choice(alike) if r.random() < 0.6 else r.randrange(len(values))
        if broadcast_size(values[i], values[j]) > LARGEST:
            j = i
        x, y = values[i], values[j]
        homes = [t.untyped_storage().data_ptr() for t in (x, y)]
        kinds = [self.view] * 4 + [self.pointwise] * 4 + [self.write] * 3 + [self.join, self.reduction]
        kinds += [self.product] * (max(x.shape + y.shape, default=0) <= 100)
        kind = r.choice(kinds + [self.jump] * self.rounded.isdisjoint(homes))
        try:
            step = kind(x, y)
            if kind == self.write and (0 in x.stride() or homes[0] == homes[1]):
                if 0 in x.stride():
                    return
                step = lambda x, y, write=step: write(x, y.clone())  # noqa: E731
            result = step(x, y)
        except (RuntimeError, IndexError, ValueError):
            return
        if kind != self.write and not (0 < result.numel() < LARGEST and result.abs().max() < 1000):
            return
        if kind in (self.reduction, self.product) or not self.rounded.isdisjoint(homes):
            self.rounded.add(result.untyped_storage().data_ptr())
        values.append(result)
        self.steps.append((step, i, j))

    def weight(self, *shape, scale=1.0):
        self.weights.append(torch.randn(shape) * scale)
        index = len(self.weights) - 1
        return lambda: self.weights[index]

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

    def write(self, x, _):
        r = self.random
        d = r.randrange(x.dim())
        index = r.randrange(x.shape[d])
        return r.choice(
            [
                lambda x, y: x.add_(y),
                lambda x, y: x.mul_(y.tanh()),
                lambda x, y: x.copy_(y),
                lambda x, _: x.relu_(),
                lambda x, _: x.mul_(-0.5),
                lambda x, _: x.select(d, index).fill_(3),
                lambda x, y: x.index_copy_(d, torch.tensor([index]), y.narrow(d, 0, 1)),
            ]
        )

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
        outputs = r.choice([x.shape[-1], *SIZES])
        if x.dim() == 4 and r.random() < 0.7:
            channels, side, stride = x.shape[1], r.choice([1, 3, 3, 5]), r.choice([1, 1, 2])
            outputs, groups = r.choice([(channels, channels), (channels, 1), (outputs, 1)])
            weight = self.weight(
                outputs, channels // groups, side, side, scale=(groups / channels) ** 0.5 / side
            )
            bias = self.weight(outputs)
            return lambda x, _: F.conv2d(x, weight(), bias(), stride, side // 2, 1, groups)
        first, second = (self.weight(outputs, x.shape[-1], scale=x.shape[-1] ** -0.5) for _ in range(2))
        bias = self.weight(outputs)
        return r.choice(
            [
                lambda x, _: F.linear(x, first(), bias()),
                lambda x, _: x @ first().T,
                lambda x, _: F.silu(F.linear(x, first())) * F.linear(x, second(), bias()),
                lambda x, _: torch.cat([F.linear(x, first()), F.linear(x, second()).relu()], -1),
                lambda x, y: (x.tanh() @ y.tanh().mT / 4).softmax(-1) @ y,
            ]
        )
