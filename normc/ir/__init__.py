"""The graph IR: what a computation means, apart from how it runs."""
