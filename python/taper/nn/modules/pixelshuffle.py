"""PyTorch has these layers in a module of this name."""

from .reshaping import PixelShuffle as PixelShuffle
from .reshaping import PixelUnshuffle as PixelUnshuffle
