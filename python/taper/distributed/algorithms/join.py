"""Training on ranks that have unequal amounts of data."""

from ..._join import Join, Joinable, JoinHook

__all__ = ["Join", "JoinHook", "Joinable"]
