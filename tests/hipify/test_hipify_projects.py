"""The translation of projects from CUDA to HIP, through Python, the command and CMake."""

import inspect
import json
import os
import subprocess
from pathlib import Path

import pytest
from torch.utils import cpp_extension
from torch.utils.hipify import hipify_python

import taper
from hipify import ROOT, differences
from oracle import BUILD, COMMAND, command, report
from taper import hipify as ours

MARK = hipify_python.HIPIFY_C_BREADCRUMB
CUDA, HIP = "cudaFree(p);\n", "hipFree(p);\n"
EXTENSION = {
    "csrc/bind.cpp": '#include <ATen/cuda/CUDAContext.h>\n#include "cuda/ops.h"\n#include "plain.h"\n',
    "csrc/plain.h": "int plain();\n",
    "csrc/cuda/ops.h": "#include <cuda_runtime.h>\nvoid add(cudaStream_t);\n",
    "csrc/cuda/add_cuda.cu": '#include <cuda_runtime.h>\n#include "ops.h"\n#include <util.cuh>\n'
    "__global__ void k() {}\nvoid add(cudaStream_t s) { k<<<1, 2, 0, s>>>(); } // cudaFree\n",
    "include/util.cuh": "#include <cublas_v2.h>\n#include <stdio.h>\n",
    "build/old.cu": CUDA,
    "third_party/other/a.cu": CUDA,
    "notes.txt": " " + CUDA,
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files, folder="."):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def read(folder="."):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def extension(tool=ours, folder=".", **arguments):
    """Each source's output and status, with paths relative to the folder."""
    hipify_python.HIPIFY_FINAL_RESULT.clear()
    root = os.path.abspath(folder)
    done = tool.hipify(root, **{"output_directory": root, "is_pytorch_extension": True} | arguments)
    return {
        os.path.relpath(source, root): (
            result.hipified_path and os.path.relpath(result.hipified_path, root),
            result.status,
        )
        for source, result in done.items()
    }


def test_the_arguments_are_pytorchs():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    for name in ("hipify", "get_hip_file_path", "GeneratedFileCleaner"):
        assert positional(getattr(ours, name)) == positional(getattr(hipify_python, name))


@pytest.mark.parametrize("is_extension", [False, True])
def test_file_names_are_pytorchs(is_extension):
    for path in """a.cu a.cuh a.cu.in .cu cuda/a.cpp x/CUDAGuard.h THC/THCBlas.cu x/cuda_a.h x.y/a torch/a.cu
        tools/autograd/templates/a.h third_party/nvfuser/a.cu caffe2/core/THCa.h""".split():
        assert ours.get_hip_file_path(path, is_extension) == hipify_python.get_hip_file_path(
            path, is_extension
        )


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"is_pytorch_extension": False},
        {"ignores": ["*/bind.cpp"]},
        {"includes": ["*/csrc/*"]},
        {"extensions": [".cu"], "extra_files": ["{}/notes.txt"]},
        {"extra_files": ["{}/csrc/cuda/add_cuda.cu"], "hipify_extra_files_only": True},
    ],
)
def test_an_extension_comes_out_as_from_pytorch(arguments):
    results = []
    for tool, folder in ((ours, "a"), (hipify_python, "b")):
        write(EXTENSION, folder)
        files = [name.format(os.path.abspath(folder)) for name in arguments.get("extra_files", [])]
        given = arguments | {
            "extra_files": files,
            "header_include_dirs": ["include"],
            "hip_clang_launch": True,
        }
        results.append({source: output for source, (output, _) in extension(tool, folder, **given).items()})
    assert results[0] == results[1] and read("a").keys() == read("b").keys()
    for source, output in results[0].items():
        reasons = set(differences(EXTENSION[source], read("a")[output], read("b")[output], {}))
        if arguments.keys() & {"is_pytorch_extension", "extensions"}:  # There PyTorch's includes lead astray.
            reasons -= {"A local header has an output from only one of them"}
        assert reasons <= {"PyTorch changes a comment"}, source


