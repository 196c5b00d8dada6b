"""What tests run in a process of its own, as `PYTHONPATH=tests python -m programs.NAME`."""
