"""Building, caching and launching kernels. Nothing here knows about norms."""
