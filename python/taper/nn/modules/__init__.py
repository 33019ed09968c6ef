"""The layers. Each is an ordinary class over taper.nn.functional, with the methods that PyTorch's has for a
subclass to override. The base classes are where PyTorch has them, as `batchnorm._BatchNorm` is."""

from .._module import Module as Module
from . import activation as activation
from . import batchnorm as batchnorm
from . import container as container
from . import conv as conv
from . import dropout as dropout
from . import instancenorm as instancenorm
from . import lazy as lazy
from . import linear as linear
from . import loss as loss
from . import module as module
from . import normalization as normalization
from . import padding as padding
from . import pooling as pooling
from . import reshaping as reshaping
from . import rnn as rnn
from . import sparse as sparse
from . import transformer as transformer
from . import utils as utils
