"""`compile`, and the `Function` that it returns: from a user's arguments to launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from normc.api import binding, hooks, operands
from normc.api.binding import Out
from normc.api.calls import (
    Call,
    Limits,
    Scan,
    Scanner,
    Warm,
    execute,
    from_operands,
    keep,
    limited_inputs,
    prepare,
)
from normc.api.operands import Operand
from normc.api.options import (
    Candidate,
    Options,
    Tune,
    check_options,
    check_program,
    narrowed,
    tuner,
)
from normc.compiler.builder import Builder, Built
from normc.compiler.problem import Problem, from_hints, shape_of
from normc.compiler.targets import TARGETS, available, default_target
from normc.errors import BadType, BadValue
from normc.ir.graph import Graph, finish
from normc.ir.layout import unusual_order
from normc.ir.program import Program, substituted
from normc.ir.serialization import to_plain
from normc.ir.sizes import evaluate
from normc.ir.symbolic import as_float
from normc.passes.autodiff import backward_graph
from normc.runtime import driver, interop, nvrtc
from normc.runtime.arrays import HOST
from normc.runtime.device_array import first_rows
from normc.runtime.launch import Code
from normc.schedules.layouts import VECTOR_BYTES, gaps
from normc.schedules.schedule import Schedule, Schedules, for_backward, general

if TYPE_CHECKING:
    from normc.api.explain import Described


def compile(
    graph: Graph | Function,
    *,
    target: str | None = None,
    schedule: Schedule | Sequence[Schedule] | None = None,
    sizes: Mapping[str, int] | None = None,
    tune: Tune = False,
    batch_invariant: bool = False,
) -> Function:
    """Turn `graph` into a function of its inputs.

    `target` is by default the GPU if there is one, and otherwise "cpu". `schedule` is one for all
    fused regions, or a list with one for each. `sizes` gives the symbols' values for the variant
    that is built first and that `source` shows. `tune` times schedules on the GPU: the planner's
    best, or those of a list. With `batch_invariant`, a sample's bits do not depend on the rest of
    the batch. In place of a graph it takes a compiled function, as `vjp` and `export` do.
    """
    program, own_schedule, own_sizes, _ = definition_of(graph)
    schedule = own_schedule if schedule is None else schedule
    sizes = own_sizes if sizes is None else sizes
    options = check_options(target, schedule, tune, batch_invariant)
    function = Function(program, replace(options, target=target or default_target()), sizes)
    toolchain = TARGETS[function.target].toolchain
    if toolchain and len(sizes or ()) == len(program.symbols):
        function._shown()
    elif toolchain:
        toolchain.limits(None)  # a missing GPU is reported now, not at the first call
    return function


def vjp(graph: Graph | Function, wrt: str | Sequence[str] | None = None) -> Graph:
    """The graph from `graph`'s inputs and its outputs' gradients to its inputs' gradients.

    The gradient of float output i is the input `grad_i`, with underscores added if that name is
    taken. `wrt` names the inputs to differentiate by, in the order wanted; by default they are
    all the float arrays but the running statistics that `graph` updates. Nothing is updated here.
    """
    return backward_graph(definition_of(graph).program, wrt)


class Definition(NamedTuple):
    """What a graph or a compiled function computes, and the keywords that come with it."""

    program: Program
    schedule: Schedules | None = None
    sizes: Mapping[str, int] | None = None
    row_strides: tuple[str, ...] = ()  # inputs with gaps that an export can take


def definition_of(graph: object) -> Definition:
    if isinstance(graph, Function):
        return graph.definition()
    if isinstance(graph, Graph):
        return Definition(finish(graph))
    got = "a jit function" if hasattr(graph, "compiled") else type(graph).__name__
    raise BadType(
        f"graph: got {got}, expected a normc.Graph, or what a jit function's "
        ".compiled(*arguments) returns"
    )


@dataclass(frozen=True)
class KernelInfo:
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
        """The kernel's PTX, for reading."""
        if not self._chip.startswith("sm_"):
            raise BadValue(f"ptx: got a kernel for the CPU ({self._chip}), expected one for a GPU")
        return nvrtc.ptx(self._code, self._chip)


