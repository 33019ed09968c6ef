"""Says that Taper does not run on Apple's GPUs."""

__all__ = ["is_available", "is_built"]


def is_built() -> bool:
    return False


def is_available() -> bool:
    return False
