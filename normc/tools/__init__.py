"""The tuner, timing on a GPU, and the `normc` command."""
