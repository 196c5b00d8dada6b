"""The index builders."""
