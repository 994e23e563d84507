"""Small `DeepSpeedTransformerLayer`s, and torch's encoder layer as their reference."""

import functools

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
        WIDTH, HEADS, INNER, 0.0, gelu, 1e-12, batch_first=True, norm_first=is_pre_norm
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
