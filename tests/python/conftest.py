import os

import pytest
import torch

# Every graph is verified after every pass, here and in the processes that the tests start.
os.environ.setdefault("TAPER_VERIFY_GRAPHS", "1")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Runs the test in an empty folder, with PyTorch's generator seeded."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
