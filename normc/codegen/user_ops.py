"""Prints the ops that users define as C++ templates, whose `T` is a float or a vector of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from normc.codegen.helpers import identifiers
from normc.ir.c_expressions import FUNCTIONS, Expression
from normc.ir.ops import OPS


class Dialect(NamedTuple):
    qualifiers: str
    number: str  # a format string of the digits
    call: Callable[[str, str], str]  # of a function's name and its arguments


def definitions(kernels: Sequence[str], dialect: Dialect) -> list[str]:
    """One for each user's op that the kernels call."""
    texts = []
    for key in sorted(identifiers("\n".join(kernels)) & OPS.keys()):
        if definition := OPS[key].definition:
            parameters = ", ".join(f"T {name}_" for name in definition.operands)
            head = f"template <class T> {dialect.qualifiers} T {key}({parameters})"
            texts.append(f"{head} {{\n  return {_text(definition.expression, dialect)};\n}}\n")
    return texts


def _text(x: Expression, dialect: Dialect) -> str:
    if x.head == "number":
        return dialect.number.format(x.text)
    if x.head == "operand":
        return f"{x.text}_"  # so that it is no keyword, macro or helper
    if x.head in FUNCTIONS:
        return dialect.call(x.head, ", ".join(_text(arg, dialect) for arg in x.args))
    forms = ("({})" if arg.args and arg.head not in FUNCTIONS else "{}" for arg in x.args)
    args = [form.format(_text(arg, dialect)) for form, arg in zip(forms, x.args, strict=True)]
    if x.head == "?":
        return "{} ? {} : {}".format(*args)
    return f" {x.head} ".join(args) if len(args) == 2 else x.head + args[0]
