"""PyTorch has these layers in a module of this name."""

from .reshaping import Fold as Fold
from .reshaping import Unfold as Unfold
