"""Replaces the FP8 writes of SGLang's pools. Each function takes the stock method first."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.kv.layout.mha import MHAView
from torch import Tensor

from kvq_plugin.engines.sglang import patches
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import KERNEL_FORMATS, dtype_name
from kvq_plugin.ops import kernels
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.mla import write_mla
from kvq_plugin.ops.cache.op import write_kv
from kvq_plugin.ops.checks import FLOAT_DTYPES
from kvq_plugin.runtime.engine_layer import LayerHooks
from kvq_plugin.shaping.latent import rows_of

PADDING_SLOT = 0

Stock = Callable[..., None]
Scale = Tensor | float | None


@dataclass
class SglangHooks(LayerHooks):
    format: CacheFormat | None = None
    softmax: Softmax | None = None  # but for any sinks, which show only in a call
    rounds_query: bool = False  # The backend's kernel takes Q in FP8.
    forced_scales: tuple[Tensor, Tensor] | None = None  # for a backend that passes none
    # Of an MLA layer that kvq does more for than write.
    absorbing: Any = None  # its module that takes absorbed Q
    latent_scales: tuple[Tensor, Tensor] | None = None  # of its rows, and of that Q
    rows: Tensor | None = None  # of the last write, shaped but unrounded

    def take_rows(self) -> Tensor | None:
        rows, self.rows = self.rows, None
        return rows


# Sliding-window pools do not say which layer they write, so its buffer's address has to.
hooks_by_buffer: dict[int, SglangHooks] = {}
_UNKNOWN = SglangHooks()  # a draft model's layers, and pools outside a server
_constants: dict[tuple[float, torch.device], Tensor] = {}


def hooks_of(layer: Any) -> SglangHooks:
    return getattr(layer, "kvq", _UNKNOWN)


def obstacle(pool: Any) -> str | None:
    """Why this pool, which holds the buffers itself, keeps its stock write."""
    if "_kvq_obstacle" not in vars(pool):
        pool._kvq_obstacle = _format_obstacle(pool) or _device_obstacle(torch.device(pool.device))
    found: str | None = pool._kvq_obstacle
    return found


def has_block_scales(pool: Any) -> bool:
    flags = ("is_quantized_kv_cache", "is_mxfp8", "dsa_kv_cache_store_fp8")
    is_flagged = any(getattr(pool, flag, False) for flag in flags)
    return is_flagged or isinstance(pool, memory_pool.MHATokenToKVPoolMXFP8)


def write_mha(
    stock: Stock,
    pool: Any,
    layer: Any,
    loc_info: Any,
    cache_k: Tensor,
    cache_v: Tensor,
    k_scale: Scale = None,
    v_scale: Scale = None,
    layer_id_override: int | None = None,
    dcp_kv_mask: Tensor | None = None,
) -> None:
    if dcp_kv_mask is not None or not _can_write(stock, pool, loc_info, cache_k, cache_v):
        if forced := hooks_of(layer).forced_scales:
            cache_k, cache_v, (k_scale, v_scale) = cache_k.clone(), cache_v.clone(), forced
        rows = (layer, loc_info, cache_k, cache_v)
        stock(pool, *rows, k_scale, v_scale, layer_id_override, dcp_kv_mask)
        return
    index = _buffer_index(pool, layer, layer_id_override)
    caches = [buffer[index].view(pool.dtype) for buffer in (pool.k_buffer, pool.v_buffer)]
    if pool.use_hnd:
        caches = [cache.transpose(1, 2) for cache in caches]
    hooks = _hooks_at(layer, caches[0])
    scales = hooks.forced_scales or (k_scale, v_scale)
    write_kv(
        cache_k.reshape(-1, pool.head_num, pool.head_dim),
        cache_v.reshape(-1, pool.head_num, pool.v_head_dim),
        caches[0],
        caches[1],
        _slots(loc_info),
        scale_on_device(scales[0], cache_k.device),
        scale_on_device(scales[1], cache_k.device),
        skip_slot=PADDING_SLOT,
        stats=hooks.stats,
    )
    hooks.was_written = True


def write_mla_parts(
    stock: Stock,
    pool: Any,
    layer: Any,
    loc_info: Any,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor | None,
    layer_id_override: int | None = None,
) -> None:
    if cache_k_rope is not None and _can_write(stock, pool, loc_info, cache_k_nope, cache_k_rope):
        _write_latent(pool, layer, loc_info, cache_k_nope, cache_k_rope, layer_id_override)
    else:
        _require_stock_rows(layer)
        stock(pool, layer, loc_info, cache_k_nope, cache_k_rope, layer_id_override)


def write_mla_rows(
    stock: Stock,
    pool: Any,
    layer: Any,
    loc_info: Any,
    cache_k: Tensor,
    cache_v: Tensor,
    layer_id_override: int | None = None,
) -> None:
    if _can_write(stock, pool, loc_info, cache_k, cache_k):
        latent, rope = cache_k.split([pool.kv_lora_rank, pool.qk_rope_head_dim], dim=-1)
        _write_latent(pool, layer, loc_info, latent, rope, layer_id_override)
    else:
        _require_stock_rows(layer)
        stock(pool, layer, loc_info, cache_k, cache_v, layer_id_override)


def _write_latent(
    pool: Any, layer: Any, loc_info: Any, latent: Tensor, rope: Tensor, layer_id: int | None
) -> None:
    cache = pool.kv_buffer[_buffer_index(pool, layer, layer_id)].view(pool.dtype).flatten(1)
    hooks = _hooks_at(layer, cache)
    scale = scale_on_device(1.0, cache.device)
    if hooks.latent_scales:
        scale, hooks.rows = hooks.latent_scales[0], rows_of(latent, rope, hooks.latent)
        latent, rope = hooks.rows.tensor_split([latent.shape[-1]], dim=-1)
    write_mla(
        latent.flatten(1), rope.flatten(1), cache, _slots(loc_info), scale,
        skip_slot=PADDING_SLOT, stats=hooks.stats,
    )  # fmt: skip
    hooks.was_written = hooks.was_shaped = True


def _require_stock_rows(layer: Any) -> None:
    if hooks_of(layer).latent_scales:
        raise RuntimeError(
            f"kvq cannot write layer {layer.layer_id}'s latent as SGLang passes it; "
            "set KVQ_PROFILE=none and KVQ_ATTENTION=stock"
        )


def _hooks_at(layer: Any, cache: Tensor) -> SglangHooks:
    return hooks_by_buffer.get(cache.data_ptr(), _UNKNOWN) if layer is None else hooks_of(layer)


def _can_write(stock: Stock, pool: Any, loc_info: Any, first: Tensor, second: Tensor) -> bool:
    if torch.compiler.is_compiling() or obstacle(pool):
        return False
    if isinstance(stock, functools.partial):  # It has an argument that kvq does not know.
        _warn_of_argument(next(iter(stock.keywords)))
        return False
    # The stock method explains what is wrong with slots that are not physical.
    needs_physical = isinstance(pool, MHAView) or pool.requires_physical_write_loc
    if needs_physical and not memory_pool.write_loc_is_physical(loc_info):
        return False
    return first.dtype == second.dtype and first.dtype in FLOAT_DTYPES


@functools.cache
def _warn_of_argument(name: str) -> None:
    patches.logger.warning("kvq leaves some writes to SGLang: they come with %s.", name)


def _format_obstacle(pool: Any) -> str | None:
    if has_block_scales(pool):
        return "its cache has block scales of its own"
    if all(pool.dtype != known.dtype for known in KERNEL_FORMATS):
        return f"its cache dtype is {dtype_name(pool.dtype)}"
    if type(pool) is memory_pool.MLATokenToKVPool:
        if pool._write_loc_dcp_span > 1:
            return "decode context parallelism splits its rows"
        return None if pool.qk_rope_head_dim else "its latent has no rotary part"
    if type(pool) is memory_pool.MHATokenToKVPool:
        layout = pool.kv_cache_layout
        return None if layout in ("nhd", "hnd") else f"kvq does not serve the {layout} layout"
    return None if isinstance(pool, MHAView) else f"kvq does not serve {type(pool).__name__}"


def _device_obstacle(device: torch.device) -> str | None:
    if device.type == "cuda":
        return kernels.obstacle(device)
    return None if device.type == "cpu" else f"kvq has no kernels for {device.type}"


def _buffer_index(pool: Any, layer: Any, layer_id: int | None) -> int:
    return int((layer.layer_id if layer_id is None else layer_id) - pool.start_layer)


def _slots(loc_info: Any) -> Tensor:
    slots: Tensor = memory_pool.unwrap_write_loc(loc_info)[0]
    return slots


def scale_on_device(scale: Scale, device: torch.device) -> Tensor:
    if isinstance(scale, Tensor) and scale.device == device:
        return scale.float()
    value = 1.0 if scale is None else float(scale)
    if (value, device) in _constants:
        return _constants[value, device]
    constant = torch.full((1,), value, dtype=torch.float32, device=device)
    # One that is made during a capture is filled only when that graph runs.
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        _constants[value, device] = constant
    return constant
