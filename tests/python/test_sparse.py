"""Sparse tensors beside PyTorch's."""

import pytest
import torch

import taper
from oracle import assert_same_in_both, data
from snippets import assert_alike, check_both_refuse, check_line, lines, run

# `u` is out of order, has an entry twice, and has an empty row. `h` has a dense dimension.
SETUP = """
I = t.tensor([[3, 0, 1, 3, 0, 3], [2, 4, 1, 0, 4, 4]])
v = data(6, grad=True)
u = t.sparse_coo_tensor(I, v.detach(), (4, 5))
a, d = u.coalesce(), u.to_dense()
c = a.to_sparse_csr()
b = data(4, 5, seed=1).relu().to_sparse()
h = t.sparse_coo_tensor(I, data(6, 2), (4, 5, 2))
cube = data(2, 3, 5, seed=2).relu().to_sparse()
X, Y, Z = data(5, 3, seed=3, grad=True), data(4, 3, seed=4, grad=True), data(4, 5, seed=5, grad=True)
live = t.sparse_coo_tensor(I, v, (4, 5))

def with_gradients(result, *inputs):
    dense = result.to_dense()
    return result, t.autograd.grad((dense * data(*dense.shape, seed=9)).sum(), inputs, retain_graph=True)
"""

CREATION = """
u, u._indices(), u._values(), u._nnz(), u.is_coalesced(), a.is_coalesced(), a.indices(), a.values(), d
u.shape, u.size(1), u.dim(), u.ndim, u.numel(), len(u), u.dtype, u.device, u.is_cuda,
  isinstance(u, t.Tensor), t.is_tensor(u)
[(s.is_sparse, s.is_sparse_csr, s.layout, s.sparse_dim(), s.dense_dim())
  for s in (u, c, h, d, a.to_sparse_csc())]
c.crow_indices(), c.col_indices(), c.values(), c._nnz(), c.to_dense(), c.t().ccol_indices(),
  c.t().row_indices()
t.sparse_coo_tensor([[0, 2], [1, 0]], [3, 4]), t.sparse_coo_tensor(size=(2, 3)),
  t.sparse_coo_tensor([[1, 1]], [True, True])
t.sparse_coo_tensor(np.array([[0, 1], [1, 2]], np.int32), t.ones(2), (3, 3), dtype=t.int64)
t.sparse_coo_tensor(a.indices(), a.values(), a.shape, is_coalesced=True).is_coalesced()
t.sparse_coo_tensor([[10**12, 5, 10**12], [1, 0, 1]], [1.0, 2, 3], (2 * 10**12, 2)).coalesce()
t.sparse.FloatTensor(I, v.detach(), t.Size((4, 5))), t.sparse.LongTensor(2, 3),
  t.sparse.DoubleTensor(I, v.detach().double())
t.sparse_csr_tensor([0, 2, 2, 3], [0, 3, 1], [1.0, 2, 3]),
  t.sparse_csc_tensor([0, 1, 3], [2, 0, 1], [1, 2, 3], (4, 2))
s = t.sparse_csr_tensor(c.crow_indices().int(), c.col_indices().int(), c.values(), (4, 5)); s, s.to_dense(),
  s @ X
t.sparse_compressed_tensor([0, 1], [2], [1.0], (1, 3), layout=t.sparse_csr, dtype=t.double)
d.to_sparse(), d.to_sparse(1), d.to_sparse_coo(), d.to_sparse_csr(), d.to_sparse_csc(),
  d.to_sparse(layout=t.sparse_csr)
u.to_sparse_csr(), u.to_sparse_csc(), c.to_sparse(), c.to_sparse_csc(), c.t().to_sparse_csr(),
  c.t().to_sparse_coo()
h.coalesce(), h.to_dense(), cube.to_dense(), d[0, 4].to_sparse().to_dense(), (d * 0).to_sparse(), d.to_dense()
t.crow_indices_copy(c), t.col_indices_copy(c),
  t.ccol_indices_copy(c.t()),
  t.row_indices_copy(c.t())
u.double(), c.to(t.half), u.to("cpu") is u, u.cpu(), u.long(),
  u.type(t.double)
u.clone(), c.clone(), live.detach(), t.zeros_like(u), t.zeros_like(c), copy.deepcopy(u)
[pickle.loads(pickle.dumps(s)) for s in (u, c, c.t(), h, a)]
Z.sparse_mask(a), Z.detach().sparse_mask(c), Z.detach().sparse_mask(u)
m = nn.Module(); m.register_buffer("adj", u); m.double().to("cpu"); n = copy.deepcopy(m); n.adj.mul_(2);
  m.load_state_dict(n.state_dict()); m.adj, n.adj
"""

