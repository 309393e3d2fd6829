"""Whether a vLLM engine exchanges cached bytes with other engines or an outside store."""

from collections.abc import Mapping
from typing import Any

from kvq_plugin.engines.settings import DISABLED_PEER
from kvq_plugin.engines.vllm import patches
from kvq_plugin.errors import InputError


def has_peers(vllm_config: Any) -> bool:
    transfer = vllm_config.kv_transfer_config
    return transfer is not None and not _is_private(vars(transfer))


def layout_unsupported_reason(vllm_config: Any) -> str | None:
    """Why a page in a layout of kvq's would not reach a peer as it was sent."""
    if not has_peers(vllm_config):
        return None
    if vllm_config.cache_config.user_specified_block_size:
        return "a page's layout depends on --block-size, so peers must leave that unset"
    return _permuted_pages(vars(vllm_config.kv_transfer_config))


def refuse_peers() -> None:
    """For a kvq that is turned off: stop any worker that has peers."""

    def check(worker: Any, *_: Any, **__: Any) -> None:
        if has_peers(worker.vllm_config):
            raise InputError(DISABLED_PEER)

    patches.after(None, patches.WORKER_INIT, check)


def _is_private(connector: Mapping[str, Any]) -> bool:
    """Whether only this process reads what it stores. An unknown connector may have peers."""
    name, options = connector.get("kv_connector"), connector.get("kv_connector_extra_config") or {}
    if connector.get("kv_connector_module_path"):
        return False
    if name == "MultiConnector":
        return all(map(_is_private, options.get("connectors", ())))
    if name == "OffloadingConnector":
        spec = options.get("spec_name", "CPUOffloadingSpec")
        is_in_memory = spec in ("CPUOffloadingSpec", "TieringOffloadingSpec")
        return is_in_memory and not options.get("secondary_tiers")
    return name in (None, "SimpleCPUOffloadConnector")


def _permuted_pages(connector: Mapping[str, Any]) -> str | None:
    """Why a kvq4 page would not arrive as it was sent."""
    if connector.get("enable_permute_local_kv"):
        return "enable_permute_local_kv reorders each received page as if it were a plain one"
    inner = (connector.get("kv_connector_extra_config") or {}).get("connectors", ())
    return next(filter(None, map(_permuted_pages, inner)), None)
