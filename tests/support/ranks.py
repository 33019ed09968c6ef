"""What each rank of a test's job runs: `ranks.py SCENARIO [ARGUMENT]...`. It does not import PyTorch."""

import contextlib
import ctypes
import functools
import os
import re
import signal
import sys
import time
from datetime import timedelta

import numpy as np

import taper
import taper.distributed as dist
from taper.distributed import checkpoint
from taper.distributed.optim import ZeroRedundancyOptimizer
from taper.nn.parallel import DistributedDataParallel
from taper.utils.data import DataLoader, DistributedSampler, TensorDataset

OPS = {
    "SUM": taper.add,
    "PRODUCT": taper.mul,
    "MIN": taper.minimum,
    "MAX": taper.maximum,
    "BAND": taper.bitwise_and,
    "BOR": taper.bitwise_or,
    "BXOR": taper.bitwise_xor,
    "AVG": taper.add,
}


def join(seconds=120, **options):
    dist.init_process_group(os.environ.get("BACKEND"), timeout=timedelta(seconds=float(seconds)), **options)
    return dist.get_rank(), dist.get_world_size()


@contextlib.contextmanager
def refused(pattern):
    try:
        yield
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"nothing was raised, where '{pattern}' should be")


def values(seed, *shape, dtype=taper.float32):
    """Small whole numbers, which every dtype adds and multiplies exactly."""
    return taper.tensor(np.random.default_rng(seed).integers(0, 4, shape)).to(dtype)


def same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(*(t.detach().to(taper.complex128).numpy() for t in (actual, expected)))


def strided(t):
    """The same values, with gaps between them."""
    return taper.stack([t, t], -1)[..., 0]


def check_reductions(group):
    own, size = dist.get_rank(group), dist.get_world_size(group)
    for dtype in taper.dtype:
        is_float = dtype.is_floating_point or dtype.is_complex
        wide = taper.complex128 if dtype.is_complex else taper.float64 if is_float else taper.int64
        for name, combine in OPS.items():
            op = dist.ReduceOp[name]
            parts = [values(place, size, 5, dtype=dtype) for place in range(size)]
            parts = [part * (1 + 2j) for part in parts] if dtype.is_complex else parts
            if (
                (name[0] == "B" and is_float)
                or (name == "AVG" and not is_float)
                or (name[0] == "M" and dtype.is_complex)
            ):
                with refused(f"{dtype.name} tensors cannot be reduced by {name.lower()}"):
                    dist.all_reduce(parts[own], op, group)
                continue
            expected = functools.reduce(combine, [part.to(wide) for part in parts]).to(dtype)
            expected = expected / size if name == "AVG" else expected
            everywhere, at_last, piece = parts[own].clone(), parts[own].clone(), parts[own][0].clone()
            works = [
                dist.all_reduce(everywhere, op, group, async_op=True),
                dist.reduce(at_last, group_dst=size - 1, op=op, group=group, async_op=True),
                dist.reduce_scatter(piece, parts[own].unbind(), op, group, async_op=True),
            ]
            assert all(work.wait() and work.is_completed() for work in reversed(works))
            same(everywhere, expected), same(piece, expected[own])
            same(at_last, expected if own == size - 1 else parts[own])
    for op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        with_nan = taper.eye(size)[own].neg().sqrt()
        dist.all_reduce(with_nan, op, group)
        assert with_nan.isnan().all()


