"""Tiny seeded models, and the comparison of opkiln's attention with their eager one."""

import copy
from unittest import mock

import torch
import transformers

import opkiln.transformers

LENGTHS = [13, 5, 9]
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.2,  # With the usual 0.02, every softmax would be all but uniform.
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
OPTIONS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
    "gemma2": GROUPED
    | {"sliding_window": 4, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 5},
    # Every expert is used, as a rounding could change the choice among them.
    "gpt_oss": GROUPED | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "bert": {},
}
DECODERS = [kind for kind in OPTIONS if kind != "bert"]


def finite_mask(**given):
    """Eager attention's softmax is in float32, where float64's lowest number would give NaN."""
    mask = transformers.masking_utils.eager_mask(**given)
    return mask if mask is None else mask.clamp(min=max(-1e30, torch.finfo(mask.dtype).min))


class Trio:
    """A model with opkiln's attention, and eager copies in its dtype and in float64."""

    def __init__(self, model, device, dtype):
        opkiln.transformers.enable()
        self.device, model = device, model.eval()
        for each in model.parameters():
            each.data = each.data.to(dtype)
        self.exact = copy.deepcopy(model).double()
        self.eager, self.ours = copy.deepcopy(model).to(device), model.to(device)
        self.ours.set_attn_implementation("opkiln")
        assert self.ours.config._attn_implementation == "opkiln"
        assert self.eager.config._attn_implementation == "eager"

    def assert_close(self, run, ours=None):
        """opkiln's error in the results of `run(model)` may be twice eager attention's."""
        results = [ours or run(self.ours), run(self.eager)]
        with mock.patch.dict(
            transformers.AttentionMaskInterface._global_mapping, eager=finite_mask
        ):
            results.append(run(self.exact))
        rounding = torch.finfo(self.ours.dtype).eps
        for served, eager, exact in zip(*results, strict=True):
            error, eagers = ((each.cpu().double() - exact).norm() for each in (served, eager))
            assert error <= 2 * eagers + rounding * exact.norm(), (error, eagers)


def tiny(kind, place, head=None, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | OPTIONS.get(kind, {}) | changes)
    if head is None:
        is_decoder = kind in DECODERS
        head = (
            transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForMaskedLM
        )
    options = {"experts_implementation": "eager"} if kind == "gpt_oss" else {}
    return Trio(head.from_config(config, attn_implementation="eager", **options), *place)


def padded(side, rows=None):
    rows = rows or [torch.randint(2, 50, (length,)).tolist() for length in LENGTHS]
    longest = max(map(len, rows))
    gaps = [[0] * (longest - len(row)) for row in rows]
    pairs = zip(rows, gaps, strict=True)
    tokens = torch.tensor([gap + row if side == "left" else row + gap for row, gap in pairs])
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def moved(inputs, model):
    return {
        name: each.to(model.device) if isinstance(each, torch.Tensor) else each
        for name, each in inputs.items()
    }


def step(inputs):
    """Returns a function that gives a model's logits outside the padding, and its gradients."""
    is_real = inputs["input_ids"] != 0

    def run(model):
        model.zero_grad()
        logits = model(**moved(inputs, model)).logits
        logits = logits[is_real.to(model.device)]
        (logits * torch.arange(logits.numel()).sin().view(logits.shape).to(logits)).sum().backward()
        grads = {
            name: each.grad for name, each in model.named_parameters() if each.grad is not None
        }
        # The sinks are so few that their error would be lost among the other parameters'.
        sinks = [grad for name, grad in grads.items() if "sinks" in name]
        groups = [group for group in (grads.values(), sinks) if group]
        return logits.detach(), *(torch.cat([each.flatten() for each in group]) for group in groups)

    return run


def assert_generates(trio, inputs, steps=6, **options):
    """The eager models score the same text, as a rounding may change a greedy choice."""
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    made = trio.ours.generate(**moved(inputs, trio.ours), max_new_tokens=steps, **options)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
    text = {
        "input_ids": made.sequences[:, :-1],
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
    }

    @torch.no_grad()
    def score(model):
        return [model(**moved(text, model)).logits[:, -steps:]]

    trio.assert_close(score, [torch.stack(made.logits, 1)])
    return made.sequences
