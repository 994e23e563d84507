"""A mixture of experts, in float64 and plain Python."""

import math

import torch
from torch.nn import functional

# By the values of DeepSpeed's ActivationType.
IDENTITY = 6
ACTIVATIONS = {
    0: lambda x: functional.gelu(x, approximate="tanh"),
    1: functional.relu,
    2: functional.silu,
    IDENTITY: lambda x: x,
}


def products(input, weights, bias, ends):
    """Returns the rows that belong to a group."""
    pieces = input[: ends[-1]].double().tensor_split(ends[:-1])
    biases = torch.zeros(len(ends)) if bias is None else bias
    return torch.cat([x @ w.double() + b for x, w, b in zip(pieces, weights, biases, strict=True)])


def routing(logits, top_k, real, counts):
    """Returns the counts, scores, experts and offsets. The tokens from `real` on are padding."""
    counts, scores = counts.tolist(), torch.zeros(len(logits), top_k, dtype=torch.float64)
    experts, offsets = torch.full((2, len(logits), top_k), -1, dtype=torch.int32)
    for token, row in enumerate(logits[:real].double()):
        order = [(0, 0) if math.isnan(logit) else (1, -logit) for logit in row.tolist()]
        best = sorted(range(len(row)), key=order.__getitem__)[:top_k]
        scores[token], experts[token] = row.softmax(0)[best], torch.tensor(best)
        offsets[token] = torch.tensor([counts[expert] for expert in best])
        for expert in best:
            counts[expert] += 1
    return torch.tensor(counts, dtype=torch.int32), scores, experts, offsets
