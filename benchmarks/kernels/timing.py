"""Clocks. On a GPU a time is the device's own, with a cold cache; the host's is given apart."""

import platform
import statistics
import time
from functools import cache
from importlib.metadata import version

import torch

FLUSH_BYTES = 128 * 2**20
"""Well above an H100's 50 MB cache."""


def machine(device):
    name = torch.cuda.get_device_name() if device == "cuda" else cpu_name()
    packages = {name: version(name) for name in ("torch", "triton", "torchao", "transformers")}
    return {"device": name, "threads": torch.get_num_threads(), **packages}


def cpu_name():
    described = getattr(torch.cpu, "get_capabilities", dict)()  # not in torch 2.11
    return described.get("cpu_name") or platform.processor() or platform.machine()


def host_seconds(call, device, repeats=1):
    """On a CPU the clock is the process's own, so that other work on the machine counts little."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    clock = time.perf_counter if device == "cuda" else time.process_time
    wait()
    start = clock()
    for _ in range(repeats):
        call()
    wait()
    return (clock() - start) / repeats


def interleaved(calls, device, rounds, repeats=1):
    """The median seconds of each call. Taking turns spreads any drift over all of them."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(host_seconds(call, device, repeats))
    return {name: statistics.median(each) for name, each in times.items()}


@cache
def _flush_buffer():
    return torch.zeros(FLUSH_BYTES // 4, device="cuda")


def device_seconds(call, repeats=9):
    """The median time from a call's first kernel to the end of its last.

    The GPU sleeps while the host queues the call, so no gap between launches is the host's.
    The flush reads, as writing would leave lines for the call to write back.
    """
    call()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        torch.cuda._sleep(6_000_000)
        _flush_buffer().sum()
        start.record()
        call()
        end.record()
        end.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1000
