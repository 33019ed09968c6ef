"""Training one model on several ranks, each with a part of the batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .. import _C, _support
from ._module import Module

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(Module):
    """The backward pass of a call averages the gradients over the group, while it runs. `module` may be a
    program.

    A parameter that some ranks did not use counts as zero there, and one that none used keeps no gradient. So
    `find_unused_parameters`, `gradient_as_bucket_view` and `static_graph` are taken for PyTorch's sake alone.
    """

    def __init__(
        self,
        module: Module | _C.Program,
        device_ids: None = None,
        output_device: None = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        *,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        from ..distributed._groups import own

        super().__init__()
        if device_ids or output_device is not None:
            raise ValueError("the model is on the CPU, so device_ids and output_device must be None")
        self.add_module("module", module)
        self.training, self.process_group = self.module.training, own(process_group)
        self._replica = _C._distributed.Replica(
            dict(self.module.named_parameters()),
            dict(self.module.named_buffers()),
            self.process_group,
            25 if bucket_cap_mb is None else bucket_cap_mb,
            bool(broadcast_buffers),
            bool(init_sync),
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._replica.before_forward(list(self.module.buffers()))
        result = self.module(*args, **kwargs)
        self._replica.after_forward(_support.tensors_in(result))
        return result

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of calls in the block are only added up locally, until a later call's backward
        pass."""
        before = self._replica.set_syncs(False)
        try:
            yield
        finally:
            self._replica.set_syncs(before)