class Function:
    """A compiled graph. Call it with the graph's inputs, by position or by name.

    It returns its one output or a tuple of them. `out=` gives the arrays to write them into.
    """

    def __init__(
        self,
        program: Program,
        options: Options,
        sizes: Mapping[str, int] | None = None,
        limits: Limits | None = None,
    ) -> None:
        """`limits` are checked in each call: by default, each norm's eps and dropout's p."""
        options = check_program(program, options)
        self.program = program
        self.options = replace(options, target=available(str(options.target)))
        self._sizes = binding.example_sizes(program, {} if sizes is None else sizes)
        self._example: Problem | None = None
        self._trained: Sequence[str] = ()  # the example's inputs that require grad
        self._target = TARGETS[self.target]
        toolchain = self._target.toolchain
        self._builder = Builder(program, toolchain, options.batch_invariant) if toolchain else None
        self._updated = tuple(program.arrays.index(state) for state, _ in program.updates)
        self._arity = len(program.inputs)
        self._single = len(program.outputs) == 1
        self._limits = limited_inputs(program) if limits is None else limits
        self._calls: dict[Any, Call] = {}  # by the views of any arrays
        self._warm: dict[Any, Warm] = {}  # by the scan of torch tensors
        self._scan = Scanner().scan
        self.derived: dict[object, Any] = {}  # what torch and JAX need worked out from it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self._arity or not (scan := self._scan(args)):
            results = self.call(*binding.bind_arguments(self.program, args, kwargs))
        else:
            results = (self.record if scan[2] else self.run)(args, scan)
        return results[0] if self._single else results

    def call(self, arguments: Sequence[Any], out: Any = None) -> tuple[Any, ...]:
        """The outputs for arguments in the order of `program.inputs`, with scalars as floats."""
        given = binding.bind_out(self.program, out)
        values = [*arguments, *[array for _, array in given.values()]]
        scan = self._scan(values)
        if not scan and any(map(interop.needs_xla, values)):
            if given:
                raise BadValue("out: got it in a call that JAX traces or shards; leave it out")
            return hooks.jax()(self, arguments)
        if not (scan[2] if scan else any(map(operands.needs_grad, values))):
            return self.run(values, scan, given)
        if given:
            self._read(arguments, given)  # it names a tensor that has no memory
            raise BadValue(
                "out: got it in a call whose tensors require grad or have tangents, which autograd "
                "cannot follow; leave it out, or call under torch.no_grad()"
            )
        return self.record(arguments)

    def record(self, arguments: Sequence[Any], scan: Scan | None = None) -> tuple[Any, ...]:
        """As `run`, but where autograd and torch's tracers see it."""
        return hooks.autograd()(self, arguments, scan)

    def run(
        self, values: Sequence[Any], scan: Scan | None = None, out: Out | None = None
    ) -> tuple[Any, ...]:
        """The outputs, unseen by autograd. Every call ends here.

        `values` holds the arguments, as for `call`, and then the arrays of `out`. A caller that
        has scanned their tensors passes the `scan` on.
        """
        key = None
        if scan := scan or self._scan(values):
            key, pointers, _ = scan
            if out:  # it matters which outputs are given, and which of them are inputs too
                key = (key, tuple(out), *map(pointers.index, pointers))
            if (warm := self._warm.get(key)) and (results := warm(values, pointers)) is not None:
                return results
        if self.program.crosses_ranks:
            return self._run_in_stages(values, out)
        results, call, given = self._run_operands(values[: self._arity], out or {})
        if key and call and given:
            keep(self._warm, key, operands.tensors.warm(self.program, call, given))
        return results

    @property
    def target(self) -> str:
        return str(self.options.target)

    @property
    def identity(self) -> str:
        """Text that is the same in each process for functions that run the same kernels."""
        return repr((to_plain(self.program), self.options))

    @property
    def source(self) -> str:
        """All the generated source; for the interpreter, the program that it runs."""
        return self._shown()[0].variant.source if self._builder else str(self.program)

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """A record of each launch, in order."""
        if not self._builder:
            return ()
        (variant, binaries, device, _), _ = self._shown()
        return tuple(
            KernelInfo(
                s.code.name, s.code.source, s.schedule, b.registers, b.spills, s.code, device.chip
            )
            for s, b in zip(variant.steps, binaries, strict=True)
        )

    def explain(
        self, *, measure: bool = False, backward: bool | Sequence[str] | None = None
    ) -> str:
        """What fused, what did not and why, the loop nests, the schedule, and the bytes moved.

        `backward` covers the kernels that autograd would run for the gradients of these inputs, or
        with True of all. By default those are the arguments of `compiled` that require grad.
        `measure` adds the time of a call on the GPU, with made-up operands and a cold L2.
        """
        from normc.api import explain, training

        if measure and not self._target.on_gpu:
            raise BadValue(f"measure: got the target {self.target!r}, expected one on a GPU")
        needed = training.trained(self.program, self._trained if backward is None else backward)
        if not self._builder:
            return f"{self.program}\nThe NumPy interpreter runs it op by op: nothing is fused."
        problem = self._problem()
        if measure and problem.ordinal is None:  # a chip's name only guesses at this card
            problem = problem._replace(ordinal=driver.current_device())
        if not needed:
            return explain.explain([self._described(problem)], measure)
        (program, saving), later = training.steps(self._builder.program, problem, needed)
        forward = Function(self._builder.program, self.options).derive(program)
        passes = [forward._described(saving)._replace(plain=(self._builder, problem))]
        passes += [forward.derive(later[0])._described(later[1])] if later else []
        return explain.explain(passes, measure)

    def _described(self, problem: Problem) -> Described:
        from normc.api.explain import Described

        assert self._builder
        return Described(self.program, self._builder, problem, self._variant(problem))

    def candidates(self) -> list[Candidate]:
        """The schedules that add to this function's own and would work, the likely fastest first.

        They are for the sizes that `explain` describes. Each decides one region's first kernel.
        """
        from normc.compiler.cuda import candidates

        if not self._builder or self.target == "cpu":
            return []
        problem = self._problem()
        device = self._builder.toolchain.limits(problem.ordinal)
        posed = (self._builder.program, problem.layouts, problem.values, device)
        found = candidates(*posed, self.options.schedule, self.options.batch_invariant)
        return [Candidate(*each) for each in found]

    def dot(self) -> str:
        """The graph as Graphviz source, with each fused region in a box."""
        from normc.api.explain import dot

        return dot(self.program, self._shown()[0].variant.steps if self._builder else ())

    def __repr__(self) -> str:
        inputs = ", ".join(f"{node.name}: {node.type}" for node in self.program.inputs)
        return f"<normc function {self.program.name}({inputs}) for {self.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Kernels stay behind: the other process finds them in the disk cache or builds them.
        return (
            Function,
            (self.program, self.options, self._sizes),
            {"_example": self._example, "_trained": self._trained},
        )

    def __deepcopy__(self, memo: object) -> Function:
        return self

    def definition(self) -> Definition:
        """It has the memory orders and row gaps of the arguments of `compiled`."""
        program, problem = self.program, self._problem()
        hinted = {
            node: replace(node, attr=unusual_order(shape_of(node, problem.values), strides))
            for node, strides in zip(program.arrays, problem.strides, strict=False)
            if self._example
        }
        program = replace(
            substituted(program, hinted), batch_invariant=self.options.batch_invariant
        )
        sizes = {name: problem.values[name] for name in program.symbols}
        arrays = zip(program.arrays, problem.layouts, problem.strides, strict=False)
        strided = (
            node.name
            for node, layout, steps in arrays
            if len(steps) > 1 and gaps(layout.strides[:1]) and not gaps(layout.strides[1:])
            if steps[0] * node.dtype.itemsize % VECTOR_BYTES == 0
        )
        return Definition(program, self.options.schedule, sizes, tuple(strided))

    def derive(self, program: Program) -> Function:
        """A function with the same options, for autograd's forward or backward program."""
        options = self.options
        forward = [n.name for n in program.inputs] == [n.name for n in self.program.inputs]
        if not forward:
            part = for_backward if program.name == f"{self.program.name}_backward" else general
            options = narrowed(options, part)
        return Function(program, options, limits=self._limits if forward else {})

    def transformed(self, transform: Callable[..., Any], *how: object) -> Any:
        """What the pass `transform` gives, with a function in place of its program."""
        if (key := (transform, *how)) not in self.derived:
            found = transform(self.program, *how)
            self.derived[key] = found and (self.derive(found[0]), found[1])
        return self.derived[key]

    def retargeted(self, target: str) -> Function:
        return Function(self.program, replace(self.options, target=target), limits=self._limits)

    def part(self, program: Program) -> Function:
        """A function for one stage of this one's program, whose kernels a schedule cannot name."""
        return Function(program, narrowed(self.options, general), limits=self._limits)

    def check_writes(self, arguments: Sequence[Any]) -> None:
        """Raise unless each array that the program writes has memory of its own."""
        operands.check_writes(self._read(arguments, {})[0], self._updated, len(self.program.arrays))

    def _run_in_stages(self, values: Sequence[Any], out: Out | None) -> tuple[Any, ...]:
        if out:
            raise BadValue("out: got it with a process_group, expected none")
        return hooks.collectives()(self, values)

    def _run_operands(
        self, arguments: Sequence[Any], out: Out
    ) -> tuple[tuple[Any, ...], Call | None, dict[int, Operand]]:
        """Run on arrays of any kind. The `Call` is returned if it used the operands in place."""
        program, first_output = self.program, len(self.program.arrays)
        pairs = zip(program.inputs, arguments, strict=True)
        arguments = [as_float(x, node.name) if node.op == "scalar" else x for node, x in pairs]
        given, device = self._read(arguments, out)
        lead = operands.leader(given)
        aliases = operands.check_writes(given, self._updated, first_output)
        used = {slot: operands.stand_in(operand, device) for slot, operand in given.items()}
        copied = {slot for slot in given if used[slot] is not given[slot]}
        aliases = {slot: same for slot, same in aliases.items() if not copied & {slot, same}}

        views = ((slot, *o.view[:2], o.view.pointer % VECTOR_BYTES) for slot, o in used.items())
        key = (device, lead and lead.kind, *aliases.items(), *views)
        if not (call := self._calls.get(key)):
            problem = from_operands(program, used, aliases, lead, device)
            call = keep(self._calls, key, self.bind(problem))
        results = execute(call, used, first_output, call.floats_of(arguments), lead, device)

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
            if slot in call.rows:
                results[slot - first_output] = first_rows(
                    results[slot - first_output], call.rows[slot]
                )
        return tuple(results), None if copied else call, given

    def _read(self, arguments: Sequence[Any], out: Out) -> tuple[dict[int, Operand], int]:
        """The operand in each pointer slot that the caller fills, and the device to run on."""
        program = self.program
        pairs = zip(program.inputs, arguments, strict=True)
        named = dict(enumerate((node.name, x) for node, x in pairs if node.op == "input"))
        given = {slot: operands.read(x, what) for slot, (what, x) in {**named, **out}.items()}
        for slot, (what, _, _, view) in given.items():
            dtype = program.buffers[slot].dtype
            if view.dtype not in (dtype.name, dtype.stored.name):
                raise BadType(f"{what}: got dtype {view.dtype}, expected {dtype}")
        device = operands.common_device(given.values(), self.target, self._target.on_gpu)
        if device is None and self._target.on_gpu:
            device = driver.current_device()
        return given, HOST if device is None else device

    def bind(self, problem: Problem) -> Call:
        """Build and load the kernels for `problem`."""
        if not self._target.toolchain:
            return prepare(self.program, problem, self._limits, None, 0)
        variant, binaries, device, _ = self._variant(problem)
        backend = self._target.toolchain.backend(device, problem.ordinal)
        run = backend.bind(variant.launches(binaries, problem.values))
        return prepare(
            self.program, problem, self._limits, run, evaluate(variant.workspace, problem.values)
        )

    def _variant(self, problem: Problem) -> Built:
        """The one place where a function gets its kernels."""
        assert self._builder
        tune = None if self.target == "cpu" else tuner(self.options)  # it has no schedules to try
        return self._builder.find(problem, self.options.schedule, tune)

    def _problem(self) -> Problem:
        return self._example or from_hints(self.program, self._sizes)

    def _shown(self) -> tuple[Built, Problem]:
        """The variant that `source`, `kernels` and `explain` describe."""
        problem = self._problem()
        return self._variant(problem), problem

    def showing(self, program: Program, arguments: Sequence[Any]) -> Function:
        """A function that shares this one's kernels, and describes those for these arguments.

        `program` is this one's own, or one that fixes the values of its last floats.
        """
        pairs = zip(program.inputs, arguments, strict=True)
        arrays = [operands.example(x, node.name) for node, x in pairs if node.op == "input"]
        given = {i: operands.stand_in(x, x.view.device) for i, x in enumerate(arrays)}
        # A chip's name as the target builds for that chip, wherever the arguments live.
        gpus = (x.view.device for x in arrays if x.view.device != HOST and self.target == "cuda")
        function = Function(program, self.options)
        function._builder = self._builder
        lead = operands.leader(given)
        function._example = from_operands(program, given, {}, lead, next(gpus, None))
        function._trained = [
            node.name
            for node, x in zip(program.inputs, arguments, strict=True)
            if getattr(x, "requires_grad", False) and node not in program.running_statistics
        ]
        if self._builder:
            function._shown()
        return function
