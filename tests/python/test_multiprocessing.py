"""Tensors in shared memory, and `taper.multiprocessing`."""

import copy
import multiprocessing
import pickle
import signal

import numpy as np
import pytest
import torch

import data_sets
import taper
import taper.multiprocessing as mp
from oracle import save, to_taper, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def sharing_facts(t):
    base = t.arange(40.0).requires_grad_()
    view = base[3:9:2]
    before = base.is_shared()
    facts = [before, view.share_memory_() is view, base.is_shared(), view.tolist(), base.requires_grad]
    address = base.data_ptr()
    copies = base.clone(), copy.deepcopy(base), pickle.loads(pickle.dumps(base))
    facts += [base.share_memory_().data_ptr() == address, [other.is_shared() for other in copies]]
    model = t.nn.BatchNorm1d(2)
    facts += [model.share_memory() is model, [x.is_shared() for x in model.state_dict().values()]]
    return facts, t.tensor(2).share_memory_().item(), t.empty(0).share_memory_().shape


def test_share_memory_follows_pytorch():
    assert sharing_facts(taper) == sharing_facts(torch)


def test_an_array_outlives_the_move_of_its_tensor():
    tensor = taper.full((100_000,), 7.0)
    array = tensor.numpy()
    tensor.share_memory_().zero_()
    taper.ones(100_000)  # This would reuse the memory if it had been freed.
    assert (array == 7).all() and taper.from_numpy(np.ones(3)).share_memory_().add_(1).tolist() == [2] * 3


def test_a_tensor_without_cpu_memory_is_refused():
    with pytest.raises(taper.Error, match="on meta cannot be shared"):
        taper.empty(2, device="meta").share_memory_()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_write_to_shared_tensors(method):
    shared = taper.zeros(2, 3).share_memory_()
    plain = [taper.zeros(2) for _ in range(1500)]  # More than a process may usually open files.
    mp.start_processes(data_sets.add_rank, (shared.t()[1], shared[:, 2], *plain), 2, start_method=method)
    assert shared.tolist() == [[0, 1, 1], [0, 2, 2]]
    # As in PyTorch, a spawned process shares all its arguments, and a forked one has copies.
    assert {tuple(tensor.tolist()) for tensor in plain} == {(1, 2) if method == "spawn" else (0, 0)}


def test_a_queue_keeps_a_shared_tensor_shared_and_copies_another():
    context = mp.get_context("fork")
    inbox, outbox = context.Queue(), context.Queue()
    child = context.Process(target=data_sets.add_one_to_each, args=(inbox, outbox))
    child.start()
    shared, plain = taper.zeros(2).share_memory_(), taper.zeros(2)
    inbox.put([shared, plain])
    assert outbox.get(timeout=60) == "done"
    child.join()
    assert (shared.tolist(), plain.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize(
    ("kind", "method"), [("module", "spawn"), ("compiled", "spawn"), ("program", "fork")]
)
def test_hogwild_steps_reach_the_parent(kind, method, tmp_path):
    torch.manual_seed(0)
    reference, x = torch.nn.Linear(2, 3), torch.arange(8.0).view(4, 2)
    if kind == "program":
        model = taper.nn.Sequential(taper.load(save(tmp_path / "a.pt2", reference, x)).requires_grad_())
    else:
        model = taper.nn.Linear(2, 3)
        model.load_state_dict(reference.state_dict())
        model = taper.compile(model) if kind == "compiled" else model
    with taper.no_grad():
        model(to_taper(x))  # Nothing that this call derives from the weights may be used afterwards.
        if kind != "module":  # Spawning shares the parameters of a module by itself.
            model.share_memory()(to_taper(x))
    if kind == "program":
        with pytest.raises(taper.Error, match="no longer be shared"):
            mp.spawn(data_sets.train, (model, None))
    mp.start_processes(data_sets.train, (model, mp.get_context(method).Lock()), 2, start_method=method)

    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        reference(x).tanh().square().mean().backward()
        optimizer.step()
    with taper.no_grad():
        torch.testing.assert_close(to_torch(model(to_taper(x))), reference(x))


@pytest.mark.parametrize("how", ["raise", "exit", "kill"])
def test_a_failure_stops_the_other_processes_and_is_reported_as_by_pytorch(how):
    def report(module):
        context = module.start_processes(data_sets.fail_one, (how,), 2, join=False, start_method="fork")
        with pytest.raises((module.ProcessRaisedException, module.ProcessExitedException)) as raised:
            while not context.join():
                pass
        error = pickle.loads(pickle.dumps(raised.value))
        assert context.processes[0].exitcode == -signal.SIGTERM and error.error_pid == context.pids()[1]
        details = [getattr(error, name, None) for name in ("error_index", "exit_code", "signal_name")]
        return type(error).__name__, details, "ValueError: a long story" in str(error)

    assert report(mp) == report(torch.multiprocessing)


def test_the_standard_names_and_the_strategies_are_there():
    assert all(getattr(mp, name) == getattr(multiprocessing, name) for name in multiprocessing.__all__)
    for name in ("get_all_sharing_strategies", "get_sharing_strategy"):
        assert getattr(mp, name)() == getattr(torch.multiprocessing, name)()
    mp.set_sharing_strategy("file_system")
    assert mp.get_sharing_strategy() == "file_system"
    mp.set_sharing_strategy("file_descriptor")
    with pytest.raises(ValueError, match="strategy"):
        mp.set_sharing_strategy("pigeon")
