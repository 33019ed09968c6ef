"""Recurrent layers on packed sequences, and other layers of taper.nn, beside PyTorch.

    python bench/layers.py [THREADS [PART OF A NAME]...]

It prints the time of a forward pass without gradients, and of a forward and a backward pass.
"""

import importlib
import json
import subprocess
import sys
import timeit
import warnings
from typing import Any

import numpy as np

PACKED = "rnn.pad_packed_sequence(layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]"
# By name: the layer, the input's shape, and the call. The lengths are from a quarter of the first size to all
# of it.
CASES = {
    "Packed LSTM, 256 wide, both directions": (
        "nn.LSTM(128, 256, bidirectional=True)",
        (40, 32, 128),
        PACKED,
    ),
    "Packed LSTM, 32 wide, two layers": ("nn.LSTM(16, 32, 2)", (60, 8, 16), PACKED),
    "Packed GRU, 256 wide": ("nn.GRU(128, 256)", (40, 32, 128), PACKED),
    "Packed RNN, 128 wide": ("nn.RNN(64, 128)", (40, 32, 64), PACKED),
    "Padded LSTM, 200 wide, two layers": ("nn.LSTM(200, 200, 2)", (35, 20, 200), "layer(x)[0]"),
    "Padded GRU, 128 wide": ("nn.GRU(128, 128)", (35, 32, 128), "layer(x)[0]"),
    "pad_sequence": (
        "None",
        (40, 32, 128),
        "rnn.pad_sequence([s[:n] for s, n in zip(x.unbind(1), lengths)])",
    ),
    "Adaptive softmax, 20,000 classes": (
        "nn.AdaptiveLogSoftmaxWithLoss(256, 20000, [1000, 5000])",
        (256, 256),
        "layer(x, targets).loss",
    ),
    "Weight norm, convolution": ("new.weight_norm(nn.Conv1d(256, 256, 3))", (4, 256, 32), "layer(x)"),
    "Spectral norm, linear": ("new.spectral_norm(nn.Linear(512, 512))", (32, 512), "layer(x)"),
    "Orthogonal, square": ("new.orthogonal(nn.Linear(128, 128))", (32, 128), "layer(x)"),
    "Orthogonal, tall": ("new.orthogonal(nn.Linear(64, 256))", (32, 64), "layer(x)"),
    "gumbel_softmax": ("None", (256, 512), "nn.functional.gumbel_softmax(x, hard=True)"),
}


def time_case(t: Any, layer: str, shape: tuple[int, ...], call: str) -> list[float]:
    random = np.random.default_rng(0)
    names = {"nn": t.nn, "rnn": t.nn.utils.rnn, "new": t.nn.utils.parametrizations}
    names["layer"] = eval(layer, names)
    names["x"] = t.from_numpy(random.standard_normal(shape, np.float32)).clone().requires_grad_()
    names["lengths"] = random.integers(shape[0] // 4, shape[0] + 1, shape[1]).tolist()
    names["targets"] = t.from_numpy((20000 ** random.random(shape[0])).astype(np.int64) - 1)
    times = []
    for statement, is_training in ((call, False), (f"({call}).sum().backward()", True)):
        with t.set_grad_enabled(is_training):
            timer = timeit.Timer(statement, globals=names)
            count = max(1, round(0.01 / min(timer.repeat(2, 1))))
            times.append(min(timer.repeat(5, count)) / count)
    return times


def time_library(library: str, threads: int, parts: list[str]) -> dict[str, list[float]]:
    t = importlib.import_module(library)
    t.set_num_threads(threads)
    warnings.simplefilter("ignore")
    chosen = [name for name in CASES if any(part in name for part in parts or [""])]
    return {name: time_case(t, *CASES[name]) for name in chosen}


def main(threads: str = "1", *parts: str) -> None:
    """Each library has a process of its own, so that the other's idle workers do not spin meanwhile."""
    ours, theirs = (
        json.loads(subprocess.check_output([sys.executable, __file__, library, threads, *parts]))
        for library in ("taper", "torch")
    )
    print("| Layer | Forward, ms | Times PyTorch's speed | With backward, ms | Times PyTorch's speed |")
    print("| --- | --- | --- | --- | --- |")
    for name, times in ours.items():
        cells = (f"{mine * 1e3:.2f} | {other / mine:.2f}" for mine, other in zip(times, theirs[name]))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    if sys.argv[1:2] in (["taper"], ["torch"]):
        print(json.dumps(time_library(sys.argv[1], int(sys.argv[2]), sys.argv[3:])))
    else:
        main(*sys.argv[1:])
