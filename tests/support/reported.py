"""What kernels report of bad values, and what they leave in the results."""

import contextlib
from unittest import mock

import torch
from support.cases import pending_fault

from pagefold._backends import faults


@contextlib.contextmanager
def unraised():
    """The calls inside meet no report, as when the GPU is behind the host. The last one is raised on leaving."""
    with mock.patch.object(faults, "raise_pending", lambda: None):
        yield
    if message := pending_fault():
        raise ValueError(message)


def assert_spoilt(result, expected, rows):
    """Of float32 `(out, lse)` with tokens first: `rows` are NaN, and all others are as expected."""
    for part, wanted in zip(result, expected, strict=True):
        wanted = wanted.to(part, copy=True)
        wanted[rows] = torch.nan
        torch.testing.assert_close(part, wanted, rtol=0, atol=1e-5, equal_nan=True)
