"""normc for PyTorch."""
