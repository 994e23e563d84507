"""Single instructions at their edges, against what AMD's ISA documents say of them."""

import struct

import numpy as np
import pytest

from tests.mock_device.interpreter import snippets

SIGNALING, QUIET = 0x7F800001, 0x7FC00001
OFF, V2 = "s_set_gpr_idx_off", "v_mov_b32 v0, v2"


def word(value):
    return struct.unpack("I", struct.pack("f", value))[0] if isinstance(value, float) else value


def result_of(architecture, lines, *values, **directives):
    """v0 starts as 0x12345678, and the values are in v1 and up. Returns every lane of v0."""
    lanes = snippets.lanes_of(architecture)
    rows = [np.broadcast_to(word(each), lanes) for each in (0x12345678, *values)]
    return snippets.run(architecture, lines.replace("; ", "\n"), rows, **directives)[0].tolist()


@pytest.mark.parametrize(
    ("architecture", "lines", "values", "expected"),
    [
        ("gfx942", "v_max_f32 v0, v1, v2", [-0.0, 0.0], 0.0),
        ("gfx942", "v_min_f32 v0, v1, v2", [0.0, -0.0], -0.0),
        ("gfx942", "v_max_f32 v0, v1, v2", [QUIET, -1.0], -1.0),
        ("gfx942", "v_max_f32 v0, v1, v2", [SIGNALING, -1.0], QUIET),
        ("gfx1201", "v_max_num_f32 v0, v1, v2", [SIGNALING, -1.0], -1.0),
        ("gfx942", "v_max3_f32 v0, v1, v2, v3", [1.0, QUIET, 2.0], 2.0),
        ("gfx950", "v_maximum3_f32 v0, v1, v2, v3", [1.0, QUIET, 2.0], QUIET),
        ("gfx950", "v_minimum3_f32 v0, v1, v2, v3", [1.0, -0.0, 0.0], -0.0),
        ("gfx942", "v_med3_f32 v0, v1, v2, v3", [3.0, 1.0, 2.0], 2.0),
        ("gfx942", "v_med3_f32 v0, v1, v2, v3", [3.0, QUIET, 2.0], 2.0),
        ("gfx1100", "v_maxmin_f32 v0, v1, v2, v3", [1.0, 3.0, 2.0], 2.0),
        ("gfx1100", "v_minmax_f32 v0, v1, v2, v3", [3.0, 4.0, 2.0], 3.0),
        ("gfx942", "v_add_f32 v0, -|v1|, v2 clamp", [-1.0, 1.5], 0.5),
        ("gfx942", "v_add_f32 v0, v1, v2 clamp", [1.0, 1.5], 1.0),
        ("gfx942", "v_add_f32 v0, v1, v2 clamp", [QUIET, 1.5], 0.0),
        ("gfx942", "v_cvt_u32_f32 v0, v1", [1e20], 0xFFFFFFFF),
        ("gfx942", "v_cvt_i32_f32 v0, v1", [QUIET], 0),
        ("gfx942", "v_exp_f32 v0, v1", [-130.0], 0.0),
        ("gfx942", "v_rcp_f32 v0, v1", [2.0**127], 0.0),
        ("gfx942", "v_rsq_f32 v0, v1", [16.0], 0.25),
        ("gfx942", "v_log_f32 v0, v1", [16.0], 4.0),
        # gfx9 zeroes the other half of a 16-bit result, and later generations keep it.
        ("gfx942", "v_cvt_f16_f32 v0, v1", [1.0], 0x00003C00),
        ("gfx1030", "v_cvt_f16_f32 v0, v1", [1.0], 0x12343C00),
        ("gfx942", "v_fma_f16 v0, v1, 2.0, 1.0 op_sel:[1,0,0,1]", [0x3C00 << 16], 0x42005678),
        ("gfx942", "v_fma_mixhi_f16 v0, v1, v2, 0 op_sel_hi:[1,0,0]", [0x8000, 1.0], 0x00005678),
        (
            "gfx942",
            "v_pk_mul_f16 v0, v1, 2.0 op_sel_hi:[1,0] neg_hi:[1,0]",
            [0x3C004000],
            0xC0004400,
        ),
        ("gfx950", "v_cvt_pk_bf16_f32 v0, v1, v2", [0x3F808000, 0x3F818000], 0x3F823F80),
        (
            "gfx942",
            "v_mov_b32 v0, sext(v1) dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_1",
            *([0x8000], 0xFF805678),
        ),
        ("gfx942", "v_perm_b32 v0, v1, v2, v3", [0x11223344, 0x8000, 0x0D0C0807], 0xFF00FF11),
        ("gfx950", "v_bitop3_b32 v0, v1, v2, v3 bitop3:0x2d", [0xF0, 0xCC, 0xAA], 0xFFFFFF2D),
        ("gfx1100", "v_dot4_i32_iu8 v0, v1, v2, 0 neg_lo:[1,0,0]", [0xFF, 0xFF], 2**32 - 255),
        ("gfx942", f"s_set_gpr_idx_on 2, gpr_idx(SRC0); v_mov_b32 v0, v1; {OFF}", [1, 2, 3], 3),
        ("gfx942", f"s_set_gpr_idx_on 2, gpr_idx(DST); v_mov_b32 v0, 7; {OFF}; {V2}", [1, 2], 7),
        # Both halves of a dual instruction read before either writes.
        ("gfx1100", "v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v0, v1", [1, 2], 1),
        # The pairs are (1, 2) and (3, 4).
        ("gfx906", "v_dot2_f32_f16 v0, v1, v2, v3", [0x40003C00, 0x44004200, 0.5], 11.5),
        ("gfx906", "v_dot2_f32_f16 v0, v1, 2.0, 0", [0x40003C00], 2.0),
        ("gfx906", "v_dot2_f32_f16 v0, v1, 2.0, 0 op_sel_hi:[1,0,1]", [0x40003C00], 6.0),
        ("gfx1030", "v_mov_b32 v0, 0.5; v_dot2c_f32_f16 v0, 0x44004200, v1", [0x40003C00], 11.5),
        ("gfx942", "s_pack_lh_b32_b16 s4, 1, -1; v_mov_b32 v0, s4", [], 0xFFFF0001),
        ("gfx1100", "s_pack_hl_b32_b16 s4, -1, 1; v_mov_b32 v0, s4", [], 0x0001FFFF),
        ("gfx942", "s_pack_hh_b32_b16 s4, 0x20001, -1; v_mov_b32 v0, s4", [], 0xFFFF0002),
        ("gfx942", "s_bfm_b32 s4, 3, 4; v_mov_b32 v0, s4", [], 0x70),
        ("gfx942", "s_bcnt0_i32_b64 s4, 7; v_mov_b32 v0, s4", [], 61),
        ("gfx942", "s_flbit_i32 s4, -16; v_mov_b32 v0, s4", [], 28),
        ("gfx942", "v_swap_b32 v1, v2; v_sub_u32 v0, v1, v2", [1, 5], 4),
        ("gfx942", "s_movk_i32 s4, 0x8000; v_mov_b32 v0, s4", [], 0xFFFF8000),
        ("gfx942", "v_min3_f32 v0, v1, v2, v3", [3.0, QUIET, 2.0], 2.0),
        ("gfx942", "v_bfi_b32 v0, v1, v2, v3", [0xF0, 0xAAAA, 0x5555], 0x55A5),
        ("gfx942", "v_bfm_b32 v0, 35, 4", [], 0x70),
        ("gfx942", "v_alignbyte_b32 v0, v1, v2, 1", [0x11223344, 0x55667788], 0x44556677),
        ("gfx1100", "v_not_b16 v0.l, v1.l", [0xF0], 0x1234FF0F),
        ("gfx1100", "v_and_b16 v0.l, v1.l, v2.l", [12, 10], 0x12340008),
        ("gfx1100", "v_or_b16 v0.l, v1.l, v2.l", [12, 10], 0x1234000E),
        ("gfx1100", "v_xor_b16 v0.l, v1.l, v2.l", [12, 10], 0x12340006),
        ("gfx942", "v_subrev_u16 v0, 3, v1", [1], 0xFFFE),
        ("gfx942", "v_subrev_u32 v0, 3, v1 clamp", [1], 0),
        ("gfx1030", "v_subrev_nc_u32 v0, 3, v1 clamp", [5], 2),
        ("gfx942", "v_add_i32 v0, v1, 5 clamp", [0x7FFFFFFE], 0x7FFFFFFF),
        ("gfx1030", "v_sub_nc_i32 v0, v1, 5 clamp", [0x80000001], 0x80000000),
        ("gfx942", "v_mul_hi_i32_i24 v0, v1, v2", [0x800000, 0x400000], 2**32 - 2**13),
        ("gfx942", "v_mad_u32_u16 v0, v1, v1, 1", [0x1FFFF], 0xFFFE0002),
        ("gfx942", "v_mad_i32_i16 v0, v1, 3, 1", [0xFFFF], 2**32 - 2),
        ("gfx950", "v_cvt_pk_f16_f32 v0, v1, v2", [0.9999, 1e6], 0x7C003C00),
        ("gfx942", "v_cvt_pkrtz_f16_f32 v0, v1, v2", [0.9999, -1e6], 0xFBFF3BFF),
        ("gfx1100", "v_cvt_pk_rtz_f16_f32 v0, v1, v2", [1.0, 0x7F800000], 0x7C003C00),
        ("gfx950", "v_cvt_f32_bf16 v0, v1", [0x1234C000], -2.0),
        ("gfx942", "v_cvt_f16_u16 v0, v1", [0x8000], 0x7800),
        ("gfx942", "v_cvt_f16_i16 v0, v1", [0x8000], 0xF800),
        ("gfx942", "v_cvt_flr_i32_f32 v0, v1", [-1.5], 2**32 - 2),
        ("gfx942", "v_frexp_mant_f32 v0, v1", [-12.0], -0.75),
        ("gfx942", "v_frexp_exp_i32_f32 v0, v1", [-12.0], 4),
        ("gfx942", "v_frexp_exp_i32_f32 v0, v1", [0x7F800000], 0),
        (
            "gfx942",
            "v_fma_mix_f32 v0, v1, v2, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,0]",
            [2.0, 3.0],
            7.0,
        ),
        ("gfx1030", "v_cmpx_class_f32 v1, 2; v_mov_b32 v0, 1", [QUIET], 1),
        ("gfx1030", "v_cmpx_class_f32 v1, 2; v_mov_b32 v0, 1", [1.0], 0x12345678),
        (
            "gfx942",
            "v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[2:3] op_sel:[1,0,0] neg_lo:[0,0,1]",
            *([0, 2.0, 3.0, 5.0, 7.0], 13.0),
        ),
        (
            "gfx942",
            "v_accvgpr_write_b32 a1, v1; v_accvgpr_mov_b32 a2, a1; v_accvgpr_read_b32 v0, a2",
            *([7], 7),
        ),
        ("gfx942", "v_nop; s_sleep 1", [], 0x12345678),
    ],
)
def test_arithmetic(architecture, lines, values, expected):
    assert set(result_of(architecture, lines, *values)) == {word(expected)}


