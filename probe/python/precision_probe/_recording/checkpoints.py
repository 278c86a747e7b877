"""A model's config, and checksums of its tokenizer and chat template, as settings of a dump."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_NAMES_A_CHOICE = re.compile(r"(.*_)?(type|types|act|activation|function|func|method|format|dtype|scheme|strategy)")
"""Other text in a config may be a path or a key, and is not stored."""
_LEFT_OUT = re.compile(r"_.*|id2label|label2id|task_specific_params|use_cache|return_dict|output_.*")
_LONGEST_LIST = 8


def of_config(config: Any) -> dict[str, str]:
    """One setting, in the form of `variables`. A nested key has dots, as in `rope_scaling.factor`."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        return {}
    entries = {_in_one_spelling(key): value for key, value in _entries(fields, "") if value != "default"}
    return {"config": "; ".join(f"{key}={value}" for key, value in sorted(entries.items()))}


def _in_one_spelling(key: str) -> str:
    """Transformers 5 keeps in `rope_parameters` what earlier versions keep at the top and in `rope_scaling`."""
    key = re.sub(r"rope_(parameters|scaling)\.(?=rope_theta|partial_rotary_factor)", "", key)
    return key.replace("rope_parameters.", "rope_scaling.").replace("rope_scaling.type", "rope_scaling.rope_type")


def _entries(fields: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if not re.fullmatch(r"\w+", name := str(key), re.ASCII) or _LEFT_OUT.fullmatch(name):
            continue
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{name}.")
        elif text := _in_words(name, value):
            yield prefix + name, text


def _in_words(name: str, value: object) -> str | None:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, (int, float)):
        return str(value)
    if isinstance(value, str) and _NAMES_A_CHOICE.fullmatch(name) and re.fullmatch(r"[\w.-]+", value, re.ASCII):
        return value
    if isinstance(value, (list, tuple)) and value and all(items := [_in_words(name, item) for item in value]):
        listed = ",".join(map(str, items))
        return listed if len(items) <= _LONGEST_LIST else f"{len(items)} items with the {_checksum(listed.encode())}"
    return None


@functools.cache
def of_tokenizer(checkpoint: str, chat_template: str | None = None) -> dict[str, str]:
    """`chat_template` is what an engine was given in the place of the checkpoint's: a file, or the text itself."""
    tokenizer = _read(checkpoint, "tokenizer.json")
    template = _given_template(chat_template) if chat_template else _own_template(checkpoint)
    found = {"tokenizer": tokenizer, "chat_template": template and template.strip()}
    return {name: _checksum(content) for name, content in found.items() if content}


def _checksum(content: bytes) -> str:
    return f"crc32 {zlib.crc32(content):08x}"


def _given_template(template: str) -> bytes:
    try:
        return Path(template).read_bytes()
    except (OSError, ValueError):
        return template.encode(errors="replace")


def _own_template(checkpoint: str) -> bytes | None:
    if template := _read(checkpoint, "chat_template.jinja"):
        return template
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(_read(checkpoint, "tokenizer_config.json") or "")["chat_template"]).encode()
    return None


def _read(checkpoint: str, name: str) -> bytes | None:
    """From a folder, or from Hugging Face's cache. Nothing is downloaded."""
    with contextlib.suppress(OSError, ValueError):
        if Path(checkpoint).is_dir():
            return Path(checkpoint, name).read_bytes()
        hub = sys.modules.get("huggingface_hub")
        if hub and isinstance(cached := hub.try_to_load_from_cache(checkpoint, name), str):
            return Path(cached).read_bytes()
    return None
