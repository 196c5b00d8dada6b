"""Operators, tracing and aliasing: all that knows torch's private names."""
