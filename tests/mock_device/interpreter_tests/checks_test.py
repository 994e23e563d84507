"""The limits of each check, and the counts, on programs of a few lines."""

import struct

import numpy as np
import pytest

from tests.kernels import barriers
from tests.mock_device import interpreter
from tests.mock_device.interpreter import disassembly, native, snippets

LOAD = "global_load_dword v{}, v0, s[2:3]"
STORE = "global_store_dword v0, v0, s[2:3]"
MFMA = "v_mfma_f32_16x16x16_f16 v[4:7], v[8:9], v[10:11], 0"
WMMA = "v_wmma_f32_16x16x16_f16 v[8:15], v[16:23], v[24:31], 0"


def assemble(architecture, lines, **directives):
    """s[2:3] is a buffer's address, and v0 is a lane's offset into it."""
    wait = "s_wait_kmcnt 0" if architecture == "gfx1201" else "s_waitcnt 0"
    start = f"s_load_dwordx2 s[2:3], s[0:1], 0; {wait}; v_lshlrev_b32 v0, 2, v0; "
    sizes = {"group_segment_fixed_size": 256} | directives
    return snippets.assemble(architecture, (start + lines).replace("; ", "\n"), **sizes)


def run(architecture, lines, **directives):
    buffer = np.zeros(snippets.lanes_of(architecture), np.uint32)
    span = buffer.ctypes.data, buffer.nbytes
    image, arguments = assemble(architecture, lines, **directives), struct.pack("P", span[0])
    return interpreter.run(image, snippets.KERNEL, arguments, 1, len(buffer), allocations=[span])


