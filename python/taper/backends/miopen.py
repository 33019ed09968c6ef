"""The setting `immediate`."""

from ._settings import add_properties, alias

__all__ = ["immediate"]

immediate: bool
add_properties(__name__, immediate=alias("immediate"))
