"""Makes kvq4 a cache dtype of SGLang. Each hook takes the stock function first.

The pools stay SGLang's own. Their K buffer holds the codes of K and V, and their V buffer the
steps, so whatever sizes, moves or frees a slot needs only V's width.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from sglang.srt.runtime_context import get_memory
from torch import Tensor

from kvq_plugin.engines.live.model import replaced
from kvq_plugin.engines.sglang.limits import KVQ4_STAYS_ON_THE_GPU
from kvq_plugin.engines.sglang.peers import has_peers
from kvq_plugin.formats.fp8 import PROFILE_FORMAT
from kvq_plugin.formats.kvq4 import NAME, STEP_DTYPE

_STEP_BYTES = 2 * STEP_DTYPE.itemsize
_DRAFT_DTYPE = "fp8_e4m3"
_is_building_pools = False


def is_used(owner: Any) -> bool:
    """`owner` is a model's runner, or what sizes its cache."""
    return bool(owner.kv_cache_dtype_str == NAME)


def choose_dtype(stock: Callable[..., Any], **options: Any) -> Any:
    """The bytes count as FP8's, whose scales kvq4 has. A draft model gets FP8 itself."""
    if options["server_args_kv_cache_dtype"] != NAME:
        return stock(**options)
    if options["is_draft_worker"]:
        return stock(**options | {"server_args_kv_cache_dtype": _DRAFT_DTYPE})
    return NAME, PROFILE_FORMAT.dtype


def size_pools(stock: Callable[[Any], Any], sizer: Any) -> Any:
    if not is_used(sizer):
        return stock(sizer)
    with ExitStack() as stack:
        for name in ("v_head_dim", "swa_v_head_dim"):
            stack.enter_context(replaced(sizer.model_config, name, _STEP_BYTES))
        # SGLang charges a draft layer what a served one costs, but its FP8 takes nearly twice that.
        drafts = sizer.spec_aux_config
        for name in ("eagle_draft_num_layers", "eagle_draft_swa_num_layers"):
            if layers := getattr(drafts, name):
                stack.callback(setattr, drafts, name, layers)
                setattr(drafts, name, 2 * layers)
        return stock(sizer)


def build_pools(stock: Callable[..., Any], sizer: Any, **options: Any) -> Any:
    global _is_building_pools
    _is_building_pools = is_used(sizer)
    try:
        return stock(sizer, **options)
    finally:
        _is_building_pools = False


def build_pool(stock: Callable[..., None], pool: Any, *args: Any, **options: Any) -> None:
    if _is_building_pools:
        options |= {"v_head_dim": _STEP_BYTES, "swa_v_head_dim": None}
    stock(pool, *args, **options)


def obstacle(owner: Any) -> str | None:
    if has_peers(owner.server_args) or get_memory().enable_hierarchical_cache:
        return KVQ4_STAYS_ON_THE_GPU
    return None


def is_held_by(pool: Any) -> bool:
    layout = (getattr(pool, "kv_cache_layout", None), getattr(pool, "v_head_dim", None))
    return layout == ("nhd", _STEP_BYTES)


def parts_of(backend: Any, layer: Any) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """K's and V's codes, and the steps, each [pages, page_size, heads, ...]."""
    codes, steps = (
        buffer.view(torch.uint8).unflatten(0, (-1, backend.page_size))
        for buffer in backend.kv_layers.read(layer.layer_id).kv()
    )
    key_codes, value_codes = codes.chunk(2, dim=-1)
    return (key_codes, value_codes), steps.view(STEP_DTYPE)
