"""`pagefold.distributed`, in processes that meet through a file and talk over loopback. The checks are in ranks.py."""

import subprocess
import sys

import pytest
import torch
from support import environment_with_tests

import pagefold as pf

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@pytest.mark.parametrize(
    ("library", "world"), [("gloo", 2), ("gloo", 3), pytest.param("nccl", 1, marks=pytest.mark.gpu)]
)
def test_ranks_together_match_the_reference(library, world, tmp_path):
    environment = environment_with_tests() | {
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
        "OMP_NUM_THREADS": "1",
    }
    command = [
        sys.executable,
        "-W",
        "error::FutureWarning",
        "-m",
        "programs.ranks",
        library,
        tmp_path / "store",
    ]
    ranks = [subprocess.Popen([*command, str(rank), str(world)], env=environment) for rank in range(world)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()


def test_without_a_process_group():
    with pytest.raises(ValueError, match="call init_process_group first"):
        pf.distributed.merge(torch.ones(1, 1, 1), torch.ones(1, 1))
