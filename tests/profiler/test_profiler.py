"""taper.profiler, beside PyTorch's."""

import gzip
import itertools
import json
import os
import random
import sys
import threading
import time
import warnings

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import taper
import workloads
from oracle import assert_close_to_largest, data, save, to_taper
from taper import profiler
from taper.profiler import profile, record_function


def named(prof, name):
    return [event for event in prof.events() if event.name == name]


def of_kind(prof, kind):
    return [event for event in prof.events() if event.kind == kind]


def check_tree(prof):
    """Children lie inside their parent one after another, and self time is what they leave."""
    assert prof.events()
    for event in prof.events():
        end = event.time_range.start
        for child in event.cpu_children:
            assert child.thread == event.thread and child.time_range.start >= end - 1e-3
            end = child.time_range.end
        assert end <= event.time_range.end + 1e-3
        left = event.cpu_time_total - sum(child.cpu_time_total for child in event.cpu_children)
        assert event.self_cpu_time_total == pytest.approx(0 if event.is_async else left, abs=1e-3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.act = nn.Linear(48, 32), nn.GELU()

    def forward(self, x):
        mixed = self.query(x).softmax(-1) * self.key(x).sum()
        hidden = self.up(mixed)
        return self.act(hidden)


MIXED_LINE, UP_LINE = (Block.forward.__code__.co_firstlineno + offset for offset in (1, 2))


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    module = nn.Sequential(Block()).eval()
    return save(tmp_path_factory.mktemp("block") / "block.pt2", module, torch.randn(8, 16))


def test_the_same_script_gives_what_pytorch_does():
    def script(library):
        a, b = data(library, 6, 5), data(library, 5, 4)
        options = {"record_shapes": True, "with_flops": True, "profile_memory": True}
        options["activities"] = [library.profiler.ProfilerActivity.CPU]
        with library.profiler.profile(**options) as prof, library.profiler.record_function("outer"):
            kept = [library.mm(a, b) for _ in range(3)]
            library.mm(b.t(), a.t())
        rows = {(r.key, str(r.input_shapes)): r for r in prof.key_averages(group_by_input_shape=True)}
        row, outer = rows["aten::mm", "[[6, 5], [5, 4]]"], rows["outer", "[]"]
        first = next(event for event in prof.events() if event.name == "aten::mm")
        table = prof.key_averages().table(sort_by="cpu_time_total", row_limit=1).splitlines()
        return (
            (row.count, row.flops, row.cpu_memory_usage, outer.count, outer.cpu_memory_usage, len(kept)),
            (first.cpu_parent.name, first.input_shapes, first.cpu_parent.is_user_annotation),
            (table[1].split()[:23], table[3].split()[0], table[-1].split(":")[0]),
        )

    assert script(taper) == script(torch)


def test_schedules_follow_pytorch():
    def script(library, cycle, steps):
        ready = []

        def note(prof):
            names = [event.name for event in prof.events()]
            ready.append((prof.step_num, [n for n in names if n.startswith("step ")]))

        schedule = library.profiler.schedule(**cycle)
        with library.profiler.profile(schedule=schedule, on_trace_ready=note) as prof:
            for step in range(steps):
                with library.profiler.record_function(f"step {step}"):
                    library.ones(1)
                prof.step()
        return ready, [schedule(step).name for step in range(30)]

    draw = random.Random(0)
    for _ in range(12):
        cycle = {
            name: draw.randrange(3) for name in ("wait", "warmup", "repeat", "skip_first", "skip_first_wait")
        }
        cycle["active"], steps = draw.randrange(1, 4), draw.randrange(12)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert script(taper, cycle, steps) == script(torch, cycle, steps), (cycle, steps)


def test_cycles_accumulate_on_request_and_each_has_its_own_trace(tmp_path):
    handler = profiler.tensorboard_trace_handler(tmp_path / "traces", "worker", use_gzip=True)
    schedule = profiler.schedule(wait=1, warmup=0, active=2, repeat=3)
    with profile(schedule=schedule, on_trace_ready=handler, acc_events=True) as prof:
        prof.add_metadata("note", 'a "quoted" line\n')
        for _ in range(12):
            taper.ones(2)
            prof.step()
    counts = {row.key: row.count for row in prof.key_averages()}
    assert (counts["aten::ones"], counts["ProfilerStep*"]) == (6, 6)
    traces = [
        json.loads(gzip.decompress(path.read_bytes())) for path in sorted((tmp_path / "traces").iterdir())
    ]
    steps = [[e["name"][-1] for e in t["traceEvents"] if e.get("cat") == "user_annotation"] for t in traces]
    assert steps == [["1", "2"], ["4", "5"], ["7", "8"]] and traces[0]["note"] == 'a "quoted" line\n'


def test_pausing():
    with profile() as prof:
        taper.ones(1)
        prof.toggle_collection_dynamic(False, [profiler.ProfilerActivity.CPU])
        taper.zeros(1)
        prof.toggle_collection_dynamic(True, [profiler.ProfilerActivity.CPU])
        taper.ones(1)
    assert (len(named(prof, "aten::ones")), named(prof, "aten::zeros")) == (2, [])


@pytest.mark.parametrize("form", ["pt2", "taper"])
def test_a_fused_kernel_is_charged_to_its_modules_and_lines(block, form, tmp_path):
    program = taper.load(block)
    if form == "taper":
        program.save(tmp_path / "m.taper")
        program = taper.load(tmp_path / "m.taper")
    x = data(taper, 8, 16)
    expected = program(x)
    with profile(record_shapes=True, with_flops=True, with_stack=True) as prof:
        assert taper.equal(program(x), expected)
    check_tree(prof)
    merged, fused = (event for event in of_kind(prof, "kernel") if event.flops)
    assert [(o.module, o.op, o.share) for o in merged.origins] == [
        ("0.query", "aten::linear", 0.75),
        ("0.key", "aten::linear", 0.25),
    ]
    assert [(o.module, o.share) for o in fused.origins] == [("0.up", 1), ("0.act", 0)]
    file = __file__ if form == "pt2" else __file__.rpartition("/")[2]  # Taper saves no absolute path.
    assert [o.source for o in (merged.origins[0], fused.origins[0])] == [
        f"{file}({line}): forward" for line in (MIXED_LINE, UP_LINE)
    ]
    assert "linear.py" in fused.stack[0] and any("test_a_fused_kernel" in frame for frame in fused.stack)
    assert (fused.input_shapes[0], fused.output_shapes, fused.fused) == ([8, 48], [[8, 32]], "gelu")
    assert (fused.flops, fused.bytes) == (2 * 8 * 48 * 32, 4 * (8 * 48 + 48 * 32 + 32 + 8 * 32))
    assert fused.share_of_limit == fused.least_time / fused.cpu_time_total > 0
    assert fused.cpu_parent.kind == "program"


def test_a_packed_file_without_places_still_has_its_modules():
    program = taper.load(os.path.join(os.path.dirname(__file__), "../data/packed-1-int8-static.taper"))
    with profile() as prof:
        program(taper.zeros(2, 4, 5, 5))
    assert any(origin.module for event in of_kind(prof, "kernel") for origin in event.origins)


def small_bert():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=1000, attn_implementation="eager", **sizes)
    return workloads.encoder(transformers.BertModel(config, add_pooling_layer=False), 2, 24)


