"""The methods of a model that transcribe."""

from __future__ import annotations

from typing import Any


class SpeechMethods:
    _model: Any  # The C++ model.
