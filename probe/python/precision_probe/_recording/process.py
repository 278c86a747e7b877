"""Which process of which run this is, without any secret that its command line or environment may hold."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Sequence

_HIDDEN = "<hidden>"
_TAKES_A_NAME = re.compile(r"(.*[-_.])?(model|dtype|quanti[sz]ation|backend|device|precision)")
_TAKES_A_NUMBER = re.compile(
    r"(.*[-_.])?(size|len|length|tokens|seqs|steps|layers|batch|port|seed|utili[sz]ation|temperature|top[-_][kp]|[tpde]p)"
)
_SECRET_FLAG = re.compile(r"key|secret|pass|auth|cred|pin|token(?!s|izer)")


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
        return int(rank), int(world_size)
    return 0, 1


def peers(world_size: int) -> str | dict[str, str]:
    """Who may share this process's folder, as the recorder's `Peers`."""
    if launch_id := os.environ.get("PROBE_LAUNCH"):
        return {"launched": launch_id}
    if run_id := os.environ.get("PROBE_RUN_ID"):
        return {"named": _digest(run_id)}
    if world_size == 1:
        return "nobody"
    launch = [os.environ.get(name, "") for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID")]
    return {"concurrent": _digest(repr((world_size, launch)))}


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def command_line(arguments: Sequence[str]) -> list[str]:
    """Keeps flags, and only those values that are known to be harmless: any other could be a key or a prompt."""
    kept = [os.path.basename(program) for program in arguments[:1]]
    flag = ""
    for argument in arguments[1:]:
        if found := re.fullmatch(r"(--[\w.-]+|-[A-Za-z]{1,3})(?:=(.*))?", argument, re.DOTALL):
            name, value = found.groups()
            kept.append(name if value is None else f"{name}={_shown(name, value)}")
            flag = name if value is None else ""
        else:
            kept.append(_shown(flag, argument))
            flag = ""
    return [word.encode(errors="replace").decode() for word in kept]


def _shown(flag: str, value: str) -> str:
    """A flag's last word says what its value is."""
    is_number = _TAKES_A_NUMBER.fullmatch(flag) and re.fullmatch(r"\d{1,7}(\.\d+)?", value)
    is_name = _TAKES_A_NAME.fullmatch(flag) and re.fullmatch(r"[\w./-]+", value)
    return value if (is_number or is_name) and not _SECRET_FLAG.search(flag.lower()) else _HIDDEN
