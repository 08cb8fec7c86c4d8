"""Stores a program's results. A concatenation is stored piece by piece, each from its own loop."""

from __future__ import annotations

from collections.abc import Sequence

from normc.ir import pieces, sizes
from normc.ir.program import Node, Program
from normc.ir.structural import COPYING, REDUCTIONS, STRUCTURAL
from normc.ir.task_builder import Memory, TaskBuilder
from normc.passes.access import Buffer
from normc.passes.task import Store, Task

_CONVERSIONS = ("cast", "retype", "bitcast")
_REARRANGING = ("reshape", "permute", "layout", "detach")
_SHORT = 16  # bytes: pieces that all lie in shorter stretches are put together in registers


class Results:
    def __init__(self, b: TaskBuilder, program: Program) -> None:
        self._b = b
        self._operands: set[Node] = set()  # what arithmetic reads, and so is worked out whole
        for node in reversed(program.computed):
            if node.op not in (*COPYING, *_CONVERSIONS) or (
                node in self._operands and node.op != "slice"
            ):
                self._operands.update(node.operands)
        self._data: set[Node] = set()  # what follows from an array other than by a reduction
        for node in program.computed:
            is_array = node.op == "input" and sizes.product(node.shape) != 1
            if is_array or (node.op not in REDUCTIONS and not self._data.isdisjoint(node.args)):
                self._data.add(node)
        self._fills: set[Node] = set()  # one number throughout, such as padding
        for node in program.computed:
            repeats = node.op in ("broadcast", "reshape") and node.args[0] in self._fills
            if repeats or not node.shape:
                self._fills.add(node)
        self._stored = {output.node for output in program.outputs}  # every element of these is
        for node in reversed(program.computed):
            if node in self._stored and node.op in ("concatenate", *_CONVERSIONS, *_REARRANGING):
                self._stored.update(node.args)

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
                elif node in self._fills:
                    b.store(value, memory)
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
        # A statistic is worth any store, since putting it in order would reduce the data again.
        is_statistic = node not in self._data
        copied = is_statistic and core is not node and self._b.memory(self._b.lowered(node))
        if core.op not in ("concatenate", "scatter") and not self._is_masked(core) and not copied:
            return None
        if node.op in _CONVERSIONS:
            return [memory]
        if node.op == "concatenate":
            in_place = self._b.is_input(memory)
            interleaved = not is_statistic and _is_interleaved(node, memory)
            if interleaved or (node in self._operands and not in_place):
                return None
            if any(
                self._b.cuts_reduction(self._b.lowered(node), cut) for cut in pieces.places(node)
            ):
                return None
        places = STRUCTURAL[node.op].destinations(self._b, node, memory)
        return None if places and places[0].tiling and not is_statistic else places

    def _is_masked(self, node: Node) -> bool:
        """Whether it is a part of what is worked out whole, so that the loop of that stores it."""
        whole = self._b.lowered(node.args[0]) if node.op == "slice" else None
        if not whole or self._b.memory(whole):
            return False
        cuts = pieces.cuts(node)
        anyway = node.args[0] in self._stored or all(self._b.cuts_reduction(whole, c) for c in cuts)
        return anyway and all(c.step == 1 and c.length != 1 for c in cuts)


def _passes_on(node: Node, memory: Memory) -> bool:
    """Whether storing its operand does all that the node does to each element."""
    if node.op == "cast":
        return node.dtype.stored is memory.buffer.dtype.stored and not node.attr
    if node.op == "bitcast":
        return node.dtype.stored is node.args[0].dtype.stored
    if node.op == "retype":
        return node.dtype.held is node.args[0].dtype.held
    return node.op in _REARRANGING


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
