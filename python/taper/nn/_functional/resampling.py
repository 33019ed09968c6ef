"""Resizing and sampling images, and cutting them into patches."""

from __future__ import annotations

import math
from typing import Any

from ..._C import Tensor
from ...ops import aten
from .._checks import ArgumentError, choice, repeated

__all__ = [
    "affine_grid",
    "fold",
    "grid_sample",
    "interpolate",
    "unfold",
    "upsample",
    "upsample_bilinear",
    "upsample_nearest",
]


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    choice("mode", mode, "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("give either a size or a scale_factor")
    has_corners = mode != "area" and "nearest" not in mode
    if align_corners is not None and not has_corners:
        raise ArgumentError(f"the mode {mode!r} does not interpolate, so align_corners must be None")
    dims = input.ndim - 2
    given = repeated(scale_factor if size is None else size, dims)
    if len(given) != dims:
        raise ArgumentError(
            f"{given} does not have a number for each of the last {dims} sizes of {input.shape}"
        )
    scales = [float(scale) for scale in given] if size is None else None
    size = None if size is None else given
    if scales is not None and (recompute_scale_factor or mode == "area"):
        size = [math.floor(n * scale) for n, scale in zip(input.shape[2:], scales)]
        scales = None
    special_names = {"area": "adaptive_avg_pool", "nearest-exact": "_upsample_nearest_exact"}
    name = special_names.get(mode, f"upsample_{mode}")
    function = getattr(aten, f"_{name}{dims}d_aa" if antialias else f"{name}{dims}d", None)
    if function is None:
        detail = " with antialias" if antialias else ""
        raise ArgumentError(f"the mode {mode!r}{detail} cannot resize a tensor of shape {input.shape}")
    if mode == "area":
        return function(input, size)
    if has_corners:
        return function.vec(input, size, bool(align_corners), scales)
    return function.vec(input, size, scales)


def upsample(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return interpolate(input, size, scale_factor, "bilinear", True)


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    mode_code = choice("mode", mode, "bilinear", "nearest", "bicubic")
    padding_code = choice("padding mode", padding_mode, "zeros", "border", "reflection")
    return aten.grid_sampler(input, grid, mode_code, padding_code, bool(align_corners))


def affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Tensor:
    return aten.affine_grid_generator(theta, size, bool(align_corners))


def unfold(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    return aten.im2col(input, kernel_size, dilation, padding, stride)


def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    return aten.col2im(input, output_size, kernel_size, dilation, padding, stride)
