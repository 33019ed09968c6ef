"""Optimizers and schedules beside PyTorch's, and checkpoints."""

import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import taper
from oracle import assert_same_in_both, data, to_torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA = Path(__file__).parent.parent / "data"

OPTIMIZERS = [
    "SGD(groups, 0.1)",
    "SGD(groups, 0.1, 0.9, 0.3, 0.01)",
    "SGD(groups, 0.1, 0.9, nesterov=True, maximize=True)",
    "Adam(groups, 0.1, weight_decay=0.1)",
    "Adam(groups, 0.1, (0.5, 0.6), 1e-3, amsgrad=True)",
    "AdamW(groups, 0.1)",
    "RMSprop(groups)",
    "RMSprop(groups, 0.01, 0.9, 1e-3, 0.1, 0.5, centered=True, maximize=True)",
    "Adagrad(groups, 0.1, 0.2, 0.1, 0.5)",
    "Adadelta(groups, 2.0, 0.8, 1e-3, 0.1)",
    "Adamax(groups, 0.1, weight_decay=0.1)",
    "NAdam(groups, 0.1, weight_decay=0.1, momentum_decay=0.5, maximize=True)",
    "NAdam(groups, weight_decay=0.1, decoupled_weight_decay=True)",
    "RAdam(groups, 0.1, weight_decay=0.1)",
    "RAdam(groups, 0.1, (0.5, 0.9), weight_decay=0.1, decoupled_weight_decay=True)",
    "ASGD(groups, 0.1, 0.1, t0=2, weight_decay=0.1)",
    "Rprop(groups, 0.9, (0.4, 1.5), (0.3, 2))",
    "Adafactor(groups, 0.5, weight_decay=0.1)",
    "Adafactor(groups, 0.1, -0.5, (3.0, 2.0), 1.5, maximize=True)",
]


def problem(torch, optimizer):
    """Parameters of each kind that the fused kernel takes, and of each that it does not."""
    first = [
        data(torch, 300, 200),
        data(torch, 3),
        data(torch, 2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    ]
    params = [
        torch.nn.Parameter(t)
        for t in (*first, data(torch, 5).double(), data(torch, 4, 4)[::2], data(torch, 2))
    ]
    groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.05}]
    return params, eval(optimizer, vars(torch.optim), {"groups": groups})


