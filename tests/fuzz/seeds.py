"""Writes the inputs that the fuzzers start from, in a folder for each.

python seeds.py FOLDER
"""

import collections
import contextlib
import hashlib
import io
import json
import re
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from tokenizer_seeds import tokenizer_seeds
from torch import nn

import taper
from cases import CASES
from chat_templates import TEMPLATES, random_template
from operator_checks import TABLE
from quantized_calls import CALLS, own
from random_graphs import RandomGraph
from samples import Sampler
from training_table import ROWS

DATA = Path(__file__).parent.parent / "data"
MODULES = [
    (
        nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        (2, 4, 6, 6),
    ),
    (nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU6(), nn.Conv2d(8, 8, 3, 2, 1, groups=8)), (2, 4, 7, 7)),
    (nn.Sequential(nn.ConvTranspose2d(4, 2, 3, 2), nn.GroupNorm(1, 2), nn.Upsample(None, 1.5)), (2, 4, 3, 3)),
    (nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6), nn.Dropout(), nn.Softmax(-1)), (3, 4)),
    (nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), (2, 3, 8)),
    (nn.LSTM(3, 4, bidirectional=True, batch_first=True), (2, 3, 3)),
]


def written(write, *args, **options):
    stream = io.BytesIO()
    write(*args, stream, **options)
    return stream.getvalue()


def bare(graph):
    """Without what the reader passes over."""
    text = json.dumps(
        json.loads(
            graph,
            object_hook=lambda members: {
                k: v
                for k, v in members.items()
                if k not in ("metadata", "device", "requires_grad", "kind", "storage_offset")
            },
        ),
        separators=(",", ":"),
    )
    return text.encode()


def graph_of(archive):
    with zipfile.ZipFile(io.BytesIO(archive)) as entries:
        return next(
            bare(entries.read(n)) for n in entries.namelist() if n.endswith(("model.json", "program.json"))
        )


def without_checksums(archive, **options):
    """So that a changed byte gets past them."""
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(stream, "w", **options) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return re.sub(
        rb"(PK\x03\x04.{10}|PK\x01\x02.{12}).{4}", rb"\1\0\0\0\0", stream.getvalue(), flags=re.DOTALL
    )


