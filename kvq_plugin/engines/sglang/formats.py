"""Makes kvq's 4-bit format a cache dtype of SGLang. Each hook takes the stock function first.

The pools stay SGLang's own. Their K buffer holds the codes of K and V, and their V buffer the
vector scales, so whatever sizes, moves or frees a slot needs only V's width.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from sglang.srt.runtime_context import get_memory

from kvq_plugin.engines.live.model import replaced
from kvq_plugin.engines.sglang.peers import has_peers
from kvq_plugin.engines.sglang.writer import scale_on_device
from kvq_plugin.formats.cache_format import VECTOR_SCALE_DTYPE, CacheFormat
from kvq_plugin.formats.fp8 import FORMATS
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.ops.cache.view import PagedCache

_SCALE_BYTES = 2 * VECTOR_SCALE_DTYPE.itemsize
_DRAFT_DTYPE = "fp8_e4m3"
_is_building_pools = False


def format_of(owner: Any, dtype: torch.dtype | None = None) -> CacheFormat | None:
    """`owner` is a model's runner, or what sizes its cache. A pool may have a dtype of its own."""
    return ADDED.get(owner.kv_cache_dtype_str) or FORMATS.get(dtype or owner.kv_cache_dtype)


def choose_dtype(stock: Callable[..., Any], **options: Any) -> Any:
    """An added format's bytes count as the FP8 with its range. A draft model gets FP8 itself."""
    if (format := ADDED.get(options["server_args_kv_cache_dtype"])) is None:
        return stock(**options)
    if options["is_draft_worker"]:
        return stock(**options | {"server_args_kv_cache_dtype": _DRAFT_DTYPE})
    return format.name, format.range_dtype


def size_pools(stock: Callable[[Any], Any], sizer: Any) -> Any:
    if sizer.kv_cache_dtype_str not in ADDED:
        return stock(sizer)
    with ExitStack() as stack:
        for name in ("v_head_dim", "swa_v_head_dim"):
            stack.enter_context(replaced(sizer.model_config, name, _SCALE_BYTES))
        # SGLang charges a draft layer what a served one costs, but its FP8 takes nearly twice that.
        drafts = sizer.spec_aux_config
        for name in ("eagle_draft_num_layers", "eagle_draft_swa_num_layers"):
            if layers := getattr(drafts, name):
                stack.callback(setattr, drafts, name, layers)
                setattr(drafts, name, 2 * layers)
        return stock(sizer)


def build_pools(stock: Callable[..., Any], sizer: Any, **options: Any) -> Any:
    global _is_building_pools
    _is_building_pools = sizer.kv_cache_dtype_str in ADDED
    try:
        return stock(sizer, **options)
    finally:
        _is_building_pools = False


def build_pool(stock: Callable[..., None], pool: Any, *args: Any, **options: Any) -> None:
    if _is_building_pools:
        options |= {"v_head_dim": _SCALE_BYTES, "swa_v_head_dim": None}
    stock(pool, *args, **options)


def layout_unsupported_reason(owner: Any, pool: Any = None) -> str | None:
    layout = (getattr(pool, "kv_cache_layout", None), getattr(pool, "v_head_dim", None))
    if pool is not None and layout != ("nhd", _SCALE_BYTES):
        return "SGLang keeps it in another pool than its plain NHD one"
    if has_peers(owner.server_args) or get_memory().enable_hierarchical_cache:
        return "SGLang's KV transfer and host caches are not known to keep its layout"
    return None


def paged_cache(format: CacheFormat, backend: Any, layer: Any, device: torch.device) -> PagedCache:
    k_scale, v_scale = (scale_on_device(scale, device) for scale in (layer.k_scale, layer.v_scale))
    if format.is_native:
        key, value = backend.get_paged_mha_kv_cache(layer)
        return PagedCache(format, key, value, k_scale, v_scale)
    buffers = backend.kv_layers.read(layer.layer_id).kv()
    codes, pairs = (one.view(torch.uint8).unflatten(0, (-1, backend.page_size)) for one in buffers)
    key, value = codes.chunk(2, dim=-1)
    return PagedCache(format, key, value, k_scale, v_scale, pairs.view(VECTOR_SCALE_DTYPE))