# Each has a program with a gap, what makes it sound there, what is not enough, and the fault.
@pytest.mark.parametrize(
    ("architecture", "lines", "sound", "unsound", "message"),
    [
        (
            "gfx942",
            f"{LOAD.format(1)}; {LOAD.format(2)}; s_waitcnt vmcnt({{}}); v_mov_b32 v3, v1",
            *(1, 2, "v1 is used before the wait for a vector load"),
        ),
        (  # The load would overwrite what the move wrote.
            "gfx942",
            f"{LOAD.format(1)}; v_mov_b32 v{{}}, 0",
            *(2, 1, "v1 is used before"),
        ),
        (  # Stores count as loads on gfx9, and not later.
            "gfx1030",
            f"{LOAD.format(1)}; {STORE}; s_waitcnt vmcnt({{}}); v_mov_b32 v3, v1",
            *(0, 1, "v1 is used before"),
        ),
        (
            "gfx906",
            f"{LOAD.format(1)}; {STORE}; s_waitcnt vmcnt({{}}); v_mov_b32 v3, v1",
            *(1, 2, "v1 is used before"),
        ),
        (  # Scalar loads return in any order.
            "gfx1100",
            "s_load_b32 s4, s[2:3], 0; s_load_b32 s5, s[2:3], 0; s_waitcnt lgkmcnt({}); "
            "s_mov_b32 s6, s4",
            *(0, 1, "s4 is used before the wait for a scalar load"),
        ),
        (  # Only requests of one counter keep their order.
            "gfx942",
            f"{LOAD.format(1)}; {{}}",
            *(LOAD.format(1), "ds_bpermute_b32 v1, v0, v0", "v1 is used before"),
        ),
        (
            "gfx1201",
            "ds_bpermute_b32 v1, v0, v0; s_wait_{} 0; v_mov_b32 v3, v1",
            *("dscnt", "kmcnt", "before the wait for an LDS instruction"),
        ),
        (
            "gfx942",
            "ds_write_b32 v0, v0; s_waitcnt 0; ds_read_b32 v1, v0; s_waitcnt {}(0); s_barrier",
            *("lgkmcnt", "vmcnt", "an LDS load is pending at a barrier"),
        ),
        (
            "gfx1030",
            f"{STORE}; {{}}; s_barrier",
            *("s_waitcnt_vscnt null, 0", "s_waitcnt 0", "a global store is pending at a barrier"),
        ),
        (
            "gfx1201",
            f"{STORE}; s_wait_storecnt_dscnt {{}}; s_barrier_signal -1; s_barrier_wait -1",
            *("0x001", "0x100", "a global store is pending at a barrier"),
        ),
        (
            "gfx942",
            "ds_write_b16 v0, v0; ds_read_{} v1, v0",
            *("u16", "b32", "reads what was never written"),
        ),
        (
            "gfx1201",
            "{}; s_barrier_wait -1",
            *("s_barrier_signal -1", "s_nop 0", "a barrier that it has not signaled"),
        ),
        (
            "gfx1201",
            "s_barrier_signal -1; {}; s_barrier_wait -1",
            *("v_mov_b32 v1, 0", "ds_store_b32 v0, v0", "an LDS store is inside a barrier"),
        ),
        (  # A misaligned access is sound, but must not reach what is unwritten.
            "gfx942",
            "v_mov_b32 v1, 0; ds_write_b128 v1, v[4:7] offset:7; ds_read_b64 v[2:3], v1 offset:{}",
            *(15, 16, "reads what was never written"),
        ),
        ("gfx1100", "s_mov_b32 m0, {}; v_movreld_b32 v60, 0", 3, 4, "4 is beyond the registers"),
        ("gfx942", "ds_write_b8 v0, v0 offset:{}", 3, 4, "address 256, of 256, is out of bounds"),
        ("gfx942", "global_load_ubyte v1, v0, s[2:3] offset:{}", 3, 4, "outside every allocation"),
        (
            "gfx942",
            "v_mov_b64 v[2:3], s[2:3]; flat_store_dword v[2:3], v0 offset:{}",
            *(252, 253, "outside every allocation"),
        ),
        ("gfx942", "s_load_dword s4, s[2:3], {}", 252, 256, "outside every allocation"),
        ("gfx942", "s_load_dword s4, s[2:3], {}", 4, 2, "a scalar load is misaligned"),
        (
            "gfx942",
            "v_mov_b32 v1, 0; global_{}, s[0:1]",
            *("load_dword v2, v1", "store_dword v1, v1", "a store to the kernel's arguments"),
        ),
        ("gfx942", "scratch_store_dword off, v0, off offset:{}", 12, 16, "scratch address 16"),
        ("gfx942", f"s_mov_b64 exec, {{}}; {MFMA}", -1, 1, "needs every lane active"),
        ("gfx1100", f"v_mov_b32 v16, {{}}; {WMMA}", 0, "v0", "hold different matrices"),
        ("gfx942", "v_accvgpr_write_b32 a{}, 0", 31, 32, "only 64 VGPRs and 32 AGPRs"),
        ("gfx942", "s_branch {}", 0, 100, "there is no instruction at"),
        ("gfx942", "v_add_f32 v1, v0, v0 {}", "", "mul:2", "unknown modifier `mul:2`"),
        ("gfx942", "v_mul_u32_u24 v1, v0, v0 {}", "", "clamp", "unknown modifier `clamp`"),
        ("gfx942", "v_{}_f32 v1, v0", "exp", "sin", "unknown instruction `v_sin_f32`"),
        ("gfx942", "v_mov_b32 v1, v0 {}_shr:1", "row", "wave", "unknown modifier `wave_shr:1`"),
        ("gfx1030", "v_mov_b32 v1, v0 row_shr:1 {}", "", "fi:1", "unknown modifier `fi:1`"),
        ("gfx906", "v_dot2_f32_f16 v1, {}, v0, 0 op_sel_hi:[0,1,1]", 1.0, "v0", "of a pair in a"),
        ("gfx950", "s_mov_b64 exec, {}; v_permlane32_swap_b32 v0, v1", -1, 1, "every lane active"),
        (
            "gfx942",
            "v_mov_b32 v1, 0; global_atomic_add v1, v0, s[2:3] offset:{}",
            *(4, 2, "an atomic is misaligned"),
        ),
        (
            "gfx1030",
            "global_atomic_add v1, v0, v0, s[2:3] glc; s_waitcnt vmcnt({}); v_mov_b32 v2, v1",
            *(0, 1, "v1 is used before"),
        ),
        ("gfx942", f"{MFMA} {{}}", "", "blgp:1", "unknown modifier `blgp:1`"),
        ("gfx942", "s_mov_b32 s4, {}", "s2", "src_vccz", "unknown operand `src_vccz`"),
    ],
)
def test_a_check_draws_the_line(architecture, lines, sound, unsound, message):
    scratch = {"private_segment_fixed_size": 16}
    run(architecture, lines.format(sound), **scratch)
    with pytest.raises(interpreter.KernelFault, match=message):
        run(architecture, lines.format(unsound), **scratch)


