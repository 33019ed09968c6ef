"""PyTorch has these layers in a module of this name."""

from .reshaping import Upsample as Upsample
from .reshaping import UpsamplingBilinear2d as UpsamplingBilinear2d
from .reshaping import UpsamplingNearest2d as UpsamplingNearest2d
