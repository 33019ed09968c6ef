"""Translates CUDA source to HIP. This module can stand in for torch.utils.hipify.hipify_python."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, AnyStr, NamedTuple, TextIO

from . import _C

__all__ = [
    "CurrentState",
    "GeneratedFileCleaner",
    "HipifyResult",
    "PortingWarning",
    "get_hip_file_path",
    "hipify",
    "translate",
]

_Path = str | os.PathLike[str]


class PortingWarning(NamedTuple):
    """A place in the source that a person must port. Lines and columns count from 1."""

    line: int
    column: int
    kind: str
    name: str
    message: str


class CurrentState(enum.Enum):
    """The `current_state` of a `HipifyResult`, as in PyTorch's translator."""

    INITIALIZED = 1
    DONE = 2


@dataclasses.dataclass
class HipifyResult:
    """What became of one source.

    `hipified_path` is the file to compile, or None for a source that is itself an output. `warnings` lists
    what a person must port.
    """

    current_state: CurrentState
    hipified_path: str | None
    status: str = ""
    warnings: list[PortingWarning] = dataclasses.field(default_factory=list)

    def asdict(self) -> dict[str, str | None]:
        """Returns `hipified_path` and `status` as a dict."""
        return {"hipified_path": self.hipified_path, "status": self.status}


class GeneratedFileCleaner:
    """Removes the new files and folders when its `with` block ends. Pass it as `hipify()`'s `clean_ctx`."""

    def __init__(self, keep_intermediates: bool = False) -> None:
        self.keep_intermediates = keep_intermediates
        self.files_to_clean: set[str] = set()
        self.dirs_to_clean: list[str] = []

    def __enter__(self) -> GeneratedFileCleaner:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.keep_intermediates:
            return
        # A path may be gone by now, and a folder may hold the caller's own files.
        for file in self.files_to_clean:
            with contextlib.suppress(OSError):
                os.unlink(file)
        for folder in reversed(self.dirs_to_clean):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _paths(paths: Iterable[_Path] | _Path) -> list[bytes]:
    """Encodes one path or several. A single string counts as one path."""
    if isinstance(paths, str | os.PathLike):
        return [os.fsencode(paths)]
    return [os.fsencode(path) for path in paths]


def _settings(custom_map: Mapping[str, str], **flags: object) -> dict[str, Any]:
    """Returns the dict of options that python/src/hipify.cpp reads."""
    if not all(isinstance(text, str) for pair in custom_map.items() for text in pair):
        raise TypeError("a custom map's keys and values must be strings")
    encoded = {_encoded(key): _encoded(target) for key, target in custom_map.items()}
    return {"custom_map": encoded} | {name: bool(flag) for name, flag in flags.items()}


def _read_custom_map(path: _Path) -> dict[str, str]:
    try:
        with open(path, "rb") as file:
            return dict(json.load(file)["custom_map"])
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise _C.Error(f'{path}: cannot read it as {{"custom_map": {{"a": "b"}}}}: {error!r}') from None


def _show(text: str, stream: TextIO) -> None:
    """Prints text that may come from a file, replacing control characters and what the stream cannot
    encode.
    """
    encoding = getattr(stream, "encoding", None) or "utf-8"
    printable = re.sub(r"[\0-\t\v-\x1f\x7f]", "?", text)
    encodable = printable.encode(encoding, "backslashreplace").decode(encoding)
    print(encodable, end="", file=stream, flush=True)


def translate(
    source: AnyStr,
    *,
    hip_launch: bool = False,
    roc: bool = False,
    extension: bool = False,
    comments: bool = False,
    strings: bool = False,
    custom_map: Mapping[str, str] | None = None,
    file_name: _Path = "source.cu",
) -> tuple[AnyStr, list[PortingWarning]]:
    """Translates one source, and returns the HIP text and the warnings. It touches no file.

    The options are those of the `taper hipify` command. The extension of `file_name` tells whether nvcc
    would have included the runtime's header implicitly.
    """
    settings = _settings(
        custom_map or {},
        hip_launch=hip_launch,
        roc=roc,
        extension=extension,
        comments=comments,
        strings=strings,
    )
    settings["file_name"] = os.fsencode(file_name)
    text, found = _C._hipify_text(_encoded(source) if isinstance(source, str) else source, settings)
    warnings = [PortingWarning(*fields) for fields in found]
    if isinstance(source, str):
        return text.decode(errors="surrogateescape"), warnings
    return text, warnings


