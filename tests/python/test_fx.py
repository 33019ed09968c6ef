"""`taper.fx` against `torch.fx`: the same graphs from the same code, and the same results after edits."""

import collections
import copy
import dataclasses
import importlib
import math
import operator
import pickle

import pytest
import torch.fx

import taper.fx
from oracle import to_torch

Pair = collections.namedtuple("Pair", "a b")


def clipped(x):
    return x if x.sum() < 0 else x / 2


for library in (taper, torch):
    library.fx.wrap("clipped")
    library.fx.wrap("len")

FORWARDS = """
self.body(x) + self.body[0].weight.sum() * self.scale - self.offset
F.dropout(F.relu(t.cat([x, -x], dim=1)), 0.0).view(x.size(0), -1)[..., 1:, None] / math.sqrt(x.shape[1])
{"a": [(-2) ** x.long().abs(), 1 - x, x @ x.T], "b": Pair(x > 0, x.to(t.float64).clamp(max=float("inf")))}
x.mean(dim=(0,), keepdim=True) * t.ones(3) + t.norm(x) + t.where((x > 0) & ~(x > 1), x, 0.5)
clipped(x) * len(x) + F.softmax(x, -1) * y
(lambda rows, columns: x.reshape(columns, rows))(*unpacked(x.shape))
""".strip().splitlines()


def unpacked(shape):
    rows, columns = shape
    return rows, columns


def model_of(t, source):
    names = {}
    exec(f"def forward(self, x, y=2): return {source}", globals() | {"t": t, "F": t.nn.functional}, names)
    model = type("Model", (t.nn.Module,), names)()
    model.body = t.nn.Sequential(t.nn.Linear(3, 3), t.nn.Tanh())
    model.scale = t.nn.Parameter(t.ones(3) * 2)
    model.register_buffer("offset", t.arange(3.0))
    model.body[0].load_state_dict({"weight": t.eye(3) / 2, "bias": t.ones(3)})
    return model


def example(t):
    return t.arange(6.0).view(2, 3) - 2


def outline(graph):
    graph.lint()
    return [(node.op, node.name, str(node.all_input_nodes), str(list(node.users))) for node in graph.nodes]


def trace(t, source):
    model = model_of(t, source)
    # `wrap` replaces the globals of this file, of which the model's code has a copy.
    type(model).forward.__globals__.update(clipped=lambda x: clipped(x), len=lambda x: len(x))
    return t.fx.symbolic_trace(model)


@pytest.mark.parametrize("source", FORWARDS)
def test_a_trace_has_pytorchs_nodes_and_results(source):
    ours, theirs = trace(taper, source), trace(torch, source)
    assert outline(ours.graph) == outline(theirs.graph)
    assert sorted(ours.state_dict()) == sorted(theirs.state_dict())
    again = taper.fx.symbolic_trace(ours) if "clipped" not in source else ours
    for run in (
        ours,
        again,
        copy.deepcopy(ours),
        pickle.loads(pickle.dumps(ours)),
        taper.fx.Interpreter(ours).run,
    ):
        torch.testing.assert_close(to_torch(run(example(taper))), model_of(torch, source)(example(torch)))


def swap_additions(t, module):
    for node in module.graph.nodes:
        if node.target is operator.add:
            with module.graph.inserting_after(node):
                node.replace_all_uses_with(module.graph.call_function(t.maximum, node.args))
            module.graph.erase_node(node)


def append_through_proxies(t, module):
    last = next(iter(reversed(module.graph.nodes)))
    module.add_submodule("extra.sigmoid", t.nn.Sigmoid())
    with module.graph.inserting_before(last):
        proxy = t.fx.Proxy(last.args[0])
        last.update_arg(
            0, module.graph.call_module("extra.sigmoid", (t.stack([proxy, proxy.neg() * 2]).node,))
        )


def bypass_and_prune(t, module):
    nodes = {node.name: node for node in module.graph.nodes}
    nodes["add"].replace_input_with(nodes["mul"], nodes["x"])
    assert module.graph.eliminate_dead_code() and not module.graph.eliminate_dead_code()


def rewrite(t, module):
    assert len(t.fx.replace_pattern(module, lambda a, b: a.sum() * b, lambda a, b: a.amax() + b)) == 1
    assert not t.fx.replace_pattern(module, lambda a: a.amax() * 2, lambda a: a + 1)


