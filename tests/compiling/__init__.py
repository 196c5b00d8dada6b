"""torch.compile and other tracers."""
