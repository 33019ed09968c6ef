"""Processes that work together, with PyTorch's interface.

taper.distributed.init_process_group()  # Under torchrun, mpirun or srun.
taper.distributed.all_reduce(x)
"""

from . import checkpoint as checkpoint
from . import optim as optim
from ._collectives import *  # noqa: F403
from ._groups import *  # noqa: F403
from ._objects import *  # noqa: F403
