"""The environment variables through which users steer kvq inside an engine."""

import os
import re
from pathlib import Path
from typing import cast, get_args

from kvq_plugin.errors import InputError
from kvq_plugin.ops.attention import window
from kvq_plugin.runtime import sampler
from kvq_plugin.runtime.facts import AttentionMode

REMEDY = "Upgrade kvq-plugin, or set KVQ_DISABLE=1."  # when an engine has changed under kvq
AUTO, NONE = "auto", "none"
PEERS_VARIABLE = "KVQ_PEERS_PROFILE"
DISABLED_PEER = (
    f"{PEERS_VARIABLE} says that the peers' caches hold a profile, which this engine cannot read "
    f"under KVQ_DISABLE; unset KVQ_DISABLE, or unset {PEERS_VARIABLE} and the profile on every peer"
)

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def is_disabled() -> bool:
    return _switch("KVQ_DISABLE", default=False)


def is_probe_on() -> bool:
    return _switch("KVQ_PROBE", default=True)


def profile_path() -> Path | None:
    return None if _profile_word() in (AUTO, NONE) else _path_in("KVQ_PROFILE")


def is_profile_auto() -> bool:
    """Unlike the default, it stops a start that cannot have its profile."""
    return _profile_word() == AUTO


def is_profile_default() -> bool:
    return not _profile_word()


def fits_own_profile() -> bool:
    return is_profile_auto() or is_profile_default()


def is_profile_required() -> bool:
    """Whether the operator has asked for one."""
    return _profile_word() not in ("", NONE) or bool(peers_profile())


def profile_store() -> Path:
    """Where an engine keeps the profiles that it fits."""
    cache = _path_in("XDG_CACHE_HOME") or Path("~/.cache")
    return (_path_in("KVQ_PROFILE_DIR") or cache / "kvq" / "profiles").expanduser().absolute()


def draft_profile_path() -> Path | None:
    return _path_in("KVQ_DRAFT_PROFILE")


def peers_profile() -> str:
    """The digest of the profile that all KV-transfer peers are said to have, or nothing."""
    return os.environ.get(PEERS_VARIABLE, "").strip().lower()


def attention_mode() -> AttentionMode:
    text = os.environ.get("KVQ_ATTENTION", "")
    mode = text.strip().lower() or "auto"
    if mode not in get_args(AttentionMode):
        raise InputError(f"KVQ_ATTENTION must be auto, kvq, joined or stock, not {text!r}")
    return cast(AttentionMode, mode)


def recent_tokens() -> int:
    text = os.environ.get("KVQ_RECENT_TOKENS", "").strip() or str(window.DEFAULT_TOKENS)
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) > window.MAX_TOKENS:
        raise InputError(
            f"KVQ_RECENT_TOKENS must be a whole number from 0 to {window.MAX_TOKENS}, not {text!r}"
        )
    return int(text)


def may_lengthen_window() -> bool:
    return not os.environ.get("KVQ_RECENT_TOKENS", "").strip()


def sampling_percent() -> float:
    text = os.environ.get("KVQ_SAMPLING_PERCENT", "").strip() or str(sampler.DEFAULT_PERCENT)
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or float(text) > 100:
        raise InputError(f"KVQ_SAMPLING_PERCENT must be a number from 0 to 100, not {text!r}")
    return float(text)


def _profile_word() -> str:
    return os.environ.get("KVQ_PROFILE", "").strip().lower()


def _path_in(variable: str) -> Path | None:
    text = os.environ.get(variable, "").strip()
    return Path(text) if text else None


def _switch(variable: str, *, default: bool) -> bool:
    text = os.environ.get(variable, "")
    if text.strip().lower() not in ("", *_TRUE, *_FALSE):
        raise InputError(f"{variable} must be 1 or 0, not {text!r}")
    return text.strip().lower() in _TRUE if text.strip() else default
