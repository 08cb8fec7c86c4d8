"""From a program to a variant of kernels: the targets, and the cache of plans."""
