"""The optimizers that need a problem of their own, hooks, and weight averaging, beside PyTorch's."""

import copy
import importlib
import inspect
import pickle

import pytest
import torch

import taper
from oracle import assert_same_in_both, data, to_torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
ELEMENTWISE = ["ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize("name", NAMES)
def test_arguments_and_defaults(name):
    def described(torch):
        optimizer = getattr(torch.optim, name)
        arguments = [(p.name, p.kind, p.default) for p in inspect.signature(optimizer).parameters.values()]
        return arguments, repr(optimizer([("weight", torch.ones(2, 2, requires_grad=True))]))

    assert described(taper) == described(torch)


def test_the_modules_of_pytorch_can_be_imported():
    for name in set(NAMES) - {"Adafactor", "Muon"}:  # PyTorch's modules of these are private.
        home = inspect.getmodule(getattr(torch.optim, name)).__name__.replace("torch.optim", "taper.optim")
        assert getattr(importlib.import_module(home), name) is getattr(taper.optim, name)


def test_a_subclass_loads_state_whose_key_another_optimizer_uses():
    optimizer = taper.optim.Adam([p := taper.ones(3)])
    optimizer.state[p]["mu"] = p * 2
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[p]["mu"].tolist() == [2, 2, 2]


def test_adagrad_shares_its_sums():
    def run(torch):
        optimizer = torch.optim.Adagrad([p := data(torch, 3, grad=True)], initial_accumulator_value=0.5)
        optimizer.share_memory()
        return descend([p], optimizer, 2), optimizer.state[p], optimizer.state[p]["sum"].is_shared()

    assert_same_in_both(run)


def descend(params, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        sum((p - 1).abs().square().sum() for p in params).backward()
        optimizer.step()
    return params


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_other_dtypes_and_sizes(name):
    """Sizes on both sides of a block, a rate that is a tensor, and enough steps for RAdam to rectify."""

    def run(torch, dtypes):
        shapes = [(), (0, 3), (513,), (3, 1025)]
        params = [data(torch, *s).to(getattr(torch, d)).requires_grad_() for s in shapes for d in dtypes]
        return descend(params, getattr(torch.optim, name)(params, torch.tensor(0.0625)), 8)

    assert_same_in_both(run, ["float32", "float64", "complex64"])
    # PyTorch rounds after each operation, so its float32 is the better oracle of a step that is rounded once.
    for half, whole in zip(to_torch(run(taper, ["bfloat16"])), run(torch, ["float32"])):
        assert half.dtype == torch.bfloat16
        assert (half - whole).abs().sum() <= 0.03 * whole.abs().sum()


@pytest.mark.parametrize("options", [{}, dict(nesterov=False, adjust_lr_fn="match_rms_adamw", ns_steps=3)])
def test_muon(options):
    def run(torch):
        params = [data(torch, *shape, grad=True) for shape in ((20, 6), (5, 33))]
        optimizer = torch.optim.Muon(params, 0.05, **options)
        return descend(params, optimizer, 3), optimizer.state_dict()["state"]

    # The iteration runs in bfloat16, and the steps add up to 0.1 in an element.
    assert_same_in_both(run, atol=4e-3)


def test_sparse_adam_leaves_unused_rows_alone():
    def run(torch):
        table = torch.nn.Embedding.from_pretrained(data(torch, 9, 4), freeze=False, sparse=True)
        optimizer = torch.optim.SparseAdam(table.parameters(), 0.1, eps=1e-3)
        for rows in ([1, 3, 3], [3, 8], [0], [1]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
        state = optimizer.state[table.weight]
        return table.weight, state["exp_avg"], state["exp_avg_sq"], int(state["step"])

    assert_same_in_both(run)


def rosenbrock(torch, **options):
    """Returns the parameters, one of which is unused, and a function that takes a step."""
    params = [data(torch, *shape).double().requires_grad_() for shape in ((3, 2), (4,), (2,))]
    optimizer, losses = torch.optim.LBFGS(params, **options), []

    def closure():
        optimizer.zero_grad()
        x = torch.cat([params[0].flatten(), params[1]])
        loss = (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
        loss.backward()
        losses.append(loss.item())
        return loss

    return params, optimizer, lambda: (optimizer.step(closure).item(), list(losses))


@pytest.mark.parametrize(
    "options",
    [
        dict(lr=0.3, max_iter=6),
        dict(lr=0.5, max_iter=9, max_eval=4, history_size=2),
        dict(line_search_fn="strong_wolfe"),
        dict(lr=1e-3, max_iter=4, max_eval=30, line_search_fn="strong_wolfe"),
        dict(lr=100, max_iter=5, max_eval=40, line_search_fn="strong_wolfe"),
        dict(lr=1e-4, max_iter=3, line_search_fn="strong_wolfe", tolerance_change=1e-3),
    ],
    ids=str,
)
def test_lbfgs_evaluates_the_same_points(options):
    def run(torch):
        params, optimizer, step = rosenbrock(torch, **options)
        steps = [step() for _ in range(4)]
        return steps, params, [optimizer.state[params[0]][key] for key in ("n_iter", "func_evals")]

    assert_same_in_both(run, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("writer", "reader"), [(taper, torch), (torch, taper)], ids=["to", "from"])
def test_the_state_of_lbfgs_crosses_to_and_from_pytorch(writer, reader, tmp_path):
    params, optimizer, step = rosenbrock(writer, max_iter=4, line_search_fn="strong_wolfe")
    step()
    writer.save([params, optimizer.state_dict()], tmp_path / "state.pt")
    others, other, other_step = rosenbrock(reader)
    saved, state = reader.load(tmp_path / "state.pt", weights_only=True)
    other.load_state_dict(state)
    for own, value in zip(others, saved):
        own.data.copy_(value)
    step(), other_step()
    torch.testing.assert_close(*to_torch(([p.detach() for p in others], [p.detach() for p in params])))


def test_lbfgs_backs_away_from_nan():
    x = taper.tensor([3.0], requires_grad=True)
    optimizer = taper.optim.LBFGS([x], lr=50, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (x - x.log()).sum()
        loss.backward()
        return loss

    for _ in range(5):
        optimizer.step(closure)
    assert x.item() == pytest.approx(1, abs=1e-2)


def test_what_a_step_cannot_do_is_refused():
    p = taper.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="functional_call"):
        taper.optim.RMSprop([p], differentiable=True)
    with pytest.raises(TypeError, match="needs a closure"):
        taper.optim.LBFGS([p]).step()
    with pytest.raises(TypeError, match="must return the loss"):
        taper.optim.LBFGS([p]).step(lambda: None)
    with pytest.raises(ZeroDivisionError):
        taper.optim.LBFGS([p]).step(lambda: 1 / 0)
    assert taper.is_grad_enabled()


def test_hooks():
    def run(torch):
        class Own(torch.optim.Optimizer):
            def step(self, closure=None, scale=1):
                seen.append(f"step {scale}")

        def note(name, result=None):
            return lambda optimizer, *rest: seen.append(f"{name} {len(rest)}") or result

        seen, hooks = [], __import__(f"{torch.__name__}.optim.optimizer", fromlist=["Optimizer"])
        optimizer = Own([torch.ones(1)], {"lr": 1})
        handles = [
            optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, kwargs | {"scale": 2})),
            optimizer.register_step_post_hook(note("post")),
            hooks.register_optimizer_step_pre_hook(note("global pre")),
            hooks.register_optimizer_step_post_hook(note("global post")),
            optimizer.register_state_dict_pre_hook(note("before saving")),
            optimizer.register_state_dict_pre_hook(note("first"), prepend=True),
            optimizer.register_state_dict_post_hook(lambda _, state: state | {"extra": 3}),
            optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(state.pop("extra"))),
            optimizer.register_load_state_dict_post_hook(note("loaded")),
        ]
        try:
            optimizer.step()
            torch.optim.RMSprop([torch.ones(1)]).step()
            copy.deepcopy(optimizer).step()
            optimizer.load_state_dict(state := optimizer.state_dict())
        finally:
            for handle in handles:
                handle.remove()
        optimizer.step()
        return seen, state["extra"]

    assert_same_in_both(run)


def test_swapping_in_parameters_and_state():
    def run(torch):
        own, other = data(torch, 3, grad=True), data(torch, 3, seed=1, grad=True)
        optimizer = torch.optim.NAdam([own], 0.1)
        descend([own], optimizer, 1)
        state = copy.deepcopy(optimizer.state_dict())
        state["param_groups"][0]["lr"] = 0.5
        with torch.optim.swap_in_optimizer_params_and_state(optimizer, {"other": other}, state):
            descend([other], optimizer, 2)
        return descend([own], optimizer, 1), other, state["state"], optimizer.param_groups[0]["lr"]

    assert_same_in_both(run)


def network(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, momentum=0.3), nn.Tanh(), nn.Linear(4, 2))
    for i, p in enumerate(model.parameters()):
        p.data.copy_(data(torch, *p.shape, seed=i))
    return model


