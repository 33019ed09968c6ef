"""Says that Taper does not use oneDNN. It has its own kernels and threads."""

__all__ = ["enabled", "is_available"]

enabled = False


def is_available() -> bool:
    return False
