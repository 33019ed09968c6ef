"""Holds every #include to the layers of docs/architecture.md."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CPU_KERNELS = {"backends/cpu/kernels", "backends/cpu/simd"}
CPU = CPU_KERNELS | {"backends/cpu"}
FRONT_ENDS = set("profiler quantization runtime compiler formats graph autograd core".split()) | CPU
# What each layer may include besides itself, `base` and `core/fused`. A file is in the layer whose name is
# the longest start of its path.
ALLOWED = {
    "base": set(),
    "core": set(),
    "core/fused": set(),
    "ops": {"core"} | CPU_KERNELS,
    "autograd": {"core"},
    "graph": {"core"},
    "transforms": {"graph", "autograd", "core"},
    "compiler": {"graph", "autograd", "core"},
    "backends/cpu/simd": CPU_KERNELS,
    "backends/cpu/kernels": set(),
    "backends/cpu": {"compiler", "graph", "core", "backends/cpu/kernels"},
    "backends/fake": {"core"},
    "backends/gpu": {"profiler", "runtime", "compiler", "graph", "core"} | CPU_KERNELS,
    "formats": {"transforms", "graph", "core"},
    "formats/onnx": {"formats", "graph", "core"},
    "runtime": {"formats/onnx", "compiler", "formats", "graph", "autograd", "core"} | CPU,
    "quantization": {"runtime", "compiler", "formats", "graph", "core", "backends/cpu/kernels"},
    "nn": {"runtime", "formats", "autograd", "core"},
    "lora": {"nn", "quantization", "runtime", "compiler", "formats", "graph", "autograd", "core"},
    "capi": {"lora", "nn", "runtime", "formats", "graph", "autograd", "core"},
    "profiler": {"compiler", "formats", "graph", "core"} | CPU_KERNELS,
    "profiler/monitor": {"formats"},
    "distributed": {"distributed/flight", "nn", "runtime", "formats", "autograd", "core"},
    "distributed/flight": {"formats", "core"},
    "text": {"quantization", "capi", "runtime", "compiler", "formats", "graph", "autograd", "core"}
    | CPU_KERNELS,
    "hipify": set(),
    "hipify/command": {"hipify", "formats"},
    "cli": FRONT_ENDS
    | {"distributed/flight", "backends/gpu", "hipify", "hipify/command", "profiler/monitor", "text"},
    "python": FRONT_ENDS
    | {
        "distributed",
        "backends/fake",
        "backends/gpu",
        "hipify",
        "formats/onnx",
        "nn",
        "lora",
        "text",
        "transforms",
    },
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
    "lora.h": "lora",
    "flops.h": "graph",
    "func.h": "transforms",
    "profiler.h": "profiler",
    "distributed.h": "distributed",
    "data_parallel.h": "distributed",
    "library.h": "autograd",
    "gpu.h": "backends/gpu",
    "fake.h": "backends/fake",
    "hipify.h": "hipify",
    "c_api.h": "capi",
    "text.h": "text",
}
PUBLIC |= {"autograd.h": "autograd", "compile.h": "runtime", "nn.h": "nn", "optim.h": "nn", "data.h": "nn"}


def layer_of(header: str) -> str | None:
    folder, _, name = header.partition("/")
    if folder == "taper" or header in ("op_args.h", "op_nodes.h"):
        return name.partition("/")[0] if "/" in name else PUBLIC.get(name, "core")
    return max((layer for layer in ALLOWED if header.startswith(f"{layer}/")), key=len, default=None)


def violations(path: Path, text: str) -> list[str]:
    """`path` is relative to the project's root."""
    if path.suffix not in (".h", ".cpp") or not path.as_posix().startswith(
        ("include/", "src/", "python/src/")
    ):
        return []
    public = path.parts[0] == "include"
    layer = layer_of(path.as_posix().removeprefix("include/").removeprefix("src/"))
    if layer is None:
        return [f"{path}: the folder is not one of the layers"]
    # The descriptions of fused operations hold no tensor, so even the CPU's kernels may include them.
    allowed = ALLOWED[layer] | {layer, "base"} | (set() if layer == "base" else {"core/fused"})
    found = []
    for header in re.findall(r'^\s*#\s*include\s*[<"](.*)[>"]', text, re.MULTILINE):
        target = layer_of(header)
        is_simd = header.startswith("hwy/") or header.endswith("intrin.h") or header == "arm_neon.h"
        if (
            ".." in header
            or (target and target not in allowed)
            or (target and public and not header.startswith("taper/"))
            or (is_simd and layer not in CPU_KERNELS)
        ):
            found.append(f"{path}: {'a public header' if public else layer} may not include {header}")
    return found
