"""The methods of a model that embed, rerank and classify."""

from __future__ import annotations

from typing import Any


class EncodingMethods:
    _model: Any  # The C++ model.
