"""Picks from the headers just the helpers that a kernel uses.

A line `//: name` in a header starts the text that defines `name`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent


class Helper(NamedTuple):
    header: str
    name: str
    text: str


def identifiers(text: str) -> set[str]:
    return set(re.findall(r"(?<![.\w])[A-Za-z_]\w*", re.sub(r"//.*", "", text)))


@functools.cache
def defined(header: str) -> list[Helper]:
    text = (FOLDER / "include" / header).read_text(encoding="utf-8")
    pieces = re.split(r"^//: (\w+)\n", text, flags=re.M)
    pairs = zip(pieces[1::2], pieces[2::2], strict=True)
    return [Helper(header, name, body.strip()) for name, body in pairs]


def needed(source: str, headers: Sequence[str]) -> list[Helper]:
    """In the headers' order, in which a helper comes after those that it uses."""
    wanted, found = identifiers(source), []
    for helper in reversed([helper for header in headers for helper in defined(header)]):
        if helper.name in wanted:
            wanted |= identifiers(helper.text)
            found.append(helper)
    return found[::-1]
