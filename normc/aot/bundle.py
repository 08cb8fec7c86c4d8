"""What an export holds, and the rule by which a call picks its kernels from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from normc.compiler.variant import Variant
from normc.ir import sizes
from normc.ir.dtypes import FLOAT64
from normc.ir.program import Node, Output, Program
from normc.ir.sizes import Size, evaluate
from normc.runtime.launch import Binary, Code
from normc.schedules.device import CHIPS, Device, capability
from normc.schedules.layouts import VECTOR_BYTES


@dataclass(frozen=True)
class Build:
    """The variants for one chip, in the order in which they are tried."""

    chip: str
    sms: int  # of the card that they were planned for
    variants: tuple[Variant, ...]
    binaries: Mapping[Code, Binary]

    @property
    def shared_on_later_chips(self) -> int | None:
        """What a block must have on a later chip of the family, if the cubins run there at all."""
        is_plain = self.chip in CHIPS and self.chip[-1].isdigit()
        return CHIPS[self.chip].shared_per_block if is_plain else None

    def runs_on(self, device: Device) -> bool:
        own, shared = capability(self.chip), self.shared_on_later_chips
        is_later = own < device.capability and own // 10 == device.capability // 10
        fits = shared is not None and shared <= device.shared_per_block
        return own == device.capability or (is_later and fits)

    def choose(self, values: Mapping[str, int], sms: int) -> Variant | None:
        """The blocks of a cooperative launch would not all fit on a smaller card."""
        for variant in self.variants:
            gangs = (evaluate(step.gang, values) > 1 for step in variant.steps if step.cooperative)
            if variant.accepts(values) and (sms >= self.sms or not any(gangs)):
                return variant
        return None


@dataclass(frozen=True)
class Bundle:
    name: str  # of the C files, and the prefix of what they declare
    graph: str  # as printed, for readers
    signature: Program
    builds: tuple[Build, ...]
    strided: tuple[int, ...] = ()  # the inputs whose first axis has its stride given at each call

    @property
    def newest_first(self) -> list[Build]:
        """A GPU takes the first of these that runs on it."""
        return sorted(self.builds, key=lambda build: -capability(build.chip))


def row_stride(slot: int, node: Node) -> Size:
    """A strided input's first stride. Its symbol counts vectors, so rows are aligned."""
    return Size(Fraction(VECTOR_BYTES // node.dtype.itemsize), (f"stride of {slot}",))


def signature(program: Program, orders: Sequence[tuple[int, ...]]) -> Program:
    """All that a call needs of `program`. The operations are left out, so the IR stays private.

    The `attr` of each buffer is its order: its dimensions from the outermost in memory inwards.
    """
    arrays = {n: replace(n, attr=order) for n, order in zip(program.arrays, orders, strict=False)}
    outputs = tuple(
        Output(
            Node("exported", (), out.node.shape, out.node.dtype, order), order, out.name, out.rows
        )
        for out, order in zip(program.outputs, orders[len(arrays) :], strict=True)
    )
    counts = (sizes.product(node.shape) for node in (*program.inputs, *program.nodes))
    whole = [s for s in dict.fromkeys((*program.symbolic, *counts)) if isinstance(s, Size)]
    floats = [node for node in program.floats if node.op == "float"]
    return Program(
        tuple(arrays.get(node, node) for node in program.inputs),
        (*floats, *(number("constant", size) for size in whole), *(o.node for o in outputs)),
        outputs,
        tuple((arrays[state], arrays[state]) for state, _ in program.updates),
        program.checks,
    )


def number(op: str, value: object, name: str = "") -> Node:
    return Node(op, (), (), FLOAT64, value, name, weak=True)
