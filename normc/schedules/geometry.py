"""A kernel's shape on the GPU, and the records that describe what it takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from normc.ir.dtypes import FLOAT64
from normc.ir.sizes import Expr
from normc.passes.task import Term

WARP = 32
MAX_REGISTERS = 255  # of a thread
SM_REGISTERS = 1 << 16

Wanted = Mapping[str, Any]  # a schedule's directives


class Geometry(NamedTuple):
    """`lanes` threads in each of `parts` blocks cover a row, in `chunks` of `unroll` vectors each.

    The parts' results `merge_via` a "cluster", a "gang", a later kernel ("split") or "none", which
    covers one block to a row and kernels that reduce nothing.
    """

    threads: int
    rows: int
    lanes: int
    unroll: int
    chunks: int  # at most; a kernel that holds nothing takes any number
    hold: str
    merge_via: str
    parts: int  # at most, unless `fixed`
    fixed: bool  # the number of parts does not follow the sizes
    preloads: bool = False  # weights are loaded with the data, not where they are used
    resident: int = 1  # blocks on one SM
    persistent: bool = False  # the grid is one resident wave, whose blocks take tile after tile
    reuses_held: bool = False  # the block's all-reduce takes the shared memory of the held data
    # Where each full-size operand waits, if they differ. `hold` is then "shared" if any does there.
    places: tuple[str, ...] = ()
    # If set, shared memory has room for only so many chunks. The row slides through it, and the
    # second pass goes backwards: first the chunks that are still there, then those read again.
    window: int = 0


class Grid(NamedTuple):
    parts: Expr  # the blocks that share a row
    sets: Expr  # how many such sets of blocks are launched
    workers: Expr = 1  # the sets that share the sums over the rows


class Table(NamedTuple):
    """An array in shared memory. It holds reductions' results, a term's values, or a C type."""

    name: str
    holds: Sequence[Term] | Term | str
    length: int
    itemsize: int


class InlineMerge(NamedTuple):
    """A tile touches `groups` of `size` rows, for each of which a `team` merges up to `parts`."""

    groups: int
    size: int
    team: int
    parts: int


def team_of(threads: int) -> int:
    """The most of these threads that can merge results by shuffles."""
    return min(WARP, 1 << threads.bit_length() - 1)


def aggregate_bytes(reductions: Sequence[Term]) -> int:
    """The size of a struct of these reductions' results. A merge has an operand for each word."""
    word = 8 if any(term.type is FLOAT64 for term in reductions) else 4
    return word * sum(3 if term.op == "moments" else len(term.args) for term in reductions)


def numbered(name: str, number: int) -> str:
    return f"{name}{number + 1}" if number else name
