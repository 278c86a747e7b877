"""What the recorder has to say, on standard error."""

from __future__ import annotations

import contextlib
import sys


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"probe: {message}", file=sys.stderr, flush=True)
