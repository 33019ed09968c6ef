"""Patches that let torchvision's detection models be exported."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


def is_detector(module: Any) -> bool:
    """Returns whether the module contains the transform that all of torchvision's detectors use."""
    kinds = (kind for part in module.modules() for kind in type(part).__mro__)
    return any(kind.__name__ == "GeneralizedRCNNTransform" for kind in kinds)


@contextlib.contextmanager
def without_branches_on_counts() -> Iterator[None]:
    """Replaces the two calls in torchvision that would fix a count in the graph.

    `batched_nms` branches on the number of boxes, and the poolers call `len()` on the proposals.
    """
    torch = importlib.import_module("torch")
    boxes = importlib.import_module("torchvision.ops.boxes")
    poolers = importlib.import_module("torchvision.ops.poolers")

    def batched_nms(corners: Any, scores: Any, labels: Any, threshold: float) -> Any:
        # The boxes of each class are shifted to a region of their own, so that one NMS handles all classes.
        # Padding with a zero keeps max() defined when there are no boxes.
        width = torch.nn.functional.pad(corners.flatten(), (0, 1)).max() + 1
        return boxes.nms(corners + labels.to(corners)[:, None] * width, scores, threshold)

    def length(items: Any) -> Any:
        return items.shape[0] if isinstance(items, torch.Tensor) else len(items)

    with (
        mock.patch.object(boxes, "batched_nms", batched_nms),
        mock.patch.object(poolers, "len", length, create=True),
    ):
        yield
