"""Keeps PyTorch's exports of whole models from one run of the tests to the next.

Exporting takes longer than all that a test then does with the archive, and Taper has no part in it. An
entry's key covers the libraries' versions, the files that define and export the models, and every weight and
input. An entry leaves out the weights, which the module supplies again, so the restored archive is byte for
byte the one that PyTorch wrote.

TAPER_TEST_EXPORTS names the folder, and turns the cache off if it is empty.
"""

import functools
import hashlib
import importlib.metadata
import os
import pickle
import struct
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
LIBRARIES = ("torch", "torchvision", "timm", "transformers", "sympy")
MODEL_SOURCES = (Path(__file__).with_name("architectures.py"), ROOT / "bench/workloads.py")


def cache_folder():
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "taper/exports")
    return os.environ.get("TAPER_TEST_EXPORTS", default)


@functools.cache
def versions():
    return [sys.version, *map(importlib.metadata.version, LIBRARIES)]


def storages_of(module, inputs):
    """The bytes of each tensor's storage, by the checksum and size that a zip file would give them."""
    found = {}
    for tensor in (*module.parameters(), *module.buffers(), *inputs):
        data = memoryview(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy())
        found[zlib.crc32(data), len(data)] = data
    return found


def remembered(name, storages, sources, compute):
    """The result of compute(). Each name has one entry, which a new key replaces."""
    if not cache_folder():
        return compute()
    texts = [Path(path).read_bytes() for path in (__file__, *MODEL_SOURCES, *sources)]
    key = hashlib.sha256(repr((versions(), texts, list(storages))).encode()).digest()
    entry = Path(cache_folder(), name.replace("/", "-"))
    if entry.exists():
        stored = entry.read_bytes()
        if stored.startswith(key):
            return pickle.loads(stored[len(key) :])
    result = compute()
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as file:
        file.write(key + pickle.dumps(result))
    os.replace(file.name, entry)  # Another process never sees half an entry.
    return result


def without_storages(path, storages):
    """The archive as a list of pieces. A piece is either bytes, or the key of a storage."""
    pieces = []
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        end = 0
        for info in sorted(archive.infolist(), key=lambda info: info.header_offset):
            storage = info.CRC, info.file_size
            if storage not in storages or info.compress_type != zipfile.ZIP_STORED:
                continue
            # An entry's header has 30 bytes, which end with the lengths of the two fields after them.
            file.seek(info.header_offset + 26)
            start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            file.seek(end)
            pieces += [file.read(start - end), storage]
            end = start + info.file_size
        file.seek(end)
        return [*pieces, file.read()]


def cached_value(name, module, inputs, compute, sources):
    """The result of compute(), which may depend only on the module, the inputs and the source files."""
    return remembered(name, storages_of(module, inputs), sources, compute)


def cached_archive(name, module, inputs, path, write, sources):
    """Leaves at `path` the archive that write() would, on the same terms as cached_value()."""
    storages = storages_of(module, inputs)
    path.unlink(missing_ok=True)

    def compute():
        write()
        return without_storages(path, storages)

    pieces = remembered(name, storages, sources, compute)
    if not path.exists():
        with open(path, "wb") as file:
            file.writelines(piece if isinstance(piece, bytes) else storages[piece] for piece in pieces)
    return path
