"""The names of `torch.version`.

`cuda` and `hip` are None, because Taper is built against no toolkit: it opens the one that the machine has.
"""

from ._C import __version__ as __version__

cuda: str | None = None
hip: str | None = None
