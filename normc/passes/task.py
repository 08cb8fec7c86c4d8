"""A Task: stores of terms over named axes. Layout exists only as strides on loads and stores.

Beside the elementwise ops of `ir.ops.OPS`, a term is one of:

    load       `attr` is an Access
    position   the integer that the Affine `attr` gives
    inside     whether the Bound `attr` holds
    random     (seed, position): a number of `ir.philox.uniform`, from the stream `attr`
    param      the call's float number `attr`
    const      the number or symbolic size `attr`
    cast       rounds to the dtype `attr`. To float8_e4m3fn even an infinity saturates,
    nan_if_infinite   unless this comes first
    bitcast    takes the bits of the dtype `attr[0]` for `attr[1]`
    prescale   the signed power of two p by which a divisor b has a positive, normal 1 / (b * p)
    quotient   (a, b, 1 / (b * p), p): a / b, where the reciprocal is shared by many elements. A
               count needs no p. If `attr` is FINITE, NaN may stand for an infinite result.
    pick       its operand's element `attr.number` along `attr.axes`: see `passes.picks`
    sum max    reduce over the axes `attr`
    moments    the count, mean and sum of squared deviations (m2) over the axes `attr`. Of
               (wanted, x), they are those of the elements that are wanted, and zeros if none is.
    merge      (count, mean, m2): the moments of several such groups together
    inline_reduce   the sum, max or merge `attr.op` over `attr.axis`, of a few partial results in
               memory. Each block of a map works it out for itself, which saves a launch.
    field      the member `attr` of a moments, merge or inline_reduce term

An elementwise term's `attr` is BUILTIN if its node is `builtin`. Only those may be regrouped.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from normc.ir import sizes
from normc.ir.dtypes import BOOL, FLOAT32, DType
from normc.ir.ops import OPS
from normc.ir.program import Node, printed
from normc.ir.sizes import Dim
from normc.passes.access import Access, Axis, Buffer

REDUCTIONS = ("sum", "max", "moments", "merge")
FIELDS = ("count", "mean", "m2")
INDEXED = ("load", "position", "inside")  # their `attr` says how they follow from the axes
FINITE = "finite"
_LONGEST_INLINED = 60  # characters, in print


class InlineReduce(NamedTuple):
    op: str
    axis: Axis


class Pick(NamedTuple):
    axes: tuple[Axis, ...]  # outermost first
    number: Dim


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    op: str
    args: tuple[Term, ...]
    type: DType  # bool, int64, float32 or float64
    attr: Any
    axes: frozenset[Axis]  # those it varies over
    hint: str  # normc's own word for it, if any
    index: int  # rises from operands to users
    pool: Pool

    def __repr__(self) -> str:
        return f"{self.name or 't'}{self.index}"

    @property
    def given_name(self) -> str:
        """What `Value.named` calls it, if anything."""
        return self.pool.given_names.get(self, "")

    @property
    def name(self) -> str:
        return self.given_name or self.hint

    @property
    def operand(self) -> str:
        """What a schedule calls the array that a load reads."""
        return self.pool.replaced.get(self.attr.buffer, self.attr.buffer).name

    @property
    def exact(self) -> DType:
        """The narrowest dtype known to hold the term without rounding."""
        dtype: DType = self.attr if self.op == "cast" else self.type
        return self.attr.buffer.dtype if self.op == "load" else dtype


class Array(NamedTuple):
    """An input as the caller has it. A dimension that is 1, or is broadcast, has no axes."""

    dims: tuple[tuple[Axis, ...], ...]  # each one's axes, outermost first
    strides: Sequence[Dim]
    dtype: DType

    @property
    def axes(self) -> list[Axis]:
        return [axis for dim in self.dims for axis in dim]


class Pool:
    """Makes terms and axes. Equal terms are one object, which removes common subexpressions."""

    def __init__(self) -> None:
        self._terms: dict[object, Term] = {}
        self._axes = 0
        self.origins: dict[Term, Node] = {}  # what a term works out, for `explain`
        self.labels: Mapping[Node, str] = {}  # as in `Program`
        self.given_names: dict[Term, str] = {}
        self.replaced: dict[Buffer, Buffer] = {}  # by an output, the temporary that it stands for
        self.arrays: list[Array] = []  # the inputs that are read, for `batch_invariant`

    def axis(self, size: Dim, partial: bool = False) -> Axis:
        self._axes += 1
        return Axis(self._axes - 1, size, partial)

    def make(
        self, op: str, args: Sequence[Term], type: DType, attr: Any = None, name: str = ""
    ) -> Term:
        operands = frozenset(args) if op in ("add", "mul") else tuple(args)
        key = (op, operands, type, repr(attr) if op == "const" else attr)  # 0.0 is not -0.0
        if key not in self._terms:
            axes = attr.axes if op in INDEXED else frozenset().union(*(a.axes for a in args))
            if op in REDUCTIONS:
                axes -= attr
            elif op == "inline_reduce":
                axes -= {attr.axis}
            elif op == "pick":
                axes -= {*attr.axes}
            self._terms[key] = Term(op, tuple(args), type, attr, axes, name, len(self._terms), self)
        return self._terms[key]

    def inherit_origin(self, old: Term, new: Term) -> Term:
        """Note that `new` does the work of `old`."""
        if new.args and old in self.origins:
            self.origins.setdefault(new, self.origins[old])
        return new

    def replace(self, old: Term, new: Term) -> Term:
        """Note that `new` does the work of `old` and has its value."""
        if old.given_name:
            self.given_names.setdefault(new, old.given_name)
        return self.inherit_origin(old, new)

    def load(self, access: Access) -> Term:
        return self.make("load", (), access.buffer.dtype.held, access, access.buffer.name)

    def has_load(self, access: Access) -> bool:
        return ("load", (), access.buffer.dtype.held, access) in self._terms

    def const(self, number: float | Dim, type: DType) -> Term:
        return self.make("const", (), type, number)


def counts_all(term: Term) -> bool:
    """Whether it is the moments of every element, whose count thus follows from the sizes."""
    return term.op == "moments" and len(term.args) == 1


def apply(op: str, *args: Term, attr: Any = None, name: str = "") -> Term:
    """A term of the type of its last operand, unless its op has a type of its own."""
    type = BOOL if op in OPS and OPS[op].boolean else FLOAT32 if op == "random" else args[-1].type
    type = attr[1].held if op == "bitcast" else type
    return args[0].pool.make(op, args, type, attr, name)


@dataclass(frozen=True)
class Store:
    access: Access
    term: Term  # exact in the buffer's dtype


def toposort(roots: Iterable[Term], stop: Callable[[Term], bool] = lambda _: False) -> list[Term]:
    """`roots` and all they depend on, operands first. Terms that `stop` picks are not entered."""
    seen: set[Term] = set()
    stack = list(roots)
    while stack:
        term = stack.pop()
        if term not in seen:
            seen.add(term)
            stack += () if stop(term) else term.args
    return sorted(seen, key=lambda term: term.index)


def rebuilt(term: Term, args: Sequence[Term]) -> Term:
    return term.pool.replace(term, term.pool.make(term.op, args, term.type, term.attr, term.hint))


@dataclass(frozen=True)
class Task:
    stores: tuple[Store, ...]

    @cached_property
    def terms(self) -> list[Term]:
        return toposort(store.term for store in self.stores)

    @cached_property
    def loads(self) -> list[Access]:
        """All that it reads, the indices of gathers and scatters too."""
        own = [term.attr for term in self.terms if term.op == "load"]
        looked_up = (a.lookup for a in (*own, *(store.access for store in self.stores)))
        return own + list(dict.fromkeys(lookup.index for lookup in looked_up if lookup))

    @cached_property
    def reduces(self) -> bool:
        return any(term.op in REDUCTIONS for term in self.terms)

    def rewrite(self, rule: Callable[[Term, list[Term]], Term]) -> Task:
        """Replace each term by `rule(term, its replaced operands)`."""
        new: dict[Term, Term] = {}
        for term in self.terms:
            new[term] = term.pool.replace(term, rule(term, [new[arg] for arg in term.args]))
        return Task(tuple(Store(store.access, new[store.term]) for store in self.stores))

    def __str__(self) -> str:
        """A line for each value, as a function `(...)` of its axes. Brackets index memory."""
        accesses = (*self.loads, *(store.access for store in self.stores))
        spans = [access.axes for access in accesses] + [term.axes for term in self.terms]
        axes = sorted(frozenset().union(*spans))
        lines = [f"task({', '.join(f'{axis} < {axis.size}' for axis in axes)}):"]
        uses = Counter(arg for term in self.terms for arg in term.args)
        uses.update(store.term for store in self.stores)
        texts: dict[Term, str] = {}
        names: Counter[str] = Counter()
        for term in self.terms:
            text = _text(term, [texts[arg] for arg in term.args])
            named = term.given_name or (term.hint and term.op != "cast")
            if term.args and (named or uses[term] > 1 or len(text) > _LONGEST_INLINED):
                name = printed(term.name or "t")
                names[name] += 1
                name += f".{names[name]}" if names[name] > 1 else ""
                texts[term] = name + (sizes.show(sorted(term.axes)) if term.axes else "")
                lines.append(f"  {texts[term]} = {text}")
            else:
                texts[term] = f"({text})" if _is_operator(term) else text
        lines += [f"  {store.access} <- {_bare(texts[store.term])}" for store in self.stores]
        return "\n".join(lines)


def _is_operator(term: Term) -> bool:
    return term.op in OPS and "(" not in OPS[term.op].c


def _bare(text: str) -> str:
    """Without the parentheses round an operator, which only another operator needs."""
    return text[1:-1] if text.startswith("(") else text


def _text(term: Term, args: Sequence[str]) -> str:
    """How a term prints, given how its operands do."""
    if _is_operator(term):
        return OPS[term.op].c.format(*args)
    if term.op in (*INDEXED, "const"):
        return str(term.attr)
    if term.op == "param":
        return printed(term.name)
    if term.op == "field":
        return f"{args[0]}.{term.attr}"
    inside = ", ".join(map(_bare, args))
    if term.op in REDUCTIONS:
        return f"{term.op}({inside} for {', '.join(map(str, sorted(term.attr)))})"
    if term.op == "pick":
        return f"pick({inside} at {', '.join(map(str, term.attr.axes))} = {term.attr.number})"
    if term.op == "inline_reduce":
        return f"{term.attr.op}({inside} for {term.attr.axis})"
    return f"{term.attr if term.op == 'cast' else term.op}({inside})"
