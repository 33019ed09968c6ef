"""Initializers. Each fills a tensor without recording, and returns it."""

from collections.abc import Callable as _Callable

from .. import _C

_Filler = _Callable[..., _C.Tensor]

calculate_gain: _Callable[..., float] = _C._init.calculate_gain
constant_: _Filler = _C._init.constant_
uniform_: _Filler = _C._init.uniform_
normal_: _Filler = _C._init.normal_
trunc_normal_: _Filler = _C._init.trunc_normal_
xavier_uniform_: _Filler = _C._init.xavier_uniform_
xavier_normal_: _Filler = _C._init.xavier_normal_
kaiming_uniform_: _Filler = _C._init.kaiming_uniform_
kaiming_normal_: _Filler = _C._init.kaiming_normal_
orthogonal_: _Filler = _C._init.orthogonal_


def zeros_(tensor: _C.Tensor) -> _C.Tensor:
    return constant_(tensor, 0)


def ones_(tensor: _C.Tensor) -> _C.Tensor:
    return constant_(tensor, 1)


def eye_(tensor: _C.Tensor) -> _C.Tensor:
    zeros_(tensor).detach().diagonal().fill_(1)
    return tensor
