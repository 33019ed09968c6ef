"""The place where PyTorch defines the names of `taper.fake`."""

from ..fake import *  # noqa: F403
