"""NVIDIA's GPUs, with the functions of torch.cuda."""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from .._devices import DeviceModule as _DeviceModule
from .._tensor_types import types_on as _types_on
from . import amp as amp
from . import jiterator as jiterator

globals().update(_DeviceModule("cuda")._members())
globals().update({kind.__name__: kind for kind in _types_on("cuda")})

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any:
        raise AttributeError(name)
