"""Data sets and functions that run in other processes. A spawned process need not import PyTorch."""

import os
import random
import signal
import time

import numpy as np

import taper
from taper.utils.data import get_worker_info


class Calling:
    """A data set whose example is `function(index)`."""

    def __init__(self, function, length):
        self.function = function
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def mixed_example(index):
    """Grows with the index, so that the mailboxes must grow too."""
    image = taper.arange(3000.0 * (index + 1)).view(3, -1) + index
    return {
        "image": image.t(),
        "array": np.full(2000, index),
        "half": image[0].bfloat16(),
        "name": f"n{index}",
    }


def draws(index):
    info = get_worker_info()
    return info.id, info.seed, random.random(), np.random.rand(), taper.rand(()).item()


def process_id(index):
    return os.getpid()


def die_at_two(how, index):
    if index == 2:
        os._exit(3) if how == "exit" else os.kill(os.getpid(), signal.SIGKILL)
    return index


def sleep_forever(*_):
    time.sleep(1000)


def add_rank(rank, *tensors):
    for tensor in tensors:
        tensor[rank] += rank + 1


def fail_one(rank, how):
    if rank == 0:
        sleep_forever()
    if how == "raise":
        raise ValueError("a long story " * 20_000)
    die_at_two(how, 2)


def train(rank, model, lock):
    optimizer = taper.optim.SGD(model.parameters(), lr=0.1)
    with lock:
        for _ in range(3):
            optimizer.zero_grad()
            model(taper.arange(8.0).view(4, 2)).tanh().square().mean().backward()
            optimizer.step()


def add_one_to_each(inbox, outbox):
    for tensor in inbox.get():
        tensor += 1
    outbox.put("done")
