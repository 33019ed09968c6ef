"""A program as a tree of modules. Each change is made to the PyTorch model and to its program alike."""

import copy
import functools
import gc
import pickle
import threading
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import taper
import taper.export
from oracle import assert_close_to_largest, is_compiled, save, to_taper, to_torch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(4, 4, 1)
        self.bn2 = nn.BatchNorm2d(4, momentum=0.3)
        self.skip = nn.Identity()

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.skip(x)
        return self.relu(out)


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, stride=2)
        self.layer = nn.Sequential(Block(), nn.Identity(), Block())
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.fc = nn.Linear(4, 6)
        self.slot = nn.Identity()

    def forward(self, x):
        return self.slot(self.fc(self.flatten(self.pool(self.layer(self.stem(x))))))

    @staticmethod
    def inputs(size):
        return (torch.randn(size, 3, 7 + size, 9),)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.out = nn.Linear(8, 8)

    def forward(self, x, mask):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return self.out(mixed.transpose(1, 2).reshape(batch, length, 8))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        wide = x.to(torch.float32)
        return self.weight * (wide * wide.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)


class Halves(nn.Module):
    """It does something in training mode that no flag could turn on, and leaves no node in eval mode."""

    def forward(self, x):
        return x * 0.5 if self.training else x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm()
        self.attention = Attention()
        self.path = Halves()

    def forward(self, x, mask):
        return x + self.path(self.attention(self.norm(x), mask))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.twice = self.again = nn.Linear(8, 8)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, mask):
        x = self.embed(ids)
        mask = mask.to(x.device, torch.bool)[torch.arange(ids.size(0))]
        for layer in self.layers[1:]:
            x = layer(x, mask)
        return self.head(self.again(self.twice(self.twice(x))))

    @staticmethod
    def inputs(size):
        return torch.randint(11, (size, 2 * size - 3)), torch.arange(2 * size - 3).expand(size, -1) != 1


# In the examples, the batch is as large as the length, so that mixing the two up would show.
DYNAMIC = {Images: [(0, 2)], Tokens: [(0, 1), (0, 1)]}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Returns a new copy of a model, and its program: with both modes, or from torch.export alone."""
    folder = tmp_path_factory.mktemp("tree")

    @functools.cache
    def export(kind, how):
        torch.manual_seed(0)
        model = kind().eval()
        path = folder / f"{kind.__name__}-{how}.pt2"
        if how == "both":
            taper.export.module(model, *kind.inputs(3), path=path, dynamic=DYNAMIC[kind])
            return model, path
        shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in DYNAMIC[kind]]
        model.train(how != "eval")
        save(path, model, *kind.inputs(3), dynamic_shapes=shapes, decompose=how == "decomposed")
        return model.eval(), path

    def fresh(kind, how="both"):
        model, path = export(kind, how)
        torch.manual_seed(1)
        return copy.deepcopy(model), taper.load(path).requires_grad_().eval()

    return fresh


def change_both(change, model, program):
    """New modules start from PyTorch's weights."""
    change(torch, model)
    change(taper, program)
    assert list(program.state_dict().keys() - model.state_dict().keys()) == []
    program.load_state_dict(to_taper(model.state_dict()))
    assert sorted(dict(program.named_parameters())) == sorted(dict(model.named_parameters()))


def assert_same_results(program, model, inputs):
    with torch.no_grad(), taper.no_grad():
        assert_close_to_largest(program(*to_taper(inputs)), model(*inputs))


def assert_same_steps(program, model, make_inputs):
    optimizers = [lib.optim.SGD(m.parameters(), lr=0.05) for lib, m in ((torch, model), (taper, program))]
    for size in (3, 5):
        inputs = make_inputs(size)
        for m, optimizer, given in zip((model, program), optimizers, (inputs, to_taper(inputs))):
            optimizer.zero_grad()
            m(*given).tanh().square().mean().backward()
            optimizer.step()
    for name, expected in model.state_dict().items():
        torch.testing.assert_close(
            to_torch(program.state_dict()[name]), expected, rtol=1e-3, atol=1e-4, msg=name
        )


