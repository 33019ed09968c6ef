"""PyTorch has these layers in a module of this name."""

from .reshaping import Flatten as Flatten
from .reshaping import Unflatten as Unflatten
