"""Data parallelism in one process: each call copies the model to several devices, and splits the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import _C
from .._C import Tensor
from .._support import tensors_in
from .._tensor import cuda_device
from ..ops import aten
from ._module import Module

_Device = int | str


def _zipped(function: Callable[[Sequence[Any]], Any], trees: Sequence[Any]) -> Any:
    """Calls `function` with the matching leaves of several nests of dicts, lists and tuples."""
    first = trees[0]
    if isinstance(first, dict):
        return type(first)((key, _zipped(function, [tree[key] for tree in trees])) for key in first)
    if not isinstance(first, (list, tuple)):
        return function(trees)
    items = [_zipped(function, column) for column in zip(*trees, strict=True)]
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)


def scatter(inputs: Any, target_gpus: Sequence[_Device], dim: int = 0) -> list[Any]:
    """Splits the tensors in `inputs` along `dim`, and returns each device's share. A small batch
    fills fewer.
    """
    chunks = {t: t.chunk(len(target_gpus), dim) for t in tensors_in(inputs)}

    def share(index: int) -> Any:
        def pick(leaves: Sequence[Any]) -> Any:
            (leaf,) = leaves
            return (
                chunks[leaf][index].to(cuda_device(target_gpus[index])) if isinstance(leaf, Tensor) else leaf
            )

        return _zipped(pick, [inputs])

    return [share(index) for index in range(min(map(len, chunks.values()), default=len(target_gpus)))]


def gather(outputs: Sequence[Any], target_device: _Device, dim: int = 0) -> Any:
    """Joins the devices' outputs along `dim`. Tensors without dimensions become a vector."""
    device = "cpu" if target_device == -1 else cuda_device(target_device)

    def join(leaves: Sequence[Any]) -> Any:
        if all(leaf is None for leaf in leaves):
            return None
        if not isinstance(leaves[0], Tensor):
            raise TypeError(f"only tensors can be gathered, not a {type(leaves[0]).__name__}")
        moved = [t.to(device) for t in leaves]
        return aten.stack(moved) if moved[0].ndim == 0 else aten.cat(moved, dim)

    return _zipped(join, outputs)


def replicate(network: Module, devices: Sequence[_Device], detach: bool = False) -> list[Module]:
    """Returns a copy of the module for each device. Their gradients reach the module's own parameters.

    Only the first copy shares the module's buffers, and so only its running statistics are kept.
    """

    def replica_on(device: str, is_first: bool) -> Module:
        copies: dict[Any, Any] = {None: None}
        for parameter in network.parameters():
            copies[parameter] = (parameter.detach() if detach else parameter).to(device)
        for buffer in network.buffers():
            copies[buffer] = buffer.to(device, copy=not is_first)
        for module in network.modules():
            copies[module] = object.__new__(type(module))
        for module in network.modules():
            groups = ("_parameters", "_buffers", "_modules")
            parts = {group: {k: copies[v] for k, v in vars(module)[group].items()} for group in groups}
            vars(copies[module]).update(vars(module), **parts)
        return copies[network]

    return [replica_on(cuda_device(device), index == 0) for index, device in enumerate(devices)]


def parallel_apply(
    modules: Sequence[Module],
    inputs: Sequence[Any],
    kwargs_tup: Sequence[dict[str, Any]] | None = None,
    devices: Sequence[_Device | None] | None = None,
) -> list[Any]:
    """Calls each module on its inputs. One thread starts them in turn, and their GPUs then work side by side.

    The work goes where the tensors are, so `devices` is not needed.
    """
    calls = zip(modules, inputs, kwargs_tup or [{}] * len(modules), strict=True)
    return [
        module(*(args if isinstance(args, (list, tuple)) else (args,)), **kwargs)
        for module, args, kwargs in calls
    ]


def _devices_of(device_ids: Sequence[_Device] | None) -> list[_Device]:
    """Returns the devices to use, which by default are all CUDA devices. Without any, indices name
    nothing.
    """
    from .. import cuda

    if not cuda.is_available():
        return [device for device in device_ids or () if isinstance(device, str)]
    return list(range(cuda.device_count()) if device_ids is None else device_ids)


class DataParallel(Module):
    """Runs `module` on a share of each batch on each device. Without a GPU, it simply calls `module`."""

    def __init__(
        self,
        module: Module | _C.Program,
        device_ids: Sequence[_Device] | None = None,
        output_device: _Device | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.add_module("module", module)
        self.device_ids = _devices_of(device_ids)
        self.output_device = next(iter(self.device_ids), None) if output_device is None else output_device
        self.dim = dim
        if len(self.device_ids) == 1:
            self.module.to(self.device_ids[0])

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self.device_ids or self.output_device is None:
            return self.module(*inputs, **kwargs)
        shares = scatter((inputs, kwargs), self.device_ids, self.dim)
        if len(self.device_ids) == 1:
            return self.module(*shares[0][0], **shares[0][1])
        replicas = replicate(self.module, self.device_ids[: len(shares)])
        return gather(parallel_apply(replicas, *zip(*shares)), self.output_device, self.dim)


def data_parallel(
    module: Module,
    inputs: Any,
    device_ids: Sequence[_Device] | None = None,
    output_device: _Device | None = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Makes one call through `DataParallel`."""
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return DataParallel(module, device_ids, output_device, dim)(*inputs, **(module_kwargs or {}))