def test_pytorchs_own_build_can_call_it(monkeypatch):
    write(EXTENSION)
    monkeypatch.setattr(cpp_extension, "IS_HIP_EXTENSION", True)
    monkeypatch.setattr(cpp_extension, "ROCM_HOME", "/opt/rocm")
    monkeypatch.setattr(hipify_python, "hipify", ours.hipify)
    built = cpp_extension.CUDAExtension(
        "ops", ["csrc/bind.cpp", "csrc/cuda/add_cuda.cu"], include_dirs=["include"]
    )
    assert sorted(built.sources) == ["csrc/bind_hip.cpp", "csrc/hip/add_hip.hip"]
    assert "hipLaunchKernelGGL((k)" in read()["csrc/hip/add_hip.hip"]


def test_only_what_changed_is_written_again():
    write({"a.cu": CUDA, "b.cu": CUDA, "c.h": ""})
    assert extension() == {
        "a.cu": ("a.hip", "[ok]"),
        "b.cu": ("b.hip", "[ok]"),
        "c.h": ("c.h", "[skipped, no changes]"),
    }
    os.utime("a.hip", (1, 1))
    with open("b.hip") as reader:
        write({"b.cu": CUDA * 2})
        assert [status for _, status in extension().values()][:2] == ["[skipped, already hipified]", "[ok]"]
        assert reader.read() == MARK + HIP  # It was replaced whole, and not overwritten.
    assert (os.stat("a.hip").st_mtime, read()["b.hip"], len(read())) == (1, MARK + HIP * 2, 5)


def test_includes_are_followed_through_a_cycle_and_a_long_chain():
    files = {f"{i}.h": f'#include "{i + 1}.h"\n' for i in range(1500)}
    write(files | {"1500.h": '#include "0.h"\n' + CUDA, "a.cu": '#include "0.h"\n', "unused.h": CUDA})
    assert len(extension(extra_files=["a.cu"], hipify_extra_files_only=True, show_progress=False)) == 1502
    assert Path("a.hip").read_text() == MARK + '#include "0_hip.h"\n'
    assert Path("1500_hip.h").read_text() == MARK + '#include "0_hip.h"\n' + HIP


def test_system_headers_are_left_alone():
    write(
        {
            "p/a.cu": "#include <cuda_runtime_api.h>\n#include <b.h>\n",
            "kit/cuda_runtime_api.h": CUDA,
            "kit/b.h": CUDA,
        }
    )
    assert list(extension(folder="p", header_include_dirs=["../kit", "/usr/include"])) == ["a.cu"]
    assert (
        read("p")["a.hip"] == MARK + "#include <hip/hip_runtime_api.h>\n#include <b.h>\n"
        and len(read("kit")) == 2
    )


@pytest.mark.parametrize("pattern", ["x/y/*", "x\\y\\*", "*/y/b.cu", "x/y", "{}/x/y/*"])
def test_globs(pattern):
    write({"x/a.cu": CUDA, "x/y/b.cu": CUDA}, "p[1]")
    pattern = pattern.format(os.path.abspath("p[1]"))
    assert list(extension(folder="p[1]", includes=[pattern])) == ["x/y/b.cu"]
    assert list(extension(folder="p[1]", ignores=[pattern])) == ["x/a.cu"]


def test_symbolic_links():
    write({"elsewhere/a.cu": CUDA, "p/c.cu": CUDA})
    for link, target in {"p/b.cu": "../elsewhere/a.cu", "p/in": "../elsewhere", "p/loop": "."}.items():
        os.symlink(target, link)
    assert list(extension(folder="p")) == ["b.cu", "c.cu", "in/a.cu"]
    assert Path("p/b.hip").read_text() == Path("elsewhere/a.hip").read_text() == MARK + HIP
    os.symlink("gone.cu", "p/d.cu")
    with pytest.raises(taper.Error, match=r"d\.cu: this symbolic link leads to no file"):
        extension(folder="p")


def test_an_output_that_cannot_be_written(capsys):
    write({"a.cpp": '#include "b.h"\n' + CUDA, "b.h": CUDA, "b_hip.h/in the way": ""})
    assert extension()["b.h"] == ("b.h", "[skipped, no permissions]")
    assert "warning: Failed to save" in capsys.readouterr().err
    assert read()["a_hip.cpp"] == MARK + '#include "b.h"\n' + HIP
    assert "b_hip.h: " in command("hipify", ".", status=1).stderr