MODELS = {
    "bert": small_bert,
    "resnet": lambda: workloads.vision(torchvision.models.resnet18(), 1, 64),
    "mobilenet": lambda: workloads.vision(torchvision.models.mobilenet_v2(width_mult=0.25), 1, 64),
}


@pytest.mark.parametrize("name", MODELS)
def test_flops_agree_with_pytorch_and_every_module_is_charged(name, tmp_path):
    module, inputs = MODELS[name]()
    path = save(tmp_path / "m.pt2", module.eval(), *inputs)
    with FlopCounterMode(display=False) as counter:
        expected = module(*inputs)
    layers = (nn.Linear, nn.Conv2d, nn.BatchNorm2d, nn.LayerNorm, nn.ReLU, nn.ReLU6)
    for optimize in (True, False):
        program = taper.load(path, optimize=optimize)
        with profile(with_flops=True) as prof:
            result = program(*to_taper(inputs))
        assert_close_to_largest(result, expected.detach(), 1e-3)
        check_tree(prof)
        assert sum(event.flops for event in prof.events()) == counter.get_total_flops()
        assert bool(of_kind(prof, "kernel")) == optimize
        charged = {origin.module for event in prof.events() for origin in event.origins}
        assert {name for name, layer in module.named_modules() if isinstance(layer, layers)} <= charged
        assert all(sum(o.share for o in e.origins) == pytest.approx(1) for e in prof.events() if e.origins)


