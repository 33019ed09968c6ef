"""Programs saved as ONNX, against eager PyTorch in ONNX Runtime. test_models.py has whole models."""

import copy

import onnx
import pytest
import torch
import torchvision
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.utils import _pytree as pytree

import taper
from cases import CASES
from onnx_runner import open_checked, operator_types, run, weight_bytes
from oracle import command, save, to_torch
from quantized_models import SCHEMES, error, text


def exported(folder, module, *inputs, **options):
    taper.load(save(folder / "m.pt2", module, *inputs, **options), optimize=False).save(folder / "m.onnx")
    return folder / "m.onnx"


def check(folder, module, *calls, **options):
    session = open_checked(exported(folder, module, *calls[0], **options))
    for inputs in calls:
        with torch.no_grad():
            expected = pytree.tree_leaves(module(*inputs))
        torch.testing.assert_close(list(run(session, *inputs).values()), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    """Each call gets the state that the one before it gave."""
    module, args, kwargs, dynamic_shapes, further = CASES[name]()
    torch.export.save(
        torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes), tmp_path / "m.pt2"
    )
    program, eager = taper.load(tmp_path / "m.pt2"), CASES[name]()[0]
    if name == "cholesky_strides":
        with pytest.raises(taper.Error, match="aten::linalg_cholesky"):
            program.save(tmp_path / "m.onnx")
        return
    program.save(tmp_path / "m.onnx")
    session, state = open_checked(tmp_path / "m.onnx"), {}

    def leaves(call):
        """Those that the model takes: here a number that varies stands last."""
        flat = pytree.tree_leaves((call[0], [call[1][key] for key in kwargs]))
        return sorted(flat, key=lambda x: not isinstance(x, torch.Tensor))[: len(program.input_names)]

    for call in [(args, kwargs), *further]:
        inputs = leaves(call)
        results = run(session, *inputs, **state)
        call = copy.deepcopy(call)
        with torch.no_grad():
            expected = pytree.tree_leaves(eager(*call[0], **call[1]))
        expected = [x for x in expected if x is not None and not isinstance(x, str)]
        # ONNX Runtime keeps float16 in float32 between operators.
        tolerance = {"rtol": 2**-7, "atol": 2**-9} if name == "half_weights" else {}
        for port, want in zip(
            [port for port in results if not port.endswith(".next")], expected, strict=True
        ):
            got = results.pop(port)
            got = got if isinstance(want, torch.Tensor) else got.item()
            torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
        state = {port.removesuffix(".next"): x for port, x in results.items()}
        for port, before, want in zip(program.input_names, inputs, leaves(call), strict=True):
            torch.testing.assert_close(state.pop(port, before), want, equal_nan=True)
        for port, want in eager.state_dict().items():
            torch.testing.assert_close(state.get(port, to_torch(program.state_dict()[port])), want)


def test_sizes_have_names_through_a_packed_file(tmp_path):
    path = save(
        tmp_path / "m.pt2",
        lambda x, y: (x + y[:, None], torch.cat([x, x], 1), x.nonzero()),
        torch.ones(3, 4),
        torch.ones(3),
        dynamic_shapes=({0: (batch := Dim("batch", max=64)), 1: Dim("length")}, {0: batch}),
    )
    command("convert", path, tmp_path / "m.taper")
    command("convert", tmp_path / "m.taper", tmp_path / "m.onnx")
    session = open_checked(tmp_path / "m.onnx")
    (rows, columns), y = (port.shape for port in session.get_inputs())
    assert [port.name for port in session.get_inputs()] == ["x", "y"]
    assert isinstance(rows, str) and isinstance(columns, str) and rows != columns and y == [rows]
    same, doubled, found = (port.shape for port in session.get_outputs())
    assert (same, doubled) == ([rows, columns], [rows, f"2 * {columns}"])
    assert found[0] not in (rows, columns) and found[1] == 2
    model = onnx.load(tmp_path / "m.onnx")
    assert model.opset_import[0].version == 21 and f"{rows} <= 64" in model.doc_string


