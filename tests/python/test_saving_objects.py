"""What taper.save writes and taper.load reads: checkpoints as scripts make them, and whole modules."""

import argparse
import collections
import copy
import dataclasses
import datetime
import io
import pickle
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import taper
from taper import nn

DATA = Path(__file__).parent.parent / "data"
MARK = b"\x80\x05\x8c\x0ctaper.save 10"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.blocks = nn.ModuleList([nn.TransformerEncoderLayer(4, 2, 8, 0.0)])
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.blocks[0](self.embed(ids))))


@dataclasses.dataclass
class Config:
    width: int = 3


def negate(module, args, output):
    return -output


def saved(value, **options):
    file = io.BytesIO()
    taper.save(value, file, **options)
    file.seek(0)
    return file


def step(net, optimizer):
    optimizer.zero_grad()
    (loss := net(taper.arange(4)).square().mean()).backward()
    optimizer.step()
    return loss.item()


# These are written in PyTorch's format.
FOR_PYTORCH = {
    "args": argparse.Namespace(lr=0.1, sizes=[1, 2], inner=argparse.Namespace()),
    "seen": {1, "a", (2, 3)},
    "none seen": set(),
    "bytes": [b"", bytes(range(256))],
    "large": [2**63, -(2**63) - 1, -(2**63), 10**40],
    (1, "key"): None,
}
# These make the file a pickle.
OTHER_DATA = [
    np.arange(6, dtype=">i2").reshape(2, 3).T,
    np.random.RandomState(0).get_state(),
    np.array(["cat", "dog"]),
    [np.float32(1.5), np.bool_(True), 2j, 10**700],
    Path("runs/a"),
    [taper.nn.UninitializedParameter(), taper.empty(2, device="meta")],
    frozenset({1}),
    types.SimpleNamespace(a=[1]),
    collections.deque([1, 2], 5),
    [collections.defaultdict(list, a=[1]), collections.Counter(a=2), collections.OrderedDict(a=1), slice(2)],
    datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
    [taper.channels_last, taper.int8, taper.Size([2]), taper.device("cpu")],
]


def test_a_checkpoint_of_a_script_is_in_pytorchs_format():
    state = {**FOR_PYTORCH, "best": np.float64(0.5), "epoch": np.int64(3)}
    file = saved({**state, "dtype": taper.bfloat16, "w": taper.ones(2)})
    for library, options in [(taper, {}), (taper, {"weights_only": True}), (torch, {"weights_only": False})]:
        file.seek(0)
        loaded = library.load(file, **options)
        assert loaded.pop("dtype") == library.bfloat16 and loaded.pop("w").tolist() == [1, 1]
        assert loaded == state


@pytest.mark.parametrize("value", OTHER_DATA, ids=lambda value: type(value).__name__)
def test_other_data_comes_back_whole(value):
    state = {"value": value, "model": nn.Linear(2, 2).state_dict()}
    for load in (taper.load, pickle.load):
        loaded = load(saved(state))
        assert repr(loaded) == repr(state) and loaded["model"]._metadata == state["model"]._metadata


def test_data_of_other_classes_is_refused_by_name_and_not_lost():
    for value, name in [(np.ma.array([1, 2], mask=[0, 1]), "numpy.ma"), (range(3), "builtins.range")]:
        with pytest.raises(taper.Error, match=f"it needs {name}"):
            taper.load(saved({"value": value}))
        assert repr(pickle.load(saved(value))) == repr(value)


def test_weights_only_false_reads_pytorchs_arrays_and_arguments_as_they_were(tmp_path):
    torch.save({"args": argparse.Namespace(w=torch.ones(1)), "curve": np.arange(3.0)}, tmp_path / "c.pt")
    loaded = taper.load(tmp_path / "c.pt", weights_only=False)
    assert loaded["args"].w.tolist() == [1] and repr(loaded["curve"]) == repr(np.arange(3.0))


@pytest.mark.parametrize("way", ["pickle", "deepcopy", "save"])
def test_training_goes_on_from_a_copy_of_a_module_and_its_optimizer(way):
    net = Net()
    net.head.register_forward_hook(negate)
    optimizer = taper.optim.AdamW(net.parameters(), 0.1)
    whole = net, optimizer, taper.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step(net, optimizer)
    twin = {
        "pickle": lambda: pickle.loads(pickle.dumps(whole)),
        "deepcopy": lambda: copy.deepcopy(whole),
        "save": lambda: pickle.load(saved(whole)),
    }[way]()
    assert twin[0].head.weight is twin[0].embed.weight is not net.embed.weight
    losses = [[(step(*parts[:2]), parts[2].step()) for _ in range(3)] for parts in (whole, twin)]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("options", [{}, {"weights_only": False}, {"map_location": "cpu"}])