@pytest.mark.parametrize("how", ["eager", "compiled", "autocast"])
def test_flops_of_a_training_step_agree_with_pytorch(how):
    def step(library, wrap=lambda model: model):
        layers = (
            library.nn.Conv2d(3, 4, 3, padding=1),
            library.nn.ReLU(),
            library.nn.Flatten(),
            library.nn.Linear(256, 5),
        )
        model = wrap(library.nn.Sequential(*layers))
        with library.autocast("cpu", enabled=how == "autocast"):
            result = model(data(library, 2, 3, 8, 8, grad=True))
        result.square().sum().backward()

    with FlopCounterMode(display=False) as counter:
        step(torch)
    with profile(with_flops=True) as prof:
        step(taper, taper.compile if how == "compiled" else lambda model: model)
    check_tree(prof)
    assert prof.key_averages().total_average().flops == counter.get_total_flops()
    assert bool(of_kind(prof, "kernel")) == (how == "compiled")


def test_bytes_count_what_is_touched():
    table, rows, row, out = taper.zeros(1000, 8), taper.tensor([1, 2, 3]), taper.ones(8), taper.zeros(3, 8)
    calls = [
        (lambda: table.index_select(0, rows), 3 * 8 + 2 * 96),
        (lambda: table.index_put_([rows], out), 3 * 8 + 2 * 96),
        (lambda: out + row.expand(3, 8), 96 + 32 + 96),
        (lambda: taper.add(row, row, out=out[0]), 3 * 32),
        (lambda: out.mul_(row), 2 * 96 + 32),
        (lambda: out.copy_(row), 32 + 96),
        (lambda: taper.zeros_like(table), 32000),
        (lambda: (table.t(), taper.empty(100)), 0),
    ]
    for index, (call, expected) in enumerate(calls):
        with profile(with_flops=True) as prof:
            call()
        assert sum(event.bytes for event in prof.events()) == expected, index


def test_self_times_add_up_to_the_wall_time(block):
    program, x = taper.load(block), data(taper, 8, 16)
    with profile(with_stack=True) as prof:
        start = time.perf_counter()
        while time.perf_counter() < start + 0.3:
            program(x).sum()
            time.sleep(0.01)
        wall = time.perf_counter() - start
    check_tree(prof)
    assert prof.key_averages().self_cpu_time_total == pytest.approx(wall * 1e6, rel=0.05)


def test_backward_work_is_linked_to_its_forward_operator():
    x = data(taper, 3, 3, grad=True)
    with profile() as prof:
        ((x * x).tanh() * x).sum().backward()
    steps = [event for event in of_kind(prof, "backward") if event.forward]
    assert [event.name.rpartition(" ")[2] for event in steps] == [
        "SumBackward",
        "MulBackward",
        "TanhBackward",
        "MulBackward",
    ]
    assert [event.forward for event in steps] == [e for e in of_kind(prof, "operator") if not e.cpu_parent][
        3::-1
    ]
    assert all(child.forward is steps[1].forward for child in steps[1].cpu_children) and steps[1].cpu_children


@pytest.mark.parametrize("optimize", [True, False])
def test_a_programs_backward_work_is_charged_to_its_modules(block, optimize):
    program = taper.load(block, optimize=optimize).requires_grad_()
    with profile(with_flops=True) as prof:
        program(data(taper, 8, 16)).square().sum().backward()
    check_tree(prof)
    flops = {}
    for event in (event for event in prof.events() if event.forward and event.flops):
        module = max(event.origins, key=lambda origin: origin.share).module
        flops[module] = flops.get(module, 0) + event.flops
        assert module in [origin.module for origin in event.forward.origins]
    assert flops == {"0.up": 2 * (2 * 8 * 48 * 32), "0.query": 2 * 8 * 16 * 48, "0.key": 2 * 8 * 16 * 16}
    assert bool(named(prof, "taper::differentiate")) == optimize


