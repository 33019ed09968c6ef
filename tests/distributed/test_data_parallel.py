"""Training on several ranks, against PyTorch in one process on the joined batch."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import taper
from jobs import all_passed, job, scenario
from oracle import EXAMPLES, report, save, to_torch
from ranks import branching_model, normed_convolutions, normed_model, penalized_loss
from taper.distributed import checkpoint
from taper.utils.data.distributed import DistributedSampler

pytestmark = pytest.mark.unsanitized
DATA = Path(__file__).parent.parent / "data"
STEPS = 8


def prepare(folder, kind):
    """Writes the job's files, and returns what PyTorch makes of them."""
    torch.manual_seed(0)
    layers = [
        torch.nn.Linear(6, 40),
        torch.nn.LayerNorm(40),
        torch.nn.GELU(),
        torch.nn.Linear(40, 90),
        torch.nn.Tanh(),
    ]
    model = (
        torch.nn.Sequential(*layers, torch.nn.Linear(90, 2)) if kind == "program" else branching_model(torch)
    )
    x, y = torch.randn(STEPS, 24, 6), torch.randn(STEPS, 24, 2)
    # On these steps only rank 0 takes the branch, and then none does.
    x[[0, 3, 4], :, 0], x[3, 0, 0] = -1, 1
    torch.save({"x": x, "y": y, "weights": model.state_dict()}, folder / "data.pt")
    if kind == "program":
        save(folder / "model.pt2", model, x[0], dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule, losses = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for inputs, targets in zip(x, y):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward(), optimizer.step(), schedule.step(), losses.append(loss.item())
    return losses, model.state_dict(), optimizer.state_dict()["state"]


def assert_follows(folder, size, expected):
    losses, weights, state = expected
    results = [to_torch(taper.load(folder / f"result{rank}.pt")) for rank in range(size)]
    torch.testing.assert_close(results[0]["losses"], losses, rtol=1e-4, atol=0)
    # Adam turns the rounding of a gradient near 0 into a part of the rate, which is 0.01.
    torch.testing.assert_close(results[0]["weights"], dict(weights), rtol=0, atol=1e-3)
    for other in results[1:]:
        torch.testing.assert_close(other["weights"], results[0]["weights"], rtol=0, atol=0)
    torch.testing.assert_close(results[-1]["optimizer"]["state"], state, rtol=1e-3, atol=1e-5)
    return [result["kept"] for result in results]


@pytest.mark.parametrize(
    ("kind", "backend", "size", "sharded", "accumulates"),
    [
        ("program", "gloo", 2, 0, 0),
        ("program", "mpi", 3, 1, 1),
        ("module", "gloo", 4, 1, 1),
        ("module", "mpi", 2, 0, 0),
        ("program", "ucc", 4, 0, 0),
    ],
)
def test_ranks_follow_one_process(tmp_path, kind, backend, size, sharded, accumulates):
    expected = prepare(tmp_path, kind)
    all_passed(job(scenario("train", kind, STEPS, sharded, accumulates), tmp_path, size, backend), size)
    kept = assert_follows(tmp_path, size, expected)
    assert sum(kept) == len(expected[2]) * (1 if sharded else size) and min(kept) > 0


@pytest.mark.parametrize(("kind", "size", "sharded"), [("program", 2, 1), ("module", 1, 0)])
def test_training_resumes_on_other_ranks_after_one_is_killed(tmp_path, kind, size, sharded):
    expected = prepare(tmp_path, kind)
    for status, output in job(scenario("train", kind, STEPS, 1, 0, 5), tmp_path, 3)[::2]:
        assert status == 1 and "Rank 1 has died" in output, output
    verdict = report("flight", tmp_path)
    assert (verdict["ranks"], verdict["operation"]) == ([1], "all_reduce") and "in train" in verdict["site"]
    state = {"progress": {"losses": None}}
    checkpoint.load(state, checkpoint_id=tmp_path / "latest")
    assert len(state["progress"]["losses"]) == 4
    all_passed(job(scenario("train", kind, STEPS, sharded, 0), tmp_path, size), size)
    assert_follows(tmp_path, size, expected)


def test_the_ways_to_call_a_replica(tmp_path):
    prepare(tmp_path, "program")
    all_passed(job(scenario("replicas"), tmp_path, 2), 2)


@pytest.mark.parametrize("kind", ["program", "sharded", "divided by those left"])
def test_ranks_with_uneven_data_join(tmp_path, kind):
    prepare(tmp_path, "program" if kind == "program" else "module")
    data = torch.load(tmp_path / "data.pt")
    model = (
        torch.export.load(tmp_path / "model.pt2").module() if kind == "program" else branching_model(torch)
    )
    model.load_state_dict(data["weights"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for step in range(5):
        active = [rank for rank in range(3) if step < 1 + 2 * rank]
        optimizer.zero_grad()
        for rank in active:
            for x, y in zip(*(data[name][step].chunk(3)[rank].chunk(2) for name in "xy")):
                loss = torch.nn.functional.mse_loss(model(x), y)
                (loss / (len(active) if kind == "divided by those left" else 3)).backward()
        optimizer.step()
    all_passed(job(scenario("uneven_steps", kind), tmp_path, 3), 3)
    for rank in range(3):
        # These are float32's tolerances. The module's last layer is in float64, but its inputs are not.
        found = torch.load(tmp_path / f"result{rank}.pt")
        torch.testing.assert_close(found, dict(model.state_dict()), rtol=1.3e-6, atol=1e-5)


def test_a_join_shares_buffers_and_may_throw(tmp_path):
    all_passed(job(scenario("early_end"), tmp_path, 3), 3)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_synced_batch_norms_follow_one_process(tmp_path, momentum):
    torch.manual_seed(0)
    model = normed_convolutions(torch, momentum)
    x, y = torch.randn(2, 6, 3, 5).double() + 1000, torch.randn(2, 6, 2).double()
    torch.save({"x": x, "y": y, "weights": model.state_dict()}, tmp_path / "data.pt")
    for inputs, targets in zip(x, y):
        penalized_loss(torch, model, inputs, targets).backward()
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    expected = {"state": dict(model.state_dict()), "grads": grads, "eval": model.eval()(x[0])}
    all_passed(job(scenario("synced_norms", momentum), tmp_path, 3), 3)
    for rank in range(3):
        torch.testing.assert_close(torch.load(tmp_path / f"result{rank}.pt"), expected)


def test_a_synced_batch_norm_outside_a_job_is_an_ordinary_one():
    x = torch.randn(4, 3, 2, generator=torch.Generator().manual_seed(0))
    found = taper.nn.SyncBatchNorm(3)(taper.from_dlpack(x))
    torch.testing.assert_close(to_torch(found.detach()), torch.nn.SyncBatchNorm(3)(x))


def test_a_failed_save_keeps_the_old_checkpoint(tmp_path):
    all_passed(job(scenario("failed_save"), tmp_path, 2), 2)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A checkpoint of two ranks, which have checked that each gets its own values back."""
    folder = tmp_path_factory.mktemp("uneven")
    all_passed(job(scenario("uneven_state"), folder, 2), 2)
    return folder / "latest"


@pytest.mark.parametrize("key", ["model", "weights", "unwrapped"])
def test_a_replicas_checkpoint_loads_into_the_plain_model(uneven, key):
    model = normed_model()
    optimizer = taper.optim.Adam(model.parameters())
    checkpoint.load({key: model, "optimizer": optimizer}, checkpoint_id=uneven)
    assert model[0].running_mean.item() == 5  # That of rank 0, which the next call would have broadcast.
    assert [state["step"].item() for state in optimizer.state.values()] == [1] * 4
    tensors = {name: taper.zeros_like(t) for name, t in model.state_dict().items()}
    checkpoint.load({key: tensors}, checkpoint_id=uneven)
    assert all(t.equal(model.state_dict()[name]) for name, t in tensors.items())


@pytest.mark.parametrize("key", ["local", "rng", "place", "seen"])
def test_a_value_that_differs_by_rank_needs_its_rank(uneven, key):
    state = {"step": None, key: normed_model() if key == "local" else None}
    with pytest.raises(taper.Error, match=f"'{key}.* differs among the 2 ranks .* pass `rank`"):
        checkpoint.load(state, checkpoint_id=uneven)
    assert state["step"] is None


@pytest.mark.parametrize("stored", [False, True])
def test_one_process_takes_a_chosen_ranks_values(uneven, stored):
    folder = DATA / "checkpoint-2" if stored else uneven
    for rank in range(2):
        state = {"local": normed_model(), "place": None, "seen": None, "best": None}
        checkpoint.load(state, checkpoint_id=folder, rank=rank)
        assert (state["local"][0].running_mean.item(), state["place"]) == (5 + rank, rank)
        assert list(state["seen"].items()) == [(f"file{rank}", 1), ("all", 2)] and state["best"] == 0.5
    with pytest.raises(taper.Error, match="`rank` is 2, but the checkpoint has ranks 0 to 1"):
        checkpoint.load(state, checkpoint_id=folder, rank=2)


def test_a_part_called_module_is_not_taken_for_the_wrapper(tmp_path):
    saved = {"module.w": taper.tensor(1), "module.module.w": taper.tensor(2)}
    checkpoint.save({"model": saved}, checkpoint_id=tmp_path)
    state = {"model": {"w": None, "module.w": None}}
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert {name: t.item() for name, t in state["model"].items()} == {"w": 1, "module.w": 2}


def test_another_programs_index_is_not_replaced(tmp_path):
    (tmp_path / "checkpoint.json").write_text('{"epoch": 7}')
    with pytest.raises(taper.Error, match="is not Taper's"):
        checkpoint.save({"step": 1}, checkpoint_id=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"epoch": 7}']


def test_the_cpp_example_follows_one_rank_and_resumes(tmp_path):
    def losses(folder, size, backend, epochs):
        folder.mkdir(exist_ok=True)
        results = job([EXAMPLES / "fit_together", "checkpoint", str(epochs), backend], folder, size, backend)
        assert all(status == 0 for status, _ in results), results
        return [float(line.split()[-1]) for line in results[0][1].splitlines()]

    alone = losses(tmp_path / "one", 1, "gloo", 4)
    together = losses(tmp_path / "more", 2, "mpi", 2) + losses(tmp_path / "more", 3, "gloo", 4)
    assert len(alone) == 4 and alone[-1] < alone[0] / 2
    torch.testing.assert_close(together, alone, rtol=1e-3, atol=0)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("count", "size"), [(0, 2), (1, 4), (10, 3), (12, 4)])
def test_the_sampler(count, size, drop_last):
    def shares(kind, epoch=0, **options):
        samplers = [kind(range(count), size, rank, drop_last=drop_last, **options) for rank in range(size)]
        assert all(sampler.set_epoch(epoch) or len(sampler) == len(list(sampler)) for sampler in samplers)
        return [list(sampler) for sampler in samplers]

    plain = shares(torch.utils.data.DistributedSampler, shuffle=False)
    assert shares(DistributedSampler, shuffle=False) == plain
    shuffled = shares(DistributedSampler, seed=3)
    assert len({i for share in shuffled for i in share}) == len({i for share in plain for i in share})
    assert shuffled == shares(DistributedSampler, seed=3)
    assert count < 2 or shuffled != shares(DistributedSampler, 1, seed=3)


def test_a_checkpoint_of_version_1_opens():
    """Two ranks wrote it, after one step of Adam on gradients of 1."""
    model = taper.nn.Linear(2, 1)
    state = {"model": model, "optimizer": taper.optim.Adam(model.parameters()), "step": None}
    checkpoint.load(state, checkpoint_id=DATA / "checkpoint-1")
    assert state["step"] == 1 and model.weight.tolist() == [[-0.5, -0.5]]
    assert [round(each["exp_avg"].mean().item(), 6) for each in state["optimizer"].state.values()] == [
        0.1,
        0.1,
    ]


@pytest.mark.parametrize(
    ("change", "wanted", "message"),
    [
        ({"version": 3}, {}, "has version 3, and this release of Taper reads versions 1 to 2"),
        ({"shards": ["../taper-shard-0.pt"]}, {}, "is not the name of a shard"),
        ({"shards": ["taper-shard-9.pt"]}, {}, "taper-shard-9.pt"),
        ({"format": "other"}, {}, "not the index of a checkpoint"),
        ({}, {"model": {"other": None}}, "has no 'model.other'"),
        ({}, {"model": {"bias": taper.zeros(3)}}, r"'model.bias' has shape \(3,\), but \(1,\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, change, wanted, message):
    folder = shutil.copytree(DATA / "checkpoint-1", tmp_path / "copy")
    index = folder / "checkpoint.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    state = {"step": None} | wanted
    with pytest.raises((taper.Error, KeyError, ValueError), match=message):
        checkpoint.load(state, checkpoint_id=folder)
    assert state["step"] is None


def test_every_optimizer_shards_and_resumes(tmp_path):
    all_passed(job(scenario("every_optimizer"), tmp_path, 2), 2)
