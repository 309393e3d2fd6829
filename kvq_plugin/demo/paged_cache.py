"""One sequence's KV cache, as a hook in place of the model's attention."""

import math

import torch
from torch import Tensor

from kvq_plugin.evaluate.fp8_attention import Fp8Layer, Reading
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.profile.profile import Profile
from kvq_plugin.sources.protocol import Attend

BLOCK_SIZE = 16


class PlainCache:
    def __init__(self) -> None:
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        if earlier := self._layers.get(layer):
            k, v = torch.cat([earlier[0], k], dim=2), torch.cat([earlier[1], v], dim=2)
        self._layers[layer] = k, v
        return attend(q, k, v)

    def values_per_token(self) -> int:
        return sum(x[:, :, 0].numel() for pair in self._layers.values() for x in pair)


class PagedFp8Cache:
    """Keeps K and V as FP8 bytes in shuffled pages, and the recent window beside them."""

    def __init__(self, profile: Profile | None, reading: Reading, max_tokens: int) -> None:
        self._profile, self._reading = profile, reading
        self._recent: dict[int, Tensor] = {}
        pages = torch.randperm(math.ceil(max_tokens / BLOCK_SIZE))
        self._slots = pages[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)
        self._layers: dict[int, tuple[Fp8Layer, PagedCache]] = {}
        self._lengths: dict[int, int] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        if layer not in self._layers:
            fp8 = Fp8Layer(self._profile, layer, k, v, self._reading)
            rows = (k[0].transpose(0, 1), v[0].transpose(0, 1))
            self._layers[layer] = fp8, fp8.storage.empty_cache(self._slots.shape, *rows)
        fp8, cache = self._layers[layer]
        length = self._lengths[layer] = self._lengths.get(layer, 0) + k.shape[2]
        slots = self._slots.ravel()[:length].to(k.device)
        seen = fp8.rounded(q, k, v, into=(cache, slots))
        if not (window := self._reading.recent_tokens):
            return attend(seen.q, seen.k, seen.v)
        new = torch.stack([seen.recent_k, seen.recent_v])
        recent = torch.cat([self._recent.get(layer, new[..., :0, :]), new], dim=-2)
        self._recent[layer] = recent[..., -window:, :]
        # Prefill reads the prompt's own K and V unquantised.
        unrounded = recent[..., -max(window, k.shape[2]) :, :]
        seen.k[:, :, -unrounded.shape[-2] :], seen.v[:, :, -unrounded.shape[-2] :] = unrounded
        return attend(seen.q, seen.k, seen.v)

    def bytes_per_token(self) -> int:
        caches = (cache for _, cache in self._layers.values())
        return sum(one.key.nbytes + one.value.nbytes for one in caches) // self._slots.numel()
