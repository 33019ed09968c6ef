"""Training loaded programs and compiled code."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import architectures
import taper
import workloads
from cases import CASES
from oracle import assert_close_to_largest, data, is_compiled, loss_of, save, to_taper, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*training mode")


def assert_same_gradients(program, module):
    theirs = dict(module.named_parameters(remove_duplicate=False))
    for name, parameter in program.named_parameters():
        assert (parameter.grad is None) == (theirs[name].grad is None), name
        if parameter.grad is not None:
            torch.testing.assert_close(
                to_torch(parameter.grad),
                theirs[name].grad,
                rtol=1e-3,
                atol=1e-4,
                msg=lambda m, n=name: f"{n}: {m}",
            )


def test_tied_weights_are_one_parameter(tmp_path):
    module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    module[1].weight = nn.init.ones_(module[0].weight)
    module.forward = lambda x: module[0](x) + module[1](x)
    program = taper.load(save(tmp_path / "m.pt2", module, torch.ones(1))).requires_grad_()
    (weight,) = program.parameters()
    program(taper.tensor([3.0])).backward()
    taper.optim.SGD(program.parameters(), 0.1).step()
    assert weight.grad.item() == 6 and [t.item() for t in program.state_dict().values()] == pytest.approx(
        [0.4] * 2
    )


def small_net():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.0),
    ]
    return nn.Sequential(*layers, nn.Linear(72, 5)), torch.randn(4, 3, 8, 8)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("exported_training", [False, True])
def test_modes_updates_and_saving(exported_training, decompose, optimize, tmp_path):
    module, x = small_net()
    shapes = ({0: torch.export.Dim("batch", min=2)},)
    path = save(
        tmp_path / "m.pt2",
        copy.deepcopy(module).train(exported_training),
        x,
        decompose=decompose,
        dynamic_shapes=shapes,
    )
    # Decomposing in eval mode erases the dropout's rate, so the archive cannot show that it is 0.
    program = taper.load(path, optimize=optimize, approximate_training=decompose and not exported_training)
    assert program.training == exported_training and not any(p.requires_grad for p in program.parameters())
    program.eval()(x)  # Packs and folds the weights.
    optimizers = [
        lib.optim.SGD(m.requires_grad_().parameters(), 0.01) for lib, m in ((torch, module), (taper, program))
    ]
    for batch, training in [(4, True), (3, False), (7, True), (2, False)]:
        x = torch.randn(batch, 3, 8, 8)
        with warnings.catch_warnings(action="ignore"):
            for library, model, optimizer in zip((torch, taper), (module, program), optimizers):
                model.train(training).zero_grad()
                loss_of(library, model(x)).backward()
                optimizer.step()
        assert is_compiled() == optimize
        assert_same_gradients(program, module)
        with torch.no_grad(), taper.no_grad():
            assert_close_to_largest(program.eval()(x), module.eval()(x))
    assert_close_to_largest(program.requires_grad_(False)(x), module(x))
    torch.testing.assert_close(to_torch(program.state_dict()), dict(module.state_dict()))
    program.save(path)
    taper.save_tensors(program.state_dict(), tmp_path / "m.pt")
    for state in (
        torch.export.load(path).state_dict,
        torch.load(tmp_path / "m.pt"),
        to_torch(taper.load(path).state_dict()),
    ):
        torch.testing.assert_close(dict(state), dict(module.state_dict()))
    assert_close_to_largest(torch.export.load(path).module()(x), module.train(exported_training)(x))


def test_some_parameters_and_the_input(tmp_path):
    module, x = small_net()
    program = taper.load(save(tmp_path / "m.pt2", module.eval(), x))
    for model in (module, program):
        for name, parameter in model.named_parameters():
            parameter.requires_grad = name in ("1.weight", "6.bias")
    ours, theirs = to_taper(x).requires_grad_(), x.clone().requires_grad_()
    loss_of(taper, program(ours)).backward()
    loss_of(torch, module(theirs)).backward()
    assert_same_gradients(program, module)
    assert_close_to_largest(ours.grad, theirs.grad)
    loss = program(ours).sum()
    with taper.no_grad():
        dict(program.named_parameters())["6.weight"].mul_(2)
    with pytest.raises(taper.Error, match="modified by an in-place"):
        loss.backward()


def test_a_program_inside_a_module_with_low_rank_updates(tmp_path):
    module, x = small_net()
    program = taper.load(save(tmp_path / "m.pt2", module.eval(), x))

    def run(library, model):
        whole = library.nn.Sequential(model, library.nn.Tanh())
        a, b = data(library, 5, 2, grad=True), data(library, 2, 72, seed=1, grad=True)
        tuned = {"0.6.weight": whole.state_dict()["0.6.weight"] + a @ b / 99}
        outputs = (
            library.func.functional_call(whole, tuned, x),
            library.func.functional_call(model, {"6.bias": a[:, 0]}, x),
        )
        loss_of(library, outputs).backward()
        return outputs, a.grad, b.grad, whole(x)

    assert_close_to_largest(run(taper, program), run(torch, module))
    with pytest.raises(taper.Error, match=r"'6.bias' must hold float32 of shape \[5\]"):
        taper.func.functional_call(program, {"6.bias": taper.ones(4)}, x)


def test_what_an_export_has_lost(tmp_path):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.5), torch.randn(5, 2, 8)
    expected = layer.eval()(x)
    program = taper.load(save(tmp_path / "m.pt2", layer.eval(), x))
    with pytest.raises(taper.Error, match="no trace of attention dropout"):
        program.train()
    program = taper.load(tmp_path / "m.pt2", approximate_training=True).train().eval().train()
    assert not program(x).equal(program(x))
    assert_close_to_largest(taper.load(save(tmp_path / "m.pt2", layer.train(), x)).eval()(x), expected)
    drop_path = lambda t: t * t.new_empty(5, 1, 1).bernoulli_(0.5)  # noqa: E731
    with pytest.raises(taper.Error, match=r"would leave the model random.*bernoulli"):
        taper.load(save(tmp_path / "m.pt2", drop_path, x)).eval()


@pytest.mark.parametrize("name", CASES)
def test_gradients_of_the_loader_cases(name, tmp_path, monkeypatch):
    """Mutation, aliasing, control flow and sizes that depend on data. What PyTorch refuses, Taper may."""
    torch.manual_seed(0)
    module, args, kwargs, dynamic_shapes, further = CASES[name]()
    torch.export.save(
        torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes), tmp_path / "m.pt2"
    )

    def run(library, model, call):
        inputs = []

        def tracked(t):
            return (
                inputs.append(t.detach().requires_grad_()) or inputs[-1].clone()
                if t.is_floating_point()
                else t
            )

        args, kwargs = pytree.tree_map_only(library.Tensor, tracked, call)
        loss = loss_of(library, model(*args, **kwargs))
        return (
            []
            if isinstance(loss, int)
            else library.autograd.grad(loss, [*inputs, *model.parameters()], materialize_grads=True)
        )

    def while_loop(condition, body, carried):
        """PyTorch's own takes a loop of no trips backward through one."""
        while condition(*carried):
            carried = body(*carried)
        return carried

    monkeypatch.setattr(torch, "while_loop", while_loop)
    for call in [(args, kwargs), *further]:
        program = taper.load(tmp_path / "m.pt2").requires_grad_()
        try:
            torch.manual_seed(0)
            expected = run(torch, CASES[name]()[0], copy.deepcopy(call))
        except RuntimeError:
            continue
        torch.testing.assert_close(to_torch(run(taper, program, to_taper(call))), expected, equal_nan=True)


