"""Runs a library's own norm class with normc, by tracing what its `forward` computes.

Tracing uses torch's fake tensors, which take seconds to import. So only `candidates` and `classes`
are imported before a model has such a class.
"""
