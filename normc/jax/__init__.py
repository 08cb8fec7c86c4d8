"""Calls on JAX's traced arrays. normc imports this package when it first meets one."""
