"""What it means for Taper to agree with PyTorch on one call."""

import re

import torch
from torch.utils import _pytree as pytree

import taper
from oracle import to_torch
from taper import _C
from trees import tree_leaves, tree_map, tree_map_only

from .calls import Mismatch, copied, tensors_in

REFUSALS = (taper.Error, IndexError, TypeError)
TABLE = _C._operator_table()
# The relative and absolute tolerances of torch.testing.assert_close.
TOLERANCE = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
UNSET = re.compile(r"aten::(new_)?empty|aten::resize_")


def _factors(left, values, right):
    count = values.shape[-1]
    return values, (left[..., :count] * values.unsqueeze(-2)) @ right[..., :count, :]


def _singular(_, u, s, vh):
    return (*_factors(u, s, vh), u.mH @ u, vh @ vh.mH) if u.ndim > 1 and s.shape[-1] else (s,)


def _hermitian(_, values, vectors):
    return (*_factors(vectors, values, vectors.mH), vectors.mH @ vectors) if vectors.ndim > 1 else (values,)


def _eigenvalues(_, values):
    return ((values.real + 0.37 * values.imag).sort()[0], values.real.sort()[0], values.imag.abs().sort()[0])


def _eigenvectors(args, values, vectors):
    matrix = args[0].to(vectors.dtype)
    scaled = (vectors * values.unsqueeze(-2)) @ vectors.mH
    return *_eigenvalues(args, values), scaled, matrix @ vectors @ vectors.mH, vectors.abs().square().sum(-2)


def _found_at(place):
    """Among equal values, any place will do."""

    def invariant(args, values, places):
        dim = args[place] if len(args) > place and not isinstance(args[place], bool) else -1
        if args[0].ndim == 0:
            return values, places
        return values, args[0].gather(dim, places if places.ndim == args[0].ndim else places.unsqueeze(dim))

    return invariant


# Results that PyTorch itself leaves open are compared through what all right answers share.
INVARIANTS = {
    r"_?linalg_svd": _singular,
    r"svd": lambda args, u, s, v: _singular(args, u, s, v.mH),
    r"_?linalg_eigh": _hermitian,
    r"linalg_eig": _eigenvectors,
    r"linalg_eigvals": _eigenvalues,
    r"topk|kthvalue": _found_at(2),
    r"sort$": _found_at(1),
    r"argsort$": lambda args, places: _found_at(1)(args, places, places)[1:],
    r"(nan)?median\.dim|mode": _found_at(1),
    # The others are for PyTorch's own backward pass, and are partly left unset.
    r"_ctc_loss|_?embedding_bag(_forward_only)?": lambda _, first, *others: (first,),
    r"_linalg_solve_ex": lambda _, x, lu, pivots, info: (x, info),
    r"_linalg_det|_linalg_slogdet": lambda _, *results: results[:-2],
}


def invariants(call, arguments, results):
    for pattern, function in INVARIANTS.items():
        if re.fullmatch(rf"aten::({pattern})([._]\w+)?", call.name):
            return list(function(arguments[0], *tree_leaves(results)))
    return tree_leaves(results)


def _parts(value):
    t = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.complex128)
    t = t.detach().to_dense().resolve_conj().resolve_neg()
    return torch.view_as_real(t) if t.is_complex() else t


def _is_close(got, want, dtype, normwise, slack=0):
    if not want.is_floating_point():
        return torch.equal(got, want)
    got, want = got.double(), want.double()
    rtol, atol = TOLERANCE[dtype]
    largest = want.nan_to_num(0, 0, 0).abs().max().item() if normwise and want.numel() else 0
    return torch.allclose(got, want, rtol, atol + rtol * largest + slack, equal_nan=True)


def assert_same_values(call, actual, expected, exact=None):
    """`exact` gives PyTorch's results in float64, which settle a difference in a narrower type."""
    normwise = torch.Tag.pointwise not in call.operator.tags
    for i, (result, answer) in enumerate(zip(actual, expected, strict=True)):
        got, want = _parts(result), _parts(answer)
        if got.shape == want.shape and _is_close(got, want, want.dtype, normwise):
            continue
        truth = exact() if exact and want.is_floating_point() and want.itemsize < 8 else None
        if truth and (best := _parts(truth[i])).shape == want.shape:
            errors = (want - best).abs().nan_to_num(0, 0, 0)
            if _is_close(got, best.to(want.dtype), want.dtype, normwise, 4 * errors.max().item() * normwise):
                continue
        worst = (
            (got.double() - want.double())
            .abs()
            .nan_to_num(1e300)
            .masked_fill((got == want) | (got.isnan() & want.isnan()), 0)
            .argmax()
        )
        ours, theirs = (t.flatten()[worst].item() for t in (got, want))
        raise Mismatch(f"element {worst} of result {i} is {ours}, not {theirs}")


def outlines(tree):
    return [(tuple(x.shape), str(x.dtype)[6:]) if hasattr(x, "shape") else type(x) for x in tree_leaves(tree)]


def assert_same_outlines(actual, expected):
    if outlines(actual) != outlines(expected):
        raise Mismatch(f"the results are {outlines(actual)}, not {outlines(expected)}")


def _sharing(results, arguments):
    def addresses(tree):
        return [t.data_ptr() - t.storage_offset() * t.dtype.itemsize for t in tensors_in(tree) if t.numel()]

    return [[result == given for given in addresses(arguments)] for result in addresses(results)]


