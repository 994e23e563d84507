"""FastGen's mixture of experts: `cutlass_ops`, and the routing of `ragged_device_ops`."""

import pytest
import torch

from opkiln._core import planning
from opkiln.deepspeed._ops import cutlass_ops
from opkiln.deepspeed._ops.ragged_device_ops.moe import moe_gather, moe_scatter, top_k_gating
from tests.support import moe
from tests.support.tensors import LAYOUTS, assert_accurate, laid_out

SILU = 2
STEPS = {
    top_k_gating: "counts scores assignments offsets logits batch",
    moe_scatter: "by_expert ends slots input counts assignments offsets",
    cutlass_ops.moe_gemm: "results by_expert weight bias ends activation",
    moe_gather: "output results scores slots counts normalizes",
}


def layer(put, tokens=9, experts=5, top_k=3, inputs=24, outputs=16, dtype=torch.float16):
    """Returns every argument of the four steps. The last token is padding."""
    random = {
        "logits": (tokens, experts),
        "input": (tokens, inputs),
        "weight": (experts, inputs, outputs),
        "bias": (experts, outputs),
    }
    written = {
        "scores": ((tokens, top_k), torch.float32),
        **dict.fromkeys(["assignments", "offsets", "slots"], ((tokens, top_k), torch.int32)),
        "ends": ((experts,), torch.int64),
        "by_expert": ((tokens * top_k, inputs), dtype),
        "results": ((tokens * top_k, outputs), dtype),
        "output": ((tokens, outputs), dtype),
    }
    tensors = {name: torch.randn(shape).to(dtype) for name, shape in random.items()}
    tensors |= {name: torch.full(shape, 7, dtype=kind) for name, (shape, kind) in written.items()}
    tensors |= {"counts": torch.zeros(experts).int(), "batch": torch.tensor([tokens - 1, 1]).int()}
    return {name: put(each) for name, each in tensors.items()} | {
        "activation": SILU,
        "normalizes": True,
    }


def run(arguments, steps=STEPS):
    for step in steps:
        step(*map(arguments.get, STEPS[step].split()))


def check(arguments):
    """The reference gives every token to every expert, and sorts nothing."""
    names = "logits", "input", "weight", "bias", "output", "counts"
    logits, input, weight, bias, output, counts = (arguments[name].cpu() for name in names)
    real, top_k = max(int(arguments["batch"][0]), 0), arguments["scores"].size(1)
    _, scores, experts, _ = moe.routing(logits[:real], top_k, real, counts)
    results = moe.ACTIVATIONS[SILU](input[:real].double() @ weight.double() + bias[:, None])
    chosen = results[experts.long(), torch.arange(real)[:, None]]
    shares = (scores / scores.sum(1, keepdim=True))[..., None]
    rounded = (shares * chosen.to(output.dtype)).sum(1).to(output.dtype)
    assert_accurate(output[:real], (shares * chosen).sum(1), rounded)
    assert (output[real:] == 7).all()
    assert not counts.any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_in_any_layout(put, layout):
    arguments = layer(lambda each: laid_out(put(each), layout), dtype=torch.bfloat16)
    version = arguments["output"]._version
    run(arguments)
    check(arguments)
    assert (arguments["results"][-3:] == 7).all()
    assert arguments["output"]._version > version


@pytest.mark.parametrize(
    "sizes",
    [
        {"inputs": 13, "outputs": 5},
        {"inputs": 0},
        {"outputs": 0},
        {"tokens": 0},
        {"tokens": 1},
        {"experts": 1, "top_k": 1},
        {"tokens": 3, "experts": 270, "top_k": 10},
    ],
    ids=str,
)
def test_a_layer_of_any_size(put, sizes):
    arguments = layer(put, **sizes)
    run(arguments)
    check(arguments)


def test_a_replayed_graph_follows_new_logits_and_a_new_number_of_tokens(gpu):
    arguments = layer(gpu.on_gpu)
    run(arguments)
    with gpu.capture() as replay:
        run(arguments)
    arguments["logits"].neg_()
    arguments["batch"].fill_(4)
    arguments["output"].fill_(7)
    replay()
    check(arguments)


