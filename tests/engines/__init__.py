"""vLLM and transformers."""
