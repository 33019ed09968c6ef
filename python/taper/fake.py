"""Fake tensors, with a shape and a device but no values, for planning a job's memory without its GPU."""

from __future__ import annotations

from typing import Any

from . import _C, _support
from ._C import Tensor

__all__ = ["FakeTensor", "FakeTensorMode", "is_fake"]


class FakeTensorMode:
    """Inside a `with` block, every device that this thread names is fake, and so is the default CPU.

    A fake GPU needs no hardware and no driver. Modules, programs, backward passes and optimizers check and
    allocate as they do on the real device, but compute nothing. The mode counts the memory, over all its
    blocks. Real tensors on the CPU may take part, so `allow_non_fake_inputs` cannot be False.
    """

    def __init__(self, *, allow_non_fake_inputs: bool = True) -> None:
        if not allow_non_fake_inputs:
            raise ValueError("real tensors are always allowed, because `tensor()` makes real ones on the CPU")
        self._native = _C._FakeTensorMode()

    def __enter__(self) -> FakeTensorMode:
        self._native.enter()
        _support.thread_state.fake_modes.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._native.exit()
        _support.thread_state.fake_modes.pop()

    def from_tensor(self, tensor: Tensor) -> Tensor:
        """Returns a fake leaf with the shape, strides, dtype, device and `requires_grad` of a tensor."""
        with self:
            fake = tensor.new_empty_strided(tensor.shape, tensor.stride(), device=tensor.device)
        fake._is_parameter = tensor._is_parameter
        return fake.requires_grad_(tensor.requires_grad)

    def peak_memory(self) -> dict[str, int]:
        """Returns the most bytes that each device has held at one time, by a name such as "cuda:0"."""
        return {device: usage.peak for device, usage in self._native.memory_usage().items()}

    def current_memory(self) -> dict[str, int]:
        """Returns the bytes that each device holds now."""
        return {device: usage.allocated for device, usage in self._native.memory_usage().items()}

    def reset_peak_memory(self) -> None:
        """Lowers each device's peak to what the device holds now."""
        for device in self._native.memory_usage():
            self._native.reset_peak_memory(device)


def is_fake(x: object) -> bool:
    """Returns whether an object is a fake tensor."""
    return isinstance(x, Tensor) and _C._is_fake(x if x.layout is _C.layout.strided else x._values())


class _FakeTensorType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return is_fake(instance)


class FakeTensor(metaclass=_FakeTensorType):
    """For `isinstance`. A fake tensor's own class is `Tensor`."""
