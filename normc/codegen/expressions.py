"""Prints terms as C statements. Short values that are used once are written in place."""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from normc.codegen.signature import Signature, held_type, stored_type
from normc.ir.dtypes import BOOL, FLOAT64, INT64
from normc.ir.ops import OPS
from normc.ir.sizes import Size
from normc.passes.task import FINITE, INDEXED, Store, Term, toposort

_LONGEST_INLINED = 44
_BINDING = {"add": 3, "sub": 3, "mul": 4, "div": 4, "neg": 5, "not": 5}  # other operators have 1
_ATOM = 6
_FLOAT32_OVERFLOW = 2.0**128 * (1 - 2.0**-25)


def literal(number: float, type: str) -> str:
    if type == "bool":
        return str(bool(number)).lower()
    if type == "Int64":
        return f"{int(number)}LL" if number > -(2**63) else f"({1 - 2**63}LL - 1)"
    if math.isnan(number) or abs(number) >= (_FLOAT32_OVERFLOW if type == "float" else math.inf):
        return (
            f"{type}({'not_a_number' if math.isnan(number) else '-' * (number < 0) + 'infinity'}())"
        )
    if type == "double":
        return repr(float(number))
    exact = struct.pack("f", number)
    candidates = (float(f"{struct.unpack('f', exact)[0]:.{digits}g}") for digits in range(1, 10))
    fitting = (x for x in candidates if abs(x) < _FLOAT32_OVERFLOW and struct.pack("f", x) == exact)
    return f"{next(fitting)!r}f"


def unrounded(store: Store) -> Term:
    """What to hand to a store, which does its own rounding."""
    term = store.term
    rounds = term.op == "cast" and term.attr is store.access.buffer.dtype
    return term.args[0] if rounds and term.args[0].type is term.type else term


class Scope:
    """The terms that have a spelling in one C block. `leaf` spells the INDEXED ones."""

    def __init__(
        self,
        signature: Signature,
        leaf: Callable[[Term], str],
        known: Mapping[Term, str] | None = None,
    ) -> None:
        self.signature, self._leaf = signature, leaf
        self.known = dict(known or {})
        self._results: dict[Term, str] = {}

    def inner(self) -> Scope:
        return Scope(self.signature, self._leaf, self.known)

    def define(self, roots: Sequence[Term], keep: Collection[Term] = ()) -> list[str]:
        """The statements after which `self[root]` can be used. Those in `keep` get a variable."""
        terms = [t for t in toposort(roots, stop=self.known.__contains__) if t not in self.known]
        uses = Counter([*roots, *(arg for term in terms for arg in term.args)])
        binding: dict[Term, int] = {}
        lines = []
        for term in terms:
            text, binding[term] = self._spell(term, binding)
            free = term.op in ("const", "param", "field")
            single = uses[term] == 1 and term not in keep and len(text) <= _LONGEST_INLINED
            inlined = free or (single and (not term.name or term.op in ("load", "cast")))
            if term.given_name or not inlined:
                loaded = term.hint + "_value" * (term.op == "load")
                name = self.signature.names.new(term.given_name or loaded or "v")
                lines.append(f"const {self._type(term)} {name} = {text};")
                text, binding[term] = name, _ATOM
            self.known[term] = text
        # What was written in place has no variable, so a later use must spell it anew.
        self._results = {root: self.known[root] for root in roots}
        for term in terms:
            if binding[term] != _ATOM:
                del self.known[term]
        return lines

    def __getitem__(self, root: Term) -> str:
        return self._results[root]

    def _type(self, term: Term) -> str:
        return held_type(term.type)

    def _spell(self, term: Term, binding: Mapping[Term, int]) -> tuple[str, int]:
        """The term's text, and how tightly it binds."""
        op, type = term.op, held_type(term.type)
        args = [self.known[arg] for arg in term.args]
        if op in INDEXED:
            return self._leaf(term), _ATOM
        if op == "param":
            return self.signature.number(term), _ATOM
        if op == "const" and isinstance(term.attr, Size):
            return f"{type}({self.signature.size(term.attr)})", _ATOM
        if op == "const":
            text = literal(term.attr, type)
            return (f"({text})" if text[0] == "-" else text), _ATOM
        if op == "field":
            return f"{args[0]}.{term.attr}", _ATOM
        if op == "random":
            return f"uniform(random_bits({args[0]}, {term.attr}, {args[1]}), 0)", _ATOM
        if op == "bitcast":
            return f"bitcast<{', '.join(map(stored_type, term.attr))}>({args[0]})", _ATOM
        if op == "cast" and term.type is INT64:
            function = "saturated" if term.args[0].type.is_float else "wrapped"
            return f"{function}<{stored_type(term.attr)}>({args[0]})", _ATOM
        if op == "cast":
            narrow = term.attr not in (term.type, BOOL, FLOAT64)
            return f"{f'round_to<{stored_type(term.attr)}>' if narrow else type}({args[0]})", _ATOM
        inverts_size = op == "div" and args[0] == "1.0f" and isinstance(term.args[1].attr, Size)
        if inverts_size and self.signature.narrow:
            return f"one_over({args[1]})", _ATOM
        if op in ("quotient", "prescale", "nan_if_infinite"):
            return f"{'finite_' * (term.attr == FINITE)}{op}({', '.join(args)})", _ATOM
        spelling = OPS[op].whole if term.type is INT64 else OPS[op].c
        if "(" in spelling:
            return spelling.format(*args), _ATOM
        own = _BINDING.get(op, 1)
        for i, arg in enumerate(term.args):
            chains = i == 0 and own in (3, 4)  # arithmetic groups from the left
            if binding.get(arg, _ATOM) < own + (not chains):
                args[i] = f"({args[i]})"
        return spelling.format(*args), own
