"""`OPKILN_ENABLE` switches things on in a program that never names opkiln."""

from tests.support import processes

IS_WRAPPED = (
    "print(torch.nn.functional.scaled_dot_product_attention"
    " is not torch._C._nn.scaled_dot_product_attention)"
)


def run(code, **variables):
    """The first line is what opkiln.pth does in an install."""
    return processes.python(f"import _opkiln_autoload\n{code}", env=variables)


def test_an_unedited_program_gets_both():
    child = run(
        "import transformers, torch\n"
        "config = transformers.LlamaConfig(\n"
        "    vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1\n"
        ")\n"
        "config.num_attention_heads = config.num_key_value_heads = config.head_dim = 2\n"
        "model = transformers.AutoModel.from_config(config, attn_implementation='opkiln')\n"
        "padded = model(torch.tensor([[0, 0, 3]]), torch.tensor([[0, 0, 1]]))[0]\n"
        "torch.testing.assert_close(padded[:, 2:], model(torch.tensor([[3]]))[0])\n" + IS_WRAPPED,
        OPKILN_ENABLE="Transformers, sdpa",
    )
    assert (child.stdout, "opkiln:" in child.stderr) == ("True\n", False)


def test_each_model_that_an_unedited_program_loads_is_patched(tmp_path):
    child = run(
        "import transformers, torch\n"
        "config = transformers.LlamaConfig(\n"
        "    vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1\n"
        ")\n"
        "model, tokens = transformers.LlamaForCausalLM(config), torch.arange(300)[None] % 8\n"
        f"model.save_pretrained(folder := {str(tmp_path)!r})\n"
        "auto = transformers.AutoModelForCausalLM\n"
        "loaded, _ = auto.from_pretrained(folder, output_loading_info=True)\n"
        "outputs = [each(tokens, labels=tokens) for each in (model, loaded)]\n"
        "torch.testing.assert_close(*(each.loss for each in outputs))\n"
        "print(*(type(each.logits).__name__ for each in outputs))",
        OPKILN_ENABLE="transformers",
    )
    assert child.stdout.endswith("Tensor LazyLogits\n")
    assert "opkiln: patched 8 modules of LlamaForCausalLM, and left 0." in child.stderr


def test_a_program_may_set_it_look_for_torch_and_import_opkiln_first():
    child = run(
        "import importlib.util, os, sys\n"
        "os.environ['OPKILN_ENABLE'] = 'sdpa,transfomers'\n"
        "assert importlib.util.find_spec('torch') and 'torch' not in sys.modules\n"
        "import opkiln.ops, torch\n"
        "assert type(torch.__loader__).__name__ == 'SourceFileLoader'\n"
        "assert 'opkiln.transformers' not in sys.modules\n" + IS_WRAPPED
    )
    assert child.stdout == "True\n"
    assert child.stderr.splitlines() == [
        "opkiln: OPKILN_ENABLE has 'transfomers', but can name only sdpa, transformers and "
        "openfold. Did you mean transformers?"
    ]


def test_without_it_torch_brings_nothing_of_opkiln():
    child = run("import sys, torch\nprint([each for each in sys.modules if 'opkiln' in each])")
    assert child.stdout == "['_opkiln_autoload']\n"


def test_start_up_only_watches_and_a_misspelt_name_is_told_when_torch_is_looked_for():
    child = run(
        "import sys\n"
        "assert not {'opkiln', 'typing', 'importlib.util'} & {*sys.modules}\n"
        "import importlib.util\n"
        "importlib.util.find_spec('torch')",
        OPKILN_ENABLED="sdpa",
    )
    assert child.stderr.endswith("no such variable. Did you mean OPKILN_ENABLE?\n")


def test_torch_imports_whatever_state_opkiln_is_in():
    child = run(
        "import sys\nsys.modules['opkiln._native'] = None\nimport torch\n" + IS_WRAPPED,
        OPKILN_ENABLE="sdpa",
    )
    assert child.stdout == "False\n"
    assert child.stderr.startswith("opkiln: leaving torch as it is: ")
