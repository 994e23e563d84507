"""The logits of a fused loss are computed only if they are read, and are then the usual ones."""

import copy
import io

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.transformers.patch import pairs
from tests.transformers.patch.pairs import assert_same, batch, is_computed, patched, tiny


@pytest.fixture
def models(gpu):
    model = tiny("gemma2", num_hidden_layers=1).to(gpu.device)
    return patched(model), model


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def edited(logits):
    logits[:, :, 3] = 0
    logits *= 2
    return logits + 0


READERS = {
    "a slice": lambda logits: logits[:, :-1].contiguous(),
    "a list": lambda logits: torch.tensor(logits.tolist()),
    "numpy": lambda logits: torch.from_numpy(logits.detach().cpu().numpy()),
    "torch.save": saved_and_loaded,
    "a copy": lambda logits: copy.deepcopy(logits.detach()),
    "a list of tensors": lambda logits: torch.cat([logits, logits.half()]),
    "a write": edited,
    "a view for inference": torch.inference_mode()(lambda logits: logits[:, :-1] + 0),
    "an alias for inference": torch.inference_mode()(lambda logits: logits.detach() + 0),
}


def test_every_way_to_read_them(gpu, models):
    for read in READERS.values():
        assert_same(*([read(each(**batch(gpu.device)).logits)] for each in models), 1e-4)
    assert "tensor([[[" in repr(models[0](**batch(gpu.device)).logits)


def test_wrappers_may_pass_them_on_without_computing_them(gpu, models):
    with torch.autocast(gpu.device.type, torch.bfloat16):
        loss, logits = models[0](**batch(gpu.device), return_dict=False)[:2]
    passed = logits.contiguous().clone().float().to(gpu.device)
    loss.backward()
    assert not any(map(is_computed, (logits, passed, passed.detach())))
    assert (passed.shape, passed.dtype, passed.requires_grad) == ((3, 100, 50), torch.float32, True)
    assert torch.equal(passed.mul_(2), 2 * logits.float())


def test_gradients_flow_through_them(gpu, models):
    for model in models:
        output = model(**batch(gpu.device))
        (output.loss + output.logits.float()[:, 5].square().mean()).backward()
    assert_same(*([pairs.gradients(model)] for model in models))


def test_they_are_those_of_the_weights_before_the_optimizers_step(gpu, models):
    outputs = [model(**batch(gpu.device)) for model in models]
    outputs[0].loss.backward()
    torch.optim.SGD(models[0].parameters(), lr=1).step()
    assert not is_computed(outputs[0].logits)
    assert_same(*([each.logits] for each in outputs))


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda it: it.data], ids=["detach", "data"])
def test_any_other_change_of_the_weights_is_an_error_and_no_wrong_value(gpu, models, alias):
    logits = models[0](**batch(gpu.device)).logits
    alias(models[0].lm_head.weight).mul_(2)
    with pytest.raises(RuntimeError, match="Read them before that change"):
        logits.sum()


def test_what_they_cannot_do_is_said(gpu, models):
    logits = models[0](**batch(gpu.device)).logits
    for ask in (logits.retain_grad, lambda: logits.register_hook(print)):
        with pytest.warns(UserWarning, match="any forward hook"):
            ask()
    with pytest.raises(RuntimeError, match="would reshape lazy logits"):
        logits.transpose_(0, 1)
    models[0].lm_head.register_forward_hook(lambda *_: None)
    outputs = [model(**batch(gpu.device)) for model in models]
    assert_same(*(torch.autograd.grad(each.loss, each.logits) for each in outputs))


@pytest.mark.real_gpu
def test_data_parallel_gathers_them(gpu, models):
    inputs = {name: torch.cat([each] * 2) for name, each in batch(gpu.device).items()}
    ours, theirs = (torch.nn.DataParallel(it, [0, 0])(**inputs, use_cache=False) for it in models)
    for each in (ours, theirs):
        each.loss.sum().backward()
    assert_same([ours.loss, ours.logits], [theirs.loss, theirs.logits])
    assert_same(*([pairs.gradients(model)] for model in models))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluation(gpu, models, context):
    with context():
        ours, theirs = (model.eval()(**batch(gpu.device)) for model in models)
    assert not is_computed(ours.logits)
    assert_same([ours.loss, ours.logits], [theirs.loss, theirs.logits])


def test_labels_on_the_host_and_the_trainers_keywords(gpu, models):
    inputs = batch(gpu.device, 120)
    inputs |= {"num_items_in_batch": torch.tensor(77), "ignore_index": 5}
    inputs["labels"] = inputs["labels"].abs() % 50
    expected = pairs.loss_and_gradients(models[1], inputs)
    on_host = inputs | {"labels": gpu.on_host(inputs["labels"])}
    assert_same(pairs.loss_and_gradients(models[0], on_host), expected)


def wrap_a_layer(model):
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])


@pytest.mark.parametrize(
    ("classes", "change", "are_kept"),
    [
        (50, id, True),
        (1000, id, False),
        (50, lambda model: model.gradient_checkpointing_enable(), False),
        (50, wrap_a_layer, False),
        (50, lambda model: model.model.requires_grad_(False), False),
    ],
    ids=["usual", "large vocabulary", "checkpointing", "torch's checkpointing", "frozen layers"],
)
def test_a_batch_of_them_is_kept_only_beside_larger_activations(gpu, classes, change, are_kept):
    model, shapes = patched(tiny("qwen3", hidden_size=80, vocab_size=classes).to(gpu.device)), []
    change(model)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(each.shape), id):
        model(**batch(gpu.device), use_cache=False)
    assert any(shape[1:] == (classes,) for shape in shapes) == are_kept
