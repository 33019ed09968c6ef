"""Compiles the kernels that ran on OpenCL as CUDA and as HIP.

gpu_kernels.py CACHE ARCHITECTURE...
"""

import re
import sys
from pathlib import Path

from tqdm import tqdm

from conformance.running import in_processes
from taper import _C


def compile_as(path, architecture):
    """The dialects differ only in what comes before the kernel's own types."""
    body = re.search(r"(?ms)^typedef \w+ T;.*", path.read_text())[0]
    assert _C._gpu.compile_body(path.name.partition("-")[0], body, architecture) > 0


def main(cache, *architectures):
    paths = sorted(Path(cache).glob("*/*.cl"))
    assert paths, f"{cache} holds no kernel"

    def work(job):
        architecture, part = job
        for path in paths[part : part + 20]:
            compile_as(path, architecture)
        return ()

    jobs = [(architecture, part) for architecture in architectures for part in range(0, len(paths), 20)]
    failed = sum(
        status != 0 for _, _, status in tqdm(in_processes(work, jobs), total=len(jobs), disable=None)
    )
    sys.exit(
        "some kernels do not compile"
        if failed
        else print(f"{len(paths)} kernels compile for {architectures}")
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
