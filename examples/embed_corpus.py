"""Embeds each line of a text file on a Dask cluster, and writes the vectors as the rows of a .npy file.

    python -m taper.export sentence-transformers/all-MiniLM-L6-v2 -o minilm.pt2
    python embed_corpus.py minilm.pt2 corpus.txt vectors.npy --scheduler tcp://HOST:8786

Without --scheduler, it starts workers on this machine. A worker needs Taper and NumPy, but none of the files.
"""

import argparse
import collections
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from dask.distributed import Client, LocalCluster

import taper.text


def read_texts(corpus: Path) -> Iterator[str]:
    with open(corpus, encoding="utf-8-sig") as file:
        yield from (line.removesuffix("\n") for line in file)


def embed_chunk(model: taper.text.Model, texts: list[str]) -> tuple[Any, int]:
    """Runs on a worker. Returns the vectors, and how many texts were too long to be read whole."""
    vectors, usage = model.embed(texts, return_usage=True)
    return vectors.numpy(), sum(each.truncated > 0 for each in usage)


def embed_chunks(
    client: Client, model: taper.text.Model, texts: Iterator[str], size: int
) -> Iterator[tuple[Any, int]]:
    """Gives the chunks' results in order. Few are under way at once, so a corpus need not fit in memory."""
    client.wait_for_workers(1)
    # Each worker unpickles the model once, and its tasks share that copy.
    [shared] = client.scatter([model], broadcast=True, hash=False)
    most_pending = 4 * sum(client.nthreads().values())
    pending: collections.deque[Any] = collections.deque()
    while chunk := list(itertools.islice(texts, size)):
        pending.append(client.submit(embed_chunk, shared, chunk, pure=False))
        if len(pending) >= most_pending:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def embed_corpus(client: Client, model: taper.text.Model, corpus: Path, output: Path, chunk_size: int) -> str:
    """Returns a summary. The output appears only when it is complete."""
    shape = sum(1 for _ in read_texts(corpus)), len(model.embed(""))
    partial = output.with_name(output.name + ".partial")
    rows = np.lib.format.open_memmap(partial, "w+", np.float32, shape)
    done = too_long = 0
    for vectors, cut in embed_chunks(client, model, read_texts(corpus), chunk_size):
        rows[done : done + len(vectors)] = vectors
        done += len(vectors)
        too_long += cut
    rows.flush()
    partial.replace(output)
    return f"{done} vectors of {shape[1]} numbers. Texts cut to {model.max_length} tokens: {too_long}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("corpus", type=Path, help="UTF-8, with one text in each line")
    parser.add_argument("output", type=Path)
    parser.add_argument("--scheduler", help="the address of a running Dask scheduler")
    parser.add_argument("--workers", type=int, default=2, help="how many to start, without --scheduler")
    parser.add_argument("--chunk-size", type=int, default=512, help="the number of texts in one task")
    options = parser.parse_args()
    if options.workers < 1 or options.chunk_size < 1:
        parser.error("--workers and --chunk-size must be positive")

    model = taper.text.load(options.model)
    with contextlib.ExitStack() as stack:
        cluster = options.scheduler or stack.enter_context(
            LocalCluster(
                n_workers=options.workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
            )
        )
        client = stack.enter_context(Client(cluster))
        if not options.scheduler:
            # Taper has threads of its own, and these workers share one machine's cores.
            client.run(set_threads, max(1, taper.get_num_threads() // options.workers))
        print(embed_corpus(client, model, options.corpus, options.output, options.chunk_size))


def set_threads(count: int) -> None:
    taper.set_num_threads(count)


if __name__ == "__main__":
    main()
