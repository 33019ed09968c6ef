"""The functions of `taper` that PyTorch also offers as `torch.functional`, and `F` for `nn.functional`."""

import importlib as _importlib
from typing import Any as _Any

from .nn import functional as F  # noqa: F401

__all__ = """atleast_1d atleast_2d atleast_3d block_diag broadcast_shapes broadcast_tensors cartesian_prod
    cdist einsum istft lu meshgrid norm split stft tensordot unique unique_consecutive
    unravel_index""".split()


def __getattr__(name: str) -> _Any:
    if name not in __all__:
        raise AttributeError(f"module 'taper.functional' has no attribute {name!r}")
    return getattr(_importlib.import_module("taper"), name)
