"""Sparse attention, packed caches, the indexer and the compressor."""
