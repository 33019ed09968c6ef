"""Pruning by masks. A pruned module keeps `NAME_orig` and `NAME_mask`, and multiplies them before
each call.
"""

from __future__ import annotations

import abc
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..._C import Tensor
from ...ops import aten
from .._checks import ArgumentError
from .._module import Module
from ._recomputed import find_hook, parameter_to_replace, remove_hook, set_values

__all__ = [
    "BasePruningMethod",
    "CustomFromMask",
    "Identity",
    "L1Unstructured",
    "LnStructured",
    "PruningContainer",
    "RandomStructured",
    "RandomUnstructured",
    "custom_from_mask",
    "global_unstructured",
    "identity",
    "is_pruned",
    "l1_unstructured",
    "ln_structured",
    "random_structured",
    "random_unstructured",
    "remove",
]


def _scores_for(t: Tensor, importance_scores: Tensor | None) -> Tensor:
    if importance_scores is not None and importance_scores.shape != t.shape:
        raise ArgumentError(
            f"the scores must have the shape {list(t.shape)}, not {list(importance_scores.shape)}"
        )
    return t if importance_scores is None else importance_scores


class BasePruningMethod(abc.ABC):
    """A way to choose a mask, and the forward pre-hook that applies the mask.

    A subclass defines `compute_mask` and `PRUNING_TYPE`. On a tensor that is already pruned, an
    "unstructured" method sees the remaining elements, a "structured" one the remaining slices along its
    `dim`, and a "global" one the whole tensor.
    """

    PRUNING_TYPE: str
    _tensor_name: str

    @abc.abstractmethod
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """Returns a copy of `default_mask` with more zeros, which it chooses by the scores `t`."""

    def apply_mask(self, module: Module) -> Tensor:
        original = getattr(module, f"{self._tensor_name}_orig")
        return original * getattr(module, f"{self._tensor_name}_mask").to(original.dtype)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    @classmethod
    def apply(
        cls, module: Module, name: str, *args: Any, importance_scores: Tensor | None = None, **kwargs: Any
    ) -> BasePruningMethod:
        """Prunes a module's parameter with a method that is made from the other arguments."""
        method: BasePruningMethod = cls(*args, **kwargs)
        method._tensor_name = name
        earlier = find_hook(module, BasePruningMethod, name, "_tensor_name")
        if earlier is None:
            tensor = parameter_to_replace(module, name)
            mask = aten.ones_like(tensor)
        else:
            tensor, mask = getattr(module, name), getattr(module, f"{name}_mask").clone()
            method = PruningContainer(*_methods_in(earlier.function), method)
        # The module is changed only once the mask is known.
        mask = method.compute_mask(_scores_for(tensor, importance_scores), mask)
        if earlier is None:
            delattr(module, name)
            module.register_parameter(f"{name}_orig", tensor)
        else:
            earlier.remove()
        module.register_buffer(f"{name}_mask", mask)
        method(module, ())
        module.register_forward_pre_hook(method)
        return method

    def prune(
        self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None
    ) -> Tensor:
        """Returns a pruned copy of a tensor."""
        mask = aten.ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_scores_for(t, importance_scores), mask)

    def remove(self, module: Module) -> None:
        """Makes the pruned values the parameter's own. `prune.remove` also removes the hook."""
        name = self._tensor_name
        parameter = getattr(module, f"{name}_orig")
        set_values(parameter, self.apply_mask(module))
        for suffix in ("", "_orig", "_mask"):
            delattr(module, name + suffix)
        module.register_parameter(name, parameter)


