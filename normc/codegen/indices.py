"""What CUDA and C++ kernels spell alike: positions, bounds, and indices that are looked up."""

from __future__ import annotations

from collections.abc import Callable

from normc.codegen.signature import Signature, grouped
from normc.passes.access import Access, Affine, Bound
from normc.passes.task import Term

Place = Callable[[Affine], str]  # spells an affine number at the element in question


def _holds(bound: Bound, signature: Signature, place: Place) -> str:
    return f"within({place(bound)}, {signature.size(bound.size)})"


def value(term: Term, signature: Signature, place: Place) -> str:
    """A "position" or an "inside" term."""
    if term.op == "inside":
        return _holds(term.attr, signature, place)
    return f"Int64({place(term.attr)})"


def _read(index: Access, signature: Signature, place: Place) -> str:
    text, exists = (
        f"{signature.pointer(index.buffer)}[{place(index)}]",
        condition(index, signature, place),
    )
    return f"({exists} ? {text} : 0)" if exists else text


def condition(access: Access, signature: Signature, place: Place, *flag: str) -> str:
    """Under which the element exists; "" if it always does."""
    tests = [_holds(bound, signature, place) for bound in access.bounds]
    if access.lookup and access.lookup.negative == "skips":
        index = _read(access.lookup.index, signature, place)
        tests.append(f"is_slot({', '.join([index, signature.size(access.lookup.size), *flag])})")
    return " && ".join(tests)


def looked_up(access: Access, signature: Signature, place: Place, *flag: str) -> str:
    """What its index adds to the offset. On a CPU, one that is out of range clears `flag`."""
    if not access.lookup:
        return "0"
    index, stride, size, negative = access.lookup
    row = _read(index, signature, place)
    if negative == "skips":
        row = f"(long long){row}"
    else:
        wraps = str(negative == "wraps").lower()
        row = f"checked<{wraps}>({', '.join([row, signature.size(size), *flag])})"
    return row if stride == 1 else f"{row} * {grouped(signature.size(stride))}"


def guarded(test: str, statement: str) -> str:
    return f"if ({test}) {statement}" if test else statement
