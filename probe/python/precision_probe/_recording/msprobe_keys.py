"""Turns the keys of msprobe's config.json into ours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_TASKS: dict[str, dict[str, Any]] = {
    "tensor": {"task": "tensor"},
    "statistics": {"task": "statistics"},
    "structure": {"task": "statistics"},
    "overflow_check": {"task": "statistics"},
    "nan_check": {"task": "statistics"},
    "acc_check": {"task": "tensor", "keep_weights": True},
    "run_ut": {"task": "tensor", "keep_weights": True},
}
"""What each of its tasks needs recorded. The checking is then the work of `probe check` or `probe replay`."""
_SECTIONS = {*_TASKS, "diff_check", "free_benchmark", "grad_probe"}
_ALWAYS_DONE = {"async_dump", "summary_mode"}
"""Recording never waits, and each summary has statistics and a hash."""
_IDLE = {
    *("precision", "extra_info", "risk_level", "custom_op_namespaces", "load", "enable_dataloader", "seed"),
    *("is_deterministic", "bench_path", "diff_nums", "slice", "file_format", "overflow_nums", "check_mode"),
    *("white_list", "black_list", "error_data_path", "acl_config", "backward_input"),
}


def translate(options: Mapping[str, Any], task: str | None) -> tuple[dict[str, Any], list[str]]:
    """Our options, and the keys that have no effect. `task` is the one that an argument asks for."""
    named = str(options.get("task", "statistics")).strip().lower()
    section = task or named
    own = options.get(section)
    ours, idle = {}, []
    for key, value in {**options, **(own if isinstance(own, dict) else {})}.items():
        if key in _IDLE or (key in _SECTIONS and key != section):
            idle.append(key)
        elif key == "request_id":
            ours["request"] = value or None
        elif key not in _ALWAYS_DONE and not (key == section and isinstance(value, dict)):
            ours[key] = value
    if "task" in options:
        ours.update(_TASKS.get(named, {}))
    return ours, idle
