"""The inputs from which each row of the operator table builds its arguments."""

import math
from dataclasses import dataclass, field

import torch


@dataclass
class Sampler:
    """Sizes `a`, `b` and `c`, and tensors in one dtype, layout and range of values."""

    name: str
    dtype: torch.dtype = torch.float32
    a: int = 3
    b: int = 4
    c: int = 5
    layout: str = "contiguous"
    non_finite: bool = False
    no_dimensions: bool = False
    above: float | None = None  # Data lies less than 1 above this.
    random: torch.Generator = field(default_factory=torch.Generator)

    def laid_out(self, t):
        if self.layout == "channels_last" and t.dim() > 2:
            return t.movedim(1, -1).contiguous().movedim(-1, 1)
        if self.layout != "gaps" or t.dim() == 0:
            return t
        order = list(reversed(range(t.dim())))
        spread = t.new_zeros([2 * size + 1 for size in reversed(t.shape)])
        return spread[(slice(1, None, 2),) * t.dim()].permute(order).copy_(t)

    def shape(self, sizes):
        return sizes or (() if self.no_dimensions else (self.a, self.b, self.c))

    def x(self, *sizes, dtype=None):
        """Data, of shape (a, b, c) unless one is given."""
        dtype, shape = dtype or self.dtype, self.shape(sizes)
        if not dtype.is_floating_point:
            low = 0 if dtype in (torch.bool, torch.uint8) else -9
            return self.laid_out(
                torch.randint(low, 2 if dtype == torch.bool else 10, shape, generator=self.random).to(dtype)
            )
        t = 2 * torch.randn(shape, generator=self.random, dtype=torch.float64)
        t = t if self.above is None else t.sigmoid() + self.above
        if self.non_finite and t.numel():
            places = torch.randperm(t.numel(), generator=self.random)[:5]
            t.view(-1)[places] = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0], dtype=t.dtype)[
                : len(places)
            ]
        return self.laid_out(t.to(dtype))

    def w(self, *sizes):
        """Small finite data, for weights."""
        return self.laid_out((torch.rand(self.shape(sizes), generator=self.random) - 0.5).to(self.dtype))

    def p(self, *sizes):
        """Positive data."""
        return self.laid_out((1 + 3 * torch.rand(self.shape(sizes), generator=self.random)).to(self.dtype))

    def distinct(self, *sizes):
        """Data without ties, where PyTorch leaves their order open."""
        shape = self.shape(sizes)
        ranks = (
            torch.rand(shape, generator=self.random)
            .argsort(-1)
            .to(self.dtype if self.dtype != torch.bool else torch.int8)
        )
        if self.non_finite and ranks.numel():
            ranks.view(-1)[:3] = torch.tensor([math.inf, math.nan, -math.inf])
        return self.laid_out(ranks)

    def i(self, high, *sizes, low=0):
        """Indices below `high`."""
        return self.laid_out(torch.randint(low, max(high, low + 1), sizes, generator=self.random))

    def m(self, *sizes):
        """A mask."""
        return self.x(*sizes, dtype=torch.bool)

    def z(self, *sizes):
        """Finite complex data."""
        dtype = torch.complex128 if self.dtype == torch.float64 else torch.complex64
        return self.laid_out(torch.randn(self.shape(sizes), generator=self.random, dtype=dtype))

    def scalar(self):
        return self.x(1).reshape(())

    def image(self, dims=2, channels=None):
        return self.x(self.a, channels or self.b, *(self.c + 2, self.b + 2, 6)[:dims])

    def definite(self):
        m = self.w(self.a, self.c, self.c).double()
        return (m @ m.mT + torch.eye(self.c)).to(self.dtype)


def samplers():
    others = (
        torch.float64,
        torch.float16,
        torch.bfloat16,
        torch.int64,
        torch.int32,
        torch.int16,
        torch.int8,
        torch.uint8,
        torch.bool,
    )
    return [
        Sampler("float32"),
        *(Sampler(str(dtype).removeprefix("torch."), dtype) for dtype in others),
        Sampler("gaps", layout="gaps"),
        Sampler("gaps-int64", torch.int64, layout="gaps"),
        Sampler("channels-last", layout="channels_last"),
        Sampler("non-finite", non_finite=True),
        Sampler("non-finite-float64", torch.float64, non_finite=True),
        Sampler("empty", a=0),
        Sampler("empty-last", c=0),
        Sampler("ones", a=1, b=1, c=1),
        Sampler("0-d", no_dimensions=True),
        Sampler("large", a=9, b=35, c=131),  # Past a vector, a tile, a block and one thread.
        Sampler("large-channels-last", a=2, b=70, c=19, layout="channels_last"),
    ]
