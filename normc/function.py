"""`compile`, and the `Function` that it returns: from a user's arguments to launches."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from normc import binding, operands
from normc.calls import Call, Warm, execute, keep
from normc.errors import BadType, BadValue
from normc.ir import sizes
from normc.ir.graph import Graph, finish
from normc.ir.layout import dense_strides, output_strides
from normc.ir.program import Node, Program
from normc.operands import Operand
from normc.runtime.arrays import HOST, NUMPY, Blueprint, View, as_numpy, row_major
from normc.runtime.launch import Code, Runner
from normc.runtime.overlap import near
from normc.schedules.expr import evaluate
from normc.schedules.layouts import VECTOR_BYTES, Layout, abstract
from normc.schedules.schedule import Schedule
from normc.targets import TARGETS, default_target
from normc.variants import (
    Built, Options, Problem, Schedules, Variants, check_batch_invariant, check_options,
)  # fmt: skip


def compile(
    graph: Graph,
    *,
    target: str | None = None,
    schedule: Schedule | Sequence[Schedule] | None = None,
    sizes: Mapping[str, int] | None = None,
    tune: bool = False,
    batch_invariant: bool = False,
) -> Function:
    """Turn `graph` into a function of its inputs.

    `target` is by default the GPU if there is one, and otherwise "cpu". `schedule` is one for all
    fused regions, or a list with one for each. `sizes` gives the symbols' values for the variant
    that is built first and that `source` shows. With `batch_invariant`, a sample's bits do not
    depend on the rest of the batch.
    """
    program = finish(graph)
    options = check_options(target, schedule, tune, batch_invariant)
    function = Function(program, replace(options, target=target or default_target()), sizes)
    toolchain = TARGETS[function.target].toolchain
    if toolchain and len(sizes or ()) == len(program.symbols):
        function._shown()
    elif toolchain:
        toolchain.limits(None)  # a missing GPU is reported now, not at the first call
    return function


@dataclass(frozen=True)
class Kernel:
    """One launch. `registers` and `spills` (bytes) are None where the target has none to count."""

    name: str
    source: str = field(repr=False)
    schedule: Schedule
    registers: int | None
    spills: int | None
    _code: Code = field(repr=False)
    _chip: str = field(repr=False)

    @property
    def ptx(self) -> str:
        from normc.runtime import nvrtc

        return nvrtc.ptx(self._code, self._chip)


class Function:
    """A compiled graph. Call it with the graph's inputs, by position or by name.

    It returns its one output or a tuple of them. `out=` gives the arrays to write them into.
    """

    def __init__(
        self, program: Program, options: Options, sizes: Mapping[str, int] | None = None
    ) -> None:
        binding.check_determined(program)
        if options.batch_invariant:
            check_batch_invariant(program)
        self.program, self._options = program, options
        self._sizes = binding.example_sizes(program, {} if sizes is None else sizes)
        self._example: Problem | None = None
        self._target = TARGETS[self.target]
        toolchain = self._target.toolchain
        self._variants = toolchain and Variants(program, toolchain, options.batch_invariant)
        self._updated = tuple(program.arrays.index(state) for state, _ in program.updates)
        self._single = len(program.outputs) == 1
        self._calls: dict[Any, Call] = {}  # by the views of any arrays
        self._warm: dict[Any, Warm] = {}  # by the scan of torch tensors

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = None
        if not kwargs and (scan := operands.scan(args, ())):
            key, pointers, floats, grad = scan
            if not grad and (warm := self._warm.get(key)):
                results = warm(args, pointers, floats)
        if results is None:
            results = self._call(*binding.bind_arguments(self.program, args, kwargs))
        return results[0] if self._single else results

    @property
    def target(self) -> str:
        return str(self._options.target)

    @property
    def source(self) -> str:
        """All the generated source; for the interpreter, the program that it runs."""
        return self._shown()[0].variant.source if self._variants else str(self.program)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """A record of each launch, in order."""
        if not self._variants:
            return ()
        (variant, binaries, device), _ = self._shown()
        return tuple(
            Kernel(
                s.code.name, s.code.source, s.schedule, b.registers, b.spills, s.code, device.chip
            )
            for s, b in zip(variant.steps, binaries, strict=True)
        )

    def explain(self) -> str:
        """What fused, what did not and why, the schedules, and the bytes moved."""
        if not self._variants:
            return f"{self.program}\nThe NumPy interpreter runs it op by op: nothing is fused."
        from normc.explain import explain

        built, problem = self._shown()
        return explain(self.program, built.variant, built.binaries, problem.values)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{node.name}: {node.type}" for node in self.program.inputs)
        return f"<normc function {self.program.name}({inputs}) for {self.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Kernels stay behind: the other process finds them in the disk cache or builds them.
        return Function, (self.program, self._options, self._sizes), {"_example": self._example}

    def __deepcopy__(self, memo: object) -> Function:
        return self

    def _derive(self, program: Program) -> Function:
        """A function with the same options, for autograd's forward or backward program."""
        options = self._options
        forward = [n.name for n in program.inputs] == [n.name for n in self.program.inputs]
        if isinstance(options.schedule, tuple) and not forward:  # it lists the forward regions
            options = replace(options, schedule=Schedule())
        return Function(program, options)

    def _call(self, arguments: Sequence[Any], out: Any = None) -> tuple[Any, ...]:
        """The outputs for arguments in the order of `program.inputs`, through autograd if need be."""
        given = binding.bind_out(self.program, out)
        for array in (*arguments, *(array for _, array in given.values())):
            if (kind := operands.kind_of(array)) and kind.needs_grad(array):
                if given:
                    raise BadValue(
                        "out: got it in a call whose tensors require grad, which autograd cannot "
                        "follow; leave it out, or call under torch.no_grad()"
                    )
                from normc.torch import autograd

                return autograd.call(self, list(arguments))
        return self._run_views(arguments, given)[0] if given else self._run(arguments)

    def _run(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The outputs for arguments in the order of `program.inputs`, unseen by autograd."""
        scan = operands.scan(arguments, ())
        if scan and (warm := self._warm.get(scan[0])):
            results = warm(arguments, scan[1], scan[2])
            if results is not None:
                return results
        results, call, lead = self._run_views(arguments, {})
        if call and lead and (scan := operands.scan(arguments, ())):
            from normc.torch import tensors

            keep(self._warm, scan[0], tensors.warm(call, lead.array))
        return results

    def _run_views(
        self, arguments: Sequence[Any], out: Mapping[int, tuple[str, Any]]
    ) -> tuple[tuple[Any, ...], Call | None, Operand | None]:
        """Run on arrays of any kind. The `Call` is returned if it used them all in place."""
        program, first_output = self.program, len(self.program.arrays)
        given, device = self._read(arguments, out)
        lead = next((operand for operand in given.values() if operand.kind is not NUMPY), None)
        aliases = operands.check_writes(given, self._updated, first_output)
        used = {slot: operands.stand_in(operand, device) for slot, operand in given.items()}
        copied = {slot for slot in given if used[slot] is not given[slot]}
        aliases = {slot: same for slot, same in aliases.items() if not copied & {slot, same}}

        dense = bool(lead and lead.kind.row_major)
        views = ((slot, *o.view[:2], o.view.pointer % VECTOR_BYTES) for slot, o in used.items())
        key = (device, dense, *aliases.items(), *views)
        call = self._calls.get(key) or keep(
            self._calls, key, self._prepare(used, aliases, dense, device)
        )
        floats = [x for n, x in zip(program.inputs, arguments, strict=True) if n.op == "scalar"]
        results = execute(call, used, first_output, floats, lead, device)

        for slot in (*self._updated, *out):
            _, array, kind, view = given[slot]
            if slot in copied:
                copy = used[slot].array
                kind.assign(array, copy if view.device == device else copy.numpy())
            kind.written(array)
        for slot, result in enumerate(results, first_output):
            if slot in out:
                results[slot - first_output] = given[slot].array
            elif device != HOST and not lead:
                results[slot - first_output] = result.numpy()
        return tuple(results), None if copied else call, lead

    def _read(
        self, arguments: Sequence[Any], out: Mapping[int, tuple[str, Any]]
    ) -> tuple[dict[int, Operand], int]:
        """The operand in each pointer slot that the caller fills, and the device to run on."""
        program = self.program
        pairs = zip(program.inputs, arguments, strict=True)
        named = dict(enumerate((node.name, x) for node, x in pairs if node.op == "input"))
        given = {slot: operands.read(x, what) for slot, (what, x) in {**named, **out}.items()}
        for slot, (what, _, _, view) in given.items():
            if view.dtype != (dtype := program.buffers[slot].dtype.name):
                raise BadType(f"{what}: got dtype {view.dtype}, expected {dtype}")
        device = operands.common_device(given.values(), self.target, self._target.on_gpu)
        if device is None and self._target.on_gpu:
            from normc.runtime import driver

            device = driver.current_device()
        return given, HOST if device is None else device

    def _pose(
        self, given: Mapping[int, Operand], aliases: Mapping[int, int], dense: bool, device: int
    ) -> Problem:
        """Check the operands' shapes, and lay out the outputs that are not among them."""
        program, first_output = self.program, len(self.program.arrays)
        values = binding.bind_sizes(program, [given[i].view.shape for i in range(first_output)])
        strides = {}
        for slot, (what, _, _, view) in given.items():
            binding.check_shape(what, program.buffers[slot], view.shape, values)
            strides[slot] = tuple(abs(step) // view.itemsize for step in view.strides)
        if dense:
            for slot, node in enumerate(program.buffers):
                strides.setdefault(slot, row_major(_shape(node, values)))
        unaligned = {slot for slot, operand in given.items() if operand.view.pointer % VECTOR_BYTES}
        return _problem(program, values, strides, unaligned, aliases, device)

    def _prepare(
        self, given: Mapping[int, Operand], aliases: Mapping[int, int], dense: bool, device: int
    ) -> Call:
        program, problem = self.program, self._pose(given, aliases, dense, device)
        blueprints = [
            Blueprint(_shape(node, problem.values), strides, node.dtype.name, node.dtype.itemsize)
            for node, strides in zip(program.buffers, problem.strides, strict=True)
        ]
        views = [blueprint.at(device, 0) for blueprint in blueprints]
        run, scratch = self._bind(problem, views)
        inputs = range(len(program.arrays))
        return Call(
            run,
            tuple(blueprints[len(inputs) :]),
            scratch,
            [node.attr for node in program.floats if node.op == "float"],
            tuple(program.inputs.index(state) for state, _ in program.updates),
            tuple(
                (a, b, near(views[a], views[b])) for a in self._updated for b in inputs if a != b
            ),
        )

    def _bind(self, problem: Problem, views: Sequence[View]) -> tuple[Runner, int]:
        """What runs `problem`, and the bytes of scratch memory that it needs."""
        if not self._target.toolchain:
            return _interpreter(self.program, views, problem.values), 0
        variant, binaries, device = self._variant(problem)
        backend = self._target.toolchain.backend(device, problem.ordinal)
        launches = variant.launches(binaries, problem.values)
        return backend.bind(launches), evaluate(variant.scratch, problem.values)

    def _variant(self, problem: Problem) -> Built:
        """The one place where a function gets its kernels."""

        def schedule() -> Schedules:
            if not self._options.tune or self.target != "cuda":
                return self._options.schedule
            from normc.tuner import best_schedule

            return best_schedule(self, problem.layouts, problem.values, problem.strides)

        assert self._variants
        return self._variants.find(problem, schedule)

    def _shown(self) -> tuple[Built, Problem]:
        """The variant that `source`, `kernels` and `explain` describe."""
        problem = self._example
        if problem is None:
            hints = (
                dense_strides(_shape(node, self._sizes), node.attr or range(len(node.shape)))
                for node in self.program.arrays
            )
            problem = _problem(self.program, self._sizes, dict(enumerate(hints)), (), {}, None)
        return self._variant(problem), problem

    def _showing(self, arguments: Sequence[Any]) -> Function:
        """This function, sharing its kernels, but describing the variant for these arguments."""
        arrays = [
            operands.read(x, node.name)
            for node, x in zip(self.program.inputs, arguments, strict=True)
            if node.op == "input"
        ]
        given = {i: operands.stand_in(x, x.view.device) for i, x in enumerate(arrays)}
        lead = next((operand for operand in arrays if operand.kind is not NUMPY), None)
        device = lead.view.device if lead else HOST
        problem = self._pose(given, {}, bool(lead and lead.kind.row_major), device)
        function = object.__new__(type(self))
        vars(function).update(vars(self))
        # A chip's name as the target builds for that chip, wherever the arguments live.
        present = self.target == "cuda" and device != HOST
        function._example = problem if present else problem._replace(ordinal=None)
        if self._variants:
            function._shown()
        return function


def _shape(node: Node, values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes.evaluate(dim, values) for dim in node.shape)


def _problem(
    program: Program,
    values: Mapping[str, int],
    given: Mapping[int, tuple[int, ...]],
    unaligned: Container[int],
    aliases: Mapping[int, int],
    device: int | None,
) -> Problem:
    """`given` holds the strides of every input, and of the outputs that are not free to choose."""
    strides = [given[slot] for slot in range(len(program.arrays))]
    chosen = enumerate(output_strides(program, strides, values), len(strides))
    strides += [given.get(slot, free) for slot, free in chosen]
    symbols = dict(values)
    layouts = tuple(
        Layout(abstract(node.shape, steps, symbols, slot), slot not in unaligned, aliases.get(slot))
        for slot, (node, steps) in enumerate(zip(program.buffers, strides, strict=True))
    )
    return Problem(layouts, symbols, strides, device)


def _interpreter(program: Program, views: Sequence[View], values: Mapping[str, int]) -> Runner:
    from normc.ir.interpreter import interpret

    def run(pointers: Sequence[int], floats: Sequence[float], stream: int) -> None:
        arrays = [as_numpy(v._replace(pointer=p)) for v, p in zip(views, pointers, strict=True)]
        known = dict(zip(program.arrays, arrays, strict=False))
        known.update(zip(program.floats, floats, strict=True))
        outputs, updates = interpret(program, [known[node] for node in program.inputs], values)
        written = arrays[len(program.arrays) :] + [known[state] for state, _ in program.updates]
        for array, result in zip(written, outputs + updates, strict=True):
            array[...] = result

    return run
