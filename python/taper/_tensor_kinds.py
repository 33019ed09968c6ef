"""The members of Tensor that convert to or from a sparse or a quantized tensor, or describe one.

Those that need the code for such tensors import it on their first call.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

from . import _C
from ._C import Tensor, layout


def _from_module(module: str, name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(f"taper.{module}"), name)(self, *args, **kwargs)

    return method


def _converter(kind: layout) -> Callable[..., Tensor]:
    return lambda self, dense_dim=None: self.to_sparse(layout=kind, dense_dim=dense_dim)


def _only_for_sparse(name: str) -> Callable[..., NoReturn]:
    def refuse(self: Tensor) -> NoReturn:
        raise _C.Error(f"{name}() needs a sparse tensor, not a dense one. Convert it with to_sparse() first")

    return refuse


def add_methods() -> None:
    """The subclasses for sparse and quantized tensors override many of these."""
    members: dict[str, Any] = {
        "to_sparse": _from_module("sparse._creation", "to_sparse"),
        "to_sparse_coo": lambda self: self.to_sparse(),
        "to_sparse_csr": _converter(layout.sparse_csr),
        "to_sparse_csc": _converter(layout.sparse_csc),
        "to_dense": lambda self, dtype=None, *, masked_grad=True: self.to(dtype=dtype),
        "sparse_mask": _from_module("sparse._creation", "sparse_mask"),
        "smm": _from_module("sparse._products", "smm"),
        "sspaddmm": _from_module("sparse._products", "sspaddmm"),
        "sparse_dim": lambda self: 0,
        "dense_dim": Tensor.dim,
        "qscheme": _from_module("_quantized", "scheme_of"),
    }
    members |= {f"is_{kind}": False for kind in ("mkldnn", "nested", "quantized", "sparse", "sparse_csr")}
    for (
        name
    ) in "ccol_indices coalesce col_indices crow_indices indices is_coalesced row_indices values".split():
        members[name] = _only_for_sparse(name)
    for (
        name
    ) in """dequantize int_repr q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale
            q_zero_point""".split():
        members[name] = _from_module("_quantized", name)
    for name, member in members.items():
        setattr(Tensor, name, member)
