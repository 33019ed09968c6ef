"""The reference for Python, from the imported package and from the stub of its native module.

A name is described by its docstring, or by the docstring of its module or class if that names it in
backticks. Every other name is said to be PyTorch's, which tests/tools/test_manual.py checks.
"""

import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
import pkgutil
import re
from collections import defaultdict
from typing import Any

import taper

from .pages import ROOT, Page, code_block, escaped, promised, prose

Definition = ast.FunctionDef | ast.ClassDef
AS_IN_PYTORCH = "As in PyTorch."


@functools.cache
def objects() -> dict[str, Any]:
    """Returns the object behind each promised name. Parameters, such as `load(path)`, are left out."""
    found: dict[str, Any] = {}
    for name in promised("python"):
        owner, _, member = name.rpartition(".")
        if "(" not in name:
            has_member = owner in found and hasattr(found[owner], member)
            found[name] = getattr(found[owner], member) if has_member else pkgutil.resolve_name(name)
    return found


@functools.cache
def stub() -> dict[str, list[Definition]]:
    """Returns the definitions of the native module by public name. An overloaded function has several."""
    found = defaultdict(list)

    def collect(body: list[ast.stmt], owner: str) -> None:
        for node in body:
            if isinstance(node, Definition):
                found[f"{owner}.{node.name}"].append(node)
            if isinstance(node, ast.ClassDef):
                collect(node.body, f"{owner}.{node.name}")

    collect(ast.parse((ROOT / "python/taper/_C.pyi").read_text()).body, "taper")
    return dict(found)


def is_operator(thing: Any) -> bool:
    return isinstance(thing, taper._C.Operator)


def is_attribute(thing: Any) -> bool:
    return not callable(thing) and not inspect.ismodule(thing)


def docstring(name: str, thing: Any) -> str:
    if texts := [text for node in stub().get(name, ()) if (text := ast.get_docstring(node))]:
        return "\n\n".join(texts)
    function = thing.fget if isinstance(thing, property) else thing
    is_python = inspect.isfunction(function) or inspect.ismethod(function) or inspect.ismodule(function)
    is_python_class = inspect.isclass(thing) and thing.__module__ != "taper._C"
    text = inspect.cleandoc(function.__doc__ or "") if is_python or is_python_class else ""
    # A named tuple or a dataclass without a docstring is given its signature as one.
    return "" if is_python_class and text.startswith(f"{thing.__name__}(") else text


def signatures(name: str, thing: Any) -> list[str]:
    """Returns how the name is called, without annotations."""
    if is_attribute(thing) or isinstance(thing, enum.EnumMeta):
        return [name]
    functions = [node for node in stub().get(name, ()) if isinstance(node, ast.FunctionDef)]
    if functions:
        for argument in (a for node in functions for a in ast.walk(node.args) if isinstance(a, ast.arg)):
            argument.annotation = None
        lists = [ast.unparse(node.args) for node in functions]
    else:
        lists = ["..."]
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(thing).parameters.values()
            bare = [each.replace(annotation=each.empty) for each in parameters]
            lists = [re.sub(r"=<.*?>", "=...", str(inspect.Signature(bare))[1:-1])]
    return [f"{name}({re.sub(r'^self(, /)?(, |$)', '', each)})" for each in lists]


def fields(owner: Any) -> list[str]:
    """Returns the members of a class that is only a record or an enumeration."""
    if isinstance(owner, enum.EnumMeta):
        return list(owner.__members__)
    if dataclasses.is_dataclass(owner):
        return [each.name for each in dataclasses.fields(owner)]
    return list(getattr(owner, "_fields", ()))


@functools.cache
def members_by_owner() -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, thing in objects().items():
        if not inspect.ismodule(thing):
            found[name.rpartition(".")[0]][name] = thing
    return found


def write_members(page: Page, owner_name: str, owner: Any) -> None:
    """Adds the members of a module or of a class. Operators have a page of their own."""
    owner_text = docstring(owner_name, owner)
    is_module = inspect.ismodule(owner)
    members = members_by_owner()[owner_name]
    if not is_module and (listed := [each for each in fields(owner) if f"{owner_name}.{each}" in members]):
        page.add("Members: " + ", ".join(f"`{each}`" for each in fields(owner)) + ".")
        page.described.update(f"{owner_name}.{each}" for each in listed)
    if any(map(is_operator, members.values())):
        page.add("[Operators](../operators.md) lists the members that are ATen's operators.")
    documented = {}
    like_pytorch = []
    for name, thing in members.items():
        if is_operator(thing) or name in page.described:
            continue
        if docstring(name, thing) or inspect.isclass(thing):
            documented[name] = thing
        elif re.search(rf"`{name.rpartition('.')[2]}\b", owner_text):
            page.described.add(name)
        else:
            page.as_in_pytorch.add(name)
            like_pytorch += signatures(name, thing)
    if like_pytorch:
        page.add("These are as in PyTorch:", code_block("python", like_pytorch))
    for name, thing in documented.items():
        text = docstring(name, thing)
        (page.described if text else page.as_in_pytorch).add(name)
        if is_module:
            page.add(f"### {escaped(name)}")
        page.add(code_block("python", signatures(name, thing)), prose(text or AS_IN_PYTORCH, "python"))
        if inspect.isclass(thing):
            write_members(page, name, thing)


def write_module(page: Page, name: str, module: Any) -> None:
    text = docstring(name, module)
    page.add(f"## {escaped(name)}", prose(text, "python"))
    if text:
        page.described.add(name)
    layers = members_by_owner()[name] if name.startswith("taper.nn.modules") else {}
    if layers and all(hasattr(taper.nn, layer.rpartition(".")[2]) for layer in layers):
        names = ", ".join(f"`{layer.rpartition('.')[2]}`" for layer in layers)
        page.add(f"It has these classes of `taper.nn`: {names}.")
        page.described.update(layers)
    else:
        write_members(page, name, module)


def pages() -> list[Page]:
    """Returns a page for the package, and one for each of its modules with that module's submodules."""
    found: dict[str, Page] = {}
    for name, thing in objects().items():
        if inspect.ismodule(thing):
            title = ".".join(name.split(".")[:2])
            write_module(found.setdefault(title, Page(f"python/{title}.md", title)), name, thing)
    return list(found.values())
