"""One step of a graph, and walking through its nested arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from .graph import Graph

__all__ = ["Node", "map_aggregate", "map_arg"]

Target: TypeAlias = Callable[..., Any] | str


def map_aggregate(a: Any, fn: Callable[[Any], Any]) -> Any:
    """Applies `fn` to each leaf of nested tuples, lists, dicts and slices."""
    if isinstance(a, tuple):
        items = [map_aggregate(item, fn) for item in a]
        return type(a)(*items) if hasattr(a, "_fields") else tuple(items)
    if isinstance(a, list):
        return [map_aggregate(item, fn) for item in a]
    if isinstance(a, dict):
        return {key: map_aggregate(item, fn) for key, item in a.items()}
    if isinstance(a, slice):
        return slice(*map_aggregate([a.start, a.stop, a.step], fn))
    return fn(a)


def map_arg(a: Any, fn: Callable[[Node], Any]) -> Any:
    """Applies `fn` to each node in nested arguments."""
    return map_aggregate(a, lambda leaf: fn(leaf) if isinstance(leaf, Node) else leaf)


def _leaves(a: Any, kind: type) -> list[Any]:
    found = []
    map_aggregate(a, lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None)
    return found


class Node:
    """`op` is "placeholder", "get_attr", "call_function", "call_method", "call_module" or "output".

    Assigning to `args` or `kwargs` keeps the `users` of the other nodes up to date.
    """

    def __init__(self, graph: Graph, name: str, op: str, target: Any, args: Any, kwargs: Any) -> None:
        self.graph = graph
        self.name = name
        self.op = op
        self.target = target
        self.users: dict[Node, None] = {}
        self.meta: dict[str, Any] = {}
        # The nodes form a ring. One that was erased keeps its links, so that a loop over the graph can go on.
        self.prev = self.next = self
        self._is_erased = False
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        self._set_arguments(args, kwargs)

    def _set_arguments(self, args: Any, kwargs: Any) -> None:
        for source in self.all_input_nodes:
            del source.users[self]
        self._args = tuple(args)
        self._kwargs = dict(kwargs)
        for source in self.all_input_nodes:
            source.users[self] = None

    @property
    def args(self) -> tuple[Any, ...]:
        return self._args

    @args.setter
    def args(self, args: tuple[Any, ...]) -> None:
        self._set_arguments(args, self._kwargs)

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(self._kwargs)

    @kwargs.setter
    def kwargs(self, kwargs: dict[str, Any]) -> None:
        self._set_arguments(self._args, kwargs)

    @property
    def all_input_nodes(self) -> list[Node]:
        return list(dict.fromkeys(_leaves((self._args, self._kwargs), Node)))

    def update_arg(self, idx: int, arg: Any) -> None:
        args = list(self._args)
        args[idx] = arg
        self.args = tuple(args)

    def update_kwarg(self, key: str, arg: Any) -> None:
        self.kwargs = self._kwargs | {key: arg}

    def replace_input_with(self, old_input: Node, new_input: Node) -> None:
        self._set_arguments(
            *map_arg((self._args, self._kwargs), lambda n: new_input if n is old_input else n)
        )

    def replace_all_uses_with(
        self, replace_with: Node, delete_user_cb: Callable[[Node], bool] | None = None
    ) -> list[Node]:
        changed = [user for user in self.users if delete_user_cb is None or delete_user_cb(user)]
        for user in changed:
            user.replace_input_with(self, replace_with)
        return changed

    def _unlink(self) -> None:
        self.prev.next = self.next
        self.next.prev = self.prev

    def prepend(self, x: Node) -> None:
        """Moves `x` to just before this node."""
        if x is not self:
            x._unlink()
            x.prev = self.prev
            x.next = self
            self.prev.next = x
            self.prev = x

    def append(self, x: Node) -> None:
        """Moves `x` to just after this node."""
        self.next.prepend(x)

    def __repr__(self) -> str:
        return self.name
