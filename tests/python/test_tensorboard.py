"""`SummaryWriter` against PyTorch's. TensorBoard's own reader verifies and decodes the files."""

import io

import matplotlib.figure
import numpy as np
import pytest
import torch.utils.tensorboard
from google.protobuf import json_format, text_format
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.projector import ProjectorConfig

import taper.utils.tensorboard


def decoded(png):
    return np.array(Image.open(io.BytesIO(png))).tolist()


def comparable(event):
    """Decodes the parts whose bytes may differ between two right encoders."""
    details = []
    for value in event.summary.value:
        if value.HasField("image"):
            details.append(decoded(value.image.encoded_image_string))
            value.image.ClearField("encoded_image_string")
        if value.metadata.plugin_data.plugin_name == "hparams":
            details.append(
                json_format.MessageToDict(HParamsPluginData.FromString(value.metadata.plugin_data.content))
            )
            value.metadata.plugin_data.ClearField("content")
        if value.HasField("histo"):
            details.append([f"{limit:.10g}" for limit in value.histo.bucket_limit])
            value.histo.ClearField("bucket_limit")
    if event.wall_time > 1e9:
        event.ClearField("wall_time")
    return json_format.MessageToDict(event), details


def contents(folder):
    found = {}
    for path in folder.rglob("*.*"):
        name = str(path.relative_to(folder))
        if "tfevents" in name:
            events = LegacyEventFileLoader(str(path)).Load()
            found[name.partition("events.")[0]] = [comparable(e) for e in events if not e.file_version]
        elif path.suffix == ".pbtxt":
            found[name] = text_format.Parse(path.read_text(), ProjectorConfig())
        else:
            found[name] = decoded(path.read_bytes()) if path.suffix == ".png" else path.read_text()
    return found


def figure():
    result = matplotlib.figure.Figure((0.3, 0.2))
    result.add_subplot().plot([0, 1])
    return result


CALLS = """
w.add_scalar("a/b", 0.1, 3, 12.5), w.add_scalar("c", x[5].requires_grad_()), w.add_scalar("c", 1e300, -1)
w.add_scalar("a", np.int64(2), 2**40, new_style=True), w.add_scalar("b", 0.1, 0, None, True, True)
w.add_scalars("loss/all", {"train": 1, "test": x[1]}, 4), w.add_text("note", "héllo", 1)
w.add_histogram("h", x - 0.25, 1), w.add_histogram("h", x, bins=4), w.add_histogram("h", x, max_bins=100)
w.add_image("i", x.view(3, 4, 5) * 2 - 0.5), w.add_image("i", x.view(1, 6, 10)), w.add_figure("f", figure())
w.add_image("i", x.view(6, 10), dataformats="HW"), w.add_image("i", x.view(5, 3, 4).byte(), dataformats="HWC")
w.add_images("i", x.view(10, 1, 2, 3)), w.add_images("i", x.view(2, 2, 5, 3).numpy(), dataformats="NHWC")
w.add_audio("s", x.view(1, -1) - 0.5, 2, 8000), w.add_pr_curve("p", x > 0.3, x.flip(0) ** 2, 1, 11)
w.add_hparams({"lr": 0.1, "on": True, "by": "sgd", "no": None}, {"best": x[2]}, {"by": ["sgd", "b"]}, "run")
w.add_embedding(x.view(5, 12), list("abcde"), x.view(5, 3, 2, 2), 7, "a/b"), w.add_embedding(x.view(2, 30))
w.add_embedding(x.view(2, 30), [(1, "a"), (2, "b")], metadata_header=["n", "name"])
""".strip().splitlines()


@pytest.mark.parametrize("source", CALLS)
def test_tensorboard_reads_what_it_reads_from_pytorch(source, tmp_path):
    for t in (taper, torch):
        with t.utils.tensorboard.SummaryWriter(tmp_path / t.__name__, purge_step=2) as w:
            eval(source, globals() | {"w": w, "x": t.arange(60.0) / 64})
            w.flush()
    assert contents(tmp_path / "taper") == contents(tmp_path / "torch")


def test_a_graph_has_each_operator_inside_its_module(tmp_path):
    class Residual(taper.nn.Sequential):
        def forward(self, x):
            return super().forward(x.sin()) + x

    model = Residual(taper.nn.ReLU(), taper.nn.BatchNorm1d(2, affine=False).eval(), taper.nn.Linear(2, 2))
    writer = taper.utils.tensorboard.SummaryWriter(tmp_path)
    writer.add_graph(model, taper.ones(3, 2))
    (path,) = tmp_path.iterdir()
    nodes = GraphDef.FromString(list(LegacyEventFileLoader(str(path)).Load())[1].graph_def).node
    inputs = {
        node.name.rpartition("_")[0]: [name.rpartition("_")[0] for name in node.input] for node in nodes
    }
    assert inputs["Residual/ReLU[0]/relu"] == ["Residual/sin"] and inputs["output/Output"] == [
        "Residual/add.Tensor"
    ]
    assert inputs["Residual/add.Tensor"] == ["Residual/Linear[2]/linear", "input/Input"]
    assert [module.training for module in model.modules()] == [True, True, False, True]
    assert writer.get_logdir() == str(tmp_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("w.add_scalar('a', x)", "one element"),
        ("w.add_image('a', x.view(6, 10))", "dataformats"),
        ("w.add_image('a', x.view(5, 4, 3))", "channels"),
        ("w.add_histogram('a', x[:0])", "empty"),
        ("w.add_embedding(x.view(6, 10), ['a'])", "one label"),
        ("w.add_hparams({'a': [1, 2]}, {})", "hyperparameter"),
    ],
)
def test_refusals(source, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        eval(source, {"w": taper.utils.tensorboard.SummaryWriter(tmp_path), "x": taper.ones(60)})
