"""Making models smaller and faster."""

from . import quantization as quantization
