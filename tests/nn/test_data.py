"""Data sets, samplers, collation and the loader without workers, against PyTorch's."""

import collections
import inspect
import pickle
import types

import numpy as np
import pytest
import torch

import taper

Pair = collections.namedtuple("Pair", "a b")


class Tagged(list):
    """A container whose constructor does not take its items."""

    def __init__(self, tag, items):
        super().__init__(items)
        self.tag = tag


def plain(value):
    """Describes a result by its types and values, so that the two libraries' results can be compared."""
    if isinstance(value, (torch.Tensor, taper.Tensor)):
        return str(value.dtype).partition(".")[2], tuple(value.shape), value.tolist()
    if isinstance(value, np.ndarray):
        return "array", value.tolist()
    if isinstance(value, collections.abc.Mapping):
        return type(value), {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value), getattr(value, "tag", None), [plain(item) for item in value]
    return value


def run(source, library):
    data = library.utils.data

    class Stream(data.IterableDataset):
        def __init__(self, count):
            self.count = count

        def __iter__(self):
            return iter(range(self.count))

        def __len__(self):
            return self.count

    class Pipe(Stream, data.IterDataPipe):
        pass

    class Table(data.MapDataPipe):
        __init__, __len__ = Stream.__init__, Stream.__len__

        def __getitem__(self, index):
            return range(self.count)[index]

    def items(pipe):
        return len(pipe), [list(x) if isinstance(x, list) else x for x in pipe]

    def read(*args, **kwargs):
        loader = data.DataLoader(*args, **kwargs)
        return len(loader), list(loader), list(loader)

    table = data.TensorDataset(library.arange(14.0).view(2, 7).t(), library.arange(7))
    names = vars(data) | {"t": library, "Stream": Stream, "read": read, "table": table}
    names |= {"Pipe": Pipe, "Table": Table, "items": items}
    return plain(eval(source, globals() | names | {"collation": data._utils.collate, "pickle": pickle}))


