"""Renders a template, and lays the result out as a person would."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping

import jinja2

from normc.codegen.helpers import FOLDER


def _lines(statements: Iterable[str]) -> str:
    return "".join(f"{statement}\n" for statement in statements)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FOLDER / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["lines"] = _lines
    return environment


def render(template: str, context: Mapping[str, object]) -> str:
    """Braces decide the indentation, so that templates and slots need not agree on it."""
    text = _environment().get_template(template).render(context)
    lines, depth, open_calls = [], 0, 0
    for line in map(str.strip, re.sub(r"\n{3,}", "\n\n", text).strip().splitlines()):
        code = line.partition("//")[0]
        level = depth - code.startswith("}") + 2 * (open_calls > 0)
        lines.append("  " * level + line if line else "")
        depth += code.count("{") - code.count("}")
        open_calls += code.count("(") - code.count(")")
    return _lines(lines)