def test_no_file_of_the_users_is_lost():
    write({"a.h": CUDA, "a_hip.h": "mine", "b.cu": CUDA, "b.hip": "mine too"})
    assert "would replace this source" in command("hipify", ".", status=1).stderr
    assert (read()["a_hip.h"], read()["b.hip.prehip"], read()["b.hip"]) == ("mine", "mine too", MARK + HIP)
    assert "pass --inplace" in command("hipify", "a.h", "-o", "a.h", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        ("p", "p/a.hip"),
        ("p -o q", "q/a.hip"),
        ("p/a.cu -o b.hip", "b.hip"),
        ("--project-directory p --output-directory q", "q/a.hip"),
        ("--project-directory p --output-directory q", "q/a.cu"),
        ("--project-directory p --dump-dict-file dump", "dump"),
    ],
)
def test_only_an_unedited_output_is_replaced_without_a_backup(arguments, output):
    def translate(count):
        write({"p/a.cu": CUDA * count})
        return command("hipify", *arguments.split()).stderr

    def backups():
        return {name.removeprefix(output): text for name, text in read().items() if ".prehip" in name}

    write({output: "ported earlier"})
    assert f"is kept as {output}.prehip" in translate(1)
    assert translate(2) == "" and backups() == {".prehip": "ported earlier"}
    edited = read()[output] + "// tuned"
    write({output: edited})
    translate(3)
    assert backups() == {".prehip": "ported earlier", ".prehip.1": edited}
    assert any(text.endswith(HIP * 3) for text in read().values())


def test_in_place_each_new_source_is_kept():
    for text in (CUDA, CUDA * 2, CUDA):
        write({"a.cu": text})
        command("hipify", "a.cu", "--inplace")
    assert read() == {"a.cu": HIP, "a.cu.prehip": CUDA, "a.cu.prehip.1": CUDA * 2}


def test_a_source_that_pytorchs_naming_replaces_is_kept():
    write({"torch/a.cpp": CUDA})
    extension(is_pytorch_extension=False)
    assert read() == {"torch/a.cpp": HIP, "torch/a.cpp.prehip": CUDA}


def test_a_copy_follows_a_source_that_goes_back_in_time():
    for count in (1, 2):
        write({"p/a.cu": CUDA * count})
        os.utime("p/a.cu", (100 - count, 100 - count))
        ours.hipify("p", is_pytorch_extension=True)
    assert read("p_amd") == {"a.cu": CUDA * 2, "a.hip": MARK + HIP * 2}


@pytest.mark.parametrize(
    "arguments",
    [
        "p -o .",
        "p -o linked",
        "p/a.h -o map.json --custom-map-json map.json",
        "--project-directory p --dump-dict-file p/a.h",
        "--project-directory p --dump-dict-file map.json --custom-map-json map.json",
        "--project-directory p --output-directory .",
    ],
)
def test_an_output_that_is_an_input_is_refused(arguments):
    inputs = {"p/a.h": CUDA, "p/p/a.h": CUDA * 2, "map.json": '{"custom_map": {}}'}
    write(inputs)
    os.mkdir("linked")
    os.symlink("../p/p/a.h", "linked/a.h")
    assert "Choose another output" in command("hipify", *arguments.split(), status=1).stderr
    assert inputs.items() <= read().items()


def test_a_header_ports_names_for_all_that_include_it():
    shim = "#define cudaFree hipFree\n#define __ldcs(p) (*(p))\n"
    use = "cudaFree(__ldcs(p)); nvmlMine();\n"
    files = {"shim.h": shim, "b.h": '#include "shim.h"\nvoid nvmlMine();\n', "a.h": '#include "b.h"\n' + use}
    write(files | {"other.h": use}, "p")
    warnings = command("hipify", "p", "-o", "q").stderr.splitlines()
    assert read("q") == files | {"other.h": use.replace("cudaFree", "hipFree")}
    assert len(warnings) == 1 and warnings[0].startswith("p/other.h:1:10: warning: __ldcs")


@pytest.mark.parametrize("tool", [ours, hipify_python])
def test_a_cleaner_removes_what_was_new(tool):
    write(EXTENSION)
    with tool.GeneratedFileCleaner() as cleaner:
        extension(clean_ctx=cleaner)
        assert "csrc/hip/add_hip.hip" in read()
    assert read() == EXTENSION and not os.path.exists("csrc/hip")


