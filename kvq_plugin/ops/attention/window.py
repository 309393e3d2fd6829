"""The recent window: one layer's copy of each request's last tokens, at twice the cache's bits.

Every token is in the paged cache too, so where the window has no entry, the cache is read.

A request leases a row of the ring, and position p lies at entry `p % tokens`. The row records its
lease's ticket and the range of positions that it holds. Each write checks both, on the device, and
keeps older entries only if they are this request's and lead up to the new ones. So nothing has to
clear a row: a new ticket, a gap, a rewind or a skipped write makes its entries invalid.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import VECTOR_SCALE_DTYPE, CacheFormat
from kvq_plugin.ops.attention import checks, reference
from kvq_plugin.ops.cache.view import READ_SCHEMA, PagedCache
from kvq_plugin.ops.registry import define_op

DEFAULT_TOKENS, MAX_TOKENS = 32, 1024


def _unpack(key: Tensor, value: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Trailing defaults are left out, and `is_chained` changes no result."""
    cache = PagedCache.from_arguments(*rest[:6], *rest[20:])
    return key, value, cache, *rest[6:19]


# If it is chained, it starts before the last launch ends. That must be the cache's write, and the
# outputs must have been allocated before it.
define_op(
    f"write_recent(Tensor key, Tensor value, {READ_SCHEMA}, Tensor(a!) recent, "
    "Tensor(b!) contents, Tensor(c!)? recent_scales, Tensor(d!) recent_spans, Tensor leases, "
    "Tensor block_table, Tensor seq_lens, Tensor query_starts, int query_tokens, Tensor slots, "
    "int skip_slot, Tensor? has_feedback, Tensor(e!)? older_lens=None, "
    "bool is_chained=False, bool is_latent=False) -> ()",
    check=checks.check_write_recent,
    reference=reference.write_recent,
    unpack=_unpack,
)


class WindowShape(NamedTuple):
    format: CacheFormat  # of the cache beside it
    heads: int
    head_size: int  # the larger of K's and V's
    is_latent: bool = False

    @property
    def sides(self) -> int:
        return 1 if self.is_latent else 2

    @property
    def plane_bytes(self) -> int:
        return self.head_size // self.format.values_per_byte

    @property
    def bytes_per_token(self) -> int:
        vector_bytes = self.plane_bytes + self.format.bytes_per_head(self.head_size)
        return self.sides * self.heads * vector_bytes


@dataclass(frozen=True)
class RecentWindow:
    # Bytes, [rows, heads, tokens, low or high plane, K or V, width], as the format encodes them.
    # A latent has K alone. A stack of several layers' windows has one more dimension before these.
    ring: Tensor
    contents: Tensor  # [rows, ticket or start or end]; no lease has ticket 0
    vector_scales: Tensor | None  # [rows, heads, tokens, K or V], if the format has them

    @property
    def tokens(self) -> int:
        return self.ring.shape[-4]

    @classmethod
    def stack(
        cls,
        layers: int,
        rows: int,
        tokens: int,
        shape: WindowShape,
        device: torch.device | str,
        pool: AbstractContextManager[object] | None = None,
    ) -> "RecentWindow":
        """The entries come from `pool`."""
        entries, pairs = (layers, rows, shape.heads, tokens), None
        with pool or nullcontext():
            planes = (2, shape.sides, shape.plane_bytes)
            ring = torch.empty(*entries, *planes, dtype=torch.uint8, device=device)
            if shape.format.has_vector_scales:
                pairs = torch.empty(*entries, 2, dtype=VECTOR_SCALE_DTYPE, device=device)
        return cls(ring, torch.zeros(layers, rows, 3, dtype=torch.int32, device=device), pairs)

    @classmethod
    def random(
        cls, layers: int, lengths: Tensor, tokens: int, shape: WindowShape
    ) -> "RecentWindow":
        """For timing: row i holds the last tokens of a request of `lengths[i]`, under ticket 1."""
        stack = cls.stack(layers, len(lengths), tokens, shape, lengths.device)
        stack.ring.random_(0x30, 0x40)  # As either byte of fp16, these give values near 1.
        if stack.vector_scales is not None:
            stack.vector_scales.fill_(0.01)
        starts = (lengths - tokens).clamp_min(0)
        stack.contents[:] = torch.stack([torch.ones_like(lengths), starts, lengths], dim=1)
        return stack

    def __getitem__(self, layer: int) -> "RecentWindow":
        pairs = None if self.vector_scales is None else self.vector_scales[layer]
        return RecentWindow(self.ring[layer], self.contents[layer], pairs)

    def move(self, rows: Tensor, sources: Tensor, targets: Tensor) -> None:
        """In a stack, from some positions of these rows to others."""
        sources, targets = sources % self.tokens, targets % self.tokens
        for entries in (self.ring.flatten(4).view(torch.int64), self.vector_scales):
            if entries is not None:
                entries[:, rows, :, targets] = entries[:, rows, :, sources]
