"""A selective build and its static executable, beside the full build. tools/test small runs it."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import taper
import workloads

MOST_BYTES = 3_000_000  # The budget in docs/benchmark.md.
FULL, SMALL = Path("build").absolute(), Path("build-small").absolute()
WORK, ROOT = SMALL / "embedding", SMALL / "root"


def run(*arguments: object) -> str:
    return subprocess.check_output(list(map(str, arguments)), text=True)


def build(isa: str) -> None:
    model = WORK / "minilm.taper"
    run(
        "cmake",
        "--preset=small",
        "-DTAPER_WERROR=ON",
        f"-DTAPER_ISAS={isa}",
        f"-DTAPER_SELECT_MODELS={model}",
    )
    subprocess.run(["cmake", "--build", "--preset=small"], check=True)
    run("cmake", "--install", SMALL, "--prefix", WORK / "prefix")
    lines = ["cmake_minimum_required(VERSION 3.22)", "project(small CXX)", "find_package(taper REQUIRED)"]
    (WORK / "CMakeLists.txt").write_text(
        "\n".join([*lines, f"taper_add_executable(minilm MODEL {model.name})\n"])
    )
    run("cmake", "-S", WORK, "-B", WORK / "build", f"-DCMAKE_PREFIX_PATH={WORK}/prefix")
    run("cmake", "--build", WORK / "build")
    shutil.copy(WORK / "build/minilm", ROOT)


def main(isa: str = json.loads(run(FULL / "bin/taper", "config", "--json"))["instruction_set"]) -> None:
    for folder in (WORK, ROOT):
        folder.mkdir(parents=True, exist_ok=True)
    module, inputs = workloads.build("minilm-8x128")
    sizes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    torch.export.save(
        torch.export.export(module, inputs, dynamic_shapes=((sizes, sizes),)), WORK / "minilm.pt2"
    )
    taper.load(WORK / "minilm.pt2").save(WORK / "minilm.taper")
    build(isa)
    size = (ROOT / "minilm").stat().st_size - (WORK / "minilm.taper").stat().st_size
    print(f"{isa}: {size:,} bytes without the model")
    if size > MOST_BYTES:
        sys.exit(f"that is over {MOST_BYTES:,}")

    taper.load("examples/digits/digits.pt2").save(WORK / "digits.taper")
    refusal = subprocess.run(
        [SMALL / "bin/taper", "run", WORK / "digits.taper"], capture_output=True, text=True
    )
    if refusal.returncode != 1 or "aten::conv2d" not in refusal.stderr:
        sys.exit(f"another model was not refused: {refusal.stderr}")

    os.environ["TAPER_ISA"] = isa  # The full build is timed with the same instruction set.
    os.chdir(ROOT)
    small = ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), "--root=.", "--wd=/", "/minilm"]
    for batch, length in ((1, 16), (8, 128)):
        given = [x[:batch, :length] for x in inputs]
        for name, x in zip("ab", given):
            np.save(name, x)
        files = ["-i", "a.npy", "-i", "b.npy"]
        run(*small, *files, "-o", "out.npy")
        torch.testing.assert_close(torch.from_numpy(np.load("out.npy")), module(*given), rtol=1e-4, atol=1e-4)
        commands = [*small, "--bench"], [FULL / "bin/taper", "bench", WORK / "minilm.taper"]
        rounds = [
            [json.loads(run(*command, *files, "--json"))["p50_ms"] for command in commands] for _ in range(5)
        ]
        ours, full = map(statistics.median, zip(*rounds))
        print(f"{batch} x {length}: {ours:.3f} ms in an empty root, and {full:.3f} ms in the full build")


if __name__ == "__main__":
    main(*sys.argv[1:])