def test_memory():
    old = taper.zeros(1000)
    with profile(profile_memory=True) as prof:
        del old
        a = taper.empty(100)
        with record_function("inside"):
            b = a + a
            (b * b).sum()
        del a
    assert [(change.bytes, change.total) for change in prof.allocations()] == [
        *((400, 400), (400, 800), (400, 1200), (4, 1204)),
        *((-400, 804), (-4, 800), (-400, 400)),
    ]
    (inside,) = named(prof, "inside")
    assert (inside.cpu_memory_usage, inside.self_cpu_memory_usage) == (400, -404)
    assert named(prof, "[memory]")[0].cpu_memory_usage == -400
    assert sum(row.self_cpu_memory_usage for row in prof.key_averages()) == b.numel() * 4


def test_a_plans_values_live_from_their_first_use_to_their_last(tmp_path):
    module = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 32), nn.Linear(32, 16))
    program, x = taper.load(save(tmp_path / "m.pt2", module, torch.ones(10, 8))), taper.ones(10, 8)
    program(x)
    with profile(profile_memory=True) as prof:
        result = program(x)
    assert [(change.bytes, change.event.origins[0].module) for change in prof.allocations()] == [
        *((2560, "0"), (1280, "1"), (-2560, "1")),
        *((result.numel() * 4, "2"), (-1280, "2")),
    ]


def test_python_calls(tmp_path):
    def leaf():
        with record_function("range"):
            return taper.ones(300, 300).sin()

    def fails():
        leaf()
        raise KeyError

    def generator():
        with record_function("across a yield"):
            yield leaf()

    with profile(with_stack=True, schedule=profiler.schedule(wait=0, warmup=0, active=9)) as prof:
        with pytest.raises(KeyError):
            fails()
        prof.step()
        for _ in generator():
            taper.zeros(1)
    assert sys.getprofile() is None
    check_tree(prof)
    first = named(prof, "aten::sin")[0]
    assert [frame.rpartition(" ")[2] for frame in first.stack[:3]] == ["leaf", "fails", "test_python_calls"]
    assert first.stack[0] == f"{__file__}({leaf.__code__.co_firstlineno}): leaf"
    assert named(prof, "aten::zeros")[0].cpu_parent.name == "across a yield"
    assert not any(event.is_async for event in prof.events())
    assert [row.count for row in prof.key_averages(group_by_stack_n=2) if row.key == "aten::sin"] == [1, 1]
    assert "Source Location" in prof.key_averages(group_by_stack_n=2).table()
    prof.export_stacks(tmp_path / "stacks")
    assert any(":_fails;" in line and ";aten::sin " in line for line in (tmp_path / "stacks").open())


def test_another_python_profiler_keeps_its_hook():
    def hook(*_):
        pass

    sys.setprofile(hook)
    try:
        with pytest.warns(UserWarning, match="another profiler"), profile(with_stack=True) as prof:
            taper.ones(1)
        assert sys.getprofile() is hook and named(prof, "aten::ones")
    finally:
        sys.setprofile(None)


def test_ranges_that_do_not_nest(tmp_path):
    first, second, unended = map(record_function, ("first", "second", "unended"))
    with record_function("before"), profile() as prof:
        first.__enter__(), second.__enter__()
        first.__exit__()
        taper.ones(1)
        second.__exit__()
        unended.__enter__()
        record_function("decorated")(taper.zeros)(1)
    unended.__exit__()
    check_tree(prof)
    assert [(e.name, e.is_async) for e in of_kind(prof, "range")] == [
        *(("first", False), ("second", True), ("unended", False), ("decorated", False))
    ]
    assert named(prof, "second")[0].time_range.end > named(prof, "aten::ones")[0].time_range.end
    prof.export_chrome_trace(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["ph"] for event in events if event["name"] == "second"] == ["b", "e"]


