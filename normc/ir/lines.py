"""Where in the user's code a node is made."""

from __future__ import annotations

import sys
from types import FrameType


def users_line() -> tuple[str, int] | None:
    """That of the nearest caller outside normc. None if that is torch, which runs no user's op."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("normc", "contextlib", "functools"):
            return None if package == "torch" else (frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
