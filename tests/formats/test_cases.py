"""The tiny programs of cases.py, each a way in which a loader can be silently wrong."""

import copy
import itertools

import pytest
import torch
from torch.utils import _pytree as pytree

import taper
from cases import CASES, assert_same
from oracle import to_taper, to_torch

# PyTorch refuses to decompose a program that mutates a constant.
FORMS = [(name, form) for name in CASES for form in ("default", "decomposed")]
FORMS.remove(("constant_mutation", "decomposed"))


@pytest.mark.filterwarnings("ignore:.*training mode")
@pytest.mark.parametrize(("name", "form"), FORMS)
def test_case(name, form, tmp_path):
    module, args, kwargs, dynamic_shapes, further = CASES[name]()
    exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    torch.export.save(exported.run_decompositions() if form == "decomposed" else exported, tmp_path / "m.pt2")
    taper.load(tmp_path / "m.pt2").save(tmp_path / "m.taper")
    for file, optimize in itertools.product(("m.pt2", "m.taper"), (False, True)):
        program, eager = taper.load(tmp_path / file, optimize=optimize), CASES[name]()[0]
        history = []
        for call in [(args, kwargs), *further]:
            ours, theirs = to_taper(call), copy.deepcopy(call)
            result = program(*ours[0], **ours[1])
            with torch.no_grad():
                expected = eager(*theirs[0], **theirs[1])
            history.append((result, pytree.tree_map_only(torch.Tensor, torch.clone, expected)))
            assert_same(to_torch(ours), theirs)
            state = to_torch(program.state_dict())
            assert_same({key: state[key] for key in eager.state_dict()}, dict(eager.state_dict()))
        for result, expected in history:  # Compared last, as a later call must not change them.
            assert_same(to_torch(result), expected)
