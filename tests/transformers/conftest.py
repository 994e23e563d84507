from unittest import mock

import pytest
import torch

from opkiln.ops import _flash


@pytest.fixture
def place(gpu, put):
    """The device and dtype of a model. On the host, float32 shows the smallest of differences."""
    return (gpu.device, torch.float16) if put == gpu.on_gpu else ("cpu", torch.float32)


@pytest.fixture
def calls(monkeypatch):
    """Gives a function that lists the keyword arguments of each call of the kernels so far."""
    spy = mock.Mock(wraps=_flash.attention)
    monkeypatch.setattr(_flash, "attention", spy)
    return lambda: [call.kwargs for call in spy.call_args_list]
