"""The Triton back end: every feature, on every GPU that Triton serves."""
