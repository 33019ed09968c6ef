"""Special functions, with the names and arguments of `torch.special`. Taper adds the beta
function, `beta`.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _C, _support

globals().update(_support.family("special"))

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _C.Operator:
        raise AttributeError(name)
