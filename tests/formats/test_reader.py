"""An archive, its inputs and its state mean what they mean in PyTorch."""

import collections
import dataclasses
import re
import threading
import time
import zipfile

import numpy as np
import pytest
import torch
from torch import nn, randn, tensor
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops.hints_wrap import hints_wrapper
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

import taper
from trial import (
    Net,
    call,
    check,
    check_gradient,
    command,
    export,
    load,
    or_refused,
    ours,
    same,
    theirs,
    warnings_of,
)

pytestmark = pytest.mark.usefixtures("scratch")


def test_a_write_under_no_grad_keeps_the_history():
    def f(x):
        y = x * 3
        with torch.no_grad():
            y.clamp_(-1, 1)
        return y + x

    check_gradient(f, tensor([0.1, 2.0]))


def test_a_parameter_clamped_under_no_grad_still_trains():
    def f(self, x):
        with torch.no_grad():
            self.gain.clamp_(0, 0.5)
        return x * self.gain

    x = tensor([1.0, 2.0])
    program = load(Net(f, gain=nn.Parameter(tensor([0.2, 0.9]))), x).requires_grad_()
    program(ours(x).requires_grad_()).sum().backward()
    same(theirs(dict(program.named_parameters())["gain"].grad), x)


def test_a_branch_that_reads_a_varying_size():
    def f(x):
        n = x.shape[0]
        return torch.cond(x.sum() > 0, lambda x: x / n, lambda x: x * n, (x,))

    same(call(load(f, torch.ones(4, 3), vary=[[0]]), torch.ones(5, 3)), torch.full((5, 3), 0.2))


def test_autocast_for_another_device_does_nothing():
    def f(x):
        with torch.autocast("mps", torch.float16):
            return x @ x.T

    check(f, torch.full((1, 3), 200.0))


@pytest.mark.parametrize("scale", [lambda n: 2**70 / n, lambda n: n / -(10**20)])
def test_a_size_divides_with_an_integer_past_64_bits(scale):
    def f(x):
        return (x * scale(x.shape[0])).abs().log()

    program, x = load(f, randn(3), vary=[[0]]), randn(5)
    same(call(program, x), f(x))


def test_a_guard_with_round():
    program = load(lambda x: x + 1 if round(x.shape[0] / 4, 1) > 1.5 else x - 1, torch.zeros(8), vary=[[0]])
    same(call(program, torch.zeros(12)), torch.ones(12))
    with pytest.raises(taper.Error):
        call(program, torch.zeros(2))


def test_guards_tell_a_nested_input_from_its_namesake():
    class Masked(nn.Module):
        def forward(self, image, image_mask):
            return image["mask"].sum() + (image_mask + 1 if image_mask.shape[0] % 2 == 0 else image_mask)

    auto, zeros = torch.export.Dim.AUTO, torch.zeros
    program = taper.load(
        export(Masked(), {"mask": zeros(6)}, zeros(4), dynamic_shapes=({"mask": {0: auto}}, {0: auto}))
    )
    assert program({"mask": zeros(5)}, zeros(2)).tolist() == [1, 1]
    with pytest.raises(taper.Error):
        program({"mask": zeros(6)}, zeros(5))


def test_outputs_have_their_keys_as_names():
    assert list(load(lambda x: {"logits": x * 2, "boxes": x.sigmoid()}, randn(2)).output_names) == [
        "logits",
        "boxes",
    ]


def test_int32_token_ids():
    """Where nothing is lost, an input is converted."""
    table = nn.Embedding(9, 2)
    same(theirs(load(table, tensor([1, 2]))(np.array([3, 4], np.int32))), table(tensor([3, 4])))


@pytest.mark.parametrize(
    "extra", [torch.__version__, np.array(["cat"]), b""], ids=["version", "names", "bytes"]
)
def test_a_checkpoint_with_harmless_extras(extra):
    torch.save({"w": torch.ones(2), "extra": extra}, "c.pt")
    assert taper.load_tensors("c.pt")["w"].tolist() == [1, 1]


def test_a_bare_tensor_as_the_commands_input():
    torch.save(randn(2, 4), "x.pt")
    assert command("run", export(nn.Linear(4, 3), randn(2, 4)), "--input", "x.pt").returncode == 0


def test_stochastic_depth_left_in_training_mode_is_noticed():
    from torchvision.ops import StochasticDepth

    path = export(nn.Sequential(nn.Linear(4, 4), StochasticDepth(0.5, "row")), randn(8, 4))
    assert any("training" in text for text in warnings_of(lambda: taper.load(path)))


