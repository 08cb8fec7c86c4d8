"""From a program and its arrays' layouts to a variant of CPU kernels."""

from __future__ import annotations

from collections.abc import Sequence

from normc.compiler.assembly import Assembly, Values, regions
from normc.compiler.variant import Variant
from normc.cpu.codegen import kernel_source, with_helpers
from normc.cpu.runtime import InstructionSet
from normc.cpu.schedule import CpuChooser
from normc.ir.dtypes import FLOAT64
from normc.ir.program import Program
from normc.passes.contraction import may_contract
from normc.runtime.launch import Code
from normc.schedules import planner
from normc.schedules.layouts import Layout
from normc.schedules.shape_env import ShapeEnv


def make_variant(
    program: Program,
    layouts: Sequence[Layout],
    values: Values,
    instructions: InstructionSet,
    schedule: object,
    batch_invariant: bool,
) -> Variant:
    """A schedule's directives are a GPU's. They are ignored, so that one program runs on both."""
    env = ShapeEnv(values)
    buffers, tasks = regions(program, layouts, env, reorder=not batch_invariant)
    wide = [term for task in tasks for term in task.terms if term.type is FLOAT64]
    # In a batch of 1 a sample's own number has no axis, and the width decides bits.
    doubles = any(t.axes or (batch_invariant and t.op in ("load", "cast")) for t in wide)
    width = instructions.vector_bytes // (8 if doubles else 4)
    chooser = CpuChooser(env, width, batch_invariant)
    inputs = buffers[: len(program.arrays)]
    planned = list(planner.plan(tasks, inputs, lambda task, _: chooser.choose(task)))
    assembly = Assembly(program, env, buffers, planned)
    contract = may_contract(program, batch_invariant)

    steps, texts = [], []
    for i, (_, kernel) in enumerate(planned):
        name = assembly.name(i)
        text, params, arguments = kernel_source(
            kernel, name, assembly.summary(i), assembly.unstable
        )
        code = Code(name, with_helpers([text], width), params, contract)
        texts.append(text)
        steps.append(
            assembly.step(range(i, i + 1), code, arguments, blocks=kernel.shares, threads=1)
        )
    return assembly.variant(layouts, steps, with_helpers(texts, width))
