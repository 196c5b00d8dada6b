"""CUDA graphs and waits, for tests on a GPU."""

import contextlib
import math

import torch

DELAY_CYCLES = 10**9  # about half a second


def captured(step):
    """A graph of `step`, and the tensors that its replays write."""
    step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


def replayed(graph, result):
    for tensor in result:
        tensor.fill_(math.nan)
    graph.replay()
    return result


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def launches(step):
    """How many kernels, copies and fills `step` puts on the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in trace.events())
