"""The tests of normc."""
