"""Steps of a random graph that spell what the optimizer looks for, or narrowly miss it.

Each function takes the graph and an example operand, and returns a step: a function of two tensors.
"""

import math

import torch
from torch.nn import functional as F

# Adding and then subtracting it rounds a float32 to a whole number.
ROUNDER = 1.5 * 2**23


def twist_among(graph, *twists):
    """One way to miss the pattern, or None."""
    return graph.random.choice(twists) if graph.random.random() < 0.65 else None


def activation(graph, _):
    twist = twist_among(graph, "outside", "inside", "offset", "bump", "operand", "rounded", "detached")
    outside, inside, offset = (1.02 if twist == name else 1 for name in ("outside", "inside", "offset"))
    slope = math.sqrt(2 / math.pi) * inside
    gates = {
        "erf": lambda u: 0.5 * (offset + torch.erf(u / (math.sqrt(2) * inside))),
        "erfc": lambda u: torch.erfc(u * -(0.5**0.5) * inside) / 2,
        "tanh": lambda u: (torch.tanh(slope * (u + 0.044715 * u**3)) + offset) * 0.5,
        "sigmoid": lambda u: torch.sigmoid(u if inside == 1 else u * inside),
        "exp": lambda u: 1 / (offset + torch.exp(u * -inside)),
        "clamp": lambda u: (u + 3 * offset).clamp(0, 6 * inside) / 6,
        "relu6": lambda u: F.relu6(u + 3 * offset) / 6,
        "hardsigmoid": lambda u: F.hardsigmoid(u if offset == 1 else u + 0.1),
    }
    name = graph.random.choice(list(gates))
    graph.survives_decomposing &= twist != "detached" and name not in ("relu6", "hardsigmoid")
    argument = {
        "operand": lambda u, y: (y * 6).clamp(-60, 60),
        "rounded": lambda u, y: u + ROUNDER - ROUNDER,
        "detached": lambda u, y: u.detach(),
    }.get(twist, lambda u, y: u)

    def step(x, y):
        u = (x * 6).clamp(-60, 60)  # Many inputs are multiples of 1/2, so this meets the corners at -3 and 3.
        gate = gates[name](argument(u, y))
        if twist == "bump":
            gate = gate + (-2 * (u - 12) ** 2).exp()
        return u * gate if outside == 1 else u * outside * gate

    return step


def swap_first_sizes(t):
    """It changes nothing while those two sizes are equal."""
    return t.flatten(0, 1).unflatten(0, (t.shape[1], t.shape[0]))


def norm(graph, x):
    r = graph.random
    twist = twist_among(graph, "count", "epsilon", "other dim", "operand", "mean", "variance", "regrouped")
    graph.survives_decomposing &= twist not in ("mean", "variance")
    dim, centers, divides = r.choice([-1, -1, r.randrange(x.dim())]), r.random() < 0.6, r.random() < 0.5
    weight, bias = (graph.weight(x.shape[-1]) for _ in range(2))
    finish = r.choice(
        [
            lambda t: t,
            lambda t: weight() * t,
            lambda t: t * weight() + bias(),
            lambda t: (t + bias()) * weight(),
        ]
    )

    def step(x, y):
        if centers:
            mean = (y if twist == "operand" else x).mean(0 if twist == "other dim" else dim, True)
            x = x - (mean.detach() if twist == "mean" else mean)
        squares = (y if twist == "operand" and not centers else x).square()
        variance = squares.sum(dim, True) / (x.shape[dim] + (twist == "count"))
        variance = variance.detach() if twist == "variance" else variance
        if twist == "epsilon":
            return finish(x / ((variance + 0.25).sqrt() + 0.25))
        root = (variance + 0.5).sqrt() if divides else (variance + 0.5).rsqrt()
        if twist == "regrouped":
            root = swap_first_sizes(root).transpose(0, 1)
        return finish(x / root if divides else x * root)

    return step


def attention(graph, x):
    r = graph.random
    if x.dim() < 3:
        raise ValueError
    twist = twist_among(
        graph, "huge", "scales", "biases", "late scale", "dim", "guard", "regrouped", "shared"
    )
    where = r.choice(["query", "key", "scores"])
    mask = r.choice([None, "add", "fill", "guarded"]) if graph.finite else None
    mask = "guarded" if twist == "guard" and graph.finite else mask
    flattens, multiply = r.random() < 0.3, graph.multiplying(torch.matmul)
    is_hidden = r.choice(
        [
            lambda s: s.isneginf().any(-1, True),
            lambda s: s.isneginf().sum(-1, True) == 2,
            lambda s: s.isneginf().all(-2, True),
        ]
        if twist == "guard"
        else [lambda s: s.isneginf().all(-1, True), lambda s: ~(s != -math.inf).any(-1, True)]
    )

    def scores_of(q, k):
        if twist == "huge":  # The product overflows without the scale in front of it.
            big = (2**128 / q.shape[-1]) ** 0.5
            return multiply(q.sign() * big / 16, (k.sign() * big).mT) * 2.0**-122
        q, k = q * 0.3 if where == "query" else q, k.mT / 3 if where == "key" else k.mT
        return multiply(q, k) / 4 if where == "scores" else multiply(q, k)

    def adjusted(scores):
        rows = torch.arange(scores.shape[-1])
        if twist == "scales":
            scores = scores * 1e-30 * 1e-30 * 1e30 * 1e30
        if twist == "biases":
            scores = scores + torch.full_like(rows, ROUNDER, dtype=torch.float) + -torch.tensor([ROUNDER])
        if twist == "late scale":
            scores = (scores + rows.cos()) * 0.7
        if mask == "add":
            return scores + (rows > rows[:, None]) * -1e9
        return scores.masked_fill(rows > rows[:, None], -math.inf) if mask else scores

    def step(x, y):
        q, k, v = x.tanh(), y.tanh(), y
        if twist == "shared":
            q, k, v = (
                torch.cat([q, -q], 1),
                *(t.unsqueeze(2).expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v)),
            )
        if twist == "regrouped":
            q, k, v = (swap_first_sizes(t) for t in (q, k, v))
        elif flattens:
            q, k, v = (t.flatten(0, -3) for t in (q, k, v))
        scores = adjusted(scores_of(q, k))
        weights = scores.softmax(-2 if twist == "dim" else -1)
        return multiply(weights.masked_fill(is_hidden(scores), 0) if mask == "guarded" else weights, v)

    if twist is None and graph.finite and r.random() < 0.3:
        attend, causal = graph.multiplying(F.scaled_dot_product_attention), r.random() < 0.5
        return lambda x, y: attend(x.tanh(), y.tanh(), y, None, 0.0, causal)
    return step


