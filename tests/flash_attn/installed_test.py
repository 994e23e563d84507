"""Installs python/compat/flash-attn with pip, and has transformers and DeepSpeed use it.

They are imported only after that, as each decides once whether flash-attn is there. The tensors are
on the host, and the other tests of this folder run the same calls on GPUs.
"""

import importlib
import importlib.metadata
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

import opkiln.flash_attn
from opkiln.ops import _flash
from tests.flash_attn import reference
from tests.support import processes

OFFLINE = ["--no-index", "--no-cache-dir", "--disable-pip-version-check"]


def pip_install(*arguments):
    command = [sys.executable, "-m", "pip", "--isolated", "install", *OFFLINE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module", autouse=True)
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_in")
    # setuptools builds inside the source folder, which may be read-only here.
    source = shutil.copytree(processes.ROOT / "python/compat/flash-attn", folder / "source")
    done = pip_install("--no-build-isolation", f"--target={folder / 'site'}", source)
    assert done.returncode == 0, done.stdout + done.stderr
    with pytest.MonkeyPatch.context() as patches:
        patches.syspath_prepend(folder / "site")
        patches.setenv("PYTHONPATH", str(folder / "site"), prepend=":")
        patches.setenv("DS_ACCELERATOR", "cpu")
        patches.setenv("HF_HUB_OFFLINE", "1")
        yield folder / "site"


def test_the_metadata_says_what_it_is():
    metadata = importlib.metadata.metadata("flash-attn")
    assert metadata["Version"] == f"{importlib.import_module('flash_attn').__version__}+opkiln"
    assert "stand-in" in metadata["Summary"]
    assert "not Dao-AILab's" in metadata["Summary"]
    assert "not Dao-AILab's" in metadata.json["description"]


def test_pip_takes_it_for_a_requirement_on_flash_attn():
    done = pip_install("--dry-run", "flash-attn==2.8.3", "flash_attn>=2.3.3,<3")
    assert done.returncode == 0, done.stderr
    assert "Requirement already satisfied: flash-attn" in done.stdout


@pytest.mark.parametrize("name", ["", ".flash_attn_interface", ".bert_padding", ".layers.rotary"])
def test_each_module_has_opkilns_names(target, name):
    theirs, ours = (importlib.import_module(f"{each}flash_attn{name}") for each in ("", "opkiln."))
    assert theirs.__file__.startswith(str(target))
    assert [each for each in ours.__all__ if getattr(theirs, each) is not getattr(ours, each)] == []


def test_the_conjugate_rotation_undoes_the_rotation():
    from flash_attn.ops.triton.rotary import apply_rotary

    x, (cos, sin) = torch.randn(5, 2, 8), reference.tables(3, 4)
    packing = {"cu_seqlens": reference.offsets([2, 3]), "max_seqlen": 3}
    rotated = apply_rotary(x, cos, sin, **packing)
    torch.testing.assert_close(rotated, reference.rotated(x, cos, sin, [0, 1, 0, 1, 2], False))
    apply_rotary(rotated, cos, sin, **packing, inplace=True, conjugate=True)
    torch.testing.assert_close(rotated, x)


def test_without_opkiln_the_import_says_what_to_do(target):
    code = f"import sys; sys.path[:0] = [{str(target)!r}]; import flash_attn"
    child = subprocess.run([sys.executable, "-IS", "-c", code], capture_output=True, text=True)
    assert "ModuleNotFoundError: This flash_attn is opkiln's stand-in" in child.stderr


@pytest.fixture(scope="module")
def models(target):
    """One Gemma 2 with each attention. It has a window, a soft cap and grouped heads."""
    import transformers
    from transformers.utils import import_utils

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    scoring = {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2}

    def build(name):
        torch.manual_seed(0)
        config = transformers.Gemma2Config(**sizes, **heads, **scoring, initializer_range=0.2)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name)

    # transformers offers flash attention only on a machine with a GPU.
    with mock.patch.object(import_utils, "is_torch_cuda_available", return_value=True):
        yield build("flash_attention_2").eval(), build("eager").eval()


@pytest.mark.parametrize("batch", ["full", "padded", "packed"])
def test_transformers_trains_with_flash_attention_2(models, batch):
    ids, mask = torch.randint(3, 50, (2, 9)), torch.ones(2, 9, dtype=torch.int64)
    inputs = {"input_ids": ids}
    if batch == "padded":
        mask[0, :3] = mask[1, -2:] = 0
        inputs["attention_mask"] = mask
    elif batch == "packed":
        inputs = {"input_ids": ids.view(1, 18), "position_ids": torch.arange(18)[None] % 11}
    results = []
    with mock.patch.object(_flash, "attention", wraps=_flash.attention) as attention:
        for model in models:
            logits = model(**inputs, use_cache=False).logits.view(2, 9, -1)[mask.bool()]
            results.append(
                [logits, *torch.autograd.grad(logits.square().mean(), model.parameters())]
            )
    assert attention.call_count == 2
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_transformers_generates_with_flash_attention_2(models):
    ids, mask = torch.randint(3, 50, (2, 6)), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    logits = [model.generate(ids, attention_mask=mask, **options).logits for model in models]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-5)


def test_deepspeeds_fpdt_trains(monkeypatch):
    from deepspeed.sequence import fpdt_layer

    assert (
        fpdt_layer._flash_attn_forward is opkiln.flash_attn.flash_attn_interface._flash_attn_forward
    )
    # With one rank, an exchange among the ranks changes nothing.
    monkeypatch.setattr(fpdt_layer, "single_all_to_all", lambda tensor, *_, **__: tensor)

    def chunked(x, weight, bias):
        sizes = 16, 32, 8, 16  # The input, the queries, a head and the keys.
        layer = fpdt_layer._FPDTGPUAttentionImpl_
        return layer.apply(x, None, None, None, None, 2, 1, *sizes, weight, bias, 0.0, 3, False)

    def whole(x, weight, bias):
        heads = (x @ weight.T + bias).transpose(0, 1).unflatten(2, (8, 8))
        return reference.batched(*heads.split([4, 2, 2], 2), causal=True)[0]

    torch.manual_seed(0)
    inputs, results = [torch.randn(12, 2, 16), torch.randn(64, 16) / 4, torch.randn(64)], []
    for function, dtype in [(chunked, torch.float32), (whole, torch.float64)]:
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        output = function(*leaves)
        results.append([output, *torch.autograd.grad(output.square().mean(), leaves)])
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-5)
