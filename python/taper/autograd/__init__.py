"""Automatic differentiation, with PyTorch's names and arguments."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from .. import _C
from .._C import Tensor
from .._support import tensors_in

__all__ = [
    "Function",
    "FunctionCtx",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "forward_ad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "is_inference_mode_enabled",
    "no_grad",
    "profiler",
    "set_detect_anomaly",
    "set_grad_enabled",
]

_Tensors: TypeAlias = Tensor | Sequence[Tensor]
_GradOutputs: TypeAlias = Tensor | Sequence[Tensor | None] | None


class _ModeGuard:
    """Sets a mode inside a `with` block, or during each call of a function that the guard decorates.

    `_get` and `_set` read and write the mode, which by default is whether gradients are recorded. With
    `immediately`, the constructor sets the mode, so that the guard also works as a plain call.
    """

    _get: ClassVar[Callable[[], Any]] = staticmethod(_C.is_grad_enabled)
    _set: ClassVar[Any] = staticmethod(_C._set_grad_enabled)

    def __init__(self, mode: bool, immediately: bool = False) -> None:
        self._mode: Any = bool(mode)
        self._previous: list[Any] = []
        self._entered_early = False
        if immediately:
            self.__enter__()
            self._entered_early = True

    def __enter__(self) -> None:
        if not self._entered_early:
            self._previous.append(type(self)._get())
        self._entered_early = False
        type(self)._set(self._mode)

    def __exit__(self, *exception: object) -> None:
        type(self)._set(self._previous.pop())

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        import inspect

        if self._entered_early:
            self.__exit__()
        get_mode = type(self)._get
        set_mode = type(self)._set
        mode = self._mode

        def call(body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            previous = get_mode()
            set_mode(mode)
            try:
                return body(*args, **kwargs)
            finally:
                set_mode(previous)

        def generate(*args: Any, **kwargs: Any) -> Any:
            # The mode is set only while the generator runs, and not while it is suspended.
            generator = function(*args, **kwargs)
            sent = None
            try:
                while True:
                    sent = yield call(generator.send, sent)
            except StopIteration as stop:
                return stop.value
            finally:
                call(generator.close)

        if inspect.isgeneratorfunction(function):
            return functools.wraps(function)(generate)
        return functools.wraps(function)(lambda *args, **kwargs: call(function, *args, **kwargs))


class _BareDecorator(_ModeGuard):
    """A guard that also works as a decorator without parentheses, as in `@no_grad`."""

    def __new__(cls, function: Any = None, **options: Any) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)


class no_grad(_BareDecorator):
    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_BareDecorator):
    def __init__(self) -> None:
        super().__init__(True)


class _InferenceState(threading.local):
    is_on = False


_inference = _InferenceState()


def is_inference_mode_enabled() -> bool:
    return _inference.is_on


def _set_inference_and_grad(modes: tuple[bool, bool]) -> None:
    _inference.is_on = modes[0]
    _C._set_grad_enabled(modes[1])


class inference_mode(_BareDecorator):
    """Acts like `no_grad`. Its results are ordinary tensors, which may later be written or differentiated."""

    _get = staticmethod(lambda: (_inference.is_on, _C.is_grad_enabled()))
    _set = staticmethod(_set_inference_and_grad)

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)
        self._mode = (bool(mode), not mode)  # Whether inference mode is on, and whether gradients are.


class set_grad_enabled(_ModeGuard):
    def __init__(self, mode: bool) -> None:
        super().__init__(mode, immediately=True)


class _AnomalyGuard(_ModeGuard):
    _get = staticmethod(_C.is_anomaly_enabled)
    _set = staticmethod(_C._set_anomaly_enabled)


class detect_anomaly(_AnomalyGuard):
    """Makes a NaN in a gradient an error, which names the operator and the line that called it."""

    def __init__(self) -> None:
        super().__init__(True)


class set_detect_anomaly(_AnomalyGuard):
    def __init__(self, mode: bool) -> None:
        super().__init__(mode, immediately=True)


class _IsTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_IsTensor):
    """PyTorch's older way to start a history. It returns a leaf tensor that shares the memory of `data`."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Tensor:  # type: ignore[misc]
        if not isinstance(data, Tensor):
            raise TypeError(f"a Variable is made from a tensor, not from a {type(data).__name__}")
        return data.detach().requires_grad_(requires_grad)


