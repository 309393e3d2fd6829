"""Makes kvq's 4-bit format a cache dtype of SGLang. Each hook takes the stock function first.

The pools stay SGLang's own. Their K buffer holds the codes of K and V, and their V buffer the
vector scales, so whatever sizes, moves or frees a slot needs only V's width.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.mem_cache.layout.paged_view import paged_kv_view
from sglang.srt.runtime_context import get_memory, get_model

from kvq_plugin.engines.patch import replaced
from kvq_plugin.engines.sglang.peers import has_store
from kvq_plugin.engines.sglang.writer import scale_on_device
from kvq_plugin.formats.cache_format import VECTOR_SCALE_DTYPE, CacheFormat
from kvq_plugin.formats.fp8 import E4M3, FORMATS
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.facts import LayerFacts

_SCALE_BYTES = 2 * VECTOR_SCALE_DTYPE.itemsize
_HOST_WORD_BYTES = 8  # The host cache copies a token's bytes in these.
_DRAFT_DTYPE = "fp8_e4m3"
# While pools are built: the width of V's buffer, for each size of K's heads that has the format.
_scale_widths: dict[int, int] = {}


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


def with_fp8_where_needed(layers: list[LayerFacts]) -> list[LayerFacts]:
    """Layers with heads of one size may lie in one pool, so they share a format."""
    causes = {one.head_size: why for one in layers if (why := obstacles.fp8_reason(one, layers))}
    return [
        replace(one, format=E4M3, fp8_reason=causes[one.head_size])
        if one.head_size in causes
        else one
        for one in layers
    ]


def size_pools(stock: Callable[[Any], Any], sizer: Any) -> Any:
    if sizer.kv_cache_dtype_str not in ADDED:
        return stock(sizer)
    with ExitStack() as stack:
        config, widths = sizer.model_config, _widths(sizer)
        for pool in ("", "swa_"):
            if width := widths.get(getattr(config, f"{pool}head_dim")):
                stack.enter_context(replaced(config, f"{pool}v_head_dim", width))
        # SGLang charges a draft layer what a served one costs, but its FP8 takes nearly twice that.
        drafts = sizer.spec_aux_config
        for name in ("eagle_draft_num_layers", "eagle_draft_swa_num_layers"):
            if layers := getattr(drafts, name):
                stack.callback(setattr, drafts, name, layers)
                setattr(drafts, name, 2 * layers)
        return stock(sizer)


def build_pools(stock: Callable[..., Any], sizer: Any, **options: Any) -> Any:
    _scale_widths.update(_widths(sizer) if sizer.kv_cache_dtype_str in ADDED else {})
    try:
        return stock(sizer, **options)
    finally:
        _scale_widths.clear()


def build_pool(stock: Callable[..., None], pool: Any, *args: Any, **options: Any) -> None:
    if _scale_widths:
        given = inspect.signature(stock).bind(pool, *args, **options).arguments
        if width := _scale_widths.get(given.get("swa_head_dim") or given["head_dim"]):
            options |= {"v_head_dim": width, "swa_v_head_dim": None}
    stock(pool, *args, **options)


def layout_unsupported_reason(owner: Any, pool: Any = None) -> str | None:
    is_plain = (
        getattr(pool, "kv_cache_layout", None) == "nhd" and pool.v_head_dim <= _HOST_WORD_BYTES
    )
    if pool is not None and not is_plain:
        return "SGLang keeps it in another pool than its plain NHD one"
    if has_store(owner.server_args):
        return "SGLang's outside stores are not known to keep its layout"
    return None


def require_same_ranks(stock: Callable[[Any, str], bool], manager: Any, address: str) -> bool:
    """SGLang would cut the vector scales between ranks as if they were as wide as K."""
    is_known = stock(manager, address)
    if is_known and (name := get_model().kv_cache_dtype) in ADDED:
        theirs, ours = manager.prefill_info_table[address].attn_tp_size, manager.attn_tp_size
        if theirs != ours:
            del manager.prefill_info_table[address]
            raise RuntimeError(
                f"a {name} cache needs the same attention TP size in both servers, "
                f"not {theirs} for prefill and {ours} for decode"
            )
    return is_known


def paged_cache(format: CacheFormat, backend: Any, layer: Any, device: torch.device) -> PagedCache:
    k_scale, v_scale = (scale_on_device(scale, device) for scale in (layer.k_scale, layer.v_scale))
    buffers, heads = backend.kv_layers.read(layer.layer_id).kv(), layer.tp_k_head_num
    page_size = backend.token_to_kv_pool.page_size
    first, second = (paged_kv_view(one, page_size, heads, one.shape[-1]) for one in buffers)
    if format.is_native:
        return PagedCache(format, first, second, k_scale, v_scale)
    key, value = first.view(torch.uint8).chunk(2, dim=-1)
    return PagedCache(
        format, key, value, k_scale, v_scale, second.view(VECTOR_SCALE_DTYPE)[..., :2]
    )


def _widths(sizer: Any) -> dict[int, int]:
    from kvq_plugin.engines.sglang import survey  # It needs all that the hooks have confirmed.

    layers = [one for one in survey.expected_layers(sizer) if not one.fp8_reason]
    is_odd = any(one.heads.count % 2 for one in layers)
    is_padded = is_odd and get_memory().enable_hierarchical_cache
    return {one.head_size: _HOST_WORD_BYTES if is_padded else _SCALE_BYTES for one in layers}
