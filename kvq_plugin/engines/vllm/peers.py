"""Whether a vLLM engine exchanges cached bytes with other engines or an outside store."""

from typing import Any

from kvq_plugin.engines.settings import DISABLED_PEER
from kvq_plugin.engines.vllm import patches
from kvq_plugin.engines.vllm.limits import PEERS_BLOCK_SIZE, is_private, permuted_pages
from kvq_plugin.errors import InputError


def has_peers(vllm_config: Any) -> bool:
    transfer = vllm_config.kv_transfer_config
    return transfer is not None and not is_private(vars(transfer))


def layout_unsupported_reason(vllm_config: Any) -> str | None:
    """Why a page in a layout of kvq's would not reach a peer as it was sent."""
    if not has_peers(vllm_config):
        return None
    if vllm_config.cache_config.user_specified_block_size:
        return PEERS_BLOCK_SIZE
    return permuted_pages(vars(vllm_config.kv_transfer_config))


def refuse_peers() -> None:
    """For a kvq that is turned off: stop any worker that has peers."""

    def check(worker: Any, *_: Any, **__: Any) -> None:
        if has_peers(worker.vllm_config):
            raise InputError(DISABLED_PEER)

    patches.after(None, patches.WORKER_INIT, check)