def programs():
    for case in CASES.values():
        module, args, kwargs, shapes, _ = case()
        yield torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    for module, shape in MODULES:
        exported = torch.export.export(
            module.eval(), (torch.ones(shape),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
        )
        yield exported
        if not isinstance(module, nn.LSTM):
            yield exported.run_decompositions()
    for graph in map(RandomGraph, range(12)):
        with torch.no_grad():
            yield torch.export.export(graph.eval(), tuple(graph.inputs()))


def argument(value):
    if isinstance(value, torch.Tensor):
        values = (value.real if value.is_complex() else value).flatten()[:6].tolist() or [0]
        values = [round(v, 1) if isinstance(v, float) else int(v) for v in values]
        return {"dtype": argument(value.dtype), "shape": list(value.shape), "order": 0, "values": values}
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return getattr(taper, str(value).removeprefix("torch.")).value
    if isinstance(value, (list, tuple)):
        return [argument(item) for item in value]
    return value if isinstance(value, (int, float, str)) else None


def packed_calls():
    """Those that no table has, and that a .taper file may hold."""
    rows, image, ones = torch.ones(2, 32), torch.ones(1, 4, 5, 5), torch.ones(4)
    matrix, kernel, depthwise = torch.ones(4, 32), torch.ones(4, 4, 3, 3), torch.ones(4, 1, 3, 3)
    conv, no_epilogue = "stride=[1], padding=[1], dilation=[1], groups=1", "(x0) {}"
    params = "scale=0.5, zero_point=3, quant_min=0, quant_max=255"
    for x, w in ((rows, matrix), (image, kernel)):
        name = "packed_linear" if x is rows else "packed_convolution"
        middle = (w.shape, ones, [torch.ones(1)], "(x0, x1) {x2 = add(x0, x1)}")
        yield "pack_weight", ([w], ones, 1, 0)
        yield name, (x, own("pack_weight", [w], None, 1, 0), *middle, *([conv] if x is image else []))
        for dtype in (torch.bfloat16, torch.float16, torch.int8):
            words = own("pack_words", [w], dtype, 1)
            yield "pack_words", ([w], dtype, 1)
            yield "unpack_words", (words, w.shape, dtype)
            yield "low_precision_matmul", (x, words, *middle, conv, ones, dtype, None, True)
        for output in (None, params):
            by = (ones, ones.int(), ones[0], ones[0].int(), ones[0].byte(), params, output)
            yield "quantized_matmul", (x.byte(), words, *middle, conv, *by)
    nibbles, scales = own("quantize_weight", matrix, 4)
    words, groups = (
        own("pack_words", [nibbles], torch.uint8, 1),
        own("pack_words", [scales], torch.bfloat16, 1),
    )
    yield (
        "low_precision_matmul",
        (rows, words, [4, 32], None, [], no_epilogue, conv, None, torch.uint8, groups, False),
    )
    in_groups = (None, torch.uint8, groups, False, None, True, torch.ones(32), True)
    yield "low_precision_matmul", (rows, words, [4, 32], None, [], no_epilogue, conv, *in_groups)
    yield "dequantize_int4", (nibbles, scales, torch.float32)
    yield "dequantize_bytes", (nibbles, ones[0], ones[0].int(), torch.float32)
    yield from (
        (name, (matrix, bits)) for name in ("quantize_weight", "fake_quantize_weight") for bits in (4, 8)
    )
    yield from ((name, (rows,)) for name in ("quantize_rows", "fake_quantize_rows", "fake_quantize_groups"))
    yield (
        "winograd_convolution",
        (image, own("pack_weight", [kernel], None, 1, 2), kernel, ones, [], no_epilogue, None, [1], 2),
    )
    first = own("pack_weight", [kernel[:, :, :1, :1]], None, 1, 0)
    second = own("pack_weight", [depthwise], None, 4, 0)
    yield (
        "expanded_depthwise",
        (
            image,
            second,
            depthwise.shape,
            ones,
            [],
            no_epilogue,
            conv.replace("groups=1", "groups=4"),
            first,
            ones,
            no_epilogue,
        ),
    )
    yield "recur", (torch.ones(3, 2, 4), first, ones, torch.ones(2, 4), torch.ones(2, 4), 2, True)


def calls():
    found = [(f"taper::{name}", given) for name, given in packed_calls()]
    found += [(name, given) for name, each in CALLS.items() for given in each[:3]]
    for name, rows in ROWS.items():
        for row in rows:
            with contextlib.suppress(RuntimeError):
                found.append((name, row.arguments(Sampler("seed"))))
    for how, (name, arguments) in enumerate(call for call in found for _ in range(2)):
        given = list(arguments)
        named = given.pop() if isinstance(given[-1], dict) else {}
        # PyTorch cannot parse the types in Taper's own schemas. The fuzzer fills in their defaults.
        if named or not name.startswith("taper::"):
            given += [
                named.get(p.name, None if "MemoryFormat" in str(p.real_type) else p.default_value)
                for p in torch._C.parse_schema(TABLE[name][0]).arguments[len(given) :]
            ]
        call = {"op": name, "how": (how + len(name)) % 4, "args": argument(given)}
        yield json.dumps(call, separators=(",", ":")).encode()


def packed(archives):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m.taper")
        for archive in archives:
            for form in (None, "bfloat16", "int8-dynamic", "int8-static", "int4-weight", "int4-dynamic"):
                with contextlib.suppress(RuntimeError, TypeError):  # Most have nothing to quantize.
                    program = taper.load(io.BytesIO(archive), precision=form if form == "bfloat16" else None)
                    if form and "int" in form:
                        calls = (
                            [torch.export.load(io.BytesIO(archive)).example_inputs[0]]
                            if "static" in form
                            else None
                        )
                        program = taper.quantize(program, form, calls)
                    program.save(path)
                    yield path.read_bytes()
    yield from (path.read_bytes() for path in sorted(DATA.glob("*.taper")))


def seeds():
    pool = torch.arange(10.0)
    tensors = {"weight": pool.view(2, 5), "empty": torch.ones(0, 2).half(), "flags": pool > 3}
    state = {
        "model": collections.OrderedDict(tensors, view=nn.Parameter(pool[2::3]), z=torch.tensor(1j).conj()),
        "numbers": [
            1,
            2.5,
            2**40,
            None,
            True,
            "é",
            b"x",
            torch.Size([1]),
            torch.int8,
            {1},
            np.float32(1),
            np.ones(2),
        ],
        "containers": (collections.Counter(a=1), collections.deque([1]), collections.defaultdict(list)),
    }
    arrays = [np.ones((2, 3), ">f4", "F"), np.arange(3), np.complex64(1), np.ones((0, 1), bool)]
    archives = [written(torch.export.save, program) for program in programs()]
    archives += [path.read_bytes() for path in sorted(DATA.glob("*.pt2"))]
    graphs = [graph_of(archive) for archive in archives]
    zips = [written(torch.save, state, pickle_protocol=protocol) for protocol in (2, 4)]
    zips += [written(lambda file: np.savez(file, *arrays)), archives[0], *archives[-5:-3]]
    formulas = re.findall(rb'"expr_str":"([^"]*)"|"(L\[[^"]*)"', b"".join(graphs))
    yield (
        "archive",
        [without_checksums(z, compression=method) for z in zips for method in (0, zipfile.ZIP_DEFLATED)],
    )
    yield (
        "expression",
        [b"".join(f) for f in formulas]
        + [b"max(a, 2) // b ** 2 % 3 >= -1.5e3 and not (a if b else math.floor(c / 2) << 1) != 2"],
    )
    yield "graph", graphs
    yield (
        "chat_template",
        [text.encode() for text in (*TEMPLATES.values(), *map(random_template, range(400)))],
    )
    sources = [path.read_bytes() for path in sorted(DATA.parent.glob("hipify/programs/*"))]
    yield (
        "hipify",
        [options + part for text in sources for part in text.split(b"\n\n") for options in (b"@", b"\x7f")],
    )
    yield "npy", [written(lambda file, array=array: np.save(file, array)) for array in arrays]
    yield "operator", calls()
    yield "packed", packed(archives)
    yield (
        "pickle",
        [
            written(torch.save, content, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
            for protocol in (2, 4, 5)
            for content in (tensors, state)
        ],
    )
    yield (
        "safetensors",
        [safetensors.torch.save(tensors, {"format": "pt"}), b'{"weight_map": {"weight": "a"}}'],
    )
    yield "schema", [str(schema).encode() for schema in torch._C._jit_get_all_schemas()[::20]]
    yield "tokenizer", tokenizer_seeds()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for target, inputs in seeds():
        (folder := Path(sys.argv[1], target)).mkdir(parents=True, exist_ok=True)
        for content in inputs:
            (folder / hashlib.sha1(content).hexdigest()).write_bytes(content)
