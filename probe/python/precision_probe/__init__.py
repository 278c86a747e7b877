"""Record a model's tensors without blocking it, and find the first op where two runs diverge."""

from importlib import import_module as _import_module

from ._native import VERSION as __version__
from ._native import DumpError

# The command starts in a third of the time if all this, `typing` too, waits until it is asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._reading.dump import Dump, Entry, Tensor, open_dump
    from ._reading.report import Checkup, Report, Trace, check, compare, replay, trace
    from ._recording.config import ConfigError
    from ._recording.debugger import PrecisionDebugger, Recording, record, seed_all
else:
    _HOMES = ("._reading.report", "._reading.dump", "._recording.config", "._recording.debugger")

    def __getattr__(name: str) -> object:
        for module in _HOMES if name in __all__ else ():
            if found := getattr(_import_module(module, __name__), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Checkup",
    "ConfigError",
    "Dump",
    "DumpError",
    "Entry",
    "PrecisionDebugger",
    "Recording",
    "Report",
    "Tensor",
    "Trace",
    "__version__",
    "check",
    "compare",
    "open_dump",
    "record",
    "replay",
    "seed_all",
    "trace",
]
