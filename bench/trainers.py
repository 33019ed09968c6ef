"""Runs one engine's training steps, or its calls for forces, in a process of its own.

    trainers.py ENGINE STEM THREADS

It answers as engines.py does. STEM names the files that training.py wrote. Memory is counted from what the
process holds after its imports, so that the size of PyTorch itself does not count against it.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from engines import Call, memory, serve


def training_step(library: Any, model: Any, inputs: list[Any], **options: Any) -> Call:
    *inputs, target = inputs
    optimizer = library.optim.AdamW(model.parameters(), lr=1e-5, **options)

    def step() -> Any:
        optimizer.zero_grad()
        loss = library.nn.functional.mse_loss(model(*inputs), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def forces(library: Any, model: Any, inputs: list[Any]) -> Call:
    """Each call leaves out another number of edges."""
    positions, species, edges = inputs
    counts = range(edges.shape[1] * 3 // 4, edges.shape[1])
    upcoming = itertools.cycle(random.Random(0).sample(counts, len(counts)))

    def call() -> Any:
        result = model(positions, species, edges[:, : next(upcoming)])
        found = result[1] if isinstance(result, tuple) else -library.autograd.grad(result, positions)[0]
        return found.abs().sum().item()

    positions.requires_grad_(not getattr(model, "output_names", [])[1:])
    return call


def on_two_ranks(library: Any, model: Any, stem: str, as_views: bool) -> Any:
    """The second rank is a child that steps for ever. It waits in a collective while this one is stopped, and
    fails once this one has ended."""
    if "RANK" not in os.environ:
        place = tempfile.mkdtemp(dir=Path(stem).parent)
        os.environ.update(RANK="0", TAPER_FLIGHT_DIR=place, GLOO_SOCKET_IFNAME="lo")
        subprocess.Popen(
            [sys.executable, *sys.argv],
            env=os.environ | {"RANK": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    store = f"file://{Path(os.environ['TAPER_FLIGHT_DIR']).resolve()}/store"
    library.distributed.init_process_group("gloo", store, world_size=2, rank=int(os.environ["RANK"]))
    # The loss does not reach BERT's pooler, and PyTorch would have to search for it on each step.
    for name, parameter in dict(model.named_parameters()).items():
        parameter.requires_grad_("pooler" not in name)
    return library.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_views)


def main() -> None:
    engine, stem, threads = sys.argv[1:]
    engine, is_parallel, variant = engine.partition("-ddp")
    warnings.filterwarnings("ignore", ".*exported in training mode")
    library: Any = __import__("torch" if engine == "eager" else "taper")
    library.set_num_threads(int(threads))
    if engine == "eager":
        from training import build
    resident = memory("VmRSS")
    inputs = [library.from_numpy(value) for value in np.load(f"{stem}.inputs.npz").values()]
    if engine == "eager":
        model = build(Path(stem).name)[0]
    else:
        model = library.load(f"{stem}.traced.pt2" if engine == "taper-traced" else f"{stem}.pt2")
        model.requires_grad_()
    if is_parallel:
        model = on_two_ranks(library, model, stem, variant == "-views")
    if Path(stem).name.startswith("forces"):
        call = forces(library, model.requires_grad_(False), inputs)
    elif engine == "eager":
        call = training_step(library, model, inputs, fused=True)
    else:
        call = training_step(
            library, library.compile(model, memory_budget=0.5) if engine == "taper-half" else model, inputs
        )
    answers = [call(), call()]
    while is_parallel and os.environ["RANK"] == "1":
        call()
    saved = 0 if engine == "eager" else library._C._latest_saved_bytes()
    print(json.dumps({"answer": answers[1], "saved": saved}), flush=True)
    serve(call, resident)


if __name__ == "__main__":
    main()