def get_hip_file_path(rel_filepath: _Path, is_pytorch_extension: bool = False) -> str:
    """Returns the path that `hipify()` gives to a source's output. Both paths are relative to the project."""
    if os.path.isabs(rel_filepath):  # PyTorch raises this type.
        raise AssertionError(f"{rel_filepath} must be relative to the project")
    return _C._hipify_path(os.fspath(rel_filepath), bool(is_pytorch_extension))


def hipify(
    project_directory: _Path,
    show_detailed: bool = False,
    extensions: Iterable[str] = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".in", ".hpp"),
    header_extensions: Iterable[str] = (".cuh", ".h", ".hpp"),
    output_directory: _Path = "",
    header_include_dirs: Iterable[_Path] = (),
    includes: Iterable[_Path] = ("*",),
    extra_files: Iterable[_Path] = (),
    out_of_place_only: bool = False,
    ignores: Iterable[_Path] = (),
    show_progress: bool = True,
    hip_clang_launch: bool = False,
    is_pytorch_extension: bool = False,
    hipify_extra_files_only: bool = False,
    clean_ctx: Any = None,
    *,
    extra_extensions: Iterable[str] = (),
    custom_map_list: _Path = "",
    roc: bool = False,
    comments: bool = False,
    strings: bool = False,
) -> dict[str, HipifyResult]:
    """Translates a project. As in PyTorch, the result gives the output of each source's absolute path.

    The project is copied to `output_directory`, by default its name with _amd, and translated there.
    Give both the same folder to have the outputs beside the sources. `out_of_place_only` does nothing.
    An output that cannot be written gets a warning, and a source that cannot be read raises taper.Error.
    """
    custom_map = _read_custom_map(custom_map_list) if custom_map_list else {}
    root = os.path.abspath(project_directory)
    settings = _settings(
        custom_map,
        hip_launch=not hip_clang_launch,
        roc=roc,
        extension=True,
        comments=comments,
        strings=strings,
        is_extension=is_pytorch_extension,
        only_files=hipify_extra_files_only,
    ) | {
        "root": os.fsencode(root),
        "output": os.fsencode(output_directory or root + "_amd"),
        "files": _paths(extra_files),
        "settings_files": _paths([os.path.abspath(custom_map_list)] if custom_map_list else []),
        "include_folders": _paths(header_include_dirs),
        "includes": _paths(includes),
        "ignores": _paths(ignores),
        "extensions": _paths(extensions) + _paths(extra_extensions),
        "header_extensions": _paths(header_extensions),
    }
    project = _C._hipify_project(settings)
    if clean_ctx is not None:
        clean_ctx.files_to_clean.update(
            os.fsdecode(file["output"]) for file in project["files"] if file["is_new"]
        )
        clean_ctx.dirs_to_clean.extend(map(os.fsdecode, project["new_folders"]))
    errors = [file["error"] for file in project["files"] if file["failed"]]
    if errors:
        raise _C.Error("\n".join(errors))
    results = {}
    progress = []
    messages = [project["messages"]]
    for file in project["files"]:
        source = os.fsdecode(file["source"])
        output = os.fsdecode(file["output"]) or None
        warnings = [PortingWarning(*fields) for fields in file["warnings"]]
        results[source] = HipifyResult(CurrentState.DONE, output, file["status"], warnings)
        if output and show_progress:
            progress.append(f"{source} -> {output} {file['status']}\n")
        messages.append(file["messages"])
        if file["error"]:
            messages.append(f"warning: Failed to save {file['error']}. {source} stays untranslated.\n")
    _show("".join(messages), sys.stderr)
    _show("".join(progress) + (project["report"] if show_detailed else ""), sys.stdout)
    return results
