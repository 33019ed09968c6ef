"""Every operator by its ATen name: `aten.add.Tensor(a, b)`, or `aten.add(a, b)` for any overload."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _C


class _Namespace:
    def __init__(self, prefix: str) -> None:
        for name, function in _C.functions.items():
            if name.startswith(prefix):
                setattr(self, name.removeprefix(prefix), function)

    if _TYPE_CHECKING:

        def __getattr__(self, name: str) -> _C.Operator:
            raise AttributeError(name)


aten = _Namespace("aten::")
