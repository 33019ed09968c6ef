"""PyTorch has these layers in a module of this name."""

from .reshaping import ChannelShuffle as ChannelShuffle
