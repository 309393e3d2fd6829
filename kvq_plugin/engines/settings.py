"""The environment variables through which users steer kvq inside an engine."""

import os
import re
from pathlib import Path
from typing import cast, get_args

from kvq_plugin.errors import InputError
from kvq_plugin.ops.attention import window
from kvq_plugin.runtime.facts import AttentionMode

REMEDY = "Upgrade kvq-plugin, or set KVQ_DISABLE=1."  # when an engine has changed under kvq
PEERS_VARIABLE = "KVQ_PEERS_PROFILE"
DISABLED_PEER = (
    f"{PEERS_VARIABLE} says that the peers' caches hold a profile, which this engine cannot read "
    f"under KVQ_DISABLE; unset KVQ_DISABLE, or unset {PEERS_VARIABLE} and the profile on every peer"
)

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("", "0", "false", "no", "off")


def is_disabled() -> bool:
    text = os.environ.get("KVQ_DISABLE", "")
    if text.strip().lower() not in _TRUE + _FALSE:
        raise InputError(f"KVQ_DISABLE must be 1 or 0, not {text!r}")
    return text.strip().lower() in _TRUE


def profile_path() -> Path | None:
    text = os.environ.get("KVQ_PROFILE", "").strip()
    return Path(text) if text else None


def peers_profile() -> str:
    """The digest of the profile that all KV-transfer peers are said to have, or nothing."""
    return os.environ.get(PEERS_VARIABLE, "").strip().lower()


def attention_mode() -> AttentionMode:
    text = os.environ.get("KVQ_ATTENTION", "")
    mode = text.strip().lower() or "auto"
    if mode not in get_args(AttentionMode):
        raise InputError(f"KVQ_ATTENTION must be auto, kvq or stock, not {text!r}")
    return cast(AttentionMode, mode)


def recent_tokens() -> int:
    text = os.environ.get("KVQ_RECENT_TOKENS", "").strip() or str(window.DEFAULT_TOKENS)
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) > window.MAX_TOKENS:
        raise InputError(
            f"KVQ_RECENT_TOKENS must be a whole number from 0 to {window.MAX_TOKENS}, not {text!r}"
        )
    return int(text)
