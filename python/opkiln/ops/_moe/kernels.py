"""Plans the launches of kernels/moe. The arguments are checked, and the outputs contiguous.

A choice is one of a token's top-k experts. `scores`, `assignments`, `offsets` and `slots` are all
[tokens, top_k], and `by_expert` has a row for each choice. `counts` and `ends` are [experts].
"""

from torch import Tensor

from opkiln._core.dtypes import ceil_div
from opkiln._core.plan import Plan
from opkiln._core.row_kernels import RowKernels, operand
from opkiln._core.symbols import larger
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._moe import fallback

_SCATTER, _GATHER = RowKernels("moe", "moe_scatter"), RowKernels("moe", "moe_gather")
_MAX_CHOICES = 2**31 - 1


def _checked(choices: TensorSpec) -> TensorSpec:
    if choices.numel() > _MAX_CHOICES:
        raise ValueError(
            f"The tokens may make 2^31 - 1 choices of an expert, not {choices.numel()}; split them."
        )
    return choices


def _routing(counts: TensorSpec, assignments: TensorSpec, offsets: TensorSpec) -> dict[str, object]:
    return {
        "counts": counts,
        "assignments": assignments,
        "offsets": offsets,
        "choices": _checked(assignments).numel(),
        "experts": counts.numel(),
    }


def _first_rows(by_expert: TensorSpec, tokens: TensorSpec) -> TensorSpec:
    """A row kernel's matrices all have one shape. These kernels find the other rows from slots."""
    return by_expert.narrow(0, 0, tokens.size(0))


def route(
    plan: Plan,
    logits: TensorSpec,
    token_count: TensorSpec,
    counts: TensorSpec,
    scores: TensorSpec,
    assignments: TensorSpec,
    offsets: TensorSpec,
) -> None:
    """Writes each token's best experts and their probabilities, and adds them to `counts`.

    A choice's offset is its expert's count just before it, in the order of the tokens. The tokens
    from `token_count[0]` on are padding, and get a score of 0 and an expert and an offset of -1.
    """
    tokens, experts = logits.shape
    if plan.gpu is None:
        plan.call(fallback.route, logits, token_count, counts, scores, assignments, offsets)
    elif tokens:
        routing, choose = _routing(counts, assignments, offsets), plan.kernel("moe", "moe_choose")
        plan.launch(
            choose,
            ceil_div(tokens, choose.geometry["tokens_in_block"]),
            routing=routing,
            logits=operand(plan.as_rows(logits, experts)),
            token_count=plan.dense(token_count),
            scores=scores,
            tokens=tokens,
            top_k=scores.size(1),
        )
        plan.launch(plan.kernel("moe", "moe_rank"), experts, **routing)


def scatter(
    plan: Plan,
    tokens: TensorSpec,
    counts: TensorSpec,
    assignments: TensorSpec,
    offsets: TensorSpec,
    by_expert: TensorSpec,
    ends: TensorSpec,
    slots: TensorSpec,
) -> None:
    """Copies each token to a row of `by_expert` for each of its choices, which `slots` records.

    `ends` receives the inclusive sums of `counts`. A choice whose expert or offset is out of range
    gets the slot -1. The rows that no choice takes keep their values.
    """
    if plan.gpu is None:
        plan.call(fallback.scatter, tokens, counts, assignments, offsets, by_expert, ends, slots)
        return
    place = plan.kernel("moe", "moe_place")
    plan.launch(
        place,
        larger(ceil_div(slots.numel(), place.threads), 1),
        routing=_routing(*map(plan.dense, (counts, assignments, offsets))),
        ends=ends,
        slots=slots,
    )
    _SCATTER.launch(
        plan,
        *tokens.shape,
        tokens=tokens,
        by_expert=_first_rows(by_expert, tokens),
        slots=slots,
        top_k=slots.size(1),
    )


def gather(
    plan: Plan,
    by_expert: TensorSpec,
    scores: TensorSpec,
    slots: TensorSpec,
    normalizes: bool,
    tokens: TensorSpec,
    counts: TensorSpec,
) -> None:
    """Writes the sum of each token's rows, weighted by its scores, and sets `counts` to zero.

    If `normalizes`, a token's scores are first divided by their sum. A slot that is out of range
    adds nothing, and a token that has no other keeps its values.
    """
    if tokens.numel() == 0:
        plan.call(Tensor.zero_, counts)
    elif plan.gpu is None:
        plan.call(fallback.gather, by_expert, scores, slots, normalizes, tokens, counts)
    else:
        _GATHER.launch(
            plan,
            *tokens.shape,
            tokens=tokens,
            by_expert=_first_rows(plan.dense(by_expert), tokens),
            slots=plan.dense(slots),
            scores=plan.dense(scores),
            top_k=_checked(slots).size(1),
            normalizes=normalizes,
            counts=counts,
            experts=counts.numel(),
        )