def test_by_default_the_project_is_copied():
    write({"x/a.cu": CUDA, "README": ""}, "p")
    (result,) = ours.hipify("p").values()
    assert result.hipified_path == os.path.abspath("p_amd/x/hip/a.hip")
    assert (len(read("p")), sorted(read("p_amd"))) == (2, ["README", "x/a.cu", "x/hip/a.hip"])


def test_one_file_keeps_its_bytes():
    source = b"\xef\xbb\xbf// caf\xe9\r\ncudaFree(p); // \0\x1b\r\n"
    Path("a.cu").write_bytes(source)
    for path in ("a.cu", "-"):
        assert subprocess.check_output([COMMAND, "hipify", path], input=source) == source.replace(
            b"cuda", b"hip"
        )


def test_a_folder_is_mirrored_alike_by_any_number_of_threads():
    write({f"cuda/{i}.cu": f'#include "../cuda_util.h"\n#include "{i}.def"\n' for i in range(40)}, "p")
    write({f"cuda/{i}.def": CUDA for i in range(40)} | {"cuda_util.h": CUDA}, "p")
    for threads in (1, 4):
        command("hipify", "p", "-o", threads, "--threads", threads)
    assert read("1") == read("4") and len(read("1")) == 81
    assert (read("1")["hip/7.hip"], read("1")["hip/7.def"]) == (
        '#include "../hip_util.h"\n#include "7.def"\n',
        HIP,
    )


def test_the_flags_of_hipify_perl():
    write({"a.cu": CUDA + "__CUDA_ARCH__", "b.cu": CUDA, "x/c.cu": CUDA, "k.cu": "k<<<1,2>>>();"})
    before, examined = read(), command("hipify", "-examine", "a.cu")
    assert examined.stdout == "" and "1  cudaFree -> hipFree" in examined.stderr and read() == before
    assert examined.stderr.startswith("a.cu:2:1: warning: __CUDA_ARCH__ has no HIP equivalent.")
    for flag in ("-quiet-warnings", "-whitelist=__CUDA_ARCH__"):
        assert command("hipify", "-no-output", flag, "a.cu").stderr == ""
    assert "hipLaunchKernelGGL" in command("hipify", "-hip-kernel-execution-syntax", "k.cu").stdout
    command("hipify", "-o=out/b.cpp", "b.cu")
    for _ in range(2):
        command("hipify", "-inplace", "-exclude-dirs=x", "-exclude-files=a.cu", "a.cu", "b.cu", "x/c.cu")
    assert read() == before | {"b.cu": HIP, "b.cu.prehip": CUDA, "out/b.cpp": HIP}


@pytest.mark.parametrize(
    "arguments",
    [
        "--config-json config.json",
        "--project-directory p --output-directory q --ignores [*/b.cu;*/c.cu] --header-include-dirs [include]"
        " --custom-map-json map.json --includes * --v2",
    ],
)
def test_the_flags_of_hipify_torch(arguments):
    config = {"project_directory": "p", "output_directory": "q", "ignores": ["*/b.cu", "*/c.cu"]}
    config |= {"header_include_dirs": ["include"], "custom_map_json": "map.json"}
    write({"a.cu": "#include <d.h>\n" + CUDA, "b.cu": CUDA, "c.cu": CUDA, "include/d.h": CUDA}, "p")
    write({"config.json": json.dumps(config), "map.json": '{"custom_map": {"cudaFree": "drop"}}'})
    listed = command("hipify", *arguments.split(), "--list-files-only").stdout.split()
    assert [Path(path).name for path in listed] == ["a.cu", "d.h"] and not os.path.exists("q")
    command("hipify", *arguments.split(), "--dump-dict-file", "dump.json")
    assert read("q")["a.hip"] == MARK + "#include <d_hip.h>\ndrop(p);\n"
    entry = json.loads(read()["dump.json"])[os.path.abspath("q/a.cu")]
    assert entry == {"hipified_path": os.path.abspath("q/a.hip"), "status": "[ok]"}


def test_check_writes_nothing():
    write({"p/a.cu": CUDA})
    assert "p/a.cu: its translation is not up to date" in command("hipify", "p", "--check", status=1).stderr
    assert len(read()) == 1
    command("hipify", "p")
    command("hipify", "p", "--check")


