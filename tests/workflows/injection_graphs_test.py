"""Graphs change nothing but the speed, and come unasked only where nobody could notice."""

import _thread
import concurrent.futures
import copy
import functools
import gc
import sys
import threading
import time
import types
import weakref

import pytest
import torch
import tqdm
import transformers
from torch import nn
from torch._inductor.compile_worker.subproc_pool import SubprocPool
from torch.overrides import TorchFunctionMode

from opkiln import _placement
from opkiln.deepspeed._ops.transformer_inference.injection import capture, graphs
from opkiln.deepspeed._ops.transformer_inference.injection.layer_call import LayerCall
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
    frames = sys._current_frames
    earlier = frames().keys() - {threading.get_ident()}  # Those are pytest's.
    monkeypatch.setattr(sys, "_current_frames", lambda: dict.fromkeys(frames().keys() - earlier))
    monkeypatch.setattr(graphs.Graphs, "_has_failed_unasked", False)
    monkeypatch.setattr(capture, "_pools", weakref.WeakValueDictionary())
    monkeypatch.setattr(graphs, "_CALLS_BEFORE_UNASKED", WAIT)
    if isinstance(gpu, MockGpu):
        from tests.mock_device import memory

        pool_for, on_a_gpu = capture.pool_for, types.SimpleNamespace(is_cpu=False)
        monkeypatch.setattr(capture, "Pool", RepeatingPool)
        monkeypatch.setattr(capture, "pool_for", lambda _, place: pool_for(on_a_gpu, place))
        monkeypatch.setattr(
            graphs, "_HARMLESS_MODES", (*graphs._HARMLESS_MODES, memory.Inheritance)
        )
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
    assert shapes(engine) == unasked == injected_layers(engine)[0].opkiln_graphs.are_captured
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


def test_inductors_idle_thread_does_not_count_and_a_bare_one_does(gpu, unasked):
    engine, inputs = with_and_without(gpu, "gpt2")[0], prompts(gpu.device, lengths=(3,))
    started, may_end = threading.Event(), threading.Event()

    def wait(*_):
        started.set()
        may_end.wait()

    bare = _thread.start_new_thread(wait, ())
    started.wait()
    try:
        logits_of(engine, inputs)
        assert shapes(engine) == 0
    finally:
        may_end.set()
    while bare in sys._current_frames():
        time.sleep(0.01)

    may_end.clear()
    # A real pool would start a process for each core.
    reader = threading.Thread(target=functools.wraps(SubprocPool._read_thread)(wait))
    reader.start()
    try:
        logits_of(engine, inputs)
        assert shapes(engine) == unasked
    finally:
        may_end.set()
        reader.join()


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


def test_a_capture_that_fails_is_an_error_only_if_it_was_asked_for(
    gpu, unasked, monkeypatch, caplog
):
    (engine, plain), inputs = with_and_without(gpu, "gpt2"), prompts(gpu.device, lengths=(3,))
    after_attention, calls = LayerCall.after_attention, []

    def fail_after_warming_up(*arguments):
        calls.append(after_attention(*arguments))
        if len(calls) % 2 == 0 or isinstance(gpu, MockGpu):
            raise RuntimeError("It cannot be captured")
        return calls[-1]

    monkeypatch.setattr(LayerCall, "after_attention", fail_after_warming_up)
    texts = []
    for each in (engine, plain, engine):
        torch.manual_seed(0)
        texts.append(each.generate(**inputs, max_new_tokens=3 * WAIT, do_sample=True))
    torch.testing.assert_close(texts[:2], texts[1:])
    assert caplog.text.count("It cannot be captured") == unasked
    assert shapes(engine) == 0
    with pytest.raises(RuntimeError, match="It cannot be captured"):
        greedy(inject(new_model("gpt2").to(gpu.device), enable_cuda_graph=True), inputs, 2)


class Halving(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.mul_(0.5) if func in (torch.addmm, nn.functional.linear) else result


def test_no_graph_is_captured_or_replayed_under_a_function_mode(gpu, monkeypatch):
    original, inputs = new_model("gpt2").to(gpu.device), prompts(gpu.device, lengths=(3,))
    engine, plain = (inject(original, enable_cuda_graph=each) for each in (True, False))
    with Halving():
        expected = logits_of(plain, inputs)
        assert torch.equal(logits_of(engine, inputs), expected)
    assert shapes(engine) == 0
    with torch.device(gpu.device):  # This is such a mode too.
        assert not torch.equal(logits_of(engine, inputs), expected)
    assert shapes(engine) == 1
    monkeypatch.delattr(LayerCall, "attend_into")  # Only a replay calls it.
    with Halving():
        assert torch.equal(logits_of(engine, inputs), expected)


def test_a_pool_goes_with_the_last_model_that_has_graphs_in_it(gpu):
    original, inputs = new_model("gpt2").to(gpu.device), prompts(gpu.device, lengths=(3,))
    engines = [inject(original, enable_cuda_graph=True) for _ in range(2)]
    assert torch.equal(*[logits_of(each, inputs, 2) for each in engines])
    for _ in range(2):
        assert len(capture._pools) == 1
        engines.pop()
        gc.collect()
    assert not capture._pools


@pytest.mark.launches_nothing
def test_a_fifth_stream_takes_the_place_of_one_that_is_done(gpu):
    x = torch.ones(1, device=gpu.device)
    places = [_placement.placement(x)._replace(stream=each) for each in range(5)]
    pools = [capture.pool_for(x, each) for each in places]
    assert [each is None for each in pools] == [False] * 4 + [True]
    assert capture.pool_for(x, places[1]) is pools[1]
    slot = pools.pop(0)._slot
    assert capture.pool_for(x, places[4])._slot is slot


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


@pytest.mark.real_gpu
def test_models_that_come_and_go_do_not_add_up_in_memory(gpu):
    original, inputs = new_model("gpt2").to(gpu.device), prompts(gpu.device)
    expected = logits_of(inject(original, torch.float16, enable_cuda_graph=False), inputs)
    allocated = []
    for _ in range(6):
        engine = inject(original, torch.float16, enable_cuda_graph=True)
        logits_of(engine, inputs)
        allocated.append(torch.cuda.memory_allocated())
        if len(allocated) > 4:  # The graphs may have the workspace of a model that is gone.
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        assert torch.equal(logits_of(engine, inputs), expected)
        assert shapes(engine) == 1
        del engine
        gc.collect()
        assert not capture._pools
    assert allocated[4] - allocated[1] < 2**20  # Each workspace would be several times that.


@pytest.mark.real_gpu
@pytest.mark.parametrize("is_users_first", [True, False])
def test_inference_mode_sets_no_trap_between_these_graphs_and_the_users(gpu, is_users_first):
    def users_graph():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            numbers = torch.rand(64, device=gpu.device)
        graph.replay()
        first = numbers.clone()
        graph.replay()
        assert not torch.equal(numbers, first)
        return graph

    (engine, plain), inputs = with_and_without(gpu, "gpt2"), prompts(gpu.device, lengths=(3,))
    torch.rand(64, device=gpu.device)
    gc.collect()  # An older graph would decide the mode of the generator's tensors.
    with torch.inference_mode():
        theirs = users_graph() if is_users_first else None
    with torch.inference_mode(not is_users_first):
        assert torch.equal(logits_of(engine, inputs), logits_of(plain, inputs))
    assert shapes(engine) == (torch.version.hip is None)
    del theirs
    users_graph()
