"""Compiles C++ operators with Ninja, and loads them."""

import fcntl as _fcntl
import hashlib as _hashlib
import os as _os
import re as _re
import shlex as _shlex
import shutil as _shutil
import subprocess as _subprocess
import sys as _sys
from collections.abc import Iterable as _Iterable
from pathlib import Path as _Path
from types import ModuleType as _ModuleType
from typing import Any as _Any

from .. import _C
from .. import ops as _ops

__all__ = ["get_default_build_root", "include_paths", "library_paths", "load", "load_inline"]

_PACKAGE = _Path(__file__).parent.parent
_Name = str | _os.PathLike[str]


def include_paths() -> list[str]:
    return [str(_PACKAGE / "include")]


def library_paths() -> list[str]:
    return [str(_PACKAGE / "lib")]


def get_default_build_root() -> str:
    cache = _os.environ.get("XDG_CACHE_HOME") or _os.path.expanduser("~/.cache")
    return _os.environ.get("TAPER_EXTENSIONS_DIR") or _os.path.join(cache, "taper", "extensions")


def _digest(*parts: object) -> str:
    return _hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _find_program(name: str, cure: str) -> str:
    found = _shutil.which(name) or _shutil.which(name, path=_os.path.dirname(_sys.executable))
    if not found:
        raise _C.Error(f"building an extension needs {name}, which is not on the PATH. {cure}")
    return found


def _command(*words: str) -> str:
    """Returns a command as a Ninja file must hold it: quoted for the shell, with each $ doubled."""
    if any("\n" in word or "\r" in word for word in words):
        raise _C.Error(f"a path or a flag holds a line break: {words!r}")
    return _shlex.join(words).replace("$", "$$")


def _flags(given: _Iterable[str] | None) -> list[str]:
    """Splits flags into words. As in PyTorch, one string may hold several flags."""
    flags = [given] if isinstance(given, str) else given or []
    return [word for flag in flags for word in _shlex.split(flag)]


def _write_if_changed(path: _Path, content: bytes) -> None:
    """Writes a file unless it already has this content, so that Ninja rebuilds nothing needlessly.

    The caller must hold the build folder's lock.
    """
    if not path.exists() or path.read_bytes() != content:
        _C._write_file_atomically(path, content)


def _digest_of_dependencies(object_file: _Path) -> bytes | None:
    """Returns a digest of every file that the compiler read for an object, or None if one is unreadable.

    Ninja's own tracking of dependencies relies on modification times, and misreads some paths.
    """
    try:
        listed = _os.fsdecode(object_file.with_suffix(".d").read_bytes()).replace("\\\n", " ")
        words = _re.findall(r"(?:\\ |\S)+", listed)[1:]
        paths = [object_file.parent / _re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words]
        return _digest([path.read_bytes() for path in paths]).encode()
    except OSError:
        return None


def _ninja_file(
    compiler: list[str], sources: list[str], objects: list[str], cflags: list[str], ldflags: list[str]
) -> str:
    """Returns the rules that compile each source to its object, and link the objects as linked.so."""
    rules = ["rule run", "  command = $command"]
    for source, target in zip(sources, objects):
        language = ["-x", "c"] if source.endswith(".c") else ["-std=c++20"]
        dependencies = target.removesuffix(".o") + ".d"
        command = _command(
            *compiler, *language, *cflags, "-MMD", "-MF", dependencies, "-c", source, "-o", target
        )
        rules += [f"build {target}: run", f"  command = {command}"]
    command = _command(*compiler, "-shared", *objects, *ldflags, "-o", "linked.so")
    rules += [f"build linked.so: run {' '.join(objects)}", f"  command = {command}", ""]
    return "\n".join(rules)


