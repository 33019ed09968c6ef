"""Every operator by its name: `aten.add.Tensor(a, b)`, or `aten.add(a, b)` for any overload.

The namespaces are `aten`, `torchvision`, `quantized_decomposed`, `profiler`, and those of your custom
operators.
"""

import importlib as _importlib
import os as _os
from collections import defaultdict as _defaultdict
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from . import _C


class _Namespace:
    if _TYPE_CHECKING:

        def __getattr__(self, name: str) -> _C.Operator:
            raise AttributeError(name)


def _by_namespace(functions: dict[str, _C.Operator]) -> dict[str, _Namespace]:
    """Groups operators with names such as "aten::add" into one object for each namespace."""
    members: dict[str, dict[str, _C.Operator]] = _defaultdict(dict)
    for name, function in functions.items():
        prefix, _, bare = name.partition("::")
        members[prefix][bare] = function
    namespaces = {prefix: _Namespace() for prefix in members}
    for prefix, namespace in namespaces.items():
        namespace.__dict__ = members[prefix]
    return namespaces


_built_in = _by_namespace(_C.functions)
aten = _built_in["aten"]
quantized_decomposed = _built_in.get("quantized_decomposed", _Namespace())
torchvision = _built_in.get("torchvision", _Namespace())


def load_library(path: str | _os.PathLike[str]) -> None:
    """Loads a plug-in, which is a shared library that defines operators."""
    _C._load_library(_os.fsencode(path))


def __getattr__(name: str) -> _Namespace:
    """Finds a namespace of custom operators. The lookup is repeated, because operators can be added later."""
    namespace: _Any = _by_namespace(_C._added_functions()).get(name)
    if namespace is None and name == "profiler":
        namespace = _importlib.import_module("taper.profiler._operators")
    if namespace is None:
        raise AttributeError(f"no operator is defined in the namespace {name!r}")
    return namespace
