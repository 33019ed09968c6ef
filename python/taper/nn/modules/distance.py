"""PyTorch has these layers in a module of this name."""

from .loss import CosineSimilarity as CosineSimilarity
from .loss import PairwiseDistance as PairwiseDistance
