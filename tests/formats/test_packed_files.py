"""The .taper format, and `taper convert`."""

import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn

import taper
from oracle import ISAS, assert_close_to_largest, command, report, save, to_torch

DATA = Path(__file__).parent.parent / "data"


class Net(nn.Module):
    """Weights packed in each way: merged, sliced, transposed, tied, scaled, grouped and subnormal."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(300, 256), nn.Linear(256, 300)
        self.head.weight, self.turned = self.table.weight, nn.Parameter(torch.randn(256, 256) / 16)
        self.attention = nn.MultiheadAttention(256, 4, batch_first=True)
        self.filters = nn.Sequential(
            nn.Conv1d(256, 70, 3),
            nn.BatchNorm1d(70),
            nn.Conv1d(70, 70, 3, groups=70),
            nn.Conv1d(70, 6, 2, groups=2),
        )
        self.attention.out_proj.weight.data[3, 3] = 1e-41
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, ids):
        x = self.table(ids)
        x = self.attention(x, x.sin(), x.cos(), need_weights=False)[0] @ self.turned
        return self.head(x), self.filters(x.mT)


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    module, ids = Net().eval(), torch.randint(300, (2, 9))
    exported = torch.export.export(
        module, (ids,), dynamic_shapes=({1: torch.export.Dim("n", min=7, max=40)},)
    )
    torch.export.save(exported, "m.pt2", extra_files={"note.txt": "hello"})
    command("convert", "m.pt2", "m.taper")
    return module, ids


def test_a_packed_program_is_the_whole_program(net):
    (module, ids), original, packed = net, taper.load("m.pt2"), taper.load("m.taper", mmap=True)
    # On a CPU with the paired kernel, a panel of a balanced weight starts with three more rows.
    passes = report("inspect", "m.pt2", "--passes")["passes"]
    balanced = re.findall(
        r"float32\[1, (\d+), \d+, (\d+)\] = taper.pack_weight.*balanced=True", passes[-2]["graph"]
    )
    headers = sum(3 * 4 * int(panels) * int(width) for panels, width in balanced)
    # The tied table is stored only in packed form, whose last panel is padded.
    width = int(re.search(r"select_packed_rows\(const float32\[1, \d+, \d+, (\d+)\]", passes[-1]["graph"])[1])
    padding = -300 % width * 256 * 4
    assert os.path.getsize("m.taper") - headers - padding < 1.03 * sum(p.nbytes for p in module.parameters())
    longer = ids.repeat(1, 3)
    torch.testing.assert_close(to_torch(packed(longer)), to_torch(original(longer)), rtol=0, atol=0)
    assert report("inspect", "m.taper", "--plan") == report("inspect", "m.pt2", "--plan")
    assert packed.extra_files == {"note.txt": "hello"}
    with pytest.raises(taper.Error, match="at most 40"):
        packed(ids.repeat(1, 5))
    torch.testing.assert_close(to_torch(packed.state_dict()), dict(module.state_dict()), rtol=0, atol=0)

    for options in ({"optimize": False}, {"mmap": True}, {"precision": "bfloat16"}):
        result = [t.float() for t in taper.load("m.taper", **options)(ids)]
        assert_close_to_largest(result, module(ids), 0.03 if "precision" in options else 1e-5)
    for isa in ISAS:
        command("run", "m.taper", "-o", "out.pt", TAPER_ISA=isa)
        assert_close_to_largest(taper.load_tensors("out.pt"), module(ids), 1e-5)

    trained = taper.load("m.taper").requires_grad_()
    trained(ids)[0].square().sum().backward(), module(ids)[0].square().sum().backward()
    assert_close_to_largest(dict(trained.named_parameters())["turned"].grad, module.turned.grad)
    with torch.no_grad():
        packed.state_dict()["turned"].mul_(2), module.turned.mul_(2)
    packed.save("m.taper")  # Over the file that it is mapped from.
    command("convert", "m.taper", "back.pt2")
    for model in (packed, taper.load("m.taper"), torch.export.load("back.pt2").module()):
        assert_close_to_largest(model(ids), module(ids), 1e-5)


def test_an_input_has_its_gradient_though_no_weight_was_asked_for(tmp_path):
    module, x = nn.Linear(5, 3), torch.randn(2, 5, requires_grad=True)
    taper.load(save(tmp_path / "m.pt2", module, x)).save(tmp_path / "m.taper")
    ours = taper.from_dlpack(x.detach()).requires_grad_()
    taper.load(tmp_path / "m.taper")(ours).sum().backward(), module(x).sum().backward()
    assert_close_to_largest(ours.grad, x.grad)


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_the_mode_the_state_and_the_precision_are_kept(tmp_path):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), torch.randn(8, 4)
    program = taper.load(save(tmp_path / "m.pt2", module, x), precision="bfloat16")
    program(x), module(x)
    program.eval().save(tmp_path / "m.taper")
    loaded = taper.load(tmp_path / "m.taper")
    assert report("inspect", tmp_path / "m.taper")["warnings"] == []
    assert not loaded.training and torch.equal(*to_torch([loaded(x), program(x)]))
    assert loaded(x).dtype == taper.bfloat16
    assert_close_to_largest(taper.load(tmp_path / "m.taper", precision="float32")(x), module.eval()(x), 0.01)
    assert_close_to_largest(loaded.train()(x).float(), module.train()(x), 0.05)


SHARER = """import sys, taper
program = taper.load("m.taper", mmap=True)
program(taper.ones(1, 1024))
print(flush=True), sys.stdin.read()"""


@pytest.mark.unsanitized
def test_two_processes_share_the_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("m.pt2", nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))), torch.ones(1, 1024))
    command("convert", "m.pt2", "m.taper")
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", SHARER], **options) as a,
        subprocess.Popen([sys.executable, "-c", SHARER], **options) as b,
    ):
        assert a.stdout.readline() and b.stdout.readline()
        mapping = Path(f"/proc/{a.pid}/smaps").read_text().split("m.taper")[1].split("VmFlags")[0]
        shared = sum(map(int, re.findall(r"Shared_(?:Clean|Dirty): +(\d+)", mapping)))
        own = int(re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{a.pid}/status").read_text())[0])
    assert shared >= 32 * 1024 and own < 16 * 1024


def with_version(data, version):
    root = int.from_bytes(data[:4], "little")
    table = root - int.from_bytes(data[root : root + 4], "little", signed=True)
    field, sizes = (root + int.from_bytes(data[table + i : table + i + 2], "little") for i in (4, 6))
    size = int.from_bytes(data[sizes : sizes + 8], "little")
    header = data[:field] + version.to_bytes(4, "little") + data[field + 4 : size]
    return header + zlib.crc32(header).to_bytes(4, "little") + data[size + 4 :]


def test_damage_is_refused(net):
    data = Path("m.taper").read_bytes()
    assert with_version(data, 2) == data

    def flipped(place):
        return data[:place] + bytes([data[place] ^ 16]) + data[place + 1 :]

    for content, options, message in [
        (with_version(data, 3), {}, "format version 3.*A newer one"),
        (flipped(len(data) // 2), {}, "checksum"),
        (data, {"model": "other"}, "holds one program"),
        *((data[:size], {}, "cut short") for size in (8, 1000, len(data) // 2, len(data) - 1)),
        *((flipped(place), {}, "damaged") for place in range(8, 9000, 97)),
    ]:
        Path("bad.taper").write_bytes(content)
        with pytest.raises(taper.Error, match=f"bad.taper: .*{message}"):
            taper.load("bad.taper", **options)
    with pytest.raises(taper.Error, match="an exported program, not a file of tensors"):
        taper.load_tensors("m.taper")


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens(version, optimize):
    packed, archive = (
        taper.load(DATA / f"packed-{version}-float32.taper", optimize=optimize),
        taper.load(DATA / "torch-2.9.pt2"),
    )
    for sign in (1, -1):
        args, kwargs = (torch.arange(12.0).view(4, 3).sin(),), {"shift": sign * torch.ones(3)}
        torch.testing.assert_close(*to_torch([packed(*args, **kwargs), archive(*args, **kwargs)]))
    torch.testing.assert_close(*to_torch([packed.state_dict(), archive.state_dict()]))
    assert packed.extra_files == archive.extra_files

    for key, expected in taper.load_tensors(DATA / f"packed-{version}.npz").items():
        scheme, _, name = key.partition(" ")
        program = taper.load(DATA / f"packed-{version}-{scheme}.taper", optimize=optimize)
        actual = program.state_dict()[name] if name else program(torch.arange(200.0).view(2, 4, 5, 5).cos())
        torch.testing.assert_close(*to_torch([actual.float(), expected]))


def test_version_2_keeps_both_modes_and_the_defaults(tmp_path):
    taper.load(DATA / "packed-2-modes.taper").save(tmp_path / "m.pt2")
    for program in map(taper.load, (DATA / "packed-2-modes.taper", tmp_path / "m.pt2")):
        ids = taper.tensor([1, 2, 3])
        assert (program(ids).tolist(), program.train()(ids, ids).tolist()) == ([1, 2, 3], [6, 12, 18])


def test_version_1_is_read_again_from_its_archive():
    """Its writer dropped a guard, cut a history under no_grad, and named no output by its key."""
    program = taper.load(DATA / "packed-1-misread.taper")
    x = taper.full((8,), 2.0).requires_grad_()
    program(x)["sum"].sum().backward()
    assert program.output_names == ["sum"] and x.grad.tolist() == [4] * 8
    with pytest.raises(taper.Error, match="holds only where"):
        program(taper.ones(2))


def test_tensors_are_converted_among_their_formats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = {
        "a.weight": torch.randn(3, 4).t(),
        "steps": torch.tensor(7),
        "mask": torch.ones(2, dtype=torch.bool),
    }
    torch.save(tensors, "0.pt")
    for source, target in (
        ("0.pt", "1.safetensors"),
        ("1.safetensors", "2.npz"),
        ("2.npz", "3.pt"),
    ):
        assert report("convert", source, target)["output_bytes"] == os.path.getsize(target)
    torch.testing.assert_close(torch.load("3.pt"), tensors, rtol=0, atol=0)
    assert "holds no graph" in command("convert", "0.pt", "m.taper", status=1).stderr
    assert "must end in" in command("convert", "0.pt", "m.txt", status=1).stderr
