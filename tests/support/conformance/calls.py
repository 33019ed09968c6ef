"""Recording the ATen calls that PyTorch makes, and making each again in either library."""

import contextlib
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import taper
from oracle import ENUMS
from taper import _C
from trees import tree_leaves, tree_map


class Mismatch(AssertionError):
    pass


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, (torch.Tensor, taper.Tensor))]


def in_taper(constant):
    name = str(constant).removeprefix("torch.")
    if not hasattr(taper, name):
        raise Mismatch(f"Taper has no {name}")
    return getattr(taper, name)


def copied(tree, device=None):
    """A deep copy that keeps strides, offsets and shared storage. With a device, in Taper's types."""
    storages, tensors = {}, {}

    def copy(tensor):
        if tensor.layout != torch.strided:
            raise Mismatch("Taper has no sparse tensors")
        if tensor.is_meta:
            return (
                taper.empty(tensor.shape, dtype=in_taper(tensor.dtype), device="meta") if device else tensor
            )
        t = tensor.detach().resolve_conj().resolve_neg()
        storage = t.untyped_storage()
        if storage._cdata not in storages:
            raw = torch.empty(0, dtype=torch.uint8).set_(storage.clone())
            storages[storage._cdata] = (
                storage,
                taper.from_dlpack(raw).to(device, copy=True) if device else raw,
            )
        raw = storages[storage._cdata][1]
        if device is None:
            return t.new_empty(0).set_(raw.untyped_storage(), t.storage_offset(), t.shape, t.stride())
        whole = raw[: len(raw) - len(raw) % t.itemsize].view(in_taper(t.dtype))
        return whole.as_strided(list(t.shape), t.stride(), t.storage_offset())

    def convert(leaf):
        if isinstance(leaf, torch.Tensor):
            return tensors[id(leaf)] if id(leaf) in tensors else tensors.setdefault(id(leaf), copy(leaf))
        if device and isinstance(leaf, torch.device):
            return "meta" if leaf.type == "meta" else device
        return in_taper(leaf) if device and isinstance(leaf, ENUMS) else leaf

    return tree_map(convert, tree)


@dataclass
class Call:
    operator: torch._ops.OpOverload
    arguments: tuple  # Those by place, and those by name.
    raises: bool = False
    is_whole: bool = False  # The entry made no other call.

    @property
    def name(self):
        return self.operator.name()

    @property
    def writes(self):
        return self.operator._schema.is_mutable

    def theirs(self, arguments):
        return self.operator(*arguments[0], **arguments[1])

    def ours(self, arguments):
        function, _, overload = self.name.partition(".")
        operator = getattr(_C.functions.get(function), overload or "default", None)
        if operator is None:
            raise Mismatch("Taper lacks the operator")
        return operator(*arguments[0], **arguments[1])


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        call = Call(operator, copied((args, kwargs or {})), raises=True)
        self.calls.append(call)
        result = operator(*args, **(kwargs or {}))
        call.raises = False
        return result


def record(function, arguments, levels=(True, False)):
    """The calls as default exports see them, and then, if they differ, what PyTorch decomposes them to."""
    calls = []
    for is_above in levels:
        args, kwargs = copied(arguments)
        recorder = _Recorder()
        try:
            with torch.inference_mode() if is_above else contextlib.nullcontext(), recorder:
                function(*args, **kwargs)
        except Mismatch:
            raise
        except Exception:  # The call that raised it is marked.
            pass
        if len(recorder.calls) == 1:
            recorder.calls[0].is_whole = is_above
        if [call.name for call in recorder.calls] != [call.name for call in calls]:
            calls += recorder.calls
    return calls
