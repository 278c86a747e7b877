"""The `probe` command."""

import signal
import sys

from ._native import run_command


def main() -> int:
    # Python would hold Ctrl-C back until the native code returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command(["probe", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