def own_head(lib):
    class Head(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = lib.nn.BatchNorm1d(4)
            self.linear = lib.nn.Linear(2, 3)

        def forward(self, x):
            halves = self.linear(self.norm(x).reshape(x.shape[0] * 2, 2)).view(x.size(0), -1)
            return halves + lib.tensor([1.0] * 6) / x.size(0) if self.training else halves.relu_()

    return Head()


def new_head(lib, m):
    m.fc = lib.nn.Linear(m.fc.in_features, 2)


def head_around_the_old(lib, m):
    m.fc = lib.nn.Sequential(lib.nn.Dropout(0.0), m.fc, lib.nn.GELU(), lib.nn.Linear(m.fc.out_features, 3))


def filled_slot(lib, m):
    m.slot = lib.nn.Linear(6, 2)


def no_head(lib, m):
    m.fc = lib.nn.Identity()


def head_of_a_users_class(lib, m):
    m.set_submodule("fc", own_head(lib))


def wider_pool(lib, m):
    m.pool = lib.nn.AdaptiveMaxPool2d(2)
    m.fc = lib.nn.Linear(16, 2)


def pool_of_another_rank(lib, m):
    m.pool = lib.nn.Sequential(lib.nn.Flatten(2), lib.nn.AdaptiveAvgPool1d(3))
    m.fc = lib.nn.Linear(12, 2)


def wider_block(lib, m):
    m.layer[0].conv1 = lib.nn.Conv2d(4, 6, 1)
    m.layer[0].bn1 = lib.nn.GroupNorm(2, 6)
    m.layer[0].conv2 = lib.nn.Conv2d(6, 4, 1)


def other_activation(lib, m):
    m.layer[2].relu = lib.nn.SiLU()


def longer_sequential(lib, m):
    m.layer[1] = lib.nn.Tanh()
    m.layer.append(lib.nn.Conv2d(4, 4, 1))


def shorter_sequential(lib, m):
    m.layer = m.layer[:1]


def new_options(lib, m):
    m.stem.stride = (1, 1)
    m.layer[0].bn1.momentum = 0.5
    m.layer[0].conv1.bias = lib.nn.Parameter(lib.zeros(4))


def new_weights(lib, m):
    m.fc.weight = lib.nn.Parameter(lib.eye(2, 4))
    m.fc.bias = lib.nn.Parameter(lib.zeros(2))


def weight_norm(lib, m):
    lib.nn.utils.parametrizations.weight_norm(m.fc)


def untied_head(lib, m):
    m.head = lib.nn.Linear(8, 5)


def untied_embedding(lib, m):
    m.embed = lib.nn.Embedding(20, m.embed.embedding_dim)


def one_name_of_a_shared_module(lib, m):
    m.twice = lib.nn.Tanh()


def other_norms(lib, m):
    for layer in m.layers:
        layer.norm = lib.nn.LayerNorm(8)


def layers_of_other_kinds(lib, m):
    class Recurrent(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = lib.nn.LSTM(8, 8, batch_first=True)

        def forward(self, x):
            return self.lstm(x)[0]

    m.layers[1].norm = lib.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    m.layers[2].norm = Recurrent()


def wrapped_attention(lib, m):
    class Scaled(lib.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x, mask):
            return self.inner(x, mask) * 2

    m.layers[2].attention = Scaled(m.layers[2].attention)


def swapped_layers(lib, m):
    m.layers = lib.nn.ModuleList([m.layers[0], m.layers[2], m.layers[1]])


CHANGES = [
    *(
        (Images, "both", change)
        for change in (new_head, filled_slot, head_around_the_old, no_head, head_of_a_users_class)
    ),
    *(
        (Images, "both", change)
        for change in (wider_pool, pool_of_another_rank, wider_block, other_activation)
    ),
    *(
        (Images, "both", change)
        for change in (longer_sequential, shorter_sequential, new_options, new_weights)
    ),
    (Images, "both", weight_norm),
    *((Images, how, wider_block) for how in ("eval", "training", "decomposed")),
    *((Tokens, "both", change) for change in (untied_head, untied_embedding, one_name_of_a_shared_module)),
    *(
        (Tokens, "both", change)
        for change in (other_norms, layers_of_other_kinds, wrapped_attention, swapped_layers)
    ),
]


@pytest.mark.parametrize(("kind", "how", "change"), CHANGES)
def test_a_changed_program_runs_trains_and_saves(exported, tmp_path, kind, how, change):
    model, program = exported(kind, how)
    change_both(change, model, program)
    assert_same_steps(program.train(), model.train(), kind.inputs)
    program.eval(), model.eval()
    program.save(tmp_path / "m.taper")
    program.save(tmp_path / "m.pt2")
    saved = taper.load(tmp_path / "m.taper")
    for size in (3, 4):
        inputs = kind.inputs(size)
        for other in (program, saved, taper.load(tmp_path / "m.pt2").eval()):
            assert_same_results(other, model, inputs)
    assert sorted(saved.state_dict()) == sorted(model.state_dict())
    assert dict(saved.named_modules()).keys() == dict(model.named_modules()).keys()
    in_pytorch = torch.export.load(tmp_path / "m.pt2").module()
    if how in ("both", "eval"):
        assert_close_to_largest(to_taper(in_pytorch(*inputs).detach()), model(*inputs).detach())
    assert_same_steps(saved.requires_grad_().train(), model.train(), kind.inputs)


@pytest.mark.parametrize("how", ["both", "eval", "decomposed"])
def test_the_tree_is_that_of_the_model(exported, tmp_path, how):
    model, program = exported(Images, how)
    program.save(tmp_path / "m.taper")
    for tree in (program, taper.load(tmp_path / "m.taper"), taper.quantize(program, "int8-weight")):
        assert [name for name, _ in tree.named_modules()] == [name for name, _ in model.named_modules()]
        assert [name for name, _ in tree.named_children()] == [
            "stem",
            "layer",
            "pool",
            "flatten",
            "fc",
            "slot",
        ]
        assert (type(tree.layer[-1]).__name__, len(tree.layer)) == ("Block", 3)
        assert (tree.fc.in_features, tree.fc.out_features) == (4, 6)
        assert (tree.stem.in_channels, tree.stem.kernel_size, tree.stem.stride) == (3, (3, 3), (2, 2))
        assert tree.layer[0].conv1.bias is None and tree.get_submodule("layer.2.bn2").momentum == 0.3
        assert isinstance(tree.layer[0].bn1, taper.nn.BatchNorm2d) and type(tree.fc) == taper.nn.Linear  # noqa: E721
        assert "(fc): Linear(in_features=4, out_features=6, bias=True)" in repr(tree)
    assert program.fc.weight is dict(program.named_parameters())["fc.weight"]
    visited = []
    assert program.apply(visited.append) is program and len(visited) == len(list(model.modules()))
    assert not hasattr(program, "missing") and program


def test_stored_files_with_and_without_a_record_of_modules():
    data = Path(__file__).parents[1] / "data"
    with pytest.warns(UserWarning, match="saved in training mode"):
        program = taper.load(data / "packed-2-parts.taper")
    assert [(type(part).__name__, part.training) for part in program] == [
        ("BatchNorm2d", True),
        ("ReLU", True),
        ("BatchNorm2d", False),
    ]
    x = taper.randn(2, 4, 5, 5)
    older = taper.load(data / "packed-2-int8-dynamic.taper")
    expected = older(x)
    assert isinstance(older[0], taper.nn.Conv2d) and older[3].in_features == 32
    older[3] = taper.nn.Sequential(older[3], taper.nn.Tanh())
    assert_close_to_largest(older(x), to_torch(expected.tanh()))


def test_shared_modules_and_tied_weights(exported):
    model, program = exported(Tokens)
    assert program.twice is program.again and program.head.weight is program.embed.weight
    assert [name for name, _ in program.named_modules()] == [name for name, _ in model.named_modules()]
    calls = []
    program.again.register_forward_hook(lambda module, inputs, output: calls.append(output.shape))
    assert_same_results(program, model, Tokens.inputs(4))
    assert calls == [(4, 5, 8)] * 3


def frozen_norms(lib, m):
    m.train()
    for module in m.modules():
        if isinstance(module, lib.nn.BatchNorm2d):
            module.eval().requires_grad_(False)


def one_block_in_training(lib, m):
    m.layer[2].train()


def one_layer_in_eval(lib, m):
    m.train().layers[1].eval()


def one_layer_in_training(lib, m):
    m.layers[2].train()


def a_path_in_eval(lib, m):
    m.train().layers[2].path.eval()


@pytest.mark.parametrize(
    ("kind", "how", "change"),
    [
        *((Images, how, frozen_norms) for how in ("both", "eval", "training", "decomposed")),
        *((Images, how, one_block_in_training) for how in ("both", "eval")),
        *((Tokens, "both", change) for change in (one_layer_in_eval, one_layer_in_training, a_path_in_eval)),
    ],
)
def test_a_part_has_its_own_mode(exported, tmp_path, kind, how, change):
    model, program = exported(kind, how)
    change_both(change, model, program)
    assert_same_steps(program, model, kind.inputs)
    assert is_compiled()
    program.save(tmp_path / "m.taper")
    saved = taper.load(tmp_path / "m.taper")
    for other in (
        saved,
        saved.clone(),
        pickle.loads(pickle.dumps(saved)),
        program.clone(),
        copy.deepcopy(program),
    ):
        assert_same_results(other, copy.deepcopy(model), kind.inputs(4))
    assert_same_results(saved.train(), model.train(), kind.inputs(4))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(
            (Images, name)
            for name in ("", "stem", "layer", "layer.0", "layer.1", "layer.2.bn2", "layer.2.relu")
        ),
        *((Tokens, name) for name in ("embed", "layers.1", "layers.2.norm", "layers.2.attention")),
    ],
)
def test_hooks_see_and_change_what_they_do_in_pytorch(exported, tmp_path, kind, name):
    model, program = exported(kind)
    seen = {torch: [], taper: []}
    handles = []

    def add_hooks(lib, m):
        def before(module, inputs):
            return (inputs[0] * 2, *inputs[1:]) if inputs[0].is_floating_point() else None

        def after(module, inputs, output):
            assert module is part
            seen[lib] += [inputs[0].detach().clone(), output.detach().clone()]
            return output + 1

        part = m.get_submodule(name)
        handles.extend([part.register_forward_pre_hook(before), part.register_forward_hook(after)])

    change_both(add_hooks, model, program)
    assert_same_steps(program.train(), model.train(), kind.inputs)
    assert seen[torch]
    assert_close_to_largest(seen[taper], seen[torch])
    with pytest.raises(taper.Error, match="has a hook, which a graph cannot hold"):
        program.save(tmp_path / "m.taper")
    for handle in handles:
        handle.remove()
    assert_same_results(program, model, kind.inputs(4))


