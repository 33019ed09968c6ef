"""Reverse-mode differentiation, with PyTorch's names and arguments."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from .. import _C
from .._C import Tensor
from .._support import tensors_in

__all__ = [
    "Function",
    "FunctionCtx",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "is_inference_mode_enabled",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]

_Tensors: TypeAlias = Tensor | Sequence[Tensor]
_Seeds: TypeAlias = Tensor | Sequence[Tensor | None] | None


class _Switch:
    """Sets a flag inside a `with` block, or during each call of a function that it decorates."""

    _get: ClassVar[Callable[[], Any]] = staticmethod(_C.is_grad_enabled)
    _set: ClassVar[Any] = staticmethod(_C._set_grad_enabled)

    def __init__(self, mode: bool, at_once: bool = False) -> None:
        self._mode: Any = bool(mode)
        self._before: list[Any] = []
        self._is_set = False
        if at_once:
            self.__enter__()
            self._is_set = True

    def __enter__(self) -> None:
        if not self._is_set:
            self._before.append(type(self)._get())
        self._is_set = False
        type(self)._set(self._mode)

    def __exit__(self, *exception: object) -> None:
        type(self)._set(self._before.pop())

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        import inspect

        if self._is_set:
            self.__exit__()
        get, put, mode = type(self)._get, type(self)._set, self._mode

        def call(body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            before = get()
            put(mode)
            try:
                return body(*args, **kwargs)
            finally:
                put(before)

        def generate(*args: Any, **kwargs: Any) -> Any:
            steps, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield call(steps.send, sent)
            except StopIteration as stop:
                return stop.value
            finally:
                call(steps.close)

        if inspect.isgeneratorfunction(function):
            return functools.wraps(function)(generate)
        return functools.wraps(function)(lambda *args, **kwargs: call(function, *args, **kwargs))


class _Bare(_Switch):
    """Also a decorator without parentheses."""

    def __new__(cls, function: Any = None, **options: Any) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)


class no_grad(_Bare):
    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_Bare):
    def __init__(self) -> None:
        super().__init__(True)


class _Inference(threading.local):
    is_on = False


_inference = _Inference()


def is_inference_mode_enabled() -> bool:
    return _inference.is_on


def _set_inference_and_grad(modes: tuple[bool, bool]) -> None:
    _inference.is_on = modes[0]
    _C._set_grad_enabled(modes[1])


class inference_mode(_Bare):
    """Acts like `no_grad`. Its results are ordinary tensors, which may later be written or differentiated."""

    _get = staticmethod(lambda: (_inference.is_on, _C.is_grad_enabled()))
    _set = staticmethod(_set_inference_and_grad)

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)
        self._mode = bool(mode), not mode


class set_grad_enabled(_Switch):
    def __init__(self, mode: bool) -> None:
        super().__init__(mode, at_once=True)


class _AnomalySwitch(_Switch):
    _get = staticmethod(_C.is_anomaly_enabled)
    _set = staticmethod(_C._set_anomaly_enabled)


class detect_anomaly(_AnomalySwitch):
    """Makes a NaN in a gradient an error, which names the operator and the line that called it."""

    def __init__(self) -> None:
        super().__init__(True)


class set_detect_anomaly(_AnomalySwitch):
    def __init__(self, mode: bool) -> None:
        super().__init__(mode, at_once=True)


def _listed(tensors: Any) -> list[Any]:
    return [] if tensors is None else [tensors] if isinstance(tensors, Tensor) else list(tensors)


def backward(
    tensors: _Tensors,
    grad_tensors: _Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: _Tensors | None = None,
) -> None:
    """Adds to the `grad` of every leaf that `tensors` depend on, or of `inputs` alone."""
    targets = _listed(inputs)
    if inputs is not None and not targets:
        raise _C.Error("`inputs` is empty. Pass None to reach every leaf")
    retain = bool(create_graph if retain_graph is None else retain_graph)
    _C._differentiate(
        _listed(tensors), targets, _listed(grad_tensors), retain, bool(create_graph), True, True
    )


def grad(
    outputs: _Tensors,
    inputs: _Tensors,
    grad_outputs: _Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Returns the gradient of `outputs` with respect to each of `inputs`, and changes no tensor's `grad`."""
    targets = _listed(inputs)
    retain = bool(create_graph if retain_graph is None else retain_graph)
    lenient = bool(allow_unused or materialize_grads)
    found = _C._differentiate(
        _listed(outputs), targets, _listed(grad_outputs), retain, bool(create_graph), lenient, False
    )
    return tuple(
        t.new_zeros(t.shape).requires_grad_(bool(create_graph)) if g is None and materialize_grads else g
        for g, t in zip(found, targets)
    )


