"""What a device test may do to its GPU, the same way on a real one and on the mock."""

import contextlib

import torch


class RealGpu:
    device = torch.device("cuda")

    def on_gpu(self, tensor):
        return tensor.detach().to(self.device, copy=True)

    def on_host(self, tensor):
        return tensor.detach().to("cpu", copy=True)

    @contextlib.contextmanager
    def new_stream(self):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield
        torch.cuda.current_stream().wait_stream(stream)

    @contextlib.contextmanager
    def capture(self):
        """Gives the function that replays what the block launched."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph.replay

    @contextlib.contextmanager
    def busy(self):
        """What the block launches waits behind other work."""
        torch.cuda._sleep(200_000_000)
        yield


class MockGpu:
    device = torch.device("cpu")

    def __init__(self, machine, cleanup):
        self._cleanup = cleanup
        self.new_stream = machine.new_stream
        self._machine = machine
        self.busy = machine.busy

    @contextlib.contextmanager
    def capture(self):
        from tests.mock_device import memory

        with memory.GraphPool() as self._pool, self._machine.capture() as replay:
            yield replay

    def on_gpu(self, tensor):
        from tests.mock_device import memory

        return memory.put(tensor.detach().clone(), 0)

    def on_host(self, tensor):
        from tests.mock_device import memory

        if self._cleanup is not None:  # From now on, what is made beside it is on the host too.
            self._cleanup.enter_context(memory.Inheritance())
            self._cleanup = None
        return memory.put(tensor.detach().clone(), memory.HOST)
