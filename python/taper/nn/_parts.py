"""The modules that show a loaded program as a tree.

A part is an ordinary module, whose `forward` runs its share of the exported graph. It derives from the layer
that it was, so `isinstance(part, nn.BatchNorm2d)` holds. Nothing here records a change to the tree: the
runtime reads the tree before each use, as src/runtime/modules/front.h describes.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import _C, nn
from .._C import Tensor
from .._creation import as_tensor
from ..ops import aten
from . import _hooks
from ._conversion import convert_in_place
from ._module import Module

if TYPE_CHECKING:
    from typing_extensions import Self

_FLOATS = (_C.dtype.float32, _C.dtype.float64)


@dataclasses.dataclass
class _Record:
    """What the export tells about one module. src/runtime/modules/module_tree.h explains most fields."""

    path: str
    type_name: str
    layer: str
    canonical: int
    training: bool
    has_no_place: bool  # Whether nothing tells when the module ran, if it ran at all.
    children: dict[str, int]
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]
    transient_buffers: dict[str, Tensor]
    options: dict[str, Any] | None
    is_plain: bool  # Whether the layer's own `forward` does all that the graph does.


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in(vars(value))


class Source:
    """The program that some parts belong to. They keep it alive, and it does not keep them alive."""

    global_hooks = _hooks.global_hooks

    def __init__(self, program: _C.Program) -> None:
        self.program = program
        self.parts: weakref.WeakValueDictionary[str, Part] = weakref.WeakValueDictionary()
        # The latest result of a live module that held several tensors, which may be the program's result.
        self.nested_result: Any = None

    def root(self) -> Part | None:
        return self.parts.get("")

    def _keep_parts_in_place(self) -> None:
        """Forgets each part that is altered or has left its place. The model then fills the others anew."""
        places = dict(self.parts[""].named_modules(remove_duplicate=False))
        kept = [
            part
            for path, part in self.parts.items()
            if places.get(path) is part and not part._runs_as_layer()
        ]
        self.parts = weakref.WeakValueDictionary({part._path: part for part in kept})
        for part in kept:
            contents = part._parameters | part._buffers | part._modules
            vars(part)["_exported"] = {name: item for name, item in contents.items() if item is not None}

    def refresh(self, absorbs_changes: bool = False) -> Part:
        """Makes a part for each of the model's modules that has none, and brings the others up to date."""
        records = [_Record(**fields) for fields in _C._records_of(self.program)]
        for part in self.parts.values():
            vars(part)["_index"] = None
        if absorbs_changes:
            self._keep_parts_in_place()
        parts = {
            index: self.parts[record.path] if record.path in self.parts else _new_part(self, record)
            for index, record in enumerate(records)
            if record.canonical == index
        }
        for index, part in parts.items():
            record = records[index]
            part._follow(index, record, {name: parts[child] for name, child in record.children.items()})
        return parts[0]

    def call(self, module: Module, arguments: list[Any]) -> list[Tensor]:
        """Calls a module of the tree on the tensors that the graph has for it."""
        if type(module) is nn.Identity:
            arguments = arguments[:1]
        elif isinstance(module, nn.LSTM) and len(arguments) == 3:
            arguments = [arguments[0], tuple(arguments[1:])]
        result = module(*arguments)
        if isinstance(result, Tensor):
            return [result]
        self.nested_result = result
        return list(_tensors_in(result))

    def __reduce__(self) -> tuple[Any, ...]:
        records = (_Record(**fields) for fields in _C._records_of(self.program))
        handles = {
            f"{record.path}.{name}".removeprefix("."): tensor
            for record in records
            for name, tensor in (record.parameters | record.buffers | record.transient_buffers).items()
        }
        return rebuild_source, (_C._parts_of_program(self.program), handles)


def rebuild_source(parts: dict[str, Any], handles: dict[str, Tensor]) -> Source:
    """`handles` are the copies of the weights that the parts hold, which become the new program's own."""
    source = Source(_C._program_from(**parts))
    _C._adopt_handles(source.program, handles)
    _C._set_front(source.program, source)
    return source


