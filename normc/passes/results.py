"""Stores a program's results. A concatenation is stored piece by piece, each from its own loop."""

from __future__ import annotations

from collections.abc import Sequence

from normc.ir import pieces
from normc.ir.program import Node, Program
from normc.ir.structural import COPYING, STRUCTURAL
from normc.ir.task_builder import Memory, TaskBuilder
from normc.passes.access import Buffer
from normc.passes.task import Store, Task

_SHORT = 16  # bytes: pieces that all lie in shorter stretches are put together in registers


class Results:
    def __init__(self, b: TaskBuilder, program: Program) -> None:
        self._b = b
        self._operands: set[Node] = set()  # what arithmetic reads, and so is worked out whole
        for node in reversed(program.nodes):
            if node.op not in (*COPYING, "cast", "retype") or (
                node in self._operands and node.op != "slice"
            ):
                self._operands.update(node.args)

    def store(self, node: Node, memory: Memory) -> None:
        b = self._b
        pending = [(node, memory, False)]  # True once the node's operands are stored
        while pending:
            node, memory, finishing = pending.pop()
            if finishing:
                STRUCTURAL[node.op].overlay(b, node, memory)
            elif value := b.lowered(node):
                b.follow_reduction(value)
                if places := self._apart(node, memory):
                    pending.append((node, memory, True))
                    pairs = zip(node.args, places, strict=False)
                    pending += [(arg, place, False) for arg, place in pairs][::-1]
                elif self._is_masked(node):
                    b.store_part(b.operand(node), pieces.cuts(node), memory)
                elif node not in self._operands and (parts := b.taken_apart(value)):
                    for cut, part in parts:
                        b.store(part, memory.sliced(*cut))
                else:
                    b.store(value, memory)

    def _apart(self, node: Node, memory: Memory) -> list[Memory] | None:
        """Where the node's operands go, unless it is better stored whole."""
        core = node
        while _passes_on(core, memory):
            core = core.args[0]
        if core.op not in ("concatenate", "scatter") and not self._is_masked(core):
            return None
        if node.op in ("cast", "retype"):
            return [memory]
        if node.op == "concatenate":
            in_place = self._b.is_input(memory)
            if _is_interleaved(node, memory) or (node in self._operands and not in_place):
                return None
            if any(
                self._b.cuts_reduction(self._b.lowered(node), cut) for cut in pieces.places(node)
            ):
                return None
        return STRUCTURAL[node.op].destinations(self._b, node, memory)

    def _is_masked(self, node: Node) -> bool:
        """Whether it is a part of rows that are worked out whole, so that their loop stores it."""
        whole = self._b.lowered(node.args[0]) if node.op == "slice" else None
        if not whole or self._b.memory(whole):
            return False
        cuts = pieces.cuts(node)
        return all(c.step == 1 and c.length != 1 and self._b.cuts_reduction(whole, c) for c in cuts)


def _passes_on(node: Node, memory: Memory) -> bool:
    """Whether storing its operand does all that the node does to each element."""
    if node.op == "cast":
        return node.dtype is memory.buffer.dtype
    if node.op == "retype":
        return node.dtype.held is node.args[0].dtype.held
    return node.op in ("reshape", "permute", "layout", "detach")


def _is_interleaved(node: Node, memory: Memory) -> bool:
    stretches = (
        stride * cut.length for cut in pieces.places(node) for _, stride in memory.runs[node.attr]
    )
    itemsize = memory.buffer.dtype.itemsize
    return all(isinstance(count, int) and abs(count) * itemsize < _SHORT for count in stretches)


def needed_stores(stores: Sequence[Store]) -> Task:
    """Without those that would write back what is there, or fill a temporary that nothing reads."""
    changing = [
        s
        for s in stores
        if not (s.term.op == "load" and s.term.attr == s.access and s.access.is_plain)
    ]
    kept = {store for store in changing if store.access.buffer.slot is not None}
    read: set[Buffer] = set()
    found = list(kept)
    while found:
        new = {access.buffer for access in Task(tuple(found)).loads} - read
        found = [s for s in changing if s.access.buffer in new and s not in kept]
        read |= new
        kept.update(found)
    return Task(tuple(store for store in changing if store in kept))
