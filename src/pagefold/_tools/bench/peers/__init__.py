"""The libraries that pagefold is timed against: one module each, which imports its library only when asked to run."""

import torch

from pagefold._tools.bench.peers import (
    cudnn,
    fa3,
    flashinfer,
    flashmla,
    flex,
    gather,
    sdpa,
    vllm,
    vllm_fa,
    vllm_mla,
    vllm_triton,
)
from pagefold._tools.bench.peers.interface import Peer
from pagefold._tools.bench.sparse import SparseWorkload
from pagefold._tools.bench.workload import Workload


def _dense(peer: Peer, *scaled_paths: str) -> Peer:
    def declines(path: str, row: Workload | SparseWorkload, dtype: torch.dtype) -> str | None:
        if isinstance(row, SparseWorkload):
            return "is not run on sparse rows"
        if row.alibi and peer.name not in ("vllm-fa2", "vllm-triton") and (peer.name, path) != ("flashinfer", "fa2"):
            return "is not run with ALiBi"
        return peer.declines(path, row, dtype)

    return _uniform(peer._replace(declines=declines), *scaled_paths)


def _uniform(peer: Peer, *scaled_paths: str) -> Peer:
    """Those paths judge a row's format for themselves."""

    def declines(path: str, row: Workload | SparseWorkload, dtype: torch.dtype) -> str | None:
        if isinstance(row, Workload) and not row.is_uniform and path not in scaled_paths:
            return "is not run with scales for each token, NVFP4, or K and V in different formats"
        return peer.declines(path, row, dtype)

    return peer._replace(declines=declines)


PEERS = (
    *map(_dense, (vllm.PEER, vllm_mla.PEER, sdpa.CPU_PEER)),
    *map(_dense, (vllm_fa.FA2_PEER, vllm_fa.FA3_PEER, vllm_fa.FA4_PEER, cudnn.PEER)),
    _dense(vllm_triton.PEER, *vllm_triton.PEER.paths),
    _dense(flashinfer.PEER, "nvfp4"),
    *map(_uniform, (flashmla.PEER, flashmla.VLLM_PEER)),
    *map(_dense, (fa3.PEER, sdpa.GPU_PEER, flex.PEER)),
    gather.CPU_PEER,
    gather.GPU_PEER,
)
