"""The methods of a model that apply a chat template."""

from __future__ import annotations

from typing import Any


class ChatMethods:
    _model: Any  # The C++ model.