def check_movements(group, shape, arrange):
    ranks = dist.get_process_group_ranks(group)
    own, size = dist.get_rank(group), len(ranks)
    table = [[values((a, b), *shape) for b in range(size)] for a in range(size)]  # What a has for b.
    firsts = [row[0] for row in table]

    def blank(count=None):
        return arrange(taper.full(shape, -1.0)) if count is None else [blank() for _ in range(count)]

    def mine():
        return arrange(firsts[own].clone())

    dist.all_reduce(total := mine(), group=group), same(total, sum(firsts))
    for place, root in enumerate(ranks):
        dist.broadcast(t := mine(), root, group), same(t, firsts[place])
        dist.reduce(t := mine(), root, group=group), same(t, total if own == place else firsts[own])
        dist.gather(mine(), gathered := blank(size) if own == place else None, root, group)
        if own == place:
            same(taper.stack(gathered), taper.stack(firsts))
        dist.scatter(t := blank(), list(map(arrange, table[own])) if own == place else None, root, group)
        same(t, table[place][own])
    dist.all_gather(gathered := blank(size), mine(), group), same(taper.stack(gathered), taper.stack(firsts))
    whole = arrange(taper.stack(blank(size)))
    whole[own] = firsts[own]
    dist.all_gather_into_tensor(whole, whole[own], group), same(whole, taper.stack(firsts))
    column = taper.stack([row[own] for row in table])
    (
        dist.reduce_scatter_tensor(t := blank(), arrange(taper.stack(table[own])), group=group),
        same(t, column.sum(0)),
    )
    dist.all_to_all(got := blank(size), list(map(arrange, table[own])), group), same(taper.stack(got), column)
    dist.all_to_all_single(whole := arrange(taper.stack(table[own])), whole, group=group), same(whole, column)
    if size > 1:
        after, before = (own + 1) % size, (own - 1) % size
        pair = [
            dist.P2POp(dist.isend, mine(), ranks[after], group),
            dist.P2POp(dist.irecv, t := blank(), ranks[before], group),
        ]
        assert all(work.wait() for work in dist.batch_isend_irecv(pair))
        same(t, firsts[before])


def check_uneven(group):
    own, size = dist.get_rank(group), dist.get_world_size(group)
    table = [[values((a, b), (a + 2 * b) % 4, 3) for b in range(size)] for a in range(size)]
    column = [row[own] for row in table]
    got = taper.zeros_like(taper.cat(column))
    dist.all_to_all_single(
        got, taper.cat(table[own]), list(map(len, column)), list(map(len, table[own])), group
    )
    same(got, taper.cat(column))


def check_messages(group):
    ranks, own = dist.get_process_group_ranks(group), dist.get_rank()
    if own != ranks[0]:
        works = [dist.isend(taper.full([i + 1], own + i), ranks[0], group, tag=i % 2) for i in range(6)]
        dist.send(taper.tensor(own), ranks[0], group, tag=7)
        assert all(work.wait() for work in works)
        return
    senders = [(dist.recv(t := taper.tensor(-1), group=group, tag=7), t.item()) for _ in ranks[1:]]
    assert sorted(senders) == [(rank, rank) for rank in ranks[1:]]
    for rank in ranks[1:]:
        for i in (1, 0, 2, 4, 3, 5):
            t = taper.full([i + 1], -1)
            assert dist.recv(t, rank, group, tag=i % 2) == rank
            same(t, taper.full([i + 1], rank + i))


def check_objects(group):
    ranks, own = dist.get_process_group_ranks(group), dist.get_rank()

    def thing(rank):
        plain = {"text": "é" * rank, (1, 2): [None, 2**80, float("inf"), b"\0\xff", b"", {rank}], "none": {}}
        return [
            plain,
            np.arange(rank),
            np.float32(rank),
            strided(values(rank, 2, 3, dtype=taper.bfloat16)),
            taper.tensor(True),
        ]

    dist.all_gather_object(found := [None] * len(ranks), thing(own), group)
    assert repr(found) == repr([thing(rank) for rank in ranks])
    dist.gather_object(own, found if own == ranks[-1] else None, ranks[-1], group)
    assert (found == ranks) == (own == ranks[-1])
    dist.broadcast_object_list(found := [own, None], ranks[-1], group)
    assert found == [ranks[-1], None]
    dist.scatter_object_list(found := [None], ranks, ranks[-1], group)
    assert found == [own]


def collectives():
    rank, size = join()
    for ranks in (None, [size - 1, 0], range(1, size)):
        group = dist.group.WORLD if ranks is None else dist.new_group(ranks)
        if ranks is not None and rank not in ranks:
            assert dist.get_rank(group) == -1 and dist.all_reduce(taper.ones(1), group=group) is None
            continue
        assert dist.get_process_group_ranks(group) == sorted(ranks or range(size))
        if ranks is None:
            check_reductions(group)
        for shape in ((), (0,), (1,), (7, 3), (300_001,)):
            check_movements(group, shape, taper.clone)
        check_movements(group, (7, 3), strided)
        check_uneven(group), check_messages(group), check_objects(group)
    time.sleep(0.2 * (rank == 1))
    before = time.time()
    dist.barrier()
    dist.all_gather_object(times := [None] * size, (before, time.time()))
    assert max(start for start, _ in times) <= min(end for _, end in times)