class Part(Module):
    """A module of a loaded program."""

    _source: Source
    _path: str
    _index: int | None  # In the runtime's tree. It is None once the program no longer has the module.
    _exported: dict[str, Any]  # The weights and children that the model gives it, by name.
    _options: dict[str, Any] | None  # The layer's attributes as they were exported, if they are known.
    _is_plain: bool
    _is_altered: bool  # Whether one of those attributes has been changed.
    _has_no_place: bool
    _type_name = ""
    _layer = ""

    def _follow(self, index: int, record: _Record, children: dict[str, Part]) -> None:
        """Takes the model's present weights and children, except where the user has put others."""
        old = self._exported
        groups: tuple[tuple[Any, Any], ...] = (
            (self._parameters, record.parameters),
            (self._buffers, record.buffers | record.transient_buffers),
            (self._modules, children),
        )
        changed = {name for name, item in old.items() if (self._group_of(name) or {}).get(name) is not item}
        for group, exported in groups:
            for name in (old.keys() & group.keys()) - exported.keys() - changed:
                del group[name]
            group.update({name: item for name, item in exported.items() if name not in changed})
        self._non_persistent_buffers_set.update(record.transient_buffers)
        vars(self).update(
            _index=index,
            _exported={name: item for _, exported in groups for name, item in exported.items()},
            _is_plain=record.is_plain and self._options is not None,
            _has_no_place=record.has_no_place,
            _optional_state=("num_batches_tracked",),
        )

    def _runs_as_layer(self) -> bool:
        """Returns whether it is a plain layer whose options or set of weights are no longer the graph's."""
        if not self._is_plain:
            return False
        weights = self._parameters | self._buffers
        return (
            self._is_altered
            or {name for name in weights if weights[name] is not None} != self._exported.keys()
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._runs_as_layer():
            return super().forward(*args, **kwargs)
        if self._is_altered:
            raise _C.Error(f"{self._path!r} has changed options, and can no longer run as a plain layer")
        tensors: list[Tensor] = []
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, (bool, int, float, str)):
                raise TypeError(f"{self._path!r} takes only tensors, as the export fixed its other arguments")
            is_array = not isinstance(argument, Tensor) and hasattr(argument, "__dlpack__")
            tensors += [as_tensor(argument)] if is_array else _tensors_in(argument)
        result = _C._call_part(self._source.program, self, tensors)
        if self._layer == "LSTM" and isinstance(result, tuple):
            return result[0], result[1:]
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        options = self._options or {}
        is_option = name in (options or _parameters_of(self._layer)) and self._group_of(name) is None
        is_new_value = name not in options or value != options[name]
        if is_option and is_new_value and not self._is_plain and not isinstance(value, (Module, Tensor)):
            raise _C.Error(
                f"{self._path!r} runs as it was exported, so its {name!r} cannot be set. Replace it by a new "
                "layer"
            )
        super().__setattr__(name, value)
        if name in options:
            vars(self)["_is_altered"] = any(vars(self).get(key) != old for key, old in options.items())

    def _warn_if_never_called(self) -> None:
        if self._has_no_place:
            warnings.warn(
                f"{self._path!r} left no trace in the exported graph, so its hook will not be called. It "
                "returned its argument, or was never called",
                stacklevel=3,
            )

    def register_forward_hook(self, hook: Callable[..., Any], **options: Any) -> _hooks.Hook:
        self._warn_if_never_called()
        return super().register_forward_hook(hook, **options)

    def register_forward_pre_hook(self, hook: Callable[..., Any], **options: Any) -> _hooks.Hook:
        self._warn_if_never_called()
        return super().register_forward_pre_hook(hook, **options)

    def _convert_program(self, fn: Callable[[Tensor], Tensor]) -> None:
        """The graph has one device and its own dtypes, so a part cannot change either alone."""
        program = self._source.program
        for name, tensor in self._exported.items():
            if isinstance(tensor, Tensor):
                converted = fn(aten.empty(0, dtype=tensor.dtype, device=program.device))
                if converted.dtype != tensor.dtype:
                    raise _C.Error(
                        f"'{self._path}.{name}' cannot be converted to {converted.dtype} alone. Convert the "
                        "whole program first"
                    )
                program._to_device(converted.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert_program(fn)
        for child in self.children() if recurse else ():
            child._apply(fn)
        for name, tensor in (self._parameters | self._buffers).items():
            if tensor is not None and tensor is not self._exported.get(name):
                convert_in_place(tensor, fn)
        return self

    def extra_repr(self) -> str:
        return "" if self._options is None else super().extra_repr()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return rebuild_part, (self._type_name, self._layer, isinstance(self, Root)), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._source.parts.setdefault(self._path, self)


class Root(Part):
    """The whole program as a module. It is what a program becomes when it is made the child of a module."""

    @property
    def _program(self) -> _C.Program:
        return self._source.program

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        source = self._source
        result = _C._call_root(source.program, self, args, kwargs)
        nested, source.nested_result = source.nested_result, None
        if (
            nested is not None
            and type(result) is list
            and [*map(id, _tensors_in(nested))] == [*map(id, result)]
        ):
            return nested
        return result

    def __getattr__(self, name: str) -> Any:
        if self._group_of(name) is None and name in vars(_C.Program) and not name.startswith("__"):
            return getattr(self._program, name)
        return super().__getattr__(name)

    def _users_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name[0] != "_" and name != "training"}

    def train(self, mode: bool = True) -> Self:
        if mode in (False, True):
            _C._set_own_mode(self._program, bool(mode))
        return super().train(mode)

    def _convert_program(self, fn: Callable[[Tensor], Tensor]) -> None:
        device = self._program.device
        single, double = (fn(aten.empty(0, dtype=dtype, device=device)) for dtype in _FLOATS)
        self._program._to_device(single.device)
        if single.dtype == double.dtype:
            self._program._to_dtype(single.dtype)