def test_a_backward_hook(exported):
    model, program = exported(Images)
    inputs = Images.inputs(3)
    gradients = []
    for m, given in ((model, inputs), (program, to_taper(inputs))):
        m.layer.register_full_backward_hook(lambda module, inner, outer: gradients.append((inner, outer)))
        m(*given).sum().backward()
    assert_close_to_largest(gradients[1], gradients[0])


@pytest.mark.parametrize("scheme", [None, "int8-dynamic"])
def test_parts_are_called_by_themselves(exported, scheme):
    model, program = exported(Tokens)
    tolerance = 0.05 if scheme else 1e-4
    program = taper.quantize(program, scheme) if scheme else program
    ids, mask = Tokens.inputs(5)
    x = torch.randn(5, 7, 8)
    for name, inputs in (("embed", [ids]), ("layers.1", [x, mask]), ("layers.2.attention.out", [x[0]])):
        expected = model.get_submodule(name)(*inputs).detach()
        assert_close_to_largest(program.get_submodule(name)(*to_taper(inputs)), expected, tolerance)
    with pytest.raises(TypeError, match=r"'layers.1' takes the 2 tensors that it read .* but was given 1"):
        program.layers[1](to_taper(x))
    with pytest.raises(taper.Error, match=r"'layers\.0' cannot be called by itself"):
        program.layers[0](*to_taper([x, mask]))


