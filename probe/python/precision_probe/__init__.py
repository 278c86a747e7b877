"""Record a model's tensors without blocking it, and find the first op where two runs diverge."""

from importlib import import_module as _import_module

from ._native import VERSION as __version__
from ._native import DumpError

# The command starts in a third of the time if all this, `typing` too, waits until it is asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._config import ConfigError
    from ._debugger import PrecisionDebugger, Recording, record, seed_all
    from ._dump import Dump, Entry, Tensor, open_dump
    from ._report import Report, compare
else:

    def __getattr__(name: str) -> object:
        for module in ("._report", "._dump", "._config", "._debugger") if name in __all__ else ():
            if found := getattr(_import_module(module, __name__), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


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
