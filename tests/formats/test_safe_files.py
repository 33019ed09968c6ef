"""Loading and saving never lose, damage or give away data."""

import argparse
import enum
import io
import os
import shutil
import subprocess
import sys
import time
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, randn

import taper
from oracle import COMMAND, whole_storage
from trial import Net, call, command, export, python, same

pytestmark = pytest.mark.usefixtures("scratch")
IDS = torch.tensor([1, 2, 4999])


def embedder(rows=5000):
    return nn.Sequential(nn.Embedding(rows, 64), nn.Linear(64, 64)).eval()


def test_exporting_again_does_not_change_a_loaded_program():
    program = taper.load(export(embedder(), IDS))
    before = call(program, IDS)
    export(embedder(), IDS)
    same(call(program, IDS), before)


def test_copying_over_the_file_does_not_undo_training():
    program = taper.load(export(embedder(), IDS)).requires_grad_()
    shutil.copy("m.pt2", "backup.pt2")
    program(IDS).sum().backward()
    taper.optim.SGD(program.parameters(), lr=1.0).step()
    trained = program.state_dict()["1.bias"].tolist()
    shutil.copy("backup.pt2", "m.pt2")
    assert program.state_dict()["1.bias"].tolist() == trained


def test_a_shorter_file_in_its_place_kills_nothing():
    export(embedder(), IDS), export(embedder(10), IDS % 10, path="small.pt2")
    code = """import shutil, taper
program = taper.load("m.pt2")
shutil.copy("small.pt2", "m.pt2")
program(taper.tensor([1, 2, 4999]))"""
    assert python("-c", code).returncode == 0


def test_a_checkpoint_survives_saving_it_back_with_pytorch():
    torch.save({"w": torch.arange(100000.0)}, "c.pt")
    code = """import taper, torch
state = taper.load("c.pt", weights_only=True)
torch.save({"w": torch.from_dlpack(state["w"])}, "c.pt")"""
    assert python("-c", code).returncode == 0
    assert torch.load("c.pt")["w"][-1] == 99999


def test_a_flipped_bit_is_refused():
    layer = nn.Linear(64, 64)
    data = bytearray(Path(export(layer, randn(2, 64))).read_bytes())
    data[data.index(layer.bias.detach().numpy().tobytes()[:16]) + 3] ^= 0x40
    Path("bad.pt2").write_bytes(data)
    assert command("convert", "bad.pt2", "out.taper").returncode == 1
    with pytest.raises(taper.Error):
        taper.load("bad.pt2")


def test_a_report_does_not_replace_its_input():
    command("profile", export(nn.Linear(4, 3), randn(2, 4)), "--runs", 2, "--html", "m.pt2")
    assert Path("m.pt2").read_bytes()[:2] == b"PK"


def test_converting_a_checkpoint_onto_itself_loses_nothing():
    torch.save({"model": {"w": torch.ones(2)}, "epoch": 7}, "c.pt")
    command("convert", "c.pt", "c.pt")
    assert torch.load("c.pt")["epoch"] == 7


def test_an_outputs_extension_in_capitals_or_mistyped():
    export(nn.Linear(4, 3), randn(2, 4))
    assert command("convert", "m.pt2", "M.ONNX").returncode == 0
    assert "m.tapr" in command("convert", "m.pt2", "m.tapr").stderr


def test_saving_through_a_link_whose_target_is_not_there_yet():
    os.mkdir("disk"), os.symlink("disk/new.pt", "link.pt")
    taper.save({"w": taper.ones(2)}, "link.pt")
    assert os.path.islink("link.pt") and os.path.exists("disk/new.pt")


def test_saving_respects_a_files_owner_and_mode():
    """As root it checks the owner, and otherwise that a read-only file is refused."""
    taper.save({"w": taper.ones(2)}, "best.pt")
    if os.getuid() == 0:
        os.chown("best.pt", 65534, 65534)
        taper.save({"w": taper.zeros(2)}, "best.pt")
        assert os.stat("best.pt").st_uid == 65534
    else:
        os.chmod("best.pt", 0o444)
        with pytest.raises((taper.Error, OSError)):
            taper.save({"w": taper.zeros(2)}, "best.pt")


def test_a_killed_save_leaves_no_litter():
    code = """import taper
state = {"w": taper.ones(8_000_000)}
print(flush=True)
for _ in range(50): taper.save(state, "c.pt")"""
    for attempt in range(5):
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
            process.stdout.readline(), time.sleep(0.02 + 0.005 * attempt), process.kill()
    taper.save({"w": taper.ones(2)}, "c.pt")
    assert os.listdir() == ["c.pt"]


