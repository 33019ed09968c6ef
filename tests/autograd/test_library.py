"""Operators that users define."""

import numpy as np
import pytest
import torch

import taper
from oracle import data, save, to_taper, to_torch


def define_scale(library):
    @library.library.custom_op("tests::scale", mutates_args=(), schema="(Tensor x, float by=2.) -> Tensor")
    def scale(x, by=2.0):
        return x * by

    scale.register_fake(lambda x, by=2.0: library.empty_like(x))
    scale.register_autograd(
        lambda ctx, grad: (grad * ctx.by, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "by", inputs[1]),
    )
    return scale


def test_an_archive_loads_once_its_operator_is_defined(tmp_path):
    scale, x = define_scale(torch), data(torch, 3, 4, grad=True)

    def model(x):
        return scale(scale(x.sin(), 3.0) + 1).cos()

    path = save(tmp_path / "m.pt2", model, x.detach(), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    with pytest.raises(taper.Error, match=r"tests(::|\.)scale"):
        taper.load(path)
    define_scale(taper)
    for optimize in (True, False):
        program, ours = taper.load(path, optimize=optimize), to_taper(x.detach())
        torch.testing.assert_close(to_torch(program(ours[:2])), model(x[:2]))
        assert program(ours.to("meta")).shape == (3, 4)
        grads = taper.autograd.grad(program(ours.requires_grad_()).sum(), ours)
        torch.testing.assert_close(to_torch(grads), torch.autograd.grad(model(x).sum(), x))


def test_a_schema_is_inferred_and_a_kernel_may_use_numpy():
    @taper.library.custom_op("tests::ends", mutates_args=())
    def ends(
        xs: list[taper.Tensor], bias: taper.Tensor | None = None, *, count: int = 1
    ) -> tuple[taper.Tensor, taper.Tensor]:
        joined = np.concatenate([x.numpy() for x in xs]) + (0 if bias is None else bias.numpy())
        return joined[:count], joined[-count:]

    xs = [taper.arange(2), taper.arange(5, 8)]
    assert [t.tolist() for t in ends(xs)] == [[0], [7]]
    assert [t.tolist() for t in taper.ops.tests.ends(xs, taper.tensor(1), count=2)] == [[1, 2], [7, 8]]
    with pytest.raises(taper.Error, match="no shape function"):
        ends([xs[0].to("meta")])
    with pytest.raises(TypeError):
        ends(xs, count="two")


def test_gradients_of_any_order():
    taper.library.define("tests::cube", "(Tensor x) -> Tensor")
    x = data(taper, 4).double().requires_grad_()
    with pytest.raises(taper.Error, match="no kernel"):
        taper.ops.tests.cube(x)
    taper.library.impl("tests::cube", "cpu", lambda x: x**3)
    with pytest.raises(taper.Error, match="no gradient"):
        taper.ops.tests.cube(x).sum().backward()
    taper.library.register_autograd(
        "tests::cube",
        lambda ctx, grad: grad * 3 * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    for function in (taper.ops.tests.cube, taper.compile(lambda x: taper.ops.tests.cube(x + 1) * 2)):
        assert taper.autograd.gradcheck(function, x) and taper.autograd.gradgradcheck(function, x)


def test_a_write_is_kept_and_in_order(tmp_path):
    def define(library):
        @library.library.custom_op("tests::bump", mutates_args=["x"], schema="(Tensor(a!) x) -> ()")
        def bump(x):
            x.add_(1)

        return bump

    def model(x):
        y = x * 2
        before = y.sin()
        bump(y)
        return before, y.sin()

    bump, x = define(torch), data(torch, 5)
    define(taper)
    torch.testing.assert_close(to_torch(taper.load(save(tmp_path / "m.pt2", model, x))(x)), model(x))


def test_a_result_never_shares_an_arguments_memory():
    same = taper.library.custom_op("tests::same", lambda x: x, mutates_args=(), schema="(Tensor x) -> Tensor")
    x = taper.zeros(2)
    same(x).add_(1)
    assert x.tolist() == [0, 0]


def test_a_kernels_exception_reaches_the_caller():
    broken = taper.library.custom_op(
        "tests::broken", lambda x: 1 / 0, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    with pytest.raises(ZeroDivisionError):
        broken(taper.zeros(2))
    few = taper.library.custom_op(
        "tests::few", lambda x: x, mutates_args=(), schema="(Tensor x) -> (Tensor, Tensor)"
    )
    with pytest.raises(taper.Error, match="returned 1 tensors"):
        few(taper.zeros(2))


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("aten::mine", "(Tensor x) -> Tensor"),
        ("bare", "(Tensor x) -> Tensor"),
        ("tests::a", "(Tensor x"),
        ("tests::a", "(Thing x) -> Tensor"),
        ("tests::a", "(Tensor x, Tensor x) -> Tensor"),
        ("tests::a", "(Tensor x, int n=two) -> Tensor"),
        ("tests::a", "(Tensor x) -> int"),
        ("tests::a", "(Tensor(a) x) -> Tensor(a)"),
        ("tests::a", ""),
    ],
)
def test_a_bad_schema_is_refused(name, schema):
    with pytest.raises(taper.Error, match="cannot define"):
        taper.library.define(name, schema)
