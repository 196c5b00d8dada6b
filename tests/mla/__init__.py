"""Whole MLA layers."""
