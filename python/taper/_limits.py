"""`finfo` and `iinfo`, which describe the range and the precision of each dtype."""

from __future__ import annotations

from ._C import dtype, get_default_dtype

# For each floating-point dtype: the bits of the exponent, the bits of the fraction, and the number of decimal
# digits that the dtype always preserves.
_FLOATS = {
    "float16": (5, 10, 3),
    "bfloat16": (8, 7, 2),
    "float32": (8, 23, 6),
    "float64": (11, 52, 15),
}
_REAL_DTYPES = {"complex64": "float32", "complex128": "float64"}


class finfo:
    def __init__(self, type: dtype | None = None) -> None:
        type = type or get_default_dtype()
        self.dtype = _REAL_DTYPES.get(type.name, type.name)
        if self.dtype not in _FLOATS:
            raise TypeError(f"finfo takes a floating-point dtype, not {self.dtype}. Use iinfo")
        exponent, fraction, digits = _FLOATS[self.dtype]
        max_exponent = 2 ** (exponent - 1) - 1
        self.bits = 1 + exponent + fraction
        self.eps = 2.0**-fraction
        self.max = (2 - self.eps) * 2.0**max_exponent
        self.min = -self.max
        self.tiny = self.smallest_normal = 2.0 ** (1 - max_exponent)
        self.resolution = 10.0**-digits


class iinfo:
    def __init__(self, type: dtype) -> None:
        self.dtype = type.name
        if "int" not in self.dtype:
            raise TypeError(f"iinfo takes an integer dtype, not {self.dtype}. Use finfo")
        self.bits = 8 * type.itemsize
        self.min = 0 if self.dtype.startswith("u") else -(1 << (self.bits - 1))
        self.max = self.min + (1 << self.bits) - 1