@pytest.mark.parametrize("name", ["transformers/roberta", "torchvision/resnet18"])
def test_fifty_steps_follow_the_loss_curve(name, tmp_path):
    module, inputs = architectures.build(name)
    program = taper.load(save(tmp_path / "m.pt2", module, *inputs)).requires_grad_()

    def curve(library, model):
        optimizer, losses = library.optim.AdamW(model.parameters(), 1e-3 if "bert" in name else 1e-6), []
        for _ in range(50):
            optimizer.zero_grad()
            output = pytree.tree_leaves(model(*inputs))[0]
            loss = library.nn.functional.mse_loss(output, data(library, *output.shape))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    expected = curve(torch, module)
    assert expected[-1] < 0.8 * expected[0]
    assert curve(taper, program) == pytest.approx(expected, rel=1e-3)


def test_compiled_code_follows_its_branches_sizes_and_numbers():
    def function(x, scale):
        y = (x * scale * settings["factor"]).tanh()
        for _ in range(int(x.sum() > 0) + 1):
            y = y @ y.T @ y
        calls.append(None)
        return y.sum()

    settings, calls, compiled = {"factor": 1.0}, [], taper.compile(function)
    for seed, rows, scale, factor in [
        (0, 3, 1, 1),
        (1, 3, 1, 1),
        (2, 3, 1, 1),
        (3, 5, 1, 1),
        (0, 3, 2, 1),
        (0, 3, 1, 3),
    ] * 2:
        x, settings["factor"] = data(taper, rows, 4, seed=seed, grad=True), factor
        results = [(y := f(x, scale), *taper.autograd.grad(y, x)) for f in (compiled, function)]
        torch.testing.assert_close(*to_torch(results), rtol=1e-4, atol=1e-3)
        count = compiled._compiler.compilations if len(calls) <= 12 else count  # noqa: F821
    assert len(calls) == 24 and 0 < count == compiled._compiler.compilations and is_compiled()