def _widened(leaf):
    dtype = getattr(leaf, "dtype", leaf)
    if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex):
        return leaf
    wide = torch.promote_types(dtype, torch.float64)
    return wide if leaf is dtype else leaf.to(wide)


class Answer:
    """What PyTorch makes of a call."""

    def __init__(self, call):
        self.call, self.after = call, copied(call.arguments)
        state = torch.get_rng_state()
        self.results = call.theirs(self.after)
        self.has_values = torch.equal(state, torch.get_rng_state()) and not UNSET.match(call.name)

    def comparable(self, results, after):
        written = tensors_in(after) if self.call.writes else []
        returned = {id(t) for t in tensors_in(results)}
        found = invariants(self.call, self.call.arguments, to_torch(results))
        return [x for x in found if x is not None] + to_torch([t for t in written if id(t) not in returned])

    def exact(self):
        wide = tree_map(_widened, copied(self.call.arguments))
        try:
            return self.comparable(self.call.theirs(wide), wide)
        except RuntimeError:
            return None

    def check(self, results, after):
        assert_same_outlines(results, self.results)
        if self.has_values:
            expected = self.comparable(self.results, self.after)
            assert_same_values(self.call, self.comparable(results, after), expected, self.exact)


def check_refusal(call, device):
    try:
        call.ours(copied(call.arguments, device))
    except REFUSALS:
        return
    raise Mismatch("PyTorch refuses the call, and Taper takes it")


def check_values(call, device):
    if call.raises:
        return check_refusal(call, device)
    answer, ours = Answer(call), copied(call.arguments, device)
    results = call.ours(ours)
    answer.check(results, ours)
    # Taper copies where PyTorch flips a flag. That counts against the entries whose whole job it is.
    is_lazy = any(t.is_conj() or t.is_neg() for t in tensors_in(answer.results))
    if (call.is_whole or not is_lazy) and _sharing(results, ours) != _sharing(answer.results, answer.after):
        raise Mismatch("the results share memory with other arguments than in PyTorch")


def check_compiled(call, device):
    """As a node of an optimized graph, and as a ref that was captured at other sizes."""
    if call.raises or "out" in call.arguments[1]:
        return
    answer, ours = Answer(call), copied(call.arguments, device)
    call.ours(copied(call.arguments, device))
    if (results := _C._run_compiled(call.name, *ours, 99)) is not NotImplemented:
        answer.check(results, ours)
    if not TABLE[call.name][2] or call.writes or "strided" in call.name:
        return
    ours = copied(call.arguments, device)
    larger = tree_map_only(taper.Tensor, lambda t: t.new_ones([n + 6 * (n > 1) for n in t.shape]), ours)
    if (results := _C._replay_ref(call.name, *larger, *ours)) is not NotImplemented:
        answer.check(results, ours)


def check_meta(call, _device):
    """Taper may ask for data only where PyTorch does, and must refuse what PyTorch refuses without data."""
    on_meta = tree_map_only(torch.device, lambda _: torch.device("meta"), call.arguments)
    refusal = _refusal(call, tree_map_only(torch.Tensor, lambda t: t.to("meta"), on_meta))
    if call.raises:
        return check_refusal(call, "meta") if refusal == _refusal(call, copied(call.arguments)) else None
    try:
        results = call.ours(copied(on_meta, "meta"))
    except taper.Error as error:
        if refusal and "meta tensor has none" in str(error):
            return None
        raise
    return assert_same_outlines(results, Answer(call).results)


def _refusal(call, arguments):
    try:
        call.theirs(arguments)
    except Exception as error:
        return repr(error)
    return None


def _is_inexact(leaf):
    return hasattr(leaf, "shape") and (leaf.dtype.is_floating_point or leaf.dtype.is_complex)


def _gradients(library, call, arguments, places, counted=None):
    """For fixed weights on the results that PyTorch differentiates, which are returned too."""
    leaves, structure = pytree.tree_flatten(arguments)
    inputs = [leaves[i].detach().requires_grad_() for i in places]
    for i, t in zip(places, inputs):
        leaves[i] = t.clone() if call.writes else t
    arguments = pytree.tree_unflatten(leaves, structure)
    results = invariants(call, arguments, (call.theirs if library is torch else call.ours)(arguments))
    if counted is None:
        counted = [i for i, t in enumerate(results) if getattr(t, "requires_grad", False)]
    total = 0
    for i in counted:
        real = library.view_as_real(results[i].resolve_conj()) if results[i].is_complex() else results[i]
        total = (
            total
            + (
                real * (library.arange(real.numel(), dtype=library.float64) * 0.7 + i).cos().view(real.shape)
            ).sum()
        )
    if not getattr(total, "requires_grad", False):
        return [library.zeros_like(t) for t in inputs], counted
    return library.autograd.grad(total, inputs, materialize_grads=True), counted


def check_gradients(call, device):
    if call.raises or not Answer(call).has_values:
        return

    def theirs(places):
        try:
            return _gradients(torch, call, copied(call.arguments), places)
        except (RuntimeError, NotImplementedError):  # It has no gradient for one of these.
            return None

    places = [i for i, leaf in enumerate(tree_leaves(call.arguments)) if _is_inexact(leaf)]
    if not (answer := places and theirs(places)):
        places = [i for i in places if theirs([i])]
    if answer := answer or (places and theirs(places)):
        grads, _ = _gradients(taper, call, copied(call.arguments, device), places, answer[1])
        assert_same_outlines(grads, answer[0])
        assert_same_values(call, to_torch(grads), answer[0])
