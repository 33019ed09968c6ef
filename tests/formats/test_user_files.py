"""Files as users have them: each gives the clean file's result, or says what is wrong and what to do."""

import collections
import io
import json
import os
import shutil
import struct
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import write_state
from torch import nn
from torch.nn import functional as F

import taper
from archives import rezip, saved_bytes, zipped
from oracle import command, report, save, to_torch

DATA = Path(write_state.__file__).parent
X = torch.tensor([[1.0, -2.0, 3.0]])
APPLE_DOUBLE = b"\x00\x05\x16\x07" + bytes(22)


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 2))


@pytest.fixture(scope="module")
def clean(module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    torch.export.save(torch.export.export(module, (X,)), folder / "model.pt2", extra_files={"._note": "kept"})
    torch.save(module.state_dict(), folder / "model.pt")
    return folder


def assert_as_clean(path, module, **options):
    if path.suffix == ".pt":
        return torch.testing.assert_close(
            to_torch(taper.load_tensors(path, **options)), dict(module.state_dict())
        )
    program = taper.load(path, **options)
    assert program.extra_files == {"._note": "kept"}
    torch.testing.assert_close(to_torch(program(X)), module(X))


@pytest.mark.parametrize("name", ["model.pt2", "model.pt"])
@pytest.mark.parametrize(
    "how",
    [
        "zip -r ../out .",
        "zip -r -0 -fz ../out .",
        "zip -r - . | cat > ../out.zip",
        "cd model && zip -r ../../out .",
        "cd .. && zip -r out unpacked",
    ],
)
def test_zipped_again_with_a_desktops_strays(clean, module, name, how, tmp_path):
    zipfile.ZipFile(clean / name).extractall(unpacked := tmp_path / "unpacked")
    for path in list(unpacked.rglob("*")):
        for stray in (".DS_Store", "Thumbs.db", "desktop.ini") if path.is_dir() else ():
            (path / stray).write_text("stray")
        for fork in (path, unpacked / "__MACOSX" / path.relative_to(unpacked)):
            fork.parent.mkdir(parents=True, exist_ok=True)
            fork.with_name("._" + fork.name).write_bytes(APPLE_DOUBLE)
    subprocess.run(how, shell=True, cwd=unpacked, check=True, capture_output=True)
    assert_as_clean((tmp_path / "out.zip").rename(tmp_path / name), module, verify=True)


@pytest.mark.parametrize(
    "name", ["mön modèle (1).pt2", "模型.zip", "no extension", "-x.PT2", os.fsdecode(b"latin\xe9.pt2")]
)
def test_any_name(clean, module, name, tmp_path):
    assert_as_clean(Path(shutil.copy(clean / "model.pt2", tmp_path / name)), module)
    assert report("inspect", tmp_path / name)["checksums"] == "verified"


def test_names_inside_the_archive(clean, module, tmp_path):
    with zipfile.ZipFile(clean / "model.pt2") as old:
        entries = {
            n.replace("model/", "mön modèle/", 1).replace("/", "\\"): old.read(n) for n in old.namelist()
        }
    (tmp_path / "m.pt2").write_bytes(zipped(entries))
    assert_as_clean(tmp_path / "m.pt2", module)


def test_from_a_file_object(clean, module):
    stream = io.BytesIO((clean / "model.pt2").read_bytes())
    torch.testing.assert_close(to_torch(taper.load(stream)(X)), module(X))
    with pytest.raises(taper.Error, match=r"seek\(0\)"):
        taper.load(stream)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("gzip -c model.pt2 > out", "compressed with gzip. Unpack it"),
        ("tar cf out model.pt2", "tar archive. Unpack it"),
        ("zip - model.pt2 > out", "holds 'model.pt2'.*unpack it"),
        ("zip -r -P secret - model > out", "encrypted.*no password"),
        ("zip -r -Z bzip2 - model > out", "other than deflate.*zip -r"),
        ("cp -r model copy && zip -r - model copy > out", "several saved files"),
        ("mv model out", "folder.*zip it again"),
    ],
)
def test_wrappings_that_are_refused(clean, how, message, tmp_path):
    zipfile.ZipFile(shutil.copy(clean / "model.pt2", tmp_path)).extractall(tmp_path)
    subprocess.run(how, shell=True, cwd=tmp_path, check=True, capture_output=True)
    with pytest.raises(taper.Error, match=message):
        taper.load(tmp_path / "out")


