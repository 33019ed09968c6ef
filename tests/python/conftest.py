import pytest
import torch


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Runs the test in an empty folder, with PyTorch's generator seeded."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