@pytest.mark.parametrize(
    ("architecture", "name", "a", "b", "expected"),
    [
        ("gfx942", "add_i16", 0x0001FFFF, 0x00010002, 0x00020001),
        ("gfx942", "sub_u16", 0x00050001, 0x00010002, 0x0004FFFF),
        ("gfx942", "sub_i16", 0x00050001, 0x00010002, 0x0004FFFF),
        ("gfx942", "max_i16", 0x0005FFFF, 0x00010002, 0x00050002),
        ("gfx942", "min_i16", 0x0005FFFF, 0x00010002, 0x0001FFFF),
        ("gfx942", "lshlrev_b16", 0x00110004, 0x0001F00F, 0x000200F0),
        ("gfx942", "lshrrev_b16", 0x00010004, 0x0003F000, 0x00010F00),
        ("gfx942", "ashrrev_i16", 0x00010004, 0x0003F000, 0x0001FF00),
        ("gfx942", "mad_u16", 0x00020100, 0x00030100, 0x00090100),
        # The upper half of `a` is a signaling NaN.
        ("gfx942", "max_f16", 0x7C013C00, 0x3C004000, 0x7E014000),
        ("gfx942", "min_f16", 0x7C013C00, 0x3C004000, 0x7E013C00),
        ("gfx1201", "max_num_f16", 0x7C013C00, 0x3C004000, 0x3C004000),
        ("gfx1201", "min_num_f16", 0x7C013C00, 0x3C004000, 0x3C003C00),
    ],
)
def test_packed_halves(architecture, name, a, b, expected):
    lines = f"v_pk_{name} v0, v1, v2" + ", v2" * ("mad" in name)
    assert set(result_of(architecture, lines, a, b)) == {expected}


