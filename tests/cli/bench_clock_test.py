"""The GPU's clocks, on a model of a host that feeds a bounded queue. No real time passes."""

import os
import time
from types import SimpleNamespace

import pytest
import torch

from opkiln.bench import _gpu, _gpu_time

QUEUE = 100
CYCLES_IN_A_SECOND = 1e9


class Machine:
    def __init__(self):
        self.now, self.spans = 0.0, [(0.0, 0.0)]

    def wait_until(self, moment):
        self.now = max(self.now, moment)

    def launch(self, on_host, on_gpu):
        if len(self.spans) >= QUEUE:
            self.wait_until(self.spans[-QUEUE][1])
        self.now += on_host
        start = max(self.now, self.spans[-1][1])
        self.spans.append((start, start + on_gpu))

    def synchronize(self):
        self.wait_until(self.spans[-1][1])

    def event(self, enable_timing):
        event = SimpleNamespace(
            record=lambda: setattr(event, "at", max(self.now, self.spans[-1][1])),
            query=lambda: event.at <= self.now,
            synchronize=lambda: self.wait_until(event.at),
            elapsed_time=lambda other: (other.at - event.at) * 1e3,
        )
        return event

    def work(self, launches, on_host, on_gpu):
        return lambda: [self.launch(on_host, on_gpu) for _ in range(launches)]


class Profile:
    """Reports each kernel twice, as if on two streams, and a call on the host that spans all."""

    def __init__(self, machine):
        self.machine, self.first = machine, len(machine.spans)
        self.profiler = self.kineto_results = self

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def events(self):
        kinds = torch.autograd.DeviceType
        spans = [(kinds.CUDA, *span) for span in self.machine.spans[self.first :] * 2]
        for kind, start, end in [(kinds.CPU, 0, 1e3), *spans]:
            yield SimpleNamespace(
                device_type=lambda kind=kind: kind,
                start_ns=lambda start=start: round(start * 1e9),
                duration_ns=lambda seconds=end - start: round(seconds * 1e9),
            )


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    for name, replacement in {
        "is_available": lambda: True,
        "synchronize": machine.synchronize,
        "Event": machine.event,
        "_sleep": lambda cycles: machine.launch(0, cycles / CYCLES_IN_A_SECOND),
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.profiler, "profile", lambda activities: Profile(machine))
    monkeypatch.setattr(time, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(_gpu_time, "_SECONDS_TO_DETACH", 0)
    monkeypatch.setattr(os, "environ", {})
    return machine


@pytest.mark.parametrize(("on_host", "on_gpu"), [(1e-5, 1e-3), (1e-3, 1e-5)])
def test_the_host_and_the_gpu_are_told_apart_however_long_the_loop(machine, on_host, on_gpu):
    gpu, work = _gpu.Gpu(repeats=50), machine.work(30, on_host, on_gpu)
    pair = pytest.approx((30 * max(on_host, on_gpu), 30 * on_host))
    assert gpu.seconds_of_calls(work) == [pair] * 50
    assert gpu.seconds_from_idle(work)[-1] == pytest.approx((30e-3 + 1e-5, 30 * on_host))
    assert gpu.seconds_on_gpu(work, 30 * on_host) == pytest.approx(30 * on_gpu)
    assert gpu.notes == []  # The profiler was not needed.


@pytest.mark.parametrize("cuda", ["13.0", "12.4", None])
@pytest.mark.parametrize("waits", [False, True])
def test_a_call_that_cannot_be_queued_whole_is_profiled(machine, monkeypatch, cuda, waits):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    launches = 3 if waits else 3 * QUEUE

    def work():
        for _ in range(launches):
            machine.launch(1e-3, 1e-5)
            if waits:
                machine.synchronize()

    gpu = _gpu.Gpu(repeats=1)
    assert gpu.seconds_on_gpu(work, launches * 1e-3) == pytest.approx(launches * 1e-5)
    if cuda == "13.0":
        assert (os.environ.get("TEARDOWN_CUPTI"), gpu.notes) == ("1", [])
    else:
        assert "TEARDOWN_CUPTI" not in os.environ
        assert "stays attached" in gpu.notes[0]
