"""Routes a transformers model's attention through a function of ours, in linear memory."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import numbers_in
from kvq_plugin.sources.huggingface.latent import Latents
from kvq_plugin.sources.protocol import Attend, Tap

MAX_WHOLE_MASK_TOKENS = 2048
QUERIES_AT_ONCE = 256
_IMPLEMENTATION = "kvq_tap"


@dataclass(frozen=True)
class _LazyMask:
    """A long sequence's mask, which is built a few rows at a time."""

    make: Callable[..., Tensor]
    arguments: dict[str, Any]

    def rows(self, first: int, count: int) -> Tensor:
        rows = {"q_offset": first, "q_length": count, "allow_is_causal_skip": False}
        return self.make(**self.arguments | rows)


@contextmanager
def tapped(network: Any, tap: Tap) -> Iterator[None]:
    """Route every attention layer through `tap`, by transformers' attention interface."""
    own = network.config.get_text_config()._attn_implementation
    names = {module: name for name, module in network.named_modules()}
    kv_owners, latents = WeakIdKeyDictionary(), Latents(network)

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kw: Any) -> Any:
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        function: Any = eager if own == "eager" else ALL_ATTENTION_FUNCTIONS[own]
        mask = args[0] if args else kw.pop("attention_mask", None)

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any = mask) -> Tensor:
            if not isinstance(mask, _LazyMask):
                output: Tensor = function(module, q, k, v, mask, *args[1:], **kw)[0]
                return output
            outputs = [
                attend(part, k, v, mask.rows(index * QUERIES_AT_ONCE, part.shape[2]).to(q.device))
                for index, part in enumerate(q.split(QUERIES_AT_ONCE, dim=2))
            ]
            return torch.cat(outputs, dim=1)

        def with_recent(
            q: Tensor, k: Tensor, v: Tensor, k_recent: Tensor, v_recent: Tensor, tokens: int
        ) -> Tensor:
            # Recent K and V are appended, and the mask selects one copy of each position.
            outputs = []
            for index, part in enumerate(q.split(QUERIES_AT_ONCE, dim=2)):
                first = index * QUERIES_AT_ONCE
                end = k.shape[2] - q.shape[2] + first + part.shape[2]
                recent = slice(max(end - part.shape[2] - tokens + 1, 0), end)
                keys, values = (
                    torch.cat([old[:, :, :end], new[:, :, recent]], dim=2)
                    for old, new in ((k, k_recent), (v, v_recent))
                )
                outputs.append(
                    attend(part, keys, values, _split_mask(mask, part, first, recent, tokens))
                )
            return torch.cat(outputs, dim=1)

        layer = _layer_index(module, names[module])
        kv_owner = kv_owners.setdefault(k, layer)
        softcap_and_sinks = (kw.get("softcap"), kw.get("s_aux"), getattr(module, "sinks", None))
        facts = Attend(
            attend,
            scaling=kw.get("scaling"),
            window=kw.get("sliding_window"),
            ignores_a_common_shift=all(one is None for one in softcap_and_sinks),
            shares_with=None if kv_owner == layer else kv_owner,
            with_recent=with_recent,
        )
        if latents.has(module):
            return latents.attend(module, partial(tap, layer), q, k, facts), None
        return tap(layer, q, k, v, facts), None

    def make_mask(**arguments: Any) -> Any:
        make = ALL_MASK_ATTENTION_FUNCTIONS[own]
        # Torch's fused attention needs no mask unless there is a window.
        needs_full_mask = own == "eager" or arguments.get("local_size")
        if needs_full_mask and arguments["q_length"] > MAX_WHOLE_MASK_TOKENS:
            return _LazyMask(make, arguments)
        return make(**arguments)

    ALL_ATTENTION_FUNCTIONS.register(_IMPLEMENTATION, attention)
    ALL_MASK_ATTENTION_FUNCTIONS.register(_IMPLEMENTATION, make_mask)
    network.set_attn_implementation(_for_text(network, _IMPLEMENTATION))
    try:
        with latents.captured():
            yield
    finally:
        network.set_attn_implementation(_for_text(network, own))


def _split_mask(mask: Any, queries: Tensor, first: int, recent: slice, tokens: int) -> Tensor:
    """The additive mask of queries from `first` on, over all keys and then the `recent` ones."""
    count, positions = queries.shape[2], torch.arange(recent.stop, device=queries.device)
    distance = positions[-count:, None] - positions
    if mask is None:
        own = (distance >= 0)[None, None]
    else:
        is_lazy = isinstance(mask, _LazyMask)
        rows = mask.rows(first, count) if is_lazy else mask[:, :, first : first + count]
        own = rows[..., : recent.stop].to(queries.device)
    masked_value = torch.finfo(queries.dtype).min
    if own.dtype == torch.bool:
        own = queries.new_zeros(own.shape).masked_fill_(~own, masked_value)
    near = own.masked_fill(distance >= tokens, masked_value)[..., recent]
    return torch.cat([own.masked_fill(distance < tokens, masked_value), near], dim=-1)


def _for_text(network: Any, implementation: str) -> str | dict[str, str]:
    """A vision or audio tower keeps its own attention, since it may support no other."""
    if "text_config" in network.config.sub_configs:
        return {"text_config": implementation}
    return implementation


def _layer_index(module: Any, name: str) -> int:
    # Engines also take it from the name. `layer_idx` can be missing, or wrong in a shared block.
    index = getattr(module, "layer_idx", None)
    numbers = numbers_in(name)
    if len(numbers) == 1:
        return numbers[0]
    if index is None:
        raise InputError(f"cannot tell which layer {name} belongs to")
    return int(index)