SCC = "s_cselect_b32 s4, 1, 0"


@pytest.mark.parametrize(
    ("architecture", "lines", "expected"),
    [
        ("gfx942", "s_mul_hi_u32 s4, -1, 3", 2),
        ("gfx942", "s_mul_hi_i32 s4, -1, 3", 0xFFFFFFFF),
        *(("gfx942", f"s_lshl{n}_add_u32 s4, 3, 1", 3 * 2**n + 1) for n in (1, 2, 3, 4)),
        ("gfx942", f"s_lshl2_add_u32 s4, 0x40000000, 1; {SCC}", 1),
        ("gfx942", f"s_lshl2_add_u32 s4, 0x20000000, 1; {SCC}", 0),
        ("gfx942", "s_bfe_u64 s[4:5], -1, 0x280004; s_mov_b32 s4, s5", 0xFF),
        ("gfx942", "s_bfe_i64 s[4:5], 8, 0x40000; s_mov_b32 s4, s5", 0xFFFFFFFF),
        ("gfx942", "s_cmp_eq_u32 0, 0; s_cmov_b32 s4, 1; s_cmp_eq_u32 0, 1; s_cmov_b32 s4, 2", 1),
        *(
            (
                gpu,
                f"s_mov_b32 exec_lo, 12; s_{name}_saveexec_b32 s5, 10; s_mov_b32 s4, exec_lo",
                bits,
            )
            for gpu, name, bits in [("gfx1030", "andn1", 4), ("gfx1100", "or_not0", 0xFFFFFFFD)]
        ),
        ("gfx1150", "s_mov_b32 s4, 1.0; s_fmac_f32 s4, 2.0, 4.0", 9.0),
        ("gfx1150", f"s_cmp_nlt_f32 {QUIET}, 1.0; {SCC}", 1),
        ("gfx1150", "s_add_f16 s4, 1.0, 2.0", 0x4200),
        ("gfx1150", f"s_cmp_lt_f16 -2.0, 1.0; {SCC}", 1),
        ("gfx1150", "s_cvt_hi_f32_f16 s4, 0x40003c00", 2.0),
        ("gfx1150", "s_cvt_pk_rtz_f16_f32 s4, 0x3f7fffff, 2.0", 0x40003BFF),
        ("gfx1201", f"s_maximum_f32 s4, 1.0, {QUIET}", QUIET),
        ("gfx1201", "s_minimum_f32 s4, 1.0, -2.0", -2.0),
        ("gfx1201", "v_s_log_f32 s4, 4.0", 2.0),
    ],
)
def test_scalars(architecture, lines, expected):
    everyone = "s_mov_b32 exec_lo, -1"
    assert set(result_of(architecture, f"{lines}; {everyone}; v_mov_b32 v0, s4")) == {
        word(expected)
    }


