"""The environment variables through which users steer kvq inside an engine."""

import os

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("", "0", "false", "no", "off")


def is_disabled() -> bool:
    return _flag("KVQ_DISABLE", default=False)


def _flag(name: str, *, default: bool) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text not in _TRUE + _FALSE:
        raise ValueError(f"{name} must be 1 or 0, not {os.environ[name]!r}")
    return text in _TRUE if text else default
