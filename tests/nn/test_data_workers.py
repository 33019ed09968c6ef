"""A DataLoader's worker processes: their order against PyTorch's, and their seeds, failures and end."""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import taper
from data_sets import Calling, die_at_two, draws, mixed_example, process_id, sleep_forever
from taper.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


def memory_files():
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return sum("memfd:taper" in link for link in links)


@pytest.fixture(autouse=True)
def nothing_is_left():
    children, files = set(multiprocessing.active_children()), memory_files()
    yield
    assert set(multiprocessing.active_children()) <= children and memory_files() <= files


def order_of(library, is_stream, options):
    data = library.utils.data

    def tagged(index):
        info = data.get_worker_info()
        return index, info.id, info.num_workers, info.dataset.tag

    class Uneven(data.IterableDataset):
        def __iter__(self):
            return map(tagged, range((7, 0, 3)[data.get_worker_info().id]))

    def tag(worker):
        data.get_worker_info().dataset.tag = 10 * worker

    loader = data.DataLoader(Uneven() if is_stream else Calling(tagged, 11), worker_init_fn=tag, **options)
    next(iter(loader))  # A pass that is left early must not spill into the next.
    return [[np.array(batch).tolist() for batch in loader] for _ in range(2)]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        dict(num_workers=1, batch_size=None),
        dict(num_workers=3, batch_size=2, prefetch_factor=1),
        dict(num_workers=3, batch_size=2, drop_last=True, persistent_workers=True, prefetch_factor=3),
    ],
    ids=str,
)
def test_each_batch_comes_from_the_same_worker_in_the_same_order(is_stream, options):
    assert order_of(taper, is_stream, options) == order_of(torch, is_stream, options)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_batches_arrive_whole_and_stay_so(method):
    loader = DataLoader(
        Calling(mixed_example, 12), 2, collate_fn=list, num_workers=2, multiprocessing_context=method
    )
    examples = [example for batch in list(loader) for example in batch]
    assert len(examples) == 12
    for index, got in enumerate(examples):
        want = mixed_example(index)
        assert taper.equal(got["image"], want["image"]) and taper.equal(got["half"], want["half"])
        assert (got["array"] == want["array"]).all() and got["name"] == want["name"]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_shuffled_pipe_is_sharded_among_workers(persistent):
    class Numbers(taper.utils.data.IterDataPipe):
        def __iter__(self):
            return iter(range(40))

    pipe = Numbers().shuffle(buffer_size=8).sharding_filter()
    taper.manual_seed(0)
    loader = DataLoader(pipe, None, num_workers=2, persistent_workers=persistent)
    first, second = list(loader), list(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(40))


def test_a_row_is_sent_without_the_rest_of_its_tensor():
    (row,) = next(iter(DataLoader(TensorDataset(taper.ones(1000, 100)), None, num_workers=1)))
    assert taper._C._storage_of(row).size == 400


def test_a_request_may_be_larger_than_a_socket():
    assert list(DataLoader(range(400_000), 200_000, collate_fn=len, num_workers=1)) == [200_000] * 2


def test_workers_change_no_random_number_of_the_main_process():
    def epochs(**options):
        taper.manual_seed(0)
        loader = DataLoader(range(9), 2, shuffle=True, **options)
        return [(batch.tolist(), taper.rand(1).item()) for _ in range(2) for batch in loader]

    assert epochs() == epochs(num_workers=2) == epochs(num_workers=2, persistent_workers=True)


def test_each_worker_and_epoch_has_its_own_repeatable_seed():
    def epochs():
        generator = taper.Generator().manual_seed(5)
        loader = DataLoader(Calling(draws, 4), None, num_workers=2, generator=generator)
        return [*loader, *loader]

    rows = epochs()
    assert rows == epochs()
    assert rows[1][1] == rows[0][1] + 1 == rows[2][1] + 1 != rows[5][1]
    assert len({number for row in rows for number in row[2:]}) == 3 * len(rows)


