"""A model with `attn_implementation="opkiln"` compiles without a break, whole or by layers."""

import pytest
import torch

from tests.transformers.models import assert_generates, padded, step, tiny


@pytest.fixture
def backend():
    """Notes in `masks` the shape of the mask that each traced call gives to the kernels."""

    def compile_graph(graph, inputs):
        for node in graph.graph.nodes:
            if "opkiln.flash_attention" in str(node.target):
                mask = node.args[3]
                compile_graph.masks.append(mask and tuple(mask.meta["example_value"].shape))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compile_graph.masks = []
    return compile_graph


def test_a_whole_model_keeps_its_window_and_its_mask_of_keys(place, backend):
    trio = tiny("mistral", place, num_hidden_layers=1)
    trio.ours.compile(fullgraph=True, backend=backend)
    trio.assert_close(step(padded("left") | {"use_cache": False}))
    assert backend.masks == [(3, 1, 1, 13)]
    trio.assert_close(step(padded("right", [[3, 4, 5, 6, 7, 8], [9]]) | {"use_cache": False}))


def test_packed_rows_in_a_whole_model(place, backend):
    trio = tiny("llama", place, num_hidden_layers=1)
    trio.ours.compile(fullgraph=True, backend=backend)
    inputs = padded("left", [[3, 4, 5, 6, 7]]) | {"attention_mask": None, "use_cache": False}
    trio.assert_close(step(inputs | {"position_ids": torch.tensor([[0, 1, 0, 1, 2]])}))


def test_layers_that_are_compiled_alone(place, backend):
    trio = tiny("mistral", place, num_hidden_layers=1)
    trio.ours.model.layers[0].compile(fullgraph=True, backend=backend)
    for inputs in (padded("left"), padded("right"), padded("left", [[3, 4, 5, 6, 7, 8], [9]])):
        trio.assert_close(step(inputs | {"use_cache": False}))
    assert backend.masks[0] == (3, 1, 1, 13)
    assert len(backend.masks) == 2


def test_generation_with_a_static_cache(place, backend):
    trio = tiny("llama", place, num_hidden_layers=1)
    trio.ours.forward = torch.compile(trio.ours.forward, fullgraph=True, backend=backend)
    options = {"cache_implementation": "static", "disable_compile": True}
    assert_generates(trio, padded("left"), **options)
    assert len(backend.masks) == 2


def test_a_graph_that_breaks_after_the_mask_is_made(place, backend):
    trio = tiny("mistral", place, num_hidden_layers=1)
    layer = trio.ours.model.layers[0]
    layer.input_layernorm.forward = torch.compiler.disable(layer.input_layernorm.forward)
    trio.ours.compile(backend=backend)
    trio.assert_close(step(padded("left") | {"use_cache": False}))
    assert backend.masks == [(3, 1, 1, 13)]


def test_checkpointed_layers_in_a_whole_model(place):
    torch.compiler.reset()
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    trio = tiny("bert", place, num_hidden_layers=1, **dropouts)
    trio.ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    trio.ours.disable_input_require_grads()  # The compiler cannot trace that hook.
    trio.ours.compile(fullgraph=True, backend="aot_eager")
    for inputs in (padded("left"), padded("right", [[3, 4, 5, 6, 7, 8], [9]])):
        trio.assert_close(step(inputs | {"use_cache": False}))
