"""Whether arrays share memory."""

from __future__ import annotations

from normc.runtime.arrays import View, raw

_MAX_WORK = 100_000  # the exact test is NP-hard; slices of real arrays take a few steps


def near(a: View, b: View) -> range:
    """The values of `a.pointer - b.pointer` outside which the two cannot overlap."""
    (a_first, a_end), (b_first, b_end) = a.span, b.span
    return range(b_first - a_end + 1, b_end - a_first) if a_end and b_end else range(0)


def overlap(a: View, b: View) -> bool:
    """Whether the two have a byte in common. Interleaved slices of one array have none."""
    if a.device != b.device or a.pointer - b.pointer not in near(a, b):
        return False
    import numpy

    try:
        return bool(numpy.shares_memory(raw(a), raw(b), _MAX_WORK))  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        return True


def identical(a: View, b: View) -> bool:
    """Whether each element of one is the same element of the other."""
    return (a.pointer, a.shape, a.dtype) == (b.pointer, b.shape, b.dtype) and all(
        n == 1 or left == right
        for n, left, right in zip(a.shape, a.strides, b.strides, strict=True)
    )


def overlaps_itself(view: View) -> bool:
    """Whether some stride fails to step over all the smaller ones."""
    reach = view.itemsize
    for step, n in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if n > 1 and step < reach:
            return 0 not in view.shape
        reach += (n - 1) * step
    return False
