"""Small `DeepSpeedTransformerLayer`s, and torch's encoder layer as their reference."""

import functools

import pytest
import torch
from deepspeed.ops.transformer import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer
from torch.nn import functional

WIDTH, HEADS, INNER = 42, 3, 75
SAVINGS = ["normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint"]
NAMES = {
    "attn_qkvw": "self_attn.in_proj_weight",
    "attn_qkvb": "self_attn.in_proj_bias",
    "attn_ow": "self_attn.out_proj.weight",
    "attn_ob": "self_attn.out_proj.bias",
    "inter_w": "linear1.weight",
    "inter_b": "linear1.bias",
    "output_w": "linear2.weight",
    "output_b": "linear2.bias",
}

both_orders = pytest.mark.parametrize("pre_layer_norm", [True, False])
with_and_without_savings = pytest.mark.parametrize(
    "savings", [{}, dict.fromkeys(SAVINGS, True)], ids=["keeping", "recomputing"]
)
# With the second, the attention is opkiln's. These are arguments of `new_layer` and of `batch`.
OWN_ATTENTION = {"dtype": torch.float16, "hidden_size": HEADS * 16}
both_attentions = pytest.mark.parametrize("kind", [{}, OWN_ATTENTION], ids=["torch's", "opkiln's"])


def new_layer(gpu, dtype=torch.float32, dropout=0.0, **options):
    sizes = {"hidden_size": WIDTH, "heads": HEADS, "intermediate_size": INNER}
    ratios = {"attn_dropout_ratio": dropout, "hidden_dropout_ratio": dropout}
    fixed = {"initializer_range": 0.1, "num_hidden_layers": 1, "fp16": dtype == torch.float16}
    layer = DeepSpeedTransformerLayer(
        DeepSpeedTransformerConfig(**sizes | ratios | fixed | options)
    )
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            parameter.normal_(name in ("norm_w", "attn_nw"), 0.2, generator=generator)
        layer.norm_w[0] = layer.attn_nw[0] = 0  # Such a norm cannot be inverted.
    return layer.to(gpu.device, dtype)


def results(function, parameters, x, grad):
    x = x.detach().requires_grad_()
    output = function(x)
    return [output, *torch.autograd.grad(output, [x, *parameters], grad.to(output))]


def torchs_results(layer, x, mask, grad, dtype, other_leaves=()):
    is_pre_norm = layer.config.pre_layer_norm
    gelu = functools.partial(functional.gelu, approximate="tanh")
    plain = torch.nn.TransformerEncoderLayer(
        x.size(2), HEADS, INNER, 0.0, gelu, 1e-12, batch_first=True, norm_first=is_pre_norm
    ).to(dtype)
    outer, inner = ("norm1", "norm2") if is_pre_norm else ("norm2", "norm1")
    names = NAMES | {"norm_w": f"{outer}.weight", "norm_b": f"{outer}.bias"}
    names |= {"attn_nw": f"{inner}.weight", "attn_nb": f"{inner}.bias"}
    plain.load_state_dict({names[name]: value for name, value in layer.state_dict().items()})
    parameters = [plain.get_parameter(names[name]) for name, _ in layer.named_parameters()]
    if mask is not None:
        mask = mask.to(dtype).expand(len(x), HEADS, x.size(1), -1).flatten(0, 1)
    return results(lambda x: plain(x, mask), [*parameters, *other_leaves], x.to(dtype), grad)


def padding(tokens):
    lengths = torch.tensor([tokens, 1, (tokens + 1) // 2])
    return (torch.arange(tokens) >= lengths.view(3, 1, 1, 1)) * -10000.0


def kept_bytes(layer, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x, None)
    return sum(each.nbytes() for each in storages.values())


def check(gpu, layer, tokens, mask, **arguments):
    dtype = layer.norm_w.dtype
    x, grad = torch.randn(2, 3, tokens, layer.config.hidden_size).to(dtype)
    placed = None if mask is None else gpu.on_gpu(mask.to(dtype))
    actual = results(
        lambda x: layer(x, placed, **arguments), layer.parameters(), gpu.on_gpu(x), grad
    )
    exact, torchs = (torchs_results(layer, x, mask, grad, each) for each in (torch.float64, dtype))
    for ours, wanted, theirs in zip(actual, exact, torchs, strict=True):
        assert ours.dtype == dtype
        assert (ours.cpu() - wanted).norm() <= 2 * (theirs - wanted).norm() + 1e-6 * wanted.norm()


def batch(gpu, tokens=9, dtype=torch.float32, hidden_size=WIDTH):
    """Returns an input, a mask and a gradient."""
    x, grad = torch.randn(2, 3, tokens, hidden_size)
    return [gpu.on_gpu(each.to(dtype)) for each in (x, padding(tokens), grad)]


def seeded_results(layer, x, mask, grad, call=None):
    torch.manual_seed(3)
    trained = [each for each in layer.parameters() if each.requires_grad]
    return results(lambda x: (layer if call is None else call)(x, mask), trained, x, grad)


def assert_near(actual, expected):
    for ours, wanted in zip(actual, expected, strict=True):
        assert (ours.float() - wanted).norm() <= 5e-3 * wanted.float().norm()
