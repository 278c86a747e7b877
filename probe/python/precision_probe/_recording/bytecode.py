"""Whether a function can run any code between two of its calls."""

from __future__ import annotations

import dis
from types import CodeType

_MOVES_VALUES = ("LOAD_", "STORE_FAST", "BUILD_TUPLE", "BUILD_CONST_KEY_MAP", "POP_TOP", "PUSH_NULL", "UNPACK_SEQUENCE")
_PREPARES_A_CALL = ("PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP")


def runs_nothing_between(code: CodeType, first: int, second: int) -> bool:
    """The two are offsets of instructions. One that is not known here, as of a later Python, counts as running code."""
    between = [instruction.opname for instruction in dis.get_instructions(code) if first < instruction.offset < second]
    return first < second and all(name.startswith(_MOVES_VALUES + _PREPARES_A_CALL) for name in between)
