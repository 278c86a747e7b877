"""What the recorder has to say, on standard error."""

from __future__ import annotations

import contextlib
import sys


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"probe: {message}", file=sys.stderr, flush=True)


def size_in_words(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"
