"""What every back end does before and after it plans kernels: regions, workspace, steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from normc.codegen.names import plain
from normc.codegen.signature import Argument
from normc.compiler.variant import WORKSPACE_ALIGNMENT, Address, Step, Variant
from normc.ir import sizes
from normc.ir.program import LEAVES, Node, Program
from normc.ir.sizes import Expr, add, maximum, mul, round_up
from normc.ir.views import read_values, underlying
from normc.passes.access import Access, Buffer, distinct, extent
from normc.passes.cuts import Cuts
from normc.passes.fusion import fuse
from normc.passes.lower import lower
from normc.passes.simplify import hoist
from normc.passes.task import Task
from normc.runtime.launch import Code, Scalar
from normc.schedules.layouts import Layout
from normc.schedules.mapping import lead_order
from normc.schedules.planner import Planned, Position
from normc.schedules.shape_env import ShapeEnv
from normc.schedules.work import Work

Values = Mapping[str, int] | None
NARROW_OFFSETS = 1 << 30  # leaves room for the indices that run past the end of a row


def regions(
    program: Program,
    layouts: Sequence[Layout],
    env: ShapeEnv,
    reorder: bool,
    cuts: Sequence[str] = (),
) -> tuple[list[Buffer], list[Task]]:
    """The call's buffers, and the fused regions. `reorder` lets products be regrouped."""
    buffers, task = lowered(program, layouts, env, cuts)
    outputs = buffers[len(program.arrays) :]
    return buffers, fuse(hoist(task) if reorder else task, lead_order, outputs)


def lowered(
    program: Program, layouts: Sequence[Layout], env: ShapeEnv, cuts: Sequence[str] = ()
) -> tuple[list[Buffer], Task]:
    names = [*(node.name for node in program.arrays), *_output_names(program)]
    buffers: list[Buffer] = []
    for slot, (name, node, layout) in enumerate(zip(names, program.buffers, layouts, strict=True)):
        alias = None if layout.alias is None else buffers[layout.alias]
        buffers.append(Buffer(name, node.dtype, slot, layout.aligned, alias))
    strides, zeros = [layout.strides for layout in layouts], zero_symbols(program, env)
    return buffers, lower(program, buffers, strides, zeros, Cuts(program, cuts, lead_order))


def zero_symbols(program: Program, env: ShapeEnv) -> list[str]:
    return [name for name in program.symbols if env.at_most(sizes.symbol(name), 0)]


def _output_names(program: Program) -> Iterator[str]:
    read = read_values(program)
    for i, output in enumerate(program.outputs):
        if not output.name:
            yield f"out{i}" if len(program.outputs) > 1 else "out"
        elif underlying(output.node) in read:  # the name itself is left for the value's variable
            yield f"{output.name}_out"
        else:
            yield output.name


def _accesses(work: Work) -> list[Access]:
    return [*work.task.loads, *(store.access for store in work.task.stores)]