CALLS = """
default_collate([1, 2]), default_collate([1.5, 2]), default_collate([True, False]), default_collate([1, 2.5])
default_collate(["a", "b"]), default_collate([b"a", b"b"]), default_collate([("a", 1), ("b", 2)])
default_collate([np.float32(1), np.float32(2)]), default_collate([np.float64(1)])
default_collate([np.bool_(1)])
default_collate([np.uint8(3), np.uint8(4)]), default_collate([np.str_("a")]), default_collate([np.array(1.0)])
default_collate([np.ones((2, 3), np.int16), np.zeros((2, 3), np.int16)])
default_collate([Pair(1, {"x": t.ones(2)}), Pair(2, {"x": t.zeros(2)})])
default_collate([collections.defaultdict(list, a=1), collections.defaultdict(list, a=2)])
default_collate([collections.OrderedDict(b=1.0, a="x")] * 2)
default_collate([types.MappingProxyType({"a": 1})])
default_collate([Tagged("x", [1, 2]), Tagged("y", [3, 4])]), default_collate([range(2), range(2)])
default_collate([collections.deque([1, 2])] * 3), default_collate([[], []]), default_collate([{}, {}])
default_convert((np.ones(2), "a", 1, np.float32(2), {"k": Pair(np.zeros(1), None)}, np.array(["a"])))
collation.collate([(1, "a"), (2, "b")], collate_fn_map={(int, str): lambda batch, **_: batch[::-1]})
list(SequentialSampler("abc")), len(SequentialSampler("abc"))
[(list(s), len(s)) for s in (BatchSampler(range(n), 3, drop) for n in (0, 6, 7) for drop in (False, True))]
sorted(RandomSampler(range(9))), len(RandomSampler(range(9), True, 20))
len(list(RandomSampler("ab", True, 2500)))
sorted(collections.Counter(RandomSampler(range(4), num_samples=10)).values())
len(set(RandomSampler(range(9), num_samples=4))), next(iter(RandomSampler([0], True, 10**12)))
sorted(SubsetRandomSampler([5, 7, 9])), len(SubsetRandomSampler([5, 7]))
list(WeightedRandomSampler([0, 2, 0], 3)), sorted(WeightedRandomSampler(t.tensor([1.0, 0, 9]), 2, False))
WeightedRandomSampler(np.ones(2, np.float32), 5).weights, len(WeightedRandomSampler([1], 5))
StackDataset("ab", [1, 2])[1], StackDataset(x="ab", y=[1, 2]).__getitems__([1, 0]), len(StackDataset("abc"))
list(Stream(2) + Stream(3)), len(ChainDataset([Stream(2), Stream(3)]))
(table + table)[-8], (table + table).cumulative_sizes, ConcatDataset.cumsum(["ab", "c"])
Subset(table, [4, 2])[[1, 0]], Subset("abc", range(1, 3)).__getitems__([1])
[len(part) for part in random_split(range(11), [0.3, 0.3, 0.4])]
sorted(sum(map(list, random_split("abc", [1, 2])), []))
read(table, 3), read(table, 3, drop_last=True), read(table, None), read(table, 9, drop_last=True)
read(Subset(Subset(table, [6, 5, 1, 0]), [3, 0, 1]), 2), read(Subset(table, t.tensor([3, 1])), 2)
read(table, 2, sampler=[-1, 0, 3]), read(table, batch_sampler=[(1, 2), np.array([3])])
read(table, None, sampler=BatchSampler(range(5), 2, False)), read({"a": 1, "b": 2}, 2, sampler="ba")
read(Stream(5), 2), read(Stream(5), 2, drop_last=True), read(Stream(3), None), read([], 2)
read(range(4), 2, collate_fn=sum), read(range(2), None, collate_fn=str), read(np.eye(3), 2), read(t.eye(3), 2)
[batch[0].is_contiguous() for batch in DataLoader(table, 3)], len(iter(DataLoader(table, 3)))
[type(s).__name__ for s in (DataLoader(table).sampler, DataLoader(table, 1, True).batch_sampler.sampler)]
DataLoader(table, batch_sampler=[[0]]).batch_size, DataLoader(table, num_workers=1).prefetch_factor
isinstance(DistributedSampler(table, 2, 0), Sampler), get_worker_info()
isinstance(Stream(1), collections.abc.Iterable)
items(Pipe(5).map(str).batch(2)), items(Pipe(5).batch(2, True)), list(Pipe(5).filter(bool).batch(2).unbatch())
items(Pipe(2).concat(Pipe(1))), items(Pipe(2).zip(Pipe(3))), items(Pipe(3).batch(2).collate())
sorted(Pipe(9).shuffle(buffer_size=3)), list(Pipe(9).sharding_filter())
items(Table(5).map(str).batch(2)), items(Table(2).concat(Table(1))), items(Table(2).zip(Table(3)))
sorted(Table(5).shuffle()), len(Table(5).batch(2, True)), t.thread_safe_generator()
[item for item in pickle.loads(pickle.dumps(DataLoader(range(3), 2)))]
""".strip().splitlines()


@pytest.mark.parametrize("source", CALLS)
def test_results(source):
    assert run(source, taper) == run(source, torch)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("default_collate([None])", TypeError, "NoneType need a collate_fn"),
        ("default_collate([np.array(['a'])])", TypeError, "need a collate_fn"),
        ("default_collate([[1], [1, 2]])", RuntimeError, r"lengths \[1, 2\]"),
        ("default_collate([t.ones(1), t.ones(2)])", RuntimeError, "stack"),
        ("BatchSampler([1], 0, False)", ValueError, "batch_size"),
        ("BatchSampler([1], True, False)", ValueError, "batch_size"),
        ("BatchSampler([1], 1, 1)", ValueError, "drop_last"),
        ("RandomSampler([1], 1)", TypeError, "replacement"),
        ("RandomSampler([1], num_samples=0)", ValueError, "num_samples"),
        ("WeightedRandomSampler([[1.0]], 1)", ValueError, "vector"),
        ("list(WeightedRandomSampler([1.0], 2, False))", RuntimeError, "multinomial"),
        ("StackDataset('ab', 'a')", ValueError, "one length"),
        ("StackDataset('a', b='a')", ValueError, "by position"),
        ("Dataset()[0]", NotImplementedError, "__getitem__"),
        ("IterableDataset()", TypeError, "__iter__"),
        ("random_split(range(4), [1.5, -0.5])", ValueError, "negative"),
        ("random_split(range(4), [1, 2])", ValueError, "add up"),
        ("DataLoader([], shuffle=True)", ValueError, "empty"),
        ("DataLoader(Stream(1), shuffle=True)", ValueError, "shuffled"),
        ("DataLoader(Stream(1), sampler=[0])", ValueError, "sampler"),
        ("DataLoader(table, None, drop_last=True)", ValueError, "drop_last"),
        ("DataLoader(table, num_workers=-1)", ValueError, "num_workers"),
        ("DataLoader(table, timeout=-1)", ValueError, "timeout"),
        ("DataLoader(table, prefetch_factor=2)", ValueError, "prefetch_factor"),
        ("DataLoader(table, persistent_workers=True)", ValueError, "persistent_workers"),
        ("DataLoader(table, multiprocessing_context='fork')", ValueError, "multiprocessing_context"),
        ("DataLoader(table, num_workers=1, multiprocessing_context='spoon')", ValueError, "spoon"),
        ("DataLoader(table, num_workers=1, multiprocessing_context=3)", TypeError, "context"),
        ("setattr(DataLoader(table), 'batch_size', 2)", ValueError, "cannot be changed"),
        ("list(DataLoader(table, sampler=[7]))", IndexError, "7"),
    ],
)
def test_refusals(source, error, message):
    with pytest.raises(error):
        run(source, torch)
    with pytest.raises(error, match=message):
        run(source, taper)


