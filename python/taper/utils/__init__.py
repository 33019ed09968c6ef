"""Activation checkpointing, data loading and counting FLOPs."""

from . import checkpoint as checkpoint
from . import data as data
from . import flop_counter as flop_counter
