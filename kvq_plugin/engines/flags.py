"""The cache dtype flag and the --config file, which both engines spell alike."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from kvq_plugin.errors import InputError, about_file

_DTYPE_FLAG = "--kv-cache-dtype"


def with_cache_dtype(arguments: Sequence[str], dtype: str) -> list[str]:
    """Adds the flag, unless the user has chosen a dtype by a flag or in a --config file."""
    flags = [argument.partition("=")[0] for argument in arguments]
    configs = [Path(after) for word, after in pairwise(arguments) if word == "--config"]
    for path in configs + unread_configs(arguments):
        flags += _flags_in(path)
    is_chosen = _DTYPE_FLAG in (flag.replace("_", "-") for flag in flags)
    return list(arguments) if is_chosen else [*arguments, _DTYPE_FLAG, dtype]


def unread_configs(arguments: Sequence[str]) -> list[Path]:
    """Both engines accept --config=FILE, and neither opens the file."""
    prefix = "--config="
    return [Path(word.removeprefix(prefix)) for word in arguments if word.startswith(prefix)]


def _flags_in(path: Path) -> list[str]:
    """Only top-level keys are flags, and an empty one chooses nothing."""
    with about_file(path):
        settings = _read_yaml(path)
        if settings is not None and not isinstance(settings, dict):
            raise InputError("--config needs one `flag: value` on each line")
    return [f"--{key}" for key, value in (settings or {}).items() if value]


def _read_yaml(path: Path) -> Any:
    if path.exists() and not path.is_file():
        raise InputError("--config needs a regular file")
    try:
        return yaml.safe_load(path.read_text())
    except UnicodeDecodeError:
        raise InputError("the engine cannot read this encoding; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"is not valid YAML{line}: {error.problem}") from None
    # PyYAML lets the errors of an impossible date and of deep nesting through.
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"is not valid YAML: {error}") from None
