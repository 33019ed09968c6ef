"""Which of PyTorch's documented names Taper has, and which of those a test compares with PyTorch.

A name is documented if it is public in the installed PyTorch and has a docstring there. It is public if it is
in its module's `__all__` or, where there is none and in `torch` itself, if it starts with no underscore.
"""

import ast
import functools
import importlib
import inspect
import re
from dataclasses import dataclass
from pathlib import Path

import torch

import taper

from . import modules, suite

TESTS = Path(__file__).parents[2]
# For each namespace, the modules whose names it counts.
NAMESPACES = {
    "torch": [""],
    "Tensor": ["Tensor"],
    "nn": ["nn", "nn.init", "nn.utils"],
    "nn.functional": ["nn.functional"],
    "optim": ["optim", "optim.lr_scheduler", "optim.swa_utils"],
    "func": ["func"],
    "distributions": ["distributions"],
    "utils.data": ["utils.data"],
}
# A module without `__all__` also shows what it imports from these.
FOREIGN = ("typing", "collections", "torch._jit_internal", "torch.overrides")
IMPORTED = {"nn.functional": re.compile(r"has_torch_function.*|Tensor|DType|ScalingType|SwizzleType")}


def _owner(library, path):
    if path == "Tensor":
        return library.Tensor
    try:
        return importlib.import_module(f"{library.__name__}.{path}".removesuffix("."))
    except ImportError:
        return None


def _public(path):
    """Yields each public function, class and member, and whether it has a docstring."""
    owner = _owner(torch, path)
    for name in (path and getattr(owner, "__all__", None)) or dir(owner):
        if name.startswith("_") or (path in IMPORTED and IMPORTED[path].fullmatch(name)):
            continue
        thing = inspect.getattr_static(owner, name)
        is_foreign = str(getattr(thing, "__module__", "")).startswith(FOREIGN) and "pool" not in name
        if path == "Tensor" or (callable(thing) and not is_foreign):
            yield name, bool(thing.__doc__)


@functools.cache
def _in_pytorchs_tables():
    """The names that the conformance suite calls in both libraries, from `op_db` and `module_db`."""
    names = {("nn", name) for name in modules.MODULES}
    for key, entry in suite.ENTRIES.items():
        if (key, "python") in suite.known_failures():
            continue
        for spelling in (entry, *entry.aliases):
            path, _, name = spelling.name.rpartition(".")
            names.add((path, name))
            for method in (spelling.method_variant, spelling.inplace_variant):
                if method is getattr(torch.Tensor, getattr(method, "__name__", ""), False):
                    names.add(("Tensor", method.__name__))
    return names


def _code_of(path):
    """A test file's code and strings, without comments and docstrings. It is empty unless it uses PyTorch."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    code = ast.unparse(tree).replace("\\n", "\n")
    return code if re.search(r"(?m)^(import|from) (torch|oracle)\b", code) else ""


@functools.cache
def _in_own_tests():
    """The words of the tests that use PyTorch: all of them, those after a dot, and those after a library."""
    files = [
        path for path in TESTS.rglob("*.py") if path.name not in ("names.py", "test_documented_names.py")
    ]
    code = "\n".join(map(_code_of, files))
    patterns = {None: r"\w+", "Tensor": r"\.(\w+)", "": r"\b(?:t|lib|library|taper)\.(\w+)"}
    return {path: set(re.findall(pattern, code)) for path, pattern in patterns.items()}


def _is_compared(path, name):
    words = _in_own_tests()
    return (path, name) in _in_pytorchs_tables() or name in words.get(path, words[None])


@dataclass
class Coverage:
    documented: list
    missing: list
    uncompared: list  # Names that Taper has, and that no test calls.
    missing_undocumented: list  # Public names without a docstring, which are not counted.

    @property
    def covered(self):
        return len(self.documented) - len(self.missing) - len(self.uncompared)


def coverage_of(namespace):
    found = Coverage([], [], [], [])
    for path in NAMESPACES[namespace]:
        ours = _owner(taper, path)
        for name, is_documented in _public(path):
            shown = f"{path}.{name}".removeprefix(namespace).removeprefix(".")
            if is_documented:
                found.documented.append(shown)
            if not hasattr(ours, name):
                (found.missing if is_documented else found.missing_undocumented).append(shown)
            elif is_documented and not _is_compared(path, name):
                found.uncompared.append(shown)
    return found


def section():
    """The lines of docs/coverage.md."""
    found = {namespace: coverage_of(namespace) for namespace in NAMESPACES}
    lines = [
        "| Namespace | Documented | Present and compared | Share | Missing |",
        "| --- | ---: | ---: | ---: | --- |",
    ]
    for namespace, coverage in found.items():
        total = len(coverage.documented)
        absent = ", ".join(f"`{name}`" for name in coverage.missing + coverage.uncompared)
        lines.append(
            f"| `{namespace}` | {total} | {coverage.covered} | {coverage.covered / total:.1%} | {absent} |"
        )
    lines += ["", "Taper also lacks these public functions and members, which have no docstring:", ""]
    lines += ["| Namespace | Missing |", "| --- | --- |"]
    for namespace, coverage in found.items():
        # TorchScript's classes have capitals, and none of them is in the reference.
        names = [name for name in coverage.missing_undocumented if namespace != "torch" or name[0].islower()]
        if names:
            lines.append(f"| `{namespace}` | {', '.join(f'`{name}`' for name in names)} |")
    return lines
