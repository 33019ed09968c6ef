"""taper.gpu.jiterator under PyTorch's names."""

from typing import Any

from ..gpu import jiterator


def _create_jit_fn(code_string: str, **kwargs: Any) -> Any:
    return jiterator(code_string, 1, **kwargs)


def _create_multi_output_jit_fn(code_string: str, num_outputs: int, **kwargs: Any) -> Any:
    return jiterator(code_string, num_outputs, **kwargs)