class PruningContainer(BasePruningMethod):
    """The methods that have pruned one tensor, in order. Its mask is the last method's, over what remains."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods: tuple[BasePruningMethod, ...] = ()
        for method in args:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        if not isinstance(method, BasePruningMethod):
            raise TypeError(f"expected a pruning method, not a {type(method).__name__}")
        name = getattr(method, "_tensor_name", None)
        if name is not None and vars(self).setdefault("_tensor_name", name) != name:
            raise ArgumentError(f"the container prunes {self._tensor_name!r}, but the method prunes {name!r}")
        self._pruning_methods += (method,)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, index: int) -> BasePruningMethod:
        return self._pruning_methods[index]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        method: Any = self[-1]
        mask = default_mask.to(t.dtype, copy=True)
        remaining: Any
        if method.PRUNING_TYPE == "unstructured":
            remaining = mask == 1
        elif method.PRUNING_TYPE == "structured":
            remaining = (*[slice(None)] * (method.dim % t.ndim), _slices(mask, method.dim).any(1))
        elif method.PRUNING_TYPE == "global":
            remaining = ...
        else:
            raise ArgumentError(
                f"PRUNING_TYPE must be 'unstructured', 'structured' or 'global', not {method.PRUNING_TYPE!r}"
            )
        mask[remaining] = method.compute_mask(t[remaining], mask[remaining].clone()).to(mask.dtype)
        return mask


def _methods_in(hook: Any) -> Iterable[BasePruningMethod]:
    return hook if isinstance(hook, PruningContainer) else [hook]


def _slices(t: Tensor, dim: int) -> Tensor:
    """Returns a row for each slice along `dim`."""
    if t.ndim < 2:
        raise ArgumentError(f"structured pruning needs two or more dimensions, not the shape {list(t.shape)}")
    return t.movedim(dim, 0).flatten(1)


class _OfLowestScores(BasePruningMethod):
    """Prunes an `amount` of elements or slices: that number if it is an int, and otherwise that fraction."""

    def __init__(self, amount: float) -> None:
        if not isinstance(amount, numbers.Real):
            raise TypeError(f"the amount must be an int or a float, not a {type(amount).__name__}")
        if amount < 0 or (amount > 1 and not isinstance(amount, numbers.Integral)):
            raise ArgumentError(f"the amount must be a count, or a fraction from 0 to 1, not {amount}")
        self.amount: float = amount

    def _lowest(self, scores: Tensor) -> Tensor:
        """Returns the positions to prune in a vector of scores."""
        size = scores.numel()
        count = int(self.amount) if isinstance(self.amount, numbers.Integral) else round(self.amount * size)
        if count > size:
            raise ArgumentError(f"the amount is {count}, but only {size} are left to prune")
        return scores.detach().topk(count, largest=False)[1]

    def _without_elements(self, mask: Tensor, scores: Tensor) -> Tensor:
        return mask.flatten().index_fill(0, self._lowest(scores.flatten()), 0).view(mask.shape)


class RandomUnstructured(_OfLowestScores):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_elements(default_mask, aten.randperm(t.numel(), device=t.device))


class L1Unstructured(_OfLowestScores):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_elements(default_mask, t.abs())


class RandomStructured(_OfLowestScores):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount)
        self.dim = dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        scores = aten.randperm(len(_slices(t, self.dim)), device=t.device)
        return default_mask.index_fill(self.dim, self._lowest(scores), 0)


class LnStructured(_OfLowestScores):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, n: float | str, dim: int = -1) -> None:
        super().__init__(amount)
        self.n = n
        self.dim = dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        rows = _slices(t, self.dim)
        if self.n == "nuc":
            scores = aten.linalg_matrix_norm(t.movedim(self.dim, 0), "nuc")
        else:
            scores = aten.linalg_vector_norm(rows, 2 if self.n == "fro" else self.n, 1)
        return default_mask.index_fill(self.dim, self._lowest(scores), 0)


class Identity(BasePruningMethod):
    """Prunes nothing, but gives the module a mask."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class CustomFromMask(BasePruningMethod):
    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != t.shape:
            raise ArgumentError(f"the mask must have the shape {list(t.shape)}, not {list(self.mask.shape)}")
        return default_mask * self.mask.to(default_mask.dtype)


def identity(module: Module, name: str) -> Any:
    Identity.apply(module, name)
    return module


def random_unstructured(module: Module, name: str, amount: float) -> Any:
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(module: Module, name: str, amount: float, importance_scores: Tensor | None = None) -> Any:
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: Module, name: str, amount: float, dim: int) -> Any:
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: Module,
    name: str,
    amount: float,
    n: float | str,
    dim: int,
    importance_scores: Tensor | None = None,
) -> Any:
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: Module, name: str, mask: Tensor) -> Any:
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: Mapping[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prunes several parameters as if they were one vector. `kwargs` are the method's arguments."""
    method = pruning_method(**kwargs)
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(
            f"global pruning needs an unstructured method, and {pruning_method.__name__} is not one"
        )
    targets = list(parameters)
    scores, masks = [], []
    for module, name in targets:
        tensor = getattr(module, name)
        scores.append(_scores_for(tensor, (importance_scores or {}).get((module, name))).detach().flatten())
        masks.append(getattr(module, f"{name}_mask", aten.ones_like(tensor)).flatten())
    mask = PruningContainer(method).compute_mask(aten.cat(scores), aten.cat(masks))
    for (module, name), part in zip(targets, mask.split([t.numel() for t in masks])):
        custom_from_mask(module, name, part.view(getattr(module, name).shape))


def remove(module: Module, name: str) -> Any:
    """Makes the pruning permanent: the parameter takes the pruned values, and the mask goes."""
    return remove_hook(module, BasePruningMethod, name, "_tensor_name")


def is_pruned(module: Module) -> bool:
    hooks = (hook for part in module.modules() for hook in part._pre_hooks)
    return any(isinstance(hook.function, BasePruningMethod) for hook in hooks)
