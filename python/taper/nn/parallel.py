"""Data-parallel training: one model on several ranks, each of which has a part of the batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _C, _optional, _support
from .._join import Join, Joinable, JoinHook
from ._data_parallel import DataParallel, data_parallel, gather, parallel_apply, replicate, scatter
from ._module import Module

__all__ = [
    "DataParallel",
    "DistributedDataParallel",
    "data_parallel",
    "gather",
    "parallel_apply",
    "replicate",
    "scatter",
]


def _device_of(module: Module, named: Sequence[Any]) -> Any:
    """Returns the one GPU that holds the module, and checks that each of `named` is that GPU or its index."""
    devices = {parameter.device for parameter in module.parameters()}
    device = devices.pop() if len(devices) == 1 else None
    if device is None or device.type == "cpu":
        raise ValueError("the model is not on one GPU, so device_ids and output_device must be None")
    for name in named:
        if _support.device(f"{device.type}:{name}" if isinstance(name, int) else str(name)) != device:
            raise ValueError(f"the model is on {device}, but device_ids or output_device names {name}")
    return device


def _to_device(item: Any, device: Any) -> Any:
    """Moves the tensors in nested dicts, lists and tuples."""
    if isinstance(item, _C.Tensor):
        return item.to(device)
    if type(item) is dict:
        return {key: _to_device(value, device) for key, value in item.items()}
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return type(item)(*(_to_device(value, device) for value in item))
    if type(item) in (list, tuple):
        return type(item)(_to_device(value, device) for value in item)
    return item


class _ReplicaHook(JoinHook):
    def __init__(self, model: DistributedDataParallel, divide_by_initial_world_size: bool) -> None:
        self._model = model
        self._divide_by_initial_world_size = divide_by_initial_world_size

    def _enter(self) -> None:
        self._model._replica.begin_join(self._divide_by_initial_world_size)

    def main_hook(self) -> None:
        self._ends_step = self._model._replica.shadow_call()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._model._replica.end_join(list(self._model.module.buffers()))

    def _leave(self) -> None:
        self._model._replica.cancel_join()


class DistributedDataParallel(Module, Joinable):
    """Wraps a module or a program, so that each backward pass averages the gradients over the group.

    With `device_ids`, a call's tensors are first moved to the model's GPU. A parameter that some ranks did
    not use counts as zero on those ranks, and a parameter that no rank used keeps no gradient. So
    `find_unused_parameters`, `gradient_as_bucket_view` and `static_graph` are accepted and ignored.
    """

    def __init__(
        self,
        module: Module | _C.Program,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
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
        from ..distributed._groups import require_group

        super().__init__()
        self.add_module("module", module)
        named = list(device_ids or ())
        if output_device is not None:
            named.append(output_device)
        self._device = _device_of(self.module, named) if named else None
        self.training = self.module.training
        self.process_group = require_group(process_group)
        self._replica = _optional.distributed.Replica(
            dict(self.module.named_parameters()),
            dict(self.module.named_buffers()),
            self.process_group,
            25 if bucket_cap_mb is None else bucket_cap_mb,
            bool(broadcast_buffers),
            bool(init_sync),
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._device is not None:
            args, kwargs = _to_device((args, kwargs), self._device)
        Join.notify_join_context(self)
        self._replica.before_forward(list(self.module.buffers()))
        result = self.module(*args, **kwargs)
        self._replica.after_forward(_support.tensors_in(result))
        return result

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Join:
        """Returns a block in which the ranks may call the model unequally often.

        A rank that has finished contributes zeros to the others' gradients. In the end, all ranks have the
        model of a rank that finished last.
        """
        return Join(
            [self],
            enable,
            throw_on_early_termination,
            divide_by_initial_world_size=divide_by_initial_world_size,
        )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return _ReplicaHook(self, bool(kwargs.get("divide_by_initial_world_size", True)))

    @property
    def join_device(self) -> Any:
        return "cpu"

    @property
    def join_process_group(self) -> Any:
        return self.process_group

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Puts off the averaging: gradients of calls in the block add up locally, until a later call's
        backward.
        """
        before = self._replica.set_syncs(False)
        try:
            yield
        finally:
            self._replica.set_syncs(before)
