"""Times sparse products beside PyTorch's, on a graph of Cora's size and on a large one.

sparse.py [--threads N] [--graph cora|large]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import taper

# The nodes, the edges and the features of each node.
GRAPHS = {"cora": (2708, 13_264, 16), "large": (170_000, 2_500_000, 64)}
SECONDS = 0.3  # For each library and case, in three turns.


def cases(t: Any, edges: Any, values: Any, features: Any) -> dict[str, Callable[[], Any]]:
    """Each case returns a dense result, by which the libraries are compared."""
    edges, values, features = map(t.from_numpy, (edges, values, features))
    size = (len(features), len(features))
    coo = t.sparse_coo_tensor(edges, values, size).coalesce()
    csr = coo.to_sparse_csr()
    learned = features.clone().requires_grad_()
    weighted = csr.detach().clone().requires_grad_()

    def with_backward(matrix: Any) -> Any:
        return t.autograd.grad(t.sparse.mm(matrix, learned), learned, features)[0]

    def to_values() -> Any:
        return t.autograd.grad(t.sparse.mm(weighted, features, "sum"), weighted, features)[0].values()

    return {
        "COO @ dense": lambda: coo @ features,
        "CSR @ dense": lambda: csr @ features,
        "COO @ dense, and backward": lambda: with_backward(coo),
        "CSR @ dense, and backward": lambda: with_backward(csr),
        "CSR @ dense, and backward to the values": to_values,
        "New COO from edges @ dense": lambda: t.sparse_coo_tensor(edges, values, size) @ features,
        "sampled_addmm": lambda: t.sparse.sampled_addmm(csr, features, features.t()).values(),
        "softmax of the rows": lambda: t.sparse.softmax(coo, 1).values(),
        "Sums of the rows": lambda: t.sparse.sum(coo, 1).values(),
        "New COO from edges, coalesced": lambda: t.sparse_coo_tensor(edges, values, size).coalesce().values(),
    }


def best_time(case: Callable[[], Any], seconds: float) -> float:
    moments = [time.perf_counter()]
    while moments[-1] < moments[0] + seconds:
        case()
        moments.append(time.perf_counter())
    return float(np.diff(moments).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=taper.get_num_threads())
    parser.add_argument("--graph", choices=GRAPHS, nargs="+", default=GRAPHS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    taper.set_num_threads(options.threads)
    print("| Graph | Case | PyTorch, ms | Taper, ms | Speed-up |\n| --- | --- | ---: | ---: | ---: |")
    for graph in options.graph:
        nodes, count, width = GRAPHS[graph]
        random = np.random.default_rng(0)
        # A few nodes have very many edges, as in a citation graph.
        edges = random.permutation(nodes)[(random.random((2, count)) ** 2 * nodes).astype(np.int64)]
        arrays = edges, random.random(count, np.float32), random.random((nodes, width), np.float32)
        theirs, ours = cases(torch, *arrays), cases(taper, *arrays)
        for name in theirs:
            np.testing.assert_allclose(ours[name]().numpy(), theirs[name]().numpy(), rtol=1e-3)
            turns = [[best_time(side[name], SECONDS / 3) for side in (theirs, ours)] for _ in range(3)]
            peer, own = np.min(turns, 0) * 1e3
            print(f"| {graph} | {name} | {peer:.3g} | {own:.3g} | {peer / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