def descend(torch, params, optimizer, steps):
    for step in range(steps):
        optimizer.zero_grad(set_to_none=step != 1)
        sum((p + 3).square().sum() for p in params[: 5 + step // 3]).backward()
        norm = torch.nn.utils.clip_grad_norm_(params, 1000)
        torch.nn.utils.clip_grad_value_(params, 5)
        optimizer.step()
    return [p.detach().clone() for p in params], norm.float()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer(optimizer):
    def run(torch):
        params, made = problem(torch, optimizer)
        return descend(torch, params, made, 6), [
            sorted(s.items()) for s in made.state_dict()["state"].values()
        ]

    assert_same_in_both(run)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("writer", "reader"), [(taper, torch), (torch, taper)], ids=["to", "from"])
def test_state_crosses_to_and_from_pytorch(optimizer, writer, reader, tmp_path):
    params, made = problem(writer, optimizer)
    descend(writer, params, made, 4)
    writer.save({"params": params, "optimizer": made.state_dict()}, tmp_path / "state.pt")
    state, (others, other) = reader.load(tmp_path / "state.pt", weights_only=True), problem(reader, optimizer)
    other.load_state_dict(state["optimizer"])
    for own, saved in zip(others, state["params"]):
        own.data.copy_(saved)
    ends = to_torch((descend(reader, others, other, 2), descend(writer, params, made, 2)))
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "scheduler",
    [
        "StepLR(o, 3, 0.5)",
        "MultiStepLR(o, [2, 7, 7])",
        "ExponentialLR(o, 0.9)",
        "ConstantLR(o)",
        "LinearLR(o, 0.1, 0.8, 9)",
        "PolynomialLR(o, 9, 2)",
        "CosineAnnealingLR(o, 7, 0.001)",
        "CosineAnnealingWarmRestarts(o, 3, 2)",
        "LambdaLR(o, [lambda step: step / 9, lambda step: 0.9**step])",
        "OneCycleLR(o, [1.0, 0.5], 20)",
        "OneCycleLR(o, 1.0, epochs=4, steps_per_epoch=5, anneal_strategy='linear', cycle_momentum=False)",
        "OneCycleLR(o, 1.0, 20, pct_start=0.25, three_phase=True)",
        "CyclicLR(o, [0.01, 0.02], 0.1, 3)",
        "CyclicLR(o, 0.01, 0.1, 2, 3, 'triangular2', cycle_momentum=False)",
        "CyclicLR(o, 0.01, 0.1, 4, mode='exp_range', gamma=0.9, base_momentum=[0.5, 0.6])",
        "CyclicLR(o, 0.01, 0.1, 2, scale_fn=lambda cycle: 1 / cycle)",
        "MultiplicativeLR(o, [lambda step: 0.9, lambda step: 1 / step])",
        "SWALR(o, [0.01, 0.2], 12)",
        "SWALR(o, 0.01, 0)",
        "SequentialLR(o, [ExponentialLR(o, 0.9), SWALR(o, 0.01, 5, 'linear')], [4])",
        "SequentialLR(o, [LinearLR(o, 0.1, total_iters=4), CosineAnnealingLR(o, 12)], [4])",
        "ChainedScheduler([ConstantLR(o, 0.5, 3), ExponentialLR(o, 0.9)])",
        "ReduceLROnPlateau(o, patience=1, cooldown=2, factor=0.5, min_lr=0.02)",
        "ReduceLROnPlateau(o, 'max', patience=0, threshold=0.5, threshold_mode='abs')",
    ],
)
def test_schedule_with_a_resume_in_the_middle(scheduler, tmp_path):
    def start(torch):
        optimizer = problem(torch, "AdamW(groups, 0.1)")[1]
        names = vars(torch.optim.lr_scheduler) | {"SWALR": torch.optim.swa_utils.SWALR, "o": optimizer}
        return optimizer, eval(scheduler, names)

    def run(torch):
        (optimizer, schedule), seen = start(torch), []
        for step in range(18):
            seen.append([(group["lr"], group["betas"]) for group in optimizer.param_groups])
            schedule.step(*([abs(step - 4)] if "Plateau" in scheduler else []))
            if step == 8 and torch is taper:
                taper.save([optimizer.state_dict(), schedule.state_dict()], tmp_path / "state.pt")
                optimizer, schedule = start(torch)
                for part, state in zip((optimizer, schedule), taper.load(tmp_path / "state.pt")):
                    part.load_state_dict(state)
        return [[(float(rate), betas) for rate, betas in groups] for groups in seen]

    assert_same_in_both(run, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("SGD([])", "no parameters"),
        ("SGD([p], -1)", "lr must not be negative"),
        ("SGD([p], nesterov=True)", "needs a momentum"),
        ("Adam([p], betas=(0.9, 1))", "less than 1"),
        ("RMSprop([p], alpha=-1)", "alpha must not be negative"),
        ("Adagrad([p], lr_decay=-1)", "lr_decay must not be negative"),
        ("Adadelta([p], rho=2)", "from 0 to 1"),
        ("Rprop([p], etas=(1.2, 0.5))", "etas must be"),
        ("Adafactor([p], d=0.5)", "at least 1"),
        ("Muon([p])", "only matrices"),
        ("Muon([p], adjust_lr_fn='other')", "match_rms_adamw"),
        ("LBFGS([p], line_search_fn='other')", "strong_wolfe"),
        ("LBFGS([{'params': [p]}, {'params': []}])", "only one group"),
        ("lr_scheduler.CyclicLR(Adagrad([p]), 0.1, 1)", "no momentum to cycle"),
        ("swa_utils.get_ema_avg_fn(1.5)", "from 0 to 1"),
        ("Adam([p * 2])", "a leaf"),
        ("Adam([{'params': p}, {'params': [p]}])", "more than one group"),
        ("Adam([p]).load_state_dict({'param_groups': [], 'state': {}})", r"groups of \[\]"),
        (
            "Adam([p]).load_state_dict({'param_groups': [{'params': [0]}], 'state': {0: {'exp_avg': p[0]}}})",
            "has shape",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        eval(call, vars(taper.optim) | {"p": taper.ones(2, requires_grad=True)})


PLAIN = {"epoch": 3, 7: [1.5, None, True, ("é", -(2**63))], "": {}}


def test_a_checkpoint_keeps_containers_and_ties(tmp_path):
    t = taper.arange(6).view(2, 3).T
    taper.save({"plain": PLAIN, "a": t, "b": t}, tmp_path / "c.pt")
    for loaded in (taper.load(tmp_path / "c.pt"), torch.load(tmp_path / "c.pt")):
        assert repr(loaded["plain"]) == repr(PLAIN) and loaded["a"].tolist() == t.tolist()
        assert loaded["a"].data_ptr() == loaded["b"].data_ptr()


def test_a_checkpoint_of_version_1():
    state = taper.load(DATA / "checkpoint-1.pt")
    assert repr(state["plain"]) == repr(PLAIN) and state["weight"].tolist() == [[0, 1], [2, 3]]
    drawn = taper.randint(1000, [5], generator=taper.Generator().set_state(state["generator"]))
    assert drawn.tolist() == state["next"]


def test_what_cannot_be_saved_leaves_the_old_file(tmp_path):
    path, loop = tmp_path / "c.pt", []
    loop.append(loop)
    taper.save(1, path)
    with pytest.raises(taper.Error, match="holds itself"):
        taper.save([taper.ones(3), loop], path)
    assert taper.load(path) == 1 and list(tmp_path.iterdir()) == [path]
    with pytest.raises(taper.Error, match="One from PyTorch cannot be used"):
        taper.set_rng_state(taper.from_dlpack(torch.get_rng_state()))


def bytes_open_in(folder, process):
    """A file that is being saved has no name yet."""
    with contextlib.suppress(OSError):
        files = Path(f"/proc/{process.pid}/fd").iterdir()
        return sum(file.stat().st_size for file in files if file.readlink().parent == folder)
    return 0


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint(tmp_path):
    path = tmp_path / "c.pt"
    taper.save({"step": 1, "weight": taper.ones(9)}, path)
    code = f"import taper; taper.save({{'step': 2, 'weight': taper.ones(10**8)}}, {str(path)!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while process.poll() is None and bytes_open_in(tmp_path, process) < 10**5:
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert (taper.load(path)["step"], taper.load(path)["weight"].sum().item()) == (1, 9)


@pytest.mark.parametrize("eps", [1e-8, 1e-30])
def test_adam_after_its_gradients_vanish(eps):
    """Averages that have decayed to subnormal values become zero, unless the update would show it."""
    results = []
    for library in (taper, torch):
        weight = library.zeros(40, requires_grad=True)
        optimizer = library.optim.Adam([weight], lr=1e-3, betas=(0.5, 0.5), eps=eps)
        for step in range(120):
            weight.grad = library.full((40,), 1e-3 if step == 0 else 0.0)
            optimizer.step()
        results.append((weight.tolist(), optimizer.state[weight]["exp_avg_sq"].tolist()))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-5)
    assert eps < 1e-12 or results[0][1] == [0] * 40