# In memory, each lane has its own v0 and then its v1. Lane 0 is at s[62:63].
@pytest.mark.parametrize(
    ("architecture", "load", "expected"),
    [
        ("gfx906", "global_load_sbyte v0, v63, s[62:63] offset:4", 0xFFFFFFF0),
        ("gfx906", "global_load_ushort v0, v63, s[62:63] offset:6", 0x9ABC),
        ("gfx906", "global_load_short_d16 v0, v63, s[62:63] offset:6", 0x12349ABC),
        ("gfx1100", "global_load_d16_hi_b16 v0, v63, s[62:63] offset:4", 0xDEF05678),
        ("gfx1100", "global_load_d16_hi_u8 v0, v63, s[62:63] offset:5", 0x00DE5678),
        (
            "gfx906",
            "s_load_dwordx16 s[4:19], s[62:63], 4; s_waitcnt 0; v_mov_b32 v0, s18",
            0x9ABCDEF0,
        ),
        ("gfx1201", "s_load_b96 s[4:6], s[62:63], 4; s_wait_kmcnt 0; v_mov_b32 v0, s6", 0x9ABCDEF0),
        ("gfx1201", "s_load_i16 s4, s[62:63], 6; s_wait_kmcnt 0; v_mov_b32 v0, s4", 0xFFFF9ABC),
    ],
)
def test_the_widths_of_loads(architecture, load, expected):
    assert set(result_of(architecture, f"{load}; s_waitcnt 0", 0x9ABCDEF0)) == {expected}


