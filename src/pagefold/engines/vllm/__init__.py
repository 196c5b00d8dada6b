"""Runs vLLM's attention on pagefold. Importing this changes nothing in vLLM."""

from pagefold.engines.vllm._mla_prefill import MLAPrefillBackend

__all__ = ["MLAPrefillBackend"]
