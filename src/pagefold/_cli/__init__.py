"""The `pagefold` command."""
