"""Modules and layers, with PyTorch's names, arguments, initial values and state dict keys."""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from . import _layers
from . import attention as attention
from . import functional as functional
from . import init as init
from . import parallel as parallel
from . import utils as utils
from ._containers import ModuleDict as ModuleDict
from ._containers import ModuleList as ModuleList
from ._containers import ParameterDict as ParameterDict
from ._containers import ParameterList as ParameterList
from ._containers import Sequential as Sequential
from ._layers import Unflatten as Unflatten
from ._layers import Upsample as Upsample
from ._module import Module as Module
from ._module import Parameter as Parameter

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...

else:
    globals().update(_layers.CLASSES)
