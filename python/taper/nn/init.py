"""Initializers. Each fills a tensor without recording, and returns it."""

from collections.abc import Callable as _Callable

from .. import _C
from ..autograd import no_grad as _no_grad
from ._checks import choice as _choice

_Filler = _Callable[..., _C.Tensor]

calculate_gain: _Callable[..., float] = _C._init.calculate_gain
uniform_: _Filler = _C._init.uniform_
normal_: _Filler = _C._init.normal_
trunc_normal_: _Filler = _C._init.trunc_normal_
xavier_uniform_: _Filler = _C._init.xavier_uniform_
xavier_normal_: _Filler = _C._init.xavier_normal_
kaiming_uniform_: _Filler = _C._init.kaiming_uniform_
kaiming_normal_: _Filler = _C._init.kaiming_normal_
orthogonal_: _Filler = _C._init.orthogonal_
dirac_: _Filler = _C._init.dirac_
sparse_: _Filler = _C._init.sparse_


_calculate_fan_in_and_fan_out: _Callable[[_C.Tensor], tuple[int, int]] = _C._init.fans_of


def constant_(tensor: _C.Tensor, val: float) -> _C.Tensor:
    with _no_grad():
        return tensor.fill_(val)


def zeros_(tensor: _C.Tensor) -> _C.Tensor:
    return constant_(tensor, 0)


def ones_(tensor: _C.Tensor) -> _C.Tensor:
    return constant_(tensor, 1)


def eye_(tensor: _C.Tensor) -> _C.Tensor:
    zeros_(tensor).detach().diagonal().fill_(1)
    return tensor


def _calculate_correct_fan(tensor: _C.Tensor, mode: str) -> int:
    return _calculate_fan_in_and_fan_out(tensor)[_choice("mode", mode.lower(), "fan_in", "fan_out")]


# The older spellings.
constant = constant_
dirac = dirac_
eye = eye_
kaiming_normal = kaiming_normal_
kaiming_uniform = kaiming_uniform_
normal = normal_
orthogonal = orthogonal_
sparse = sparse_
uniform = uniform_
xavier_normal = xavier_normal_
xavier_uniform = xavier_uniform_
