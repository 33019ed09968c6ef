"""The reference for operators, from the schemas that the build writes into <taper/ops.h>."""

import re
from collections import defaultdict
from pathlib import Path

import taper

from . import python_package
from .pages import Page, code_block, escaped, promised

INTRODUCTION = """\
Each operator computes what PyTorch's operator of the same name computes. Its entry gives its Python names,
and the schema and C++ declaration of each overload. The C++ functions are in the namespace `taper`, in
`<taper/ops.h>`. Python also has every operator under `taper.ops`, and C calls one by name with
`taper_call`."""


def python_names() -> dict[str, list[str]]:
    """Returns the promised Python names of each operator, such as taper.linalg.svd for aten::linalg_svd."""
    operator_of = {id(function): name for name, function in taper._C.functions.items()}
    found = defaultdict(list)
    for name, thing in python_package.objects().items():
        if python_package.is_operator(thing):
            found[operator_of[id(thing)]].append(name)
    return {operator: sorted(names, key=len) for operator, names in found.items()}


def page() -> Page:
    header = (Path(taper.__file__).parent / "include/taper/ops.h").read_text()
    overloads = defaultdict(list)
    for schema, operator, declaration in re.findall(r"(?m)^// ((\w+::\w+)[.(].*)\n(.*)", header):
        overloads[operator].append((schema, declaration))
    in_python = python_names()
    in_cpp = set(promised("c++"))
    result = Page("operators.md", "Operators", [INTRODUCTION])
    initial = ""
    for operator in sorted(overloads, key=lambda name: name.partition("::")[2].lower()):
        namespace, _, name = operator.partition("::")
        lines = []
        cpp_names = set()
        for schema, declaration in overloads[operator]:
            lines.append(f"// {schema}")
            function = re.findall(r"(\w+)\(", declaration)[0]
            if f"taper::{function}" in in_cpp and not declaration.startswith("namespace detail"):
                lines.append(declaration)
                cpp_names |= {f"taper::{function}", f"taper::Tensor::{function}"} & in_cpp
        is_in_ops = f"taper.ops.{namespace}" in python_package.objects() and not name.startswith("_")
        spellings = in_python.get(operator, [f"taper.ops.{namespace}.{name}"] if is_in_ops else [])
        if not spellings and not cpp_names:
            continue
        if name[0].upper() != initial:
            initial = name[0].upper()
            result.add(f"## {escaped(initial)}")
        sentences = []
        if spellings:
            sentences.append("In Python: " + ", ".join(f"`{each}`" for each in spellings) + ".")
        if f"taper::Tensor::{name}" in cpp_names:
            sentences.append("In C++ it is also a method of `Tensor`.")
        result.add(f"### {escaped(name)}", " ".join(sentences), code_block("cpp", lines))
        result.described |= {*spellings, *cpp_names}
    return result
