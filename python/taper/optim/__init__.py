"""Optimizers, with PyTorch's arguments and state dicts. A step is one pass over each group's parameters."""

from . import _modules, lr_scheduler, swa_utils
from ._adam import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from ._elementwise import ASGD, SGD, Adadelta, Adagrad, RMSprop, Rprop
from ._lbfgs import LBFGS
from ._matrices import Adafactor, Muon
from .optimizer import Optimizer, swap_in_optimizer_params_and_state

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "lr_scheduler",
    "swa_utils",
    "swap_in_optimizer_params_and_state",
]

_modules.register_modules(globals())
