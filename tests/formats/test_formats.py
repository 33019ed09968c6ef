"""Reading and writing files, and refusing the wrong ones."""

import contextlib
import json
import os
import pickle
import random
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import write_archive
from torch import nn

import taper
from archives import rezip, saved_bytes, zipped
from cases import assert_same
from oracle import save, to_torch

ARCHIVES = sorted(Path(write_archive.__file__).parent.glob("*.pt2"))
REFUSALS = (taper.Error, IndexError, TypeError)
DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]


def safetensors_file(header, data=b""):
    text = json.dumps(header).encode()
    text += b" " * (len(text) % 2 == 0)
    return struct.pack("<Q", len(text)) + text + data


def test_there_is_an_archive_of_each_layout():
    assert {"torch-2.6", "torch-2.7", "torch-2.8", "torch-2.9"} < {path.stem for path in ARCHIVES}


@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.stem)
@pytest.mark.parametrize("form", ["mapped", "read", "deflated"])
def test_archives_of_every_release(path, form, tmp_path):
    if form == "deflated":
        path = rezip(path, tmp_path / "m.pt2", compression=zipfile.ZIP_DEFLATED)
    program, eager = taper.load(path, mmap=form != "read"), write_archive.Net()
    assert program.extra_files == {"note.txt": "hello"}
    for rows, sign in ((2, 1), (9, -1)):
        x, shift = torch.arange(rows * 3.0).view(rows, 3).cos() * 1.1, sign * torch.ones(3)
        assert_same(to_torch(program(x, shift=shift)), eager(x, shift=shift))
    with pytest.raises(taper.Error, match="at most 9"):
        program(torch.ones(10, 3), shift=torch.ones(3))


def test_several_programs_in_one_archive(tmp_path):
    from torch.export.pt2_archive._package import package_pt2

    modules, x = {"encoder": nn.Linear(2, 3), "decoder": nn.Linear(2, 4)}, torch.ones(2)
    package_pt2(
        str(tmp_path / "m.pt2"),
        exported_programs={k: torch.export.export(m, (x,)) for k, m in modules.items()},
    )
    for name, module in modules.items():
        assert_same(to_torch(taper.load(tmp_path / "m.pt2", model=name)(x)), module(x))
    with pytest.raises(taper.Error, match=r"several programs.*: encoder, decoder"):
        taper.load(tmp_path / "m.pt2")
    with pytest.raises(taper.Error, match="no program 'other', only: encoder, decoder"):
        taper.load(tmp_path / "m.pt2", model="other")


@pytest.mark.parametrize(("old", "new"), [(b'"-Infinity"', b"-Infinity"), (b'"cpu"', b'"cuda"')])
def test_bare_infinities_and_gpu_tags(old, new, tmp_path):
    path = save(tmp_path / "a.pt2", lambda x: x.masked_fill(x > 0, -torch.inf) + torch.ones(2), torch.ones(2))
    assert old in path.read_bytes()
    rezip(
        path,
        tmp_path / "b.pt2",
        lambda name, data: data.replace(old, new) if name.endswith(".json") else data,
    )
    assert taper.load(tmp_path / "b.pt2")(torch.tensor([1.0, -3.0])).tolist() == [-torch.inf, -2]


