"""The all-reduce, with two threads for its ranks."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from opkiln._all_reduce import segment
from opkiln._all_reduce.segment import Member
from opkiln.selftest._check import Check


def deepspeed_shm_comm(device: torch.device) -> Iterator[Check]:
    first = segment.create("opkiln-selftest", ranks=2)
    members = [
        Member(descriptor, rank, ranks=2, cores=1, seconds=60)
        for rank, descriptor in enumerate([first, os.dup(first)])
    ]
    with ThreadPoolExecutor(2) as pool:
        for dtype in segment.FORMATS:
            for count in (1000, 100_001):
                terms = torch.randn(2, count).to(dtype)
                expected = terms.double().sum(0).expand(2, count)
                list(pool.map(Member.sum, members, terms))
                yield Check(f"deepspeed_shm_comm, {count} of {dtype}", terms, expected)
