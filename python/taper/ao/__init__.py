"""Architecture optimization, as in `torch.ao`: tools that make models smaller and faster."""

from . import quantization as quantization
