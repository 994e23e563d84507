"""The CPU's threads: how many, where, and beside whom."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import opkiln.optim
from tests.support import processes
from tests.support.adam import assert_all, ones_with_grad

PREAMBLE = """
    import os, pathlib
    cores = os.sched_getaffinity(0)
    import torch, opkiln.optim

    param = torch.ones(2**21)
    param.grad = torch.ones_like(param)
    optimizer = opkiln.optim.Adam([param], lr=0.1)

    def helpers():
        tasks = pathlib.Path("/proc/self/task").iterdir()
        return [int(task.name) for task in tasks if (task / "comm").read_text() == "opkiln\\n"]
"""


def test_torchs_thread_count_is_followed_and_a_fork_starts_afresh():
    child = processes.python(f"""{PREAMBLE}
    for threads in (1, 3, 6):
        torch.set_num_threads(threads)
        optimizer.step()
        print(len(helpers()), flush=True)
    if os.fork() == 0:
        optimizer.step()
        # torch's own threads do not survive a fork, and numpy has none.
        print(len(helpers()), round(float(param.numpy().max()), 5), flush=True)
        os._exit(0)
    os.wait()
    optimizer.step()
    print(round(param.max().item(), 5))
    """)
    assert child.stdout.split() == ["0", "2", "5", "5", "0.6", "0.6"]


def test_helpers_do_not_inherit_the_core_that_openmp_pins_the_main_thread_to():
    code = f"""{PREAMBLE}
    torch.set_num_threads(2)
    optimizer.step()
    print(len(os.sched_getaffinity(0)), [os.sched_getaffinity(each) == cores for each in helpers()])
    """
    child = processes.python(code, env={"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"})
    assert child.stdout == "1 [True]\n"


def test_python_runs_while_a_step_does():
    param = ones_with_grad(2**24, "cpu")
    optimizer, values = opkiln.optim.Adam([param], lr=0.1), param.detach().numpy()
    threads, interval, midway = torch.get_num_threads(), sys.getswitchinterval(), False
    torch.set_num_threads(1)  # So that the first element is written first, and the last one last.
    sys.setswitchinterval(1e-4)
    try:
        for _ in range(20):
            before, stepping = values[0], threading.Thread(target=optimizer.step)
            stepping.start()
            while stepping.is_alive() and not midway:
                midway = values[0] != before and values[-1] == before
            stepping.join()
            if midway:
                break
    finally:
        torch.set_num_threads(threads)
        sys.setswitchinterval(interval)
    assert midway


def test_many_callers_at_once():
    params = [ones_with_grad(300_000, "cpu") for _ in range(6)]

    def train(param):
        optimizer = opkiln.optim.Lion([param], lr=2**-8)
        for _ in range(64):
            optimizer.step()

    with ThreadPoolExecutor(len(params)) as callers:
        list(callers.map(train, params))
    assert_all(torch.cat(params), 0.75)