ARITHMETIC = """
u * 2, 0.5 * c, u / 4, -u, -c, u * t.tensor(3.0), t.mul(u, 2), u.long() * 0.5,
  t.div(a * 5, 2, rounding_mode="floor")
u * Z.detach(), Z.detach() * a, a * Y.detach()[:, :1], a * X.detach()[:, 0], c * Z.detach(),
  (u * b).to_dense(),
  c * b.to_sparse_csr()
u + b, u - b, t.add(u, b, alpha=2), a + a, c + b.to_sparse_csr(), d + u, d - u,
  d + c, h + h, t.eye(4, 5) + u.long()
u.abs(), t.relu(a), u.pow(2), a**3, t.sqrt(a.abs()), c.tanh(), u.sign(), u.isnan()
u.mul_(2), a.div_(2), b.add_(u), d.add_(u, alpha=2), c.mul_(3), h.zero_(), cube.neg_()
d += u; u *= 2; a -= b; d, u, a
u.t(), c.t(), u.T, c.mT, cube.transpose(0, 2), cube.permute(1, 2, 0), h.transpose(0, 1), u.t().t(),
  t.transpose(u, -1, 0)
u.index_select(0, t.tensor([3, 3, 2, 0])), u.index_select(1, t.tensor([4, 0])),
  h.index_select(2, t.tensor([1]))
u[3], u[0, 4], u[-2], cube[1], cube.select(2, 1), h[0, 4], h.select(2, 1)
t.cat([u, b]), t.cat([u, b], 1)
t.sparse.sum(u), t.sparse.sum(u, 1), t.sparse.sum(u, 0), t.sparse.sum(u, (0, 1)), t.sparse.sum(u.long(), -1)
t.sparse.sum(h, 2), t.sparse.sum(h, (0, 1)), t.sparse.sum(h, (1, 2)), t.sparse.sum(cube, 1),
  t.sparse.sum(u, dtype=t.double)
u.sum(), c.sum(), u.sum(1), u.sum(0, keepdim=True), c.sum(1, keepdim=True), c.sum(0, keepdim=True),
  t.sum(u, dim=1)
[t.sparse.softmax(s, dim) for s in (u, h, cube) for dim in range(s.ndim)],
  t.sparse.softmax(u * 1000, -1, dtype=t.double)
[t.sparse.log_softmax(s, dim) for s in (u, h) for dim in range(s.ndim)]
"""

PRODUCTS = """
[with_gradients(f(s, X), X) for s in (u, a, c, a.to_sparse_csc())
  for f in (t.mm, t.spmm, t.sparse.mm, t.matmul)]
with_gradients(u @ X, X), with_gradients(Y.t() @ u, Y), with_gradients(u.t() @ Y, Y),
  with_gradients(Y.t().mm(c), Y)
u @ X.detach()[:, 0], t.mv(c, X.detach()[:, 0]), t.dsmm(u, X), u.double() @ X.double(),
  u.long() @ (X * 9).long()
(u * 1j) @ (X * 2j).detach(), t.zeros_like(u) @ X, u @ X[:, :0], t.sparse.mm(Z, X)
with_gradients(t.sparse.mm(live, X), v, X)
with_gradients(t.sparse.mm(live.t(), Y), v, Y)
with_gradients(t.sparse.addmm(Y, live, X, beta=0.5, alpha=2), Y, v, X)
with_gradients(t.addmm(Y[0], c, X), Y, X), t.addmm(Y * math.nan, u, X, beta=0)
with_gradients(F.linear(u, X.t(), Y[0]), X, Y)
with_gradients(t.bmm(cube, X.expand(2, 5, 3)), X)
[with_gradients(t.sparse.mm(c, X, how), X) for how in ("sum", "mean", "amax", "amin")]
t.sparse.mm(u, b.t()), (c @ b.t().to_sparse_csr()).to_dense(), with_gradients(t.sparse.mm(live, b.t()), v)
with_gradients(t.sparse.sampled_addmm(c, Y, X.t(), beta=0.5, alpha=2), X, Y),
  t.sparse.sampled_addmm(c, Y, X.t(), beta=0)
X = X.detach(); t.hspmm(u, X), t.hsmm(u, X), t.smm(u, X), u.smm(X)
X, s = X.detach(), Y.detach().relu().to_sparse(); t.sspaddmm(s, u, X, beta=2, alpha=3), s.sspaddmm(u, X),
  t.saddmm(s, u, X)
u @ X; u._indices()[1, 0] = 3; u @ X
"""

