"""Slicing, and contexts across devices."""