def test_a_clone_has_its_own_running_statistics():
    x = randn(8, 4) + 3
    program = load(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), x)
    before, clone = call(program, x), program.clone().train()
    clone(x)
    same(call(program, x), before)
    clone.reset()
    assert not any(clone.state_dict()["1.running_mean"].tolist())


def test_a_call_during_a_write_leaves_no_stale_weights():
    program = load(nn.Linear(2048, 2048, bias=False), randn(2, 2048))
    x, weight = np.ones((2, 2048), "f4"), next(program.parameters())
    for value in 1, 2, 1, 2:
        stop = threading.Event()
        thread = threading.Thread(target=lambda stop=stop: [program(x) for _ in iter(stop.is_set, True)])
        source = taper.full((2048, 2048), float(value), dtype=taper.float64).t()
        thread.start(), time.sleep(0.01), weight.copy_(source), stop.set(), thread.join()
        assert (program(x).numpy() == 2048 * value).all()


def test_loading_weights_loosely_says_what_was_missing():
    layer = nn.Linear(4, 2)
    result = load(layer, randn(2, 4)).load_state_dict(
        {f"module.{k}": v for k, v in layer.state_dict().items()}, strict=False
    )
    assert sorted(result.missing_keys) == ["bias", "weight"]


def test_floats_are_not_truncated_into_int8_weights():
    program = load(nn.Linear(64, 8), randn(2, 64))
    small = taper.quantize(program, "int8-weight")
    with or_refused():
        small.load_state_dict(program.state_dict(), strict=False)
    assert small.state_dict()["weight"].numpy().any()


def test_empty_shows_nothing_of_another_program():
    x = torch.zeros(4096)
    secret, other = load(lambda x: (x * 2 + 1).cumsum(0), x), load(torch.empty_like, x)
    secret(torch.full((4096,), 777.0))
    assert 1555.0 * 101 not in other(x).tolist()


def writes_under_no_grad(x):
    y, z = x * 3, x * 5
    with torch.no_grad():
        y[0].mul_(z[1])
        same_z = z.add_(1).to(torch.float32)
        frozen = z * 2
        with torch.autocast("cpu", enabled=False), torch.enable_grad():
            live = z * 7
    return y * x + same_z + frozen * x + live


def test_no_grad_hides_only_what_it_computes():
    check_gradient(writes_under_no_grad, tensor([0.1, 2.0]))


def load_decomposed(function, *inputs, **options):
    torch.export.save(torch.export.export(Net(function), inputs).run_decompositions(), "m.pt2")
    return taper.load("m.pt2", **options)


def test_a_decomposed_detach_still_stops_the_gradient():
    x = ours(tensor([2.0, 3.0])).requires_grad_()
    load_decomposed(lambda x: x * x.detach(), randn(2))(x).sum().backward()
    assert x.grad.tolist() == [2, 3]


def test_a_decomposed_no_grad_block_refuses_the_gradients_that_it_hid():
    def f(x, y):
        with torch.no_grad():
            scale = x.sin()
        return scale * y

    x, y = taper.ones(2), taper.ones(2).requires_grad_()
    program = load_decomposed(f, randn(2), randn(2))
    program(x, y).sum().backward()
    same(theirs(y.grad), torch.ones(2).sin())
    with pytest.raises(taper.Error, match=r"gradient of 'inputs_0'.*no_grad.*approximate_training"):
        program(x.requires_grad_(), y)
    program.save("m.taper")
    with pytest.raises(taper.Error, match="no_grad"):
        taper.load("m.taper")(x, y)
    assert taper.load("m.taper", approximate_training=True)(x, y).requires_grad


def test_turning_off_another_devices_autocast_does_nothing():
    def f(x):
        with torch.autocast("cpu"), torch.autocast("mps", enabled=False):
            return x @ x.T

    check(f, randn(2, 3), rtol=0.01)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_map_that_reads_varying_sizes(optimize):
    def f(x, y):
        n = y.shape[0]
        return map_rows(lambda row, y: row * n + y.sum(), x, y)

    x, y = randn(5, 3), randn(7)
    same(call(load(f, randn(4, 3), randn(6), vary=[[0], [0]], optimize=optimize), x, y), f(x, y))


