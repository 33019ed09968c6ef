"""Says that Taper does not use MKL. It has its own kernels and threads."""

__all__ = ["is_available"]


def is_available() -> bool:
    return False