def test_persistent_workers_last_as_long_as_their_loader():
    loader = DataLoader(Calling(process_id, 4), None, num_workers=2, persistent_workers=True)
    pids = list(loader)
    assert list(loader) == pids and len(set(pids)) == 2
    del loader
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_no_more_is_read_ahead_than_prefetch_factor_says():
    keys = iter(range(100))
    batches = iter(DataLoader(range(100), None, sampler=keys, num_workers=2, prefetch_factor=3))
    assert next(batches) == 0 and next(keys) == 2 * 3 + 1


def test_out_of_order_a_slow_batch_holds_no_other_up():
    release = multiprocessing.Event()
    dataset = Calling(lambda index: index if index else release.wait(60) and 0, 6)
    batches = iter(DataLoader(dataset, None, num_workers=2, prefetch_factor=1, in_order=False))
    assert [next(batches) for _ in range(5)] == [1, 2, 3, 4, 5]
    release.set()
    assert list(batches) == [0]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda: {}["lost"], KeyError),
        (lambda: taper.ones(2) + taper.ones(3), taper.Error),
        (lambda: b"\xff".decode(), RuntimeError),  # A message alone cannot make a UnicodeDecodeError.
        (lambda: next(iter(())), RuntimeError),
        (lambda: sys.stdin, TypeError),  # It cannot be pickled.
    ],
)
def test_an_exception_comes_in_its_turn_with_its_traceback(fault, kind):
    batches = iter(DataLoader(Calling(lambda i: fault() if i == 1 else i, 4), None, num_workers=2))
    assert next(batches) == 0
    with pytest.raises(kind, match=r"worker process 1\.\nTraceback"):
        next(batches)
    assert list(batches) == [2, 3]


def test_an_exception_in_worker_init_fn_is_raised():
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        list(DataLoader(range(3), num_workers=1, worker_init_fn=lambda worker: 1 / worker))


@pytest.mark.parametrize(("how", "message"), [("exit", "exited with code 3"), ("kill", "killed by SIGKILL")])
def test_a_death_is_reported(how, message):
    loader = DataLoader(
        Calling(functools.partial(die_at_two, how), 9), num_workers=2, persistent_workers=True
    )
    for _ in range(2):  # The second pass starts new workers.
        batches = iter(loader)
        with pytest.raises(RuntimeError, match=rf"worker 0 \(pid \d+\) exited unexpectedly.*{message}"):
            list(batches)
        with pytest.raises(RuntimeError, match="Call iter"):
            next(batches)


def test_a_timeout_stops_the_workers():
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Calling(sleep_forever, 4), num_workers=2, timeout=0.05))


def test_workers_that_started_are_stopped_if_the_sampler_fails():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(9), sampler=(1 // (2 - i) for i in range(9)), num_workers=2))


STUCK = """
import os, time, taper
class Stuck:
    def __len__(self): return 8
    def __getitem__(self, index): return os.getpid() if index < 2 else time.sleep(1000)
batches = iter(taper.utils.data.DataLoader(Stuck(), None, num_workers=2))
try:
    print(next(batches), next(batches), flush=True)
    next(batches)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("stop", ["ctrl-c", "kill"])
def test_stuck_workers_end_with_the_main_process(stop):
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + STUCK
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as main:
        try:
            assert len(set(main.stdout.readline().split())) == 2
            os.killpg(main.pid, signal.SIGINT) if stop == "ctrl-c" else main.kill()
            # The workers hold the pipes too, so this returns only when all have ended.
            assert main.communicate(timeout=60) == ("interrupted\n" if stop == "ctrl-c" else "", "")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(main.pid, signal.SIGKILL)


def test_a_data_set_of_pytorchs_tensors_is_converted_and_seeded():
    batches = list(DataLoader(Calling(lambda _: (torch.rand(2), torch.tensor(1)), 4), 2, num_workers=2))
    (first, labels), (second, _) = batches
    assert isinstance(first, taper.Tensor) and labels.tolist() == [1, 1] and not taper.equal(first, second)
