"""From a Task and a device's limits to a plan of kernels."""