def test_parts_make_up_a_new_model(exported):
    model, program = exported(Images)
    features = nn.Sequential(*list(model.children())[:-2])
    parts = taper.nn.Sequential(*list(program.children())[:-2])
    del program
    assert_same_steps(parts.train(), features.train(), Images.inputs)


def test_a_program_inside_a_module_is_the_same_tree(exported):
    model, program = exported(Images)
    outer = taper.nn.Sequential(program, taper.nn.Tanh())
    change_both(new_head, model, outer[0])
    assert program.fc is outer[0].fc
    assert_same_steps(outer.train(), nn.Sequential(model, nn.Tanh()).train(), Images.inputs)


def test_a_new_first_layer_takes_other_inputs(exported, tmp_path):
    model, program = exported(Images)
    change_both(lambda lib, m: setattr(m, "stem", lib.nn.Conv2d(1, 4, 3)), model, program)
    with pytest.raises(taper.Error, match="call the program with one first"):
        program.save(tmp_path / "m.taper")
    inputs = (torch.randn(2, 1, 6, 9),)
    assert_same_results(program, model, inputs)
    program.save(tmp_path / "m.taper")
    assert_same_results(taper.load(tmp_path / "m.taper"), model, inputs)


def test_a_new_head_may_return_several_tensors(exported, tmp_path):
    class Heads(taper.nn.Module):
        def forward(self, x):
            return {"low": x[:, :1], "high": x[:, 1:]}

    _, program = exported(Images)
    program.slot = Heads()
    x = taper.randn(2, 3, 9, 9)
    results = program(x)
    program.save(tmp_path / "m.taper")
    assert list(results) == ["low", "high"]
    assert_close_to_largest(taper.load(tmp_path / "m.taper")(x), to_torch(list(results.values())))


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Linear(4, 8)
        self.halves = nn.Linear(4, 8)
        self.branch = nn.Linear(4, 4)
        self.blocks = nn.ModuleList([nn.Linear(4, 4)])
        self.unused = nn.Identity()

    def forward(self, x):
        rows, halves = self.rows(x), self.halves(self.blocks[0](x))
        chosen = torch.cond(x.sum() > 0, lambda t: self.branch(t), lambda t: t + 1, (x,))
        return rows.view(-1, rows.size(1)), halves[:, : halves.size(1) // 2], self.unused(chosen)


REFUSALS = [
    (
        lambda p: setattr(p, "rows", taper.nn.Linear(4, 16)),
        r"reshapes to \[-1, 8\], which was chosen for shape",
    ),
    (lambda p: setattr(p, "halves", taper.nn.Linear(4, 16)), "positions that were chosen for a size of 8"),
    (lambda p: p.blocks.__setitem__(0, taper.nn.Linear(4, 5)), "halves: .* Replace that module too"),
    (lambda p: p.blocks.append(taper.nn.ReLU()), "'blocks' has grown to 2 modules"),
    (lambda p: delattr(p, "rows"), "'rows' was removed, but the exported graph calls it"),
    (lambda p: setattr(p, "unused", taper.nn.ReLU()), "'unused' left no trace"),
    (lambda p: setattr(p, "branch", taper.nn.ReLU()), "'branch' is called inside torch.cond|reads 'branch"),
]


def test_changes_that_cannot_work_are_refused(tmp_path):
    path = save(tmp_path / "m.pt2", Fixed(), torch.randn(2, 4))
    for change, message in REFUSALS:
        program = taper.load(path)
        change(program)
        with pytest.raises(taper.Error, match=message):
            program(taper.randn(2, 4))
        with pytest.raises(taper.Error, match=message):
            program.save(tmp_path / "m.taper")
    with pytest.warns(UserWarning, match="its hook will not be called"):
        program.unused.register_forward_hook(print)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x * x.sum().item(), "depends on data"),
        (lambda self, x: x * x.size(0) ** 0.5, "depends on a dynamic size"),
        (lambda self, x: x + 1 if x.size(0) > 3 else x, "depends on a dynamic size"),
    ],
)
def test_a_module_that_no_graph_can_hold_runs_but_is_not_saved(exported, tmp_path, forward, message):
    _, program = exported(Images)
    program.fc = type("Head", (taper.nn.Module,), {"forward": forward})()
    assert program(taper.randn(2, 3, 9, 9)).shape == (2, 4)
    with pytest.raises(taper.Error, match=f"'fc' cannot be traced .*{message}"):
        program.save(tmp_path / "m.taper")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda program: pickle.loads(pickle.dumps(program))])
