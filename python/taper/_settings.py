"""The process's switches under PyTorch's names: the default device, printing, determinism and warnings."""

from __future__ import annotations

import dataclasses
import math
import sys
import warnings

from . import _C, _optional, _support, gpu
from .ops import aten

__all__ = [
    "are_deterministic_algorithms_enabled",
    "get_default_device",
    "get_deterministic_debug_mode",
    "get_float32_matmul_precision",
    "get_num_interop_threads",
    "is_deterministic_algorithms_warn_only_enabled",
    "is_warn_always_enabled",
    "set_default_device",
    "set_deterministic_debug_mode",
    "set_float32_matmul_precision",
    "set_flush_denormal",
    "set_num_interop_threads",
    "set_printoptions",
    "set_warn_always",
    "use_deterministic_algorithms",
]


@dataclasses.dataclass
class _Switches:
    deterministic: bool = False
    deterministic_warn_only: bool = False
    matmul_precision: str = "highest"
    interop_threads: int | None = None
    warn_always: bool = False
    warnings_given: set[str] = dataclasses.field(default_factory=set)


_switches = _Switches()


def set_default_device(device: str | int | None) -> None:
    """Chooses where this thread's factories, such as `zeros` and `tensor`, make tensors. None is the CPU."""
    name = "" if device is None else _support.device(device)
    if name:
        aten.empty(0, device=name)  # Refuses a device that does not exist.
    _C._set_default_device(name)


def get_default_device() -> _support.device:
    return aten.empty(0).device


# The settings that each profile changes, from Taper's own defaults.
_PRINT_PROFILES: dict[str, dict[str, int]] = {
    "default": {},
    "short": {"precision": 2, "threshold": 1000, "edgeitems": 2, "linewidth": 80},
    "full": {"threshold": sys.maxsize},
}


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth}
    changes = {name: value for name, value in given.items() if value is not None}
    if any(math.isnan(value) or value < 0 for value in changes.values()) or (precision or 0) > 100:
        raise ValueError(f"no print option can be negative, and the precision is at most 100: {changes}")
    if profile is not None:
        if profile not in _PRINT_PROFILES:
            raise ValueError(f"the profile must be one of {list(_PRINT_PROFILES)}, not {profile!r}")
        defaults = {name: getattr(_C._PrintOptions(), name) for name in given}
        changes = defaults | _PRINT_PROFILES[profile] | changes
    for name, value in changes.items():
        setattr(_C._print_options, name, value and int(min(value, sys.maxsize)))
    _C._print_options.sci_mode = sci_mode


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Makes results repeat from run to run. On the CPU they always do.

    A GPU then takes other ways for the few operators whose sums have no fixed order. No call is refused.
    """
    if not isinstance(mode, bool) or not isinstance(warn_only, bool):
        raise TypeError(f"the arguments must be bools, not {mode!r} and {warn_only!r}")
    if _optional.HAS_GPU:
        gpu.settings.deterministic = mode
    _switches.deterministic = mode
    _switches.deterministic_warn_only = warn_only


def are_deterministic_algorithms_enabled() -> bool:
    return _switches.deterministic


def is_deterministic_algorithms_warn_only_enabled() -> bool:
    return _switches.deterministic_warn_only


def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    levels = {"default": 0, "warn": 1, "error": 2, 0: 0, 1: 1, 2: 2}
    if debug_mode not in levels:
        raise _C.Error(f"the mode must be one of {list(levels)}, not {debug_mode!r}")
    use_deterministic_algorithms(levels[debug_mode] > 0, warn_only=levels[debug_mode] == 1)


def get_deterministic_debug_mode() -> int:
    if not _switches.deterministic:
        return 0
    return 1 if _switches.deterministic_warn_only else 2


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", a GPU's matmuls may round their operands to TF32. The CPU's never do."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"the precision must be 'highest', 'high' or 'medium', not {precision!r}")
    if _optional.HAS_GPU:
        gpu.settings.matmul_tf32 = precision != "highest"
    _switches.matmul_precision = precision


def get_float32_matmul_precision() -> str:
    if not _optional.HAS_GPU:
        return _switches.matmul_precision
    # The GPU's settings may have been changed under their own names since.
    settings = gpu.settings
    if not (settings.allow_tf32 if settings.matmul_tf32 is None else settings.matmul_tf32):
        return "highest"
    return "medium" if _switches.matmul_precision == "medium" else "high"


def set_flush_denormal(mode: bool) -> bool:
    """Returns whether the mode is in force. Taper's operators never flush, so only False can be."""
    return not mode


def set_num_interop_threads(count: int, /) -> None:
    """Limits the threads that run operators side by side. Taper runs them in turn, within any limit."""
    if count < 1:
        raise _C.Error(f"the number of threads must be positive, not {count}")
    _switches.interop_threads = count


def get_num_interop_threads() -> int:
    return _switches.interop_threads or _C.get_num_threads()


def set_warn_always(b: bool, /) -> None:
    """Repeats the warnings about deprecated functions, which are otherwise given once in a process."""
    _switches.warn_always = bool(b)


def is_warn_always_enabled() -> bool:
    return _switches.warn_always


def warn_once(message: str) -> None:
    """Warns the caller of the function that calls this one."""
    if _switches.warn_always or message not in _switches.warnings_given:
        _switches.warnings_given.add(message)
        warnings.warn(message, stacklevel=3)
