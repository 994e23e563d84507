"""Each of the interpreter's checks fails on one of the wheel's kernels, once that is damaged."""

import re

import pytest
import torch

from opkiln import _native, ops
from tests.kernels import barriers
from tests.mock_device.interpreter import disassembly
from tests.mock_device.interpreter_tests import patching
from tests.mock_device.session import mock_gpus

KERNEL = "softmax_float32"
# A row takes several waves, which combine their results through LDS.
INPUT = torch.linspace(-95, 0, 4096)[None]


def softmax():
    return ops.softmax(INPUT, 1)


def norm_gradient():
    """There are enough rows for a block to store one's gradient, and go on to the next."""
    x, weight = (torch.ones(size).half().requires_grad_() for size in [(40, 2048), 2048])
    ops.rms_norm(x, 2048, weight).sum().backward()


def attention():
    return ops.evoformer_attention(
        *torch.linspace(0, 1, 3 * 16 * 32).view(3, 1, 1, 16, 1, 32).half()
    )


class Subject:
    """A kernel, and a call that launches it."""

    def __init__(self, architecture, kernel=KERNEL, call=softmax):
        self.architecture, self.kernel, self._call = architecture, kernel, call
        self.output = self.run()

    def run(self, image=None, seed=0):
        with mock_gpus(self.architecture, seed=seed, machine_code=True) as machine:
            interpret = machine.runner

            def run(launch, seed):
                if launch.kernel != self.kernel:
                    interpret(launch, seed)
                elif image is None:
                    self.image, self._execution = launch.image, interpret(launch, seed)
                else:
                    interpret(launch._replace(image=image), seed)

            machine.runner = run
            return self._call()

    def executed(self, pattern):
        found = [each for each, _ in self._execution.executed() if re.match(pattern, each.text)]
        assert found
        return found

    def fault_of(self, image, seed=0):
        try:
            self.run(image, seed)
        except _native.DriverError as error:
            return str(error)
        return ""


@pytest.fixture(scope="module", params=["gfx942", "gfx1030", "gfx1201"])
def subject(request):
    subject = Subject(request.param)
    torch.testing.assert_close(subject.output, INPUT.double().softmax(1).float())
    return subject


WAITS = r"s_waitcnt |s_wait_(load|ds|km)cnt"


def test_a_missing_wait_is_a_fault_that_names_the_register(subject):
    """A few waits guard nothing on this path, or repeat the one before."""
    waits = subject.executed(WAITS)
    faults = [subject.fault_of(patching.without(subject.image, each)) for each in waits]
    print(f"{sum(map(bool, faults))} of {len(waits)} waits gave a fault when removed.")
    assert faults.count("") <= 3
    for source in "a vector load", "a scalar load", "an LDS instruction":
        pattern = rf"{KERNEL}: [sv]\d+ is used before the wait for {source}, in `\w+ .*` at 0x"
        assert any(re.search(pattern, each) for each in faults), source


def test_a_wait_for_one_load_too_few(subject):
    for wait in subject.executed(r"s_waitcnt vmcnt\(0\)$|s_wait_loadcnt 0x0")[:1]:
        image = patching.replaced(subject.image, wait, re.sub(r"0(\)?)$", r"1\1", wait.text))
        assert "before the wait for a vector load" in subject.fault_of(image)


def test_a_barrier_with_a_store_pending(subject):
    kernel = disassembly.functions(subject.image)[KERNEL]
    assert barriers.unguarded(kernel, {}, barriers.LDS) == []
    store = subject.executed(r"ds_(write|store)")[0]
    barrier = next(each for each in subject.executed("s_barrier") if each > store)
    between = [each for each in kernel if store < each < barrier and "s_wait" in each.text]
    image = patching.without(subject.image, *between)
    assert "an LDS store is pending at a barrier" in subject.fault_of(image)
    damaged = disassembly.functions(image)[KERNEL]
    assert barrier.address in barriers.unguarded(damaged, {}, barriers.LDS)


def test_a_barrier_with_a_global_store_pending():
    subject = Subject("gfx1030", "rms_norm_backward_float16", norm_gradient)
    image = patching.without(subject.image, *subject.executed("s_waitcnt_vscnt"))
    assert "a global store is pending at a barrier" in subject.fault_of(image)
    damaged = disassembly.functions(image)[subject.kernel]
    assert barriers.unguarded(damaged, {}, barriers.GLOBAL_STORES)


def test_a_matrix_instruction_with_bad_lanes():
    subject = Subject("gfx1100", "attention_forward_float16_32", attention)
    image = patching.without(subject.image, *subject.executed("v_permlanex16"))
    assert "the two halves of the wave hold different matrices" in subject.fault_of(image)
    first, second, *_ = subject.executed("v_wmma")
    image = patching.replaced(subject.image, first, "s_mov_b32 exec_lo, 1")
    assert f"every lane active, in `{second.text}`" in subject.fault_of(image)


def test_lds_that_was_never_written(subject):
    image = patching.without(subject.image, *subject.executed(r"ds_(write|store)"))
    assert "reads what was never written" in subject.fault_of(image)


def test_a_missing_barrier_shows_and_the_seed_orders_the_waves(subject):
    image = patching.without(subject.image, *subject.executed("s_barrier"))
    faults = [subject.fault_of(image, seed) for seed in (0, 1, 2, 3, 4, 5, 0)]
    assert all("never written" in each for each in faults)
    assert len({re.search(r"in wave \d+", each)[0] for each in faults}) > 1
    assert faults[0] == faults[-1]


@pytest.mark.parametrize(
    ("pattern", "offset", "message"),
    [
        (r"ds_(write|store)_b32", 60000, "is out of bounds"),
        (r"global_load_(dwordx4|b128)", -4, "a load of 16 bytes at \\w+ is outside every"),
        (r"global_store_(dwordx4|b128)", -4, "a store of 16 bytes at \\w+ is outside every"),
    ],
)
def test_an_address_that_is_off(subject, pattern, offset, message):
    access = subject.executed(pattern)[0]
    text = f"{access.text.partition(' offset')[0]} offset:{offset}"
    assert re.search(message, subject.fault_of(patching.replaced(subject.image, access, text)))


def test_a_wrong_operation_gives_a_wrong_result(subject):
    exp = subject.executed("v_exp_f32")[-1]
    image = patching.replaced(subject.image, exp, exp.text.replace("v_exp_f32", "v_fract_f32"))
    assert "unknown instruction `v_fract_f32`" in subject.fault_of(image)
    image = patching.replaced(subject.image, exp, exp.text.replace("v_exp_f32", "v_floor_f32"))
    assert not torch.equal(subject.run(image), subject.output)


def test_a_descriptor_with_too_few_registers(subject):
    image = patching.with_rsrc1(subject.image, KERNEL, cleared=0x3F)
    assert "the descriptor allocates only" in subject.fault_of(image)


def test_the_descriptors_float_modes(subject):
    def subnormals(output):
        return ((output > 0) & (output < torch.finfo().tiny)).sum()

    flushing = subject.run(patching.with_rsrc1(subject.image, KERNEL, cleared=3 << 16))
    assert subnormals(subject.output) > 0 == subnormals(flushing)
    truncating = subject.run(patching.with_rsrc1(subject.image, KERNEL, set=3 << 12))
    assert not torch.equal(truncating, subject.output)