@pytest.mark.parametrize(
    "text", ["0E-62", "-0.0", "5e-324", "1.7976931348623157e308", "0.1e1", "18446744073709551615", "NaN"]
)
def test_numbers_in_a_graph_are_read_exactly(text, tmp_path):
    x = torch.ones(1, dtype=torch.float64)
    path = save(tmp_path / "a.pt2", lambda x: x * 0.375, x)
    rezip(path, tmp_path / "b.pt2", lambda name, data: data.replace(b"0.375", text.encode()))
    assert repr(taper.load(tmp_path / "b.pt2")(x).item()) == repr(float(text))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "the file is empty"),
        (
            lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "Git LFS pointer.*git lfs pull",
        ),
        (lambda: b"<!DOCTYPE html><html>", "web page"),
        (lambda: b"\x08\x09\x12\x07pytorch", "ONNX"),
        (lambda: ARCHIVES[0].read_bytes()[:3000], "cut short"),
        (lambda: saved_bytes(torch.save, nn.Linear(2, 2).state_dict()), "torch.save file.*load_tensors"),
        (
            lambda: saved_bytes(torch.jit.save, torch.jit.trace(nn.ReLU(), torch.ones(1))),
            "TorchScript.*torch.export.save",
        ),
        (lambda: safetensors_file({}), "holds tensors and no graph"),
        (
            lambda: zipped({"m/archive_format": "pt2", "m/data/aotinductor/model/a.so": ""}),
            "AOTInductor package",
        ),
        (lambda: zipped({"notes.txt": ""}), "not an exported program: it holds 'notes.txt'"),
        (
            lambda: zipped({"serialized_exported_program.json": '{"schema_version": {"major": 7}}'}),
            "PyTorch 2.6 or later",
        ),
        (lambda: zipped({"serialized_exported_program.json": "[" * 999}), "JSON is broken"),
        (lambda: zipped({"serialized_exported_program.json": "[" * 10**6}), "nested more than 1000 deep"),
    ],
)
def test_other_files_are_named_for_what_they_are(content, message, tmp_path):
    (tmp_path / "m.pt2").write_bytes(content())
    with pytest.raises(taper.Error, match=r"m\.pt2: .*" + message):
        taper.load(tmp_path / "m.pt2")


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in (
        (tmp_path / "none.pt2", "No such file"),
        (tmp_path, "folder"),
        (tmp_path / "pipe", "pipe or a device"),
    ):
        with pytest.raises(taper.Error, match=message):
            taper.load(path)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (0, "weight 'weight': it was saved with no data"),
        (16, "weight 'weight': .*needs 256 bytes, but its storage has 16"),
    ],
)
def test_weights_without_their_bytes(size, message, tmp_path):
    path = save(tmp_path / "a.pt2", nn.Linear(8, 8, bias=False), torch.ones(8))
    rezip(path, tmp_path / "b.pt2", lambda name, data: data[:size] if name.endswith("weight_0") else data)
    with pytest.raises(taper.Error, match=message):
        taper.load(tmp_path / "b.pt2")


class Lying(nn.Module):
    def forward(self, x):
        first, second = x.float().split(2, 1)
        with torch.no_grad():
            third = x.size(0) * second
        return nn.functional.dropout(first.max(0)[0], 0.5, False) + third


def node_of(graph, name):
    return next(node for node in graph["nodes"] if name in node["target"])