def test_waves_on_one_compute_unit_need_not_wait_for_global_stores():
    run("gfx1030", f"{STORE}; s_barrier", workgroup_processor_mode=0)
    assert run("gfx942", f"{STORE}; s_barrier").counts.bytes_stored == 256


def test_a_mode_that_is_not_implemented_is_refused():
    with pytest.raises(interpreter.KernelFault, match="FP16_OVFL"):
        run("gfx942", "s_nop 0", fp16_overflow=1)


@pytest.mark.parametrize(
    ("architecture", "lines", "counter", "found"),
    [
        # The store reaches the barrier only by the branch that skips the wait.
        ("gfx942", "ds_write_b32 v0, v0; s_cbranch_scc0 1; s_waitcnt 0; s_barrier", "LDS", 1),
        ("gfx942", "ds_write_b32 v0, v0; s_cbranch_scc0 0; s_waitcnt 0; s_barrier", "LDS", 0),
        # Here it does by the loop's back edge.
        ("gfx942", "s_barrier; ds_write_b32 v0, v0; s_cbranch_scc0 -4", "LDS", 1),
        ("gfx942", "ds_write_b32 v0, v0; s_waitcnt lgkmcnt(1); s_barrier", "LDS", 1),
        (
            "gfx942",
            "ds_write_b32 v0, v0; ds_bpermute_b32 v1, v0, v0; s_waitcnt lgkmcnt(1); s_barrier",
            *("LDS", 0),
        ),
        ("gfx1030", f"{STORE}; s_waitcnt 0; s_barrier", "GLOBAL_STORES", 1),
        ("gfx1201", f"{STORE}; s_wait_storecnt_dscnt 1; s_barrier_signal -1", "GLOBAL_STORES", 0),
        ("gfx1201", f"{STORE}; s_wait_storecnt_dscnt 256; s_barrier_signal -1", "GLOBAL_STORES", 1),
    ],
)
def test_the_walk_of_every_branch(architecture, lines, counter, found):
    kernel = disassembly.functions(assemble(architecture, lines))[snippets.KERNEL]
    assert len(barriers.unguarded(kernel, {}, getattr(barriers, counter))) == found


@pytest.mark.parametrize(("name", "overlapped"), [("v_dot2c_f32_f16", 1), ("v_fmac_f32", 0)])
def test_a_dot_product_overlaps_a_load_as_a_matrix_instruction_does(name, overlapped):
    counts = run("gfx1030", f"{LOAD.format(1)}; {name} v2, v3, v4; s_waitcnt 0").counts
    assert (counts.round_trips, counts.overlapped_trips) == (1, overlapped)


def test_the_counts():
    together = f"{LOAD.format(1)}; {LOAD.format(2)}; {MFMA}; s_waitcnt vmcnt(1); s_waitcnt vmcnt(0)"
    alone = "s_mov_b64 exec, 7; global_load_ushort v1, v0, s[2:3]; s_waitcnt 0"
    counts = run("gfx942", f"{together}; {alone}; v_exp_f32 v1, v1; {STORE}").counts
    assert {name: n for name, n in zip(native.CLASSES, counts.by_class, strict=True) if n} == {
        **{"matrix": 1, "VALU": 1, "transcendental": 1, "SALU": 1},
        **{"global": 4, "scalar load": 1, "wait": 4, "branch": 1},
    }
    assert {name: getattr(counts, name) for name in native.TOTALS} == {
        **{"waves": 1, "multiply_adds": 4096, "bytes_loaded": 2 * 256 + 6, "bytes_stored": 12},
        **{"round_trips": 2, "overlapped_trips": 1, "bytes_in_flight": 8 + 2},
    }