@pytest.mark.parametrize(
    ("access", "offset"),
    [
        ("ds_write2_b32 v1, v2, v3 offset0:1 offset1:3; ds_read_b32 v0, v1 offset:{}", 12),
        ("ds_write2st64_b32 v1, v2, v3 offset1:3; ds_read_b32 v0, v1 offset:{}", 768),
        ("ds_write2st64_b64 v1, v[0:1], v[2:3] offset1:3; ds_read_b32 v0, v1 offset:{}", 1540),
        ("ds_write_b32 v1, v3 offset:{}; ds_read2_b32 v[0:1], v1 offset0:3 offset1:3", 12),
        ("ds_write_b32 v1, v3 offset:{}; ds_read2st64_b32 v[0:1], v1 offset0:3 offset1:3", 768),
    ],
)
def test_the_offsets_of_a_pair_in_lds_count_elements(access, offset):
    lines = f"{access.format(offset)}; s_waitcnt 0"
    assert set(result_of("gfx942", lines, 0, 5, 7, group_segment_fixed_size=2048)) == {7}


@pytest.mark.parametrize(
    ("lines", "values", "mode", "by_default", "in_mode"),
    [
        ("v_mul_f32 v0, v1, v2", [1, 2.0**30], {"float_denorm_mode_32": 2}, 2.0**-119, 0.0),
        (
            "v_mul_f32 v0, v1, v2",
            [-(2.0**-126), 0.5],
            {"float_denorm_mode_32": 1},
            -(2.0**-127),
            -0.0,
        ),
        ("v_cvt_f32_f16 v0, v1", [1], {"float_denorm_mode_16_64": 0}, 2.0**-24, 0.0),
        ("v_add_f32 v0, v1, v2", [1.0, 1e-20], {"float_round_mode_32": 1}, 1.0, 0x3F800001),
        ("v_sub_f32 v0, v1, v2", [1.0, 1e-20], {"float_round_mode_32": 2}, 1.0, 0x3F7FFFFF),
        ("v_cvt_f16_f32 v0, v1", [-0.9999], {"float_round_mode_16_64": 3}, 0xBC00, 0xBBFF),
        ("v_max_f32 v0, v1, v2", [SIGNALING, 1.0], {"ieee_mode": 0}, QUIET, 1.0),
        ("v_add_f32 v0, v1, v2 clamp", [QUIET, 1.0], {"dx10_clamp": 0}, 0.0, QUIET),
    ],
)
def test_float_modes(lines, values, mode, by_default, in_mode):
    assert set(result_of("gfx942", lines, *values)) == {word(by_default)}
    assert set(result_of("gfx942", lines, *values, **mode)) == {word(in_mode)}


@pytest.mark.parametrize(("line", "expected"), [("s_denorm_mode 12", 0), ("s_round_mode 1", 2)])
def test_a_kernel_may_change_its_float_mode(line, expected):
    assert set(result_of("gfx1100", f"{line}; v_mul_f32 v0, v1, v2", 1, 1.25)) == {expected}


