"""What kvq does on entry to SGLang's attention layer, and on the way out."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kvq_plugin.engines.sglang import latent, sampling, shaping
from kvq_plugin.engines.sglang.writer import hooks_of


def forward(
    stock: Callable[..., Any],
    layer: Any,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    forward_batch: Any,
    save_kv_cache: bool = True,
    key_value_num_tokens: int | None = None,
    positions: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    # kvq's attention samples and shapes in the backend, around which a prefill's CUDA graph stops.
    if (hooks := hooks_of(layer)).attention is None and hooks.absorbing is not None:
        if layer is hooks.absorbing and k is not None:
            latent.offer(layer, q, k, forward_batch, kwargs.get("q_rope"), kwargs.get("k_rope"))
    elif hooks.attention is None:
        if positions is None:
            sampling.offer(layer, q, k, v, forward_batch)
        if hooks.tables is not None:
            q, k = shaping.shape(layer, q, k, save_kv_cache, positions, kwargs)
            positions = None  # RoPE has been applied.
    output = stock(
        layer, q, k, v, forward_batch, save_kv_cache, key_value_num_tokens, positions, **kwargs
    )
    if (v_scale := getattr(layer, "kvq_output_scale", None)) is not None:
        return output * v_scale
    return output