class FunctionCtx:
    """The `ctx` that carries information from a custom function's `forward` to its `backward`."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]
    _to_save: Sequence[Tensor | None] = ()
    _dirty: Sequence[Tensor] = ()
    _constant: Sequence[Tensor] = ()
    _materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self._to_save = _checked(tensors, "save_for_backward takes")

    def mark_dirty(self, *inputs: Tensor) -> None:
        self._dirty = _checked(inputs, "mark_dirty takes")

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constant = _checked(outputs, "mark_non_differentiable takes")

    def set_materialize_grads(self, value: bool) -> None:
        self._materializes = bool(value)


def _checked(items: Sequence[Any], what: str) -> Sequence[Any]:
    for item in items:
        if item is not None and not isinstance(item, Tensor):
            raise TypeError(f"{what} only tensors and None, not a {type(item).__name__}")
    return items


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _only_tensors(items: Sequence[Any]) -> list[Tensor | None]:
    return [item if isinstance(item, Tensor) else None for item in items]


def _by_place(function: type[Function], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """`setup_context` is given all the arguments of `forward`, defaults included."""
    import inspect

    if not hasattr(function, "setup_context"):
        raise TypeError(f"{function.__name__}.apply takes its arguments by position")
    bound = inspect.signature(function.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"the forward of {function.__name__} cannot have keyword-only arguments")
    return bound.args


class Function:
    """An operation with a hand-written gradient. Define static `forward` and `backward`, and call `apply`."""

    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]
    vjp: ClassVar[Callable[..., Any]]  # Another name for `backward`.
    setup_context: ClassVar[Callable[..., None]]

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs or hasattr(cls, "setup_context"):
            args = _by_place(cls, args, kwargs)
        context, count, returned = FunctionCtx(), len(args), []
        context.needs_input_grad = tuple(isinstance(a, Tensor) and a.requires_grad for a in args)

        def forward() -> Any:
            if hasattr(cls, "setup_context"):
                returned.append(cls.forward(*args))
                cls.setup_context(context, args, returned[0])
            else:
                returned.append(cls.forward(context, *args))
            # The tape holds the context, which must not hold what has a place on the tape.
            told = [vars(context).pop(name, ()) for name in ("_to_save", "_dirty", "_constant")]
            return _only_tensors(_as_tuple(returned[0])), *told, context._materializes

        def backward(saved: list[Tensor | None], grads: list[Tensor | None]) -> Any:
            context.saved_tensors = tuple(saved)
            try:
                found = (cls.vjp if hasattr(cls, "vjp") else cls.backward)(context, *grads)
            finally:
                del context.saved_tensors
            found = tuple(found) if isinstance(found, list) else _as_tuple(found)
            _checked(found, f"the backward of {cls.__name__} may return")
            return found[:count] if all(g is None for g in found[count:]) else found

        made = _C._apply_function(cls.__name__, forward, backward, _only_tensors(args))
        results = tuple(old if new is None else new for new, old in zip(made, _as_tuple(returned[0])))
        return results if isinstance(returned[0], tuple) else results[0]


def _check(check: Any, func: Callable[..., Any], inputs: Any, raise_exception: bool, *options: Any) -> bool:
    args = _listed(inputs)

    def call(tensors: list[Tensor | None]) -> list[Tensor]:
        return tensors_in(func(*(old if new is None else new for new, old in zip(tensors, args))))

    try:
        check(call, _only_tensors(args), *options)
    except _C.Error as error:
        if raise_exception or "finite differences" not in str(error):
            raise
        return False
    return True


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Compares gradients with finite differences, for the inputs that require grad. Give it float64.

    Every element is checked, whatever `fast_mode` says.
    """
    return _check(_C._gradcheck, func, inputs, raise_exception, eps, atol, rtol)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: _Seeds = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Checks second derivatives in the way that `gradcheck()` checks first derivatives."""
    return _check(_C._gradgradcheck, func, inputs, raise_exception, eps, atol, rtol, _listed(grad_outputs))


from . import functional  # noqa: E402  It is written in the functions above.
