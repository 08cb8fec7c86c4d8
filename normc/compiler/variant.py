"""A variant: the launches of one plan and the guards under which it is right, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from normc.ir.sizes import Expr, evaluate
from normc.runtime.launch import Binary, Code, Launch, Pointer, Scalar
from normc.schedules.layouts import Layout
from normc.schedules.schedule import Schedule
from normc.schedules.shape_env import Guard

WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Address:
    """`offset` bytes past a pointer slot: one of `Program.buffers`, or last the workspace."""

    slot: int
    offset: Expr = 0


class Loop(NamedTuple):
    axis: str
    extent: Expr
    runs_on: str


@dataclass(frozen=True)
class Nest:
    """One kernel of a launch: where it stands, all that was decided for it, and its loops."""

    region: int
    index: int
    schedule: Schedule
    axes: tuple[tuple[str, tuple[Expr, ...]], ...]  # each with the sizes that it is a product of
    loops: tuple[Loop, ...]  # outermost first


@dataclass(frozen=True)
class Step:
    """A `Launch` whose numbers may depend on symbolic sizes, and what `explain` says of it."""

    code: Code
    args: tuple[Address | Scalar | Expr, ...]  # a Scalar's slot indexes `Program.floats`
    blocks: Expr
    threads: int
    shared: Expr = 0
    cluster: Expr = 1
    gang: Expr = 1
    dependent_launch: bool = False
    clear: tuple[Address, Expr] | None = None
    cooperative: bool = False  # only the gangs of stored exports are
    region: int = 0
    role: str = ""  # "row", "column", "map" or "combine"
    schedule: Schedule = Schedule()  # noqa: RUF009
    bytes_moved: Expr = 0
    covers: tuple[int, ...] = ()  # the nodes that it works out, as indices into `Program.nodes`
    nests: tuple[Nest, ...] = ()  # none on the CPU, or in an export


@dataclass(frozen=True)
class Variant:
    layouts: tuple[Layout, ...]  # one for each of `Program.buffers`
    guards: tuple[Guard, ...]
    steps: tuple[Step, ...]
    workspace: Expr = 0  # bytes
    source: str = ""  # all the kernels as one file
    notes: tuple[str, ...] = ()  # why regions became several kernels

    @property
    def codes(self) -> list[Code]:
        return [step.code for step in self.steps]

    def accepts(self, values: Mapping[str, int]) -> bool:
        return all(guard.passes(values) for guard in self.guards)

    def launches(self, binaries: Sequence[Binary], values: Mapping[str, int]) -> list[Launch]:
        """The launches for these sizes, given each step's binary. Empty grids are left out.

        A later step reads inputs before it waits, so it is no dependent launch of the caller's
        kernel.
        """

        def pointer(address: Address) -> Pointer:
            return Pointer(address.slot, evaluate(address.offset, values))

        def argument(arg: Address | Scalar | Expr) -> Pointer | Scalar | int:
            if isinstance(arg, Address):
                return pointer(arg)
            return arg if isinstance(arg, Scalar) else evaluate(arg, values)

        launches: list[Launch] = []
        for step, binary in zip(self.steps, binaries, strict=True):
            if blocks := evaluate(step.blocks, values):
                clear = step.clear and (pointer(step.clear[0]), evaluate(step.clear[1], values))
                launch = Launch(
                    binary,
                    tuple(map(argument, step.args)),
                    blocks,
                    step.threads,
                    evaluate(step.shared, values),
                    evaluate(step.cluster, values),
                    evaluate(step.gang, values),
                    step.dependent_launch and (bool(launches) or step is self.steps[0]),
                    clear,
                    step.cooperative and evaluate(step.gang, values) > 1,
                )
                launches.append(launch)
        return launches