@pytest.mark.parametrize("name", sorted(set(taper.utils.data.__all__) - {"Sampler", "functional_datapipe"}))
def test_parameters_have_pytorchs_names_and_order(name):
    ours, theirs = (inspect.signature(getattr(t.utils.data, name)).parameters for t in (taper, torch))
    assert [(p.name, p.kind) for p in ours.values()] == [(p.name, p.kind) for p in theirs.values()]


SAMPLERS = {
    "RandomSampler(range(4), True, 4000, g)": [0.25] * 4,
    "RandomSampler(range(4), False, 4000, g)": [0.25] * 4,
    "WeightedRandomSampler([1, 2, 3, 4], 4000, True, g)": [0.1, 0.2, 0.3, 0.4],
    "SubsetRandomSampler([0, 1, 1, 3] * 1000, g)": [0.25, 0.5, 0, 0.25],
}


@pytest.mark.parametrize("source", SAMPLERS)
def test_a_random_sampler_follows_its_weights_and_its_generator(source):
    def make():
        return eval(source, vars(taper.utils.data) | {"g": taper.Generator().manual_seed(3)})

    state = taper.get_rng_state()
    sampler = make()
    first = list(sampler)
    assert first == list(make()) != list(sampler)
    assert taper.equal(state, taper.get_rng_state())
    np.testing.assert_allclose(np.bincount(first, minlength=4) / 4000, SAMPLERS[source], atol=0.03)


def test_a_stop_iteration_in_a_data_set_does_not_end_the_epoch():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(taper.utils.data.DataLoader(range(4), collate_fn=lambda _: next(iter(()))))


def test_a_registered_type_is_collated(monkeypatch):
    functions = taper.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(functions, types.NoneType, lambda batch, collate_fn_map: len(batch))
    assert taper.utils.data.default_collate([{"a": None}] * 3) == {"a": 3}


def test_a_data_pipe_becomes_a_method(monkeypatch):
    def doubled(data):
        @data.functional_datapipe("repeated")
        class Repeated(data.IterDataPipe):
            def __init__(self, source, times):
                self.source = source
                self.times = times

            def __iter__(self):
                return (item for item in self.source for _ in range(self.times))

        return list(Repeated("ab", 1).repeated(2))

    monkeypatch.setattr(torch.utils.data.IterDataPipe, "functions", {})
    assert doubled(taper.utils.data) == doubled(torch.utils.data)
    del taper.utils.data.IterDataPipe.repeated


class Digits:
    def __iter__(self):
        return iter(range(10))


class TaperDigits(Digits, taper.utils.data.IterDataPipe):
    pass


class TorchDigits(Digits, torch.utils.data.IterDataPipe):
    pass


@pytest.mark.parametrize("shuffle", [None, False, True])
def test_a_loader_switches_a_pipes_shuffling(shuffle):
    def is_in_order(t, pipe):
        t.manual_seed(0)
        return list(t.utils.data.DataLoader(pipe.shuffle().map(abs), None, shuffle)) == list(pipe)

    assert is_in_order(taper, TaperDigits()) == is_in_order(torch, TorchDigits())
