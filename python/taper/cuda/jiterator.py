"""`taper.gpu.jiterator`, under the names that `torch.cuda.jiterator` uses."""

from typing import Any as _Any

from ..gpu import jiterator as _jiterator


def _create_jit_fn(code_string: str, **kwargs: _Any) -> _Any:
    return _jiterator(code_string, 1, **kwargs)


def _create_multi_output_jit_fn(code_string: str, num_outputs: int, **kwargs: _Any) -> _Any:
    return _jiterator(code_string, num_outputs, **kwargs)
