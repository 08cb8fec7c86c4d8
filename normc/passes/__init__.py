"""Transformations of programs: differentiation, fusion and lowering."""