def _as_list(tensors: Any) -> list[Any]:
    """Converts None, one tensor or an iterable of tensors to a list."""
    if tensors is None:
        return []
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def backward(
    tensors: _Tensors,
    grad_tensors: _GradOutputs = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: _Tensors | None = None,
) -> None:
    """Adds to the `grad` of every leaf that `tensors` depend on, or of `inputs` alone."""
    targets = _as_list(inputs)
    if inputs is not None and not targets:
        raise _C.Error("`inputs` is empty. Pass None to reach every leaf")
    retain = bool(create_graph if retain_graph is None else retain_graph)
    _C._differentiate(
        _as_list(tensors), targets, _as_list(grad_tensors), retain, bool(create_graph), True, True
    )


def grad(
    outputs: _Tensors,
    inputs: _Tensors,
    grad_outputs: _GradOutputs = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Returns the gradient of `outputs` with respect to each of `inputs`, and changes no tensor's `grad`.

    With `is_grads_batched`, each of `grad_outputs` has a further first dimension, and so has each result.
    """
    if is_grads_batched:
        options = (retain_graph, create_graph, only_inputs, allow_unused, False, materialize_grads)
        return _batched_grad(lambda vectors: grad(outputs, inputs, vectors, *options), _as_list(grad_outputs))
    targets = _as_list(inputs)
    retain = bool(create_graph if retain_graph is None else retain_graph)
    may_be_unused = bool(allow_unused or materialize_grads)
    # The gradient of a sparse tensor is that of its values.
    dense = [target if type(target) is Tensor else getattr(target, "_entries", target) for target in targets]
    gradients = _C._differentiate(
        _as_list(outputs), dense, _as_list(grad_outputs), retain, bool(create_graph), may_be_unused, False
    )
    for i, target in enumerate(targets):
        if target is not dense[i]:
            gradients[i] = target._gradient_from(gradients[i])
    if materialize_grads:
        for i, target in enumerate(targets):
            if gradients[i] is None:
                gradients[i] = target.new_zeros(target.shape).requires_grad_(bool(create_graph))
    return tuple(gradients)


def _batched_grad(pull: Callable[[list[Tensor]], tuple[Any, ...]], vectors: list[Any]) -> tuple[Any, ...]:
    if not vectors or any(v is None for v in vectors):
        raise _C.Error("with is_grads_batched=True, grad_outputs must have a tensor for each output")
    # A pass that computes a part of the forward pass again must draw the same numbers for all the vectors.
    return tuple(_C._vmap(lambda given: (pull(given), []), vectors, [], _C._Randomness.same, None))


class FunctionCtx:
    """The `ctx` that carries information from a custom function's `forward` to its `backward`."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]
    _to_save: Sequence[Tensor | None] = ()
    _for_forward: Sequence[Tensor | None] = ()
    _dirty: Sequence[Tensor] = ()
    _non_differentiable: Sequence[Tensor] = ()
    _materialize_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self._to_save = _check_tensors(tensors, "save_for_backward takes")

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        self._for_forward = _check_tensors(tensors, "save_for_forward takes")

    def mark_dirty(self, *inputs: Tensor) -> None:
        self._dirty = _check_tensors(inputs, "mark_dirty takes")

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._non_differentiable = _check_tensors(outputs, "mark_non_differentiable takes")

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize_grads = bool(value)


def _check_tensors(items: Sequence[Any], what: str) -> Sequence[Any]:
    for item in items:
        if item is not None and not isinstance(item, Tensor):
            raise TypeError(f"{what} only tensors and None, not a {type(item).__name__}")
    return items


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _only_tensors(items: Sequence[Any]) -> list[Tensor | None]:
    """Replaces each item that is not a tensor with None, so that the tensors keep their positions."""
    return [item if isinstance(item, Tensor) else None for item in items]


def _as_positional(
    function: type[Function], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Returns all the arguments of `forward` by position, with defaults, as `setup_context` expects them."""
    import inspect

    if not hasattr(function, "setup_context"):
        raise TypeError(f"{function.__name__}.apply takes its arguments by position")
    bound = inspect.signature(function.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"the forward of {function.__name__} cannot have keyword-only arguments")
    return bound.args


def _call_rule(
    function: type[Function],
    name: str,
    context: FunctionCtx,
    saved: list[Tensor | None],
    vectors: list[Tensor | None],
) -> tuple[Any, ...]:
    """Calls the function's `backward` or `jvp`, with these saved tensors in its context."""
    context.saved_tensors = tuple(saved)
    try:
        results = getattr(function, name)(context, *vectors)
    finally:
        del context.saved_tensors
    results = tuple(results) if isinstance(results, list) else _as_tuple(results)
    _check_tensors(results, f"the {name} of {function.__name__} may return")
    return tuple(results)


def _backward_of(function: type[Function], context: FunctionCtx, count: int) -> Callable[..., Any]:
    def backward(saved: list[Tensor | None], grads: list[Tensor | None]) -> Any:
        gradients = _call_rule(
            function, "vjp" if hasattr(function, "vjp") else "backward", context, saved, grads
        )
        # As in PyTorch, `backward` may return more gradients than there are inputs, if those are None.
        return gradients[:count] if all(g is None for g in gradients[count:]) else gradients

    return backward


class Function:
    """An operation with a hand-written gradient. Define static `forward` and `backward`, and call `apply`.

    Forward mode needs a static `jvp`. vmap needs `setup_context`, and either a static `vmap` or
    `generate_vmap_rule = True`.
    """

    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]
    vjp: ClassVar[Callable[..., Any]]  # Another name for `backward`.
    setup_context: ClassVar[Callable[..., None]]
    jvp: ClassVar[Callable[..., Any]]
    vmap: ClassVar[Callable[..., Any]]
    generate_vmap_rule: ClassVar[bool] = False

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs or hasattr(cls, "setup_context"):
            args = _as_positional(cls, args, kwargs)
        if _C._is_transforming():
            from ._in_transforms import apply

            return apply(cls, args)
        context = FunctionCtx()
        returned = []  # Receives the result of `cls.forward`.
        context.needs_input_grad = tuple(isinstance(a, Tensor) and a.requires_grad for a in args)

        def forward() -> Any:
            if hasattr(cls, "setup_context"):
                returned.append(cls.forward(*args))
                cls.setup_context(context, args, returned[0])
            else:
                returned.append(cls.forward(context, *args))
            # The autograd graph holds the context. If the context kept these tensors, which hold the graph,
            # the cycle would never be freed.
            to_save = vars(context).pop("_to_save", ())
            vars(context).pop("_for_forward", ())
            dirty = vars(context).pop("_dirty", ())
            non_differentiable = vars(context).pop("_non_differentiable", ())
            outputs = _only_tensors(_as_tuple(returned[0]))
            return outputs, to_save, dirty, non_differentiable, context._materialize_grads

        backward = _backward_of(cls, context, len(args))
        tracked = _C._apply_function(cls.__name__, forward, backward, _only_tensors(args))
        # The tensors are replaced by those that autograd tracks. Other results pass through.
        results = tuple(old if new is None else new for new, old in zip(tracked, _as_tuple(returned[0])))
        return results if isinstance(returned[0], tuple) else results[0]


def _run_check(
    check: Any, func: Callable[..., Any], inputs: Any, raise_exception: bool, *options: Any
) -> bool:
    """Runs a gradient check from C++, which sees only the tensors among the inputs."""
    args = _as_list(inputs)

    def call(tensors: list[Tensor | None]) -> list[Tensor]:
        arguments = [old if new is None else new for new, old in zip(tensors, args)]
        return tensors_in(func(*arguments))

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
    check_undefined_grad: bool = True,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Compares gradients with finite differences, for the inputs that require grad. Give it float64.

    The `check_` flags choose among reverse mode, forward mode, and each of those under vmap. Every element is
    checked, whatever `fast_mode` says. `check_undefined_grad` adds nothing, because each backward pass of the
    check leaves all outputs but one without a gradient.
    """
    checks = [
        (check_backward_ad, _C._gradcheck, ()),
        (check_forward_ad, _C._check_jacobian, (True, False)),
        (check_batched_forward_grad, _C._check_jacobian, (True, True)),
        (check_batched_grad, _C._check_jacobian, (False, True)),
    ]
    if not check_backward_ad and not check_forward_ad:
        raise ValueError("one of check_backward_ad and check_forward_ad must be True")
    return all(
        _run_check(check, func, inputs, raise_exception, eps, atol, rtol, *how)
        for is_wanted, check, how in checks
        if is_wanted
    )


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: _GradOutputs = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Checks second derivatives in the way that `gradcheck()` checks first derivatives."""
    return _run_check(
        _C._gradgradcheck, func, inputs, raise_exception, eps, atol, rtol, _as_list(grad_outputs)
    )


def __getattr__(name: str) -> Any:
    """Imports the submodules on first use."""
    if name not in ("forward_ad", "functional", "profiler"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


if TYPE_CHECKING:
    from . import forward_ad, functional, profiler