def test_inputs_outside_the_exports_conditions_are_refused(tmp_path):
    def model(x):
        return x + 1 if x.shape[0] % 3 and x.shape[1] < 20 else x - 1

    taper.load(
        save(tmp_path / "m.pt2", model, torch.zeros(4, 5), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    ).save(tmp_path / "m.onnx")
    session = open_checked(tmp_path / "m.onnx")
    assert session.run(None, {"x": torch.zeros(7, 19).numpy()})[0].min() == 1
    for shape in (6, 5), (4, 20):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"x": torch.zeros(shape).numpy()})


def test_all_that_cannot_be_expressed_is_named_once_and_nothing_is_written(tmp_path):
    def model(x):
        unused = torch.lgamma(x)  # noqa: F841
        y = x.clone()
        y[0].erfinv_()
        return torch.linalg.svdvals(x) + torch.linalg.svdvals(2 * x), torch.fft.rfft(x).abs(), y

    (tmp_path / "m.onnx").write_text("old")
    message = command(
        "convert", save(tmp_path / "m.pt2", model, torch.rand(3, 4)), tmp_path / "m.onnx", status=1
    ).stderr
    assert message.count("aten::linalg_svdvals") == message.count("aten::erfinv_") == 1
    assert "on complex numbers" in message and "lgamma" not in message
    assert (tmp_path / "m.onnx").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.pt2"]


def test_what_depends_on_constants_alone_needs_no_mapping(tmp_path):
    check(
        tmp_path, lambda x: x * torch.arange(1.0, 5).lgamma() + torch.kaiser_window(4), (torch.randn(3, 4),)
    )


def writes_through_views(x):
    y = x.clone()
    row, rest = y[0], y.t()[1:].unsqueeze(0)
    rest[0, :, 1::2].mul_(3)
    y.diagonal().add_(row.sum())
    y.view(-1)[y.view(-1) > 1] = 0
    y[:, torch.tensor([2, 0])] += x[:, :2]
    return y, row, rest


def loop_in_a_branch(x):
    def halve(x):
        return torch.while_loop(
            lambda n, x: x.abs().max() > 0.1, lambda n, x: (n + 1, x / 2), (torch.zeros(()), x)
        )

    return torch.cond(x.sum() > 0, halve, lambda x: (x.sum(), x.cos()), (x,))