def with_effects():
    taper.manual_seed(0)
    nn = taper.nn
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout()) for _ in range(3)]
    return nn.Sequential(*blocks)


@pytest.mark.parametrize(
    "run",
    [
        lambda net, x: taper.utils.checkpoint.checkpoint(net, x),
        lambda net, x: taper.utils.checkpoint.checkpoint(taper.compile(net), x),
        lambda net, x: taper.compile(net)(x),
        lambda net, x: taper.compile(net, memory_budget=0.5)(x),
        lambda net, x: taper.compile(net, memory_budget=0)(x),
    ],
)
def test_recomputation_has_no_effects(run):
    def step(run):
        net = with_effects()
        loss_of(taper, run(net, data(taper, 32, 16))).backward()
        return to_torch(([p.grad for p in net.parameters()], net.state_dict(), taper.rand(3)))

    actual = step(run)
    torch.testing.assert_close(actual, step(lambda net, x: net(x)), rtol=1e-4, atol=1e-4)
    assert actual[1]["0.1.num_batches_tracked"] == 1


def test_half_the_budget_halves_what_a_transformer_saves(tmp_path):
    module, inputs = workloads.build("minilm-1x16")
    program, found = taper.load(save(tmp_path / "m.pt2", module.train(), *inputs)).requires_grad_(), []
    for budget in (1, 0.5):
        taper.manual_seed(0)
        loss = loss_of(taper, taper.compile(program, memory_budget=budget)(*inputs))
        saved = taper._C._latest_saved_bytes()
        found.append((saved, taper.autograd.grad(loss, list(program.parameters())[3])))
    assert 0.4 * found[0][0] < found[1][0] <= 0.5 * found[0][0]
    assert_close_to_largest(found[1][1], to_torch(found[0][1]))


# An ordinary script. Its arguments are the checkpoint, the step at which to stop, and an exported model.
SCRIPT = """
import os, sys
import taper as torch
import taper.nn.functional as F
from taper import nn
from taper.utils.data import DataLoader, TensorDataset

path, last, exported = sys.argv[1], int(sys.argv[2]), sys.argv[3]
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
images = torch.randn(40, 3, 8, 8, device=device)
loader = DataLoader(TensorDataset(images, images.mean((2, 3)).argmax(1)), batch_size=16, shuffle=True)
head = torch.compile(nn.Sequential(nn.Linear(5, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 3)))
model = nn.Sequential(torch.load(exported), head).to(device).requires_grad_()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
parts, losses = {"model": model, "optimizer": optimizer, "scheduler": scheduler}, []
if os.path.exists(path):
    state = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(state[name])
    torch.set_rng_state(state["generator"])
    losses = state["losses"]
for epoch in range(scheduler.last_epoch, last):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    scheduler.step()
    with torch.no_grad():
        losses.append(F.cross_entropy(model.eval()(images), loader.dataset.tensors[1]).item())
state = {name: part.state_dict() for name, part in parts.items()}
torch.save(state | {"generator": torch.get_rng_state(), "losses": losses}, path)
"""


def test_a_resumed_run_ends_bit_for_bit_as_one_that_was_not_stopped(tmp_path):
    module, x = small_net()
    module[5].p = 0.1
    exported = save(tmp_path / "m.pt2", module, x, dynamic_shapes=({0: torch.export.Dim("batch", min=2)},))
    for name, last in [("whole", 8), ("resumed", 3), ("resumed", 4), ("resumed", 8)]:
        subprocess.run(
            [sys.executable, "-Wignore", "-c", SCRIPT, tmp_path / name, str(last), exported], check=True
        )
    whole, resumed = (pytree.tree_leaves(torch.load(tmp_path / name)) for name in ("whole", "resumed"))
    assert all(
        a.equal(b) if isinstance(a, torch.Tensor) else a == b for a, b in zip(whole, resumed, strict=True)
    )
    losses = torch.load(tmp_path / "whole")["losses"]
    assert losses[-1] < 0.75 * losses[0]
