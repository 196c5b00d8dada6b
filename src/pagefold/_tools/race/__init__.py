"""Stock vLLM against vLLM on pagefold, on whole jobs."""