def test_load_refuses_a_module_and_names_a_route_that_opens_it(tmp_path, options):
    net = Net()
    taper.save(net, tmp_path / "net.pt")
    with pytest.raises(
        taper.Error, match=r"test_saving_objects\.Net, and taper.load runs no code"
    ) as refusal:
        taper.load(tmp_path / "net.pt", **options)
    route = str(refusal.value).partition("Python's ")[2].partition(". Or")[0]
    with open(tmp_path / "net.pt", "rb") as file:
        assert route == f"pickle.load(open({file.name!r}, 'rb'))"
        assert pickle.load(file)(taper.arange(4)).equal(net(taper.arange(4)))


def test_safe_globals_lets_load_restore_the_named_classes():
    net, serialization = Net(), taper.serialization
    needed = [*{type(part) for part in net.modules()}, nn.functional.relu]
    with serialization.safe_globals(needed):
        assert taper.load(saved(net))(taper.arange(4)).equal(net(taper.arange(4)))
        with pytest.raises(taper.Error, match="Config"):
            taper.load(saved({"config": Config()}))
    serialization.add_safe_globals([Config])
    try:
        assert serialization.get_safe_globals() == [Config] and taper.load(saved(Config(4))) == Config(4)
    finally:
        serialization.clear_safe_globals()
    assert serialization.get_safe_globals() == []


def named(module, name):
    return f"c{module}\n{name}\n".encode()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (named("builtins", "print"), r"needs builtins\.print"),
        (named(__name__, "negate") + b")R", "a call of negate"),
        (named("collections", "defaultdict") + named(__name__, "negate") + b"\x85R", "a call of negate"),
        (named("argparse", "Namespace") + b"}b", "to change a type"),
        (named(__name__, "negate") + b"}b", "to change a function"),
        (b"(iargparse\nNamespace\n", "an instruction"),
        (b")" + b"\x85" * 5000, "'nesting'"),
        (b")" + b"2\x86" * 40, "'pickle_values'"),
        (b"0", "cannot be restored"),
    ],
    ids=range(9),
)
def test_load_runs_only_what_makes_data(program, message):
    contents = MARK + program + b"."
    with taper.serialization.safe_globals([negate]), pytest.raises(taper.Error, match=message):
        taper.load(io.BytesIO(contents + zlib.crc32(contents).to_bytes(4, "little")))


def test_a_damaged_or_newer_pickle_is_refused():
    contents = saved([1j, taper.ones(9)]).read()
    for bad, message in [(contents[:-9], "checksum"), (contents.replace(b"save 1", b"save 2"), "newer")]:
        with pytest.raises(taper.Error, match=message):
            taper.load(io.BytesIO(bad))


def test_a_pickle_of_version_1():
    with taper.serialization.safe_globals([nn.Linear]):
        loaded = taper.load(DATA / "objects-1.pt")
    assert loaded["curve"].tolist() == [0, 1, 2] and loaded["layer"](taper.ones(2)).tolist() == [-1.0]


@pytest.mark.parametrize("state", [[taper.ones(2)], [taper.ones(2), 1j]], ids=["checkpoint", "pickle"])
def test_the_arguments_of_pytorch(state, tmp_path):
    for location in ("cpu", taper.device("cpu"), {"cuda:0": "cpu"}, lambda storage, location: storage):
        file = saved(state, pickle_module=pickle, pickle_protocol=4, _use_new_zipfile_serialization=False)
        assert taper.load(file, location, mmap=None)[0].tolist() == [1, 1]
    with open(tmp_path / "c.pt", "wb") as file:
        taper.save(obj=state, f=file)
        assert taper.load(tmp_path / "c.pt")[0].tolist() == [1, 1]  # The file need not be closed first.
    with open(tmp_path / "c.pt", "rb") as file, pytest.raises(io.UnsupportedOperation):
        taper.save(state, file)
    with pytest.raises(taper.Error, match="one device"):
        taper.load(saved(state), {"cuda:0": "cpu", "cpu": "cuda:0"})


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    taper.save(1, tmp_path / "c.pt")
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        taper.save({"w": taper.ones(2), "f": lambda: 0}, tmp_path / "c.pt")
    assert taper.load(tmp_path / "c.pt") == 1 and len(list(tmp_path.iterdir())) == 1