GRADIENTS = """
with_gradients(live, v), live.is_leaf, live.grad_fn is None, with_gradients(live.coalesce().values(), v)
with_gradients(live * 3, v), with_gradients(t.sparse.sum(live, 1), v), with_gradients(t.sparse.sum(live), v)
with_gradients(t.sparse.softmax(live, 1), v), with_gradients(t.sparse.log_softmax(live, 0), v)
with_gradients(Z.relu().to_sparse(), Z), with_gradients(Z.sparse_mask(a), Z), with_gradients(Z + live, Z, v)
s = a.requires_grad_(); (t.sparse.mm(s, X) * Y).sum().backward(); s.grad, s.is_leaf
s = u.requires_grad_(); (t.sparse.mm(s, X) * Y).sum().backward(); s.grad
s = t.sparse_coo_tensor(I, v.detach(), (4, 5), requires_grad=True); with_gradients(t.sparse.mm(s, X), s, X)
s = c.requires_grad_(); (t.sparse.mm(s, X, "sum") * Y).sum().backward(); s.grad
(g,) = t.autograd.grad(t.sparse.mm(u, X).pow(2).sum(), X, create_graph=True); with_gradients(g, X)
"""


@pytest.mark.parametrize("line", lines(CREATION + ARITHMETIC + PRODUCTS + GRADIENTS))
def test_call(line):
    check_line(line, SETUP)


BOTH_REFUSE = """
u.values()
u.indices()
c.indices()
a.crow_indices()
d.coalesce()
u + 1
u + b.t()
u / u
u @ Y
u @ X.double()
h @ X
u.exp()
u.view(20)
u.numpy()
u.tolist()
u[1:]
u[4]
u.index_select(0, t.tensor([4]))
h.transpose(0, 2)
cube.to_sparse_csr()
t.sparse.sum(u, (0, 0))
t.sparse.softmax(u.long(), 1)
t.sparse.mm(c, X, "prod")
t.sparse.sampled_addmm(c, X, Y.t())
t.sparse_coo_tensor(I, v, (4,))
t.sparse_coo_tensor(I, v[:5], (4, 5))
t.sparse_coo_tensor(I, v, (3, 5), check_invariants=True)
t.sparse_coo_tensor(I - 1, v, (4, 5), check_invariants=True)
t.sparse_coo_tensor(I, v, (4, 5), is_coalesced=True, check_invariants=True)
t.sparse_csr_tensor([0, 2, 1], [0], [1.0], (2, 2), check_invariants=True)
t.sparse_csr_tensor([0, 1], [2], [1.0], (1, 2), check_invariants=True)
a.requires_grad_().mul_(2)
"""


@pytest.mark.parametrize("line", lines(BOTH_REFUSE))
def test_refusal(line):
    check_both_refuse(line, SETUP)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("t.cumsum(u, 0)", r"cumsum does not take a sparse tensor. Convert it with to_dense\(\) first"),
        ("t.stack([u, u])", "stack does not take a sparse"),
        ("u == u", "does not take a sparse"),
        ("u.stride()", "stride does not take a sparse"),
        ("t.zeros(2, layout=t.sparse_coo)", "makes only dense tensors"),
        ("t.mm(u, X, out=Y)", "with `out` does not take a sparse"),
        ("t.sparse_coo_tensor(I, v, (4, 4))", "index 4 is out of range for dimension 1"),
        ("t.sparse_coo_tensor(I, v, (4, 4), check_invariants=False) @ Y", "index 4 is out of range"),
        ("t.sparse_coo_tensor(I, v, (3, 5), check_invariants=False) @ X", "index 3 is out of range"),
        ("t.sparse_csr_tensor([0, 9], [0], [1.0], (1, 5), check_invariants=False) @ d[0]", "offsets"),
    ],
)
def test_what_only_taper_refuses_is_named(line, message):
    with pytest.raises(taper.Error, match=message):
        run(line, taper, SETUP)


