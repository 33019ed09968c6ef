"""The linters and the options of the build."""

import json
import subprocess

import clang_tidy
import lint_rules
import linters
import pytest
from check_layers import ROOT


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("src/core/a.cpp", "int a;\n#include <sstream>\n", "a.cpp:2: streams"),
        ("src/core/a.cpp", "void f() { assert(false); }\n", "gets an Error"),
        ("src/core/a.cpp", "static_assert(true);\n", None),
        ("src/core/a.h", "int a;\n", "pragma once"),
        ("src/core/a.h", "#pragma once\nextern thread_local int a;\n", "behind a function"),
        ("src/ops/a.cpp", "bool a = t.device().is_gpu();\n", "what kind of device"),
        ("python/src/a.cpp", "bool a = t.device() != Device();\n", "what kind of device"),
        ("src/runtime/a.cpp", "bool a = d.type() == Device::Type::cuda;\n", "what kind of device"),
        ("src/backends/gpu/a.cpp", "bool a = t.device().is_gpu();\n", None),
        ("cmake/A.cmake", "add_compile_options(-Of" + "ast)\n", "every CPU"),
        ("tests/python/test_a.py", "import pytest\npytest." + "skip()\n", "must fail"),
        ("tests/ops/test_a.py", "from test_operators import TABLE\n", "in tests/support"),
        ("python/taper/a.py", "def f():\n    import torch.nn\n", "a.py:2: torch.nn is not among"),
        ("python/taper/a.py", "from pickle import load\n", "pickle is not among"),
        ("python/taper/a.py", "import os, numpy\nfrom . import ops\n", None),
        ("python/taper/export/a.py", "import torch\n", None),
        ("tools/a.py", "import requests, check_layers\n", "requests is not among"),
        ("src/compiler/passes/a.cpp", "auto a = node.inputs[3];\n", "by position"),
        ("src/backends/cpu/lowering/a.cpp", "void f() { node.inputs = {a, b}; }\n", "by position"),
        ("src/quantization/a.cpp", "Node a{&op_neg::op, {b}};\n", "by position"),
        ("src/compiler/passes/a.cpp", "Node a = make_node(nodes::neg{.self = b});\n", None),
    ],
)
def test_the_projects_rules(path, text, message):
    found = lint_rules.violations(path, text)
    assert len(found) == (message is not None) and all(message in line for line in found)


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("src/core/a.cpp", "int a;\n#include <unistd.h>\n", "a.cpp:2: <unistd.h> is a system header"),
        ("python/src/a.cpp", "#  include <sys/mman.h>\n", "<sys/mman.h> is a system header"),
        ("include/taper/a.cpp", "#include <windows.h>\n", "<windows.h> is a system header"),
        ("src/cli/a.cpp", "int f() { return ::getpid(); }\n", "getpid() calls the operating system"),
        ("src/core/a.cpp", "void f() { pthread_atfork(a, b, c); }\n", "pthread_atfork() calls"),
        ("src/core/a.cpp", "void f() { std::signal(2, g); }\n", "signal() calls"),
        ("src/core/a.cpp", 'auto a = "/proc/self/exe";\n', "is a file of Linux's"),
        ("src/core/a.cpp", '#include "base/platform/cgroups_linux.h"\n', "belongs to one system"),
        ("src/base/platform/a.h", "#pragma once\n#include <pthread.h>\n", "a.h:2: <pthread.h> is a system"),
        ("src/base/platform/a.cpp", "#include <pthread.h>\n", "is a system header"),
        ("src/base/platform/a_posix.cpp", "#include <unistd.h>\nint a = getpid();\n", None),
        ("src/profiler/monitor/a.cpp", "#include <unistd.h>\n", None),
        ("src/distributed/rendezvous/tcp_store.cpp", "#include <poll.h>\n", None),
        ("src/distributed/reducer.cpp", "#include <poll.h>\n", "is a system header"),
        ("src/core/a.cpp", "#include <cstdio>\n#include <fmt/format.h>\n#include <zlib.h>\n", None),
        ("src/core/a.cpp", '// After fork().\nauto a = f("dlsym(") + b.mmap() + c->fork();\n', None),
        ("tests/core/a_test.cpp", "#include <unistd.h>\n", None),
    ],
)
def test_only_the_platform_layer_calls_the_system(path, text, message):
    found = lint_rules.violations(path, text)
    assert len(found) == (message is not None) and all(message in line for line in found)


def test_long_lists_of_files_go_in_batches():
    files = [f"folder/é{i}.cpp" for i in range(30_000)]
    batches = list(linters.batches(files))
    assert [file for batch in batches for file in batch] == files
    assert all(90_000 < len(" ".join(batch).encode()) < 100_000 for batch in batches[:-1])


def test_all_fixes_reach_a_changed_file_and_no_other(tmp_path, monkeypatch, capsys):
    def git(*arguments):
        subprocess.run(
            ["git", "-c", "user.name=a", "-c", "user.email=a", *arguments], cwd=tmp_path, check=True
        )

    for name in ("pyproject.toml", ".clang-format", ".gitignore"):
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    (tmp_path / "old.py").write_text("import os\n")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Start")
    (tmp_path / "-new one.py").write_text("import sys, os\nprint( sys.argv )  \nx=f'a'")
    monkeypatch.setattr(linters, "ROOT", tmp_path)
    chosen = ["--only=rules", "--only=ruff", "--only=ruff-format"]
    assert linters.main([*chosen, "--changed"]) == 1
    assert "failed: rules, ruff, ruff-format" in capsys.readouterr().out
    assert linters.main([*chosen, "--changed", "--fix"]) == linters.main([*chosen, "--changed"]) == 0
    assert (tmp_path / "-new one.py").read_text() == 'import sys\n\nprint(sys.argv)\nx = "a"\n'
    assert linters.main(chosen) == 1 and (tmp_path / "old.py").read_text() == "import os\n"


@pytest.mark.unsanitized
def test_a_header_brings_the_units_that_read_it():
    source = "src/backends/cpu/kernels/samplers.cpp"
    assert [unit.path for unit in clang_tidy.units_with([source])] == [str(ROOT / source)]
    assert len(clang_tidy.units_with(["src/backends/cpu/kernels/samplers.h"])) == 2


def configure(folder, *options):
    return subprocess.run(
        ["cmake", "-S", ROOT, "-B", folder, "-DTAPER_EXAMPLES=OFF", *options], capture_output=True, text=True
    )


@pytest.mark.unsanitized
def test_the_options_of_the_build(tmp_path):
    source = ROOT / "src/ops/aten/pointwise/unary.cpp"
    options = [
        "--preset=small",
        "-DCMAKE_CXX_STANDARD=23",
        f"-DTAPER_DEBUG_SOURCES={source}",
        "-DTAPER_ISAS=baseline",
    ]
    assert configure(tmp_path, *options).returncode == 0
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    assert [entry["file"] for entry in commands if " -g -O0 " in entry["command"]] == [str(source)]
    assert all("++23 " in entry["command"] or "++2b " in entry["command"] for entry in commands)
    assert not any("TAPER_ISA=avx" in entry["command"] for entry in commands)
    for option, message in {
        "-DTAPER_DEBUG_SOURCES=README.md": "not a source file",
        "-DTAPER_SELECT_MODELS=absent.pt2": "does not exist",
        "-DTAPER_LOADERS=gguf": "holds 'gguf'",
        "-DCMAKE_CXX_STANDARD=17": "needs C++20",
    }.items():
        assert message in " ".join(configure(tmp_path, option).stderr.split())
