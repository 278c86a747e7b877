"""What the recorder has to say, on standard error."""

from __future__ import annotations

import contextlib
import os
import sys

is_unheard = False
"""The engine hides this process's standard error, so `probe run` is asked to repeat what is said."""


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"probe: {message}", file=sys.stderr, flush=True)
    if is_unheard:
        tell_the_launcher(f"said {message}")


def tell_the_launcher(line: str) -> None:
    """`probe run` reads this file. In a container, or on another node, it is not there."""
    with contextlib.suppress(OSError, KeyError):
        descriptor = os.open(os.environ["_PROBE_NOTES"], os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "w", errors="replace") as notes:
            print(line.replace("\n", " "), file=notes)


def size_in_words(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"
