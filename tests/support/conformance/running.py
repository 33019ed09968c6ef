"""What the long runs share: a process for each job, and their parts of docs/coverage.md."""

import gc
import multiprocessing
import multiprocessing.connection
import os
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "coverage.md"


def in_processes(work, names):
    """Yields each name, the few results that `work(name)` yielded, and its process's exit status."""

    def send(name, pipe):
        for result in work(name):
            pipe.send(result)

    def receive(pipe):
        try:
            while True:
                yield pipe.recv()
        except EOFError:
            return

    gc.freeze()  # Or each process would copy all of PyTorch's objects, by collecting among them.
    context, waiting, running = multiprocessing.get_context("fork"), list(reversed(names)), {}
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=send, args=(waiting[-1], writer))
            process.start()
            writer.close()
            running[process.sentinel] = (waiting.pop(), process, reader)
        for sentinel in multiprocessing.connection.wait(list(running)):
            name, process, reader = running.pop(sentinel)
            process.join()
            yield name, list(receive(reader)), process.exitcode


def write_section(command, lines):
    before, start, rest = PAGE.read_text().partition(f"<!-- {command} writes from here -->\n")
    PAGE.write_text(before + start + "\n".join([*lines, rest[rest.index("<!-- to here -->") :]]))
