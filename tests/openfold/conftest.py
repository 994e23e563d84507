import importlib

import pytest

import opkiln.openfold


@pytest.fixture
def extension():
    opkiln.openfold.enable()
    return importlib.import_module("attn_core_inplace_cuda")