def rotation(graph, x):
    twist = twist_among(graph, "uneven", "difference", "regrouped", "order")
    half, in_pairs = x.shape[-1] // 2, graph.random.random() < 0.5
    cut = half + (twist == "uneven")

    def step(x, y):
        x, y = x[..., : 2 * half], y[..., : 2 * half]
        if in_pairs:
            pieces = [-x[..., 1::2], x[..., ::2]]
            turned = torch.stack(pieces, -2 if twist == "order" else -1).flatten(-2)
        else:
            turned = torch.cat([-x[..., cut:], x[..., :cut]], -1)
        if twist == "regrouped":
            x, y, turned = x.transpose(0, 1), y.transpose(0, 1), swap_first_sizes(turned)
        return x * y - turned * y.tanh() if twist == "difference" else x * y + turned * y.tanh()

    return step


def affine(graph, x):
    """A product with a constant weight, and scales and shifts that it may or may not take in."""
    r = graph.random
    outputs, is_convolution = r.choice([1, 3, 8, 17]), x.dim() == 4 and r.random() < 0.5
    inputs = x.shape[1 if is_convolution else -1]
    # What the input and the weight are multiplied by, and the steps that bring the result back to about 1.
    before, size, factors = r.choice(
        [(1, 1, [])] * 6
        + [(1e-20, 1e30, [1e10, 1e-20]), (1e25, 1e-30, [1e-12, 1e17]), (1, 1, [1e-30, 1e-30, 1e30, 1e30])]
    )
    weight = graph.weight(outputs, inputs, *[3, 3][: 2 * is_convolution], scale=size * inputs**-0.5)
    bias = graph.weight(outputs) if size == 1 and r.random() < 0.6 else lambda: None
    multiply = graph.multiplying(lambda *a: F.conv2d(*a, padding=1) if is_convolution else F.linear(*a))
    scale, shift = (graph.weight(outputs, *[1, 1][: 2 * is_convolution]) for _ in range(2))
    mean, variance, large = torch.randn(outputs), torch.rand(outputs) + 0.5, torch.full([outputs], ROUNDER)

    def batch_norm(t, mean, variance, eps=1e-5):
        if is_convolution:
            return F.batch_norm(t, mean, variance, eps=eps)
        return F.batch_norm(t.reshape(-1, outputs), mean, variance, eps=eps).view(t.shape)

    followers = r.choices(
        [
            lambda t: t * scale(),
            lambda t: t + shift(),
            lambda t: t * -0.3,
            lambda t: t + ROUNDER + -ROUNDER,
            lambda t: (t + ROUNDER) * 0.5 + -ROUNDER / 2,
            lambda t: batch_norm(t, mean, variance),
            lambda t: batch_norm(t, -large, torch.ones(outputs), 1e-30) - ROUNDER,
            lambda t: t.reshape(-1, t.shape[-1]),
            torch.relu,
        ],
        k=r.randint(1, 3),
    )

    def step(x, _):
        t = multiply(x if before == 1 else x.tanh() * before, weight(), bias())
        for factor in factors:
            t = t * factor
        for follower in followers:
            t = follower(t)
        return t

    return step


def reshapes(graph, x):
    """Chains in which a copy hides, and joins that begin alike."""
    dim = graph.random.randrange(x.dim())

    def longer_join(x, y):
        first = torch.cat([x, y], dim)
        return torch.cat([x, y, first.tanh()], dim)

    return graph.random.choice(
        [
            lambda x, _: x.mT.reshape(-1).view(x.mT.shape),
            lambda x, _: x.transpose(0, dim).flatten().view(x.transpose(0, dim).shape),
            lambda x, _: x.mT.reshape(-1).view(x.shape),
            lambda x, _: x.reshape(-1).view(x.shape),
            lambda x, _: x.unsqueeze(0).reshape(x.shape),
            lambda x, _: swap_first_sizes(x),
            longer_join,
        ]
    )


PATTERNS = (activation, norm, attention, attention, rotation, affine, affine)
