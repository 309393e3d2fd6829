"""The environment variables through which users steer kvq inside an engine."""

import os
from pathlib import Path

from kvq_plugin.errors import InputError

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
