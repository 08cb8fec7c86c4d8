"""Runs the generated CUDA on the CPU, for tests and debugging."""
