"""What kvq knows of vLLM's backends and settings. `kvq check` reads this without vLLM."""

from collections.abc import Mapping
from typing import Any

from kvq_plugin.engines.vllm import BACKENDS, COMPOSITE_BACKENDS

# These write and read by the layer's scales, as they would by a checkpoint's.
SCALING_BACKENDS = (
    *BACKENDS,
    *COMPOSITE_BACKENDS,
    "FLASH_ATTN_DIFFKV",
    "TRITON_ATTN_DIFFKV",
    "ROCM_ATTN",
)
LATENT_SCALING_BACKENDS = ("FLASHMLA", "FLASHINFER_MLA", "TRITON_MLA")

NEEDS_FA3 = "kvq attends only beside FlashAttention-3, which FLASH_ATTN runs on Hopper"
BATCH_INVARIANT = "VLLM_BATCH_INVARIANT is set, and kvq's rounding depends on the batch"
MICROBATCHING = "microbatching splits each step"
CONTEXT_PARALLELISM = "context parallelism splits each request"
PEERS_BLOCK_SIZE = "a page's layout depends on --block-size, so peers must leave that unset"


def unserved(backend: str) -> str | None:
    if backend in BACKENDS | COMPOSITE_BACKENDS:
        return None
    return (
        f"kvq does not serve the {backend} backend; "
        f"choose one of {', '.join(BACKENDS)} with --attention-backend"
    )


def is_private(connector: Mapping[str, Any]) -> bool:
    """Whether only this process reads what it stores. An unknown connector may have peers."""
    name, options = connector.get("kv_connector"), connector.get("kv_connector_extra_config") or {}
    if connector.get("kv_connector_module_path"):
        return False
    if name == "MultiConnector":
        return all(map(is_private, options.get("connectors", ())))
    if name == "OffloadingConnector":
        spec = options.get("spec_name", "CPUOffloadingSpec")
        is_in_memory = spec in ("CPUOffloadingSpec", "TieringOffloadingSpec")
        return is_in_memory and not options.get("secondary_tiers")
    return name in (None, "SimpleCPUOffloadConnector")


def permuted_pages(connector: Mapping[str, Any]) -> str | None:
    """Why a kvq4 page would not arrive as it was sent."""
    if connector.get("enable_permute_local_kv"):
        return "enable_permute_local_kv reorders each received page as if it were a plain one"
    inner = (connector.get("kv_connector_extra_config") or {}).get("connectors", ())
    return next(filter(None, map(permuted_pages, inner)), None)