class SparseFile(io.FileIO):
    def write(self, data):
        if len(data) < 1 << 20:
            return super().write(data)
        self.seek(len(data), os.SEEK_CUR)
        return len(data)


def test_an_archive_over_four_gibibytes(tmp_path):
    """One weight is that large, and every other entry lies past it. The file is nearly all a hole."""
    rows, width, chunk = 2**20 + 1, 1024, bytes(1 << 26)
    with torch.device("meta"):
        table = save(tmp_path / "a.pt2", nn.Embedding(rows, width), torch.tensor([0]))
    with (
        zipfile.ZipFile(table) as old,
        SparseFile(tmp_path / "b.pt2", "w") as file,
        zipfile.ZipFile(file, "w") as new,
    ):
        weight = next(name for name in old.namelist() if name.endswith("weight_0"))
        padded = zipfile.ZipInfo(weight)
        padded.extra = struct.pack("<2H", 0x4246, 4 + -len(weight) % 4 + 2) + bytes(4 + -len(weight) % 4 + 2)
        with new.open(padded, "w", force_zip64=True) as entry:
            for _ in range(2**32 // len(chunk)):
                entry.write(chunk)
            entry.write(np.arange(width, dtype=np.float32).tobytes())
        for name in old.namelist():
            if name != weight:
                new.writestr(name, old.read(name))
    assert taper.load(tmp_path / "b.pt2")(torch.tensor([rows - 1])).tolist() == [list(range(width))]


def test_more_entries_than_a_plain_zip_can_count(tmp_path):
    taper.save_tensors(dict.fromkeys(map(str, range(66_000)), taper.ones(1)), tmp_path / "t.npz")
    subprocess.run(["zip", "-q", "-d", "t.npz", "0.npy", "--out", "u.npz"], cwd=tmp_path, check=True)
    assert (
        len(taper.load_tensors(tmp_path / "u.npz", verify=True))
        == len(np.load(tmp_path / "t.npz")) - 1
        == 65_999
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_saved_on_a_gpu(module, is_zip, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    torch.save(module.state_dict(), tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    assert b"cuda:1" in (tmp_path / "m.pt").read_bytes()
    assert_as_clean(tmp_path / "m.pt", module)


def as_on_a_gpu(function, inputs, folder):
    path = save(folder / "a.pt2", function, *(t.to("meta") for t in inputs))
    return rezip(
        path,
        folder / "b.pt2",
        lambda name, data: data.replace(b'"meta"', b'"cuda"') if name.endswith(".json") else data,
    )


aten = torch.ops.aten
GPU_KERNELS = {
    "flash": (
        lambda q, k, bias: aten._scaled_dot_product_flash_attention(q, k[:, :1], k[:, :1], scale=0.3),
        {"scale": 0.3},
    ),
    "causal": (
        lambda q, k, bias: aten._scaled_dot_product_flash_attention(q, k, k, 0.0, True),
        {"is_causal": True},
    ),
    "efficient": (lambda q, k, bias: aten._scaled_dot_product_efficient_attention(q, k, k, bias, False), {}),
    "cudnn": (lambda q, k, bias: aten._scaled_dot_product_cudnn_attention(q, k, k, bias, False), {}),
}


@pytest.mark.filterwarnings("ignore:.*is never read")
@pytest.mark.parametrize("name", GPU_KERNELS)
def test_the_attention_that_decomposing_on_a_gpu_leaves(name, tmp_path):
    kernel, options = GPU_KERNELS[name]
    q, k, bias = (torch.randn(2, 2, 8, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(3))
    program = taper.load(as_on_a_gpu(lambda *inputs: kernel(*inputs)[0], (q, k, bias), tmp_path))
    keys = k[:, :1] if name == "flash" else k
    expected = F.scaled_dot_product_attention(q, keys, keys, None if options else bias, **options)
    torch.testing.assert_close(to_torch(program(q, k, bias)), expected)


def test_what_only_a_gpu_runs_is_named(tmp_path):
    """With fewer queries than keys, this kernel's mask is not that of scaled_dot_product_attention."""
    kernel, q = GPU_KERNELS["causal"][0], torch.ones(1, 1, 8, 8)
    path = as_on_a_gpu(lambda q: kernel(q[:, :, :2], q, None)[0], (q,), tmp_path)
    with pytest.raises(taper.Error, match=r"flash_attention.*Export it on the CPU"):
        taper.load(path)


@pytest.mark.parametrize("version", ["1.1", "1.10", "2.5"])
def test_checkpoints_of_old_releases(version):
    expected, loaded = write_state.checkpoint(), taper.load(DATA / f"state-{version}.pt", weights_only=True)
    assert (loaded["epoch"], loaded["optimizer"]["param_groups"][0]["lr"]) == (3, 0.25)
    torch.testing.assert_close(to_torch(loaded["model"]), dict(expected["model"]))
    for got, want in zip(
        loaded["optimizer"]["state"].values(), expected["optimizer"]["state"].values(), strict=True
    ):
        assert float(got["step"]) == 1
        torch.testing.assert_close(to_torch(got["exp_avg_sq"]), want["exp_avg_sq"])
    assert taper.load_tensors(DATA / f"state-{version}.pt")["model.0.weight"].stride() == (1, 2)


def test_training_goes_on_from_an_old_optimizers_state():
    def resume(library, version):
        state = library.load(DATA / f"state-{version}.pt", weights_only=True)
        model = library.nn.Sequential(library.nn.Linear(3, 2), library.nn.BatchNorm1d(2))
        model.load_state_dict(state["model"])
        optimizer = library.optim.Adam(model.parameters())
        optimizer.load_state_dict(state["optimizer"])
        for parameter in model.parameters():
            parameter.grad = parameter.detach() * 3
        optimizer.step()
        return dict(model.state_dict())

    for version in ("1.1", "1.10", "2.5"):
        torch.testing.assert_close(to_torch(resume(taper, version)), resume(torch, version))


def test_an_export_that_is_too_old():
    with pytest.raises(taper.Error, match=r"Export it again with PyTorch 2\.6 or later"):
        taper.load(DATA / "too-old-2.5.archive")


def test_what_else_a_checkpoint_holds(tmp_path):
    extras = {"best": np.float64(0.5), "curve": np.arange(3, dtype=">i2"), "shape": torch.Size([2, 3])}
    extras |= {"milestones": collections.Counter({30: 1}), "recent": collections.deque([1, 2])}
    torch.save(extras, tmp_path / "c.pt")
    loaded = taper.load(tmp_path / "c.pt", weights_only=True)
    loaded["curve"] = loaded["curve"].tolist()
    assert loaded == {
        "best": 0.5,
        "curve": [0, 1, 2],
        "shape": (2, 3),
        "milestones": {30: 1},
        "recent": [1, 2],
    }


def test_shards(module, tmp_path):
    from huggingface_hub import save_torch_state_dict

    for safe in (True, False):
        save_torch_state_dict(
            dict(module.state_dict()), tmp_path, max_shard_size=500, safe_serialization=safe
        )
        index = tmp_path / ("model.safetensors.index.json" if safe else "pytorch_model.bin.index.json")
        torch.testing.assert_close(to_torch(taper.load_tensors(index)), dict(module.state_dict()))
    places = json.loads(index.read_text())["weight_map"]
    for place, message in [
        ("gone", "shard 'gone', which must lie beside it"),
        ("../x", "in its own folder"),
        (places["2.bias"], "has no tensor '0.weight'"),
    ]:
        index.write_text(json.dumps({"weight_map": places | {"0.weight": place}}))
        with pytest.raises(taper.Error, match=message):
            taper.load_tensors(index)


@pytest.mark.parametrize("source", ["model.pt2", "model.pt", "torch-2.6.pt2", "torch-2.8.pt2"])
def test_a_damaged_weight(clean, module, source, tmp_path):
    is_own = source.startswith("model")
    weights = module[0].weight.detach() if is_own else torch.tensor([0.5, -1.0, 2.0])
    data = bytearray(((clean if is_own else DATA) / source).read_bytes())
    data[data.index(weights.numpy().tobytes()) + 5] ^= 1
    (path := tmp_path / source).write_bytes(data)
    load = taper.load_tensors if path.suffix == ".pt" else taper.load
    load(path, mmap=True)
    for options in ({}, {"mmap": True, "verify": True}):
        with pytest.raises(taper.Error, match=r"entry '.*' is damaged.*download the file again"):
            load(path, **options)
    if path.suffix == ".pt2":
        assert "checksum" in command("inspect", path, status=1).stderr
        assert "checksum" in command("run", path, status=1).stderr
        assert "checksum" in command("run", path, "--mmap", "--verify", status=1).stderr


def test_a_file_without_checksums_cannot_be_verified(module, tmp_path):
    safetensors.torch.save_file(module.state_dict(), tmp_path / "m.safetensors")
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(module.state_dict(), tmp_path / "m.pt")
    assert_as_clean(tmp_path / "m.pt", module)
    for name in ("m.safetensors", "m.pt"):
        with pytest.raises(taper.Error, match="no checksums"):
            taper.load_tensors(tmp_path / name, verify=True)


@pytest.mark.parametrize(
    ("limit", "value", "kind", "message"),
    [
        ("entries", 5, taper.Error, "more than 5 entries"),
        ("unpacked_bytes", 1000, taper.Error, "unpacks to more than 1000 bytes"),
        ("json_depth", 4, taper.Error, "JSON is nested more than 4 deep"),
        ("nesting", 1, taper.Error, "nested more than 1 deep"),
        ("pickle_objects", 9, taper.Error, "more than 9"),
        ("pickle_values", 2, taper.Error, "more than 2"),
        ("rank", 1, taper.Error, "at most 1 dimensions"),
        ("allocation_bytes", 999, MemoryError, "the limit is 999 at a time"),
        ("memory_bytes", 999, taper.OutOfMemoryError, "the limit is 999 in all"),
    ],
)
def test_limits(limit, value, kind, message, tmp_path):
    path = rezip(DATA / "torch-2.6.pt2", tmp_path / "m.pt2", compression=zipfile.ZIP_DEFLATED)
    default = taper.get_limit(limit)
    taper.set_limit(limit, value)
    try:
        with pytest.raises(kind, match=f"{message}.*raise the limit '{limit}'"):
            taper.load(path)
    finally:
        taper.set_limit(limit, default)
    taper.load(path)
    assert f"'{limit}'" in command("run", path, status=1, TAPER_LIMITS=f"rank=64,{limit}={value}").stderr


def test_limits_that_are_wrongly_set():
    for name, value, message in [
        ("rank", 65, "from 1 to 64"),
        ("entries", 0, "from 1"),
        ("depth", 1, "only: entries"),
    ]:
        with pytest.raises(taper.Error, match=message):
            taper.set_limit(name, value)
        assert message in command("config", status=1, TAPER_LIMITS=f"{name}={value}").stderr


def test_archives_that_claim_more_than_they_hold(tmp_path):
    data = bytearray(saved_bytes(lambda file: np.savez_compressed(file, x=np.zeros(1000))))
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 2**31)
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(taper.Error, match=r"damaged|unpacks to more"):
        taper.load_tensors(tmp_path / "a.npz")