def hello(init_method=None, seconds=120, rounds=1):
    for _ in range(int(rounds)):
        rank, size = join(seconds, init_method=init_method)
        dist.all_reduce(t := taper.tensor(rank + 1))
        assert t.item() == size * (size + 1) // 2
        print(f"rank {rank} of {size} on {dist.get_backend()}, with {taper.get_num_threads()} threads")
        dist.destroy_process_group()


def misuse():
    one = taper.ones(2)
    with refused("Call init_process_group"):
        dist.barrier()
    with refused("no back end 'xccl'"):
        dist.init_process_group("xccl")
    with refused("timedelta"):
        dist.init_process_group(timeout=3)
    with refused("must be env://"):
        dist.init_process_group(init_method="http://x")
    rank, _ = join()
    frozen = np.ones(2)
    frozen.flags.writeable = False
    for pattern, call in {
        "in a job already": join,
        "takes tensors, not a numpy.ndarray": lambda: dist.all_reduce(np.ones(2)),
        "is not a ReduceOp": lambda: dist.all_reduce(one, "sum"),
        "expanded tensor": lambda: dist.all_reduce(one.expand(2, 2)),
        "read-only": lambda: dist.all_reduce(taper.from_numpy(frozen)),
        "meta device": lambda: dist.all_reduce(one.to("meta")),
        "no rank 2 in the group of ranks 0 and 1": lambda: dist.broadcast(one, 2),
        "give `src` or `dst`": lambda: dist.broadcast(one),
        "each of 2 ranks, but has 1": lambda: dist.all_gather([one], one),
        "must be 2 float32, but one in the list is 2 int64": lambda: dist.all_gather([one, one.long()], one),
        "may give a list": lambda: dist.gather(one, [one, one], 1 - rank),
        "need 4 float32 in all, not 2": lambda: dist.all_gather_single(one, one),
        "cannot be divided among 2": lambda: dist.all_to_all_single(taper.ones(3), taper.ones(3)),
        "send to itself": lambda: dist.send(one, rank),
        "the tag is -1": lambda: dist.recv(one, tag=-1),
        "each of them once": lambda: dist.new_group([0, 0]),
        "cannot send a module": lambda: dist.all_gather_object([None] * 2, np),
        "requires_grad_": lambda: DistributedDataParallel(taper.nn.Linear(2, 2).requires_grad_(False)),
        r"rank 1 has 'weight', float32 of shape \[3, 2\]": lambda: DistributedDataParallel(
            taper.nn.Linear(2, 2 + rank)
        ),
    }.items():
        with refused(pattern):
            call()
    if (child := os.fork()) == 0:
        with refused("forked"):
            dist.barrier()
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

    # A wait that gives up leaves the job whole.
    if rank == 0:
        work = dist.irecv(one, 1)
        with refused("has not completed after a wait of 0.05 s"):
            work.wait(timedelta(seconds=0.05))
        with refused("cancelled"), taper.cancel_when(lambda: True):
            work.wait()
    dist.barrier()
    assert work.wait() and one.tolist() == [5, 5] if rank == 0 else dist.send(one * 5, 0) is None
    dist.irecv(one, 1 - rank)
    world = dist.group.WORLD
    dist.destroy_process_group()
    with refused("has been destroyed"):
        dist.barrier(world)


