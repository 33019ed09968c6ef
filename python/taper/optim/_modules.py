"""Makes the module that PyTorch has for each optimizer, so that `from taper.optim.adam import Adam` works."""

from __future__ import annotations

import sys
import types
from typing import Any

from ._native import NativeOptimizer


def register_modules(names: dict[str, Any]) -> None:
    for name, optimizer in names.items():
        if isinstance(optimizer, type) and issubclass(optimizer, NativeOptimizer):
            module = types.ModuleType(f"{__package__}.{name.lower().replace('sparse', 'sparse_')}")
            setattr(module, name, optimizer)
            sys.modules[module.__name__] = module