def test_subgraphs_and_hints():
    @torch.compiler.nested_compile_region
    def region(x):
        return x.sin(), x + 1

    def f(x):
        y = hints_wrapper(lambda a, b: a * b, (region(x)[0], x), {}, hints={"outer": True})
        return y + region(y)[1]

    x = randn(3)
    path = export(Net(f), x, strict=True)
    text = zipfile.ZipFile(path).read("m/models/model.json").decode()
    assert "invoke_subgraph" in text and "hints_wrapper" in text
    same(call(taper.load(path), x), (y := x.sin() * x) + y + 1)


@pytest.mark.parametrize("decompose", [False, True])
def test_a_model_prints_on_each_call(decompose, capfd):
    def f(x):
        for _ in range(2):
            torch.ops.aten._print("start\x1b")
        torch._higher_order_ops.print("{{{}}} {total:.2f} of {n}", "sum", total=x.sum(), n=x.shape[0])
        return x + 1

    exported = torch.export.export(Net(f), (randn(4),), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))
    torch.export.save(exported.run_decompositions() if decompose else exported, "m.pt2")
    capfd.readouterr()
    taper.load("m.pt2").save("m.taper")
    program = taper.load("m.taper")
    for _ in range(2):
        assert program(taper.ones(3)).tolist() == [2, 2, 2]
    assert capfd.readouterr().out == "start?\nstart?\n{sum} 3.00 of 3\n" * 2


def with_guard(guard):
    export(
        Net(lambda x: x + 1),
        torch.zeros(8, 2),
        path="plain.pt2",
        dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),),
    )
    with zipfile.ZipFile("plain.pt2") as source, zipfile.ZipFile("m.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(
                name, source.read(name).replace(b'"guards_code": []', f'"guards_code": ["{guard}"]'.encode())
            )
    return taper.load("m.pt2")


# A sample of each form that PyTorch's printer of guards has.
GUARDS = [
    "round(n / 8, 2) != 0.38 and round(n * 2.5, -1) < 30",
    "round(n / 2) % 2 == 0 or not (n > 5)",
    "math.floor(n / 3) + math.ceil(n / 4) - math.trunc(n / -5) > 6",
    "torch._sym_sqrt(torch.sym_float(n)) ** 3 < 20.0",
    "(((n // 2) % 3) if n > 4 else 1) == 1",
    "max(1, abs(n - 9), min(n, 3)) == 3",
    "(n & 6) | (n ^ 9) > 12",
    "-math.inf < n / 2 and n != math.nan and n < 1e+1",
    *(
        f"math.{name}(n / 16) > math.{name}(0.4)"
        for name in "sin cos tan asin acos atan sinh cosh tanh log2".split()
    ),
    "IsNonOverlappingAndDenseIndicator(n, 6, 1, 7) == 1",
    "cast_symbool_to_symint_guardless(n > 3) + 1 == 2",
]


def test_every_form_of_guard_is_evaluated_as_python_does():
    for guard in GUARDS:
        program, outcomes = with_guard(re.sub(r"\bn\b", "L['inputs'][0].size()[0]", guard)), set()
        for n in range(2, 16):
            outcomes.add(holds := bool(eval(guard, {**SYMPY_INTERP, "n": n})))
            if holds:
                program(taper.zeros(n, 2))
            else:
                with pytest.raises(taper.Error, match="holds only where"):
                    program(taper.zeros(n, 2))
        assert outcomes == {False, True}, guard


@pytest.mark.parametrize(
    "guard", ["strange(3) > 1", "u7 > 1", "L['other'].size()[0] > 1", "L['inputs'][0].grad"]
)
def test_a_guard_that_cannot_be_checked_refuses_the_load(guard):
    with pytest.raises(taper.Error, match="cannot be checked against the export's condition"):
        with_guard(guard)


Pair = collections.namedtuple("Pair", "a b")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test.Pair")


@dataclasses.dataclass
class Record:
    size: torch.Tensor
    shape: torch.Tensor


torch.export.register_dataclass(Record, serialized_type_name="test.Record")


def branch_on_each(*tensors):
    return [t + 1 if t.shape[0] != 10 + i else t for i, t in enumerate(tensors)]


class Positional(nn.Module):
    def forward(self, pair, record, *rest):
        return branch_on_each(*pair, record.size, record.shape, *rest[0].values(), *rest[1])


class Keywords(nn.Module):
    def forward(self, a, b=None, *, c=None, d=None):
        return branch_on_each(a, d, *c.values(), b)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", [Positional, Keywords])
