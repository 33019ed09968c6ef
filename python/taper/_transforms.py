"""The function transforms of `taper.func`. They run in C++ on lists of tensors, and this module flattens the
containers that a function takes and returns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from . import _C
from ._C import Error, Tensor
from ._trees import Structure, describe, flatten, leaves_like, unflatten

_Function: TypeAlias = Callable[..., Any]
_Argnums: TypeAlias = int | tuple[int, ...]


def _named_like(func: _Function, transformed: _Function) -> _Function:
    """Gives a transformed function the original's name, but not the attributes of a module."""
    return functools.update_wrapper(transformed, func, updated=())


def _randomness(name: str) -> _C._Randomness:
    if name not in ("error", "same", "different"):
        raise Error(f"randomness must be 'error', 'same' or 'different', not {name!r}")
    return _C._Randomness[name]


def _check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and chunk_size <= 0:
        raise ValueError(f"chunk_size must be None or positive, not {chunk_size}")


def _only_tensors(leaves: Sequence[Any], what: str) -> Sequence[Tensor]:
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise Error(f"{what} must be tensors, but one is of type {type(leaf).__name__}")
    return leaves


def _tensors_among(leaves: Sequence[Any]) -> list[Tensor | None]:
    return [leaf if isinstance(leaf, Tensor) else None for leaf in leaves]


def _with_tensors(leaves: Sequence[Any], tensors: Sequence[Tensor | None]) -> list[Any]:
    return [leaf if tensor is None else tensor for leaf, tensor in zip(leaves, tensors)]


def _dims_for(dims: Any, structure: Structure, name: str) -> list[int | None]:
    found = leaves_like(dims, structure, spreads=True)
    if found is None:
        raise ValueError(f"vmap: {name} is {dims!r}, which does not fit the structure {describe(structure)}")
    if not all(dim is None or isinstance(dim, int) for dim in found):
        raise ValueError(f"vmap: {name} may hold only ints and None, but it is {dims!r}")
    return found