def average_over_training(torch, model, options):
    utils = torch.optim.swa_utils
    averaged = eval(f"AveragedModel(model, {options})", vars(utils), {"model": model})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = [(data(torch, 5, 3, seed=i), None) for i in range(4)]
    for x, _ in batches:
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        averaged.update_parameters(model)

    def floats():
        state = averaged.state_dict()
        return [state[name].clone() for name in sorted(state) if "num_batches" not in name]

    before = floats()
    utils.update_bn(batches, averaged.eval())
    return before, floats(), averaged(batches[0][0]), averaged.training


AVERAGES = [
    "",
    "use_buffers=True",
    "multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True",
    "multi_avg_fn=get_swa_multi_avg_fn()",
    "avg_fn=get_ema_avg_fn(0.7)",
    "avg_fn=get_swa_avg_fn()",
    "avg_fn=lambda average, present, count: average + present * count",
]


@pytest.mark.parametrize("options", AVERAGES)
def test_weight_averaging(options):
    assert_same_in_both(lambda torch: average_over_training(torch, network(torch), options))


def test_weight_averaging_of_a_program(tmp_path):
    taper.export.module(network(torch), torch.ones(5, 3), path=tmp_path / "model.pt2")

    def run(library):
        if library is torch:
            return average_over_training(torch, network(torch), "")
        return average_over_training(taper, taper.load(tmp_path / "model.pt2").train().requires_grad_(), "")

    assert_same_in_both(run)


def test_an_average_and_an_optimizer_with_hooks_pickle():
    utils, model = taper.optim.swa_utils, network(taper)
    optimizer = taper.optim.Adadelta(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: None)
    averaged = utils.AveragedModel(model, multi_avg_fn=utils.get_ema_multi_avg_fn(0.5))
    averaged, copied = pickle.loads(pickle.dumps((averaged, optimizer)))
    averaged.update_parameters(model)
    assert averaged.n_averaged.item() == 1 and repr(copied) == repr(optimizer)