def test_every_thread_is_seen_while_profiles_start_and_stop(block):
    program, x, done = taper.load(block), data(taper, 8, 16), threading.Event()
    laps = [itertools.count() for _ in range(3)]

    def work(lap):
        while not done.is_set():
            with record_function("work"):
                program(x)
            next(lap)

    threads = [threading.Thread(target=work, args=(lap,)) for lap in laps]
    for thread in threads:
        thread.start()
    try:
        for _ in range(20):
            with profile(profile_memory=True, record_shapes=True) as prof:
                for lap in laps:
                    while next(lap) + 3 > (time.sleep(0.001), next(lap))[1]:
                        pass
            check_tree(prof)
            assert {event.thread for event in named(prof, "work")} == {thread.native_id for thread in threads}
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_a_long_run_keeps_its_start_and_says_what_it_dropped(tmp_path):
    x = taper.ones(1)
    schedule = profiler.schedule(wait=0, warmup=0, active=50)
    with profile(max_events=102, schedule=schedule, acc_events=True) as prof:
        for _ in range(999):
            x.neg()
            prof.step()
    check_tree(prof)
    assert len(prof.events()) == 102 and prof.dropped_events() == {"operator": 948, "range": 949}
    prof.export_chrome_trace(tmp_path / "t.json")
    said = json.loads((tmp_path / "t.json").read_text())["taper"]["dropped"]
    assert "948 operator, 949 range. Raise max_events" in said and said in prof.key_averages().table()

    with profile() as prof:
        for index in range(100):
            with record_function(f"{index}{'x' * 2**20}"):
                pass
    assert (len(prof.events()), prof.dropped_events()) == (32, {"range": 68})


def test_a_forked_child_can_profile_on_its_own():
    with profile() as prof:
        taper.ones(1)
        if (child := os.fork()) == 0:
            try:
                with profile() as own:
                    taper.zeros(1)
                prof.stop()
                os._exit(0 if named(own, "aten::zeros") and not prof.events() else 1)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and named(prof, "aten::ones")


def test_a_failing_operator_leaves_a_whole_profile():
    with pytest.raises(taper.Error, match="mm"), profile(with_flops=True, record_shapes=True) as prof:
        taper.ones(2, 3).mm(taper.ones(2, 3))
    check_tree(prof)
    assert named(prof, "aten::mm")[0].flops == 0


def test_names_stay_text(tmp_path):
    name = 'é"\\\n\x1b[2J\0' + "字" * 60
    with profile() as prof, record_function(name), record_function("\udcff"):
        pass
    prof.export_chrome_trace(tmp_path / "t.json")
    assert {name, "\\udcff"} <= {
        e["name"] for e in json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    }
    lines = prof.key_averages().table(max_name_column_width=20).splitlines()
    assert lines[3].startswith('é"\\??[2J?' + "字" * 8 + "...  ") and len(lines[3]) == len(lines[4])


def test_refusals(tmp_path, monkeypatch):
    def refused(message, call, kind=taper.Error):
        with pytest.raises(kind, match=message):
            call()

    prof = profile()
    refused("has not started", prof.step)
    with prof:
        refused("already started", prof.start)
        refused("another profile is recording", profile().start)
        refused("still recording", prof.events)
        taper.ones(1)
    refused(
        "cannot sort by 'speed', only by: .*self_cpu_time_total", lambda: prof.key_averages().table("speed")
    )
    refused("time_unit", lambda: prof.key_averages().table(time_unit="h"))
    refused("none/t.json: cannot create", lambda: prof.export_chrome_trace(tmp_path / "none/t.json"))
    refused("has an entry of that name", lambda: prof.add_metadata("traceEvents", ""))
    for text in ("", "{", "NaN", '1, "b": 2', "1\0"):
        refused("is not JSON", lambda text=text: prof.add_metadata_json("a", text))
    refused("max_events", lambda: profile(max_events=0))
    refused("active of 1 or more", lambda: profiler.schedule(wait=1, warmup=1, active=0))
    refused("must return", lambda: profile(schedule=lambda step: 2), TypeError)
    refused("cannot hold", profiler.EventList([1]).table, TypeError)
    monkeypatch.setattr(taper._C._gpu, "device_count", lambda kind: 0)
    with pytest.warns(UserWarning, match="no CUDA"):
        profile(activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.CUDA])
    assert list(tmp_path.iterdir()) == [] and profile().key_averages().table() == ""
