"""Record a model's tensors without blocking it, and find the first op where two runs diverge."""

from ._config import ConfigError
from ._debugger import PrecisionDebugger, Recording, record, seed_all
from ._dump import Dump, Entry, Tensor, open_dump
from ._native import VERSION as __version__
from ._native import DumpError
from ._report import Report, compare

__all__ = [
    "ConfigError",
    "Dump",
    "DumpError",
    "Entry",
    "PrecisionDebugger",
    "Recording",
    "Report",
    "Tensor",
    "__version__",
    "compare",
    "open_dump",
    "record",
    "seed_all",
]
