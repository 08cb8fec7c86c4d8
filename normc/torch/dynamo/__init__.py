"""normc under torch.compile: the backend, and jit functions as operators."""
