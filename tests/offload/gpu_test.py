"""Tensors on a GPU go to a file and back through staging, in their stream's order."""

import pytest
import torch

from opkiln.deepspeed._ops.async_io import aio_handle

pytestmark = [pytest.mark.usefixtures("engine"), pytest.mark.launches_nothing]


def stored(path, like, offset=0):
    return torch.frombuffer(bytearray(path.read_bytes()[offset:]), dtype=like.dtype).view(
        like.shape
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "offset"), [((7, 3), 0), ((4096, 1024), 512), ((3001, 999), 5)])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_round_trip(gpu, tmp_path, dtype, shape, offset, is_async):
    handle, values, path = aio_handle(queue_depth=2), torch.randn(shape).to(dtype), tmp_path / "x"
    for turn in (lambda x: x, torch.t):
        back = gpu.on_gpu(torch.zeros_like(values))
        handle.pwrite(turn(gpu.on_gpu(values)), path, not is_async, is_async, offset)
        handle.pread(turn(back), path, not is_async, is_async, offset)
        handle.wait()
        assert torch.equal(stored(path, turn(values), offset), turn(values))
        assert torch.equal(back.cpu(), values)
    assert handle._queue._stagings


def test_a_write_takes_its_place_in_the_stream(gpu, tmp_path):
    handle, tensor = aio_handle(queue_depth=2), gpu.on_gpu(torch.zeros(3 << 20))
    with gpu.new_stream(), gpu.busy():
        tensor.fill_(1)
        handle.async_pwrite(tensor, tmp_path / "values")
        tensor.fill_(2)
    handle.wait()
    assert stored(tmp_path / "values", tensor).unique().tolist() == [1]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_read_follows_what_the_stream_has_queued(gpu, tmp_path, is_async):
    handle, tensor = aio_handle(queue_depth=2), gpu.on_gpu(torch.zeros(3 << 20))
    (tmp_path / "values").write_bytes(torch.full(tensor.shape, 5.0).numpy().tobytes())
    handle.sync_pread(tensor.clone(), tmp_path / "values")  # Pinning its staging would synchronise.
    with gpu.new_stream(), gpu.busy():
        earlier = tensor.fill_(1).clone()
        handle.pread(tensor, tmp_path / "values", False, is_async)
        handle.wait()
        later = tensor.clone()
    assert (earlier.unique().tolist(), later.unique().tolist()) == ([1], [5])


@pytest.mark.real_gpu
@pytest.mark.parametrize("is_async", [False, True])
def test_a_read_into_a_strided_tensor_has_ended_for_every_stream(
    gpu, tmp_path, monkeypatch, is_async
):
    handle, values, copy = aio_handle(), torch.randn(7, 3), torch.Tensor.copy_
    (tmp_path / "values").write_bytes(values.numpy().tobytes())
    back = gpu.on_gpu(torch.zeros(3, 7))

    def scatter_late(destination, source):
        """Takes the same two steps as torch, on a GPU that is slow to start the second."""
        temporary = source.to(destination.device)
        torch.cuda._sleep(10**8)
        return copy(destination, temporary)

    with monkeypatch.context() as patch, torch.cuda.stream(torch.cuda.Stream()):
        handle.sync_pread(back.clone().t(), tmp_path / "values")  # Loading a kernel synchronises.
        patch.setattr(torch.Tensor, "copy_", scatter_late)
        handle.pread(back.t(), tmp_path / "values", False, is_async)
        handle.wait()
    assert torch.equal(back.cpu().t(), values)


@pytest.mark.real_gpu
def test_torchs_pinned_memory_needs_no_staging(gpu, tmp_path):
    handle, values = aio_handle(), torch.randn(1 << 20).pin_memory()
    back = torch.zeros_like(values).pin_memory()
    assert handle.is_pinned(values[5:])
    assert not handle.is_pinned(gpu.on_gpu(values))
    handle.async_pwrite(values, tmp_path / "values")
    handle.async_pread(back, tmp_path / "values")
    assert (handle.wait(), handle._queue._stagings) == (2, {})
    assert torch.equal(back, values)


@pytest.mark.real_gpu
def test_more_than_two_gigabytes_take_little_memory(gpu, tmp_path):
    handle, values = aio_handle(), torch.randn(2**29 + 3, device=gpu.device)
    back = torch.zeros_like(values)
    torch.cuda.reset_peak_memory_stats()
    handle.async_pwrite(values, tmp_path / "values")
    handle.async_pread(back, tmp_path / "values")
    handle.wait()
    (tmp_path / "values").unlink()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.equal(back, values)
