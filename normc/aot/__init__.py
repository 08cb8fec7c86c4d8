"""Ahead of time: a graph's kernels as a folder that C programs and `load` run with no compiler."""
