"""Communication between the processes of a job, with the interface of `torch.distributed`.

taper.distributed.init_process_group()  # Under torchrun, mpirun or srun.
taper.distributed.all_reduce(x)
"""

from . import algorithms as algorithms
from . import checkpoint as checkpoint
from . import optim as optim
from ._collectives import *  # noqa: F403
from ._groups import *  # noqa: F403
from ._objects import *  # noqa: F403
