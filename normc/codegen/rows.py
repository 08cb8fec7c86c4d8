"""What CUDA and C++ kernels spell alike: where a row lies, who stores for it, what a pass is for.

Both sets of templates number a row with `outer` and `row`, and a stretch of it with `part`.
"""

from __future__ import annotations

from collections.abc import Sequence

from normc.codegen.signature import Signature, grouped
from normc.ir.sizes import Dim
from normc.passes.access import Access, extent
from normc.schedules.mapping import Axes
from normc.schedules.work import Pass, Work


def name_operands(work: Work, signature: Signature) -> None:
    """Call it before anything else takes a name, so that the pointers keep the user's."""
    buffers = [access.buffer for access in work.accesses]
    for buffer in sorted(buffers, key=lambda b: float("inf") if b.slot is None else b.slot):
        signature.pointer(buffer)


def owner_tests(work: Work, signature: Signature, access: Access, parts: Dim) -> list[str]:
    """Of the rows and parts that share a stored value, these conditions pick the first."""
    mapping = work.mapping
    absent = [axis for axis in (*mapping.outer, *mapping.rows) if axis not in access.axes]
    copy = signature.place(work.numbering(absent), (mapping.outer, "outer"), (mapping.rows, "row"))
    tests = ["part == 0"] if parts != 1 and work.part not in access.axes else []
    return tests if copy == "0" else [*tests, f"{copy} == 0"]


def renumbered(work: Work, signature: Signature, row: str, old: Axes, new: Axes) -> str:
    """The number of a tile's `row` if its innermost axes, `old`, are put in the order `new`."""
    if old == new:
        return row
    row, count = grouped(row), extent(old)
    inside = signature.offset(work.numbering(new), old, f"{row} % {count}")
    return f"{row} / {count} * {count} + {inside}"


def purpose(each: Pass, signature: Signature, reduced: Sequence[str], summed: Sequence[str]) -> str:
    """The comment on a pass, given the names of its reductions and of its column sums."""
    steps = {
        "reduce {} along the row": reduced,
        "add to {} over the rows": summed,
        "write {}": [signature.pointer(store.access.buffer) for store in each.stores],
    }
    return "; ".join(text.format(", ".join(names)) for text, names in steps.items() if names)