def rebuild(t, module):
    graph = t.fx.Graph()
    graph.output(graph.call_method("neg", (graph.graph_copy(module.graph, {}),)))
    module.graph = graph


@pytest.mark.parametrize("edit", [swap_additions, append_through_proxies, bypass_and_prune, rewrite, rebuild])
def test_an_edited_graph_computes_and_trains_as_pytorchs(edit):
    def results(t):
        module = trace(t, FORWARDS[0])
        edit(t, module)
        module.recompile()
        y = module(example(t))
        y.sum().backward()
        return [node.op for node in module.graph.nodes], (y, module.get_submodule("body.0").weight.grad)

    (kinds, values), (expected_kinds, expected) = results(taper), results(torch)
    assert kinds == expected_kinds
    torch.testing.assert_close(to_torch(values), expected)


def test_a_tracers_subclass_chooses_the_leaves():
    def paths(t):
        class Deep(t.fx.Tracer):
            def is_leaf_module(self, m, path):
                return isinstance(m, t.nn.Tanh)

        return [(node.op, node.name) for node in Deep().trace(model_of(t, "self.body(x)")).nodes]

    assert paths(taper) == paths(torch)


@pytest.mark.parametrize("source", ["x if x.sum() > 0 else -x", "[row for row in x]"])
def test_control_flow_is_refused_and_nothing_stays_replaced(source):
    before = taper.nn.Module.__call__, taper.nn.functional.relu, math.sqrt
    for t in (taper, torch):
        with pytest.raises(importlib.import_module(f"{t.__name__}.fx.proxy").TraceError):
            trace(t, source)
    assert before == (taper.nn.Module.__call__, taper.nn.functional.relu, math.sqrt)


def test_a_fixed_input_is_checked_and_a_write_is_kept():
    def function(x, doubles):
        x.add_(1)
        return x * 2 if doubles else x

    module = taper.fx.symbolic_trace(function, {"doubles": True})
    assert not module.graph.eliminate_dead_code() and module(taper.ones(1), True).item() == 4
    with pytest.raises(ValueError, match="traced with doubles=True"):
        module(taper.ones(1), False)


def test_a_graph_prints_and_guards_itself(capsys):
    module = taper.fx.symbolic_trace(lambda x: taper.sin(x) + 1)
    assert module.code.splitlines()[1:3] == [
        "    sin = taper_sin(x);  x = None",
        "    add = sin + 1;  sin = None",
    ]
    module.graph.print_tabular()
    assert "call_function  sin     taper.sin" in capsys.readouterr().out and "%sin" in str(module.graph)
    _, sine, addition, _ = module.graph.nodes
    with pytest.raises(RuntimeError, match="still use it"):
        module.graph.erase_node(sine)
    addition.append(sine)
    with pytest.raises(RuntimeError, match="does not come before"):
        module.graph.lint()
    module.graph.placeholder("a-b")
    with pytest.raises(ValueError, match="cannot be the name"):
        module.recompile()


def test_a_dataclass_is_rebuilt():
    box = dataclasses.make_dataclass("Box", ["value"])
    results = [t.fx.symbolic_trace(lambda x: box(x + 1))(t.ones(1)) for t in (taper, torch)]
    assert [(type(result), result.value.item()) for result in results] == [(box, 2)] * 2


def test_a_graph_holds_a_range_of_the_profiler():
    def observe(t):
        graph = t.fx.Graph()
        x = t.fx.Proxy(graph.placeholder("x"))
        handle = t.fx.Proxy(graph.call_function(t.ops.profiler._record_function_enter, ("part",)))
        inside = x.exp()
        t.ops.profiler._record_function_exit(handle)
        graph.output(inside.sin().node)
        module = t.fx.GraphModule(t.nn.Module(), graph)
        with t.profiler.profile() as profile:
            module(t.ones(2))
        parents = {event.name: event.cpu_parent and event.cpu_parent.name for event in profile.events()}
        return outline(graph), parents["aten::exp"], parents["aten::sin"]

    assert observe(taper) == observe(torch)
    with pytest.raises(TypeError, match="not a str"):
        taper.ops.profiler._record_function_exit("part")