def depend_on_size(graph, name, index):
    size = node_of(graph, "sym_size")["outputs"][0]
    node_of(graph, name)["inputs"][index]["arg"] = size


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("lie", "message"),
    [
        (lambda g: node_of(g, "max")["outputs"].pop(), "the results that the file declares"),
        (
            lambda g: node_of(g, "split").update(outputs=node_of(g, "max")["outputs"]),
            "the results that the file declares",
        ),
        (lambda g: node_of(g, "split")["inputs"][1].update(arg={"as_int": 4}), "split"),
        (lambda g: depend_on_size(g, "set_grad", 0), "a flag that must be a constant"),
        (lambda g: depend_on_size(g, "dropout", 2), None),
        (lambda g: node_of(g, "_assert").update(outputs=node_of(g, "sym_size")["outputs"]), "None"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*training mode")
def test_what_the_fuzzer_of_graphs_found(lie, message, grad, tmp_path):
    def edit(name, data):
        if name.endswith("model.json"):
            lie((document := json.loads(data))["graph_module"]["graph"])
            return json.dumps(document)
        return data

    path = save(tmp_path / "a.pt2", Lying(), torch.ones(3, 4), dynamic_shapes=({0: torch.export.Dim("n")},))
    with pytest.raises(REFUSALS, match=message) if message else contextlib.nullcontext():
        program = taper.load(rezip(path, tmp_path / "b.pt2", edit))
        assert program(taper.ones(5, 4, requires_grad=grad)).shape == (5, 2)


def test_damaged_graphs_are_refused_or_run(tmp_path):
    """Seeded edits to the JSON's numbers, names and structure must end in a result or an error."""
    chance = random.Random(0)
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 2),
    )
    x = torch.ones(2, 2, 6, 6)
    subjects = [
        (save(tmp_path / "a.pt2", module.eval(), x), (x,), {}),
        (ARCHIVES[0], (torch.ones(2, 3),), {"shift": torch.ones(3)}),
    ]

    def places(node):
        for key, child in (
            node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
        ):
            if key != "metadata":
                yield node, key
                yield from places(child)

    def damage(name, data):
        if not name.endswith(("model.json", "program.json")):
            return data
        document = json.loads(data)
        found = list(places(document))
        (node, key), (other, other_key) = chance.choice(found), chance.choice(found)
        similar = [n[k] for n, k in found if k == key]
        choices = (
            [0, -1, 1, 3, 2**31, 2**62]
            if type(node[key]) is int
            else [None, [], {}, other[other_key], *chance.choices(similar, k=6)]
        )
        node[key] = json.loads(json.dumps(chance.choice(choices)))
        return json.dumps(document)

    refused = 0
    for trial in range(1500):
        source, args, kwargs = subjects[trial % 2]
        try:
            taper.load(rezip(source, tmp_path / "b.pt2", damage))(*args, **kwargs)
        except REFUSALS:
            refused += 1
    assert refused > 300


def all_dtypes(skip=()):
    return {
        name: (torch.arange(6).view(2, 3) % 5).to(getattr(torch, name)).T
        for name in DTYPES
        if name not in skip
    }


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    for name, want in expected.items():
        got = torch.from_dlpack(actual[name])
        assert (got.dtype, got.shape, got.tolist()) == (want.dtype, want.shape, want.tolist())


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_state_dicts_keep_strides_and_sharing(options, tmp_path):
    pool = torch.arange(10.0)
    state = {
        "strided": pool.as_strided((2, 3), (1, 2)),
        "head": pool[:4],
        "tail": nn.Parameter(pool[6:], False),
        "none": torch.ones(2, 0),
    }
    state |= all_dtypes(("uint16", "uint32", "uint64") if "_use_new_zipfile_serialization" in options else ())
    torch.save(
        {"epoch": 3, "rate": 0.1, "size": torch.Size([1]), "model": nn.ParameterDict().state_dict() | state},
        tmp_path / "s.pt",
        **options,
    )
    loaded = taper.load_tensors(tmp_path / "s.pt")
    assert_identical(loaded, {f"model.{name}": tensor for name, tensor in state.items()})
    loaded["model.head"].zero_()
    assert loaded["model.strided"].tolist() == [[0, 0, 4], [0, 0, 5]]
    assert taper.load_tensors(tmp_path / "s.pt")["model.head"].tolist() == [0, 1, 2, 3]


def test_lazy_conjugates_are_applied(tmp_path):
    torch.save(torch.tensor([1 + 2j]).conj(), tmp_path / "s.pt")
    assert taper.load_tensors(tmp_path / "s.pt")["tensor"].tolist() == [1 - 2j]


@pytest.mark.parametrize("extension", ["pt", "safetensors", "npz"])
def test_round_trips_through_each_owner(extension, tmp_path):
    tensors = all_dtypes(["bfloat16"] if extension == "npz" else []) | {
        'odd "name"/é\n': torch.tensor(1.5),
        "none": torch.ones(0, 2),
    }
    path = tmp_path / f"t.{extension}"
    taper.save_tensors(tensors, path)
    assert_identical(taper.load_tensors(path), tensors)
    theirs = {"pt": torch.load, "safetensors": safetensors.torch.load_file, "npz": np.load}[extension](path)
    assert_identical({name: theirs[name] for name in tensors}, tensors)