def _build(
    name: str,
    files: list[_Path],
    texts: dict[str, str],
    cflags: list[str],
    ldflags: list[str],
    include: _Iterable[_Name] | None,
    root: _Name | None,
    verbose: bool,
) -> _Path:
    """Builds an extension, and returns the library's path. Nothing is written outside the build folder.

    `files` are sources on disk, and `texts` maps the names of further sources to their contents.
    """
    if not _re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"an extension's name must be an identifier, not {name!r}")
    if not files and not texts:
        raise ValueError(f"extension '{name}' has no sources")
    for file in files:
        if file.suffix not in (".cpp", ".cc", ".cxx", ".c"):
            raise ValueError(f"{file}: a source's name must end in .cpp, .cc, .cxx or .c")
    ninja = _find_program("ninja", "Install it with `pip install ninja`")
    compiler, *options = _shlex.split(_os.environ.get("CXX") or "c++")
    compiler = _find_program(compiler, "Install g++ 12 or later, or set CXX")
    folders = [*include_paths(), *map(_os.path.abspath, include or [])]
    cflags = ["-O2", "-fPIC", f"-DTAPER_EXTENSION_NAME={name}", *(f"-I{path}" for path in folders), *cflags]
    library = library_paths()[0]
    ldflags = [
        *ldflags,
        f"-L{library}",
        "-ltaper",
        "-Xlinker",
        "-rpath",
        "-Xlinker",
        library,
        "-Wl,--no-undefined",
    ]

    contents = [(str(file), file.read_bytes()) for file in files]
    tools = [(status.st_size, status.st_mtime_ns) for status in map(_os.stat, (compiler, _C.__file__))]
    key = _digest(contents, texts, compiler, options, tools, cflags, ldflags)
    folder = _Path(root or get_default_build_root()).absolute() / f"{name}-{key}"
    sources = [*map(str, files), *texts]
    objects = [f"{i}.o" for i in range(len(sources))]
    ninja_file = _ninja_file([compiler, *options], sources, objects, cflags, ldflags)

    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "a") as lock:
        # The lock is released when every process that holds it has ended. Ninja inherits the lock, because it
        # may outlive this process.
        _fcntl.flock(lock, _fcntl.LOCK_EX)

        for file_name, text in (texts | {"build.ninja": ninja_file}).items():
            _write_if_changed(folder / file_name, _os.fsencode(text))
        for object_file in map(folder.joinpath, objects):
            # An object is rebuilt if the files that it was compiled from have changed.
            record = object_file.with_suffix(".read")
            if not record.exists() or record.read_bytes() != _digest_of_dependencies(object_file):
                record.unlink(missing_ok=True)
                object_file.unlink(missing_ok=True)
        jobs = ["-j", _os.environ["MAX_JOBS"]] if _os.environ.get("MAX_JOBS", "").isdecimal() else []
        done = _subprocess.run(
            [ninja, "-k", "0", *jobs, *(["-v"] if verbose else [])],
            cwd=folder,
            stdout=_subprocess.PIPE,
            stderr=_subprocess.STDOUT,
            pass_fds=[lock.fileno()],
        )
        for object_file in map(folder.joinpath, objects):
            digest = _digest_of_dependencies(object_file) if object_file.exists() else None
            if digest:
                _write_if_changed(object_file.with_suffix(".read"), digest)
        output = done.stdout.decode(errors="replace")
        if done.returncode != 0:
            raise _C.Error(f"extension '{name}' did not build:\n{output}")
        if verbose:
            print(output, end="", file=_sys.stderr)
        # The name depends on the content, because a loaded library must not change, and a process loads each
        # path only once.
        content = (folder / "linked.so").read_bytes()
        path = folder / f"{name}-{_digest(content)}.so"
        _write_if_changed(path, content)
    return path


def _open(name: str, path: _Path, as_module: bool) -> _Any:
    """Loads a library. Returns a module of the operators that it defines, or without `as_module` its path."""
    module = _ModuleType(name)
    module.__file__ = str(path)
    for operator in _C._load_library(bytes(path)):
        namespace, function = operator.partition(".")[0].split("::")
        setattr(module, function, getattr(getattr(_ops, namespace), function))
    return module if as_module else str(path)


def load(
    name: str,
    sources: _Name | _Iterable[_Name],
    extra_cflags: _Iterable[str] | None = None,
    *,
    extra_ldflags: _Iterable[str] | None = None,
    extra_include_paths: _Iterable[_Name] | None = None,
    build_directory: _Name | None = None,
    verbose: bool = False,
    is_python_module: bool = True,
) -> _Any:
    """Builds and loads a plug-in, and returns a module of the operators that the sources define.

    With `is_python_module=False` it returns the library's path.
    """
    if isinstance(sources, (str, _os.PathLike)):
        sources = [sources]
    files = [_Path(path).absolute() for path in sources]
    cflags = _flags(extra_cflags)
    ldflags = _flags(extra_ldflags)
    path = _build(name, files, {}, cflags, ldflags, extra_include_paths, build_directory, verbose)
    return _open(name, path, is_python_module)


def load_inline(
    name: str,
    cpp_sources: str | _Iterable[str],
    *,
    functions: str | _Iterable[str] | None = None,
    extra_cflags: _Iterable[str] | None = None,
    extra_ldflags: _Iterable[str] | None = None,
    extra_include_paths: _Iterable[_Name] | None = None,
    build_directory: _Name | None = None,
    verbose: bool = False,
    is_python_module: bool = True,
) -> _Any:
    """Like `load()`, but takes source text, to which it adds `#include <taper/extension.h>`.

    Each C++ function that `functions` names becomes an operator.
    """
    text = cpp_sources if isinstance(cpp_sources, str) else "\n".join(cpp_sources)
    lines = ["#include <taper/extension.h>", '#line 1 "cpp_sources"', text, '#line 1 "functions"']
    cflags = _flags(extra_cflags)
    ldflags = _flags(extra_ldflags)
    # Each version of the source gets its own namespace, so that an edit may change a function's parameters.
    namespace = f"{name}_{_digest(text, (cflags, ldflags))}"
    if isinstance(functions, str):
        functions = [functions]
    for function in functions or []:
        if not _re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", function):
            raise ValueError(f"a function's name must be an identifier, not {function!r}")
        call = f'taper::library::define("{namespace}::{function}", &{function})'
        lines.append(f"[[maybe_unused]] static const bool taper_defined_{function} = ({call}, true);")
    texts = {"main.cpp": "\n".join([*lines, ""])}
    path = _build(name, [], texts, cflags, ldflags, extra_include_paths, build_directory, verbose)
    return _open(name, path, is_python_module)
