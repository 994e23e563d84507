"""An injected layer runs as one plan, or op by op where torch must see it, and keeps no state."""

import concurrent.futures

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from opkiln._core import planning
from tests.workflows.injecting import (
    DECODERS,
    TOLERANCES,
    assert_same_logits,
    greedy,
    inject,
    injected_layers,
    new_model,
    prompts,
)

pytestmark = pytest.mark.usefixtures("calls")


@pytest.mark.parametrize("name", ["gpt2", "llama with groups", "gpt_neo", "gptj"])
def test_other_lengths_and_batches_are_not_planned_again(gpu, name):
    engine = inject(new_model(name).to(gpu.device))
    # A shorter prompt would fit in one warp, and such a launch has a plan of its own.
    greedy(engine, prompts(gpu.device, lengths=(18, 4)), 3)
    plans = planning.count_plans()
    greedy(engine, prompts(gpu.device, lengths=(21, 4, 2)), 7)
    assert planning.count_plans() == plans


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.names.append(func.__name__)
        return result


@pytest.mark.parametrize("name", ["gpt2", "llama with groups"])
@torch.no_grad()
def test_a_step_asks_torch_for_four_products_and_a_little_memory(gpu, name):
    model, steps = inject(new_model(name).to(gpu.device)).module, []
    layer = injected_layers(model)[-1]
    layer.register_forward_pre_hook(lambda _, *given: steps.append(given), with_kwargs=True)
    greedy(model, prompts(gpu.device, lengths=(5,)), 2)
    args, kwargs = steps[-1]
    with Calls() as calls:
        layer(*args, **kwargs | {"attention_mask": None})
    work = [name for name in calls.names if "empty" not in name]
    assert [name.removeprefix("add") for name in work] == ["mm"] * 4
    assert len(calls.names) <= 10


@pytest.mark.parametrize("name", DECODERS)
def test_a_layer_with_hooks_runs_op_by_op(gpu, name):
    original, inputs = new_model(name).to(gpu.device), prompts(gpu.device)
    engine, lengths = inject(original), []
    for layer in injected_layers(engine):
        layer.attention.register_forward_hook(lambda _, args, out: lengths.append(out.size(1)))
    assert_same_logits(engine, original, inputs)
    assert torch.equal(greedy(engine, inputs, 2), greedy(original, inputs, 2))
    assert lengths == [9, 9, 9, 9, 1, 1]


@torch.no_grad()
def test_the_compiler_and_a_mode_see_the_whole_layer(gpu):
    (layer, _), graphs = injected_layers(inject(new_model("bert").to(gpu.device))), []
    x = torch.randn(2, 5, 60, device=gpu.device)
    compiled = torch.compile(
        layer.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    torch.testing.assert_close(compiled(x), layer(x), **TOLERANCES)
    assert len(graphs) == 1
    with FlopCounterMode(display=False) as counter:
        layer(x)
    weights = sum(each.numel() for each in layer.parameters() if each.dim() == 2)
    assert counter.get_total_flops() >= 2 * 10 * weights


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


def swap(mlp):
    mlp.output_w = nn.Parameter(-mlp.output_w)


def give_new_data(mlp):
    mlp.output_w.data = -mlp.output_w.t().contiguous().t()


def parametrize_it(mlp):
    parametrize.register_parametrization(mlp, "output_w", Negated())


@pytest.mark.parametrize("negate", [swap, give_new_data, parametrize_it])
@pytest.mark.parametrize("has_graphs", [False, True])
@torch.no_grad()
def test_a_weight_that_changes_between_two_tokens(gpu, negate, has_graphs):
    original, inputs = new_model("gpt2").to(gpu.device), prompts(gpu.device, lengths=(5, 5))
    model, token = inject(original, enable_cuda_graph=has_graphs).module, inputs["input_ids"][:, :1]

    def logits(model, change):
        cache = model(**inputs, past_key_values=transformers.DynamicCache()).past_key_values
        before = model(token, past_key_values=cache).logits
        change(model.transformer.h[1].mlp)
        return before, model(token, past_key_values=cache).logits

    expected = logits(original, lambda mlp: mlp.c_proj.weight.neg_())
    torch.testing.assert_close(logits(model, negate), expected, **TOLERANCES)


def test_threads_share_one_model(gpu):
    original = new_model("llama").to(gpu.device)
    model, batches = inject(original).module, [prompts(gpu.device) for _ in range(3)]
    with concurrent.futures.ThreadPoolExecutor(len(batches)) as pool:
        texts = list(pool.map(lambda inputs: greedy(model, inputs, 4), batches))
    torch.testing.assert_close(texts, [greedy(original, inputs, 4) for inputs in batches])


@torch.no_grad()
def test_what_a_kernel_could_not_read_is_refused(gpu):
    layer = injected_layers(inject(new_model("gpt2").to(gpu.device)))[0]
    x = torch.randn(2, 1, 60, device=gpu.device)
    with pytest.raises(ValueError, match=r"hidden_states must be \[batch, tokens, width\]"):
        layer(x[0])
    with pytest.raises(ValueError, match=r"hidden_states must be \[batch, tokens, 60\]"):
        layer(x[..., 1:])
    layer.mlp.output_w.data = layer.mlp.output_w.half()
    with pytest.raises(TypeError, match=r"output_w must be torch\.float32 like attn_qkvw"):
        layer(x)


@pytest.mark.parametrize("name", ["gpt2", "llama with biases", "opt with late norms"])
@torch.no_grad()
def test_a_weight_of_the_wrong_shape_is_named(gpu, name):
    engine, inputs = inject(new_model(name).to(gpu.device)), prompts(gpu.device)
    expected = engine(**inputs).logits
    for path, parameter in injected_layers(engine)[0].named_parameters():
        whole, key = parameter.data, path.rpartition(".")[2]
        wrong = [whole[2:]]
        if whole.dim() == 2 and key != "attn_qkvw":
            wrong += [whole[:, 2:], whole[0]]
        for parameter.data in wrong:
            with pytest.raises(ValueError, match=key):
                engine(**inputs)
        parameter.data = whole
    assert torch.equal(engine(**inputs).logits, expected)
