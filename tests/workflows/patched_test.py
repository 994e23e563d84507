"""A patched model in the Trainer, TRL and PEFT, and 8-bit Adam beside bitsandbytes' own."""

import copy

import accelerate
import bitsandbytes
import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import opkiln.optim
from opkiln.transformers import patch
from tests.support.tensors import assert_launched
from tests.transformers.patch.pairs import assert_same, batch, loss_and_gradients, patched, tiny

# With these, the change of the weights is the gradient of one accumulated step.
ONE_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
QUIET = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def loss_and_change(trainer):
    def weights():
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()

    before = weights()
    return torch.tensor(trainer.train().training_loss), weights() - before


@pytest.mark.parametrize("is_bf16", [False, True])
def test_the_trainer_accumulates_and_evaluates(gpu, tmp_path, is_bf16):
    batches = [batch(seed=seed) for seed in (0, 40)]  # They score different numbers of tokens.
    rows = [{name: it[row] for name, it in each.items()} for each in batches for row in range(3)]
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "bf16": is_bf16}
    results = []
    for model in (patched(tiny()), tiny()):
        args = transformers.TrainingArguments(tmp_path, **ONE_STEP, **QUIET, **sizes)
        trainer = transformers.Trainer(model, args, train_dataset=rows)
        predicted = trainer.predict(rows)
        evaluation = map(torch.tensor, (predicted.predictions, predicted.metrics["test_loss"]))
        results.append([*evaluation, *loss_and_change(trainer)])
    assert_same(*results, 0.03 if is_bf16 else 2e-5)
    assert_launched(
        gpu, "rescale_streamed", f"cross_entropy_{'bfloat16' if is_bf16 else 'float32'}"
    )


def test_the_trainer_never_computes_the_logits(gpu, tmp_path, monkeypatch):
    model = patched(tiny())
    monkeypatch.setattr("opkiln.transformers._patch.lazy_logits._logits", None)
    rows = [{name: it[row] for name, it in batch().items()} for row in range(3)]
    args = transformers.TrainingArguments(tmp_path, **ONE_STEP, **QUIET, bf16=True)
    trainer = transformers.Trainer(model, args, train_dataset=rows)
    assert trainer.train().training_loss > 0
    assert trainer.evaluate(rows)["eval_loss"] > 0


def test_trl_with_packing(gpu, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(50)}))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )
    data = datasets.Dataset.from_list([{"input_ids": [*range(2, 5 + 3 * n)]} for n in range(12)])
    results = []
    for model in (patched(tiny(attention="sdpa")), tiny(attention="sdpa")):
        args = trl.SFTConfig(tmp_path, **ONE_STEP, **QUIET, packing=True, max_length=64, bf16=False)
        trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
        assert len(trainer.train_dataset) < len(data)
        results.append(loss_and_change(trainer))
    assert_same(*results)
    assert_launched(gpu, "rope_halves_float32", "norm_of_sum_float32")


def with_lora(model, *targets):
    torch.manual_seed(0)
    targets = ["q_proj", "v_proj", "gate_proj", "down_proj", *targets]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("head", [[], ["lm_head"]], ids=["layers", "head"])
def test_lora(gpu, head, is_patched_first):
    model = tiny("qwen3")
    ours = with_lora(patched(model) if is_patched_first else copy.deepcopy(model), *head)
    report, model = patch(ours), with_lora(model, *head)
    if not is_patched_first:
        assert [*report.left] == ["base_model.model.lm_head"] * len(head), report
    assert_same(loss_and_gradients(ours, batch()), loss_and_gradients(model, batch()))
    assert_launched(gpu, "cross_entropy_backward_float32")
    merged = [each.merge_and_unload()(**batch()).loss for each in (ours, model)]
    assert_same(merged[:1], merged[1:])


def test_qlora(gpu, tmp_path):
    tiny(hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(tmp_path)
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

    def load():
        auto = transformers.AutoModelForCausalLM
        model = auto.from_pretrained(tmp_path, quantization_config=quantization, device_map="cpu")
        return with_lora(peft.prepare_model_for_kbit_training(model)).train()

    ours, model = load(), load()
    assert isinstance(ours.base_model.model.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    assert not patch(ours).left
    assert_same(loss_and_gradients(ours, batch()), loss_and_gradients(model, batch()), 1e-4)
    assert_launched(gpu, "gate_float32", "rescale_streamed")


def small_network(seed):
    torch.manual_seed(seed)
    nn = torch.nn
    layers = nn.Embedding(256, 16), nn.Flatten(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 256)
    return nn.Sequential(*layers)


def losses(network, optimizer, steps):
    """It learns to tell the next byte of an English text from the four before."""
    text = torch.tensor([*trl.SFTConfig.__doc__.encode()])
    found = []
    for step in steps:
        starts = torch.randint(
            len(text) - 5, (64, 1), generator=torch.Generator().manual_seed(step)
        )
        windows = text[starts + torch.arange(5)]
        found.append(torch.nn.functional.cross_entropy(network(windows[:, :4]), windows[:, 4]))
        optimizer.zero_grad()
        found[-1].backward()
        optimizer.step()
    return torch.stack(found).detach()


@pytest.mark.parametrize("name", ["Adam8bit", "AdamW8bit"])
@pytest.mark.parametrize("from_ours", [False, True])
def test_8_bit_state_passes_both_ways(name, from_ours):
    kinds = [getattr(each, name) for each in (bitsandbytes.optim, opkiln.optim)]
    giver, taker = kinds[::-1] if from_ours else kinds
    first = giver((network := small_network(0)).parameters(), lr=0.01, weight_decay=0.1)
    losses(network, first, range(5))
    second = taker((twin := copy.deepcopy(network)).parameters())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for saved, loaded in zip(first.state.values(), second.state.values(), strict=True):
        assert all(torch.equal(saved[key], loaded[key]) for key in ("state1", "state2"))
    nests = [
        each.state_dict()["state"][0]["__bnb_optimizer_quant_state__"] for each in (first, second)
    ]
    torch.testing.assert_close(*nests, rtol=0, atol=0)
    # A step uses its moments before they are rounded, so the next one is the same.
    losses(network, first, [5]), losses(twin, second, [5])
    torch.testing.assert_close([*twin.parameters()], [*network.parameters()])


@pytest.mark.parametrize("seed", [0, 1])
def test_the_8_bit_loss_follows_adamw_at_least_as_closely_as_bitsandbytes_does(seed):
    def curve(kind):
        return losses(
            network := small_network(seed), kind(network.parameters(), lr=2e-3), range(200)
        )

    exact = curve(torch.optim.AdamW)
    ours, theirs = (
        (curve(it.AdamW8bit) - exact).abs().mean() for it in (opkiln.optim, bitsandbytes.optim)
    )
    print(ours, theirs, exact[-1])
    assert exact[-1] < exact[0] / 2
    assert ours <= theirs