def test_every_buffer_repeats_its_bits(gpu):
    first = layer(gpu.on_gpu, tokens=150)
    second = {
        name: gpu.on_gpu(each) if torch.is_tensor(each) else each for name, each in first.items()
    }
    run(first)
    run(second)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_other_batch_sizes_need_no_new_plans(gpu):
    run(layer(gpu.on_gpu, tokens=4))
    plans = planning.count_plans()
    for tokens in (2, 7, 13):
        run(arguments := layer(gpu.on_gpu, tokens=tokens))
        check(arguments)
    assert planning.count_plans() == plans


def test_the_product_may_overwrite_its_input(put):
    x, weight = torch.randint(-3, 4, (20, 72)).half(), torch.randint(-3, 4, (2, 72, 72)).half()
    ends, both = torch.tensor([3, 20]), put(x)
    cutlass_ops.moe_gemm(both, both, put(weight), None, put(ends), moe.IDENTITY)
    assert torch.equal(both.cpu(), moe.products(x, weight, None, ends).half())


def without_last(dim):
    return lambda tensor: tensor.narrow(dim, 0, tensor.size(dim) - 1)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("step", "name", "spoil", "message"),
    [
        (top_k_gating, "counts", torch.Tensor.long, "expert_counts must be int32, not torch.int64"),
        (
            top_k_gating,
            "counts",
            without_last(0),
            r"expert_counts must be \[experts=5\], not \(4,\)",
        ),
        (top_k_gating, "logits", lambda x: x[:, :2], "top 3 experts, of only 2"),
        (top_k_gating, "logits", torch.flatten, r"logits must be \[tokens, experts\], not \(45,\)"),
        (top_k_gating, "scores", lambda x: x[:, :0], "scores must have a column"),
        (top_k_gating, "offsets", lambda x: x[:1].expand(9, 3), "offsets is written, but"),
        (top_k_gating, "batch", lambda x: None, "batch_metadata must be a tensor"),
        (moe_scatter, "by_expert", without_last(0), r"moe_input must be \[rows=27, channels=24\]"),
        (moe_scatter, "ends", torch.Tensor.int, "expert_count_cumsums must be int64"),
        (moe_scatter, "counts", lambda x: x[:0], "expert_counts must have an element"),
        (moe_scatter, "slots", without_last(0), "mapped_slots must be"),
        (cutlass_ops.moe_gemm, "weight", without_last(1), r"weight must be \[experts, inputs=24, "),
        (cutlass_ops.moe_gemm, "weight", torch.Tensor.bfloat16, "weight must be float16"),
        (cutlass_ops.moe_gemm, "by_expert", torch.Tensor.float, "must be float16 or bfloat16"),
        (cutlass_ops.moe_gemm, "bias", without_last(1), "bias must be"),
        (cutlass_ops.moe_gemm, "ends", without_last(0), "total_rows_before_expert must be"),
        (cutlass_ops.moe_gemm, "activation", lambda x: 3, r"one of \[0, 1, 2, 6\], not 3"),
        (moe_gather, "results", without_last(0), "moe_output must be"),
        (moe_gather, "scores", torch.Tensor.half, "scores must be float32"),
    ],
)
def test_a_bad_argument_is_named(gpu, step, name, spoil, message):
    arguments = layer(gpu.on_gpu)
    arguments[name] = spoil(arguments[name])
    with pytest.raises((TypeError, ValueError), match=message):
        run(arguments, [step])


@pytest.mark.launches_nothing
def test_the_batch_must_be_on_the_gpu(gpu):
    arguments = layer(gpu.on_gpu)
    arguments["batch"] = gpu.on_host(arguments["batch"])
    with pytest.raises(ValueError, match="batch_metadata must be on GPU 0 like logits"):
        run(arguments)


@pytest.mark.parametrize("name", ["mixed_gemm", "mixed_moe_gemm"])
def test_the_mixed_products_are_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=f"does not serve {name},"):
        getattr(cutlass_ops, name)(*[torch.ones(8, 8)] * 4, None, 8, moe.IDENTITY)