def detections(x):
    boxes = torch.cat([x[:, :2].abs(), x[:, :2].abs() + 1 + x[:, 2:4].abs()], 1)
    kept = torchvision.ops.nms(boxes, x[:, 0], 0.3)
    return kept, torchvision.ops.roi_align(x[None, None], [boxes[kept]], 2, aligned=True)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        writes_through_views,
        loop_in_a_branch,
        detections,
        lambda x: scan(
            lambda total, row: (total / 2 + row, total * row), torch.ones_like(x[0]), x, reverse=True
        ),
        lambda x: (x[x > 0], x[x[:, 0] > 0][:, 1:].sum(0), torch.where(x > 1)),
        lambda x: (*x.chunk(2, 1), x.flatten().unfold(0, 3, 2), x.roll(2, 0), x.tril(), *x[-2:].topk(2)),
        lambda x: nn.functional.adaptive_avg_pool2d(x[None], (3, 2)),
        lambda x: nn.functional.interpolate(x[None, None], scale_factor=1.7),
    ],
)
def test_sizes_that_vary(function, decompose, tmp_path):
    torch.manual_seed(0)
    calls = [
        (torch.randn(shape) + shift,) for shape, shift in [((5, 6), 0.5), ((9, 8), -0.5), ((4, 12), 0.5)]
    ]
    check(tmp_path, function, *calls, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},), decompose=decompose)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_stay_whole(kind, tmp_path):
    module = kind(5, 7, 2, batch_first=True, bidirectional=True).eval()
    check(tmp_path, module, (torch.randn(2, 4, 5),), (torch.randn(3, 4, 5),), dynamic_shapes=({0: Dim.AUTO},))
    assert operator_types(tmp_path / "m.onnx").count(kind.__name__) == 2


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_programs_keep_their_integers(scheme, tmp_path):
    module, ids, path = text(tmp_path)
    quantized = taper.quantize(taper.load(path), scheme, [(x,) for x in ids])
    quantized.save(tmp_path / "q.onnx")
    types = operator_types(tmp_path / "q.onnx")
    assert "DequantizeLinear" in types and ("QuantizeLinear" in types) == (
        scheme in ("int8-dynamic", "int8-static")
    )
    assert weight_bytes(tmp_path / "q.onnx") < 1.3 * sum(p.numel() for p in module.parameters())
    for x in (ids[0], torch.cat(list(ids), 1)):
        (plain,) = run(open_checked(tmp_path / "q.onnx", optimize=False), x).values()
        assert error(plain, quantized(x)) < (1e-5 if "weight" in scheme else 5e-3)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_programs_survive_the_runtimes_fusions(scheme, tmp_path):
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()
    module = nn.Sequential(
        *convolutions, nn.Flatten(), nn.Linear(512, 64), nn.GELU(), nn.Linear(64, 32)
    ).eval()
    x = torch.randn(16, 3, 8, 8)
    taper.quantize(taper.load(save(tmp_path / "m.pt2", module, x)), scheme, [(x,)]).save(tmp_path / "q.onnx")
    # Without VNNI its sums of int8 would saturate.
    session = open_checked(tmp_path / "q.onnx", settings={"session.x64quantprecision": "1"})
    assert error(*run(session, x).values(), module(x)) < SCHEMES[scheme]


def test_the_present_weights_and_mode_are_saved(tmp_path):
    module, x = nn.Sequential(nn.Linear(4, 2000, bias=False), nn.Dropout(0.25)), torch.ones(1, 4)
    with pytest.warns(UserWarning, match="training mode"):
        program = taper.load(save(tmp_path / "m.pt2", module, x))
    program.state_dict()["0.weight"].fill_(3)
    program.save(tmp_path / "train.onnx")
    program.eval().save(tmp_path / "eval.onnx")
    (dropped,), (whole,) = (
        run(open_checked(tmp_path / f"{mode}.onnx"), x).values() for mode in ("train", "eval")
    )
    assert whole.unique().tolist() == [12] and dropped.unique().tolist() == [0, 16]
    assert 0.2 < (dropped == 0).float().mean() < 0.3
    assert [tensor.name for tensor in onnx.load(tmp_path / "eval.onnx").graph.initializer] == ["0.weight"]


def test_bfloat16_weights_keep_their_size(tmp_path):
    module, ids, path = text(tmp_path, dtype=torch.bfloat16)
    taper.load(path).save(path := tmp_path / "m.onnx")
    assert weight_bytes(path) < 2.1 * sum(p.numel() for p in module.parameters())
    (result,) = run(open_checked(path), ids[0]).values()
    assert result.dtype == torch.bfloat16 and error(result, module(ids[0])) < 2**-7


def test_weights_past_two_gigabytes_go_to_a_second_file(tmp_path):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("first", torch.randn(1, 1000).expand(280_001, -1))
            self.register_buffer("second", torch.randn(280_000, 1).expand(-1, 1001))

        def forward(self, rows):
            return self.first[rows], self.second[rows] + 1

    check(tmp_path, Tables(), (torch.tensor([0, 279_999, 5]),))
    assert (tmp_path / "m.onnx").stat().st_size < 10_000 and (tmp_path / "m.onnx.data").stat().st_size > 2**31
    (tmp_path / "m.onnx.data").unlink()
