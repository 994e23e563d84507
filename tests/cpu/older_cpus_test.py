"""The one wheel on emulated processors, where an instruction that they lack would kill it."""

import subprocess
import sys

import pytest

from tests.support import processes

# torch and numpy need more than SSE2, and take minutes to import there. The native module can do
# without them: it asks `describe` about each tensor.
STANDARD_STEP = """
import array, math, struct
from opkiln import _cpu, _native

class Tensor(array.array):
    pass

def describe(tensor):
    return tensor.buffer_info()[0], 0, "float32", -1, [len(tensor)], [1], False, False

def pack(layout, **values):
    size, fields = layout
    packed = bytearray(size)
    for field, _, _, code, offset in fields:
        if code:  # A name that recurs is that of the first such field.
            struct.pack_into(code, packed, offset, values.pop(field, 0))
    return bytes(packed)

options = pack(_native.struct_layout("StepOptions"), lr=0.1, grad_factor=1, step_count=1) + pack(
    _native.struct_layout("AdamOptions"),
    beta2=0.999, one_minus_beta1=0.1, one_minus_beta2=0.001, eps=1e-8,
    log_beta1=math.log(0.9), log_beta2=math.log(0.999))
columns = [[Tensor("f", [value] * 70_001)] for value in (1, 1, 0, 0)]
reader = _native.TensorReader(columns[0][0], Tensor, describe, use_c_functions=False)
(batch,), _ = _native.Batcher(reader, print).add(columns, 2, None, None, True, 0)
batch.update(_native.Queue.of_cpu(2), _cpu.BEST.kernel("adam", "adam_float32"), options, 0)
print(_cpu.BEST.instruction_set, *{round(value, 6) for value in columns[0][0]})

# This kernel has functions that are not inlined, which each instruction set must keep to itself.
values, codes = array.array("f", [-128, 1, 2, 3] * 4), array.array("b", [0] * 16)
scale = array.array("f", [0])
arguments = pack(
    _native.kernel_facts("encode_int8_streamed", "gfx1100")[0],
    width=16, segment_width=16, segments=1, rows=1, lanes=1, groups_in_block=1, groups=1,
    address=values.buffer_info()[0], codes=codes.buffer_info()[0], scales=scale.buffer_info()[0])
kernel = _cpu.BEST.kernel("quantize", "encode_int8_streamed")
_native.Queue.of_cpu(1).launch(kernel, 1, 1, arguments)
print(*codes[-4:], *scale)
try:
    _native.cpu_kernel("avx512", "adam_float32")
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("processor", "chosen"),
    [
        ("qemu64", "baseline"),
        ("SandyBridge", "baseline"),
        ("Haswell,-xsave", "baseline"),
        ("Haswell", "avx2"),
    ],
)
def test_the_best_code_that_runs_is_chosen(processor, chosen):
    qemu = processes.runfile("*qemu/qemu-x86_64")
    command = [qemu, "-cpu", processor, sys.executable, "-c", STANDARD_STEP]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    assert child.stdout.splitlines() == [
        f"{chosen} 0.9",
        "-128 1 2 3 1.0",
        "this CPU: does not have that instruction set",
    ], child.stderr