def fault(kind, culprit, seconds=120):
    """One rank does wrong in the job's fifth collective, or in its subgroup."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    rank, _ = join()
    group = dist.new_group(timeout=timedelta(seconds=float(seconds)))
    pair = dist.new_group([1, 2], timeout=timedelta(seconds=float(seconds)))
    t, wrong = taper.ones(6), kind if rank == int(culprit) else None
    for _ in range(4):
        dist.all_reduce(t, group=group)
    if wrong in ("SIGKILL", "SIGSTOP", "SIGTERM", "SIGSEGV"):
        dist.barrier()
        os.kill(os.getpid(), signal.Signals[wrong])
    elif kind.startswith("SIG"):
        dist.barrier()
    if wrong == "raise":
        raise ValueError("a bad batch")
    if kind == "sleep" and wrong:
        time.sleep(float(seconds) + 3)
    if kind == "subgroup":
        if rank > 0 and not wrong:
            dist.all_reduce(t, group=pair)
        dist.barrier()
    elif kind == "root":
        dist.broadcast(t, 1 if wrong else 0, group)
    elif kind == "all_to_all":
        dist.all_to_all_single(taper.ones(6), t, None, [3, 1, 2] if wrong else None, group)
    elif kind in ("message", "no-message"):
        if wrong == "message":
            dist.send(taper.ones(7), 0, group)
        dist.recv(t, int(culprit), group) if rank == 0 else dist.barrier()
    elif wrong == "operation":
        dist.broadcast(t, 0, group)
    elif wrong != "leave":
        dist.all_reduce({"size": t[:5], "dtype": t.int()}.get(wrong, t), group=group)


def own_mpi():
    """Rank 0 starts and finalizes MPI itself, as mpi4py would. The other ranks leave that to Taper."""
    if os.environ["OMPI_COMM_WORLD_RANK"] != "0":
        return hello()
    mpi, thread_multiple = ctypes.CDLL("libmpi.so", ctypes.RTLD_GLOBAL), 3
    assert mpi.MPI_Init_thread(None, None, thread_multiple, ctypes.byref(ctypes.c_int())) == 0
    hello()
    assert mpi.MPI_Finalize() == 0


def dump_on_request():
    rank, _ = join()
    for _ in range(7):
        dist.all_reduce(taper.ones(2, 3, dtype=taper.bfloat16), dist.ReduceOp.MAX)
    print(dist.dump_flight_recorder()) if rank == 0 else os.kill(os.getpid(), signal.SIGUSR1)
    dist.barrier()


def branching_model(library):
    """Rows with a positive first input also take `odd`, and nothing takes `unused`."""

    class Model(library.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.odd = library.nn.Linear(6, 300), library.nn.Linear(300, 300)
            self.unused, self.last = library.nn.Linear(2, 2), library.nn.Linear(300, 2).double()

        def forward(self, x):
            hidden, takes_odd = self.first(x).tanh(), x[:, :1] > 0
            if takes_odd.any():
                hidden = hidden + self.odd(hidden) * takes_odd
            return self.last(hidden.double()).float()

    return Model()


def train(kind, steps, sharded, accumulates, fails_at=-1, signal_name="SIGKILL"):
    """From the checkpoint in the folder if there is one, on the batches of data.pt."""
    rank, size = join(120 if signal_name == "SIGKILL" else 10)
    data = taper.load("data.pt", weights_only=True)
    taper.manual_seed(rank)
    module = taper.load("model.pt2").requires_grad_() if kind == "program" else branching_model(taper)
    module.load_state_dict({name: t + rank for name, t in data["weights"].items()})
    model = DistributedDataParallel(module, bucket_cap_mb=0.01)
    make = (
        functools.partial(ZeroRedundancyOptimizer, optimizer_class=taper.optim.AdamW)
        if int(sharded)
        else taper.optim.AdamW
    )
    optimizer = make(model.parameters(), lr=0.01)
    schedule = taper.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "progress": {"losses": []}}
    if os.path.exists("latest"):
        checkpoint.load(state, checkpoint_id="latest")
    losses = state["progress"]["losses"]
    for step in range(len(losses), int(steps)):
        examples = TensorDataset(data["x"][step], data["y"][step])
        sampler = DistributedSampler(examples, shuffle=False)
        batches = list(DataLoader(examples, len(sampler) // (1 + int(accumulates)), sampler=sampler))
        optimizer.zero_grad(set_to_none=step % 3 != 2 or kind != "program")
        total = taper.zeros(())
        for i, (x, y) in enumerate(batches):
            with model.no_sync() if i + 1 < len(batches) else contextlib.nullcontext():
                loss = taper.nn.functional.mse_loss(model(x), y) / len(batches)
                if step == int(fails_at) and rank == 1:
                    os.kill(os.getpid(), signal.Signals[signal_name])
                loss.backward()
            total += loss.detach()
        optimizer.step(), schedule.step()
        dist.all_reduce(total, dist.ReduceOp.AVG)
        losses.append(total.item())
        if step % 2 == 1:
            checkpoint.save(state, checkpoint_id="latest")
    result = {
        "losses": losses,
        "weights": module.state_dict(),
        "kept": sum(map(bool, optimizer.state.values())),
    }
    if int(sharded):
        optimizer.consolidate_state_dict(size - 1)
    if rank == size - 1:
        result["optimizer"] = optimizer.state_dict()
    taper.save(result, f"result{rank}.pt")


def started_buckets():
    with open(dist.dump_flight_recorder()) as file:
        return file.read().count("for bucket")


def replicas():
    rank, size = join()
    mean = (size + 1) / 2

    # Buckets leave while a loaded program's one step of the tape still runs.
    program = taper.load("model.pt2").requires_grad_()
    model, x = DistributedDataParallel(program, bucket_cap_mb=0), taper.ones(12, 6)
    for _ in range(2):
        model.zero_grad()
        with taper.profiler.profile(with_flops=True) as profile:
            model(x).sum().backward()
    first = min(event.time_range.start for event in profile.events() if event.name.endswith("AccumulateGrad"))
    assert sum(event.time_range.start > first for event in profile.events() if event.flops) >= 2

    def scaled(model):
        return (model(taper.ones(1, 1)) * (rank + 1)).sum()

    def gradient():
        return linear.weight.grad.item()

    linear = taper.nn.Linear(1, 1)
    model = DistributedDataParallel(linear)
    first, second = scaled(model), scaled(model)
    first.backward()
    held = linear.weight.grad
    second.backward()
    assert held is linear.weight.grad and gradient() == 2 * mean
    model.zero_grad(), scaled(linear).backward()
    assert gradient() == rank + 1
    before = started_buckets()
    assert taper.autograd.grad(scaled(model), [linear.weight])[0].item() == rank + 1
    assert started_buckets() == before

    # Freezing, thawing and converting are followed.
    model.zero_grad(), linear.weight.requires_grad_(False), scaled(model).backward()
    assert linear.weight.grad is None and linear.bias.grad.item() == mean
    model.requires_grad_().double().zero_grad()
    (model(taper.ones(1, 1).double()) * (rank + 1)).sum().backward()
    assert gradient() == mean
    model.float().zero_grad(), (scaled(model) * -0.0).backward()
    assert gradient() == 0

    # It may be compiled, or hold what is.
    for compiled in (taper.compile(model), DistributedDataParallel(taper.compile(taper.nn.Linear(1, 1)))):
        for _ in range(2):
            compiled.zero_grad(), scaled(compiled).backward()
            assert [p.grad.item() for p in compiled.parameters()] == [mean, mean]
    del compiled

    # A pass that fails on all ranks leaves the next one whole.
    x = taper.ones(1, 1).requires_grad_()
    (inner := x * 1).register_hook(lambda grad: {}["no such key"])
    with refused("no such key"):
        model(inner).sum().backward()
    model.zero_grad(), scaled(model).backward()
    assert gradient() == mean

    # A rank that uses no parameter still takes part.
    class Optional(taper.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = linear

        def forward(self, x):
            return self.linear(x) if rank == 0 else x * 2

    del model
    model = DistributedDataParallel(Optional())
    model.zero_grad(), model(x).sum().backward()
    assert gradient() == 1 / size

    # Only an embedding's used rows travel, unless they are many. Some ranks have none, or no gradient at all.
    class Table(taper.nn.Embedding):
        def forward(self, ids):
            return x * 2 if ids is None else super().forward(ids)

    table = DistributedDataParallel(Table(5000, 64), bucket_cap_mb=1)
    for chosen in ([[1, 7, 7], [7, 4999]], [[], []], [[], [0]], [None, [3]], [[3], None], [range(2600), [4]]):
        ids = [each if each is None else taper.tensor(list(each), dtype=taper.int64) for each in chosen]
        table.zero_grad(), table(ids[rank]).sum().backward()
        counts = sum(taper.bincount(each, minlength=5000) for each in ids if each is not None)
        same(table.module.weight.grad, (counts / size)[:, None].expand(-1, 64))
    table.zero_grad(), table(None).sum().backward()
    assert table.module.weight.grad is None

    norm = DistributedDataParallel(taper.nn.BatchNorm1d(1, momentum=1.0))
    norm(taper.full((2, 1), rank + 5.0)).sum().backward()
    assert norm.module.running_mean.item() == rank + 5
    with taper.no_grad():
        norm.eval()(taper.ones(2, 1))
    assert norm.module.running_mean.item() == 5


def failed_save():
    rank, _ = join()
    checkpoint.save({"step": 1, f"own{rank}": taper.tensor(rank)}, checkpoint_id="latest")
    with refused("rank 1 cannot save the checkpoint: .*cannot save a object"):
        checkpoint.save({"step": 2, f"own{rank}": object() if rank else 0}, checkpoint_id="latest")
    state = {"step": None, "own0": taper.tensor(7), "own1": taper.tensor(7)}
    checkpoint.load(state, checkpoint_id="latest")
    assert (state["step"], state["own0"].item(), state["own1"].item()) == (1, 0, 1)
    checkpoint.save(state, checkpoint_id="latest")
    assert len(os.listdir("latest")) == 3


def normed_model():
    return taper.nn.Sequential(taper.nn.BatchNorm1d(1, momentum=1.0), taper.nn.Linear(1, 1))


def every_optimizer():
    """Sharded and resumed from a checkpoint, each optimizer takes the steps that it takes alone."""
    join()
    names = "ASGD Adadelta Adafactor Adagrad Adamax Muon NAdam RAdam RMSprop Rprop SparseAdam".split()

    def start(make):
        params = [taper.linspace(-1, 2, 6 * n).view(n, 6).requires_grad_() for n in (2, 3, 4)]
        return params, make(params)

    def descend(params, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            sum(p.sin().sum() for p in params).backward()
            optimizer.step()

    for name in names:
        kind = getattr(taper.optim, name)
        sharded = functools.partial(ZeroRedundancyOptimizer, optimizer_class=kind)
        alone, first, resumed = start(kind), start(sharded), start(sharded)
        descend(*alone), descend(*alone), descend(*first)
        checkpoint.save({"params": dict(enumerate(first[0])), "optimizer": first[1]}, checkpoint_id=name)
        checkpoint.load({"params": dict(enumerate(resumed[0])), "optimizer": resumed[1]}, checkpoint_id=name)
        descend(*resumed)
        assert all(map(taper.equal, resumed[0], alone[0])), name


def uneven_state():
    rank, _ = join()
    taper.manual_seed(rank)

    def new_state():
        model = DistributedDataParallel(normed_model())
        return {
            "model": model,
            "local": DistributedDataParallel(normed_model(), broadcast_buffers=False),
            "optimizer": ZeroRedundancyOptimizer(model.parameters(), taper.optim.Adam),
        }

    state = new_state()
    for key in ("model", "local"):
        state[key](taper.full((2, 1), rank + 5.0)).sum().backward()
    state["optimizer"].step()
    plain = {"step": 1, "rng": taper.get_rng_state(), "place": rank, "seen": {f"file{rank}": 1, "all": 2}}
    others = {"weights": state["model"].state_dict(), "unwrapped": state["model"].module}
    others["pair"] = taper.nn.Sequential(state["model"], state["local"])
    checkpoint.save(state | plain | others | ({"best": 0.5} if rank == 1 else {}), checkpoint_id="latest")

    loaded = new_state() | dict.fromkeys(plain) | {"unwrapped": DistributedDataParallel(normed_model())}
    loaded["pair"] = taper.nn.Sequential(normed_model(), normed_model())
    checkpoint.load(loaded, checkpoint_id="latest")
    same(loaded["rng"], plain.pop("rng"))
    assert plain.items() <= loaded.items()
    for model, saved in [
        *((loaded[key], state[key]) for key in ("model", "local")),
        (loaded["unwrapped"], state["model"]),
        (loaded["pair"], others["pair"]),
    ]:
        for got, expected in zip(model.state_dict().values(), saved.state_dict().values(), strict=True):
            same(got, expected)
    assert loaded["local"].module[0].running_mean.item() == rank + 5
    kept = [each["optimizer"].optim.state_dict()["state"].keys() for each in (loaded, state)]
    assert kept[0] == kept[1] and len(kept[0]) == 2


def uneven_steps(kind):
    """Rank r has 1 + 2 * r batches, so rank 0 leaves first."""
    rank, _ = join()
    data = taper.load("data.pt", weights_only=True)
    module = taper.load("model.pt2").requires_grad_() if kind == "program" else branching_model(taper)
    module.load_state_dict(data["weights"])
    model = DistributedDataParallel(module)
    if kind == "sharded":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), taper.optim.SGD, lr=0.1, momentum=0.5)
        block = dist.algorithms.Join([model, optimizer])
    else:
        optimizer = taper.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        block = model.join(divide_by_initial_world_size=kind == "program")
    with block:
        for step in range(1 + 2 * rank):
            x, y = (data[name][step].chunk(3)[rank] for name in "xy")
            with model.no_sync():
                taper.nn.functional.mse_loss(model(x[:4]), y[:4]).backward()
            taper.nn.functional.mse_loss(model(x[4:]), y[4:]).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert all(parameter.grad is None for parameter in model.parameters())
    taper.save(dict(module.state_dict()), f"result{rank}.pt")


def early_end():
    rank, size = join()
    model = DistributedDataParallel(normed_model())
    with model.join():  # The buffers come from a rank that still has data.
        for step in range(1 + rank):
            model(values(step + rank, 8, 1)).sum().backward()
    assert int(model.module[0].num_batches_tracked) == size
    try:
        with model.join(throw_on_early_termination=True):
            for step in range(1 + rank):
                model(values(step, 8, 1)).sum().backward()
        raise AssertionError("the join did not throw")
    except RuntimeError as error:
        assert f"1 of the {size} ranks ran out of data" in str(error)
    model(values(rank, 8, 1)).sum().backward()


def normed_convolutions(library, momentum):
    nn = library.nn
    first = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4, momentum=momentum), nn.Tanh())
    return nn.Sequential(first, nn.Flatten(), nn.BatchNorm1d(20, affine=False), nn.Linear(20, 2)).double()


def penalized_loss(library, model, x, y):
    """A loss that needs second derivatives. It is a sum over the examples."""
    x = x.clone().requires_grad_()
    loss = ((model(x) - y) ** 2).sum()
    return loss + (library.autograd.grad(loss, x, create_graph=True)[0] ** 2).sum()


def synced_norms(momentum):
    """The ranks have 5, 0 and 1 examples."""
    rank, _ = join()
    data = taper.load("data.pt", weights_only=True)
    module = normed_convolutions(taper, None if momentum == "None" else float(momentum))
    module.load_state_dict(data["weights"])
    module = taper.nn.SyncBatchNorm.convert_sync_batchnorm(module)
    for x, y in zip(data["x"], data["y"]):
        penalized_loss(taper, module, x.split([5, 0, 1])[rank], y.split([5, 0, 1])[rank]).backward()
    grads = {name: parameter.grad for name, parameter in module.named_parameters()}
    for grad in grads.values():
        dist.all_reduce(grad)
    result = {
        "state": dict(module.state_dict()),
        "grads": grads,
        "eval": module.eval()(data["x"][0]).detach(),
    }
    taper.save(result, f"result{rank}.pt")


def disagreement(kind):
    """The lower half of the ranks does one thing, and the upper half another."""
    rank, size = join()
    model = DistributedDataParallel(normed_model(), broadcast_buffers=kind == "buffers")

    def lower():
        if kind in ("buffers", "gradients"):
            return model(taper.ones(2, 1)).sum().backward()
        if kind == "all_to_all":
            return dist.all_to_all_single(taper.ones(2), taper.ones(2))
        return dist.send(taper.ones(2), 1) if kind == "message" else dist.all_reduce(taper.ones(2))

    def upper():
        if kind == "all_to_all":
            return dist.all_to_all_single(taper.ones(4), taper.ones(4))
        return dist.recv(taper.ones(3), 0) if kind == "message" else dist.all_reduce(taper.ones(3))

    lower() if rank < size // 2 else upper()
    dist.barrier()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("passed;", flush=True)
