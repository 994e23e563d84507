"""Dropout that follows a layer's own seed, and repeats itself under activation checkpointing.

Checkpointing restores torch's generators, and nothing else, before it runs a layer again. So each
call draws a ticket from torch. A new ticket gets the next seed of the layer's sequence, and a
ticket that has been seen gets the same one as before.
"""

import contextlib
import functools
import random
from collections import OrderedDict
from collections.abc import Iterator

import torch

_REMEMBERED_CALLS = 2**16  # Far more than lie between a forward pass and its backward pass.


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


_seeds = functools.cache(_Seeds)  # Layers with one seed take turns, and so get different masks.


def restart(seed: int) -> None:
    _seeds(seed).sequence.seed(seed)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """torch's attention takes no generator, so this borrows the device's default one."""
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