def vmap(
    func: _Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> _Function:
    """Turns a function of one example into a function of a batch.

    `in_dims` and `out_dims` name the batch's dimension in each argument and result, with None for one that
    all examples share. Keyword arguments are shared. `randomness` is "error", "same" or "different".
    """
    draws = _randomness(randomness)
    _check_chunk_size(chunk_size)
    if not isinstance(in_dims, (int, tuple)):
        raise ValueError(f"vmap: in_dims must be an int or a tuple, not {in_dims!r}")

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten(args)
        dims = _dims_for(in_dims, structure, "in_dims")
        places = [i for i, dim in enumerate(dims) if dim is not None]
        inputs = [leaves[i] for i in places]
        if not all(isinstance(t, Tensor) for t in inputs):
            raise ValueError("vmap: only tensors can be mapped over. Give any other argument the in_dim None")
        returned: list[Any] = []

        def run(examples: list[Tensor]) -> Any:
            for i, example in zip(places, examples):
                leaves[i] = example
            outputs, nesting = returned[:] = flatten(func(*unflatten(leaves, structure), **kwargs))
            is_single = nesting is None and isinstance(out_dims, tuple) and len(out_dims) == 1
            stacked = _dims_for(out_dims[0] if is_single else out_dims, nesting, "out_dims")
            if any(dim is not None and not isinstance(t, Tensor) for t, dim in zip(outputs, stacked)):
                raise ValueError("vmap: only tensors can be stacked. Give any other result the out_dim None")
            return _tensors_among(outputs), stacked

        results = _C._vmap(run, inputs, [dims[i] for i in places], draws, chunk_size)
        return unflatten(_with_tensors(returned[0], results), returned[1])

    return _named_like(func, mapped)


class _FlatCall:
    """A call of `func`, as a function from the list of tensors in the chosen arguments to a list of tensors.

    Without `argnums`, all the arguments are chosen.
    """

    def __init__(
        self,
        name: str,
        func: _Function,
        args: tuple[Any, ...],
        argnums: _Argnums | None,
        has_aux: bool,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.name, self.func, self.args, self.has_aux, self.kwargs = name, func, args, has_aux, kwargs or {}
        self.is_single = isinstance(argnums, int)
        self.places = range(len(args)) if argnums is None else self._places_of(argnums)
        leaves, self.input_structure = flatten(tuple(args[i] for i in self.places))
        self.inputs = _only_tensors(leaves, f"{name}: the arguments to differentiate")
        self.output_structure: Structure = None
        self.aux: Any = None

    def _places_of(self, argnums: _Argnums) -> Sequence[int]:
        given = argnums if isinstance(argnums, tuple) else (argnums,)
        count = len(self.args)
        if not given or not all(isinstance(i, int) and -count <= i < count for i in given):
            raise Error(f"{self.name}: argnums is {argnums!r}, but there are {count} positional arguments")
        places = [i % count for i in given]
        if len(set(places)) < len(places):
            raise Error(f"{self.name}: argnums names an argument twice: {argnums!r}")
        return places

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        args = list(self.args)
        for i, argument in zip(self.places, unflatten(inputs, self.input_structure)):
            args[i] = argument
        result = self.func(*args, **self.kwargs)
        if self.has_aux:
            if not isinstance(result, tuple) or len(result) != 2:
                raise Error(f"{self.name}: with has_aux=True, the function must return (output, aux)")
            result, self.aux = result
        outputs, self.output_structure = flatten(result)
        if not outputs:
            raise Error(f"{self.name}: the function must return a tensor, but its result is empty")
        return _only_tensors(outputs, f"{self.name}: the function's results")

    def like_inputs(self, leaves: Sequence[Any]) -> Any:
        tree = unflatten(leaves, self.input_structure)
        return tree[0] if self.is_single else tree

    def like_outputs(self, leaves: Sequence[Any]) -> Any:
        return unflatten(leaves, self.output_structure)

    def vectors(self, tree: Any, structure: Structure, what: str) -> Sequence[Tensor]:
        """Returns the leaves of tangents or cotangents, which must have this structure."""
        leaves = leaves_like(tree, structure)
        if leaves is None:
            found = describe(flatten(tree)[1])
            raise Error(f"{self.name}: the {what} must have the structure {describe(structure)}, not {found}")
        return _only_tensors(leaves, f"{self.name}: the {what}")

    def with_aux(self, *results: Any) -> Any:
        """Returns the results, followed by any auxiliary output. A lone result is no tuple."""
        if self.has_aux:
            leaves, structure = flatten(self.aux)
            settled = [_C._settled(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            return *results, unflatten(settled, structure)
        return results if len(results) > 1 else results[0]

    def jacobian(self, blocks: list[Tensor]) -> Any:
        width = len(self.inputs)
        rows = [self.like_inputs(blocks[i : i + width]) for i in range(0, len(blocks), width)]
        return self.with_aux(self.like_outputs(rows))


def grad_and_value(func: _Function, argnums: _Argnums = 0, has_aux: bool = False) -> _Function:
    """Like `grad`, but the function returns (gradients, value), or (gradients, (value, aux))."""

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = _FlatCall("grad", func, args, argnums, has_aux, kwargs)
        *gradients, value = _C._grad_and_value(call, call.inputs)
        if call.output_structure is not None:
            raise Error("grad: the function must return one tensor, and not a container")
        return call.like_inputs(gradients), call.with_aux(value)

    return _named_like(func, differentiated)


def grad(func: _Function, argnums: _Argnums = 0, has_aux: bool = False) -> _Function:
    """Turns a function that returns a scalar into one that returns its gradient for the arguments `argnums`.

    With `has_aux`, `func` returns (scalar, aux), and the result is (gradients, aux).
    """
    with_value = grad_and_value(func, argnums, has_aux)

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        gradients, value = with_value(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return _named_like(func, differentiated)


def vjp(func: _Function, *primals: Any, has_aux: bool = False) -> Any:
    """Returns func(*primals), and a function from gradients of that output to those of the primals."""
    call = _FlatCall("vjp", func, primals, None, has_aux)
    outputs, product = _C._vjp(call, call.inputs)
    for output in outputs:
        if not (output.dtype.is_floating_point or output.dtype.is_complex):
            raise Error(
                f"vjp: each result must be floating-point or complex, not {output.dtype}. Use has_aux"
            )

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        from .autograd import set_grad_enabled

        nonlocal product
        if product is None:
            raise Error("vjp: an earlier call freed the saved tensors. Pass retain_graph=True to that one")
        vectors = call.vectors(cotangents, call.output_structure, "cotangents")
        with set_grad_enabled(_C.is_grad_enabled() if create_graph is None else create_graph):
            gradients = product(vectors)
        if not retain_graph:
            product = None
        return call.like_inputs(gradients)

    return call.with_aux(call.like_outputs(outputs), pull_back)


def jvp(func: _Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> Any:
    """Returns func(*primals), and how that output changes as the primals move along `tangents`."""
    if not isinstance(primals, tuple) or not primals:
        raise Error("jvp: the primals must be a tuple of the function's arguments, such as (x,)")
    call = _FlatCall("jvp", func, primals, None, has_aux)
    directions = call.vectors(tangents, call.input_structure, "tangents")
    outputs, changes = _C._jvp(call, call.inputs, directions, strict)
    return call.with_aux(call.like_outputs(outputs), call.like_outputs(changes))


def linearize(func: _Function, *primals: Any) -> tuple[Any, _Function]:
    """Returns func(*primals), and a function of tangents that does `jvp` without calling `func`."""
    call = _FlatCall("linearize", func, primals, None, False)
    outputs, product = _C._linearize(call, call.inputs)

    def push_forward(*tangents: Any) -> Any:
        directions = call.vectors(tangents, call.input_structure, "tangents")
        for primal, tangent in zip(call.inputs, directions):
            if (tangent.shape, tangent.dtype) != (primal.shape, primal.dtype):
                raise Error(
                    f"linearize: a tangent is {tangent.dtype} of shape {list(tangent.shape)}, but its "
                    f"primal is {primal.dtype} of shape {list(primal.shape)}"
                )
        return call.like_outputs(product(directions))

    return call.like_outputs(outputs), push_forward


def jacrev(
    func: _Function, argnums: _Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> _Function:
    """Turns a function into one that returns its Jacobian, by reverse mode, `chunk_size` rows at a time."""
    _check_chunk_size(chunk_size)

    def jacobian(*args: Any) -> Any:
        call = _FlatCall("jacrev", func, args, argnums, has_aux)
        return call.jacobian(_C._jacrev(call, call.inputs, chunk_size))

    return _named_like(func, jacobian)


def jacfwd(
    func: _Function, argnums: _Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> _Function:
    """Turns a function into one that returns its Jacobian, by forward mode."""
    draws = _randomness(randomness)

    def jacobian(*args: Any) -> Any:
        call = _FlatCall("jacfwd", func, args, argnums, has_aux)
        return call.jacobian(_C._jacfwd(call, call.inputs, draws))

    return _named_like(func, jacobian)


def hessian(func: _Function, argnums: _Argnums = 0) -> _Function:
    """Turns a function into one that returns its second derivatives, by forward mode over reverse mode."""
    return jacfwd(jacrev(func, argnums), argnums)


def functionalize(func: _Function, *, remove: str = "mutations") -> _Function:
    """Turns a function into one that computes the same without in-place operators.

    An argument that the function changes is written once, at the end. With `remove="mutations_and_views"`,
    views become copies too.
    """
    if remove not in ("mutations", "mutations_and_views"):
        raise Error(f"remove must be 'mutations' or 'mutations_and_views', not {remove!r}")

    def functional(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        returned: list[Any] = []

        def run(inputs: list[Tensor | None]) -> list[Tensor | None]:
            positional, keywords = unflatten(_with_tensors(leaves, inputs), structure)
            returned[:] = flatten(func(*positional, **keywords))
            return _tensors_among(returned[0])

        results = _C._functionalize(run, _tensors_among(leaves), remove != "mutations")
        return unflatten(_with_tensors(returned[0], results), returned[1])

    return _named_like(func, functional)


def debug_unwrap(tensor: Tensor, *, recurse: bool = True) -> Tensor:
    """Returns what a tensor inside a transform stands for, such as the whole batch. Use it only to look."""
    return _C._unwrapped(tensor, recurse)