class Assembly:
    """Makes a variant of planned kernels. Its methods take a kernel's number."""

    def __init__(
        self,
        program: Program,
        env: ShapeEnv,
        buffers: Sequence[Buffer],
        plan: Sequence[tuple[Position, Planned]],
    ) -> None:
        self._program, self._env, self._plan = program, env, plan
        self._works = works = [kernel.work for _, kernel in plan]
        read = {access.buffer for work in works for access in work.task.loads}
        written = {store.access.buffer for work in works for store in work.task.stores}
        self.unstable = (read & written) | {
            b for out in buffers if out.alias for b in (out, out.alias)
        }
        self._last_use = {a.buffer: i for i, work in enumerate(works) for a in _accesses(work)}
        self._first_write: dict[Buffer, int] = {}
        for number, work in enumerate(works):
            for buffer in (store.access.buffer for store in work.task.stores):
                self._first_write.setdefault(buffer, number)
                self._first_write.setdefault(buffer.alias or buffer, number)
        self._offsets: dict[Buffer, Expr] = {}
        self._blocks: list[tuple[Expr, Expr, int]] = []  # offset, size, the last kernel to use it
        self._covers = self._covered()
        self._joined: set[int] = set()  # the kernels that share the launch of the one before

    def written_before(self, number: int) -> set[Buffer]:
        """Those of a kernel's operands that an earlier kernel writes."""
        read = (access.buffer for access in self._works[number].task.loads)
        return {buffer for buffer in read if self._first_write.get(buffer, number) < number}

    def role(self, number: int) -> str:
        work, (position, kernel) = self._works[number], self._plan[number]
        if not work.task.reduces:
            return "map"
        partial = all(term.attr.buffer.slot is None for term in work.streamed)
        return "combine" if partial and position.index else kernel.template_name

    def name(self, number: int) -> str:
        suffix = str(number) if len(self._works) > 1 else ""
        return f"{plain(self._program.name, 'graph')}_{self.role(number)}{suffix}"

    def summary(self, number: int) -> str:
        """What a kernel reads, works out and writes, in words that are safe in a comment."""
        task, nodes = self._works[number].task, self._program.nodes

        def listed(accesses: Sequence[Access]) -> str:
            return ", ".join(
                f"{plain(b.name)}: {b.dtype}" for b in dict.fromkeys(a.buffer for a in accesses)
            )

        ops = [
            nodes[i].op for i in self._covers[number] if nodes[i].op not in ("reshape", "retype")
        ]
        stores = listed([store.access for store in task.stores])
        return f"({listed(task.loads)}) -> ({stores})\n{', '.join(ops) or 'copy'}"

    def wide(self, number: int) -> bool:
        """Whether a kernel's offsets need 64 bits."""
        work = self._works[number]
        space = (*work.mapping.outer, *work.mapping.rows, work.part, *work.mapping.along)
        spans: list[Expr] = [extent(work.mapping.domain)]
        indexed = [term.attr for term in work.task.terms if term.op in ("position", "inside")]
        for affine in (*indexed, *(part for access in _accesses(work) for part in access.affines)):
            axes = (*sorted(affine.axes - {*space}), *space)  # the first are merged inline
            runs = affine.runs([axis for axis in axes if axis in affine.axes])
            terms = [*affine.offset, *(size * stride for size, stride in runs), *affine.sizes]
            spans.append(add(*(term * (-1 if sizes.factor(term) < 0 else 1) for term in terms)))
        # A size such as c/32 is worked out in the kernel, from c.
        spans += [term.attr for term in work.task.terms if isinstance(term.attr, sizes.Size)]
        spans += [s * s.factor.denominator for s in spans if isinstance(s, sizes.Size)]
        return not self._env.at_most(reduce(maximum, dict.fromkeys(spans)), NARROW_OFFSETS)

    def _bytes(self, buffer: Buffer) -> Expr:
        return self._env.expanded(mul(buffer.count, buffer.dtype.itemsize))

    def _address(self, buffer: Buffer, number: int) -> Address:
        """A temporary takes the place of a dead one of its size, or else a new one."""
        if buffer.slot is not None:
            return Address(buffer.slot)
        if buffer not in self._offsets:
            size, blocks = round_up(self._bytes(buffer), WORKSPACE_ALIGNMENT), self._blocks
            free = next((b for b in blocks if b[1] == size and b[2] < number), None)
            block = (
                free[0] if free else self._workspace(),
                size,
                self._last_use.get(buffer, number),
            )
            at = blocks.index(free) if free else len(blocks)
            blocks[at : at + 1] = [block]
            self._offsets[buffer] = block[0]
        return Address(len(self._program.buffers), self._offsets[buffer])

    def _workspace(self) -> Expr:
        counts = Counter(size for _, size, _ in self._blocks)
        return add(*(mul(size, count) for size, count in counts.items()))

    def step(
        self,
        numbers: range,
        code: Code,
        arguments: Sequence[Argument],
        clear: Buffer | None = None,
        reread_bytes: Expr = 0,
        **launch: Any,
    ) -> Step:
        """The launch of these kernels, with `launch` as further fields. Call it in their order."""
        expanded, number, tasks = (
            self._env.expanded,
            numbers[0],
            [self._works[i].task for i in numbers],
        )
        self._joined.update(numbers[1:])
        loads = [access for task in tasks for access in distinct(task.loads)]
        args = tuple(
            self._address(a, number)
            if isinstance(a, Buffer)
            else a
            if isinstance(a, Scalar)
            else expanded(a)
            for a in arguments
        )
        moved = (
            mul(a.elements, a.buffer.dtype.itemsize)
            for a in (*loads, *(store.access for task in tasks for store in task.stores))
        )
        step = Step(
            code,
            args,
            clear=(self._address(clear, number), self._bytes(clear)) if clear else None,
            region=self._plan[number][0].region,
            role=self.role(number),
            bytes_moved=expanded(add(*moved, reread_bytes)),
            covers=tuple(sorted({node for i in numbers for node in self._covers[i]})),
            **launch,
        )
        return replace(
            step,
            blocks=expanded(step.blocks),
            shared=expanded(step.shared),
            cluster=expanded(step.cluster),
            gang=expanded(step.gang),
        )

    def variant(self, layouts: Sequence[Layout], steps: Sequence[Step], source: str) -> Variant:
        guards, workspace = tuple(self._env.guards), self._workspace()
        return Variant(tuple(layouts), guards, tuple(steps), workspace, source, self._notes())

    def _notes(self) -> tuple[str, ...]:
        reasons = {buffer: buffer.reason for buffer in self._last_use if buffer.reason}
        for work in self._works[:1]:
            replaced = work.task.stores[0].term.pool.replaced
            reasons |= {output: buffer.reason for output, buffer in replaced.items()}
        notes = list(reasons.values())
        for number, (position, kernel) in enumerate(self._plan):
            work = kernel.work
            if work.mapping.split:
                why = "each row is shared among blocks, and a later kernel merges their results"
            elif work.mapping.sums_rows:
                why = "its blocks leave partial sums over the rows, which a later kernel merges"
            elif work.rest.stores:
                why = (
                    "what remains runs over other axes, or needs results from several of its blocks"
                )
            elif number in self._joined:
                continue
            elif (
                number
                and position.index == 0
                and not any(a.buffer in reasons for a in work.task.loads)
            ):
                why = "it shares no reduction or full-size value with the kernels before it"
            else:
                continue
            notes.append(f"{self.name(number)}: {why}")
        return tuple(dict.fromkeys(notes))

    def _covered(self) -> list[tuple[int, ...]]:
        """Each kernel's nodes. One that left no term of its own goes where its users went."""
        program, where = self._program, dict[Node, set[int]]()
        results = dict(enumerate(program.buffers)) | {
            program.arrays.index(s): new for s, new in program.updates
        }
        for number, work in enumerate(self._works):
            origins = (term.pool.origins.get(term) for term in work.task.terms)
            stored = (results.get(store.access.buffer.slot) for store in work.task.stores)  # type: ignore[arg-type]
            for node in filter(None, (*origins, *stored)):
                where.setdefault(node, set()).add(number)
        placed = set(where)
        for node in reversed(program.nodes):
            for arg in set(node.operands) - placed:
                where.setdefault(arg, set()).update(where.get(node, ()))
        covers: list[list[int]] = [[] for _ in self._works]
        for i, node in enumerate(program.nodes):
            for number in () if node.op in LEAVES else where.get(node, ()):
                covers[number].append(i)
        return list(map(tuple, covers))
