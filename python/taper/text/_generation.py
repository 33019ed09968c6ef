"""The methods of a model that generate text."""

from __future__ import annotations

from typing import Any


class GenerationMethods:
    _model: Any  # The C++ model.
