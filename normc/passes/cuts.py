"""The values that a schedule sends through memory, so that a new region starts after each."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from normc.errors import BadValue
from normc.ir.program import Node, Program
from normc.passes.access import Access, Axis, Buffer, temporary
from normc.passes.task import Store, Task, Term, rebuilt


class Cuts:
    """`order` lays out a value that is stored."""

    def __init__(
        self, program: Program, names: Collection[str], order: Callable[[Term], Sequence[Axis]]
    ) -> None:
        known = sorted({node.given_name for node in program.computed} - {""})
        for name in names:
            if name not in known:
                raise BadValue(
                    f"schedule: cut({name!r}) cannot work here: the computed values that "
                    f"`named` has given a name are {known}"
                )
        self._program, self._names, self._order = program, names, order
        self.stores: list[Store] = []

    def __contains__(self, node: Node) -> bool:
        return node.given_name in self._names

    def through_memory(self, node: Node, term: Term, runs: Sequence[Sequence[Axis]]) -> Term:
        """A load of `term`. Each of `runs` stays together, since a slice may step over it."""
        place = {axis: i for i, axis in enumerate(self._order(term))}
        kept = filter(None, ([axis for axis in run if axis in place] for run in runs))
        order = [axis for run in sorted(kept, key=lambda run: place[run[0]]) for axis in run]
        reason = f"{self._program.labels[node]} goes through memory: the schedule cuts there"
        self.stores.append(Store(temporary(node.given_name, term.exact, order, reason), term))
        return term.pool.load(self.stores[-1].access)

    def into_outputs(self, task: Task, outputs: Collection[Buffer]) -> Task:
        """A value that is an output anyway is read from there, and needs no temporary."""
        for cut in self.stores:
            task = _into_output(task, cut.access.buffer, outputs)
        return task


def _into_output(task: Task, buffer: Buffer, outputs: Collection[Buffer]) -> Task:
    cut = next((store for store in task.stores if store.access.buffer is buffer), None)
    if not cut or [load for load in task.loads if load.buffer is buffer] != [cut.access]:
        return task
    pool, old = cut.term.pool, cut.term.pool.load(cut.access)

    def suits(access: Access) -> bool:
        alike = access.is_plain and access.axes == old.axes and access.buffer.dtype is buffer.dtype
        return alike and access.buffer in outputs and not access.buffer.alias

    if not (copy := next((s for s in task.stores if s.term is old and suits(s.access)), None)):
        return task
    pool.replaced[copy.access.buffer], new = buffer, pool.load(copy.access)
    stores = (Store(copy.access, s.term) if s is cut else s for s in task.stores if s is not copy)
    return Task(tuple(stores)).rewrite(lambda t, args: new if t is old else rebuilt(t, args))
