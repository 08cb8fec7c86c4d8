"""Calls on JAX's traced arrays. normc imports this package when it first meets one."""

import jax

from normc.errors import BackendError

if jax.__version_info__ < (0, 10, 2):
    raise BackendError(
        f"got traced or sharded arrays of JAX {jax.__version__}, expected 0.10.2 or later"
    )
