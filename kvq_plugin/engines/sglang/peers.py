"""Whether an SGLang engine exchanges cached bytes with other engines or an outside store."""

from collections.abc import Callable
from typing import Any

from kvq_plugin.engines.settings import DISABLED_PEER
from kvq_plugin.errors import InputError

STORES = (
    "hicache_storage_backend",
    "enable_lmcache",
    "enable_flexkv",
    "enable_unified_cache_external_linker",
)


def has_store(server_args: Any) -> bool:
    return any(getattr(server_args, name) for name in STORES)


def has_peers(server_args: Any) -> bool:
    return has_store(server_args) or server_args.disaggregation_mode != "null"


def refuse_peers(stock: Callable[[Any], None], runner: Any) -> None:
    """For a kvq that is turned off: stop a worker that has peers."""
    if has_peers(runner.server_args):
        raise InputError(DISABLED_PEER)
    stock(runner)
