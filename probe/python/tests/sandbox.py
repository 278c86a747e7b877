"""A private network and private mounts, for what must reach nothing outside or needs a disk of its own."""

import contextlib
import subprocess
import sys

import pytest

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
BRING_UP_LOOPBACK = """
import fcntl, socket, struct, sys
SET_FLAGS, UP = 0x8914, 1
with socket.socket() as handle:
    fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH14x", b"lo", UP))
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def sandbox():
    """Gives a function from a folder to the words that run a command there, inside."""
    words = [*UNSHARE, sys.executable, "-c", BRING_UP_LOOPBACK]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine does not let a user make namespaces")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--mount", "--preserve-credentials"]
        yield lambda folder: [*enter, "env", f"--chdir={folder}"]
