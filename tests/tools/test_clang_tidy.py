"""clang-tidy passes over a unit only if the unit was clean, and nothing that it depends on has changed."""

import subprocess
import sys

import clang_tidy
import pytest

pytestmark = pytest.mark.unsanitized

PROJECT = "cmake_minimum_required(VERSION 3.22)\nproject(a CXX)\nadd_library(a a.cpp)\n"


def configure_and_build(root, *options):
    options = ["-GNinja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options]
    subprocess.run(["cmake", "-S", root, "-B", root / "build", *options], check=True)
    subprocess.run(["cmake", "--build", root / "build"], check=True)


def test_a_clean_unit_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(clang_tidy, "CLANG_TIDY", sys.executable)  # It is only asked for its version.
    files = {"CMakeLists.txt": PROJECT, "a.cpp": '#include "a.h"\n', "a.h": "int a;\n", ".clang-tidy": ""}
    first, second = tmp_path / "first", tmp_path / "second"
    for root in (first, second):
        root.mkdir()
        for name, text in files.items():
            (root / name).write_text(text)
        configure_and_build(root)

    def is_checked(root, is_clean=True):
        commands = []
        monkeypatch.setattr(clang_tidy, "ROOT", root)
        assert clang_tidy.check(["a.h"], False, lambda *words: commands.append(words) or is_clean) == is_clean
        return bool(commands)

    assert is_checked(first, is_clean=False) and is_checked(first)
    assert not is_checked(first) and not is_checked(second)
    for name in ("a.h", "a.cpp", ".clang-tidy"):
        (first / name).write_text(files[name] + "\n")
        assert is_checked(first) and not is_checked(first), name
    configure_and_build(second, "-DCMAKE_CXX_FLAGS=-DOTHER")
    assert is_checked(second)
