"""Training beside frozen weights, which stay packed and are held once, and the backward pass's memory."""

import threading

import pytest
import torch
from torch import nn

import taper
from oracle import assert_close_to_largest, is_compiled, memory_limit, save, to_taper, to_torch
from taper import _C

WORDS, WIDTH = 4200, 256
FORMS = ["float", "bfloat16", "int8-weight", "int8-dynamic", "int8-static", "int4-weight", "int4-dynamic"]
IDS = torch.randint(WORDS, (1, 12), generator=torch.Generator().manual_seed(0))


class Decoder(nn.Module):
    """It has layers that inference merges, a weight that is stored transposed, and a tied head."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.norm = nn.RMSNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Parameter(torch.randn(2 * WIDTH, WIDTH) / 16)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = nn.init.normal_(self.embedding.weight, std=0.05)

    def forward(self, ids):
        x = self.norm(self.embedding(ids))
        x = x + nn.functional.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x))
        return self.head(x + (nn.functional.silu(self.gate(x)) * self.up(x)) @ self.down)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    torch.manual_seed(0)
    module = Decoder()
    paths = {"float": save(folder / "float.pt2", module, IDS)}
    for scheme in FORMS[2:]:
        paths[scheme] = folder / f"{scheme}.taper"
        calibration = [(IDS,)] if scheme == "int8-static" else None
        taper.quantize(taper.load(paths["float"]), scheme, calibration).save(paths[scheme])
    paths["bfloat16"] = save(folder / "bfloat16.pt2", module.bfloat16(), IDS)
    return paths


def gradients(program, call=None, names=("norm.weight", "query.bias")):
    trained = [dict(program.named_parameters())[name].requires_grad_() for name in names]
    logits = (call or program)(to_taper(IDS))
    loss = taper.nn.functional.cross_entropy(logits[0].float(), to_taper(IDS[0].flip(0)))
    return [grad.float() for grad in taper.autograd.grad(loss, trained)]


def left_packed(program):
    return {name for name, t in program.state_dict().items() if _C._is_left_packed(t)}


@pytest.mark.parametrize("budget", [1, 0])
@pytest.mark.parametrize("form", FORMS)
def test_frozen_weights_stay_packed_and_are_held_once(files, form, budget):
    # Rounding can move an activation to another level, and so the two forward passes differ a little.
    tolerance = 1e-4 if form == "float" or "weight" in form else 0.05
    expected = to_torch(gradients(taper.load(files[form], optimize=False)))
    program = taper.load(files[form])
    sizes = {name: t.numel() * t.element_size() for name, t in program.state_dict().items()}
    large = {name for name, size in sizes.items() if size >= 32 << 10}
    assert left_packed(program) >= large
    assert len(large) >= 7

    call = taper.compile(program, memory_budget=budget)
    gradients(taper.load(files[form]))  # The threads now have their scratch memory.
    before = _C._held_memory()
    assert_close_to_largest(gradients(program, call), expected, tolerance)
    assert is_compiled()
    assert left_packed(program) >= large
    # The arenas take some memory, but a second form of the weights would take much more.
    assert _C._held_memory() - before < sum(sizes[name] for name in large) / 4


def test_gradients_of_a_float_model_are_pytorch_s(files):
    module = torch.export.load(files["float"]).module()
    trained = [module.get_parameter(name) for name in ("norm.weight", "query.bias")]
    expected = torch.autograd.grad(nn.functional.cross_entropy(module(IDS)[0], IDS[0].flip(0)), trained)
    assert_close_to_largest(gradients(taper.load(files["float"])), expected)


@pytest.mark.parametrize("form", ["float", "int4-dynamic"])
def test_a_weight_is_unpacked_alone_when_it_is_read_or_written(files, form):
    expected = to_torch(taper.load(files[form], optimize=False).state_dict())
    readers = {
        "query.weight": lambda t: t.clone(),
        "key.weight": lambda t: taper.from_numpy(t.numpy().copy()),
        "value.weight": lambda t: taper.tensor(t.tolist(), dtype=t.dtype),
        "head.weight": lambda t: taper.compile(lambda x: x + 0)(t),
    }
    program = taper.load(files[form])
    state, packed = program.state_dict(), left_packed(program)
    for name, read in readers.items():
        assert name in packed
        assert torch.equal(to_torch(read(state[name])), expected[name])
        packed -= {name, "embedding.weight"} if name == "head.weight" else {name}
        assert left_packed(program) == packed

    # A write to a part keeps the rest, and the stale packed form is not used again.
    plain = taper.load(files[form], optimize=False)
    before = to_torch(gradients(program))
    for each in (program, plain):
        each.state_dict()["up.weight"][:300].zero_()
    assert torch.equal(to_torch(state["up.weight"][300:]), expected["up.weight"][300:])
    after = to_torch(gradients(program))
    assert not torch.allclose(before[0], after[0], rtol=0.05)
    assert_close_to_largest(gradients(plain), after, 1e-4 if form == "float" else 0.05)


def test_threads_may_read_a_packed_weight_at_once(files):
    expected = taper.load(files["float"], optimize=False).state_dict()["head.weight"].sum(1)
    weight = taper.load(files["float"]).state_dict()["head.weight"]  # It outlives its program.
    results = []
    threads = [threading.Thread(target=lambda: results.append(weight.sum(1))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [taper.equal(result, expected) for result in results] == [True] * 4


@pytest.mark.unsanitized
def test_the_backward_pass_frees_each_activation_after_its_last_use(tmp_path):
    """Each layer's activation is as large as its weight's gradient, which can take its place."""
    layers, side = 12, 320
    torch.manual_seed(0)
    module = nn.Sequential(*[part for _ in range(layers) for part in (nn.Linear(side, side), nn.Tanh())])
    x = torch.randn(side, side)
    program = taper.load(save(tmp_path / "deep.pt2", module, x)).requires_grad_()
    module(x).sum().backward()
    loss = program(to_taper(x)).sum()
    loss.backward(retain_graph=True)
    program.zero_grad()

    with memory_limit(_C._held_memory() + layers * side * side * 4 // 2):
        with pytest.raises(taper.Error, match="out of memory"):
            loss.backward(retain_graph=True)
        program.zero_grad()
        loss.backward()
    assert_close_to_largest([p.grad for p in program.parameters()], [p.grad for p in module.parameters()])


@pytest.mark.parametrize("budget", [1, 0])
@pytest.mark.parametrize("form", ["float", "int8-dynamic", "int4-dynamic"])
def test_a_chunked_loss_reads_the_packed_head(files, form, budget):
    program = taper.load(files[form])
    expected = to_torch(gradients(program, names=["norm.weight"]))
    packed = left_packed(program)
    with_loss = taper.compile(taper.lora.with_cross_entropy(program), memory_budget=budget)
    loss = with_loss(to_taper(IDS), target=to_taper(IDS.flip(1)))
    actual = taper.autograd.grad(loss, dict(program.named_parameters())["norm.weight"])
    assert_close_to_largest(actual, expected, 1e-4 if form == "float" else 0.02)
    assert left_packed(program) == packed
    # The logits are saved only if there is no budget.
    assert (_C._latest_saved_bytes() > IDS.numel() * WORDS * 4) == (budget == 1)


def test_a_loss_of_very_many_blocks_reads_the_packed_head(tmp_path):
    torch.manual_seed(0)
    x, target = torch.randn(4, 32), torch.tensor([0, 2048, 30000, 59999])
    program = taper.load(save(tmp_path / "head.pt2", nn.Linear(32, 60000), x))
    taper.quantize(program, "int8-weight").save(tmp_path / "head.taper")
    program = taper.load(tmp_path / "head.taper")
    x, target = to_taper(x).requires_grad_(), to_taper(target)
    expected = taper.autograd.grad(taper.nn.functional.cross_entropy(program(x), target), x)
    actual = taper.autograd.grad(taper.lora.with_cross_entropy(program)(x, target=target), x)
    assert_close_to_largest(actual, to_torch(expected))
    assert "weight" in left_packed(program)


def test_a_second_derivative_under_a_budget(files):
    """A budget drops the joint graph, which a higher derivative needs again."""

    def second(program, call):
        weight = dict(program.named_parameters())["norm.weight"].requires_grad_()
        (first,) = taper.autograd.grad(call(to_taper(IDS)).square().mean(), weight, create_graph=True)
        return taper.autograd.grad(first.square().sum(), weight)

    plain, program = taper.load(files["int8-weight"], optimize=False), taper.load(files["int8-weight"])
    actual = second(program, taper.compile(program, memory_budget=0.3))
    assert_close_to_largest(actual, to_torch(second(plain, plain)))


@pytest.mark.parametrize("form", ["float", "int8-dynamic", "int4-dynamic"])
def test_a_head_that_is_run_apart_stays_packed(files, form):
    program = taper.load(files[form])
    expected = to_torch(gradients(program, names=["norm.weight"]))
    packed = left_packed(program)
    head, program.head = program.head, taper.nn.Identity()

    def loss_of(hidden, target):
        return taper.nn.functional.cross_entropy(head(hidden)[0], target[0], reduction="sum") / IDS.numel()

    pieces = zip(program(to_taper(IDS)).split(5, 1), to_taper(IDS.flip(1)).split(5, 1))
    loss = sum(taper.utils.checkpoint.checkpoint(loss_of, *piece) for piece in pieces)
    actual = taper.autograd.grad(loss, program.norm.weight)
    assert_close_to_largest(actual, expected, 1e-4 if form == "float" else 0.02)
    program.head = head
    assert left_packed(program) == packed
