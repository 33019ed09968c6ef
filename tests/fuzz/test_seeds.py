"""The fuzzers' first inputs keep up with the operators' schemas."""

import json

import seeds


def test_each_packed_operator_has_a_seed_that_runs():
    for name, arguments in seeds.packed_calls():
        assert seeds.own(name, *arguments) is not None
    seeded = {json.loads(call)["op"] for call in seeds.calls()}
    assert seeded >= {f"taper::{name}" for name, _ in seeds.packed_calls()}
