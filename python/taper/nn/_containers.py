"""Lists and dicts of modules and of parameters."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import TYPE_CHECKING, Any

from .._C import Tensor
from ._module import Module
from .parameter import Parameter

if TYPE_CHECKING:
    from typing_extensions import Self


class _OfModules(Module):
    """The base of the containers. `_items` and `_put` store the items as child modules."""

    @property
    def _items(self) -> dict[str, Any]:
        return self._modules

    def _put(self, name: str, item: Any) -> None:
        self.add_module(name, item)

    def __len__(self) -> int:
        return len(self._items)


class _OfParameters(_OfModules):
    """Makes a container store its items as parameters."""

    @property
    def _items(self) -> dict[str, Any]:
        return self._parameters

    def _put(self, name: str, item: Any) -> None:
        if isinstance(item, Tensor) and not isinstance(item, Parameter):
            item = Parameter(item)
        self.register_parameter(name, item)


class _List(_OfModules, MutableSequence[Any]):
    def _refill(self, items: Iterable[tuple[Any, Any]]) -> Self:
        """Replaces the contents with the given pairs of a name and an item."""
        items = list(items)
        self._items.clear()
        for name, item in items:
            self._put(str(name), item)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    def __getitem__(self, index: Any) -> Any:
        found = list(self._items.values())[index]
        return type(self)(found) if isinstance(index, slice) else found  # type: ignore[call-arg]

    def __setitem__(self, index: Any, item: Any) -> None:
        self._put(list(self._items)[index], item)

    def __delitem__(self, index: Any) -> None:
        items = list(self)
        del items[index]
        self._refill(enumerate(items))

    def insert(self, index: int, item: Any) -> Self:  # type: ignore[override]
        items = list(self)
        return self._refill(enumerate([*items[:index], item, *items[index:]]))

    def append(self, item: Any) -> Self:  # type: ignore[override]
        self._put(str(len(self)), item)
        return self

    def extend(self, items: Iterable[Any]) -> Self:  # type: ignore[override]
        for item in list(items):
            self._put(str(len(self)), item)
        return self


class _Dict(_OfModules, MutableMapping[str, Any]):
    # Modules are compared by identity, whereas a Mapping would compare its contents.
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __setitem__(self, name: str, item: Any) -> None:
        self._put(name, item)

    def __delitem__(self, name: str) -> None:
        del self._items[name]


class ModuleList(_List):
    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def __add__(self, other: Iterable[Any]) -> ModuleList:
        return ModuleList([*self, *other])


class ParameterList(_OfParameters, _List):
    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class ModuleDict(_Dict):
    def __init__(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        super().__init__()
        self.update(modules or ())


class ParameterDict(_OfParameters, _Dict):
    def __init__(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        super().__init__()
        if type(parameters) is dict:  # As in PyTorch, a plain dict's keys are sorted.
            parameters = sorted(parameters.items())
        self.update(parameters or ())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._items)

    def copy(self) -> ParameterDict:
        return ParameterDict(self.items())

    def fromkeys(self, keys: Iterable[str], default: Any = None) -> ParameterDict:
        return ParameterDict((key, default) for key in keys)

    def setdefault(self, key: str, default: Any = None) -> Any:
        super().setdefault(key, default)
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        return self._items.popitem()

    def __ior__(self, other: Mapping[str, Any]) -> Self:
        self.update(other)
        return self

    def __or__(self, other: Mapping[str, Any]) -> ParameterDict:
        return self.copy().__ior__(other)


class Sequential(_List):
    """Calls its children in turn. It takes them one by one, or as a dict that names them."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], dict)
        self._refill(args[0].items() if is_named else enumerate(args))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return type(self)(collections.OrderedDict(list(self._items.items())[index]))
        return super().__getitem__(index)

    def __add__(self, other: Sequential) -> Sequential:
        return Sequential(*self, *other)

    def __mul__(self, count: int) -> Sequential:
        if count <= 0:
            raise ValueError(f"a Sequential can be repeated only a positive number of times, not {count}")
        return Sequential(*list(self) * count)

    __rmul__ = __mul__

    def __imul__(self, count: int) -> Self:
        return self.extend(list(self * count)[len(self) :])

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input
