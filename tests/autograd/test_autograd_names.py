"""The parts of `autograd` that tutorials use: the nodes of the graph, Variable and the older profiler."""

import torch

import taper


def test_next_functions_lead_to_the_leaves():
    def shape_of(node):
        inputs = [(source and shape_of(source), index) for source, index in node.next_functions]
        return inputs or node.name().rpartition(":")[2]

    def observe(t):
        x = t.ones(2, requires_grad=True)
        sine = x.sin()
        y = (1 + 2 * sine + 1) * sine.unbind()[0].exp()
        first, second = (sine * sine).grad_fn.next_functions
        return shape_of(y.grad_fn), first == second, len({first[0], sine.grad_fn, y.grad_fn})

    assert observe(taper) == observe(torch)


def test_a_variable_is_a_new_leaf_over_the_same_memory():
    def observe(t):
        source = t.ones(2, requires_grad=True) * 2
        plain, tracked = t.autograd.Variable(source), t.autograd.Variable(source, requires_grad=True)
        facts = [(x.is_leaf, x.requires_grad, x.data_ptr() == source.data_ptr()) for x in (plain, tracked)]
        return facts, isinstance(source, t.autograd.Variable), isinstance(1, t.autograd.Variable)

    assert observe(taper) == observe(torch)


def test_the_older_profiler():
    def observe(t):
        profiler = t.autograd.profiler
        with profiler.profile(use_cuda=False, record_shapes=True) as result, profiler.record_function("part"):
            t.ones(2).exp().exp()
        with profiler.profile(enabled=False) as nothing:
            pass
        counts = {event.key: event.count for event in result.key_averages()}
        texts = str(result), result.table(sort_by="self_cpu_time_total"), str(result.function_events)
        totals = result.self_cpu_time_total > 0, result.total_average().count > 0
        return counts["aten::exp"], counts["part"], ["part" in text for text in texts], totals, nothing

    assert observe(taper) == observe(torch)
