"""Benchmarks of normc beside its peers and the copy floor. Run `python -m benchmarks`."""
