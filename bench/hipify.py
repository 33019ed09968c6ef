"""Compares `taper hipify` with its peers on a folder of CUDA source: time, output, and what then compiles.

    python bench/hipify.py FOLDER [--hipify-perl FILE] [--hipify-torch FOLDER] [--compile [-I FOLDER]...]

PyTorch's tool is the one that is installed. Each run gets a fresh copy of the folder, and a new process.
"""

import argparse
import collections
import functools
import importlib.util
import json
import os
import re
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from taper.hipify import translate

ROOT = Path(__file__).resolve().parent.parent
MISTAKES = ROOT / "tests/hipify/pytorch_mistakes.txt"
SUFFIXES = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".inl")
Command = list[str | Path]

# It is imported by its folder, which can leave out the time of importing torch.
PYTORCH = """
import json, sys
sys.path.insert(0, sys.argv[1])
from hipify.hipify_python import hipify
done = hipify(sys.argv[2], output_directory=sys.argv[2], is_pytorch_extension=True, show_progress=False,
              hip_clang_launch=sys.argv[3] == "keep", header_include_dirs=sys.argv[4:])
with open("hipify_output_dict_dump.txt", "w") as dump:
    json.dump({path: {"hipified_path": result.hipified_path} for path, result in done.items()}, dump)
"""

# Inputs that could take more than linear time. The first and last part of each are repeated.
HUGE = {
    "Names on one line": ("cudaFree(p); ", "", ""),
    "Warnings on one line": ("__shfl_sync(~0, v, tid % 32) + __CUDA_ARCH__; ", "", ""),
    "Launches on one line": ("a::k<T><<<1, 2>>>(x); ", "", ""),
    "Brackets in a launch": ("{([", "{k<<<1, 2>>>(x);}", "])}"),
    "Launches in launches": ("k<<<1, [] {", "", "}()>>>();"),
    "Calls in calls": ("cudaMemcpyToSymbol(", "s", ", h, 4)"),
    "Templates in templates": ("t<", "1", "> "),
    "A long callee": ("a.", "k<<<1, 2>>>(x);", ""),
    "Launches left open": ("k<<<(", "", ""),
    "Line splices": ("\\\n", "", ""),
    "Quotes and backslashes": ('R"x(\\)x" "\\\\" ', "", ""),
}


def huge(name: str, count: int) -> str:
    opening, middle, closing = HUGE[name]
    return opening * count + middle + closing * count


def sources_in(folder: Path, suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in suffixes and path.is_file())


def tools(options: argparse.Namespace, work: Path) -> dict[str, Callable[[Path], Command]]:
    """Each translates a tree beside its sources, or in place."""
    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin, "PyTorch is not installed"
    (work / "peer").mkdir()
    (work / "peer/hipify").symlink_to(Path(torch.origin).parent / "utils/hipify")
    folders = f"--header-include-dirs=[{';'.join(options.include)}]"

    def taper(*flags: str) -> Callable[[Path], Command]:
        return lambda tree: [options.taper, "hipify", "--project-directory", tree, folders, *flags]

    def pytorch(launches: str, first: str = "") -> Callable[[Path], Command]:
        script = first + PYTORCH
        return lambda tree: [sys.executable, "-c", script, work / "peer", tree, launches, *options.include]

    found = {
        "Taper": taper("--threads=1"),
        "Taper, all cores": taper(),
        "Taper, rewriting launches": taper("--threads=1", "--hip-kernel-execution-syntax"),
        "PyTorch": pytorch("keep"),
        "PyTorch, rewriting launches": pytorch("rewrite"),
        "PyTorch, with import torch": pytorch("keep", "import torch"),
    }
    if options.hipify_torch:
        script = options.hipify_torch.resolve() / "hipify_cli.py"
        found["hipify_torch"] = lambda tree: [
            sys.executable,
            script,
            "--v2",
            "--project-directory",
            tree,
            folders,
        ]
    if options.hipify_perl:
        perl = options.hipify_perl.resolve()
        found["hipify-perl"] = lambda tree: ["perl", perl, "-inplace", "-quiet-warnings", *sources_in(tree)]
    return found


def run_tool(command: Callable[[Path], Command], original: Path, tree: Path) -> tuple[float, float]:
    """Its wall time and CPU time."""
    if tree.exists():  # It is not deleted yet: ext4 is slow to make files beside those that have just gone.
        tree.rename(tempfile.mkdtemp(dir=tree.parent))
    words = command(shutil.copytree(original, tree))
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(words, cwd=tree, capture_output=True, text=True, errors="replace")
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != 0:
        raise SystemExit(f"{words[:2]} failed:\n{done.stderr[-2000:]}")
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def output_of(tree: Path) -> dict[Path, Path]:
    """Of each source, by its relative path. A tool that leaves no list has worked in place."""
    dump = tree / "hipify_output_dict_dump.txt"
    if not dump.exists():
        return {path.relative_to(tree): path for path in sources_in(tree)}
    listed = json.loads(dump.read_text())
    return {
        Path(path).relative_to(tree): Path(entry["hipified_path"] or path) for path, entry in listed.items()
    }


