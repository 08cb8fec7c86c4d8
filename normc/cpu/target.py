"""The target "cpu"."""

from __future__ import annotations

from functools import partial
from typing import Any

from normc.compiler.plan_cache import planned
from normc.compiler.targets import Target, Toolchain
from normc.compiler.variant import Variant
from normc.cpu import runtime
from normc.ir.program import Program


def _plan(program: Program, *request: Any) -> Variant:
    from normc.cpu import compiler  # the planner and Jinja, which a cached plan does without

    return compiler.make_variant(program, *request)


CPU = Target(
    toolchain=Toolchain(
        limits=lambda _: runtime.instruction_set(),
        backend=lambda instructions, _: runtime.Cpu(instructions),
        make_variant=partial(planned, _plan),
    )
)