def test_each_guard_is_checked_on_its_own_input(kind, strict):
    def arguments(sizes):
        t = [torch.zeros(size) for size in sizes]
        if kind is Keywords:
            return (t[0],), {"d": t[1], "c": {3: t[2], "3": t[3]}, "b": t[4]}
        return (Pair(*t[:2]), Record(*t[2:4]), {"it's": t[4], "size": t[5]}, t[6:]), {}

    count = 5 if kind is Keywords else 8
    args, kwargs = arguments(range(2, 2 + count))
    vary = lambda tree: torch.utils._pytree.tree_map(lambda _: {0: torch.export.Dim.AUTO}, tree)  # noqa: E731
    shapes = {"a": vary(args[0]), **vary(kwargs)} if kind is Keywords else torch.export.ShapesCollection()
    for t in torch.utils._pytree.tree_leaves(args) if kind is Positional else ():
        shapes[t] = {0: torch.export.Dim.AUTO}
    torch.export.save(
        torch.export.export(kind(), args, kwargs, dynamic_shapes=shapes, strict=strict), "m.pt2"
    )
    program = taper.load("m.pt2")

    def run(sizes):
        args, kwargs = arguments(sizes)
        return program(*(vars(a) if isinstance(a, Record) else a for a in args), **kwargs)

    run([10 + (i + 1) % count for i in range(count)])
    for i in range(count):
        with pytest.raises(taper.Error, match="holds only where"):
            run([10 + j if j == i else 3 for j in range(count)])


def test_nested_outputs_are_named_by_their_paths():
    program = load(lambda x: (x + 1, {"boxes": [x * 2, x * 3], "add": Pair(x * 4, x * 5)}), randn(2))
    assert program.output_names == ["add", "1.boxes.0", "1.boxes.1", "1.add.a", "1.add.b"]


def test_only_an_integer_that_loses_nothing_is_widened():
    program = load(lambda x: x + 1, tensor([1], dtype=torch.int32))
    assert program(np.array([255], np.uint8)).tolist() == [256]
    for refused, dtype in (
        (program, "i8"),
        (program, "u4"),
        (program, "?"),
        (load(torch.neg, randn(1)), "u1"),
        (load(lambda x: x.add_(1), tensor([1])), "i4"),
    ):
        with pytest.raises(taper.Error, match="has dtype"):
            refused(np.ones(1, dtype))


def test_inputs_that_were_exported_as_one_tensor_must_be_one():
    x = randn(3)
    taper.load(export(Net(lambda a, b: a - 2 * b), x, x)).save("m.taper")
    for program in map(taper.load, ("m.pt2", "m.taper")):
        same(call(program, x, x.clone()), -x)
        with pytest.raises(taper.Error, match="must be the same tensor"):
            program(x, x + 1)
    assert not warnings_of(lambda: taper.load(export(Net(lambda a, b: a * 2), x, x.clone()))(x, x + 1))


@pytest.mark.parametrize("optimize", [False, True])
def test_no_kind_of_empty_shows_old_memory(optimize):
    def f(x):
        (x * 2 + 1).cumsum(0)
        inner = torch.cond(x.sum() > 0, torch.empty_like, lambda x: x.new_empty(4096), (x,))
        return inner, torch.empty(4096), torch.empty_strided((2048,), (2,))

    program = load(f, torch.ones(4096), optimize=optimize)
    for _ in range(3):
        [taper.full((4096,), 777.0) for _ in range(8)]
        assert not any(t.numpy().any() for t in program(torch.ones(4096)))


def test_clones_with_their_own_statistics_take_turns():
    module, x = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), randn(8, 4, 2) + 3
    program = load(module, x)
    clone, before = program.clone(), module.eval()(x)
    program.train()(x), module.train()(x)
    program.eval().reset()  # In eval mode the statistics are no state.
    for _ in range(2):
        same(call(program, x), module.eval()(x))
        same(call(clone, x), before)


def test_a_conjugate_follows_its_source_and_refuses_writes():
    z = ours(tensor([[1 + 2j, 3j]]))
    view = z.mH
    z.mul_(z.conj())
    assert view.tolist() == [[5], [9]]
    with pytest.raises(taper.Error, match="conj_physical"):
        view.add_(1)
    view.resolve_conj().add_(1)
    check(lambda z: z.mul_(z.conj()), tensor([1 + 2j]))
    with pytest.raises(taper.Error, match="conj_physical"):
        load(lambda z: [z.conj().add_(1), z][1], tensor([1 + 2j]))


def test_a_tuple_of_tensors_as_the_commands_inputs():
    torch.save((torch.ones(1), torch.full((1,), 3.0)), "x.pt")
    assert "[-2]" in command("run", export(Net(torch.sub), randn(1), randn(1)), "--input", "x.pt").stdout
