"""Graphs change nothing but the speed, and come unasked only where nobody could notice."""

import concurrent.futures
import copy
import functools
import threading
import types

import pytest
import torch
import tqdm
import transformers
from torch import nn

from opkiln import _placement
from opkiln.deepspeed._ops.transformer_inference.injection import capture, graphs
from tests.support.gpus import MockGpu
from tests.workflows.injecting import greedy, inject, injected_layers, new_model, prompts

pytestmark = pytest.mark.usefixtures("calls", "capturing")

WAIT = 3  # The steps until a layer captures unasked.


class RepeatingPool(capture.Pool):
    """The mock cannot capture torch's work. This repeats it on the tensors that it first had."""

    def capture(self, function, *inputs):
        results = function(*inputs)

        def replay():
            new = function(*inputs)
            pairs = zip(results, new, strict=True) if isinstance(new, tuple) else [(results, new)]
            for result, value in pairs:
                result.copy_(value)

        return types.SimpleNamespace(replay=replay), results


@pytest.fixture
def capturing(gpu, monkeypatch):
    threads = threading.enumerate
    earlier = set(threads()) - {threading.current_thread()}  # Those are pytest's.
    monkeypatch.setattr(threading, "enumerate", lambda: list(set(threads()) - earlier))
    monkeypatch.setattr(graphs, "_CALLS_BEFORE_UNASKED", WAIT)
    if isinstance(gpu, MockGpu):
        pool = RepeatingPool()
        monkeypatch.setattr(capture, "pool_for", lambda tensor, place: pool)
        monkeypatch.setattr(torch._C, "_cuda_getAllocatorBackend", lambda: "native", raising=False)


@pytest.fixture
def unasked(gpu):
    """The shapes for which a layer has graphs after a long enough text."""
    return int(_placement.placement(torch.ones(1, device=gpu.device)).vendor == "cuda")


def shapes(engine):
    (count,) = {len(layer.opkiln_graphs._by_shape) for layer in injected_layers(engine)}
    return count


