"""What attention needs of AMD's chips, and what its main loops execute. A count is not a speed."""

import functools
import os
import re

import pytest
import torch

from opkiln import _code_objects, ops
from opkiln.ops import _flash
from tests.mock_device import code_object
from tests.mock_device.counts import command, occupancy

ARCHITECTURES = os.environ["OPKILN_TEST_ARCHITECTURES"].split()
CDNA = ["gfx908", "gfx90a", "gfx942", "gfx950"]
WITHOUT_MATRIX_CORES = ["gfx906", "gfx1030"]
WITH_MATRIX_CORES = [name for name in ARCHITECTURES if name not in WITHOUT_MATRIX_CORES]
PASSES = ["forward", "query_grads", "key_grads"]
ROWS, COLUMNS = 128, 128  # These fill every panel and every step.


class MainLoop:
    """The difference between a longer and a shorter run, which leaves only the main loop."""

    def __init__(self, architecture, kernel, run):
        shorter, longer = (
            command.count(architecture, kernel, functools.partial(run, columns))
            for columns in (COLUMNS, 2 * COLUMNS)
        )
        self.totals = longer.totals - shorter.totals
        self.classes = longer.classes - shorter.classes
        self.mnemonics = longer.mnemonics - shorter.mnemonics
        self.products = longer.products - shorter.products
        self.threads = shorter.first.threads
        # With one stage of LDS, a step has a barrier before its stores and another after them.
        self.steps = self.classes["barrier"] // (4 if architecture.startswith("gfx12") else 2)

    def executed(self, pattern):
        return [name for name in self.mnemonics if re.search(pattern, name)]

    @property
    def valu(self):
        return self.classes["VALU"] + self.classes["transcendental"]


@functools.cache
def main_loop(architecture, direction, dtype, size):
    def run(columns):
        lengths = (columns, ROWS, ROWS) if direction == "key_grads" else (ROWS, columns, columns)
        inputs = [torch.randn(1, 1, each, size).to(getattr(torch, dtype)) for each in lengths]
        output = ops.scaled_dot_product_attention(*(each.requires_grad_() for each in inputs))
        if direction != "forward":
            output.backward(torch.randn_like(output))

    return MainLoop(architecture, f"attention_{direction}_{dtype}_{size}", run)


@pytest.mark.parametrize("architecture", CDNA)
def test_cdna_holds_two_waves_on_each_simd(architecture):
    image = _code_objects.read(_code_objects.manifest().families["attention"][architecture])
    for name, kernel in code_object.parse(image).kernels.items():
        assert kernel.shared_bytes <= 32 << 10, name
        assert occupancy.waves_per_simd(architecture, kernel, kernel.max_threads)[0] >= 2, name


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
class TestEveryPass:
    def test_a_step_takes_one_trip_that_products_overlap(self, architecture, direction, size):
        loop = main_loop(architecture, direction, "float16", size)
        assert loop.totals["round_trips"] == loop.totals["overlapped_trips"] == loop.steps > 0

    def test_the_lds_is_read_in_words(self, architecture, direction, size):
        loop = main_loop(architecture, direction, "float16", size)
        assert loop.executed("ds_(read|load)_b128")
        assert not loop.executed("ds_(read|load).*(16|8)(_d16|$)(?<!128)")


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("architecture", WITH_MATRIX_CORES)
def test_a_product_takes_few_lds_instructions(architecture, direction, size):
    loop = main_loop(architecture, direction, "bfloat16", size)
    limit = 3 if architecture == "gfx1100" else 1.5
    if (architecture, direction, size) == ("gfx1201", "key_grads", 128):
        limit += 0.25  # Its registers cannot hold the keys as well, so one GEMM in four reads both.
    assert loop.classes["LDS"] / loop.products <= limit


@pytest.mark.parametrize("architecture", WITH_MATRIX_CORES)
def test_the_forward_pass_leaves_little_to_the_vector_unit(architecture):
    loop = main_loop(architecture, "forward", "bfloat16", 128)
    assert loop.valu / loop.products <= {"gfx1100": 12, "gfx1201": 9}.get(architecture, 5)


def test_cdna_4_multiplies_32_deep():
    loop = main_loop("gfx950", "forward", "bfloat16", 128)
    assert loop.executed("mfma") == ["v_mfma_f32_16x16x32_bf16"]


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(("architecture", "limit"), [("gfx906", 45), ("gfx1030", 90)])
def test_chips_without_matrix_cores_multiply_pairs(architecture, limit, direction):
    loop = main_loop(architecture, direction, "float16", 128)
    assert loop.executed("v_dot2")
    assert not loop.executed("ds_bpermute")
    products = {"forward": 2, "query_grads": 3, "key_grads": 4}[direction] * 128**3 / 16**3
    assert loop.valu / products <= limit


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("page_size", [None, 64])
def test_a_step_of_decoding_loads_16_kib_in_one_trip(architecture, size, page_size):
    def run(keys):
        query = torch.randn(1, 1, 4, size).half()
        cache = torch.randn(keys, 1, size).half().unflatten(0, (-1, page_size or keys))
        table = page_size and torch.arange(len(cache), dtype=torch.int32)[None]
        _flash.attend_to_cache(query, cache, cache.clone(), block_table=table, splits=1)

    loop = MainLoop(architecture, f"attention_cached_forward_float16_{size}", run)
    assert loop.totals["round_trips"] == loop.steps > 0
    assert loop.totals["bytes_in_flight"] / loop.steps * loop.threads >= 16 << 10
