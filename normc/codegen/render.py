"""Renders a template, and lays the result out as a person would."""

from __future__ import annotations

import functools
import re
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

import jinja2

from normc.codegen.helpers import identifiers

_CONSTANT = re.compile(
    r"(?:constexpr int|Index|const (?:Index|int|bool|Divisor|\w+\*)) (\w+)(?: = |\()"
)


def _lines(statements: Iterable[str]) -> str:
    return "".join(f"{statement}\n" for statement in statements)


def _comment(text: str) -> str:
    """Words are not broken, so a schedule, which has no spaces, can be pasted."""
    paragraphs = (textwrap.wrap(line, 97, break_long_words=False) for line in text.splitlines())
    return _lines(f"// {line}" for paragraph in paragraphs for line in paragraph)


@functools.cache
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(lines=_lines, comment=_comment)
    return environment


def fragment(template: Path, context: Mapping[str, object]) -> str:
    """Text for another template to take in, not yet laid out."""
    return _environment(template.parent).get_template(template.name).render(context).strip()


def render(template: Path, context: Mapping[str, object]) -> str:
    lines = _without_unused([line.strip() for line in fragment(template, context).splitlines()])
    return re.sub(r"\n{3,}", "\n\n", _indented(lines)).replace("{\n\n", "{\n")


def _code(line: str) -> str:
    return line.partition("//")[0].strip()


def _without_unused(lines: list[str]) -> list[str]:
    """Drop the constants that nothing reads, so that a template can declare all it offers."""
    kept: list[str] = []
    scopes = [set[str]()]  # going upwards, the names that are read below in each open block
    for line in reversed(lines):
        code = _code(line)
        constant = code.endswith(";") and code.count(" = ") < 2 and _CONSTANT.match(code)
        if constant and constant[1] not in scopes[-1]:
            continue
        kept.append(line)
        for piece in reversed(re.split(r"([{}])", code)):
            if piece == "}":
                scopes.append(set())
            else:
                read = scopes.pop() if piece == "{" else identifiers(piece)
                scopes[-1] |= read
        if constant:
            scopes[-1].discard(constant[1])
    return kept[::-1]


def _indented(lines: list[str]) -> str:
    """Braces decide the indentation, so that templates and their parts need not agree on it."""
    result, depth, open_calls = [], 0, 0
    for line in lines:
        code = _code(line)
        level = depth - code.startswith("}") + 2 * (open_calls > 0)
        result.append("  " * level + line if line else "")
        depth += code.count("{") - code.count("}")
        open_calls += code.count("(") - code.count(")")
    return _lines(result)