def test_a_copy_has_its_own_weights_and_the_same_changes(exported, duplicate):
    model, program = exported(Images)
    change_both(head_around_the_old, model, program)
    change_both(frozen_norms, model, program)
    before = copy.deepcopy(model)
    twin = duplicate(program)
    assert (
        isinstance(twin, taper.Program) and twin.stem.weight is dict(twin.named_parameters())["stem.weight"]
    )
    assert_same_steps(twin, model, Images.inputs)
    assert_same_results(program, before, Images.inputs(3))


@pytest.mark.parametrize("kind", [Images, Tokens])
def test_dtypes(exported, tmp_path, kind):
    model, program = exported(kind)
    change_both(new_head if kind is Images else untied_head, model, program)
    parameters = list(program.parameters())

    def inputs_of(dtype, size=4):
        return [t.to(dtype) if t.is_floating_point() else t for t in kind.inputs(size)]

    assert program.double() is program and all(a is b for a, b in zip(parameters, program.parameters()))
    assert {p.dtype for p in parameters} == {taper.float64}
    assert_same_steps(program.train(), model.double().train(), functools.partial(inputs_of, torch.float64))
    program.eval().save(tmp_path / "m.pt2")
    inputs = inputs_of(torch.float64)
    # Tokens computes its norms in float32, which the export cannot tell from the model's own dtype.
    tolerance = 1e-12 if kind is Images else 1e-5
    expected = model.eval()(*inputs).detach()
    assert_close_to_largest(program(*to_taper(inputs)), expected, tolerance)
    assert_close_to_largest(
        to_taper(torch.export.load(tmp_path / "m.pt2").module()(*inputs)), expected, tolerance
    )
    assert_same_results(program.float(), model.float(), inputs_of(torch.float32))
    inputs = inputs_of(torch.bfloat16)
    assert_close_to_largest(
        program.to(taper.bfloat16)(*to_taper(inputs)), model.bfloat16()(*inputs).detach(), 0.05
    )


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)
        self.fc = nn.Linear(4, 2)

    def forward(self, x):
        _, (hidden, _) = self.lstm(x)
        y = self.fc(hidden[0])
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))


