"""Seeds dropout from a layer's own seed, deterministically under activation checkpointing.

Checkpointing restores torch's generators, and nothing else, before it runs a layer again. So each
call draws a random ticket from torch. A new ticket gets the next seed of the layer's sequence, and
a ticket that has been seen gets the same seed as before.
"""

import contextlib
import functools
import random
from collections import OrderedDict
from collections.abc import Iterator

import torch

_REMEMBERED_CALLS = 2**16  # Far fewer calls separate a forward pass from its backward pass.


class _Seeds:
    def __init__(self, seed: int) -> None:
        self.sequence = random.Random(seed)
        self._by_ticket: OrderedDict[int, int] = OrderedDict()

    def draw(self) -> int:
        ticket = int(torch.randint(2**62, (), device="cpu"))
        if ticket not in self._by_ticket:
            self._by_ticket[ticket] = self.sequence.getrandbits(62)
            if len(self._by_ticket) > _REMEMBERED_CALLS:
                self._by_ticket.popitem(last=False)
        return self._by_ticket[ticket]


# Layers with the same seed share one sequence, and so get different masks.
_seeds = functools.cache(_Seeds)


def restart(seed: int) -> None:
    _seeds(seed).sequence.seed(seed)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Reseeds the device's default generator for the block, as torch's attention takes no other."""
    if device.type == "cpu":
        generator = torch.default_generator
    else:
        generator = getattr(torch, device.type).default_generators[device.index]
    chosen, state = _seeds(seed).draw(), generator.get_state()
    generator.manual_seed(chosen)
    try:
        yield
    finally:
        generator.set_state(state)
