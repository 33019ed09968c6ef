"""The promised names: those that the manual shows, or covers by a rule such as "operators have ATen's names".

public_names.txt lists them, and tools/docs makes the reference from that list. Running this script adds the
names that are new to the list, and drops none. To keep a new name off the list, add it to NOT_PROMISED.
"""

import contextlib
import enum
import importlib
import inspect
import json
import re
import subprocess
from pathlib import Path

import taper
from oracle import BUILD, command

ROOT = Path(__file__).parent.parent.parent
LIST = ROOT / "tests/python/public_names.txt"
PACKAGE = Path(taper.__file__).parent

# Names that a program can reach, but that may change in any release. Each pattern also covers the members and
# the parameters of the name that it matches.
NOT_PROMISED = {
    "c++": [
        # Assignment is deleted or ordinary, and these constructors take Taper's internal types.
        r".*::operator =",
        r"taper::(Program::Program|HookHandle::HookHandle|autograd::FunctionContext::FunctionContext)",
        r"taper::nn::parallel::NoSyncGuard::NoSyncGuard",
        # A program passes values that convert to these types, and has no need to look inside.
        r"taper::(EllipsisType|Index::value|SizeList|Size::value|Scalar::is_\w+|Device::is_gpu)",
        # How layers take their arguments, and how a DataLoader makes its batches.
        r"taper::nn::(Argument|Layer|Module::(call|set_forward))",
        r"taper::nn::(AffineLayer|Padding|Placement|\w+(Options|Masks|Nd))",
        r"taper::nn::\w+::(kName|kInputs|forward|weight|build_|call_)",
        r"taper::data::(DataLoader::Iterator|batch_indices)",
        # What the profiler's own reports are made from.
        r"taper::profiler::(Origin|Description::(origins|fused|output_shapes))",
        r"taper::profiler::(Event::(least_time|counted_time)|EventList::dropped)",
        r"taper::distributed::available_backends",
        r"taper::text::tokenization",
    ],
    "python": [
        # PyTorch has nothing under these names.
        r"taper\.nn\.modules\.(reshaping|utils|loss\.CosineSimilarity)",
        r"taper\.dtype\.(bool|(u?int|b?float|complex)\d+)",
        r"taper\.(layout|memory_format)\.\w+",
        r"taper\.autograd\.is_inference_mode_enabled",
        r"taper\.distributed\.ProcessGroup\.(backend|ranks)",
        r"taper\.nn\.functional\.(batch_norm\(use_input_stats\)|instance_norm\(training\))",
        r"taper\.tensordot\(lists\)",
        # The functions of these names hide the modules, as in PyTorch.
        r"taper\.nn\.utils\.(spectral|weight)_norm\.\w+",
        r"taper\.(cuda\.)?\w+Tensor\.device_type",
        # A program receives objects of these classes, and never constructs one.
        r"taper\.(distributed\.Work|library\.CustomOp|hipify\.PortingWarning)\(\w+\)",
        r"taper\.profiler\.(Allocation|EventList|FunctionEvent|Interval)\(\w+\)",
        # What the profiler's own reports are made from.
        r"taper\.profiler\.(Origin|FunctionEvent\.origins)",
    ],
}


def tags(*files):
    options = ["--output-format=json", "--language-force=c++", "--kinds-c++=+p-d", "--fields=+aS", "-o", "-"]
    return map(
        json.loads, subprocess.check_output(["ctags-universal", *options, *files], text=True).splitlines()
    )


def c_names():
    """The C API's declarations, with their types, values and order, because the ABI is promised too."""
    headers = "".join(path.read_text() for path in sorted((ROOT / "include").rglob("c_api.h")))
    text = re.sub(r"(?s)/\*.*?\*/|#ifdef __cplusplus.*?#endif|#[^\n]*", "", headers)
    yield from re.findall(r"TAPER_\w+ = -?\d+", text)
    for statement in re.findall(r"(?s)typedef struct (\w+) (\{.*?\}) \1;|([^;{}]*\)|typedef [\w ]+);", text):
        yield " ".join(" ".join(statement).split())


def cpp_names():
    headers = [
        path for folder in (ROOT / "include", BUILD / "generated") for path in folder.glob("taper/**/*.h")
    ]
    for tag in tags(*(path for path in headers if path.name != "c_api.h")):
        name = f"{tag.get('scope', '')}::{tag['name']}".lstrip(":")
        is_internal = re.search(
            r"detail|__anon|~|::(says_stop|group)_$|Scalar::Kind|[A-Z]\w*_(::|$)", name
        ) or (tag["kind"] != "prototype" and name.endswith("_"))
        if tag.get("access", "public") == "public" and not is_internal:
            yield name
    yield from (f"taper::Tensor::{tag['name']}" for tag in tags(BUILD / "generated/taper/tensor_methods.inc"))


def with_parameters(name, thing):
    yield name
    parameters = []
    # What `inspect` says of a native function or an enumeration depends on Python's version.
    if signatures := getattr(thing, "__nb_signature__", None):
        parameters = re.findall(r"[(,] ?(?!arg\d*:)(\w+):", " ".join(text for text, *_ in signatures))
    elif not isinstance(thing, enum.EnumMeta):
        with contextlib.suppress(TypeError, ValueError):
            parameters = [
                parameter.name
                for parameter in inspect.signature(thing).parameters.values()
                if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            ]
    yield from (f"{name}({p})" for p in parameters if p not in ("self", "args", "kwargs") and p[0] != "_")


def python_names():
    paths = [*PACKAGE.glob("*.py"), *PACKAGE.glob("*/*.py"), *PACKAGE.glob("*/*/*.py")]
    modules = {
        ".".join(("taper", *p.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(".__init__")
        for p in paths
    }
    for module in (importlib.import_module(name) for name in sorted(modules) if "._" not in name):
        yield module.__name__
        late = taper._support.LATE_NAMES if module is taper else ()
        for name in getattr(module, "__all__", None) or [*dir(module), *late]:
            thing = getattr(module, name)
            home = getattr(thing, "__name__" if inspect.ismodule(thing) else "__module__", None) or "taper"
            if name.startswith("_") or not home.startswith("taper"):
                continue
            if module.__name__.startswith("taper.nn.modules") and getattr(taper.nn, name, None) is thing:
                # The layer's parameters and methods are listed once, under taper.nn.
                yield f"{module.__name__}.{name}"
                continue
            yield from with_parameters(f"{module.__name__}.{name}", thing)
            for member in vars(thing) if inspect.isclass(thing) else ():
                if not member.startswith("_"):
                    yield from with_parameters(f"{module.__name__}.{name}.{member}", getattr(thing, member))


def command_names():
    for name in re.findall(r"(?m)^  ([a-z]+)  ", command("--help").stdout):
        yield from (
            f"{name} {flag}" for flag in re.findall(r"--[a-z][a-z0-9-]*", command(name, "--help").stdout)
        )


def is_promised(kind, name):
    members = r"((::|\.|\().*)?"
    return not any(re.fullmatch(f"({pattern}){members}", name) for pattern in NOT_PROMISED.get(kind, ()))


def present():
    """The names of this build that belong on the list."""
    kinds = {"c": c_names, "c++": cpp_names, "python": python_names, "command": command_names}
    return {f"{kind} {name}" for kind, names in kinds.items() for name in names() if is_promised(kind, name)}


def listed():
    return set(LIST.read_text().splitlines())


if __name__ == "__main__":
    LIST.write_text("".join(f"{name}\n" for name in sorted(listed() | present())))
