"""Gradient clipping, reparametrization, pruning, packed sequences and other tools for modules."""

from . import fusion as fusion
from . import parametrizations as parametrizations
from . import parametrize as parametrize
from . import prune as prune
from . import rnn as rnn
from . import stateless as stateless
from ._module_tools import *  # noqa: F403
from .clip_grad import *  # noqa: F403
from .fusion import *  # noqa: F403

# As in PyTorch, each of these two functions hides the module of its name.
from .spectral_norm import remove_spectral_norm as remove_spectral_norm
from .spectral_norm import spectral_norm as spectral_norm
from .weight_norm import remove_weight_norm as remove_weight_norm
from .weight_norm import weight_norm as weight_norm
