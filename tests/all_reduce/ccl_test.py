"""DeepSpeed's `ccl` backend on three ranks, with neither oneCCL nor a compiler."""

from unittest import mock

import pytest
import torch
import torch._dynamo  # Or each forked rank would.
from torch import distributed

import opkiln.deepspeed
from tests.support.forked_ranks import segments, start

opkiln.deepspeed.enable()
from deepspeed import comm, get_accelerator  # noqa: E402

SUM, MAX = comm.ReduceOp.SUM, comm.ReduceOp.MAX


@pytest.fixture
def on_three_ranks(tmp_path, monkeypatch):
    """The accelerator's choice is the one that it makes beside oneCCL's bindings."""
    monkeypatch.setattr(get_accelerator(), "_communication_backend_name", "ccl")
    monkeypatch.setattr("torch.utils.cpp_extension.load", None)

    def run(work):
        def through_deepspeed(rank):
            comm.init_distributed(dist_init_required=False)
            assert comm.comm.cdb.name == "ccl"
            work(rank)
            comm.barrier()
            return True

        assert start(tmp_path, 3, through_deepspeed, seconds=60)() == [True] * 3

    return run


def after(collective, value, *args, dtype=torch.float32, **kwargs):
    tensor = torch.full([5], value, dtype=dtype)
    handle = collective(tensor, *args, **kwargs)
    if kwargs.get("async_op"):
        handle.wait()
    (result,) = tensor.unique().tolist()
    return result


def test_sums_of_floats_go_through_shared_memory(on_three_ranks):
    def work(rank):
        assert after(comm.all_reduce, rank + 1) == 6
        assert segments()
        assert comm.all_reduce(torch.ones(1), async_op=True).is_completed()
        with mock.patch.object(distributed, "all_reduce", side_effect=AssertionError):
            for dtype in (torch.float32, torch.bfloat16, torch.float16):
                assert after(comm.all_reduce, rank + 1, dtype=dtype, async_op=True) == 6
                assert after(comm.inference_all_reduce, rank + 1, dtype=dtype) == 6
            assert after(comm.all_reduce, rank + 1, group=distributed.group.WORLD) == 6

    on_three_ranks(work)


def test_other_dtypes_and_operators(on_three_ranks):
    def work(rank):
        assert after(comm.all_reduce, rank + 1, MAX) == 3
        assert after(comm.all_reduce, rank + 2, comm.ReduceOp.PRODUCT, dtype=torch.int64) == 24
        assert after(comm.all_reduce, 1 + 2.0**-40, dtype=torch.float64) == 3 + 3 * 2.0**-40
        assert after(comm.broadcast, rank, 2, dtype=torch.int32) == 2

    on_three_ranks(work)


def test_a_smaller_group_leaves_the_other_rank_out(on_three_ranks):
    def work(rank):
        group = comm.new_group([1, 2])
        if rank > 0:
            assert after(comm.all_reduce, rank, group=group) == 3
            assert after(comm.inference_all_reduce, rank, group=group) == 3
            assert after(comm.broadcast, rank, 2, group=group, async_op=True) == 2
            comm.barrier(group)

    on_three_ranks(work)


def test_a_compiled_sum_keeps_to_its_group(on_three_ranks):
    def work(rank):
        group = [comm.new_group(each) for each in ([0], [1, 2])][rank > 0]

        def twice_summed(x):
            x = x + 1
            comm.inference_all_reduce(x, group=group)
            comm.all_reduce(x, group=group)
            return x

        summed = torch.compile(twice_summed, backend="eager")(torch.tensor([float(rank)]))
        assert summed == (10 if rank else 1)

    on_three_ranks(work)


def test_the_collectives_that_are_left_to_torch(on_three_ranks):
    def work(rank):
        parts = [torch.zeros(100_000) for _ in range(3)]
        handle = comm.all_gather(parts, torch.full([100_000], rank + 1.0), async_op=True)
        assert isinstance(handle, distributed.Work)
        handle.wait()
        assert [part[-1].item() for part in parts] == [1, 2, 3]
        comm.scatter(mine := torch.zeros(100_000), parts if rank == 0 else None)
        assert mine[0] == rank + 1

    on_three_ranks(work)


def test_the_ops_own_functions(on_three_ranks):
    def work(rank):
        op, everyone = comm.comm.cdb.ccl_comm_op, [0, 1, 2]
        assert (op.get_rank(0), op.get_world_size(0)) == (rank, 3)
        assert after(op.all_reduce_caching, rank, SUM, "key", everyone, False) == 3
        assert after(op.inference_all_reduce, rank, MAX) == 2
        with pytest.raises(RuntimeError, match="Nothing was written"):
            op.all_reduce(torch.ones(rank + 1), SUM, everyone, False)
        with pytest.raises(ValueError, match=r"no process group of the ranks \[0, 2\]"):
            op.barrier([0, 2], False)
        with pytest.raises(ValueError, match="src must be an index"):
            op.broadcast(torch.ones(1), 3, everyone, False)
        with pytest.raises(ValueError, match=f"is rank {rank} of 3, not 0 of 2"):
            op.initialize(2, 0, torch.ones(1))
        assert after(comm.all_reduce, rank) == 3

    on_three_ranks(work)
