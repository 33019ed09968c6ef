"""Finds a transform from all real values onto the set of a constraint.

`biject_to` gives a bijection with a Jacobian. `transform_to` may give a simpler map, which suits
optimization.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import constraints, transforms
from .transforms import AffineTransform, ComposeTransform, Transform

__all__ = ["ConstraintRegistry", "biject_to", "transform_to"]

_Factory = Callable[[Any], Transform]


class ConstraintRegistry:
    def __init__(self) -> None:
        self._registry: dict[type, _Factory] = {}

    def register(self, constraint: Any, factory: _Factory | None = None) -> Any:
        """Registers a function from a constraint of that class to its transform. It is also a decorator."""
        if factory is None:
            return lambda function: self.register(constraint, function)
        kind = type(constraint) if isinstance(constraint, constraints.Constraint) else constraint
        if not (isinstance(kind, type) and issubclass(kind, constraints.Constraint)):
            raise TypeError(f"expected a constraint or its class, not {constraint!r}")
        self._registry[kind] = factory
        return factory

    def __call__(self, constraint: constraints.Constraint) -> Transform:
        if type(constraint) not in self._registry:
            raise NotImplementedError(f"no transform onto {type(constraint).__name__} is registered")
        return self._registry[type(constraint)](constraint)


def _above(constraint: Any) -> Transform:
    return ComposeTransform([transforms.ExpTransform(), AffineTransform(constraint.lower_bound, 1)])


def _below(constraint: Any) -> Transform:
    return ComposeTransform([transforms.ExpTransform(), AffineTransform(constraint.upper_bound, -1)])


def _between(constraint: Any) -> Transform:
    low, high = constraint.lower_bound, constraint.upper_bound
    if isinstance(low, (int, float)) and isinstance(high, (int, float)) and (low, high) == (0, 1):
        return transforms.SigmoidTransform()
    return ComposeTransform([transforms.SigmoidTransform(), AffineTransform(low, high - low)])


def _common_registry() -> ConstraintRegistry:
    """Makes a registry of the transforms that both have."""
    registry = ConstraintRegistry()
    factories: dict[Any, _Factory] = {
        constraints.real: lambda _: transforms.identity_transform,
        constraints.greater_than: _above,
        constraints.greater_than_eq: _above,
        constraints.less_than: _below,
        constraints.interval: _between,
        constraints.half_open_interval: _between,
        constraints.corr_cholesky: lambda _: transforms.CorrCholeskyTransform(),
        constraints.independent: lambda c: transforms.IndependentTransform(
            registry(c.base_constraint), c.reinterpreted_batch_ndims
        ),
        constraints.cat: lambda c: transforms.CatTransform([*map(registry, c.cseq)], c.dim, c.lengths),
        constraints.stack: lambda c: transforms.StackTransform([*map(registry, c.cseq)], c.dim),
    }
    for constraint, factory in factories.items():
        registry.register(constraint, factory)
    return registry


biject_to = _common_registry()
biject_to.register(constraints.simplex, lambda _: transforms.StickBreakingTransform())
transform_to = _common_registry()
transform_to.register(constraints.simplex, lambda _: transforms.SoftmaxTransform())
transform_to.register(constraints.lower_cholesky, lambda _: transforms.LowerCholeskyTransform())
transform_to.register(constraints.positive_definite, lambda _: transforms.PositiveDefiniteTransform())
transform_to.register(constraints.positive_semidefinite, lambda _: transforms.PositiveDefiniteTransform())
