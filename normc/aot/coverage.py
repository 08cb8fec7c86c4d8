"""Which variants an export holds: for empty arrays, for some size classes, and for any size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from normc.api.options import Options
from normc.compiler.problem import shape_of
from normc.compiler.variant import Variant
from normc.errors import BadValue
from normc.ir import sizes
from normc.ir.program import Node, Program
from normc.schedules.device import Device
from normc.schedules.layouts import Layout
from normc.schedules.schedule import Schedules, general
from normc.schedules.shape_env import Guard

Values = Mapping[str, int]

_MOST_PROBES = 10_000
_MOST_EMPTY = 64  # each set of symbols that are zero together needs a variant
_MOST_BYTES = 1 << 32


@dataclass(frozen=True)
class Coverage:
    program: Program
    layouts: tuple[Layout, ...]
    device: Device
    options: Options
    make_variant: Callable[..., Variant]

    def variants(
        self, given: Sequence[Values], spread: int, best: Callable[[Values], Schedules]
    ) -> list[Variant]:
        """In the order in which a call tries them. `best` has the schedule for each of `given`.

        The guards of a class are the answers that planned it, so any size that passes them gets
        the very kernels that `compile` would give it. A plan relies only on the answers that were
        yes, so each class then comes again without the others, for the sizes below it.
        """
        program, schedule = self.program, self.options.schedule
        classes: dict[Variant, int] = {}  # with the bytes of the largest array

        # A sample must get the same kernels in any batch, so then a class takes every batch.
        unknown = _batch_symbols(program) if self.options.batch_invariant else set()

        def cover(values: Values, tuned: bool = False) -> None:
            if all(values.values()) and not any(known.accepts(values) for known in classes):
                told = {name: n for name, n in values.items() if name not in unknown}
                variant = self._plan(program, self.layouts, told, schedule)
                if tuned and (winner := best(values)) != schedule:  # it keeps to its own class
                    won = self._plan(program, self.layouts, told, winner)
                    variant = replace(won, guards=(*won.guards, *variant.guards))
                classes[_guarded(variant, program, ())] = _largest(program, values)

        for values in given:
            cover(values, tuned=bool(self.options.tune))
        wanted = len(classes) + spread
        probes = (v for near in _probes(program) for v in _with_odd_batch(program, near, classes))
        for values in itertools.takewhile(lambda _: len(classes) < wanted, probes):
            with suppress(BadValue):  # the schedule cannot work at these sizes
                program.check_sizes(values)
                cover(values)
        widened = [
            replace(variant, guards=tuple(guard for guard in variant.guards if guard.holds))
            for variant in sorted(classes, key=classes.__getitem__)
        ]
        rest = (_guarded(v, program, ()) for v in (*widened, self._any_size()))
        return list(dict.fromkeys((*self._empty(), *classes, *rest)))

    def _plan(
        self, program: Program, layouts: Sequence[Layout], values: Values | None, wanted: Schedules
    ) -> Variant:
        """Without `values`, the variant takes any sizes that are at least 1."""
        invariant = self.options.batch_invariant
        return self.make_variant(program, tuple(layouts), values, self.device, wanted, invariant)

    def _any_size(self) -> Variant:
        try:
            return self._plan(self.program, self.layouts, None, self.options.schedule)
        except BadValue as error:
            reason = "An export takes any size, so its schedule must too, unless sizes are static"
            raise BadValue(f"{error}. {reason}") from None

    def _empty(self) -> Iterator[Variant]:
        """A sum over nothing must still be stored, so not every empty call is free of kernels."""
        program, rest = self.program, []
        schedule = general(self.options.schedule)  # the rest is for a call that is not empty
        written = [*(o.node for o in program.outputs), *(state for state, _ in program.updates)]
        for name in program.symbols:
            if all(0 in sizes.zeroed(node.shape, [name]) for node in written):
                yield Variant(self.layouts, (Guard("at_most", sizes.symbol(name), 0, True),), ())
            else:
                rest.append(name)
        sets = (itertools.combinations(rest, count + 1) for count in range(len(rest)))
        for zeros in itertools.islice(itertools.chain.from_iterable(sets), _MOST_EMPTY):
            checked = ((sizes.zeroed(c.size, zeros), c.refused) for c in program.checks)
            if not any(isinstance(size, int) and size in refused for size, refused in checked):
                layouts = [replace(x, strides=sizes.zeroed(x.strides, zeros)) for x in self.layouts]
                variant = self._plan(_without(program, zeros), layouts, None, schedule)
                yield _guarded(variant, program, zeros)


def _batch_symbols(program: Program) -> set[str]:
    """Those that only ever come first in a shape, and not only in vectors such as a weight."""
    shapes = [node.shape for node in program.arrays if len(node.shape) > 1]
    first = sizes.names(*(shape[0] for shape in shapes))
    return {*first} - {name for shape in shapes for name in sizes.names(*shape[1:])}


def _with_odd_batch(
    program: Program, values: Values, classes: Iterable[Variant]
) -> Iterator[Values]:
    """`values`, and then an odd batch if their class takes only multiples: a batch may be any size.

    The caller adds that class to `classes` before it asks for more.
    """
    yield values
    guards = (guard for known in classes if known.accepts(values) for guard in known.guards)
    multiples = {guard.expr for guard in guards if guard.test == "multiple_of" and guard.holds}
    if odd := [name for name in _batch_symbols(program) if sizes.symbol(name) in multiples]:
        yield {name: n - (name in odd) for name, n in values.items()}


def _guarded(variant: Variant, program: Program, zeros: Container[str]) -> Variant:
    empty = (Guard("at_most", sizes.symbol(name), 0, name in zeros) for name in program.symbols)
    return replace(variant, guards=tuple(dict.fromkeys((*empty, *variant.guards))))


def _without(program: Program, zeros: Sequence[str]) -> Program:
    """`program` with 0 in place of these symbols."""
    new: dict[Node, Node] = {}
    for node in dict.fromkeys((*program.inputs, *program.nodes)):
        args, shape = tuple(new[arg] for arg in node.args), sizes.zeroed(node.shape, zeros)
        new[node] = replace(node, args=args, shape=shape, attr=sizes.zeroed(node.attr, zeros))
    return Program(
        tuple(new[node] for node in program.inputs),
        tuple(new[node] for node in program.nodes),
        tuple(replace(output, node=new[output.node]) for output in program.outputs),
        tuple((new[state], new[value]) for state, value in program.updates),
        name=program.name,
    )


def _largest(program: Program, values: Values) -> int:
    return max(math.prod(shape_of(node, values)) * node.dtype.itemsize for node in program.buffers)


def _probes(program: Program) -> Iterator[Values]:
    """Powers of two, common sizes first: a few samples in a batch, and some tens otherwise.

    A size that gets padded is just above one instead. It then has the most padding in its class,
    and kernels that were planned for that also serve the sizes with less.
    """
    parts = sizes.symbols(*program.symbolic)
    padded = sizes.names(*(part.top for part in parts if isinstance(part, sizes.Ceiling)))
    batches = sizes.names(*(node.shape[0] for node in program.arrays if len(node.shape) > 2))
    choices = []
    for name in program.symbols:
        unit = math.lcm(*(s.factor.denominator for s in program.symbolic if name in sizes.names(s)))
        centre = 2 if name in batches else 6
        counts = ((1 << power) // 2 + 1 if name in padded else 1 << power for power in range(25))
        nearest = sorted(((power - centre) ** 2, unit * n) for power, n in enumerate(counts))
        choices.append(nearest[: int(_MOST_PROBES ** (1 / len(program.symbols)))])
    for point in sorted(itertools.product(*choices), key=lambda p: sum(far for far, _ in p)):
        values = {name: value for name, (_, value) in zip(program.symbols, point, strict=True)}
        try:
            program.check_sizes(values)
        except BadValue:
            continue
        if not values or _largest(program, values) <= _MOST_BYTES:
            yield values
