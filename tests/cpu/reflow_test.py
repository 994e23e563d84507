"""Reflow's two ops, called as ZeRO-3 calls them. tests/workflows trains with them."""

import contextlib
import importlib.util
import inspect
import mmap
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from opkiln import _cpu, _native
from opkiln.deepspeed._ops import reflow_cpu_adam as adam
from opkiln.deepspeed._ops import reflow_cpu_lion as lion
from opkiln.deepspeed._ops._reflow import huge_pages
from tests.support import processes, references

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
RULES = pytest.mark.parametrize("rule", ["Adam", "AdamW", "Lion"])
LR, BETAS, EPS, DECAY, SCALE = 0.01, (0.83, 0.97), 1e-5, 0.1, 8.0
TILE = 16384


class Problem:
    """One flat parameter, and an optimizer for it. The tensors start `offset` into their memory."""

    def __init__(self, rule, size, dtype=torch.bfloat16, offset=0, threads=-1):
        self.rule, self.id = rule, id(self)
        generator = torch.Generator().manual_seed(size)
        self.param, grad = torch.randn(2, size + offset, generator=generator)[:, offset:]
        self.grad = (grad * SCALE).to(dtype)
        self.state = list(torch.zeros(1 if rule == "Lion" else 2, size + offset)[:, offset:])
        self.early = torch.full([size + offset + 1], 7.0, dtype=dtype)[offset:-1]
        if rule == "Lion":
            lion.reflow_create_lion(self.id, num_threads=threads)
        else:
            adam.reflow_create_adam(self.id, adamw_mode=rule == "AdamW", num_threads=threads)

    def _call(self, which, step, part, *more, **options):
        op, name = (lion, "lion") if self.rule == "Lion" else (adam, "adam")
        numbers = (LR, *BETAS, DECAY) if op is lion else (LR, *BETAS, EPS, DECAY, True)
        tensors = [tensor[part] for tensor in (self.param, self.grad, *self.state, *more)]
        function = getattr(op, f"reflow_{name}_update_{which}_halfgrad")
        assert function(self.id, step, *numbers, *tensors, SCALE, **options) == 0

    def preview(self, step=1, part=slice(None), **options):
        self._call("params", step, part, self.early, **options)

    def commit(self, step=1, part=slice(None), **options):
        self._call("state", step, part, **options)

    def queued(self, destination, stream, chunk, parts):
        work = (lion if self.rule == "Lion" else adam).ReadyWork(destination, stream, chunk)
        for part in parts:
            self.preview(part=part, ready_work=work, destination_offset=part.start)
        return work

    def snapshot(self):
        return torch.cat([self.param, self.grad.float(), *self.state])


