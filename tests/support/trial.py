"""Short ways to export a model, load it and compare it with PyTorch eager."""

import contextlib
import copy
import io
import subprocess
import sys
import warnings

import torch
from torch import nn

import taper
from oracle import COMMAND

DYNAMIC = torch.export.Dim.DYNAMIC


class Net(nn.Module):
    """function(*inputs), or function(self, *inputs) if it has parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.has_parts = function, bool(parts)
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs) if self.has_parts else self.function(*inputs)


def ours(x):
    return taper.from_dlpack(x.detach().clone())


def theirs(x):
    return torch.from_dlpack(x.detach()).clone()


def export(module, *inputs, path="m.pt2", **options):
    torch.export.save(torch.export.export(module, inputs, **options), path)
    return path


def load(model, *example, vary=None, **options):
    """`vary` lists the dimensions that vary, for each input."""
    model = copy.deepcopy(model if isinstance(model, nn.Module) else Net(model)).eval()
    shapes = vary and [{d: DYNAMIC for d in dims} for dims in vary]
    shapes = shapes and ((tuple(shapes),) if isinstance(model, Net) else tuple(shapes))
    file = export(model, *(x.clone() for x in example), path=io.BytesIO(), dynamic_shapes=shapes)
    return taper.load(io.BytesIO(file.getvalue()), **options)


def call(program, *inputs):
    return theirs(program(*map(ours, inputs)))


def call_onnx(program, *inputs):
    import onnxruntime

    program.save("m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    return torch.tensor(
        session.run(None, {p.name: x.numpy() for p, x in zip(session.get_inputs(), inputs)})[0]
    )


def large_quotients(dtype):
    """Dividends and divisors whose quotients have one or two bits after the point, so that some are ties."""
    generator = torch.Generator().manual_seed(0)
    quotients, divisors = torch.randn(2, 2000, dtype=dtype, generator=generator)
    return quotients / torch.finfo(dtype).eps / 2 * divisors, divisors


def same(got, right, rtol=1e-4, atol=1e-5):
    tolerance = dict(rtol=rtol, atol=atol) if right.is_floating_point() else {}
    torch.testing.assert_close(got, right.detach(), equal_nan=True, **tolerance)


def check(model, *inputs, run=call, **tolerance):
    same(run(load(model, *inputs), *inputs), model(*[x.clone() for x in inputs]), **tolerance)


def check_gradient(function, x, *others):
    mine, other = ours(x).requires_grad_(), x.clone().requires_grad_()
    load(function, x, *others)(mine, *map(ours, others)).sum().backward()
    function(other, *others).sum().backward()
    same(theirs(mine.grad), other.grad)


def agree(function):
    """function(library) gives the same in both."""
    assert function(taper) == function(torch)


def or_refused():
    """For an input whose right answer Taper cannot know. A warning is not a refusal."""
    return contextlib.suppress(taper.Error)


def warnings_of(action):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        action()
    return [str(w.message) for w in seen if not issubclass(w.category, (FutureWarning, DeprecationWarning))]


def command(*arguments):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


def float32_block():
    return torch.autocast("cpu", enabled=False)
