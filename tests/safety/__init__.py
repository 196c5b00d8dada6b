"""Bad values, hostile memory, threads and streams."""
