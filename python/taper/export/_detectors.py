"""What torchvision's detectors need in order to export."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


def is_detector(module: Any) -> bool:
    kinds = (kind for part in module.modules() for kind in type(part).__mro__)
    return any(kind.__name__ == "GeneralizedRCNNTransform" for kind in kinds)


@contextlib.contextmanager
def without_branches_on_counts() -> Iterator[None]:
    """`batched_nms` branches on the number of boxes, and `len()` would fix the number of proposals."""
    torch, boxes, poolers = map(
        importlib.import_module, ("torch", "torchvision.ops.boxes", "torchvision.ops.poolers")
    )

    def batched_nms(corners: Any, scores: Any, labels: Any, threshold: float) -> Any:
        # Each class moves to a region of its own. The zero gives a maximum where there are no boxes.
        width = torch.nn.functional.pad(corners.flatten(), (0, 1)).max() + 1
        return boxes.nms(corners + labels.to(corners)[:, None] * width, scores, threshold)

    def length(items: Any) -> Any:
        return items.shape[0] if isinstance(items, torch.Tensor) else len(items)

    with (
        mock.patch.object(boxes, "batched_nms", batched_nms),
        mock.patch.object(poolers, "len", length, create=True),
    ):
        yield
