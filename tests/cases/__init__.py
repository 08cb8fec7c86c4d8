"""Faults that users of other norm kernels have reported, each held for its whole kind."""
