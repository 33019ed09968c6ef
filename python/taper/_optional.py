"""The bindings of the GPU, distributed and text libraries, which a build can leave out.

The package reaches those bindings only through this module. In a build without a library, every module of the
package can still be imported, and a call that needs the library raises an error that names the CMake option.
"""

from __future__ import annotations

from typing import Any, NoReturn

from . import _C


class _Missing:
    """Stands in for the bindings of a library that was not built, and for every member of those bindings."""

    def __init__(self, library: str, option: str) -> None:
        self._message = f"this build of Taper leaves out {library}. Build Taper with -D{option}=ON"

    def __getattr__(self, name: str) -> _Missing:
        if name.startswith("_"):  # Tools such as `inspect` and `copy` probe for private names.
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _C.Error(self._message)


HAS_GPU = hasattr(_C, "_gpu")
HAS_DISTRIBUTED = hasattr(_C, "_distributed")
HAS_TEXT = hasattr(_C, "_text")

gpu: Any = _C._gpu if HAS_GPU else _Missing("the GPU library", "TAPER_GPU")
distributed: Any = (
    _C._distributed if HAS_DISTRIBUTED else _Missing("the distributed library", "TAPER_DISTRIBUTED")
)
text: Any = _C._text if HAS_TEXT else _Missing("the text library", "TAPER_TEXT")


def gpu_count(kind: str) -> int:
    """Returns the number of devices of a kind such as "cuda". Without the GPU library there are none."""
    return gpu.device_count(kind) if HAS_GPU else 0