def test_files_of_numpy_and_safetensors(tmp_path):
    array = np.arange(6).reshape(2, 3)
    for variant in (array, np.asfortranarray(array), array.astype(">f4"), array.astype(">c8"), np.float16(2)):
        np.save(tmp_path / "a.npy", variant)
        assert taper.load_tensors(tmp_path / "a.npy")["tensor"].tolist() == variant.tolist()
    np.savez_compressed(tmp_path / "a.npz", x=array)
    assert taper.load_tensors(tmp_path / "a.npz")["x"].tolist() == array.tolist()
    unaligned = safetensors_file(
        {"__metadata__": {}, "x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}},
        struct.pack("<2f", 1.5, -2),
    )
    (tmp_path / "a.safetensors").write_bytes(unaligned)
    x = taper.load_tensors(tmp_path / "a.safetensors")["x"]
    assert x.tolist() == [1.5, -2] and x.data_ptr() % 4 == 0


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("made-by-a-pickle",)


def nested(depth, width):
    value = []
    for _ in range(depth):
        value = [value] * width
    return zipped({"a/data.pkl": pickle.dumps(value, 2)})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            lambda: safetensors_file(
                {"w": {"dtype": "F32", "shape": [8, 8], "data_offsets": [0, 16]}}, bytes(16)
            ),
            "tensor 'w': .*needs 256 bytes, but has 16",
        ),
        (
            lambda: safetensors_file(
                {"w": {"dtype": "F32", "shape": [8], "data_offsets": [0, 32]}}, bytes(9)
            ),
            "tensor 'w': .*cut short",
        ),
        (
            lambda: safetensors_file(
                {"w": {"dtype": "F8_E4M3", "shape": [], "data_offsets": [0, 1]}}, bytes(1)
            ),
            "F8_E4M3 is not supported",
        ),
        (lambda: saved_bytes(torch.save, {"x": RunsCode()}), "'x': it is made by posix.mkdir"),
        (lambda: saved_bytes(torch.save, nn.Linear(1, 1)), "torch.nn.modules.linear.Linear.*state_dict"),
        (lambda: saved_bytes(torch.save, {"s": torch.eye(2).to_sparse()}), "_rebuild_sparse_tensor"),
        (lambda: saved_bytes(lambda file: np.save(file, np.array([{}]))), "dtype '|O' is not supported"),
        (lambda: ARCHIVES[-1].read_bytes(), r"exported program.*load\(\)"),
        (lambda: nested(100, 1), "nested more than 64 deep"),
        (lambda: nested(40, 2), "more than 2000000 values"),
    ],
)
def test_bad_tensor_files(content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").write_bytes(content())
    with pytest.raises(taper.Error, match=message):
        taper.load_tensors("file")
    assert os.listdir() == ["file"]


@pytest.mark.parametrize("extension", ["pt", "safetensors", "npz", "npy"])
def test_damaged_tensor_files_are_refused_or_read(extension, tmp_path):
    chance, path = random.Random(0), tmp_path / f"t.{extension}"
    taper.save_tensors({"a": taper.ones(2, 3)}, path)
    original, refused = path.read_bytes(), 0
    for trial in range(1000):
        data = bytearray(original[: chance.randrange(1, len(original))] if trial % 4 == 0 else original)
        data[chance.randrange(len(data))] = chance.choice([0, 255, ord("9"), chance.randrange(256)])
        path.write_bytes(data)
        try:
            for tensor in taper.load_tensors(path).values():
                tensor.clone()
        except REFUSALS:
            refused += 1
    assert refused > 250


def test_a_failed_save_keeps_the_old_file(tmp_path):
    taper.save_tensors({"a": taper.ones(1)}, tmp_path / "t.npz")
    with pytest.raises(taper.Error, match="NumPy has no bfloat16"):
        taper.save_tensors({"b": taper.zeros(1), "c": taper.ones(1).bfloat16()}, tmp_path / "t.npz")
    assert list(taper.load_tensors(tmp_path / "t.npz")) == ["a"] and os.listdir(tmp_path) == ["t.npz"]