def test_a_recurrent_layer_control_flow_and_a_second_program(tmp_path):
    model, x = Sequence(), torch.randn(2, 5, 3)
    program = taper.load(save(tmp_path / "m.pt2", model, x))
    output, (hidden, cell) = program.lstm(to_taper(x))
    assert_close_to_largest([output, hidden, cell], [t.detach() for t in tree_leaves(model.lstm(x))])
    change_both(lambda lib, m: setattr(m, "lstm", lib.nn.LSTM(3, 4, 2, batch_first=True)), model, program)
    model.fc = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
    program.fc = taper.load(save(tmp_path / "fc.pt2", model.fc, torch.randn(2, 4)))
    assert_same_results(program, model, [x])
    program.double().save(tmp_path / "m.taper")
    assert_same_results(taper.load(tmp_path / "m.taper"), model.double(), [x.double()])


def test_a_changed_program_under_other_features(exported, tmp_path):
    model, program = exported(Images)
    change_both(wider_block, model, program)
    change_both(new_head, model, program)
    inputs = Images.inputs(4)
    x, expected = to_taper(inputs[0]), model(*inputs).detach()
    assert_close_to_largest(taper.compile(program)(x), expected)
    assert_close_to_largest(taper.quantize(program, "int8-weight")(x), expected, 0.05)
    with taper.autocast("cpu"):
        assert_close_to_largest(program(x).float(), expected, 0.05)
    assert program(x.to("meta")).shape == (4, 2)
    zeros = {"fc.weight": taper.zeros(2, 4), "stem.bias": taper.zeros(4)}
    assert taper.func.functional_call(program, zeros, (x,)).equal(program.fc.bias.expand(4, 2))
    per_sample = taper.func.vmap(taper.func.grad(lambda image: program(image[None]).sum()))(x)
    assert_close_to_largest(per_sample, torch.func.grad(lambda images: model(images).sum())(inputs[0]))
    results = []
    threads = [threading.Thread(target=lambda: results.append(program(x))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close_to_largest(results, [expected] * 3)


def test_adapters_and_a_new_head(exported, tmp_path):
    model, program = exported(Images)
    change_both(new_head, model, program)
    stem, head_weight = program.stem, program.fc.weight
    taper.lora.add(program, ["conv2", "fc"], rank=2)
    assert program.stem is stem and program.fc.weight is head_weight and not head_weight.requires_grad
    assert program.fc.lora_A.weight.shape == (2, 4)
    assert_same_results(program, model, Images.inputs(3))
    program.fc.lora_B.weight.data.fill_(0.5)
    program.fc.bias.requires_grad_().data.add_(1)
    taper.lora.save(program, tmp_path)
    _, other = exported(Images)
    other.fc = taper.nn.Linear(4, 2)
    other.fc.weight.data.copy_(head_weight)
    x = taper.randn(2, 3, 9, 9)
    assert_close_to_largest(taper.lora.load(other, tmp_path)(x), to_torch(program(x)))
    assert_close_to_largest(taper.lora.merge(other).fc(taper.ones(4)), to_torch(program.fc(taper.ones(4))))
    assert not hasattr(other.fc, "lora_A")


def test_a_program_with_a_tree_is_freed_at_once(exported):
    _, program = exported(Images)
    new_head(taper, program)
    program(taper.randn(2, 3, 9, 9))
    references = [weakref.ref(item) for item in (program, program.stem, program.fc)]
    gc.disable()
    try:
        del program
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