def test_patch_applies_a_diff():
    far = "__global__ void k();\n" + "\n" * 9 + CUDA + "\n" * 3 + "cudaFree"
    for folder in ("a", "b"):
        write({"far apart.cu": far, "one.h": CUDA, "same.h": "\n"}, folder)
    command("hipify", "--inplace", "b")
    diff = command("hipify", "--inplace", "--diff", "a").stdout
    subprocess.run(["patch", "--fuzz=0", "-p0"], input=diff, text=True, check=True)
    assert read("a") == {name: text for name, text in read("b").items() if "prehip" not in name}


def test_the_porting_report():
    name = 'a "\\\né.cu'
    write({name: CUDA * 2 + 'k<<<1, 2>>>(); asm("bar.sync 0;"); nvcuda', "b.h": ""}, "p")
    done = report("hipify", "p", "--report")
    assert done["version"] == 1 and len(read()) == 2
    assert done["totals"] == {
        "files": 2,
        "changed": 1,
        "failed": 0,
        "translated": 2,
        "launches": 1,
        "warnings": 2,
    }
    assert done["names"] == {"cudaFree": {"hip": "hipFree", "library": "Runtime", "count": 2}}
    assert (done["unsupported"], done["files"][0]["source"]) == ({"nvcuda": 1}, os.path.abspath(f"p/{name}"))
    assert [(w["line"], w["kind"]) for w in done["files"][0]["warnings"]] == [(3, "ptx"), (3, "unsupported")]
    assert "Without a HIP equivalent\n       1  nvcuda\n" in command("hipify", "p", "--report").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "Give a PATH"),
        ("a.cu --inplace -o b", 2, "excludes"),
        ("a.cu --diff --json", 2, "both need standard output"),
        ("none.cu", 1, "none.cu: cannot open the file"),
        ("--project-directory none", 1, "none: there is no such folder"),
        ("a.cu -o a.cu/b.hip", 1, "a file has its name"),
        ("a.cu --custom-map-json a.cu", 1, "a.cu: "),
        ("a.cu --custom-map-json empty.json", 1, "an empty key"),
        ("a.cu --custom-map-json list.json", 1, "list.json: 'a' must be a string"),
    ],
)
def test_refusals(arguments, status, message):
    write({"a.cu": CUDA, "empty.json": '{"custom_map": {"": "a"}}', "list.json": '{"custom_map": {"a": []}}'})
    assert message in command("hipify", *arguments.split(), status=status).stderr


@pytest.mark.parametrize("name", ["a.cu", "a b[é].cu"])
def test_cmake(name):
    script = f"""cmake_minimum_required(VERSION 3.22)
        project(p NONE)
        include({ROOT}/cmake/TaperHipify.cmake)
        hipify(CUDA_SOURCE_DIR src HIP_SOURCE_DIR ${{CMAKE_BINARY_DIR}}/hip IGNORES */b.cu)
        get_hipified_list("src/{name};src/b.cu" sources)
        file(WRITE ${{CMAKE_BINARY_DIR}}/sources "${{sources}}")"""
    write({"CMakeLists.txt": script, f"src/{name}": CUDA, "src/b.cu": CUDA}, "p")
    subprocess.check_call(["cmake", "-S", "p", "-B", "b", "-G", "Ninja", f"-DTAPER_HIPIFY_COMMAND={COMMAND}"])
    output, ignored = map(Path, Path("b/sources").read_text().split(";"))
    assert (output.parent, output.read_text(), ignored) == (
        Path("b/hip").absolute(),
        MARK + HIP,
        Path("p/src/b.cu").absolute(),
    )
    write({f"p/src/{name}": CUDA * 2})
    os.utime(f"p/src/{name}", (later := os.stat("b/build.ninja").st_mtime + 0.001, later))
    subprocess.check_call(["cmake", "--build", "b"])
    assert output.read_text() == MARK + HIP * 2


@pytest.mark.unsanitized
def test_the_library_needs_no_other_part_of_taper():
    main = 'int main() { return taper::hipify::translate("cudaFree").text != "hipFree"; }'
    write({"a.cpp": f"#include <taper/hipify.h>\n{main}"})
    libraries = [BUILD / "src/hipify/libtaper_hipify.a", "-ldeflate", "-lz"]
    subprocess.check_call(["g++", "-std=c++20", f"-I{ROOT}/include", "a.cpp", *libraries])
    assert subprocess.run(["./a.out"]).returncode == 0
