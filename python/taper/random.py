"""The default generator of random numbers, with the names of `torch.random`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from . import _C
from ._C import get_rng_state, manual_seed, set_rng_state

__all__ = [
    "default_generator",
    "fork_rng",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "seed",
    "set_rng_state",
]

default_generator = _C._default_generator()


def seed() -> int:
    """Seeds the default generator from the operating system, and returns the seed."""
    return default_generator.seed()


def initial_seed() -> int:
    return default_generator.initial_seed()


@contextlib.contextmanager
def fork_rng(devices: Any = None, enabled: bool = True, device_type: str | None = None) -> Iterator[None]:
    """Restores the default generator after a `with` block. All devices draw from that one generator."""
    first_seed = initial_seed()
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            manual_seed(first_seed)
            set_rng_state(state)
