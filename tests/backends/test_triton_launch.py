"""What `launch.Kernel` shows Triton's compiler, and what it hands to a loaded kernel, which is a mock here."""

import contextlib
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from pagefold._backends.triton import launch

HEAD = "stream", "function", "metadata", None, None, None


class Record(NamedTuple):
    wide: object
    other: object


def function(wide, count, record, SIZE):
    pass


@pytest.fixture
def mocked(monkeypatch):
    """A kernel, the samples of each compilation, and the arguments of each launch."""
    kernel, compiled, launched = launch.Kernel(function, ("wide",)), [], []

    def warmup(*samples, **_):
        compiled.append(samples)
        return SimpleNamespace(run=lambda *given: launched.append(given), function=HEAD[1], packed_metadata=HEAD[2])

    kernel.jitted = SimpleNamespace(warmup=warmup, params=range(4))
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "cuda_device", lambda: 0)
    monkeypatch.setattr(launch, "cuda_stream", lambda _: HEAD[0])
    return kernel, compiled, launched


def test_a_loaded_kernel_gets_addresses_and_a_value_for_each_parameter(mocked):
    kernel, _, launched = mocked
    a, b = torch.zeros(2, 8)
    kernel.launch((5,), a, 1, Record(b, (a, None, 0.25)), SIZE=8)
    launch.Variants(kernel).launch("key", (5, 2, 1), b, 16, Record(a, None), 8)
    assert launched == [
        (5, 1, 1, *HEAD, a.data_ptr(), 1, (b.data_ptr(), (a.data_ptr(), None, 0.25)), None),
        (5, 2, 1, *HEAD, b.data_ptr(), 16, (a.data_ptr(), None), 8),
    ]


def test_only_constants_types_and_named_alignments_compile_anew(mocked):
    kernel, compiled, _ = mocked
    x = torch.zeros(8)
    for count, other in ((1, x), (16, x[1:]), (-(2**31), x[2:])):
        kernel.launch((1,), x, count, Record(x, (other, count)), 8)
    ((wide, count, record, size),) = compiled
    assert wide.data_ptr() % 16 == record.wide.data_ptr() % 16 == 0 != record.other[0].data_ptr() % 16
    assert (count, record.other[1], size) == (launch.ANY_NUMBER, launch.ANY_NUMBER, 8)

    kernel.launch((1,), x, 1, Record(x, (x, 1)), 16)
    kernel.launch((1,), x, 1, Record(x, (x, 1)), 8, num_warps=8)
    kernel.launch((1,), x, 2**31, Record(x, (x, 1)), 8)
    kernel.launch((1,), x, 1, Record(x, (x.int(), 1)), 8)
    kernel.launch((1,), x, 1, Record(x, (None, 1)), 8)
    kernel.launch((1,), x[1:], 1, Record(x, (x, 1)), 8)
    kernel.launch((1,), x, 1, Record(x[1:], (x, 1)), 8)
    assert len(compiled) == 8


def test_a_repeated_launch_only_puts_in_addresses(mocked, monkeypatch):
    kernel, compiled, launched = mocked
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    made, x = [], torch.zeros(16)

    def arguments_of(wide, other):
        made.append(wide)
        return wide, 7, Record(other, ((wide,), None, (1, 2))), 8

    launch_of = launch.Variants(kernel).repeating(0, (3, 2, 1), arguments_of)
    for wide, other in ((x, x), (x[4:], x[8:]), (x[1:], x), (x[5:], x[4:])):
        launch_of(HEAD[0], (wide, other, None, wide), wide, other)
        record = other.data_ptr(), ((wide.data_ptr(),), None, (1, 2))
        assert launched.pop() == (3, 2, 1, *HEAD, wide.data_ptr(), 7, record, 8)
    assert len(made) == 2 and [wide.is_aligned for wide, *_ in compiled] == [True, False]


def test_a_bound_kernel_is_loaded_once_for_each_alignment(mocked):
    kernel, compiled, launched = mocked
    run, x = kernel.bind(0, (7, 8)), torch.zeros(8)
    for wide in (x, x[4:], x[1:], x):
        run((3, 2, 1), wide, x[1:])
        assert launched.pop() == (3, 2, 1, *HEAD, wide.data_ptr(), x[1:].data_ptr(), 7, 8)
    assert [(wide.is_aligned, other.is_aligned) for wide, other, _, _ in compiled] == [(True, False), (False, False)]
