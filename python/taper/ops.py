"""Every operator by its name: `aten.add.Tensor(a, b)`, or `aten.add(a, b)` for any overload.

Beside `aten` are `torchvision`, `quantized_decomposed`, and the namespaces of the operators of users.
"""

import os as _os
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _C


class _Namespace:
    def __init__(self, prefix: str, functions: dict[str, _C.Operator]) -> None:
        for name, function in functions.items():
            if name.startswith(prefix):
                setattr(self, name.removeprefix(prefix), function)

    if _TYPE_CHECKING:

        def __getattr__(self, name: str) -> _C.Operator:
            raise AttributeError(name)


aten = _Namespace("aten::", _C.functions)
quantized_decomposed = _Namespace("quantized_decomposed::", _C.functions)
torchvision = _Namespace("torchvision::", _C.functions)


def load_library(path: str | _os.PathLike[str]) -> None:
    """Runs a plug-in, which defines operators."""
    _C._load_library(_os.fsencode(path))


def __getattr__(name: str) -> _Namespace:
    namespace = _Namespace(f"{name}::", _C._added_functions())
    if not vars(namespace):
        raise AttributeError(f"no operator is defined in the namespace {name!r}")
    return namespace