@pytest.mark.parametrize(
    ("architecture", "spelling", "expected"),
    [("gfx908", "f16", 2.0**-20), ("gfx90a", "f16", 0.0), ("gfx942", "_f16", 2.0**-20)],
)
def test_only_gfx90a_flushes_in_mfma(architecture, spelling, expected):
    lines = f"v_accvgpr_write_b32 a0, v1; v_mfma_f32_16x16x16{spelling} a[0:3], v[2:3], v[4:5], "
    lines += "a[0:3]; v_accvgpr_read_b32 v0, a0"
    least, one = [0x00010001] * 2, [0x3C003C00] * 2
    assert set(result_of(architecture, lines, 0, *least, *one)) == {word(expected)}


@pytest.mark.parametrize(
    ("architecture", "expected"), [("gfx906", 2.0**-23), ("gfx90a", 0.0), ("gfx1030", 2.0**-23)]
)
def test_only_gfx90a_flushes_the_pairs_of_dot2(architecture, expected):
    lines = "v_dot2_f32_f16 v0, v1, v2, 0"
    assert set(result_of(architecture, lines, 0x00010001, 0x3C003C00)) == {word(expected)}


# The word is the lane's own copy of v0 in memory, which the snippet loaded from v63 and s[62:63].
@pytest.mark.parametrize(
    ("architecture", "atomic", "values", "expected"),
    [
        ("gfx942", "add v63, v1", [1], 0x12345679),
        ("gfx942", "add_f32 v63, v1", [0x12345678], 0x12B45678),
        ("gfx1030", "cmpswap v63, v[1:2]", [7, 0x12345678], 7),
        ("gfx1030", "cmpswap v63, v[1:2]", [7, 8], 0x12345678),
    ],
)
def test_atomics(architecture, atomic, values, expected):
    lines = f"global_atomic_{atomic}, s[62:63]; global_load_dword v0, v63, s[62:63]; s_waitcnt 0"
    assert set(result_of(architecture, lines, *values)) == {expected}


def test_lanes_take_turns_at_an_atomic():
    lines = "global_atomic_add v0, v1, v2, s[62:63] glc; s_waitcnt 0"
    assert sorted(result_of("gfx1030", lines, 0, 1)) == [0x12345678 + i for i in range(32)]


ROW = [*range(16)]


# Each has the source of each lane of a row, or None where the lane keeps its value.
@pytest.mark.parametrize(
    ("architecture", "modifiers", "sources"),
    [
        ("gfx906", "quad_perm:[1,3,0,0]", [1, 3, 0, 0, 5, 7, 4, 4, 9, 11, 8, 8, 13, 15, 12, 12]),
        ("gfx906", "row_shl:3", ROW[3:] + [None] * 3),
        ("gfx906", "row_shr:3", [None] * 3 + ROW[:-3]),
        ("gfx906", "row_ror:3", ROW[-3:] + ROW[:-3]),
        ("gfx906", "row_mirror", ROW[::-1]),
        ("gfx906", "row_half_mirror", ROW[7::-1] + ROW[:7:-1]),
        ("gfx942", "row_newbcast:5", [5] * 16),
        ("gfx1030", "row_share:5", [5] * 16),
        ("gfx1030", "row_xmask:8", ROW[8:] + ROW[:8]),
        ("gfx1030", "row_share:5 bank_mask:2", [None] * 4 + [5] * 4 + [None] * 8),
    ],
)
def test_the_patterns_of_dpp(architecture, modifiers, sources):
    lanes = snippets.lanes_of(architecture)
    rows = range(0, lanes, 16)
    expected = [0x12345678 if at is None else first + at for first in rows for at in sources]
    assert result_of(architecture, f"v_mov_b32 v0, v1 {modifiers}", np.arange(lanes)) == expected


