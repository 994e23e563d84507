"""DeepSpeed may compile nothing, and the process group that an engine starts ends with its file."""

import pytest
import torch

import opkiln.deepspeed
from tests.workflows import watching

opkiln.deepspeed.enable()


@pytest.fixture(autouse=True, scope="module")
def _alone():
    import deepspeed

    with watching.no_compiler():
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    deepspeed.comm.comm.cdb = None
