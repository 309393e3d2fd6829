"""Gives an SGLang MLA layer kvq's scales, shaping, recent window and decode.

Prefill stays SGLang's, which has two ways. One expands the latent into every head's K and V, and
sees only the model's own values, since the pool's write shapes a row and `read` restores it. The
other absorbs Q, as decode does, and gets Q and the new rows in the units of the cache.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from sglang.srt.mem_cache.layout.paged_view import paged_kv_view
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor, cat

from kvq_plugin.engines.patch import in_use, replaced
from kvq_plugin.engines.sglang import steps
from kvq_plugin.engines.sglang.writer import SglangHooks, hooks_of, scale_on_device
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.runtime.obstacles import cannot_shape_a_call
from kvq_plugin.shaping.latent import rows_of


def forward(
    stock: Callable[..., Any],
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    step: Any,
    save_kv_cache: bool,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    **options: Any,
) -> Any:
    hooks = hooks_of(layer)
    assert hooks.latent_scales
    if layer is not hooks.absorbing:
        if (rows := hooks.take_rows()) is not None:  # A prefix's pieces come with no write.
            _attend(hooks, backend, None, rows, step)
        # FlashAttention-3 would round Q and K to FP8, though they are not read from the cache.
        with replaced(backend, "kv_cache_dtype_str", "auto") if hooks.attention else nullcontext():
            return stock(backend, q, k, v, layer, step, save_kv_cache, **options)

    query, latent, rotary = parts_of(layer, q, k, q_rope, k_rope)
    if hooks.attention:
        offer(layer, q, k, step, q_rope, k_rope)
    if save_kv_cache:
        own = backend.kv_layers.layer(layer.layer_id)
        own.store_mla(layer, KVWriteLoc.for_batch(step), latent, rotary)
    rows = hooks.take_rows()
    if rows is None or not save_kv_cache:  # A graph may have replayed the model's own write.
        rows = rows_of(latent, rotary, hooks.latent)
    if hooks.latent:
        hooks.latent.shape_query(query)
    used = in_use(**options, multi_item_scoring=step.multi_item_delimiter_indices)
    if used and hooks.latent:
        raise cannot_shape_a_call(f"layer {layer.layer_id}", f"the model attends with {used[0]}")
    is_accepted = hooks.attention and hooks.attention.accepts(q, writes_cache=True, options=used)
    if is_accepted and (output := _attend(hooks, backend, query, rows, step)) is not None:
        return output

    # The layer's softmax scale has the product of the two.
    key_scale, query_scale = hooks.latent_scales
    query, rows = query / query_scale, rows / key_scale
    size = layer.v_head_dim
    new = rows[..., :size]
    if q_rope is not None:
        options |= {"q_rope": query[..., size:], "k_rope": rows[..., size:]}
        query, rows = query[..., :size], new
    return stock(backend, query, rows, new, layer, step, False, **options).mul_(key_scale)


def parts_of(
    layer: Any, q: Tensor, k: Tensor, q_rope: Tensor | None, k_rope: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Absorbed Q, the latent and its rotary part. The model splits them for some backends."""
    query = q.reshape(len(q), layer.tp_q_head_num, -1)
    if q_rope is None or k_rope is None:
        return query, k[..., : layer.v_head_dim], k[..., layer.v_head_dim :]
    return cat([query, q_rope.reshape(*query.shape[:2], -1)], dim=-1), k, k_rope


def offer(
    layer: Any, q: Tensor, k: Tensor, step: Any, q_rope: Tensor | None, k_rope: Tensor | None
) -> None:
    """To the sampler of the live error."""
    hooks, slots = hooks_of(layer), step.out_cache_loc
    if hooks.sampler and (due := hooks.sampler.rows_due(min(len(k), len(slots)))):
        assert hooks.softmax
        rotary_parts = (None if x is None else x[due] for x in (q_rope, k_rope))
        query, latent, rotary = parts_of(layer, q[due], k[due], *rotary_parts)
        scale = hooks.latent_scales[0] if hooks.latent_scales else scale_on_device(1.0, k.device)
        rows = rows_of(latent, rotary, None)
        hooks.sampler.take(query, rows, latent, slots[due], (scale, scale), hooks.softmax.scale)


def read(
    stock: Callable[..., tuple[Tensor, Tensor]], owner: Any, *args: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    latent, rotary = stock(owner, *args, **options)
    hooks = hooks_of(owner.attn_mha)
    if hooks.latent_scales is None:
        return latent, rotary
    latent, rotary = (part.mul_(hooks.latent_scales[0]) for part in (latent, rotary))
    return latent, hooks.latent.restore_key(rotary) if hooks.latent else rotary


def _attend(
    hooks: SglangHooks, backend: Any, query: Tensor | None, rows: Tensor, step: Any
) -> Tensor | None:
    """Fills the recent window. If no request of the step is prefilled, it also decodes."""
    if hooks.attention is None:
        return None
    layer, softmax, kernels = hooks.absorbing, hooks.softmax, hooks.kernels
    assert hooks.latent_scales and softmax and kernels and steps.current  # noqa: PT018
    batch = steps.current.batch_for(layer, step, has_images=False)
    if query is None or batch.chunks:
        batch = replace(batch, decodes=range(0))
        query = rows.new_empty(0, layer.tp_q_head_num, layer.qk_head_dim)
    buffer, size = backend.kv_layers.read(layer.layer_id).key(), layer.v_head_dim
    pages = paged_kv_view(buffer, backend.token_to_kv_pool.page_size, 1, layer.qk_head_dim)
    cache = PagedCache.of_latent(pages[:, :, 0], size, hooks.latent_scales[0])
    output = query.new_empty(*query.shape[:2], size)
    arguments = (query, rows, rows[..., :size], output, cache, softmax, batch, kernels)
    hooks.attention.forward(*arguments, is_written=True)
    return output.flatten(1) if batch.decodes else None
