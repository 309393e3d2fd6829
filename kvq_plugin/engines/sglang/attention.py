"""Gives SGLang's backends kvq's attention, in the layers that the plan names."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kvq_plugin.engines.patch import in_use
from kvq_plugin.engines.sglang import formats, latent, sampling, shaping, steps
from kvq_plugin.engines.sglang.writer import hooks_of


def forward(
    stock: Callable[..., Any],
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    forward_batch: Any,
    save_kv_cache: bool = True,
    **options: Any,
) -> Any:
    if hooks_of(layer).latent_scales:
        return latent.forward(
            stock, backend, q, k, v, layer, forward_batch, save_kv_cache, **options
        )
    if attention := hooks_of(layer).attention:
        used = in_use(**options, multi_item_scoring=forward_batch.multi_item_delimiter_indices)
        if attention.accepts(q, writes_cache=k is not None and save_kv_cache, options=used):
            return _attend(backend, q, k, v, layer, forward_batch, options.get("sinks"))
        if attention.tables:
            q, k = shaping.shape(layer, q, k, save_kv_cache, None, options)
    return stock(backend, q, k, v, layer, forward_batch, save_kv_cache, **options)


def _attend(
    backend: Any, q: Tensor, k: Tensor, v: Tensor, layer: Any, step: Any, sinks: Tensor | None
) -> Tensor:
    hooks = hooks_of(layer)
    attention, softmax, kernels = hooks.attention, hooks.softmax, hooks.kernels
    assert attention and softmax and kernels and steps.current  # noqa: PT018
    sampling.offer(layer, q, k, v, step)
    query = q.reshape(len(q), layer.tp_q_head_num, layer.qk_head_dim)
    if not attention.shares_cache:
        k, v = (x.reshape(len(x), layer.tp_k_head_num, -1) for x in (k, v))
    shape = (*query.shape[:2], layer.v_head_dim)
    # A graph that is broken around attention has a buffer for the output.
    output = query.new_empty(shape) if step._attn_output is None else step._attn_output
    has_images, only_if_sliding = _image_mask(backend.forward_metadata)
    attention.sees_images = not only_if_sliding or softmax.sliding_window is not None
    attention.forward(
        query,
        k,
        v,
        output.view(shape),
        formats.paged_cache(attention.format, backend, layer, q.device),
        softmax if sinks is None else softmax._replace(sinks=sinks),
        steps.current.batch_for(layer, step, has_images=has_images),
        kernels,
    )
    return output.view(len(query), -1)


def _image_mask(metadata: Any) -> tuple[bool, bool]:
    """Whether the model has given the backend one, and whether it is for sliding layers alone."""
    if getattr(metadata, "image_token_ranges", None) is not None:
        return True, metadata.image_mask_sliding_layers_only
    if getattr(metadata, "custom_mask", None) is not None:
        return True, getattr(metadata, "custom_mask_sliding_layers_only", False)
    return False, False