def test_a_packed_file_holds_neither_the_data_set_nor_the_authors_folders():
    rows = torch.full((1000, 32), 1234.5)
    taper.load(export(Net(lambda self, x: self.layer(x * 2), layer=nn.Linear(32, 32)), rows[:2])).save(
        "m.taper"
    )
    data = Path("m.taper").read_bytes()
    assert data.count(np.float32(1234.5).tobytes()) <= 2 * 32
    assert str(Path(__file__).parent).encode() not in data and sys.base_prefix.encode() not in data


@pytest.mark.parametrize("name", ["t.pt", "t.npz", "t.safetensors", "t.npy", "m.taper"])
def test_no_format_depends_on_its_file_unless_it_is_mapped(name):
    def write(value):
        layer = nn.Embedding.from_pretrained(torch.full((5000, 8), value))
        if name == "m.taper":
            taper.load(export(layer, IDS)).save("new.taper")
        else:
            taper.save_tensors({"weight": layer.weight.detach()}, f"new{Path(name).suffix}")
        with open(name, "r+b" if os.path.exists(name) else "wb") as file:
            file.write(Path(f"new{Path(name).suffix}").read_bytes())

    def read(**options):
        found = (
            taper.load(name, **options).state_dict()
            if name == "m.taper"
            else taper.load_tensors(name, **options)
        )
        return next(iter(found.values()))

    write(1.0)
    copied, mapped = read(), read(mmap=True)
    write(2.0)
    assert (copied[2500, 0].item(), mapped[2500, 0].item()) == (1, 2)


@pytest.mark.parametrize("name", ["m.pt2", "m.taper", "c.pt", "t.npz"])
def test_damage_anywhere_in_a_large_weight_is_found(name):
    """The checksum of an entry is put together from those of the blocks that it was read in."""
    model = nn.Embedding(30_001, 37)
    if name.startswith("m."):
        taper.load(export(model, IDS, path="first.pt2")).save(name)
    else:
        taper.save_tensors({"before": torch.ones(3), "weight": model.weight.detach()}, name)
    load = taper.load if name.startswith("m.") else taper.load_tensors
    load(name)
    data = Path(name).read_bytes()
    start = data.index(model.weight.detach().numpy().tobytes()[:32])
    for place in (0, 32767 - start % 32768, 32768, 2 << 20, model.weight.nbytes - 1):
        Path("bad").write_bytes(
            data[: start + place] + bytes([data[start + place] ^ 1]) + data[start + place + 1 :]
        )
        with pytest.raises(taper.Error, match="checksum"):
            load("bad")
        with pytest.raises(taper.Error, match="checksum"):
            load("bad", mmap=True, verify=True)
        load("bad", mmap=True)
    if name != "t.npz":
        with pytest.raises(taper.Error, match="checksum"):
            taper.load(io.BytesIO(Path("bad").read_bytes()), weights_only=name == "c.pt" or None)


def awkward_values(shape):
    values = randn(shape) * torch.exp2(torch.randint(-20, 4, shape).float())
    values.view(-1)[:6] = torch.tensor([0, 1e-41, -1e-39, 2e-38, 1, -(2.0**-126)])
    return values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("source", ["m.pt2", "m.taper"])
def test_weights_that_were_held_only_packed_come_back_exactly(source, dtype):
    def f(self, x):
        y = self.norm(self.plain(self.pruned(self.scaled(x)))).flatten(2).mT
        return self.attention(y, y, y)[0] @ self.turned

    def with_norm(*arguments):
        return nn.Sequential(nn.Conv2d(*arguments), nn.BatchNorm2d(arguments[1]), nn.ReLU())

    model = Net(
        f,
        scaled=with_norm(70, 130, (3, 2)),
        pruned=with_norm(130, 200, 1),
        plain=nn.Conv2d(200, 128, 1),
        norm=nn.GroupNorm(4, 128),
        attention=nn.MultiheadAttention(128, 4),
        turned=nn.Parameter(torch.empty(128, 300)),
    ).eval()
    for parameter in model.parameters():
        parameter.data = awkward_values(parameter.shape) if parameter.dim() > 1 else randn(parameter.shape)
    model.scaled[1].weight.data[:3] = torch.tensor([0, 1e-30, -3])
    model.pruned[1].weight.data[:150] = 0
    x = randn(1, 70, 4, 4).to(dtype)
    taper.load(export(model.to(dtype), x)).save("m.taper")
    program = taper.load(source)
    before = call(program, x)
    restored = {name: torch.from_dlpack(t.clone()) for name, t in program.state_dict().items()}
    torch.testing.assert_close(restored, dict(model.state_dict()), rtol=0, atol=0)
    assert torch.equal(call(program, x), before)


@pytest.mark.unsanitized
def test_a_program_holds_its_weights_once():
    layers = (
        nn.Sequential(nn.Conv1d(1024, 1024, 1), nn.BatchNorm1d(1024)) if i % 2 else nn.Conv1d(1024, 1024, 1)
        for i in range(24)
    )
    export(nn.Sequential(*layers).eval(), randn(1, 1024, 2))
    done = python(
        "-c",
        """import taper
peak = lambda: int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) >> 10
before = peak(); taper.load('m.pt2')(taper.ones(1, 1024, 2)); print(peak() - before)""",
    )
    assert 96 <= int(done.stdout) < 140


