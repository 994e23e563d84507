import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import opkiln.sdpa
from opkiln import _notices


@pytest.fixture
def enabled():
    """With only its math path allowed, torch behaves as on a card that has no fused attention."""
    _notices.say_once.cache_clear()
    torch.compiler.reset()
    opkiln.sdpa.enable()
    with sdpa_kernel(SDPBackend.MATH):
        yield
    opkiln.sdpa.disable()
