"""Picks from the headers just the helpers that a kernel uses.

In a header, a line `//: name` starts the text that defines `name`, after the helpers that it uses.
Lines between `#if USES(a, b)` and `#endif` are kept only for kernels that mention `a` or `b`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_CONDITIONAL = re.compile(r"^#if USES\((.*?)\)\n(.*?)^#endif\n?", re.M | re.S)
_TYPE = re.compile(r"(template <.*?> )?(namespace|struct|using) ")
_MEMBER = re.compile(r"::\w+\(")
_DEFAULT = re.compile(r" = \w+(?=[,>)])")


class Helper(NamedTuple):
    header: Path
    name: str
    text: str


def _code(text: str) -> str:
    return re.sub(r" *//.*", "", text).strip()


def identifiers(text: str) -> set[str]:
    return set(re.findall(r"(?<![.\w])[A-Za-z_]\w*", _code(text)))


@functools.cache
def defined(header: Path) -> list[Helper]:
    pieces = re.split(r"^//: (\w+)\n", header.read_text(encoding="utf-8"), flags=re.M)
    pairs = zip(pieces[1::2], pieces[2::2], strict=True)
    return [Helper(header, name, body) for name, body in pairs]


def needed(source: str, headers: Sequence[Path]) -> list[Helper]:
    """In the headers' order."""
    mentioned, found = identifiers(source), []
    wanted = set(mentioned)

    def resolve(match: re.Match[str]) -> str:
        return "" if mentioned.isdisjoint(match[1].split(", ")) else match[2]

    for helper in reversed([helper for header in headers for helper in defined(header)]):
        if helper.name in wanted and (text := _CONDITIONAL.sub(resolve, helper.text).strip()):
            wanted |= identifiers(text)
            found.append(helper._replace(text=text))
    return found[::-1]


def declared_ahead(source: str, helpers: Sequence[Helper]) -> tuple[list[str], list[Helper]]:
    """The types and prototypes that must stand above `source`, and what can follow it."""
    visible = identifiers(source)
    above: list[str] = []
    below: list[Helper] = []
    for helper in reversed(helpers):
        if helper.name in visible:
            halves = zip(*map(_split, _definitions(helper.text)), strict=True)
            declaration, rest = ("\n".join(filter(None, half)) for half in halves)
            visible |= identifiers(declaration)
            above.append(declaration)
            helper = helper._replace(text=rest)
        if helper.text:
            below.append(helper)
    return above[::-1], below[::-1]


def arranged(declarations: Sequence[str], kernels: str, definitions: Sequence[str]) -> str:
    """The text of a file, in which the kernels come as early as they can."""
    above = "\n".join(["// Declarations. The helpers are defined below the kernel.", *declarations])
    return "\n\n".join([above, kernels.strip(), "// Helpers", *definitions]) + "\n"


def _definitions(text: str) -> Iterator[str]:
    """Each type or function, with the comment before it."""
    lines: list[str] = []
    depth = 0
    for line in text.splitlines():
        lines.append(line)
        code = _code(line)
        depth += code.count("{") - code.count("}")
        if depth == 0 and code.endswith(("}", ";")):
            yield "\n".join(lines)
            lines = []


def _split(definition: str) -> tuple[str, str]:
    """A type goes above whole, a method below, and a function leaves its prototype above."""
    head = _code(definition).partition(" {")[0]
    if _TYPE.match(head):
        return definition, ""
    if _MEMBER.search(head):
        return "", definition
    return f"{head};", definition.replace(head, _DEFAULT.sub("", head))
