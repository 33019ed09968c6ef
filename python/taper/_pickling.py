"""Lets Python's pickle carry tensors, programs and their kin to another process.

Pickles refer to the `rebuild_` functions by name, so those names and their parameters must stay. taper.load
may call them for a file that it does not trust, so they must only make data.
"""

from __future__ import annotations

import copyreg
from typing import Any

from . import _C, _program, _subclasses, ops

_Reduced = tuple[Any, ...]


def rebuild_storage(contents: Any, device: str) -> Any:
    return _C._storage_from(contents, device)


def rebuild_tensor(
    storage: Any,
    dtype: _C.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    requires_grad: bool,
    is_parameter: bool,
) -> _C.Tensor:
    tensor = _C._tensor_over(storage, dtype, shape, strides, offset)
    if is_parameter:
        return _subclasses.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def rebuild_tensor_of_class(cls: type[_C.Tensor], *arguments: Any) -> _C.Tensor:
    """`arguments` are those of `rebuild_tensor`. As in PyTorch, the subclass's constructor is not called."""
    tensor = rebuild_tensor(*arguments)
    return _subclasses.make_subclass(cls, tensor, tensor.requires_grad)


def _reduce_tensor(self: _C.Tensor) -> _Reduced:
    """As in PyTorch, the copy is a leaf with no gradient and no hooks, and `copy.copy` shares the storage."""
    view = self.dtype, tuple(self.shape), self.stride(), self.storage_offset()
    arguments = _C._storage_of(self), *view, self.requires_grad, type(self) is _subclasses.Parameter
    if type(self) in (_C.Tensor, _subclasses.Parameter):
        return rebuild_tensor, arguments, vars(self) or None
    return rebuild_tensor_of_class, (type(self), *arguments), vars(self) or None


def rebuild_sparse(
    layout: _C.layout,
    indices: tuple[_C.Tensor, ...],
    values: _C.Tensor,
    shape: tuple[int, ...],
    is_coalesced: bool,
) -> _C.Tensor:
    """The constructors check the indices, which a damaged file may have changed."""
    from .sparse import _creation

    parts = [ops.aten.detach(part) for part in (*indices, values)]
    options: dict[str, Any] = {"size": shape, "requires_grad": values.requires_grad is True}
    if layout is _C.layout.sparse_coo:
        return _creation.sparse_coo_tensor(*parts, **options, is_coalesced=is_coalesced)
    return _creation.sparse_compressed_tensor(*parts, **options, layout=layout)


def rebuild_program(parts: dict[str, Any]) -> _C.Program:
    return _C._program_from(**parts)


def _reduce_program(self: _C.Program) -> _Reduced:
    """A program whose tree is unchanged needs no Python class to be restored, so taper.load opens it."""
    if _C._root_module_of(self) is not None and _C._is_changed(self):
        return _program.program_of, (_program.root_of(self),)
    return rebuild_program, (_C._parts_of_program(self),), _program.users_attributes(self) or None


def _deep_copy_program(self: _C.Program, memo: dict[int, Any]) -> _C.Program:
    import copy

    root = _C._root_module_of(self)
    if root is not None:
        return _program.program_of(copy.deepcopy(root, memo))
    duplicate = memo[id(self)] = rebuild_program(copy.deepcopy(_C._parts_of_program(self), memo))
    vars(duplicate).update(copy.deepcopy(_program.users_attributes(self), memo))
    return duplicate


def _copy_program(self: _C.Program) -> _C.Program:
    """A shallow copy shares the weights."""
    copy = self.clone()
    vars(copy).update(_program.users_attributes(self))
    return copy


def rebuild_generator(state: _C.Tensor) -> _C.Generator:
    return _C.Generator().set_state(state)


def _reduce_generator(self: _C.Generator) -> _Reduced:
    return rebuild_generator, (self.get_state(),)


def rebuild_operator(namespace: str, name: str, overload: str | None) -> _C.Operator:
    function = getattr(getattr(ops, namespace), name)
    operator = function if overload is None else getattr(function, overload)
    if not isinstance(operator, _C.Operator):
        raise _C.Error(f"{namespace}::{name} is not an operator")
    return operator


def _reduce_operator(self: _C.Operator) -> _Reduced:
    """An operator goes by its name, which starts its schema. A layer may hold one, as its activation."""
    namespace, _, name = repr(self).partition("(")[0].rpartition("::")
    name, _, overload = name.partition(".")
    has_overloads = any(isinstance(member, _C.Operator) for member in vars(self).values())
    return rebuild_operator, (namespace or "aten", name, None if has_overloads else overload or "default")


def add_methods() -> None:
    for owner, name, method in (
        (_C.Tensor, "__reduce__", _reduce_tensor),
        (_C.Program, "__reduce__", _reduce_program),
        (_C.Program, "__deepcopy__", _deep_copy_program),
        (_C.Program, "__copy__", _copy_program),
        (_C.Generator, "__reduce__", _reduce_generator),
    ):
        setattr(owner, name, method)
    copyreg.pickle(_C.Operator, _reduce_operator)  # This class takes no new attributes.
