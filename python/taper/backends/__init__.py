"""PyTorch's names for the settings in `taper.gpu.settings`, and for asking which libraries a build uses."""

from . import cpu, cuda, cudnn, miopen, mkl, mkldnn, mps, openmp

__all__ = ["cpu", "cuda", "cudnn", "miopen", "mkl", "mkldnn", "mps", "openmp"]