@pytest.mark.parametrize(("bound", "without_source"), [("", 0x12345678), ("bound_ctrl:1", 1000)])
def test_dpp_without_a_source(bound, without_source):
    """Lane 0 has no lane to its left, lane 1 is inactive, and the second row is masked."""
    lines = f"s_mov_b32 exec_lo, -3; v_add_nc_u32 v0, v1, v2 row_shr:1 row_mask:1 {bound}"
    expected = [without_source, 0x12345678, without_source, *range(1102, 1115)] + [0x12345678] * 16
    assert result_of("gfx1030", lines, 100 + np.arange(32), 1000) == expected


@pytest.mark.parametrize(
    ("architecture", "lines", "odd_lanes"),
    [
        ("gfx942", "v_sub_f32 v0, -v1, v2 {}", -5.0),
        ("gfx1100", "v_fma_f32 v0, v1, v2, v1 {}", 8.0),
        # As pairs of fp16, 1.0 is (0, 1.875) and 4.0 is (0, 2.25).
        ("gfx1030", "v_mov_b32 v0, v1; v_dot2c_f32_f16 v0, v1, v2 {}", 4.0 + 1.875 * 2.25),
        ("gfx1100", "v_cmp_lt_f32 vcc_lo, v1, v2 {}; v_cndmask_b32 v0, 0, v2, vcc_lo", 4.0),
    ],
)
def test_dpp_moves_only_the_first_source(architecture, lines, odd_lanes):
    values = np.resize([word(1.0), word(4.0)], snippets.lanes_of(architecture))
    result = result_of(architecture, lines.format("quad_perm:[1,0,3,2]"), values, values)
    assert set(result[1::2]) == {word(odd_lanes)}


@pytest.mark.parametrize(
    ("run", "rows"), [(16, [[0, 4, 2, 6], [1, 5, 3, 7]]), (32, [[0, 1, 4, 5], [2, 3, 6, 7]])]
)
def test_permlane_swaps_rows_of_two_registers(run, rows):
    before = np.arange(128).reshape(8, 16)
    after = snippets.run("gfx950", f"v_permlane{run}_swap_b32 v0, v1", before.reshape(2, 64))
    np.testing.assert_array_equal(after, before[rows].reshape(2, 64))


@pytest.mark.parametrize(("options", "expected"), [("0,0", 0x12345678), ("0,1", 0), ("1,0", 116)])
def test_permlane_from_an_inactive_lane(options, expected):
    lines = f"s_mov_b32 exec_lo, 1; v_permlanex16_b32 v0, v1, 0, 0 op_sel:[{options}]"
    assert result_of("gfx1100", lines, 100 + np.arange(32))[0] == expected


def test_mbcnt_counts_the_earlier_lanes_of_a_mask():
    lines = "v_mbcnt_lo_u32_b32 v0, -1, 0; v_mbcnt_hi_u32_b32 v0, 1, v0"
    assert result_of("gfx942", lines) == [*range(33)] + [33] * 31


def test_bpermute_wraps_and_reads_zero_from_an_inactive_lane():
    lanes = np.arange(64)
    lines = "s_mov_b64 exec, -2; ds_bpermute_b32 v0, v1, v2 offset:4; s_waitcnt 0"
    assert result_of("gfx942", lines, 4 * lanes, 100 + lanes) == [0x12345678, *range(102, 164), 0]


@pytest.mark.parametrize(("name", "rows"), [("permlane16", [0, 16]), ("permlanex16", [16, 0])])
def test_permlane_takes_a_hex_digit_for_each_lane(name, rows):
    lines = f"s_mov_b32 s4, 0x89abcdef; v_{name}_b32 v0, v1, s4, 0x01234567"
    expected = [first + 15 - lane for first in rows for lane in range(16)]
    assert result_of("gfx1100", lines, np.arange(32)) == expected


def test_single_lanes():
    lines = "s_mov_b32 exec_lo, 8; v_readfirstlane_b32 s4, v1; v_readlane_b32 s5, v1, 33; "
    lines += "v_writelane_b32 v0, s4, 0; v_writelane_b32 v0, s5, 1"
    assert result_of("gfx1100", lines, 100 + np.arange(32))[:3] == [103, 101, 0x12345678]