def test_no_command_replaces_its_input_under_any_name():
    (
        export(nn.Linear(4, 3), randn(2, 4)),
        np.save("x.npy", np.ones((2, 4), "f4")),
        taper.load("m.pt2").save("m.taper"),
    )
    os.symlink("m.pt2", "link.pt2"), os.link("m.taper", "hard.taper")
    taper.save_tensors({"w": taper.ones(2)}, "part.safetensors")
    Path("index.json").write_text('{"weight_map": {"w": "part.safetensors"}}')
    Path("log.jsonl").write_text("{}")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments in (
        "convert m.pt2 link.pt2",
        "convert index.json part.safetensors",
        "quantize m.taper hard.taper --scheme int8-weight",
        "run m.pt2 -i x.npy -o ./x.npy",
        "profile m.pt2 --compare m.taper --trace m.taper",
        "monitor --from log.jsonl --chart log.jsonl",
    ):
        done = command(*arguments.split())
        assert done.returncode == 1 and "would replace" in done.stderr, arguments
    assert "two outputs" in command("profile", "m.pt2", "--trace", "out", "--html", "./out").stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_save_keeps_the_mode_and_follows_a_chain_of_links():
    os.mkdir("a"), os.symlink("../real.pt", "a/second.pt"), os.symlink("a/second.pt", "first.pt")
    taper.save({"w": taper.ones(2)}, "first.pt")
    os.chmod("real.pt", 0o640)
    taper.save({"w": taper.zeros(2)}, "first.pt")
    assert os.stat("real.pt").st_mode & 0o777 == 0o640 and not torch.load("real.pt")["w"].any()
    os.symlink("circle.pt", "circle.pt")
    with pytest.raises(taper.Error, match="in a circle"):
        taper.save({}, "circle.pt")


def test_the_next_save_removes_what_a_killed_one_left_under_a_name():
    """That is how a file system without unnamed files is left."""
    Path(f".taper-{zlib.crc32(b'c.pt')}-0.tmp").write_text("half")
    taper.save({"w": taper.ones(2)}, "c.pt")
    assert os.listdir() == ["c.pt"]


@pytest.mark.parametrize("name", ["out.pt2", "out.taper", "out.onnx", "back.pt2"])
def test_no_model_file_holds_the_data_set_or_the_authors_folders(name):
    rows = torch.full((1000, 32), 1234.5)
    program = taper.load(export(Net(lambda self, x: self.layer(x * 2), layer=nn.Linear(32, 32)), rows[:2]))
    if name == "back.pt2":
        program.save("m.taper")
        program = taper.load("m.taper")
    program.save(name)
    data = Path(name).read_bytes()
    assert data.count(np.float32(1234.5).tobytes()) <= 2 * 32
    assert (
        str(Path(__file__).parent).encode() not in data
        and str(Path(torch.__file__).parent).encode() not in data
    )
    if name.endswith(".pt2"):
        (example,), _ = torch.export.load(name).example_inputs
        assert torch.equal(whole_storage(example), rows[:2].flatten())
        assert b"torch/nn/modules/linear.py" in zipfile.ZipFile(name).read("archive/models/model.json")


class Split(enum.Enum):
    TRAIN = 1


def test_a_checkpoint_gives_its_plain_values_and_never_loses_the_others_unnoticed():
    plain = {"bytes": b"\xff\0", "set": {1, 2}, "seed": 2**100, "debt": -(2**70), (1, "a"): 1, (1, "b"): 2}
    others = {"args": argparse.Namespace(lr=1), "split": Split.TRAIN, "names": np.array(["cat"])}
    torch.save(
        {**plain, **others, "version": torch.__version__, "dtype": torch.int8, "w": torch.ones(2)}, "c.pt"
    )
    state = taper.load("c.pt", weights_only=True)
    assert {key: state[key] for key in plain} == plain and list(taper.load_tensors("c.pt")) == ["w"]
    assert (state["version"], state["dtype"]) == (str(torch.__version__), taper.int8)
    for key in others:
        assert "was not read" in repr(state[key])
        with pytest.raises(TypeError, match=rf"cannot save .*under the key '{key}'"):
            taper.save({key: state[key]}, "again.pt")
    torch.save({"args": argparse.Namespace(w=torch.ones(2))}, "c.pt")
    with pytest.raises(taper.Error, match=r"made by argparse\.Namespace"):
        taper.load_tensors("c.pt")


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([COMMAND, "ops"], stdout=writer, stderr=subprocess.PIPE, restore_signals=False)
    os.close(writer)
    assert done.stderr == b""