def pytorch_mistakes() -> dict[str, str]:
    return dict(re.findall(r"(.*)\t(.*)", MISTAKES.read_text()))


TOKEN = re.compile(
    r"""//(?:\\\n|.)*|/\*[\s\S]*?\*/|R"(\w*)\([\s\S]*?\)\1"|\#[ \t]*include[ \t]*[<"][^\n>"]*[>"]"""
    r"""|\#[ \t]*(?:error|warning).*|"(?:\\[\s\S]|[^"\n])*"|'(?:\\.|[^'\n])+'|\w+|::|\S"""
)


def tokens_of(text: str) -> list[str]:
    return [match[0] for match in TOKEN.finditer(text.removeprefix("\ufeff"))]


def unwrap(opener: list[str], tokens: list[str]) -> int:
    """Takes out each `opener ( ... )` around an argument, and returns how many there were."""
    kept, wrapped, count = list[str](), list[bool](), 0
    for token in tokens:
        if token == "(":
            wrapped.append(kept[-len(opener) :] == opener)
            if wrapped[-1]:
                del kept[-len(opener) :]
                count += 1
                continue
        if token != ")" or not wrapped or not wrapped.pop():
            kept.append(token)
    tokens[:] = kept
    return count


def local_name(include: str) -> str:
    return re.sub(r'.*[/<"](?=.)', "", include).replace("_hip.", ".")


def reason(ours: str, theirs: str, source: set[str], mistakes: dict[str, str]) -> str:
    """Why one token stands for some others, or for none. `source` has the tokens that both came from."""
    if not (ours and theirs):
        if ours + theirs == '#include "hip/hip_runtime.h"':
            return "Only one adds the runtime's header at that place"
        if (ours + theirs).startswith("// !!! "):
            return "Only one of them has anything to change"
        if theirs in ("CUDA_CB", "CUDART_CB", "CUDAAPI", "CUDARTAPI"):
            return "Taper deletes an empty calling convention"
        return "PyTorch drops std from a math function" if ours == "std" else ""
    if ours in source and ours[:2] in ("//", "/*") and theirs[:2] == ours[:2] and theirs[:7] != "// !!! ":
        return "PyTorch changes a comment"
    if ours in source and re.match(r'R?"|#\s*(error|warning)', ours) and theirs[0] == ours[0]:
        return "PyTorch changes a string or a message"
    if ours == theirs + "WithFlags":
        return "Taper names an overload that HIP lacks"
    if (ours, theirs) == ("CUDA_VERSION", "TORCH_HIP_VERSION"):
        return "Taper leaves a test of CUDA's version"
    mask = f"__any_sync({theirs}, p)" if theirs.count("(") == theirs.count(")") else ""
    if ours.endswith("ull") and (
        translate(mask)[0].replace(" ", "") == f"__any_sync({ours},p)" or theirs.isupper()
    ):
        return "Taper widens a mask"
    if any(mistakes[name] == theirs and ours == translate(name)[0] for name in source & mistakes.keys()):
        return "A listed mistake of PyTorch's"
    if theirs in source and ours + "::" == translate(theirs + "::", extension=True)[0]:
        return "Only Taper knows the header" if theirs.startswith("#") else "Only Taper knows the name"
    if ours.startswith("#") and ours in source and re.fullmatch(r"#include \S*\w/hip/\S*", theirs):
        return "PyTorch changes a part of a header's path"
    if ours.startswith("#") and local_name(ours) == local_name(theirs):
        return "A local header has an output from only one of them"
    return ""


def differences(source: str, ours: str, theirs: str, mistakes: dict[str, str]) -> Iterator[str]:
    """A reason for each place where the tokens of two translations differ. Both must keep their launches."""
    theirs, count = re.subn(r"(hipModuleOccupancyMaxPotentialBlockSize\((?:[^,]*,){3})[^,]*,", r"\1", theirs)
    yield from ["Taper drops an argument that HIP lacks"] * count
    known, left, right = set(tokens_of(source)), tokens_of(ours), tokens_of(theirs)
    for why, opener in (
        ("wraps a symbol", "HIP_SYMBOL"),
        ("casts a kernel", "reinterpret_cast < const void * >"),
    ):
        yield from [f"Taper {why}"] * abs(unwrap(opener.split(), left) - unwrap(opener.split(), right))
    i = k = 0
    while i < len(left) or k < len(right):
        mine, other = "".join(left[i : i + 1]), "".join(right[k : k + 1])
        if mine == other:
            i, k = i + 1, k + 1
            continue
        if left[i : i + 3] == [",", "0", other]:
            i += 2
            yield "Taper writes out a default argument that HIP lacks"
            continue
        for span in (1, 2, 3, 4, 5, 6):  # A mask or a type may be several tokens.
            why = reason(mine, " ".join(right[k : k + span]), known, mistakes)
            if why and mine and other:
                i, k = i + 1, k + span
                break
        else:
            if why := reason(mine, "", known, mistakes):
                i += 1
            elif why := reason("", other, known, mistakes):
                k += 1
        yield why or f"UNEXPLAINED: {mine[:80]!r} for {other[:80]!r}"
        if not why:
            return  # The two are out of step from here on.


