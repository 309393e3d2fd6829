"""Reads JSON within limits on its size and nesting, and validates it."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from kvq_plugin.errors import InputError, about_file

MAX_JSON_BYTES = 4 * 2**20
MAX_NESTING = 32
TOO_DEEP = f"nests deeper than the limit of {MAX_NESTING} levels"

Model = TypeVar("Model", bound=BaseModel)


def read_json(path: Path, *, max_bytes: int = MAX_JSON_BYTES, fold_case: bool = True) -> Any:
    with about_file(path):
        with path.open("rb") as file:
            contents = file.read(max_bytes + 1)
        if len(contents) > max_bytes:
            raise InputError(f"is larger than the limit of {max_bytes // 2**20} MiB")
        return parse_json(contents, fold_case=fold_case)


def parse_json(text: str | bytes, *, fold_case: bool = True) -> Any:
    """With `fold_case`, keys come back in lower case and without surrounding spaces."""
    value = None
    try:
        value = json.loads(text, object_pairs_hook=partial(unique_members, fold_case=fold_case))
    except InputError:
        raise
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except UnicodeDecodeError as error:
        raise InputError(f"is not UTF-8 or UTF-16 text (byte {error.start})") from None
    except ValueError as error:
        with suppress(ValueError):  # The limit also holds for a document that was cut short.
            value = from_json(text, allow_partial=True)
        _check_nesting(value)
        raise InputError(f"is not valid JSON: {error}" if text.strip() else "is empty") from None
    _check_nesting(value)
    return value


def unique_members(pairs: Iterable[tuple[str, Any]], *, fold_case: bool = False) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        key = key.strip().lower() if fold_case else key
        if members.setdefault(key, value) is not value and members[key] != value:
            raise InputError(f"gives {key!r} two different values")
    return members


def _check_nesting(value: Any, depth: int = 1) -> None:
    if isinstance(value, list | dict):
        if depth > MAX_NESTING:
            raise InputError(TOO_DEEP)
        for child in value.values() if isinstance(value, dict) else value:
            _check_nesting(child, depth + 1)


def validated(model: type[Model], value: Any) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise InputError(f"{place}: {first['msg'].lower()}") from None
