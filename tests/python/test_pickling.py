"""Tensors, programs and their kin go through pickle, and so to other processes."""

import copy
import io
import multiprocessing
import operator
import pickle

import numpy as np
import pytest
import torch

import taper
from trial import Net, export

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
DTYPES = list(taper.dtype.__members__.values())


def through(value, protocol=None):
    return pickle.loads(pickle.dumps(value, protocol))


def described(t):
    layout = tuple(t.shape), t.stride(), t.storage_offset(), str(t.dtype).partition(".")[2], str(t.device)
    return *layout, t.requires_grad, t.is_leaf, t.grad is None, None if t.is_meta else t.tolist()


def with_gradient(library):
    parameter = library.nn.Parameter(library.ones(2))
    parameter.sum().backward()
    return parameter


TENSORS = {
    "scalar": lambda library: library.tensor(2.5),
    "empty": lambda library: library.zeros(0, 3),
    "view": lambda library: library.arange(24).reshape(2, 3, 4)[1:, ::2, 1:].transpose(0, 2),
    "expanded": lambda library: library.arange(3.0).expand(2, 3),
    "channels last": lambda library: library.ones(2, 3, 2, 2).contiguous(memory_format=library.channels_last),
    "from NumPy": lambda library: library.from_numpy(np.arange(6.0).reshape(2, 3).T),
    "conjugate": lambda library: library.tensor([1 + 2j]).conj(),
    "leaf": lambda library: library.ones(2, requires_grad=True),
    "result": lambda library: library.ones(2, requires_grad=True) * 2,
    "parameter": with_gradient,
    "frozen parameter": lambda library: library.nn.Parameter(library.ones(2), requires_grad=False),
    "meta": lambda library: library.empty(2, 3, device="meta").t(),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_comes_back_as_in_pytorch(name):
    expected = through(TENSORS[name](torch))
    for actual in [
        *(through(TENSORS[name](taper), protocol) for protocol in PROTOCOLS),
        copy.copy(TENSORS[name](taper)),
    ]:
        assert described(actual) == described(expected)
        assert isinstance(actual, taper.nn.Parameter) == isinstance(expected, torch.nn.Parameter)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    tensor = taper.arange(6).to(dtype)[1::2]
    assert described(through(tensor)) == described(tensor)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_views_still_share_their_storage(protocol):
    base = taper.zeros(100, 100)
    family = [base[1], base.t(), base.view(taper.int32), base, base]
    data = pickle.dumps(family, protocol)
    assert len(data) < 1.1 * len(pickle.dumps(base, protocol))
    row, transposed, bits, whole, same = pickle.loads(data)
    row[2] = 1
    assert (transposed[2, 1].item(), bits[1, 2].item(), whole.sum().item()) == (1, 0x3F800000, 1)
    assert same is whole
    assert base.sum().item() == 0


def test_each_pickle_has_the_present_values_and_its_own_storage():
    tensor = taper.zeros(2)
    first = through(tensor)
    tensor += 1
    second = through(tensor)
    assert (first.tolist(), second.tolist()) == ([0, 0], [1, 1])
    assert tensor.resize_(100).numel() == second.resize_(100).numel()


@pytest.mark.parametrize(
    "carry", [lambda buffer: buffer, bytes, bytearray, lambda buffer: memoryview(b"x" + bytes(buffer))[1:]]
)
def test_buffers_out_of_band(carry):
    tensor = taper.arange(10_000.0)
    buffers = []
    data = pickle.dumps([tensor, tensor[5:]], 5, buffer_callback=buffers.append)
    assert len(data) < 1000
    assert [np.asarray(buffer).ctypes.data for buffer in buffers] == [tensor.data_ptr()]
    whole, rest = pickle.loads(data, buffers=map(carry, buffers))
    assert taper.equal(whole, tensor)
    rest[0] = -1
    assert (whole[5].item(), tensor[5].item()) == (-1, 5)
    with pytest.raises(taper.Error, match="resize"):
        tensor.resize_(20_000)
    with pytest.raises(taper.Error, match="needs 40000 bytes, but its storage has 3"):
        pickle.loads(data, buffers=[b"cut"])


def test_a_shallow_copy_shares_and_a_deep_copy_does_not():
    tensor = with_gradient(taper).detach().requires_grad_()
    tensor.grad = taper.ones(2)
    shallow, deep = copy.copy(tensor), copy.deepcopy(tensor)
    tensor.detach().zero_()
    assert shallow is not tensor
    assert (shallow.tolist(), deep.tolist(), deep.grad.tolist()) == ([0, 0], [1, 1], [1, 1])


@pytest.mark.parametrize("protocol", [0, 5])
def test_what_goes_with_tensors(protocol):
    for function in (
        taper.relu,
        taper.ops.aten.add.Tensor,
        taper.ops.aten.relu.default,
        taper.nn.functional.gelu,
    ):
        assert through(function, protocol) is function
    largest = through(taper.tensor([1, 3, 2]).max(0), protocol)
    assert (largest.values.item(), largest.indices.item()) == (3, 1)
    generator = taper.Generator().manual_seed(1)
    assert taper.equal(
        taper.rand(3, generator=through(generator, protocol)), taper.rand(3, generator=generator)
    )


def test_a_module_and_its_optimizer_go_on_training():
    def step(module, optimizer):
        optimizer.zero_grad()
        module(taper.arange(8.0).reshape(2, 1, 4)).square().sum().backward()
        optimizer.step()
        return [parameter.tolist() for parameter in module.parameters()]

    module = taper.nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    pair = module, taper.optim.Adam(module.parameters())
    step(*pair)
    assert step(*through(pair)) == step(*pair)


def counting(self, x):
    self.calls.add_(1)
    return self.second(self.dropout(self.norm(self.first(x)))) + self.calls


@pytest.fixture(scope="module")
def archive():
    """A model with state, with a training mode, and with tied weights."""
    torch.manual_seed(0)
    first, second = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
    second.weight = first.weight
    parts = {"norm": torch.nn.BatchNorm1d(64), "dropout": torch.nn.Dropout(), "calls": torch.zeros(1)}
    file = io.BytesIO()
    program = torch.export.export(
        Net(counting, first=first, second=second, **parts).eval(), (torch.ones(2, 64),)
    )
    torch.export.save(program, file, extra_files={"note.txt": "hello"})
    return file.getvalue()


X = taper.arange(128.0).reshape(2, 64).sin()


def output(program):
    taper.manual_seed(0)
    return program(X).tolist()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_program_keeps_all_that_it_had(scratch, archive, protocol):
    with open("model.pt2", "wb") as file:
        file.write(archive)
    program = taper.load("model.pt2", mmap=True, threads=1, approximate_training=True).train()
    program.state_dict()["first.weight"].mul_(2)
    dict(program.named_parameters())["second.bias"].requires_grad_()
    program.label = "mine"
    program(X)
    data = pickle.dumps(program, protocol)
    expected = [output(program), output(program.eval())]
    program.reset()
    expected.append(output(program))
    del program
    open("model.pt2", "wb").close()

    twin = pickle.loads(data)
    assert (twin.training, twin.get_num_threads(), twin.label) == (True, 1, "mine")
    assert twin.extra_files == {"note.txt": "hello"}
    assert [name for name, weight in twin.named_parameters() if weight.requires_grad] == ["second.bias"]
    assert twin.state_dict()["first.weight"].data_ptr() == twin.state_dict()["second.weight"].data_ptr()
    actual = [output(twin), output(twin.eval())]
    twin.reset()
    assert [*actual, output(twin)] == expected
    twin(X).sum().backward()
    assert dict(twin.named_parameters())["second.bias"].grad.tolist() == [2] * 64
    twin.save("again.pt2")
    assert output(taper.load("again.pt2")) == output(twin.requires_grad_(False))


def from_packed_file(program):
    program.save("model.taper")
    return taper.load("model.taper")


@pytest.mark.parametrize(
    "options", [{}, {"optimize": False}, {"precision": "bfloat16"}, {"approximate_training": True}], ids=str
)
def test_load_options_stay(scratch, archive, options):
    program = taper.load(io.BytesIO(archive), **options)
    for each in (program, from_packed_file(program)):
        twin = through(through(each))
        assert output(twin) == output(each)
    # These two change no result of this model.
    parts = taper._C._parts_of_program(through(program))
    assert parts["optimize"] == options.get("optimize", True)
    assert parts["approximate_training"] == options.get("approximate_training", False)


def test_a_program_on_the_meta_device_stays_there(archive):
    twin = through(taper.load(io.BytesIO(archive), device="meta"))
    assert twin(X).is_meta


@pytest.mark.parametrize(
    "scheme", ["int8-dynamic", "int8-static", "int8-weight", "int4-weight", "int4-dynamic"]
)
def test_a_quantized_program(scratch, scheme):
    program = taper.quantize(
        taper.load(export(torch.nn.Linear(64, 64).eval(), torch.ones(2, 64))), scheme, [X]
    )
    for each in (program, from_packed_file(program)):
        assert output(through(each)) == output(each)


def test_copies_of_a_program(archive):
    program = taper.load(io.BytesIO(archive))
    shallow, deep = copy.copy(program), copy.deepcopy(program)
    before = output(program.clone())
    program.state_dict()["second.bias"].add_(1)
    assert output(deep) == before != output(shallow) == output(program)


def test_a_programs_weights_go_out_of_band_and_are_checked(archive):
    buffers = []
    program = taper.load(io.BytesIO(archive))
    data = pickle.dumps(program, 5, buffer_callback=buffers.append)
    assert len(data) < 1000
    assert output(pickle.loads(data, buffers=buffers)) == output(program)
    damaged = bytearray(buffers[0])
    damaged[damaged.index(program.state_dict()["first.bias"].numpy().tobytes())] ^= 1
    with pytest.raises(taper.Error, match="checksum"):
        pickle.loads(data, buffers=[damaged, *buffers[1:]])


def test_taper_load_runs_no_pickle_of_its_own_kind(scratch):
    with open("tensor.pkl", "wb") as file:
        pickle.dump(taper.ones(2), file, 2)
    with pytest.raises(taper.Error):
        taper.load("tensor.pkl")


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_multiprocessing(archive, method):
    program = taper.load(io.BytesIO(archive))
    program(X)
    with multiprocessing.get_context(method).Pool(1) as pool:
        result = pool.apply_async(operator.methodcaller("__call__", X), (program,)).get(60)
        assert result.tolist() == output(program)
        module = taper.nn.Sequential(taper.nn.LayerNorm(3), taper.nn.Linear(3, 2))
        assert pool.apply_async(module, (taper.eye(3),)).get(60).equal(module(taper.eye(3)))
        with pytest.raises(taper.Error, match=r"shape|dimension"):
            pool.apply_async(program, (X[0],)).get(60)
