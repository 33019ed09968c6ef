"""Activation checkpointing, data loading, counting FLOPs and building extensions.

`cmake_prefix_path` is the folder to put on `CMAKE_PREFIX_PATH`, so that `find_package(taper)` finds the
package's own library.
"""

import os as _os

from . import checkpoint as checkpoint
from . import data as data
from . import flop_counter as flop_counter

# For CMAKE_PREFIX_PATH, with which find_package(taper) finds a wheel's library.
cmake_prefix_path = _os.path.join(_os.path.dirname(_os.path.dirname(__file__)), "lib", "cmake")
