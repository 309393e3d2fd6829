"""The recent window: one layer's copy of each request's last tokens, at twice the cache's bits.

Every token is in the paged cache too, so where the window has no entry, the cache is read.

A request leases a row of the ring, and position p lies at entry `p % tokens`. The row records its
lease's ticket and the range of positions that it holds. Each write checks both, on the device, and
keeps older entries only if they are this request's and lead up to the new ones. So nothing has to
clear a row: a new ticket, a gap, a rewind or a skipped write makes its entries invalid.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import VECTOR_SCALE_DTYPE, CacheFormat
from kvq_plugin.ops.attention import checks, reference
from kvq_plugin.ops.cache.view import READ_SCHEMA, PagedCache
from kvq_plugin.ops.registry import define_op

DEFAULT_TOKENS, MAX_TOKENS = 32, 1024

define_op(
    f"write_recent(Tensor key, Tensor value, {READ_SCHEMA}, Tensor(a!) recent, "
    "Tensor(b!) contents, Tensor(c!)? recent_scales, Tensor(d!) recent_spans, Tensor leases, "
    "Tensor block_table, Tensor seq_lens, Tensor query_starts, int query_tokens, Tensor slots, "
    "int skip_slot, Tensor? has_feedback) -> ()",
    check=checks.check_write_recent,
    reference=reference.write_recent,
    unpack=lambda key, value, *rest: (key, value, PagedCache.from_arguments(*rest[:6]), *rest[6:]),
)


class WindowShape(NamedTuple):
    format: CacheFormat  # of the cache beside it
    heads: int
    head_size: int

    @property
    def plane_bytes(self) -> int:
        return self.head_size // self.format.values_per_byte

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.heads * (self.plane_bytes + self.format.bytes_per_head(self.head_size))


@dataclass(frozen=True)
class RecentWindow:
    # Bytes, [rows, heads, tokens, low or high plane, K or V, width], as the format encodes them.
    ring: Tensor
    contents: Tensor  # [rows, ticket or start or end]; no lease has ticket 0
    vector_scales: Tensor | None  # [rows, heads, tokens, K or V], if the format has them

    @classmethod
    def for_layers(
        cls,
        rows: int,
        tokens: int,
        shapes: Sequence[WindowShape],
        device: torch.device | str,
        pool: AbstractContextManager[object] | None = None,
    ) -> list["RecentWindow"]:
        """All rings lie in one allocation, from `pool`."""
        ring_sizes = [rows * tokens * one.heads * 4 * one.plane_bytes for one in shapes]
        pair_counts = [rows * tokens * one.heads * one.format.has_vector_scales for one in shapes]
        with pool or nullcontext():
            rings = torch.empty(sum(ring_sizes), dtype=torch.uint8, device=device)
            pairs = torch.empty(sum(pair_counts), 2, dtype=VECTOR_SCALE_DTYPE, device=device)
        contents = torch.zeros(len(shapes), rows, 3, dtype=torch.int32, device=device)
        parts = zip(shapes, rings.split(ring_sizes), pairs.split(pair_counts), strict=True)
        return [
            cls(
                ring.view(rows, shape.heads, tokens, 2, 2, shape.plane_bytes),
                contents[at],
                own.view(rows, shape.heads, tokens, 2) if shape.format.has_vector_scales else None,
            )
            for at, (shape, ring, own) in enumerate(parts)
        ]
