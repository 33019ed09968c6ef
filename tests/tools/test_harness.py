"""The helpers that make the tests faster do not change what the tests see."""

import collections

import pytest
import torch
from torch.utils import _pytree as pytree

import trees
from export_cache import cached_archive
from oracle import save

Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    "tree",
    [
        None,
        (),
        ([1, (2.5, None)], {"b": "text", "a": [torch.float32]}),
        [Pair(1, [2]), collections.OrderedDict(z=3), torch.Size([4, 5]), torch.ones(2).max(0), slice(1)],
    ],
)
def test_trees_are_walked_as_pytorch_walks_them(tree):
    assert trees.tree_leaves(tree) == pytree.tree_leaves(tree)
    assert repr(trees.tree_map(str, tree)) == repr(pytree.tree_map(str, tree))
    assert repr(trees.tree_map_only(int, hex, tree)) == repr(pytree.tree_map_only(int, hex, tree))


def test_a_cached_archive_is_the_one_that_pytorch_wrote_until_anything_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TAPER_TEST_EXPORTS", str(tmp_path / "cache"))
    module, inputs = torch.nn.Linear(300, 200), (torch.ones(300),)
    path, source = tmp_path / "m.pt2", tmp_path / "source.py"
    source.write_text("first")
    exports = []

    def archive():
        def write():
            exports.append(save(path, module, *inputs))

        return cached_archive("a/b", module, inputs, path, write, [source]).read_bytes()

    written = archive()
    assert archive() == written and len(exports) == 1
    (entry,) = (tmp_path / "cache").iterdir()
    assert entry.stat().st_size < len(written) / 10

    module.weight.data[0, 0] += 1
    assert archive() != written and len(exports) == 2
    source.write_text("second")
    archive()
    assert len(exports) == 3
    monkeypatch.setenv("TAPER_TEST_EXPORTS", "")
    archive()
    assert len(exports) == 4
