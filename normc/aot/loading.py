"""`load`: an export as a function that is called as a compiled one is, and compiles nothing."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from normc.aot import manifest
from normc.aot.bundle import Bundle, row_stride
from normc.aot.folder import as_folder
from normc.api.calls import Call
from normc.api.function import Function
from normc.api.options import Options
from normc.compiler.builder import Built
from normc.compiler.problem import Problem, shape_of
from normc.errors import BackendError, BadValue
from normc.ir.layout import dense_strides
from normc.ir.program import Program
from normc.ir.sizes import show
from normc.runtime import driver
from normc.schedules.device import chip
from normc.schedules.layouts import VECTOR_BYTES
from normc.schedules.schedule import Schedule


def load(path: str | os.PathLike[str]) -> Function:
    """The function that `export` wrote to `path`. It takes arrays in the exported layouts."""
    folder = as_folder(path)
    return Loaded(folder, manifest.read(folder))


class Loaded(Function):
    def __init__(self, folder: Path, bundle: Bundle) -> None:
        super().__init__(bundle.signature, Options("cuda", Schedule(), False, False))
        self._folder, self._bundle = folder, bundle

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, from {self._folder}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Loaded, (self._folder, self._bundle)

    def dot(self) -> NoReturn:
        raise BadValue(f"the export {self._folder} holds no graph to draw: compile the graph")

    def definition(self) -> NoReturn:
        raise BadValue(
            f"graph: got the export {self._folder}, which holds no graph: pass the graph"
        )

    def candidates(self) -> NoReturn:
        raise BadValue(f"the export {self._folder} holds no graph to plan: compile the graph")

    def record(self, arguments: Sequence[Any], scan: object = None) -> NoReturn:
        self.derive(self.program)

    def derive(self, program: Program) -> NoReturn:
        raise BadValue(
            f"got a tensor that requires grad, but the export {self._folder} has no backward: "
            "call it under torch.no_grad(), and export normc.vjp(graph) for the gradients"
        )

    def transformed(self, transform: object, *how: object) -> None:
        return None  # no pass applies, since there is no graph

    def retargeted(self, target: str) -> NoReturn:
        raise BadValue(f"{self._folder} is an export, which runs only on a GPU")

    @property
    def identity(self) -> str:
        return repr(self._bundle)

    def bind(self, problem: Problem) -> Call:
        return super().bind(self._with_row_strides(problem))

    def explain(self, *, measure: bool = False, backward: object = None) -> str:
        if backward:
            raise BadValue(f"backward: the export {self._folder} has none: compile the graph")
        return super().explain(measure=measure)

    def _problem(self) -> Problem:
        return self._with_row_strides(super()._problem())

    def _with_row_strides(self, problem: Problem) -> Problem:
        values = dict(problem.values)
        for slot in self._bundle.strided:
            size = row_stride(slot, self.program.arrays[slot])
            values[str(size.symbols[0])] = problem.strides[slot][0] // size.factor
        return problem._replace(values=values)

    def _variant(self, problem: Problem) -> Built:
        self._check_layouts(problem)
        if problem.ordinal is None and not driver.has_gpu():  # only to be looked at
            device = chip(self._bundle.builds[0].chip)
        else:
            assert self._target.toolchain
            device = self._target.toolchain.limits(problem.ordinal)
        if not (build := next((b for b in self._bundle.newest_first if b.runs_on(device)), None)):
            chips = ", ".join(build.chip for build in self._bundle.builds)
            raise BackendError(
                f"the export {self._folder} is for {chips}, and the GPU is "
                f"{device.chip}: export it again with that among its targets"
            )
        if not (variant := build.choose(problem.values, device.sms)):
            raise BackendError(
                f"the export {self._folder} has no kernels for {dict(problem.values)} on a card "
                f'of {device.sms} SMs: export it again with targets=["cuda"] '
                "and these sizes"
            )
        return Built(variant, tuple(build.binaries[step.code] for step in variant.steps), device)

    def _check_layouts(self, problem: Problem) -> None:
        first_output = len(self.program.arrays)
        for slot, node in enumerate(self.program.buffers):
            what, shape = node.name or f"out[{slot - first_output}]", shape_of(node, problem.values)
            given, dense = problem.strides[slot], dense_strides(shape, node.attr)
            if 0 in shape:
                continue
            if slot in self._bundle.strided:
                dense = (given[0], *dense[1:])
                if shape[0] > 1 and given[0] * node.dtype.itemsize % VECTOR_BYTES:
                    got = f"got the row stride {given[0]}"
                    raise BadValue(f"{what}: {got}, expected a multiple of {VECTOR_BYTES} bytes")
            if any(n > 1 and a != b for n, a, b in zip(shape, given, dense, strict=True)):
                raise BadValue(
                    f"{what}: got the strides {show(given)}, expected {show(dense)}, "
                    "the layout that was exported"
                )
            if not problem.layouts[slot].aligned:
                raise BadValue(f"{what}: got an array that is not aligned to {VECTOR_BYTES} bytes")
            if problem.layouts[slot].alias is not None:
                raise BadValue(
                    f"{what}: got an input's memory; an export works in place only where its "
                    "graph writes to the input, as in `x[...] = y`"
                )