class _EqualsLayer(type):
    """Makes `type(part) == nn.Linear` hold for a part that was exactly that layer."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[-1]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[-1])


def _layer_class(layer: str) -> type[Module] | None:
    found = getattr(nn, layer, None)
    return found if isinstance(found, type) and issubclass(found, Module) else None


@functools.cache
def _parameters_of(layer: str) -> Mapping[str, inspect.Parameter]:
    """Returns the named parameters of a layer's constructor."""
    base = _layer_class(layer)
    parameters = inspect.signature(base).parameters.values() if base else ()
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _item_or_slice(self: Any, index: Any) -> Any:
    """A slice is a plain container of the same parts."""
    base: Any = _layer_class(self._layer)
    if not isinstance(index, slice):
        return base.__getitem__(self, index)
    if base is nn.Sequential:
        return base(collections.OrderedDict(list(self._items.items())[index]))
    return base(list(self)[index])


@functools.cache
def _part_class(type_name: str, layer: str, is_root: bool) -> type[Part]:
    base = _layer_class(layer)
    name = type_name.rpartition(".")[2] or layer or "Module"
    members: dict[str, Any] = {"_type_name": type_name, "_layer": layer, "__module__": __name__}
    if layer in ("Sequential", "ModuleList", "ParameterList"):
        members["__getitem__"] = _item_or_slice
    bases: tuple[Any, ...] = (Root if is_root else Part, *([base] if base and base is not Module else []))
    is_exact_layer = type(base) is type and name == layer
    return (_EqualsLayer if is_exact_layer else type)(name, bases, members)


def rebuild_part(type_name: str, layer: str, is_root: bool) -> Part:
    return object.__new__(_part_class(type_name, layer, is_root))


def _layer_with(record: _Record) -> Module | None:
    """Returns a layer without data that has the module's options, if all of those that it needs are known."""
    base, parameters = _layer_class(record.layer), _parameters_of(record.layer)
    if base is None or record.options is None:
        return None
    options = {name: value for name, value in record.options.items() if name in parameters}
    if any(p.default is p.empty and name not in options for name, p in parameters.items()):
        return None
    return base(**options | ({"device": "meta"} if "device" in parameters else {}))


def _new_part(source: Source, record: _Record) -> Part:
    part = rebuild_part(record.type_name, record.layer, not record.path)
    Module.__init__(part)
    layer = _layer_with(record)
    options = None
    if layer is not None:
        attributes = {name: value for name, value in vars(layer).items() if name not in vars(part)}
        options = {name: value for name, value in attributes.items() if name[0] != "_"}
        vars(part).update(attributes)
        # A layer has None for a weight that it lacks.
        part._parameters.update({name: None for name, t in layer._parameters.items() if t is None})
        part._buffers.update({name: None for name, t in layer._buffers.items() if t is None})
    vars(part).update(
        _source=source,
        _path=record.path,
        _exported={},
        _options=options,
        _is_altered=False,
        training=record.training,
    )
    source.parts[record.path] = part
    return part


def make_root(program: _C.Program) -> Part:
    source = Source(program)
    root = source.refresh()
    _C._set_front(program, source)
    return root


def type_name(module: Module) -> str:
    """Returns the name that an export would record for the module's class."""
    if isinstance(module, Part):
        return module._type_name
    kind = type(module)
    if kind is _layer_class(kind.__name__):
        file = kind.__module__.rpartition(".")[2].lstrip("_")
        return f"torch.nn.modules.{file.replace('containers', 'container')}.{kind.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def watch(module: Module, listener: Callable[[bool], None]) -> list[_hooks.Hook]:
    """Calls `listener` with True before each call of the module, and with False after it."""
    return [
        Module.register_forward_pre_hook(module, lambda *_: listener(True), prepend=True),
        Module.register_forward_hook(module, lambda *_: listener(False)),
    ]