def logits_of(engine, inputs, tokens=WAIT + 2, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return torch.stack(greedy(engine, inputs, tokens, **options).logits)


def with_and_without(gpu, name, dtype=torch.float16):
    original = new_model(name).to(gpu.device)
    return inject(original, dtype), inject(original, dtype, enable_cuda_graph=False)


@pytest.mark.parametrize("name", ["gpt2", "llama with groups", "gptj", "opt with late norms"])
def test_a_long_text_gets_graphs_and_the_same_bits(gpu, unasked, name):
    (engine, plain), inputs = with_and_without(gpu, name), prompts(gpu.device, lengths=(4, 2))
    greedy(engine, inputs, 2)
    assert shapes(engine) == 0
    with torch.inference_mode():
        first = logits_of(engine, inputs)
    assert shapes(engine) == unasked
    assert torch.equal(first, logits_of(plain, inputs))
    assert torch.equal(first, logits_of(engine, inputs))
    assert all(layer.opkiln_graphs is None for layer in injected_layers(plain))
    assert shapes(copy.deepcopy(engine.module)) == 0


def test_beams_and_samples_are_the_same(gpu, unasked):
    engines, inputs = with_and_without(gpu, "gpt2"), prompts(gpu.device, lengths=(4,))
    texts = []
    for engine in engines:
        torch.manual_seed(0)
        samples = engine.generate(**inputs, max_new_tokens=WAIT + 3, do_sample=True)
        texts.append([samples, greedy(engine, inputs, WAIT + 3, num_beams=2)])
    torch.testing.assert_close(*texts)
    assert shapes(engines[0]) == 2 * unasked


def swap(layer):
    layer.mlp.output_w = nn.Parameter(-layer.mlp.output_w)


def transpose_in_place(layer):
    layer.attention.attn_ow.data = layer.attention.attn_ow.data.t()


def edit_the_config(layer):
    layer.config.epsilon = 0.5


def hook(layer):
    layer.mlp.register_forward_hook(lambda _, args, output: -output)


@pytest.mark.parametrize("change", [swap, transpose_in_place, edit_the_config, hook])
@torch.no_grad()
def test_a_change_between_two_replays(gpu, change):
    inputs, results = prompts(gpu.device, lengths=(3, 3)), []
    for engine in with_and_without(gpu, "gpt2"):
        cache = engine(**inputs, past_key_values=transformers.DynamicCache()).past_key_values
        step = functools.partial(engine, inputs["input_ids"][:, :1], past_key_values=cache)
        before = [step(output_hidden_states=True).hidden_states[1] for _ in range(WAIT + 1)]
        change(injected_layers(engine)[1])
        results.append([before, step().logits])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_nothing_is_captured_while_another_thread_lives(gpu, unasked):
    engine, inputs = with_and_without(gpu, "gpt2")[0], prompts(gpu.device, lengths=(3,))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        expected = pool.submit(logits_of, engine, inputs).result()
        assert shapes(engine) == 0
    monitor = tqdm.TMonitor(tqdm.tqdm, 10)
    logits_of(engine, inputs)
    monitor.exit()
    assert shapes(engine) == unasked
    with concurrent.futures.ThreadPoolExecutor(2) as pool:  # Any thread may replay them.
        other = {"input_ids": inputs["input_ids"].flip(1)}
        actual, _ = pool.map(functools.partial(logits_of, engine), [inputs, other])
    assert torch.equal(actual, expected)


def test_nor_in_float32_or_without_torchs_allocator(gpu, monkeypatch):
    inputs = prompts(gpu.device, lengths=(3,))
    engine = with_and_without(gpu, "gpt2", torch.float32)[0]
    logits_of(engine, inputs)
    assert shapes(engine) == 0
    monkeypatch.setattr(torch._C, "_cuda_getAllocatorBackend", lambda: "pluggable")
    logits_of(engine.half(), inputs)
    assert shapes(engine) == 0


def test_graphs_that_do_not_fit_are_done_without(gpu, unasked, monkeypatch):
    (engine, plain), inputs = with_and_without(gpu, "gpt2"), prompts(gpu.device, lengths=(3,))
    attempts = []

    def out_of_memory(*_):
        attempts.append(None)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(graphs, "_capture", out_of_memory)
    assert torch.equal(*(logits_of(each, inputs, 3 * WAIT) for each in (engine, plain)))
    assert len(attempts) == 2 * unasked  # Each layer tries once.


@pytest.mark.parametrize("name", ["bert", "llama"])
@torch.no_grad()
def test_those_that_are_asked_for_come_at_once(gpu, name):
    original = new_model(name, hidden_act="mish").to(gpu.device)
    engine, plain = (inject(original, enable_cuda_graph=each) for each in (True, False))
    inputs = prompts(gpu.device, lengths=(4, 2))
    run = (lambda model: model(**inputs).logits) if name == "bert" else None
    run = run or functools.partial(logits_of, inputs=inputs, tokens=2)
    assert torch.equal(run(engine), run(plain))
    assert shapes(engine) == 1


@pytest.mark.real_gpu
def test_two_models_replay_on_two_streams_at_once(gpu):
    inputs, work = prompts(gpu.device), []

    def generate(engine, stream):
        with torch.cuda.stream(stream):
            return logits_of(engine, inputs, 20).cpu()

    for name in ("gpt2", "llama"):
        engine, stream = inject(new_model(name), enable_cuda_graph=True), torch.cuda.Stream()
        torch.cuda.synchronize()
        work.append((engine, stream, generate(engine, stream)))
    engines, streams, expected = zip(*work, strict=True)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        actual = tuple(pool.map(generate, engines, streams))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.real_gpu
def test_graphs_outlast_another_models_and_torchs_caches(gpu):
    inputs = prompts(gpu.device)
    engines = [inject(new_model("gpt2"), torch.float16, enable_cuda_graph=True) for _ in range(2)]
    expected = [logits_of(each, inputs) for each in engines]
    for layer in injected_layers(engines[0]):
        layer.opkiln_graphs = None
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.testing.assert_close([logits_of(each, inputs) for each in engines], expected)
