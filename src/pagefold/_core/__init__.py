"""The public values and calls that all else is built from, with every check that the host can make."""
