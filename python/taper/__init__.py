"""Runs and trains models exported by PyTorch, without PyTorch.

    model = taper.load("model.pt2")
    scores = model(numpy_array).numpy()

Tensors, operators and autograd have PyTorch's names and arguments.
"""

# This module's names, such as `bool` and `sum`, hide Python's builtins, so all logic is in other modules.
import math as _math
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _functions, _pickling, _program, _subclasses, _support, _tensor, _tensor_kinds, _tensor_memory
from . import autograd as autograd
from . import ops as ops
from ._C import CancelledError as CancelledError
from ._C import Error as Error
from ._C import Generator as Generator
from ._C import OutOfMemoryError as OutOfMemoryError
from ._C import Program as Program
from ._C import Size as Size
from ._C import Tensor as Tensor
from ._C import __version__ as __version__
from ._C import can_cast as can_cast
from ._C import compiled_with_cxx11_abi as compiled_with_cxx11_abi
from ._C import dtype as dtype
from ._C import from_dlpack as from_dlpack
from ._C import from_numpy as from_numpy
from ._C import get_default_dtype as get_default_dtype
from ._C import get_limit as get_limit
from ._C import get_num_threads as get_num_threads
from ._C import get_rng_state as get_rng_state
from ._C import is_anomaly_enabled as is_anomaly_enabled
from ._C import is_grad_enabled as is_grad_enabled
from ._C import layout as layout
from ._C import load as load
from ._C import load_tensors as load_tensors
from ._C import manual_seed as manual_seed
from ._C import memory_format as memory_format
from ._C import result_type as result_type
from ._C import save as save
from ._C import save_tensors as save_tensors
from ._C import set_default_dtype as set_default_dtype
from ._C import set_limit as set_limit
from ._C import set_num_threads as set_num_threads
from ._C import set_rng_state as set_rng_state
from ._creation import as_tensor as as_tensor
from ._creation import promote_types as promote_types
from ._creation import tensor as tensor
from ._functions import broadcast_shapes as broadcast_shapes
from ._functions import is_tensor as is_tensor
from ._functions import lu as lu
from ._functions import unique as unique
from ._functions import unravel_index as unravel_index
from ._limits import finfo as finfo
from ._limits import iinfo as iinfo
from ._support import cancel_when as cancel_when
from ._support import device as device
from .autograd import enable_grad as enable_grad
from .autograd import inference_mode as inference_mode
from .autograd import is_inference_mode_enabled as is_inference_mode_enabled
from .autograd import no_grad as no_grad
from .autograd import set_grad_enabled as set_grad_enabled

if _TYPE_CHECKING:
    from . import accelerator as accelerator
    from . import amp as amp
    from . import ao as ao
    from . import backends as backends
    from . import compiler as compiler
    from . import cpu as cpu
    from . import cuda as cuda
    from . import distributed as distributed
    from . import distributions as distributions
    from . import export as export
    from . import fake as fake
    from . import fft as fft
    from . import func as func
    from . import functional as functional
    from . import fx as fx
    from . import gpu as gpu
    from . import hip as hip
    from . import hipify as hipify
    from . import jit as jit
    from . import library as library
    from . import linalg as linalg
    from . import lora as lora
    from . import multiprocessing as multiprocessing
    from . import nn as nn
    from . import onnx as onnx
    from . import opencl as opencl
    from . import optim as optim
    from . import profiler as profiler
    from . import random as random
    from . import serialization as serialization
    from . import sparse as sparse
    from . import special as special
    from . import storage as storage
    from . import testing as testing
    from . import text as text
    from . import utils as utils
    from . import version as version
    from ._autocast import autocast as autocast
    from ._autocast import get_autocast_cpu_dtype as get_autocast_cpu_dtype
    from ._autocast import get_autocast_dtype as get_autocast_dtype
    from ._autocast import get_autocast_gpu_dtype as get_autocast_gpu_dtype
    from ._autocast import is_autocast_cpu_enabled as is_autocast_cpu_enabled
    from ._autocast import is_autocast_enabled as is_autocast_enabled
    from ._autocast import set_autocast_cpu_dtype as set_autocast_cpu_dtype
    from ._autocast import set_autocast_cpu_enabled as set_autocast_cpu_enabled
    from ._autocast import set_autocast_dtype as set_autocast_dtype
    from ._autocast import set_autocast_enabled as set_autocast_enabled
    from ._autocast import set_autocast_gpu_dtype as set_autocast_gpu_dtype
    from ._compile import compile as compile
    from ._control_flow import *  # noqa: F403
    from ._conversions import *  # noqa: F403
    from ._matrices import *  # noqa: F403
    from ._operators import *  # noqa: F403
    from ._quantize import quantize as quantize
    from ._quantized import *  # noqa: F403
    from ._settings import *  # noqa: F403
    from ._streams import *  # noqa: F403
    from ._tensor_types import *  # noqa: F403
    from ._transforms import vmap as vmap
    from .accelerator import get_device_module as get_device_module
    from .amp import GradScaler as GradScaler
    from .random import default_generator as default_generator
    from .random import initial_seed as initial_seed
    from .random import seed as seed
    from .sparse._names import *  # noqa: F403
    from .storage import *  # noqa: F403
    from .utils.data._utils.worker import thread_safe_generator as thread_safe_generator
else:
    globals().update(_support.public_functions(), **_functions.OPERATOR_REPLACEMENTS)
    __getattr__ = _support.import_on_first_use

_tensor.add_methods()
_subclasses.add_methods()
_tensor_kinds.add_methods()
_tensor_memory.add_methods()
_program.add_methods()
_pickling.add_methods()

numel = Tensor.numel
is_floating_point = Tensor.is_floating_point
is_complex = Tensor.is_complex
is_signed = Tensor.is_signed
is_conj = Tensor.is_conj
is_neg = Tensor.is_neg
get_device = Tensor.get_device
AcceleratorError = Error
newaxis = None
e = _math.e
pi = _math.pi
inf = _math.inf
nan = _math.nan

bool = dtype.bool
uint8 = dtype.uint8
int8 = dtype.int8
int16 = short = dtype.int16
int32 = int = dtype.int32
int64 = long = dtype.int64
uint16 = dtype.uint16
uint32 = dtype.uint32
uint64 = dtype.uint64
float16 = half = dtype.float16
bfloat16 = dtype.bfloat16
float32 = float = dtype.float32
float64 = double = dtype.float64
complex64 = cfloat = dtype.complex64
complex128 = cdouble = dtype.complex128
strided = layout.strided
sparse_coo = layout.sparse_coo
sparse_csr = layout.sparse_csr
sparse_csc = layout.sparse_csc
contiguous_format = memory_format.contiguous_format
preserve_format = memory_format.preserve_format
channels_last = memory_format.channels_last
channels_last_3d = memory_format.channels_last_3d
