"""The libraries that pagefold is timed against: one module each, which imports its library only when asked to run."""

from pagefold._bench.peers import fa3, flashinfer, flashmla, flex, sdpa, vllm, vllm_mla

PEERS = (vllm.PEER, vllm_mla.PEER, sdpa.CPU_PEER, flashinfer.PEER, flashmla.PEER, fa3.PEER, sdpa.GPU_PEER, flex.PEER)
