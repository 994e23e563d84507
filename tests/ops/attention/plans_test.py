"""What a call of attention costs the host, counted in launches, nodes of autograd and plans."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from opkiln import ops
from opkiln._core import planning
from tests.mock_device.session import mock_gpus
from tests.support import attention


@pytest.fixture
def machine():
    with mock_gpus("gfx942") as machine:
        yield machine


def evoformer(query, key, value, mask_bias=None, pair_bias=None, layout=None):
    return ops.evoformer_attention(query, key, value, mask_bias=mask_bias, pair_bias=pair_bias)


def sparse(query, key, value, mask_bias=None, pair_bias=None, layout=None):
    biases = {"mask_bias": mask_bias, "pair_bias": pair_bias}
    return ops.block_sparse_attention(query, key, value, layout, 16, **biases)


def problem(function, length=20, count=3):
    """Returns the five tensors that have gradients, and a layout."""
    heads = (1, count, length, 2, 16) if function is evoformer else (count, 2, length, 16)
    shapes = [heads] * 3 + [(count, 1, 1, length), (2, length, length)]
    layout = torch.ones(2 * [-(-length // 16)], dtype=torch.bool)
    return [torch.randn(shape).half().requires_grad_() for shape in shapes], layout


def both_passes(function, leaves, layout=None):
    output = function(*leaves, layout=layout)
    torch.autograd.grad(output, leaves, leaves[0])


def launched(machine):
    names = [each.kernel.removeprefix("attention_") for each in machine.launches]
    return [name.partition("_float16")[0] for name in names]


def test_with_no_bias_only_the_passes_are_launched(machine):
    both_passes(evoformer, problem(evoformer)[0][:3])
    assert launched(machine) == ["forward", "query_grads", "key_grads"]


@pytest.mark.parametrize("function", [evoformer, sparse])
def test_the_biases_and_the_layout_share_their_launches(machine, function):
    both_passes(function, *problem(function))
    backward = ["arrange", "query_grads", "key_grads", "pair_grads", "add_up"]
    assert launched(machine) == ["arrange", "forward", *backward]


@pytest.mark.parametrize("function", [evoformer, sparse])
def test_one_node_leads_straight_to_the_inputs(machine, function):
    leaves, layout = problem(function)
    output = function(*leaves, layout)
    nodes = output.grad_fn.next_functions
    assert [id(node.variable) for node, _ in nodes if node] == [*map(id, leaves)]


@pytest.mark.parametrize("function", [evoformer, sparse])
def test_torch_only_allocates(machine, function):
    leaves, layout = problem(function)
    with profile(activities=[ProfilerActivity.CPU]) as record:
        both_passes(function, leaves, layout)
    names = {each.name for each in record.events()}
    work = {name for name in names if name.startswith("aten::") and "empty" not in name}
    assert any("empty" in name for name in names)
    assert work <= {"aten::to", "aten::fill_"}


@pytest.mark.parametrize("function", [evoformer, sparse])
def test_one_plan_serves_every_length_and_batch(machine, function):
    both_passes(function, *problem(function))
    plans = planning.count_plans()
    for length, count in (2, 2), (64, 9), (65, 2), (130, 4):
        both_passes(function, *problem(function, length, count))
    assert planning.count_plans() == plans


def test_an_expanded_pair_bias_is_arranged_once(machine):
    (query, key, value, _, pairs), _ = problem(evoformer)
    expanded = pairs[:1].expand_as(pairs)
    results = [
        attention.with_gradients(lambda *x: evoformer(*x[:3], None, x[3]), given, query)
        for given in ([query, key, value, expanded], [query, key, value, expanded.clone()])
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    blocks = [each.blocks for each in machine.launches if each.kernel == "attention_arrange"]
    assert blocks == [4, 8, 8, 16]
