"""Turns users' names into C identifiers that collide with nothing."""

from __future__ import annotations

import functools
import re
import unicodedata
from pathlib import Path

from normc.codegen.helpers import defined, identifiers
from normc.ir.ops import OPS

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class compl concept const const_cast consteval constexpr constinit continue co_await
co_return co_yield decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
operator or or_eq private protected public register reinterpret_cast requires restrict return short
signed sizeof static static_assert static_cast struct switch template this thread_local throw true
try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor
xor_eq errno stdin stdout stderr linux unix i386 math_errhandling memcpy min max
merge center pool settle first start live
"""


@functools.cache
def _reserved(folder: Path) -> frozenset[str]:
    """Keywords, macros, and every name that the templates and the ops spell out."""
    words = set(_KEYWORDS.split()) | identifiers(
        " ".join(f"{op.c} {op.whole}" for op in OPS.values())
    )
    for template in (folder / "templates").iterdir():
        text = template.read_text(encoding="utf-8")
        words |= identifiers(re.sub(r"\{([{%#]).*?[}%#]\}", " ", text, flags=re.S))
    for header in (folder / "include").iterdir():
        words |= {helper.name for helper in defined(header)}
    return frozenset(words)


def plain(text: str, default: str = "value") -> str:
    """Lower case keeps it apart from types, constants and most macros."""
    letters = unicodedata.normalize("NFKD", text.casefold()).encode("ascii", "ignore").decode()
    name = "_".join(re.findall(r"[a-z0-9]+", letters[:40]))
    return name if name[:1].isalpha() else f"{default}{name}"


class Names:
    """The identifiers of one kernel, whose templates and headers are under `folder`."""

    def __init__(self, folder: Path) -> None:
        self._taken = set(_reserved(folder))

    def new(self, text: str) -> str:
        name = base = plain(text)
        count = 1
        while name in self._taken:
            count += 1
            name = f"{base}{'_' * base[-1].isdigit()}{count}"
        self._taken.add(name)
        return name
