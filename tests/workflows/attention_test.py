"""DeepSpeed's Evoformer attention. Older releases run these too."""

import copy

import pytest
import torch
from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention
from deepspeed.ops.op_builder import EvoformerAttnBuilder

from tests.support import attention
from tests.workflows import engines

pytestmark = pytest.mark.usefixtures("calls")


def random(length, size):
    shapes = [(2, 2, length, 2, size)] * 3 + [(2, 2, 1, 1, length), (2, 1, 2, length, length)]
    return [torch.randn(shape).bfloat16() for shape in shapes]


def through_deepspeed(query, key, value, *biases):
    return DS4Sci_EvoformerAttention(query, key, value, list(biases))


@pytest.mark.parametrize(("length", "size", "count"), [(40, 32, 5), (7, 96, 5), (20, 8, 4)])
def test_with_sizes_past_deepspeeds_limits_too(gpu, length, size, count):
    inputs = random(length, size)[:count]
    attention.check(gpu.on_gpu, through_deepspeed, attention.plain_evoformer, inputs)


def test_four_dimensions_and_no_bias(gpu):
    inputs = [each[0] for each in random(20, 8)[:3]]
    attention.check(gpu.on_gpu, through_deepspeed, attention.plain_evoformer, inputs)


def test_the_compiled_modules_functions_under_deepspeeds_own_autograd(gpu, calls):
    from deepspeed.ops.deepspeed4science import evoformer_attn

    evoformer_attn.kernel_ = EvoformerAttnBuilder().load()
    own, inputs = evoformer_attn.EvoformerFusedAttention.apply, random(40, 32)
    inputs[3][1, 1] = -torch.inf
    attention.check(gpu.on_gpu, own, attention.plain_evoformer, inputs)
    inputs = [*map(gpu.on_gpu, inputs)]
    inputs[3][0, 1] = -1e9
    results = [attention.with_gradients(f, inputs, inputs[0]) for f in (own, through_deepspeed)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert calls == {"evoformer_attn.attention", "evoformer_attn.attention_bwd"}


def test_it_compiles_whole(gpu):
    inputs = [*map(gpu.on_gpu, random(8, 8))]
    compiled = torch.compile(through_deepspeed, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), through_deepspeed(*inputs))


def test_skipping_the_op_leaves_it_to_deepspeed(gpu, monkeypatch):
    inputs = [*map(gpu.on_gpu, random(8, 8))]
    through_deepspeed(*inputs)
    monkeypatch.setenv("OPKILN_DEEPSPEED_SKIP", "evoformer_attn")
    with pytest.raises(AssertionError, match="seq_len must be greater than 16"):
        through_deepspeed(*inputs)


class Block(torch.nn.Module):
    """Row attention over an alignment, with a bias from the pairs, a gate and a residual."""

    def __init__(self):
        super().__init__()
        self.norm, self.inputs = torch.nn.LayerNorm(32), torch.nn.Linear(32, 4 * 32)
        self.pair, self.output = torch.nn.Linear(8, 2, bias=False), torch.nn.Linear(32, 32)
        self.attend = through_deepspeed

    def forward(self, alignment, pairs, mask, target):
        *heads, gate = self.inputs(self.norm(alignment)).unflatten(-1, (4, 2, 16)).unbind(-3)
        biases = 1e9 * (mask[:, :, None, None] - 1), self.pair(pairs).permute(0, 3, 1, 2)[:, None]
        attended = self.attend(*(each.bfloat16() for each in (*heads, *biases)))
        output = alignment + self.output((gate.sigmoid() * attended).flatten(-2))
        return (output - target).square().mean()


@pytest.mark.usefixtures("one_rank")
def test_a_block_trains_as_with_the_plain_formula(gpu):
    import deepspeed

    model = Block().to(gpu.device)
    reference = copy.deepcopy(model)
    reference.attend = lambda *x: attention.plain_evoformer(*(each.float() for each in x))
    alignment, mask = torch.randn(1, 3, 24, 32), (torch.rand(1, 3, 24) < 0.8).float()
    batch = [*map(gpu.on_gpu, (alignment, torch.randn(1, 24, 24, 8), mask, alignment.roll(1, 2)))]
    config = engines.config(0, rule="AdamW")
    config["optimizer"]["params"] = options = {"lr": 0.02, "eps": 1e-4, "weight_decay": 0.0}
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    optimizer = torch.optim.AdamW(reference.parameters(), **options)

    losses = []
    for _ in range(12):
        engine.backward(loss := engine(*batch))
        engine.step()
        (expected := reference(*batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append([loss.item(), expected.item()])
    actual, expected = torch.tensor(losses).t()
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)
    assert actual[-1] < 0.6 * actual[0]
