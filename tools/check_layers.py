"""Holds every #include to the layers of docs/architecture.md."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FRONT_ENDS = set("profiler quantization runtime compiler formats graph autograd core cpu".split())
# What each folder may include besides itself and `base`.
ALLOWED = {
    "base": set(),
    "cpu": set(),
    "core": set(),
    "ops": {"core", "cpu"},
    "autograd": {"core"},
    "graph": {"core"},
    "compiler": {"graph", "autograd", "core", "cpu"},
    "formats": {"graph", "core"},
    "onnx": {"formats", "graph", "core", "cpu"},
    "runtime": {"onnx", "compiler", "formats", "graph", "autograd", "core", "cpu"},
    "quantization": {"runtime", "compiler", "formats", "graph", "core", "cpu"},
    "nn": {"runtime", "formats", "autograd", "core"},
    "capi": {"nn", "runtime", "formats", "graph", "autograd", "core"},
    "profiler": {"compiler", "formats", "graph", "core", "cpu"},
    "monitor": {"formats"},
    "flight": {"formats", "core"},
    "gpu": {"profiler", "runtime", "core", "cpu"},
    "hipify": set(),
    "distributed": {"flight", "nn", "runtime", "formats", "autograd", "core"},
    "cli": FRONT_ENDS | {"flight", "gpu", "hipify", "monitor"},
    "python": FRONT_ENDS | {"distributed", "gpu", "hipify", "onnx", "nn"},
}
# The layer of each public or generated header that is not part of `core`.
PUBLIC = dict.fromkeys(("error.h", "dtype.h", "shape.h", "settings.h", "limits.h", "cancel.h"), "base")
PUBLIC |= {
    "taper.h": "python",  # All of them.
    "io.h": "formats",
    "program.h": "runtime",
    "embedded.h": "runtime",
    "extension.h": "python",
    "quantize.h": "quantization",
    "flops.h": "graph",
    "profiler.h": "profiler",
    "distributed.h": "distributed",
    "data_parallel.h": "distributed",
    "library.h": "autograd",
    "gpu.h": "gpu",
    "hipify.h": "hipify",
    "c_api.h": "capi",
}
PUBLIC |= {"autograd.h": "autograd", "compile.h": "runtime", "nn.h": "nn", "optim.h": "nn", "data.h": "nn"}


def layer_of(header: str) -> str | None:
    folder, _, name = header.partition("/")
    if folder == "taper" or header == "op_args.h":
        return PUBLIC.get(name, "core")
    return folder if name and folder in ALLOWED else None


def violations(path: Path, text: str) -> list[str]:
    """`path` is relative to the project's root."""
    if path.suffix not in (".h", ".cpp") or not path.as_posix().startswith(
        ("include/", "src/", "python/src/")
    ):
        return []
    public = path.parts[0] == "include"
    layer = PUBLIC.get(path.name, "core") if public else path.parts[1] if path.parts[0] == "src" else "python"
    if layer not in ALLOWED:
        return [f"{path}: the folder is not one of the layers"]
    found = []
    for header in re.findall(r'^\s*#\s*include\s*[<"](.*)[>"]', text, re.MULTILINE):
        target = layer_of(header)
        is_simd = header.startswith("hwy/") or header.endswith("intrin.h") or header == "arm_neon.h"
        if (
            ".." in header
            or (target and target not in ALLOWED[layer] | {layer, "base"})
            or (target and public and not header.startswith("taper/"))
            or (is_simd and layer != "cpu")
        ):
            found.append(f"{path}: {'a public header' if public else layer} may not include {header}")
    return found