def first_error(output: Path, tree: Path, options: argparse.Namespace) -> str:
    """Empty if it compiles."""
    folders = [f"-I{tree / folder}" for folder in options.include] + [f"-I{output.parent}"]
    command = [*shlex.split(options.compiler), "-x", "hip", "-c", *folders, str(output), "-o", os.devnull]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return (re.findall(r"error: (.*)|\Z", done.stderr)[0] or "no message") if done.returncode else ""


def report_times(found: dict[str, Callable[[Path], Command]], original: Path, work: Path, runs: int) -> None:
    times = collections.defaultdict(list)
    for _ in range(runs):
        for index, (name, command) in enumerate(found.items()):
            times[name].append(run_tool(command, original, work / str(index)))
    medians = {name: [statistics.median(column) for column in zip(*rows)] for name, rows in times.items()}
    print("| Tool | Wall, ms | CPU, ms | CPU, times Taper's |\n| --- | ---: | ---: | ---: |")
    for name, (wall, cpu) in medians.items():
        print(f"| {name} | {wall * 1e3:.1f} | {cpu * 1e3:.1f} | {cpu / medians['Taper'][1]:.1f} |")


def report_scaling() -> None:
    print("\n| Input | CPU ns a byte, at 0.1 MB | At 1 MB | At 10 MB |\n| --- | ---: | ---: | ---: |")
    for name in HUGE:
        costs = []
        for size in (10**5, 10**6, 10**7):
            source = huge(name, size // (len(huge(name, 2)) - len(huge(name, 1)))).encode()
            run = functools.partial(translate, source, hip_launch=True)
            costs.append(min(timeit.repeat(run, timer=time.process_time, number=1, repeat=3)) / len(source))
        print(f"| {name} | {' | '.join(f'{cost * 1e9:.0f}' for cost in costs)} |")


def report_differences(original: Path, ours: Path, theirs: Path) -> bool:
    """Whether each has a reason."""
    counts, mistakes, peer = collections.Counter[str](), pytorch_mistakes(), output_of(theirs)
    for source, output in output_of(ours).items():
        texts = (path.read_text(errors="replace") for path in (original / source, output, peer[source]))
        for why in differences(next(texts), next(texts), next(texts), mistakes):
            counts[f"{why} in {source}" if why.startswith("UNEXPLAINED") else why] += 1
    print("\n| Difference from PyTorch's output | Places |\n| --- | ---: |")
    print(*(f"| {why} | {count} |" for why, count in counts.most_common()), sep="\n")
    return not any(why.startswith("UNEXPLAINED") for why in counts)


def report_compiling(trees: dict[str, Path], options: argparse.Namespace) -> None:
    print("\n| Tool | .cu files that compile | Of those, not after Taper |\n| --- | ---: | --- |")
    errors = {}
    for name, tree in trees.items():
        outputs = {source: path for source, path in output_of(tree).items() if source.suffix == ".cu"}
        with ThreadPoolExecutor(options.jobs) as pool:
            results = pool.map(functools.partial(first_error, tree=tree, options=options), outputs.values())
            errors[name] = dict(zip(outputs, results))
        passed = [source for source, error in errors[name].items() if not error]
        lost = " ".join(source.name for source in passed if errors["Taper"][source])
        print(f"| {name} | {len(passed)} of {len(outputs)} | {lost or 'none'} |", flush=True)
    print("\n| File | First error after Taper |\n| --- | --- |")
    print(*(f"| {source.name} | {error} |" for source, error in errors["Taper"].items() if error), sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--suffixes", nargs="+", default=SUFFIXES, help="the files to take from it")
    parser.add_argument("--taper", type=Path, default=ROOT / "build/bin/taper")
    parser.add_argument("--hipify-perl", type=Path, help="the script")
    parser.add_argument("--hipify-torch", type=Path, help="a checkout")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--scaling", action="store_true", help="also time huge lines and deep brackets")
    parser.add_argument("--compile", action="store_true", help="also compile each .cu file's translations")
    parser.add_argument("-I", "--include", action="append", default=[], help="relative to the folder")
    parser.add_argument("--compiler", default="hipcc --offload-arch=gfx90a -std=c++17 -O1")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        sources = sources_in(options.folder, options.suffixes)
        for source in sources:
            copy = work / "original" / source.relative_to(options.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(
                source.read_bytes().decode(errors="replace").encode()
            )  # PyTorch reads only UTF-8.
        print(f"{len(sources)} files, {sum(path.stat().st_size for path in sources) / 1e6:.2f} MB\n")
        found = tools(options, work)
        report_times(found, work / "original", work, options.runs)
        trees = {name: work / str(index) for index, name in enumerate(found) if "," not in name}
        explained = report_differences(work / "original", trees["Taper"], trees["PyTorch"])
        if options.scaling:
            report_scaling()
        if options.compile:
            report_compiling(trees, options)
    return 0 if explained else 1


if __name__ == "__main__":
    sys.exit(main())
