"""`GradScaler` and the decorators of `amp`, against PyTorch's."""

import pytest
import torch

import taper
from oracle import to_torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def make(t, **options):
    model = t.nn.Linear(3, 2)
    model.load_state_dict({"weight": t.arange(6.0).view(2, 3) / 8, "bias": t.ones(2) / 4})
    optimizers = [t.optim.SGD([model.weight], lr=0.01), t.optim.Adam([model.bias], lr=0.01)]
    return model, optimizers, t.amp.GradScaler("cpu", **options)


def train(t, clips, **options):
    model, optimizers, scaler = make(t, **options)
    history = []
    for step in range(14):
        model.zero_grad()
        with t.amp.autocast("cpu", t.float16):
            loss = model(t.arange(6.0).view(2, 3) / 4).float().square().mean()
        scaler.scale(loss).backward()
        if step == 9 and scaler.is_enabled():
            model.bias.grad[0] = float("nan")  # Only this parameter's optimizer skips the step.
        if clips:
            scaler.unscale_(optimizers[0])
            t.nn.utils.clip_grad_norm_(model.weight, 0.5)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update(64.0 if step == 11 else None)
        history.append((scaler.get_scale(), scaler.state_dict()))
        if step == 6:
            state = scaler.state_dict()
            scaler = t.cpu.amp.GradScaler(enabled=scaler.is_enabled())
            scaler.load_state_dict(state)
    return history, [parameter.detach() for parameter in model.parameters()]


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        dict(init_scale=2.0**18, growth_interval=2),
        dict(init_scale=1000.1, growth_factor=3.3, backoff_factor=0.1, growth_interval=1),
        dict(enabled=False),
    ],
    ids=str,
)
def test_scales_and_skipped_steps(options, clips):
    history, weights = train(taper, clips, **options)
    expected_history, expected_weights = train(torch, clips, **options)
    assert history == expected_history
    torch.testing.assert_close(to_torch(weights), expected_weights, rtol=1e-3, atol=1e-5)


def test_the_scale_never_becomes_infinite():
    def final_scale(t):
        model, (optimizer, _), scaler = make(t, init_scale=2.0**127, growth_interval=1)
        scaler.scale(model.weight.sum() * 0).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    assert final_scale(taper) == final_scale(torch)


def test_scale_keeps_containers_and_the_factors_can_be_set():
    def facts(t):
        scaler = t.GradScaler("cpu", 4.0)
        first, (second,) = scaled = scaler.scale([t.ones((), dtype=t.half), (t.ones(1, dtype=t.half),)])
        scaler.set_growth_factor(3.0)
        scaler.set_backoff_factor(0.25)
        scaler.set_growth_interval(7)
        factors = scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
        return type(scaled), type(scaled[1]), [(x.item(), x.dtype.itemsize) for x in (first, second)], factors

    assert facts(taper) == facts(torch)


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ("scaler.step(optimizer)", "not scaled"),
        ("backward(); scaler.update()", "step.optimizer. before update"),
        ("backward(); scaler.unscale_(optimizer); scaler.unscale_(optimizer)", "already unscaled"),
        ("backward(); scaler.step(optimizer); scaler.unscale_(optimizer)", "already unscaled"),
        ("backward(); scaler.step(optimizer); scaler.step(optimizer)", "already been called"),
        ("backward(); scaler.step(optimizer, closure=print)", "closure"),
        ("backward(); model.zero_grad(); scaler.step(optimizer)", "has a gradient"),
        ("model.half(); backward(); scaler.step(optimizer)", "float16 gradients"),
        ("scaler.load_state_dict({})", "disabled GradScaler"),
        ("scaler.scale(1.0)", "takes a tensor"),
        ("type(scaler)('cpu', growth_factor=1.0)", "growth_factor"),
    ],
)
def test_misuse_is_refused(calls, message):
    def run(t):
        model, (optimizer, _), scaler = make(t)
        names = dict(model=model, optimizer=optimizer, scaler=scaler)
        exec(calls, names | {"backward": lambda: scaler.scale(model.weight.sum()).backward()})

    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        run(torch)
    with pytest.raises((RuntimeError, ValueError), match=message):
        run(taper)


def test_a_scaler_for_an_absent_gpu_is_disabled(monkeypatch):
    monkeypatch.setattr(taper.amp, "gpu_count", lambda kind: 0)
    with pytest.warns(UserWarning, match="no cuda device"):
        scaler = taper.cuda.amp.GradScaler()
    assert (scaler.is_enabled(), scaler.get_scale(), scaler.state_dict()) == (False, 1.0, {})


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("enabled", [False, True])
def test_custom_functions(casts, enabled):
    def observe(t):
        seen = []

        def note(x):
            seen.append((x.dtype.itemsize, (x @ x).dtype.itemsize, t.is_autocast_enabled("cpu")))
            return x.clone()

        class Noted(t.autograd.Function):
            decorate = t.amp.custom_fwd(device_type="cpu", cast_inputs=t.float32 if casts else None)
            forward = staticmethod(decorate(lambda ctx, x: note(x)))
            backward = staticmethod(t.amp.custom_bwd(lambda ctx, grad: note(grad), device_type="cpu"))

        x = t.ones(2, 2, requires_grad=True)
        with t.cpu.amp.autocast(enabled):
            y = Noted.apply(x @ x)
        y.sum().backward()
        return seen, x.grad.tolist()

    assert observe(taper) == observe(torch)


def test_the_cuda_names_leave_the_cpu_alone():
    with taper.cuda.amp.autocast():
        assert taper.is_autocast_enabled("cuda") and taper.get_autocast_dtype("cuda") == taper.float16
        assert (taper.ones(1, 1) @ taper.ones(1, 1)).dtype == taper.float32
    assert all(t.amp.is_autocast_available(kind) for t in (taper, torch) for kind in ("cpu", "cuda"))


def test_the_switches_of_autocast():
    def observe(t):
        x, seen = t.ones(1, 1), []
        for change in (
            lambda: t.set_autocast_dtype("cpu", t.float16),
            lambda: t.set_autocast_enabled("cpu", True),
            lambda: t.set_autocast_cpu_dtype(t.bfloat16),
            lambda: t.set_autocast_cpu_enabled(False),
            lambda: t.set_autocast_gpu_dtype(t.bfloat16),
            lambda: t.set_autocast_enabled(True),
            lambda: t.set_autocast_enabled(False),
            lambda: t.set_autocast_gpu_dtype(t.float16),
        ):
            change()
            dtypes = (x @ x).dtype, t.get_autocast_cpu_dtype(), t.get_autocast_gpu_dtype()
            names = [str(dtype).partition(".")[2] for dtype in dtypes]
            seen.append((names, t.is_autocast_cpu_enabled(), t.is_autocast_enabled("cuda")))
        return seen

    assert observe(taper) == observe(torch)