@pytest.fixture
def four_cores(monkeypatch):
    """The ops start a thread for each core that the caller may use, and CI has only two."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4)))


@pytest.mark.parametrize(("op", "name"), [(adam, "adam"), (lion, "lion")], ids=["adam", "lion"])
def test_the_names_and_defaults_are_those_of_deepspeeds_bindings(op, name):
    package = Path(importlib.util.find_spec("deepspeed").origin).parent
    source = (package / f"ops/csrc/{name}/reflow_cpu_{name}_bindings.cpp").read_text()
    bound = dict(re.findall(r'm\.def\("(\w+)"(.*?);', source, re.DOTALL))
    assert {*bound, "ReadyWork"} == set(op.__all__)
    constants = {"": inspect.Parameter.empty, "true": True, "false": False, "nullptr": None}
    for function, text in bound.items():
        if arguments := re.findall(r'arg\("(\w+)"\)(?: = ([\w.-]+))?', text):
            expected = [(a, constants[b] if b in constants else float(b)) for a, b in arguments]
            ours = inspect.signature(getattr(op, function)).parameters.values()
            assert [(each.name, each.default) for each in ours] == expected


@RULES
@HALVES
def test_steps_follow_the_rule_and_the_early_weights_are_the_committed_ones(
    rule, dtype, four_cores
):
    problem = Problem(rule, 9 * TILE + 77, dtype, offset=3)
    expected = problem.param.double()
    options = {"lr": LR, "betas": BETAS, "weight_decay": DECAY}
    reference = references.BY_NAME[rule](
        [expected], **options | ({} if rule == "Lion" else {"eps": EPS})
    )
    torch.manual_seed(0)  # No sum of these gradients is so near zero that Lion's sign is in doubt.
    for step in range(1, 4):
        problem.grad = (torch.randint(1, 200, expected.shape) * (-1) ** step / 8).to(dtype)
        expected.grad = problem.grad.double() / SCALE
        reference.step()
        before = problem.snapshot()
        problem.preview(step)
        assert torch.equal(problem.snapshot(), before)
        problem.commit(step)
        assert torch.equal(problem.early, problem.param.to(dtype))
    torch.testing.assert_close(problem.param.double(), expected, rtol=0, atol=2e-6)
    for name, actual in zip(("exp_avg", "exp_avg_sq"), problem.state, strict=False):
        wanted = reference.state[expected][name]
        torch.testing.assert_close(actual.double(), wanted, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("rule", ["Adam", "Lion"])
@HALVES
def test_the_passes_agree_on_any_bits_and_every_instruction_set(monkeypatch, rule, dtype):
    """Denormals, infinities and overflows. Only which NaN comes out may differ."""
    results = []
    for name in _native.cpu_instruction_sets():
        monkeypatch.setattr(_cpu, "BEST", _cpu.Cpu(name))
        torch.manual_seed(0)
        problem = Problem(rule, 50_000, dtype)
        for tensor in (problem.param, problem.grad, *problem.state):
            tensor.view(torch.uint8).random_()
        problem.state[-1].abs_()
        problem.preview(5)
        problem.commit(5)
        results += problem.early, problem.param.to(dtype)
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [0, 1, 31, 64, 95, 129, TILE + 1])
def test_every_alignment_is_written_to_its_ends_and_no_further(size):
    for offset in range(33):
        problem = Problem("AdamW", size, offset=offset)
        problem.preview()
        problem.commit()
        around = torch.empty(0, dtype=torch.bfloat16).set_(problem.early.untyped_storage())
        assert torch.equal(problem.early, problem.param.bfloat16())
        assert (around[:offset] == 7).all()
        assert around[-1] == 7


def test_maximizing_is_minimizing_with_the_gradient_negated():
    up, down = Problem("Adam", 100), Problem("Adam", 100)
    down.grad.neg_()
    for problem, maximize in (up, True), (down, False):
        problem.preview(maximize=maximize)
        problem.commit(maximize=maximize)
    assert torch.equal(up.early, down.early)
    assert torch.equal(up.param, down.param)


@pytest.mark.parametrize("rule", ["AdamW", "Lion"])
def test_skipping_the_increment_keeps_the_last_commits_numbers(monkeypatch, rule):
    whole, halved = Problem(rule, 100), Problem(rule, 100)
    whole.commit(3)
    halved.commit(3, slice(50))
    monkeypatch.setattr(sys.modules[__name__], "LR", 1.0)
    halved.commit(9, slice(50, None), skip_increment_step=True)
    assert torch.equal(halved.snapshot(), whole.snapshot())


def test_inputs_may_have_any_layout_and_outputs_any_shape():
    plain, odd = Problem("AdamW", 60), Problem("AdamW", 60)
    odd.grad = odd.grad.repeat_interleave(2)[::2]
    odd.state[0], odd.early = odd.state[0].view(6, 10), odd.early.view(3, 20)
    for problem in (plain, odd):
        problem.preview()
        problem.commit()
    assert torch.equal(odd.early.flatten(), plain.early)
    assert torch.equal(odd.param, plain.param)


def test_autograd_hears_only_of_what_each_pass_writes():
    problem = Problem("Lion", 10)
    problem.param, problem.state = problem.param.clone(), [torch.zeros(10)]
    tensors = problem.param, problem.grad, *problem.state, problem.early
    problem.preview()
    assert [tensor._version for tensor in tensors] == [0, 0, 0, 1]
    problem.commit()
    assert [tensor._version for tensor in tensors] == [1, 0, 1, 1]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("param", lambda p: p.param.bfloat16(), "params_fp32 must be torch.float32"),
        ("grad", lambda p: p.grad.float(), "grads must be torch.float16 or torch.bfloat16"),
        ("grad", lambda p: p.grad[1:], "grads must have 64 elements"),
        ("grad", lambda p: p.grad.to("meta"), "grads must be on the CPU"),
        (
            "state",
            lambda p: [p.state[0], p.state[1].bfloat16()],
            "exp_avg_sq must be torch.float32",
        ),
        ("early", lambda p: p.early.half(), "half_params must be torch.bfloat16"),
        ("early", lambda p: p.early.repeat(2)[::2], "half_params is written in place"),
        ("early", lambda p: p.grad, "share memory"),
        ("id", lambda p: -1, "call reflow_create_adam first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named_and_nothing_is_written(name, spoil, message):
    problem = Problem("Adam", 64)
    early = problem.early
    setattr(problem, name, spoil(problem))
    with pytest.raises((TypeError, ValueError), match=message):
        problem.preview()
    assert (early == 7).all()


def test_a_commit_asks_for_the_huge_pages_that_fit_in_each_buffer(monkeypatch):
    asked, page = [], 2**21
    monkeypatch.setattr(huge_pages, "_madvise", lambda *arguments: asked.append(arguments))
    Problem("Lion", 1000).commit()
    assert asked == []
    problem = Problem("Lion", page)
    problem.commit(part=slice(5))
    tensors = problem.param, problem.grad, *problem.state
    for tensor, (begin, size, advice) in zip(tensors, asked, strict=True):
        first, length = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        assert (begin % page, size % page, advice) == (0, 0, mmap.MADV_HUGEPAGE)
        assert 0 <= begin - first < page
        assert 0 <= first + length - (begin + size) < page


def test_a_destroyed_optimizer_is_forgotten():
    problem = Problem("Lion", 4)
    lion.reflow_destroy_lion(problem.id)
    with pytest.raises(ValueError, match="call reflow_create_lion first"):
        problem.commit()


@HALVES
def test_a_sum_of_gradients_is_rounded_once(dtype, four_cores):
    total, term = torch.randn(2, 9 * TILE + 5).to(dtype)
    expected = (total.double() + term.double()).to(dtype)
    assert adam.reflow_bf16_accumulate(dst=total, src=term) == 0
    assert torch.equal(total, expected)
    with pytest.raises(TypeError, match=f"src must be {dtype}"):
        adam.reflow_bf16_accumulate(total, term.float())


def test_threads_share_an_optimizer_with_different_steps(four_cores):
    alone, shared = Problem("AdamW", 24 * TILE), Problem("AdamW", 24 * TILE)

    def train(problem, worker):
        part = slice(worker * 6 * TILE, (worker + 1) * 6 * TILE)
        for step in range(1 + worker, 20):
            problem.preview(step, part)
            problem.commit(step, part)

    for worker in range(4):
        train(alone, worker)
    with ThreadPoolExecutor(4) as workers:
        list(workers.map(train, [shared] * 4, range(4)))
    assert torch.equal(shared.snapshot(), alone.snapshot())
    assert torch.equal(shared.early, alone.early)


@pytest.mark.parametrize("call", ["preview", "commit", "run", "accumulate"])
def test_python_runs_during_a_call(call):
    size = 2**23
    problem = Problem("Lion", size, threads=1)
    actions = {
        "preview": problem.preview,
        "commit": problem.commit,
        "run": lambda: problem.queued(problem.grad.clone(), None, size, [slice(0, size)]).run(
            lambda: None
        ),
        "accumulate": lambda: adam.reflow_bf16_accumulate(problem.early, problem.grad.fill_(1)),
    }
    written = problem.param if call == "commit" else problem.early
    values, interval, midway = written.view(torch.int16).numpy(), sys.getswitchinterval(), False
    sys.setswitchinterval(1e-4)
    try:
        for _ in range(200):
            written.zero_()
            calling = threading.Thread(target=actions[call])
            calling.start()
            while calling.is_alive() and not midway:
                midway = values[1] != 0 and values[-1] == 0
            calling.join()
            if midway:
                break
    finally:
        sys.setswitchinterval(interval)
    assert midway


def helpers():
    found = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # An earlier test's thread may be ending.
            if (task / "comm").read_text() == "opkiln team\n":
                found.add(int(task.name))
    return found


def test_a_workers_helpers_follow_it_from_core_to_core_and_end_with_it(monkeypatch):
    cores_of, others = os.sched_getaffinity, helpers()
    cores = sorted(cores_of(0))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4)))

    def work(mask, threads):
        os.sched_setaffinity(0, mask)
        Problem("Lion", 8 * TILE, threads=threads).commit()
        return [cores_of(each) for each in helpers() - others]

    with ThreadPoolExecutor(1) as worker:
        for mask, threads, count in ({cores[0]}, 1, 0), ({cores[0]}, 2, 1), ({cores[-1]}, 9, 3):
            assert worker.submit(work, mask, threads).result() == [mask] * count
        started = helpers() - others
    # Python's join returns a moment before the thread has ended.
    deadline = time.monotonic() + 60
    while any(Path(f"/proc/self/task/{each}").exists() for each in started):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_forked_child_has_helpers_of_its_own_and_can_exit():
    child = processes.python("""
        import os, sys, torch
        from opkiln.deepspeed._ops.reflow_cpu_adam import reflow_bf16_accumulate
        os.sched_getaffinity, torch.get_num_threads = lambda _: range(3), lambda: 3
        torch.set_num_threads(1)  # torch's own threads do not survive a fork.
        total, term = torch.ones(2, 2**17, dtype=torch.bfloat16)
        reflow_bf16_accumulate(total, term)
        if os.fork() == 0:
            reflow_bf16_accumulate(total, term)
            print(len(os.listdir("/proc/self/task")), total.min().item())
            sys.exit()
        print(os.wait()[1])
    """)
    assert child.stdout.split() == ["3", "3.0", "0"]


@pytest.mark.launches_nothing
@pytest.mark.parametrize("rule", ["AdamW", "Lion"])
@pytest.mark.parametrize("chunk", [1000, 3 * TILE + 1, 2**30])
def test_ready_work_copies_each_range_behind_the_work_on_its_stream(gpu, four_cores, rule, chunk):
    size, is_real = 20 * TILE, gpu.device.type != "cpu"
    problem = Problem(rule, size)
    problem.early = problem.early.pin_memory() if is_real else problem.early
    weights = torch.zeros(size, dtype=torch.bfloat16, device=gpu.device)
    stream = torch.cuda.Stream() if is_real else None
    if is_real:  # A copy on any other stream would come before this fill.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), gpu.busy():
            weights.fill_(0)
    groups = [[slice(5, 9 * TILE), slice(9 * TILE, 9 * TILE)], [], [slice(10 * TILE, size - 1)]]
    first, *later = (problem.queued(weights, stream, chunk, parts) for parts in groups)
    assert (problem.early == 7).all()

    first.run(lambda: later.pop(0) if later else None)
    problem.commit()
    if is_real:
        assert torch.cuda.current_stream() != stream
        torch.cuda.synchronize()
    expected = problem.param.bfloat16()
    expected[:5] = expected[9 * TILE : 10 * TILE] = expected[-1] = 0
    assert torch.equal(weights.cpu(), expected)


@pytest.fixture
def ready():
    """A problem with one thread, its destination, and work that takes it in four chunks."""
    problem = Problem("Lion", 32 * TILE, threads=1)
    weights = torch.zeros_like(problem.early)
    return problem, weights, problem.queued(weights, None, 8 * TILE, [slice(0, 32 * TILE)])


def test_work_that_is_cancelled_from_another_thread_stops(ready):
    problem, weights, work = ready
    successor = problem.queued(other := torch.zeros_like(weights), None, TILE, [slice(0, TILE)])

    def take_next():
        with ThreadPoolExecutor(1) as elsewhere:
            elsewhere.submit(work.cancel).result()
        return successor

    work.run(take_next)
    assert torch.equal(weights[: 8 * TILE], problem.early[: 8 * TILE])
    assert not weights[8 * TILE :].any()
    assert not other.any()
    assert problem.early[-1] == 7


def test_work_that_is_cancelled_first_does_nothing(ready):
    problem, _, work = ready
    work.cancel()
    work.run(pytest.fail)
    assert (problem.early == 7).all()


def test_an_error_in_take_next_stops_the_run_and_is_raised(ready):
    _, weights, work = ready
    with pytest.raises(ZeroDivisionError):
        work.run(lambda: 1 / 0)
    assert not weights[8 * TILE :].any()


def test_work_keeps_its_tensors_and_take_next_may_call_the_op(four_cores):
    size, weights = 32 * TILE, torch.zeros(32 * TILE, dtype=torch.bfloat16)
    work = Problem("AdamW", size).queued(weights, None, TILE, [slice(0, size)])
    twin = Problem("AdamW", size)
    work.run(twin.preview)
    assert torch.equal(weights, twin.early)


def test_ready_work_refuses_what_does_not_fit(ready):
    problem, weights, work = ready
    with pytest.raises(ValueError, match="do not fit in a destination"):
        problem.preview(ready_work=work, destination_offset=1)
    with pytest.raises(TypeError, match=r"half_params must be torch.float16, like the destination"):
        problem.preview(ready_work=lion.ReadyWork(weights.half(), None, 1))
    with pytest.raises(ValueError, match="chunk_elems must be at least 1"):
        lion.ReadyWork(weights, None, 0)
    with pytest.raises(ValueError, match="destination must be contiguous"):
        lion.ReadyWork(weights[::2], None, 1)
    with pytest.raises(ValueError, match="stream must be on meta"):
        lion.ReadyWork(weights.to("meta"), None, 1)
    work.run(lambda: None)
    for again in (lambda: work.run(lambda: None), lambda: problem.preview(ready_work=work)):
        with pytest.raises(RuntimeError, match="already started"):
            again()
