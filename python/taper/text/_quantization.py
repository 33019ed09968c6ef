"""Measuring what quantizing has cost a text model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ._model import Model


class Comparison(NamedTuple):
    """How well two models do on the same text, of which each read `tokens`.

    `measure` is "perplexity" for a model that generates, and "cosine" for the mean cosine of an embedding
    with the original's. For any other model it is "error": the norm of the logits' change over their norm.
    """

    measure: str
    original: float
    quantized: float
    tokens: int


def compare(original: Model, quantized: Model, texts: str | Iterable[str] = ()) -> Comparison:
    """Compares a model with its quantized copy on the texts, or else on a passage that Taper holds."""
    listed = [texts] if isinstance(texts, str) else list(texts)
    return Comparison(*original._model.compare(quantized._model, listed))
