"""Reads text and JSON the same however they were saved, within stated limits."""

import json
import re
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kvq_plugin.errors import InputError, about_file

MAX_JSON_BYTES = 4 * 2**20
MAX_NESTING = 32

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_BRACKET = re.compile(r"[][{}]")

Model = TypeVar("Model", bound=BaseModel)


def encoding_of(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, from the first four bytes."""
    return json.detect_encoding(start)


def read_json(path: Path, *, max_bytes: int = MAX_JSON_BYTES, fold_case: bool = True) -> Any:
    with about_file(path):
        with path.open("rb") as file:
            contents = file.read(max_bytes + 1)
        if len(contents) > max_bytes:
            raise InputError(f"is larger than the limit of {max_bytes // 2**20} MiB")
        try:
            text = contents.decode(encoding_of(contents))
        except UnicodeDecodeError as error:
            raise InputError(f"is not UTF-8 or UTF-16 text (byte {error.start})") from None
        return parse_json(text, fold_case=fold_case)


def parse_json(text: str, *, fold_case: bool = True) -> Any:
    """With `fold_case`, keys come back in lower case and without surrounding spaces."""
    if not text.strip():
        raise InputError("is empty")
    steps = (1 if mark[0] in "[{" else -1 for mark in _BRACKET.finditer(_STRING.sub("", text)))
    if any(depth > MAX_NESTING for depth in accumulate(steps)):
        raise InputError(f"nests deeper than the limit of {MAX_NESTING} levels")

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            key = key.strip().lower() if fold_case else key
            if members.setdefault(key, value) is not value and members[key] != value:
                raise InputError(f"gives {key!r} two different values")
        return members

    try:
        return json.loads(text, object_pairs_hook=build_object)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"is not valid JSON: {error}") from None


def validated(model: type[Model], value: Any) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise InputError(f"{place}: {first['msg'].lower()}") from None
