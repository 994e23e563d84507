"""The CPU gives the same bits on every instruction set and any number of threads."""

import pytest
import torch

import opkiln.optim
from opkiln import _cpu, _native
from tests.support import references
from tests.support.training import assert_same_bits, everything, keys_of, random_params, train

SHAPES = [(1,), (63,), (65,), (16385,), (7, 20_011)]
FORMATS = [
    (torch.float32, {}),
    (torch.float16, {"state_dtype": torch.float32}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"stochastic_rounding": True}),
    (torch.float32, {"state_dtype": torch.bfloat16, "stochastic_rounding": True}),
]


@pytest.fixture(autouse=True)
def settings():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.set_flush_denormal(False)


def variants(monkeypatch):
    assert len(_native.cpu_instruction_sets()) > 1, "nothing to compare on this CPU"
    for name in _native.cpu_instruction_sets():
        for threads in (1, 2, 5):
            monkeypatch.setattr(_cpu, "BEST", _cpu.Cpu(name))
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            yield


@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
@pytest.mark.parametrize("name", references.BY_NAME)
def test_training(monkeypatch, name, dtype, options):
    runs = []
    for _ in variants(monkeypatch):
        params = random_params(torch.clone, dtype, SHAPES)
        runs.append(
            getattr(opkiln.optim, name)(
                params, lr=0.05, weight_decay=0.1, max_grad_norm=100.0, **options
            )
        )
        train(runs[-1:], steps=2)
        assert_same_bits(runs[-1], runs[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_arbitrary_bit_patterns(monkeypatch, dtype):
    """Denormals, infinities and overflows. Only which NaN comes out may differ."""
    runs = []
    for _ in variants(monkeypatch):
        param, grad, *state = torch.randint(256, (4, 2**18), dtype=torch.uint8).view(dtype)
        param.grad = grad
        runs.append(opkiln.optim.Adam([param], weight_decay=0.1))
        runs[-1].state[param] = {"step": 3, "exp_avg": state[0], "exp_avg_sq": state[1].abs()}
        runs[-1].step()
        for key in keys_of(runs[0]):
            actual, first = everything(runs[-1], key), everything(runs[0], key)
            torch.testing.assert_close(actual, first, rtol=0, atol=0, equal_nan=True)


def test_a_fused_multiply_add_rounds_once(monkeypatch):
    """g * g + sum is just past a tie of fp32, by less than fp64 holds."""
    for _ in variants(monkeypatch):
        param = torch.zeros(100)
        param.grad = torch.full_like(param, 1 + 2**-12)
        optimizer = opkiln.optim.Adagrad([param], initial_accumulator_value=2**-80)
        optimizer.step()
        assert (everything(optimizer, "sum") == 1 + 2**-11 + 2**-23).all()


def test_denormals_are_kept_whatever_the_caller_has_set(monkeypatch):
    for _ in variants(monkeypatch):
        param = torch.zeros(200_000)
        param.grad = torch.full_like(param, 2.0**-70)
        optimizer = opkiln.optim.Adagrad([param])
        assert torch.set_flush_denormal(True)
        optimizer.step()
        assert (torch.tensor(2.0**-70) ** 2).view(torch.int32) == 0  # The setting is back.
        torch.set_flush_denormal(False)
        assert (optimizer.state[param]["sum"].view(torch.int32) == 2**9).all()
