"""nn.utils.rnn, and the recurrent layers on sequences of unequal length, beside PyTorch's."""

import pickle

import pytest

import taper
from layer_calls import gradients, names_for, with_known_state
from oracle import assert_same_in_both, data

LENGTHS = [2, 7, 1, 5, 4]


def names_with_rnn(torch):
    names, inputs = names_for(torch)
    return names | {"rnn": torch.nn.utils.rnn, "lengths": LENGTHS}, inputs


@pytest.mark.parametrize(
    "call",
    [
        "rnn.pack_padded_sequence(x(5, 3, 2), [4, 4, 1])",
        "rnn.pack_padded_sequence(x(5, 8), torch.tensor(lengths, dtype=torch.int32), True, False)",
        "rnn.pack_sequence([x(n, 2, 3) for n in lengths], enforce_sorted=False)",
        "rnn.pack_sequence([x(3), x(1)]).double().to('cpu').cpu().float()",
        "rnn.pad_packed_sequence(rnn.pack_sequence([x(n, 2) for n in lengths], False))",
        "rnn.pad_packed_sequence(rnn.pack_sequence([x(3), x(2)]), True, -1.5, total_length=6)",
        "rnn.unpack_sequence(rnn.pack_sequence([x(n, 2) for n in lengths], False))",
        "rnn.pad_sequence([x(n, 2) for n in lengths])",
        "rnn.pad_sequence(x(3, 2)), rnn.pad_sequence((i(9, n) for n in (2, 0, 3)), True, 7, 'left')",
        "rnn.unpad_sequence(x(5, 8, 2), torch.tensor(lengths), batch_first=True)",
        "rnn.PackedSequence(x(3), torch.tensor([3]), torch.tensor([1, 2, 0]))",
        "x(1) * 1, rnn.invert_permutation(torch.tensor([2, 0, 1])), rnn.invert_permutation(None)",
    ],
)
def test_packing_and_padding(call):
    def run(torch):
        names, inputs = names_with_rnn(torch)
        outputs = eval(call, names)
        return outputs, gradients(torch, outputs, inputs)

    assert_same_in_both(run)


LAYERS = [
    ("RNN(3, 4, 2, 'relu', bidirectional=True)", "x(4, 5, 4)"),
    ("RNN(3, 4, bias=False)", "None"),
    ("GRU(3, 4, 2, batch_first=True, bidirectional=True)", "x(4, 5, 4)"),
    ("GRU(3, 4).double()", "None"),
    ("LSTM(3, 4, 2, bidirectional=True)", "x(4, 5, 4), x(4, 5, 4)"),
    ("LSTM(3, 4, bidirectional=True).double()", "None"),
    ("LSTM(3, 4, 2, bidirectional=True, proj_size=2)", "x(4, 5, 2), x(4, 5, 4)"),
]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("layer", "state"), LAYERS)
def test_a_layer_on_packed_sequences(layer, state, compiled):
    def run(torch):
        names, inputs = names_with_rnn(torch)
        module = with_known_state(torch, eval(f"nn.{layer}", names))
        padded, hx = names["x"](7, 5, 3).to(module.weight_ih_l0.dtype), eval(state, names)

        def call():
            output, last = module(
                names["rnn"].pack_padded_sequence(padded, LENGTHS, enforce_sorted=False), hx
            )
            return names["rnn"].pad_packed_sequence(output), last

        call = taper.compile(call) if compiled and torch is taper else call
        with torch.no_grad():
            inferred = call()
        outputs, leaves = call(), [*inputs, *module.parameters()]
        return inferred, outputs, gradients(torch, outputs, leaves), gradients(torch, call()[1], leaves)

    assert_same_in_both(run, atol=1e-4)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_second_derivatives(kind, is_packed):
    def run(torch):
        module = with_known_state(torch, getattr(torch.nn, kind)(3, 4, bidirectional=True)).double()
        x = data(torch, 7, 5, 3).double().requires_grad_()
        given = torch.nn.utils.rnn.pack_padded_sequence(x, LENGTHS, False, False) if is_packed else x
        output = module(given)[0]
        (slope,) = torch.autograd.grad(
            (output.data if is_packed else output).sin().sum(), x, create_graph=True
        )
        return gradients(torch, slope, [x, *module.parameters()])

    assert_same_in_both(run, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_a_batch_that_threads_share(kind):
    def run(torch):
        module, x = with_known_state(torch, getattr(torch.nn, kind)(2, 70)), data(torch, 9, 60, 2, grad=True)
        module.weight_hh_l0.data /= 8
        outputs = module(torch.nn.utils.rnn.pack_padded_sequence(x, [9 - i // 7 for i in range(60)]))
        return outputs, gradients(torch, outputs, [x, *module.parameters()])

    threads = taper.get_num_threads()
    taper.set_num_threads(3)
    try:
        assert_same_in_both(run, atol=1e-4)
    finally:
        taper.set_num_threads(threads)


def test_the_output_may_be_written_in_place():
    def run(torch):
        module, x = with_known_state(torch, torch.nn.GRU(3, 3)), data(torch, 4, 2, 3, grad=True)
        return gradients(torch, module(x)[0].add_(x).relu_(), [x, *module.parameters()])

    assert_same_in_both(run)


def test_packed_sequences_under_autocast_and_through_pickle():
    layer, packed = (
        taper.nn.LSTM(3, 4),
        taper.nn.utils.rnn.pack_sequence([data(taper, 3, 3), data(taper, 1, 3)]),
    )
    exact = layer(pickle.loads(pickle.dumps(packed)))[0].data
    with taper.autocast("cpu", taper.bfloat16):
        rounded = layer(packed)[0].data
    rounded.sum().backward()
    assert rounded.float().allclose(exact, atol=0.02) and layer.weight_hh_l0.grad.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("rnn.pack_padded_sequence(x(7, 5), lengths)", "enforce_sorted=False"),
        ("rnn.pack_padded_sequence(x(3, 2), [2, 0])", "from 1 to the padded length 3"),
        ("rnn.pack_padded_sequence(x(3, 2), [4, 1])", "from 1 to the padded length 3"),
        ("rnn.pack_padded_sequence(x(3, 2), [2])", "1 lengths for 2 sequences"),
        ("rnn.pack_padded_sequence(x(3, 2), [2], enforce_sorted=False)", "do not suit"),
        ("rnn.pad_packed_sequence(rnn.pack_sequence([x(3)]), total_length=2)", "has 3 steps"),
        ("rnn.pad_sequence([])", "no sequences"),
        ("rnn.pad_sequence([x(2)], padding_side='both')", "'left' or 'right'"),
        ("nn.GRU(1, 2)(rnn.PackedSequence(x(3, 1), torch.tensor([1, 2])))", "never grow"),
        ("nn.GRU(1, 2)(rnn.PackedSequence(x(3, 1), torch.tensor([2, 2])))", "3 rows"),
        ("nn.GRU(1, 2)(rnn.pack_sequence([x(3, 1)]), x(1, 2, 2))", "state must have shapes"),
        ("nn.GRU(1, 2)(rnn.pack_sequence([x(3, 4)]))", "must have 1 features"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(taper.Error, match=message):
        eval(call, names_with_rnn(taper)[0])
