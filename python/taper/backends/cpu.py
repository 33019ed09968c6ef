"""The instruction set that the CPU's kernels use."""

from .. import _C

__all__ = ["get_cpu_capability"]


def get_cpu_capability() -> str:
    """Returns "AVX512", "AVX2" or "DEFAULT"."""
    isa = _C._active_isa()
    return isa.upper() if isa.startswith("avx") else "DEFAULT"
