"""SparseSelfAttention. Only the older releases have it, so older_releases_test runs these."""

import contextlib
import functools
import io
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from deepspeed.ops import sparse_attention as sparse

from tests.support import attention

pytestmark = pytest.mark.usefixtures("calls")

KINDS = ["Dense", "Fixed", "Variable", "BigBird", "BSLongformer", "LocalSlidingWindow"]
LENGTH = 112


def module_of(kind, **options):
    config = getattr(sparse, f"{kind}SparsityConfig")(num_heads=2)
    module = sparse.SparseSelfAttention(config, max_seq_length=128, **options)
    return module, attention.spread(module.master_layout, 16, LENGTH, LENGTH)


def heads():
    return [torch.randn(2, 2, LENGTH, 16).half() for _ in range(3)]


def test_each_layout_of_one_length_gets_its_own_result(gpu):
    inputs, outputs = heads(), set()
    for module, allowed in map(module_of, KINDS):
        reference = functools.partial(attention.plain, allowed=allowed)
        outputs.add(attention.check(gpu.on_gpu, module, reference, inputs)[0].double().sum().item())
    assert len(outputs) == len(KINDS)
    assert not [name for name in sys.modules if name.endswith("sparse_attention.matmul")]


@pytest.mark.parametrize("mode", ["add", "mul"])
def test_the_masks_and_the_relative_positions(gpu, mode):
    module, allowed = module_of("Fixed", key_padding_mask_mode=mode, attn_mask_mode=mode)
    padding, pattern = torch.rand(2, 1, 1, LENGTH) < 0.8, torch.ones(LENGTH, LENGTH).tril().bool()
    masks = [each.int() if mode == "mul" else each.half().log() for each in (padding, pattern)]
    attention.check(
        gpu.on_gpu,
        lambda query, key, value, rpe: module(query, key.mT, value, rpe, *map(gpu.on_gpu, masks)),
        functools.partial(attention.plain, allowed=allowed & padding & pattern),
        [*heads(), torch.randn(2, 2, LENGTH, LENGTH).half()],
    )


def test_it_compiles_whole_and_gives_a_contiguous_result(gpu):
    module, inputs = module_of("Fixed")[0], [*map(gpu.on_gpu, heads())]
    module._need_layout_synchronization = False
    output = module(*inputs)
    assert output.is_contiguous()
    assert torch.equal(torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs), output)


@pytest.mark.usefixtures("one_rank")
def test_berts_layer_with_a_process_group(gpu):
    config = SimpleNamespace(hidden_size=32, num_attention_heads=2)
    layer = sparse.BertSparseSelfAttention(config, sparse.FixedSparsityConfig(num_heads=2)).half()
    x, mask = torch.randn(2, 80, 32).half(), torch.randn(2, 80).half()
    inputs = (
        each(x).view(2, 80, 2, 16).transpose(1, 2).double()
        for each in (layer.query, layer.key, layer.value)
    )
    allowed = attention.spread(layer.sparse_self_attention.master_layout, 16, 80, 80)
    expected = attention.plain(*inputs, mask[:, None, None], allowed=allowed).transpose(1, 2)
    actual = layer.to(gpu.device)(gpu.on_gpu(x), gpu.on_gpu(mask))
    torch.testing.assert_close(actual.cpu().double(), expected.flatten(2), rtol=2e-3, atol=2e-3)
    assert not layer.sparse_self_attention._need_layout_synchronization


@pytest.mark.launches_nothing
def test_too_long_a_sequence_is_refused(gpu):
    x = gpu.on_gpu(torch.ones(1, 2, 144, 16).half())
    with pytest.raises(ValueError, match="The length 144 is over max_seq_length, 128"):
        module_of("Dense")[0](x, x, x)


@pytest.mark.launches_nothing
def test_ds_report_shows_both_ops_as_installed(gpu):
    from deepspeed import env_report

    with contextlib.redirect_stdout(io.StringIO()) as report:
        env_report.op_report(verbose=False)
    installed = re.findall(r"^(\w+) \.+ \S*\[YES\].*\[OKAY\]", report.getvalue(), re.M)
    assert {"evoformer_attn", "sparse_attn"} <= set(installed)
