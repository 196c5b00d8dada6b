"""What the tests of the index builders share."""

import pytest
import torch
from support.cases import Target

import pagefold as pf

_BUILDERS = [Target("cpu", "cpu", "cpu"), Target("interpreter", "triton", "cpu"), Target("triton", "triton", "cuda")]


def on_builders(fixture):
    """Narrows a fixture of targets to those with index builders. `unchecked` lacks the CPU, which always checks."""
    targets = [target for target in _BUILDERS if fixture == "backend" or target.backend != "cpu"]
    cases = [pytest.param(t, id=t.name, marks=[pytest.mark.gpu] if t.device == "cuda" else []) for t in targets]
    return pytest.mark.parametrize(fixture, cases, indirect=True)


def seeded(cpu, triton):
    """Runs a test of `(backend, seed)` on that many seeds: the interpreter is slow, and a GPU compiles for layouts."""
    cases = [
        pytest.param(t, seed, id=f"{t.name}-{seed}", marks=[pytest.mark.gpu] if t.device == "cuda" else [])
        for t in _BUILDERS
        for seed in range(cpu if t.backend == "cpu" else triton)
    ]
    return pytest.mark.parametrize(("backend", "seed"), cases, indirect=["backend"])


def placer(device, unusual=False):
    """Makes index tensors on a device: plain int32 ones, or if `unusual` int64 ones with a stride of 2."""

    def place(values, *shape, dtype=None):
        tensor = torch.as_tensor(values, dtype=dtype or (torch.int64 if unusual else torch.int32)).to(device)
        tensor = tensor.view(shape) if shape else tensor
        return tensor.repeat_interleave(2, -1)[..., ::2] if unusual else tensor

    return place


def moved(arguments, device):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}


def batch_on(batch, device):
    """Strides stay as they are."""

    def move(value):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(value)

    return pf.Batch(**{name: move(value) if torch.is_tensor(value) else value for name, value in vars(batch).items()})
