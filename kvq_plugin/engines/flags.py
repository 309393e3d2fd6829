"""An engine's flags and its --config file, which both engines spell alike."""

from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import yaml

from kvq_plugin.errors import InputError, about_file

_DTYPE_FLAG = "--kv-cache-dtype"
_MAX_CONFIG_BYTES, _MAX_CONFIG_NODES = 2**18, 20_000


def with_cache_dtype(arguments: Sequence[str], dtype: str) -> list[str]:
    """Adds the flag, unless the user has chosen a dtype by a flag or in a --config file."""
    flags = [argument.partition("=")[0] for argument in arguments]
    for path in _configs(arguments) + unread_configs(arguments):
        flags += _flags_in(path)
    is_chosen = _DTYPE_FLAG in (flag.replace("_", "-") for flag in flags)
    return list(arguments) if is_chosen else [*arguments, _DTYPE_FLAG, dtype]


def values_of(arguments: Sequence[str]) -> dict[str, Any]:
    """By flag, without its leading dashes. A switch is True, and a leading word is the "model"."""
    flags = [pair for path in _configs(arguments) for pair in _flags_in(path).items()]
    for at, (word, after) in enumerate(pairwise([*arguments, "--"])):
        name, has_value, value = word.partition("=")
        if _is_flag(word):
            flags.append((name, value if has_value else _is_flag(after) or after))
        elif all(_is_flag(one) and "=" in one for one in arguments[:at]):
            flags.append(("model", word))
    return {_spelled_plainly(name): value for name, value in flags}


def model_of(values: dict[str, Any]) -> tuple[str | None, str | None]:
    """Its folder or hub name, and its revision."""
    model, revision = values.get("model") or values.get("model-path"), values.get("revision")
    return model and str(model), revision and str(revision)


def unread_configs(arguments: Sequence[str]) -> list[Path]:
    """Both engines accept --config=FILE, and neither opens the file."""
    prefix = "--config="
    return [Path(word.removeprefix(prefix)) for word in arguments if word.startswith(prefix)]


def _configs(arguments: Sequence[str]) -> list[Path]:
    return [Path(after) for word, after in pairwise(arguments) if word == "--config"]


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not word[1:2].isdigit()


def _spelled_plainly(flag: str) -> str:
    """What follows a dot is a key inside the flag's JSON."""
    name, dot, key = flag.lstrip("-").partition(".")
    return name.replace("_", "-") + dot + key


def _flags_in(path: Path) -> dict[str, Any]:
    """Only top-level keys are flags, and an empty one chooses nothing."""
    with about_file(path):
        settings = _read_yaml(path)
        if settings is not None and not isinstance(settings, dict):
            raise InputError("--config needs one `flag: value` on each line")
    return {f"--{key}": value for key, value in (settings or {}).items() if value}


def _read_yaml(path: Path) -> Any:
    if path.exists() and not path.is_file():
        raise InputError("--config needs a regular file")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(f"--config takes at most {_MAX_CONFIG_BYTES // 1024} KiB")
    try:
        text = path.read_text()
        if _is_small(yaml.compose(text, yaml.SafeLoader)):
            return yaml.safe_load(text)
    except UnicodeDecodeError:
        raise InputError("the engine cannot read this encoding; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"is not valid YAML{line}: {error.problem}") from None
    # PyYAML lets the errors of an impossible date and of deep nesting through.
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"is not valid YAML: {error}") from None
    raise InputError(f"has over {_MAX_CONFIG_NODES:,} values, once its aliases are expanded")


def _is_small(root: yaml.Node | None) -> bool:
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.CollectionNode):
            nodes += chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        if len(nodes) > _MAX_CONFIG_NODES:
            return False
    return True
