"""Flash attention's features from their formulas, on tensors of [batch, length, heads, size]."""

import itertools

import torch

from opkiln.ops import _flash
from tests.support.tensors import assert_accurate

HALVES = [torch.float16, torch.bfloat16]
CAUSAL = (None, 0)


def random(dtype, queries, keys, size=16, *, batch=1, heads=1, key_heads=None, value_size=None):
    rows = batch, keys, key_heads or heads
    shapes = (batch, queries, heads, size), (*rows, size), (*rows, value_size or size)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def dense(
    query,
    key,
    value,
    *,
    scale=None,
    window=(None, None),
    is_top_left=False,
    mask=None,
    key_mask=None,
    slopes=None,
    sinks=None,
    softcap=0,
    kept=None,
    dropout=0,
):
    """Returns the output and the log-sum-exp, with every step in the dtype of `query`."""
    (batch, queries, heads, size), keys, device = query.shape, key.size(1), query.device
    owners = torch.arange(heads, device=device) // (heads // key.size(2))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key[:, :, owners])
    scores = scores * (size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    own = torch.arange(queries, device=device)[:, None] + (0 if is_top_left else keys - queries)
    other = torch.arange(keys, device=device)
    if slopes is not None:
        scores = scores - (slopes.double()[..., None, None] * (own - other).abs()).to(query.dtype)
    if mask is not None and mask.dtype == torch.bool:
        scores = torch.where(mask, scores, -torch.inf)
    elif mask is not None:
        scores = scores + mask.to(query.dtype)
    if key_mask is not None:
        scores = torch.where(key_mask.view(batch, 1, 1, keys), scores, -torch.inf)
    left, right = (2**40 if side is None else side for side in window)
    scores = torch.where((own - left <= other) & (other <= own + right), scores, -torch.inf)
    if sinks is not None:
        column = sinks.to(query.dtype).view(heads, 1, 1).expand(batch, heads, queries, 1)
        scores = torch.cat([scores, column], -1)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)[..., :keys]
    if dropout:
        weights = weights * kept[..., :queries, :keys] / (1 - dropout)
    output = torch.einsum("bhqk,bkhd->bqhd", weights, value[:, :, owners])
    return output, scores.detach().logsumexp(-1)


def of_sequence(options, at):
    """Takes one sequence's share of the options that have a row for each."""
    own = dict(options)
    for name, dims in ("slopes", 2), ("kept", 4):
        if name in own and own[name].dim() == dims:
            own[name] = own[name][at : at + 1]
    return own


def formula(query, key, value, *, query_offsets=None, key_offsets=None, **options):
    if query_offsets is None:
        return dense(query, key, value, **options)
    _, queries, heads, _ = query.shape
    output = query.new_zeros(1, queries, heads, value.size(3))
    lse = query.new_full((1, heads, queries), -torch.inf)
    spans = (itertools.pairwise(each.tolist()) for each in (query_offsets, key_offsets))
    for at, (rows, columns) in enumerate(zip(*spans, strict=True)):
        rows, columns = slice(*rows), slice(*columns)
        one = query[:, rows], key[:, columns], value[:, columns]
        output[:, rows], lse[..., rows] = dense(*one, **of_sequence(options, at))
    return output, lse


def results(function, given, grad):
    """Returns the output, the log-sum-exp, and the gradient of everything that has one."""
    leaves = {
        name: given[name].detach().requires_grad_()
        for name in ("query", "key", "value", "mask", "sinks")
        if name in given and given[name].is_floating_point()
    }
    output, lse = function(**given | leaves)
    grads = torch.autograd.grad(output, [*leaves.values()], grad.to(output.dtype))
    return {"output": output.detach(), "lse": lse} | dict(zip(leaves, grads, strict=True))


def mapped(function, given):
    return {name: function(x) if torch.is_tensor(x) else x for name, x in given.items()}


def widened(given):
    return mapped(lambda x: x.double() if x.is_floating_point() else x, given)


def assert_lse(actual, exact):
    """It never passes through 16 bits, so it is held to float32's accuracy."""
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.cpu().double(), exact.cpu(), rtol=1e-5, atol=5e-5)


def check(put, query, key, value, **options):
    """Compares all the results with float64's, on the device of the inputs, and returns ours."""
    given = {"query": query, "key": key, "value": value} | options
    grad = torch.randn(*query.shape[:3], value.size(3)).to(query)
    actual = results(_flash.attention, mapped(put, given), put(grad))
    given.pop("deterministic", None)
    if (seed := given.pop("seed", None)) is not None:
        offsets = options.get("query_offsets")
        sequences = len(query) if offsets is None else len(offsets) - 1
        sizes = sequences, query.size(2), query.size(1), key.size(1)
        given["kept"] = _flash.dropout_mask(seed, options["dropout"], *sizes)
    exact, torchs = results(formula, widened(given), grad), results(formula, given, grad)
    assert_lse(actual["lse"], exact.pop("lse"))
    for name, wanted in exact.items():
        try:
            assert_accurate(actual[name], wanted.cpu(), torchs[name])
        except AssertionError as error:
            errors = [(x[name].cpu() - wanted.cpu()).abs().max().item() for x in (actual, torchs)]
            raise AssertionError(f"{name}: our error and torch's are {errors}") from error
    return mapped(torch.Tensor.cpu, actual)


def check_sequences(output, lse, queries, keys, values, **options):
    """Compares a forward pass with float64's. Each argument has an item for each sequence."""
    exact, torchs = [], []
    for at, one in enumerate(zip(queries, keys, values, strict=True)):
        own = of_sequence(options, at)
        exact.append(dense(*(each[None].double() for each in one), **own))
        torchs.append(dense(*(each[None].to(output[at].dtype) for each in one), **own))
        assert_lse(lse[at], exact[-1][1][0])
    wanted, theirs = (torch.cat([pair[0][0] for pair in each]) for each in (exact, torchs))
    assert_accurate(torch.cat([*output]), wanted.cpu(), theirs)


def paged(cache, page_size):
    """Scatters a dense cache over shuffled pages, of which page 0 is unused and full of NaN."""
    pages = cache.unflatten(1, (-1, page_size)).flatten(0, 1)
    places = 1 + torch.randperm(len(pages), generator=torch.Generator().manual_seed(0))
    pool = pages.new_full((len(pages) + 1, *pages.shape[1:]), torch.nan)
    pool[places] = pages
    return pool, places.view(len(cache), -1).int()


def caches(dtype, lengths, capacity, size=16, key_heads=1, value_size=None):
    """Returns the keys and the values, with NaN beyond each sequence's length."""
    shape = {"batch": len(lengths), "heads": key_heads, "value_size": value_size}
    _, *both = random(dtype, 0, capacity, size, **shape)
    for cache, (at, length) in itertools.product(both, enumerate(lengths)):
        cache[at, length:] = torch.nan
    return both


def check_cache(put, query, keys, values, lengths, page_size=None, splits=0, **options):
    """Attends to dense caches, or to the same in pages."""
    given = {
        "query": query,
        "key_cache": keys,
        "value_cache": values,
        "lengths": integers(*lengths),
    }
    if page_size:
        given["key_cache"], given["block_table"] = paged(keys, page_size)
        given["value_cache"], _ = paged(values, page_size)
    output, lse = _flash.attend_to_cache(**mapped(put, given | options), splits=splits)
    known = (
        [x[:length] for x, length in zip(each, lengths, strict=True)] for each in (keys, values)
    )
    check_sequences(output, lse, query, *known, **options)
    return output.cpu()
