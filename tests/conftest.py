import gc
import os

import pytest
import torch

# Every graph is verified after every pass, here and in the processes that the tests start.
os.environ.setdefault("TAPER_VERIFY_GRAPHS", "1")
# The tests' tensors are small, and taper.compile would otherwise leave them to eager mode.
os.environ.setdefault("TAPER_COMPILE_ALL", "1")
# The assertions of these helpers then show their values, as those of a test file do.
pytest.register_assert_rewrite("model_gradients", "operator_checks", "random_graph_checks")


def pytest_collection(session):
    """PyTorch makes many small objects, and the garbage collector would search them far too often."""
    gc.set_threshold(20_000, 5, 10)


def pytest_collection_finish(session):
    """What has been imported by now lives until the end, so the garbage collector need not search it."""
    gc.freeze()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Runs the test in an empty folder, with PyTorch's generator seeded."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
