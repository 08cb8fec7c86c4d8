"""What users call: `compile`, `jit`, the path of a call, and `explain`."""
