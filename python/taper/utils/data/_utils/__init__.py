"""The parts of a DataLoader. `collate` is at PyTorch's path, because PyTorch documents it there."""

from . import collate as collate