def test_every_member_of_a_sparse_tensor_works_or_refuses():
    for name in dir(taper.Tensor):
        if name.startswith("_"):
            continue
        tensor = taper.eye(2).to_sparse()
        try:
            member = getattr(tensor, name)
            if callable(member):
                member()
        except (taper.Error, TypeError, IndexError) as error:
            assert "incompatible function arguments" not in str(error), name


def test_compressed_rows_may_be_out_of_order_and_repeat():
    """PyTorch asks for sorted, distinct columns, and leaves the rest undefined."""
    matrix = taper.sparse_csr_tensor([0, 3, 3], [2, 0, 2], [1.0, -2, -4])
    assert matrix.abs().to_dense().tolist() == [[2, 0, 3], [0, 0, 0]]
    assert (matrix @ taper.ones(3)).tolist() == [-5, 0]


def test_function_transforms_see_through_a_product():
    line = "x = X.detach(); t.func.jacfwd(u.mm)(x), t.func.jacrev(c.mm)(x), t.func.vmap(u.mv)(x.t())"
    dense = line.replace("u.m", "d.m").replace("c.mm", "d.mm")
    assert_alike(run(line, taper, SETUP), run(dense, torch, SETUP))


def test_copies_of_parts():
    """PyTorch has no kernels for these, so they are compared with its views."""
    expected = run("a.indices(), a.values(), c.values(), c.clone()", torch, SETUP)
    line = "t.indices_copy(a), t.values_copy(a), t.values_copy(c), copy.deepcopy(c)"
    assert_alike(run(line, taper, SETUP), expected)


def test_a_module_with_a_sparse_buffer_saves_and_loads(tmp_path):
    line = "m = nn.Module(); m.register_buffer('coo', u); m.register_buffer('csr', c); m"
    taper.save(run(line, taper, SETUP).state_dict(), tmp_path / "state.pt")
    assert_alike(taper.load(tmp_path / "state.pt"), run(line, torch, SETUP).state_dict())


def edges_of(t, nodes, count):
    edges = (data(t, 2, count).abs() * nodes / 3).long() % nodes
    return t.cat([edges, t.arange(nodes).expand(2, -1)], 1)


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_convolutional_network_trains_as_in_pytorch(layout, compiled):
    def script(t):
        edges = edges_of(t, 700, 9000)
        adjacency = t.sparse_coo_tensor(edges, t.ones(edges.shape[1]), (700, 700)).coalesce()
        scale = t.sparse.sum(adjacency, 1).to_dense().rsqrt()
        adjacency = (adjacency * scale[:, None] * scale).to_sparse(layout=getattr(t, layout))
        features, labels = data(t, 700, 20), t.arange(700) % 7
        weights = [data(t, 20, 150, seed=1, grad=True), data(t, 150, 7, seed=2, grad=True)]
        optimizer = t.optim.SGD(weights, 0.05)

        def loss():
            hidden = t.spmm(adjacency, features @ weights[0]).tanh()
            return t.nn.functional.cross_entropy(adjacency @ (hidden @ weights[1]), labels)

        forward = t.compile(loss) if compiled and t is taper else loss
        losses = []
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(forward())
            losses[-1].backward()
            optimizer.step()
        return losses, weights

    assert_same_in_both(script)


def test_graph_attention_has_pytorchs_gradients():
    def script(t):
        edges = edges_of(t, 300, 4000)
        features, attention = data(t, 300, 33, grad=True), data(t, 33, 2, seed=1, grad=True)
        scores = features @ attention
        weights = t.sparse_coo_tensor(edges, (scores[edges[0], 0] + scores[edges[1], 1]).tanh(), (300, 300))
        result = t.sparse.mm(t.sparse.softmax(weights, 1), features)
        return result, t.autograd.grad(result.sin().sum(), (features, attention))

    assert_same_in_both(script, atol=1e-3)


def test_the_number_of_threads_changes_no_bit():
    edges = edges_of(taper, 2000, 80_000)
    values, dense = data(taper, edges.shape[1], grad=True), data(taper, 2000, 40, grad=True)
    results = []
    before = taper.get_num_threads()
    for threads in (1, 3):
        taper.set_num_threads(threads)
        product = taper.sparse_coo_tensor(edges, values) @ dense
        results.append((product, *taper.autograd.grad(product.square().sum(), (values, dense))))
    taper.set_num_threads(before)
    assert all(map(taper.equal, *results))
    assert torch.from_dlpack(results[0][0].detach()).abs().sum() > 0
